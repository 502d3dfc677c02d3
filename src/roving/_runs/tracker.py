"""Following a run's job from outside, from its submission until nothing of it is on the engine.

Three sources know of a run: the index, its engine and its folder. Any may be silent or stale, and
another terminal may be following the same run. So an ending is kept in the index once it is sure,
and nothing is deleted on the engine until a copy of it is here.
"""

import contextlib
import functools
import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from roving._config import Settings
from roving._errors import RovingError, Unreachable
from roving._messages import first_few, inform, notice
from roving._runner import run_record
from roving._runner.predecessors import why_cancelled
from roving._runs import index, lookup, outputs
from roving._runs.index import Ending, Entry
from roving._runs.lease import live_holder
from roving._runs.record import Record, read_metrics, read_record
from roving._runs.status import (
    LIVE,
    OUT_OF_MEMORY,
    UNKNOWN,
    RunStatus,
    judge,
    judge_failed_stop,
    judge_stop,
)
from roving.backends import Backend, DriverJobs, Gone, JobStatus, NotThere, storage_session
from roving.backends import _remote_commands as remote_commands

SECONDS_OF_OUTAGE = 120
_SECONDS_QUEUED = 7 * 86400.0
LONGEST_PAUSE = 5.0
_STOPPING_AT_ONCE = 16
_WAITS = "it waits for"
_UNSURE = "Whether it saved its work is unknown."
CANCELLED = 3
"""The exit status of a follower's controller that has found a predecessor not to finish."""


def waits_for(names: Sequence[str]) -> str:
    """Say why a run is pending that is to follow these, or with none is one of many."""
    return f"{_WAITS} {first_few(names) or 'its turn'}"


def pause(since: float, most: float = LONGEST_PAUSE) -> None:
    """Sleep between two looks at a job: the longer, the longer there has been no news."""
    time.sleep(min(0.05 + (time.monotonic() - since) / 20, LONGEST_PAUSE, most))


class Tracker:
    """Follows one run, and stops, fetches and removes it. `Run` is its public face."""

    def __init__(self, entry: Entry, backend: Backend | None = None) -> None:
        self.name, self.entry = entry.name, entry
        if backend:
            self.backend = backend
        self.gives_up = False
        """Whether a run that does not start is withdrawn. That is for its attached submitter."""
        self._has_tried = False
        self._lock = threading.RLock()
        self._concluding = threading.Lock()

    @functools.cached_property
    def backend(self) -> Backend:
        return lookup.backend_of(self.entry)

    @property
    def drivers(self) -> DriverJobs:
        return self.backend.drivers

    def update(self, **changes: Any) -> None:
        """Change the run's entry, here and in the index."""
        self._change(lambda entry: replace(entry, **changes))

    def _change(self, change: Callable[[Entry], Entry]) -> None:
        with self._lock:
            self.entry = index.change(self.entry.id, change) or change(self.entry)

    def _keep(self, ending: Ending) -> Ending:
        """Store how the run ended and return it, unless another watcher has been first."""
        self._change(lambda entry: replace(entry, ending=entry.ending or ending))
        return self.entry.ending or ending

    def _refresh(self) -> None:
        """Read the entry again, since another terminal may have stopped or fetched the run."""
        with self._lock:
            self.entry = index.load(self.entry.id) or self.entry

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Give a path on this machine for a file or folder of the run. It may not exist."""
        with contextlib.ExitStack() as stack:
            copy = None
            if not (self.is_waiting() or self._has_come_home()):
                storage = self.backend.storage
                try:
                    copy = stack.enter_context(outputs.reading(self.entry, storage, name))
                except RovingError:
                    if not self._has_come_home():
                        raise
            yield copy if copy and not self._has_come_home() else Path(self.entry.local, name)

    def _has_come_home(self) -> bool:
        """Whether its folder is here. Any watcher may fetch it, and delete the engine's copy."""
        if not self.entry.has_folder_here:
            self._refresh()
        return self.entry.has_folder_here

    def _read_record(self) -> Record | None:
        with self.reading("run.json") as path:
            return read_record(path.parent)

    def engines_log(self, job: str) -> bytes:
        """Return all that the engine has kept of a job's output."""
        return b"".join(data for _, data in self.drivers.output(job, False, {}))

    def job_status(self) -> JobStatus | None:
        """Ask the engine about the run's job. One that follows others may not have a job yet."""
        status = self._own_status()
        if not (self.entry.after and status and status.state == "pending" and not status.restarts):
            return status
        if self.entry.array and not (self.entry.job or self.entry.controller):
            # Its waiter looks once for the whole array, where each run would look for itself.
            return status
        going, why = self._survey_predecessors()
        if why:
            return JobStatus("ended", "can never start", permanent=True)
        has_no_news = self.entry.job or self.entry.controller  # A waiter here keeps it up to date.
        return status._replace(reason=waits_for(going)) if going and has_no_news else status

    def _own_status(self) -> JobStatus | None:
        if self.is_waiting() and (status := self._status_of_wait()):
            return status
        return self.drivers.status(self.entry.job) if self.entry.job else None

    def _status_of_wait(self) -> JobStatus | None:
        """Ask whatever is to submit the run. Returns None if that has been done."""
        said = index.last_words_of_waiter(self.entry.waiter)
        if not self.is_waiting():  # The waiter's work is done, and it has gone for that.
            return None
        waiting = JobStatus("pending", self.entry.waiting, queued=True)
        if said is None:
            return waiting
        if not (job := self.entry.controller):
            reason = f"was never submitted: the process that waited to do so has gone. {said}"
            return JobStatus("ended", reason.strip(), permanent=True)
        status = self.drivers.status(job) or JobStatus("ended", "has gone")
        if status.state != "ended":
            return waiting
        if self._take_over_from_controller(has_submitted=status.exit_status == 0):
            return None
        said = self.engines_log(job).decode(errors="replace").strip().rpartition("\n")[2]
        if status.exit_status == CANCELLED:
            self._cancel(Ending("cancelled", self._survey_predecessors()[1] or said))
            return None
        reason = f"was never submitted: the job that waited to do so {status.reason}. {said}"
        return JobStatus("ended", reason.strip(), permanent=True)

    def _take_over_from_controller(self, has_submitted: bool = False) -> bool:
        """Learn the job that its ended controller has submitted. False if there is none."""
        if not ((job := lookup.job_of(self.entry, self.backend)) or has_submitted):
            return not self.is_waiting()  # Another terminal may have seen it to its end.
        self._change(lambda e: replace(e, job=job, waiter="", waiting="") if e.is_waiting else e)
        self._remove_controller()
        return True

    def _remove_controller(self) -> None:
        if (job := self.entry.controller) and not self.entry.is_foreign:
            if (status := self.drivers.status(job)) and status.state != "ended":
                self.drivers.stop(job)
            self.drivers.remove(job)
            self.backend.storage.release(job)
            self.update(controller="")

    def is_waiting(self) -> bool:
        """Whether it is still with its waiter, and so has no job."""
        if self.entry.is_waiting:
            self._refresh()
        return self.entry.is_waiting

    @functools.cached_property
    def _predecessors(self) -> list["Tracker"]:
        return [Tracker(entry) for entry in map(index.load, self.entry.after) if entry]

    def _survey_predecessors(self) -> tuple[list[str], str]:
        """Name the runs that it still waits for, and say why it is cancelled, if it is."""
        going = []
        for run in self._predecessors:
            run._refresh()
            # Not its summary, which would ask in turn about all of a long chain.
            if not run.entry.ending and (status := run._own_status()) and status.state != "ended":
                going.append(run.name)
            elif (state := run.summary().state) in ("failed", "stopped", "cancelled"):
                return [], why_cancelled(run.name, state)
        return going, ""

    def is_awaited(self) -> bool:
        """Whether a run that is to follow it has yet to start."""
        followers = (Tracker(entry) for entry in index.followers(self.entry) if not entry.ending)
        return any(run.summary().state == "pending" for run in followers)

    def is_live(self) -> bool:
        return self.summary().state in LIVE

    def is_held(self) -> bool:
        """Whether the controller of a follower has yet to read its files from the engine."""
        followers = (Tracker(e) for e in index.followers(self.entry) if self.entry.id in e.holds)
        waits = (run._status_of_wait() for run in followers if run.is_waiting())
        return any(status and status.state == "pending" for status in waits)

    def _conclude_held(self) -> None:
        """Conclude the runs that its controller read. Their files must come home before its own."""
        for entry in filter(None, map(index.load, self.entry.holds)):
            if entry.is_held or (entry.needs_fetch and not entry.is_controller):
                Tracker(entry).conclude()

    def summary(self, thorough: bool = False) -> RunStatus:
        """Say how the run stands. Only if `thorough` may it start a job to read its record."""
        self._refresh()
        status = None if self.entry.ending else self.job_status()
        entry = self.entry
        if status and status.state != "ended":
            ending = Ending(status.state, status.reason)
        elif not entry.job and live_holder(Path(entry.local)):
            ending = Ending("running")
        else:
            ending = entry.ending or self._learn_ending(status, thorough)
        facts = ending.state, ending.reason, ending.exit_status, status.host if status else ""
        return RunStatus(self.name, entry.target, *facts, entry.shown_folder, [])

    def _learn_ending(self, status: JobStatus | None, thorough: bool) -> Ending:
        self._refresh()
        entry, record = self.entry, None
        if entry.has_folder_here and entry.job and not entry.sweep:
            outputs.collect_workspace(entry)
        if entry.ending:  # Another watcher has learned it, and may have removed the job since.
            return entry.ending
        if entry.was_asked_to_stop and entry.is_waiting:
            return self._cancel(Ending("stopped"))
        if entry.was_asked_to_stop:
            return self._ending_after_stop(thorough)
        has_started = entry.job and os.path.exists(run_record.mark_of(entry.local, entry.id))
        if not has_started and (why := self._survey_predecessors()[1]):
            return self._cancel(Ending("cancelled", why))
        if entry.is_waiting and status:
            return self._cancel(judge(status, None))
        needs_record = not status or (status.exit_status is None and not status.never_ran)
        if entry.has_folder_here or (thorough and entry.is_on_volume and needs_record):
            record = self._read_record()
        if self._is_anothers(record):
            record = None
        ending = judge(status, record)
        if status and status.never_ran:
            self._withdraw(status)  # The engine would try for ever.
        if ending != UNKNOWN and (record or not (entry.is_on_volume and needs_record)):
            return self._keep(ending)
        return ending

    def _ending_after_stop(self, thorough: bool) -> Ending:
        """Learn whether it saved its work, and store that once it is sure.

        Only if `thorough` is a record read from far away.
        """
        entry, record = self.entry, None
        if not entry.has_no_files and (entry.has_folder_here or entry.folder):
            if not (thorough or entry.has_folder_here):
                return Ending("stopped", f"{_UNSURE} Its run.json is yet to be read.")
            try:
                record = self._read_record()
            except Gone:
                pass
            except RovingError as error:
                return Ending("stopped", f"{_UNSURE} {error}")
        return self._keep(judge_stop(record if record and record.submission == entry.id else None))

    def _cancel(self, ending: Ending) -> Ending:
        """End a run that has not started, and never will."""
        self._change(lambda e: replace(e.without_files_away(), ending=e.ending or ending))
        self._remove_controller()
        self._remove()
        return self.entry.ending or ending

    def _is_anothers(self, record: Record | None) -> bool:
        """Whether its folder, which has this record, still shows an earlier run, or a later one."""
        entry = self.entry
        is_reused = entry.has_folder_here and entry.earlier_logs
        if is_reused and outputs.count_logs(entry.local) == entry.earlier_logs:
            return True  # Nothing has started there since it was submitted.
        # A training is one run through all of its submissions.
        if not (record and record.submission and entry.id) or record.algorithm:
            return False
        return record.submission != entry.id

    def owns_metrics(self, record: Record | None) -> bool:
        """Whether the metrics beside this record are its own. Until it starts, they are not."""
        if self.entry.is_training or (record and record.algorithm):
            return True
        if self.entry.ending and self.entry.ending.state == "finished":
            return True
        return not self._is_anothers(record)

    def metrics(self) -> list[dict[str, Any]]:
        """Read the metrics that this submission has logged."""
        entry, record = self.entry, None
        if entry.has_folder_here and entry.id:
            aside = Path(entry.local, run_record.EARLIER).glob(f"*-{entry.id}/metrics.jsonl")
            if path := next(aside, None):  # A successor has the folder.
                return read_metrics(path)
        if (entry.has_folder_here or entry.is_on_volume) and not entry.is_training:
            record = self._read_record()
        if not self.owns_metrics(record):
            return []
        with self.reading("metrics.jsonl") as path:
            return read_metrics(path)

    def watch(self, timeout: float | None = None) -> Iterator[JobStatus]:
        """Yield its job's status while it runs and as it ends, and explain each wait."""
        began = began_to_start = last_news = time.monotonic()
        said, patience = "", self.entry.settings.get("start_timeout", 600)
        give_up_at = began + patience
        while status := self._poll_through_outages():
            self.gives_up &= status.state == "pending" and not status.restarts
            if self.entry.is_waiting or status.reason.startswith(_WAITS):  # Its turn is to come.
                began_to_start = time.monotonic()
                give_up_at = began_to_start + patience
            elif status.queued and patience == self.backend.start_timeout:  # The user has set none.
                give_up_at = min(time.monotonic() + patience, began_to_start + _SECONDS_QUEUED)
            if status.state != "pending":
                before = time.monotonic()
                yield status
                if status.state == "ended":
                    return
                if time.monotonic() - before > 1 or said:
                    last_news, said = time.monotonic(), ""
            elif self.gives_up and time.monotonic() > give_up_at:
                seconds = round(give_up_at - began_to_start, 3)
                reason = f"It did not start in {seconds:g} s (`start_timeout`): {status.reason}"
                self.update(ending=Ending("failed", reason))
                self._withdraw(status)
                return
            elif status.reason not in ("", said):
                inform(f"{self.name} is pending: {(said := status.reason)}")
            left = math.inf if timeout is None else began + timeout - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"{self.name} is still {status.state} after {timeout:g} s.")
            pause(last_news, left)

    def _poll_through_outages(self) -> JobStatus | None:
        deadline = time.monotonic() + SECONDS_OF_OUTAGE
        while True:
            try:
                return self.job_status()
            except Unreachable as error:
                if time.monotonic() > deadline:
                    advice = f"It may be going on: try `roving logs -f {self.name}` later."
                    raise Unreachable(f"{error} {advice}") from None
                notice(f"{error} Waiting for it.")
                time.sleep(LONGEST_PAUSE)

    def wait(self, timeout: float | None = None) -> Ending:
        """Wait for the run's end, and conclude it."""
        for _ in self.watch(timeout):
            pass
        return self.conclude()

    def ask(self, *request: object) -> dict[str, Any]:
        """Put a request to its driver's control socket."""
        if (state := self.summary().state) != "running" or not self.entry.job:
            raise RovingError(f"{self.name} is {state}, and its driver cannot be asked.")
        operation = "ask", self.entry.control, json.dumps(request)
        try:
            reply = json.loads(remote_commands.answer(self.drivers, self.entry.job, *operation))
        except (FileNotFoundError, ValueError):
            raise RovingError(f"{self.name} has started no workers of Roving's yet.") from None
        if "error" in reply:
            raise RovingError(reply["error"])
        return dict(reply)

    def stop(self) -> None:
        """Stop the run if it is live, and conclude it."""
        if not self.is_live():
            return
        is_first_stop = not self.entry.was_asked_to_stop
        if self._call_off():
            return
        if not self.entry.job:
            raise RovingError(f"{self.name} was not started by Roving here. End its process.")
        status = self.job_status()
        self.update(was_asked_to_stop=True)
        exit_status = self.drivers.stop(self.entry.job)
        # After a stop that was interrupted, a job that has run may be pending again.
        if status and status.state == "pending" and (is_first_stop or not status.restarts):
            self.update(ending=Ending("stopped"))
            self.expect_no_files(status)
        elif exit_status:  # No other watcher can know this, so it replaces what they have stored.
            self.update(ending=judge_failed_stop(exit_status))
        with self._alone():  # Or another watcher could remove the record while it is being read.
            if not self.entry.ending:
                self._ending_after_stop(thorough=True)
            ending = self._conclude()
        if ending.reason:
            notice(f"{self.name}: {ending.reason}")

    def _call_off(self) -> bool:
        """Stop a run that its waiter has not submitted. False if it has."""
        if not self.entry.is_waiting:
            return False
        with index.fetching(self.entry):
            if self.is_waiting() and (job := self.entry.controller):
                self.update(was_asked_to_stop=True)
                self.drivers.stop(job)
                self._take_over_from_controller()
            if self.is_waiting():
                self._cancel(Ending("stopped"))
            elif not self.entry.ending:
                return False
        self._conclude_held()
        return True

    def expect_no_files(self, status: JobStatus) -> None:
        """Note that a job that is withdrawn has written nothing, unless it had started before."""
        if not status.restarts:
            self._change(Entry.without_files_away)

    def discard(self) -> None:
        """Give up the files that have not been fetched, so that its job can be removed."""
        self._change(Entry.without_changes_away)
        self.update(is_foreign=False, settings={**self.entry.settings, "discard": True})

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Within this block, no other thread or terminal fetches or removes this run."""
        self._conclude_held()
        is_here = self.entry.has_everything_here
        with self._concluding, contextlib.nullcontext() if is_here else index.fetching(self.entry):
            self._refresh()
            with storage_session():
                yield

    def fetch(self, destination: str) -> None:
        """Bring all of its files, as they stand. If it has ended, remove its job too."""
        with self._alone():
            is_final = not self.is_live()
            try:
                if not self.entry.has_folder_here:
                    self._fetch_folder(destination, is_final)
                self._fetch_changes(is_final, math.inf)
            except Gone:
                self.update(is_lost=is_final)
                raise
            if is_final and self.entry.job:
                self._conclude()

    def _fetch_folder(self, destination: str, is_final: bool) -> None:
        self._record_lack_of_memory()
        outputs.fetch_folder(self.entry, self.backend.storage, destination)
        if is_final:
            self._change(lambda entry: entry.with_folder_fetched(destination))

    def _fetch_changes(self, is_final: bool, megabytes: float) -> None:
        entry, storage = self.entry, self.backend.storage
        if not entry.has_changes_away:
            return
        outputs.fetch_changes(entry, storage, megabytes, is_final)
        if is_final:  # First, so that no one fetches what is half deleted.
            self._change(Entry.without_changes_away)
        if is_final and entry.is_on_volume and not entry.is_foreign:
            if self.is_held():
                self.update(is_held=True, held_stash=entry.place.stash)
            else:
                outputs.delete(entry, storage, entry.place.stash)

    def conclude(self) -> Ending:
        """Fetch what an ended run would lose, and then remove its job."""
        with self._alone():
            return self._conclude()

    def _conclude(self) -> Ending:
        self._bring_home()
        status, entry = self.summary(thorough=True), self.entry
        self._record_lack_of_memory()
        down = entry.settings.get("down")
        # Of an image's own command, the engine's log is all that there is.
        if status.state not in LIVE and not entry.has_files_away and (entry.folder or down):
            self._remove()
        if down:
            self.drivers.remove_leftovers()
        return Ending(status.state, status.reason, status.exit_status)

    def _record_lack_of_memory(self) -> None:
        """Write the run's end in its `run.json`, if the kernel has killed its job runner too."""
        entry, ending = self.entry, self.entry.ending
        if not (ending and ending.exit_status and ending.reason.startswith(OUT_OF_MEMORY)):
            return
        if entry.is_foreign or not (entry.has_folder_here or entry.is_on_volume):
            return
        facts = entry.id, ending.exit_status, ending.reason
        with contextlib.suppress(RovingError, OSError), self.reading("run.json") as path:
            if run_record.record_killed(str(path.parent), *facts) and not entry.has_folder_here:
                with outputs.opened(entry, self.backend.storage) as files:
                    files.upload(str(path), f"{entry.folder}/run.json", exactly=True)

    def bring_home(self) -> None:
        """Fetch what an ended run has nowhere else. What cannot come stays, with a notice."""
        with self._alone():
            self._bring_home()

    def _bring_home(self) -> None:
        if not self.entry.has_files_away or self._has_tried or self.is_live():
            return
        self._has_tried, was_lost = True, self.entry.is_lost
        if was_lost:
            self.update(is_lost=False)
        try:
            if self.entry.has_lost_its_home:
                raise RovingError(f"The working folder of {self.name}, {self.entry.home}, is gone.")
            if self.entry.is_only_in_job:
                try:
                    self._fetch_folder(self.entry.local, is_final=True)
                except NotThere:  # It ended before it had one.
                    outputs.keep_log(self.entry, self.engines_log(self.entry.job))
                    self._change(lambda entry: entry.with_folder_fetched(entry.local))
            limit = self.entry.settings.get("fetch_limit", Settings().fetch_limit)
            self._fetch_changes(True, limit)
        except Gone as error:
            if not was_lost:
                notice(str(error))
            self.update(is_lost=True)
        except RovingError as error:
            notice(
                f"{error} Its files are still there: get them with `roving fetch {self.entry.id}`, "
                f"or give them up with `roving clean --discard {self.entry.id}`."
            )

    def _withdraw(self, status: JobStatus) -> None:
        """End a job that cannot start."""
        self.expect_no_files(status)
        if not self.entry.has_files_away:
            self._remove()
        elif not self.entry.is_foreign:
            self.drivers.stop(self.entry.job)

    def _remove(self) -> None:
        entry = self.entry
        if entry.job and not entry.is_foreign:
            if entry.ending and entry.ending.state == "finished" and self.is_held():
                self.update(is_held=True)
                return
            if entry.held_stash:
                outputs.delete(entry, self.backend.storage, entry.held_stash)
            if entry.is_held:
                self.update(is_held=False, held_stash="")
            remove = self.drivers.erase if entry.settings.get("down") else self.drivers.remove
            remove(entry.job)
            self.backend.storage.release(entry.job)


def stop_all(runs: Sequence[Tracker]) -> int:
    """Stop these runs, and count the live ones. Pending runs go first, or they would start."""
    called_off = {run for run in reversed(runs) if run._call_off()}
    states = {run: run.summary().state for run in runs if run not in called_off}
    pending = [run for run, state in states.items() if state == "pending"]
    running = [run for run, state in states.items() if state == "running"]
    for run in pending:
        run.update(was_asked_to_stop=True)
        is_away = run.entry.has_files_away or run.entry.is_only_in_job
        if is_away and (status := run.job_status()) and status.state == "pending":
            run.expect_no_files(status)
    for target in {run.entry.target for run in pending}:
        alike = [run for run in pending if run.entry.target == target]
        alike[0].drivers.cancel_pending([run.entry.job for run in alike])
    with ThreadPoolExecutor(_STOPPING_AT_ONCE) as threads:
        list(threads.map(Tracker.stop, running))
        list(threads.map(Tracker.conclude, pending))
    return len(called_off) + len(pending) + len(running)
