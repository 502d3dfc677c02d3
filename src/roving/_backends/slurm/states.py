"""What Slurm says of jobs, in one query for all of the user's."""

import os
import re
from typing import NamedTuple

from roving._backends.base import JobStatus
from roving._backends.slurm import commands
from roving._errors import RovingError, describe_exit

_COLUMNS = "JobArrayID JobID State Reason BatchHost exit_code RestartCnt Comment"
_PENDING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
_ENDINGS = {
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
    "PartitionConfig": "it asks for more time or nodes than its partition allows",
    "Resources": "no node has room",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "it may not begin yet",
    "JobArrayTaskLimit": "others of its array are running",
}
# Slurm takes such a job, and leaves it pending for ever.
_NEVER = re.compile(
    r"Partition(Node|Time)Limit|PartitionConfig|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|\w+Max\w+Per(Job|Node)\w*|QOSMin\w+"
)


class Row(NamedTuple):
    number: str
    """An array's task has a plain id too, which is the one that `srun` takes."""
    status: JobStatus
    comment: str


def queue() -> dict[str, Row]:
    columns = ",".join(f"{name}:|" for name in _COLUMNS.split())
    flags = "--noheader", "--array", "--all", "--states=all", f"--user={os.getuid()}"
    return parse(commands.run("squeue", *flags, f"--Format={columns}"))


def parse(listing: str) -> dict[str, Row]:
    rows = {}
    for line in listing.splitlines():
        if len(cells := line.removesuffix("|").split("|", 7)) == 8:
            job, number, state, reason, host, wait_status, restarts, comment = map(str.strip, cells)
            status = _status(state, reason, int(wait_status) if wait_status.isdecimal() else 0)
            host = "" if host in ("n/a", "(null)") else host
            rows[job] = Row(number, status._replace(host=host, restarts=int(restarts)), comment)
    return rows


def from_accounts(job: str) -> JobStatus | None:
    """The queue forgets a job after minutes. Not every site keeps accounts."""
    try:
        said = commands.run("sacct", "-nXP", f"--jobs={job}", "--format=State,ExitCode")
    except RovingError:
        return None
    for state, code, number in re.findall(r"(?m)^([A-Z_]+).*\|(\d+):(\d+)$", said)[-1:]:
        if state in _ENDINGS:
            return _status(state, "", int(code) << 8 | int(number))
    return None


def _status(state: str, reason: str, wait_status: int) -> JobStatus:
    if state in _PENDING:
        said = f"{reason} ({_MEANINGS[reason]})" if reason in _MEANINGS else reason
        if _NEVER.fullmatch(reason):
            return JobStatus("ended", f"can never start: Slurm holds it for {said}", hopeless=True)
        return JobStatus("pending", "" if reason == "None" else said)
    if state not in _ENDINGS:
        return JobStatus("running")
    if _ENDINGS[state]:
        return JobStatus("ended", f"{_ENDINGS[state]} ({state})")
    code = -(wait_status & 0x7F) or wait_status >> 8
    return JobStatus(
        "ended", describe_exit(code), 0 < code < 128, code if code >= 0 else 128 - code
    )
