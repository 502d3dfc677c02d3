"""Functions sent by value, which still live in their module.

cloudpickle gives each function that it rebuilds a private copy of its globals, so a task would
never see what an initializer set. Here a function's globals are its module's, wherever it runs.

A worker can import any module but `__main__`, so only functions of `__main__` bring the globals
that they use. One is taken when the worker lacks it, and again whenever the driver changes it. What
the worker made for itself, by running the script or an initializer, stays, as it does with `spawn`.
"""

import contextlib
import functools
import importlib
import os
import sys
import types
from pickle import PickleBuffer
from typing import Any

from roving._wire import script

_SCALARS = (type(None), bool, int, float, complex, str, bytes)

_is_worker = False
_taken: dict[str, bytes | None] = {}  # name: the fingerprint of the value that was taken
_placeholders: dict[str, object] = {}  # scalars as the script left them, such as `model = None`


class Handle:
    """Marks an object whose pickle is a promise to serve its receiver, and is not made idly."""

    __slots__ = ()

    _is_inherited = False


def inherited_globals() -> dict[str, object]:
    """The script's global locks, queues and shared values, which a worker must not make anew."""
    if script.current() is None:
        return {}
    return {
        name: value
        for name, value in list(vars(sys.modules["__main__"]).items())
        if issubclass(type(value), Handle) and value._is_inherited
    }


def start_worker(main_globals: dict[str, Any]) -> None:
    global _is_worker
    _is_worker = True
    _placeholders.update((k, v) for k, v in main_globals.items() if type(v) in _SCALARS)


def rehome(function: types.FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Change cloudpickle's recipe for `function`, so that it is rebuilt in its module."""
    make, (code, _, *arguments), state, _, _, fill = reduced
    name = function.__globals__.get("__name__", "")
    if getattr(sys.modules.get(name), "__dict__", None) is not function.__globals__:
        return reduced
    if name in script.MAIN_NAMES:
        name, used = "__main__", state[1]["__globals__"]
    elif sys.modules[name].__spec__ and _can_import(name):
        used = {}
    else:
        return reduced
    state[1]["__globals__"] = {}
    brought = [(key, None if _is_worker else _fingerprint(v), v) for key, v in used.items()]
    return _make, (make, code, name, *arguments), (fill, state, brought), None, None, _fill


def is_needed(code: type | types.FunctionType) -> bool:
    """Whether another process would fail to find this function or class by its name."""
    name = code.__module__
    found: Any = sys.modules.get(name)
    for part in code.__qualname__.split("."):
        found = getattr(found, part, None)
    if found is not code:
        return True
    return not (
        script.defines(code.__qualname__) if name in script.MAIN_NAMES else _can_import(name)
    )


def _can_import(name: str) -> bool:
    cloudpickle = sys.modules.get("cloudpickle")
    registry = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return not (registry and any(f"{name}.".startswith(f"{entry}.") for entry in registry))


@functools.cache
def _fingerprinter() -> Any:
    import cloudpickle

    class Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, Handle):
                return int, (id(value),)
            return super().reducer_override(value)

    return Fingerprinter


def _fingerprint(value: object) -> bytes:
    from hashlib import sha1

    if isinstance(value, types.FunctionType | types.ModuleType | type):
        return os.urandom(8)  # Code is always taken anew.
    digest = sha1(usedforsecurity=False)
    sink = types.SimpleNamespace(write=lambda data: digest.update(PickleBuffer(data).raw()))
    # If the value cannot be pickled, the real pickler is about to say so.
    with contextlib.suppress(Exception):
        _fingerprinter()(sink, protocol=5).dump(value)
    return digest.digest()


def _make(make: Any, code: types.CodeType, module: str, *arguments: Any) -> Any:
    return make(code, vars(importlib.import_module(module)), *arguments)


def _fill(function: types.FunctionType, parcel: tuple[Any, Any, list[Any]]) -> None:
    fill, state, brought = parcel
    home = function.__globals__
    for name, fingerprint, value in brought:
        if name not in home or _is_outdated(name, home[name], fingerprint):
            home[name] = value
            _taken[name] = fingerprint
    fill(function, state)


def _is_outdated(name: str, own: object, fingerprint: bytes | None) -> bool:
    if fingerprint is None or not _is_worker:
        return False
    if name in _taken:
        return _taken[name] != fingerprint
    return name in _placeholders and _placeholders[name] is own
