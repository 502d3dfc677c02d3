"""The parameters that a learner trains, as one vector: the policy, then the value function."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from roving.rl._math.arrays import Array, Vector
from roving.rl._policy.layers import Architecture, Shapes, split
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import BoxActions

VALUE = "value"
"""The name of the value's head, and the prefix of its own layers."""
LOG_STD = "log_std"
# Beyond this, the deviation or its inverse would overflow.
_LARGEST_LOG_STD = 80


@dataclass(frozen=True)
class Model:
    """The layout of a learner's parameters: policy, action deviation and value function."""

    architecture: Architecture
    shares_layers: bool
    """Whether the value is read from the policy's last layer, or has layers of its own."""

    @cached_property
    def shapes(self) -> Shapes:
        architecture = self.architecture
        shapes = dict(policy := architecture.shapes)
        if isinstance(architecture.actions, BoxActions):
            shapes[LOG_STD] = (architecture.actions.size,)
        if not self.shares_layers:
            body = [name for name in policy if not name.startswith(f"{architecture.head}.")]
            shapes |= {f"{VALUE}.{name}": policy[name] for name in body}
        return shapes | {f"{VALUE}.weight": (1, architecture.widths[-2]), f"{VALUE}.bias": (1,)}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def weights(self, parameters: Array) -> dict[str, Array]:
        return split(parameters, self.shapes)

    def is_sound(self, parameters: Vector) -> bool:
        """Whether these parameters are finite, and give a deviation that does not overflow."""
        log_std = self.weights(parameters)[LOG_STD] if LOG_STD in self.shapes else 0
        return bool(np.isfinite(parameters).all() and np.abs(log_std).max() < _LARGEST_LOG_STD)

    def policy(self, parameters: Vector, mean: Vector, scale: Vector) -> Policy:
        """The part of these parameters that acts."""
        log_std = self.weights(parameters).get(LOG_STD)
        own = parameters[: self.architecture.parameter_count]
        action_std = None if log_std is None else np.exp(log_std)
        return Policy(self.architecture, own, mean, scale, action_std)

    def initial_parameters(self, rng: np.random.Generator, action_std: float | None) -> Vector:
        """Orthogonal weights, and a first policy that hardly depends on what it sees.

        `action_std` is in the actions' own units. Without it, the outputs' deviation is 1.
        """
        parameters = np.zeros(self.size, np.float32)
        weights = self.weights(parameters)
        gains = {self.architecture.head: 0.01, VALUE: 1.0, "lstm": 1.0}
        for name, view in weights.items():
            layer, _, part = name.rpartition(".")
            if part == "weight" and "network." not in name:
                view[...] = gains.get(layer, math.sqrt(2)) * _orthogonal(rng, view.shape)
        if network := self.architecture.network:
            for prefix in ("",) if self.shares_layers else ("", f"{VALUE}."):
                seed = int(rng.integers(2**31))
                for name, values in network.initial_weights(seed).items():
                    weights[prefix + name][...] = values
        if size := self.architecture.lstm:
            # It keeps what it has, until it learns better.
            weights["lstm.bias"][size : 2 * size] = 1
        if isinstance(actions := self.architecture.actions, BoxActions) and action_std:
            _, scale = actions.centre_and_scale()
            weights[LOG_STD][...] = math.log(action_std) - np.log(scale)
        return parameters


def _orthogonal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    rows, columns = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return (q if rows >= columns else q.T).reshape(shape)
