"""Lists of values that are alike, in a form that is quick to pickle.

Pickle takes some microseconds for each NumPy array or scalar, which adds up to as long as a step of
a small MuJoCo task. So the same field of every environment goes as one block of bytes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

Column = tuple[Any, ...]

_AS_THEY_ARE, _NUMBERS, _TUPLES, _DICTS = range(4)
_QUICK = frozenset({bool, int, float, type(None)})
_DEEPEST = 4  # A value may contain itself.
_LARGE_BYTES = 32 << 10  # From here up, a pipe sends an array without copying it.


def pack(values: Sequence[Any], depth: int = 0) -> Column:
    if len(values) < 2 or depth > _DEEPEST or (kind := type(first := values[0])) in _QUICK:
        return _AS_THEY_ARE, values
    if len(set(map(type, values))) > 1:
        return _AS_THEY_ARE, values
    if kind is tuple and first and len(set(map(len, values))) == 1:
        return _TUPLES, [pack(field, depth + 1) for field in zip(*values, strict=True)]
    if kind is dict and first and len(set(map(tuple, values))) == 1:
        fields = zip(*map(dict.values, values), strict=True)
        return _DICTS, tuple(first), [pack(field, depth + 1) for field in fields]
    if _are_small_and_alike(values) if kind is np.ndarray else _is_number(first):
        block = np.array(values)
        return _NUMBERS, block.tobytes(), block.dtype.str, block.shape
    return _AS_THEY_ARE, values


def unpack(column: Column) -> Sequence[Any]:
    form = column[0]
    if form == _NUMBERS:
        _, data, dtype, shape = column
        return list(np.ndarray(shape, dtype, bytearray(data)))
    if form == _TUPLES:
        return list(zip(*map(unpack, column[1]), strict=True))
    if form == _DICTS:
        _, keys, fields = column
        rows = zip(*map(unpack, fields), strict=True)
        return [dict(zip(keys, row, strict=True)) for row in rows]
    values: Sequence[Any] = column[1]
    return values


def _is_number(value: object) -> bool:
    return isinstance(value, np.generic) and value.dtype.kind in "biufc"


def is_small(array: Any) -> bool:
    """And of plain numbers."""
    is_plain = array.shape and array.dtype.kind in "biufc" and array.dtype.isnative
    return bool(is_plain and 0 < array.nbytes < _LARGE_BYTES)


def _are_small_and_alike(arrays: Sequence[Any]) -> bool:
    return is_small(arrays[0]) and len({(array.shape, array.dtype) for array in arrays}) == 1
