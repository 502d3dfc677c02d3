"""How long a function takes for each item, and so when a batch of them is overdue."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

_LEAST_ALLOWANCE_SECONDS = 0.05
_MARGIN = 1.5
_DEVIATIONS = 3
# A few rounds: the quick batches of a round report first, and alone would flatter the function.
_BATCHES_REMEMBERED, _MORE_FOR_EACH_WORKER = 32, 4


class Pace:
    """Recent batches count most, since items may grow longer, as episodes do with learning."""

    def __init__(self) -> None:
        self._batches = self._items = self._seconds = self._squares = 0.0
        self._warm: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_provisional = True

    @property
    def is_known(self) -> bool:
        return self._items > 0

    @property
    def seconds_an_item(self) -> float:
        return self._seconds / self._items if self._items else 0.0

    def allowance(self, count: int) -> float:
        """The seconds after which a batch of `count` items is overdue."""
        spread = math.sqrt(count * self._squares / self._batches) if self._batches else 0.0
        seconds = _MARGIN * count * self.seconds_an_item + _DEVIATIONS * spread
        return max(seconds, _LEAST_ALLOWANCE_SECONDS)

    def learn(self, count: int, seconds: float, worker: object, workers: int) -> None:
        # A worker's first batch pays for imports, so it counts only while there is no other kind.
        if worker not in self._warm:
            self._warm.add(worker)
            if not self._is_provisional:
                return
        elif self._is_provisional:
            self._is_provisional = False
            self._batches = self._items = self._seconds = self._squares = 0.0
        kept = 1 - 1 / (_BATCHES_REMEMBERED + _MORE_FOR_EACH_WORKER * workers)
        self._batches = kept * self._batches + 1
        self._items = kept * self._items + count
        self._seconds = kept * self._seconds + seconds
        self._squares = kept * self._squares + (seconds - count * self.seconds_an_item) ** 2 / count


def kind_of(function: Callable[..., Any]) -> object:
    """What calls must have in common to share a pace: the code, whatever is bound to it."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(function, "__qualname__", type(function))
