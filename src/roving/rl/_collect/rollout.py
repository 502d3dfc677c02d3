"""What actors and learners send each other.

A rollout is a grid of T steps by N environments, whose episodes follow one another down each
column. The value of a step's outcome is always that of the next row's observation, or nothing if it
`terminated`. To keep that so, an episode that is *cut* (by a time limit, say) leaves its true last
observation in a row of its own, which is not `valid`: it is looked at, and never learnt from.

    row           0    1    2    3    4    5
    observation   a0   a1   b0   b1   b2   c0
    terminated    .    yes  .    .    .          a ends at its second step
    valid         yes  yes  yes  yes  .          b is cut after its second step
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from roving.rl._collect.episodes import Episode, EpisodeSpec
from roving.rl._policy.layers import Array
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import Vector


class Steps(NamedTuple):
    observations: Array
    """(T + 1, N, size), flat and raw: float32, or uint8 for pixels."""
    actions: Array
    """(T, N, size), as `distributions` has them."""
    log_probs: Array
    """(T, N), under the policy that acted."""
    rewards: Array
    terminated: Array
    valid: Array
    memory: Array
    """(1, N, size): the LSTM's, before the first row."""


class Rollout(NamedTuple):
    steps: Steps
    discounted: Array
    """(T, N): each episode's discounted sum so far, whose spread rewards are scaled by."""
    version: float
    """Of the parameters that acted."""
    episodes: list[Episode]
    """Those that ended in it."""
    errors: Array | None = None
    """(T, N): for Ape-X, how wrong the actor's own values were."""


class Parameters(NamedTuple):
    vector: Vector
    mean: Vector
    scale: Vector
    version: int
    """How many times the learner has changed them."""


class Experience(Protocol):
    """Where a learner's rollouts come from."""

    @property
    def workers(self) -> int: ...

    @property
    def queue_depth(self) -> int:
        """How many rollouts are waiting."""

    def publish(self, parameters: Parameters) -> None:
        """Act with these from now on."""

    def take(self) -> Rollout:
        """Wait for the next rollout, of the settings' `rollout_shape`."""

    def play(self, policy: Policy, trials: Sequence[EpisodeSpec]) -> list[Episode]:
        """Episodes to evaluate `policy` by."""


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    if len(rollouts) == 1:
        return rollouts[0]
    steps, discounted, versions, episodes, _ = zip(*rollouts, strict=True)
    return Rollout(
        Steps(*(np.concatenate(parts, axis=1) for parts in zip(*steps, strict=True))),
        np.concatenate(discounted, axis=1),
        sum(versions) / len(versions),
        [episode for each in episodes for episode in each],
    )


class Score:
    """The rewards of one episode so far."""

    def __init__(self, gamma: float, clip: float | None) -> None:
        self._gamma, self._clip = gamma, clip
        self.total = self._discounted = 0.0
        self.steps = 0

    def add(self, rewards: list[float]) -> tuple[list[float], list[float]]:
        """Returns them as they are learnt from, and the discounted sum after each."""
        total, running, gamma, discounted = self.total, self._discounted, self._gamma, []
        for reward in rewards:  # `sum` would depend on where rollouts end.
            total += reward
        if clip := self._clip:
            rewards = [min(max(reward, -clip), clip) for reward in rewards]
        for reward in rewards:
            discounted.append(running := gamma * running + reward)
        self.total, self._discounted = total, running
        self.steps += len(rewards)
        return rewards, discounted
