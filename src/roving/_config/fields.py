"""How a class declares settings, and how its declarations are read.

A class of settings is a `NamedTuple` or a frozen `msgspec.Struct`. Each field has a type and a
default, and the docstring under it is its help. The parser, the flags, `--help`, the reference
page and the keywords that editors complete are all made from those three.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, get_type_hints

from roving._errors import UsageError

REQUIRED: Any = object()
"""The default of a field that has none."""

_Marker = TypeVar("_Marker")


class Rule(NamedTuple):
    """In a field's `Annotated` type: how its value is read and checked."""

    wanted: str
    """What the value must be, in words for an error message."""
    above: int | None = None
    """A number that the value must exceed."""
    read: Callable[[Any], Any] | None = None
    """Turns a spelling such as "4G" into the field's type, or raises `ValueError`."""
    accepts: str = ""
    """The type that callers may pass, as source text, if `read` takes more than the field's."""


class Flag(NamedTuple):
    """In a field's `Annotated` type: the setting has a flag, and so is a launch option."""

    metavar: str = ""
    spellings: tuple[str, ...] = ()
    """The flag's names, as Typer takes them. By default it is the key with dashes."""


class DriverOnly:
    """In a field's `Annotated` type: the setting launches a driver, which does not inherit it."""


class PerRole:
    """Marks a setting that each role of a group may give for itself, such as its queue.

    Any other setting is the whole group's.

    Example:
        class Options(NamedTuple):
            queue: Annotated[str, PerRole()] = ""
    """


class Confidential(UsageError):
    """A rule's own error, raised in place of the usual message, which would show the value."""


class Field(NamedTuple):
    """One setting of a class."""

    type: Any
    default: Any


def marker_of(declared: Any, kind: type[_Marker]) -> _Marker | None:
    """Find the `Rule`, `Flag` or `DriverOnly` in an `Annotated` type."""
    markers = getattr(declared, "__metadata__", ())
    return next((marker for marker in markers if isinstance(marker, kind)), None)


def fields_of(table: Any) -> Mapping[str, Field]:
    """List the settings that a class declares, by key."""
    return _read_fields(table)


@functools.cache
def _read_fields(table: Any) -> Mapping[str, Field]:
    if hasattr(table, "_fields"):
        hints, defaults = get_type_hints(table, include_extras=True), table._field_defaults
        return {key: Field(hints[key], defaults.get(key, REQUIRED)) for key in table._fields}
    import msgspec

    if not issubclass(table, msgspec.Struct):
        raise UsageError(
            f"{table.__module__}.{table.__qualname__} declares settings, "
            "so it must be a NamedTuple or a frozen msgspec.Struct."
        )
    return {each.name: Field(each.type, _default(each)) for each in msgspec.structs.fields(table)}


def _default(field: Any) -> Any:
    if field.required:
        return REQUIRED
    return field.default_factory() if callable(field.default_factory) else field.default


def values_of(settings: object) -> dict[str, Any]:
    """Return each value of an instance of a class of settings, by key."""
    return {key: getattr(settings, key) for key in fields_of(type(settings))}


def as_text(value: object) -> str:
    """Write a default as it would be typed after `--set KEY=`."""
    if isinstance(value, tuple | list) and value:
        return ",".join(map(as_text, value))
    if value in (None, (), [], {}):
        return "none"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def help_of(table: type) -> dict[str, str]:
    """Read the docstring under each field of a class and of its bases, as one line.

    Python discards these strings, so they are read from the source. A field that has none, or
    whose source is not there, is left out.
    """
    found: dict[str, str] = {}
    for base in reversed(table.__mro__):
        if "__annotations__" in dir(base):
            found |= _docstrings(base.__module__).get(base.__name__, {})
    return found


@functools.cache
def _docstrings(module: str) -> dict[str, dict[str, str]]:
    """Map each class of a module to the docstrings of its fields."""
    import ast
    import inspect
    import itertools

    try:
        statements = ast.parse(inspect.getsource(sys.modules[module])).body
    except (OSError, TypeError):
        return {}
    found: dict[str, dict[str, str]] = {}
    classes = [node for node in statements if isinstance(node, ast.ClassDef)]
    for owner in classes:
        classes += (node for node in owner.body if isinstance(node, ast.ClassDef))
        for pair in itertools.pairwise(owner.body):
            match pair:
                case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    found.setdefault(owner.name, {})[key] = " ".join(text.split())
    return found
