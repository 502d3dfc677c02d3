"""Every random number of a run, as a function of its seed, the iteration and an index.

No generator lives longer than a call, so a checkpoint has no random state to keep, and it does
not matter which worker plays an episode, or how many times.
"""

import random
from enum import IntEnum

import numpy as np

from roving.rl._math.arrays import Vector


class Stream(IntEnum):
    """The uses of random numbers, each of which has its own. The values must never change."""

    INITIAL_PARAMETERS = 0
    NOISE = 1
    DIRECTIONS = 2
    TRAINING = 3
    EVALUATION = 4
    REPORT = 5
    PROBE = 6
    ACTIONS = 7
    ROLLOUTS = 8
    MINIBATCHES = 9
    OPPONENTS = 10


def generator(seed: int, stream: Stream, iteration: int = 0, *more: int) -> np.random.Generator:
    """Make the generator for one use in one iteration."""
    key = int(stream), iteration, *more
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def seeds(seed: int, stream: Stream, iteration: int, count: int) -> list[int]:
    """Draw seeds that fit a C int. Asking for more leaves the earlier ones the same."""
    drawn: list[int] = generator(seed, stream, iteration).integers(2**31, size=count).tolist()
    return drawn


def seed_globals(seed: int) -> None:
    """Seed `random` and NumPy, which many environments use in place of their own seed."""
    random.seed(seed)
    np.random.seed(seed)


class NoiseTable:
    """Standard normals that the driver and its workers share, so that a seed stands for a vector.

    Slicing a table is far cheaper than drawing (Salimans et al., 2017, section 2.1). Slices that
    overlap are shifted against each other, and so are still uncorrelated.
    """

    def __init__(self, seed: int, parameter_count: int) -> None:
        self._length = parameter_count
        self._starts = max(2**22, 4 * parameter_count)
        self._table = generator(seed, Stream.NOISE).standard_normal(
            self._starts + parameter_count, dtype=np.float32
        )

    def __getitem__(self, direction: int) -> Vector:
        start = direction % self._starts
        return self._table[start : start + self._length]

    def scaled(self, direction: int, sigma: Vector | None) -> Vector:
        return self[direction] if sigma is None else self[direction] * sigma
