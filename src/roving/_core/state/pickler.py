"""The pickler for variables, which keeps what a fork would: identity, views and open files.

As it goes, it notes which other globals, modules and resources a worker needs in order to use the
variable. Where an object cannot be pickled it leaves a hole, which `rebuild` tries to fill.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib
import io
import itertools
import operator
import os
import pickle
import re
import sys
import types
import weakref
from collections import deque
from importlib.util import source_hash
from typing import Any, NamedTuple

from roving import _stdlib
from roving._core.state import analysis, objects, project, resources, restore
from roving._core.state.snapshot import MAIN, ROOT, Key
from roving._core.wire import by_value, pickling
from roving._core.wire.by_value import MainScript, Reduced
from roving._core.wire.frames import Parts

_SMALL_ARRAY = 1 << 20  # bytes
SHORT = 1024  # characters
# Copies of their parts would make an object that looks whole and does not work.
_OPAQUE = {
    "_io._IOBase", "asyncio.events.AbstractEventLoop", "concurrent.futures._base.Executor",
    "ctypes.CDLL", "multiprocessing.managers.BaseManager", "multiprocessing.process.BaseProcess",
    "subprocess.Popen", "threading.Thread",
}  # fmt: skip
# Two variables that hold the same one of these need not be loaded together.
_IMMUTABLE = {
    "builtins.str", "builtins.bytes", "builtins.tuple", "builtins.frozenset", "builtins.type",
    "builtins.code", "builtins.module", "builtins.builtin_function_or_method", "enum.Enum",
    "logging.Logger", "numpy.dtype", "numpy.generic", "numpy.ufunc", "re.Pattern", "torch.dtype",
}  # fmt: skip

_REDUCERS = resources.REDUCERS | objects.REDUCERS

_references: dict[Key, tuple[object, bytes]] = {}
"""The pickle of each variable that holds a module, or a function or class that goes by name."""
_tokens: dict[int, tuple[weakref.ref[Any], str]] = {}


class Program:
    """The facts about the program that picklers share, cached while one snapshot is taken."""

    def __init__(self, values: dict[Key, Any]) -> None:
        """Describe the program for a snapshot of the variables in `values`."""
        self.values = values
        self._main, self._script = vars(sys.modules[MAIN]), by_value.current()
        self._homes: dict[type, dict[int, tuple[str, str]]] = {}
        self._classes: dict[type, tuple[bool, bool]] = {}
        self.rebuilt = _made_by_libraries(self._script, self._main)
        """The names, by id of value, of the globals that a worker makes from their statements."""

    def needs_to_rebuild(self, name: str) -> set[str]:
        """Return the globals that are read by the statements that make the global `name`."""
        code = self._script and analysis.rebuilding_code(self._script, name)
        return needs_of(code)[0] - {name} if code else set()

    def home_of(self, value: Any) -> tuple[str, str] | None:
        """Return `analysis.home_of_instance(value)`, with one search for each class."""
        if (kind := type(value)) not in self._homes:
            self._homes[kind] = analysis.instances_at_home(kind)
        return self._homes[kind].get(id(value))

    def describe_class(self, kind: type) -> tuple[bool, bool]:
        """Whether its instances are only their attributes, and whether it has pickling hooks."""
        if kind not in self._classes:
            self._classes[kind] = objects.is_only_attributes(kind), objects.has_pickling_hooks(kind)
        return self._classes[kind]

    def shared_memory_over(self, mapping: Any) -> Any:
        """Return the global `SharedMemory` that owns `mapping`, or else `mapping` itself."""
        for each in (*self._main.values(), *self.values.values()):
            if type(each).__name__ == "SharedMemory" and each.buf and each.buf.obj is mapping:
                return each
        return mapping

    def is_global(self, value: Any) -> bool:
        return any(value is each for each in (*self._main.values(), *self.values.values()))


def _made_by_libraries(source: MainScript | None, main: dict[str, Any]) -> dict[int, str]:
    """Find the script's definitions that a library helped to make, which a worker runs again."""
    if not source:
        return {}
    return {
        id(value): name
        for name in analysis.decorators(source.source)
        if (value := main.get(name)) is not None and _is_made_by_library(source, name, id(value))
    }


@functools.lru_cache(4096)
def _is_made_by_library(source: MainScript, name: str, identity: int) -> bool:
    """Whether a library's decorator or metaclass made this definition, and it can be run again.

    `identity` is only part of the cache's key, in case the script has replaced the value.
    """
    main = vars(sys.modules[MAIN])
    decorators = analysis.decorators(source.source)[name]
    used = filter(None, (analysis.library_of(main.get(each[0])) for each in decorators))
    is_managed = issubclass(type(main[name]), type) and project.is_managed_by_library(main[name])
    is_made = is_managed or any(map(project.is_third_party, used))
    return is_made and analysis.rebuilding_code(source, name) is not None


def _token_of(value: object) -> str:
    """Return a name for this very object, which a later one at the same address will not have."""
    number = id(value)
    if number not in _tokens:
        try:
            watch = weakref.ref(value, lambda _: _tokens.pop(number, None))
        except TypeError:
            return f"{type(value).__name__}@{number}"
        _tokens[number] = watch, os.urandom(8).hex()
    return _tokens[number][1]


@functools.lru_cache(1024)
def _has_identity(kind: type) -> bool:
    return _IMMUTABLE.isdisjoint(pickling.class_names(kind))


class PicklingMode(NamedTuple):
    """How instances of the user's classes are pickled. The defaults are tried first."""

    uses_hooks: bool = False
    """Whether to call their `__getstate__` and similar hooks, and to leave out functions' caches.
    """
    is_flat: bool = False
    """Whether to pickle them one after another, so that deep nesting cannot overflow the stack."""


class VariablePickler(pickling.Pickler):
    """Pickles some variables, and notes what else a worker must have in order to use them."""

    def __init__(self, program: Program, keys: list[Key], mode: PicklingMode) -> None:
        super().__init__()
        self._mode = mode
        self._postponed: deque[Any] | None = deque() if mode.is_flat else None
        self.has_skipped_hooks = False
        self._program = program
        self._definitions = {definition_of(key) for key in keys}
        self._takes_sockets = True
        self.needs: set[str] = set()
        self.imports: set[str] = set()
        self.holes: dict[str, tuple[Any, Exception]] = {}
        self.resources: dict[str, Any] = {}
        self.classes: dict[type, dict[str, Any]] = {}
        """The classes that were pickled as outlines, with the attributes that are to follow."""
        self.has_finalizers = False
        self._not_copied: set[int] = set()

    def dump_values(self, values: list[Any]) -> Parts:
        # A library's client would share its connection with the driver's, and mix their replies.
        self._takes_sockets = not any(project.is_third_party(type(v).__module__) for v in values)
        self.dump(values if self._postponed is None else objects.Flattened(values, self._postponed))
        return self.parts()

    def mutable_objects(self) -> dict[int, Any]:
        """Return, by id, the objects that were copied and whose identity matters."""
        with resources.collector_paused():
            memo: dict[int, Any] = self.memo.copy()
            kinds: set[Any] = {type(each) for _, each in memo.values()}
            kinds = {kind for kind in kinds if _has_identity(kind)}
            found = {number: each for number, (_, each) in memo.items() if type(each) in kinds}
        for number in self._not_copied:
            found.pop(number, None)
        return found

    def copied_among(self, objects: dict[int, Any]) -> dict[int, Any]:
        """Return those of `objects` that were copied. This clears the pickler's memo.

        Listing a million objects takes longer than pickling them. But the memo holds a reference to
        each, so the copied ones are those that lose a reference when the memo is cleared.
        """
        before = [*map(sys.getrefcount, objects.values())]
        self.clear_memo()
        after = map(sys.getrefcount, objects.values())
        changed = itertools.compress(objects, map(operator.ne, before, after))
        return {number: objects[number] for number in changed}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is resources.Unavailable:
            return kind, (resources.problem_of(value),)
        if name := self._program.rebuilt.get(id(value)):
            return self._reduce_rebuilt(value, name)
        if kind is types.FunctionType or kind is by_value.CACHED_FUNCTION or issubclass(kind, type):
            return self._reduce_code(value)
        if kind is types.BuiltinFunctionType:
            return NotImplemented
        try:
            return self._reduce_instance(value)
        except RecursionError:
            raise
        except Exception as error:
            self.holes[token := _token_of(value)] = value, error.with_traceback(None)
            return restore.resource, (token,)

    def _reduce_rebuilt(self, value: Any, name: str) -> Reduced:
        if name not in self._definitions:
            return self._refer_to(value, name)
        self.needs |= self._program.needs_to_rebuild(name)
        if not isinstance(value, type):
            return restore.rebuilt, (name, None)
        self.classes[value] = project.plain_attributes(value) | project.subclasses_of(value)
        return restore.rebuilt, (name, by_value.token_of(value))

    def _reduce_code(self, value: Any) -> Any:
        if type(value) in copyreg.dispatch_table:
            return NotImplemented
        if by_value.is_needed(value):
            return self.reduce_definition(value)
        if value.__module__ in by_value.MAIN_NAMES:
            if value.__qualname__.partition(".")[0] in self._definitions:
                return self.reduce_definition(value)
            return self._refer_to(value, value.__qualname__)
        if type(value) is types.FunctionType and by_value.home_of(value) == MAIN:
            return self.send_by_value(value)  # It wraps a module's function, and took its place.
        self._not_copied.add(id(value))
        return NotImplemented

    def _refer_to(self, value: Any, name: str) -> Reduced:
        self._not_copied.add(id(value))
        self.needs.add(name.partition(".")[0])
        return restore.script_global, (name,)

    def send_by_value(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes[value] = by_value.attributes_of(value) | project.subclasses_of(value)
            hints = self.classes[value].get("__annotations__", {}).values()
            self.needs.update(re.findall(r"\w+", " ".join(h for h in hints if type(h) is str)))
            # A library's metaclass may read the bases' attributes as it makes the class.
            is_ctypes = type(value).__module__ == "_ctypes"
            is_plain = not is_ctypes and not project.is_managed_by_library(value)
            begin = is_plain and pickling.CallOnLoad(restore.begin_class)
            return restore.make_class, (
                begin,
                project.earlier_siblings_of(value),
                by_value.outline_of(value),
            )
        if type(value) is not types.FunctionType:
            calls = [] if self._mode.uses_hooks else objects.cached_calls(value)
            self.has_skipped_hooks |= bool(calls)
            make, arguments, state = by_value.reduce_cached_function(value)
            if not calls:
                return make, arguments, state
            return make, arguments, (state, calls), None, None, objects.fill_cached_function
        if by_value.is_dispatcher(value):
            return by_value.reduce_dispatcher(value)
        if by_value.home_of(value) == MAIN:
            needs, imports = needs_of(value.__code__)
            self.needs |= needs
            self.imports |= imports
        return by_value.reduce_function(value)

    def _reduce_instance(self, value: Any) -> Any:
        kind = type(value)
        names = pickling.class_names(kind)  # type: ignore[arg-type]
        if reduced := resources.reduce_standard_stream(value):
            return reduced
        if "logging.Handler" in names:
            # Imported here, since it imports `logging`, which most workers never need.
            from roving._core.state import logs

            return logs.reduce_handler(value)
        if kind is project.CachedCalls:
            self.has_skipped_hooks = True
            calls = [] if self._mode.uses_hooks else objects.cached_calls(value.cached)
            return objects.cache_filler, (calls,)
        if resources.is_file(value):
            return self._reduce_resource(value, resources.LentFile(value))
        if resources.is_shared(value):
            if "socket.socket" in names and not self._takes_sockets:
                raise TypeError("it holds an open connection")
            return self._reduce_resource(value, value)
        if reduced := self._reduce_view(value, names):
            return reduced
        if home := self._program.home_of(value):
            self._not_copied.add(id(value))
            return getattr, (pickling.CallOnLoad(importlib.import_module, home[0]), home[1])
        if registered := copyreg.dispatch_table.get(kind):
            return registered(value)
        for reducer in filter(None, map(_REDUCERS.get, names)):
            if reduced := reducer(value):
                return reduced
        is_opaque = not _OPAQUE.isdisjoint(names) and kind not in (io.BytesIO, io.StringIO)
        if is_opaque and value is not self._program.values.get(ROOT):
            raise TypeError(f"a {kind.__name__} belongs to the process that made it")
        self.has_finalizers |= project.has_finalizer(value)
        if not self._mode.uses_hooks and (reduced := self._reduce_as_it_is(value, names)):
            return reduced
        reduced = super().reducer_override(value)
        return value.__reduce_ex__(5) if reduced is NotImplemented else reduced

    def _reduce_as_it_is(self, value: Any, names: tuple[str, ...]) -> Reduced | None:
        kind, is_array = type(value), "numpy.ndarray" in names[1:2]
        if is_array and project.is_users(kind) and project.own_attributes(value):
            return objects.reduce_array_subclass(value, kind.__mro__[1])
        is_plain, has_hooks = self._program.describe_class(kind)
        if not is_plain or not (has_hooks or self._mode.is_flat):
            return None
        self.has_skipped_hooks |= has_hooks
        return objects.reduce_attributes(value, self._postponed)

    def _reduce_resource(self, value: Any, stand_in: Any) -> Reduced:
        self._not_copied.add(id(value))
        self.resources[token := _token_of(value)] = stand_in
        return restore.resource, (token,)

    def _reduce_view(self, value: Any, names: tuple[str, ...]) -> Reduced | None:
        if "numpy.ndarray" not in names:
            is_part = names[0] == "builtins.memoryview" or _stdlib.CTYPES_OBJECT in names
            is_shared = is_part and resources.is_shared(owner := resources.owner_of_memory(value))
            return resources.reduce_part(value, owner) if is_shared else None
        owner = resources.owner_of_memory(value)
        if owner is value:
            is_mapped = names[0] == "numpy.memmap" and value.filename and value.mode != "c"
            return resources.reduce_mapped_file(value) if is_mapped else None
        if names[0] not in ("numpy.ndarray", "numpy.memmap") or value.dtype.hasobject:
            return None
        if resources.is_shared(owner := self._program.shared_memory_over(owner)):
            return resources.reduce_view(value, owner)
        if not hasattr(owner, "flags") or not owner.flags.forc:
            return None
        # A few rows of a large array that nothing else holds are better sent alone.
        is_wanted = owner.nbytes <= _SMALL_ARRAY or self._program.is_global(owner)
        is_wanted |= type(owner).__name__ == "memmap"
        return resources.reduce_view(value, owner) if is_wanted else None


class PathPickler(VariablePickler):
    """A pickler that marks paths within the project, which a job may have in another folder."""

    folder = ""

    def persistent_id(self, value: Any) -> str | None:
        return value if type(value) is str and value.startswith(self.folder) else None


def definition_of(key: Key) -> str:
    """Return the script's global that this variable is, or whose class has it as an attribute."""
    owner, name = key
    return name if owner == MAIN else owner.partition(":")[2].partition(".")[0]


def needs_of(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Return the script's globals that `code` reads, and the submodules that it reaches by them."""
    used, main = analysis.usage(code), vars(sys.modules[MAIN])
    names = set(script_globals() if used.is_dynamic else used.reads)
    packages = [each for each in map(main.get, names) if type(each) is types.ModuleType]
    below = (analysis.submodules(package.__name__, used.attributes) for package in packages)
    return names, set().union(*below)


def script_globals() -> dict[str, Any]:
    """Return the script's globals, less those of the import system and of IPython."""
    found = project.globals_of(sys.modules[MAIN])
    if shell := found.get("get_ipython"):  # IPython's names hold the output of every cell.
        hidden = shell().user_ns_hidden
        return {name: value for name, value in found.items() if name not in hidden}
    return found


# One variable at a time.


class PickledVariables:
    """The pickle of one or more variables, with the pickler that made it."""

    def __init__(self, program: Program, keys: list[Key], mode: PicklingMode) -> None:
        self.keys, self.values, self.mode = keys, [program.values[key] for key in keys], mode
        self.pickler = VariablePickler(program, keys, mode)
        self.parts = self.pickler.dump_values(self.values)

    @functools.cached_property
    def digest(self) -> bytes:
        # The hash that bytecode files use. Importing hashlib would slow the start of every pool.
        return source_hash(b"".join(map(source_hash, self.parts)))

    @functools.cached_property
    def mutable_objects(self) -> dict[int, Any]:
        return self.pickler.mutable_objects()


def pickle_variable(program: Program, key: Key) -> PickledVariables:
    """Pickle one variable in the most faithful mode that works.

    The root holds a call's arguments, which go through their classes' hooks as in any message.
    """
    mode = PicklingMode(uses_hooks=key == ROOT)
    try:
        pickled = PickledVariables(program, [key], mode)
    except RecursionError:
        pickled = PickledVariables(program, [key], PicklingMode(is_flat=True))
    if pickled.pickler.holes and pickled.pickler.has_skipped_hooks:
        return PickledVariables(program, [key], PicklingMode(uses_hooks=True))
    return pickled


def pickle_if_simple(key: Key, value: Any) -> bytes | None:
    """Pickle a number, a short string or something imported; return None for anything else."""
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


def holes_in(value: Any) -> list[Any]:
    """Return the objects within `value` that cannot be pickled, in the order of `Hole.kinds`."""
    key = "", "own"
    try:
        with _stdlib.spawning(resources.LentDescriptor):
            holes = pickle_variable(Program({key: value}), key).pickler.holes
            return [hole for hole, _ in holes.values()]
    except Exception:
        return [value]


def digest(key: Key, value: Any) -> bytes | None:
    """Return the digest that a snapshot would have for `value`, or None if it cannot be pickled."""
    with contextlib.suppress(Exception):
        return pickle_if_simple(key, value) or pickle_variable(Program({key: value}), key).digest
    return None
