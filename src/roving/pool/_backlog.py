"""Tasks that wait for a worker, and how many of them go in a batch.

A batch is sized to take about `_BATCH_SECONDS`: long enough to hide a round trip, and short enough
to keep the workers level. It is never more than a worker's fair share of what is waiting.

Tasks with an `affinity`, which return to the worker that keeps their state.

A pool has as many *seats* as workers, and an affinity names one. A worker holds a seat from its
first task there. While workers are missing the others hold several, and give them up as more come.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from roving._core import in_flight
from roving._core.wire.frames import Parts, size_of
from roving.pool._tasks import Chunk, PackedFunction
from roving.pool._worker_main import WireChunk

if TYPE_CHECKING:
    from roving.pool._speculation import Attempt
    from roving.pool._workers import Member

LARGEST_BATCH = 4096
_BATCH_SECONDS = 0.02
_BATCH_BYTES = 1 << 20
_GROWTH = 8


class Batch:
    __slots__ = ("_indices", "attempt", "chunks", "functions", "on_wire", "size")

    def __init__(self) -> None:
        self.chunks: deque[Chunk] = deque()
        self.functions: list[tuple[int, Parts]] = []
        self.on_wire: list[WireChunk] = []
        self.size = 0
        self.attempt: Attempt | None = None
        """If it is of a `map_batches` call."""
        self._indices: dict[PackedFunction, int] = {}

    @classmethod
    def of(cls, chunk: Chunk, on_unpicklable: Callable[[Chunk, Exception], None]) -> Batch | None:
        batch = cls()
        try:
            batch.add(chunk)
        except Exception as error:
            on_unpicklable(chunk, error)
            return None
        return batch

    def add(self, chunk: Chunk) -> None:
        """Leaves out a cancelled chunk. Raises if it or its function cannot be pickled."""
        call = chunk.call
        if call._can_be_cancelled and not call._begin():
            chunk.end_loans()
            return
        function = call._packed_function
        if function is None:
            function = PackedFunction(*in_flight.pack(call._function, True), keep=False)
            chunk.loans = [*chunk.loans, *function.loans]
        index = self._indices.get(function)
        if index is None:
            index = self._indices[function] = len(self.functions)
            self.functions.append(function.on_wire)
            self.size += function.size
        parts, items = chunk.packed, chunk.items
        if parts is None:
            parts = chunk.pack()
        if parts:
            self.size += size_of(parts)
        self.on_wire.append(
            (index, call._style, call._stops_at_error, len(items), parts, None if parts else items)
        )
        self.chunks.append(chunk)


class Backlog:
    """Any thread may append to `chunks`; the rest needs the scheduler's lock."""

    def __init__(self, on_unpicklable: Callable[[Chunk, Exception], None]) -> None:
        self.chunks: deque[Chunk] = deque()
        self._on_unpicklable = on_unpicklable
        self._limit = 1

    def put_back(self, chunks: Iterable[Chunk]) -> None:
        self.chunks.extendleft(reversed(list(chunks)))

    def learn(self, tasks: int, seconds: float, size: int) -> None:
        """Size the next batches by one whose `tasks` took `seconds` and `size` bytes."""
        fitting = tasks * min(_BATCH_SECONDS / (seconds or 1e-9), _BATCH_BYTES / (size or 1))
        self._limit = max(1, min(int(fitting), self._limit * _GROWTH, LARGEST_BATCH))

    def next_batch(self, most_chunks: int) -> Batch:
        """May be empty, if all that was waiting was cancelled or could not be pickled."""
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
        if len(chunk.items) > 1:
            self.put_back(chunk.singles())
        else:
            self._on_unpicklable(chunk, error)


class Seats:
    """Any thread may append to `arriving`; the rest needs the scheduler's lock."""

    def __init__(self) -> None:
        self.arriving: deque[Chunk] = deque()
        self._count = 0
        self._lines: dict[int, deque[Chunk]] = {}
        self._holders: dict[int, Member] = {}
        self._held: Counter[Member] = Counter()

    @property
    def has_tasks(self) -> bool:
        return bool(self.arriving or self._lines)

    def put_back(self, chunk: Chunk) -> None:
        self._lines.setdefault(self._seat_of(chunk), deque()).appendleft(chunk)

    def break_lines(self) -> None:
        """Every task is `arriving` again, ahead of those that are."""
        lines, self._lines = self._lines, {}
        for line in lines.values():
            self.arriving.extendleft(reversed(line))

    def assign(self, idle: list[Member], count: int) -> Iterator[tuple[Member, Chunk]]:
        """The tasks that can begin. The caller takes each worker out of `idle`."""
        if count != self._count:
            self._count = count
            self._holders = {seat: by for seat, by in self._holders.items() if seat < count}
            self._held = Counter(self._holders.values())
            self.break_lines()
        with suppress(IndexError):  # If the pool has failed, another thread may be emptying it.
            while self.arriving:
                chunk = self.arriving.popleft()
                self._lines.setdefault(self._seat_of(chunk), deque()).append(chunk)
        for seat, line in list(self._lines.items()):
            while line and idle and (member := self._choose(seat, idle)):
                self._give(seat, member)
                yield member, line.popleft()
            if not line:
                del self._lines[seat]

    def _seat_of(self, chunk: Chunk) -> int:
        return -1 if chunk.affinity is None else chunk.affinity % self._count

    def _choose(self, seat: int, idle: list[Member]) -> Member | None:
        holder, held = self._holders.get(seat), self._held
        running = holder.batch.chunks if holder and holder.batch else ()
        if running and self._seat_of(running[0]) == seat:
            return None  # A seat's tasks run in order.
        if not holder or holder.leaving or not holder.stream:
            return min(idle, key=held.__getitem__)
        if held[holder] > 1 and held[freest := min(idle, key=held.__getitem__)] < held[holder] - 1:
            return freest
        return None if holder.batch else holder

    def _give(self, seat: int, member: Member) -> None:
        if last := self._holders.get(seat):
            self._held[last] -= 1
            if not self._held[last]:
                del self._held[last]
        self._holders[seat] = member
        self._held[member] += 1
