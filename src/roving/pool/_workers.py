"""A pool's workers: the stream to each, and starting them and letting them go.

Nothing here decides which task runs where. All is used under the scheduler's lock, except for the
waits and the `bounds`.
"""

from __future__ import annotations

import contextlib
import re
import select
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from roving._core import flush, loop
from roving._core.routing import here
from roving._core.wire.frames import Frame, FrameReader, send_if_small
from roving._core.wire.pickling import pack
from roving._errors import RovingError
from roving._messages import counted, notice, record_event
from roving.pool._tasks import Batch
from roving.pool._worker_main import PoolWorker, WorkerSetup

if TYPE_CHECKING:
    from roving._core.spawn import WorkerExit
    from roving._core.worker_group import WorkerGroup
    from roving._core.worker_handle import WorkerHandle

SECONDS_TO_OBEY = 2.0
_BRIEF_MILLISECONDS = 1
# A longer one is more likely a pause of the driver's, or a large message.
_LONGEST_ROUND_TRIP = 0.5
_ROUND_TRIPS_AHEAD = 2
_MOST_BATCHES_AHEAD = 64
_MOST_BYTES_AHEAD = 8 << 20
# Beyond one for each worker, since whatever killed one may have killed them all.
_SPARE_FAILED_STARTS = 8
_SECONDS_TO_FREE = 1.0


class WorkerState:
    """One worker as its pool sees it: starting, then idle and busy by turns, then leaving."""

    handle: WorkerHandle
    reader: FrameReader
    _selector: selectors.BaseSelector

    def __init__(self, external_group: WorkerGroup | None) -> None:
        self.external_group = external_group
        self.stream: socket.socket | None = None
        self.was_ready = False
        self.leaving = False
        self.batches: deque[Batch] = deque()
        """The batch that it is running, and then those that wait behind that one."""
        self.batches_run = 0
        self.idle_since = time.monotonic()
        """When it last became idle or, until it is ready, when it was asked for."""
        self.same_host = False
        self.round_trip = 0.0
        """The seconds that a batch and its reply spend on the way. On this host it is left at 0."""
        self.blameless = False
        """If it dies, its tasks are not charged: they never reached it."""
        self.timed_out = False
        self.slowness = 1.0
        """How many times longer than others it takes over `map_batches`, once that is plain."""
        self.times_overtaken = 0
        self.dropped_shares: list[tuple[str, ...]] = []
        self._hand_backs = 0
        self._unsent: deque[Frame] = deque()
        self._events = 0

    @property
    def is_stale(self) -> bool:
        """Whether it is busy, and only with batches whose answers are no longer wanted."""
        return bool(self.batches) and all(batch.is_stale for batch in self.batches)

    @property
    def has_room(self) -> bool:
        """Whether it is busy, but would run out of work before a batch sent later could arrive."""
        batches = self.batches
        if not (batches and batches[-1].may_be_followed) or self.leaving or self.timed_out:
            return False
        ahead = sum(batch.expected_seconds for batch in batches) - batches[0].expected_seconds
        return (
            ahead < _ROUND_TRIPS_AHEAD * self.round_trip
            and len(batches) < _MOST_BATCHES_AHEAD
            and sum(batch.expected_bytes for batch in batches) < _MOST_BYTES_AHEAD
        )

    def connect(self, stream: socket.socket, origin: str, selector: selectors.BaseSelector) -> None:
        stream.setblocking(False)
        self.stream, self.reader, self._selector = stream, FrameReader(stream), selector
        self.same_host = here.shares_host_with(origin)
        self._poll = select.poll()
        self._poll.register(stream, select.POLLIN)
        self.was_ready = True
        self.handle.ready_since = time.perf_counter()

    def disconnect(self) -> None:
        """Close the stream, which an idle worker takes as leave to exit."""
        if self.stream:
            self.watch(False)
            self.stream.close()
            self.stream = None
            self._unsent.clear()

    def send(self, batch: Batch) -> None:
        """Begin to send `batch`, the last of its `batches`, without waiting."""
        if len(self.batches) > 1:
            batch.was_queued = True
        else:
            self.handle.busy_since = time.perf_counter()
        patience, is_timed = batch.patience, batch.task_timeout is not None
        work = batch.functions, batch.on_wire, self._hand_backs, patience, is_timed
        dropped, self.dropped_shares = self.dropped_shares, []
        parts = pack((dropped, work))
        assert self.stream
        try:
            if not self._unsent and send_if_small(self.stream, parts):
                return
        except OSError:
            pass
        self._unsent.append(Frame(parts, self.same_host))
        if not self.send_more() and not batch.was_queued:
            self.blameless = True  # It died while idle.

    def send_dropped_shares(self) -> None:
        """Have an idle worker free them, without waiting for its next batch to say so."""
        dropped, self.dropped_shares = self.dropped_shares, []
        self._unsent.append(Frame(pack((dropped, None)), self.same_host))
        self.send_more()
        self.watch()

    def finish_batch(self, seconds: float) -> None:
        """Drop the first batch, over which the worker says that it took `seconds`."""
        batch, handle, now = self.batches.popleft(), self.handle, time.perf_counter()
        self.batches_run += 1
        elapsed = now - handle.busy_since
        handle.busy_since = now if self.batches else 0.0
        handle.busy_seconds += elapsed
        if not (self.same_host or batch.was_queued):
            # A round trip is the time of a batch sent to an idle worker, less the worker's own.
            # Delays only ever add to a round trip, so a shorter one is believed at once.
            latest, usual = min(max(elapsed - seconds, 0), _LONGEST_ROUND_TRIP), self.round_trip
            self.round_trip = min(latest, (3 * usual + latest) / 4) if usual else latest

    def take_back(self) -> list[Batch]:
        """Remove and return the batches behind the first, which the worker will not run."""
        self._hand_backs += 1
        first, *queued = self.batches
        first.may_be_followed = False
        self.batches = deque([first])
        return queued

    def wait_briefly(self) -> None:
        """Wait for a reply for as long as a quick task takes. Needs no lock."""
        try:  # noqa: SIM105  (`suppress` is too slow here)
            self._poll.poll(_BRIEF_MILLISECONDS)
        except RuntimeError:
            pass  # Another caller is still in it.

    def send_more(self) -> bool:
        """Go on sending its batches. Returns False if the worker is gone."""
        assert self.stream
        try:
            while self._unsent:
                self._unsent[0].write(self.stream)
                self._unsent.popleft()
        except BlockingIOError:
            return True
        except OSError:
            self._unsent.clear()
            return False
        return True

    def watch(self, wanted: bool = True) -> bool:
        """Have the pool's thread wait on this worker, or not. Returns whether that is a change."""
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
        events = events if wanted else 0
        if events == self._events or not self.stream:
            return False
        self._events = -1  # unknown, should Ctrl-C come now
        with contextlib.suppress(KeyError):
            self._selector.unregister(self.stream)
        if events:
            self._selector.register(self.stream, events, self)
        self._events = events
        return True

    def kill(self) -> None:
        self.handle.send_signal(signal.SIGKILL)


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
        call_soon: Callable[..., None],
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
        self._setup, self._selector = setup, selector
        self._call_soon, self._on_end = call_soon, on_end
        self._has_started = self._has_ended = self._will_tell_of_drops = False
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
        """Have the workers free a shared value: with their next batch, or soon if idle."""
        for worker in self.workers:
            if worker.stream:
                worker.dropped_shares.append(share)
        self._tell_of_drops_later()

    def _tell_of_drops_later(self) -> None:
        if not self._will_tell_of_drops and any(w.dropped_shares for w in self.workers):
            self._will_tell_of_drops = True
            loop.call(loop.get().call_later, _SECONDS_TO_FREE, self._call_soon, self._tell_of_drops)

    def _tell_of_drops(self) -> None:
        self._will_tell_of_drops = False
        for worker in self.idle:
            if worker.dropped_shares:
                worker.send_dropped_shares()
        self._tell_of_drops_later()

    def remove(self, worker: WorkerState) -> None:
        """Forget a worker that has ended. Raises if it is plain that no worker can start."""
        del self.workers[worker]
        self.may_be_short = True
        ending = worker.handle.ending
        assert ending
        if ending.exitcode and not worker.leaving:
            record_event("error", worker.handle.exit_message())
        if worker.external_group and (ending.host_lost or not worker.was_ready):
            if self.external_groups.pop(worker.external_group, None):
                reason = worker.handle.exit_message()
                notice(f"A machine that had joined has left the pool. {reason}")
                worker.external_group.close(reason)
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
        worker, call_soon = WorkerState(external_group), self._call_soon
        endpoint = here.serve_workers(
            lambda stream, origin: call_soon(self._on_ready, worker, stream, origin),
            here.new_name(flush.TASKS),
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
        # Without the jobs' names, a refusal that recurs makes only one notice.
        names = r'^was lost: its job \S+( on \S+)?|"roving-[^"]+"'
        cause = re.sub(names, "a job", refused.ending.cause)
        notice(f"The pool goes on with fewer workers: {cause}.")
        self._announce()

    def _give_up(self, failed: WorkerHandle) -> NoReturn:
        raise RovingError(f"The pool's workers cannot start. {failed.exit_message()}")
