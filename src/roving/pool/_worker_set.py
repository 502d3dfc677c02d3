"""All of a pool's workers: starting them, knowing which can take work, and letting them go.

A `WorkerSet` is used under the scheduler's lock, except for its waits and its `bounds`.
"""

from __future__ import annotations

import re
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from roving._core.routing import here
from roving._errors import RovingError
from roving._messages import counted, notice, record_event
from roving.pool._worker_main import PoolWorker, WorkerSetup
from roving.pool._workers import SECONDS_TO_OBEY, Wakeup, WorkerState

if TYPE_CHECKING:
    from roving._core.spawn import WorkerExit
    from roving._core.worker_group import WorkerGroup
    from roving._core.worker_handle import WorkerHandle

# Beyond one for each worker, since whatever killed one may have killed them all.
_SPARE_FAILED_STARTS = 8


class Bounds(NamedTuple):
    """How many workers a pool may have. It is *elastic* if the two numbers differ."""

    least: int
    most: int
    is_paused: bool = False
    """Whether it is to have none for now. It keeps its bounds, and so its affinity slots."""

    def clamp(self, count: int) -> int:
        return 0 if self.is_paused else max(self.least, min(count, self.most))


class WorkerSet:
    """All of a pool's workers. It keeps their number at `size`, and lists the idle ones."""

    def __init__(
        self,
        worker_group: WorkerGroup,
        bounds: Bounds,
        setup: WorkerSetup,
        selector: selectors.BaseSelector,
        wakeup: Wakeup,
        on_end: Callable[[WorkerState], None],
    ) -> None:
        """Manage the workers. `on_end` must rescue a dead one's tasks, and `remove` it."""
        self.worker_group, self.bounds, self.size = worker_group, bounds, bounds.least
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
        self.seconds_to_start = 0.0
        """How long the latest worker took to become ready."""
        self._refusal: WorkerHandle | None = None
        """A worker that the engine did not start, for as long as no other has started either."""
        self._setup, self._selector, self._wakeup, self._on_end = setup, selector, wakeup, on_end
        self._has_started = self._has_ended = False
        self._changed = threading.Condition(threading.Lock())

    @property
    def full_size(self) -> int:
        """How many workers there are when the pool is at its largest."""
        return self.bounds.most + sum(list(self.external_groups.values()))

    @property
    def staying(self) -> list[WorkerState]:
        return [worker for worker in self.workers if not (worker.leaving or worker.external_group)]

    def fill(self) -> None:
        """Start workers until there are `size`."""
        self._has_started, self.may_be_short = True, False
        if (missing := self.size - len(self.staying)) > 0 and not self._refusal:
            self.worker_group.expect(self.size, self.bounds.most)
            for _ in range(missing):
                self._start(None)
        for worker_group, count in self.external_groups.items():
            present = sum(worker.external_group is worker_group for worker in self.workers)
            for _ in range(count - present):
                self._start(worker_group)

    def add_external_group(self, worker_group: WorkerGroup, count: int) -> None:
        """Take on `count` workers of a machine that has joined the run."""
        record_event("info", f"A machine joined the pool with {counted(count, 'worker')}.")
        self.external_groups[worker_group] = count
        self.may_be_short = True

    def by_job(self) -> list[list[WorkerState]]:
        """Return the staying workers of each job, with the jobs that are least needed last."""
        jobs: dict[object, list[WorkerState]] = {}
        for worker in sorted(self.staying, key=lambda w: (not w.was_ready, not w.batches)):
            jobs.setdefault(worker.handle.job or worker, []).append(worker)
        return list(jobs.values())

    def resize(self, size: int, leaving: Iterable[WorkerState] | None = None) -> None:
        """Set the size. Unless told who is `leaving`, it empties whole jobs, and busy ones last."""
        self.size = size
        self.may_be_short |= self._has_started
        if leaving is None:
            leaving = [worker for job in self.by_job() for worker in job][size:]
        for worker in leaving:
            self._retire(worker)
            if not worker.was_ready:
                worker.kill()
        if not self.staying:
            self._refusal = None
        self._announce()

    def on_idle(self, worker: WorkerState) -> None:
        """Add a worker that has nothing to do to `idle`, or disconnect it if it is leaving."""
        worker.idle_since = time.monotonic()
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
        if self._refusal and not self.staying:
            self._give_up(self._refusal)

    def dismiss(self) -> None:
        """Have every worker exit by itself."""
        self.idle.clear()
        self._refusal = None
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

    def wait_until_up(self) -> bool:
        """Wait for the workers that are always kept. Returns False if they will not come."""

        def are_up() -> bool:
            return self.connected >= self.bounds.clamp(0)

        self.shortfall = ""
        with self._changed:
            self._changed.wait_for(lambda: are_up() or self.shortfall or self._has_ended)
        return are_up()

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
        if not worker.external_group:
            self.seconds_to_start = time.monotonic() - worker.idle_since
        if self._refusal:
            self._go_on_without(self._refusal)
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
        if ending.never_scheduled:  # A full cluster, or a quota: others may start all the same.
            if any(other.was_ready for other in self.workers):
                self._go_on_without(worker.handle)
            else:
                self._refusal = worker.handle
        elif ending.exitcode >= 0 and not ending.host_lost:  # Its own code failed, and would again.
            self._give_up(worker.handle)
        else:  # A signal or a lost host may be bad luck.
            self.failed_starts += 1
            if self.failed_starts > self.size + _SPARE_FAILED_STARTS:
                self._give_up(worker.handle)

    def _go_on_without(self, refused: WorkerHandle) -> None:
        assert refused.ending
        self.shortfall, self._refusal, self.may_be_short = refused.exit_message(), None, True
        notice(f"The pool goes on with fewer workers: {_without_names(refused.ending.cause)}")
        self._announce()

    def _give_up(self, failed: WorkerHandle) -> NoReturn:
        raise RovingError(f"The pool's workers cannot start. {failed.exit_message()}")

    def _remove_external_group(self, worker_group: WorkerGroup, reason: str) -> None:
        if self.external_groups.pop(worker_group, None):
            notice(f"A machine that had joined has left the pool. {reason}")
            worker_group.close(reason)


def _without_names(cause: str) -> str:
    """Remove jobs' names from a cause, so that a refusal that recurs makes one notice."""
    return re.sub(r'^was lost: its job \S+( on \S+)?|"roving-[^"]+"', "a job", cause) + "."
