"""Tasks with an `affinity`, which return to the worker that keeps their state.

A pool has as many *seats* as workers, and an affinity names one. A worker holds a seat from its
first task there. While workers are missing the others hold several, and give them up as more come.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roving.pool._member import Member
    from roving.pool._tasks import Chunk


class Seats:
    """Any thread may append to `waiting`; the rest needs the scheduler's lock."""

    def __init__(self) -> None:
        self.waiting: deque[Chunk] = deque()
        self._holders: dict[int, Member] = {}

    def assign(self, idle: list[Member], seats: int) -> Iterator[tuple[Member, Chunk]]:
        """The tasks that can begin. The caller takes each worker out of `idle`."""
        passed_over = []
        while idle and self.waiting:
            chunk = self.waiting.popleft()
            assert chunk.affinity is not None
            seat = chunk.affinity % seats
            if member := self._choose(seat, idle, seats):
                self._holders[seat] = member
                yield member, chunk
            else:
                passed_over.append(chunk)
        self.waiting.extendleft(reversed(passed_over))

    def _choose(self, seat: int, idle: list[Member], seats: int) -> Member | None:
        holder = self._holders.get(seat)
        running = holder.batch.chunks if holder and holder.batch else ()
        if any(chunk.affinity is not None and chunk.affinity % seats == seat for chunk in running):
            return None  # A seat's tasks run in order.
        if holder and (holder.leaving or not holder.stream):
            holder = None
        if holder and not holder.batch:
            return holder
        held = Counter(member for number, member in self._holders.items() if number < seats)
        freest = min(idle, key=held.__getitem__)
        return freest if holder is None or held[holder] > held[freest] + 1 else None
