"""PPO on a JAX simulator, where acting, stepping and learning are one compiled function.

One call makes a whole iteration, or one batch if a schedule needs the count of steps. For each
batch it collects a rollout and runs PPO's own `update`, with the normalisers kept up to date on the
device. There are no workers: evaluations are compiled too.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from roving import UsageError
from roving.rl._algorithms.gradient import LearnerState
from roving.rl._algorithms.jax_model import Metrics, TrainState, UpdateInputs, gathered, jit, split
from roving.rl._algorithms.ppo import Ppo, PpoSettings
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.jax_actor import ActorInputs, Columns, Endings, JaxActor
from roving.rl._collect.rollout import Parameters
from roving.rl._collect.survey import survey
from roving.rl._collect.workers import Workers
from roving.rl._envs.batch import EnvCall
from roving.rl._envs.environment import Environment, build, keeping_random_state
from roving.rl._jax_simulator import JaxEnv
from roving.rl._math.arrays import Array, jax, jnp
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, seeds
from roving.rl._policy.normalising import pixels_of
from roving.rl._policy.policy import Policy
from roving.rl._settings import Given
from roving.rl._training.algorithm import Algorithm, MemoryNeed
from roving.settings import SettingError

notices = logging.getLogger("roving.rl")

_BATCHES_AN_ITERATION = 10


def for_simulator(
    algorithm: type[Algorithm[Any, Any]], environment: Environment, workers: object
) -> type[Algorithm[Any, Any]]:
    """The class that runs `algorithm` on this environment: itself, or its compiled form."""
    if not environment.is_jax:
        return algorithm
    if algorithm is not Ppo:
        notices.info(
            f"Workers will step {environment.name} from Python, one copy at a time. Only ppo "
            "compiles a JAX simulator with its update, which is far faster."
        )
        return algorithm
    if workers is not None:
        raise SettingError(
            "workers",
            f"ppo runs the JAX simulator {environment.name} inside its update, so it has no "
            "workers. Drop workers. To go faster, raise envs, or give it GPUs with --gpu.",
        )
    return FusedPpo


class _Statistics(NamedTuple):
    """`Moments` in float32. The host keeps the exact ones, and each call starts from those."""

    samples: Array
    mean: Array
    variance: Array

    @classmethod
    def of(cls, rows: Array, valid: Array) -> "_Statistics":
        """The statistics of the valid rows in an array of shape (T, N, size)."""
        rows, weights = rows.reshape(valid.size, -1), valid.ravel().astype(jnp.float32)
        samples = weights.sum()
        shares, dot = weights / jnp.maximum(samples, 1), partial(jnp.dot, precision="highest")
        mean = dot(shares, rows)
        return cls(samples, mean, dot(shares, jnp.square(rows - mean)))

    @classmethod
    def from_moments(cls, moments: Moments) -> "_Statistics":
        variance = moments.squared_deviations / max(moments.samples, 1)
        return cls(*(np.asarray(each, np.float32) for each in (*moments[:2], variance)))

    def merge(self, other: "_Statistics") -> "_Statistics":
        samples = self.samples + other.samples
        share, shift = other.samples / jnp.maximum(samples, 1), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * other.variance
        return _Statistics(samples, self.mean + share * shift, variance)

    def added_to(self, moments: Moments) -> Moments:
        """Merge into `moments` statistics that are stacked, with a row for each batch."""
        for samples, mean, variance in zip(*(x.astype(np.float64) for x in self), strict=True):
            if samples:
                moments = moments.merge(Moments(int(samples), mean, variance * samples))
        return moments


class _Carried(NamedTuple):
    """What one batch hands to the next."""

    train_state: TrainState
    columns: Columns
    observations: _Statistics
    returns: _Statistics


class _Report(NamedTuple):
    """What the host learns of one batch."""

    metrics: Metrics
    endings: Endings
    steps: Array
    observations: _Statistics | None
    returns: _Statistics


class FusedPpo(Ppo):
    """Proximal Policy Optimization, with the simulator inside the update."""

    packages = (*Ppo.packages, "gymnax")

    _columns: Columns | None = None

    def resolve_settings(self, given: Given) -> PpoSettings:
        settings: PpoSettings = super().resolve_settings(given)
        if settings.wrappers:
            raise SettingError(
                "wrappers",
                f"ppo compiles the JAX simulator {self.environment.name}, so Gymnasium's wrappers "
                "cannot go around it. Pass a function that puts gymnax's own wrappers on it.",
            )
        if settings.iteration_steps:
            return settings
        every = settings.eval_every
        if every and "eval_every" not in given:  # As many batches apart as anywhere else.
            every = max(every // _BATCHES_AN_ITERATION, 1)
        steps = _BATCHES_AN_ITERATION * settings.batch_steps
        return replace(settings, iteration_steps=steps, eval_every=every)

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield from super().memory_needs()
        size = (12 * self.settings.epochs + 32) * self.iteration_steps
        yield MemoryNeed("An iteration", size, "Lower iteration_steps.")

    # The compiled iteration.

    def _learn_batches(
        self, state: LearnerState
    ) -> tuple[LearnerState, list[Episode], list[Metrics]]:
        seed, count = self.config.seed, -(-self.iteration_steps // self.batch_steps)
        drawn = np.array(seeds(seed, Stream.ROLLOUTS, state.version, 1 + count), np.uint32)
        if self._columns is None:
            self._columns = self._start(self._env.params, drawn[0])
        # How many of a batch's rows are steps is known only once it has been collected.
        needs_steps = self.config.functions or self.settings.anneal_steps
        episodes, reports = list[Episode](), list[Metrics]()
        for batch_seeds in np.split(drawn[1:], count if needs_steps else 1):
            state, ended, metrics = self._learn_at_once(state, batch_seeds)
            episodes += ended
            reports.append(metrics)
        return state, episodes, reports

    def _learn_at_once(
        self, state: LearnerState, batch_seeds: Array
    ) -> tuple[LearnerState, list[Episode], Metrics]:
        """Learn from a batch for each seed, in one call and with the same settings."""
        assert self._columns is not None
        count = len(batch_seeds)
        inputs = [self.update_inputs(state)] * count
        statistics = map(_Statistics.from_moments, (state.observations, state.returns))
        carried, reports = self._iteration(
            _Carried(state.train_state, self._columns, *statistics),
            self._env.params,
            jax.tree.map(lambda *each: np.stack(each), *inputs),
            self._minibatches(state.version, count),
            batch_seeds,
        )
        self._columns = carried.columns
        # The next call's are drawn while the device is at work.
        self._minibatches(state.version + count, count)
        metrics, endings, steps, observations, returns = jax.device_get(reports)
        state = state._replace(
            train_state=carried.train_state,
            observations=(
                observations.added_to(state.observations) if observations else state.observations
            ),
            returns=returns.added_to(state.returns),
            steps=state.steps + int(steps.sum()),
            version=state.version + count,
        )
        means = {name: values.mean() for name, values in metrics.items()}
        return state, endings.episodes(), {"policy_lag": 0, "queue_depth": 0, **means}

    @cached_property
    def _minibatches(self) -> Callable[[int, int], Array]:
        """A function that stacks the minibatches of so many batches, from a version on."""
        draw = partial(self.shuffle, rows=self.rollouts.steps, columns=self.rollouts.envs)
        return lru_cache(1)(lambda first, count: np.stack([draw(first + n) for n in range(count)]))

    @cached_property
    def _iteration(self) -> Any:
        def iteration(carried: _Carried, params: Any, *each: Any) -> tuple[_Carried, _Report]:
            return jax.lax.scan(partial(self._batch, params), carried, each)

        return jit(iteration, rows=self._dense_rows)

    def _forget_compiled(self) -> None:
        vars(self).pop("_iteration", None)

    def _batch(
        self, params: Any, carried: _Carried, each: tuple[UpdateInputs, Array, Array]
    ) -> tuple[_Carried, _Report]:
        """Collect a rollout and learn from it, as `GradientAlgorithm` does with actors."""
        (train_state, columns, observations, returns), (inputs, minibatches, seed) = carried, each
        if self.tracks_observations:
            std = jnp.maximum(jnp.sqrt(observations.variance), self.settings.observation_min_std)
            is_tracked = self._is_tracked & (observations.samples > 0)
            inputs = inputs._replace(
                mean=jnp.where(is_tracked, observations.mean, inputs.mean),
                scale=jnp.where(is_tracked, 1 / std, inputs.scale),
            )
        weights = self.jax_model.weights(train_state.parameters)
        columns, steps, discounted, endings = self._actor.roll_out(
            ActorInputs(weights, inputs.mean, inputs.scale, params),
            split(columns),
            jax.random.key(seed),
        )
        steps, discounted = gathered((steps, discounted))  # A minibatch draws from every column.
        new_returns = _Statistics.of(discounted, steps.valid)
        returns = returns.merge(new_returns)
        std = jnp.sqrt(returns.variance[0])
        inputs = inputs._replace(reward_scale=jnp.where(std > 1e-8, 1 / std, 1))
        train_state, metrics = self.pure_update(train_state, inputs, steps, minibatches)
        seen = None
        if self.tracks_observations:
            seen = _Statistics.of(steps.observations[:-1] * self._is_tracked, steps.valid)
            observations = observations.merge(seen)
        metrics = {**metrics, "learning_rate": inputs.learning_rate}
        report = _Report(metrics, endings, steps.valid.sum(), seen, new_returns)
        return _Carried(train_state, columns, observations, returns), report

    @cached_property
    def _is_tracked(self) -> Array:
        """Whether each number of an observation is normalised by running statistics."""
        return ~pixels_of(self.environment.observations)

    @cached_property
    def _start(self) -> Any:
        size = self.architecture.state_size
        return jit(lambda params, seed: self._actor.start(params, jax.random.key(seed), size))

    def evaluate(self, policy: Policy, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        weights = self.architecture.tensors(policy.parameters)
        normaliser = policy.observation_mean, policy.observation_scale
        acting = ActorInputs(weights, *normaliser, self._first_params)
        endings = self._play(acting, np.array([spec.seed for spec in specs], np.uint32))
        return cast(Endings, jax.device_get(endings)).episodes()

    @cached_property
    def _play(self) -> Any:
        return jit(partial(self._actor.play, state_size=self.architecture.state_size))

    # In place of workers.

    @classmethod
    def choose_workers(cls, asked: object, settings: PpoSettings) -> int:
        return 0

    def start_workers(self, check_stop: Callable[[], None]) -> Workers:
        return cast(Workers, _NoWorkers(self.environment))

    @contextmanager
    def connect(self, workers: Workers, check_stop: Callable[[], None]) -> Iterator[None]:
        self.attach(workers)
        env = self.environment
        self._env = cast(JaxEnv, build(env.name, env.make))
        self._first_params = self._env.params
        spaces, layers = (env.observations, env.actions), self.jax_model.layers
        self._actor = JaxActor(self._env.simulator, layers, spaces, self.rollouts, self.env_spec)
        yield

    def call_environments(self, call: EnvCall) -> None:
        if not call.sets or call.name not in self._env.parameter_names:
            raise UsageError(
                f"The JAX simulator {self.environment.name} is compiled, so {call.name} cannot be "
                "called or set in it. Use set_attr on one of its parameters: "
                f"{', '.join(self._env.parameter_names) or 'it has none'}."
            )
        call.make_in(self._env)


class _NoWorkers:
    """Stands in for the pool and the collector, of which the run needs only a survey."""

    workers = 0

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def __enter__(self) -> "_NoWorkers":
        return self

    def __exit__(self, *details: object) -> None:
        pass

    def publish(self, parameters: Parameters) -> None:
        pass

    def map(self, function: object, items: Sequence[tuple[object, int]], **_: Any) -> list[Any]:
        with keeping_random_state():  # It is the user's here.
            return [survey(self._environment, rounds) for _, rounds in items]
