"""Tasks that wait for a worker, and how many of them go in a batch.

A batch is sized to take about `_BATCH_SECONDS`: long enough to hide a round trip, and short enough
to keep the workers level. It is never more than a worker's fair share of what is waiting.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from roving._driver import loans
from roving._wire.frames import Parts, size_of
from roving.pool._functions import PackedFunction
from roving.pool._tasks import Chunk
from roving.pool._worker import WireChunk

if TYPE_CHECKING:
    from roving.pool._race import Attempt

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
            function = PackedFunction(*loans.pack(call._function, True), keep=False)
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
