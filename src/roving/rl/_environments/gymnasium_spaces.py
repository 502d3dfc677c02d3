"""From Gymnasium's spaces to Roving's own, refusing those that a policy cannot have."""

from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from roving._errors import UsageError
from roving.rl._spaces import (
    Actions,
    BoxActions,
    BoxObservations,
    Composite,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Observations,
)

_Space = TypeVar("_Space", bound=Observations | Actions)

_SMALLEST_PICTURE_SIDE = 8


def observations_of(name: str, space: object) -> Observations:
    return _refuse_empty(name, "observations", space, _observations(name, space))


def actions_of(name: str, space: object) -> Actions:
    return _refuse_empty(name, "actions", space, _actions(name, space))


def has_pixels(space: object) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8


def is_picture(space: Any) -> bool:
    """Whether it is a picture by its type, bounds and size. A board or a vector is none."""
    if not has_pixels(space) or len(space.shape) < 2:
        return False
    return bool((space.high == 255).all()) and sorted(space.shape)[-2] >= _SMALLEST_PICTURE_SIDE


def _observations(name: str, space: object) -> Observations:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return BoxObservations(tuple(map(int, space.shape)))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _choices(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))
        if all(isinstance(key, str | int) for key in parts):
            return Composite(tuple(parts), tuple(_observations(name, p) for p in parts.values()))
    raise UsageError(
        f"Environment {name} has observations in {space}, and only Box, Discrete, MultiDiscrete, "
        "MultiBinary, and Dict and Tuple of those are supported. Wrap it in a "
        "gymnasium.ObservationWrapper that gives one of those."
    )


def _actions(name: str, space: object) -> Actions:
    if isinstance(space, spaces.Box):
        # JSON has no infinity, and no output exceeds the largest float32.
        largest = float(np.finfo(np.float32).max)
        low, high = (
            tuple(bound.astype(np.float64).clip(-largest, largest).ravel().tolist())
            for bound in (space.low, space.high)
        )
        return BoxActions(space.shape, str(space.dtype), low, high)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _choices(space)
    if isinstance(space, spaces.MultiBinary):
        return MultiBinary(tuple(map(int, space.shape)))
    raise UsageError(
        f"Environment {name} has actions in {space}, and only Box, Discrete, MultiDiscrete and "
        "MultiBinary are supported. Wrap it in a gymnasium.ActionWrapper that takes one of those."
    )


def _choices(space: Any) -> Discrete | MultiDiscrete:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    parts = map(Discrete, space.nvec.ravel().tolist(), space.start.ravel().tolist())
    return MultiDiscrete(space.shape, str(space.dtype), tuple(parts))


def _refuse_empty(name: str, kind: str, space: object, converted: _Space) -> _Space:
    if not converted.size:
        form = f"their Box has shape {space.shape}" if isinstance(space, spaces.Box) else space
        raise UsageError(f"Environment {name} has no {kind}: {form}. Give it at least one number.")
    return converted
