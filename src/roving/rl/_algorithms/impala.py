"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561).

Actors do not wait for the learner, so their steps are of a slightly older policy, and V-trace
corrects for that. The learner takes one step along the policy gradient for each batch.
"""

from typing import TypeVar

from roving.rl._algorithms.extra_loss import Rows
from roving.rl._algorithms.gradient import LearnerState
from roving.rl._algorithms.jax_model import Metrics, Sequences, TrainState, UpdateInputs
from roving.rl._algorithms.policy_gradient import PolicyGradient, PolicyGradientSettings
from roving.rl._algorithms.presets import atari_preset, game_presets, locomotion_presets
from roving.rl._collect.rollout import LOGGED, Rollout, RolloutArrays, RolloutSpec
from roving.rl._math import losses
from roving.rl._math.arrays import Array, jax, jnp
from roving.rl._math.returns import vtrace
from roving.rl._policy.layers import Weights
from roving.rl._settings import Batch, Count, NotNegative, Positive


class ImpalaSettings(PolicyGradientSettings, frozen=True, kw_only=True):
    envs_per_worker: Batch = 16
    """The environments that each worker steps together."""
    rollout_steps: Count = 32
    """The steps that each environment takes in a rollout."""
    queue_size: Count = 2
    """Actors are held back if more rollouts than this stay waiting for the learner."""
    iteration_steps: Count = 10_000
    """The steps between lines of metrics."""
    max_importance: Positive = 1.0
    """V-trace's bound on importance weights."""

    batch_steps: Count = 512
    learning_rate: Positive = 1e-3
    entropy_weight: NotNegative = 0.01
    normalize_advantages: bool = False
    eval_every: Count | None = 5


PRESETS = {
    **locomotion_presets(5e6, normalize_advantages=True, eval_every=20),
    **game_presets(
        boards={
            "envs_per_worker": 64,
            "rollout_steps": 8,
            "normalize_advantages": True,
            "eval_every": 10,
        },
        particles={"eval_every": 10},
    ),
    "ALE": atari_preset(envs_per_worker=8, learning_rate=6e-4, anneal_steps=10_000_000),
}

S = TypeVar("S", bound=ImpalaSettings)


class VTraceAlgorithm(PolicyGradient[S]):
    """Asynchronous actors, and V-trace to correct for their lag. APPO shares this."""

    @classmethod
    def rollout_spec(cls, settings: S) -> RolloutSpec:
        shape = settings.rollout_steps, settings.envs_per_worker
        return RolloutSpec(*shape, settings.gamma, settings.reward_clip, settings.queue_size)

    @property
    def rollouts_per_batch(self) -> int:
        return self.settings.batch_steps // self.batch_unit[0]

    @property
    def batch_unit(self) -> tuple[int, str]:
        return self.rollouts.steps * self.rollouts.envs, "rollout_steps times envs_per_worker"

    def advantages_and_targets(
        self, inputs: UpdateInputs, steps: RolloutArrays, values: Array, log_probs: Array
    ) -> tuple[Array, Array]:
        values, log_ratios = jax.lax.stop_gradient((values, log_probs - steps.log_probs))
        if inputs.logged is not None:  # The client's choices are a part of the environment.
            log_ratios = jnp.where(inputs.logged, 0, log_ratios)
        return vtrace(
            self.scaled_rewards(steps.rewards, inputs),
            values,
            steps.terminated,
            steps.valid,
            log_ratios,
            gamma=self.settings.gamma,
            lambda_=self.settings.gae_lambda,
            max_importance=self.settings.max_importance,
        )


class Impala(VTraceAlgorithm[ImpalaSettings]):
    """IMPALA: actors never wait, and V-trace corrects for their lag."""

    Settings = ImpalaSettings
    presets = PRESETS

    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        inputs = self.update_inputs(state)._replace(logged=rollout.extras.get(LOGGED))
        train_state, metrics = self.jitted_update(state.train_state, inputs, rollout.steps)
        metrics["learning_rate"] = inputs.learning_rate
        return state._replace(train_state=train_state), metrics

    def update(
        self, train_state: TrainState, inputs: UpdateInputs, steps: RolloutArrays
    ) -> tuple[TrainState, Metrics]:
        settings, model, own = self.settings, self.jax_model, inputs.own(steps.valid)

        def loss(weights: Weights) -> tuple[Array, Metrics]:
            outputs, values = model.unroll(weights, inputs, Sequences.of(steps))
            log_probs = model.log_probs(weights, outputs[:-1], steps.actions)
            advantages, targets = self.advantages_and_targets(inputs, steps, values, log_probs)
            if settings.normalize_advantages:
                advantages = losses.standardised(advantages, own)
            observations = steps.observations[:-1]
            grid = Rows(observations, steps.actions, outputs[:-1], values[:-1], steps.valid)
            policy_losses = losses.policy_gradient(log_probs, advantages)
            log_ratios = log_probs - steps.log_probs
            return self.total_loss(weights, inputs, grid, policy_losses, targets, log_ratios, own)

        return model.gradient_step(train_state, inputs, loss)
