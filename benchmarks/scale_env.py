"""An environment with Humanoid's spaces, whose episode is one step that sleeps."""

import contextlib
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np

from roving.rl._collect import evaluator_pool
from roving.rl._collect.evaluator import Episode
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


class SleepingEvaluator:
    """Simulates the policy's part of an episode too. Its tasks and results have their real sizes.

    Perturbing 160,000 parameters is under a thousandth of a 1 s episode on a core of its own, but
    for 2,048 workers on two cores it would be most of what is measured.
    """

    def __init__(self, make, architecture, env_spec) -> None:
        self._seconds = make().seconds

    def play_all(self, population, specs) -> list[Episode]:
        return [self._play(population.noise, spec) for spec in specs]

    def _play(self, noise, spec) -> Episode:
        time.sleep(self._seconds)
        seen = Moments.of(np.ones((1, OBSERVATIONS), np.float32)) if spec.observe else None
        return Episode(spec.distance * float(noise[spec.direction][0]), 1, observations=seen)

    def close(self) -> None:
        pass


def without_policies() -> None:
    """Make this process's workers simulate policies. The driver's side is left as it is."""
    mock.patch.object(evaluator_pool, "Evaluator", SleepingEvaluator).start()


_taken: set[Path] = set()


def has_taken(baton: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        baton.unlink()
        _taken.add(baton)
    return baton in _taken
