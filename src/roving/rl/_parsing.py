"""Reading a value, from Python or as typed on a command line, into a declared type."""

import json
import math
import numbers
import os
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import inspect as types

from roving._errors import UsageError, unknown

S = TypeVar("S", bound=msgspec.Struct)

_PLAIN = (
    "finite numbers, text, lists, and tables keyed by text; "
    "for other values, pass a function as the environment"
)
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "off", "0"), False)


class SettingError(UsageError):
    """It keeps the setting's name, so that an experiment file can point to the line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return SettingError, (self.key, str(self))


def parse_struct(struct: type[S], given: Mapping[str, object]) -> S:
    """Takes the keys of `given` that are fields of `struct`."""
    return struct(
        **{
            field.name: parse(field.name, given[field.name], field.type)
            for field in msgspec.structs.fields(struct)
            if field.name in given
        }
    )


def parse(name: str, value: object, declared: Any) -> Any:
    expected = types.type_info(declared)
    try:
        return msgspec.convert(_coerce(value, expected), declared)
    except _NotAChoice as error:
        raise SettingError(name, str(unknown(name, *error.args))) from None
    except (msgspec.ValidationError, ValueError, OverflowError, TypeError, RecursionError):
        message = f"{name} cannot be {reprlib.repr(value)}. Give {_describe(expected)}."
        raise SettingError(name, message) from None


class _NotAChoice(Exception):
    pass


def _coerce(value: object, expected: types.Type) -> object:
    """Undo the ways of writing a value, and leave judging it to msgspec."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    word = value.strip().lower() if isinstance(value, str) else None
    nothing = value is None or word in ("", "none", "null")
    match expected:
        case types.UnionType(types=(inner, types.NoneType())):
            return None if nothing else _coerce(value, inner)
        case types.LiteralType(values=choices) if value not in choices:
            raise _NotAChoice(str(value), map(str, choices))
        case types.VarTupleType(item_type=item):
            if isinstance(value, str):
                value = _items(value)
            items = (
                value if isinstance(value, Sequence) and not isinstance(value, bytes) else [value]
            )
            return () if nothing else tuple(_coerce(each, item) for each in items)
        case types.DictType():
            return {} if nothing else _plain(json.loads(value) if isinstance(value, str) else value)
        case types.UnionType():  # A wrapper.
            return _name_of(value) if isinstance(value, type) else _plain(value)
        case types.StrType() if isinstance(value, os.PathLike):
            return os.fspath(value)
        case types.BoolType() if word is not None:
            return _TRUTHS.get(word, value)
        case types.IntType() | types.FloatType():
            return _number(value)
    return value


def _items(text: str) -> object:
    """A JSON list, or items between commas."""
    if any(mark in text for mark in '"{'):
        return json.loads(text)
    return [part.strip() for part in text.strip().strip("[]()").split(",") if part.strip()]


def _plain(value: object) -> object:
    """As a checkpoint will give it back, so that training and evaluation see the same."""
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case Mapping():
            table = {_name_of(k) if isinstance(k, type) else k: _plain(v) for k, v in value.items()}
            if all(isinstance(key, str) for key in table):
                return table
        case os.PathLike():
            return os.fspath(value)
        case None | str() | int():
            return value
        case float() if math.isfinite(value):
            return value
        case Sequence() if not isinstance(value, bytes):
            return list(map(_plain, value))
    raise ValueError(value)


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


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


def _describe(expected: types.Type) -> str:
    match expected:
        case types.UnionType(types=(inner, types.NoneType())):
            return _describe(inner)
        case types.VarTupleType(item_type=types.IntType()):
            return "sizes such as 64,64, or none"
        case types.VarTupleType(item_type=types.UnionType()):
            return f'names, or tables such as {{"ClipReward": {{"max_reward": 1}}}} of {_PLAIN}'
        case types.VarTupleType(item_type=item):
            return f"a list, each item {_describe(item)}"
        case types.DictType():
            return f'a table such as {{"g": 9.8}} of {_PLAIN}'
        case types.StrType():
            return "text"
        case types.IntType() | types.FloatType():
            limits = {"above": expected.gt, "of at least": expected.ge}
            limits |= {"below": expected.lt, "at most": expected.le}
            bounds = [f"{words} {limit:,}" for words, limit in limits.items() if limit is not None]
            kind = "a whole number" if isinstance(expected, types.IntType) else "a finite number"
            return f"{kind} {' and '.join(bounds)}".strip()
    return "true or false"


def refuse_idle(
    settings: msgspec.Struct, given: Mapping[str, object], needs: Mapping[str, tuple[str, object]]
) -> None:
    """`needs` has, for a setting, what it needs to take effect and whether that is so."""
    default = type(settings)()
    for key, (need, is_met) in needs.items():
        if key in given and not is_met and getattr(settings, key) != getattr(default, key):
            raise SettingError(key, f"{key} has no effect without {need}. Set that, or drop it.")
