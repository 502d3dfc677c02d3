"""Tasks with an `affinity`, which return to the worker that keeps their state.

A pool has as many *seats* as workers, and an affinity names one. A worker holds a seat from its
first task there. While workers are missing the others hold several, and give them up as more come.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roving.pool._member import Member
    from roving.pool._tasks import Chunk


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
