"""Prioritised replay (Schaul et al., 2016) of n-step transitions, in NumPy."""

from typing import NamedTuple

import numpy as np

from roving.rl._math.arrays import Array
from roving.rl._math.returns import NSteps

# So that every transition can be drawn again.
_LEAST_ERROR = 1e-6


class Steps(NamedTuple):
    """What a replay buffer keeps of a rollout, whose grid rollout.py explains."""

    observations: Array
    actions: Array
    """In whatever form the algorithm wants them back, such as the indices of choices."""
    rewards: Array
    terminated: Array
    valid: Array


class Transitions(NamedTuple):
    """Minibatches from the replay buffer. Each array's shape begins (minibatches, size)."""

    observations: Array
    actions: Array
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

    Rollouts are numbered as they come. With a `priority_exponent` of 0, it draws uniformly.
    """

    def __init__(self, size: int, like: Steps, priority_exponent: float) -> None:
        self.capacity: int = -(-size // like.valid.size)
        """How many rollouts it holds."""
        self._ring = Steps(*(np.zeros((self.capacity, *part.shape), part.dtype) for part in like))
        shape = self._ring.valid.shape
        self._targets = NSteps(*(np.zeros(shape, dtype) for dtype in ("f4", "f4", "i4")))
        self._tree, self._exponent = SumTree(self._ring.valid.size), priority_exponent
        self._priorities = self._tree.weights[: self._ring.valid.size].reshape(shape)
        self._added = 0
        self.size = 0
        """How many steps there are to draw."""
        self.count = 0
        """The number of the next rollout."""

    @property
    def is_full(self) -> bool:
        return self._added >= self.capacity

    def fits(self, steps: Steps) -> bool:
        """Whether `steps` have the shape of the rollouts that it holds."""
        pairs = zip(steps, self._ring, strict=True)
        return all(new.shape == old.shape[1:] and new.dtype == old.dtype for new, old in pairs)

    def add(self, steps: Steps, targets: NSteps, priorities: Array = 1.0) -> None:
        """Store a rollout in place of the oldest, or several that are stacked along a first axis.

        `priorities` have the shape of `steps.valid`.
        """
        rollout_size = self._ring.valid[0].size
        count = steps.valid.size // rollout_size
        places = np.arange(self.count, self.count + count) % self.capacity
        # Counted first, so that the oldest is never saved half overwritten.
        self.count, self._added = self.count + count, self._added + count
        self.size += int(steps.valid.sum()) - int(self._ring.valid[places].sum())
        for ring, part in zip((*self._ring, *self._targets), (*steps, *targets), strict=True):
            ring[places] = part
        slots = places[:, None] * rollout_size + np.arange(rollout_size)
        self._tree.set(slots.ravel(), (priorities * steps.valid).ravel())

    def draw(
        self, rng: np.random.Generator, shape: tuple[int, int], importance_exponent: float = 0
    ) -> tuple[Array, Transitions]:
        """Draw `shape`, (minibatches, size), transitions. Their slots are for `reprioritise`."""
        slots = self._tree.draw(rng, shape[0] * shape[1]).reshape(shape)
        weights = self._tree.weights[slots] ** -importance_exponent
        where = place, row, column = np.unravel_index(slots, self._priorities.shape)
        return slots, Transitions(
            self._ring.observations[where],
            self._ring.actions[where],
            self._targets.rewards[where],
            self._targets.discounts[where],
            self._ring.observations[place, row + self._targets.spans[where], column],
            (weights / weights.max(axis=1, keepdims=True)).astype(np.float32),
        )

    def reprioritise(self, slots: Array, errors: Array) -> None:
        """Give the transitions in `slots` the priorities of their new errors."""
        self._tree.set(slots.ravel(), priorities_of(errors.ravel(), self._exponent))

    def held(self, numbers: range) -> range:
        """Those of these rollouts that have not been overwritten."""
        return range(max(numbers.start, self.count - self.capacity), numbers.stop)

    def rollouts(self, numbers: range) -> Steps:
        """Copy those of these rollouts that it holds, stacked along a first axis."""
        return Steps(*(ring[self._places(numbers)] for ring in self._ring))

    def priorities(self, numbers: range) -> Array:
        """Copy their priorities likewise."""
        return self._priorities[self._places(numbers)].astype(np.float32)

    def _places(self, numbers: range) -> Array:
        return np.array(self.held(numbers), np.int64) % self.capacity


def priorities_of(errors: Array, exponent: float) -> Array:
    """The priorities of steps with these errors (Schaul et al., 2016, section 3.3)."""
    return (np.abs(errors) + _LEAST_ERROR) ** exponent
