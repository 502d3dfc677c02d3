"""One metric's curve in bounded memory, with every spike kept.

Values fall into stretches of equal count, and each stretch keeps its lowest and its highest. When
there are too many stretches, neighbours are joined, so the result is as if they had been that wide
from the start.
"""

from array import array
from collections.abc import Callable, Sequence

MOST_STRETCHES = 800

Point = Sequence[float]
"""The value, the number of its line, and where it is on each other axis."""


class Trace:
    def __init__(self) -> None:
        self.count = 0
        self._width = 1
        # Points end to end, at a third of the memory that tuples would take.
        self._lows, self._highs = array("d"), array("d")
        self._first: Point = ()
        self._last: Point = ()

    def extend(self, values: Sequence[float], point_at: Callable[[int], Point]) -> None:
        if not values:
            return
        self._first, self._last = self._first or point_at(0), point_at(len(values) - 1)
        while self.count + len(values) > self._width * MOST_STRETCHES:
            self._lows, self._highs = self._joined(self._lows, min), self._joined(self._highs, max)
            self._width *= 2
        start, size = 0, len(self._first)
        while start < len(values):
            filled = self.count % self._width
            stretch = values[start : start + self._width - filled]
            for kept, pick in ((self._lows, min), (self._highs, max)):
                extreme = pick(stretch)
                if filled and pick(kept[-size], extreme) == kept[-size]:
                    continue
                if filled:
                    del kept[-size:]
                kept.extend(point_at(start + stretch.index(extreme)))
            start += len(stretch)
            self.count += len(stretch)

    def points(self) -> list[Point]:
        """In the order of their lines."""
        if not self.count:
            return []
        kept = self._first, *self._split(self._lows), *self._split(self._highs), self._last
        return [point for _, point in sorted({point[1]: point for point in kept}.items())]

    def _split(self, kept: "array[float]") -> "list[array[float]]":
        size = len(self._first)
        return [kept[start : start + size] for start in range(0, len(kept), size)]

    def _joined(self, kept: "array[float]", pick: Callable[..., Point]) -> "array[float]":
        points, joined = self._split(kept), array("d")
        for start in range(0, len(points), 2):
            joined.extend(pick(points[start : start + 2], key=lambda point: point[0]))
        return joined
