"""Ape-X (Horgan et al., 2018, arXiv:1803.00933): n-step, double, duelling Q-learning from replay.

Each actor explores with an epsilon of its own, and says how wrong its values were for each step,
which is the step's first priority. The learner draws `replay_ratio` samples for each step that
comes in, so what is learnt from a number of steps does not depend on the machine.
"""

from dataclasses import dataclass

from roving.rl._algorithms.dqn import QLearning, QSettings
from roving.rl._algorithms.gradient import LearnerState
from roving.rl._algorithms.jax_model import Metrics
from roving.rl._algorithms.off_policy import targets_of
from roving.rl._algorithms.presets import atari_preset
from roving.rl._collect.replay import priorities_of
from roving.rl._collect.rollout import EpsilonGreedy, Heads, Rollout, RolloutArrays, RolloutSpec
from roving.rl._math.arrays import Array
from roving.rl._math.returns import duelling, n_step_errors
from roving.rl._settings import Batch, Count, NotNegative, Positive, Preset, Share


class ApexSettings(QSettings, frozen=True, kw_only=True):
    envs_per_worker: Batch = 8
    """The environments that each worker steps together."""
    queue_size: Count = 2
    """Actors are held back if more rollouts than this stay waiting for the learner."""
    priority_exponent: Share = 0.6
    """How strongly steps with large errors are preferred. With 0, all are equally likely."""
    importance_exponent: Share = 0.4
    """How much of the bias from priority_exponent is corrected."""
    epsilon: Share = 0.4
    """The first actor's chance of a random action."""
    epsilon_exponent: NotNegative = 7.0
    """Actor i of N has the chance epsilon ** (1 + epsilon_exponent * i / (N - 1))."""

    iteration_steps: Count = 10_000
    replay_size: Count = 200_000
    warmup_steps: Count = 5_000
    replay_ratio: Positive = 4.0


PRESETS = {
    # Reaching the goal is rare at first: long targets and a small buffer make the most of it.
    "Acrobot": Preset.of(1e6, n_step=16, learning_rate=1e-3, replay_size=50_000),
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


class Apex(QLearning[ApexSettings]):
    """Ape-X: many actors fill a prioritised replay buffer, each with its own epsilon."""

    Settings = ApexSettings
    presets = PRESETS
    adjustable = (*QLearning.adjustable, "importance_exponent")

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

    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        settings = self.settings
        priorities = priorities_of(rollout.errors, settings.priority_exponent)
        return self.store_and_learn(state, rollout.steps, priorities, settings.importance_exponent)
