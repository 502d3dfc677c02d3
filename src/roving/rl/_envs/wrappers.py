"""Wrappers by name, so that a file or a checkpoint can hold them: Gymnasium's and PettingZoo's."""

import importlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from roving.rl._envs.errors import import_for
from roving.rl._jax_simulator import adapted
from roving.settings import SettingError, unknown

_CONVERSIONS = (
    ("AECEnv", "ParallelEnv", "parallel_to_aec"),
    ("ParallelEnv", "AECEnv", "aec_to_parallel"),
)


def is_a(value: object, *names: str) -> bool:
    """Whether an object or a class descends from one of these classes of PettingZoo's."""
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return any(k.__module__.startswith("pettingzoo.") and k.__name__ in names for k in kinds)


def has_agents(env: object) -> bool:
    return is_a(env, "AECEnv", "ParallelEnv")


def wrapping(
    make: Callable[[], Any], wrappers: Sequence[str | Mapping[str, Any]]
) -> Callable[[], Any]:
    """A function that calls `make`, and puts each wrapper around the result in turn."""
    for wrapper in wrappers:
        table = {wrapper: {}} if isinstance(wrapper, str) else wrapper
        if len(table) != 1:
            raise SettingError(
                "wrappers", f"Each of wrappers names one class, and {wrapper} has {len(table)}."
            )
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
    """Convert a wrapper's argument from a file's list to the type that Gymnasium needs."""
    if isinstance(value, list) and key.startswith(("min_", "max_")):
        return np.array(value, np.float32)
    return tuple(value) if isinstance(value, list) and key == "shape" else value


def _wrap(make: Callable[[], Any], wrapper: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return _put_on(adapted(make()), wrapper, arguments)


def _put_on(env: Any, wrapper: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        # An id does not say which of PettingZoo's two forms it means, so the wrapper does.
        for wanted, given, convert in _CONVERSIONS:
            if is_a(wrapper, wanted) and is_a(env, given):
                env = getattr(importlib.import_module("pettingzoo.utils"), convert)(env)
        return wrapper(env, **arguments)
    except BaseException:
        env.close()
        raise


def _find(name: str) -> Any:
    """Find a wrapper's class: `Name` among Gymnasium's own, or `module:Name`, or `module.Name`."""
    module_name, _, class_name = name.rpartition(":" if ":" in name else ".")
    module = import_for("wrappers", module_name or "gymnasium.wrappers", f"wrapper {name}")
    found = vars(module).get(class_name)
    # A checkpoint names it, and must not be able to call just anything.
    if not _is_wrapper(found):
        choices = [key for key, value in vars(module).items() if _is_wrapper(value)]
        if not choices:
            raise SettingError(
                "wrappers",
                f"{module_name} has no gymnasium.Wrapper {class_name} at its top level, and no "
                "such wrapper of PettingZoo's kind.",
            )
        raise SettingError("wrappers", str(unknown("wrapper", class_name, choices)))
    return found


def _is_wrapper(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, gymnasium.Wrapper) or has_agents(value)
    # SuperSuit's are functions.
    return callable(value) and str(getattr(value, "__module__", "")).startswith("supersuit.")
