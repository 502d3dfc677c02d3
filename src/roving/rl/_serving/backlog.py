"""The steps that wait for the learner, and their packing into the grid that `rollout.py` explains.

It is bounded by dropping the oldest, since a game that runs in real time cannot wait for a learner.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roving.rl._deep import Array
from roving.rl._learning.rollout import Rollout, Steps
from roving.rl._playing.episodes import Episode

_SECONDS_BETWEEN_CHECKS = 0.1
_MOST_EPISODES = 100_000


class Move(NamedTuple):
    """A step whose reward may still grow."""

    observation: Array
    action: Array
    log_prob: float
    version: int


class Step(NamedTuple):
    move: Move
    reward: float
    discounted: float
    outcome: Array | None
    """The next observation, or None if the episode terminated."""


Trail = deque[Step]
"""One episode's waiting steps. They leave from the front, so they are always consecutive."""


class _Piece(NamedTuple):
    row: int
    column: int
    steps: list[Step]


class Backlog:
    def __init__(self, shape: tuple[int, int], most_rollouts: int) -> None:
        self._shape = shape
        self._rollout_size = shape[0] * shape[1]
        self._limit = most_rollouts * self._rollout_size
        self._lock = threading.Lock()
        self._filled = threading.Condition(self._lock)
        self._trails: deque[Trail] = deque()
        """Each that is not empty."""
        self._episodes: deque[Episode] = deque(maxlen=_MOST_EPISODES)
        self.size = self.dropped = 0

    @property
    def rollouts(self) -> int:
        return self.size // self._rollout_size

    def add(self, trail: Trail, step: Step, finished: Episode | None = None) -> None:
        with self._lock:
            if not trail:
                self._trails.append(trail)
            trail.append(step)
            self.size += 1
            if finished:
                self._episodes.append(finished)
            if self.size > self._limit:
                self.dropped += len(self._pop(1))
            if self.size == self._rollout_size:
                self._filled.notify()

    def take(self, check_stop: Callable[[], None]) -> Rollout:
        while True:
            check_stop()
            with self._lock:
                if self._filled.wait_for(lambda: self.rollouts, _SECONDS_BETWEEN_CHECKS):
                    pieces, episodes = self._lay_out(), list(self._episodes)
                    self._episodes.clear()
                    break
        return _pack(pieces, self._shape, episodes)

    def _lay_out(self) -> list[_Piece]:
        (rows, columns), pieces = self._shape, []
        for column in range(columns):
            row = 0
            while row < rows:
                pieces.append(_Piece(row, column, steps := self._pop(rows - row)))
                is_cut = steps[-1].outcome is not None
                row += len(steps) + is_cut
        return pieces

    def _pop(self, most: int) -> list[Step]:
        trail = self._trails[0]
        steps = [trail.popleft() for _ in range(min(most, len(trail)))]
        if not trail:
            self._trails.popleft()
        self.size -= len(steps)
        return steps


def _pack(pieces: list[_Piece], shape: tuple[int, int], episodes: list[Episode]) -> Rollout:
    (rows, columns), like = shape, pieces[0].steps[0].move
    observations = np.zeros((rows + 1, columns, like.observation.size), like.observation.dtype)
    actions = np.zeros((*shape, like.action.size), np.float32)
    log_probs, rewards, discounted, versions = np.zeros((4, *shape), np.float32)
    terminated, valid = np.zeros((2, *shape), bool)
    for row, column, steps in pieces:
        end = row + len(steps)
        span = slice(row, end), column
        moves, rewards[span], discounted[span], outcomes = zip(*steps, strict=True)
        observations[span], actions[span], log_probs[span], versions[span] = zip(
            *moves, strict=True
        )
        valid[span] = True
        if outcomes[-1] is None:
            terminated[end - 1, column] = True
        else:
            observations[end, column] = outcomes[-1]
    no_memory = np.zeros((1, columns, 0), np.float32)
    grid = Steps(observations, actions, log_probs, rewards, terminated, valid, no_memory)
    return Rollout(grid, discounted, float(versions[valid].mean(dtype=np.float64)), episodes)
