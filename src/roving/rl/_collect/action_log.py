"""The driver's log of the actions in unfinished episodes, from which a lost actor is rebuilt."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roving.rl._math.arrays import Array


class Cursors(NamedTuple):
    """Where each environment's episode stands. With its actions, that is enough to replay it."""

    seeds: Array
    steps: Array
    states: Array
    """The policy's recurrent states."""


class Replay(NamedTuple):
    """The way to where some environments' episodes stand."""

    cursors: Cursors
    actions: Array
    """A grid as long as the longest episode. Each episode's actions are at its column's end."""
    last_calls: list[int]
    """The number of the last call made before the row that comes before those, and before each."""


class ActionLog:
    """Keeps the grids of actions that reach back to the start of the oldest unfinished episode."""

    def __init__(self) -> None:
        self._grids: deque[tuple[Array, int]] = deque()
        self._rows = 0
        self._cursors: Cursors

    def add(self, actions: Array, cursors: Sequence[Cursors | None], last_call: int = 0) -> None:
        """Log a rollout's actions, with the cursors of each of its actors.

        `last_call` is the number of the last call into the environments that came before it.
        """
        if not (given := [each for each in cursors if each]):
            return
        self._cursors = Cursors(*map(np.concatenate, zip(*given, strict=True)))
        self._grids.append((actions, last_call))
        self._rows += len(actions)
        longest = self._cursors.steps.max()
        # One row more is kept, since an episode begins under the calls of the row before its first.
        while self._rows - len(self._grids[0][0]) > longest:
            self._rows -= len(self._grids.popleft()[0])

    @property
    def first_call(self) -> int:
        """The number of the last call before all that is logged, or -1 if nothing is."""
        return self._grids[0][1] if self._grids else -1

    def replay(self, indices: range) -> Replay:
        columns = slice(indices.start, indices.stop)
        cursors = Cursors(*(part[columns] for part in self._cursors))
        first = self._rows - int(cursors.steps.max())
        actions = np.concatenate([grid[:, columns] for grid, _ in self._grids])
        calls = [call for grid, call in self._grids for _ in range(len(grid))]
        return Replay(cursors, actions[first:], [calls[0], *calls][first:])
