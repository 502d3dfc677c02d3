"""The pool's thread: it waits on callers, replies and deaths together, and tells the dispatcher.

All state is under one lock, which is never held during a wait; replies go to the result handler. A
caller takes the lock to hand a single task straight to an idle worker, and in `apply` to read a
quick reply too. Each of those saves waking a thread, which is most of what a round trip costs.
"""

from __future__ import annotations

import contextlib
import math
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._errors import RovingError
from roving.pool import _results
from roving.pool._backlog import Pace
from roving.pool._dispatcher import Dispatcher, Reply
from roving.pool._results import BatchResult, ResultHandler
from roving.pool._scaling import Autoscaler, start_idle_monitor
from roving.pool._tasks import Batch, Chunk, PoolCall
from roving.pool._worker_main import WorkerSetup
from roving.pool._workers import SECONDS_TO_OBEY, Bounds, WorkerSet, WorkerState

if TYPE_CHECKING:
    from roving._core.worker_group import WorkerGroup

# A selector refuses a wait of more than 24 days, which a `timeout` can ask for.
_LONGEST_WAIT_SECONDS = 86_400.0


class Wakeup:
    """Lets any thread wake the one that waits in a selector, and have it call a function.

    It takes no lock, so it is safe in a finalizer or a signal handler.
    """

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self.requests: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self.is_pending = self._is_closed = False

    def call_soon(self, function: Callable[..., object], *args: object) -> None:
        self.requests.append((function, args))
        if self._is_closed:
            self._discard()
        self.wake()

    def wake(self) -> None:
        self.is_pending = True
        with contextlib.suppress(OSError):  # The socket is full, or closed.
            self._writer.send(b"!")

    def run_requests(self) -> None:
        self.reader.recv(4096)
        self.is_pending = False
        while self.requests:
            function, args = self.requests.popleft()
            function(*args)

    def close(self) -> None:
        self._is_closed = True
        self._discard()
        self.reader.close()
        self._writer.close()

    def _discard(self) -> None:
        """Drop the requests, and close the socket of any worker that became ready too late."""
        with contextlib.suppress(IndexError):
            while True:
                for argument in self.requests.popleft()[1]:
                    if isinstance(argument, socket.socket):
                        argument.close()


class Scheduler:
    """Runs a pool from its first task to its end. Start reading at `_step`."""

    def __init__(
        self,
        worker_group: WorkerGroup,
        bounds: Bounds,
        idle_timeout: float,
        setup: WorkerSetup,
        retries: int,
    ) -> None:
        self._wakeup = Wakeup()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup.reader, selectors.EVENT_READ)
        self.worker_set = WorkerSet(
            worker_group,
            bounds,
            setup,
            self._selector,
            self._wakeup.call_soon,
            lambda worker: dispatcher.on_end(worker),
        )
        self._idle, self._roomy = self.worker_set.idle, self.worker_set.roomy
        self._lock = threading.Lock()
        self.result_handler = ResultHandler(self._wakeup.wake, self._fail)
        pace = Pace(hands_back=setup.most_batches is None, may_run_twice=retries > 0)
        dispatcher = Dispatcher(self.worker_set, self.result_handler, pace, retries)
        self._dispatcher, self.waiting = dispatcher, dispatcher.backlog.chunks
        self._slots, self._stragglers = dispatcher.slots, dispatcher.stragglers
        self._speculations, self._deadlines = self._stragglers.speculations, dispatcher.deadlines
        self._autoscaler = Autoscaler(self.worker_set, dispatcher, idle_timeout)
        self.feeding: set[PoolCall] = set()
        """Calls that may submit more chunks."""
        self.error: BaseException | None = None
        """Once set, the pool runs nothing more."""
        self._closing = self._dismissed = self._terminated = False
        self._first_signal: int = signal.SIGTERM
        self.thread = threading.Thread(target=self._run, name="roving-pool", daemon=True)
        self.thread.start()

    # For any thread.

    def start_workers(self) -> None:
        with self._lock:
            if not self.error:
                start_idle_monitor(self.worker_set)
                self._autoscaler.apply_bounds()
                self.worker_set.fill()
        if self._autoscaler.is_active:
            self._wakeup.wake()

    def wait_for_workers(self) -> None:
        """Wait until the workers are ready, or raise the reason why they will not be."""
        are_up = self.worker_set.wait_until_up()
        if self.error:
            raise self.error
        if not are_up:
            reason = self.worker_set.shortfall or "The pool has been closed."
            raise RovingError(f"Not all of the pool's workers can start. {reason}")

    def submit(self, chunk: Chunk) -> None:
        """Add a chunk to the backlog."""
        self.waiting.append(chunk)
        if self.error:
            self._fail_waiting()
        elif not self._wakeup.is_pending and (
            self._idle or self._roomy or not self.worker_set.workers
        ):
            self._wakeup.wake()

    def submit_to_slot(self, chunk: Chunk) -> None:
        """Add a chunk that has an affinity to its slot's queue."""
        self._slots.arriving.append(chunk)
        if self.error:
            self._fail_waiting()
        else:
            self._wakeup.wake()

    def submit_now(self, chunk: Chunk, await_reply: bool) -> None:
        """Send a chunk from this thread if a worker is idle, and otherwise `submit` it."""
        if not self._idle or self.waiting or self._lock.locked() or self.result_handler.is_full:
            return self.submit(chunk)
        batch = Batch()
        try:
            batch.add(chunk)
        except Exception:
            return self.submit(chunk)  # The pool's thread tries again, and reports it.
        if not batch.chunks:
            return None
        worker = reply = None
        dispatcher = self._dispatcher
        try:
            with self._lock:
                if self._idle and not (self.error or dispatcher.isolation.batches):
                    worker = self._idle[-1]
                    if dispatcher.send(worker, batch, watch=not await_reply) or self._deadlines:
                        self._wakeup.wake()
            if worker and await_reply:
                reply = self._await_reply(worker, batch)
        except BaseException:
            if worker:  # Ctrl-C may have left half a frame.
                with self._lock:
                    worker.blameless = worker.leaving = True
                    self.worker_set.disconnect(worker)
                    worker.kill()
            raise
        if not worker:
            chunk.call._put_off()
            return self.submit(chunk)
        if reply:
            chunks, outcomes, _ = reply
            _results.deliver(chunks, outcomes, worker.handle)
        return None

    def stop_feeding(self, call: PoolCall) -> None:
        """Note that `call` will submit no more chunks."""
        self.feeding.discard(call)
        self._wakeup.wake()

    def start_speculation(
        self, call: BatchResult[Any], items: list[Any], batch_size: int, evenly: bool
    ) -> None:
        self.feeding.add(call)
        self._wakeup.call_soon(self._stragglers.start, call, items, batch_size, evenly)
        if self.error:
            self._fail_call(call)

    def end_speculation(self, call: PoolCall) -> None:
        self._wakeup.call_soon(self._dispatcher.end_speculation, call)
        self._wakeup.call_soon(self.feeding.discard, call)

    def resize(self, bounds: Bounds) -> None:
        self.worker_set.bounds = bounds
        self._wakeup.call_soon(self._autoscaler.apply_bounds)

    def add_external_group(self, worker_group: WorkerGroup, count: int) -> None:
        self._wakeup.call_soon(self.worker_set.add_external_group, worker_group, count)

    def drop_share(self, share: tuple[str, ...]) -> None:
        self._wakeup.call_soon(self.worker_set.drop_share, share)

    def close(self) -> None:
        """Have the workers exit once every task is done."""
        self._closing = True
        self._wakeup.wake()

    def join(self) -> None:
        self.thread.join()
        handler = self.result_handler.thread
        if handler is not threading.current_thread():  # A callback may end its pool.
            handler.join()

    def terminate(self, first_signal: int = signal.SIGTERM) -> None:
        """Have the workers stopped now, and every unfinished call abandoned. Does not wait."""
        if not self.error:
            self._terminated, self._first_signal = True, first_signal
            self.error = RovingError(
                "The pool was terminated before this task finished. Get results inside its `with` "
                "block, or call `close()` and `join()` first."
            )
        self._wakeup.wake()

    @property
    def _has_work_to_come(self) -> bool:
        return not self._closing or bool(self.feeding) or self._dispatcher.has_backlog

    def _await_reply(self, worker: WorkerState, batch: Batch) -> Reply | None:
        """In a caller's thread: read a quick reply, or leave the worker to the pool's thread."""
        worker.wait_briefly()
        with self._lock:
            reply, dispatcher = None, self._dispatcher
            if worker.stream and worker.batches and worker.batches[0] is batch:
                # Every microsecond shows here, and a lone task says little about batches' size.
                reply = dispatcher.read(worker, learn=not worker.same_host)
            if worker.batches or dispatcher.has_backlog or self._speculations or self._closing:
                worker.watch()
                self._wakeup.wake()
        return reply

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self._wakeup.wake()

    def _fail_waiting(self) -> None:
        """End every waiting task with the pool's error."""
        assert self.error
        for waiting in (self.waiting, self._slots.arriving):
            while True:
                try:
                    chunk = waiting.popleft()
                except IndexError:  # Another thread may take the last one.
                    break
                if self._terminated:
                    chunk.release_references()
                    chunk.call._abandon(self.error)
                else:
                    _results.fail(chunk, self.error)

    def _fail_call(self, call: PoolCall) -> None:
        """End a call that was still submitting chunks with the pool's error."""
        assert self.error
        if isinstance(call, BatchResult) and not self._terminated:
            call._fail(0, len(call._answered), self.error)
        else:
            call._abandon(self.error)

    # For the pool's thread.

    def _run(self) -> None:
        try:
            while not self.error and not self._step():
                pass
        except BaseException as error:
            self._fail(error)
        self._shut_down()

    def _step(self) -> bool:
        """Wait for something to happen and deal with it. Returns whether the pool is finished."""
        events = self._selector.select(self._seconds_to_wait())
        with self._lock:
            for key, mask in events:
                worker = key.data
                if worker is None:
                    self._wakeup.run_requests()
                    continue
                if mask & selectors.EVENT_WRITE and worker.stream:
                    worker.send_more()
                    worker.watch()
                if mask & selectors.EVENT_READ and worker.stream:
                    self._dispatcher.forward(worker)
            if self._deadlines.earliest != math.inf:
                self._deadlines.enforce()
            self._dispatcher.dispatch()
            if self._autoscaler.is_active:
                self._autoscaler.check()
            if self.worker_set.may_be_short and self._has_work_to_come and not self.error:
                self.worker_set.fill()
            return not self._has_work_to_come and self._wind_down()

    def _seconds_to_wait(self) -> float | None:
        wake = min(self._deadlines.earliest, self._autoscaler.next_check)
        if self._dispatcher.isolation.batches:
            wake = min(wake, self._dispatcher.isolation.deadline)
        if self._speculations and self._idle and not self.result_handler.is_full:
            wake = min(wake, self._stragglers.next_check)
        return None if wake == math.inf else min(wake - time.monotonic(), _LONGEST_WAIT_SECONDS)

    def _wind_down(self) -> bool:
        """Let the workers go once no answer is awaited. Returns whether they have all gone."""
        workers = self.worker_set.workers
        if self.worker_set.connected or not self._dismissed:  # Not again as each of thousands ends.
            if any(worker.batches and not worker.is_stale for worker in workers):
                return False
            for worker in workers:
                if worker.is_stale and worker.stream:
                    self._deadlines.set(worker, SECONDS_TO_OBEY)
            self.worker_set.dismiss()
            self._dismissed = True
        return not workers

    def _shut_down(self) -> None:
        try:
            with self._lock:
                self._slots.requeue_all()
                for worker in self.worker_set.workers:
                    while worker.batches:
                        self._dispatcher.backlog.put_back(worker.batches.pop().chunks)
                    self.worker_set.disconnect(worker)
            self.worker_set.stop(self._first_signal)
        finally:
            if self.error:
                self.result_handler.submit(self._fail_waiting)
                for call in list(self.feeding):
                    self.result_handler.submit(self._fail_call, call)
            self.result_handler.finish()
            self._selector.close()
            self._wakeup.close()
            self.worker_set.end_waits()
