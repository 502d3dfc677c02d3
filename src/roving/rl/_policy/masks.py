"""Action masks: finding them in an environment, reading them, and applying them to outputs.

A mask travels as the last numbers of a flat observation, so whatever carries observations carries
masks. It has a number for each value of each choice, which is 1 if that value is allowed. A bit of
a `MultiBinary` counts as a choice between 0 and 1, as it does in sb3-contrib.

The forward pass gives each forbidden action the output `FORBIDDEN`. It is then never the best, with
or without noise, and has no probability and no gradient (Huang and Ontañón, arXiv:2006.14171).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roving.rl._math.arrays import FORBIDDEN, Array
from roving.rl._policy.spaces import (
    MASK_KEY,
    Actions,
    Choices,
    Composite,
    Discrete,
    Masked,
    MaskSource,
    MultiBinary,
    Observations,
    choice_spans,
    mask_size,
)

METHOD = "action_masks"

PLACES: dict[MaskSource, str] = {
    "observation": f"observation[{MASK_KEY!r}]",
    "info": f"info[{MASK_KEY!r}]",
    "method": f"{METHOD}()",
}

Allowed = NDArray[np.bool_]


class BadMask(ValueError):
    """Describes a mask, as the rest of a sentence that begins "It gave"."""

    @classmethod
    def empty(cls) -> "BadMask":
        return cls("an action mask that allows no action")


def source_of(
    observations: Observations, actions: Actions, info: object = None, env: object = None
) -> MaskSource | None:
    """Where an environment keeps its mask, if it has one. `info` is what its `reset` gave."""
    if not isinstance(actions, Choices):
        return None
    if isinstance(observations, Composite) and MASK_KEY in observations.keys:
        return "observation"
    if isinstance(info, Mapping) and info.get(MASK_KEY) is not None:
        return "info"
    return "method" if method_of(env) else None


def masked(observations: Observations, actions: Actions, source: MaskSource | None) -> Observations:
    """The space of `observations` with a mask from `source`, if that is not None."""
    if source is None or not isinstance(actions, Choices):
        return observations
    space = Masked(observations, source, actions)
    # A network needs some input.
    return space if space.seen.size else Masked(observations, source, actions, is_input=True)


def method_of(env: Any) -> Any:
    """The outermost `action_masks` method of an environment and its wrappers, or None."""
    try:
        method = env.get_wrapper_attr(METHOD)
    except AttributeError:
        method = getattr(env, METHOD, None)
    return method if callable(method) else None


def with_masks(space: Observations, env: Any, limit: float = math.inf) -> Any:
    """An object whose `reset` and `step` are those of `env`, with observations in `space`.

    If the caller truncates the episode after `limit` steps, the last of them needs no mask.
    """
    return _WithMasks(space, env, limit) if isinstance(space, Masked) else env


class _WithMasks:
    """Pairs each observation of an environment with its mask."""

    def __init__(self, space: Masked, env: Any, limit: float) -> None:
        self._space, self._env, self._steps_left = space, env, limit
        self._method = method_of(env) if space.source == "method" else None

    def reset(self, **arguments: Any) -> Any:
        returned = self._env.reset(**arguments)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            return returned  # The caller says what is wrong with it.
        observation, info = returned
        return (observation, self._mask(observation, info)), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._env.step(action)
        self._steps_left -= 1
        if terminated:  # Nothing follows, and many games have no mask once they are over.
            mask = np.ones(self._space.mask_size, bool)
        else:
            mask = self._mask(observation, info, is_last=truncated or not self._steps_left)
        return (observation, mask), reward, terminated, truncated, info

    def _mask(self, observation: Any, info: Any, is_last: bool = False) -> Allowed:
        space = self._space
        given = self._method() if self._method else found_in(space, observation, info)
        if not is_last:
            return checked(space, given)
        return np.ones(space.mask_size, bool) if given is None else read(space.actions, given)


def found_in(space: Masked, observation: Any, info: Any) -> Any:
    """The mask in an observation or in its info, as the environment gave it, or None."""
    holder = observation if space.source == "observation" else info
    return holder.get(MASK_KEY) if isinstance(holder, Mapping) else None


def checked(space: Masked, given: Any) -> Allowed:
    """`read` a mask that is to be acted on, and so must be there and allow something."""
    if given is None:
        raise BadMask(f"no action mask in {PLACES[space.source]}")
    mask = read(space.actions, given)
    if not mask.any() if type(space.actions) is Discrete else allow_nothing(space.actions, mask):
        raise BadMask.empty()
    return mask


def read(actions: Choices, given: Any) -> Allowed:
    """Read one mask, in Gymnasium's form or sb3-contrib's, as a flat array.

    Raises:
        BadMask: It does not fit `actions`.
    """
    return _allowed(actions, _flat(given, ()))


def read_batch(actions: Choices, given: Any) -> Allowed:
    """Read a list of masks, or a batch as a vector environment gives it, as flat rows."""
    if isinstance(given, list) or getattr(given, "dtype", None) == np.object_:
        return np.array([read(actions, each) for each in given])
    first = given
    while isinstance(first, tuple) and first:
        first = first[0]
    return _allowed(actions, _flat(given, np.shape(first)[:1]))


def _flat(given: Any, rows: tuple[int, ...]) -> NDArray[Any]:
    # The parts of a MultiDiscrete's mask may differ in length.
    if isinstance(given, tuple | list) and any(isinstance(each, _NESTED) for each in given):
        return np.concatenate([_flat(each, rows) for each in given], axis=-1)
    return np.asarray(given).reshape(*rows, -1)


_NESTED = tuple, list, np.ndarray


def _allowed(actions: Choices, numbers: NDArray[Any]) -> Allowed:
    size, wanted = numbers.shape[-1], mask_size(actions)
    is_bool = numbers.dtype == bool
    if numbers.dtype.kind not in "biuf":
        raise BadMask("an action mask that is not made of numbers")
    if isinstance(actions, MultiBinary) and size == actions.size and not is_bool:
        # Gymnasium's form, where 0 and 1 are the bit's only value, and 2 leaves it free.
        if not np.isin(numbers, (0, 1, 2)).all():
            raise BadMask("an action mask with numbers other than 0, 1 and 2")
        return np.stack([numbers != 1, numbers != 0], axis=-1).reshape(*numbers.shape[:-1], -1)
    if size != wanted:
        raise BadMask(f"an action mask of {size} numbers in place of {wanted}")
    if is_bool:
        return numbers
    allowed: Allowed = numbers == 1
    if np.count_nonzero(allowed) != np.count_nonzero(numbers):
        raise BadMask("an action mask with numbers other than 0 and 1")
    return allowed


def allow_nothing(actions: Choices, masks: Allowed) -> Any:
    """Whether a flat mask, or each row of them, leaves some choice without a value."""
    starts = [span.start for span in choice_spans(actions)]
    return ~np.logical_or.reduceat(masks, starts, axis=-1).all(axis=-1)


def apply(space: Observations, rows: Array, outputs: Array, xp: Any = None) -> Array:
    """Apply to `outputs` the masks at the end of the flat observations `rows`, if they have any."""
    if not isinstance(space, Masked):
        return outputs
    return forbid(space.actions, rows[..., -space.mask_size :] > 0, outputs, xp)


def forbid(actions: Choices, allowed: Array, outputs: Array, xp: Any = None) -> Array:
    """Give `FORBIDDEN` to the outputs that are not `allowed`.

    A choice with no allowed value is left as it is. It ends an episode or pads a rollout, so it is
    never acted on, but its numbers must stay finite.
    """
    xp = xp or outputs.__array_namespace__()
    if isinstance(actions, MultiBinary):
        zero, one = allowed[..., 0::2], allowed[..., 1::2]
        return xp.where(zero & ~one, FORBIDDEN, xp.where(one & ~zero, -FORBIDDEN, outputs))
    parts = [allowed[..., span] for span in choice_spans(actions)]
    parts = [~part & part.any(axis=-1, keepdims=True) for part in parts]
    forbidden = parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1)
    return xp.where(forbidden, FORBIDDEN, outputs)
