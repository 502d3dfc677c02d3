"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347).

Every environment takes its steps with the present policy, and then waits. The learner estimates
their advantages with GAE, and goes over them several times in minibatches, while a clipped ratio
keeps the policy near the one that acted. An iteration is one such batch.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from roving.rl._algorithms.extra_loss import Rows
from roving.rl._algorithms.gradient import LearnerState, constrain
from roving.rl._algorithms.jax_model import Metrics, Sequences, TrainState, UpdateInputs
from roving.rl._algorithms.policy_gradient import PolicyGradient, PolicyGradientSettings
from roving.rl._algorithms.presets import atari_preset, game_presets, locomotion_presets
from roving.rl._collect.rollout import LOGGED, Rollout, RolloutArrays, RolloutSpec
from roving.rl._math import losses
from roving.rl._math.arrays import Array, jax, jnp
from roving.rl._math.randomness import Stream, generator
from roving.rl._math.returns import gae
from roving.rl._policy.layers import Weights
from roving.rl._settings import Batch, Count, Given, Positive, Preset
from roving.rl._training.algorithm import MemoryNeed
from roving.settings import refuse_idle

# As in Spinning Up and Stable-Baselines3, so that their values of target_kl mean the same here.
_KL_ALLOWANCE = 1.5


class PpoSettings(PolicyGradientSettings, frozen=True, kw_only=True):
    envs: Batch = 8
    """The environments in all, which are shared out among the workers."""
    iteration_steps: Count | None = None
    """The steps between lines of metrics. By default one batch, or ten on a JAX simulator."""
    epochs: Count = 10
    """The passes over each batch."""
    minibatch_size: Count = 64
    """The steps in one gradient step. It must divide batch_steps."""
    clip: Positive = 0.2
    """How far from 1 the ratio of the new policy to the old may go."""
    target_kl: Positive | None = None
    """A batch's epochs end early once the KL divergence passes 1.5 times this."""
    equal_updates: bool = False
    """Give a policy with fewer agents more epochs, for as many gradient steps as the others."""


_locomotion = partial(locomotion_presets, 1e6, envs=16, minibatch_size=256, eval_every=50)
_GAMES = game_presets(
    boards={
        "envs": 256,
        "batch_steps": 4096,
        "minibatch_size": 512,
        "epochs": 2,
        "learning_rate": 1e-3,
        "eval_every": 25,
    },
    particles={
        "envs": 32,
        "batch_steps": 1600,
        "minibatch_size": 400,
        "epochs": 6,
        "learning_rate": 2e-3,
        "eval_every": 50,
    },
)
PRESETS = {
    **_locomotion(learning_rate=4e-4),
    "Walker2d": _locomotion(hidden=(128, 128))["Walker2d"],
    # With less noise and larger minibatches, it is slow to get beyond falling forwards.
    "Hopper": Preset.of(1e6, anneal_steps=1_000_000, eval_every=50),
    "Humanoid": Preset.of(
        3e6,
        envs=32,
        batch_steps=4096,
        minibatch_size=512,
        epochs=5,
        hidden=(128, 128),
        learning_rate=3e-4,
        action_std=0.4,
        gamma=0.98,
        gae_lambda=0.9,
        entropy_weight=0,
        anneal_steps=8_000_000,
        eval_every=20,
    ),
    **_GAMES,
    # Normalisers slow the hunters. Without them, the prey needs more updates to keep in the field.
    "simple_tag": Preset.of(
        _GAMES["simple_tag"].steps,
        **_GAMES["simple_tag"].settings,
        normalize=False,
        normalize_rewards=False,
        equal_updates=True,
    ),
    "ALE": atari_preset(
        batch_steps=1024,
        minibatch_size=256,
        epochs=4,
        clip=0.1,
        learning_rate=2.5e-4,
        anneal_steps=10_000_000,
    ),
}


class _Samples(NamedTuple):
    """A batch with its advantages. Each array has the shape (T, N, ...)."""

    sequences: Sequences
    actions: Array
    log_probs: Array
    """The log-probabilities under the old policy, which the ratio is to."""
    advantages: Array
    targets: Array
    valid: Array
    own: Array | None
    """The steps whose actions the policy chose, if some valid ones may not be."""


class ClippedEpochs(PolicyGradient[Any]):
    """PPO's update, which APPO shares: several passes over a batch, with a clipped ratio."""

    adjustable = (*PolicyGradient.adjustable, "clip", "target_kl")

    @property
    def epochs(self) -> int:
        """The passes over each batch."""
        return int(self.settings.epochs)

    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        inputs = self.update_inputs(state)._replace(logged=rollout.extras.get(LOGGED))
        steps = rollout.steps
        minibatches = self.shuffle(state.version, *steps.valid.shape)
        train_state, metrics = self.jitted_update(state.train_state, inputs, steps, minibatches)
        metrics["learning_rate"] = inputs.learning_rate
        return state._replace(train_state=train_state), metrics

    def shuffle(self, version: int, rows: int, columns: int) -> Array:
        """Draw minibatches, as rows of indices of steps, or with an LSTM of whole columns."""
        settings, rng = self.settings, generator(self.config.seed, Stream.MINIBATCHES, version)
        count = columns if settings.lstm else rows * columns
        epochs = np.array([rng.permutation(count) for _ in range(self.epochs)], np.int32)
        return epochs.reshape(self.epochs * (rows * columns // settings.minibatch_size), -1)

    def update(
        self, train_state: TrainState, inputs: UpdateInputs, steps: RolloutArrays, indices: Array
    ) -> tuple[TrainState, Metrics]:
        samples = self._samples(self.jax_model.weights(train_state.parameters), inputs, steps)

        def step(train_state: TrainState, columns: Array) -> tuple[TrainState, Metrics]:
            chosen = jax.tree.map(lambda x: x.take(columns, axis=1, mode="clip"), samples)
            loss = partial(self._loss, inputs, chosen)
            return self.jax_model.gradient_step(train_state, inputs, loss)

        if self.settings.target_kl is not None:
            return _while_near(_KL_ALLOWANCE * self.settings.target_kl, step, train_state, indices)
        train_state, metrics = jax.lax.scan(step, train_state, indices)
        return train_state, {name: values.mean() for name, values in metrics.items()}

    def _samples(self, weights: Weights, inputs: UpdateInputs, steps: RolloutArrays) -> Any:
        model, sequences, log_probs = self.jax_model, Sequences.of(steps), steps.log_probs
        outputs, values = model.unroll(weights, inputs, sequences)
        if not self.rollouts.is_synchronous:  # The actors' lag must not use up the clip.
            log_probs = model.log_probs(weights, outputs[:-1], steps.actions)
        advantages, targets = self.advantages_and_targets(inputs, steps, values, log_probs)
        if self.settings.normalize_advantages:
            advantages = losses.standardised(advantages, inputs.own(steps.valid))
        own = None if inputs.logged is None else inputs.own(steps.valid)
        rest = steps.actions, log_probs, advantages, targets, steps.valid, own
        if self.settings.lstm:
            return _Samples(sequences.but_last(), *rest)
        # Each step becomes a column of its own.
        samples = _Samples(sequences.but_last()._replace(lstm_state=None), *rest)
        return jax.tree.map(lambda x: x.reshape(1, steps.valid.size, *x.shape[2:]), samples)

    def _loss(
        self, inputs: UpdateInputs, samples: _Samples, weights: Weights
    ) -> tuple[Array, Metrics]:
        outputs, values = self.jax_model.unroll(weights, inputs, samples.sequences)
        log_ratios = self.jax_model.log_probs(weights, outputs, samples.actions) - samples.log_probs
        surrogate = losses.clipped_surrogate(log_ratios, samples.advantages, self.settings.clip)
        grid = Rows(samples.sequences.observations, samples.actions, outputs, values, samples.valid)
        own = samples.valid if samples.own is None else samples.own
        return self.total_loss(weights, inputs, grid, surrogate, samples.targets, log_ratios, own)

    def resolve_settings(self, given: Given) -> Any:
        """Make `minibatch_size` the nearest divisor of the batch."""
        settings = super().resolve_settings(given)
        batch = settings.batch_steps
        unit = self.rollout_spec(settings).steps if settings.lstm else 1
        small = [size for size in range(1, math.isqrt(batch) + 1) if batch % size == 0]
        sizes = [size for each in small for size in (each, batch // each) if size % unit == 0]
        nearest = min(sizes, key=lambda size: abs(math.log(size / settings.minibatch_size)))
        rule = f"a divisor of batch_steps, {batch}"
        if settings.lstm:
            rule += f", and with an LSTM a multiple of each environment's {unit} steps"
        return constrain(settings, given, "minibatch_size", nearest, rule)

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield from super().memory_needs()
        yield MemoryNeed("An update", 24 * self.epochs * self.batch_steps, "Lower epochs.")


class Ppo(ClippedEpochs):
    """Proximal Policy Optimization: all actors act, and then wait for the update."""

    Settings = PpoSettings
    presets = PRESETS
    settings: PpoSettings

    @classmethod
    def rollout_spec(cls, settings: PpoSettings) -> RolloutSpec:
        steps = settings.batch_steps // settings.envs
        return RolloutSpec(steps, settings.envs, settings.gamma, settings.reward_clip)

    @property
    def batch_unit(self) -> tuple[int, str]:
        return self.settings.envs, "envs"

    @property
    def epochs(self) -> int:
        settings = self.settings
        return round(settings.epochs / (self.batch_share if settings.equal_updates else 1))

    def resolve_settings(self, given: Given) -> Any:
        refuse_idle(self.settings, given, {"equal_updates": ("policies", self.settings.policies)})
        return super().resolve_settings(given)

    def advantages_and_targets(
        self, inputs: UpdateInputs, steps: RolloutArrays, values: Array, log_probs: Array
    ) -> tuple[Array, Array]:
        rewards, gamma = self.scaled_rewards(steps.rewards, inputs), self.settings.gamma
        return gae(rewards, values, steps.terminated, steps.valid, gamma, self.settings.gae_lambda)


def _while_near(
    largest_kl: float,
    step: Callable[[TrainState, Array], tuple[TrainState, Metrics]],
    train_state: TrainState,
    minibatches: Array,
) -> tuple[TrainState, Metrics]:
    """Take steps until a minibatch finds the policy too far from the old one. It takes none."""

    def go_on(carry: tuple[Any, ...]) -> Any:
        _, _, tried, is_near = carry
        return is_near & (tried < len(minibatches))

    def try_next(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        before, sums, tried, _ = carry
        after, metrics = step(before, jnp.asarray(minibatches)[tried])
        # The first is always taken, or rounding could keep a run from learning at all.
        is_near = (tried == 0) | (metrics["kl_divergence"] <= largest_kl)
        kept = jax.tree.map(partial(jnp.where, is_near), after, before)
        return kept, jax.tree.map(jnp.add, sums, metrics), tried + 1, is_near

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, train_state, minibatches[0])[1])
    train_state, sums, tried, _ = jax.lax.while_loop(go_on, try_next, (train_state, zeros, 0, True))
    return train_state, {name: total / tried for name, total in sums.items()}
