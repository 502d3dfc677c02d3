"""The pool's thread: it hands batches to workers, and waits on replies and deaths together.

All state is under one lock, which is never held during a wait; replies go to the result handler. A
caller takes the lock to hand a single task straight to an idle worker, and in `apply` to read a
quick reply too. Each of those saves waking a thread, which is most of what a round trip costs.

A distant worker is also sent batches while it is busy, so that it never waits for the link. They
count as not begun until it has answered the one before, and come back if that one is slow.
"""

from __future__ import annotations

import math
import selectors
import signal
import threading
import time
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from roving._core.wire.frames import size_of
from roving._core.wire.pickling import unpack
from roving._errors import RovingError
from roving.pool import _results
from roving.pool._backlog import AffinitySlots, Backlog, Pace
from roving.pool._rescue import Isolation, rescue
from roving.pool._results import BatchResult, ResultHandler
from roving.pool._scaling import Autoscaler, start_idle_monitor
from roving.pool._speculation import SpeculativeBatch, StragglerDetector
from roving.pool._tasks import Batch, Chunk, PoolCall
from roving.pool._worker_main import Outcome, WorkerSetup
from roving.pool._worker_set import Bounds, WorkerSet
from roving.pool._workers import SECONDS_TO_OBEY, Deadlines, Wakeup, WorkerState

if TYPE_CHECKING:
    from roving._core.worker_group import WorkerGroup

Reply = tuple[list[Chunk], list[Outcome], int]
"""A worker's reply: the chunks that it answers, their outcomes, and its size in bytes."""


# A selector refuses a wait of more than 24 days, which a `timeout` can ask for.
_LONGEST_WAIT_SECONDS = 86_400.0


class Scheduler:
    """Matches a pool's waiting tasks with its workers. Start reading at `_step`."""

    def __init__(
        self,
        worker_group: WorkerGroup,
        bounds: Bounds,
        idle_timeout: float,
        setup: WorkerSetup,
        retries: int,
    ) -> None:
        self._pace = Pace(hands_back=setup.most_batches is None, may_run_twice=retries > 0)
        self._retries = retries
        self._wakeup = Wakeup()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup.reader, selectors.EVENT_READ)
        self.worker_set = WorkerSet(
            worker_group, bounds, setup, self._selector, self._wakeup, self._on_end
        )
        self._idle, self._roomy = self.worker_set.idle, self.worker_set.roomy
        self._lock = threading.Lock()
        self._backlog = Backlog(self._pace, self._on_unpicklable)
        self.waiting = self._backlog.chunks
        self._slots = AffinitySlots()
        self._stragglers = StragglerDetector(self._on_unpicklable, may_reissue=retries > 0)
        self._speculations = self._stragglers.speculations
        self._isolation = Isolation(self.worker_set, self._transmit)
        self._autoscaler = Autoscaler(
            self.worker_set, idle_timeout, self._pace, self._slots, self._count_waiting
        )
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
        try:
            with self._lock:
                if self._idle and not (self.error or self._isolation.batches):
                    worker = self._idle[-1]
                    if self._send(worker, batch, watch=not await_reply) or self._deadlines:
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
            if chunk.call._can_be_cancelled:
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
        self._wakeup.call_soon(self._end_speculation, call)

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
        return bool(self.waiting or self._isolation.batches) or self._slots.has_tasks

    @property
    def _has_work_to_come(self) -> bool:
        return not self._closing or bool(self.feeding) or self._has_backlog

    def _await_reply(self, worker: WorkerState, batch: Batch) -> Reply | None:
        """In a caller's thread: read a quick reply, or leave the worker to the pool's thread."""
        worker.wait_briefly()
        with self._lock:
            is_awaited = worker.stream and worker.batches and worker.batches[0] is batch
            reply = self._read(worker) if is_awaited else None
            if worker.batches or self._has_backlog or self._speculations or self._closing:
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
            if self._isolation.batches:
                self._isolation.advance()
            self._dispatch()
            if self._autoscaler.is_active:
                self._autoscaler.check()
            if self.worker_set.may_be_short and self._has_work_to_come and not self.error:
                self.worker_set.fill()
            return not self._has_work_to_come and self._wind_down()

    def _seconds_to_wait(self) -> float | None:
        wake = min(self._deadlines.earliest, self._autoscaler.next_check)
        if self._speculations and self._idle and not self.result_handler.is_full:
            wake = min(wake, self._stragglers.next_check)
        return None if wake == math.inf else min(wake - time.monotonic(), _LONGEST_WAIT_SECONDS)

    def _dispatch(self) -> None:
        """Give work to workers: from their slots, then the backlog, then `map_batches`.

        The last idle worker goes first, since its caches are the warmest.
        """
        idle, roomy, waiting = self._idle, self._roomy, self.waiting
        if not (idle or roomy) or self.result_handler.is_full:
            return
        # Leave their shares for the workers that an elastic pool may yet start.
        count = max(len(self.worker_set.workers), self.worker_set.bounds.most)
        if self._slots.has_tasks:
            for worker, chunk in self._slots.assign(idle, roomy, self.worker_set.full_size):
                if batch := Batch.of(chunk, self._on_unpicklable):
                    self._send(worker, batch)
        while idle and waiting:
            self._send_from_backlog(idle[-1], -(-len(waiting) // count))
        fair_share = -(-len(waiting) // count)
        while roomy and waiting:
            worker = next(iter(roomy))
            # The last few tasks are better kept for whichever worker is free first.
            are_few = len(waiting) * len(waiting[0].items) < count
            if are_few and worker.batches[0].expected_seconds > worker.round_trip:
                return
            self._send_from_backlog(worker, fair_share or 1)
        while self._speculations and (idle or roomy):
            worker = idle[-1] if idle else next(iter(roomy))
            if not (batch := self._stragglers.next_batch(worker, count)):
                break
            self._send(worker, batch)

    def _send_from_backlog(self, worker: WorkerState, most_chunks: int) -> None:
        batch = self._backlog.next_batch(most_chunks)
        if batch.chunks:
            self._send(worker, batch)

    def _send(self, worker: WorkerState, batch: Batch, watch: bool = True) -> bool:
        """Send a batch. Returns whether the pool's thread now has something else to wait on."""
        self._pace.plan(batch, worker)
        if not worker.batches:
            if self._idle[-1] is worker:
                self._idle.pop()
            else:
                self._idle.remove(worker)
        worker.batches.append(batch)
        if batch.chunks[0].needs_job:
            self._isolation.add(worker, batch)
            return True
        return self._transmit(worker, batch, watch)

    def _transmit(self, worker: WorkerState, batch: Batch, watch: bool = True) -> bool:
        worker.send(batch)
        if batch.limit != math.inf and not batch.was_queued:
            self._deadlines.set(worker, batch.limit + worker.round_trip)
        if not worker.same_host:
            self.worker_set.check_room(worker)
        return worker.watch(watch)

    def _count_waiting(self) -> tuple[int, int]:
        """Return how many tasks have no worker, and how many workers could share them."""
        tasks, parts = self._backlog.count()
        others = sum(speculation.waiting for speculation in self._speculations.values())
        others += self._slots.count_without_worker(self.worker_set.full_size)
        return tasks + others, parts + others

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
        outcomes, unrun, times = unpack(parts)
        seconds, _, task_seconds = times
        batch, size = worker.batches[0], size_of(parts)
        chunks = batch.take_answered(outcomes)
        worker.handle.tasks_done += (done := sum(map(itemgetter(0), outcomes)))
        self._pace.learn(worker, done, size, times)
        self.worker_set.failed_starts = 0
        if worker.timed_out and done:  # It is being killed, and not for the task that it has now.
            worker.blameless = True
        if task_seconds is None:
            self._on_finished(worker, batch, seconds)
        else:
            self._on_overdue(worker, batch, unrun, task_seconds)
        if not worker.same_host:
            self.worker_set.check_room(worker)
        return chunks, outcomes, size

    def _on_finished(self, worker: WorkerState, batch: Batch, seconds: float) -> None:
        worker.finish_batch(seconds)
        if isinstance(batch, SpeculativeBatch):
            self._stragglers.on_reply(batch.attempt, len(self.worker_set.workers))
        if worker.timed_out:
            worker.blameless = True
            return
        self._deadlines.pop(worker, None)
        if not worker.batches:
            self.worker_set.on_idle(worker)
            return
        following = worker.batches[0]
        if following.limit != math.inf and not following.is_held:
            self._deadlines.set(worker, following.limit + worker.round_trip)
        if isinstance(following, SpeculativeBatch):  # Others' times include a round trip too.
            following.attempt.began = time.monotonic() - worker.round_trip

    def _on_overdue(
        self, worker: WorkerState, batch: Batch, unrun: int, task_seconds: float
    ) -> None:
        """Take back all but the task that a worker has been running for `task_seconds`."""
        self._take_back(worker)
        self._put_back(batch.take_unstarted(unrun), have_run=False)
        if batch.task_timeout is not None and not worker.timed_out:
            self._deadlines.pop(worker, None)
            self._deadlines.set(worker, batch.task_timeout - task_seconds + worker.round_trip)

    def _take_back(self, worker: WorkerState) -> None:
        for batch in reversed(worker.take_back()):
            if isinstance(batch, SpeculativeBatch):
                self._stragglers.put_back(batch.attempt, batch.chunks)
            else:
                self._put_back(batch.chunks, have_run=False)

    def _put_back(self, chunks: Sequence[Chunk], have_run: bool) -> None:
        """Return a batch's chunks to the front of their slot's queue, or of the backlog."""
        for chunk in reversed(chunks):
            if chunk.call._can_be_cancelled and not have_run:
                chunk.call._put_off()
            if chunk.affinity is None:
                self.waiting.appendleft(chunk)
            else:
                self._slots.put_back(chunk)

    def _on_end(self, worker: WorkerState) -> None:
        """Deal with a worker that has ended: take its last replies, and rescue its other tasks."""
        while worker.stream and not worker.blameless and self._forward(worker):
            pass
        self.worker_set.disconnect(worker)
        self._deadlines.pop(worker, None)
        if worker.batches:
            self._take_back(worker)
            self._rescue(worker.batches.pop(), worker)
        self.worker_set.remove(worker)

    def _rescue(self, batch: Batch, dead: WorkerState) -> None:
        dead.blameless |= batch.is_stale or batch.is_held
        group = dead.external_group or self.worker_set.worker_group
        again, failed = rescue(batch.chunks, dead, self._retries, group.workers_per_job > 1)
        if isinstance(batch, SpeculativeBatch):
            self._stragglers.put_back(batch.attempt, again)
        else:
            self._put_back(again, have_run=True)
        for chunk, error in failed:
            self.result_handler.submit(_results.fail, chunk, error)

    def _on_unpicklable(self, chunk: Chunk, error: Exception) -> None:
        error.add_note(f"Task {chunk} could not be pickled.")
        self.result_handler.submit(_results.fail, chunk, error)

    def _end_speculation(self, call: PoolCall) -> None:
        self.feeding.discard(call)
        lost_after = self.worker_set.worker_group.backend.settings.lost_after
        for attempt, seconds in self._stragglers.end(call, lost_after):
            for index, batch in enumerate(attempt.worker.batches):
                if isinstance(batch, SpeculativeBatch) and batch.attempt is attempt:
                    batch.limit = min(batch.limit, seconds)
                    if not index:
                        self._deadlines.set(attempt.worker, seconds)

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
                        self._backlog.put_back(worker.batches.pop().chunks)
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
