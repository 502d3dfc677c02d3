"""A task's function, pickled as it is when the call is made.

The standard library pickles the function with each chunk, so what a task does to a bound method's
object, or to the arguments of a `partial`, lasts for that chunk alone. Here a function that has
such state is unpickled for each chunk, and one that has none is unpickled once.
"""

from __future__ import annotations

import enum
import functools
import itertools
import opcode
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

from roving._driver import loans
from roving._wire import by_value
from roving._wire.frames import Parts, size_of
from roving._wire.handles import Handle
from roving._wire.pickling import class_names
from roving.pool._tasks import FOR_EACH_CHUNK

_IMMUTABLE = {
    "builtins.range",
    "numpy.generic",
    "numpy.ufunc",
    "pathlib.PurePath",
    "pathlib._local.PurePath",
    "re.Pattern",
}

_tokens = itertools.count(1)


class PackedFunction:
    """A worker keeps the last function that it loaded, for as long as it gets the same token."""

    __slots__ = ("has_state", "loans", "on_wire", "size")

    def __init__(
        self, parts: Parts, lent: Sequence[loans.Loan], keep: bool, has_state: bool = False
    ) -> None:
        token = FOR_EACH_CHUNK if has_state else next(_tokens) if keep and not lent else 0
        self.on_wire = token, parts
        self.has_state = has_state
        self.size = size_of(parts)
        self.loans = lent


class Functions:
    """Pickles a function anew for each call, unless it is certain to come out the same."""

    def __init__(self) -> None:
        self._by_name: dict[object, PackedFunction] = {}
        self._last: tuple[object, list[Any], PackedFunction] | None = None

    def pack(self, function: Callable[..., Any]) -> PackedFunction:
        if type(function) is not types.FunctionType:
            return self._pack_other(function)
        if packed := self._by_name.get(function):
            return packed
        inputs, last = _inputs(function), self._last
        if last and last[0] is function and all(map(operator.is_, inputs, last[1])):
            return last[2]
        is_by_name = not by_value.is_needed(function)
        packed = PackedFunction(*loans.pack(function, True), is_by_name, has_state(function))
        if is_by_name:
            self._by_name[function] = packed
        elif not vars(function) and all(map(_cannot_change, inputs)):
            self._last = function, inputs, packed
        return packed

    def _pack_other(self, function: Callable[..., Any]) -> PackedFunction:
        is_builtin = type(function) is types.BuiltinFunctionType
        if not is_builtin or not isinstance(function.__self__, types.ModuleType):  # type: ignore[attr-defined]
            return PackedFunction(*loans.pack(function, True), keep=False)
        if function not in self._by_name:
            self._by_name[function] = PackedFunction(*loans.pack(function), keep=True)
        return self._by_name[function]


def has_state(value: Any, levels: int = 4) -> bool:
    """Whether a task could change its copy of this function or argument."""
    kind: Any = type(value)
    if kind in by_value.SCALARS or issubclass(kind, type | types.ModuleType | Handle | enum.Enum):
        return False
    if kind is types.FunctionType or kind is by_value.CACHED_FUNCTION:
        if by_value.is_found_by_name(value):  # A worker has one, however often it is sent.
            return False
        if kind is not types.FunctionType or _assigns_nonlocal(value.__code__):
            return True
        parts = _held_by(value)
    elif kind is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    elif kind is types.MethodType or kind is types.BuiltinFunctionType:
        parts = [value.__self__]
    elif kind is tuple or kind is frozenset:
        parts = value
    else:
        return not _IMMUTABLE.intersection(class_names(kind))
    return not levels or any(has_state(part, levels - 1) for part in parts)


def _assigns_nonlocal(code: types.CodeType) -> bool:
    return bool(code.co_freevars) and opcode.opmap["STORE_DEREF"] in code.co_code[::2]


def share_state(first: Any, second: Any) -> bool:
    """Whether two items of a map hold the same object, which a task could change."""
    if type(first) is type(second) is dict:
        first, second = [*first.values()], [*second.values()]
    elif first is second or not (type(first) is type(second) and isinstance(first, tuple | list)):
        first, second = [first], [second]
    return any(one is other and has_state(one) for one, other in zip(first, second, strict=False))


def _inputs(function: types.FunctionType) -> list[Any]:
    """All that its pickle depends on, besides its code."""
    return [*map(function.__globals__.get, _names(function.__code__)), *_held_by(function)]


def _held_by(function: types.FunctionType) -> list[Any]:
    inputs = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            inputs.append(cell.cell_contents)
        except ValueError:
            inputs.append(cell)
    return inputs


def _names(code: types.CodeType) -> list[str]:
    nested = (inner for inner in code.co_consts if type(inner) is types.CodeType)
    return [*code.co_names, *itertools.chain.from_iterable(map(_names, nested))]


def _cannot_change(value: object) -> bool:
    if isinstance(value, types.FunctionType | type):
        return not by_value.is_needed(value)
    return type(value) in by_value.SCALARS or isinstance(value, types.ModuleType)
