"""Double DQN (Mnih et al., 2015; van Hasselt et al., 2016, arXiv:1509.06461).

Actors take the action with the highest value, or with a chance that falls during training a random
one. Their steps go into a replay buffer. The learner draws from it uniformly, and moves each
action's value towards its rewards plus what a slow copy of the network, the target, expects next.
Values are the sum of the model's two heads, as in the duelling network of Wang et al., 2016.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from roving.rl._algorithms.extra_loss import Rows
from roving.rl._algorithms.gradient import LearnerState
from roving.rl._algorithms.jax_model import Metrics, TrainState, UpdateInputs
from roving.rl._algorithms.off_policy import OffPolicy, OffPolicySettings
from roving.rl._algorithms.presets import atari_preset
from roving.rl._collect.replay import Transitions
from roving.rl._collect.rollout import EpsilonGreedy, Rollout, RolloutArrays, RolloutSpec
from roving.rl._math import losses
from roving.rl._math.arrays import Array, jax, jnp, optax
from roving.rl._math.randomness import Stream, generator
from roving.rl._math.returns import duelling
from roving.rl._policy.layers import Weights
from roving.rl._policy.spaces import Discrete
from roving.rl._settings import Activation, Batch, Count, Given, Positive, Preset, Share
from roving.rl._training.algorithm import MemoryNeed
from roving.runs import Checkpoint
from roving.settings import SettingError


class QSettings(OffPolicySettings, frozen=True, kw_only=True):
    replay_ratio: Positive = 16.0
    """The samples drawn for each step that comes in, rounded to whole minibatches a rollout."""
    target_every: Count = 200
    """The gradient steps between copies to the target network."""

    learning_rate: Positive = 5e-4
    max_gradient_norm: Positive = 10.0
    activation: Activation = "relu"
    eval_every: Count | None = 2


class DqnSettings(QSettings, frozen=True, kw_only=True):
    envs: Batch = 8
    """The environments in all, which are shared out among the workers."""
    initial_epsilon: Share = 1.0
    """The chance of a random action at the start."""
    final_epsilon: Share = 0.05
    """The chance of a random action after epsilon_steps."""
    epsilon_steps: Count = 100_000
    """The steps over which the chance moves linearly from initial_epsilon to final_epsilon."""


PRESETS = {
    # Rewards come only at the goal, so long targets carry the news of it back sooner.
    "Acrobot": Preset.of(
        2e5,
        n_step=16,
        learning_rate=1e-3,
        anneal_steps=200_000,
        final_epsilon=0.1,
        epsilon_steps=10_000,
    ),
    "CartPole": Preset.of(
        1e5, n_step=10, learning_rate=1e-3, anneal_steps=60_000, epsilon_steps=20_000
    ),
    "ALE": atari_preset(
        replay_ratio=8,
        warmup_steps=20_000,
        learning_rate=1e-4,
        target_every=500,
        final_epsilon=0.01,
        epsilon_steps=1_000_000,
    ),
}


@dataclass(frozen=True)
class EpsilonSchedule(EpsilonGreedy):
    """One epsilon for all actors, which follows the steps collected so far."""

    settings: DqnSettings

    def epsilon(self, actor: int, actors: int, version: int) -> float:
        settings = self.settings
        # Each version of the parameters acts for one rollout.
        progress = min(version * settings.rollout_steps * settings.envs / settings.epsilon_steps, 1)
        return (1 - progress) * settings.initial_epsilon + progress * settings.final_epsilon


Networks = tuple[TrainState, Array]
"""The online network with its optimizer, and the target network's parameters."""


S = TypeVar("S", bound=QSettings)


class QLearning(OffPolicy[S]):
    """Double, duelling Q-learning from a replay buffer. Ape-X shares this."""

    @property
    def minibatches(self) -> int:
        """The gradient steps for each rollout."""
        samples = self.settings.replay_ratio * self.batch_steps
        return max(round(samples / self.settings.minibatch_size), 1)

    def initial_extra(self, train_state: TrainState) -> Mapping[str, Array]:
        return {"target": train_state.parameters}

    def store_and_learn(
        self,
        state: LearnerState,
        steps: RolloutArrays,
        priorities: Array = 1.0,
        importance_exponent: float = 0,
    ) -> tuple[LearnerState, Metrics]:
        """Add a rollout to the buffer and, once that is warm, learn from what is drawn."""
        replay = self.store(state, steps, steps.actions.argmax(-1).astype(np.int32), priorities)
        if not self.is_warm(replay):
            return state, {"replay_size": replay.size}

        rng = generator(self.config.seed, Stream.MINIBATCHES, state.version)
        shape = self.minibatches, self.settings.minibatch_size
        slots, minibatches = replay.draw(rng, shape, importance_exponent)
        inputs, networks = self.update_inputs(state), (state.train_state, state.extra["target"])
        (train_state, target), metrics = self.jitted_update(networks, inputs, minibatches)
        errors = metrics.pop("errors")
        if self.priority_exponent:
            replay.reprioritise(slots, np.asarray(errors))
        metrics = {"replay_size": replay.size, **metrics, "learning_rate": inputs.learning_rate}
        return state._replace(train_state=train_state, extra={"target": target}), metrics

    def update(
        self, networks: Networks, inputs: UpdateInputs, minibatches: Transitions
    ) -> tuple[Networks, Metrics]:
        def step(networks: Networks, transitions: Transitions) -> tuple[Networks, Metrics]:
            train_state, target = networks
            loss = partial(self._loss, inputs, transitions, self.jax_model.weights(target))
            train_state, metrics = self.jax_model.gradient_step(train_state, inputs, loss)
            is_due = train_state.adam.count % self.settings.target_every == 0
            return (train_state, jnp.where(is_due, train_state.parameters, target)), metrics

        networks, metrics = jax.lax.scan(step, networks, minibatches)
        means = {name: values.mean() for name, values in metrics.items()}
        return networks, means | {"errors": metrics["errors"]}

    def outputs_of(self, weights: Weights, inputs: UpdateInputs, observations: Array) -> Array:
        advantages, values = self.jax_model.heads(weights, inputs, observations)
        return duelling(values, advantages)

    def _loss(
        self, inputs: UpdateInputs, transitions: Transitions, target: Weights, weights: Weights
    ) -> tuple[Array, Metrics]:
        q = self.outputs_of(weights, inputs, transitions.observations)
        later = transitions.later_observations
        errors = losses.double_q_errors(
            q,
            transitions.actions,
            transitions.rewards,
            transitions.discounts,
            later_q=self.outputs_of(jax.lax.stop_gradient(weights), inputs, later),
            target_q=self.outputs_of(target, inputs, later),
        )
        loss = (transitions.weights * optax.huber_loss(errors)).mean()
        metrics = {"q_loss": loss, "q_mean": q.max(axis=-1).mean(), "errors": errors}
        chosen = jax.nn.one_hot(transitions.actions, q.shape[-1])
        rows = Rows(transitions.observations, chosen, q, q.max(axis=-1))
        return self.with_extra_loss(loss, metrics, weights, inputs, rows)

    def resolve_settings(self, given: Given) -> S:
        if not isinstance(self.environment.actions, Discrete):
            raise SettingError(
                "algorithm",
                f"{self.config.algorithm} needs Discrete actions, which {self.environment.name} "
                "does not have. Use ppo, or a wrapper such as Gymnasium's DiscretizeAction.",
            )
        return super().resolve_settings(given)

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield from super().memory_needs()
        settings, size = self.settings, self.step_bytes
        drawn = self.minibatches * settings.minibatch_size
        yield MemoryNeed("An update", 4 * size * drawn, "Lower minibatch_size or replay_ratio.")


class Dqn(QLearning[DqnSettings]):
    """Double DQN with a duelling network and n-step targets, learnt from a replay buffer."""

    Settings = DqnSettings
    presets = PRESETS

    @classmethod
    def rollout_spec(cls, settings: DqnSettings) -> RolloutSpec:
        shape, exploration = (settings.rollout_steps, settings.envs), EpsilonSchedule(settings)
        return RolloutSpec(*shape, settings.gamma, settings.reward_clip, exploration=exploration)

    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        epsilon = self.rollouts.exploration.epsilon(0, 1, state.version)
        state, metrics = self.store_and_learn(state, rollout.steps)
        return state, {"epsilon": epsilon, **metrics}

    def from_checkpoint(self, checkpoint: Checkpoint) -> LearnerState:
        state = super().from_checkpoint(checkpoint)
        if not self.config.continues:
            return state
        # Epsilon counts steps by versions, and the other run's rollouts may have had another size.
        was = checkpoint.facts["run"]
        steps = state.version * was["rollout_steps"] * was["envs"]
        return state._replace(version=steps // self.batch_steps)
