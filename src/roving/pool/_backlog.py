"""The tasks that wait for a worker, and how many of them go to it at a time.

A task's outcome is delivered once, however often it runs. At any time its chunk is in exactly one
place, either here or in one worker's batch, and it leaves the last of them only with its outcome.
The items of `map_batches` are the exception: see `_speculation`.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from operator import attrgetter

from roving.pool._tasks import Batch, Chunk, kind_of
from roving.pool._worker_main import TOGETHER, WATCH_SECONDS, Times
from roving.pool._workers import WorkerState

LARGEST_BATCH = 4096
_BATCH_SECONDS, _MOST_BATCH_SECONDS = 0.02, 1.0
_BATCH_BYTES = 1 << 20
_GROWTH = 8
_CHUNKS_COUNTED = 256
_NEGLIGIBLE_SECONDS = 0.001
_ROUND_TRIPS_A_BATCH, _ROUND_TRIPS_TO_DWARF_A_WAIT = 0.5, 8
# Beside a batch that takes longer than this, the wait for the next one costs little.
_ROUND_TRIPS_WORTH_HIDING = 30
_OVERDUE = 2.5  # times the expected seconds
# A task could run past a shorter one before its worker's watcher had noticed it.
_SHORTEST_TIMEOUT_IN_A_BATCH = 4 * WATCH_SECONDS


class Pace:
    """Learns how long tasks take, and from that sizes batches and says how far ahead they may go.

    A batch takes about `_BATCH_SECONDS`: long enough to hide the cost of a message, and short
    enough to keep the workers level. On a slow link it is longer, and others wait behind it in the
    worker, but only once its function is known to be quick: a task that holds the GIL would keep
    them from being handed back.
    """

    def __init__(self, *, hands_back: bool, may_run_twice: bool) -> None:
        self._hands_back = hands_back
        self.may_share = hands_back and may_run_twice
        """Whether a worker may have several chunks. If it is lost, any of them may have begun."""
        self.batch_tasks = 1
        """How many tasks the next batch should have."""
        self.seconds_a_task = self._bytes_a_task = self._seconds_settling = 0.0
        self._seconds_by_kind: dict[object, float] = {}

    def learn(self, worker: WorkerState, tasks: int, size: int, times: Times) -> None:
        """Record a reply of `size` bytes to `tasks` of a worker's first batch."""
        batch, (seconds, self._seconds_settling, task_seconds) = worker.batches[0], times
        self.seconds_a_task = (seconds - self._seconds_settling) / (tasks or 1)
        self._bytes_a_task = (batch.size + size) / (tasks or 1)
        fitting = min(
            self._batch_seconds(worker) / (self.seconds_a_task or 1e-9),
            _BATCH_BYTES / self._bytes_a_task,
        )
        self.batch_tasks = max(1, min(int(fitting), self.batch_tasks * _GROWTH, LARGEST_BATCH))
        if batch.kind is not None:
            batch.tasks_done += tasks
            if task_seconds is None and batch.tasks_done:
                latest = seconds / batch.tasks_done
                # One slow batch, such as a worker's first with its imports, is soon forgotten.
                usual = min(self._seconds_by_kind.get(batch.kind, latest), 4 * latest)
                self._seconds_by_kind[batch.kind] = (usual + latest) / 2

    def plan(self, batch: Batch, worker: WorkerState) -> None:
        """Set the times that a batch is allowed on this worker, and whether another may follow."""
        first = batch.chunks[0]
        call, has_several = first.call, len(batch.chunks) > 1 or len(first.items) > 1
        is_divisible = has_several and self._hands_back and call._style != TOGETHER
        if is_divisible:
            batch.patience = _OVERDUE * self._batch_seconds(worker)
        if self.may_share and not worker.same_host:
            self._plan_for_link(batch, worker)
        if (timeout := call._timeout) is None:
            return
        if is_divisible:
            # The watcher says when a slow task began. The limit is for one that holds the GIL.
            batch.task_timeout, batch.patience = timeout, min(batch.patience, timeout / 2)
            batch.limit = timeout + batch.patience + 2 * WATCH_SECONDS
        else:
            batch.limit = timeout * len(first.items)

    def _plan_for_link(self, batch: Batch, worker: WorkerState) -> None:
        first = batch.chunks[0]
        batch.kind = kind_of(first.call._function)
        usual = self._seconds_by_kind.get(batch.kind)
        if usual is None or first.alone or worker.round_trip < _NEGLIGIBLE_SECONDS:
            return
        count = sum(len(chunk.items) for chunk in batch.chunks)
        batch.expected_seconds = count * usual
        batch.expected_bytes = max(batch.size, count * self._bytes_a_task)
        if batch.expected_seconds < _ROUND_TRIPS_WORTH_HIDING * worker.round_trip:
            batch.may_be_followed = True
            batch.patience = _OVERDUE * max(batch.expected_seconds, self._batch_seconds(worker))

    def _batch_seconds(self, worker: WorkerState) -> float:
        if worker.round_trip < _NEGLIGIBLE_SECONDS:
            return _BATCH_SECONDS
        # A worker waits for the link after each batch if it has no other, or if its tasks have
        # sent something that must arrive before their results.
        waits = not self.may_share or self._seconds_settling > worker.round_trip / 2
        round_trips = _ROUND_TRIPS_TO_DWARF_A_WAIT if waits else _ROUND_TRIPS_A_BATCH
        return min(max(round_trips * worker.round_trip, _BATCH_SECONDS), _MOST_BATCH_SECONDS)


class Backlog:
    """The chunks that any worker may run, in order, from which batches are cut.

    Any thread may append to `chunks`; the rest needs the scheduler's lock.
    """

    def __init__(self, pace: Pace, on_unpicklable: Callable[[Chunk, Exception], None]) -> None:
        self.chunks: deque[Chunk] = deque()
        self._pace, self._on_unpicklable = pace, on_unpicklable

    def put_back(self, chunks: Iterable[Chunk]) -> None:
        """Return chunks to the front of the backlog, in their order."""
        self.chunks.extendleft(reversed(list(chunks)))

    def sort_suspects(self) -> None:
        """Order the tasks that wait for a job of their own. The last to start is most suspect."""
        suspects = []
        with suppress(IndexError):
            while self.chunks[0].jobs_filled:
                suspects.append(self.chunks.popleft())
        self.put_back(sorted(suspects, key=attrgetter("seconds_run")))

    def count(self) -> tuple[int, int]:
        """Estimate how many tasks wait, and into how many parts they can be cut."""
        chunks = self.chunks
        with suppress(IndexError):  # If the pool has failed, another thread may be emptying it.
            while chunks[0].call._is_cancelled():  # No worker need start in order to find that out.
                (chunk := chunks.popleft()).call._begin()
                chunk.release_references()
        if not (first := list(islice(chunks, _CHUNKS_COUNTED))):
            return 0, 0
        tasks = sum(len(chunk.items) for chunk in first)
        parts = sum(len(chunk.items) if chunk.call._may_split else 1 for chunk in first)
        return tasks * len(chunks) // len(first), parts * len(chunks) // len(first)

    def next_batch(self, most_chunks: int) -> Batch:
        """Take the next batch, of at most `most_chunks` chunks that have one timeout.

        It is empty if all that was waiting was cancelled or could not be pickled.
        """
        batch, waiting, room = Batch(), self.chunks, self._pace.batch_tasks
        may_share, timeout = self._pace.may_share, waiting[0].call._timeout
        is_timed = timeout is not None
        if not may_share:
            most_chunks = 1
        if timeout is not None and (timeout < _SHORTEST_TIMEOUT_IN_A_BATCH or not may_share):
            room = 1
        while waiting and room > 0 and most_chunks and batch.size < _BATCH_BYTES:
            chunk = waiting[0]
            if chunk.call._timeout != timeout:
                break
            # Tasks that share state cannot be handed back, and so cannot be timed together.
            count = 1 if is_timed and chunk.shares_state else len(chunk.items)
            if chunk.alone or count > room:
                if batch.on_wire:
                    break
                room = 1 if chunk.alone else room
                if is_timed or chunk.call._may_split:
                    count = min(count, room)
            if count < len(chunk.items):
                chunk = chunk.take(count)
            else:
                waiting.popleft()
                most_chunks -= 1
            try:
                batch.add(chunk)
            except Exception as error:
                self._reject(chunk, error)
            else:
                room -= count
        return batch

    def _reject(self, chunk: Chunk, error: Exception) -> None:
        """Fail a task that cannot be pickled, or split its chunk to find which task that is."""
        if len(chunk.items) > 1:
            self.put_back(chunk.singles())
        else:
            self._on_unpicklable(chunk, error)


class AffinitySlots:
    """The tasks that have an `affinity`, and so return to the worker that keeps their state.

    A pool has as many slots as workers, and an affinity names one. A worker holds a slot from its
    first task there. While workers are missing the others hold several, and give them up as more
    come. Any thread may append to `arriving`; the rest needs the scheduler's lock.
    """

    def __init__(self) -> None:
        self.arriving: deque[Chunk] = deque()
        self._count = 0
        self._queues: dict[int, deque[Chunk]] = {}
        self._holders: dict[int, WorkerState] = {}
        self._held: Counter[WorkerState] = Counter()
        self._last_used: dict[int, float] = {}

    @property
    def has_tasks(self) -> bool:
        return bool(self.arriving or self._queues)

    def put_back(self, chunk: Chunk) -> None:
        self._queues.setdefault(self._slot_of(chunk), deque()).appendleft(chunk)

    def requeue_all(self) -> None:
        """Move every queued task back to the front of `arriving`, to be given a slot again."""
        queues, self._queues = self._queues, {}
        for queue in queues.values():
            self.arriving.extendleft(reversed(queue))

    def assign(
        self, idle: list[WorkerState], roomy: Collection[WorkerState], count: int
    ) -> Iterator[tuple[WorkerState, Chunk]]:
        """Yield each task that can be sent, with its worker. The caller updates the two lists."""
        self._sort_arrivals(count)
        for slot, queue in list(self._queues.items()):
            while queue and (idle or roomy) and (worker := self._choose(slot, idle, roomy)):
                self._give(slot, worker)
                yield worker, queue.popleft()
            if not queue:
                del self._queues[slot]

    def count_in_use(self, count: int, since: float) -> int:
        """Return how many of the `count` slots have a task, or have been given one `since`."""
        self._sort_arrivals(count)
        return sum(
            slot in self._queues
            or self._last_used.get(slot, since) > since
            or self._is_running(slot)
            for slot in {*self._queues, *self._holders}
        )

    def count_without_worker(self, count: int) -> int:
        """Return how many of the `count` slots have a task, and no worker to run it."""
        self._sort_arrivals(count)
        holders = map(self._holders.get, self._queues)
        return sum(not holder or holder.leaving or not holder.stream for holder in holders)

    def _sort_arrivals(self, count: int) -> None:
        if count != self._count:
            self._count = count
            self._holders = {slot: by for slot, by in self._holders.items() if slot < count}
            self._held = Counter(self._holders.values())
            self.requeue_all()
        with suppress(IndexError):  # If the pool has failed, another thread may be emptying it.
            while self.arriving:
                chunk = self.arriving.popleft()
                self._queues.setdefault(self._slot_of(chunk), deque()).append(chunk)

    def _slot_of(self, chunk: Chunk) -> int:
        return -1 if chunk.affinity is None else chunk.affinity % self._count

    def _choose(
        self, slot: int, idle: list[WorkerState], roomy: Collection[WorkerState]
    ) -> WorkerState | None:
        """Return the worker that should be sent a slot's next task, or None if it must wait."""
        holder, held = self._holders.get(slot), self._held
        if not holder or holder.leaving or not holder.stream:
            successor = min(idle or roomy, key=held.__getitem__)
        elif held[holder] > 1 and (
            held[freest := min(idle or roomy, key=held.__getitem__)] < held[holder] - 1
        ):
            successor = freest
        else:
            return holder if holder in (roomy if holder.batches else idle) else None
        return None if self._is_running(slot) else successor  # A slot's tasks run in order.

    def _is_running(self, slot: int) -> bool:
        batches = holder.batches if (holder := self._holders.get(slot)) else ()
        return any(batch.chunks and self._slot_of(batch.chunks[0]) == slot for batch in batches)

    def _give(self, slot: int, worker: WorkerState) -> None:
        if last := self._holders.get(slot):
            self._held[last] -= 1
            if not self._held[last]:
                del self._held[last]
        self._holders[slot], self._last_used[slot] = worker, time.monotonic()
        self._held[worker] += 1
