"""What Slurm says of jobs, as a `JobStatus`."""

from __future__ import annotations

import re
from typing import NamedTuple

from roving.backends import JobStatus, Resources

TOO_FEW_NODES = "PartitionNodeLimit"
COLUMNS = (
    "JobArrayID", "JobID", "State", "Reason", "BatchHost", "exit_code", "RestartCnt", "Partition",
    "QOS", "Account", "tres-alloc", "Comment",
)  # fmt: skip
# Each state in which a job waits, and what it means if Slurm's reason does not say.
_PENDING = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "POWER_UP_NODE", "EXPEDITING"), ""),
    **dict.fromkeys(("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"), ""),
    "SPECIAL_EXIT": "it was requeued and held, until `scontrol release`",
    "REVOKED": "another cluster of the federation has taken it",
}
ENDINGS = {
    "COMPLETED": "",
    "FAILED": "",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "reached its deadline",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "was lost with its node",
    "BOOT_FAIL": "had a node that did not boot",
    "OUT_OF_MEMORY": "went past its memory limit. Ask for more `memory`",
}
_MEANINGS = {
    TOO_FEW_NODES: "its partition has too few nodes, or they are down",
    "PartitionConfig": "it asks for more time, nodes or CPUs than its partition allows",
    "Resources": "no node has room",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "it may not begin yet",
    "JobArrayTaskLimit": "others of its array are running",
    # `sbatch` refuses an account that is really wrong.
    "InvalidAccount": "Slurm 23.11 says this of valid jobs too, and starts them a little later",
}
# Slurm takes such a job, and leaves it pending for ever.
_NEVER = re.compile(
    r"PartitionTimeLimit|PartitionConfig|BadConstraints|InvalidQOS"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|\w+Max\w+Per(Job|Node)\w*|QOSMin\w+"
)
_MEGABYTES = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}


class Row(NamedTuple):
    """One job or task in `squeue`'s listing."""

    number: str
    """An array's task has a plain id too, which is the one that `srun` takes."""
    status: JobStatus
    state: str
    reason: str
    """Like `state`, in Slurm's own word."""
    partition: str
    qos: str
    account: str
    amounts: dict[str, float]
    """What it holds, or asks for while it waits, by Slurm's names, such as `gres/gpu`."""
    comment: str

    @property
    def has_choices(self) -> bool:
        """Whether it waits in several partitions or QOS. Its reason is then of just one of them."""
        return "," in self.partition + self.qos


def parse_queue(listing: str) -> dict[str, Row]:
    """Read `squeue`'s listing, and pass over any other line, such as a site's banner."""
    rows: dict[str, Row] = {}
    for line in listing.splitlines():
        cells = [cell.strip() for cell in line.removesuffix("|").split("|", len(COLUMNS) - 1)]
        # A federation lists a job once for each cluster that was offered it.
        if len(cells) == len(COLUMNS) and not (cells[0] in rows and cells[2] == "REVOKED"):
            rows[cells[0]] = _read_row(cells[1:])
    return rows


def _read_row(cells: list[str]) -> Row:
    number, state, reason, host, code, restarts, partition, qos, account, tres, comment = cells
    pairs = re.findall(r"([\w/:.-]+)=([\d.]+)([KMGTP]?)", tres)
    amounts = {name: float(amount) * _MEGABYTES[unit] for name, amount, unit in pairs}
    status = status_of(state, reason, read_exit_code(code), may_give_up=restarts == "0")
    row = Row(number, status, state, reason, partition, qos, account, amounts, comment)
    if row.has_choices and (status.never_ran or reason == TOO_FEW_NODES):
        choices = partition if "," in partition else qos
        status = JobStatus("pending", f"it waits in {choices}, one of which has {reason}")
    if host not in ("", "n/a", "(null)"):
        status = status._replace(host=host)
        if status.state != "pending" and "cpu" in amounts:
            gpus, memory = (int(amounts.get(name, 0)) or None for name in ("gres/gpu", "mem"))
            status = status._replace(granted=Resources(amounts["cpu"], gpus, memory))
    return row._replace(status=status._replace(restarts=int(restarts)))


def read_exit_code(text: str) -> int:
    """Read CODE:SIGNAL, or the wait status of `squeue` before 23.02. A signal is negative."""
    if text.isdecimal():
        return -(int(text) & 0x7F) or int(text) >> 8
    found = re.fullmatch(r"(\d+):(\d+)", text)
    return -int(found[2]) or int(found[1]) if found else 0


def status_of(state: str, reason: str, code: int, may_give_up: bool = True) -> JobStatus:
    if _PENDING.get(state):
        return JobStatus("pending", f"{state} ({_PENDING[state]})")
    if state in _PENDING:
        said = f"{reason} ({_MEANINGS[reason]})" if reason in _MEANINGS else reason
        if may_give_up and _NEVER.fullmatch(reason):
            return JobStatus("ended", f"can never start: Slurm holds it for {said}", permanent=True)
        return JobStatus("pending", "" if reason == "None" else said)
    if state not in ENDINGS:
        return JobStatus("running")
    if ENDINGS[state]:
        reason = f"{ENDINGS[state]} ({state})"
        return JobStatus("ended", reason, out_of_memory=state == "OUT_OF_MEMORY")
    if state == "FAILED" and not code:
        return JobStatus("ended", f"failed ({reason or state})")
    return JobStatus.exited(code)


def cancelled_by(status: JobStatus, user: str) -> JobStatus:
    """Name the user, if known, in the status of a job that was cancelled."""
    return status._replace(reason=f"was cancelled by {user} (CANCELLED)") if user else status
