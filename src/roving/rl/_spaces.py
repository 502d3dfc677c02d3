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


class Composite(msgspec.Struct, frozen=True, tag="composite"):
    """A Dict, or a Tuple, whose keys are its indices."""

    keys: tuple[str | int, ...]
    parts: "tuple[BoxObservations | Discrete | MultiDiscrete | Composite, ...]"
    shape: ClassVar[tuple[int, ...]] = ()

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


class BoxActions(_Shaped, frozen=True, tag="box"):
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]


class BinnedActions(msgspec.Struct, frozen=True, tag="binned"):
    """Each number of a box is chosen among `bins`, where -1 and 1 stand for its bounds."""

    box: BoxActions
    bins: tuple[float, ...]

    @property
    def size(self) -> int:
        return self.box.size * len(self.bins)

    def values(self) -> Vector:
        """Of shape (box.size, bins)."""
        low, high = np.array(self.box.low)[:, None], np.array(self.box.high)[:, None]
        values: Vector = (low + (np.array(self.bins) + 1) / 2 * (high - low)).astype(np.float32)
        return values


Observations = BoxObservations | Discrete | MultiDiscrete | Composite
Actions = BoxActions | BinnedActions | Discrete | MultiDiscrete | MultiBinary


def encode(space: Observations, observation: Any, out: Vector) -> None:
    """Write `observation` into `out`: boxes flat, choices one-hot, and parts end to end."""
    match space:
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
    """Like `decoder`, with Gaussian noise of `std` on numbers, and choices drawn by their odds."""
    if isinstance(space, BinnedActions):
        choose, to_box = bin_chooser(space), sampler(space.box, rng, std)
        return lambda outputs: to_box(choose(outputs))
    decode, size = decoder(space), space.size
    if isinstance(space, BoxActions):
        return lambda outputs: decode(np.add(outputs, rng.normal(0, std, size), outputs))
    # The best of the outputs plus this noise is a sample from their sigmoid or softmax.
    draw = rng.logistic if isinstance(space, MultiBinary) else rng.gumbel
    return lambda outputs: decode(np.add(outputs, draw(size=size), outputs))


def bin_chooser(space: BinnedActions) -> Callable[[Vector], Vector]:
    """From outputs, or rows of them, to the value of each number's best bin."""
    values, numbers = space.values(), np.arange(space.box.size)
    return lambda outputs: values[
        numbers, outputs.reshape(*outputs.shape[:-1], *values.shape).argmax(axis=-1)
    ]


def _box_decoder(space: BoxActions) -> Decoder:
    """fmax makes a member of the box even of NaN."""
    shape, dtype, fmin, fmax = space.shape, np.dtype(space.dtype), np.fmin, np.fmax
    if dtype == np.float32 and len(shape) == 1:
        low, high = np.array(space.low, dtype), np.array(space.high, dtype)
        return lambda outputs: fmin(fmax(outputs, low), high)
    low, high = np.array(space.low), np.array(space.high)

    def to_any_box(outputs: Vector) -> Any:
        values = outputs if dtype.kind == "f" else np.rint(outputs)
        return fmin(fmax(values, low), high).astype(dtype).reshape(shape)

    return to_any_box
