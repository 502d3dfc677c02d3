"""What a run has printed: from its engine while that has all of it, and else from its folder."""

import glob
from collections.abc import Iterator
from typing import Any

from roving._runs import outputs
from roving._runs.tracker import Tracker


def output(run: Tracker, follow: bool, job: str | None = None) -> Iterator[tuple[int, bytes]]:
    """By descriptor. With a `job`, only what its workers have printed."""
    entry, status = run.entry, None
    cursor: dict[str, Any] = {}
    from_engine = not (run.launcher.shares_files or job)
    for status in run.watch() if follow else filter(None, [run.look()]):
        if from_engine and (follow or not (status.restarts and entry.volume)):
            is_live = follow and status.state == "running"
            yield from run.launcher.output(entry.job, is_live, cursor)
        elif follow:
            yield from _from_folder(run, job, cursor)
    if status and not status.restarts and (status.state == "pending" or status.never_ran):
        return
    if not (from_engine and cursor) and (job or run.entry.is_local or entry.volume):
        yield from _from_folder(run, job, cursor)


def jobs_with_output(run: Tracker) -> list[str]:
    with run.reading("logs") as logs:
        return sorted(path.stem.removeprefix("job-") for path in logs.glob("job-*.log"))


def _from_folder(
    run: Tracker, job: str | None, cursor: dict[str, int]
) -> Iterator[tuple[int, bytes]]:
    """What the logs have gained since the cursor's last use."""
    with run.reading("logs") as logs:
        if job:
            paths = list(logs.glob(f"job-{glob.escape(job)}.log"))
        else:
            paths = sorted(logs.glob(outputs.OUTPUT))[run.entry.earlier_logs :]
        for path in paths:
            with path.open("rb") as file:
                file.seek(cursor.get(path.name, 0))
                while data := file.read(1 << 16):
                    cursor[path.name] = file.tell()
                    yield 1, data
