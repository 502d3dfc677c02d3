"""Tell the project's own modules from libraries, and list the variables that a program can change.

A variable's name is a path, such as `Model.rate`, which `read` and `write` follow.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import functools
import json
import linecache
import os
import sys
import types
import warnings
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from roving import _stdlib
from roving._core.wire import by_value

WORKERS_OWN = {
    "__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__", "__spec__",
}  # fmt: skip
_IMPORT_SYSTEM_NAMES = WORKERS_OWN | {
    "__doc__", "__path__", "__annotations__", "__warningregistry__", "__getattr__", "__dir__",
    "__annotate__", "__conditional_annotations__",
}  # fmt: skip
# These stand in a path for state that is not an attribute.
_REGISTERED, _SUBCLASSES, _CACHED = "(registered)", "(subclasses)", "(cached)"
_CONTAINERS = list, tuple, set, frozenset


def modules() -> dict[str, types.ModuleType]:
    """The project's modules that have been imported, less the script."""
    main = sys.modules["__main__"]
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] not in sys.stdlib_module_names
        and module is not main
        and is_own(name)
        and vars(module).get("__name__") == name
    }


def is_own(name: str) -> bool:
    """Whether a module is the script, or was imported from source that no index installed."""
    if name in by_value.MAIN_NAMES:
        return True
    module = sys.modules.get(name)
    if not issubclass(type(module), types.ModuleType):
        return False
    path = object.__getattribute__(module, "__dict__").get("__file__")  # It may be a lazy module.
    return isinstance(path, str) and _is_own_file(name, path)


def is_users(kind: type) -> bool:
    """Whether a class is defined in the script or in one of the project's modules."""
    return is_own(kind.__module__)


def is_users_function(value: object) -> bool:
    return type(value) is types.FunctionType and is_own(value.__globals__.get("__name__", ""))


def has_finalizer(value: object) -> bool:
    return hasattr(type(value), "__del__") and is_users(type(value))


def is_third_party(name: str) -> bool:
    return name.partition(".")[0] not in sys.stdlib_module_names and not is_own(name)


@functools.cache
def _is_own_file(name: str, path: str) -> bool:
    package = name.partition(".")[0]
    if package in ("roving", "_roving", "sitecustomize") or not path.endswith(".py"):
        return False
    folder = path
    for _ in range(1 + name.count(".") + path.endswith("__init__.py")):
        folder = os.path.dirname(folder)
    return _is_own_package(package, folder)


@functools.cache
def _is_own_package(package: str, folder: str) -> bool:
    if not os.path.isdir(folder) or folder == os.path.dirname(os.__file__):
        return False
    if (local := _installed_from_folders(folder)) is not None:
        return package in local
    return {"site-packages", "dist-packages"}.isdisjoint(folder.split(os.sep))


@functools.cache
def _installed_from_folders(folder: str) -> set[str] | None:
    """The packages that `pip install .` put in a folder, or None if nothing is installed there."""
    try:
        records = [f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return None
    if not records or os.path.realpath(folder) == os.path.realpath(sys.path[0]):
        return None
    packages = set()
    for record in records:
        with contextlib.suppress(OSError, ValueError), open(f"{record}/direct_url.json") as origin:
            # conda's packages were built from folders too.
            with open(f"{record}/INSTALLER") as installer:
                is_local = "dir_info" in json.load(origin) and "conda" not in installer.read()
            with open(f"{record}/RECORD") as files:
                packages |= {line.split("/")[0].split(".")[0] for line in files if is_local}
    return packages


class Source(NamedTuple):
    """A module's file as it was when this process first looked, which later edits do not change."""

    spec: object
    """The module's `__spec__`, which a reload replaces."""
    modified: int
    text: str


sources: dict[str, Source] = {}


def source_of(name: str) -> str:
    """The source of the script or of a module, or nothing if it has none."""
    if name in by_value.MAIN_NAMES:
        return current.source if (current := by_value.current()) else ""
    attributes = own_attributes(sys.modules.get(name))
    spec, path = attributes.get("__spec__"), attributes.get("__file__") or ""
    if name not in sources or sources[name].spec is not spec:
        linecache.checkcache(path)
        sources[name] = Source(spec, modified(path), "".join(linecache.getlines(path)))
    return sources[name].text


def modified(path: str) -> int:
    """Return a file's time of modification in nanoseconds, or 0 if it is gone."""
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


_as_imported: set[tuple[str, int]] = set()


def was_edited_before_first_look(name: str) -> bool:
    """Whether a module runs other code than its entry in `sources`, which is then dropped."""
    module, source = sys.modules[name], sources[name]
    cached = vars(module).get("__cached__") or ""
    is_plain = type(vars(module).get("__loader__")) is SourceFileLoader  # Others may rewrite code.
    if (name, source.modified) in _as_imported or not is_plain:
        return False
    # An import of this text would have left newer bytecode.
    if modified(cached) < source.modified and _runs_other_code(module, source.text):
        del sources[name]
        return True
    _as_imported.add((name, source.modified))
    return False


def _runs_other_code(module: types.ModuleType, text: str) -> bool:
    """Whether one of a module's functions or methods differs from that of its name in `text`."""
    path = str(module.__file__)
    try:
        with warnings.catch_warnings(action="ignore"):
            codes = [compile(text, path, "exec", dont_inherit=True)]
    except SyntaxError:
        return True
    written: dict[str, list[object]] = {}
    for code in codes:
        codes += (each for each in code.co_consts if type(each) is types.CodeType)
        written.setdefault(code.co_qualname, []).append(_without_lines(code))
    for qualified_name, versions in written.items():
        value: Any = module
        for part in qualified_name.split("."):
            value = own_attributes(value).get(part)
        if isinstance(value, staticmethod | classmethod | property):
            value = value.fget if isinstance(value, property) else value.__func__
        value = own_attributes(value).get("__wrapped__", value)
        if type(value) is types.FunctionType:
            live = value.__code__
            is_this = (live.co_filename, live.co_qualname) == (path, qualified_name)
            if is_this and _without_lines(live) not in versions:
                return True
    return False


def _without_lines(code: types.CodeType) -> object:
    constants = [_without_lines(c) if type(c) is types.CodeType else c for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, [(type(c), c) for c in constants]


def globals_of(module: types.ModuleType) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).copy().items()
        if isinstance(name, str) and name not in _IMPORT_SYSTEM_NAMES
    }


def variables(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """Yield a module's globals, and the state of the classes and functions that it defines.

    Their names are paths, such as `Model.rate` or `score.__defaults__`, for `read` and `write`.
    """
    seen: set[int] = set()
    for name, value in globals_of(module).items():
        if _is_defined_as(value, module.__name__, name):
            yield from _inside(value, name, seen)
        else:
            yield name, value


def _is_defined_as(value: Any, module: str, qualified_name: str) -> bool:
    if type(value) is types.FunctionType:
        is_named = (value.__module__, value.__qualname__) == (module, qualified_name)
        return is_named and not _is_from_script(value)
    if issubclass(type(value), type):
        return (value.__module__, value.__qualname__) == (module, qualified_name)
    own = own_attributes(value)  # A decorator's object, such as `jax.jit` or `cache` gives.
    return (own.get("__module__"), own.get("__qualname__")) == (module, qualified_name)


def _inside(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if issubclass(type(value), type):
        yield from _inside_class(value, path, seen)
        return
    parts: dict[str, Any] = {}
    if type(value) is types.FunctionType:
        parts = {name: getattr(value, name) for name in ("__defaults__", "__kwdefaults__")}
        parts = {name: part for name, part in parts.items() if part}
        if is_users_function(value):  # A library's closures are its own.
            parts |= vars(value)
            for number, cell in enumerate(value.__closure__ or ()):
                with contextlib.suppress(ValueError):
                    parts[str(number)] = cell.cell_contents
        if by_value.is_dispatcher(value):
            parts[_REGISTERED] = dict(value.registry)  # type: ignore[attr-defined]
    elif type(value) is by_value.CACHED_FUNCTION and value.cache_info().currsize:
        parts[_CACHED] = CachedCalls(value)
    elif isinstance(value, staticmethod | classmethod):
        parts = {"__func__": value.__func__}
    if wrapped := own_attributes(value).get("__wrapped__"):
        parts["__wrapped__"] = wrapped
    for name, part in parts.items():
        if type(part) is types.FunctionType:
            yield from _inside(part, f"{path}.{name}", seen)
        elif not issubclass(type(part), type):
            yield f"{path}.{name}", part


def _inside_class(kind: type, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    is_managed = is_managed_by_library(kind)
    state = subclasses_of(kind)
    if isinstance(kind, enum.EnumType):
        state |= by_value.state_of_members(kind)
    yield from ((f"{path}.{name}", value) for name, value in state.items())
    for name, value in vars(kind).copy().items():
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if _is_defined_as(function, kind.__module__, f"{kind.__qualname__}.{name}"):
            yield from _inside(value, f"{path}.{name}", seen)
        elif _is_from_script(value.fget if type(value) is property else function):
            yield f"{path}.{name}", value
        elif _is_reserved(name) or isinstance(kind, enum.EnumType):
            continue
        elif is_plain_data(value) or not (is_managed or _is_descriptor(value)):
            yield f"{path}.{name}", value


def _is_from_script(value: Any) -> bool:
    is_function = type(value) is types.FunctionType
    return is_function and value.__globals__.get("__name__") in by_value.MAIN_NAMES


def subclasses_of(kind: type) -> dict[str, Any]:
    """Return a class's virtual subclasses and the script's real ones, as attributes for `write`.

    A program may find either through the class alone, so a worker must load them with it.
    """
    references = _stdlib.virtual_subclasses(kind) if isinstance(kind, abc.ABCMeta) else ()
    real: list[type] = type.__subclasses__(kind)
    subclasses = {
        _REGISTERED: sorted(filter(None, (each() for each in references)), key=repr),
        _SUBCLASSES: [each for each in real if _is_script_global(each)],
    }
    return {name: classes for name, classes in subclasses.items() if classes}


def earlier_siblings_of(kind: type) -> list[type]:
    """Return the script's classes that were derived from this one's bases before it was."""
    earlier = []
    for base in filter(is_users, kind.__bases__):
        siblings: list[type] = type.__subclasses__(base)
        earlier += [*filter(_is_script_global, siblings[: siblings.index(kind)])]
    return earlier


def _is_script_global(kind: type) -> bool:
    return kind.__module__ in by_value.MAIN_NAMES and by_value.is_found_by_name(kind)


class CachedCalls:
    """Stands for the contents of a function's cache, and unpickles as a function that fills one."""

    def __init__(self, cached: Any) -> None:
        self.cached = cached


def _is_reserved(name: str) -> bool:
    return name == "_abc_impl" or name[0] == name[-1] == "_"


def _is_descriptor(value: Any) -> bool:
    """Whether `value` is a descriptor, not counting the project's own functions.

    A program may have put one of those in a method's place, so they count as state.
    """
    return hasattr(type(value), "__get__") and not is_users_function(value)


def is_managed_by_library(kind: type) -> bool:
    """Whether a library takes part in making this class, as pydantic and Flax do."""
    makers = [each for each in kind.__mro__[1:] if "__init_subclass__" in vars(each)]
    metaclasses: tuple[type, ...] = type(kind).__mro__
    return any(is_third_party(each.__module__) for each in (*makers, *metaclasses))


def plain_attributes(kind: type) -> dict[str, Any]:
    attributes = vars(kind).copy().items()
    return {k: value for k, value in attributes if not _is_reserved(k) and is_plain_data(value)}


def is_plain_data(value: Any, levels: int = 8) -> bool:
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) in _CONTAINERS:
        return bool(levels) and all(is_plain_data(item, levels - 1) for item in value)
    return type(value) in by_value.SCALARS


def own_attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


def read(owner: Any, path: str) -> Any:
    """Return the value at a dotted `path` below `owner`. A number picks a cell of a closure."""
    for name in filter(None, path.split(".")):
        if name.isdecimal():
            owner = owner.__closure__[int(name)].cell_contents
        elif isinstance(owner, type) and name in vars(owner):
            owner = vars(owner)[name]
        else:
            owner = getattr(owner, name)
    return owner


def write(owner: Any, path: str, value: Any) -> None:
    """Set the value at a `path` that `variables` gave."""
    above, _, name = path.rpartition(".")
    owner = read(owner, above)
    if name.isdecimal():
        owner.__closure__[int(name)].cell_contents = value
    elif name == _REGISTERED:
        for kind in value:
            owner.register(*((kind, value[kind]) if isinstance(value, dict) else (kind,)))
    elif name == _SUBCLASSES:
        pass  # Loading them has made them.
    elif name == _CACHED:
        value(owner)
    elif isinstance(owner, type):
        by_value.set_attribute(owner, name, value)
    else:
        setattr(owner, name, value)
