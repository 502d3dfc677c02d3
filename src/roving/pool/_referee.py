"""A pool's races: it finds work for idle workers, and judges which batches and workers are slow.

Overdue batches are looked for on a timer, and only while a worker has nothing else to do, so no
reply costs more for there being many workers. All of this is under the scheduler's lock.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._notices import notice
from roving.pool._backlog import Batch
from roving.pool._pace import Pace, kind_of
from roving.pool._race import Attempt, Race

if TYPE_CHECKING:
    from roving.pool._member import Member
    from roving.pool._results import BatchResult
    from roving.pool._tasks import Call, Chunk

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
