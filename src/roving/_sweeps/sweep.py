"""Starting a sweep's runs, and seeing them to their end.

A sweep stores only its command and its runs' numbers. A run is finished if its folder says so, and
live if the index and its engine do, so the same command can take over from one that was cut off.
"""

import contextlib
import itertools
import math
import os
import subprocess
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from roving._errors import QueueFull, RovingError, Unreachable, UsageError, unknown
from roving._messages import counted, inform, notice
from roving._runs import index, sweep_record, validation
from roving._runs.index import Ending
from roving._runs.lease import Lease, attempts
from roving._runs.record import read_record
from roving._runs.signals import DeferredSignals
from roving._runs.submission import Submission, fetch_ended_runs, in_words, stem_of
from roving._runs.tracker import Tracker, stop_all
from roving._sweeps import backlog, history, points, results
from roving._sweeps.backlog import Backlog, UnsentRun
from roving._sweeps.member import Member
from roving._sweeps.plan import Plan
from roving._sweeps.points import Point
from roving._sweeps.submission import SweepSubmission
from roving.backends import DriverJobs, DriverSpec

_LONGEST_PAUSE = 3.0
_CONCLUDING_AT_ONCE = 4
_SECONDS_AFTER_REFUSAL = 20.0
_MOST_WATCHED_IN_A_QUEUE = 32


class Sweep:
    """One command, run once for each point. A subclass also chooses or stops runs."""

    extras: frozenset[str] = frozenset()
    """The extras that whatever sees it through must have."""

    def __init__(self, plan: Plan, on: str | None, options: Mapping[str, Any]) -> None:
        self.plan, command, search = plan, plan.command, plan.search_options
        identity = [command, options.get("env"), *([search] if search else [])]
        stem = f"sweep-{stem_of(command)}-{sweep_record.digest(identity)[:4]}"
        self.submission = SweepSubmission(on, options, stem)
        self._passed = sweep_record.passed_values(
            self.submission.settings.env, self.submission.variables
        )
        # The first release left these values out of the name, and its sweeps keep theirs.
        earlier = sweep_record.read(Path(self.submission.entry.local))
        if self._passed and not (earlier and earlier.get("passed", self._passed) == self._passed):
            stem += sweep_record.digest(self._passed)[:4]
            self.submission = SweepSubmission(on, options, stem)
        self.name, self.folder = self.submission.name, Path(self.submission.entry.local)
        if self.submission.settings.discard and self.submission.entry.is_only_in_job:
            raise UsageError("discard would lose the sweep's results, which are its runs' files.")
        points.refuse_unused(plan.points[0], [*command, *self.submission.variables.values()])
        self._points = {points.folder_of(point): point for point in plan.points}
        self._metric, self._history = plan.ranking.metric or "", history.History()
        self._may_redo: Collection[str] | None = None
        self._members: list[Member] = []
        self._at_once = 0
        self._backlog = Backlog(self.folder)
        self._refused_at, self._going_at_refusal = -math.inf, 0
        self._lease: Lease | None = None

    @property
    def _drivers(self) -> DriverJobs:
        return self.submission.drivers

    @property
    def planned(self) -> int:
        """How many runs it is to have, as far as that is known."""
        return len(self._points)

    @property
    def folders(self) -> list[str]:
        """The names of the folders of the points that it has chosen so far."""
        return list(self._points)

    def describe(self) -> tuple[object, object]:
        """Return as JSON what makes it this sweep, and what it is to run."""
        identity = self.name, self.plan.command, self.submission.settings.env, self._passed
        return [*identity, self.plan.search_options], [self._points, self.planned]

    def include(self, runs: Mapping[str, Point]) -> None:
        """Add points that an earlier command has left undone. A search recalls its own."""
        if not self.plan.is_adaptive:
            self._points = {**runs, **self._points}

    def move_to(self, folder: Path) -> None:
        """Work in another folder, as a controller does. The runs keep their own places."""
        self.folder = folder
        self.submission.entry = replace(self.submission.entry, local=str(folder))

    # What an adaptive sweep does otherwise.

    def folders_to_resume(self) -> Collection[str]:
        """Name the folders whose files its runs are yet to be sent."""
        return ()

    def _recall(self) -> None:
        """Read what has been chosen and decided so far."""
        self._history = history.read(self.folder)

    def _steer(self, running: Sequence[Member]) -> None:
        """Take a turn at adding members, giving verdicts, or having members start again."""

    def _has_more_to_start(self) -> bool:
        """Whether `_steer` is yet to give it runs to start."""
        return False

    def _has_finished(self, member: Member) -> bool:
        """Whether a member's folder has a run that needs no more."""
        record = read_record(member.folder)
        return bool(record and record.state == "finished" and not record.exit_status)

    def _spec(self, member: Member, submission: Submission, slot: int) -> DriverSpec:
        return submission.spec(points.fill_all(self.plan.command, member.point), slot)

    def _capacity(self) -> int:
        room = self._drivers.capacity(self.submission.settings.driver_resources)
        is_watched = self.plan.is_adaptive and self._drivers.queues
        return min(room, _MOST_WATCHED_IN_A_QUEUE) if is_watched else room

    # What adaptive sweeps share.

    def _save(self) -> None:
        self._check_folder()
        self._history.write(self.folder)

    def _refuse_metric(self, member: Member) -> UsageError:
        """Stop the runs, since none can be judged, and make the error that says why."""
        self.stop()
        logged, advice = results.last_metrics(member.folder), f"Log {self._metric} as a number."
        if not logged:
            advice = f"Have the command call roving.log({self._metric}=...)."
        elif missing := [k for k in (self._metric, self.plan.step_key) if k and k not in logged]:
            advice = str(unknown("metric", missing[0], logged))
        return UsageError(f"{member.name} finished with nothing to judge it by. {advice}")

    # Its folder.

    def refuse_folder(self) -> None:
        """Raise if its folder is not one that it may have. That leaves the folder untouched."""
        validation.refuse_unwritable(self.folder)
        if read_record(self.folder):
            raise UsageError(f"{self.folder} holds a run, not a sweep. Choose another --name.")
        self._record()

    @contextlib.contextmanager
    def held(self) -> Iterator[list[str]]:
        """Hold the folder and record the points. Gives the folders of all that it has had."""
        self.refuse_folder()
        if not attempts(self.folder):
            self._disown_earlier_runs()
        backlog.let_job_finish(self.folder)
        lease = self._lease = Lease(self.folder)
        try:
            self._recall()
            sweep_record.write(self.folder, latest := self._record())
            yield latest["runs"]
        finally:
            self._lease = None
            lease.release()

    @contextlib.contextmanager
    def taken(self, may_redo: Collection[str] | None = None) -> Iterator[None]:
        """Hold the folder, and learn what is left to do.

        `may_redo` has the ids of the runs to redo if they did not finish. By default it is all.
        """
        with self.held() as folders:
            self._members, self._may_redo = [], may_redo
            self._survey(folders, self._points)
            self._backlog = Backlog.of(self.folder)
            yield

    def _disown_earlier_runs(self) -> None:
        """Forget the runs that the index has for this new folder: they are a deleted sweep's."""
        earlier = index.of_sweep(self.folder)
        for run in map(Tracker, earlier):
            if run.is_live():
                raise UsageError(
                    f"{self.folder} was deleted, but its run {run.name} goes on. End it with "
                    f"`roving stop {run.entry.sweep}`, or choose another --name."
                )
        backlog.discard(self.folder)
        index.retire(earlier)  # Or their results would be fetched as this sweep's.

    def _record(self) -> dict[str, Any]:
        identity = self.plan.command, self.submission.settings.env, self._passed
        record = sweep_record.extended(
            self.folder, *identity, self._points, self.plan.search_options
        )
        return record | {"name": self.name, "ranking": self.plan.ranking._asdict()}

    def _check_folder(self) -> None:
        assert self._lease
        self._lease.check()

    # Its runs.

    def leave_to(self, command: list[str], variables: Mapping[str, str]) -> Path:
        """Have a process that outlives the terminal see it through, and say where it prints."""
        with self.taken():  # What can be refused now, is.
            self._drivers.capacity(self.submission.settings.driver_resources)
        taken_before = len(attempts(self.folder))
        with (path := self.folder / backlog.LOG).open("wb") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        while len(attempts(self.folder)) == taken_before:
            if process.poll():
                raise RovingError(path.read_text(errors="replace").strip())
            time.sleep(0.02)
        return path

    def render(self) -> str:
        """Return what would be submitted for the runs that are left to start."""
        self._recall()
        self._survey(self._record()["runs"], self._points)
        if not (waiting := self._waiting()):
            return "Every run has finished, or is going."
        self.submission.prepare(self.plan.command)
        specs = [self._unsent(member, slot).spec for slot, member in enumerate(waiting)]
        if self.plan.is_adaptive:
            return "\n\n".join(map(self._drivers.render, specs))
        return self._drivers.render_all(specs, self.plan.parallel or len(specs))

    def start(self) -> None:
        """Prepare the code and the backend. If the engine queues, submit all the runs that fit."""
        self._prepare()
        self._top_up()
        self._announce_limit()

    def hand_to_engine(self) -> bool:
        """Start the sweep, and say whether the engine will see it through by itself."""
        self._prepare()
        if len(self._backlog.folders) > 1:  # First, since the runs may leave it no room.
            self._backlog.start_job(self.name)
        try:
            self._top_up()
        finally:
            # With no run going, the job may be taking the only place that there is.
            if not self._going():
                self._backlog.dismiss_job()
        self._announce_limit()
        return self._backlog.has_job or not self._backlog.folders

    def _prepare(self) -> None:
        waiting, going = self._waiting(), self._going()
        done = len(self._members) - len(waiting) - len(going)
        to_start = counted(len(waiting) + self.planned - len(self._members), "run")
        limit = self.submission.settings.time
        each = f" Each has a time limit of {in_words(limit)}." if limit and waiting else ""
        inform(f"{self.name}: {to_start} to start, {len(going)} going, {done} finished.{each}")
        unsent = self._backlog.folders
        fresh = [member for member in waiting if str(member.folder) not in unsent]
        if not (fresh or self._has_more_to_start()):
            return
        fetch_ended_runs(self.submission.entry, os.getcwd())
        # The runs that are going may need the hosts.
        with contextlib.nullcontext() if going else self.submission.targets.down_on_error():
            self.submission.prepare(self.plan.command)
        settings = self.submission.settings
        self._at_once = self.plan.parallel or self._capacity()
        if self._drivers.queues and not self.plan.is_adaptive:
            runs = [self._unsent(member, slot) for slot, member in enumerate(fresh)]
            self._backlog.add(settings, self._at_once, runs)

    def _unsent(self, member: Member, slot: int) -> UnsentRun:
        submission = self.submission.member(member.name, member.point)
        return UnsentRun(self._spec(member, submission, slot), submission.entry, member.earlier)

    def _top_up(self) -> None:
        members = {str(member.folder): member for member in self._waiting()}
        for run in self._backlog.top_up([member.run for member in self._going() if member.run]):
            if member := members.get(run.entry.local):  # An earlier command may have had more.
                member.follow(run)
        if not self._backlog.folders:
            self._backlog.dismiss_job()

    def _announce_limit(self) -> None:
        if (unsent := len(self._backlog.folders)) and self._going():
            inform(
                f"The site's limit on queued jobs keeps back {counted(unsent, 'run')}, to be "
                "submitted as others end."
            )

    def see_through(self) -> None:
        """Start runs as there is room, and conclude each, until all have ended."""
        news, said = time.monotonic(), ""
        concluding: dict[Member, Future[Ending]] = {}
        with ThreadPoolExecutor(_CONCLUDING_AT_ONCE) as threads:
            while self._going() or self._waiting() or self._has_more_to_start():
                self._check_folder()
                reasons: Counter[str] = Counter()
                for member in self._going():
                    if member in concluding:
                        if concluding[member].done():
                            self._end(member, concluding.pop(member).result())
                    elif member.verdict or (why := member.poll()) is None:
                        assert member.run
                        concluding[member] = threads.submit(member.conclude, member.run)
                        news = time.monotonic()
                    elif why:
                        reasons[why] += 1
                self._steer([m for m in self._going() if m.is_running and m not in concluding])
                for member in self._waiting():
                    if member.verdict:
                        self._end(member, member.verdict)
                if not (self._going() or self._waiting() or len(self._members) < self.planned):
                    break
                # A run that is being stopped still has its share of the machines.
                self._start_more([m for m in self._going() if m.verdict or m not in concluding])
                if reasons and (reason := reasons.most_common(1)[0][0]) != said:
                    inform(f"{counted(reasons.total(), 'run')} pending: {(said := reason)}")
                time.sleep(min(0.02 + (time.monotonic() - news) / 20, _LONGEST_PAUSE))

    def stop(self) -> None:
        stop_all([member.run for member in self._going() if member.run])

    def tabulate(self) -> results.Table:
        """Rank the runs, write the table of results, and return it."""
        self._check_folder()
        members = {member.key: member for member in self._members}
        ranked = results.table(self.folder, lambda path: members[path.name].outcome(), members)
        results.write(ranked, self.folder)
        sweep_record.conclude(self.folder, has_finished=not ranked.unfinished)
        return ranked

    def _add(self, runs: Mapping[str, Point]) -> list[Member]:
        """Give the sweep more points, by the names of their folders, and return their members."""
        self._points |= runs
        sweep_record.write(self.folder, latest := self._record())
        self._survey(latest["runs"], runs)
        return self._members[len(self._members) - len(runs) :]

    def _survey(self, folders: list[str], runs: Mapping[str, Point]) -> None:
        """Learn which points are finished, which are going, and which are left to start."""
        numbers = {folder: number for number, folder in enumerate(folders)}
        known: dict[str, list[index.Entry]] = {}
        for entry in index.entries():
            known.setdefault(entry.local, []).append(entry)
        for folder, point in runs.items():
            name = self._drivers.valid_name(f"{self.name}-{numbers[folder]}")
            path = Path(self.submission.entry.local, folder)
            earlier = known.get(str(path), [])
            member = Member(name, point, path, earlier, verdict=self._history.verdict_on(folder))
            self._members.append(member)
            self._take_over(member, Tracker(earlier[-1]) if earlier else None)

    def _take_over(self, member: Member, run: Tracker | None) -> None:
        """Give a member its latest run, unless that is to be redone."""
        if run and not (run.entry.ending and run.entry.has_everything_here):
            status = run.job_status()
            if status and status.state != "ended" and not run.entry.ending:
                member.run = run
                return
            is_unconcluded = status or not run.entry.has_everything_here
            if is_unconcluded and not self.submission.settings.dry_run:
                member.conclude(run)  # No one was there.
        member.ending = Ending("finished", "", 0) if self._has_finished(member) else member.verdict
        is_kept = run and self._may_redo is not None and run.entry.id not in self._may_redo
        if run and is_kept and not member.ending and (end := run.summary()).state != "finished":
            member.ending = Ending(end.state, end.reason, end.exit_status)
        member.run = run if member.ending else None

    def _waiting(self) -> list[Member]:
        return [member for member in self._members if not (member.run or member.ending)]

    def _going(self) -> list[Member]:
        return [member for member in self._members if member.run and not member.ending]

    def _start_more(self, going: list[Member]) -> None:
        """Start what there is room for. After a refusal, wait for a run's end or for a while."""
        is_soon = time.monotonic() - self._refused_at < _SECONDS_AFTER_REFUSAL
        if not self._waiting() or (is_soon and len(self._going()) >= self._going_at_refusal):
            return
        if self._backlog.folders:
            try:
                self._top_up()
            except Unreachable as error:
                notice(str(error))
            self._note_refusal()
            return
        taken = {member.run.entry.slot for member in going if member.run}
        free = (slot for slot in itertools.count() if slot not in taken)
        for member in self._waiting()[: max(0, self._at_once - len(going))]:
            submission = self.submission.member(member.name, member.point)
            try:
                with DeferredSignals():
                    job = self._drivers.submit(self._spec(member, submission, next(free)))
                    member.follow(submission.register(job, member.earlier))
            except Unreachable as error:
                self._end(member, Ending("failed", str(error)))
            except QueueFull as error:
                # An ended run's share of a quota takes a moment to come free.
                if not any(each.run for each in self._members):
                    raise
                if self._refused_at == -math.inf:
                    notice(f"{error} The other runs start as there is room.")
                self._note_refusal()
                return

    def _note_refusal(self) -> None:
        self._refused_at, self._going_at_refusal = time.monotonic(), len(self._going())
        idle = self._refused_at - max(member.last_seen for member in self._members)
        if not self._going() and idle > (patience := self.submission.settings.start_timeout):
            raise RovingError(
                f"The site's limit on queued jobs has left no room for a run in {patience:g} s "
                "(`start_timeout`). The same command takes the sweep up again."
            )

    def _end(self, member: Member, ending: Ending) -> None:
        if member.verdict:  # It may have finished before it could be stopped.
            ending = Ending("finished") if self._has_finished(member) else member.verdict
        member.ending, member.is_running = ending, False
        count = f"[{sum(bool(m.ending) for m in self._members)}/{self.planned}]"
        status = f" with status {ending.exit_status}" if ending.exit_status else ""
        name = member.run.name if member.run else member.name
        which = f"{count} {name} ({points.describe(member.point)})"
        inform(f"{which} {ending.state}{status}. {ending.reason}".strip())
