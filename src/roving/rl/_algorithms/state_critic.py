"""A critic on the environment's state, which all of a policy's agents share.

The policy acts on an agent's own observation, as ever. Its value comes from an MLP of that
observation and of `state()`, which follows it in a rollout's rows (Yu et al., 2022,
arXiv:2103.01955). Only training needs the state.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from roving.rl._algorithms.extra_loss import Rows
from roving.rl._algorithms.gradient import LearnerState
from roving.rl._algorithms.jax_model import (
    JAX,
    JaxModel,
    Metrics,
    Sequences,
    TrainState,
    UpdateInputs,
)
from roving.rl._algorithms.policy_gradient import PolicyGradient
from roving.rl._collect.rollout import Rollout
from roving.rl._math.arrays import Array, jnp, within
from roving.rl._math.moments import Moments
from roving.rl._policy.layers import Architecture, Layers, Shapes, Weights
from roving.rl._policy.model import LOG_STD, VALUE, Model
from roving.rl._policy.spaces import BoxObservations, Discrete

_USUAL_HIDDEN = 64, 64


@dataclass(frozen=True)
class StateModel(Model):
    """The layout of the parameters, where the value has layers that also take the state."""

    state_size: int = 0

    @cached_property
    def critic(self) -> Architecture:
        policy = self.architecture
        inputs = BoxObservations((policy.observations.size + self.state_size,))
        critic = Architecture.linear(inputs, Discrete(1))
        return replace(
            critic,
            hidden=policy.hidden or _USUAL_HIDDEN,
            activation=policy.activation,
            observation_clip=policy.observation_clip,
        )

    @cached_property
    def shapes(self) -> Shapes:
        usual = Model(self.architecture, shares_layers=True).shapes
        shapes = {k: v for k, v in usual.items() if k in self.architecture.shapes or k == LOG_STD}
        widths = self.critic.widths[:-1]
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            shapes[f"{VALUE}.layers.{index}.weight"] = outputs, inputs
            shapes[f"{VALUE}.layers.{index}.bias"] = (outputs,)
        return shapes | {f"{VALUE}.weight": (1, widths[-1]), f"{VALUE}.bias": (1,)}


class _StateJaxModel(JaxModel):
    _model: StateModel

    def unroll(
        self, weights: Weights, inputs: UpdateInputs, sequences: Sequences
    ) -> tuple[Array, Array]:
        rows, size = sequences.observations, self.architecture.observations.size
        own = sequences._replace(observations=rows[..., :size])
        outputs, _ = super().unroll(weights, _without_state(inputs, size), own)
        critic = Layers(self._model.critic, JAX)
        x = critic.normalise(rows.reshape(-1, rows.shape[-1]), inputs.mean, inputs.scale)
        values = critic.dense(weights, VALUE, critic.features(within(weights, VALUE), x))
        return outputs, values.reshape(rows.shape[:-1])

    def _heads(self, weights: Weights, x: Array, features: Array) -> tuple[Array, Array]:
        """The outputs. An observation alone has no value here."""
        return self.layers.head(weights, features, x), jnp.zeros((len(x), 1))


def _without_state(inputs: UpdateInputs, size: int) -> UpdateInputs:
    return inputs._replace(mean=inputs.mean[:size], scale=inputs.scale[:size])


class _StateCritic(PolicyGradient[Any]):
    """Gives the algorithm that it is mixed into a `StateModel`, and statistics of the state."""

    state_size: int

    @cached_property
    def model(self) -> Model:
        return StateModel(super().model.architecture, True, self.state_size)

    @cached_property
    def jax_model(self) -> JaxModel:
        settings = self.settings
        return _StateJaxModel(self.model, settings.max_gradient_norm, settings.adam_epsilon)

    def initial_extra(self, train_state: TrainState) -> Mapping[str, Any]:
        return {**super().initial_extra(train_state), **_as_extra(Moments.empty(self.state_size))}

    def update_inputs(self, state: LearnerState) -> UpdateInputs:
        inputs = super().update_inputs(state)
        mean, scale = _moments_in(state).normaliser(self.settings.observation_min_std)
        mean, scale = np.concatenate([inputs.mean, mean]), np.concatenate([inputs.scale, scale])
        return inputs._replace(mean=mean, scale=scale)

    def with_extra_loss(
        self, loss: Array, metrics: Metrics, weights: Weights, inputs: UpdateInputs, rows: Rows
    ) -> tuple[Array, Metrics]:
        size = self.architecture.observations.size
        rows = rows._replace(observations=rows.observations[..., :size])
        return super().with_extra_loss(loss, metrics, weights, _without_state(inputs, size), rows)

    def _with_steps_of(self, rollout: Rollout, state: LearnerState) -> LearnerState:
        steps, size = rollout.steps, self.architecture.observations.size
        if self.settings.normalize and steps.valid.any():
            seen = Moments.of(steps.observations[:-1][steps.valid][:, size:])
            state = state._replace(
                extra={**state.extra, **_as_extra(_moments_in(state).merge(seen))}
            )
        steps = steps._replace(observations=steps.observations[..., :size])
        return super()._with_steps_of(rollout._replace(steps=steps), state)


def _as_extra(moments: Moments) -> dict[str, Array]:
    return {"state.samples": np.array([moments.samples]), **moments.tensors("state")}


def _moments_in(state: LearnerState) -> Moments:
    return Moments.from_tensors(int(state.extra["state.samples"][0]), state.extra, "state")


@cache
def with_state_critic(algorithm: type[Any], state_size: int) -> type[PolicyGradient[Any]]:
    """`algorithm`, with its values read from a state of so many numbers."""
    return type(algorithm.__name__, (_StateCritic, algorithm), {"state_size": state_size})
