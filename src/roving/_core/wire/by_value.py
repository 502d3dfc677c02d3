"""Pickle by value the functions and classes that another process cannot import.

A worker finds by name what a script with a main guard defines outside that guard. Everything else
in `__main__` is sent by value: what is defined under the guard, all of a script that has no guard,
and all of a notebook.

cloudpickle does not suit these. It gives each function a private copy of its globals, so a task
would never see what an initializer had set, and it makes a class by calling its metaclass with an
empty body. Here a function's globals are its module's, and a class is made without running the
user's code again. The `state` package sends the values of those globals, and a class's attributes.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import enum
import functools
import importlib
import io
import linecache
import marshal
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from roving._errors import RovingError

if TYPE_CHECKING:
    import ast

MAIN_NAMES = ("__main__", "__mp_main__")


Reduced = tuple[Any, ...]
"""What a reducer returns: a callable, its arguments, and perhaps state to set afterwards."""

PYTHON = "{}.{}".format(*sys.version_info)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CACHED_FUNCTION: Any = type(functools.cache(int))

_FUNCTION_ATTRIBUTES = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__",
    "__type_params__",
)  # fmt: skip
# These shape a class as it is made. Its other attributes can be set afterwards.
_IN_CLASS_BODY = "__module__", "__doc__", "__slots__", "__orig_bases__"
_IN_CTYPES_BODY = "_type_", "_length_", "_pack_", "_anonymous_"
_MADE_WITH_CLASS = {*_IN_CLASS_BODY, "__dict__", "__weakref__", "_abc_impl", "__slotnames__"}
# From Python 3.14, a class has these in place of `__annotations__`.
_LAZY_ANNOTATIONS = {"__annotate__", "__annotate_func__", "__annotations_cache__"}
_MADE_WITH_ENUM = {
    "__new__", "_new_member_", "_use_args_", "_member_names_", "_member_map_", "_member_type_",
    "_value2member_map_", "_unhashable_values_", "_unhashable_values_map_", "_hashable_values_",
    "_generate_next_value_", "_value_repr_",
}  # fmt: skip
_MADE_WITH_MEMBER = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"}
_MEMBER_STATE = "the members' attributes"
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


# The user's script.


class MainScript(NamedTuple):
    """The user's main script.

    Its source is sent to workers, so they need no shared disk and later edits cannot reach them.
    """

    source: str
    path: str
    package: str | None
    module: str | None
    """The module's name, if it was run with `python -m`."""
    guarded_names: frozenset[str] | None
    """The names that are bound under its guard, or None if it has no guard."""

    @property
    def is_guarded(self) -> bool:
        return self.guarded_names is not None


_known: tuple[types.ModuleType, MainScript | None] | None = None


def current() -> MainScript | None:
    """Return the script, or None if this program is a notebook or was given with `python -c`."""
    global _known
    main = sys.modules["__main__"]
    if "__spec__" not in vars(main):  # IPython's `%run` has emptied it, to run the script again.
        _known, main.__spec__, main.__package__ = None, None, None
        linecache.checkcache(getattr(main, "__file__", ""))
    if _known is None or _known[0] is not main:
        _known = main, _inspect(main)
        sys.modules["__mp_main__"] = main
    return _known[1]


def install(script: MainScript | None, run: bool) -> None:
    """Give this worker its `__main__`.

    With `run`, a script that has a guard is run under the name `__mp_main__`, as `spawn` does.
    """
    global _known
    main = types.ModuleType("__mp_main__" if run else "__main__")
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    _known = main, script
    main.__builtins__ = builtins  # type: ignore[attr-defined]
    if script:
        main.__file__, main.__package__ = script.path, script.package
        show_in_tracebacks(script.source, script.path)
        if run and script.is_guarded:
            exec(compile(script.source, script.path, "exec", dont_inherit=True), vars(main))


def show_in_tracebacks(source: str, path: str) -> None:
    linecache.cache[path] = len(source), None, io.StringIO(source).readlines(), path


def defines(qualified_name: str) -> bool:
    """Whether the script defines this name outside its guard, so that a worker has it too."""
    script = current()
    if script is None or script.guarded_names is None:
        return False
    return qualified_name.partition(".")[0] not in script.guarded_names


_parsing = threading.RLock()  # Python 3.11's `ast.parse` can fail when two threads call it.


@functools.lru_cache(32)
def parse(source: str) -> ast.Module:
    """Parse a module's source. The tree is cached and shared, so it must not be changed."""
    import ast  # Workers are told about the script, and so need not import it.

    with _parsing:
        return ast.parse(source)


def is_guard(node: ast.AST) -> bool:
    """Whether a statement is `if __name__ == "__main__":`, in any spelling."""
    import ast

    return isinstance(node, ast.If) and any(
        isinstance(part, ast.Name) and part.id == "__name__" for part in ast.walk(node.test)
    )


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below `node`, less the insides of functions and classes."""
    import ast

    definitions = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    pending = [*ast.iter_child_nodes(node)][::-1]
    while pending:
        yield (child := pending.pop())
        if child._fields and not isinstance(child, definitions):
            pending += [*ast.iter_child_nodes(child)][::-1]


def bound_names(statement: ast.AST) -> set[str]:
    """The globals that a statement of a module defines or assigns."""
    import ast

    names = set()
    definitions = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    below = () if isinstance(statement, definitions) else outside_functions(statement)
    for node in (statement, *below):
        if isinstance(node, definitions):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _inspect(main: types.ModuleType) -> MainScript | None:
    path, module = getattr(main, "__file__", None), getattr(main.__spec__, "name", None)
    if not path:
        return None
    source = "".join(linecache.getlines(path, vars(main)))
    try:
        guards = [*filter(is_guard, outside_functions(parse(source)))]
    except (SyntaxError, ValueError):
        source, guards = "", []
    guarded = frozenset().union(*map(bound_names, guards)) if guards else None
    return MainScript(source, path, main.__package__, module, guarded)


# Which functions and classes go by value.


def is_needed(code: Any) -> bool:
    """Whether a function or class must go by value, since its name would not find it elsewhere."""
    if not is_found_by_name(code):
        return True
    if code.__module__ in MAIN_NAMES:
        return not defines(code.__qualname__)
    return not _can_import(code.__module__)


def is_found_by_name(code: Any) -> bool:
    """Whether this function or class is what its own module has under its name."""
    found: Any = sys.modules.get(code.__module__)
    for part in getattr(code, "__qualname__", "").split("."):
        is_module = isinstance(found, types.ModuleType) and part in vars(found)
        found = vars(found)[part] if is_module else getattr(found, part, None)
    return found is code


def _can_import(name: str) -> bool:
    cloudpickle = sys.modules.get("cloudpickle")
    registry = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return not (registry and any(f"{name}.".startswith(f"{entry}.") for entry in registry))


# Functions.


def home_of(function: types.FunctionType) -> str | None:
    """The module whose globals `function` has, if another process will have that module too."""
    name: str = function.__globals__.get("__name__", "")
    if getattr(module := sys.modules.get(name), "__dict__", None) is not function.__globals__:
        return None
    if name in MAIN_NAMES:
        return "__main__"
    return name if getattr(module, "__spec__", None) and _can_import(name) else None


def reduce_function(function: types.FunctionType) -> Reduced:
    arguments = function.__code__, home_of(function), function.__closure__
    return make_function, arguments, function_state(function), None, None, fill_function


def function_state(function: types.FunctionType) -> dict[str, Any]:
    present = (name for name in _FUNCTION_ATTRIBUTES if hasattr(function, name))
    state = {name: getattr(function, name) for name in present}
    return state | {"__annotations__": annotations_of(function)} | vars(function)


def annotations_of(code: Any) -> dict[str, Any]:
    """Evaluate a function's or class's annotations, which from 3.14 may use undefined names."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(code, format=annotationlib.Format.FORWARDREF)
    return dict(code.__annotations__)


def make_function(code: types.CodeType, home: str, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(importlib.import_module(home)), closure=closure)


def fill_function(function: types.FunctionType, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(function, name, value)


def _reduce_code(code: types.CodeType) -> Reduced:
    return _load_code, (PYTHON, _marshalled(code, code.co_filename))


@functools.lru_cache(4096)
def _marshalled(code: types.CodeType, path: str) -> bytes:
    """Marshal code once: its bytes vary with reference counts, which would look like a change."""
    return marshal.dumps(code)


def _load_code(python: str, data: bytes) -> Any:
    if python != PYTHON:
        raise RovingError(f"This process has Python {PYTHON}, and was sent code of {python}.")
    return marshal.loads(data)


def _reduce_cell(cell: types.CellType) -> Reduced:
    try:
        return _make_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _make_cell, ()


def _make_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def reduce_cached_function(cached: Any) -> Reduced:
    """Reduce a function under `functools.cache` or `lru_cache`, without its cache."""
    state = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _make_cached_function, (cached.__wrapped__, cached.cache_parameters()), state


def _make_cached_function(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def is_dispatcher(function: types.FunctionType) -> bool:
    """Whether `functools.singledispatch` made this function."""
    return function.__globals__ is vars(functools) and "registry" in vars(function)


def reduce_dispatcher(function: Any) -> Reduced:
    registry = dict(function.registry)
    return functools.singledispatch, (registry[object],), registry, None, None, _fill_dispatcher


def _fill_dispatcher(function: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


# Classes.


class Outline(NamedTuple):
    """All that is needed to make a class, which gets its attributes afterwards."""

    token: str
    """The class's identity, so that a process has one copy however often it arrives."""
    metaclass: type | None
    """The metaclass, or None if it is the first base's. Those of ctypes cannot be pickled."""
    name: str
    bases: tuple[type, ...]
    body: dict[str, Any]
    members: dict[str, tuple[Any, tuple[Any, ...]]]
    """An enumeration's members: each one's value, and the arguments for the mixed-in type."""


def is_written_in_python(kind: type) -> bool:
    """Whether a class statement or `type(...)` made this class, and not an extension module."""
    return bool(kind.__flags__ & _HEAP_TYPE) and not kind.__flags__ & _IMMUTABLE_TYPE


def reduce_derived_ctype(kind: Any) -> Reduced | None:
    """Reduce a ctypes array or pointer type to the call that makes it, or return None."""
    if _is_ctypes(kind) and kind.__base__.__name__ == "Array" and not is_found_by_name(kind):
        return operator.mul, (kind._type_, kind._length_)
    if _is_ctypes(kind) and kind.__base__.__name__ == "_Pointer":
        return sys.modules["ctypes"].POINTER, (kind._type_,)
    return None


def token_of(kind: type) -> str:
    if kind not in _tokens:
        track(kind, os.urandom(8).hex())
    return _tokens[kind]


def track(kind: type, token: str) -> None:
    _tokens[kind], _classes[token] = token, kind


def find_class(token: str) -> type | None:
    return _classes.get(token)


def outline_of(kind: type) -> Outline:
    body = {name: vars(kind)[name] for name in _IN_CLASS_BODY if name in vars(kind)}
    body["__qualname__"] = kind.__qualname__
    if _is_ctypes(kind):
        body |= {k: v for k, v in vars(kind).items() if k in _IN_CTYPES_BODY}
    members = {}
    if isinstance(kind, enum.EnumType):
        mixin: Any = kind._member_type_  # type: ignore[attr-defined]
        every: dict[str, Any] = dict(kind.__members__)
        for name, member in every.items():
            getter = getattr(mixin, "__getnewargs__", lambda member: ())
            members[name] = member._value_, getter(member)
    metaclass = None if type(kind) is type(kind.__bases__[0]) else type(kind)
    return Outline(token_of(kind), metaclass, kind.__name__, kind.__bases__, body, members)


def attributes_of(kind: type) -> dict[str, Any]:
    """The attributes that a class lacks when it has been made from its outline."""
    attributes = {
        name: value
        for name, value in vars(kind).items()
        if name not in _MADE_WITH_CLASS
        and name not in _LAZY_ANNOTATIONS
        and not (isinstance(value, types.MemberDescriptorType) and value.__objclass__ is kind)
        and type(value).__name__ != "CField"
    }
    if not _LAZY_ANNOTATIONS.isdisjoint(vars(kind)):
        attributes["__annotations__"] = annotations_of(kind)
    if isinstance(kind, enum.EnumType):
        members: dict[str, Any] = dict(kind.__members__)
        for name in (*_MADE_WITH_ENUM, *members):
            attributes.pop(name, None)
        attributes |= state_of_members(kind)
    return attributes


def state_of_members(kind: Any) -> dict[str, Any]:
    """The attributes of an enumeration's members, as one attribute for `set_attribute`."""
    states = {
        name: {k: v for k, v in vars(member).items() if k not in _MADE_WITH_MEMBER}
        for name, member in kind.__members__.items()
    }
    return {_MEMBER_STATE: states} if any(states.values()) else {}


def set_attribute(kind: Any, name: str, value: Any) -> None:
    if name == _MEMBER_STATE:
        for member, state in value.items():
            vars(kind[member]).update(state)
    elif _is_ctypes(kind):
        setattr(kind, name, value)
    else:
        type.__setattr__(kind, name, value)


def make_class(outline: Outline, is_users: Callable[[type], bool]) -> type:
    """Make a class with no attributes, without running the user's metaclass or subclass hooks."""
    _, metaclass, name, bases, body, _ = outline
    metaclass = metaclass or type(bases[0])
    maker: Any = next(each for each in metaclass.__mro__ if not is_users(each))
    with _without_subclass_hooks([each for b in bases for each in b.__mro__ if is_users(each)]):
        if issubclass(maker, enum.EnumType):
            kind = _make_enum(maker, outline._replace(metaclass=metaclass))
        elif maker.__module__ in ("typing", "typing_extensions"):
            plain: Any = abc.ABCMeta if issubclass(maker, abc.ABCMeta) else type
            kind = plain.__new__(metaclass, name, bases, body)
        else:
            kind = maker.__new__(metaclass, name, bases, body)
            maker.__init__(kind, name, bases, body)
    track(kind, outline.token)
    return kind  # type: ignore[no-any-return]


def _make_enum(maker: Any, outline: Outline) -> Any:
    def new_member(kind: Any, value: Any, arguments: tuple[Any, ...]) -> Any:
        member = kind._member_type_.__new__(kind, *arguments)
        member._value_ = value
        return member

    body = maker.__prepare__(outline.name, outline.bases)
    body.update(outline.body | {"__new__": new_member, "__init__": lambda *_: None})
    body.update(outline.members)
    kind = maker.__new__(outline.metaclass, outline.name, outline.bases, body)
    type.__delattr__(kind, "__init__")
    return kind


@contextlib.contextmanager
def _without_subclass_hooks(ancestors: list[type]) -> Iterator[None]:
    hook = "__init_subclass__"
    hooks = {each: vars(each)[hook] for each in ancestors if hook in vars(each)}
    for each in hooks:
        type.__delattr__(each, hook)
    try:
        yield
    finally:
        for each, method in hooks.items():
            type.__setattr__(each, hook, method)


def _is_ctypes(kind: type) -> bool:
    return type(kind).__module__ == "_ctypes"


# What functions and classes are made of.


def _reduce_module(module: types.ModuleType) -> Reduced | None:
    is_known = sys.modules.get(name := module.__name__) is module and _can_import(name)
    return (importlib.import_module, (name,)) if is_known else None


def _reduce_property(value: property) -> Reduced:
    parts = value.fget, value.fset, value.fdel, value.__doc__
    return _make_property, (type(value), *parts), getattr(value, "__dict__", None)


def _make_property(kind: type[property], *parts: Any) -> property:
    value = property.__new__(kind)
    property.__init__(value, *parts)
    return value


def _reduce_method_wrapper(value: Any) -> Reduced:
    return _make_method_wrapper, (type(value), value.__func__), vars(value)


def _make_method_wrapper(kind: Any, function: Any) -> Any:
    base: Any = classmethod if issubclass(kind, classmethod) else staticmethod
    value = base.__new__(kind)
    base.__init__(value, function)
    return value


def _reduce_cached_property(value: Any) -> Reduced:
    state = {name: each for name, each in vars(value).items() if name != "lock"}
    return type(value), (value.func,), state


def _reduce_partial_method(value: Any) -> Reduced:
    return object.__new__, (type(value),), vars(value)  # From 3.14, its `__new__` takes arguments.


def _reduce_dispatching_method(value: Any) -> Reduced:
    return type(value), (value.func,), {"dispatcher": value.dispatcher}


def _reduce_new_type(value: Any) -> Reduced | None:
    state = {"__module__": value.__module__}
    is_by_value = value.__module__ in MAIN_NAMES or is_needed(value)
    return (type(value), (value.__name__, value.__supertype__), state) if is_by_value else None


def _reduce_dataclass_marker(value: Any) -> Reduced:
    """Reduce a marker such as `dataclasses.MISSING` by name, since it is compared by identity."""
    module = sys.modules["dataclasses"]
    return getattr, (module, next(name for name, each in vars(module).items() if each is value))


def _reduce_forward_reference(value: Any) -> Reduced:
    return type(value), (value.__forward_arg__,)


REDUCERS: dict[str, Callable[[Any], Reduced | None]] = {
    "builtins.code": _reduce_code,
    "builtins.cell": _reduce_cell,
    "builtins.module": _reduce_module,
    "builtins.property": _reduce_property,
    "builtins.classmethod": _reduce_method_wrapper,
    "builtins.staticmethod": _reduce_method_wrapper,
    "functools.cached_property": _reduce_cached_property,
    "functools.partialmethod": _reduce_partial_method,
    "functools.singledispatchmethod": _reduce_dispatching_method,
    "typing.NewType": _reduce_new_type,
    "typing.ForwardRef": _reduce_forward_reference,
    "annotationlib.ForwardRef": _reduce_forward_reference,
    "dataclasses._MISSING_TYPE": _reduce_dataclass_marker,
    "dataclasses._KW_ONLY_TYPE": _reduce_dataclass_marker,
    "dataclasses._HAS_DEFAULT_FACTORY_CLASS": _reduce_dataclass_marker,
}
"""Reducers by the name of a class, for its subclasses too. One that returns None declines."""
