"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347).

Every environment takes its steps with the present policy, and then waits. The learner estimates
their advantages with GAE, and goes over them several times in minibatches, while a clipped ratio
keeps the policy near the one that acted. An iteration is one such batch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from roving.rl._algorithms.extra_loss import Rows
from roving.rl._algorithms.game_presets import game_presets
from roving.rl._algorithms.gradient import LearnerState, atari_preset
from roving.rl._algorithms.jax_model import Metrics, Sequences, TrainState, UpdateInputs
from roving.rl._algorithms.policy_gradient import (
    PolicyGradient,
    PolicyGradientSettings,
    in_whole_minibatches,
    in_whole_rollouts,
    locomotion_presets,
)
from roving.rl._collect.rollout import Rollout, RolloutArrays, RolloutSpec
from roving.rl._math import losses
from roving.rl._math.arrays import Array, jax, jnp
from roving.rl._math.randomness import Stream, generator
from roving.rl._math.returns import gae
from roving.rl._policy.layers import Weights
from roving.rl._settings import Batch, Count, Given, Positive, Preset
from roving.rl._training.algorithm import MemoryNeed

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


_locomotion = partial(locomotion_presets, 1e6, envs=16, minibatch_size=256, eval_every=50)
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
    **game_presets(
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


class Ppo(PolicyGradient[PpoSettings]):
    """Proximal Policy Optimization: all actors act, and then wait for the update."""

    Settings = PpoSettings
    presets = PRESETS
    adjustable = (*PolicyGradient.adjustable, "clip", "target_kl")

    @classmethod
    def rollout_spec(cls, settings: PpoSettings) -> RolloutSpec:
        steps = settings.batch_steps // settings.envs
        return RolloutSpec(steps, settings.envs, settings.gamma, settings.reward_clip)

    @property
    def iteration_steps(self) -> int:
        return self.settings.iteration_steps or self.batch_steps

    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        return learn_in_epochs(self, state, rollout)

    def update(
        self,
        train_state: TrainState,
        inputs: UpdateInputs,
        steps: RolloutArrays,
        minibatches: Array,
    ) -> tuple[TrainState, Metrics]:
        settings, model, sequences = self.settings, self.jax_model, Sequences.of(steps)
        _, values = model.unroll(model.weights(train_state.parameters), inputs, sequences)
        rewards = self.scaled_rewards(steps.rewards, inputs)
        advantages, targets = gae(
            rewards, values, steps.terminated, steps.valid, settings.gamma, settings.gae_lambda
        )
        samples = Samples(
            sequences.but_last(), steps.actions, steps.log_probs, advantages, targets, steps.valid
        )
        return clipped_epochs(self, train_state, inputs, samples, minibatches)

    def resolve_settings(self, given: Given) -> PpoSettings:
        settings = super().resolve_settings(given)
        settings = in_whole_rollouts(settings, given, settings.envs, "envs")
        steps = self.rollout_spec(settings).steps
        return in_whole_minibatches(settings, given, settings.minibatch_size, steps)

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield from super().memory_needs()
        yield shuffling_need(self.settings.epochs, self.batch_steps)


class EpochSettings(Protocol):
    """The settings that `shuffle` reads. APPO has them too."""

    @property
    def epochs(self) -> int: ...
    @property
    def minibatch_size(self) -> int: ...
    @property
    def lstm(self) -> int | None: ...


class Samples(NamedTuple):
    """A batch with its advantages. Each array has the shape (T, N, ...)."""

    sequences: Sequences
    actions: Array
    log_probs: Array
    """The log-probabilities under the old policy, which the ratio is to."""
    advantages: Array
    targets: Array
    valid: Array


def learn_in_epochs(
    algorithm: PolicyGradient[Any], state: LearnerState, rollout: Rollout
) -> tuple[LearnerState, Metrics]:
    """Give a batch to the algorithm's update, with the minibatches of all its epochs."""
    inputs, steps = algorithm.update_inputs(state), rollout.steps
    minibatches = shuffle(algorithm.settings, algorithm.config.seed, state.version, steps)
    train_state, metrics = algorithm.jitted_update(state.train_state, inputs, steps, minibatches)
    metrics["learning_rate"] = inputs.learning_rate
    return state._replace(train_state=train_state), metrics


def shuffle(settings: EpochSettings, seed: int, version: int, steps: RolloutArrays) -> Array:
    """Draw minibatches, as indices of shape (epochs, minibatches, size).

    They index steps, or with an LSTM whole columns.
    """
    rng, total = generator(seed, Stream.MINIBATCHES, version), steps.valid.size
    count = steps.valid.shape[1] if settings.lstm else total
    permutations = [rng.permutation(count) for _ in range(settings.epochs)]
    return np.reshape(permutations, (settings.epochs, total // settings.minibatch_size, -1)).astype(
        "i4"
    )


def shuffling_need(epochs: int, batch_steps: int) -> MemoryNeed:
    """The memory that `shuffle` takes."""
    return MemoryNeed("An update", 24 * epochs * batch_steps, "Lower epochs.")


def clipped_epochs(
    algorithm: PolicyGradient[Any],
    train_state: TrainState,
    inputs: UpdateInputs,
    samples: Samples,
    minibatches: Array,
) -> tuple[TrainState, Metrics]:
    """Take a gradient step on the clipped loss for each of `minibatches` in turn."""
    model, settings = algorithm.jax_model, algorithm.settings
    if settings.normalize_advantages:
        samples = samples._replace(
            advantages=losses.standardised(samples.advantages, samples.valid)
        )
    if not settings.lstm:
        # Each step becomes a column of its own.
        count = samples.valid.size
        samples = samples._replace(sequences=samples.sequences._replace(lstm_state=None))
        samples = jax.tree.map(lambda x: x.reshape(1, count, *x.shape[2:]), samples)

    def minibatch(train_state: TrainState, columns: Array) -> tuple[TrainState, Metrics]:
        chosen = jax.tree.map(lambda x: x.take(columns, axis=1, mode="clip"), samples)
        return model.gradient_step(train_state, inputs, partial(_loss, algorithm, inputs, chosen))

    minibatches = minibatches.reshape(-1, minibatches.shape[-1])
    if settings.target_kl is not None:
        return _while_near(_KL_ALLOWANCE * settings.target_kl, minibatch, train_state, minibatches)
    train_state, metrics = jax.lax.scan(minibatch, train_state, minibatches)
    return train_state, {name: values.mean() for name, values in metrics.items()}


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


def _loss(
    algorithm: PolicyGradient[Any], inputs: UpdateInputs, samples: Samples, weights: Weights
) -> tuple[Array, Metrics]:
    model, settings = algorithm.jax_model, algorithm.settings
    outputs, values = model.unroll(weights, inputs, samples.sequences)
    log_ratios = model.log_probs(weights, outputs, samples.actions) - samples.log_probs
    metrics = losses.means(
        samples.valid,
        policy_loss=losses.clipped_surrogate(log_ratios, samples.advantages, settings.clip),
        value_loss=losses.squared_error(values, samples.targets),
        entropy=model.entropies(weights, outputs),
        kl_divergence=losses.divergence(log_ratios),
    )
    grid = Rows(samples.sequences.observations, samples.actions, outputs, values, samples.valid)
    return algorithm.total_loss(metrics, weights, inputs, grid)
