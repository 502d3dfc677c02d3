"""How a run ended, from what its engine and its folder say. Either may be silent or stale."""

from roving._backends.base import JobStatus
from roving._runs.index import Ending
from roving._runs.record import Record

UNKNOWN = Ending("ended", "Its job is gone.")


def judge(status: JobStatus | None, record: Record | None) -> Ending:
    said = f"Its job {status.reason.rstrip('.')}." if status else ""
    if record and record.state != "running" and _is_of_the_last_start(record, status):
        code = record.exit_status
        if record.state == "finished":
            return Ending("failed" if code else "finished", "", code or 0)
        return Ending(record.state, said if "OOMKilled" in said else record.error or "", code)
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
    # To its keeper an eviction looks like `roving stop`, and there the engine knows better.
    return record.state != "stopped" and not status.hopeless
