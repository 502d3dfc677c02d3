"""An actor: some environments in a worker, whose episodes go on from one rollout to the next.

The policy as it acts while it is being trained: on batches, in NumPy, and exploring.

A worker's side of gathering rollouts: it keeps the actors of the seats that it holds.
"""

import atexit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from roving._errors import RovingError
from roving.rl._collect.episodes import BadAnswer, Episode, failed_episode
from roving.rl._collect.mujoco_evaluator import Mismatch
from roving.rl._collect.rollout import Parameters, Rollout, RolloutSpec, Score, Steps
from roving.rl._envs.batch import End, Endings, Envs, GymnasiumEnvs, MujocoEnvs, tuned_task
from roving.rl._envs.environment import Env, build
from roving.rl._envs.mujoco import Task
from roving.rl._math import distributions
from roving.rl._math.distributions import chosen
from roving.rl._math.randomness import Stream, generator, seed_globals
from roving.rl._policy.files import Rules
from roving.rl._policy.layers import BY_ROWS, NUMPY, Array, Layers
from roving.rl._policy.model import LOG_STD, VALUE, Model
from roving.rl._policy.spaces import Actions, BoxActions, Discrete, decoder


class Behaviour:
    def __init__(self, model: Model, spec: RolloutSpec, parameters: Parameters) -> None:
        self.version = parameters.version
        self._exploration = spec.exploration
        self._space = model.architecture.actions
        self._head = model.architecture.head
        arithmetic = BY_ROWS if spec.is_synchronous else NUMPY
        self._layers = Layers(model.architecture, arithmetic)
        self._weights = model.weights(parameters.vector)
        self._normaliser = parameters.mean, parameters.scale

    def outputs(self, observations: Array, memory: Array) -> tuple[Array, Array]:
        """For flat, raw rows: the outputs, and the LSTM's next memory."""
        x = self._layers.normalise(observations, *self._normaliser)
        return self._layers.outputs(self._weights, x, memory)

    def noise(self, rng: np.random.Generator, rows: int, epsilon: Array) -> Array:
        """What to add to `rows` outputs in order to explore."""
        return self._exploration.noise(self._space, self._weights.get(LOG_STD), rng, rows, epsilon)

    def log_probs(self, outputs: Array, actions: Array) -> Array:
        return distributions.log_probs(self._space, outputs, self._weights.get(LOG_STD), actions)

    def errors(self, steps: Steps) -> Array | None:
        return self._exploration.errors(steps, self._heads)

    def _heads(self, observations: Array) -> tuple[Array, Array]:
        layers, weights = self._layers, self._weights
        x = layers.features(weights, layers.normalise(observations, *self._normaliser))
        return layers.dense(weights, self._head, x), layers.dense(weights, VALUE, x)


def batch_decoder(space: Actions) -> Callable[[Array], Sequence[Any]]:
    """From rows of outputs to their best actions, as environments take them."""
    decode = decoder(space)
    if isinstance(space, Discrete):
        return lambda rows: (rows.argmax(axis=1) + space.start).tolist()
    if isinstance(space, BoxActions) and space.shape:
        return decode
    return lambda rows: [decode(row) for row in rows]


_MOST_FAILED_RESETS = 10


class Bookmark(NamedTuple):
    """Where an episode stands. With its actions so far, that is enough to play it again."""

    seed: int
    steps: int
    memory: Array


class _Lane:
    def __init__(self, spec: RolloutSpec, seed: int, row: int) -> None:
        self.seed = seed
        self.score = Score(spec.gamma, spec.reward_clip)
        self.row = row
        """The first whose reward has not been entered."""


class Actor:
    def __init__(self, envs: Envs, model: Model, spec: RolloutSpec, rules: Rules) -> None:
        self._envs, self._spec, self._rules = envs, spec, rules
        self._space = model.architecture.actions
        self._decode = batch_decoder(self._space)
        self._all = list(range(len(envs.seen)))
        self._lanes: dict[int, _Lane] = {}
        self._clock = self._soonest_limit = 0
        self._limits = [0] * len(self._all)
        self._zeros = np.zeros(envs.seen.size, envs.seen.dtype)
        self._memory = np.zeros((len(self._all), model.architecture.memory_size), np.float32)
        self._cut: list[int] = []
        """Lanes that show the last observation of an episode that was cut."""

    @np.errstate(all="ignore")  # A number that is not finite is reported as the environment's.
    def roll_out(
        self, behaviour: Behaviour, rngs: Sequence[np.random.Generator], epsilon: float
    ) -> Rollout:
        """With a generator for each lane, none depends on which others are here. One is quicker."""
        seen, rows = self._envs.seen, self._spec.steps
        each = len(seen) // len(rngs)
        drawn = [behaviour.noise(rng, rows * each, epsilon).reshape(rows, each, -1) for rng in rngs]
        noise = np.concatenate(drawn, axis=1)
        outputs, observations = np.empty_like(noise), np.empty((rows + 1, *seen.shape), seen.dtype)
        self._rngs, self._episodes = [*rngs] * each, [list[Episode]() for _ in self._all]
        self._rewards, self._discounted = np.zeros((2, rows, len(seen)), np.float32)
        terminated, valid = np.zeros((rows, len(seen)), bool), np.ones((rows, len(seen)), bool)
        for lane in self._all:
            if lane not in self._lanes:
                self._begin(lane, 0)
        first_memory = self._memory[None].copy()

        for row in range(rows):
            observations[row] = seen
            outputs[row], self._memory = behaviour.outputs(seen, self._memory)
            resting, self._cut = self._cut, []
            lanes = [lane for lane in self._all if lane not in resting] if resting else self._all
            for lane, ending in self._step(outputs[row] + noise[row], lanes).items():
                terminated[row, lane] = ending is End.TERMINATED
                valid[row, lane] = isinstance(ending, End)
                self._end(lane, row, ending)
            for lane in resting:
                valid[row, lane] = False
                self._begin(lane, row + 1)
        observations[rows] = seen

        for lane, standing in self._lanes.items():
            if lane not in self._cut:
                self._enter_rewards(lane, rows)
            standing.row = 0
        actions = chosen(self._space, outputs + noise)
        log_probs = behaviour.log_probs(outputs, actions)
        steps = Steps(
            observations, actions, log_probs, self._rewards, terminated, valid, first_memory
        )
        episodes = [episode for of_lane in self._episodes for episode in of_lane]
        return Rollout(
            steps, self._discounted, behaviour.version, episodes, behaviour.errors(steps)
        )

    def bookmarks(self) -> list[Bookmark]:
        lanes = [self._lanes[lane] for lane in self._all]
        return [
            Bookmark(lane.seed, lane.score.steps, memory)
            for lane, memory in zip(lanes, self._memory, strict=True)
        ]

    @np.errstate(all="ignore")
    def catch_up(self, bookmarks: Sequence[Bookmark], actions: Sequence[Array]) -> None:
        """Play each lane's episode again. One that goes otherwise this time is begun anew."""
        longest, going = max(each.steps for each in bookmarks), list[int]()
        rows = np.zeros((longest, len(self._all), self._space.size), np.float32)
        for lane, taken in enumerate(actions):
            rows[longest - len(taken) :, lane] = taken
        # They are timed to arrive together, since no lane may pause.
        for left in range(longest, -1, -1):
            for lane, (seed, steps, _) in enumerate(bookmarks):
                if steps == left and self._reset(lane, seed, 0) is None:
                    going.append(lane)
            for lane, ending in self._step(rows[-left], going).items() if left else ():
                if ending is End.TRUNCATED and left == 1:
                    self._cut.append(lane)
                else:
                    going.remove(lane)
                    del self._lanes[lane]
                    self._envs.discard(lane)
        for lane in going:
            self._lanes[lane].score.add(self._envs.take_rewards(lane))
            self._memory[lane] = bookmarks[lane].memory

    def close(self) -> None:
        self._envs.close()

    def _step(self, noisy_outputs: Array, lanes: list[int]) -> Endings:
        endings, seen = self._envs.step(self._decode(noisy_outputs), lanes), self._envs.seen
        self._clock += 1
        if self._clock >= self._soonest_limit:
            self._soonest_limit = min(self._limits)
            late = [lane for lane in lanes if self._clock >= self._limits[lane]]
            endings = dict.fromkeys(late, End.TRUNCATED) | endings
        # Zero times any finite number is zero, and this is the quickest way to ask.
        if seen.dtype.kind == "f" and self._zeros.dot(seen.ravel()) != 0:
            bad = [lane for lane in lanes if not np.isfinite(seen[lane]).all()]
            endings |= dict.fromkeys(bad, BadAnswer.observation())
        return endings

    def _end(self, lane: int, row: int, ending: End | BaseException) -> None:
        score = self._lanes[lane].score
        if isinstance(ending, End):
            self._enter_rewards(lane, row + 1)
            hit_limit = ending is End.TRUNCATED and score.steps == self._rules.episode_steps
            self._episodes[lane].append(Episode(score.total, score.steps, hit_limit))
        else:
            # The steps before it are sound, and are learnt from as if it had been cut there.
            self._enter_rewards(lane, row)
            self._episodes[lane].append(
                failed_episode(ending, score.steps + 1, self._lanes[lane].seed)
            )
            self._envs.discard(lane)
        if ending is End.TRUNCATED:
            self._cut.append(lane)
        else:
            self._begin(lane, row + 1)

    def _enter_rewards(self, lane: int, stop: int) -> None:
        standing = self._lanes[lane]
        rewards = self._envs.take_rewards(lane)[: stop - standing.row]
        span = slice(standing.row, stop)
        self._rewards[span, lane], self._discounted[span, lane] = standing.score.add(rewards)

    def _begin(self, lane: int, row: int) -> None:
        for _ in range(_MOST_FAILED_RESETS):
            failed = self._reset(lane, int(self._rngs[lane].integers(2**31)), row)
            if failed is None:
                return
            self._episodes[lane].append(failed)
        assert failed
        assert failed.failure
        raise RovingError(
            f"Environment {self._rules.environment} {failed.failure.summary}. It failed to begin "
            f"{_MOST_FAILED_RESETS} episodes in a row. Mend it, then run the same command to "
            f"resume.\n{failed.failure.traceback}".strip()
        )

    def _reset(self, lane: int, seed: int, row: int) -> Episode | None:
        """Returns the episode if it failed at once."""
        try:
            self._envs.reset(lane, seed)
            if not np.isfinite(self._envs.seen[lane]).all():
                raise BadAnswer.observation()
        except RovingError:
            raise
        except (Exception, SystemExit) as error:
            self._envs.discard(lane)
            return failed_episode(error, 0, seed)
        self._lanes[lane] = _Lane(self._spec, seed, row)
        self._limits[lane], self._memory[lane] = self._clock + self._rules.episode_steps, 0
        return None


# An actor that has missed this many turns has moved to another worker.
_TURNS_KEPT = 10


class Script(NamedTuple):
    """What every actor of a run is told."""

    make: Callable[[], Env]
    model: Model
    spec: RolloutSpec
    rules: Rules
    seed: int
    pixels: bool
    tuned: bool


class Order(NamedTuple):
    """For one rollout."""

    lanes: range
    """Which of the run's environments."""
    number: tuple[int, int]
    """With the seed and the lane, it decides every random number."""
    epsilon: float = 0.0
    retry: int = 0
    is_exact: bool = False
    """Whether a lane must go the same way in any actor, and so needs a bookmark."""
    follows: tuple[int, int] | None = None
    """The rollout that it must go on from, if it matters."""
    trail: tuple[list[Bookmark], list[Array]] | None = None
    """How to get to where that one ended."""


class Answer(NamedTuple):
    rollout: Rollout
    bookmarks: list[Bookmark]
    mismatch: str | None


class _Kept(NamedTuple):
    actor: Actor
    number: tuple[int, int]
    turn: int


class _Stage:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._kept: dict[range, _Kept] = {}
        self._turn = 0
        self._is_checked = not script.tuned
        self._task: Task | None = None
        self._mismatch: str | None = None

    def perform(self, order: Order, parameters: Parameters) -> Answer | None:
        script, kept = self._script, self._kept.pop(order.lanes, None)
        if kept and (order.retry or order.follows not in (None, kept.number)):
            kept.actor.close()
            kept = None
        if not kept and order.follows and not order.trail:
            return None
        key = *order.number, order.retry
        own = order.lanes if order.is_exact else order.lanes[:1]
        rngs = [generator(script.seed, Stream.ROLLOUTS, *key, lane) for lane in own]
        actor = kept.actor if kept else self._new_actor(order)
        seed_globals(hash((script.seed, *key, order.lanes.start)) % 2**32)
        behaviour = Behaviour(script.model, script.spec, parameters)
        rollout = actor.roll_out(behaviour, rngs, order.epsilon)
        self._turn += 1
        self._kept[order.lanes] = _Kept(actor, order.number, self._turn)
        self.close(before=self._turn - _TURNS_KEPT * len(self._kept))
        return Answer(rollout, actor.bookmarks() if order.is_exact else [], self._mismatch)

    def close(self, before: float = np.inf) -> None:
        for lanes in [lanes for lanes, kept in self._kept.items() if kept.turn < before]:
            self._kept.pop(lanes).actor.close()

    def _new_actor(self, order: Order) -> Actor:
        script = self._script
        actor = Actor(self._new_envs(len(order.lanes)), script.model, script.spec, script.rules)
        if order.trail:
            actor.catch_up(*order.trail)
        return actor

    def _new_envs(self, count: int) -> Envs:
        make, model, _, rules, *_ = script = self._script
        if not self._is_checked:
            try:
                self._task = tuned_task(make, model.architecture, rules)
            except Mismatch as mismatch:
                self._mismatch = str(mismatch)
            self._is_checked = True
        space = model.architecture.observations
        seen = np.zeros((count, space.size), np.uint8 if script.pixels else np.float32)
        if self._task:
            return MujocoEnvs(build(rules.environment, make), self._task, seen)
        return GymnasiumEnvs(make, rules.environment, space, seen)


_stage: _Stage


def prepare(script: Script) -> None:
    global _stage
    _stage = _Stage(script)
    atexit.register(_stage.close)
    if script.model.architecture.network:
        import jax

        # Each process would claim most of the learner's GPU.
        jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]


def perform(order: Order, parameters: Parameters) -> Answer | None:
    """None if this worker needs the order's `trail`."""
    return _stage.perform(order, parameters)
