"""Reading a value, from Python or as typed on a command line, into a declared type."""

import math
import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import inspect as types

from roving._errors import UsageError, unknown

S = TypeVar("S", bound=msgspec.Struct)

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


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
    if isinstance(expected, types.LiteralType) and value not in expected.values:
        raise unknown(name, str(value), map(str, expected.values))
    try:
        return msgspec.convert(_coerce(value, expected), declared)
    except (msgspec.ValidationError, ValueError, OverflowError):
        raise UsageError(f"{name} cannot be {value!r}. Give {_describe(expected)}.") from None


def _coerce(value: object, expected: types.Type) -> object:
    """Undo the ways of writing a value, and leave judging it to msgspec."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    word = value.strip().lower() if isinstance(value, str) else None
    nothing = value is None or word in ("", "none", "null")
    match expected:
        case types.UnionType(types=(inner, types.NoneType())):
            return None if nothing else _coerce(value, inner)
        case types.VarTupleType(item_type=item):
            if word is not None:
                value = [part for part in word.strip("[]()").split(",") if part.strip()]
            items = value if isinstance(value, list | tuple) else [value]
            return () if nothing else tuple(_coerce(each, item) for each in items)
        case types.BoolType() if word is not None:
            return _TRUTHS.get(word, value)
        case types.IntType() | types.FloatType():
            return _number(value)
    return value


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
        case types.VarTupleType():
            return "sizes such as 64,64, or none"
        case types.IntType() | types.FloatType():
            limits = {"above": expected.gt, "of at least": expected.ge}
            limits |= {"below": expected.lt, "at most": expected.le}
            bounds = [f"{words} {limit:,}" for words, limit in limits.items() if limit is not None]
            kind = "a whole number" if isinstance(expected, types.IntType) else "a finite number"
            return f"{kind} {' and '.join(bounds)}".strip()
    return "true or false"
