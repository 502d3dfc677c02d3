"""`Run`: a handle on one run, from its submission until it is forgotten."""

import contextlib
import dataclasses
import functools
import glob
import json
import math
import os
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from roving._backends import errands
from roving._backends.base import JobStatus
from roving._backends.launcher import WORK, Launcher
from roving._errors import RovingError, Unreachable, UsageError, inform, notice
from roving._runs import call, endings, index, lookup, outputs
from roving._runs.index import Ending, Entry
from roving._runs.lease import live_holder
from roving._runs.metrics import read_metrics
from roving._runs.record import read_record

_LONGEST_PAUSE = 5.0
_LOG_LINES = 20
_SECONDS_OF_OUTAGE = 120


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


class Run:
    """A run, by its name or its folder. One submitted elsewhere is found `on` a target."""

    __module__ = "roving"

    def __init__(self, name: str | os.PathLike[str], on: str | None = None) -> None:
        self._take(lookup.find(name, on))

    @classmethod
    def _of(cls, entry: Entry, launcher: Launcher | None = None) -> Self:
        run = cls.__new__(cls)
        run._take(entry)
        if launcher:
            run._launcher = launcher
        return run

    def _take(self, entry: Entry) -> None:
        self.name, self._entry = entry.name, entry
        self._collector: threading.Thread | None = None
        self._why_not_collected = ""
        self._is_stranded = False
        """Whether its job has the only copy of its folder, and could not be reached for it."""
        self._lock = threading.RLock()
        self._gives_up = False
        """Whether a run that does not start is withdrawn. That is for its attached submitter."""
        self._concluding = threading.Lock()

    def __repr__(self) -> str:
        return f"Run({self.name!r})"

    def status(self) -> Status:
        """How it stands, and what each of its workers is doing."""
        status = self._summary(thorough=True)
        if status.state == "running":
            with contextlib.suppress(RovingError):
                return dataclasses.replace(status, workers=self._ask("status")["workers"])
        return status

    def logs(self, job: str | None = None) -> str:
        """All that it has printed so far, or all that one job's workers have."""
        return b"".join(data for _, data in self._output(False, job)).decode(errors="replace")

    def metrics(self) -> list[dict[str, Any]]:
        with outputs.reading(self._entry, self._launcher, "metrics.jsonl") as path:
            return read_metrics(path)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the end. Gives a function's value, or 0 for a command; a failure raises."""
        for _ in self._watch(timeout):
            pass
        ending = self._conclude()
        if self._entry.command[-1:] == [call.__name__]:
            name = call.RESULT.format(self._entry.id)
            with outputs.reading(self._entry, self._launcher, name) as path:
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
        if self._summary().state not in ("pending", "running"):
            return
        if not self._entry.job:
            raise RovingError(f"{self.name} was not started by Roving here. End its process.")
        if (status := self._look()) and status.state == "running":
            self._collect_at_end()
            if self._collector:  # The keeper waits only for a collector that has come.
                with contextlib.suppress(RovingError):
                    errands.answer(self._launcher, self._entry.job, "expect", WORK)
        self._update(was_asked_to_stop=True)
        self._launcher.stop(self._entry.job)
        self._update(ending=Ending("stopped"))
        self._conclude()

    def scale(self, workers: int) -> None:
        """Resize its pool; the largest, if it has several."""
        if not isinstance(workers, int) or workers < 1:
            raise UsageError(f"A pool needs at least 1 worker, not {workers!r}.")
        self._ask("scale", workers)

    def fetch(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Copy its run folder to this machine, as it stands, and say where."""
        entry = self._entry
        destination = os.path.abspath(folder or entry.local)
        if not entry.is_local:
            try:
                outputs.download(entry, self._launcher, "", destination)
            except FileNotFoundError:
                raise RovingError(f"{self.name} has written no run folder.") from None
        elif not os.path.isdir(entry.local):
            raise RovingError(f"The folder of {self.name}, {entry.local}, is gone.")
        elif os.path.realpath(destination) != os.path.realpath(entry.local):
            if Path(destination).resolve().is_relative_to(os.path.realpath(entry.local)):
                raise UsageError(f"Cannot copy {entry.local} into itself.")
            try:
                shutil.copytree(entry.local, destination, symlinks=True, dirs_exist_ok=True)
            except OSError as error:
                raise RovingError(f"Cannot copy to {destination}: {error}") from None
        if not (entry.is_local or entry.volume) and self._summary().exit_status is not None:
            self._update(local=destination, is_local=True)
        return Path(destination)

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return lookup.backend_of(self._entry).launcher()

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self._refresh()
            self._entry = replace(self._entry, **changes)
            if index.load(self._entry.id):
                index.save(self._entry)

    def _refresh(self) -> None:
        """Another terminal may have stopped or fetched it."""
        self._entry = index.load(self._entry.id) or self._entry

    def _look(self) -> JobStatus | None:
        return self._launcher.look(self._entry.job) if self._entry.job else None

    def _summary(self, thorough: bool = False) -> Status:
        """Only if `thorough` may it take a new job to find out."""
        self._refresh()
        entry, status = self._entry, None if self._entry.ending else self._look()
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
        entry, record = self._entry, None
        if entry.was_asked_to_stop:
            return Ending("stopped")
        needs_record = not status or (status.exit_status is None and not status.never_ran)
        if entry.is_local or (thorough and entry.volume and needs_record):
            with outputs.reading(entry, self._launcher, "run.json") as path:
                record = read_record(path.parent)
        if entry.earlier_logs and outputs.count_logs(entry.local) == entry.earlier_logs:
            record = None  # It is a predecessor's.
        ending = endings.judge(status, record)
        if status and status.never_ran:
            self._remove()  # The engine would try for ever.
        if ending != endings.UNKNOWN and (record or not (entry.volume and needs_record)):
            self._update(ending=ending)
        return ending

    def _remove(self) -> None:
        entry = self._entry
        if entry.job and not entry.is_foreign:
            remove = self._launcher.erase if entry.settings.get("down") else self._launcher.remove
            remove(entry.job)

    def _look_through_outages(self) -> JobStatus | None:
        deadline = time.monotonic() + _SECONDS_OF_OUTAGE
        while True:
            try:
                return self._look()
            except Unreachable as error:
                if time.monotonic() > deadline:
                    advice = f"It may be going on: try `roving logs -f {self.name}` later."
                    raise Unreachable(f"{error} {advice}") from None
                notice(f"{error} Waiting for it.")
                time.sleep(_LONGEST_PAUSE)

    def _watch(self, timeout: float | None = None) -> Iterator[JobStatus]:
        """Yield its job's status while it runs and as it ends, and explain each wait."""
        began = last_news = time.monotonic()
        said, patience = "", self._entry.settings.get("start_timeout", 600)
        while status := self._look_through_outages():
            self._gives_up &= status.state == "pending" and not status.restarts
            if status.state != "pending":
                if status.state == "running":
                    self._collect_at_end()
                before = time.monotonic()
                yield status
                if status.state == "ended":
                    return
                if time.monotonic() - before > 1 or said:
                    last_news, said = time.monotonic(), ""
            elif self._gives_up and time.monotonic() - began > patience:
                reason = f"It did not start in {patience:g} s (`start_timeout`): {status.reason}"
                self._update(ending=Ending("failed", reason))
                self._remove()
                return
            elif status.reason not in ("", said):
                inform(f"{self.name} is pending: {(said := status.reason)}")
            left = math.inf if timeout is None else began + timeout - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"{self.name} is still {status.state} after {timeout:g} s.")
            time.sleep(min(0.05 + (time.monotonic() - last_news) / 20, _LONGEST_PAUSE, left))

    def _output(self, follow: bool, job: str | None = None) -> Iterator[tuple[int, bytes]]:
        """From the engine while it has all of it, and else from the run folder."""
        entry, status = self._entry, None
        cursor: dict[str, Any] = {}
        pattern = f"job-{glob.escape(job)}.log" if job else outputs.OUTPUT
        from_engine = self._launcher.keeps_output and not job
        for status in self._watch() if follow else filter(None, [self._look()]):
            if from_engine and (follow or not (status.restarts and entry.volume)):
                is_live = follow and status.state == "running"
                yield from self._launcher.output(entry.job, is_live, cursor)
            elif follow:
                yield from self._saved_output(pattern, cursor)
        if status and not status.restarts and (status.state == "pending" or status.never_ran):
            return
        if not (from_engine and cursor) and (job or self._entry.is_local or entry.volume):
            yield from self._saved_output(pattern, cursor)

    def _saved_output(self, pattern: str, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        with outputs.reading(self._entry, self._launcher, "logs") as logs:
            earlier = self._entry.earlier_logs if pattern == outputs.OUTPUT else 0
            yield from ((1, data) for data in outputs.tail(logs, pattern, cursor, earlier))

    def _jobs_with_output(self) -> list[str]:
        with outputs.reading(self._entry, self._launcher, "logs") as logs:
            return sorted(path.stem.removeprefix("job-") for path in logs.glob("job-*.log"))

    def _collect_at_end(self) -> None:
        entry = self._entry
        if entry.volume or entry.is_local or not entry.folder or self._launcher.keeps_files:
            return

        def collect() -> None:
            try:
                outputs.collect(entry, self._launcher)
                self._update(is_local=True)
            except (RovingError, OSError) as error:
                self._why_not_collected = str(error)

        with self._lock:
            if not self._collector or not (self._collector.is_alive() or self._entry.is_local):
                self._collector = threading.Thread(target=collect, daemon=True)
                self._collector.start()

    def _conclude(self) -> Ending:
        """After the end: save what would be lost, and leave nothing on the engine."""
        with self._concluding:
            return self._save_and_remove()

    def _save_and_remove(self) -> Ending:
        if self._collector:
            self._collector.join()
        self._refresh()
        entry = self._entry
        is_only_in_job = bool(entry.folder) and not (entry.is_local or entry.volume)
        try:
            if is_only_in_job and self._launcher.keeps_files and self._look():
                outputs.download(entry, self._launcher, "", entry.local)
                self._update(is_local=True)
        except FileNotFoundError:
            pass  # It ended before it had one.
        except Unreachable as error:
            self._is_stranded = True
            notice(f"{error} The run folder is still there, for `roving fetch {self.name}`.")
            status = self._summary()
            return Ending(status.state, status.reason, status.exit_status)
        status = self._summary(thorough=True)
        # Otherwise the engine's log is all that there is.
        if self._entry.is_local or entry.volume or entry.settings.get("down"):
            self._remove()
        if is_only_in_job and not self._launcher.keeps_files and status.exit_status is not None:
            why = self._why_not_collected or "No one was attached as it ended."
            notice(f"The run folder of {self.name} was lost with its job. {why}")
        if entry.settings.get("down"):
            self._launcher.sweep()
        return Ending(status.state, status.reason, status.exit_status)

    def _ask(self, *request: object) -> dict[str, Any]:
        if (state := self._summary().state) != "running" or not self._entry.job:
            raise RovingError(f"{self.name} is {state}, and its driver cannot be asked.")
        errand = "ask", self._entry.control, json.dumps(request)
        try:
            reply = json.loads(errands.answer(self._launcher, self._entry.job, *errand))
        except (FileNotFoundError, ValueError):
            raise RovingError(f"{self.name} has started no workers of Roving's yet.") from None
        if "error" in reply:
            raise RovingError(reply["error"])
        return dict(reply)
