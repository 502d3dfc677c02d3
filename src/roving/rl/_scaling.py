"""Bringing a Box's numbers to where a network works: near 0, and about 1 in size.

A network starts with outputs near 0, explores by about 1, and computes in float32. So actions are
mapped from there onto their bounds, and observations too far from 0 for float32 have an origin
subtracted first. Spaces that need neither are left as they are, to the last bit.

Both are chosen when a run starts, and from then on are part of its policy.
"""

from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from roving.rl._spaces import (
    Actions,
    BinnedActions,
    BoxActions,
    BoxObservations,
    Composite,
    Observations,
    ScaledActions,
    ShiftedObservations,
    spans,
)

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
    space = space.box if isinstance(space, BinnedActions) else space
    if isinstance(space, BoxActions):
        return BoxActions(space.shape, space.dtype, space.low, space.high)
    return space


def _with_scale(space: BoxActions, centre: NDArray[Any], scale: NDArray[Any]) -> ScaledActions:
    numbers = tuple(centre.tolist()), tuple(scale.tolist())
    return ScaledActions(space.shape, space.dtype, space.low, space.high, *numbers)


def origin_of(space: Observations) -> NDArray[np.float64]:
    """What is subtracted from each number of a flat observation."""
    if isinstance(space, Composite):
        return np.concatenate([np.zeros(0), *map(origin_of, space.parts)])
    if isinstance(space, ShiftedObservations):
        return np.array(space.origin)
    return np.zeros(space.size)


def shifted(space: Observations, origin: NDArray[np.float64]) -> Observations:
    """`space` with this flat origin, of which what is missing is 0."""
    if isinstance(space, Composite):
        return replace(space, parts=tuple(shifted(p, origin[span]) for p, span in spans(space)))
    if not isinstance(space, BoxObservations):
        return space
    own = origin[: space.size].tolist()
    if not any(own):
        return BoxObservations(space.shape)
    return ShiftedObservations(space.shape, (*own, *[0.0] * (space.size - len(own))))


def plain_observations(space: Observations) -> Observations:
    """The space as the environment has it."""
    return shifted(space, np.zeros(0))
