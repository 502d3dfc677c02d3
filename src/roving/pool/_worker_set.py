"""All of a pool's workers: starting them, knowing which can take work, and letting them go.

A `WorkerSet` is used under the scheduler's lock, except for its waits. The idle monitor, at the
end, only reads it.
"""

from __future__ import annotations

import os
import re
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from roving._core import loop
from roving._core.routing import here
from roving._errors import RovingError
from roving._messages import notice, record_event
from roving._variables import RUN_ID
from roving.pool._worker_main import PoolWorker, WorkerSetup
from roving.pool._workers import SECONDS_TO_OBEY, Wakeup, WorkerState

if TYPE_CHECKING:
    from roving._core.spawn import WorkerExit
    from roving._core.worker_group import WorkerGroup

# Beyond one for each worker, since whatever killed one may have killed them all.
_SPARE_FAILED_STARTS = 8


class WorkerSet:
    """All of a pool's workers. It keeps their number at `size`, and lists the idle ones."""

    def __init__(
        self,
        worker_group: WorkerGroup,
        size: int,
        setup: WorkerSetup,
        selector: selectors.BaseSelector,
        wakeup: Wakeup,
        on_end: Callable[[WorkerState], None],
    ) -> None:
        """Manage `size` workers. `on_end` must rescue a dead one's tasks, and `remove` it."""
        self.worker_group, self.size = worker_group, size
        self.workers: dict[WorkerState, None] = {}
        self.idle: list[WorkerState] = []
        self.roomy: dict[WorkerState, None] = {}
        """The busy workers that have room for a batch. The first is likely to need it soonest."""
        self.connected = 0
        self.external_groups: dict[WorkerGroup, int] = {}
        """For each machine that has joined the run, its number of workers beyond `size`."""
        self.shortfall = ""
        """Why the last worker that the engine did not start is missing."""
        self.may_be_short = False
        """Whether `fill` may have something to do."""
        self.failed_starts = 0
        self._setup, self._selector, self._wakeup, self._on_end = setup, selector, wakeup, on_end
        self._has_started = self._has_ended = False
        self._changed = threading.Condition(threading.Lock())

    @property
    def full_size(self) -> int:
        return self.size + sum(self.external_groups.values())

    @property
    def staying(self) -> list[WorkerState]:
        return [worker for worker in self.workers if not (worker.leaving or worker.external_group)]

    def fill(self) -> None:
        """Start workers until there are `size`."""
        if not self._has_started:
            start_idle_monitor(self)
        self._has_started, self.may_be_short = True, False
        if (missing := self.size - len(self.staying)) > 0:
            self.worker_group.expect(self.size)
            for _ in range(missing):
                self._start(None)
        for worker_group, count in self.external_groups.items():
            present = sum(worker.external_group is worker_group for worker in self.workers)
            for _ in range(count - present):
                self._start(worker_group)

    def add_external_group(self, worker_group: WorkerGroup, count: int) -> None:
        """Take on `count` workers of a machine that has joined the run."""
        self.external_groups[worker_group] = count
        self.may_be_short = True

    def resize(self, size: int) -> None:
        """Set the size. Workers that have not started go first, and busy ones last."""
        self.size = size
        self.may_be_short |= self._has_started
        for worker in sorted(self.staying, key=lambda w: (not w.was_ready, not w.batches))[size:]:
            self._retire(worker)
            if not worker.was_ready:
                worker.kill()

    def on_idle(self, worker: WorkerState) -> None:
        """Add a worker that has nothing to do to `idle`, or disconnect it if it is leaving."""
        if worker.batches_run == self._setup.most_batches:
            worker.leaving = True  # It is replaced when it has gone, and its memory with it.
        if worker.leaving:
            self.disconnect(worker)
        elif worker.slowness > 1:
            self.idle.insert(0, worker)  # the last to be chosen
        else:
            self.idle.append(worker)

    def check_room(self, worker: WorkerState) -> None:
        """Put a worker whose batches have changed at the end of `roomy`, or take it out."""
        self.roomy.pop(worker, None)
        if worker.has_room:
            self.roomy[worker] = None

    def disconnect(self, worker: WorkerState) -> None:
        if worker in self.idle:
            self.idle.remove(worker)
        self.roomy.pop(worker, None)
        self.connected -= worker.stream is not None
        worker.disconnect()

    def drop_share(self, share: tuple[str, ...]) -> None:
        for worker in self.workers:
            worker.dropped_shares.append(share)

    def remove(self, worker: WorkerState) -> None:
        """Forget a worker that has ended. Raises if it is plain that no worker can start."""
        del self.workers[worker]
        self.may_be_short = True
        ending = worker.handle.ending
        assert ending
        if ending.exitcode and not worker.leaving:
            record_event("error", worker.handle.exit_message())
        if worker.external_group and (ending.host_lost or not worker.was_ready):
            self._remove_external_group(worker.external_group, worker.handle.exit_message())
        elif not (worker.was_ready or worker.leaving):
            self._on_failed_start(worker, ending)

    def dismiss(self) -> None:
        """Have every worker exit by itself."""
        self.idle.clear()
        for worker in self.workers:
            worker.leaving = True
            self.disconnect(worker)
            if worker.handle.pid is None:  # Its job may stay in the engine's queue for hours.
                worker.kill()

    def stop(self, first_signal: int) -> None:
        """Signal every worker, kill those that do not obey, and wait until all have ended."""
        for worker in self.workers:
            worker.handle.send_signal(first_signal)
        deadline = time.monotonic() + SECONDS_TO_OBEY
        for worker in self.workers:
            if not worker.handle.wait(deadline - time.monotonic()):
                worker.kill()
        for worker in self.workers:
            worker.handle.wait()
        self.workers.clear()
        for worker_group in (self.worker_group, *self.external_groups):
            worker_group.close()
        if self._setup.inheritance:
            self._setup.inheritance.close()

    def wait_for(self, count: int) -> bool:
        """Wait for `count` workers. Returns False if one is refused, or the pool ends, first."""
        self.shortfall = ""
        with self._changed:
            self._changed.wait_for(
                lambda: self.connected >= count or self.shortfall or self._has_ended
            )
        return self.connected >= count

    def end_waits(self) -> None:
        self._has_ended = True
        self._announce()

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _start(self, external_group: WorkerGroup | None) -> None:
        worker, call_soon = WorkerState(external_group), self._wakeup.call_soon
        endpoint = here.serve(
            lambda stream, origin: call_soon(self._on_ready, worker, stream, origin)
        )

        def on_end() -> None:
            here.withdraw(endpoint)
            worker.handle.on_drain = lambda: None  # Break the reference cycle.
            call_soon(self._on_end, worker)

        process = PoolWorker(endpoint, self._setup)
        try:
            process._start_in(external_group or self.worker_group, self._setup.inheritance)
        except BaseException:
            here.withdraw(endpoint)
            raise
        worker.handle = process._worker
        self.workers[worker] = None
        worker.handle.on_drain = lambda: call_soon(self._on_drain, worker)
        if worker.handle.is_draining:
            call_soon(self._on_drain, worker)
        worker.handle.when_ended(on_end)

    def _on_ready(self, worker: WorkerState, stream: socket.socket, origin: str) -> None:
        worker.connect(stream, origin, self._selector)
        self.connected += 1
        self.failed_starts = 0
        self.on_idle(worker)
        self._announce()

    def _on_drain(self, worker: WorkerState) -> None:
        """Retire a worker whose job is near its end, and start a successor while it finishes."""
        self._retire(worker)
        self.may_be_short = True

    def _retire(self, worker: WorkerState) -> None:
        """Have a worker exit once it has finished its batches."""
        worker.leaving = True
        self.roomy.pop(worker, None)
        if not worker.batches:
            self.disconnect(worker)

    def _on_failed_start(self, worker: WorkerState, ending: WorkerExit) -> None:
        """Deal with a worker that ended before it was ready. Raises if trying again is no use."""
        if ending.never_scheduled:  # A full cluster: go on with the workers that there are.
            permanent = not any(other.was_ready for other in self.workers)
            self.shortfall = worker.handle.exit_message()
            if not permanent:
                notice(f"The pool goes on with fewer workers: {_without_names(ending.cause)}")
        elif ending.exitcode >= 0 and not ending.host_lost:  # Its own code failed, and would again.
            permanent = True
        else:  # A signal or a lost host may be bad luck.
            self.failed_starts += 1
            permanent = self.failed_starts > self.size + _SPARE_FAILED_STARTS
        if permanent:
            raise RovingError(f"The pool's workers cannot start. {worker.handle.exit_message()}")
        self._announce()

    def _remove_external_group(self, worker_group: WorkerGroup, reason: str) -> None:
        if self.external_groups.pop(worker_group, None):
            notice(f"A machine that had joined has left the pool. {reason}")
            worker_group.close(reason)


def _without_names(cause: str) -> str:
    """Remove jobs' names from a cause, so that a refusal that recurs makes one notice."""
    return re.sub(r'^was lost: its job \S+( on \S+)?|"roving-[^"]+"', "a job", cause) + "."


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
        handles = [worker.handle for worker in list(worker_set.workers) if worker.was_ready]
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
            "`map` or `imap_unordered`, or close it until there is some."
        )
    if 2 * unused >= len(after):
        return (
            f"{unused} of a pool's {len(after)} workers have had no task in {span:g} s. "
            "Give it more tasks at a time (`map` or `apply_async`, where `apply` waits for "
            "each), or make it smaller."
        )
    return ""
