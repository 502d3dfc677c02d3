"""A policy's architecture, and its forward pass, which is written once for NumPy and JAX.

    observation -> normaliser -> own network or convolutions -> hidden layers -> LSTM -> outputs

The parameters are one flat vector, and *weights* are views into it by name. The layers are written
by hand because a library of them would put JAX into every worker. mlp.py has a faster forward pass
for the plainest architectures, and tests hold it equal to this one.
"""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view

from roving import UsageError
from roving.rl._math.arrays import Array, Vector
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.spaces import Actions, Observations
from roving.rl._settings import Activation

LRELU_SLOPE = 0.2

Weights = Mapping[str, Array]
Shapes = dict[str, tuple[int, ...]]

# A checkpoint gives an architecture one of these types, and leaves out the fields that it implies.
_IMPLIED_FIELDS = {"mlp": ("convolutions", "lstm", "network"), "deep": ("bias",)}


class Convolution(msgspec.Struct, frozen=True):
    """A convolutional layer with a square kernel and no padding."""

    channels: int
    kernel: int
    stride: int


class Layer(NamedTuple):
    """The parameters of one dense layer."""

    weight: Vector  # (outputs, inputs)
    bias: Vector | None


class Architecture(msgspec.Struct, frozen=True, kw_only=True):
    """A policy's spaces and layers, without its numbers. It is stored in every checkpoint."""

    observations: Observations
    actions: Actions
    hidden: tuple[int, ...]
    activation: Activation
    bias: bool = True
    """Whether layers have biases. Only an MLP can go without."""
    observation_clip: float | None
    convolutions: tuple[Convolution, ...] = ()
    lstm: int | None = None
    network: OwnNetwork | None = None

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> "Architecture":
        """Read what `to_facts` gave."""
        try:
            if facts["type"] not in _IMPLIED_FIELDS:
                raise msgspec.ValidationError(f"its type is {facts['type']!r}")
            return msgspec.convert(facts, cls)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"This release of Roving does not know the checkpoint's kind of policy: {error}. "
                "Open it with the newer release that wrote it."
            ) from None

    def to_facts(self) -> dict[str, Any]:
        """The architecture as a checkpoint stores it, which is without the user's own object."""
        kind = "mlp" if self.is_mlp else "deep"
        fields = msgspec.to_builtins(self.with_network(None))
        return {"type": kind} | {k: v for k, v in fields.items() if k not in _IMPLIED_FIELDS[kind]}

    def with_network(self, source: object) -> "Architecture":
        """A copy in which the user's own network, if there is one, is the object `source`."""
        return replace(self, network=replace(self.network, source=source)) if self.network else self

    @property
    def is_mlp(self) -> bool:
        """Whether it has dense layers only. A linear policy is an MLP with no hidden layer."""
        return not (self.convolutions or self.lstm or self.network)

    @property
    def channels_first(self) -> bool:
        """Whether an image's channels come first. They are the smaller end of its shape."""
        shape = self.observations.shape
        return len(shape) == 3 and shape[0] < shape[2]

    @property
    def image_shapes(self) -> list[tuple[int, ...]]:
        """The (height, width, channels) before the convolutions, and after each."""
        shape = self.observations.shape
        sizes = [(*shape[1:], shape[0]) if self.channels_first else (*shape, 1)[:3]]
        for each in self.convolutions:
            sides = [(side - each.kernel) // each.stride + 1 for side in sizes[-1][:2]]
            sizes.append((*sides, each.channels))
        return sizes

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each vector, from the one that the hidden layers take to the outputs."""
        first = self.network.features if self.network else self.observations.size
        first = math.prod(self.image_shapes[-1]) if self.convolutions else first
        return (first, *self.hidden, *filter(None, [self.lstm]), self.actions.size)

    @property
    def head(self) -> str:
        """The name of the last layer."""
        return f"layers.{len(self.hidden)}"

    @property
    def state_size(self) -> int:
        """The size of the recurrent state: the LSTM's last output and its cell, end to end."""
        return 2 * (self.lstm or 0)

    @property
    def shapes(self) -> Shapes:
        """The shape of each weight, in their order in the flat vector."""
        shapes = dict(self.network.shapes) if self.network else {}

        def add(name: str, *shape: int) -> None:
            shapes[f"{name}.weight"] = shape
            if self.bias:
                shapes[f"{name}.bias"] = shape[:1]

        for index, each in enumerate(self.convolutions):
            inputs = self.image_shapes[index][2]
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
        """Views into `parameters`, by their names in a checkpoint."""
        return split(parameters, self.shapes)

    def layers(self, parameters: Vector) -> list[Layer]:
        """Views into `parameters` for the hidden layers and the head."""
        weights = self.tensors(parameters)
        return [
            Layer(weights[f"layers.{index}.weight"], weights.get(f"layers.{index}.bias"))
            for index in range(len(self.hidden) + 1)
        ]

    def initial_parameters(self, rng: np.random.Generator) -> Vector:
        """Draw evolution's first MLP: rows of unit length, and actions near zero.

        A linear policy starts at zero.
        """
        parameters = np.zeros(self.parameter_count, np.float32)
        if self.hidden:
            layers = self.layers(parameters)
            for weight, _ in layers:
                rows = rng.standard_normal(weight.shape)
                weight[:] = rows / np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
            layers[-1].weight[:] *= 0.01
        return parameters


def split(vector: Array, shapes: Shapes) -> dict[str, Array]:
    """Cut `vector` into consecutive views of these shapes."""
    weights, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        weights[name], start = vector[start:stop].reshape(shape), stop
    return weights


class ArrayBackend(NamedTuple):
    """The operations that differ between NumPy and JAX."""

    xp: Any
    dot: Callable[[Array, Array], Array]
    """Multiplies rows by a weight of shape (outputs, inputs)."""
    convolve: Callable[[Array, Array, int], Array]
    """Takes images with their channels last, a weight, and a stride."""
    apply: Callable[[OwnNetwork, Weights, Array], Array]
    """Runs the user's own network."""


class Layers:
    """The forward pass for a batch of rows. `outputs` is all of it after `normalise`.

    Learners call its parts one by one, to scan the LSTM over time and to add a value head.
    """

    def __init__(self, architecture: Architecture, backend: ArrayBackend) -> None:
        self._architecture = architecture
        self._xp, self._dot, self._convolve, self._apply = backend
        self._activate = _activation(architecture.activation, backend.xp)
        self._hidden = [f"layers.{index}" for index in range(len(architecture.hidden))]

    def normalise(self, observations: Array, mean: Array, scale: Array) -> Array:
        x, clip = (observations - mean) * scale, self._architecture.observation_clip
        return x if clip is None else self._xp.minimum(self._xp.maximum(x, -clip), clip)

    def outputs(self, weights: Weights, x: Array, state: Array) -> tuple[Array, Array]:
        """Map normalised observations and the recurrent state to the outputs and the next state."""
        x = self.features(weights, x)
        if self._architecture.lstm:
            x, state = self.lstm_step(weights, x, state)
        return self.dense(weights, self._architecture.head, x), state

    def features(self, weights: Weights, x: Array) -> Array:
        """Run all that comes between the normaliser and the LSTM."""
        architecture = self._architecture
        if architecture.network:
            shape = architecture.observations.shape
            if math.prod(shape) == x.shape[1]:
                x = x.reshape(len(x), *shape or [1])
            x = self._apply(architecture.network, weights, x).reshape(len(x), -1)
        if architecture.convolutions:
            x = self._convolutions(weights, x)
        for name in self._hidden:
            x = self._activate(self.dense(weights, name, x))
        return x

    def lstm_step(self, weights: Weights, x: Array, state: Array) -> tuple[Array, Array]:
        """Run the LSTM for one step, and return its output and its next state."""
        xp, size = self._xp, state.shape[1] // 2
        gates = self.dense(weights, "lstm", xp.concatenate([x, state[:, :size]], axis=1))
        # A sigmoid by way of tanh, which cannot overflow.
        opened = 0.5 + 0.5 * xp.tanh(0.5 * gates[:, : 3 * size])
        write, keep, read = (opened[:, index * size : (index + 1) * size] for index in range(3))
        cell = keep * state[:, size:] + write * xp.tanh(gates[:, 3 * size :])
        output = read * xp.tanh(cell)
        return output, xp.concatenate([output, cell], axis=1)

    def dense(self, weights: Weights, name: str, x: Array) -> Array:
        x = self._dot(x, weights[f"{name}.weight"])
        return x + weights[f"{name}.bias"] if self._architecture.bias else x

    def _convolutions(self, weights: Weights, x: Array) -> Array:
        height, width, channels = self._architecture.image_shapes[0]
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


def _convolve(images: Array, weight: Array, stride: int) -> Array:
    """Convolve by one matrix product for each image, of all its patches and the kernels."""
    channels, kernel = weight.shape[:2]
    windows = sliding_window_view(np.ascontiguousarray(images), (kernel, kernel), axis=(1, 2))
    patches = windows[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3)
    count, height, width = patches.shape[:3]
    products = patches.reshape(count, height * width, -1) @ weight.reshape(channels, -1).T
    return products.reshape(count, height, width, channels)


def _dot_by_rows(x: Array, weight: Array) -> Array:
    return np.matmul(weight, x[..., None])[..., 0]


NUMPY = ArrayBackend(np, lambda x, weight: x.dot(weight.T), _convolve, OwnNetwork.apply_by_rows)
BY_ROWS = NUMPY._replace(dot=_dot_by_rows)
"""NumPy, with a row's outputs independent of the rest of its batch. Wide layers are slower."""
