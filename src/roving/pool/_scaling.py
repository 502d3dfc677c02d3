"""How many workers a pool should hold.

The `Autoscaler` sets the size of an elastic pool, on the pool's thread and under its lock. The idle
monitor warns of workers that a pool must keep and does not use.
"""

from __future__ import annotations

import math
import os
import time
import weakref
from collections import deque
from typing import NamedTuple

from roving._core import loop
from roving._messages import counted, inform, notice, record_event
from roving._variables import RUN_ID
from roving.pool._dispatcher import Dispatcher
from roving.pool._workers import Bounds, WorkerSet, WorkerState

_CHECK_SECONDS = 0.25
_LONGEST_PERIOD = 5.0
_SECONDS_TO_DOUBLE = 10.0
# A backlog often comes back soon, and a job that is cancelled loses its place in the queue.
_SECONDS_BEFORE_CANCELLING = 5.0


class Load(NamedTuple):
    """A pool's backlog and progress at one moment."""

    time: float
    waiting: int
    """How many tasks have no worker."""
    parts: int
    """How many workers could share them."""
    done: int
    workers: int


def more_workers(before: Load, now: Load, seconds_to_start: float) -> int:
    """Return how many more workers are worth starting, judged by how the backlog is moving."""
    drained = max(before.waiting - now.waiting, 0)
    left = now.waiting - drained * seconds_to_start / (now.time - before.time)
    # Each newcomer should find as much to do as a worker has done between the two moments.
    each = max((now.done - before.done) / now.workers, 1)
    return max(0, min(math.ceil(left / each), now.parts))


def first_workers(load: Load, seconds_a_task: float, seconds_to_start: float, waited: float) -> int:
    """Return how many workers to ask for, once a backlog has `waited` with none at all.

    One is enough to learn what the tasks cost. If earlier tasks were long, or the engine is slower
    than it was, that would lose too much time.
    """
    expected = math.ceil(load.waiting * seconds_a_task / max(seconds_to_start, 1))
    doublings = max(waited - seconds_to_start, 0) // _SECONDS_TO_DOUBLE
    return min(max(expected, 1 << min(int(doublings), 32)), load.parts)


class Autoscaler:
    """Keeps a pool within its bounds: it grows with the backlog, and lets idle jobs go."""

    def __init__(self, worker_set: WorkerSet, dispatcher: Dispatcher, idle_timeout: float) -> None:
        self._worker_set, self._dispatcher = worker_set, dispatcher
        self._idle_timeout = idle_timeout
        self.is_active = False
        """Whether the pool is elastic or paused, so that `check` has something to do."""
        self.next_check = math.inf
        self._bounds = worker_set.bounds
        self._before: Load | None = None
        self._last_backlog = 0.0
        self._has_told_of_pause = False

    def apply_bounds(self) -> None:
        """Bring the size within the bounds, which have changed."""
        worker_set = self._worker_set
        least, most, is_paused = bounds = worker_set.bounds
        if bounds != self._bounds:
            record_event(
                "info", f"The pool was scaled from {_size(self._bounds)} to {_size(bounds)}."
            )
            self._bounds = bounds
        worker_set.resize(bounds.clamp(worker_set.size))
        self.is_active = is_paused or least < most
        self.next_check = 0.0 if self.is_active else math.inf
        self._before, self._has_told_of_pause = None, False

    def check(self) -> None:
        """Change the size if that is due. With no workers, it is the caller who wakes the pool."""
        worker_set, now = self._worker_set, time.monotonic()
        if now < self.next_check and worker_set.workers:
            return
        done = sum(worker.handle.tasks_done for worker in worker_set.workers)
        load = Load(now, *self._dispatcher.count_waiting(), done, worker_set.connected)
        if worker_set.bounds.is_paused:
            self._tell_of_pause(load)
        else:
            self._resize(load)
        has_workers = worker_set.workers or worker_set.size
        self.next_check = now + _CHECK_SECONDS if has_workers else math.inf

    def _resize(self, load: Load) -> None:
        worker_set = self._worker_set
        if load.waiting:
            self._last_backlog = load.time
        # Each affinity that is in use has a worker of its own, since moving its state is costly.
        since = load.time - self._idle_timeout
        slots = self._dispatcher.slots.count_in_use(worker_set.full_size, since)
        joined = sum(worker_set.external_groups.values())
        fewest = worker_set.bounds.clamp(slots - joined)
        if (wanted := max(self._wanted_for(load), fewest)) > worker_set.size:
            per_job = worker_set.worker_group.workers_per_job
            size = worker_set.bounds.clamp(math.ceil(wanted / per_job) * per_job)
            if size > worker_set.size:
                self._record(size, "grew", f"with {counted(load.waiting, 'task')} waiting")
            worker_set.resize(size)
        else:
            self._shrink(fewest, load.time)

    def _wanted_for(self, load: Load) -> int:
        worker_set, before = self._worker_set, self._before
        if not load.waiting or worker_set.idle:
            self._before = None
            return 0
        if not before or bool(before.workers) != bool(load.workers):
            self._before = before = load
        seconds_to_start, elapsed = worker_set.seconds_to_start, load.time - before.time
        if not load.workers:
            seconds_a_task = self._dispatcher.pace.seconds_a_task
            return first_workers(load, seconds_a_task, seconds_to_start, elapsed)
        if elapsed < min(max(seconds_to_start / 2, _CHECK_SECONDS), _LONGEST_PERIOD):
            return 0
        self._before = load
        ready = sum(worker.was_ready for worker in worker_set.staying)
        return ready + more_workers(before, load, seconds_to_start)

    def _shrink(self, fewest: int, now: float) -> None:
        """Let go of each job whose workers are all spare, as long as the `fewest` stay."""
        patience = min(self._idle_timeout, _SECONDS_BEFORE_CANCELLING)

        def is_spare(worker: WorkerState) -> bool:
            if worker.was_ready:
                return not worker.batches and now - worker.idle_since >= self._idle_timeout
            return worker.handle.pid is None and now - self._last_backlog > patience

        jobs = self._worker_set.by_job()
        size, leaving = sum(map(len, jobs)), []
        for job in reversed(jobs):
            if size - len(job) >= fewest and all(map(is_spare, job)):
                size -= len(job)
                leaving += job
        if leaving:
            self._record(size, "shrank", "since it had no work for the rest")
            self._worker_set.resize(size, leaving)

    def _record(self, size: int, verb: str, why: str) -> None:
        change = f"from {self._worker_set.size:,} to {counted(size, 'worker')}"
        record_event("info", f"The pool {verb} {change}, {why}.")

    def _tell_of_pause(self, load: Load) -> None:
        if load.waiting and not (load.workers or self._has_told_of_pause):
            self._has_told_of_pause = True
            remedy = "roving scale RUN N" if RUN_ID in os.environ else "pool.resize(n)"
            inform(f"The pool is paused, and its tasks wait. Resume it with `{remedy}`.")


def _size(bounds: Bounds) -> str:
    if bounds.is_paused:
        return "0 workers (paused)"
    most = counted(bounds.most, "worker")
    return most if bounds.least == bounds.most else f"between {bounds.least:,} and {most}"


_SAMPLES = 4
_LEAST_BUSY_SHARE = 0.05


def start_idle_monitor(worker_set: WorkerSet) -> None:
    """Warn later if a pool holds machines and gives them nothing to do.

    A script's or a notebook's own local pool costs nothing, and is left alone.
    """
    backend = worker_set.worker_group.backend
    is_asked_for = "warn_after" in backend.settings.changed() or RUN_ID in os.environ
    if backend.settings.warn_after and (is_asked_for or not backend.is_here):
        loop.call(_IdleMonitor(worker_set, backend.settings.warn_after).sample)


class _Sample(NamedTuple):
    time: float
    seconds_busy: dict[str, float]
    tasks_done: int


class _IdleMonitor:
    """Samples how busy a pool is, on the I/O thread, until it has warned or the pool has gone."""

    def __init__(self, worker_set: WorkerSet, span: float) -> None:
        self._worker_set, self._span = weakref.ref(worker_set), span
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES + 1)

    def sample(self) -> None:
        if not (worker_set := self._worker_set()):
            return
        # An elastic pool gives back by itself whatever it has beyond its least.
        kept = list(worker_set.workers) if worker_set.size <= worker_set.bounds.least else []
        handles = [worker.handle for worker in kept if worker.was_ready]
        now = time.perf_counter()
        busy = {handle.name: handle.seconds_busy(now) for handle in handles}
        self._samples.append(_Sample(now, busy, sum(handle.tasks_done for handle in handles)))
        is_due = len(self._samples) > _SAMPLES
        if is_due and (warning := warning_between(self._samples[0], self._samples[-1], self._span)):
            notice(f"{warning} To hear no more of this, set `warn_after` to 0.")
        else:
            loop.get().call_later(self._span / _SAMPLES, self.sample)


def warning_between(first: _Sample, last: _Sample, span: float) -> str:
    """Return the warning that two samples, `span` seconds apart, call for, or "" for none."""
    (then, before, done_before), (now, after, done) = first, last
    lasting = before.keys() & after.keys()
    if 2 * len(lasting) <= len(after):  # Workers that come and go are doing something.
        return ""
    share = sum(after[name] - before[name] for name in lasting) / (now - then) / len(lasting)
    unused = sum(after[name] == before[name] for name in lasting)
    if done - done_before <= len(lasting) - unused:  # This may be the end of a long `map`.
        unused = sum(not after[name] for name in lasting)
    if share < _LEAST_BUSY_SHARE:
        if before.keys() != after.keys():  # One that came or went may have had all the work.
            return ""
        return (
            f"A pool of {len(after)} is not being used: its workers have been idle for "
            f"{1 - share:.0%} of the last {span:g} s. Give it the program's work with "
            "`map` or `imap_unordered`, or let it shrink with `min_workers=0`."
        )
    if 2 * unused >= len(after):
        return (
            f"{unused} of a pool's {len(after)} workers have had no task in {span:g} s. "
            "Give it more tasks at a time (`map` or `apply_async`, where `apply` waits for "
            "each), or make it smaller."
        )
    return ""
