"""A policy's architecture, and its forward pass, which is written once for NumPy and JAX.

    observation -> normaliser -> own network or convolutions -> hidden layers -> LSTM -> outputs

Each image in a Dict has its own convolutions, whose features take its place in the row. An action
mask goes past all the layers, and is applied to the outputs.

The parameters are one flat vector, and *weights* are views into it by name. The layers are written
by hand because a library of them would put JAX into every worker, which would then start a second
later and take several times the memory. mlp.py has a faster forward pass for the plainest
architectures, and tests hold it equal to this one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view

from roving import UsageError
from roving.rl._math.arrays import Array, Vector
from roving.rl._policy import masks
from roving.rl._policy.flat import unpacked
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.spaces import (
    Actions,
    BoxObservations,
    Composite,
    Masked,
    Observations,
    SquashedActions,
    images_in,
    leaves,
    seen,
)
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


# For an image that is too small for the convolutions of one beside it. Checkpoints rely on this.
_SMALL_IMAGE_CONVOLUTIONS = (Convolution(16, 3, 1),)


class ImageLayers(NamedTuple):
    """One image of an observation, and the convolutions that it goes through."""

    prefix: str
    """The start of its weights' names."""
    span: slice
    """Its place in the flat row."""
    shape: tuple[int, ...]
    convolutions: tuple[Convolution, ...]

    @property
    def channels_first(self) -> bool:
        """Whether its channels come first. They are the smaller end of its shape."""
        return len(self.shape) == 3 and self.shape[0] < self.shape[2]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The (height, width, channels) before the convolutions, and after each."""
        shape = self.shape
        sizes = [(*shape[1:], shape[0]) if self.channels_first else (*shape, 1)[:3]]
        for each in self.convolutions:
            sides = [(side - each.kernel) // each.stride + 1 for side in sizes[-1][:2]]
            sizes.append((*sides, each.channels))
        return sizes

    @property
    def fits(self) -> bool:
        """Whether it is large enough for its convolutions."""
        return min(map(min, self.shapes)) >= 1

    def name(self, index: int) -> str:
        return f"{self.prefix}convolutions.{index}"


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

    @classmethod
    def linear(
        cls, observations: Observations, actions: Actions, bias: bool = True
    ) -> "Architecture":
        """The architecture with no hidden layer, for code that needs little but the spaces."""
        return cls(
            observations=observations,
            actions=actions,
            hidden=(),
            activation="tanh",
            observation_clip=None,
            bias=bias,
        )

    def with_network(self, source: object) -> "Architecture":
        """A copy in which the user's own network, if there is one, is the object `source`."""
        return replace(self, network=replace(self.network, source=source)) if self.network else self

    @property
    def is_mlp(self) -> bool:
        """Whether it has dense layers only. A linear policy is an MLP with no hidden layer."""
        return not (self.convolutions or self.lstm or self.network)

    @property
    def images(self) -> list[ImageLayers]:
        """What the convolutions apply to: the images, or with none each Box that is a grid."""
        space = self.observations
        if not self.convolutions:
            return []
        boxes = [
            (leaf, span)
            for leaf, span in leaves(space)
            if isinstance(leaf, BoxObservations) and len(leaf.shape) in (2, 3)
        ]
        grids: Sequence[tuple[BoxObservations, slice]] = images_in(space)
        has_parts = isinstance(seen(space), Composite)
        images = [
            ImageLayers(f"images.{n}." if has_parts else "", span, leaf.shape, self.convolutions)
            for n, (leaf, span) in enumerate(grids or boxes)
        ]
        if not any(image.fits for image in images):
            return images
        small = _SMALL_IMAGE_CONVOLUTIONS
        return [image if image.fits else image._replace(convolutions=small) for image in images]

    @property
    def output_size(self) -> int:
        return self.actions.size * (2 if isinstance(self.actions, SquashedActions) else 1)

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each vector, from the one that the hidden layers take to the outputs."""
        first = self.network.features if self.network else seen(self.observations).size
        first += sum(math.prod(each.shapes[-1]) - math.prod(each.shape) for each in self.images)
        return (first, *self.hidden, *filter(None, [self.lstm]), self.output_size)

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

        for image in self.images:
            for index, each in enumerate(image.convolutions):
                inputs = image.shapes[index][2]
                add(image.name(index), each.channels, each.kernel, each.kernel, inputs)
        widths = self.widths[: len(self.hidden) + 1]
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            add(f"layers.{index}", outputs, inputs)
        if self.lstm:
            add("lstm", 4 * self.lstm, widths[-1] + self.lstm)
        add(self.head, self.output_size, self.widths[-2])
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
        self._space, self._images = architecture.observations, architecture.images
        self._seen = seen(self._space)
        self._has_parts = isinstance(self._seen, Composite)
        self._is_masked = isinstance(self._space, Masked)

    def normalise(self, observations: Array, mean: Array, scale: Array) -> Array:
        """Normalise flat rows, which may be packed. Their masks stay as they are."""
        rows = unpacked(self._space, observations) if self._has_parts else observations
        x, clip = (rows - mean) * scale, self._architecture.observation_clip
        x = x if clip is None else self._xp.minimum(self._xp.maximum(x, -clip), clip)
        if not self._is_masked:
            return x
        size = self._seen.size
        return self._xp.concatenate([x[..., :size], rows[..., size:]], axis=-1)

    def outputs(self, weights: Weights, x: Array, state: Array) -> tuple[Array, Array]:
        """Map normalised observations and the recurrent state to the outputs and the next state."""
        features = self.features(weights, x)
        if self._architecture.lstm:
            features, state = self.lstm_step(weights, features, state)
        return self.head(weights, features, x), state

    def head(self, weights: Weights, features: Array, x: Array) -> Array:
        """Compute the outputs, and apply the masks of the normalised observations `x`."""
        outputs = self.dense(weights, self._architecture.head, features)
        return masks.apply(self._space, x, outputs, self._xp)

    def features(self, weights: Weights, x: Array) -> Array:
        """Run all that comes between the normaliser and the LSTM."""
        architecture = self._architecture
        if self._is_masked:
            x = x[:, : self._seen.size]
        if architecture.network:
            shape = self._seen.shape
            if math.prod(shape) == x.shape[1]:
                x = x.reshape(len(x), *shape or [1])
            x = self._apply(architecture.network, weights, x).reshape(len(x), -1)
        if self._images:
            x = self._with_image_features(weights, x)
        return self._through_hidden(weights, x)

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

    def _through_hidden(self, weights: Weights, x: Array) -> Array:
        """Run the hidden layers. A learner overrides this, to choose its own layout."""
        for name in self._hidden:
            x = self._activate(self.dense(weights, name, x))
        return x

    def _with_image_features(self, weights: Weights, x: Array) -> Array:
        parts, start = [], 0
        for image in self._images:
            parts += [x[:, start : image.span.start], self._convolutions(weights, image, x)]
            start = image.span.stop
        parts = [part for part in (*parts, x[:, start:]) if part.shape[1]]
        return parts[0] if len(parts) == 1 else self._xp.concatenate(parts, axis=1)

    def _convolutions(self, weights: Weights, image: ImageLayers, rows: Array) -> Array:
        x, (height, width, channels) = rows[:, image.span], image.shapes[0]
        if image.channels_first:
            x = self._xp.moveaxis(x.reshape(-1, channels, height, width), 1, 3)
        x = x.reshape(-1, height, width, channels)
        for index, each in enumerate(image.convolutions):
            x = self._convolve(x, weights[f"{image.name(index)}.weight"], each.stride)
            x = self._activate(x + weights[f"{image.name(index)}.bias"])
        return x.reshape(x.shape[0], -1)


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
