"""A faster forward pass for MLPs, which evolution spends much of its time in.

It is only an optimisation of `layers.Layers`, and tests hold the two equal. Between two steps of a
simulator the caches are cold, and each NumPy call costs a few percent of a MuJoCo step whatever its
size. So there are as few calls as possible, and they write into buffers that are made once. The
buffers are aligned because some BLAS libraries sum in an order that depends on the address.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from roving.rl._math.arrays import Vector
from roving.rl._policy import masks
from roving.rl._policy.flat import Decoder, encode
from roving.rl._policy.layers import LRELU_SLOPE, Architecture
from roving.rl._policy.spaces import Masked, is_plain_box, seen
from roving.rl._settings import Activation

# With a mean this many deviations from zero, subtracting it late would lose float32's digits.
_FOLDING_LIMIT = 1000

Act = Callable[[Any, int], Any]
"""Gives the action for a raw observation, which it first writes, flat, into the numbered row."""


class _BufferedLayer(NamedTuple):
    weight: Vector
    bias: Vector | None
    activate: Callable[[Vector, Vector], object] | None
    output: Vector


class FastMlp:
    """One MLP, run on one observation at a time. `load` its numbers, then call `forward`.

    `observations` has `rows` rows, so that a caller can check and sum up many of them at once.
    """

    def __init__(self, architecture: Architecture, rows: int = 1) -> None:
        self._space = space = architecture.observations
        self._is_masked = isinstance(space, Masked)
        self._inputs = size = seen(space).size

        # Each row is an observation and then a 1, which a folded first layer has its bias for.
        padded = _aligned(rows, space.size + 1)
        padded[:, -1] = 1
        self.observations = padded[:, :-1]
        self._rows = list(padded)
        self._boxes: list[Vector] = []
        if is_plain_box(space):
            self._boxes = [row.reshape(space.shape) for row in self.observations]

        self._mean, self._scale, self._normalised = _aligned(3, size)
        self._clip = None
        if (clip := architecture.observation_clip) is not None:
            self._clip = np.full(size, -clip, np.float32), np.full(size, clip, np.float32)

        (self._parameters,) = _aligned(1, architecture.parameter_count)
        layers = architecture.layers(self._parameters)
        activation = _ACTIVATIONS[architecture.activation]
        activations: list[Any] = [activation] * len(architecture.hidden) + [None]
        self._plain = [
            _BufferedLayer(weight, bias, activate, _aligned(1, len(weight))[0])
            for (weight, bias), activate in zip(layers, activations, strict=True)
        ]
        self._first = layers[0]
        # The weights of a mask's numbers stay at zero.
        outputs, width = len(self._first.weight), padded.shape[1]
        self._folded_weight = _aligned(1, outputs * width).reshape(outputs, width)
        self._folded = [self._plain[0]._replace(weight=self._folded_weight, bias=None)]
        self._folded += self._plain[1:]
        self.layers = self._plain

    @property
    def is_folded(self) -> bool:
        """Whether the first layer normalises, and so takes a raw observation and then a 1."""
        return self.layers is self._folded

    def load(
        self,
        parameters: Vector,
        mean: Vector,
        scale: Vector,
        direction: Vector | None = None,
        distance: float = 0.0,
    ) -> None:
        """Take on a policy's numbers, with its parameters moved by `distance * direction`."""
        if direction is None:
            self._parameters[:] = parameters
        else:
            np.multiply(direction, np.float32(distance), self._parameters)
            self._parameters += parameters
        mean, scale = mean[: self._inputs], scale[: self._inputs]
        self._mean[:], self._scale[:] = mean, scale
        self.layers = self._plain
        if self._clip is None and np.abs(mean * scale).max() < _FOLDING_LIMIT:
            # Normalising is affine, so the first layer can do it at no cost.
            weight, bias = self._first
            scaled = np.multiply(weight, scale, self._folded_weight[:, : self._inputs])
            shift = (scaled * mean).sum(axis=1)
            self._folded_weight[:, -1] = -shift if bias is None else bias - shift
            self.layers = self._folded

    def acting(self, to_action: Decoder) -> Act:
        """A function from an observation to its action, which is good until the next `load`."""
        space, flat, forward = self._space, self.observations, self.forward
        boxes, rows = self._boxes, self._rows
        weigh, output = self.layers[0].weight.dot, self.layers[0].output

        def linear(observation: Any, row: int) -> Any:
            boxes[row][...] = observation
            return to_action(weigh(rows[row], output))

        def general(observation: Any, row: int) -> Any:
            if boxes:
                boxes[row][...] = observation
            else:
                encode(space, observation, flat[row])
            return to_action(forward(row))

        return linear if boxes and self.is_folded and len(self.layers) == 1 else general

    def normalise(self, observations: Vector, out: Vector) -> Vector:
        np.subtract(observations, self._mean, out)
        np.multiply(out, self._scale, out)
        if self._clip is not None:
            np.maximum(out, self._clip[0], out=out)
            np.minimum(out, self._clip[1], out=out)
        return out

    def forward(self, row: int) -> Vector:
        """The outputs for `observations[row]`, in a buffer that the next call overwrites."""
        if self.layers is self._folded:
            x: Vector = self._rows[row]
        else:
            x = self.normalise(self.observations[row, : self._inputs], self._normalised)
        for weight, bias, activate, output in self.layers:
            x = weight.dot(x, output)
            if bias is not None:
                np.add(x, bias, x)
            if activate is not None:
                activate(x, x)
        if self._is_masked:
            x = masks.apply(self._space, self.observations[row], x)
        return x


class StackedMlps:
    """Several MLPs that share the normaliser of `source`, each with one row of `observations`.

    A stacked product makes the same BLAS call for each as a `FastMlp` makes, so an MLP's outputs
    do not depend on which others are beside it. They are for MuJoCo, and take no masks.
    """

    def __init__(self, source: FastMlp, count: int) -> None:
        self._source = source
        size = source.observations.shape[1]
        self._rows = _aligned(count, size + 1)
        self._rows[:, size] = 1
        self.observations = self._rows[:, :size]
        self._normalised = _aligned(count, size)
        self._weights = [
            _aligned(count, layer.weight.size).reshape(count, *layer.weight.shape)
            for layer in source.layers
        ]
        self._biases = [_aligned(count, len(layer.weight)) for layer in source.layers]
        self._outputs = [_aligned(count, len(layer.weight)) for layer in source.layers]
        self.is_folded = source.is_folded

    def copy_to(self, index: int) -> None:
        """Give one MLP the parameters that `source` now has."""
        for layer, weights, biases in zip(
            self._source.layers, self._weights, self._biases, strict=True
        ):
            weights[index] = layer.weight
            if layer.bias is not None:
                biases[index] = layer.bias

    def forward(self, which: int | slice) -> Callable[[], Vector]:
        """A function that gives the outputs for `observations[which]`."""
        observations, normalised = self.observations[which], self._normalised[which]
        normalise = None if self.is_folded else self._source.normalise
        x = self._rows[which] if self.is_folded else normalised
        layers = []
        for index, (_, bias, activate, _) in enumerate(self._source.layers):
            output = self._outputs[index][which]
            weights = self._weights[index][which]
            product = partial(np.matmul, weights, x[..., None], output[..., None])
            if isinstance(which, int):
                product = partial(weights.dot, x, output)
            biases = None if bias is None else self._biases[index][which]
            layers.append((product, biases, activate, output))
            x = output

        def run() -> Vector:
            if normalise:
                normalise(observations, normalised)
            for product, biases, activate, output in layers:
                product()
                if biases is not None:
                    np.add(output, biases, output)
                if activate is not None:
                    activate(output, output)
            return x

        return run


_ACTIVATIONS: dict[Activation, Callable[[Vector, Vector], object]] = {
    "tanh": np.tanh,
    "relu": lambda x, out: np.maximum(x, 0, out=out),
    "lrelu": lambda x, out: np.maximum(x, LRELU_SLOPE * x, out=out),
    "elu": lambda x, out: np.add(np.expm1(np.minimum(x, 0)), np.maximum(x, 0), out),
}


def _aligned(rows: int, size: int) -> Vector:
    """Zeros, with each row starting on a cache line of 16 floats."""
    stride = size + -size % 16
    memory = np.zeros(rows * stride + 16, np.float32)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + rows * stride].reshape(rows, stride)[:, :size]
