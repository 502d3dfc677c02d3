"""A linear or MLP policy as a flat vector of parameters, and its forward pass in NumPy."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Activation = Literal["tanh", "relu"]

STOCHASTIC_ACTION_STD = 0.01
# With a mean this many deviations from zero, subtracting it late would lose float32's digits.
_FOLDING_LIMIT = 1000


class Discrete(msgspec.Struct, frozen=True, tag="discrete"):
    size: int
    start: int = 0


class BoxObservations(msgspec.Struct, frozen=True, tag="box"):
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class BoxActions(msgspec.Struct, frozen=True, tag="box"):
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layer(NamedTuple):
    weight: Vector  # (outputs, inputs)
    bias: Vector | None


class Architecture(msgspec.Struct, frozen=True, kw_only=True, tag="mlp"):
    """All that a policy is, apart from its numbers. It is stored in every checkpoint."""

    observations: BoxObservations | Discrete
    actions: BoxActions | Discrete
    hidden: tuple[int, ...]
    activation: Activation
    bias: bool
    observation_clip: float | None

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
        self._to_action = _decoder(architecture.actions)

        # Each row is an observation and then a 1, which a folded first layer has its bias for.
        rows = _aligned(slots, size + 1)
        rows[:, size] = 1
        self.seen = rows[:, :size]
        self._rows = list(rows)
        self._slots = [row.reshape(getattr(observations, "shape", size)) for row in self.seen]

        self._mean, self._scale, self._normalised = _aligned(3, size)
        self._clip = None
        if (clip := architecture.observation_clip) is not None:
            self._clip = np.full(size, -clip, np.float32), np.full(size, clip, np.float32)

        (self._parameters,) = _aligned(1, architecture.parameter_count)
        layers = architecture.layers(self._parameters)
        activation = {"tanh": np.tanh, "relu": _relu}[architecture.activation]
        activations: list[Any] = [activation] * len(architecture.hidden) + [None]
        self._plain = [
            (weight.dot, bias, activate, _aligned(1, len(weight))[0])
            for (weight, bias), activate in zip(layers, activations, strict=True)
        ]
        self._first = layers[0]
        outputs = len(self._first.weight)
        self._folded_weight = _aligned(1, outputs * (size + 1)).reshape(outputs, size + 1)
        self._folded = [(self._folded_weight.dot, None, *self._plain[0][2:]), *self._plain[1:]]
        self._layers: list[Any] = self._plain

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
        self._layers = self._plain
        if self._clip is None and np.abs(mean * scale).max() < _FOLDING_LIMIT:
            # Normalising is affine, so the first layer can do it at no cost.
            weight, bias = self._first
            scaled = np.multiply(weight, scale, self._folded_weight[:, :-1])
            shift = (scaled * mean).sum(axis=1)
            self._folded_weight[:, -1] = -shift if bias is None else bias - shift
            self._layers = self._folded

    def see(self, observation: Any, slot: int = 0) -> None:
        """Put `observation`, flat or one-hot, into `seen[slot]`."""
        if type(self._observations) is not Discrete:
            self._slots[slot][...] = observation
            return
        index = int(observation) - self._observations.start
        if not 0 <= index < self._observations.size:
            raise ValueError(f"observation {observation} is outside {self._observations}")
        self._slots[slot].fill(0)
        self._slots[slot][index] = 1

    def act(self, slot: int = 0, rng: np.random.Generator | None = None) -> Any:
        """The action for `seen[slot]`: the best one, or with `rng` a sample."""
        x = self._rows[slot] if self._layers is self._folded else self._normalise(slot)
        for weigh, bias, activate, output in self._layers:
            weigh(x, output)
            x = output
            if bias is not None:
                np.add(x, bias, x)
            if activate is not None:
                activate(x, x)
        if rng is not None:
            if isinstance(self._actions, Discrete):
                # The largest of outputs plus Gumbel noise is a sample from their softmax.
                x += rng.gumbel(size=x.size)
            else:
                x += rng.normal(scale=STOCHASTIC_ACTION_STD, size=x.size)
        return self._to_action(x)

    def see_and_act(self, rng: np.random.Generator | None) -> Callable[[Any, int], Any]:
        """Both as one function of an observation and a slot, good until the next `load`."""
        slots, rows, to_action = self._slots, self._rows, self._to_action
        weigh, _, activate, output = self._layers[0]

        def linear(observation: Any, slot: int) -> Any:
            slots[slot][...] = observation
            return to_action(weigh(rows[slot], output))

        def general(observation: Any, slot: int) -> Any:
            self.see(observation, slot)
            return self.act(slot, rng)

        one_product = self._layers is self._folded and activate is None and rng is None
        return linear if one_product and type(self._observations) is not Discrete else general

    def _normalise(self, slot: int) -> Vector:
        x: Vector = self._normalised
        np.subtract(self.seen[slot], self._mean, x)
        np.multiply(x, self._scale, x)
        if self._clip is not None:
            np.maximum(x, self._clip[0], out=x)
            np.minimum(x, self._clip[1], out=x)
        return x


def _decoder(actions: BoxActions | Discrete) -> Callable[[Vector], Any]:
    """From outputs to a new member of the action space; fmax makes one even of NaN."""
    if isinstance(actions, Discrete):
        start = actions.start
        return lambda outputs: start + int(outputs.argmax())
    shape, dtype, fmin, fmax = actions.shape, np.dtype(actions.dtype), np.fmin, np.fmax
    if dtype == np.float32 and len(shape) == 1:
        low, high = np.array(actions.low, dtype), np.array(actions.high, dtype)
        return lambda outputs: fmin(fmax(outputs, low), high)
    low, high = np.array(actions.low), np.array(actions.high)

    def to_any_box(outputs: Vector) -> Any:
        values = outputs if dtype.kind == "f" else np.rint(outputs)
        return fmin(fmax(values, low), high).astype(dtype).reshape(shape)

    return to_any_box


def _relu(x: Vector, out: Vector) -> None:
    np.maximum(x, 0, out=out)


def _aligned(rows: int, size: int) -> Vector:
    """Zeros, with each row starting on a cache line of 16 floats."""
    stride = size + -size % 16
    memory = np.zeros(rows * stride + 16, np.float32)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + rows * stride].reshape(rows, stride)[:, :size]
