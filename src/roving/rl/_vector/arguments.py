"""Check the arguments of a `VectorEnv`, and the spaces and observations of its environments."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

import roving
from roving import RovingError, UsageError
from roving.rl._collect.workers import notices
from roving.rl._settings import Count
from roving.rl._vector.encoding import Env, EnvDescription
from roving.settings import parse, unknown

_EXAMPLE = "`[lambda: gymnasium.make('CartPole-v1')] * 8`"


def env_functions(env_fns: object) -> list[Callable[[], Env]]:
    """Return `env_fns` as a list, which must be of one or more callables."""
    is_collection = isinstance(env_fns, Iterable) and not isinstance(env_fns, str)
    found = list(env_fns) if is_collection else []  # type: ignore[call-overload]
    if not found:
        raise UsageError(
            f"env_fns cannot be {reprlib.repr(env_fns)}. "
            f"Give a function for each environment, such as {_EXAMPLE}."
        )
    for index, make in enumerate(found):
        if not callable(make):
            raise UsageError(
                f"env_fns[{index}] is a {type(make).__name__}, but workers build their own "
                f"environments. Give functions, such as {_EXAMPLE}."
            )
    return found


def worker_count(workers: object, environments: int) -> int:
    """Return how many workers to start: as many as asked or as CPUs, but no idle ones."""
    asked: int | None = parse("workers", workers, Count | None)
    if asked and asked > environments:
        notices.warning(
            "Each worker needs an environment, so %d of %d are started.", environments, asked
        )
    return min(asked or roving.cpu_count(), environments)


def autoreset_mode(mode: object) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = (known.value for known in AutoresetMode)
        raise unknown("autoreset_mode", str(mode), choices) from None


def seeds(seed: Any, count: int) -> list[int | None]:
    """Return a seed for each of `count` environments, from one number, a list or None."""
    if seed is None:
        return [None] * count
    each = range(int(seed), int(seed) + count) if isinstance(seed, Integral) else seed
    if not (
        isinstance(each, Sequence | np.ndarray)
        and len(each) == count
        and all(own is None or (isinstance(own, Integral) and int(own) >= 0) for own in each)
    ):
        raise UsageError(
            f"seed cannot be {reprlib.repr(seed)}. Give a whole number, 0 or more, "
            f"or a list of {count} of them."
        )
    return [None if own is None else int(own) for own in each]


def masked(mask: object, count: int) -> list[int]:
    """Return the indices that a `reset_mask` chooses."""
    if not (isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == (count,)):
        raise UsageError(
            f"reset_mask cannot be {reprlib.repr(mask)}. Give a NumPy array of {count} booleans."
        )
    if not mask.any():
        raise UsageError("reset_mask chooses no environment. Reset only if `mask.any()`.")
    return [int(index) for index in np.flatnonzero(mask)]


def check_spaces_match(descriptions: Sequence[EnvDescription]) -> None:
    for field in ("observation_space", "action_space"):
        spaces: list[gymnasium.Space[Any]] = [getattr(each, field) for each in descriptions]
        for index, space in enumerate(spaces):
            if type(space) is not type(spaces[0]) or (_has_equality(space) and space != spaces[0]):
                raise UsageError(
                    f"Environment {index} has the {field} {space}, but environment 0 has "
                    f"{spaces[0]}. Wrap them so that all have the same."
                )


def _has_equality(space: object) -> bool:
    """Whether a space defines `==`. If it does not, copies from two workers always differ."""
    return type(space).__eq__ is not object.__eq__


def batch(space: Space[Any], observations: Sequence[Any], out: Any) -> Any:
    """Stack observations into `out`. If one does not fit `space`, the error names its index."""
    try:
        return concatenate(space, observations, out)
    except Exception:
        for index, observation in enumerate(observations):
            buffer: Any = create_empty_array(space, 1)
            try:
                concatenate(space, [observation], buffer)
            except Exception as error:
                raise RovingError(
                    f"Environment {index} gave an observation that does not fit {space}: {error}"
                ) from error
        raise
