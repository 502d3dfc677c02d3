"""The driver's side of collecting rollouts. There is an actor for each affinity slot of the pool.

In `SyncCollector`, all act once with the same parameters, and wait. In `AsyncCollector`, each goes
on with the newest, as far as the learner keeps up.

Actors are tasks, and not processes of their own, so that they are placed, scaled and replaced as
any pool's workers are.
"""

import itertools
import logging
import math
import statistics
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import roving
from roving import RovingError
from roving.pool import TaskTimeout
from roving.rl._collect import actor_host
from roving.rl._collect.actor import ActionLog
from roving.rl._collect.actor_host import ActorConfig, RolloutRequest, RolloutResult
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.evaluator_pool import EvaluatorPool, Setup, start_workers
from roving.rl._collect.games_actor import CursorLog
from roving.rl._collect.mujoco_evaluator import report_mismatch
from roving.rl._collect.rollout import Parameters, Rollout, side_by_side
from roving.rl._collect.workers import POLL_SECONDS, Workers
from roving.rl._envs.batch import EnvCall
from roving.rl._policy.policy import Policy

notices = logging.getLogger("roving.rl")

# Smaller parameters cost less to send with each task than to share.
_SHARED_FROM_BYTES = 1 << 18
_MOST_STALLS = 3
_ADVICE = "Look for a call that hangs, or raise stall_seconds."
_POLLS_BEFORE_WIDENING = 20
_TIMINGS = 16  # The first few are of a driver that is starting workers and compiling.
# A request costs about this much with no network, which is not worth an older policy.
_NEAR_SECONDS = 0.003
_IDLE_SHARE = 0.1
_ALLOWANCE_FOR_JITTER = 1.25
_MOST_AT_ONCE = 32
_ROLLOUTS_BETWEEN_TIMINGS = 256


class Published(Protocol):
    """What actors act with: a learner's `Parameters`, or the user's own policy."""

    @property
    def version(self) -> int: ...


P = TypeVar("P", bound=Published)


def as_sent(workers: Workers, parameters: P) -> P:
    """The parameters as a request carries them, which is as a shared value if they are large."""
    size = parameters.vector.nbytes if isinstance(parameters, Parameters) else 0
    return workers.share(parameters) if size >= _SHARED_FROM_BYTES else parameters


def start_actors(
    config: ActorConfig, count: int, min_workers: int | None, check_stop: Callable[[], None]
) -> Workers:
    """Start a pool whose workers can collect rollouts, and play episodes."""
    agents = config.seating and replace(config.seating.agents, shows_state=False)
    setup = Setup(config.make, config.model.architecture, agents)
    name, prepare = config.env_spec.environment, partial(actor_host.prepare, config)
    return start_workers(count, min_workers, setup, name, check_stop, prepare)


def make_collector(
    config: ActorConfig,
    workers: Workers,
    stall_seconds: float,
    collect: Callable[[RolloutRequest, Any], RolloutResult | None] = actor_host.collect,
) -> "PoolCollector":
    """Make the collector that suits `config`. Workers run `collect` for each request."""
    kind = SyncCollector if config.spec.is_synchronous else AsyncCollector
    return kind(config, workers, stall_seconds, collect)


class PoolCollector(ABC):
    """Sends requests to actors, and sends them again when they time out.

    The pool's callbacks change its state from another thread, so all of that is under `_changed`.
    """

    def __init__(
        self, config: ActorConfig, workers: Workers, stall_seconds: float, collect: Any
    ) -> None:
        self._config, self._workers = config, workers
        self._stall_seconds, self._collect = stall_seconds, collect
        self._evaluators = EvaluatorPool(workers, config.env_spec, None, tuned=config.tuned)
        self._changed = threading.Condition()
        self._published: Published | None = None
        self._parameters: Published
        self._first_version = self.last_call = 0
        self._calls: tuple[EnvCall, ...] = ()
        self._error: BaseException | None = None
        self._is_closed = self._has_reported = False

    @property
    def workers(self) -> int:
        return self._workers.count

    def publish(self, parameters: Published) -> None:
        if self._published is None:
            self._first_version = parameters.version
        if parameters is not self._published:
            sent = as_sent(self._workers, parameters)
            with self._changed:
                self._published, self._parameters = parameters, sent

    def call(self, call: EnvCall) -> None:
        """Make a call in every environment before its next rollout, unless it has been made."""
        if call.number > self.last_call:
            self.last_call = call.number
            self._calls = without_overridden((*self._calls, call), self._oldest_call())

    def play(self, policy: Policy, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        try:
            return self._evaluators.play(policy, specs, timeout=self._stall_seconds)
        except TaskTimeout as error:
            raise RovingError(f"{self._stalled('an evaluation episode')}. {_ADVICE}") from error

    def close(self) -> None:
        with self._changed:
            self._is_closed = True

    @property
    def queue_depth(self) -> int:
        """How many rollouts are waiting."""
        return 0

    @abstractmethod
    def take(self) -> Rollout:
        """Wait for the next rollout, of the shape that the `RolloutSpec` gives."""

    @abstractmethod
    def _on_result(
        self, slot: int, request: RolloutRequest, result: RolloutResult | None
    ) -> None: ...

    def _oldest_call(self) -> float:
        """The number of the earliest call after which an actor may have to take a step again."""
        return math.inf

    def _epsilon(self, slot: int, actors: int) -> float:
        assert self._published
        return self._config.spec.exploration.epsilon(slot, actors, self._published.version)

    @abstractmethod
    def _parameters_for(self, slot: int) -> Published: ...

    def _send(self, slot: int, request: RolloutRequest) -> None:
        if not self._is_closed:
            self._workers.submit(
                self._collect,
                request,
                self._parameters_for(slot),
                affinity=slot,
                timeout=self._stall_seconds,
                callback=partial(self._receive, self._accept, slot, request),
                error_callback=partial(self._receive, self._recover, slot, request),
            )

    def _receive(self, handle: Callable[..., None], *outcome: object) -> None:
        with self._changed:
            try:
                handle(*outcome)
            except BaseException as error:
                self._error = self._error or error
            self._changed.notify()

    def _accept(self, slot: int, request: RolloutRequest, result: RolloutResult | None) -> None:
        if result and result.mismatch and not self._has_reported:
            self._has_reported = True
            report_mismatch(self._config.env_spec.environment, result.mismatch)
        self._on_result(slot, request, result)

    def _recover(self, slot: int, request: RolloutRequest, error: BaseException) -> None:
        if isinstance(error, roving.WorkerLost):
            raise self._workers.explained(error) from error
        if not isinstance(error, TaskTimeout):
            raise error
        stalls, evidence = request.retry + 1, self._stalled("a rollout")
        if stalls == _MOST_STALLS:
            raise RovingError(f"{evidence}, {stalls} times in a row. {_ADVICE}") from error
        notices.warning(f"{evidence}, so its worker and its episodes are replaced. {_ADVICE}")
        # The same seeds might hang again.
        self._send(slot, request._replace(retry=stalls, follows=None, history=None))

    def _stalled(self, work: str) -> str:
        return f"{self._workers.subject} took more than {self._stall_seconds:g} s over {work}"

    def _wait(self) -> None:
        if self._error:
            raise self._error
        self._workers.check_stop()
        self._changed.wait(POLL_SECONDS)


def without_overridden(calls: Sequence[EnvCall], up_to: float) -> tuple[EnvCall, ...]:
    """Drop each assignment that one numbered `up_to` or less overrides before any method is called.

    Every request carries all the calls, so a curriculum would otherwise make them ever longer.
    """
    kept, overridden = [], set[str]()
    for call in reversed(calls):
        if not call.sets:
            overridden.clear()
        elif call.name in overridden:
            continue
        elif call.number <= up_to:
            overridden.add(call.name)
        kept.append(call)
    return tuple(reversed(kept))


class SyncCollector(PoolCollector):
    """Collects one rollout at a time from all the environments, repeatably.

    The driver keeps the actions of each unfinished episode. An actor that has lost its worker, or
    moved, plays them again, so the rollouts do not depend on what befalls the workers.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._last: tuple[int, int] | None = None
        self._log = CursorLog() if self._config.seating else ActionLog()
        self._asked_with: Published
        self._requests: list[RolloutRequest] = []
        self._results: dict[int, RolloutResult] = {}

    def take(self) -> Rollout:
        if self._config.is_batched and not self._last and not self._requests:
            # An actor that moved to a late worker would lose its episodes.
            self._workers.wait_until_up()
        with self._changed:
            if not self._requests:  # Otherwise a wait for these was interrupted.
                self._request()
            while len(self._results) < len(self._requests):
                self._wait()
        results = [self._results[slot] for slot in range(len(self._requests))]
        rollout = side_by_side([result.rollout for result in results])
        first, self._requests, self._results = self._requests[0], [], {}
        self._last, last_call = first.number, first.calls[-1].number if first.calls else 0
        self._log.add(rollout.steps.actions, [result.cursors for result in results], last_call)
        return rollout

    def _request(self) -> None:
        envs = self._config.spec.envs
        while not (count := min(self.workers, envs)):  # The pool is paused.
            self._wait()
        number = self._first_version, self._last[1] + 1 if self._last else 0
        self._requests = [
            RolloutRequest(
                range(*ends),
                number,
                self._epsilon(slot, count),
                is_exact=True,
                follows=self._last,
                calls=self._calls,
            )
            for slot, ends in enumerate(pairwise(envs * n // count for n in range(count + 1)))
        ]
        self._asked_with = self._parameters
        for slot, request in enumerate(self._requests):
            self._send(slot, request)

    def _parameters_for(self, slot: int) -> Published:
        return self._asked_with

    def _oldest_call(self) -> float:
        return self._log.first_call

    def _on_result(self, slot: int, request: RolloutRequest, result: RolloutResult | None) -> None:
        if result:
            self._results[slot] = result
        else:
            self._send(slot, request._replace(history=self._log.history(request.indices)))


class _Pipeline:
    """The requests that one actor has, and how many it needs so as never to wait for the next.

    That is one, unless the link's round trip is long beside a rollout. The round trip is timed on
    requests that found the actor idle, since the others also wait for their turn. So now and then
    the actor is left to run out of them.
    """

    def __init__(self) -> None:
        self.depth = 1
        self.under_way = self.turns = 0
        """`turns` is how often the actor is in the line for a request."""
        self._timed: tuple[RolloutRequest, float] | None = None
        self._untimed = 0
        self._round_trips: deque[float] = deque(maxlen=_TIMINGS)
        self._seconds: deque[float] = deque(maxlen=_TIMINGS)

    def on_request(self, request: RolloutRequest) -> None:
        if not self.under_way:
            self._timed = request, time.monotonic()
        self.under_way += 1

    def on_result(self, request: RolloutRequest, seconds: float) -> None:
        self.under_way -= 1
        self._seconds.append(seconds)
        self._untimed += 1
        if self._timed and self._timed[0] is request:
            self._round_trips.append(time.monotonic() - self._timed[1] - seconds)
            self._untimed = 0
        self.depth = 1
        if len(self._round_trips) == _TIMINGS and self._untimed < _ROLLOUTS_BETWEEN_TIMINGS:
            rollout_seconds = max(statistics.median(self._seconds), 1e-6)
            idle_share = (min(self._round_trips) - _NEAR_SECONDS) / rollout_seconds
            if idle_share > _IDLE_SHARE:
                self.depth = min(1 + math.ceil(_ALLOWANCE_FOR_JITTER * idle_share), _MOST_AT_ONCE)


class AsyncCollector(PoolCollector):
    """Keeps actors acting while the learner learns, and queues their rollouts.

    Only a *window* of rollouts are under way or waiting, so that actors which a slow learner has no
    use for add no lag. It widens each time that the learner has to wait. After each window's worth,
    it narrows by what has stood in the queue throughout, beyond `queue_size`. It has room for
    a rollout from each actor, or for several from one that is far away.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._queue_size = self._config.spec.queue_size or 1
        self._queue: deque[Rollout] = deque()
        self._line: deque[int] = deque()
        """A slot for each request that an actor has room for."""
        self._pipelines: defaultdict[int, _Pipeline] = defaultdict(_Pipeline)
        self._count = self._sent = self._taken = 0
        self._window = self._queue_size + 1
        self._depths: list[int] = []

    @property
    def queue_depth(self) -> int:
        return len(self._queue)

    def take(self) -> Rollout:
        with self._changed:
            self._workers.check_stop()
            self._depths.append(len(self._queue))
            if len(self._depths) >= self._window:
                self._window -= max(min(self._depths) - self._queue_size, 0)
                self._window, self._depths = max(self._window, 2), []
            # Again now and then, in case those under way are stuck.
            for polls in itertools.count():
                if self._queue and not self._error:
                    break
                self._window += polls % _POLLS_BEFORE_WIDENING == 0
                self._wake()
                self._wait()
            rollout = self._queue.popleft()
            self._taken += 1
            self._wake()
        return rollout

    def _on_result(self, slot: int, request: RolloutRequest, result: RolloutResult | None) -> None:
        assert result
        self._queue.append(result.rollout)
        self._pipelines[slot].on_result(request, result.seconds)
        self._line_up(slot)
        self._wake()

    def _parameters_for(self, slot: int) -> Published:
        assert self._published
        # An actor would stand idle for a round trip to fetch those that are shared.
        return self._published if self._pipelines[slot].depth > 1 else self._parameters

    def _line_up(self, slot: int) -> None:
        pipeline = self._pipelines[slot]
        room = max(pipeline.depth - pipeline.under_way - pipeline.turns, 0)
        pipeline.turns += room
        self._line += [slot] * room

    def _wake(self) -> None:
        """Follow the pool's size, and give actors work as far as the window allows."""
        count, envs = self.workers, self._config.spec.envs
        for slot in range(self._count, count):
            self._line_up(slot)
        self._count = count
        under_way = self._sent - self._taken - len(self._queue)
        self._window = min(self._window, under_way + len(self._line) + self._queue_size)
        while self._line and self._sent - self._taken < self._window:
            pipeline = self._pipelines[slot := self._line.popleft()]
            pipeline.turns -= 1
            if slot >= count:
                continue
            self._sent += 1
            indices = range(slot * envs, (slot + 1) * envs)
            number = self._first_version, self._sent
            request = RolloutRequest(indices, number, self._epsilon(slot, count), calls=self._calls)
            pipeline.on_request(request)
            self._send(slot, request)
