"""Prioritised replay (Schaul et al., 2016) of n-step transitions, in NumPy."""

from typing import NamedTuple

import numpy as np

from roving.rl._collect.rollout import RolloutArrays
from roving.rl._math.arrays import Array
from roving.rl._math.returns import NSteps

# So that every transition can be drawn again.
_LEAST_ERROR = 1e-6


class Transitions(NamedTuple):
    """Minibatches from the replay buffer. Each array's shape begins (minibatches, size)."""

    observations: Array
    actions: Array
    """The indices of the choices."""
    rewards: Array
    discounts: Array
    later_observations: Array
    weights: Array
    """Importance weights, against the bias of drawing by priority."""


class SumTree:
    """Draws indices in proportion to their weights. Node i has the children 2i and 2i + 1."""

    def __init__(self, size: int) -> None:
        self._depth = max(size - 1, 1).bit_length()
        self._sums = np.zeros(2 << self._depth)
        self.weights = self._sums[1 << self._depth :]

    def set(self, indices: Array, weights: Array) -> None:
        self.weights[indices] = weights
        nodes = indices + (1 << self._depth)
        for _ in range(self._depth):
            nodes >>= 1
            self._sums[nodes] = self._sums[2 * nodes] + self._sums[2 * nodes + 1]

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        rest, nodes = rng.random(count) * self._sums[1], np.ones(count, np.int64)
        for _ in range(self._depth):
            left = self._sums[nodes := 2 * nodes]
            # Rounding must not lead into a branch that has no weight.
            goes_right = (rest >= left) & (self._sums[nodes + 1] > 0)
            rest -= left * goes_right
            nodes += goes_right
        return nodes - (1 << self._depth)


class Replay:
    """A replay buffer. It is a ring of whole rollouts, so that each observation is held once.

    With a `priority_exponent` of 0, it draws uniformly.
    """

    def __init__(self, size: int, like: RolloutArrays, priority_exponent: float) -> None:
        rows, self._columns, width = like.observations.shape
        self._block = rows * self._columns
        slots = self._block * -(-size // like.valid.size)
        self._observations = np.zeros((slots, width), like.observations.dtype)
        self._actions = np.zeros(slots, np.int32)
        self._rewards, self._discounts = np.zeros((2, slots), np.float32)
        self._later = np.zeros(slots, np.int64)
        self._tree, self._exponent = SumTree(slots), priority_exponent
        self._next = self.size = 0
        self.is_full = False

    def add(self, steps: RolloutArrays, targets: NSteps, errors: Array) -> None:
        """Store a rollout in place of the oldest. `errors`, (T, N), give the priorities."""
        start, self._next = self._next, (self._next + self._block) % len(self._actions)
        self.is_full |= self._next == 0
        self._observations[start : start + self._block] = steps.observations.reshape(
            self._block, -1
        )
        slots, valid = start + np.arange(steps.valid.size), steps.valid.ravel()
        self._actions[slots] = steps.actions.argmax(axis=-1).ravel()
        self._rewards[slots] = targets.rewards.ravel()
        self._discounts[slots] = targets.discounts.ravel()
        self._later[slots] = slots + self._columns * targets.spans.ravel()
        self.size += int(valid.sum()) - int(np.count_nonzero(self._tree.weights[slots]))
        self._tree.set(slots, self._priorities(errors.ravel()) * valid)

    def draw(
        self, rng: np.random.Generator, shape: tuple[int, int], importance_exponent: float
    ) -> tuple[Array, Transitions]:
        """Draw `shape`, (minibatches, size), transitions. Their slots are for `reprioritise`."""
        slots = self._tree.draw(rng, shape[0] * shape[1]).reshape(shape)
        weights = self._tree.weights[slots] ** -importance_exponent
        return slots, Transitions(
            self._observations[slots],
            self._actions[slots],
            self._rewards[slots],
            self._discounts[slots],
            self._observations[self._later[slots]],
            (weights / weights.max(axis=1, keepdims=True)).astype(np.float32),
        )

    def reprioritise(self, slots: Array, errors: Array) -> None:
        """Give the transitions in `slots` the priorities of their new errors."""
        self._tree.set(slots.ravel(), self._priorities(errors.ravel()))

    def _priorities(self, errors: Array) -> Array:
        return (np.abs(errors) + _LEAST_ERROR) ** self._exponent
