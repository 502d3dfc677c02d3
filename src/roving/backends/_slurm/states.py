"""What Slurm says of jobs, as a `JobStatus`."""

from __future__ import annotations

import re
from typing import NamedTuple

from roving.backends import (
    JobStatus,
)

TOO_FEW_NODES = "PartitionNodeLimit"
COLUMNS = "JobArrayID JobID State Reason BatchHost exit_code RestartCnt Comment"
_PENDING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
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
    "PartitionConfig": "it asks for more time or nodes than its partition allows",
    "Resources": "no node has room",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "it may not begin yet",
    "JobArrayTaskLimit": "others of its array are running",
}
# Slurm takes such a job, and leaves it pending for ever.
_NEVER = re.compile(
    r"PartitionTimeLimit|PartitionConfig|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|\w+Max\w+Per(Job|Node)\w*|QOSMin\w+"
)


class Row(NamedTuple):
    """One job or task in `squeue`'s listing."""

    number: str
    """An array's task has a plain id too, which is the one that `srun` takes."""
    status: JobStatus
    comment: str


def parse_queue(listing: str) -> dict[str, Row]:
    """Read `squeue`'s listing, and pass over any other line, such as a site's banner."""
    rows = {}
    for line in listing.splitlines():
        if len(cells := line.removesuffix("|").split("|", 7)) == 8:
            job, number, state, reason, host, exit_code, restarts, comment = map(str.strip, cells)
            status = status_of(
                state, reason, read_exit_code(exit_code), may_give_up=restarts == "0"
            )
            host = "" if host in ("n/a", "(null)") else host
            rows[job] = Row(number, status._replace(host=host, restarts=int(restarts)), comment)
    return rows


def read_exit_code(text: str) -> int:
    """Read CODE:SIGNAL, or the wait status of `squeue` before 23.02. A signal is negative."""
    if text.isdecimal():
        return -(int(text) & 0x7F) or int(text) >> 8
    found = re.fullmatch(r"(\d+):(\d+)", text)
    return -int(found[2]) or int(found[1]) if found else 0


def status_of(state: str, reason: str, code: int, may_give_up: bool = True) -> JobStatus:
    if state in _PENDING:
        said = f"{reason} ({_MEANINGS[reason]})" if reason in _MEANINGS else reason
        if may_give_up and _NEVER.fullmatch(reason):
            return JobStatus("ended", f"can never start: Slurm holds it for {said}", permanent=True)
        return JobStatus("pending", "" if reason == "None" else said)
    if state not in ENDINGS:
        return JobStatus("running")
    if ENDINGS[state]:
        return JobStatus("ended", f"{ENDINGS[state]} ({state})")
    if state == "FAILED" and not code:
        return JobStatus("ended", f"failed ({reason or state})")
    return JobStatus.exited(code)
