"""`Run`, a user's handle on one run; and reading what a run has printed.

Output comes from the engine while that has all of it, and otherwise from the run folder.
"""

import contextlib
import dataclasses
import glob
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from roving._errors import RovingError, UsageError
from roving._messages import inform, notice
from roving._runner import exec_helper, run_record, usage
from roving._runs import call, lookup, outputs
from roving._runs.files import RUNS, writing
from roving._runs.index import Ending, Entry
from roving._runs.status import LIVE, RunStatus
from roving._runs.tracker import Tracker
from roving.backends import _remote_commands as remote_commands
from roving.backends import storage_session

_LOG_LINES = 20


def output(run: Tracker, follow: bool, job: str | None = None) -> Iterator[tuple[int, bytes]]:
    """Yield a run's output with its descriptors. With a `job`, yield only that job's workers'."""
    entry, status = run.entry, None
    cursor: dict[str, Any] = {}
    from_engine = not job and (run.drivers.keeps_output or not entry.keeps_folder)
    for status in run.watch() if follow else filter(None, [run.job_status()]):
        entry, is_live = run.entry, follow and status.state == "running"
        if from_engine and entry.job:
            yield from run.drivers.output(entry.job, is_live, cursor)
        elif is_live and not from_engine:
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
        yield from run.drivers.output(entry.job, False, {})


def _from_job(run: Tracker, cursor: dict[str, int]) -> Iterator[tuple[int, bytes]]:
    """Yield what the logs in a running job gain, for a while. The job may end at any moment."""
    entry = run.entry
    operation = "follow", entry.folder, entry.id, json.dumps(cursor)
    with (
        contextlib.suppress(RovingError),
        remote_commands.piped(
            lambda fd: remote_commands.run(run.drivers, entry.job, *operation, stdout=fd)
        ) as stream,
    ):
        while (head := stream.readline()).endswith(b"\n"):
            name, size = head.decode().split()
            data = stream.read(int(size))
            cursor[name] = cursor.get(name, 0) + len(data)
            yield 1, data


def jobs_with_output(run: Tracker) -> list[str]:
    """Name the workers' jobs that have printed something."""
    with run.reading("logs") as logs:
        return sorted(path.stem.removeprefix("job-") for path in logs.glob("job-*.log"))


def _from_folder(
    run: Tracker, job: str | None, cursor: dict[str, int]
) -> Iterator[tuple[int, bytes]]:
    """Yield what the logs have gained since the cursor's last use."""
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
    """List this submission's logs, in a folder that earlier ones may have used."""
    starts = exec_helper.starts_of(str(logs), entry.id)
    if starts or (entry.works_in_copy and not entry.has_folder_here):
        return [logs / run_record.LOG_NAME.format(start) for start in starts]
    return sorted(logs.glob(outputs.OUTPUT))[entry.earlier_logs :]


def _whose_hours(entry: Entry) -> str:
    """Return the submission whose hours are the run's, or "" for a training, which has all."""
    return "" if entry.is_training else entry.id


def _stored_hours(run: Tracker, state: str) -> dict[str, float]:
    """Read a run's hours from its folder. One that is far away is read once, after the end."""
    entry = run.entry
    if entry.has_folder_here or entry.is_fetched:
        return usage.hours_in(entry.local, _whose_hours(entry))
    if entry.hours is None and state not in LIVE and entry.keeps_folder and not entry.is_lost:
        with contextlib.suppress(RovingError), run.reading(usage.FOLDER) as accounts:
            run.update(hours=usage.hours_in(str(accounts.parents[1]), _whose_hours(entry)))
    return run.entry.hours or {}


class Run:
    """A handle on a run, live or ended. `roving.submit` returns one.

    Args:
        name: The run's name, id or folder.
        on: The target to search, for a run that was submitted from another machine.

    Raises:
        UsageError: There is no such run.

    Example:
        run = roving.Run("train-3f2a")
        print(run.status().state, run.metrics()[-1])
    """

    __module__ = "roving"

    def __init__(self, name: str | os.PathLike[str], on: str | None = None) -> None:
        self._tracker = Tracker(lookup.find(name, on))
        self.name = self._tracker.name

    @classmethod
    def _of(cls, tracker: Tracker) -> Self:
        run = cls.__new__(cls)
        run._tracker, run.name = tracker, tracker.name
        return run

    def __repr__(self) -> str:
        return f"Run({self.name!r})"

    @property
    def _reference(self) -> str:
        """What the setting `after` knows it by."""
        return self._tracker.entry.id or self._tracker.entry.local

    def status(self) -> RunStatus:
        """Return the run's state, its core-hours so far, and what each of its workers is doing.

        This is what `roving status --json` prints. The hours of an ended run whose folder is on a
        cluster are read there once, which on Kubernetes takes a short-lived pod.

        Raises:
            RovingError: Its engine cannot be reached.
        """
        status = self._tracker.summary(thorough=True)
        entry, answer = self._tracker.entry, {}
        if status.state == "running" and entry.job and entry.folder:
            request = "status", entry.control, entry.folder, _whose_hours(entry)
            with contextlib.suppress(RovingError, ValueError):
                drivers = self._tracker.drivers
                answer = json.loads(remote_commands.answer(drivers, entry.job, *request))
        hours: dict[str, Any] = answer.get("hours") or _stored_hours(self._tracker, status.state)
        workers, pool = answer.get("workers", []), answer.get("pool")
        return dataclasses.replace(status, workers=workers, pool=pool, **hours)

    def logs(self, job: str | None = None) -> str:
        """Return all that the run has printed so far.

        Args:
            job: The name of a workers' job, to get only what its workers have printed.
        """
        pieces = output(self._tracker, False, job)
        return b"".join(data for _, data in pieces).decode(errors="replace")

    def metrics(self) -> list[dict[str, Any]]:
        """Return what the run has passed to `roving.log`, one dictionary for each call."""
        return self._tracker.metrics()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the run's end, and return its function's value, or 0 for a command.

        Args:
            timeout: How many seconds to wait. By default there is no limit.

        Raises:
            TimeoutError: The run is still going. It is not stopped.
            RovingError: It failed, was stopped or was cancelled. The message has the end of its
                log. A function's own exception is raised as it is.
        """
        with storage_session():
            return self._result(self._tracker.wait(timeout))

    def _result(self, ending: Ending) -> Any:
        entry = self._tracker.entry
        if entry.command[-1:] == [call.__name__]:
            with self._tracker.reading(call.RESULT.format(entry.id)) as path:
                if path.exists():
                    return call.load_result(path, self.name)
        if ending.state == "finished":
            return 0
        log = ""
        with contextlib.suppress(RovingError):
            log = "\n".join(self.logs().splitlines()[-_LOG_LINES:])
        raise RovingError(f"{self.name} {ending.state}. {ending.reason}\n\n{log}".strip())

    def stop(self) -> None:
        """Ask the run to save its work and end, and wait until it has.

        Raises:
            RovingError: Roving did not start it from here, or its engine cannot be reached.
        """
        self._tracker.stop()

    def scale(self, workers: int, *, min_workers: int | None = None) -> None:
        """Resize the run's pool; the largest, if it has several.

        Args:
            workers: How many workers the pool is to have; if it is elastic, at most. With 0 it is
                paused: it gives up its jobs, and its tasks wait for a later call.
            min_workers: Makes the pool elastic, and is the fewest workers that it keeps.

        Raises:
            UsageError: A number is not whole or is below 0, or `min_workers` is above `workers`.
            RovingError: The run is not running, or has no pool.
        """
        least = 0 if min_workers is None else min_workers
        for count in workers, least:
            if not isinstance(count, int) or count < 0:
                raise UsageError(f"A number of workers is whole and 0 or more, not {count!r}.")
        if least > workers:
            raise UsageError(f"A pool cannot have at least {least} workers and at most {workers}.")
        self._tracker.ask("scale", workers, min_workers)

    def fetch(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Bring the run's files to this machine as they stand, and return its run folder.

        What it has changed under its working folder arrives in yours, whatever `folder` is.

        Args:
            folder: Where to put the run folder. By default it is `runs/NAME`.

        Raises:
            RovingError: The files are gone, or cannot be written here.
        """
        tracker = self._tracker
        if tracker.is_waiting():
            raise RovingError(f"{self.name} has not started, and so has no files.")
        if not folder and not tracker.entry.has_folder_here and lookup.is_used_here(tracker.entry):
            tracker.update(local=f"{tracker.entry.local}-{tracker.entry.id}")
        if tracker.entry.needs_fetch and tracker.entry.has_lost_its_home:
            local = lookup.free_folder(RUNS / self.name, tracker.entry.id)
            inform(f"{tracker.entry.home} is gone, so its files go to {local}/files.")
            tracker.update(home=f"{local}/files", local=local)
        destination = os.path.abspath(folder or tracker.entry.local)
        with writing(Path(destination)):
            is_foreign = run_record.holds_foreign_record(destination)
        if is_foreign:
            raise UsageError(f"{destination} holds another program's run.json. Fetch to another.")
        try:
            if not tracker.entry.has_everything_here:
                tracker.fetch(destination)
        except FileNotFoundError:
            raise RovingError(f"{self.name} has written no run folder.") from None
        # Another watcher may have fetched it first, to its usual place.
        local, is_here = tracker.entry.local, tracker.entry.has_folder_here
        if is_here and not os.path.isdir(local):
            raise RovingError(f"{self.name} has no run folder in {local}.")
        if is_here and os.path.realpath(destination) != os.path.realpath(local):
            _copy_folder(local, destination)
        return Path(destination)


def up_to_date(run: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return the folder of a run that was launched elsewhere, fetching it if need be.

    Any other name or path is returned as it is.
    """
    entry = lookup.launched_elsewhere(run)
    if not entry:
        return run
    if not entry.is_copy_behind:
        return entry.local if os.path.isdir(entry.local) else run
    inform(f"Fetching {entry.name} from {entry.target}.")
    return Run._of(Tracker(entry)).fetch()


def _copy_folder(source: str, destination: str) -> None:
    if Path(destination).resolve().is_relative_to(os.path.realpath(source)):
        raise UsageError(f"Cannot copy {source} into itself.")
    try:
        shutil.copytree(source, destination, symlinks=True, dirs_exist_ok=True)
    except OSError as error:
        raise RovingError(f"Cannot copy to {destination}: {error}") from None
