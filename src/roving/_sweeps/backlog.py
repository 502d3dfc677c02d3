"""The runs of a sweep that are still to be queued, since a site limits the jobs that a user has.

An attached sweep submits them as room appears. A detached one stores them, with the code that they
were given, and a recurring job does the same. So it needs no process on the login node.
Whoever reads or changes the backlog holds the lease of the sweep's folder.
"""

import contextlib
import dataclasses
import os
import pickle
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from msgspec.structs import replace

from roving import backends
from roving._errors import QueueFull, RovingError, Unreachable, UsageError
from roving._interpreter import python_command
from roving._messages import counted, inform, notice, say, show_notices
from roving._runs import index, sweep_record
from roving._runs.files import write_whole, writing
from roving._runs.lease import Lease, live_holder
from roving._runs.signals import DeferredSignals
from roving._runs.sweep_controllers import backlog_file, forget_backlog, note_recurring_job
from roving._runs.tracker import Tracker
from roving.backends import DriverSpec, Settings

LOG = "sweep.log"
_SECONDS_FOR_A_TURN = 30.0
_MOST_AWAITED = 50


class UnsentRun(NamedTuple):
    """All that is needed to submit one run and record it."""

    spec: DriverSpec
    entry: index.Entry
    predecessors: Sequence[index.Entry]


@dataclasses.dataclass
class _Batch:
    """Runs that one command prepared, and that so have the same settings and code."""

    settings: Settings
    at_once: int
    runs: list[UnsentRun]
    working_folder: str = dataclasses.field(default_factory=os.getcwd)


@dataclasses.dataclass
class Backlog:
    """The unsent runs of the sweep in `folder`."""

    folder: Path
    _batches: list[_Batch] = dataclasses.field(default_factory=list)
    _job: tuple[Settings, str] | None = None
    """The recurring job. The backlog is stored for as long as it has one."""
    _room: int | None = None
    """How many of the sweep's jobs the site had taken when it last refused one."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Read the stored backlog. It is void if its job has ended, as by `scancel`."""
        backlog = cls._stored(folder)
        if backlog._job:
            status = backends.create(backlog._job[0]).drivers.status(backlog._job[1])
            if status and status.state != "ended":
                return backlog
            backlog.dismiss_job()
        return cls(folder)

    @classmethod
    def _stored(cls, folder: Path) -> Self:
        try:
            backlog: Self = pickle.loads(backlog_file(folder).read_bytes())
        except Exception:  # It is missing, or another release wrote it.
            return cls(folder)
        for batch in backlog._batches:  # Its last reader may have been killed before it could save.
            batch.runs = [run for run in batch.runs if not index.load(run.entry.id)]
        return backlog

    @property
    def folders(self) -> set[str]:
        """The run folders of its runs."""
        return {run.entry.local for batch in self._batches for run in batch.runs}

    @property
    def has_job(self) -> bool:
        return self._job is not None

    def add(self, settings: Settings, at_once: int, runs: Sequence[UnsentRun]) -> None:
        # Secrets must not be stored. They are read from the environment again when they are sent.
        runs = [run._replace(spec=run.spec._replace(secrets={})) for run in runs]
        self._batches.append(_Batch(settings, at_once, runs))

    def top_up(self, going: Sequence[Tracker]) -> list[Tracker]:
        """Submit the runs that there is room for beside those that are `going`, and return them."""
        sent: list[Tracker] = []
        try:
            for batch in self._batches:
                while batch.runs and (count := self._to_try(batch, len(going) + len(sent))) > 0:
                    sent += (taken := self._submit(batch, count, [*going, *sent]))
                    if len(taken) < count:
                        self._room = len(going) + len(sent)
                        return sent
        except QueueFull as error:
            self._room = len(going) + len(sent)
            if not self._room:
                notice(f"{error} The sweep waits for room.")
        finally:
            self._batches = [batch for batch in self._batches if batch.runs]
            self.save()
        return sent

    def _to_try(self, batch: _Batch, going: int) -> int:
        if self._room is None:  # The engine itself keeps to `at_once`.
            return len(batch.runs)
        # One more than fitted before, and then ever more, since other jobs may have gone.
        return min(len(batch.runs), batch.at_once - going, abs(self._room - going) + 1)

    def _submit(self, batch: _Batch, count: int, going: Sequence[Tracker]) -> list[Tracker]:
        backend, secrets = backends.create(batch.settings), batch.settings.secrets()
        specs = [run.spec._replace(secrets=secrets) for run in batch.runs[:count]]
        own = batch.runs[0].entry
        beside = [run.entry.job for run in going if own.shares_cluster(run.entry.settings)]
        with DeferredSignals(), contextlib.chdir(batch.working_folder):
            sent = []
            for job in backend.drivers.submit_all(specs, batch.at_once, beside):
                run = batch.runs.pop(0)
                index.retire(run.predecessors)
                index.save(entry := replace(run.entry, job=job))
                sent.append(Tracker(entry, backend))
        return sent

    def start_job(self, name: str) -> None:
        """Submit the recurring job, if the engine can run one and has room for it."""
        if self._job or not self._batches:
            return
        settings = self._batches[-1].settings
        command = ["sh", "-c", 'exec "$@" 2>>"$0"', str(self.folder / LOG)]
        command += *python_command(sys.executable, [], __name__), str(self.folder)
        with contextlib.suppress(RovingError), DeferredSignals():
            if job := backends.create(settings).drivers.submit_recurring(f"{name}.more", command):
                self._job = settings, job

    def save(self) -> None:
        if self._job:
            with writing(path := backlog_file(self.folder)):
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
            note_recurring_job(self.folder, *self._job)
            write_whole(path, pickle.dumps(self))

    def dismiss_job(self) -> None:
        """Cancel the recurring job, if there is one, and forget what was stored for it."""
        if self._job:
            forget_backlog(self.folder)
            backends.create(self._job[0]).drivers.remove(self._job[1])
            self._job = None


def let_job_finish(folder: Path) -> None:
    """Wait while the recurring job has the sweep's folder, which is only for moments."""
    if backlog_file(folder).exists():
        _wait_for_other_host(folder)


def _wait_for_other_host(folder: Path) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_A_TURN
    while (holder := live_holder(folder)) and not holder.is_here() and time.monotonic() < deadline:
        time.sleep(0.2)


def discard(folder: Path) -> int:
    """Drop a sweep's stored backlog, and count the runs that will now not be submitted."""
    if (backlog := Backlog._stored(folder)).has_job:
        backlog.dismiss_job()
        _wait_for_other_host(folder)
        forget_backlog(folder)  # A turn that had begun has stored it again.
    return len(backlog.folders)


def main(path: str) -> None:
    """Take one turn as the recurring job, in the way that `DriverJobs.submit_recurring` asks."""
    show_notices()
    if not sweep_record.read(folder := Path(path)):
        return forget_backlog(folder)
    going: list[Tracker] = []
    try:
        with DeferredSignals(), contextlib.ExitStack() as stack:
            lease = None
            with contextlib.suppress(UsageError):  # A command that has the sweep tops it up itself.
                stack.callback((lease := Lease(folder)).release)
            runs = (Tracker(e) for e in index.entries() if Path(e.local).parent == folder)
            going = [run for run in runs if run.entry.sweep and run.is_live()]
            if lease and not _take_turn(folder, going):
                return None
    except Unreachable as error:
        say(str(error))
    except RovingError as error:
        sys.exit(f"{error} The same command takes the sweep up again.")
    print(*(run.entry.job for run in going[:_MOST_AWAITED]), sep="\n")
    sys.exit(os.EX_TEMPFAIL)


def _take_turn(folder: Path, going: list[Tracker]) -> bool:
    """Add to the runs that are going, and say whether any are left to submit."""
    backlog = Backlog._stored(folder)
    if not backlog.has_job:
        raise RovingError(
            f"This job cannot read {backlog_file(folder)}, which has the unsent runs."
        )
    going += (sent := backlog.top_up(going))
    inform(f"Submitted {counted(len(sent), 'run')}, with {len(backlog.folders):,} to come.")
    if not backlog.folders:
        forget_backlog(folder)
    return bool(backlog.folders)
