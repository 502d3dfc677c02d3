"""A linear or MLP policy as a flat vector of parameters, and its forward pass in NumPy."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from roving.rl._policy.spaces import (
    Actions,
    Observations,
    Vector,
    decoder,
    encode,
    is_plain_box,
    sampler,
)
from roving.rl._settings import Activation

LRELU_SLOPE = 0.2
# With a mean this many deviations from zero, subtracting it late would lose float32's digits.
_FOLDING_LIMIT = 1000


class Layer(NamedTuple):
    weight: Vector  # (outputs, inputs)
    bias: Vector | None


class Stage(NamedTuple):
    """A layer as a `Network` runs it."""

    weight: Vector
    bias: Vector | None
    activate: Callable[[Vector, Vector], object] | None
    output: Vector


class Architecture(msgspec.Struct, frozen=True, kw_only=True, tag="mlp"):
    """All that a policy is, apart from its numbers. It is stored in every checkpoint."""

    observations: Observations
    actions: Actions
    hidden: tuple[int, ...]
    activation: Activation
    bias: bool
    observation_clip: float | None

    # What only a `DeepArchitecture` can have.
    network: ClassVar[None] = None
    convolutions: ClassVar[tuple[()]] = ()
    lstm: ClassVar[None] = None
    memory_size: ClassVar[int] = 0

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.observations.size, *self.hidden, self.actions.size)

    @property
    def parameter_count(self) -> int:
        return sum((inputs + self.bias) * outputs for inputs, outputs in pairwise(self.widths))

    def layers(self, parameters: Vector) -> list[Layer]:
        """Views into `parameters`."""
        layers = []
        for inputs, outputs in pairwise(self.widths):
            weight, parameters = np.split(parameters, [outputs * inputs])
            bias = None
            if self.bias:
                bias, parameters = np.split(parameters, [outputs])
            layers.append(Layer(weight.reshape(outputs, inputs), bias))
        return layers

    def tensors(self, parameters: Vector) -> dict[str, Vector]:
        """Views into `parameters`, by their names in a checkpoint."""
        return {
            f"layers.{index}.{part}": view
            for index, layer in enumerate(self.layers(parameters))
            for part, view in layer._asdict().items()
            if view is not None
        }

    def initial_parameters(self, rng: np.random.Generator) -> Vector:
        """Zero for a linear policy. An MLP gets rows of unit length, and actions near zero."""
        parameters = np.zeros(self.parameter_count, np.float32)
        if self.hidden:
            layers = self.layers(parameters)
            for weight, _ in layers:
                rows = rng.standard_normal(weight.shape)
                weight[:] = rows / np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
            layers[-1].weight[:] *= 0.01
        return parameters


class Network:
    """The forward pass, in buffers that it owns: `load` a policy, then `see` and `act` in turn.

    Between two steps of a simulator the caches are cold, and each NumPy call costs a few percent
    of a MuJoCo step whatever its size. So there are as few as possible. The buffers are aligned
    because some BLAS libraries sum in an order that depends on the address.
    """

    def __init__(self, architecture: Architecture, slots: int = 1) -> None:
        observations, size = architecture.observations, architecture.observations.size
        self._observations = observations
        self._actions = architecture.actions
        self._to_action = decoder(architecture.actions)

        # Each row is an observation and then a 1, which a folded first layer has its bias for.
        rows = aligned(slots, size + 1)
        rows[:, size] = 1
        self.seen = rows[:, :size]
        self._rows = list(rows)
        self._boxes = None
        if is_plain_box(observations):
            self._boxes = [row.reshape(observations.shape) for row in self.seen]

        self._mean, self._scale, self._normalised = aligned(3, size)
        self._clip = None
        if (clip := architecture.observation_clip) is not None:
            self._clip = np.full(size, -clip, np.float32), np.full(size, clip, np.float32)

        (self._parameters,) = aligned(1, architecture.parameter_count)
        layers = architecture.layers(self._parameters)
        activation = _ACTIVATIONS[architecture.activation]
        activations: list[Any] = [activation] * len(architecture.hidden) + [None]
        self._plain = [
            Stage(weight, bias, activate, aligned(1, len(weight))[0])
            for (weight, bias), activate in zip(layers, activations, strict=True)
        ]
        self._first = layers[0]
        outputs = len(self._first.weight)
        self._folded_weight = aligned(1, outputs * (size + 1)).reshape(outputs, size + 1)
        self._folded = [self._plain[0]._replace(weight=self._folded_weight, bias=None)]
        self._folded += self._plain[1:]
        self.stages = self._plain

    @property
    def is_folded(self) -> bool:
        """Whether the first stage normalises, and so takes a raw observation and then a 1."""
        return self.stages is self._folded

    def load(
        self,
        parameters: Vector,
        mean: Vector,
        scale: Vector,
        direction: Vector | None = None,
        distance: float = 0.0,
    ) -> None:
        """Take on a policy, with its parameters moved by `distance * direction`."""
        if direction is None:
            self._parameters[:] = parameters
        else:
            np.multiply(direction, np.float32(distance), self._parameters)
            self._parameters += parameters
        self._mean[:], self._scale[:] = mean, scale
        self.stages = self._plain
        if self._clip is None and np.abs(mean * scale).max() < _FOLDING_LIMIT:
            # Normalising is affine, so the first layer can do it at no cost.
            weight, bias = self._first
            scaled = np.multiply(weight, scale, self._folded_weight[:, :-1])
            shift = (scaled * mean).sum(axis=1)
            self._folded_weight[:, -1] = -shift if bias is None else bias - shift
            self.stages = self._folded

    def see(self, observation: Any, slot: int = 0) -> None:
        """Put `observation`, flat or one-hot, into `seen[slot]`."""
        if self._boxes:
            self._boxes[slot][...] = observation
        else:
            encode(self._observations, observation, self.seen[slot])

    def act(self) -> Any:
        """The best action for `seen[0]`."""
        return self._to_action(self._forward(0))

    def see_and_act(self, rng: np.random.Generator | None, std: Any) -> Callable[[Any, int], Any]:
        """Both as one function of an observation and a slot, good until the next `load`.

        With `rng`, its actions are samples.
        """
        to_action = sampler(self._actions, rng, std) if rng else self._to_action
        boxes, rows = self._boxes or [], self._rows
        weigh, output = self.stages[0].weight.dot, self.stages[0].output

        def linear(observation: Any, slot: int) -> Any:
            boxes[slot][...] = observation
            return to_action(weigh(rows[slot], output))

        def general(observation: Any, slot: int) -> Any:
            self.see(observation, slot)
            return to_action(self._forward(slot))

        return linear if boxes and self.is_folded and len(self.stages) == 1 else general

    def normalise(self, seen: Vector, out: Vector) -> Vector:
        np.subtract(seen, self._mean, out)
        np.multiply(out, self._scale, out)
        if self._clip is not None:
            np.maximum(out, self._clip[0], out=out)
            np.minimum(out, self._clip[1], out=out)
        return out

    def _forward(self, slot: int) -> Vector:
        folded = self.stages is self._folded
        x: Vector = (
            self._rows[slot] if folded else self.normalise(self.seen[slot], self._normalised)
        )
        for weight, bias, activate, output in self.stages:
            x = weight.dot(x, output)
            if bias is not None:
                np.add(x, bias, x)
            if activate is not None:
                activate(x, x)
        return x


_ACTIVATIONS: dict[Activation, Callable[[Vector, Vector], object]] = {
    "tanh": np.tanh,
    "relu": lambda x, out: np.maximum(x, 0, out=out),
    "lrelu": lambda x, out: np.maximum(x, LRELU_SLOPE * x, out=out),
    "elu": lambda x, out: np.add(np.expm1(np.minimum(x, 0)), np.maximum(x, 0), out),
}


def aligned(rows: int, size: int) -> Vector:
    """Zeros, with each row starting on a cache line of 16 floats."""
    stride = size + -size % 16
    memory = np.zeros(rows * stride + 16, np.float32)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + rows * stride].reshape(rows, stride)[:, :size]
