"""The messages between a `VectorEnv` and its workers, in forms that are quick to pickle.

Pickle takes some microseconds for each NumPy array or scalar, which adds up to as long as a step of
a small MuJoCo task. Two encodings avoid that:

- A *column* holds any list of values. The same field of every environment goes as one block of
  bytes.
- A *step table* holds the usual step as one array, with a record for each environment. A step is
  usual if its observations are alike, its infos hold only numbers, and no episode has begun anew. A
  table goes from the workers to Gymnasium's batches without being taken apart.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

Env = gymnasium.Env[Any, Any]
Info = dict[str, Any]

ResetResult = tuple[Any, Info]
"""An observation and its info."""

StepResult = tuple[Any, float, bool, bool, Info, ResetResult | None]
"""The result of `Env.step`, and the last observation and info if a new episode has begun."""


class EnvDescription(NamedTuple):
    """The facts that the driver needs about an environment once it has been built."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


# Columns: any list of values.

Column = tuple[Any, ...]

_AS_THEY_ARE, _NUMBERS, _TUPLES, _DICTS = range(4)
_QUICK = frozenset({bool, int, float, type(None)})
_DEEPEST = 4  # A value may contain itself.
_LARGE_BYTES = 32 << 10  # From here up, a pipe sends an array without copying it.


def pack_column(values: Sequence[Any], depth: int = 0) -> Column:
    """Encode a list of values, field by field where they are alike."""
    if len(values) < 2 or depth > _DEEPEST or (kind := type(first := values[0])) in _QUICK:
        return _AS_THEY_ARE, values
    if len(set(map(type, values))) > 1:
        return _AS_THEY_ARE, values
    if kind is tuple and first and len(set(map(len, values))) == 1:
        return _TUPLES, [pack_column(field, depth + 1) for field in zip(*values, strict=True)]
    if kind is dict and first and len(set(map(tuple, values))) == 1:
        fields = zip(*map(dict.values, values), strict=True)
        return _DICTS, tuple(first), [pack_column(field, depth + 1) for field in fields]
    if _are_small_and_alike(values) if kind is np.ndarray else _is_number(first):
        block = np.array(values)
        return _NUMBERS, block.tobytes(), block.dtype.str, block.shape
    return _AS_THEY_ARE, values


def unpack_column(column: Column) -> Sequence[Any]:
    form = column[0]
    if form == _NUMBERS:
        _, data, dtype, shape = column
        return list(np.ndarray(shape, dtype, bytearray(data)))
    if form == _TUPLES:
        return list(zip(*map(unpack_column, column[1]), strict=True))
    if form == _DICTS:
        _, keys, fields = column
        rows = zip(*map(unpack_column, fields), strict=True)
        return [dict(zip(keys, row, strict=True)) for row in rows]
    values: Sequence[Any] = column[1]
    return values


def _is_number(value: object) -> bool:
    return isinstance(value, np.generic) and value.dtype.kind in "biufc"


def _is_small(array: Any) -> bool:
    """Whether an array holds plain numbers, and is small enough to be worth copying."""
    is_plain = array.shape and array.dtype.kind in "biufc" and array.dtype.isnative
    return bool(is_plain and 0 < array.nbytes < _LARGE_BYTES)


def _are_small_and_alike(arrays: Sequence[Any]) -> bool:
    return _is_small(arrays[0]) and len({(array.shape, array.dtype) for array in arrays}) == 1


# Step tables: the usual step.


_INFO_TYPES = (bool, float, np.int32, np.int64, np.float32, np.float64, int)


class _RecordLayout(NamedTuple):
    """The observation's shape and type, and the infos' keys, which all rows of a table share."""

    shape: tuple[int, ...]
    dtype: str
    keys: tuple[str, ...]
    kinds: tuple[int, ...]
    """The types of the infos' values, as indices into `_INFO_TYPES`."""


PackedSteps = tuple[tuple[Any, ...], bytes]


def pack_steps(steps: Sequence[StepResult]) -> PackedSteps | None:
    """Encode steps as a table, or return None if they are not usual."""
    forms, rows = set(), []
    for observation, reward, terminated, truncated, info, end in steps:
        if end or type(observation) is not np.ndarray:
            return None
        values = info.values()
        forms.add((observation.shape, observation.dtype, tuple(info), tuple(map(type, values))))
        rows.append((observation, reward, terminated, truncated, *values))
    if len(forms) != 1 or not _is_small(steps[0][0]) or not (layout := _layout(*forms.pop())):
        return None
    try:
        return tuple(layout), np.array(rows, _record(layout)).tobytes()
    except OverflowError:
        return None


class StepTable(Mapping[int, StepResult]):
    """The steps of several environments by index, which can also be read as whole columns."""

    def __init__(self, indices: Sequence[int], packed: PackedSteps) -> None:
        self._indices, self._layout, self._bytes = indices, _RecordLayout(*packed[0]), packed[1]

    @classmethod
    def joined(cls, parts: Sequence[object]) -> Self | None:
        """Join the workers' tables into one, or return None unless all are tables and alike."""
        tables = sorted((part for part in parts if isinstance(part, cls)), key=min)
        if len(tables) < len(parts) or len({table._layout for table in tables}) != 1:
            return None
        indices = [index for table in tables for index in table._indices]
        return cls(indices, (tables[0]._layout, b"".join([table._bytes for table in tables])))

    def column(self, name: str) -> Any:
        """Return a copy of the column `observation`, `reward`, `terminated` or `truncated`."""
        return self._records[name].copy()

    def infos(self) -> Info:
        """Return the infos merged as Gymnasium merges them, with a mask for each key."""
        merged, everywhere = {}, np.ones(len(self), bool)
        for number, key in enumerate(self._layout.keys):
            merged[key], merged[f"_{key}"] = self.column(str(number)), everywhere.copy()
        return merged

    def __getitem__(self, index: int) -> StepResult:
        return self._steps[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    @functools.cached_property
    def _records(self) -> Any:
        return np.frombuffer(self._bytes, _record(self._layout))

    @functools.cached_property
    def _steps(self) -> dict[int, StepResult]:
        keys, kinds = self._layout.keys, [_INFO_TYPES[kind] for kind in self._layout.kinds]
        steps: dict[int, StepResult] = {}
        for index, (seen, reward, terminated, truncated, *values) in zip(
            self._indices, self._records.tolist(), strict=True
        ):
            info = {key: kind(value) for key, kind, value in zip(keys, kinds, values, strict=True)}
            steps[index] = seen.copy(), reward, terminated, truncated, info, None
        return steps


@functools.lru_cache(64)
def _layout(
    shape: tuple[int, ...], dtype: Any, keys: tuple[Any, ...], kinds: tuple[type, ...]
) -> _RecordLayout | None:
    # Gymnasium gives such keys a meaning of their own.
    are_plain = all(type(key) is str and key != "final_obs" and key[:1] != "_" for key in keys)
    if not (are_plain and set(kinds) <= set(_INFO_TYPES)):
        return None
    return _RecordLayout(shape, dtype.str, keys, tuple(map(_INFO_TYPES.index, kinds)))


@functools.lru_cache(64)
def _record(layout: _RecordLayout) -> Any:
    fields: list[Any] = [("observation", layout.dtype, layout.shape)]
    fields += [("reward", float), ("terminated", bool), ("truncated", bool)]
    fields += [(str(number), _INFO_TYPES[kind]) for number, kind in enumerate(layout.kinds)]
    return np.dtype(fields, align=True)
