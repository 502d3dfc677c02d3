"""Take a snapshot of the program's variables, for a new worker or for a function in a message.

Each variable is pickled separately, so that a worker loads only what it needs. Variables that share
an object are then pickled again as one group, so that they share it in the worker too. An object
that cannot be pickled leaves a *hole*, and the rest of its variable still travels.

`Inheritance` is the snapshot that a new worker starts with. `reduce_definition` attaches a smaller
one to a function or class that a message sends by value.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import operator
import os
import re
import socket
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

from roving import _stdlib
from roving._core import in_flight
from roving._core.large_values import Stored
from roving._core.routing import Endpoint, here
from roving._core.state import (
    analysis,
    libraries,
    project,
    rebuild,
    resources,
    restore,
)
from roving._core.state.analysis import Position
from roving._core.state.pickler import (
    SHORT,
    PathPickler,
    PickledVariables,
    PicklingMode,
    Program,
    definition_of,
    needs_of,
    pickle_if_simple,
    pickle_variable,
    script_globals,
)
from roving._core.state.snapshot import (
    ASSIGNED,
    MAIN,
    REGISTERED,
    ROOT,
    Hole,
    Key,
    SnapshotEntry,
    Startup,
    StateSnapshot,
    VariableGroup,
    class_owner,
    settings_owner,
)
from roving._core.wire import by_value, pickling
from roving._core.wire.by_value import MainScript, Reduced
from roving._core.wire.frames import LARGE, Parts, size_of
from roving._core.wire.pickling import summarise

_MOST_FUNCTIONS = 4096
_GENERATORS = "Random", "RandomState", "Generator"

_functions: dict[Key, tuple[list[object], PickledVariables]] = {}
_large: weakref.WeakValueDictionary[bytes, _LargePickle] = weakref.WeakValueDictionary()
_newest_large: dict[Key, _LargePickle] = {}
_inheritances: weakref.WeakSet[Inheritance] = weakref.WeakSet()
"""The inheritances in use. While there is one, a large global in a message is stored once, and
workers fetch it.
"""
os.register_at_fork(after_in_child=_large.clear)


class _LargePickle:
    """A large pickle, which crosses once to each job that needs it."""

    def __init__(self, parts: Parts) -> None:
        self.endpoint = here.serve(Stored(parts).serve)
        weakref.finalize(self, here.withdraw, self.endpoint).atexit = False


def _pickle_with_cache(program: Program, key: Key) -> PickledVariables:
    """Pickle one variable, reusing the pickle of a function that has no state and has not changed.

    In a notebook every call of a pool sends its function this way.
    """
    value = program.values[key]
    if type(value) is not types.FunctionType or value.__closure__ or vars(value):
        return pickle_variable(program, key)
    defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    parts = [value, value.__code__, *defaults]
    earlier, pickled = _functions.get(key, ([], None))
    if pickled and len(earlier) == len(parts) and all(map(operator.is_, earlier, parts)):
        needs, pickled.pickler.imports = needs_of(value.__code__)
        pickled.pickler.needs |= needs
        return pickled
    pickled = pickle_variable(program, key)
    is_constant = by_value.SCALARS.issuperset(map(type, defaults)) and not pickled.pickler.classes
    if is_constant and by_value.home_of(value) == MAIN and len(_functions) < _MOST_FUNCTIONS:
        _functions[key] = parts, pickled
    return pickled


class Capture:
    """A snapshot under construction: `add` variables to it, and then `finish` it."""

    def __init__(self, whole: bool, folder: str | None = None) -> None:
        """Begin a snapshot. Unless `whole` is set, it omits definitions that workers already have.

        `folder` is the project's folder, if the workers' jobs have a copy of it somewhere else.
        """
        self.values: dict[Key, Any] = {}
        self.entries: dict[str, dict[str, SnapshotEntry]] = {}
        self.needs: set[str] = set()
        self.large: list[_LargePickle] = []
        self._whole, self._folder = whole, folder
        self._main = vars(sys.modules[MAIN])
        self._waiting: deque[Key] = deque()
        self._pickled: list[PickledVariables] = []
        self._resources: dict[str, Parts | Hole] = {}
        self.program = Program(self.values)

    def add(self, key: Key, value: Any) -> None:
        """Add a variable, unless it is a large one that the receiver is known to have."""
        # With no children, this process sends only to those that have what it was given.
        is_known = key in restore.large and not (self._whole or _inheritances)
        if is_known and key[0] == MAIN:
            self.needs.add(key[1])
        elif not is_known and key not in self.values:
            self.values[key] = value
            self._waiting.append(key)

    def add_globals(self, names: Iterable[str]) -> None:
        """Add those of the script's globals that exist and that a worker lacks."""
        for name in names:
            value = self._main.get(name, self)
            if value is not self and name not in project.WORKERS_OWN:
                if self._whole or not self._is_definition(name, value):
                    self.add((MAIN, name), value)
                else:
                    self.needs.add(name)

    def _is_definition(self, name: str, value: Any) -> bool:
        is_code = type(value) in (types.FunctionType, by_value.CACHED_FUNCTION)
        if is_code or issubclass(type(value), type):
            return value.__qualname__ == name and not by_value.is_needed(value)
        return self.program.rebuilt.get(id(value)) == name and by_value.defines(name)

    def finish(self, share_root: bool = False) -> StateSnapshot:
        """Pickle the variables, and all that they need in turn.

        Only a failure to pickle the root raises. Any other variable that fails is left as a hole.
        """
        with _stdlib.spawning(resources.LentDescriptor):
            while self._waiting:
                self._pickle(self._waiting.popleft())
            groups: list[VariableGroup] = []
            for alike in _sharing_objects(self._pickled):
                for each in alike:
                    digest = b"" if each.keys == [ROOT] else each.digest
                    self._enter(each.keys[0], (digest, len(groups)))
                groups.append(self._group(alike, share_root))
        snapshot = StateSnapshot(
            restore.depth, by_value.PYTHON, self.entries, groups, self._resources, [*self.needs]
        )
        self.values.clear()  # A message in flight keeps this capture, but must not keep its values.
        self._pickled.clear()
        return snapshot

    def _enter(self, key: Key, entry: SnapshotEntry) -> None:
        self.entries.setdefault(key[0], {})[key[1]] = entry

    def _pickle(self, key: Key) -> None:
        if simple := pickle_if_simple(key, self.values[key]):
            return self._enter(key, simple)
        try:
            pickled = _pickle_with_cache(self.program, key)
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
            owner = class_owner(by_value.token_of(kind), kind.__qualname__)
            for name, value in attributes.items():
                self.add((owner, name), value)
        return self.add_globals(pickled.pickler.needs)

    def _leave_hole(self, key: Key, error: Exception) -> None:
        """Replace a variable with one hole, when no single object within it is to blame."""
        if isinstance(error, RecursionError):
            error = resources.CannotBeRebuilt("it is nested too deeply to be pickled")
        self.values[key] = _Unpicklable(error.with_traceback(None))
        self._pickle(key)

    def _describe_holes(self, pickled: PickledVariables) -> None:
        """Record each of a variable's holes, and add the globals that rebuilding it would read."""
        (key,), (whole,), holes = pickled.keys, pickled.values, pickled.pickler.holes
        kinds = [type(value).__name__ for value, _ in holes.values()]
        attributes = {id(value): name for name, value in project.own_attributes(whole).items()}
        for position, (token, (value, error)) in enumerate(holes.items()):
            if key == ROOT:
                raise error
            can_be_rebuilt = not isinstance(error, resources.CannotBeRebuilt)
            is_plain = type(error) in (TypeError, resources.CannotBeRebuilt)
            problem = str(error) if is_plain else summarise(error)
            hole = Hole(
                key, kinds, position, attributes.get(id(value), ""), problem, can_be_rebuilt
            )
            self._resources.setdefault(token, hole)
        if key[0] == MAIN or ":" in key[0]:
            self.add_globals(self.program.needs_to_rebuild(definition_of(key)))

    def _group(self, alike: list[PickledVariables], share_root: bool) -> VariableGroup:
        """Pickle variables that share objects as one group, and store it apart if it is large."""
        keys = [each.keys[0] for each in alike]
        needs = [*set().union(*(each.pickler.needs for each in alike))]
        imports = [*set().union(*(each.pickler.imports for each in alike))]
        whole = alike[0]
        if len(alike) > 1:
            modes = [each.mode for each in alike if each.keys != [ROOT]]
            whole = PickledVariables(
                self.program, keys, PicklingMode(*map(any, zip(*modes, strict=True)))
            )
            if whole.pickler.holes.keys() - self._resources.keys():  # The root needs its hooks.
                whole = PickledVariables(self.program, keys, PicklingMode(uses_hooks=True))
        parts = self._with_paths_apart(whole)
        details = needs, imports, whole.pickler.has_finalizers
        if size_of(parts) < LARGE:
            return VariableGroup(keys, [bytes(part) for part in parts], *details)
        if (keys == [ROOT] and not share_root) or not (self._whole or _inheritances):
            return VariableGroup(keys, parts, *details)
        identity = whole.digest + os.fsencode(self._folder or "")
        large = _large.get(identity) or _large.setdefault(identity, _LargePickle(parts))
        self.large.append(large)
        if not self._whole:
            _newest_large[keys[0]] = large
        return VariableGroup(keys, large.endpoint, *details)

    def _with_paths_apart(self, whole: PickledVariables) -> Parts:
        """Return the pickle, with paths into the project marked so that a job can relocate them.

        A large pickle is searched for paths only if the job is known to have a copy of the project.
        """
        stream = memoryview(whole.parts[0])
        folder = self._folder or (os.getcwd() if stream.nbytes < LARGE else "/")
        # After pickle's opcode for a string, since every function's code names its file too.
        pattern = re.escape(name := os.fsencode(folder))
        pattern = rb"%s(?:(?<=\x8c.%s)|(?<=X.{4}%s))" % (pattern, pattern, pattern)
        if name == b"/" or not re.search(pattern, stream, re.DOTALL):
            return whole.parts
        pickler = PathPickler(self.program, whole.keys, whole.mode)
        pickler.folder = folder
        return pickler.dump_values(whole.values)


class _Unpicklable:
    """Stands for a whole variable that cannot be pickled, and raises its error again."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._error


def _sharing_objects(variables: list[PickledVariables]) -> list[list[PickledVariables]]:
    """Group the variables so that no two groups hold the same mutable object."""
    if len(variables) < 2:
        return [variables] if variables else []
    *others, largest = variables = sorted(variables, key=lambda each: size_of(each.parts[:1]))
    groups = {each: [each] for each in variables}
    holders: dict[int, PickledVariables] = {}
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
    # Sort by name, so that the same values always give the same pickle.
    distinct = {id(group): group for group in groups.values()}.values()
    return [sorted(group, key=lambda each: each.keys) for group in distinct]


# What a new worker inherits.


class Inheritance:
    """The program's state as new workers will find it. Close it once none can need it."""

    def __init__(self, root: object, is_for_many: bool, folder: str | None) -> None:
        """Capture the state for workers that are to run `root`; `folder` is as for `Capture`."""
        capture = Capture(whole=True, folder=folder)
        capture.add(ROOT, root)
        startup = _add_program(capture)
        self.variables = libraries.changed_variables()
        finish = functools.partial(Capture.finish, share_root=is_for_many)
        snapshot, self.references = in_flight.record(finish, capture, reusable=is_for_many)
        self.parts = pickling.pack([*restore.inherited, (snapshot, startup)])
        self._large = capture.large
        _inheritances.add(self)

    def close(self) -> None:
        in_flight.end(self.references)
        self._large, self.parts = [], ()
        _inheritances.discard(self)
        if not _inheritances:
            _newest_large.clear()


def _add_program(capture: Capture) -> Startup:
    """Add the variables of the project's modules and of the script, and libraries' settings."""
    modules = project.modules()
    for module_name, module in modules.items():
        for name, value in project.variables(module):
            if not _is_unseeded_generator(module, name, value):
                capture.add((module_name, name), value)
    for library, name, value in libraries.settings():
        capture.add((settings_owner(library), name), value)
    for module_name in (MAIN, *modules):
        for library, path in analysis.patched_attributes(sys.modules[module_name]):
            with contextlib.suppress(AttributeError):
                value = project.read(sys.modules[library], path)
                capture.add((settings_owner(library), f"{ASSIGNED}{path}"), value)
    paths = {name: str(module.__file__) for name, module in modules.items()}
    has_sqlite = "sqlite3" in sys.modules
    startup = Startup([], [], paths, has_sqlite)
    if source := by_value.current():  # In a notebook, each function brings what it uses.
        _add_script(capture, source)
        statements = _add_changes_to_libraries(capture, source)
        startup = Startup([*dict.fromkeys(analysis.imports(source))], statements, paths, has_sqlite)
    # IPython's `autoreload` follows edits, and may do so without a reload.
    if restore.depth or (not source and "IPython.extensions.autoreload" in sys.modules):
        return startup
    modified = {name: project.sources[name].modified for name in modules}
    edited = {}
    for name in () if source else modules:
        if project.was_edited_before_first_look(name):
            edited[name] = False
        elif project.modified(paths[name]) != modified[name]:
            edited[name] = True
    sources = here.serve_workers(_send_sources, "sources")
    return startup._replace(modified=modified, sources=sources, edited=edited)


async def _send_sources(stream: socket.socket, origin: str) -> None:
    texts = {name: source.text for name, source in project.sources.copy().items()}
    await Stored([marshal.dumps(texts)]).serve(stream, origin)


def _add_script(capture: Capture, source: MainScript) -> None:
    """Add the script's globals that a task could name. Each brings in the globals that it reads."""
    main = sys.modules[MAIN]
    # Functions that this worker has yet to load may read any, as may a module that imports it.
    is_all_needed = restore.depth or any(each is main for each in capture.values.values())
    only_called = analysis.only_called(source.source)
    for name, value in script_globals().items():
        if _is_unseeded_generator(main, name, value):
            capture.program.rebuilt[id(value)] = name
        is_cheap = type(value) in by_value.SCALARS and sys.getsizeof(value) < SHORT
        may_be_task = callable(value) and name not in only_called
        if is_all_needed or is_cheap or may_be_task or type(value) is types.ModuleType:
            capture.add_globals([name])


def _add_changes_to_libraries(capture: Capture, source: MainScript) -> list[tuple[str, Position]]:
    """Add what the script has registered with libraries, and return its calls to configure them."""
    main = vars(sys.modules[MAIN])
    for library, name in analysis.registered(source.source, main):
        if id(main[name]) in capture.program.rebuilt:
            capture.add((settings_owner(library), f"{REGISTERED}{name}"), main[name])
    statements = [*analysis.settings(source, main)]
    for _, position in statements:
        capture.add_globals(needs_of(analysis.compile_only(source, frozenset([position])))[0])
    return statements


def _is_unseeded_generator(module: types.ModuleType, name: str, value: Any) -> bool:
    """Whether a global is a random generator with no seed, of which each worker makes its own."""
    if type(value).__name__ not in _GENERATORS:
        return False
    is_rebuildable = module is not sys.modules[MAIN] or by_value.defines(name)
    return is_rebuildable and analysis.is_unseeded(project.source_of(module.__name__), name)


# Functions and classes in messages.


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

    # Defaults and closures stay in the message, where they may share objects with arguments.
    code, state = value.__code__, by_value.function_state(value)
    needs, imports = needs_of(code)
    names = {id(each): name for name, each in vars(sys.modules[MAIN]).items()}

    def by_name(default: Any) -> Any:
        """Refer by name to a default that is also a global, so that it is that global there too."""
        is_marker = type(default).__eq__ is object.__eq__ and not callable(default)  # type: ignore[comparison-overlap]
        if not is_marker or id(default) not in names or resources.is_shared(default):
            return default
        needs.add(names[id(default)])
        return pickling.CallOnLoad(restore.script_global, names[id(default)])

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
    """Unpickles as `task`, and brings the current values of the script's globals that it uses."""

    def __init__(self, task: object) -> None:
        self._task = task

    def __reduce__(self) -> Reduced:
        capture = Capture(whole=True)
        capture.add(ROOT, self._task)
        return restore.receive_root, (_finish(capture),)


def _finish(capture: Capture) -> tuple[pickling.CallOnLoad, Endpoint | None]:
    """Finish the snapshot for a message, in a form that unpickles as a `restore.Attachment`."""
    loader = pickling.CallOnLoad(rebuild.RebuildingLoader, capture.finish())
    if not capture.large:
        return loader, None
    return loader, in_flight.InFlightReference(lambda: capture.large).endpoint
