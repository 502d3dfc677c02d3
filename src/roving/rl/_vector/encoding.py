"""The usual step of many environments, as one array with a record for each.

It is usual if observations are alike, infos hold only numbers, and no episode has begun anew. A
table goes from workers to Gymnasium's batches without ever being taken apart into steps.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from roving.rl._vector.columns import is_small
from roving.rl._vector.slot import Info, Step

_NUMBERS = (bool, float, np.int32, np.int64, np.float32, np.float64, int)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    keys: tuple[str, ...]
    kinds: tuple[int, ...]
    """Of the infos' values, as indices into `_NUMBERS`."""


Packed = tuple[tuple[Any, ...], bytes]


def pack(steps: Sequence[Step]) -> Packed | None:
    """None unless they are usual."""
    forms, rows = set(), []
    for observation, reward, terminated, truncated, info, end in steps:
        if end or type(observation) is not np.ndarray:
            return None
        values = info.values()
        forms.add((observation.shape, observation.dtype, tuple(info), tuple(map(type, values))))
        rows.append((observation, reward, terminated, truncated, *values))
    if len(forms) != 1 or not is_small(steps[0][0]) or not (layout := _layout(*forms.pop())):
        return None
    try:
        return tuple(layout), np.array(rows, _record(layout)).tobytes()
    except OverflowError:
        return None


class Table(Mapping[int, Step]):
    def __init__(self, indices: Sequence[int], packed: Packed) -> None:
        self._indices, self._layout, self._bytes = indices, Layout(*packed[0]), packed[1]

    @classmethod
    def joined(cls, parts: Sequence[object]) -> Self | None:
        """If they are all tables, and alike."""
        tables = sorted((part for part in parts if isinstance(part, cls)), key=min)
        if len(tables) < len(parts) or len({table._layout for table in tables}) != 1:
            return None
        indices = [index for table in tables for index in table._indices]
        return cls(indices, (tables[0]._layout, b"".join([table._bytes for table in tables])))

    def column(self, name: str) -> Any:
        """A copy of `observation`, `reward`, `terminated` or `truncated`."""
        return self._records[name].copy()

    def infos(self) -> Info:
        """As Gymnasium merges them."""
        merged, everywhere = {}, np.ones(len(self), bool)
        for number, key in enumerate(self._layout.keys):
            merged[key], merged[f"_{key}"] = self.column(str(number)), everywhere.copy()
        return merged

    def __getitem__(self, index: int) -> Step:
        return self._steps[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    @functools.cached_property
    def _records(self) -> Any:
        return np.frombuffer(self._bytes, _record(self._layout))

    @functools.cached_property
    def _steps(self) -> dict[int, Step]:
        keys, kinds = self._layout.keys, [_NUMBERS[kind] for kind in self._layout.kinds]
        steps: dict[int, Step] = {}
        for index, (seen, reward, terminated, truncated, *values) in zip(
            self._indices, self._records.tolist(), strict=True
        ):
            info = {key: kind(value) for key, kind, value in zip(keys, kinds, values, strict=True)}
            steps[index] = seen.copy(), reward, terminated, truncated, info, None
        return steps


@functools.lru_cache(64)
def _layout(
    shape: tuple[int, ...], dtype: Any, keys: tuple[Any, ...], kinds: tuple[type, ...]
) -> Layout | None:
    # Gymnasium gives such keys a meaning of their own.
    are_plain = all(type(key) is str and key != "final_obs" and key[:1] != "_" for key in keys)
    if not (are_plain and set(kinds) <= set(_NUMBERS)):
        return None
    return Layout(shape, dtype.str, keys, tuple(map(_NUMBERS.index, kinds)))


@functools.lru_cache(64)
def _record(layout: Layout) -> Any:
    fields: list[Any] = [("observation", layout.dtype, layout.shape)]
    fields += [("reward", float), ("terminated", bool), ("truncated", bool)]
    fields += [(str(number), _NUMBERS[kind]) for number, kind in enumerate(layout.kinds)]
    return np.dtype(fields, align=True)
