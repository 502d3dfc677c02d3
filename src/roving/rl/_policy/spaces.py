"""Observation and action spaces as a checkpoint stores them.

`size` is the number of a network's inputs or outputs that a space takes, and flat.py converts its
members. None of this needs Gymnasium, so a trained policy runs without it.

A network starts with outputs near 0, explores by about 1, and computes in float32. So a Box's
actions are mapped from there onto their bounds, and observations too far from 0 for float32 have an
origin subtracted first. Both are chosen when a run starts, and from then on are part of its policy.
Spaces that need neither are left as they are, to the last bit.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from roving.rl._math.arrays import Vector

MASK_KEY = "action_mask"
MaskSource = Literal["observation", "info", "method"]
LOG_STD_BOUNDS = -20.0, 2.0
"""The bounds on the log-deviations of `SquashedActions`, as in Haarnoja et al.'s own code."""


class _Shaped(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Discrete(msgspec.Struct, frozen=True, tag="discrete"):
    size: int
    start: int = 0
    shape: ClassVar[tuple[int, ...]] = ()

    def __str__(self) -> str:
        return f"a choice from {self.start} to {self.start + self.size - 1}"

    @property
    def parts(self) -> tuple["Discrete"]:
        """Its one choice, as a `MultiDiscrete` has several."""
        return (self,)


class MultiDiscrete(_Shaped, frozen=True, tag="multi_discrete"):
    dtype: str
    parts: tuple[Discrete, ...]

    def __str__(self) -> str:
        low = _numbers([part.start for part in self.parts])
        high = _numbers([part.start + part.size - 1 for part in self.parts])
        return f"{self.dtype} choices of shape {self.shape} from {low} to {high}"

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


class MultiBinary(_Shaped, frozen=True, tag="multi_binary"):
    """Actions that are bits. As observations, bits are just numbers in a box."""

    def __str__(self) -> str:
        return f"bits of shape {self.shape}"


class BoxObservations(_Shaped, frozen=True, tag="box"):
    def __str__(self) -> str:
        return f"numbers of shape {self.shape}"


class ShiftedObservations(BoxObservations, frozen=True, tag="shifted_box"):
    """A box whose `origin` is subtracted in float64, before the numbers are rounded to float32."""

    origin: tuple[float, ...]


class Image(BoxObservations, frozen=True, tag="image"):
    """A part of a Dict or a Tuple that is a grid of bytes, and so suits convolutions."""

    is_rescaled: bool
    """Whether a gradient learner only divides it by 255. A board of labels is normalised."""

    def __str__(self) -> str:
        return f"an image of shape {self.shape}"


class Composite(msgspec.Struct, frozen=True, tag="composite"):
    """A Dict, or a Tuple, whose keys are its indices."""

    keys: tuple[str | int, ...]
    parts: "tuple[Observations, ...]"
    shape: ClassVar[tuple[int, ...]] = ()

    def __str__(self) -> str:
        parts = (f"{key!r}: {part}" for key, part in zip(self.keys, self.parts, strict=True))
        return f"the parts {{{', '.join(parts)}}}"

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def member(self, parts: Iterable[Any]) -> Any:
        """Put a value for each part into a tuple or a dict, as the environment would."""
        is_tuple = self.keys == tuple(range(len(self.keys)))
        return tuple(parts) if is_tuple else dict(zip(self.keys, parts, strict=True))


Choices = Discrete | MultiDiscrete | MultiBinary


class Masked(msgspec.Struct, frozen=True, tag="masked", dict=True):
    """Observations that come with an action mask. masks.py explains them.

    A member is the pair of an observation and its flat mask. Its row has what is `seen`, and then
    the mask.
    """

    whole: "Observations"
    """The environment's own space, which has the mask as a part if that is its source."""
    source: MaskSource
    actions: Choices
    is_input: bool = False
    """Whether the network sees such a part too."""

    def __str__(self) -> str:
        return f"{self.whole} with a mask for {self.actions}"

    @cached_property
    def seen(self) -> "Observations":
        """The observations that the network takes."""
        whole = self.whole
        if self.source != "observation" or self.is_input or not isinstance(whole, Composite):
            return whole
        kept = [index for index, key in enumerate(whole.keys) if key != MASK_KEY]
        return Composite(tuple(whole.keys[i] for i in kept), tuple(whole.parts[i] for i in kept))

    @cached_property
    def mask_size(self) -> int:
        return mask_size(self.actions)

    @property
    def size(self) -> int:
        return self.seen.size + self.mask_size

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape


class BoxActions(_Shaped, frozen=True, tag="box"):
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    def __str__(self) -> str:
        # As a float64, a float32's 0.4 has many more digits.
        kind = np.float32 if self.dtype == "float32" else float
        low, high = (_numbers(map(kind, each)) for each in (self.low, self.high))
        return f"{self.dtype} numbers of shape {self.shape} from {low} to {high}"

    def centre_and_scale(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The numbers that make an action `centre + scale * outputs`, within the bounds."""
        return np.zeros(self.size), np.ones(self.size)

    def as_outputs(self, action: NDArray[Any]) -> Vector:
        """The outputs that stand for a flat action, or for rows of them."""
        centre, scale = self.centre_and_scale()
        outputs: Vector = ((action - centre) / scale).astype(np.float32)
        return outputs


class ScaledActions(BoxActions, frozen=True, tag="scaled_box"):
    """A box whose bounds do not suit a network's outputs as they are."""

    centre: tuple[float, ...]
    scale: tuple[float, ...]

    def centre_and_scale(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return np.array(self.centre), np.array(self.scale)


class BinnedActions(msgspec.Struct, frozen=True, tag="binned"):
    """A box whose every number is chosen among `bins`, where -1 and 1 stand for its bounds."""

    box: BoxActions | ScaledActions
    bins: tuple[float, ...]

    @property
    def size(self) -> int:
        return self.box.size * len(self.bins)

    def values(self) -> Vector:
        """The box's outputs for each bin, of shape (box.size, bins)."""
        low, high = np.array(self.box.low), np.array(self.box.high)
        return self.box.as_outputs(low + (np.array(self.bins)[:, None] + 1) / 2 * (high - low)).T


class SquashedActions(msgspec.Struct, frozen=True, tag="squashed"):
    """A box that tanh squashes numbers into, where -1 and 1 stand for its bounds.

    A network has two outputs for each number: first all the means, and then all the log-deviations.
    """

    box: BoxActions | ScaledActions

    @property
    def size(self) -> int:
        return self.box.size

    @property
    def unit_box(self) -> ScaledActions:
        """The box that takes the numbers once they are squashed."""
        low, high = np.array(self.box.low), np.array(self.box.high)
        return _with_scale(self.box, (low + high) / 2, np.where(high > low, (high - low) / 2, 1))


Observations = (
    BoxObservations | ShiftedObservations | Image | Discrete | MultiDiscrete | Composite | Masked
)
Actions = BoxActions | ScaledActions | BinnedActions | SquashedActions | Choices


def _numbers(bounds: Iterable[Any]) -> str:
    """Bounds for a message: one number if they are all the same."""
    texts = [str(bound).removesuffix(".0") for bound in bounds]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"


def seen(space: Observations) -> Observations:
    """The observations that a network takes, which begin each flat row."""
    return space.seen if isinstance(space, Masked) else space


def unmasked(space: Observations) -> Observations:
    """`space` with no mask. One that is a part of the observations becomes an input."""
    return space.whole if isinstance(space, Masked) else space


def choice_spans(space: Choices) -> list[slice]:
    """The place of each choice's values in a flat mask."""
    if isinstance(space, MultiBinary):
        return [slice(start, start + 2) for start in range(0, 2 * space.size, 2)]
    if isinstance(space, Discrete):
        return [slice(0, space.size)]
    return [span for _, span in spans(space)]


def mask_size(space: Choices) -> int:
    return 2 * space.size if isinstance(space, MultiBinary) else space.size


def is_plain_box(space: Observations) -> bool:
    """Whether an observation can be copied into its row, which is quicker than `encode`."""
    return type(space) in (BoxObservations, Image)


def spans(space: MultiDiscrete | Composite) -> Iterator[tuple[Observations, slice]]:
    """Yield each part of a space, and its place in the flat vector."""
    start = 0
    for part in space.parts:
        yield part, slice(start, start := start + part.size)


def leaves(space: Observations, start: int = 0) -> Iterator[tuple[Observations, slice]]:
    """Yield each part that a network sees and that has no parts, and its place in the flat row."""
    if isinstance(space := seen(space), Composite):
        for part, span in spans(space):
            yield from leaves(part, start + span.start)
    else:
        yield space, slice(start, start + space.size)


def assembled(space: Observations, values: Iterator[Any]) -> Any:
    """An observation, or a batch of them, from a value for each of the `leaves`."""
    if not isinstance(space, Composite):
        return next(values)
    return space.member([assembled(part, values) for part in space.parts])


def images_in(space: Observations) -> list[tuple[Image, slice]]:
    """The parts that are images, and their places in the flat row."""
    return [(leaf, span) for leaf, span in leaves(space) if isinstance(leaf, Image)]


def _mapped(
    space: Observations, change: Callable[[Any, slice], Observations], start: int = 0
) -> Observations:
    """`space` with each Box changed, given its place in a row of the `unmasked` space."""
    if isinstance(space, Masked):
        return replace(space, whole=_mapped(space.whole, change))
    if isinstance(space, Composite):
        parts = (_mapped(part, change, start + span.start) for part, span in spans(space))
        return replace(space, parts=tuple(parts))
    is_box = isinstance(space, BoxObservations)
    return change(space, slice(start, start + space.size)) if is_box else space


def with_images(space: Observations, is_rescaled: Callable[[Image, slice], object]) -> Observations:
    """`space`, with each image rescaled if the function says so of it and its place."""

    def change(box: BoxObservations, span: slice) -> Observations:
        return Image(box.shape, bool(is_rescaled(box, span))) if isinstance(box, Image) else box

    return _mapped(space, change)


# Bounds of ±0.25 to ±4 suit a network as they are.
_USUAL_REACH = 0.25, 4
# From here on a bound stands for none, as the limits of a type do.
_NO_FLOAT_BOUND, _NO_INTEGER_BOUND = 1e30, 2**31 - 1


def scaled(space: Actions) -> Actions:
    """`space`, with outputs of -1 and 1 standing for the bounds of each number that needs it."""
    if not isinstance(space, BoxActions):
        return space
    is_whole = np.dtype(space.dtype).kind != "f"
    low, high = np.array(space.low), np.array(space.high)
    largest = _NO_INTEGER_BOUND if is_whole else _NO_FLOAT_BOUND
    has_low, has_high = low > -largest, high < largest
    is_bounded, reach = has_low & has_high, (high - low) / 2
    # With one bound there is no width to go by, so it only starts a unit inside.
    inside = np.where(has_low, np.maximum(low + 1, 0), np.minimum(high - 1, 0))
    centre = np.where(is_bounded, (low + high) / 2, inside)
    is_usual = (centre == 0) & (reach >= _USUAL_REACH[0]) & (reach <= _USUAL_REACH[1])
    scale = np.where(is_bounded & ~is_usual & (reach > 0), reach, 1)
    if not is_whole and not centre.any() and (scale == 1).all():
        return plain_actions(space)
    return _with_scale(space, centre, scale)


def scaled_like(space: Actions, trained: Actions) -> Actions:
    """`space`, with outputs that mean what they did in `trained`, as far as it has them."""
    trained = trained.box if isinstance(trained, BinnedActions) else trained
    if not isinstance(space, BoxActions) or not isinstance(trained, BoxActions):
        return space
    if not isinstance(trained, ScaledActions) and trained.size >= space.size:
        return plain_actions(space)
    centre, scale = space.centre_and_scale()
    for ours, theirs in zip((centre, scale), trained.centre_and_scale(), strict=True):
        ours[: len(theirs)] = theirs[: len(ours)]
    return _with_scale(space, centre, scale)


def plain_actions(space: Actions) -> Actions:
    """The space as the environment has it."""
    space = space.box if isinstance(space, BinnedActions | SquashedActions) else space
    if isinstance(space, BoxActions):
        return BoxActions(space.shape, space.dtype, space.low, space.high)
    return space


def _with_scale(space: BoxActions, centre: NDArray[Any], scale: NDArray[Any]) -> ScaledActions:
    numbers = tuple(centre.tolist()), tuple(scale.tolist())
    return ScaledActions(space.shape, space.dtype, space.low, space.high, *numbers)


def origin_of(space: Observations) -> NDArray[np.float64]:
    """The origin that is subtracted from a flat observation of the `unmasked` space."""
    if isinstance(space := unmasked(space), Composite):
        return np.concatenate([np.zeros(0), *map(origin_of, space.parts)])
    if isinstance(space, ShiftedObservations):
        return np.array(space.origin)
    return np.zeros(space.size)


def shifted(space: Observations, origin: NDArray[np.float64]) -> Observations:
    """`space` with this flat origin, of which what is missing is 0."""

    def change(box: BoxObservations, span: slice) -> Observations:
        if isinstance(box, Image):
            return box
        if not any(own := origin[span].tolist()):
            return BoxObservations(box.shape)
        return ShiftedObservations(box.shape, (*own, *[0.0] * (box.size - len(own))))

    return _mapped(space, change)


def plain_observations(space: Observations) -> Observations:
    """The space as the environment has it."""
    return _mapped(unmasked(space), lambda box, span: BoxObservations(box.shape))
