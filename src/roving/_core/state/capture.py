"""Taking a snapshot: each variable is pickled apart, so that a worker loads only what it needs.

Variables that share an object are then pickled again as one group, so that they share it in the
worker too. An object that cannot be pickled leaves a hole, and the rest of its variable travels.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import pickle
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable
from importlib.util import source_hash
from typing import Any

from roving import _stdlib
from roving._core import in_flight
from roving._core.large_values import Stored
from roving._core.routing import Endpoint, here
from roving._core.state import analysis, objects, project, reducers, resources, restore
from roving._core.state.pickler import (
    Manner,
    PathPickler,
    Program,
    VariablePickler,
    definition_of,
    needs_of,
)
from roving._core.state.snapshot import MAIN, ROOT, Entry, Group, Hole, Key, Snapshot, class_owner
from roving._core.wire import by_value, pickling
from roving._core.wire.by_value import Reduced
from roving._core.wire.frames import LARGE, Parts, size_of
from roving._core.wire.pickling import summarise

SHORT = 1024  # characters
_MOST_FUNCTIONS = 4096

_references: dict[Key, tuple[object, bytes]] = {}
"""The pickle of each variable that holds a module, or a function or class that goes by name."""
_functions: dict[Key, tuple[list[object], _Pickled]] = {}
_large: weakref.WeakValueDictionary[bytes, _Large] = weakref.WeakValueDictionary()
_newest_large: dict[Key, _Large] = {}
_inheritances: weakref.WeakSet[object] = weakref.WeakSet()
os.register_at_fork(after_in_child=_large.clear)


class _Large:
    """A large pickle, which crosses once to each job that needs it."""

    def __init__(self, parts: Parts) -> None:
        self.endpoint = here.serve(Stored(parts).serve)
        weakref.finalize(self, here.withdraw, self.endpoint).atexit = False


class _Pickled:
    """One or more variables, pickled."""

    def __init__(self, capture: Capture, keys: list[Key], manner: Manner) -> None:
        self.keys, self.values, self.manner = keys, [capture.values[key] for key in keys], manner
        self.pickler = VariablePickler(capture.program, keys, manner)
        self.parts = self.pickler.dump_values(self.values)

    @functools.cached_property
    def digest(self) -> bytes:
        # The hash that bytecode files use. Importing hashlib would slow the start of every pool.
        return source_hash(b"".join(map(source_hash, self.parts)))

    @functools.cached_property
    def mutable_objects(self) -> dict[int, Any]:
        return self.pickler.mutable_objects()


def _pickled_somehow(capture: Capture, key: Key) -> _Pickled:
    """One variable, in the most faithful manner that works. Arguments use their classes' hooks."""
    manner = Manner(uses_hooks=key == ROOT)
    try:
        pickled = _Pickled(capture, [key], manner)
    except RecursionError:
        pickled = _Pickled(capture, [key], Manner(is_flat=True))
    if pickled.pickler.holes and pickled.pickler.has_skipped_hooks:
        return _Pickled(capture, [key], Manner(uses_hooks=True))
    return pickled


def _pickled_alone(capture: Capture, key: Key) -> _Pickled:
    """A function with no state is pickled once, since every call in a notebook comes this way."""
    value = capture.values[key]
    if type(value) is not types.FunctionType or value.__closure__ or vars(value):
        return _pickled_somehow(capture, key)
    defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    parts = [value, value.__code__, *defaults]
    earlier, pickled = _functions.get(key, ([], None))
    if pickled and len(earlier) == len(parts) and all(map(operator.is_, earlier, parts)):
        needs, pickled.pickler.imports = needs_of(value.__code__)
        pickled.pickler.needs |= needs
        return pickled
    pickled = _pickled_somehow(capture, key)
    is_constant = by_value.SCALARS.issuperset(map(type, defaults)) and not pickled.pickler.classes
    if is_constant and by_value.home_of(value) == MAIN and len(_functions) < _MOST_FUNCTIONS:
        _functions[key] = parts, pickled
    return pickled


class Capture:
    """A snapshot in the making."""

    def __init__(self, whole: bool, folder: str | None = None) -> None:
        """Unless it is `whole`, it leaves out the script's definitions, which a worker has."""
        self.values: dict[Key, Any] = {}
        self.entries: dict[str, dict[str, Entry]] = {}
        self.needs: set[str] = set()
        self.large: list[_Large] = []
        self._whole, self._folder = whole, folder
        self._main = vars(sys.modules[MAIN])
        self._waiting: deque[Key] = deque()
        self._pickled: list[_Pickled] = []
        self._resources: dict[str, Parts | Hole] = {}
        self.program = Program(self.values)

    def add(self, key: Key, value: Any) -> None:
        # With no children, this process sends only to those that have what it was given.
        is_known = key in restore.large and not (self._whole or _inheritances)
        if is_known and key[0] == MAIN:
            self.needs.add(key[1])
        elif not is_known and key not in self.values:
            self.values[key] = value
            self._waiting.append(key)

    def add_globals(self, names: Iterable[str]) -> None:
        for name in names:
            value = self._main.get(name, self)
            if value is not self and not (name.startswith("__") and name in restore.WORKERS_OWN):
                if self._whole or not self._is_definition(name, value):
                    self.add((MAIN, name), value)
                else:
                    self.needs.add(name)

    def _add_class(self, kind: type, attributes: dict[str, Any]) -> None:
        owner = class_owner(by_value.token_of(kind), kind.__qualname__)
        for name, value in attributes.items():
            self.add((owner, name), value)

    def _is_definition(self, name: str, value: Any) -> bool:
        is_code = type(value) in (types.FunctionType, by_value.CACHED_FUNCTION)
        if is_code or issubclass(type(value), type):
            return value.__qualname__ == name and not by_value.is_needed(value)
        return self.program.rebuilt.get(id(value)) == name and by_value.defines(name)

    def finish(self, share_root: bool = False) -> Snapshot:
        """Raises if the root cannot be pickled."""
        with _stdlib.spawning(reducers.LentDescriptor):
            while self._waiting:
                self._pickle(self._waiting.popleft())
            groups: list[Group] = []
            for alike in _sharing_objects(self._pickled):
                for each in alike:
                    digest = b"" if each.keys == [ROOT] else each.digest
                    self._enter(each.keys[0], (digest, len(groups)))
                groups.append(self._group(alike, share_root))
        snapshot = Snapshot(
            restore.depth, by_value.PYTHON, self.entries, groups, self._resources, [*self.needs]
        )
        self.values.clear()  # A message's loan keeps this, and must not keep them.
        self._pickled.clear()
        return snapshot

    def _enter(self, key: Key, entry: Entry) -> None:
        self.entries.setdefault(key[0], {})[key[1]] = entry

    def _pickle(self, key: Key) -> None:
        if simple := _pickle_if_simple(key, self.values[key]):
            return self._enter(key, simple)
        try:
            pickled = _pickled_alone(self, key)
        except Exception as error:
            if key == ROOT:
                raise
            return self._leave_hole(key, error)
        holes = pickled.pickler.holes
        for token, stand_in in pickled.pickler.resources.items():
            try:
                if token not in self._resources:
                    self._resources[token] = pickling.pack(stand_in)
            except Exception as error:
                holes[token] = stand_in, error.with_traceback(None)
        if holes:
            self._describe_holes(pickled)
        self._pickled.append(pickled)
        for kind, attributes in pickled.pickler.classes.items():
            self._add_class(kind, attributes)
        return self.add_globals(pickled.pickler.needs)

    def _leave_hole(self, key: Key, error: Exception) -> None:
        """For a variable that failed as a whole, with no one object to blame."""
        if isinstance(error, RecursionError):
            error = resources.CannotBeRebuilt("it is nested too deeply to be pickled")
        self.values[key] = _Refusal(error.with_traceback(None))
        self._pickle(key)

    def _describe_holes(self, pickled: _Pickled) -> None:
        (key,), (whole,), holes = pickled.keys, pickled.values, pickled.pickler.holes
        kinds = [type(value).__name__ for value, _ in holes.values()]
        attributes = {id(value): name for name, value in project.own_attributes(whole).items()}
        for position, (token, (value, error)) in enumerate(holes.items()):
            if key == ROOT:
                raise error
            problem = str(error) if type(error) in _OWN_ERRORS else summarise(error)
            can_be_rebuilt = not isinstance(error, resources.CannotBeRebuilt)
            hole = Hole(
                key, kinds, position, attributes.get(id(value), ""), problem, can_be_rebuilt
            )
            self._resources.setdefault(token, hole)
        if key[0] == MAIN or ":" in key[0]:
            self.add_globals(self.program.needs_to_rebuild(definition_of(key)))

    def _group(self, alike: list[_Pickled], share_root: bool) -> Group:
        keys = [each.keys[0] for each in alike]
        needs = [*set().union(*(each.pickler.needs for each in alike))]
        imports = [*set().union(*(each.pickler.imports for each in alike))]
        whole = alike[0]
        if len(alike) > 1:
            manners = [each.manner for each in alike if each.keys != [ROOT]]
            whole = _Pickled(self, keys, Manner(*map(any, zip(*manners, strict=True))))
            if whole.pickler.holes.keys() - self._resources.keys():  # The root needs its hooks.
                whole = _Pickled(self, keys, Manner(uses_hooks=True))
        parts = self._with_paths_apart(whole)
        details = needs, imports, whole.pickler.has_finalizers
        if size_of(parts) < LARGE:
            return Group(keys, [bytes(part) for part in parts], *details)
        if (keys == [ROOT] and not share_root) or not (self._whole or _inheritances):
            return Group(keys, parts, *details)
        identity = whole.digest + os.fsencode(self._folder or "")
        large = _large.get(identity) or _large.setdefault(identity, _Large(parts))
        self.large.append(large)
        if not self._whole:
            _newest_large[keys[0]] = large
        return Group(keys, large.endpoint, *details)

    def _with_paths_apart(self, whole: _Pickled) -> Parts:
        """A large pickle is searched only if a job is known to need that."""
        stream = memoryview(whole.parts[0])
        folder = self._folder or (os.getcwd() if stream.nbytes < LARGE else "/")
        # After pickle's opcode for a string, since every function's code names its file too.
        pattern = re.escape(name := os.fsencode(folder))
        pattern = rb"%s(?:(?<=\x8c.%s)|(?<=X.{4}%s))" % (pattern, pattern, pattern)
        if name == b"/" or not re.search(pattern, stream, re.DOTALL):
            return whole.parts
        pickler = PathPickler(self.program, whole.keys, whole.manner)
        pickler.folder = folder
        return pickler.dump_values(whole.values)


_OWN_ERRORS = TypeError, resources.CannotBeRebuilt


class _Refusal:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._error


def keep_large_values(holder: object) -> None:
    """Until `release_large_values`, a large global in a message is stored once and fetched."""
    _inheritances.add(holder)


def release_large_values(holder: object) -> None:
    _inheritances.discard(holder)
    if not _inheritances:
        _newest_large.clear()


def _pickle_if_simple(key: Key, value: Any) -> bytes | None:
    """A quick way for what most variables hold: a number, a word, or something imported."""
    kind = type(value)
    if kind in by_value.SCALARS:
        is_long = kind in (str, bytes) and len(value) > SHORT
        return None if is_long else pickle.dumps(value, 5)
    if (known := _references.get(key)) and known[0] is value:
        return known[1]
    if kind is types.ModuleType:
        if not value.__spec__ or sys.modules.get(value.__name__) is not value:
            return None
    elif kind is type or (kind is types.FunctionType and by_value.home_of(value) != MAIN):
        if value.__module__ in by_value.MAIN_NAMES or by_value.is_needed(value):
            return None
    else:
        return None
    (simple,) = pickling.pack(value)
    _references[key] = value, bytes(simple)
    return bytes(simple)


def _sharing_objects(variables: list[_Pickled]) -> list[list[_Pickled]]:
    """The variables in groups, such that no two groups hold the same mutable object."""
    if len(variables) < 2:
        return [variables] if variables else []
    *others, largest = variables = sorted(variables, key=lambda each: size_of(each.parts[:1]))
    groups = {each: [each] for each in variables}
    holders: dict[int, _Pickled] = {}
    for variable in variables:
        if variable is largest and size_of(largest.parts[:1]) >= LARGE:
            everything = {n: each for other in others for n, each in other.mutable_objects.items()}
            objects = largest.pickler.copied_among(everything)
        else:
            objects = variable.mutable_objects
        for other in {holders[number] for number in objects.keys() & holders.keys()}:
            if (theirs := groups[other]) is not (ours := groups[variable]):
                theirs += ours
                groups.update(dict.fromkeys(ours, theirs))
        holders.update(dict.fromkeys(objects, variable))
    # In order of name, so that the same values always give the same pickle.
    distinct = {id(group): group for group in groups.values()}.values()
    return [sorted(group, key=lambda each: each.keys) for group in distinct]


def holes_in(value: Any) -> list[Any]:
    """The objects within `value` that cannot travel, in the order of `Hole.kinds`."""
    capture = Capture(whole=False)
    capture.values[key := ("", "own")] = value
    try:
        with _stdlib.spawning(reducers.LentDescriptor):
            return [hole for hole, _ in _pickled_somehow(capture, key).pickler.holes.values()]
    except Exception:
        return [value]


def digest(key: Key, value: Any) -> bytes | None:
    capture = Capture(whole=False)
    capture.values[key] = value
    with contextlib.suppress(Exception):
        return _pickle_if_simple(key, value) or _pickled_somehow(capture, key).digest
    return None


def reduce_definition(value: Any) -> Reduced:
    """Reduce a function or class in a message, with the globals that it uses as they are now."""
    capture = Capture(whole=False)
    source = by_value.current()
    is_function = type(value) is types.FunctionType
    is_named = not isinstance(value, type) and by_value.is_found_by_name(value)
    if is_named and value.__module__ in by_value.MAIN_NAMES and not (source and source.is_guarded):
        capture.add_globals([value.__qualname__.partition(".")[0]])
        return restore.receive_global, (_finish(capture), value.__qualname__)
    if not is_function or by_value.is_dispatcher(value):
        capture.add(ROOT, value)
        return restore.receive_root, (_finish(capture),)
    if by_value.home_of(value) != MAIN:
        return by_value.reduce_function(value)

    # Its defaults and closure stay in the message, where they may share objects with arguments.
    code, state = value.__code__, by_value.function_state(value)
    needs, imports = needs_of(code)
    names = {id(each): name for name, each in vars(sys.modules[MAIN]).items()}

    def by_name(default: Any) -> Any:
        """A default that is also a global must be that global in the worker too."""
        is_marker = type(default).__eq__ is object.__eq__ and not callable(default)  # type: ignore[comparison-overlap]
        if not is_marker or id(default) not in names or reducers.is_shared(default):
            return default
        needs.add(names[id(default)])
        return objects.Invocation(restore.script_global, names[id(default)])

    state["__defaults__"] = tuple(map(by_name, value.__defaults__ or ())) or None
    keywords = value.__kwdefaults__ or {}
    state["__kwdefaults__"] = {name: by_name(each) for name, each in keywords.items()} or None
    capture.add_globals(needs)
    pinned: frozenset[str] = frozenset()
    if source and source.is_guarded and not analysis.usage(code).writes:
        pinned = analysis.read_by_definitions(source) & needs
    arguments = _finish(capture), [*imports], [*pinned], code, value.__closure__
    return restore.receive_function, arguments, state, None, None, by_value.fill_function


class WithCurrentGlobals:
    """Unpickles as `task`, and brings all the script's globals that it uses as they are now."""

    def __init__(self, task: object) -> None:
        self._task = task

    def __reduce__(self) -> Reduced:
        capture = Capture(whole=True)
        capture.add(ROOT, self._task)
        return restore.receive_root, (_finish(capture),)


def _finish(capture: Capture) -> tuple[Snapshot, Endpoint | None]:
    """The snapshot for a message, and the loan that keeps its large values until it arrives."""
    snapshot = capture.finish()
    return snapshot, in_flight.InFlightReference(
        lambda: capture.large
    ).endpoint if capture.large else None
