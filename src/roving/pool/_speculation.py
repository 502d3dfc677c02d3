"""Speculative execution for `map_batches`: items that are overdue go to a second worker too.

Unlike other tasks, an item may be with several workers at once, so answers are recorded by the
item's index, and the first one counts. These items never enter the pool's backlog.

Overdue batches are looked for on a timer, and only while a worker has nothing else to do, so no
reply costs more for there being many workers. All of this is under the scheduler's lock.
"""

from __future__ import annotations

import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from roving._messages import notice
from roving.pool._results import BatchResult
from roving.pool._tasks import Batch, Chunk, PoolCall, kind_of
from roving.pool._workers import WorkerState

_LEAST_ALLOWANCE_SECONDS = 0.05
_MARGIN = 1.5
_DEVIATIONS = 3
# A few rounds: the quick batches of a round report first, and alone would flatter the function.
_BATCHES_REMEMBERED, _MORE_FOR_EACH_WORKER = 32, 4


class LatencyEstimate:
    """How long a function takes for each item, and so when a batch of them is overdue.

    Recent batches count most, since items may grow longer, as episodes do with learning.
    """

    def __init__(self) -> None:
        self._batches = self._items = self._seconds = self._squares = 0.0
        self._warm: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_provisional = True

    @property
    def seconds_an_item(self) -> float:
        return self._seconds / self._items if self._items else 0.0

    def allowance(self, count: int) -> float:
        """The seconds after which a batch of `count` items is overdue."""
        deviation = math.sqrt(count * self._squares / self._batches) if self._batches else 0.0
        seconds = _MARGIN * count * self.seconds_an_item + _DEVIATIONS * deviation
        return max(seconds, _LEAST_ALLOWANCE_SECONDS)

    def learn(self, count: int, seconds: float, worker: object, worker_count: int) -> None:
        """Record that `worker` took `seconds` over a batch of `count` items."""
        # A worker's first batch pays for imports, so it counts only while there is no other kind.
        if worker not in self._warm:
            self._warm.add(worker)
            if not self._is_provisional:
                return
        elif self._is_provisional:
            self._is_provisional = False
            self._batches = self._items = self._seconds = self._squares = 0.0
        kept = 1 - 1 / (_BATCHES_REMEMBERED + _MORE_FOR_EACH_WORKER * worker_count)
        self._batches = kept * self._batches + 1
        self._items = kept * self._items + count
        self._seconds = kept * self._seconds + seconds
        self._squares = kept * self._squares + (seconds - count * self.seconds_an_item) ** 2 / count


_MOST_REISSUES = 2
_ALLOWANCES_BEFORE_STUCK = 30


class Attempt(Batch):
    """A batch of `map_batches`: one worker's run of items that others may be running too."""

    was_overdue = False

    def __init__(self, speculation: Speculation, chunk: Chunk, worker: WorkerState) -> None:
        super().__init__()
        self.speculation, self.worker = speculation, worker
        self.start, self.count = chunk.start, len(chunk.items)
        self.stop = self.start + self.count
        self.began = time.monotonic() + sum(batch.expected_seconds for batch in worker.batches)
        """When it began or, while it waits behind other batches, when it is expected to."""
        self.is_rerun = speculation.reissues[self.start] > 0

    @property
    def is_stale(self) -> bool:
        speculation = self.speculation
        return speculation.is_over or speculation.answered.find(0, self.start, self.stop) < 0

    def is_overdue(self, now: float) -> bool:
        """Whether it is late, or is going to be because its worker is known to be slow."""
        latency = self.speculation.latency
        foreseen = self.worker.slowness * self.count * latency.seconds_an_item
        return max(now - self.began, foreseen) > latency.allowance(self.count)

    def put_back(self, again: Iterable[Chunk]) -> None:
        """End it without an answer, and have the chunks given out `again` if they are wanted."""
        self.speculation.attempts.pop(self, None)
        for chunk in again:
            if self.is_stale:
                chunk.release_references()
            else:
                self.speculation.again += chunk.singles()


class Speculation:
    """One call of `map_batches`: which of its items go out next, and which have been answered."""

    def __init__(
        self,
        call: BatchResult[Any],
        items: list[Any],
        most: int,
        evenly: bool,
        latency: LatencyEstimate,
    ) -> None:
        self.call, self.latency = call, latency
        self.attempts: dict[Attempt, None] = {}
        self.answered = bytearray(len(items))
        self.began = time.monotonic()
        self.is_over = False
        self._items, self._most = items, most
        self._evenly = evenly
        self._next = self._cuts = 0
        self.again: deque[Chunk] = deque()  # one item each
        self.reissues = bytearray(len(items))

    def cut(self, worker_count: int, slowness: float) -> Chunk | None:
        """Cut the next chunk, if any item is left to give out.

        It is half a fair share of what is left, so that batches shrink and workers end together.
        """
        while self.again and self.answered[self.again[0].start]:
            self.again.popleft().release_references()
        fresh = len(self._items) - self._next
        share = -(-self.waiting // (2 * worker_count))
        if self._evenly and self._cuts < worker_count and not self.again:
            share = -(-len(self._items) // worker_count)
        size = max(1, int(min(share, self._most) / slowness))
        if self.again:
            chunk = self._join_again(size)
            self.call.reissued += len(chunk.items)
            return chunk
        if not fresh:
            return None
        self._cuts += 1
        start, self._next = self._next, self._next + min(size, fresh)
        return Chunk(self.call, start, self._items[start : self._next], is_new=start == 0)

    @property
    def waiting(self) -> int:
        """How many items are yet to be given out."""
        return len(self._items) - self._next + len(self.again)

    def has_plenty(self, worker_count: int) -> bool:
        """Whether its next items may wait in a busy worker: they are new, and not the last."""
        return not self.again and self.waiting >= worker_count

    def reissue(self, attempt: Attempt) -> None:
        """Queue the unanswered items of an overdue attempt to be given out again."""
        attempt.was_overdue = True
        for index in range(attempt.start, attempt.stop):
            if not self.answered[index] and self.reissues[index] < _MOST_REISSUES:
                self.reissues[index] += 1
                self.again.append(Chunk(self.call, index, [self._items[index]]))

    def end(self, least_patience: float) -> dict[Attempt, float]:
        """Give out nothing more. Return each attempt that goes on, with the seconds it may have."""
        self.is_over = True
        while self.again:
            self.again.pop().release_references()
        self._items, running, self.attempts = [], self.attempts, {}
        # An item may really be long, but then the call has lasted as long.
        least = max(least_patience, time.monotonic() - self.began)
        return {
            late: max(least, _ALLOWANCES_BEFORE_STUCK * self.latency.allowance(late.count))
            for late in running
        }

    def _join_again(self, size: int) -> Chunk:
        """Join neighbouring items that are to run again, unless one may have killed a worker."""
        chunk, again = self.again.popleft(), self.again
        while again and len(chunk.items) < size and not (chunk.alone or again[0].alone):
            if again[0].start != chunk.start + len(chunk.items) or self.answered[again[0].start]:
                break
            neighbour = again.popleft()
            neighbour.release_references()
            chunk.items += neighbour.items
            chunk.packed = None
            chunk.hosts_lost = max(chunk.hosts_lost, neighbour.hosts_lost)
        return chunk


_SOONEST_CHECK_SECONDS, _LATEST_CHECK_SECONDS = 0.01, 0.25
_CHECKS_AN_ITEM = 10
_SLOW = 2.0  # times the usual seconds
_OVERTAKEN_BEFORE_NOTICE = 3


class StragglerDetector:
    """Finds `map_batches` work for idle workers, and judges which batches and workers are slow."""

    def __init__(
        self, on_unpicklable: Callable[[Chunk, Exception], None], may_reissue: bool
    ) -> None:
        self._may_reissue = may_reissue
        self.speculations: dict[PoolCall, Speculation] = {}
        self.next_check = 0.0
        self._on_unpicklable = on_unpicklable
        self._latencies: defaultdict[object, LatencyEstimate] = defaultdict(LatencyEstimate)

    def start(
        self, call: BatchResult[Any], items: list[Any], batch_size: int, evenly: bool
    ) -> None:
        latency = self._latencies[kind_of(call._function)]
        self.speculations[call] = Speculation(call, items, batch_size, evenly, latency)
        self.next_check = 0.0

    def next_batch(self, worker: WorkerState, worker_count: int) -> Batch | None:
        """Return a batch for a worker: of new items or else, if it is idle, of overdue ones."""
        batch = self._cut(worker, worker_count)
        if batch is None and not worker.batches and time.monotonic() >= self.next_check:
            self._reissue_overdue()
            batch = self._cut(worker, worker_count)
        return batch

    def on_reply(self, attempt: Attempt, worker_count: int) -> None:
        """Record an attempt's answer, and what its time says of the worker or of the function."""
        speculation, worker = attempt.speculation, attempt.worker
        seconds = time.monotonic() - attempt.began
        # A rerun began late, so losing says nothing of its worker.
        overtaken = attempt.was_overdue and attempt.is_stale and not attempt.is_rerun
        speculation.attempts.pop(attempt, None)
        speculation.answered[attempt.start : attempt.stop] = b"\1" * attempt.count
        usual = attempt.count * speculation.latency.seconds_an_item
        if (overtaken or worker.slowness > 1) and seconds > _SLOW * usual > 0:
            worker.slowness = seconds / usual
            worker.times_overtaken += overtaken
            if overtaken and worker.times_overtaken == _OVERTAKEN_BEFORE_NOTICE:
                _report_slow(worker)
        else:
            worker.slowness = 1.0
            if worker.times_overtaken < _OVERTAKEN_BEFORE_NOTICE:  # One notice is enough.
                worker.times_overtaken = 0
            speculation.latency.learn(attempt.count, seconds, worker, worker_count)

    def _cut(self, worker: WorkerState, worker_count: int) -> Batch | None:
        for speculation in self.speculations.values():
            if worker.batches and (worker.slowness > 1 or not speculation.has_plenty(worker_count)):
                continue
            if chunk := speculation.cut(worker_count, worker.slowness):
                attempt = Attempt(speculation, chunk, worker)
                if not attempt.try_to_add(chunk, self._on_unpicklable):
                    return None
                speculation.attempts[attempt] = None
                return attempt
        return None

    def _reissue_overdue(self) -> None:
        now, quickest = time.monotonic(), math.inf
        for speculation in self.speculations.values():
            if not (self._may_reissue and speculation.latency.seconds_an_item):
                continue
            quickest = min(quickest, speculation.latency.seconds_an_item)
            for attempt in speculation.attempts:
                if not attempt.was_overdue and attempt.is_overdue(now):
                    speculation.reissue(attempt)
        pause = max(quickest / _CHECKS_AN_ITEM, _SOONEST_CHECK_SECONDS)
        self.next_check = now + min(pause, _LATEST_CHECK_SECONDS)


def _report_slow(worker: WorkerState) -> None:
    notice(
        f"{worker.handle} is slow: others have finished {worker.times_overtaken} of its batches "
        f"before it, and its last took {worker.slowness:.0f} times as long as is usual. It is "
        "given less work. See what else is running on its host."
    )
