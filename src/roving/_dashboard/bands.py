"""The curves of a sweep's runs, as a mean and a range over seeds. `roving plot` draws the same."""

import bisect
import functools
import statistics
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from roving._dashboard import curves
from roving._dashboard.discovery import signature_of
from roving._runs.record import read_metrics

_MOST_POINTS = 200
_MOST_SERIES = 2048

_T = TypeVar("_T")


class Line(NamedTuple):
    """One run's values of a metric, in order of `x`."""

    x: Sequence[float]
    y: Sequence[float]

    def at(self, x: float) -> float:
        after = bisect.bisect_left(self.x, x)
        if self.x[after] == x:
            return self.y[after]
        share = (x - self.x[after - 1]) / (self.x[after] - self.x[after - 1])
        return self.y[after - 1] + share * (self.y[after] - self.y[after - 1])


class Series(NamedTuple):
    """A run's line for each axis that it has, and all the keys that it has logged."""

    lines: dict[str, Line]
    logged: list[str]


def bands(groups: Mapping[str, Sequence[Path]], metric: str) -> dict[str, Any]:
    """Return a band of `metric` for each group of run folders, and the other metrics there are."""
    found = {name: [_series_in(run, metric) for run in runs] for name, runs in groups.items()}
    every = [series for seeds in found.values() for series in seeds]
    logged = list(dict.fromkeys(key for series in every for key in series.logged))
    axis = next(a for a in curves.AXES if all(a in each.lines for each in every if each.lines))
    return {
        "axis": axis,
        "metrics": [
            (key, curves.label_of(key, curves.is_training(logged)))
            for key in curves.by_interest(set(logged) - set(curves.AXES), logged)
        ],
        "bands": {
            name: band(lines)
            for name, seeds in found.items()
            if (lines := [series.lines[axis] for series in seeds if series.lines])
        },
    }


def band(seeds: Sequence[Line]) -> dict[str, Any]:
    """Take the seeds' mean and range, where all have data. A mean of the survivors would jump."""
    first, last = max(seed.x[0] for seed in seeds), min(seed.x[-1] for seed in seeds)
    xs = _thinned(sorted({x for seed in seeds for x in seed.x if first <= x <= last}))
    columns = [[seed.at(x) for seed in seeds] for x in xs]
    edges = {"low": list(map(min, columns)), "high": list(map(max, columns))}
    mean = {"x": xs, "y": list(map(statistics.fmean, columns)), "seeds": len(seeds)}
    return mean | edges if len(seeds) > 1 else mean


def _thinned(values: Sequence[_T]) -> Sequence[_T]:
    if len(values) <= _MOST_POINTS:
        return values
    return [values[(len(values) - 1) * n // (_MOST_POINTS - 1)] for n in range(_MOST_POINTS)]


def _series_in(folder: Path, metric: str) -> Series:
    path = folder / curves.FILE
    return _read_series(path, signature_of(str(path)), metric)


@functools.lru_cache(_MOST_SERIES)
def _read_series(path: Path, signature: object, metric: str) -> Series:
    """`signature` is there for the cache."""
    rows = [{"line": number, **row} for number, row in enumerate(read_metrics(path), 1)]
    logged = {key: None for row in rows for key in row if curves.is_drawable(row[key])}
    rows = [row for row in rows if curves.is_drawable(row.get(metric))]
    lines = {}
    for axis in curves.AXES:
        # A command that went back to a checkpoint has logged some points twice.
        if points := {r[axis]: r[metric] for r in rows if curves.is_drawable(r.get(axis))}:
            xs = _thinned(sorted(points))
            lines[axis] = Line(array("d", xs), array("d", map(points.__getitem__, xs)))
    return Series(lines, list(logged)[: curves.MOST_KEYS])
