"""`Run`: a user's handle on one run."""

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any, Self

from roving._errors import RovingError, UsageError
from roving._runs import call, logs, lookup, outputs
from roving._runs.metrics import read_metrics
from roving._runs.tracker import Status, Tracker

_LOG_LINES = 20


class Run:
    """A run, by its name or its folder. One submitted elsewhere is found `on` a target."""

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

    def status(self) -> Status:
        """How it stands, and what each of its workers is doing."""
        status = self._tracker.summary(thorough=True)
        if status.state == "running":
            with contextlib.suppress(RovingError):
                return dataclasses.replace(status, workers=self._tracker.ask("status")["workers"])
        return status

    def logs(self, job: str | None = None) -> str:
        """All that it has printed so far, or all that one job's workers have."""
        pieces = logs.output(self._tracker, False, job)
        return b"".join(data for _, data in pieces).decode(errors="replace")

    def metrics(self) -> list[dict[str, Any]]:
        with self._tracker.reading("metrics.jsonl") as path:
            return read_metrics(path)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the end. Gives a function's value, or 0 for a command; a failure raises."""
        ending, entry = self._tracker.wait(timeout), self._tracker.entry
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
        """Ask it to save its work and end, and wait until it has."""
        self._tracker.stop()

    def scale(self, workers: int) -> None:
        """Resize its pool; the largest, if it has several."""
        if not isinstance(workers, int) or workers < 1:
            raise UsageError(f"A pool needs at least 1 worker, not {workers!r}.")
        self._tracker.ask("scale", workers)

    def fetch(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Copy its run folder to this machine, as it stands, and say where."""
        tracker, entry = self._tracker, self._tracker.entry
        destination = os.path.abspath(folder or entry.local)
        if not entry.is_local:
            try:
                outputs.download(entry, tracker.launcher, "", destination)
            except FileNotFoundError:
                raise RovingError(f"{self.name} has written no run folder.") from None
        elif not os.path.isdir(entry.local):
            raise RovingError(f"The folder of {self.name}, {entry.local}, is gone.")
        elif os.path.realpath(destination) != os.path.realpath(entry.local):
            _copy_folder(entry.local, destination)
        if entry.is_only_in_job and tracker.summary().exit_status is not None:
            tracker.update(local=destination, is_local=True)
        return Path(destination)


def _copy_folder(source: str, destination: str) -> None:
    if Path(destination).resolve().is_relative_to(os.path.realpath(source)):
        raise UsageError(f"Cannot copy {source} into itself.")
    try:
        shutil.copytree(source, destination, symlinks=True, dirs_exist_ok=True)
    except OSError as error:
        raise RovingError(f"Cannot copy to {destination}: {error}") from None
