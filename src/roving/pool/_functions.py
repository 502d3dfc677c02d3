"""A task's function, pickled as it is when the call is made."""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

from roving._driver import loans
from roving._wire import by_value
from roving._wire.frames import Parts, size_of

_tokens = itertools.count(1)


class PackedFunction:
    """A worker keeps the last function that it loaded, for as long as it gets the same token."""

    __slots__ = ("loans", "on_wire", "size")

    def __init__(self, parts: Parts, lent: Sequence[loans.Loan], keep: bool) -> None:
        self.on_wire = (next(_tokens) if keep and not lent else 0, parts)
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
        packed = PackedFunction(*loans.pack(function, True), keep=is_by_name)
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


def _inputs(function: types.FunctionType) -> list[Any]:
    """All that its pickle depends on, besides its code."""
    inputs = [*map(function.__globals__.get, _names(function.__code__))]
    inputs += *(function.__defaults__ or ()), function.__kwdefaults__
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
