"""Read a run's `metrics.jsonl` into curves that are small enough to draw.

Each line is read once, and a long file over several requests. Until it has all been read, a sample
of its lines stands in for the rest.
"""

import contextlib
import functools
import itertools
import math
import threading
import time
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeGuard

import msgspec
from msgspec import UNSET

from roving._dashboard.storage import Folder
from roving._runs.record import as_object

MOST_KEYS = 128

Columns = dict[str, Sequence[Any]]
"""For each key, its value in each line, or `UNSET` where the line lacks that key."""

FILE = "metrics.jsonl"
_LOGGED_AXES = "steps", "step", "iteration", "epoch", "seconds"
AXES = *_LOGGED_AXES, "line"
"""The axes that a chart can have, in order of preference."""
KEY_METRICS = "rating", "eval_return_mean", "return_mean", "fitness", "loss"
_TRAINING_LABELS = {
    "rating": "Rating",
    "win_rate": "Win rate against random play",
    "eval_return_mean": "Evaluation return",
    "eval_return_stderr": "Evaluation return, standard error",
    "return_mean": "Training return",
    "return_std": "Training return, standard deviation",
    "return_min": "Training return, lowest",
    "return_max": "Training return, highest",
    "length_mean": "Training episode length",
}
_COARSE_AXES = "epoch", "seconds"
_LARGEST = 1e150
_BYTES_A_READ = 4 << 20
# Small enough to stay in the processor's cache, and to let other threads in.
_BYTES_A_BATCH = 256 << 10
_SAMPLES = 600
_OVERLAP = 256
MOST_BUCKETS = 800

CurvePoint = Sequence[float]
"""A value, the number of its line, and its position on each of the logged axes."""


class ColumnReader:
    """Reads lines of JSON objects as columns, at twice the speed of making a dictionary of each.

    Its decoder is compiled for the keys seen so far.
    """

    def __init__(self) -> None:
        self.damaged = 0
        """How many lines were not a JSON object."""
        self.has_more_keys = False
        self._keys: list[str] = []
        self._decoder: msgspec.json.Decoder[Any] | None = None

    def read(self, lines: bytes) -> Columns:
        if self._decoder:
            with contextlib.suppress(ValueError, RecursionError):  # A new key, or a damaged line.
                rows = self._decoder.decode_lines(lines)
                if len(rows) == lines.count(b"\n"):
                    columns = zip(*map(msgspec.structs.astuple, rows), strict=True)
                    return dict(zip(self._keys, columns, strict=False))
        rows = list(map(as_object, lines.split(b"\n")[:-1]))
        self.damaged += rows.count(None)
        self._learn([row for row in rows if row])
        return {key: [row.get(key, UNSET) if row else UNSET for row in rows] for key in self._keys}

    def _learn(self, rows: list[dict[str, Any]]) -> None:
        keys = list(dict.fromkeys([*self._keys, *(key for row in rows for key in row)]))
        self.has_more_keys |= len(keys) > MOST_KEYS
        if keys[:MOST_KEYS] == self._keys:
            return
        self._keys, self._decoder = keys[:MOST_KEYS], None
        names = {f"field{index}": key for index, key in enumerate(self._keys)}
        with contextlib.suppress(ValueError):  # msgspec takes no quote or backslash in a name.
            row = msgspec.defstruct(
                "Row",
                [(field, Any, UNSET) for field in names],
                rename=names,
                forbid_unknown_fields=not self.has_more_keys,
                gc=False,
            )
            self._decoder = msgspec.json.Decoder(row)


class DownsampledCurve:
    """One metric's curve in bounded memory, with every spike kept.

    Values fall into buckets of equal count, and each bucket keeps its lowest and its highest. When
    there are too many buckets, neighbours are joined, so the result is as if they had been that
    wide from the start.
    """

    def __init__(self) -> None:
        self.count = 0
        self._width = 1
        # Points end to end, at a third of the memory that tuples would take.
        self._lows, self._highs = array("d"), array("d")
        self._first: CurvePoint = ()
        self._last: CurvePoint = ()

    def extend(self, values: Sequence[float], point_at: Callable[[int], CurvePoint]) -> None:
        if not values:
            return
        self._first, self._last = self._first or point_at(0), point_at(len(values) - 1)
        while self.count + len(values) > self._width * MOST_BUCKETS:
            self._lows, self._highs = self._joined(self._lows, min), self._joined(self._highs, max)
            self._width *= 2
        start, size = 0, len(self._first)
        while start < len(values):
            filled = self.count % self._width
            bucket = values[start : start + self._width - filled]
            for kept, pick in ((self._lows, min), (self._highs, max)):
                extreme = pick(bucket)
                if filled and pick(kept[-size], extreme) == kept[-size]:
                    continue
                if filled:
                    del kept[-size:]
                kept.extend(point_at(start + bucket.index(extreme)))
            start += len(bucket)
            self.count += len(bucket)

    def points(self) -> list[CurvePoint]:
        """Return the points that are kept, in the order of their lines."""
        if not self.count:
            return []
        kept = self._first, *self._split(self._lows), *self._split(self._highs), self._last
        return [point for _, point in sorted({point[1]: point for point in kept}.items())]

    def _split(self, kept: "array[float]") -> "list[array[float]]":
        size = len(self._first)
        return [kept[start : start + size] for start in range(0, len(kept), size)]

    def _joined(self, kept: "array[float]", pick: Callable[..., CurvePoint]) -> "array[float]":
        points, joined = self._split(kept), array("d")
        for start in range(0, len(points), 2):
            joined.extend(pick(points[start : start + 2], key=lambda point: point[0]))
        return joined


def by_interest(metrics: Collection[str], logged: Sequence[str]) -> list[str]:
    """Order `metrics` with the key metrics first, and the rest as they were logged."""
    return [key for key in dict.fromkeys([*KEY_METRICS, *logged]) if key in metrics]


def is_training(logged: Collection[str]) -> bool:
    """Whether these are a training's metrics. A script may mean anything by `return_mean`."""
    return all(key in logged for key in ("iteration", "return_mean", "failed_episodes"))


def label_of(metric: str, of_training: bool) -> str:
    """Name a metric for the page. With several policies, a key begins with its policy's name."""
    policy, _, key = metric.rpartition("/")
    if not (of_training and key in _TRAINING_LABELS):
        return metric
    return f"{_TRAINING_LABELS[key]} of {policy}" if policy else _TRAINING_LABELS[key]


def is_drawable(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < _LARGEST


class Curves:
    """The curves of all of a run's metrics, and how far its file has been read."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._begin()

    def _begin(self) -> None:
        self._columns = ColumnReader()
        self._curves: dict[str, DownsampledCurve] = {}
        self._gaps: Counter[str] = Counter()
        self._latest: dict[str, float | None] = {}
        self._axes = {"line"}
        self._lines = self._offset = self._size = 0
        self._last_bytes = b""
        self._is_complete = False
        self._samples: list[tuple[float, dict[str, Any]]] = []

    @property
    def version(self) -> str:
        return f"{self._offset} {zlib.crc32(self._last_bytes)}"

    def advance(self, folder: Folder, seconds: float) -> None:
        """Read more of the file, for about `seconds`."""
        deadline = time.monotonic() + seconds
        while self._read_on(folder, deadline) and time.monotonic() < deadline:
            pass
        if self._is_complete:
            self._samples = []
        elif not self._samples:
            rows = enumerate(map(as_object, folder.sample(FILE, _SAMPLES)), 1)
            self._samples = [(self._size * index / _SAMPLES, row) for index, row in rows if row]

    def summary(self) -> dict[str, Any]:
        return {
            "axes": [axis for axis in AXES if axis in self._axes],
            "lines": self._lines,
            "share_read": 1 if self._is_complete else self._offset / self._size,
            "damaged_lines": self._columns.damaged,
            "has_more_keys": self._columns.has_more_keys,
        }

    def drawn(self, axis: str) -> list[dict[str, Any]]:
        """Return each metric's points against `axis`, with the caveats that its chart shows."""
        place, drawn = ("value", "line", *_LOGGED_AXES).index(axis), []
        for key in by_interest(self._curves.keys() - {axis}, list(self._curves)):
            curve, sampled = self._curves[key], self._sampled(key)
            kept = curve.points()
            placed = [point for point in (*kept, *sampled) if not math.isnan(point[place])]
            moves = [b[place] - a[place] for a, b in itertools.pairwise(kept)]
            placed.sort(key=lambda point: point[place])
            drawn.append(
                {
                    "metric": key,
                    "label": label_of(key, is_training(self._curves)),
                    "x": [point[place] for point in placed],
                    "y": [point[0] for point in placed],
                    "count": curve.count,
                    "is_downsampled": len(kept) < curve.count,
                    "lacks_axis": len(placed) < len(kept) + len(sampled),
                    "doubles_back": any(
                        move < 0 or (move == 0 and axis not in _COARSE_AXES) for move in moves
                    ),
                    "gaps": self._gaps[key],
                    "latest": sampled[-1][0] if sampled else self._latest[key],
                }
            )
        return drawn

    def _read_on(self, folder: Folder, deadline: float) -> bool:
        """Read the next part of the file, and return whether there is more."""
        overlap = len(self._last_bytes)
        self._size, data = folder.read_or_nothing(FILE, self._offset - overlap, _BYTES_A_READ)
        if not data.startswith(self._last_bytes):  # It was trimmed to a checkpoint, or begun anew.
            size = self._size
            self._begin()
            self._size, self._is_complete = size, not size
            return bool(size)
        start, is_last = overlap, self._offset - overlap + len(data) >= self._size
        self._is_complete = False
        while start == overlap or time.monotonic() < deadline:
            end = data.find(b"\n", start + _BYTES_A_BATCH) + 1 or data.rfind(b"\n") + 1
            if end <= start:
                self._is_complete = is_last
                if start == overlap and not is_last:
                    start = len(data)  # No metrics are this long. The line's end counts as damaged.
                break
            self._take(self._columns.read(data[start:end]))
            self._lines += data.count(b"\n", start, end)
            start = end
        self._offset += start - overlap
        self._last_bytes = data[max(0, start - _OVERLAP) : start]
        self._is_complete |= is_last and data.find(b"\n", start) < 0
        return not self._is_complete

    def _take(self, columns: Columns) -> None:
        axes = [columns.get(axis) for axis in _LOGGED_AXES]

        @functools.cache
        def place_of(row: int) -> CurvePoint:
            return self._lines + row + 1, *(_on_axis(axis and axis[row]) for axis in axes)

        for key, column in columns.items():
            rows, values = _drawable(column)
            latest = values[-1] if values else None
            if len(values) < len(column) and (gaps := _gaps(column)):
                self._gaps[key] += len(gaps)
                latest = latest if rows and rows[-1] > gaps[-1] else None
            elif not values:
                continue
            if key in AXES and values:
                self._axes.add(key)
            self._latest[key] = latest
            self._curves.setdefault(key, DownsampledCurve()).extend(
                values,
                lambda index: (values[index], *place_of(rows[index])),  # noqa: B023
            )

    def _sampled(self, key: str) -> list[CurvePoint]:
        lines_a_byte = self._lines / max(1, self._offset)
        return [
            (row[key], round(offset * lines_a_byte), *(_on_axis(row.get(x)) for x in _LOGGED_AXES))
            for offset, row in self._samples
            if offset > self._offset and is_drawable(row.get(key))
        ]


def _on_axis(value: object) -> float:
    return value if is_drawable(value) else math.nan


def _drawable(column: Sequence[Any]) -> tuple[Sequence[int], Sequence[float]]:
    """Return the rows that have a number, and those numbers."""
    with contextlib.suppress(TypeError, OverflowError):
        if is_drawable(sum(column, 0.0)):
            return range(len(column)), column
    rows = [row for row, value in enumerate(column) if value is not UNSET and is_drawable(value)]
    return rows, [column[row] for row in rows]


def _gaps(column: Sequence[Any]) -> list[int]:
    """Return the rows with NaN or an infinity, which `roving.log` writes as null."""
    return [
        row
        for row, value in enumerate(column)
        if value is None or (isinstance(value, float) and not is_drawable(value))
    ]
