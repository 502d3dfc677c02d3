"""How a run stands, and how its end is decided from its job's status and its own record."""

import dataclasses
import signal
from typing import Any

from roving._runner import job_runner, run_record
from roving._runs.index import Ending
from roving._runs.record import Record
from roving.backends import JobStatus

OUT_OF_MEMORY = "Its job was OOMKilled"
LIVE = "pending", "running"
"""The states of a run that has not ended."""
UNKNOWN = Ending("ended", "Its job is gone.")


def judge(status: JobStatus | None, record: Record | None) -> Ending:
    """Decide how a run ended, from its job's status and its record. Either may be missing."""
    said = f"Its job {status.reason.rstrip('.')}." if status else ""
    if record and record.state != "running" and _is_of_the_last_start(record, status):
        code = record.exit_status
        if record.state == "finished":
            return Ending("failed" if code else "finished", "", code or 0)
        is_out_of_memory = said.startswith(OUT_OF_MEMORY)
        return Ending(record.state, said if is_out_of_memory else record.error or "", code)
    if status and status.exit_status == 0:
        return Ending("finished", "", 0)
    if status:
        return Ending("failed", said, status.exit_status)
    if record:
        return Ending("failed", "Its driver was killed, or lost with its machine.")
    return UNKNOWN


def _is_of_the_last_start(record: Record, status: JobStatus | None) -> bool:
    if not status or status.exit_status is not None:
        return not status or status.exit_status == record.exit_status
    # To its job runner an eviction looks like `roving stop`, and there the engine knows better.
    was_signalled = record.state == "stopped" or run_record.AFTER_STOP in (record.error or "")
    return not (was_signalled or status.permanent)


def judge_stop(record: Record | None) -> Ending:
    """Decide how a run that was asked to stop has ended, from its own record if it has one."""
    # A run that has reached its time limit and waits to start again says `failed` too.
    if record and record.state == "failed" and record.exit_status != job_runner.TIMED_OUT:
        return Ending("failed", record.error or "", record.exit_status)
    if record and record.state == "stopped" and record.error:
        return Ending("stopped", record.error, record.exit_status)
    return Ending("stopped", job_runner.TOO_SLOW if record and record.state == "running" else "")


def judge_failed_stop(exit_status: int) -> Ending:
    """Decide the same from its job's exit status alone, if that is not one of a clean stop."""
    if exit_status == 128 + signal.SIGKILL:
        return Ending("stopped", job_runner.TOO_SLOW, exit_status)
    reason = f"The command exited with status {exit_status} {run_record.AFTER_STOP}."
    return Ending("failed", reason, exit_status)


@dataclasses.dataclass(frozen=True)
class RunStatus:
    """How a run stands, as `Run.status` returns it.

    For its hours, a Slurm job counts as its whole allocation, and a pod as its requests. Any other
    job or worker counts as what it asked for, or as one CPU for each process. Local workers and
    Slurm's steps add nothing to a driver that is on a cluster or has `cpu`. Queueing, pulling
    images and installing packages do not count. A training counts all of its attempts.

    Example:
        status = roving.Run("train-3f2a").status()
        if status.state == "pending":
            print(status.reason)
    """

    __module__ = "roving"

    name: str
    """The run's name."""
    target: str
    """The backend or target that it was submitted to."""
    state: str
    """`pending`, `running`, `finished`, `failed` or `stopped`; `cancelled` if a run that it was to
    follow did not finish; `ended` if it left no word how."""
    reason: str
    """Why it is pending, or why it failed or was cancelled."""
    exit_status: int | None
    """Its command's exit status, once that is known."""
    host: str
    """The host of its driver, while the engine says."""
    folder: str
    """Its run folder. One on a claim is written CLAIM:PATH."""
    workers: list[dict[str, Any]]
    """Its live workers. Each has `name`, `job`, `job_id` (the engine's), `host`, `pid`, `state`,
    `reason`, `tasks_done` and `busy_share`."""
    core_hours: float | None = None
    """The CPUs that its jobs have held, times the hours. None if it has kept no account."""
    gpu_hours: float | None = None
    """The same for GPUs."""
    pool: dict[str, Any] | None = None
    """If it has a live pool: that pool's `min_workers` and `max_workers`, and whether `paused`."""
