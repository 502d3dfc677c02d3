"""The tasks that wait for a worker, and which of a dead worker's tasks wait again.

A task's outcome is delivered once, however often it runs. At any time its chunk is in exactly one
place, either here or in one worker's batch, and it leaves the last of them only with its outcome.
The items of `map_batches` are the exception: see `_speculation`.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from roving._core.worker_handle import WorkerHandle
from roving._errors import RovingError, WorkerLost
from roving.pool._results import TaskTimeout
from roving.pool._tasks import Batch, Chunk
from roving.pool._worker_main import TOGETHER
from roving.pool._workers import WorkerState

LARGEST_BATCH = 4096
MOST_HOSTS_LOST = 10
"""How often a task is run again after losing its whole job, which does not count against `retries`.
"""
_BATCH_SECONDS = 0.02
_BATCH_BYTES = 1 << 20
_GROWTH = 8


class Backlog:
    """The chunks that any worker may run, in order, and the size of the batches to cut from them.

    A batch is sized to take about `_BATCH_SECONDS`: long enough to hide a round trip, and short
    enough to keep the workers level. Any thread may append to `chunks`; the rest needs the
    scheduler's lock.
    """

    def __init__(self, on_unpicklable: Callable[[Chunk, Exception], None]) -> None:
        self.chunks: deque[Chunk] = deque()
        self._on_unpicklable = on_unpicklable
        self._limit = 1

    def put_back(self, chunks: Iterable[Chunk]) -> None:
        """Return chunks to the front of the backlog, in their order."""
        self.chunks.extendleft(reversed(list(chunks)))

    def learn(self, tasks: int, seconds: float, size: int) -> None:
        """Size the next batches by one whose `tasks` took `seconds` and `size` bytes."""
        fitting = tasks * min(_BATCH_SECONDS / (seconds or 1e-9), _BATCH_BYTES / (size or 1))
        self._limit = max(1, min(int(fitting), self._limit * _GROWTH, LARGEST_BATCH))

    def next_batch(self, most_chunks: int) -> Batch:
        """Take the next batch, of at most `most_chunks` chunks.

        It is empty if all that was waiting was cancelled or could not be pickled.
        """
        batch, waiting, room = Batch(), self.chunks, self._limit
        while waiting and room > 0 and most_chunks and batch.size < _BATCH_BYTES:
            chunk = waiting[0]
            count = len(chunk.items)
            is_timed = chunk.call._timeout is not None
            alone = chunk.alone or is_timed
            if alone or count > room:
                if batch.on_wire:
                    break
                room = 1 if alone else room
            if count > room and (is_timed or chunk.call._may_split):
                chunk, count = chunk.take(room), room
            else:
                waiting.popleft()
            try:
                batch.add(chunk)
            except Exception as error:
                self._reject(chunk, error)
            else:
                room -= count
                most_chunks -= 1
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

    def assign(self, idle: list[WorkerState], count: int) -> Iterator[tuple[WorkerState, Chunk]]:
        """Yield each task that can begin, with its worker. The caller takes that out of `idle`."""
        if count != self._count:
            self._count = count
            self._holders = {slot: by for slot, by in self._holders.items() if slot < count}
            self._held = Counter(self._holders.values())
            self.requeue_all()
        with suppress(IndexError):  # If the pool has failed, another thread may be emptying it.
            while self.arriving:
                chunk = self.arriving.popleft()
                self._queues.setdefault(self._slot_of(chunk), deque()).append(chunk)
        for slot, queue in list(self._queues.items()):
            while queue and idle and (worker := self._choose(slot, idle)):
                self._give(slot, worker)
                yield worker, queue.popleft()
            if not queue:
                del self._queues[slot]

    def _slot_of(self, chunk: Chunk) -> int:
        return -1 if chunk.affinity is None else chunk.affinity % self._count

    def _choose(self, slot: int, idle: list[WorkerState]) -> WorkerState | None:
        """Return the idle worker that should run a slot's next task, or None if it must wait."""
        holder, held = self._holders.get(slot), self._held
        running = holder.batch.chunks if holder and holder.batch else ()
        if running and self._slot_of(running[0]) == slot:
            return None  # A slot's tasks run in order.
        if not holder or holder.leaving or not holder.stream:
            return min(idle, key=held.__getitem__)
        if held[holder] > 1 and held[freest := min(idle, key=held.__getitem__)] < held[holder] - 1:
            return freest
        return None if holder.batch else holder

    def _give(self, slot: int, worker: WorkerState) -> None:
        if last := self._holders.get(slot):
            self._held[last] -= 1
            if not self._held[last]:
                del self._held[last]
        self._holders[slot] = worker
        self._held[worker] += 1


def rescue(
    chunks: deque[Chunk], worker: WorkerState, retries: int
) -> tuple[list[Chunk], list[tuple[Chunk, RovingError]]]:
    """Sort a dead worker's tasks into those to run again, and those that end here."""
    handle = worker.handle
    if worker.blameless and (retries or not worker.leaving):
        return list(chunks), []
    if not retries and not worker.timed_out:
        return [], [(chunk, _not_run_again(chunk, handle)) for chunk in chunks]
    # Tasks that share state get a turn together, and are run apart only if that fails too.
    parts = [
        part
        for chunk in chunks
        for part in ([chunk] if chunk.shares_state and not chunk.alone else chunk.singles())
    ]
    is_one_task = len(parts) == 1 and len(parts[0].items) == 1
    again: list[Chunk] = []
    failed: list[tuple[Chunk, RovingError]] = []
    for chunk in parts:
        error: RovingError | None
        if worker.timed_out:
            chunk.alone = True  # Of several, each has another turn, to show which is to blame.
            error = _time_out(chunk, handle) if is_one_task or not retries else None
        else:
            error = _charge(chunk, handle, retries, only_suspect=is_one_task)
        if error:
            failed.append((chunk, error))
        else:
            again.append(chunk)
    return again, failed


def _not_run_again(chunk: Chunk, handle: WorkerHandle) -> WorkerLost:
    others = len(chunk.items) - 1
    is_chunk = others and chunk.call._style != TOGETHER
    neighbours = f", with the {others} after it in its chunk," if is_chunk else ""
    return WorkerLost(
        f"Task {chunk}{neighbours} lost its worker once, and will not be run again (retries=0). "
        f"{handle.exit_message()}\nCall it without the pool to see why."
    )


def _time_out(chunk: Chunk, handle: WorkerHandle) -> TaskTimeout:
    limit = f"{chunk.call._timeout:g} s"
    return TaskTimeout(f"Task {chunk} ran past its timeout of {limit}, so {handle} was killed.")


def _charge(
    chunk: Chunk, handle: WorkerHandle, retries: int, only_suspect: bool
) -> WorkerLost | None:
    """Record that a task's worker died, and return its error if it may not run again."""
    assert handle.ending
    if handle.ending.host_lost:
        chunk.hosts_lost += 1
        if chunk.hosts_lost <= MOST_HOSTS_LOST:
            return None
        return WorkerLost(
            f"Task {chunk} was on {chunk.hosts_lost} jobs that were lost, and will not be run "
            f"again. The last time, {handle.exit_message()}"
        )
    chunk.alone = True  # Next time there will be no doubt.
    chunk.deaths += only_suspect
    if chunk.deaths <= retries:
        return None
    return WorkerLost(
        f"Task {chunk} lost its worker {chunk.deaths} times, and will not be run again "
        f"(retries={retries}). The last time, {handle.exit_message()}\n"
        "Call it without the pool to see why."
    )
