"""The pool's thread: it hands batches to idle workers, and waits on replies and deaths together.

All state is under one lock, which is never held during a wait; replies go to the result handler. A
caller takes the lock to hand a single task straight to an idle worker, and in `apply` to read a
quick reply too. Each of those saves waking a thread, which is most of what a round trip costs.
"""

from __future__ import annotations

import math
import selectors
import signal
import threading
import time
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from roving._core.wire.frames import size_of
from roving._core.wire.pickling import unpack
from roving._errors import RovingError
from roving.pool import _results
from roving.pool._backlog import AffinitySlots, Backlog, rescue
from roving.pool._results import BatchResult, ResultHandler
from roving.pool._speculation import SpeculativeBatch, StragglerDetector
from roving.pool._tasks import Batch, Chunk, PoolCall
from roving.pool._worker_main import Outcome, WorkerSetup
from roving.pool._workers import SECONDS_TO_OBEY, Deadlines, Wakeup, WorkerSet, WorkerState

if TYPE_CHECKING:
    from roving._core.worker_group import WorkerGroup

Reply = tuple[list[Chunk], list[Outcome], int]
"""A worker's reply: the chunks that it answers, their outcomes, and its size in bytes."""


# A selector refuses a wait of more than 24 days, which a `timeout` can ask for.
_LONGEST_WAIT_SECONDS = 86_400.0


class Scheduler:
    """Matches a pool's waiting tasks with its idle workers. Start reading at `_step`."""

    def __init__(
        self, worker_group: WorkerGroup, size: int, setup: WorkerSetup, retries: int
    ) -> None:
        # With no retries a death fails a whole batch, so that must hold nothing which can wait.
        self._one_chunk_a_batch = setup.most_batches is not None or not retries
        self._retries = retries
        self._wakeup = Wakeup()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup.reader, selectors.EVENT_READ)
        self.worker_set = WorkerSet(
            worker_group, size, setup, self._selector, self._wakeup, self._on_end
        )
        self._idle = self.worker_set.idle
        self._lock = threading.Lock()
        self._backlog = Backlog(self._on_unpicklable)
        self.waiting = self._backlog.chunks
        self._slots = AffinitySlots()
        self._stragglers = StragglerDetector(self._on_unpicklable, may_reissue=retries > 0)
        self._speculations = self._stragglers.speculations
        self.feeding: set[PoolCall] = set()
        """Calls that may submit more chunks."""
        self.error: BaseException | None = None
        """Once set, the pool runs nothing more."""
        self._deadlines = Deadlines()
        self.result_handler = ResultHandler(self._wakeup.wake, self._fail)
        self._closing = self._dismissed = self._terminated = False
        self._first_signal: int = signal.SIGTERM
        self.thread = threading.Thread(target=self._run, name="roving-pool", daemon=True)
        self.thread.start()

    # For any thread.

    def start_workers(self) -> None:
        with self._lock:
            if not self.error:
                self.worker_set.fill()

    def wait_for_workers(self, count: int) -> None:
        """Wait until `count` workers are ready, or raise the reason why they will not be."""
        are_up = self.worker_set.wait_for(count)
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
        elif self._idle and not self._wakeup.is_pending:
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
        try:
            with self._lock:
                if self._idle and not self.error:
                    worker = self._idle[-1]
                    if self._send(batch, watch=not await_reply) or self._deadlines:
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
        self._wakeup.call_soon(self._end_speculation, call)

    def resize(self, size: int) -> None:
        self._wakeup.call_soon(self.worker_set.resize, size)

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
        if (
            self.result_handler.thread is not threading.current_thread()
        ):  # A callback may end its pool.
            self.result_handler.thread.join()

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
    def _has_backlog(self) -> bool:
        return bool(self.waiting) or self._slots.has_tasks

    @property
    def _has_work_to_come(self) -> bool:
        return not self._closing or bool(self.feeding) or self._has_backlog

    def _await_reply(self, worker: WorkerState, batch: Batch) -> Reply | None:
        """In a caller's thread: read a quick reply, or leave the worker to the pool's thread."""
        worker.wait_briefly()
        with self._lock:
            reply = self._read(worker) if worker.stream and worker.batch is batch else None
            if worker.batch or self._has_backlog or self._speculations or self._closing:
                worker.watch()
                self._wakeup.wake()
        return reply

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self._wakeup.wake()

    def _fail_waiting(self) -> None:
        """End every waiting task with the pool's error."""
        assert self.error
        while True:
            try:
                chunk = (self.waiting or self._slots.arriving).popleft()
            except IndexError:
                if self.waiting or self._slots.arriving:  # Another thread took that one.
                    continue
                return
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
                    self._forward(worker)
            if self._deadlines.earliest != math.inf:
                self._deadlines.enforce()
            self._dispatch()
            if self.worker_set.may_be_short and self._has_work_to_come and not self.error:
                self.worker_set.fill()
            return not self._has_work_to_come and self._wind_down()

    def _seconds_to_wait(self) -> float | None:
        wake = self._deadlines.earliest
        if self._speculations and self._idle and not self.result_handler.is_full:
            wake = min(wake, self._stragglers.next_check)
        return None if wake == math.inf else min(wake - time.monotonic(), _LONGEST_WAIT_SECONDS)

    def _dispatch(self) -> None:
        """Give work to idle workers: from their slots, then the backlog, then `map_batches`."""
        idle, result_handler, worker_count = (
            self._idle,
            self.result_handler,
            len(self.worker_set.workers),
        )
        if idle and self._slots.has_tasks and not result_handler.is_full:
            for worker, chunk in self._slots.assign(idle, self.worker_set.full_size):
                if batch := Batch.of(chunk, self._on_unpicklable):
                    idle.remove(worker)
                    idle.append(worker)
                    self._send(batch)
        while idle and self.waiting and not result_handler.is_full:
            fair_share = -(-len(self.waiting) // worker_count)
            batch = self._backlog.next_batch(1 if self._one_chunk_a_batch else fair_share)
            if batch.chunks:
                self._send(batch)
        while idle and self._speculations and not result_handler.is_full:
            if not (batch := self._stragglers.next_batch(idle[-1], worker_count)):
                break
            self._send(batch)

    def _send(self, batch: Batch, watch: bool = True) -> bool:
        """Send a batch to the last idle worker, whose caches are the warmest.

        Returns whether the pool's thread now has something else to wait on.
        """
        worker = self._idle.pop()
        worker.send(batch)
        if (timeout := batch.chunks[0].call._timeout) is not None:
            self._deadlines.set(worker, timeout * len(batch.chunks[0].items))
        return worker.watch(watch)

    def _forward(self, worker: WorkerState) -> bool:
        """Give a worker's reply to the result handler, and return whether there was one."""
        if reply := self._read(worker):
            chunks, outcomes, size = reply
            self.result_handler.submit(_results.deliver, chunks, outcomes, worker.handle, size=size)
        return reply is not None

    def _read(self, worker: WorkerState) -> Reply | None:
        """Read a worker's reply, if a whole one has come, and update its batch to match."""
        try:
            parts = worker.reader.read()
        except BlockingIOError:
            return None
        except (EOFError, OSError):
            self.worker_set.disconnect(worker)
            self._deadlines.pop(worker, None)
            self._deadlines.set(worker, SECONDS_TO_OBEY)
            return None
        outcomes, unrun, seconds, finished = unpack(parts)
        batch = worker.batch
        assert batch
        chunks = batch.take_answered(outcomes)
        size = size_of(parts)
        if unrun:
            self._backlog.put_back(batch.take_unstarted(unrun))
        worker.handle.tasks_done += (done := sum(map(itemgetter(0), outcomes)))
        if isinstance(batch, SpeculativeBatch):
            self._stragglers.on_reply(batch.attempt, len(self.worker_set.workers))
        else:
            self._backlog.learn(done, seconds, batch.size + size)
        self.worker_set.failed_starts = 0
        if finished:
            worker.finish_batch()
            if not worker.timed_out:
                self._deadlines.pop(worker, None)
                self.worker_set.on_idle(worker)
        return chunks, outcomes, size

    def _on_end(self, worker: WorkerState) -> None:
        """Deal with a worker that has ended: take its last replies, and rescue its other tasks."""
        while worker.stream and not worker.blameless and self._forward(worker):
            pass
        self.worker_set.disconnect(worker)
        self._deadlines.pop(worker, None)
        worker.blameless |= worker.is_stale
        batch, worker.batch = worker.batch, None
        if batch:
            self._rescue(batch, worker)
        self.worker_set.remove(worker)

    def _rescue(self, batch: Batch, dead: WorkerState) -> None:
        again, failed = rescue(batch.chunks, dead, self._retries)
        if isinstance(batch, SpeculativeBatch):
            self._stragglers.on_death(batch.attempt, again)
        elif again and again[0].affinity is not None:
            self._slots.put_back(*again)
        else:
            self._backlog.put_back(again)
        for chunk, error in failed:
            self.result_handler.submit(_results.fail, chunk, error)

    def _on_unpicklable(self, chunk: Chunk, error: Exception) -> None:
        error.add_note(f"Task {chunk} could not be pickled.")
        self.result_handler.submit(_results.fail, chunk, error)

    def _end_speculation(self, call: PoolCall) -> None:
        self.feeding.discard(call)
        lost_after = self.worker_set.worker_group.backend.settings.lost_after
        for worker, seconds in self._stragglers.end(call, lost_after):
            self._deadlines.set(worker, seconds)

    def _wind_down(self) -> bool:
        """Let the workers go once no answer is awaited. Returns whether they have all gone."""
        workers = self.worker_set.workers
        if self.worker_set.connected or not self._dismissed:  # Not again as each of thousands ends.
            if any(worker.batch and not worker.is_stale for worker in workers):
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
                    batch, worker.batch = worker.batch, None
                    self._backlog.put_back(batch.chunks if batch else ())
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
