"""Asynchronous PPO: IMPALA's actors and V-trace, with PPO's epochs and clipped ratio.

The ratio is clipped against the policy that the batch found at the learner, and not the one that
acted, so that lag does not use up the clip (Hilton et al., 2022, arXiv:2110.00641).
"""

from roving.rl._algorithms.impala import ImpalaSettings, VTraceAlgorithm
from roving.rl._algorithms.ppo import ClippedEpochs
from roving.rl._algorithms.presets import atari_preset, game_presets, locomotion_presets
from roving.rl._settings import Count, Positive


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


class Appo(ClippedEpochs, VTraceAlgorithm[AppoSettings]):
    """Asynchronous PPO: actors never wait, and each batch gets PPO's epochs."""

    Settings = AppoSettings
    presets = PRESETS
