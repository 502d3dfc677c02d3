"""What a run has printed: from its engine while that has all of it, and else from its folder."""

import contextlib
import glob
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roving._backends import errands
from roving._errors import RovingError
from roving._notices import notice
from roving._runs import outputs
from roving._runs.index import Entry
from roving._runs.tracker import Tracker
from roving._standalone import agent, journal


def output(run: Tracker, follow: bool, job: str | None = None) -> Iterator[tuple[int, bytes]]:
    """A run's output, by descriptor. With a `job`, only what its workers have printed."""
    entry, status = run.entry, None
    cursor: dict[str, Any] = {}
    from_engine = not job and (run.launcher.keeps_output or not entry.keeps_folder)
    for status in run.watch() if follow else filter(None, [run.look()]):
        is_live = follow and status.state == "running"
        if from_engine:
            yield from run.launcher.output(entry.job, is_live, cursor)
        elif is_live:
            is_remote = not (job or entry.has_folder_here)
            yield from _from_job(run, cursor) if is_remote else _from_folder(run, job, cursor)
    if status and not status.restarts and (status.state == "pending" or status.never_ran):
        return
    if from_engine and (cursor or not entry.keeps_folder):
        return
    if follow:  # It has ended, and its files are about to be fetched anyway.
        run.bring_home()
    try:
        yield from _from_folder(run, job, cursor)
    except RovingError as error:
        if job or not status:
            raise
        notice(f"{error} This is what the engine has kept of its output.")
    if status and not (cursor or job or from_engine):
        yield from run.launcher.output(entry.job, False, {})


def _from_job(run: Tracker, cursor: dict[str, int]) -> Iterator[tuple[int, bytes]]:
    """What the logs in a running job gain, for a while. The job may end at any moment."""
    entry = run.entry
    errand = "follow", entry.folder, entry.id, json.dumps(cursor)
    with (
        contextlib.suppress(RovingError),
        errands.piped(
            lambda fd: errands.run(run.launcher, entry.job, *errand, stdout=fd)
        ) as stream,
    ):
        while (head := stream.readline()).endswith(b"\n"):
            name, size = head.decode().split()
            data = stream.read(int(size))
            cursor[name] = cursor.get(name, 0) + len(data)
            yield 1, data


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
            paths = _own_logs(logs, run.entry)
        for path in paths:
            with path.open("rb") as file:
                file.seek(cursor.get(path.name, 0))
                while data := file.read(1 << 16):
                    cursor[path.name] = file.tell()
                    yield 1, data


def _own_logs(logs: Path, entry: Entry) -> list[Path]:
    """The logs of this submission, in a folder that earlier ones may have used."""
    starts = agent.starts_of(str(logs), entry.id)
    if starts or (entry.works_in_copy and not entry.has_folder_here):
        return [logs / journal.LOG_NAME.format(start) for start in starts]
    return sorted(logs.glob(outputs.OUTPUT))[entry.earlier_logs :]
