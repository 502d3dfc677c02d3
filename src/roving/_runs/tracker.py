"""Following a run's job from outside, from its submission until nothing of it is on the engine.

Three witnesses know of a run: the index, its engine and its folder. Any may be silent or stale, and
another terminal may be following the same run. So an ending is kept in the index once it is sure,
and a job is removed only once its folder is somewhere else.
"""

import contextlib
import dataclasses
import functools
import json
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from roving._backends import errands
from roving._backends.base import JobStatus
from roving._backends.launcher import WORK, Launcher
from roving._errors import RovingError, Unreachable
from roving._notices import inform, notice
from roving._runs import endings, index, lookup, outputs
from roving._runs.index import Ending, Entry
from roving._runs.lease import live_holder
from roving._runs.record import read_record

SECONDS_OF_OUTAGE = 120
_LONGEST_PAUSE = 5.0


@dataclasses.dataclass(frozen=True)
class Status:
    name: str
    target: str
    state: str
    """`pending`, `running`, `finished`, `failed` or `stopped`; `ended` if it left no word how."""
    reason: str
    exit_status: int | None
    host: str
    folder: str
    workers: list[dict[str, Any]]
    """Each has `name`, `job`, `job_id` (the engine's), `host`, `pid`, `state`, `reason`,
    `tasks_done` and `busy_share`."""


class Tracker:
    def __init__(self, entry: Entry, launcher: Launcher | None = None) -> None:
        self.name, self.entry = entry.name, entry
        if launcher:
            self.launcher = launcher
        self.gives_up = False
        """Whether a run that does not start is withdrawn. That is for its attached submitter."""
        self.is_stranded = False
        """Whether its job has the only copy of its folder, and could not be reached for it."""
        self._collector: threading.Thread | None = None
        self._why_not_collected = ""
        self._lock = threading.RLock()
        self._concluding = threading.Lock()

    @functools.cached_property
    def launcher(self) -> Launcher:
        return lookup.backend_of(self.entry).launcher()

    def update(self, **changes: Any) -> None:
        with self._lock:
            self._refresh()
            self.entry = replace(self.entry, **changes)
            if index.load(self.entry.id):
                index.save(self.entry)

    def _refresh(self) -> None:
        """Another terminal may have stopped or fetched it."""
        self.entry = index.load(self.entry.id) or self.entry

    def reading(self, name: str) -> contextlib.AbstractContextManager[Path]:
        return outputs.reading(self.entry, self.launcher, name)

    def look(self) -> JobStatus | None:
        return self.launcher.look(self.entry.job) if self.entry.job else None

    def is_live(self) -> bool:
        return self.summary().state in ("pending", "running")

    def summary(self, thorough: bool = False) -> Status:
        """Only if `thorough` may it take a new job to find out."""
        self._refresh()
        entry, status = self.entry, None if self.entry.ending else self.look()
        if status and status.state != "ended":
            ending = Ending(status.state, status.reason)
        elif not entry.job and live_holder(Path(entry.local)):
            ending = Ending("running")
        else:
            ending = entry.ending or self._learn_ending(status, thorough)
        facts = ending.state, ending.reason, ending.exit_status, status.host if status else ""
        return Status(self.name, entry.target, *facts, entry.shown_folder, [])

    def _learn_ending(self, status: JobStatus | None, thorough: bool) -> Ending:
        self._refresh()
        entry, record = self.entry, None
        if entry.was_asked_to_stop:
            return Ending("stopped")
        needs_record = not status or (status.exit_status is None and not status.never_ran)
        if entry.is_local or (thorough and entry.volume and needs_record):
            with self.reading("run.json") as path:
                record = read_record(path.parent)
        if entry.earlier_logs and outputs.count_logs(entry.local) == entry.earlier_logs:
            record = None  # It is a predecessor's.
        ending = endings.judge(status, record)
        if status and status.never_ran:
            self._remove()  # The engine would try for ever.
        if ending != endings.UNKNOWN and (record or not (entry.volume and needs_record)):
            self.update(ending=ending)
        return ending

    def watch(self, timeout: float | None = None) -> Iterator[JobStatus]:
        """Yield its job's status while it runs and as it ends, and explain each wait."""
        began = last_news = time.monotonic()
        said, patience = "", self.entry.settings.get("start_timeout", 600)
        while status := self._look_through_outages():
            self.gives_up &= status.state == "pending" and not status.restarts
            if status.state != "pending":
                if status.state == "running":
                    self.collect_at_end()
                before = time.monotonic()
                yield status
                if status.state == "ended":
                    return
                if time.monotonic() - before > 1 or said:
                    last_news, said = time.monotonic(), ""
            elif self.gives_up and time.monotonic() - began > patience:
                reason = f"It did not start in {patience:g} s (`start_timeout`): {status.reason}"
                self.update(ending=Ending("failed", reason))
                self._remove()
                return
            elif status.reason not in ("", said):
                inform(f"{self.name} is pending: {(said := status.reason)}")
            left = math.inf if timeout is None else began + timeout - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"{self.name} is still {status.state} after {timeout:g} s.")
            time.sleep(min(0.05 + (time.monotonic() - last_news) / 20, _LONGEST_PAUSE, left))

    def _look_through_outages(self) -> JobStatus | None:
        deadline = time.monotonic() + SECONDS_OF_OUTAGE
        while True:
            try:
                return self.look()
            except Unreachable as error:
                if time.monotonic() > deadline:
                    advice = f"It may be going on: try `roving logs -f {self.name}` later."
                    raise Unreachable(f"{error} {advice}") from None
                notice(f"{error} Waiting for it.")
                time.sleep(_LONGEST_PAUSE)

    def wait(self, timeout: float | None = None) -> Ending:
        for _ in self.watch(timeout):
            pass
        return self.conclude()

    def ask(self, *request: object) -> dict[str, Any]:
        """Put a request to its driver's control socket."""
        if (state := self.summary().state) != "running" or not self.entry.job:
            raise RovingError(f"{self.name} is {state}, and its driver cannot be asked.")
        errand = "ask", self.entry.control, json.dumps(request)
        try:
            reply = json.loads(errands.answer(self.launcher, self.entry.job, *errand))
        except (FileNotFoundError, ValueError):
            raise RovingError(f"{self.name} has started no workers of Roving's yet.") from None
        if "error" in reply:
            raise RovingError(reply["error"])
        return dict(reply)

    def stop(self) -> None:
        if not self.is_live():
            return
        if not self.entry.job:
            raise RovingError(f"{self.name} was not started by Roving here. End its process.")
        if (status := self.look()) and status.state == "running":
            self.collect_at_end()
            if self._collector:  # The keeper waits only for a collector that has come.
                with contextlib.suppress(RovingError):
                    errands.answer(self.launcher, self.entry.job, "expect", WORK)
        self.update(was_asked_to_stop=True)
        self.launcher.stop(self.entry.job)
        self.update(ending=Ending("stopped"))
        self.conclude()

    def collect_at_end(self) -> None:
        """Have a thread wait in its job for a folder that would end with it."""
        if not self.entry.is_only_in_job or self.launcher.keeps_files:
            return
        with self._lock:
            if not self._collector or not (self._collector.is_alive() or self.entry.is_local):
                self._collector = threading.Thread(target=self._collect, daemon=True)
                self._collector.start()

    def _collect(self) -> None:
        try:
            outputs.collect(self.entry, self.launcher)
            self.update(is_local=True)
        except (RovingError, OSError) as error:
            self._why_not_collected = str(error)

    def conclude(self) -> Ending:
        """After the end: save what would be lost, and leave nothing on the engine."""
        with self._concluding:
            status = self._save_and_remove()
        return Ending(status.state, status.reason, status.exit_status)

    def _save_and_remove(self) -> Status:
        if self._collector:
            self._collector.join()
        self._refresh()
        entry = self.entry
        try:
            if entry.is_only_in_job and self.launcher.keeps_files and self.look():
                outputs.download(entry, self.launcher, "", entry.local)
                self.update(is_local=True)
        except FileNotFoundError:
            pass  # It ended before it had one.
        except Unreachable as error:
            self.is_stranded = True
            notice(f"{error} The run folder is still there, for `roving fetch {self.name}`.")
            return self.summary()
        status = self.summary(thorough=True)
        # Otherwise the engine's log is all that there is.
        if self.entry.is_local or entry.volume or entry.settings.get("down"):
            self._remove()
        is_lost = entry.is_only_in_job and not self.launcher.keeps_files
        if is_lost and status.exit_status is not None:
            why = self._why_not_collected or "No one was attached as it ended."
            notice(f"The run folder of {self.name} was lost with its job. {why}")
        if entry.settings.get("down"):
            self.launcher.remove_leftovers()
        return status

    def _remove(self) -> None:
        entry = self.entry
        if entry.job and not entry.is_foreign:
            remove = self.launcher.erase if entry.settings.get("down") else self.launcher.remove
            remove(entry.job)
