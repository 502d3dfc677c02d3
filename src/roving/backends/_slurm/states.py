"""What Slurm says of jobs, in one query for all of the user's."""

import math
import os
import re
import time
from typing import NamedTuple

from roving._errors import RovingError
from roving.backends._base import JobStatus
from roving.backends._slurm import commands

TOO_FEW_NODES = "PartitionNodeLimit"
_FEWEST_SECONDS_BETWEEN_LOOKS = 1.0
_MOST_SECONDS_BETWEEN_LOOKS = 30.0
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
    number: str
    """An array's task has a plain id too, which is the one that `srun` takes."""
    status: JobStatus
    comment: str


class Queue:
    """One answer serves every run, and is kept the longer, the longer nothing has happened."""

    def __init__(self) -> None:
        self._rows: dict[str, Row] = {}
        self._asked = -math.inf
        self._news = time.monotonic()
        self._signs: dict[str, object] = {}

    def rows(self) -> dict[str, Row]:
        pause = min((self._asked - self._news) / 2, _MOST_SECONDS_BETWEEN_LOOKS)
        if time.monotonic() - self._asked >= max(pause, _FEWEST_SECONDS_BETWEEN_LOOKS):
            self._rows, self._asked = queue(), time.monotonic()
        return self._rows

    def heed(self, job: str, sign: object) -> None:
        """A job's own files show its start and end, at no cost to the controller."""
        if self._signs.get(job) != sign:
            self._signs[job], self._news = sign, time.monotonic()

    def expire(self) -> None:
        self._asked, self._news = -math.inf, time.monotonic()


def queue() -> dict[str, Row]:
    columns = ",".join(f"{name}:|" for name in _COLUMNS.split())
    flags = "--noheader", "--array", "--all", "--states=all", f"--user={os.getuid()}"
    return parse(commands.run("squeue", *flags, f"--Format={columns}"))


def parse(listing: str) -> dict[str, Row]:
    rows = {}
    for line in listing.splitlines():
        if len(cells := line.removesuffix("|").split("|", 7)) == 8:
            job, number, state, reason, host, exit_code, restarts, comment = map(str.strip, cells)
            status = _status(state, reason, _exit_code(exit_code), may_give_up=restarts == "0")
            host = "" if host in ("n/a", "(null)") else host
            rows[job] = Row(number, status._replace(host=host, restarts=int(restarts)), comment)
    return rows


def from_accounts(job: str) -> JobStatus | None:
    """The queue forgets a job after minutes. Not every site keeps accounts."""
    try:
        said = commands.run("sacct", "-nXP", f"--jobs={job}", "--format=State,ExitCode")
    except RovingError:
        return None
    for state, exit_code in re.findall(r"(?m)^([A-Z_]+).*\|(\d+:\d+)$", said)[-1:]:
        if state in _ENDINGS:
            return _status(state, "", _exit_code(exit_code))
    return None


def _exit_code(text: str) -> int:
    """Negative for a signal. It is CODE:SIGNAL, or in `squeue` before 23.02 a wait status."""
    if text.isdecimal():
        return -(int(text) & 0x7F) or int(text) >> 8
    found = re.fullmatch(r"(\d+):(\d+)", text)
    return -int(found[2]) or int(found[1]) if found else 0


def _status(state: str, reason: str, code: int, may_give_up: bool = True) -> JobStatus:
    if state in _PENDING:
        said = f"{reason} ({_MEANINGS[reason]})" if reason in _MEANINGS else reason
        if may_give_up and _NEVER.fullmatch(reason):
            return JobStatus("ended", f"can never start: Slurm holds it for {said}", permanent=True)
        return JobStatus("pending", "" if reason == "None" else said)
    if state not in _ENDINGS:
        return JobStatus("running")
    if _ENDINGS[state]:
        return JobStatus("ended", f"{_ENDINGS[state]} ({state})")
    if state == "FAILED" and not code:
        return JobStatus("ended", f"failed ({reason or state})")
    return JobStatus.exited(code)
