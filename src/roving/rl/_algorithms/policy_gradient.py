"""What `ppo`, `impala` and `appo` share: a stochastic policy, a value function, and settings."""

import pkgutil
from abc import abstractmethod
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from roving.rl._algorithms.extra_loss import Rows
from roving.rl._algorithms.gradient import (
    GradientAlgorithm,
    GradientSettings,
    LearnerState,
    constrain,
)
from roving.rl._algorithms.jax_model import Metrics, UpdateInputs
from roving.rl._collect.rollout import RolloutArrays
from roving.rl._math import losses
from roving.rl._math.arrays import Array
from roving.rl._policy.layers import Weights
from roving.rl._policy.model import Model
from roving.rl._policy.spaces import BoxActions, ScaledActions
from roving.rl._settings import Count, Given, NotNegative, Positive, Share
from roving.rl._training.algorithm import Algorithm, RunConfig
from roving.settings import SettingError, refuse_idle

_FOR_AGENTS = "roving.rl._algorithms.many_agents:ManyAgents"
_FOR_SELF_PLAY = "roving.rl._league.self_play:SelfPlay"
_LARGEST_SCALED_REWARD = 10.0


class PolicyGradientSettings(GradientSettings, frozen=True, kw_only=True):
    batch_steps: Count = 2048
    """The steps that the learner takes at once, which must be a whole number of rollouts. Unless
    you set it, it moves to the nearest such size."""
    gae_lambda: Share = 0.95
    """The decay of the traces in GAE or V-trace."""
    value_weight: NotNegative = 0.5
    """The weight in the loss of half the values' squared error."""
    entropy_weight: NotNegative = 0.0
    """The weight in the loss of the bonus for the policy's entropy."""
    normalize_rewards: bool = True
    """Divide rewards by the deviation of discounted returns, and clip them to ±10."""
    normalize_advantages: bool = True
    """Standardise the advantages over each batch."""
    action_std: Positive | None = None
    """Where the deviation of Box actions starts, in their own units. By default, their scale."""
    lstm: Count | None = None
    """The size of an LSTM after the hidden layers. Its gradients go back through one rollout. Call
    the trained policy's reset() when an episode begins."""
    share_layers: bool = False
    """Whether the value is read from the policy's layers. With an LSTM it always is."""
    extra_loss: str | None = None
    """A JAX function to add to the loss, or its module:name."""
    policies: dict[str, str] = {}  # noqa: RUF012
    """Who plays each agent, by the agent's name or a pattern.
    A value is the name of a policy to learn, run:RUN, module:function or random."""
    state_critic: bool = False
    """With several agents, let each policy's critic see the environment's state() too."""
    self_play: bool | None = None
    """Play against past selves too, and rate the policy by matches.
    By default this is on in a zero-sum game of two agents."""
    opponents: Count = 16
    """In self-play, the most past policies to keep."""
    past_share: Share = 0.2
    """In self-play, the share of games against a past policy. The rest are against itself."""
    opening_moves: Annotated[int, Meta(ge=0, le=1000)] = 0
    """In self-play, a training game opens with up to this many random moves."""


S = TypeVar("S", bound=PolicyGradientSettings)


class PolicyGradient(GradientAlgorithm[S]):
    """An actor-critic algorithm that learns from each batch once, and then drops it."""

    adjustable: ClassVar[tuple[str, ...]] = (
        *GradientAlgorithm.adjustable,
        *("entropy_weight", "value_weight", "gae_lambda"),
    )
    structural: ClassVar[tuple[str, ...]] = (
        *GradientAlgorithm.structural,
        *("lstm", "share_layers", "action_std", "normalize_rewards", "policies", "state_critic"),
    )

    batch_share = 1.0
    """With several policies, the size of this one's batch as a share of the largest."""

    @classmethod
    def for_agents(cls, config: RunConfig) -> Algorithm[Any, Any]:
        # By name, as the registry does, since that class is made of instances of this one.
        name = _FOR_SELF_PLAY if _plays_itself(config) else _FOR_AGENTS
        made: Algorithm[Any, Any] = pkgutil.resolve_name(name)(config)
        return made

    @cached_property
    def model(self) -> Model:
        architecture = replace(super().model.architecture, lstm=self.settings.lstm)
        return Model(architecture, shares_layers=self.settings.share_layers)

    @property
    @abstractmethod
    def batch_unit(self) -> tuple[int, str]:
        """The number that `batch_steps` must be a multiple of, and its name."""

    @abstractmethod
    def advantages_and_targets(
        self, inputs: UpdateInputs, steps: RolloutArrays, values: Array, log_probs: Array
    ) -> tuple[Array, Array]:
        """Estimate them from the learner's `values` and `log_probs`. No gradient flows back."""

    def update_inputs(self, state: LearnerState) -> UpdateInputs:
        std = (state.returns.squared_deviations[0] / max(state.returns.samples, 1)) ** 0.5
        # Until some returns differ, there is nothing to scale by.
        reward_scale = 1 / std if std > 1e-8 else 1.0
        return super().update_inputs(state)._replace(reward_scale=np.float32(reward_scale))

    def scaled_rewards(self, rewards: Array, inputs: UpdateInputs) -> Array:
        """The rewards as they are learnt from."""
        if not self.settings.normalize_rewards:
            return rewards
        return (rewards * inputs.reward_scale).clip(-_LARGEST_SCALED_REWARD, _LARGEST_SCALED_REWARD)

    def total_loss(
        self,
        weights: Weights,
        inputs: UpdateInputs,
        grid: Rows,
        policy_losses: Array,
        targets: Array,
        log_ratios: Array,
        own: Array,
    ) -> tuple[Array, Metrics]:
        """Add the other terms, and the user's, to the policy's loss. All have shape (T, N, ...).

        The values learn from every valid step, and the policy only from those that are its `own`.
        """
        value_losses = losses.squared_error(grid.values, targets)
        means = losses.means(
            own,
            policy_loss=policy_losses,
            entropy=self.jax_model.entropies(weights, grid.outputs),
            kl_divergence=losses.divergence(log_ratios),
        ) | losses.means(grid.valid, value_loss=value_losses)
        loss = losses.total(means, self.settings.value_weight, self.settings.entropy_weight)
        rows = Rows(*(x.reshape(-1, *x.shape[2:]) for x in grid if x is not None))
        return self.with_extra_loss(loss, means, weights, inputs, rows)

    def resolve_settings(self, given: Given) -> S:
        settings, actions = super().resolve_settings(given), self.environment.actions
        applies = isinstance(actions, BoxActions) or settings.action_std == 1
        refuse_idle(settings, given, {"action_std": ("actions in a Box", applies)})
        for key in "policies", "state_critic", "self_play":
            if getattr(settings, key) and self.environment.agent is None:
                message = f"{key} needs an environment of several agents, from PettingZoo. Drop it."
                raise SettingError(key, message)
        need = "self_play", settings.self_play
        refuse_idle(
            settings, given, dict.fromkeys(("opponents", "past_share", "opening_moves"), need)
        )
        if settings.action_std is None and not isinstance(actions, ScaledActions):
            settings = replace(settings, action_std=1.0)
        if settings.lstm:
            if "share_layers" in given and not settings.share_layers:
                raise SettingError("share_layers", "An LSTM is always shared. Drop share_layers.")
            settings = replace(settings, share_layers=True)
        unit, name = self.batch_unit
        nearest = max(round(settings.batch_steps / unit), 1) * unit
        return constrain(settings, given, "batch_steps", nearest, f"a multiple of {name}, {unit}")


def _plays_itself(config: RunConfig) -> bool:
    settings, agents = config.settings, config.environment.agents
    if settings.self_play is not None or not agents:
        return bool(settings.self_play)
    if len(agents.names) != 2 or settings.policies:
        return False
    if agents.is_zero_sum is None:
        raise SettingError(
            "self_play",
            f"Random play does not show whether the two agents of {config.environment.name} are "
            "rivals, since it earned nothing, or returns that are not equal and do not cancel. Set "
            "self_play=true if one wins when the other loses, and otherwise self_play=false. A "
            "match is won by the higher return, so put any shaping in a wrapper.",
        )
    return agents.is_zero_sum
