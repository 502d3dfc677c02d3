"""Observation and action spaces as a checkpoint stores them, and their form as flat vectors.

`size` is the number of a network's inputs or outputs that a space takes. None of this needs
Gymnasium, so a trained policy runs without it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Decoder = Callable[[Vector], Any]


class _Shaped(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Discrete(msgspec.Struct, frozen=True, tag="discrete"):
    size: int
    start: int = 0
    shape: ClassVar[tuple[int, ...]] = ()


class MultiDiscrete(_Shaped, frozen=True, tag="multi_discrete"):
    dtype: str
    parts: tuple[Discrete, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


class MultiBinary(_Shaped, frozen=True, tag="multi_binary"):
    """As observations, these are just numbers in a box."""


class BoxObservations(_Shaped, frozen=True, tag="box"):
    pass


class ShiftedObservations(BoxObservations, frozen=True, tag="shifted_box"):
    """`origin` is subtracted in float64, before the numbers are rounded to float32."""

    origin: tuple[float, ...]


class Composite(msgspec.Struct, frozen=True, tag="composite"):
    """A Dict, or a Tuple, whose keys are its indices."""

    keys: tuple[str | int, ...]
    parts: "tuple[Observations, ...]"
    shape: ClassVar[tuple[int, ...]] = ()

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


class BoxActions(_Shaped, frozen=True, tag="box"):
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    def centre_and_scale(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """An action is `centre + scale * outputs`, within the bounds."""
        return np.zeros(self.size), np.ones(self.size)

    def as_outputs(self, action: NDArray[Any]) -> Vector:
        """The outputs that stand for a flat action, or for rows of them."""
        centre, scale = self.centre_and_scale()
        outputs: Vector = ((action - centre) / scale).astype(np.float32)
        return outputs


class ScaledActions(BoxActions, frozen=True, tag="scaled_box"):
    centre: tuple[float, ...]
    scale: tuple[float, ...]

    def centre_and_scale(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return np.array(self.centre), np.array(self.scale)


class BinnedActions(msgspec.Struct, frozen=True, tag="binned"):
    """Each number of a box is chosen among `bins`, where -1 and 1 stand for its bounds."""

    box: BoxActions | ScaledActions
    bins: tuple[float, ...]

    @property
    def size(self) -> int:
        return self.box.size * len(self.bins)

    def values(self) -> Vector:
        """The box's outputs for each bin, of shape (box.size, bins)."""
        low, high = np.array(self.box.low), np.array(self.box.high)
        return self.box.as_outputs(low + (np.array(self.bins)[:, None] + 1) / 2 * (high - low)).T


Observations = BoxObservations | ShiftedObservations | Discrete | MultiDiscrete | Composite
Actions = BoxActions | ScaledActions | BinnedActions | Discrete | MultiDiscrete | MultiBinary


def encode(space: Observations, observation: Any, out: Vector) -> None:
    """Write `observation` into `out`: boxes flat, choices one-hot, and parts end to end."""
    match space:
        case ShiftedObservations():
            out[:] = np.asarray(observation, np.float64).reshape(space.size) - space.origin
        case BoxObservations():
            out[:] = np.asarray(observation).reshape(space.size)
        case Discrete():
            index = int(observation) - space.start
            if not 0 <= index < space.size:
                raise ValueError(f"observation {observation} is outside {space}")
            out.fill(0)
            out[index] = 1
        case MultiDiscrete():
            choices = np.asarray(observation).reshape(len(space.parts))
            for (part, span), choice in zip(spans(space), choices, strict=True):
                encode(part, choice, out[span])
        case Composite():
            for (part, span), key in zip(spans(space), space.keys, strict=True):
                try:
                    value = observation[key]
                except (LookupError, TypeError):
                    raise ValueError(f"the observation has no part {key!r}") from None
                encode(part, value, out[span])


def is_plain_box(space: Observations) -> bool:
    """Whether an observation can be copied into its row, which is quicker than `encode`."""
    return type(space) is BoxObservations


def spans(space: MultiDiscrete | Composite) -> Iterator[tuple[Observations, slice]]:
    """Each part, and its place in the flat vector."""
    start = 0
    for part in space.parts:
        yield part, slice(start, start := start + part.size)


def decoder(space: Actions) -> Decoder:
    """From a network's outputs to the best action, which is a new member of the space."""
    match space:
        case Discrete(start=start):
            return lambda outputs: start + int(outputs.argmax())
        case MultiDiscrete(shape=shape, dtype=dtype):
            parts = [(decoder(space.parts[i]), span) for i, (_, span) in enumerate(spans(space))]
            return lambda outputs: np.array(
                [choose(outputs[span]) for choose, span in parts], dtype
            ).reshape(shape)
        case MultiBinary(shape=shape):
            return lambda outputs: (outputs > 0).astype(np.int8).reshape(shape)
        case BinnedActions():
            choose, to_box = bin_chooser(space), decoder(space.box)
            return lambda outputs: to_box(choose(outputs))
        case BoxActions():
            return _box_decoder(space)


def sampler(space: Actions, rng: np.random.Generator, std: float | Vector) -> Decoder:
    """Like `decoder`, with Gaussian noise of `std` on outputs, and choices drawn by their odds."""
    if isinstance(space, BinnedActions):
        choose, to_box = bin_chooser(space), sampler(space.box, rng, std)
        return lambda outputs: to_box(choose(outputs))
    decode, size = decoder(space), space.size
    if isinstance(space, BoxActions):
        return lambda outputs: decode(np.add(outputs, rng.normal(0, std, size), outputs))
    # The best of the outputs plus this noise is a sample from their sigmoid or softmax.
    draw = rng.logistic if isinstance(space, MultiBinary) else rng.gumbel
    return lambda outputs: decode(np.add(outputs, draw(size=size), outputs))


def output_std(space: Actions, std: float) -> float | Vector:
    """From a deviation in the units of the actions, to one of the outputs."""
    box = space.box if isinstance(space, BinnedActions) else space
    return (std / np.array(box.scale)).astype(np.float32) if isinstance(box, ScaledActions) else std


def bin_chooser(space: BinnedActions) -> Callable[[Vector], Vector]:
    """From outputs, or rows of them, to the value of each number's best bin."""
    values, numbers = space.values(), np.arange(space.box.size)
    return lambda outputs: values[
        numbers, outputs.reshape(*outputs.shape[:-1], *values.shape).argmax(axis=-1)
    ]


def _box_decoder(space: BoxActions) -> Decoder:
    """It takes rows of outputs too. fmax makes a member of the box even of NaN."""
    shape, dtype, fmin, fmax = space.shape, np.dtype(space.dtype), np.fmin, np.fmax
    is_scaled, (centre, scale) = isinstance(space, ScaledActions), space.centre_and_scale()
    if dtype == np.float32 and len(shape) == 1 and not is_scaled:
        low, high = np.array(space.low, dtype), np.array(space.high, dtype)
        return lambda outputs: fmin(fmax(outputs, low), high)
    low, high = np.array(space.low), np.array(space.high)

    def to_any_box(outputs: Vector) -> Any:
        values = centre + scale * outputs if is_scaled else outputs
        values = values if dtype.kind == "f" else np.rint(values)
        return fmin(fmax(values, low), high).astype(dtype).reshape((*outputs.shape[:-1], *shape))

    return to_any_box
