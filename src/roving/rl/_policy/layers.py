"""Policies with convolutions, memory or the user's own layers, written once for NumPy and JAX.

    observation -> normaliser -> own network or convolutions -> hidden layers -> LSTM -> outputs

Weights are a flat table of arrays by name, which are views into one vector.

What `Network` is for an MLP, for a policy of any other kind: one observation at a time.
"""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from roving.rl._policy.mlp import LRELU_SLOPE, Architecture
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.spaces import (
    Actions,
    Decoder,
    Observations,
    Vector,
    decoder,
    encode,
    sampler,
)
from roving.rl._settings import Activation

Array = Any
"""NumPy's or JAX's."""
Weights = Mapping[str, Array]
Shapes = dict[str, tuple[int, ...]]


class Convolution(msgspec.Struct, frozen=True):
    """With a square kernel and no padding."""

    channels: int
    kernel: int
    stride: int


class DeepArchitecture(msgspec.Struct, frozen=True, kw_only=True, tag="deep"):
    observations: Observations
    actions: Actions
    hidden: tuple[int, ...]
    activation: Activation
    observation_clip: float | None
    convolutions: tuple[Convolution, ...] = ()
    lstm: int | None = None
    network: OwnNetwork | None = None
    bias: ClassVar[bool] = True

    @classmethod
    def of(cls, mlp: Architecture) -> "DeepArchitecture":
        """With biases, whether or not `mlp` has them."""
        return cls(**_common_fields(mlp))

    def simplified(self) -> "Architecture | DeepArchitecture":
        """An MLP has the same vector of parameters in either form."""
        if self.convolutions or self.lstm or self.network:
            return self
        return Architecture(**_common_fields(self), bias=True)

    @property
    def channels_first(self) -> bool:
        """The channels are whichever end of a picture's shape is the smaller."""
        shape = self.observations.shape
        return len(shape) == 3 and shape[0] < shape[2]

    @property
    def pictures(self) -> list[tuple[int, ...]]:
        """(height, width, channels) before the convolutions and after each."""
        shape = self.observations.shape
        sizes = [(*shape[1:], shape[0]) if self.channels_first else (*shape, 1)[:3]]
        for each in self.convolutions:
            sides = [(side - each.kernel) // each.stride + 1 for side in sizes[-1][:2]]
            sizes.append((*sides, each.channels))
        return sizes

    @property
    def widths(self) -> tuple[int, ...]:
        """From what the hidden layers take, to the outputs."""
        first = self.network.features if self.network else self.observations.size
        first = math.prod(self.pictures[-1]) if self.convolutions else first
        return (first, *self.hidden, *filter(None, [self.lstm]), self.actions.size)

    @property
    def head(self) -> str:
        return f"layers.{len(self.hidden)}"

    @property
    def memory_size(self) -> int:
        return 2 * (self.lstm or 0)

    @property
    def shapes(self) -> Shapes:
        shapes = dict(self.network.shapes) if self.network else {}

        def add(name: str, *shape: int) -> None:
            shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

        for index, each in enumerate(self.convolutions):
            inputs = self.pictures[index][2]
            add(f"convolutions.{index}", each.channels, each.kernel, each.kernel, inputs)
        widths = self.widths[: len(self.hidden) + 1]
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            add(f"layers.{index}", outputs, inputs)
        if self.lstm:
            add("lstm", 4 * self.lstm, widths[-1] + self.lstm)
        add(self.head, self.actions.size, self.widths[-2])
        return shapes

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def tensors(self, parameters: Array) -> dict[str, Array]:
        return split(parameters, self.shapes)


def _common_fields(architecture: Architecture | DeepArchitecture) -> dict[str, Any]:
    keys = "observations", "actions", "hidden", "activation", "observation_clip"
    return {key: getattr(architecture, key) for key in keys}


def split(vector: Array, shapes: Shapes) -> dict[str, Array]:
    weights, start = {}, 0
    for name, shape in shapes.items():
        weights[name] = vector[start : (start := start + math.prod(shape))].reshape(shape)
    return weights


class Arithmetic(NamedTuple):
    """What differs between NumPy and JAX."""

    xp: Any
    dot: Callable[[Array, Array], Array]
    """Of rows, and a weight of shape (outputs, inputs)."""
    convolve: Callable[[Array, Array, int], Array]
    """Of pictures with their channels last, a weight, and a stride."""
    apply: Callable[[OwnNetwork, Weights, Array], Array]


class Layers:
    """The forward pass for a batch of rows, in its stages."""

    def __init__(self, architecture: DeepArchitecture, arithmetic: Arithmetic) -> None:
        self._architecture = architecture
        self._xp, self._dot, self._convolve, self._apply = arithmetic
        self._activate = _activation(architecture.activation, arithmetic.xp)
        self._hidden = [f"layers.{index}" for index in range(len(architecture.hidden))]

    def normalise(self, observations: Array, mean: Array, scale: Array) -> Array:
        x, clip = (observations - mean) * scale, self._architecture.observation_clip
        return x if clip is None else self._xp.minimum(self._xp.maximum(x, -clip), clip)

    def features(self, weights: Weights, x: Array) -> Array:
        """All that comes between the normaliser and the LSTM."""
        architecture = self._architecture
        if architecture.network:
            shape = architecture.observations.shape
            if math.prod(shape) == x.shape[1]:
                x = x.reshape(len(x), *shape or [1])
            x = self._apply(architecture.network, weights, x).reshape(len(x), -1)
        if architecture.convolutions:
            x = self._look(weights, x)
        for name in self._hidden:
            x = self._activate(self.dense(weights, name, x))
        return x

    def remember(self, weights: Weights, x: Array, memory: Array) -> tuple[Array, Array]:
        """One step of the LSTM. Its memory is its last output and its cell, end to end."""
        xp, size = self._xp, memory.shape[1] // 2
        gates = self.dense(weights, "lstm", xp.concatenate([x, memory[:, :size]], axis=1))
        # A sigmoid by way of tanh, which cannot overflow.
        opened = 0.5 + 0.5 * xp.tanh(0.5 * gates[:, : 3 * size])
        write, keep, read = (opened[:, index * size : (index + 1) * size] for index in range(3))
        cell = keep * memory[:, size:] + write * xp.tanh(gates[:, 3 * size :])
        output = read * xp.tanh(cell)
        return output, xp.concatenate([output, cell], axis=1)

    def dense(self, weights: Weights, name: str, x: Array) -> Array:
        return self._dot(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def outputs(self, weights: Weights, x: Array, memory: Array) -> tuple[Array, Array]:
        """From normalised observations to the outputs and the next memory."""
        x = self.features(weights, x)
        if self._architecture.lstm:
            x, memory = self.remember(weights, x, memory)
        return self.dense(weights, self._architecture.head, x), memory

    def _look(self, weights: Weights, x: Array) -> Array:
        height, width, channels = self._architecture.pictures[0]
        if self._architecture.channels_first:
            x = x.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        x = x.reshape(-1, height, width, channels)
        for index, each in enumerate(self._architecture.convolutions):
            x = self._convolve(x, weights[f"convolutions.{index}.weight"], each.stride)
            x = self._activate(x + weights[f"convolutions.{index}.bias"])
        return x.reshape(len(x), -1)


def _activation(name: Activation, xp: Any) -> Callable[[Array], Array]:
    functions: dict[Activation, Callable[[Array], Array]] = {
        "tanh": xp.tanh,
        "relu": lambda x: xp.maximum(x, 0),
        "lrelu": lambda x: xp.maximum(x, LRELU_SLOPE * x),
        "elu": lambda x: xp.where(x > 0, x, xp.expm1(xp.minimum(x, 0))),
    }
    return functions[name]


def _convolve(pictures: Array, weight: Array, stride: int) -> Array:
    """A product for each picture, of all its patches and the kernels."""
    channels, kernel = weight.shape[:2]
    windows = sliding_window_view(np.ascontiguousarray(pictures), (kernel, kernel), axis=(1, 2))
    patches = windows[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3)
    count, height, width = patches.shape[:3]
    products = patches.reshape(count, height * width, -1) @ weight.reshape(channels, -1).T
    return products.reshape(count, height, width, channels)


def _dot_by_rows(x: Array, weight: Array) -> Array:
    return np.matmul(weight, x[..., None])[..., 0]


NUMPY = Arithmetic(np, lambda x, weight: x.dot(weight.T), _convolve, OwnNetwork.apply_by_rows)
BY_ROWS = NUMPY._replace(dot=_dot_by_rows)
"""Slower for wide layers, but a row's outputs do not depend on which others are in its batch."""


class DeepNetwork:
    def __init__(self, architecture: DeepArchitecture, slots: int = 1) -> None:
        self._architecture = architecture
        self._layers = Layers(architecture, BY_ROWS)
        self._to_action = decoder(architecture.actions)
        self._weights: Weights = {}
        self.seen = np.zeros((slots, architecture.observations.size), np.float32)
        self.forget()

    def load(self, parameters: Vector, mean: Vector, scale: Vector) -> None:
        self._weights, self._normaliser = self._architecture.tensors(parameters), (mean, scale)

    def forget(self) -> None:
        self._memory = np.zeros((1, self._architecture.memory_size), np.float32)

    def see(self, observation: Any, slot: int = 0) -> None:
        encode(self._architecture.observations, observation, self.seen[slot])

    def act(self) -> Any:
        return self._act(0, self._to_action)

    def see_and_act(self, rng: np.random.Generator | None, std: Any) -> Callable[[Any, int], Any]:
        """Both as one function of an observation and a slot, for one episode."""
        self.forget()
        to_action = sampler(self._architecture.actions, rng, std) if rng else self._to_action

        def see_and_act(observation: Any, slot: int) -> Any:
            self.see(observation, slot)
            return self._act(slot, to_action)

        return see_and_act

    @np.errstate(all="ignore")  # A bad observation is reported by whoever gave it.
    def _act(self, slot: int, to_action: Decoder) -> Any:
        x = self._layers.normalise(self.seen[slot : slot + 1], *self._normaliser)
        outputs, self._memory = self._layers.outputs(self._weights, x, self._memory)
        return to_action(outputs[0])
