"""A worker's side of collecting rollouts.

`Behaviour` is the policy as it acts in training: on batches, in NumPy, and exploring. An `Actor`
steps a `BatchEnv` with it, and its episodes go on from one rollout to the next. `ActorHost` keeps a
worker's actors between tasks, and rebuilds one that was lost by playing its actions again.
"""

import atexit
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from roving import RovingError
from roving.rl._collect.evaluator import Episode, failed_episode
from roving.rl._collect.mujoco_evaluator import BatchEnvFactory
from roving.rl._collect.rollout import (
    Parameters,
    ReturnAccumulator,
    Rollout,
    RolloutArrays,
    RolloutSpec,
)
from roving.rl._envs.batch import BadEnvOutput, BatchEnv, Ending
from roving.rl._envs.environment import Env
from roving.rl._math.arrays import Array
from roving.rl._math.randomness import Stream, generator, seed_globals
from roving.rl._policy import distributions
from roving.rl._policy.distributions import chosen
from roving.rl._policy.layers import BY_ROWS, NUMPY, Layers
from roving.rl._policy.model import LOG_STD, VALUE, Model
from roving.rl._policy.spaces import batch_decoder
from roving.rl._settings import EnvSpec


class Behaviour:
    """The policy as it acts in training, with one version of the parameters."""

    def __init__(self, model: Model, spec: RolloutSpec, parameters: Parameters) -> None:
        self.version = parameters.version
        self._exploration = spec.exploration
        self._space = model.architecture.actions
        self._head = model.architecture.head
        backend = BY_ROWS if spec.is_synchronous else NUMPY
        self._layers = Layers(model.architecture, backend)
        self._weights = model.weights(parameters.vector)
        self._normaliser = parameters.mean, parameters.scale

    def outputs(self, observations: Array, state: Array) -> tuple[Array, Array]:
        """Map flat observations and the recurrent state to the outputs and the next state."""
        x = self._layers.normalise(observations, *self._normaliser)
        return self._layers.outputs(self._weights, x, state)

    def noise(self, rng: np.random.Generator, rows: int, epsilon: Array) -> Array:
        """Draw the exploration noise for `rows` outputs."""
        return self._exploration.noise(self._space, self._weights.get(LOG_STD), rng, rows, epsilon)

    def log_probs(self, outputs: Array, actions: Array) -> Array:
        return distributions.log_probs(self._space, outputs, self._weights.get(LOG_STD), actions)

    def errors(self, steps: RolloutArrays) -> Array | None:
        return self._exploration.errors(steps, self._heads)

    def _heads(self, observations: Array) -> tuple[Array, Array]:
        layers, weights = self._layers, self._weights
        x = layers.features(weights, layers.normalise(observations, *self._normaliser))
        return layers.dense(weights, self._head, x), layers.dense(weights, VALUE, x)


_MOST_FAILED_RESETS = 10


class EpisodeCursor(NamedTuple):
    """An episode's position. With its actions so far, that is enough to play it again."""

    seed: int
    steps: int
    state: Array
    """The policy's recurrent state."""


class _Running:
    """An episode that is under way."""

    def __init__(self, spec: RolloutSpec, seed: int, row: int) -> None:
        self.seed = seed
        self.returns = ReturnAccumulator(spec.gamma, spec.reward_clip)
        self.row = row
        """The first row of the rollout whose reward has not been entered."""


class Actor:
    """Fills rollouts from some environments. rollout.py explains the grid."""

    def __init__(self, envs: BatchEnv, model: Model, spec: RolloutSpec, env_spec: EnvSpec) -> None:
        self._envs, self._spec, self._env_spec = envs, spec, env_spec
        self._space = model.architecture.actions
        self._decode = batch_decoder(self._space)
        self._all = list(range(len(envs.observations)))
        self._running: dict[int, _Running] = {}
        self._clock = self._soonest_limit = 0
        self._limits = [0] * len(self._all)
        self._zeros = np.zeros(envs.observations.size, envs.observations.dtype)
        self._state = np.zeros((len(self._all), model.architecture.state_size), np.float32)
        self._truncated: list[int] = []
        """The environments that show the last observation of a truncated episode."""

    @np.errstate(all="ignore")  # A number that is not finite is reported as the environment's.
    def roll_out(
        self, behaviour: Behaviour, rngs: Sequence[np.random.Generator], epsilon: float
    ) -> Rollout:
        """Collect one rollout.

        With a generator for each environment, none depends on which others this actor has. One
        generator for all of them is quicker.
        """
        envs, rows, count = self._envs, self._spec.steps, len(self._all)
        each = count // len(rngs)
        drawn = [behaviour.noise(rng, rows * each, epsilon).reshape(rows, each, -1) for rng in rngs]
        noise = np.concatenate(drawn, axis=1)
        outputs = np.empty_like(noise)
        observations = np.empty((rows + 1, *envs.observations.shape), envs.observations.dtype)
        self._rngs, self._episodes = [*rngs] * each, [list[Episode]() for _ in self._all]
        self._rewards, self._discounted = np.zeros((2, rows, count), np.float32)
        terminated, valid = np.zeros((rows, count), bool), np.ones((rows, count), bool)
        self._begin([index for index in self._all if index not in self._running], 0)
        first_state = self._state[None].copy()

        for row in range(rows):
            observations[row] = envs.observations
            outputs[row], self._state = behaviour.outputs(envs.observations, self._state)
            paused, self._truncated = self._truncated, []
            indices = [index for index in self._all if index not in paused] if paused else self._all
            to_begin = []
            for index, ending in self._step(outputs[row] + noise[row], indices).items():
                terminated[row, index] = ending == "terminated"
                valid[row, index] = not isinstance(ending, BaseException)
                self._end(index, row, ending)
                if ending == "truncated":
                    self._truncated.append(index)
                else:
                    to_begin.append(index)
            for index in paused:
                valid[row, index] = False
            if to_begin or paused:
                self._begin(to_begin + paused, row + 1)
        observations[rows] = envs.observations

        for index, running in self._running.items():
            if index not in self._truncated:
                self._enter_rewards(index, rows)
            running.row = 0
        actions = chosen(self._space, outputs + noise)
        log_probs = behaviour.log_probs(outputs, actions)
        steps = RolloutArrays(
            observations, actions, log_probs, self._rewards, terminated, valid, first_state
        )
        episodes = [episode for of_env in self._episodes for episode in of_env]
        return Rollout(
            steps, self._discounted, behaviour.version, episodes, behaviour.errors(steps)
        )

    def cursors(self) -> list[EpisodeCursor]:
        episodes = [self._running[index] for index in self._all]
        return [
            EpisodeCursor(running.seed, running.returns.steps, state)
            for running, state in zip(episodes, self._state, strict=True)
        ]

    @np.errstate(all="ignore")
    def catch_up(self, cursors: Sequence[EpisodeCursor], actions: Sequence[Array]) -> None:
        """Play each episode again, up to its cursor. One that goes otherwise is begun anew."""
        longest, going = max(cursor.steps for cursor in cursors), list[int]()
        rows = np.zeros((longest, len(self._all), self._space.size), np.float32)
        for index, taken in enumerate(actions):
            rows[longest - len(taken) :, index] = taken
        # They are timed to arrive together, since an episode cannot pause.
        for left in range(longest, -1, -1):
            seeds = {index: each.seed for index, each in enumerate(cursors) if each.steps == left}
            if seeds:
                failed = self._reset(seeds, 0)
                going += [index for index in seeds if index not in failed]
            endings = self._step(rows[-left], going) if left else {}
            for index, ending in endings.items():
                if ending == "truncated" and left == 1:
                    self._truncated.append(index)
                else:
                    going.remove(index)
                    del self._running[index]
                    self._envs.discard(index)
        for index in going:
            self._running[index].returns.add(self._envs.take_rewards(index))
            self._state[index] = cursors[index].state

    def close(self) -> None:
        self._envs.close()

    def _step(self, noisy_outputs: Array, indices: list[int]) -> dict[int, Ending]:
        """Step the environments, then apply the time limit and check the observations."""
        endings = self._envs.step(self._decode(noisy_outputs), indices)
        observations = self._envs.observations
        self._clock += 1
        if self._clock >= self._soonest_limit:
            self._soonest_limit = min(self._limits)
            late: dict[int, Ending] = {
                index: "truncated" for index in indices if self._clock >= self._limits[index]
            }
            endings = late | endings
        # Zero times any finite number is zero, and this is the quickest way to ask.
        if observations.dtype.kind == "f" and self._zeros.dot(observations.ravel()) != 0:
            bad = [index for index in indices if not np.isfinite(observations[index]).all()]
            endings |= dict.fromkeys(bad, BadEnvOutput.observation())
        return endings

    def _end(self, index: int, row: int, ending: Ending) -> None:
        running = self._running[index]
        returns = running.returns
        if isinstance(ending, BaseException):
            # The steps before it are sound, and are learnt from as if it had been truncated there.
            self._enter_rewards(index, row)
            self._episodes[index].append(failed_episode(ending, returns.steps + 1, running.seed))
            self._envs.discard(index)
        else:
            self._enter_rewards(index, row + 1)
            hit_limit = ending == "truncated" and returns.steps == self._env_spec.episode_steps
            self._episodes[index].append(Episode(returns.total, returns.steps, hit_limit))

    def _enter_rewards(self, index: int, stop: int) -> None:
        running = self._running[index]
        rewards = self._envs.take_rewards(index)[: stop - running.row]
        span = slice(running.row, stop), index
        self._rewards[span], self._discounted[span] = running.returns.add(rewards)

    def _begin(self, indices: list[int], row: int) -> None:
        """Begin an episode in each of these environments, with a new seed after each failure."""
        for _ in range(_MOST_FAILED_RESETS):
            seeds = {index: int(self._rngs[index].integers(2**31)) for index in indices}
            failed = self._reset(seeds, row) if seeds else {}
            if not failed:
                return
            for index, episode in failed.items():
                self._episodes[index].append(episode)
            indices = list(failed)
        failure = failed[indices[0]].failure
        assert failure
        raise RovingError(
            f"Environment {self._env_spec.environment} {failure.summary}. It failed to begin "
            f"{_MOST_FAILED_RESETS} episodes in a row. Mend it, then run the same command to "
            f"resume.\n{failure.traceback}".strip()
        )

    def _reset(self, seeds: dict[int, int], row: int) -> dict[int, Episode]:
        """Reset some environments, and return the episodes that failed at once."""
        errors, failed = self._envs.reset(seeds), {}
        for index, seed in seeds.items():
            if index not in errors and not np.isfinite(self._envs.observations[index]).all():
                errors[index] = BadEnvOutput.observation()
            if index in errors:
                self._envs.discard(index)
                failed[index] = failed_episode(errors[index], 0, seed)
            else:
                self._running[index] = _Running(self._spec, seed, row)
                self._limits[index], self._state[index] = (
                    self._clock + self._env_spec.episode_steps,
                    0,
                )
        return failed


# An actor that has missed this many turns has moved to another worker.
_TURNS_KEPT = 10


class ActorConfig(NamedTuple):
    """The configuration that all of a run's actors share."""

    make: Callable[[], Env]
    model: Model
    spec: RolloutSpec
    env_spec: EnvSpec
    seed: int
    pixels: bool
    tuned: bool


class RolloutRequest(NamedTuple):
    """The driver's request to an actor for one rollout."""

    indices: range
    """The indices of the actor's environments, among all those of the run."""
    number: tuple[int, int]
    """Names the rollout. With the seed and an environment's index, it decides every random draw."""
    epsilon: float = 0.0
    retry: int = 0
    is_exact: bool = False
    """Whether an environment must go the same way in any actor, and so needs a cursor."""
    follows: tuple[int, int] | None = None
    """The number of the rollout that this one must go on from, if it matters."""
    action_log: tuple[list[EpisodeCursor], list[Array]] | None = None
    """The cursors and the actions that lead to where that rollout ended."""


class RolloutResult(NamedTuple):
    rollout: Rollout
    cursors: list[EpisodeCursor]
    mismatch: str | None
    """Why the MuJoCo fast path failed its check, if it did."""
    seconds: float
    """How long the actor took."""


class _Kept(NamedTuple):
    actor: Actor
    number: tuple[int, int]
    turn: int


class ActorHost:
    """Keeps a worker's actors, each under the range of its environments."""

    def __init__(self, config: ActorConfig) -> None:
        self._config = config
        self._kept: dict[range, _Kept] = {}
        self._turn = 0
        self._make_envs = BatchEnvFactory(
            config.make,
            config.model.architecture,
            config.env_spec,
            pixels=config.pixels,
            tuned=config.tuned,
        )

    def collect(self, request: RolloutRequest, parameters: Parameters) -> RolloutResult | None:
        began = time.monotonic()
        config, kept = self._config, self._kept.pop(request.indices, None)
        if kept and (request.retry or request.follows not in (None, kept.number)):
            kept.actor.close()
            kept = None
        if not kept and request.follows and not request.action_log:
            return None
        key = *request.number, request.retry
        own = request.indices if request.is_exact else request.indices[:1]
        rngs = [generator(config.seed, Stream.ROLLOUTS, *key, index) for index in own]
        actor = kept.actor if kept else self._new_actor(request)
        seed_globals(hash((config.seed, *key, request.indices.start)) % 2**32)
        behaviour = Behaviour(config.model, config.spec, parameters)
        rollout = actor.roll_out(behaviour, rngs, request.epsilon)
        self._turn += 1
        self._kept[request.indices] = _Kept(actor, request.number, self._turn)
        self.close(before=self._turn - _TURNS_KEPT * len(self._kept))
        cursors = actor.cursors() if request.is_exact else []
        return RolloutResult(rollout, cursors, self._make_envs.mismatch, time.monotonic() - began)

    def close(self, before: float = np.inf) -> None:
        """Close the actors that were last used before this turn."""
        for envs in [envs for envs, kept in self._kept.items() if kept.turn < before]:
            self._kept.pop(envs).actor.close()

    def _new_actor(self, request: RolloutRequest) -> Actor:
        config = self._config
        actor = Actor(
            self._make_envs(len(request.indices)), config.model, config.spec, config.env_spec
        )
        if request.action_log:
            actor.catch_up(*request.action_log)
        return actor


_host: ActorHost


def prepare(config: ActorConfig) -> None:
    """Make this worker ready to host actors."""
    global _host
    _host = ActorHost(config)
    atexit.register(_host.close)
    if config.model.architecture.network:
        import jax

        # Each process would claim most of the learner's GPU.
        jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]


def collect(request: RolloutRequest, parameters: Parameters) -> RolloutResult | None:
    """Collect a rollout here, or return None if the request must bring its `action_log`."""
    return _host.collect(request, parameters)
