"""Clients' episodes, from their open steps to the rollouts that a learner takes.

An `OpenEpisode` has its return so far, and the step whose reward is still coming in. Finished steps
wait in a `StepBuffer`, which packs them into the grid that `rollout.py` explains.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from roving.rl._collect.evaluator import Episode
from roving.rl._collect.rollout import LOGGED, ReturnAccumulator, Rollout, RolloutArrays
from roving.rl._math.arrays import Array
from roving.rl._serving.requests import LARGEST, invalid

_SECONDS_BETWEEN_CHECKS = 0.1
_MOST_EPISODES = 100_000


class PendingStep(NamedTuple):
    """A step whose reward may still grow."""

    observation: Array
    action: Array
    log_prob: float
    version: int
    is_logged: bool = False


class Step(NamedTuple):
    """A step whose reward and outcome are known."""

    pending: PendingStep
    reward: float
    discounted: float
    outcome: Array | None
    """The next observation, or None if the episode terminated."""


StepQueue = deque[Step]
"""One episode's waiting steps. They leave from the front, so they are always consecutive."""


class _Piece(NamedTuple):
    row: int
    column: int
    steps: list[Step]


class StepBuffer:
    """The steps that wait for the learner. The server's thread adds, and the learner's takes.

    It is bounded by dropping the oldest, since a game that runs in real time cannot wait for a
    learner.
    """

    def __init__(self, shape: tuple[int, int], most_rollouts: int) -> None:
        self._shape = shape
        self._rollout_size = shape[0] * shape[1]
        self._limit = most_rollouts * self._rollout_size
        self._lock = threading.Lock()
        self._filled = threading.Condition(self._lock)
        self._queues: deque[StepQueue] = deque()
        """The queue of each episode that has steps waiting."""
        self._episodes: deque[Episode] = deque(maxlen=_MOST_EPISODES)
        self.size = self.dropped = 0

    @property
    def rollouts(self) -> int:
        return self.size // self._rollout_size

    def add(self, queue: StepQueue, step: Step, finished: Episode | None = None) -> None:
        with self._lock:
            if not queue:
                self._queues.append(queue)
            queue.append(step)
            self.size += 1
            if finished:
                self._episodes.append(finished)
            if self.size > self._limit:
                self.dropped += len(self._pop(1))
            if self.size == self._rollout_size:
                self._filled.notify()

    def take(self, check_stop: Callable[[], None]) -> Rollout:
        """Wait for enough steps, and return them as a rollout."""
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
                is_truncated = steps[-1].outcome is not None
                row += len(steps) + is_truncated
        return pieces

    def _pop(self, most: int) -> list[Step]:
        queue = self._queues[0]
        steps = [queue.popleft() for _ in range(min(most, len(queue)))]
        if not queue:
            self._queues.popleft()
        self.size -= len(steps)
        return steps


def _pack(pieces: list[_Piece], shape: tuple[int, int], episodes: list[Episode]) -> Rollout:
    (rows, columns), like = shape, pieces[0].steps[0].pending
    observations = np.zeros((rows + 1, columns, like.observation.size), like.observation.dtype)
    actions = np.zeros((*shape, like.action.size), np.float32)
    log_probs, rewards, discounted, versions = np.zeros((4, *shape), np.float32)
    terminated, valid, logged = np.zeros((3, *shape), bool)
    for row, column, steps in pieces:
        end = row + len(steps)
        span = slice(row, end), column
        taken, rewards[span], discounted[span], outcomes = zip(*steps, strict=True)
        observations[span], actions[span], log_probs[span], versions[span], logged[span] = zip(
            *taken, strict=True
        )
        valid[span] = True
        if outcomes[-1] is None:
            terminated[end - 1, column] = True
        else:
            observations[end, column] = outcomes[-1]
    no_state = np.zeros((1, columns, 0), np.float32)
    grid = RolloutArrays(observations, actions, log_probs, rewards, terminated, valid, no_state)
    version = float(versions[valid].mean(dtype=np.float64))
    # With no step of its own to learn from, the policy imitates the logged steps that did well.
    logged &= not logged[valid].all()
    return Rollout(grid, discounted, version, episodes, extras={LOGGED: logged})


@dataclass(slots=True)
class OpenEpisode:
    """An episode that a client is playing."""

    accumulator: ReturnAccumulator
    trains: bool
    epsilon: float = 0.0
    explores_most: bool = False
    """Whether it is among those that explore most, and so says little of the policy."""
    lstm_state: Array = None
    has_logged_actions: bool = False
    queue: StepQueue = field(default_factory=deque)
    pending: PendingStep | None = None
    reward: float = 0.0
    """The pending step's reward so far."""

    def refuse_excess(self, reward: float) -> None:
        if abs(total := self.reward + reward) > LARGEST:
            raise invalid(
                f"The rewards for one action would add up to {total:g}, and the limit is "
                f"{LARGEST:g} either way. Scale them down."
            )

    def close_step(self, outcome: Array | None) -> Step | None:
        """Finish the pending step with the next observation, or with None at termination."""
        pending, reward, self.pending, self.reward = self.pending, self.reward, None, 0.0
        if pending is None:
            self.accumulator.total += reward  # It came before any action, so none has earned it.
            return None
        (learnt,), (discounted,) = self.accumulator.add([reward])
        return Step(pending, learnt, discounted, outcome)
