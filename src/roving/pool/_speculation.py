"""One `map_batches` call: which of its items go out next, and which have been answered.

Unlike other tasks, an item may be with several workers at once. So answers are recorded by the
item's index, and the first one counts. Nothing of a race ever enters the pool's backlog. All of
this is under the scheduler's lock.

A pool's races: it finds work for idle workers, and judges which batches and workers are slow.

Overdue batches are looked for on a timer, and only while a worker has nothing else to do, so no
reply costs more for there being many workers. All of this is under the scheduler's lock.

How long a function takes for each item, and so when a batch of them is overdue.
"""

from __future__ import annotations

import functools
import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from roving._messages import notice
from roving.pool._backlog import Batch
from roving.pool._tasks import Chunk

if TYPE_CHECKING:
    from roving.pool._results import BatchResult
    from roving.pool._tasks import Call
    from roving.pool._workers import Member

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


_LEAST_ALLOWANCE_SECONDS = 0.05
_MARGIN = 1.5
_DEVIATIONS = 3
# A few rounds: the quick batches of a round report first, and alone would flatter the function.
_BATCHES_REMEMBERED, _MORE_FOR_EACH_WORKER = 32, 4


class Pace:
    """Recent batches count most, since items may grow longer, as episodes do with learning."""

    def __init__(self) -> None:
        self._batches = self._items = self._seconds = self._squares = 0.0
        self._warm: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_provisional = True

    @property
    def is_known(self) -> bool:
        return self._items > 0

    @property
    def seconds_an_item(self) -> float:
        return self._seconds / self._items if self._items else 0.0

    def allowance(self, count: int) -> float:
        """The seconds after which a batch of `count` items is overdue."""
        spread = math.sqrt(count * self._squares / self._batches) if self._batches else 0.0
        seconds = _MARGIN * count * self.seconds_an_item + _DEVIATIONS * spread
        return max(seconds, _LEAST_ALLOWANCE_SECONDS)

    def learn(self, count: int, seconds: float, worker: object, workers: int) -> None:
        # A worker's first batch pays for imports, so it counts only while there is no other kind.
        if worker not in self._warm:
            self._warm.add(worker)
            if not self._is_provisional:
                return
        elif self._is_provisional:
            self._is_provisional = False
            self._batches = self._items = self._seconds = self._squares = 0.0
        kept = 1 - 1 / (_BATCHES_REMEMBERED + _MORE_FOR_EACH_WORKER * workers)
        self._batches = kept * self._batches + 1
        self._items = kept * self._items + count
        self._seconds = kept * self._seconds + seconds
        self._squares = kept * self._squares + (seconds - count * self.seconds_an_item) ** 2 / count


def kind_of(function: Callable[..., Any]) -> object:
    """What calls must have in common to share a pace: the code, whatever is bound to it."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(function, "__qualname__", type(function))


_SOONEST_LOOK_SECONDS, _LATEST_LOOK_SECONDS = 0.01, 0.25
_LOOKS_AN_ITEM = 10
_SLOW = 2.0  # times the usual seconds
_OVERTAKEN_BEFORE_NOTICE = 3
_ALLOWANCES_BEFORE_STUCK = 30


class Referee:
    def __init__(
        self, on_unpicklable: Callable[[Chunk, Exception], None], may_reissue: bool
    ) -> None:
        self._may_reissue = may_reissue
        self.races: dict[Call, Race] = {}
        self.next_look = 0.0
        self._on_unpicklable = on_unpicklable
        self._paces: defaultdict[object, Pace] = defaultdict(Pace)

    def start(
        self, call: BatchResult[Any], items: list[Any], batch_size: int, evenly: bool
    ) -> None:
        pace = self._paces[kind_of(call._function)]
        self.races[call] = Race(call, items, batch_size, evenly, pace)
        self.next_look = 0.0

    def end(self, call: Call, least_patience: float) -> list[tuple[Member, float]]:
        """The workers that are still on its items, and the seconds after which each is stuck."""
        if not (race := self.races.pop(call, None)):
            return []
        # An item may really be long, but then the call has lasted as long.
        least = max(least_patience, time.monotonic() - race.began)
        return [
            (late.member, max(least, _ALLOWANCES_BEFORE_STUCK * race.pace.allowance(late.count)))
            for late in race.end()
        ]

    def next_batch(self, member: Member, workers: int) -> Batch | None:
        batch = self._cut(member, workers)
        if batch is None and time.monotonic() >= self.next_look:
            self._reissue_overdue()
            batch = self._cut(member, workers)
        return batch

    def on_reply(self, attempt: Attempt, workers: int) -> None:
        race, member = attempt.race, attempt.member
        seconds = time.monotonic() - attempt.began
        # A rerun began late, so losing says nothing of its worker.
        overtaken = attempt.was_overdue and attempt.is_stale and not attempt.is_rerun
        race.attempts.pop(attempt, None)
        race.record(attempt.start, attempt.stop)
        usual = attempt.count * race.pace.seconds_an_item
        if (overtaken or member.slowness > 1) and seconds > _SLOW * usual > 0:
            member.slowness = seconds / usual
            member.times_overtaken += overtaken
            if overtaken and member.times_overtaken == _OVERTAKEN_BEFORE_NOTICE:
                _report_slow(member)
        else:
            member.slowness = 1.0
            if member.times_overtaken < _OVERTAKEN_BEFORE_NOTICE:  # One notice is enough.
                member.times_overtaken = 0
            race.pace.learn(attempt.count, seconds, member, workers)

    def on_death(self, attempt: Attempt, again: list[Chunk]) -> None:
        attempt.race.attempts.pop(attempt, None)
        if attempt.is_stale:
            for chunk in again:
                chunk.end_loans()
        else:
            attempt.race.put_back(again)

    def _cut(self, member: Member, workers: int) -> Batch | None:
        for race in self.races.values():
            if chunk := race.cut(workers, member.slowness):
                if batch := Batch.of(chunk, self._on_unpicklable):
                    batch.attempt = Attempt(race, chunk, member)
                    race.attempts[batch.attempt] = None
                return batch
        return None

    def _reissue_overdue(self) -> None:
        now, quickest = time.monotonic(), math.inf
        for race in self.races.values():
            if not (self._may_reissue and race.pace.is_known):
                continue
            quickest = min(quickest, race.pace.seconds_an_item)
            for attempt in race.attempts:
                if not attempt.was_overdue and _is_overdue(attempt, now):
                    race.reissue(attempt)
        pause = max(quickest / _LOOKS_AN_ITEM, _SOONEST_LOOK_SECONDS)
        self.next_look = now + min(pause, _LATEST_LOOK_SECONDS)


def _is_overdue(attempt: Attempt, now: float) -> bool:
    """A worker that is known to be slow is not waited for, if it is going to be late."""
    pace = attempt.race.pace
    foreseen = attempt.member.slowness * attempt.count * pace.seconds_an_item
    return max(now - attempt.began, foreseen) > pace.allowance(attempt.count)


def _report_slow(member: Member) -> None:
    notice(
        f"{member.worker} is slow: others have finished {member.times_overtaken} of its batches "
        f"before it, and its last took {member.slowness:.0f} times as long as is usual. It is "
        "given less work. See what else is running on its host."
    )
