"""One point of a sweep and its run: following that run, and concluding it."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path

from roving._errors import RovingError, Unreachable
from roving._messages import notice
from roving._runner import collecting, run_record
from roving._runs import index
from roving._runs.files import writing
from roving._runs.index import Ending
from roving._runs.record import read_record
from roving._runs.tracker import SECONDS_OF_OUTAGE, Tracker
from roving._sweeps import curves, results
from roving._sweeps.points import Point
from roving.backends import storage_session


@dataclasses.dataclass(eq=False)
class Member:
    """One point of a sweep, and its run once it has one."""

    name: str
    point: Point
    folder: Path
    earlier: list[index.Entry]
    run: Tracker | None = None
    ending: Ending | None = None
    last_seen: float = dataclasses.field(default_factory=time.monotonic)
    is_running: bool = False
    verdict: Ending | None = None
    """How it is to end, once a search has pruned or replaced it."""
    goes_on: bool = False
    """Whether its job continues the files in its folder, and does not replace them."""

    @property
    def key(self) -> str:
        """The name of its folder, by which the sweep's files know it."""
        return self.folder.name

    @property
    def is_finished(self) -> bool:
        return bool(self.ending and self.ending.state == "finished")

    def start_again(self) -> None:
        self.earlier = [self.run.entry] if self.run else self.earlier
        self.run = self.ending = None

    def follow(self, run: Tracker) -> None:
        self.run, self.last_seen = run, time.monotonic()
        if run.entry.has_folder_here or self.goes_on:
            return
        # The fetch would overwrite a predecessor's files, or mix with them.
        with writing(self.folder), contextlib.suppress(FileNotFoundError):
            if names := [name for name in os.listdir(self.folder) if name != run_record.EARLIER]:
                run_record.set_aside(str(self.folder), names)

    def poll(self) -> str | None:
        """Return why its run is pending, "" if it is running, or None once it has ended."""
        assert self.run
        try:
            status = self.run.job_status()
        except Unreachable as error:
            notice(str(error))
            return "" if time.monotonic() - self.last_seen < SECONDS_OF_OUTAGE else None
        self.last_seen = time.monotonic()
        self.is_running = bool(status and status.state == "running")
        return None if not status or status.state == "ended" else status.reason

    def conclude(self, run: Tracker) -> Ending:
        """Bring its run's results home, after stopping it if it has a verdict."""
        try:
            if self.verdict:
                run.stop()
            with writing(self.folder):
                for text in collecting.collect(str(self.folder)):  # Its job runner may be dead.
                    notice(f"{run.name}: {text}")
                for text in collecting.take_warnings(str(self.folder)):
                    notice(text)
            with storage_session():
                if run.entry.is_on_remote_volume:
                    curves.copy_results(run, self.folder)
                return run.conclude()
        except RovingError as error:
            return Ending("failed", str(error))

    def outcome(self) -> results.Outcome:
        ending = self.ending or Ending("running" if self.run else "waiting")
        is_own = self.run.owns_metrics(read_record(self.folder)) if self.run else self.verdict
        metrics = results.last_metrics(self.folder) if is_own or self.is_finished else {}
        name = self.run.name if self.run else self.name
        return results.Outcome(ending.state, ending.reason, metrics, name)
