"""What can be set for each gradient learner. docs/learning.md explains each setting.

It needs no extra, since a machine that only submits a run reads it too.
"""

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from roving.rl._settings import (
    Activation,
    Batch,
    Count,
    NotNegative,
    Positive,
    RunOptions,
    Share,
    Wrapper,
)

if TYPE_CHECKING:
    from roving.rl._collect.rollout import RolloutSpec


class LearningRunOptions(RunOptions, frozen=True, kw_only=True):
    stall_seconds: Annotated[float, Meta(gt=0, le=1e8)] = 600.0


class LearnerSettings(Struct, frozen=True, kw_only=True):
    gamma: Share = 0.99
    learning_rate: Positive = 3e-4
    anneal_steps: Count | None = None
    adam_epsilon: Positive = 1e-5
    max_gradient_norm: Positive = 0.5
    reward_clip: Positive | None = None

    hidden: tuple[Count, ...] = (64, 64)
    activation: Activation = "tanh"
    cnn: tuple[str, ...] = ()
    network: str | None = None
    init_from: str | None = None

    normalize: bool = True
    observation_clip: Positive | None = 10.0
    observation_min_std: Annotated[float, Meta(ge=1e-12)] = 0.01

    env_args: dict[str, Any] = {}
    wrappers: tuple[Wrapper, ...] = ()
    episode_steps: Count | None = None

    eval_every: Count | None = 10
    eval_episodes: Batch = 10

    @property
    def rollout_shape(self) -> tuple[int, int]:
        """The steps and the environments of what the learner takes at once."""
        raise NotImplementedError

    @property
    def rollouts(self) -> "RolloutSpec":
        from roving.rl._collect.replay import ApexExploration
        from roving.rl._collect.rollout import RolloutSpec

        queue_size = getattr(self, "queue_size", None)
        spec = RolloutSpec(*self.rollout_shape, self.gamma, self.reward_clip, queue_size)
        if isinstance(self, ApexSettings):
            return spec._replace(exploration=ApexExploration(self.gamma, self.n_step))
        return spec


class PolicyGradientSettings(LearnerSettings, frozen=True, kw_only=True):
    batch_steps: Count = 2048
    gae_lambda: Share = 0.95
    value_weight: NotNegative = 0.5
    entropy_weight: NotNegative = 0.0
    normalize_rewards: bool = True
    normalize_advantages: bool = True
    action_std: Positive | None = None
    lstm: Count | None = None
    share_layers: bool = False


class PpoSettings(PolicyGradientSettings, frozen=True, kw_only=True):
    envs: Batch = 8
    epochs: Count = 10
    minibatch_size: Count = 64
    clip: Positive = 0.2

    @property
    def rollout_shape(self) -> tuple[int, int]:
        return self.batch_steps // self.envs, self.envs


class ImpalaSettings(PolicyGradientSettings, frozen=True, kw_only=True):
    envs_per_worker: Batch = 16
    rollout_steps: Count = 32
    queue_size: Count = 2
    iteration_steps: Count = 10_000
    batch_steps: Count = 512
    max_importance: Positive = 1.0
    learning_rate: Positive = 1e-3
    entropy_weight: NotNegative = 0.01
    normalize_advantages: bool = False
    eval_every: Count | None = 5

    @property
    def rollout_shape(self) -> tuple[int, int]:
        return self.rollout_steps, self.envs_per_worker

    @property
    def rollouts_a_batch(self) -> int:
        return self.batch_steps // (self.rollout_steps * self.envs_per_worker)


class AppoSettings(ImpalaSettings, frozen=True, kw_only=True):
    epochs: Count = 2
    minibatch_size: Count = 256
    clip: Positive = 0.2
    learning_rate: Positive = 5e-4
    normalize_advantages: bool = True


class ApexSettings(LearnerSettings, frozen=True, kw_only=True):
    # The first four are IMPALA's too, but a struct can have fields from only one base.
    envs_per_worker: Batch = 8
    rollout_steps: Count = 32
    queue_size: Count = 2
    iteration_steps: Count = 10_000
    minibatch_size: Count = 128
    replay_size: Count = 200_000
    replay_ratio: Positive = 4.0
    warmup_steps: Count = 5_000
    n_step: Count = 3
    target_every: Count = 200
    priority_exponent: Share = 0.6
    importance_exponent: Share = 0.4
    epsilon: Share = 0.4
    epsilon_exponent: NotNegative = 7.0
    learning_rate: Positive = 5e-4
    max_gradient_norm: Positive = 10.0
    activation: Activation = "relu"
    eval_every: Count | None = 2

    @property
    def rollout_shape(self) -> tuple[int, int]:
        return self.rollout_steps, self.envs_per_worker

    @property
    def minibatches(self) -> int:
        """For each rollout."""
        samples = self.replay_ratio * self.rollout_steps * self.envs_per_worker
        return max(round(samples / self.minibatch_size), 1)

    def epsilon_of(self, actor: int, actors: int) -> float:
        """Horgan et al., 2018, section 4.1."""
        return float(self.epsilon ** (1 + self.epsilon_exponent * actor / max(actors - 1, 1)))


LEARNERS: dict[str, type[LearnerSettings]] = {
    "ppo": PpoSettings,
    "impala": ImpalaSettings,
    "appo": AppoSettings,
    "apex": ApexSettings,
}
