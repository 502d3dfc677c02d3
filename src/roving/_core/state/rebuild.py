"""Make again, in a worker, the objects that could not be sent to it.

A module of the project has made its own when it was imported. For the script, the statements that
made the global are run, and no others. Only the missing object is taken from the result: everything
around it has the parent's values.

Few workers rebuild anything, so `analysis` and `pickler` are imported where they are used.
"""

from __future__ import annotations

import contextlib
import re
import sys
import threading
import types
from typing import Any

from roving import _stdlib
from roving._core.state import project, restore
from roving._core.state.resources import Unavailable
from roving._core.state.snapshot import MAIN, Hole, Key
from roving._core.wire import by_value
from roving._core.wire.pickling import summarise
from roving._errors import RovingError

_ADVICE = "Make it in the worker, with a pool's `initializer` or in the function that uses it."
_CONNECTIONS = re.compile(r"(?i)connection|socket|ssl|channel|thread")

_results: dict[str, Any] = {}


class _NotRebuilt(RovingError):
    """An object cannot be made again. The message completes a sentence about its variable."""


class RebuildingLoader(restore.SnapshotLoader):
    """A loader that makes again, in this process, the values that it cannot load."""

    def run_statements(self, name: str) -> Any:
        return _run_statements(name)

    def fill_hole(self, hole: Hole) -> tuple[Any, bool]:
        """Return this worker's own object for a hole, or an `Unavailable` that says why not."""
        reason = ""
        try:
            if hole.can_be_rebuilt:
                return _own_part(hole)
        except _NotRebuilt as error:
            reason = f", and {error}"
        except Exception as error:
            reason = f", and making it again failed ({summarise(error)})"
        name = restore.describe(hole.key)
        problem = f"{name} cannot be sent to a worker ({hole.problem}){reason}. {_ADVICE}"
        return Unavailable(problem), False

    def own_value_if_unchanged(self, key: Key, digest: bytes, otherwise: Unavailable) -> Any:
        from roving._core.state import analysis, pickler

        try:
            own = _own_value(key)
        except Exception:
            return otherwise
        is_code = isinstance(own, types.FunctionType | type) or hasattr(type(own), "__get__")
        is_definition = is_code or type(own) is by_value.CACHED_FUNCTION or key[1].startswith("__")
        if is_definition and (key[0] == MAIN or ":" in key[0]):
            if analysis.is_rebound(_source_of(MAIN), key[1]):
                return otherwise
            if isinstance(own, type):
                restore.fill_rebuilt_class(own)
            return own
        return own if pickler.digest(key, own) == digest else otherwise


def _run_statements(name: str) -> Any:
    """Run the statements that make one of the script's globals, and return its value."""
    from roving._core.state import analysis

    top, _, rest = name.partition(".")
    source, main = by_value.current(), vars(sys.modules[MAIN])
    if not source or not (code := analysis.rebuilding_code(source, top)):
        raise _NotRebuilt("no statement outside a main guard can safely make it again")
    for needed in analysis.usage(code, functions=False).reads - {top}:
        with contextlib.suppress(AttributeError):  # It is a builtin.
            main[needed] = restore.script_global(needed)
    if top not in _results:  # Loading a base class loads its subclasses.
        made: dict[str, Any] = {}
        with _stdlib.bootstrapping():
            exec(code, main, made)
        if top not in made:
            raise _NotRebuilt("its statement does not run in this worker")
        _results[top] = made[top]
        restore.need(analysis.usage(code).reads - {top})
    return project.read(_results[top], rest)


def _own_value(key: Key) -> Any:
    """Return the value that this worker's own code gives a variable."""
    owner, name = key
    if owner == MAIN:
        return _run_statements(name)
    if ":" in owner:
        return _run_statements(f"{owner.partition(':')[2]}.{name}")
    if owner.startswith("="):
        raise _NotRebuilt("it is a library's")
    __import__(owner)
    return project.read(sys.modules[owner], name)


def _source_of(owner: str) -> str:
    return project.source_of(MAIN if ":" in owner else owner)


def _own_part(hole: Hole) -> tuple[Any, bool]:
    """Find the object for a hole in this worker's own value; returns as `fill_hole` does."""
    from roving._core.state import analysis, pickler

    owner, path = hole.key
    name, source = path.rpartition(".")[2], _source_of(owner)
    own = _own_value(hole.key)
    if _is_empty(own) and analysis.is_made_on_demand(source, name):
        return own, True
    attribute = project.own_attributes(own).get(hole.attribute, True)
    class_source = _source_of(type(own).__module__) if attribute is None else ""
    if attribute is None and analysis.is_made_on_demand(class_source, hole.attribute):
        return None, False
    holder = (f"{owner}.{path}".replace(":", ".")).split(".")[-2]
    if analysis.is_rebound(source, name) or analysis.assigns_attribute(
        _source_of(MAIN), holder, name
    ):
        raise _NotRebuilt("the program may have replaced the one that it began with")
    parts = pickler.holes_in(own)
    if hole.kinds == ["_Unpicklable"]:
        return own, True
    if [type(part).__name__ for part in parts] == hole.kinds:
        return parts[hole.position], False
    if project.is_third_party(type(own).__module__) and any(map(_CONNECTIONS.search, hole.kinds)):
        return own, True  # A client that has opened connections since.
    raise _NotRebuilt("it was not there when the program began")


def _is_empty(value: Any) -> bool:
    if isinstance(value, threading.local):
        return not vars(value)
    return value is None or (isinstance(value, dict | list | set) and not value)
