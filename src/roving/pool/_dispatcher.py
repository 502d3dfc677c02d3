"""Which tasks are with which worker: sending batches, reading replies, and taking tasks back.

A distant worker is sent batches while it is busy, so that it never waits for the link. They count
as not begun until it has answered the one before, and come back if that one is slow or kills it.
All of this is under the scheduler's lock.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from operator import itemgetter

from roving._core.wire.frames import size_of
from roving._core.wire.pickling import unpack
from roving._messages import notice
from roving.pool import _results
from roving.pool._backlog import AffinitySlots, Backlog, Pace
from roving.pool._rescue import Isolation, rescue
from roving.pool._results import ResultHandler
from roving.pool._speculation import Attempt, StragglerDetector
from roving.pool._tasks import Batch, Chunk, PoolCall
from roving.pool._worker_main import Outcome
from roving.pool._workers import SECONDS_TO_OBEY, WorkerSet, WorkerState

Reply = tuple[list[Chunk], list[Outcome], int]
"""A worker's reply: the chunks that it answers, their outcomes, and its size in bytes."""
_count_of = itemgetter(0)


class Deadlines(dict[WorkerState, float]):
    """When each worker is to be killed, by `time.monotonic`."""

    earliest = math.inf
    """No deadline is before this, so most of the scheduler's steps need look at none."""

    def set(self, worker: WorkerState, seconds: float) -> None:
        """Have a worker killed in `seconds`, unless it has an earlier deadline already."""
        deadline = self[worker] = min(time.monotonic() + seconds, self.get(worker, math.inf))
        self.earliest = min(self.earliest, deadline)

    def enforce(self) -> None:
        """Kill the workers whose deadlines have passed."""
        now = time.monotonic()
        if now < self.earliest:
            return
        for worker in [worker for worker, deadline in self.items() if deadline <= now]:
            del self[worker]
            worker.timed_out = worker.stream is not None
            if worker.timed_out and worker.batches and worker.batches[0].is_stale:
                notice(
                    f"{worker.handle} is being replaced: it has spent "
                    f"{time.perf_counter() - worker.handle.busy_since:.0f} s on a batch that is no "
                    "longer needed. If this recurs, look for a call that hangs in your function."
                )
            worker.kill()
        self.earliest = min(self.values(), default=math.inf)


class Dispatcher:
    """Matches a pool's waiting tasks with its workers. Start reading at `dispatch`."""

    def __init__(
        self, worker_set: WorkerSet, result_handler: ResultHandler, pace: Pace, retries: int
    ) -> None:
        self._worker_set, self._result_handler = worker_set, result_handler
        self._idle, self._roomy = worker_set.idle, worker_set.roomy
        self.pace, self._retries = pace, retries
        self.backlog = Backlog(pace, self._on_unpicklable)
        self.slots = AffinitySlots()
        self.stragglers = StragglerDetector(self._on_unpicklable, may_reissue=retries > 0)
        self._speculations = self.stragglers.speculations
        self.isolation = Isolation(worker_set, self._transmit)
        self.deadlines = Deadlines()

    @property
    def has_backlog(self) -> bool:
        return bool(self.backlog.chunks or self.isolation.batches) or self.slots.has_tasks

    def dispatch(self) -> None:
        """Give work to workers: from their slots, then the backlog, then `map_batches`.

        The last idle worker goes first, since its caches are the warmest.
        """
        if self.isolation.batches:
            self.isolation.advance()
            self.isolation.give_up_if_stuck(self.count_waiting()[0] > 0)
        idle, roomy, waiting = self._idle, self._roomy, self.backlog.chunks
        if not (idle or roomy) or self._result_handler.is_full:
            return
        # Leave their shares for the workers that an elastic pool may yet start.
        count = max(len(self._worker_set.workers), self._worker_set.bounds.most)
        if self.slots.has_tasks:
            for worker, chunk in self.slots.assign(idle, roomy, self._worker_set.full_size):
                if (batch := Batch()).try_to_add(chunk, self._on_unpicklable):
                    self.send(worker, batch)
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
            if not (attempt := self.stragglers.next_batch(worker, count)):
                break
            self.send(worker, attempt)

    def _send_from_backlog(self, worker: WorkerState, most_chunks: int) -> None:
        batch = self.backlog.next_batch(most_chunks)
        if batch.chunks:
            self.send(worker, batch)

    def send(self, worker: WorkerState, batch: Batch, watch: bool = True) -> bool:
        """Send a batch. Returns whether the pool's thread now has something else to wait on."""
        self.pace.plan(batch, worker)
        if not worker.batches:
            if self._idle[-1] is worker:
                self._idle.pop()
            else:
                self._idle.remove(worker)
        worker.batches.append(batch)
        if batch.chunks[0].jobs_filled and not self.isolation.is_suspended:
            self.isolation.add(worker, batch)
            return True
        return self._transmit(worker, batch, watch)

    def _transmit(self, worker: WorkerState, batch: Batch, watch: bool = True) -> bool:
        worker.send(batch)
        if batch.limit != math.inf and not batch.was_queued:
            self.deadlines.set(worker, batch.limit + worker.round_trip)
        if not worker.same_host:
            self._worker_set.check_room(worker)
        return worker.watch(watch)

    def count_waiting(self) -> tuple[int, int]:
        """Return how many tasks have no worker, and how many workers could share them."""
        tasks, parts = self.backlog.count()
        others = sum(speculation.waiting for speculation in self._speculations.values())
        others += self.slots.count_without_worker(self._worker_set.full_size)
        return tasks + others, parts + others

    def forward(self, worker: WorkerState) -> bool:
        """Give a worker's reply to the result handler, and return whether there was one."""
        if reply := self.read(worker):
            chunks, outcomes, size = reply
            self._result_handler.submit(
                _results.deliver, chunks, outcomes, worker.handle, size=size
            )
        return reply is not None

    def read(self, worker: WorkerState, learn: bool = True) -> Reply | None:
        """Read a worker's reply, if a whole one has come, and update its batch to match."""
        try:
            parts = worker.reader.read()
        except BlockingIOError:
            return None
        except (EOFError, OSError):
            self._worker_set.disconnect(worker)
            self.deadlines.pop(worker, None)
            self.deadlines.set(worker, SECONDS_TO_OBEY)
            return None
        outcomes, unrun, times = unpack(parts)
        seconds, _, task_seconds = times
        batch, size = worker.batches[0], size_of(parts)
        chunks = batch.take_answered(outcomes)
        worker.handle.tasks_done += (done := sum(map(_count_of, outcomes)))
        if learn:
            self.pace.learn(worker, done, size, times)
        self._worker_set.failed_starts = 0
        if worker.timed_out and done:  # It is being killed, and not for the task that it has now.
            worker.blameless = True
        if task_seconds is None:
            self._on_finished(worker, batch, seconds)
        else:
            self._on_overdue(worker, batch, unrun, task_seconds)
        if not worker.same_host:
            self._worker_set.check_room(worker)
        return chunks, outcomes, size

    def _on_finished(self, worker: WorkerState, batch: Batch, seconds: float) -> None:
        worker.finish_batch(seconds)
        if seconds > self.isolation.longest:
            self.isolation.longest = seconds
        if self.isolation.batches:
            self.isolation.on_finished()
        if type(batch) is Attempt:
            self.stragglers.on_reply(batch, len(self._worker_set.workers))
        if worker.timed_out:
            worker.blameless = True
            return
        self.deadlines.pop(worker, None)
        if not worker.batches:
            self._worker_set.on_idle(worker)
            return
        following = worker.batches[0]
        if following.limit != math.inf and not following.is_held:
            self.deadlines.set(worker, following.limit + worker.round_trip)
        if type(following) is Attempt:  # Others' times include a round trip too.
            following.began = time.monotonic() - worker.round_trip

    def _on_overdue(
        self, worker: WorkerState, batch: Batch, unrun: int, task_seconds: float
    ) -> None:
        """Take back all but the task that a worker has been running for `task_seconds`."""
        self._take_back(worker)
        self._put_back(batch.take_unstarted(unrun))
        if batch.task_timeout is not None and not worker.timed_out:
            self.deadlines.pop(worker, None)
            self.deadlines.set(worker, batch.task_timeout - task_seconds + worker.round_trip)

    def _take_back(self, worker: WorkerState) -> None:
        for batch in reversed(worker.take_back()):
            if type(batch) is Attempt:
                batch.put_back(batch.chunks)
            else:
                self._put_back(batch.chunks)

    def _put_back(self, chunks: Sequence[Chunk], have_run: bool = False) -> None:
        """Return a batch's chunks to the front of their slot's queue, or of the backlog."""
        for chunk in reversed(chunks):
            if not have_run:
                chunk.call._put_off()
            if chunk.affinity is None:
                self.backlog.chunks.appendleft(chunk)
            else:
                self.slots.put_back(chunk)

    def on_end(self, worker: WorkerState) -> None:
        """Deal with a worker that has ended: take its last replies, and rescue its other tasks."""
        while worker.stream and not worker.blameless and self.forward(worker):
            pass
        self._worker_set.disconnect(worker)
        self.deadlines.pop(worker, None)
        if worker.batches:
            self._take_back(worker)
            self._rescue(worker.batches.pop(), worker)
        self._worker_set.remove(worker)

    def _rescue(self, batch: Batch, dead: WorkerState) -> None:
        dead.blameless |= batch.is_stale or batch.is_held
        group = dead.external_group or self._worker_set.worker_group
        again, failed = rescue(batch, dead, self._retries, group.workers_per_job > 1)
        if type(batch) is Attempt:
            batch.put_back(again)
        else:
            self._put_back(again, have_run=True)
        ending = dead.handle.ending
        if again and ending and not (dead.blameless or dead.timed_out or ending.host_lost):
            # With no name in it, a cause that recurs makes only one notice.
            notice(f"A pool's worker {ending.cause}. Its unfinished tasks are run again.")
        if not dead.blameless and any(chunk.jobs_filled for chunk in again):
            self.isolation.is_suspended = False
            self.isolation.longest = max(self.isolation.longest, again[0].seconds_run)
            self.backlog.sort_suspects()
        for chunk, error in failed:
            self._result_handler.submit(_results.fail, chunk, error)

    def _on_unpicklable(self, chunk: Chunk, error: Exception) -> None:
        error.add_note(f"Task {chunk} could not be pickled.")
        self._result_handler.submit(_results.fail, chunk, error)

    def end_speculation(self, call: PoolCall) -> None:
        """End a `map_batches`, and limit the time that workers may still spend on its batches."""
        if not (speculation := self._speculations.pop(call, None)):
            return
        lost_after = self._worker_set.worker_group.backend.settings.lost_after
        for attempt, seconds in speculation.end(lost_after).items():
            attempt.limit = min(attempt.limit, seconds)
            if attempt.worker.batches and attempt.worker.batches[0] is attempt:
                self.deadlines.set(attempt.worker, seconds)
