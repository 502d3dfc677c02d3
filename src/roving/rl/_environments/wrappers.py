"""Wrappers by name, so that a file or a checkpoint can hold them."""

import importlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from roving._errors import unknown
from roving.rl._parsing import SettingError

Env = gymnasium.Env[Any, Any]


def wrapping(
    make: Callable[[], Env], wrappers: Sequence[str | Mapping[str, Any]]
) -> Callable[[], Env]:
    """`make`, with each wrapper put around its result in turn."""
    for wrapper in wrappers:
        table = {wrapper: {}} if isinstance(wrapper, str) else wrapper
        if len(table) != 1:
            raise _refusal(f"Each of wrappers names one class, and {wrapper} has {len(table)}.")
        ((name, arguments),) = table.items()
        found = _find(name)
        if found.__module__.startswith("gymnasium."):
            arguments = {key: _for_gymnasium(key, value) for key, value in arguments.items()}
        make = partial(_wrap, make, found, arguments)
    return make


def raised_in_wrapper(error: BaseException) -> bool:
    return any(
        frame.f_code is _put_on.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _for_gymnasium(key: str, value: Any) -> Any:
    """Its wrappers insist on tuples for shapes and arrays for bounds, and files have only lists."""
    if isinstance(value, list) and key.startswith(("min_", "max_")):
        return np.array(value, np.float32)
    return tuple(value) if isinstance(value, list) and key == "shape" else value


def _wrap(make: Callable[[], Env], wrapper: Callable[..., Env], arguments: dict[str, Any]) -> Env:
    return _put_on(make(), wrapper, arguments)


def _put_on(env: Env, wrapper: Callable[..., Env], arguments: dict[str, Any]) -> Env:
    try:
        return wrapper(env, **arguments)
    except BaseException:
        env.close()
        raise


def _find(name: str) -> Any:
    """`Name` among Gymnasium's own, or `module:Name`, or `module.Name`."""
    module_name, _, class_name = name.rpartition(":" if ":" in name else ".")
    try:
        module = importlib.import_module(module_name or "gymnasium.wrappers")
    except (Exception, SystemExit) as error:
        raise _refusal(
            f"Could not import {module_name!r} for wrapper {name}: {error}. "
            "Check that Python can import it from this folder."
        ) from error
    found = vars(module).get(class_name)
    # A checkpoint names it, and must not be able to call just anything.
    if not _is_wrapper(found):
        choices = [key for key, value in vars(module).items() if _is_wrapper(value)]
        if not choices:
            raise _refusal(f"{module_name} has no gymnasium.Wrapper {class_name} at its top level.")
        raise _refusal(str(unknown("wrapper", class_name, choices)))
    return found


def _is_wrapper(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, gymnasium.Wrapper)


def _refusal(message: str) -> SettingError:
    return SettingError("wrappers", message)
