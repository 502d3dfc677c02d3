"""One `map_batches` call: which of its items go out next, and which have been answered.

Unlike other tasks, an item may be with several workers at once. So answers are recorded by the
item's index, and the first one counts. Nothing of a race ever enters the pool's backlog. All of
this is under the scheduler's lock.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from roving.pool._tasks import Chunk

if TYPE_CHECKING:
    from roving.pool._member import Member
    from roving.pool._pace import Pace
    from roving.pool._results import BatchResult

_MOST_REISSUES = 2


class Attempt:
    """One worker's run of the items from `start` up to `stop`."""

    __slots__ = ("began", "is_rerun", "member", "race", "start", "stop", "was_overdue")

    def __init__(self, race: Race, chunk: Chunk, member: Member) -> None:
        self.race, self.member = race, member
        self.start, self.stop = chunk.start, chunk.start + len(chunk.items)
        self.began = time.monotonic()
        self.was_overdue = False
        self.is_rerun = race.reissues[self.start] > 0

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def is_stale(self) -> bool:
        """Its answer is no longer wanted."""
        return self.race.is_over or self.race.answered.find(0, self.start, self.stop) < 0


class Race:
    def __init__(
        self, call: BatchResult[Any], items: list[Any], most: int, evenly: bool, pace: Pace
    ) -> None:
        self.call, self.pace = call, pace
        self.attempts: dict[Attempt, None] = {}
        self.answered = bytearray(len(items))
        self.began = time.monotonic()
        self.is_over = False
        self._items, self._most = items, most
        self._evenly = evenly
        self._next = self._cuts = 0
        self._again: deque[Chunk] = deque()  # one item each
        self.reissues = bytearray(len(items))

    def cut(self, workers: int, slowness: float) -> Chunk | None:
        """Half a fair share of what is left, so that batches shrink and workers end together."""
        while self._again and self.answered[self._again[0].start]:
            self._again.popleft().end_loans()
        fresh = len(self._items) - self._next
        share = -(-(fresh + len(self._again)) // (2 * workers))
        if self._evenly and self._cuts < workers and not self._again:
            share = -(-len(self._items) // workers)
        size = max(1, int(min(share, self._most) / slowness))
        if self._again:
            chunk = self._join_again(size)
            self.call.reissued += len(chunk.items)
            return chunk
        if not fresh:
            return None
        self._cuts += 1
        start, self._next = self._next, self._next + min(size, fresh)
        return Chunk(self.call, start, self._items[start : self._next])

    def put_back(self, chunks: Iterable[Chunk]) -> None:
        self._again.extend(single for chunk in chunks for single in chunk.singles())

    def record(self, start: int, stop: int) -> None:
        self.answered[start:stop] = b"\1" * (stop - start)

    def reissue(self, attempt: Attempt) -> None:
        attempt.was_overdue = True
        for index in range(attempt.start, attempt.stop):
            if not self.answered[index] and self.reissues[index] < _MOST_REISSUES:
                self.reissues[index] += 1
                self._again.append(Chunk(self.call, index, [self._items[index]]))

    def end(self) -> list[Attempt]:
        """Returns the attempts that are still running."""
        self.is_over = True
        while self._again:
            self._again.pop().end_loans()
        self._items, running, self.attempts = [], list(self.attempts), {}
        return running

    def _join_again(self, size: int) -> Chunk:
        """Neighbours go together, but not one that is suspected of killing a worker."""
        chunk, again = self._again.popleft(), self._again
        while again and len(chunk.items) < size and not (chunk.alone or again[0].alone):
            if again[0].start != chunk.start + len(chunk.items) or self.answered[again[0].start]:
                break
            neighbour = again.popleft()
            neighbour.end_loans()
            chunk.items += neighbour.items
            chunk.packed = None
            chunk.hosts_lost = max(chunk.hosts_lost, neighbour.hosts_lost)
        return chunk
