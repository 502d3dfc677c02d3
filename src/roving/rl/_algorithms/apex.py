"""Ape-X (Horgan et al., 2018, arXiv:1803.00933): n-step, double, duelling Q-learning from replay.

Each actor explores with an epsilon of its own, and says how wrong its values were for each step,
which is the step's first priority. The learner draws `replay_ratio` samples for each step that
comes in, so what is learnt from a number of steps does not depend on the machine.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from roving.rl._algorithms.extra_loss import Rows
from roving.rl._algorithms.gradient import LearnerState, atari_preset
from roving.rl._algorithms.jax_model import Metrics, TrainState, UpdateInputs
from roving.rl._algorithms.off_policy import OffPolicy, OffPolicySettings, targets_of
from roving.rl._collect.replay import Transitions, priorities_of
from roving.rl._collect.rollout import EpsilonGreedy, Heads, Rollout, RolloutArrays, RolloutSpec
from roving.rl._math import losses
from roving.rl._math.arrays import Array, jax, jnp, optax
from roving.rl._math.randomness import Stream, generator
from roving.rl._math.returns import duelling, n_step_errors
from roving.rl._policy.layers import Weights
from roving.rl._policy.spaces import Discrete
from roving.rl._settings import (
    Activation,
    Batch,
    Count,
    Given,
    NotNegative,
    Positive,
    Preset,
    Share,
)
from roving.rl._training.algorithm import MemoryNeed
from roving.settings import SettingError


class ApexSettings(OffPolicySettings, frozen=True, kw_only=True):
    envs_per_worker: Batch = 8
    """The environments that each worker steps together."""
    queue_size: Count = 2
    """Actors are held back if more rollouts than this stay waiting for the learner."""
    replay_ratio: Positive = 4.0
    """The samples drawn for each step that comes in."""
    target_every: Count = 200
    """The gradient steps between copies to the target network."""
    priority_exponent: Share = 0.6
    """How strongly steps with large errors are preferred. With 0, all are equally likely."""
    importance_exponent: Share = 0.4
    """How much of the bias of that preference is corrected."""
    epsilon: Share = 0.4
    """The first actor's chance of a random action."""
    epsilon_exponent: NotNegative = 7.0
    """The last actor's chance is epsilon to the power of 1 plus this. The others lie between."""

    iteration_steps: Count = 10_000
    replay_size: Count = 200_000
    warmup_steps: Count = 5_000
    learning_rate: Positive = 5e-4
    max_gradient_norm: Positive = 10.0
    activation: Activation = "relu"
    eval_every: Count | None = 2

    @property
    def minibatches(self) -> int:
        """The gradient steps for each rollout."""
        samples = self.replay_ratio * self.rollout_steps * self.envs_per_worker
        return max(round(samples / self.minibatch_size), 1)


PRESETS = {
    "Acrobot": Preset.of(1e6, n_step=10),
    "CartPole": Preset.of(1e6, n_step=10, learning_rate=2e-3, target_every=100, replay_size=50_000),
    "ALE": atari_preset(
        replay_size=100_000, warmup_steps=20_000, learning_rate=1e-4, target_every=1000
    ),
}


@dataclass(frozen=True)
class ApexExploration(EpsilonGreedy):
    """The part of Ape-X that runs in the actors."""

    settings: ApexSettings

    def epsilon(self, actor: int, actors: int, version: int) -> float:
        """A fixed epsilon for each actor (Horgan et al., 2018, section 4.1)."""
        exponent = 1 + self.settings.epsilon_exponent * actor / max(actors - 1, 1)
        return float(self.settings.epsilon**exponent)

    def errors(self, steps: RolloutArrays, heads: Heads) -> Array:
        """The first priorities of `steps`, which spare the learner a pass over them."""
        *grid, size = steps.observations.shape
        advantages, values = heads(steps.observations.reshape(-1, size))
        q = duelling(values, advantages).reshape(*grid, -1)
        return n_step_errors(q, steps.actions, targets_of(self.settings, steps))


Networks = tuple[TrainState, Array]
"""The online network with its optimizer, and the target network's parameters."""


class Apex(OffPolicy[ApexSettings]):
    """Ape-X: many actors fill a prioritised replay buffer, each with its own epsilon."""

    Settings = ApexSettings
    presets = PRESETS
    adjustable = (*OffPolicy.adjustable, "importance_exponent")

    @classmethod
    def rollout_spec(cls, settings: ApexSettings) -> RolloutSpec:
        return RolloutSpec(
            settings.rollout_steps,
            settings.envs_per_worker,
            settings.gamma,
            settings.reward_clip,
            settings.queue_size,
            ApexExploration(settings),
        )

    @property
    def priority_exponent(self) -> float:
        return self.settings.priority_exponent

    def initial_extra(self, train_state: TrainState) -> Mapping[str, Array]:
        return {"target": train_state.parameters}

    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        settings, steps = self.settings, rollout.steps
        choices = steps.actions.argmax(axis=-1).astype(np.int32)
        priorities = priorities_of(rollout.errors, settings.priority_exponent)
        replay = self.store(state, steps, choices, priorities)
        if not self.is_warm(replay):
            return state, {"replay_size": replay.size}

        rng = generator(self.config.seed, Stream.MINIBATCHES, state.version)
        shape = settings.minibatches, settings.minibatch_size
        slots, minibatches = replay.draw(rng, shape, settings.importance_exponent)
        inputs, networks = self.update_inputs(state), (state.train_state, state.extra["target"])
        (train_state, target), metrics = self.jitted_update(networks, inputs, minibatches)
        replay.reprioritise(slots, np.asarray(metrics.pop("errors")))
        metrics = {"replay_size": replay.size, **metrics, "learning_rate": inputs.learning_rate}
        return state._replace(train_state=train_state, extra={"target": target}), metrics

    def update(
        self, networks: Networks, inputs: UpdateInputs, minibatches: Transitions
    ) -> tuple[Networks, Metrics]:
        def minibatch(networks: Networks, transitions: Transitions) -> tuple[Networks, Metrics]:
            train_state, target = networks
            loss = partial(self._loss, inputs, transitions, self.jax_model.weights(target))
            train_state, metrics = self.jax_model.gradient_step(train_state, inputs, loss)
            is_due = train_state.adam.count % self.settings.target_every == 0
            return (train_state, jnp.where(is_due, train_state.parameters, target)), metrics

        networks, metrics = jax.lax.scan(minibatch, networks, minibatches)
        errors = metrics.pop("errors")
        return networks, {name: values.mean() for name, values in metrics.items()} | {
            "errors": errors
        }

    def _loss(
        self, inputs: UpdateInputs, transitions: Transitions, target: Weights, weights: Weights
    ) -> tuple[Array, Metrics]:
        def q_of(weights: Weights, observations: Array) -> Array:
            advantages, values = self.jax_model.heads(weights, inputs, observations)
            return duelling(values, advantages)

        q = q_of(weights, transitions.observations)
        errors = losses.double_q_errors(
            q,
            transitions.actions,
            transitions.rewards,
            transitions.discounts,
            later_q=q_of(jax.lax.stop_gradient(weights), transitions.later_observations),
            target_q=q_of(target, transitions.later_observations),
        )
        loss = (transitions.weights * optax.huber_loss(errors)).mean()
        metrics = {"q_loss": loss, "q_mean": q.max(axis=-1).mean(), "errors": errors}
        chosen = jax.nn.one_hot(transitions.actions, q.shape[-1])
        rows = Rows(transitions.observations, chosen, q, q.max(axis=-1))
        return self.with_extra_loss(loss, metrics, weights, inputs, rows)

    def resolve_settings(self, given: Given) -> ApexSettings:
        if not isinstance(self.environment.actions, Discrete):
            raise SettingError(
                "algorithm",
                f"apex needs Discrete actions, which {self.environment.name} does not have. Use "
                "appo or ppo, or a wrapper such as Gymnasium's DiscretizeAction.",
            )
        return super().resolve_settings(given)

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield from super().memory_needs()
        settings, size = self.settings, self.step_bytes
        drawn = settings.minibatches * settings.minibatch_size
        yield MemoryNeed("An update", 4 * size * drawn, "Lower minibatch_size or replay_ratio.")
