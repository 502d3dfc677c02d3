"""What the gradient algorithms share: actors on the pool's workers, and a learner in the driver.

The learner sends its parameters to the actors, takes a batch of rollouts, and gives it to the
algorithm's `learn`. This module does all that surrounds that call: it keeps the normaliser,
averages the metrics, and saves the state. `gradient_setup.py` has the settings and the layers.
"""

import copy
import logging
import os
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import structs

from roving import RovingError
from roving.rl._algorithms import extra_loss, warm_start
from roving.rl._algorithms.gradient_setup import (
    GradientOptions,
    GradientSettings,
    GradientSetup,
    atari_preset,
    constrain,
)
from roving.rl._algorithms.jax_model import (
    JaxModel,
    Metrics,
    TrainState,
    UpdateInputs,
    devices,
    given_gpus,
    jit,
)
from roving.rl._collect.actor_host import ActorConfig
from roving.rl._collect.collectors import PoolCollector, make_collector, start_actors
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.rollout import Parameters, Rollout, RolloutSource, side_by_side
from roving.rl._collect.workers import Workers
from roving.rl._envs.batch import EnvCall
from roving.rl._math.arrays import Array, jax, jnp
from roving.rl._math.moments import Moments
from roving.rl._policy.layers import Weights
from roving.rl._policy.model import VALUE
from roving.rl._policy.normalising import moments_of, normaliser
from roving.rl._policy.policy import Policy
from roving.rl._policy_files import latest_in
from roving.rl._training.algorithm import Iteration
from roving.rl._training.functions import EXTRA_LOSS
from roving.runs import Checkpoint

# An algorithm's file takes all that it builds on from here.
__all__ = [
    "GradientAlgorithm",
    "GradientOptions",
    "GradientSettings",
    "LearnerState",
    "atari_preset",
    "constrain",
]

notices = logging.getLogger("roving.rl")

_FEWEST_REPORTED_EPISODES = 10
_FINAL_RATE_SHARE = 0.1


class LearnerState(NamedTuple):
    """All that a gradient algorithm has learnt."""

    train_state: TrainState
    extra: Mapping[str, Any]
    """The algorithm's own trees of arrays, such as a target network. They are saved by name."""
    observations: Moments
    returns: Moments
    """The statistics of discounted returns, for scaling rewards."""
    steps: int
    version: int
    """How many batches have been learnt from."""


S = TypeVar("S", bound=GradientSettings)


class GradientAlgorithm(GradientSetup[S, LearnerState]):
    """The base of algorithms that learn from rollouts by gradient descent, in JAX.

    A subclass defines `rollout_spec`, `learn` and `update`. For further settings, set `Settings` to
    a subclass of `rl.GradientSettings`. The model has a policy head and a value head.

    Actors wait for the learner, so that a seed repeats, unless the `RolloutSpec` has a
    `queue_size`. Its `exploration` runs in the workers. Inside `update`, use an `adjustable`
    setting only in arithmetic, since JAX traces it.

    Attributes:
        jax_model: The model as pure functions. `weights(parameters)` names the arrays,
            `heads(weights, inputs, observations)` gives the outputs and the values,
            `log_probs(weights, outputs, actions)` and `entropies(weights, outputs)` describe their
            distribution, and `gradient_step(train_state, inputs, loss)` takes one step of Adam.
    """

    _latest: Parameters | None = None

    # What an algorithm defines.

    @abstractmethod
    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        """Learn from one batch, by calling `jitted_update`.

        Returns the state with a new `train_state` and `extra`, and metrics. An iteration reports
        the mean of each over its batches.
        """

    @abstractmethod
    def update(self, *arguments: Any, **keywords: Any) -> tuple[Any, Metrics]:
        """Compute the gradient steps for one batch. It is a pure function, which JAX compiles."""

    def initial_extra(self, train_state: TrainState) -> Mapping[str, Any]:
        """Make the algorithm's own state, such as a target network or a further `TrainState`."""
        return {}

    # For `learn` to use.

    @cached_property
    def jitted_update(self) -> Any:
        """`update`, compiled."""
        return jit(self.pure_update, rows=self._dense_rows, parameters=self.model.size)

    @property
    def _dense_rows(self) -> int:
        """The rows in a gradient step, or 0 unless the model is an MLP."""
        rows = getattr(self.settings, "minibatch_size", None) or self.batch_steps
        return rows if self.architecture.is_mlp else 0

    def pure_update(self, *arguments: Any, **keywords: Any) -> tuple[Any, Metrics]:
        """`update`, with the settings that vary taken from the `UpdateInputs` that it is given.

        `update` reads them from `self.settings` like the others, and yet is compiled only once.
        """
        traced = copy.copy(self)
        for each in (*arguments, *keywords.values()):
            if isinstance(each, UpdateInputs):
                traced.settings = structs.replace(self.settings, **each.varying)
        return traced.update(*arguments, **keywords)

    def with_extra_loss(
        self,
        loss: Array,
        metrics: Metrics,
        weights: Weights,
        inputs: UpdateInputs,
        rows: extra_loss.Rows,
    ) -> tuple[Array, Metrics]:
        """Add the user's `extra_loss`, if there is one, to a loss and its metrics."""
        if not (function := self.config.functions.get(EXTRA_LOSS)):
            return loss, metrics
        if own := self.architecture.network:
            # A penalty on all weights must not move the frozen ones.
            names = [key for key in weights if key.removeprefix(f"{VALUE}.") in own.frozen]
            weights = {**weights, **{key: jax.lax.stop_gradient(weights[key]) for key in names}}
        batch = extra_loss.LossBatch(self.jax_model, weights, inputs, rows, self.outputs_of)
        return extra_loss.added(function.call, batch, loss, metrics)

    def outputs_of(self, weights: Weights, inputs: UpdateInputs, observations: Array) -> Array:
        """The outputs for rows of raw observations, in the form that `extra_loss` is given."""
        return extra_loss.outputs_of(self.jax_model, weights, inputs, observations)

    def update_inputs(self, state: LearnerState) -> UpdateInputs:
        """The normaliser, the learning rate and the settings that vary, for the next update."""
        self.adjust(state.steps)
        settings, (_, mean, scale, _) = self.settings, self._parameters(state)
        rate = settings.learning_rate
        if settings.anneal_steps and "learning_rate" not in self.varying:
            rate *= 1 - min(state.steps / settings.anneal_steps, 1) * (1 - _FINAL_RATE_SHARE)
        varying = jax.tree.map(np.float32, {**self.varying})
        steps = np.float32(state.steps) if EXTRA_LOSS in self.config.functions else None
        return UpdateInputs(mean, scale, np.float32(1), np.float32(rate), varying, steps)

    # An iteration.

    def initial_state(self) -> LearnerState:
        parameters, observations = self.starting_point()
        train_state = self.jax_model.init(parameters)
        extra = self.initial_extra(train_state)
        return LearnerState(train_state, extra, observations, Moments.empty(1), steps=0, version=0)

    def iterate(
        self, state: LearnerState, iteration: int, evaluation: Sequence[EpisodeSpec]
    ) -> Iteration[LearnerState]:
        before = state
        state, episodes, reports = self._learn_batches(state)
        self._collector.publish(self._parameters(state))

        finished = [episode for episode in episodes if not episode.failure]
        self._recent += finished
        return Iteration(
            state,
            steps=state.steps - before.steps,
            episodes=episodes,
            recent=max(finished, list(self._recent), key=len),
            # Unfinished episodes count too, or failures would be all that a short iteration had.
            lost_share=(len(episodes) - len(finished)) / (len(episodes) + self.rollouts.envs),
            metrics={"updates": int(state.train_state.adam.count), **mean_metrics(reports)},
        )

    def _learn_batches(
        self, state: LearnerState
    ) -> tuple[LearnerState, list[Episode], list[Metrics]]:
        episodes, reports = list[Episode](), list[Metrics]()
        # Rows are counted, not valid steps, so that an iteration ends even if every step fails.
        for _ in range(0, self.iteration_steps, self.batch_steps):
            self._collector.publish(self._parameters(state))
            depth = self._collector.queue_depth
            rollout = side_by_side([self._collector.take() for _ in range(self.rollouts_per_batch)])
            lag = state.version - rollout.version
            state, metrics = self.learn_batch(state, rollout)
            episodes += rollout.episodes
            reports.append({"policy_lag": lag, "queue_depth": depth, **metrics})
        return state, episodes, reports

    def learn_batch(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        """Call `learn`, and keep the schedules, the statistics and the counts up to date."""
        self.adjust(state.steps)
        state, metrics = self.learn(_with_returns_of(rollout, state), rollout)
        return self._with_steps_of(rollout, state), metrics

    def _with_steps_of(self, rollout: Rollout, state: LearnerState) -> LearnerState:
        """Count a rollout's steps after the update, which must normalise as the actors did."""
        observations, valid = state.observations, rollout.steps.valid
        if self.tracks_observations and valid.any():
            rows = rollout.steps.observations[:-1][valid]
            observations = observations.merge(moments_of(self.environment.observations, rows))
        steps = state.steps + int(valid.sum())
        return state._replace(observations=observations, steps=steps, version=state.version + 1)

    def _parameters(self, state: LearnerState) -> Parameters:
        """Copy the part of `state` that actors need from the device, once for each version."""
        if not self._latest or self._latest.version != state.version:
            vector = np.asarray(state.train_state.parameters)
            if not self.model.is_sound(vector):
                raise RovingError(
                    f"Training diverged after {state.steps:,} steps: the parameters are not "
                    "finite. The last good iteration is saved. Start again with a lower "
                    "learning_rate, or with observations and rewards normalised."
                )
            space, min_std = self.environment.observations, self.settings.observation_min_std
            if self.settings.normalize:
                mean, scale = normaliser(space, state.observations, min_std)
            else:
                mean, scale = state.observations.normaliser(min_std)
            if self.environment.is_image and self.settings.normalize:
                scale = scale / np.float32(255)
            self._latest = Parameters(vector, mean, scale, state.version)
        return self._latest

    def policy(self, state: LearnerState) -> Policy:
        return self.model.policy(*self._parameters(state)[:3])

    def evaluate(self, policy: Policy, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        return self._collector.play(policy, specs)

    def to_checkpoint(self, state: LearnerState) -> Checkpoint:
        parameters, adam = state.train_state
        tensors = {
            "learner.parameters": parameters[self.model.architecture.parameter_count :],
            "optimizer.mean": adam.mu,
            "optimizer.square": adam.nu,
            **{_tensor_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state.extra)},
            **state.observations.tensors("observations"),
            **state.returns.tensors("returns"),
        }
        facts = {
            "updates": int(adam.count),
            "version": state.version,
            "observed": state.observations.samples,
            "rewarded": state.returns.samples,
        }
        return Checkpoint(jax.device_get(tensors), facts)

    def from_checkpoint(self, checkpoint: Checkpoint) -> LearnerState:
        tensors, facts, policy = checkpoint.tensors, checkpoint.facts, latest_in(checkpoint).policy
        where = f"The checkpoint in {self.config.path}"
        warm_start.refuse_other_layers(policy, self.architecture, where)
        new = self.jax_model.init(
            np.concatenate([policy.parameters, tensors["learner.parameters"]])
        )
        moments = tensors["optimizer.mean"], tensors["optimizer.square"]
        adam = type(new.adam)(jnp.int32(facts["updates"]), *map(jnp.asarray, moments))
        train_state = new._replace(adam=adam)
        # What the checkpoint lacks keeps its initial value.
        extra = jax.tree.map_with_path(
            lambda path, initial: tensors.get(_tensor_name(path), initial),
            self.initial_extra(train_state),
        )
        return LearnerState(
            train_state,
            extra,
            Moments.from_tensors(facts["observed"], tensors, "observations"),
            Moments.from_tensors(facts["rewarded"], tensors, "returns"),
            facts["steps"],
            facts["version"],
        )

    # Workers.

    def start_workers(self, check_stop: Callable[[], None]) -> Workers:
        if given_gpus():
            devices()  # It may refuse, and workers may be long in coming.
        return start_actors(self._actors, self.config.workers, self.config.min_workers, check_stop)

    @property
    def _actors(self) -> ActorConfig:
        env, seed, tuned = self.environment, self.config.seed, self.config.options.tuned
        shape = self.model, self.rollouts, self.env_spec
        return ActorConfig(env.make, *shape, seed, env.pixels, tuned)

    @contextmanager
    def connect(self, workers: Workers, check_stop: Callable[[], None]) -> Iterator[None]:
        collector = make_collector(self._actors, workers, self.stall_seconds)
        with super().connect(workers, check_stop), closing(collector):
            self.attach(collector)
            yield

    def attach(self, collector: RolloutSource, *, quietly: bool = False) -> None:
        """Take rollouts from `collector` from now on. JAX is first imported here."""
        settings = self.settings
        self.jax_model = JaxModel(self.model, settings.max_gradient_norm, settings.adam_epsilon)
        self._collector = collector
        self._recent: deque[Episode] = deque(maxlen=_FEWEST_REPORTED_EPISODES)
        if quietly:
            return
        if (own := devices())[0].platform != "cpu":
            notices.info(f"The learner is on {len(own)} x {own[0].device_kind}.")
        elif given_gpus():
            notices.info("The learner is on the CPU, since JAX_PLATFORMS says so.")
        elif os.path.exists("/dev/nvidiactl") and "JAX_PLATFORMS" not in os.environ:
            notices.info("The learner is on the CPU. To use the GPU, install `jax[cuda12]`.")

    @property
    def worker_count(self) -> int:
        return self._collector.workers

    def call_environments(self, call: EnvCall) -> None:
        if not isinstance(self._collector, PoolCollector):
            return super().call_environments(call)
        return self._collector.call(call)

    @property
    def stall_seconds(self) -> float:
        return float(self.config.options.stall_seconds)


def _with_returns_of(rollout: Rollout, state: LearnerState) -> LearnerState:
    sums = rollout.discounted[rollout.steps.valid]
    if not sums.size:
        return state
    return state._replace(returns=state.returns.merge(Moments.of(sums[:, None])))


def _tensor_name(path: Any) -> str:
    return f"learner.{jax.tree_util.keystr(path, simple=True, separator='.')}"


def mean_metrics(reports: list[Metrics]) -> dict[str, Any]:
    values: dict[str, list[float]] = {}
    for metrics in reports:
        for name, value in metrics.items():
            values.setdefault(name, []).append(float(value))
    means = {name: sum(each) / len(each) for name, each in values.items()}
    # JSON has no infinity.
    return {name: mean if np.isfinite(mean) else None for name, mean in means.items()}
