"""An environment with Humanoid's spaces, whose episode is one step that sleeps."""

import contextlib
import time
from pathlib import Path

import gymnasium
import numpy as np

from roving.rl._collect import evaluator_pool
from roving.rl._collect.episodes import Episode
from roving.rl._math.moments import Moments

OBSERVATIONS, ACTIONS = 348, 17
SLOWNESS = 20


class Sleeper(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (OBSERVATIONS,), np.float64)
    action_space = gymnasium.spaces.Box(-0.4, 0.4, (ACTIONS,), np.float32)

    def __init__(self, seconds: float, baton: Path | None = None) -> None:
        """Once the file `baton` exists, the one process that takes it is slow from then on."""
        self.seconds, self._baton = seconds, baton

    def reset(self, *, seed=None, options=None):
        self._seen = np.sin(np.arange(OBSERVATIONS) + (seed or 0))
        return self._seen, {}

    def step(self, action):
        is_slow = self._baton and has_taken(self._baton)
        time.sleep(self.seconds * (SLOWNESS if is_slow else 1))
        # It depends on the action, so that every direction has its share in the update.
        return self._seen, float(action @ self._seen[:ACTIONS]), True, False, {}


class SleepingPlayer:
    """Simulates the policy's part of an episode too. It is sent, and answers, all that it would be.

    Perturbing 160,000 parameters is under a thousandth of a 1 s episode on a core of its own, but
    for 2,048 workers on two cores it would be most of what is measured.
    """

    def __init__(self, make, architecture, rules) -> None:
        self._seconds = make().seconds

    def play_all(self, population, trials) -> list[Episode]:
        return [self._play(population.noise, trial) for trial in trials]

    def _play(self, noise, trial) -> Episode:
        time.sleep(self._seconds)
        seen = Moments.of(np.ones((1, OBSERVATIONS), np.float32)) if trial.observe else None
        return Episode(trial.distance * float(noise[trial.direction][0]), 1, observations=seen)

    def close(self) -> None:
        pass


def without_policies() -> None:
    """For a worker. The driver's side is left as it is."""
    evaluator_pool.Evaluator = SleepingPlayer


_taken: set[Path] = set()


def has_taken(baton: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        baton.unlink()
        _taken.add(baton)
    return baton in _taken
