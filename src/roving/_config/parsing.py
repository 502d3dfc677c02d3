"""The one parser of settings: it reads a value into the type that its field declares.

A value may come from Python, from a file, or as the text of a variable or a flag. `_coerce`
undoes the ways of writing it, and msgspec judges the result. A type can say more about itself
in `Annotated`: `msgspec.Meta` sets bounds, and a `Rule` reads a spelling of its own, such as "4G".

msgspec is slow to import and most programs set nothing, so only such programs as have a value to
parse import this module.
"""

import json
import math
import numbers
import os
import reprlib
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import PurePath
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect as types

from roving._config.fields import Confidential, Rule, fields_of, marker_of
from roving._errors import UsageError, unknown

_Table = TypeVar("_Table")

_LARGEST_NUMBER = 10**9
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_PLAIN = (
    "finite numbers, text, lists, and tables keyed by text; "
    "for other values, pass a function as the environment"
)


class SettingError(UsageError):
    """A wrong setting. It keeps the setting's name, so that a file's reader can give the line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return SettingError, (self.key, str(self))


class _NotAChoice(ValueError):
    """A value is not in its `Literal`. The arguments are the value and the choices."""


def parse(name: str, value: object, declared: Any, source: str = "") -> Any:
    """Read one setting's value into its declared type.

    Args:
        name: The setting's name, for the error.
        value: A Python value, or text as it is typed after a flag, such as "1e6" or "64,64".
        declared: The type, with any bounds in `msgspec.Meta`.
        source: Where the value was found, for the error.

    Raises:
        SettingError: The value is wrong. The message says what is wanted.
    """
    try:
        return convert(value, declared)
    except Confidential:
        raise
    except UsageError as wanted:
        if source:
            message = f"{name} is {value!r} in {source}, but must be {wanted}."
        elif isinstance(wanted.__cause__, _NotAChoice):
            message = str(unknown(name, *wanted.__cause__.args))
        else:
            message = f"{name} cannot be {reprlib.repr(value)}. Give {wanted}."
        raise SettingError(name, message) from None


def parse_struct(struct: type[_Table], given: Mapping[str, object]) -> _Table:
    """Build a class of settings from those keys of `given` that are its fields.

    Raises:
        SettingError: One of those values is wrong. Other keys are passed over.
    """
    fields = fields_of(struct).items()
    return struct(**{key: parse(key, given[key], f.type) for key, f in fields if key in given})


def convert(value: object, declared: Any) -> Any:
    """Read a value into its declared type, for a caller that words its own error.

    Raises:
        Confidential: The value is wrong and must not be shown. The message is complete.
        UsageError: The value is wrong. The message is only what was wanted, as "true or false".
    """
    rule = marker_of(declared, Rule)
    if rule and rule.above is not None:
        declared = Annotated[declared, msgspec.Meta(gt=rule.above, lt=_LARGEST_NUMBER)]
    expected = types.type_info(declared)
    try:
        value = _from_text(value, expected)
        if rule and rule.read:
            value = rule.read(value)
        return msgspec.convert(_coerce(value, expected), declared, dec_hook=_path)
    except Confidential:
        raise
    except (msgspec.ValidationError, ValueError, OverflowError, TypeError, RecursionError) as error:
        raise UsageError(rule.wanted if rule else describe(expected)) from error


def refuse_idle(
    settings: object, given: Mapping[str, object], needs: Mapping[str, tuple[str, object]]
) -> None:
    """Refuse a setting that was changed but cannot take effect.

    Args:
        settings: An instance of a class of settings.
        given: What the user gave, by key.
        needs: For a key, what it needs in words, and whether that need is met.

    Raises:
        SettingError: A given key is not at its default, and its need is not met.
    """
    fields = fields_of(type(settings))
    for key, (need, is_met) in needs.items():
        if key in given and not is_met and getattr(settings, key) != fields[key].default:
            raise SettingError(key, f"{key} has no effect without {need}. Set that, or drop it.")


def _from_text(value: object, expected: types.Type) -> object:
    """Find the list, table or None that a text spells. Any other value is left as it is."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        return value
    text = value.strip()
    is_nothing = text.lower() in ("", "none", "null")
    match expected:
        case types.Metadata(type=inner):
            return _from_text(value, inner)
        case types.UnionType(types=(inner, types.NoneType())):
            return None if is_nothing else _from_text(value, inner)
        case types.CollectionType(item_type=types.StrType(pattern=None)):
            # Free text, such as a line of shell, may have commas of its own.
            return json.loads(text) if text.startswith(("[", "{")) else [value]
        case types.CollectionType() | types.DictType() if is_nothing:
            return None
        case types.CollectionType() if '"' in text or "{" in text:
            return json.loads(text)
        case types.CollectionType():
            return [part.strip() for part in text.strip("[]()").split(",") if part.strip()]
        case types.DictType(value_type=types.StrType()) if not text.startswith(("[", "{")):
            return dict(pair.split("=", 1) for pair in text.split(","))
        case types.DictType():
            return json.loads(text)
        case types.UnionType() if text.startswith(("[", "{")):
            return json.loads(text)
    return text


def _coerce(value: object, expected: types.Type) -> object:
    """Turn a value, and each item in it, into the built-in type that msgspec expects there."""
    value = _from_array(value)
    match expected:
        case types.Metadata(type=inner):
            return _coerce(value, inner)
        case types.UnionType(types=(inner, types.NoneType())):
            return None if value is None else _coerce(value, inner)
        case types.UnionType():
            return _import_path(value) if isinstance(value, type) else _plain(value)
        case types.LiteralType(values=choices):
            by_spelling = {str(choice): choice for choice in choices}
            if value in choices or (isinstance(value, str) and value in by_spelling):
                return by_spelling.get(str(value), value)
            raise _NotAChoice(str(value), list(by_spelling))
        case types.CollectionType(item_type=item):
            if isinstance(value, str | bytes) or not isinstance(value, Sequence | Set):
                return [] if value is None else [_coerce(value, item)]
            return [_coerce(each, item) for each in value]
        case types.DictType():
            return {} if value is None else _plain(value)
        case types.StrType() if isinstance(value, os.PathLike):
            return os.fspath(value)
        case types.BoolType() if isinstance(value, str | int):
            return _BOOLEANS.get(str(value).lower(), value)
        case types.IntType() | types.FloatType():
            return _number(value)
    return value


def _from_array(value: object) -> object:
    """Turn NumPy's arrays and scalars into Python's lists and numbers, without importing it."""
    is_array = hasattr(value, "tolist") and not isinstance(value, type)
    return value.tolist() if is_array else value  # type: ignore[attr-defined]


def _plain(value: object) -> object:
    """Reduce a value to what JSON can hold, so that it reads the same from a run's record."""
    match value := _from_array(value):
        case Mapping():
            keys = [_import_path(key) if isinstance(key, type) else key for key in value]
            if all(isinstance(key, str) for key in keys):
                return dict(zip(keys, map(_plain, value.values()), strict=True))
        case os.PathLike():
            return os.fspath(value)
        case None | str() | int():
            return value
        case float() if math.isfinite(value):
            return value
        case Sequence() if not isinstance(value, bytes):
            return list(map(_plain, value))
    raise ValueError(value)


def _import_path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _path(declared: Any, value: Any) -> Any:
    """Make a `pathlib` path, which is the one class that msgspec lacks and a setting may have."""
    return declared(value) if issubclass(declared, PurePath) else value


def _number(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value)
        value = float(value)
    if isinstance(value, numbers.Integral) or not isinstance(value, numbers.Real):
        return value
    if not math.isfinite(value):
        raise ValueError(value)
    # 1e6 is a count. An integer passes for a float too.
    number = float(value)
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


def describe(expected: types.Type) -> str:
    """Say in words what a type accepts, to follow "Give" or "must be"."""
    match expected:
        case types.Metadata(type=inner) | types.UnionType(types=(inner, types.NoneType())):
            return describe(inner)
        case types.UnionType(types=members):
            return " or ".join(map(describe, members))
        case types.LiteralType(values=choices):
            return f"one of {', '.join(map(str, choices))}"
        case types.CollectionType(item_type=types.IntType()):
            return "sizes such as 64,64, or none"
        case types.CollectionType(item_type=types.UnionType(types=(_, types.DictType()))):
            return f'names, or tables such as {{"ClipReward": {{"max_reward": 1}}}} of {_PLAIN}'
        case types.CollectionType(item_type=item):
            return f"a list, each item {describe(item)}"
        case types.DictType(value_type=types.AnyType()):
            return f'a table such as {{"g": 9.8}} of {_PLAIN}'
        case types.DictType(value_type=item):
            return f"a table, each value {describe(item)}"
        case types.StrType():
            return "text"
        case types.BoolType():
            return "true or false"
        case types.IntType() | types.FloatType():
            limits = {"above": expected.gt, "of at least": expected.ge}
            limits |= {"below": expected.lt, "at most": expected.le}
            bounds = [f"{words} {limit:,}" for words, limit in limits.items() if limit is not None]
            kind = "a whole number" if isinstance(expected, types.IntType) else "a finite number"
            return f"{kind} {' and '.join(bounds)}".strip()
    return f"a {getattr(expected, 'cls', type(expected)).__name__.removesuffix('Type')}"
