"""The waiter, which submits runs in their turn: after their predecessors, and so many at once.

Only batch schedulers have dependencies, and a job that waited by itself would hold its GPUs. So the
waiter is a process that outlives its submitter, and holds nothing of the cluster's. A run that is
left with it is in the index with no job. Whoever submits or stops such a run holds its lock, so one
that is stopped never starts.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from roving import backends
from roving._errors import QueueFull, RovingError, Unreachable
from roving._runs import chains, index
from roving._runs.index import Ending, Entry
from roving._runs.tracker import LONGEST_PAUSE, Tracker, pause, waits_for
from roving.backends import Backend, DriverSpec, Settings
from roving.backends._processes import start_apart

_SECONDS_AFTER_REFUSAL = 20.0
_MOST_IN_ARRAY = 200  # Each takes a descriptor for its lock.

_T = TypeVar("_T")
Unsent = tuple[Entry, DriverSpec]


@dataclasses.dataclass
class Orders:
    """All that a waiter is given. It holds secrets, and so stays in memory."""

    settings: Settings
    extras: Collection[str]
    after: list[Entry | str]
    """Each predecessor's `reference`."""
    runs: list[Unsent]
    at_once: int
    going: list[Entry]
    shipped: Sequence[str] = ()
    """Files of the working folder that the runs are to have, even if they are ignored."""


def for_their_turn(
    runs: Sequence[Unsent],
    finished: Sequence[chains.AnyPredecessor],
    awaited: Sequence[Entry],
    backend: Backend,
    shipped: Sequence[str] = (),
) -> list[Unsent]:
    """Give runs the files of the predecessors that have finished, and name the others' jobs."""
    code = chains.with_results(runs[0][1].bundle, finished, backend, shipped)
    return [chains.following(awaited, entry, spec._replace(bundle=code)) for entry, spec in runs]


def submit(
    runs: Sequence[Unsent], backend: Backend, at_once: int, going: Sequence[Entry]
) -> Iterator[Entry]:
    """Submit the first of these runs, as many as there is room for, and yield their entries."""
    drivers = backend.drivers
    if drivers.queues and runs[0][1].slot is not None:
        jobs = drivers.submit_all([spec for _, spec in runs], at_once, [e.job for e in going])
        for (entry, _), job in zip(runs, jobs, strict=False):
            index.save(sent := replace(entry, job=job))
            yield sent
        return
    taken = {entry.slot for entry in going}
    free = (slot for slot in itertools.count() if slot not in taken)
    for entry, spec in runs[: at_once - len(going)]:
        slot = None if spec.slot is None else next(free)
        job = drivers.submit(spec._replace(slot=slot))
        index.save(sent := replace(entry, job=job, slot=slot))
        yield sent


def never_started(entry: Entry, ending: Ending) -> Entry:
    return replace(entry.without_files_away(), ending=ending, waiter="")


def leave(orders: Orders, going: Sequence[chains.AnyPredecessor]) -> list[Entry]:
    """Start a waiter for these runs."""
    name = os.urandom(4).hex()
    with index.holding_waiter(name) as lock:
        process = start_apart(__name__, name, stdin=subprocess.PIPE, stderr=lock)
    waiting = waits_for([each.name for each in going])
    entries = [replace(entry, waiter=name, waiting=waiting) for entry, _ in orders.runs]
    for entry in entries:
        index.save(entry)
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:  # The runs will say why it died.
        pickle.dump(orders, process.stdin)
    return entries


class Waiter:
    """Starts the runs that it was left, each in its turn."""

    def __init__(self, orders: Orders) -> None:
        self._orders, self._runs = orders, orders.runs
        self._going = list(map(Tracker, orders.going))
        self._news = self._last_room = time.monotonic()
        self._refused_at = -math.inf
        self._said = ""

    def see_through(self) -> None:
        """Return once each run has a job or an ending."""
        try:
            predecessors = [chains.restore(each) for each in self._orders.after]
            if why := self._wait_for(predecessors):
                self._end_all(Ending("cancelled", why))
            elif self._is_wanted():
                self._submit_all(predecessors)
        except RovingError as error:
            self._end_all(Ending("failed", f"It could not be started. {error}"))

    def _wait_for(self, predecessors: Sequence[chains.AnyPredecessor]) -> str:
        """Wait for their end. Returns why the runs are cancelled, if they are."""
        while self._is_wanted():
            going, why = self._patiently(lambda: chains.survey(predecessors))
            if not going:
                return why
            self._say(waits_for([each.name for each in going]))
            pause(self._news)
        return ""

    def _submit_all(self, predecessors: Sequence[chains.AnyPredecessor]) -> None:
        self._say("")
        backend = self._patiently(self._prepare)
        shipped = self._orders.shipped
        self._runs = self._patiently(
            lambda: for_their_turn(self._runs, predecessors, [], backend, shipped)
        )
        self._last_room = time.monotonic()
        while self._is_wanted():
            self._patiently(lambda: self._top_up(backend))

    def _prepare(self) -> Backend:
        # A group's controller has an image of its own.
        is_group = bool(self._runs[0][1].roles)
        return backends.create(self._orders.settings).prepare(self._orders.extras, not is_group)

    def _is_wanted(self) -> bool:
        """Drop the first runs if they have been stopped, and say whether any are left."""
        while self._runs and not _if_waiting(self._runs[0][0]):
            del self._runs[0]
        return bool(self._runs)

    def _top_up(self, backend: Backend) -> None:
        for run in [run for run in self._going if not run.is_live()]:
            self._going.remove(run)
            self._news, self._refused_at = time.monotonic(), -math.inf
            run.conclude()  # Its job may be what fills a quota.
        is_full = len(self._going) >= self._orders.at_once and not backend.drivers.queues
        if is_full or time.monotonic() - self._refused_at < _SECONDS_AFTER_REFUSAL:
            self._say(waits_for([]))
            return pause(self._news)
        try:
            self._start(self._runs[: _MOST_IN_ARRAY if backend.drivers.queues else 1], backend)
        except QueueFull as error:
            self._refused_at, patience = time.monotonic(), backend.settings.start_timeout
            if not self._going and self._refused_at - self._last_room > patience:
                reason = f"It did not start in {patience:g} s (`start_timeout`). {error}"
                raise RovingError(reason) from None
        return None

    def _start(self, runs: Sequence[Unsent], backend: Backend) -> None:
        with contextlib.ExitStack() as locks:
            wanted = []
            for entry, spec in runs:
                locks.enter_context(index.fetching(entry))
                if latest := _if_waiting(entry):
                    wanted.append((replace(latest, waiter="", waiting=""), spec))
            if wanted:
                going = [run.entry for run in self._going]
                for sent in submit(wanted, backend, self._orders.at_once, going):
                    self._going.append(Tracker(sent, backend))
        self._last_room = time.monotonic()

    def _say(self, reason: str) -> None:
        if reason != self._said:
            self._said, self._news = reason, time.monotonic()
            self._change_all(lambda entry: replace(entry, waiting=reason))

    def _end_all(self, ending: Ending) -> None:
        self._change_all(lambda entry: never_started(entry, ending))

    def _change_all(self, change: Callable[[Entry], Entry]) -> None:
        for entry, _ in self._runs:
            with index.fetching(entry):
                index.change(entry.id, lambda e: change(e) if e.is_waiting else e)

    def _patiently(self, step: Callable[[], _T]) -> _T:
        """Repeat a step until its engine answers. A laptop may be off the network for days."""
        while True:
            try:
                return step()
            except Unreachable as error:
                self._say(f"its engine does not answer. {error}")
                time.sleep(LONGEST_PAUSE)
                if not self._is_wanted():
                    sys.exit()


def _if_waiting(entry: Entry) -> Entry | None:
    """Read a run's entry again, or return None if it has been submitted or stopped."""
    latest = index.load(entry.id)
    return latest if latest and latest.is_waiting else None


def main(name: str) -> None:
    """Be the waiter `name`, for the orders on standard input."""
    Waiter(pickle.load(sys.stdin.buffer)).see_through()
    index.forget_waiter(name)
