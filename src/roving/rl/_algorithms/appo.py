"""Asynchronous PPO: IMPALA's actors and V-trace, with PPO's epochs and clipped ratio.

The ratio is clipped against the policy that the batch found at the learner, and not the one that
acted, so that lag does not use up the clip (Hilton et al., 2022, arXiv:2110.00641).
"""

from collections.abc import Iterator

from roving.rl._algorithms.game_presets import game_presets
from roving.rl._algorithms.gradient import LearnerState, atari_preset
from roving.rl._algorithms.impala import ImpalaSettings, VTraceAlgorithm
from roving.rl._algorithms.jax_model import Metrics, Sequences, TrainState, UpdateInputs
from roving.rl._algorithms.policy_gradient import in_whole_minibatches, locomotion_presets
from roving.rl._algorithms.ppo import Samples, clipped_epochs, learn_in_epochs, shuffling_need
from roving.rl._collect.rollout import Rollout, RolloutArrays
from roving.rl._math.arrays import Array
from roving.rl._settings import Count, Given, Positive
from roving.rl._training.algorithm import MemoryNeed


class AppoSettings(ImpalaSettings, frozen=True, kw_only=True):
    epochs: Count = 2
    """The passes over each batch."""
    minibatch_size: Count = 256
    """The steps in one gradient step. It must divide batch_steps."""
    clip: Positive = 0.2
    """How far from 1 the ratio of the new policy to the old may go."""
    target_kl: Positive | None = None
    """A batch's epochs end early once the KL divergence passes 1.5 times this."""

    learning_rate: Positive = 5e-4
    normalize_advantages: bool = True


PRESETS = {
    **locomotion_presets(
        2e6,
        batch_steps=2048,
        rollout_steps=64,
        epochs=8,
        minibatch_size=256,
        learning_rate=4e-4,
        eval_every=20,
    ),
    **game_presets(
        boards={"envs_per_worker": 128, "rollout_steps": 16, "batch_steps": 2048, "eval_every": 10},
        particles={"eval_every": 10},
    ),
    "ALE": atari_preset(envs_per_worker=8, clip=0.1, learning_rate=2.5e-4),
}


class Appo(VTraceAlgorithm[AppoSettings]):
    """Asynchronous PPO: actors never wait, and each batch gets PPO's epochs."""

    Settings = AppoSettings
    presets = PRESETS
    adjustable = (*VTraceAlgorithm.adjustable, "clip", "target_kl")

    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        return learn_in_epochs(self, state, rollout)

    def update(
        self,
        train_state: TrainState,
        inputs: UpdateInputs,
        steps: RolloutArrays,
        minibatches: Array,
    ) -> tuple[TrainState, Metrics]:
        model, sequences = self.jax_model, Sequences.of(steps)
        weights = model.weights(train_state.parameters)
        outputs, values = model.unroll(weights, inputs, sequences)
        log_probs = model.log_probs(weights, outputs[:-1], steps.actions)
        advantages, targets = self.advantages_and_targets(inputs, steps, values, log_probs)
        samples = Samples(
            sequences.but_last(), steps.actions, log_probs, advantages, targets, steps.valid
        )
        return clipped_epochs(self, train_state, inputs, samples, minibatches)

    def resolve_settings(self, given: Given) -> AppoSettings:
        settings = super().resolve_settings(given)
        return in_whole_minibatches(
            settings, given, settings.minibatch_size, settings.rollout_steps
        )

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield from super().memory_needs()
        yield shuffling_need(self.settings.epochs, self.batch_steps)
