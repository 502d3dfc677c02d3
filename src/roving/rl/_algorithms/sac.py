"""Soft actor-critic, with a learnt temperature (Haarnoja et al., 2018, arXiv:1812.05905).

Actors draw from a Gaussian whose mean and deviation the policy gives, and squash that into the
actions' bounds. Their steps go into a replay buffer. From it two critics learn what each action is
worth, with a bonus for the policy's entropy later on, and the policy moves towards the actions that
the lower critic likes. The temperature weighs that bonus, and keeps the entropy at a target.

A new policy is close to uniform, so the steps before learning begins are random.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from roving.rl._algorithms.extra_loss import Rows
from roving.rl._algorithms.gradient import LearnerState
from roving.rl._algorithms.jax_model import JAX, JaxModel, Metrics, TrainState, UpdateInputs
from roving.rl._algorithms.off_policy import OffPolicy, OffPolicySettings
from roving.rl._collect.replay import Transitions
from roving.rl._collect.rollout import Rollout, RolloutSpec
from roving.rl._math.arrays import Array, Vector, jax, jnp, within
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy import distributions
from roving.rl._policy.layers import Architecture, Layers, Shapes, Weights
from roving.rl._policy.model import Model
from roving.rl._policy.spaces import (
    BoxActions,
    BoxObservations,
    Discrete,
    SquashedActions,
    plain_actions,
)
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
from roving.settings import SettingError, refuse_idle

_LOG_TEMPERATURE = "log_temperature"
# Many environments give the limits of float32 for a number that has no bound.
_NO_BOUND = 1e30
_TWINS = "first", "second"
# One compiled call makes as many updates as have their minibatches in this.
_BYTES_A_CALL = 32 << 20


class SacSettings(OffPolicySettings, frozen=True, kw_only=True):
    envs: Batch = 8
    """The environments in all, which are shared out among the workers."""
    updates_per_step: Positive = 1.0
    """The updates of the critics and the policy for each step that comes in. They take most of the
    time unless steps are slow, so lower this if steps are cheap."""
    target_rate: Share = 0.005
    """How far the target critics move towards the critics in each update."""
    temperature: NotNegative | None = None
    """The weight of entropy beside rewards. By default, it is learnt."""
    initial_temperature: Positive = 1.0
    """Where a learnt temperature starts."""
    target_entropy: float | None = None
    """The entropy that a learnt temperature keeps, with the actions' bounds taken as -1 and 1. By
    default, it is -1 for each number in an action."""

    hidden: tuple[Count, ...] = (256, 256)
    activation: Activation = "relu"
    rollout_steps: Count = 8
    iteration_steps: Count = 1_000
    minibatch_size: Count = 256
    replay_size: Count = 1_000_000
    n_step: Count = 1
    adam_epsilon: Positive = 1e-8
    max_gradient_norm: Positive = 10_000.0
    eval_every: Count | None = 5

    @property
    def minibatches(self) -> int:
        """The updates for each rollout."""
        return max(round(self.updates_per_step * self.rollout_steps * self.envs), 1)


# These tasks need no normaliser, whose changes would shift what the critics have learnt. The small
# layers and minibatches suit a CPU.
_LOCOMOTION = Preset.of(
    1e6,
    normalize=False,
    hidden=(128, 128),
    minibatch_size=128,
    learning_rate=1e-3,
    initial_temperature=0.2,
    warmup_steps=3_000,
    eval_every=10,
)
PRESETS = {
    "Pendulum": Preset.of(15_000, normalize=False, learning_rate=1e-3, eval_every=1),
    **dict.fromkeys(("Ant", "HalfCheetah", "Hopper", "Walker2d"), _LOCOMOTION),
    **dict.fromkeys(("Humanoid", "HumanoidStandup"), _LOCOMOTION._replace(steps=2_000_000)),
    # A stroke pays only after hundreds of steps.
    "Swimmer": Preset.of(1e6, gamma=0.9999, **_LOCOMOTION.settings),
}


# The mathematics. `q` has shape (2, B), a row for each critic, and the other arrays (B,).


def soft_values(q: Array, log_probs: Array, temperature: Array) -> Array:
    """The lower critic's value of actions that the policy drew, plus their entropy's bonus.

    The policy's loss is minus this (equations 3 and 7).
    """
    return jnp.minimum(q[0], q[1]) - temperature * log_probs


def critic_losses(q: Array, rewards: Array, discounts: Array, later_values: Array) -> Array:
    """Half of each critic's squared error, summed over the two (equation 5).

    A discount is 0 where the episode terminated, and not where it was only truncated.
    """
    targets = jax.lax.stop_gradient(rewards + discounts * later_values)
    return 0.5 * ((q - targets) ** 2).sum(axis=0)


def temperature_losses(log_temperature: Array, log_probs: Array, target_entropy: Array) -> Array:
    """The loss that lowers the temperature while the entropy is above its target (equation 18).

    It is in the logarithm, so that a temperature near 0 can rise again.
    """
    return log_temperature * jax.lax.stop_gradient(-log_probs - target_entropy)


# The networks.


@dataclass(frozen=True)
class PolicyModel(Model):
    """The parameters that the policy's optimizer moves: the policy, and then the temperature."""

    temperature: float = 1.0

    @cached_property
    def shapes(self) -> Shapes:
        return {**self.architecture.shapes, _LOG_TEMPERATURE: ()}

    def initial_parameters(self, rng: np.random.Generator, action_std: float | None) -> Vector:
        parameters = super().initial_parameters(rng, None)
        parameters[-1] = math.log(self.temperature)
        return parameters


@dataclass(frozen=True)
class Critics(Model):
    """Two critics, which are MLPs with the policy's hidden sizes, of features and an action.

    The features are the observation, or what a copy of the policy's first layers makes of it. That
    copy, of convolutions or of the user's own network, serves both.
    """

    @cached_property
    def encoder(self) -> Architecture:
        return replace(self.architecture, hidden=())

    @cached_property
    def twin(self) -> Architecture:
        policy = self.architecture
        return Architecture(
            observations=BoxObservations((policy.widths[0] + policy.actions.size,)),
            actions=Discrete(1),
            hidden=policy.hidden,
            activation=policy.activation,
            observation_clip=None,
        )

    @cached_property
    def shapes(self) -> Shapes:
        head = f"{self.encoder.head}."
        shapes = {k: v for k, v in self.encoder.shapes.items() if not k.startswith(head)}
        return shapes | {f"{name}.{k}": v for name in _TWINS for k, v in self.twin.shapes.items()}

    def initial_parameters(self, rng: np.random.Generator, action_std: float | None) -> Vector:
        drawn: dict[str, Array] = {}
        for prefix, architecture in (("", self.encoder), *((f"{k}.", self.twin) for k in _TWINS)):
            model = Model(architecture, shares_layers=True)
            weights = model.weights(model.initial_parameters(rng, None))
            drawn |= {prefix + name: values for name, values in weights.items()}
        return np.concatenate([drawn[name].ravel() for name in self.shapes])

    def values(self, weights: Weights, x: Array, actions: Array) -> Array:
        """Both critics' values, (2, B), of normalised observations and actions from -1 to 1."""
        x = jnp.concatenate([Layers(self.encoder, JAX).features(weights, x), actions], axis=1)
        outputs = Layers(self.twin, JAX).outputs
        return jnp.stack([outputs(within(weights, name), x, None)[0][:, 0] for name in _TWINS])


class Networks(NamedTuple):
    """All that an update changes."""

    policy: TrainState
    critics: TrainState
    target: Array
    """A slow average of the critics' parameters."""


class Sac(OffPolicy[SacSettings]):
    """Soft actor-critic, with two critics and a learnt temperature, for actions in a bounded Box.

    `hidden` gives the layers of the policy and of each critic. `init_from` takes only a policy that
    `sac` or Stable-Baselines3's SAC trained, and the critics then start anew.
    """

    Settings = SacSettings
    presets = PRESETS
    adjustable = (*OffPolicy.adjustable, "temperature", "target_entropy", "target_rate")
    structural = (*OffPolicy.structural, "initial_temperature")

    @classmethod
    def rollout_spec(cls, settings: SacSettings) -> RolloutSpec:
        shape = settings.rollout_steps, settings.envs
        return RolloutSpec(*shape, settings.gamma, settings.reward_clip)

    @cached_property
    def model(self) -> Model:
        box = plain_actions(self.environment.actions)
        assert isinstance(box, BoxActions)
        architecture = replace(super().model.architecture, actions=SquashedActions(box))
        return PolicyModel(
            architecture, shares_layers=True, temperature=self.settings.initial_temperature
        )

    @cached_property
    def critics(self) -> Critics:
        return Critics(self.architecture, shares_layers=True)

    @cached_property
    def jax_critics(self) -> JaxModel:
        return JaxModel(self.critics, self.settings.max_gradient_norm, self.settings.adam_epsilon)

    def initial_extra(self, train_state: TrainState) -> Mapping[str, Any]:
        rng = generator(self.config.seed, Stream.INITIAL_PARAMETERS, 1)
        critics = self.jax_critics.init(self.critics.initial_parameters(rng, None))
        return {"critics": critics, "target": critics.parameters}

    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        settings = self.settings
        replay = self.store(state, rollout.steps, rollout.steps.actions)
        if not self.is_warm(replay):
            return state, {"replay_size": replay.size}

        rng = generator(self.config.seed, Stream.MINIBATCHES, state.version)
        inputs, networks = self.update_inputs(state), Networks(state.train_state, **state.extra)
        metrics: Metrics = {"replay_size": replay.size, "learning_rate": inputs.learning_rate}
        for done in range(0, settings.minibatches, self._updates_a_call):
            shape = min(settings.minibatches - done, self._updates_a_call), settings.minibatch_size
            _, minibatches = replay.draw(rng, shape)
            noise = rng.standard_normal((*shape, 2, self.architecture.actions.size), np.float32)
            networks, means = self.jitted_update(networks, inputs, (minibatches, noise))
            for name, mean in means.items():
                metrics[name] = metrics.get(name, 0) + float(mean) * shape[0] / settings.minibatches
        extra = {"critics": networks.critics, "target": networks.target}
        return state._replace(train_state=networks.policy, extra=extra), metrics

    def update(
        self, networks: Networks, inputs: UpdateInputs, minibatches: tuple[Transitions, Array]
    ) -> tuple[Networks, Metrics]:
        def step(networks: Networks, drawn: tuple[Transitions, Array]) -> tuple[Networks, Metrics]:
            (policy, critics, target), (transitions, noise) = networks, drawn
            later = self._later_values(networks, inputs, transitions, noise[:, 0])
            loss = partial(self._critics_loss, inputs, transitions, later)
            critics, of_critics = self.jax_critics.gradient_step(critics, inputs, loss)
            judges = self.critics.weights(critics.parameters)
            loss = partial(self._policy_loss, inputs, transitions, noise[:, 1], judges)
            policy, of_policy = self.jax_model.gradient_step(policy, inputs, loss)
            target += self.settings.target_rate * (critics.parameters - target)
            of_critics["q_gradient_norm"] = of_critics.pop("gradient_norm")
            return Networks(policy, critics, target), of_critics | of_policy

        networks, metrics = jax.lax.scan(step, networks, minibatches)
        return networks, {name: values.mean() for name, values in metrics.items()}

    def _later_values(
        self, networks: Networks, inputs: UpdateInputs, transitions: Transitions, noise: Array
    ) -> Array:
        """What the target critics expect of the policy, from where the transitions lead."""
        weights = self.model.weights(networks.policy.parameters)
        later = transitions.later_observations
        x = self.jax_model.layers.normalise(later, inputs.mean, inputs.scale)
        _, actions, log_probs = self._draw(weights, x, noise)
        q = self.critics.values(self.critics.weights(networks.target), x, actions)
        return soft_values(q, log_probs, self._temperature(weights))

    def _critics_loss(
        self, inputs: UpdateInputs, transitions: Transitions, later_values: Array, weights: Weights
    ) -> tuple[Array, Metrics]:
        x = self.jax_model.layers.normalise(transitions.observations, inputs.mean, inputs.scale)
        q = self.critics.values(weights, x, jnp.tanh(transitions.actions))
        loss = critic_losses(q, transitions.rewards, transitions.discounts, later_values).mean()
        return loss, {"q_loss": loss, "q_mean": q.mean()}

    def _policy_loss(
        self,
        inputs: UpdateInputs,
        transitions: Transitions,
        noise: Array,
        critics: Weights,
        weights: Weights,
    ) -> tuple[Array, Metrics]:
        x = self.jax_model.layers.normalise(transitions.observations, inputs.mean, inputs.scale)
        outputs, actions, log_probs = self._draw(weights, x, noise)
        temperature = self._temperature(weights)
        values = soft_values(self.critics.values(critics, x, actions), log_probs, temperature)
        loss = -values.mean()
        metrics = {"policy_loss": loss, "entropy": -log_probs.mean(), "temperature": temperature}
        if self.settings.temperature is None:
            target = self._target_entropy
            loss += temperature_losses(weights[_LOG_TEMPERATURE], log_probs, target).mean()
        rows = Rows(transitions.observations, transitions.actions, outputs)
        # A penalty on all weights must not move the temperature.
        of_policy = {name: each for name, each in weights.items() if name != _LOG_TEMPERATURE}
        return self.with_extra_loss(loss, metrics, of_policy, inputs, rows)

    def _draw(self, weights: Weights, x: Array, noise: Array) -> tuple[Array, Array, Array]:
        """The outputs, actions from -1 to 1 that gradients go through, and their log-densities."""
        space = self.architecture.actions
        outputs, _ = self.jax_model.layers.outputs(weights, x, None)
        drawn = distributions.noisy(space, outputs, noise)
        return outputs, jnp.tanh(drawn), distributions.log_probs(space, outputs, None, drawn)

    def _temperature(self, weights: Weights) -> Array:
        if self.settings.temperature is not None:
            return jnp.asarray(self.settings.temperature)
        return jnp.exp(jax.lax.stop_gradient(weights[_LOG_TEMPERATURE]))

    @property
    def _target_entropy(self) -> float:
        target = self.settings.target_entropy  # A callback may set it to None.
        return -float(self.environment.actions.size) if target is None else target

    @property
    def step_bytes(self) -> int:
        return super().step_bytes + 4 * self.environment.actions.size

    @property
    def _updates_a_call(self) -> int:
        return max(_BYTES_A_CALL // (2 * self.step_bytes * self.settings.minibatch_size), 1)

    def resolve_settings(self, given: Given) -> SacSettings:
        actions, name = self.environment.actions, self.environment.name
        if not isinstance(actions, BoxActions):
            message = f"sac needs actions in a Box, which {name} does not have. Use ppo or dqn."
            raise SettingError("algorithm", message)
        if np.abs([actions.low, actions.high]).max() >= _NO_BOUND:
            raise SettingError(
                "algorithm",
                f"sac squashes actions into their bounds, and some of {name}'s have none. Give "
                "its action_space finite bounds, or use ppo.",
            )
        settings = super().resolve_settings(given)
        need = "a learnt temperature", settings.temperature is None
        refuse_idle(settings, given, {"initial_temperature": need, "target_entropy": need})
        return replace(settings, target_entropy=self._target_entropy)

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield from super().memory_needs()
        size = self.critics.size
        yield MemoryNeed(
            f"Critics of {size:,} parameters", 60 * size, "Give smaller sizes for hidden."
        )
        widest = max(self.step_bytes, *self.architecture.widths)
        yield MemoryNeed(
            "An update", 16 * widest * self.settings.minibatch_size, "Lower minibatch_size."
        )
