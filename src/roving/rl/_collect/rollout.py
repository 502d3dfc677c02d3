"""Rollouts and parameters, which actors and learners send each other.

A rollout is a grid of T steps by N environments, whose episodes follow one another down each
column. The value of a step's outcome is always that of the next row's observation, or nothing if it
`terminated`. To keep that so, an episode that is truncated (by a time limit, say) leaves its true
last observation in a row of its own, which is not `valid`: it gives a value, and is never learnt
from. A rollout's shape thus stays fixed, and bootstrapping is exact for an LSTM too.

    row           0    1    2    3    4    5
    observation   a0   a1   b0   b1   b2   c0
    terminated    .    yes  .    .    .          a ends at its second step
    valid         yes  yes  yes  yes  .          b is truncated after its second step

A batched simulator may also spend rows between two episodes, and those are not valid either.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from roving.rl._collect.evaluator import Episode
from roving.rl._math.arrays import Array, Vector
from roving.rl._policy import distributions
from roving.rl._policy.spaces import Actions

LOGGED = "logged"
"""The key in a server's `Rollout.extras` that marks the steps whose actions the client chose."""


class RolloutArrays(NamedTuple):
    """The grid of a rollout, as the arrays that an update takes."""

    observations: Array
    """(T + 1, N, size), flat and raw: float32, or uint8 for pixels."""
    actions: Array
    """(T, N, size), as `distributions` has them."""
    log_probs: Array
    """(T, N), under the policy that acted."""
    rewards: Array
    terminated: Array
    valid: Array
    lstm_state: Array
    """(1, N, size): the LSTM's state before the first row."""


class Rollout(NamedTuple):
    """A grid of steps, and what else the actor knows of them."""

    steps: RolloutArrays
    discounted: Array
    """(T, N): each episode's discounted sum so far, by whose deviation rewards are scaled."""
    version: float
    """The version of the parameters that acted, or the mean of several."""
    episodes: list[Episode]
    """The episodes that ended in it."""
    errors: Array | None = None
    """(T, N): how wrong the actor's own values were, if the `Exploration` says."""
    truncated: Array | None = None
    """(T, N): whether the step was the last of a truncated episode. Actors always give it."""
    extras: Mapping[str, Array] = {}
    """(T, N, ...): whatever else a policy of the user's own said of each step, or `LOGGED`."""
    continues: Array | None = None
    """(N,): whether the column goes on from its actor's last rollout, if there is one agent."""
    by_policy: Mapping[str, "Rollout"] = {}
    """With several agents, each learnt policy's rollout. The grid here is then the first one's."""

    @classmethod
    def of_policies(cls, rollouts: Mapping[str, "Rollout"], episodes: list[Episode]) -> "Rollout":
        """Make the rollout of several agents from each learnt policy's."""
        return next(iter(rollouts.values()))._replace(episodes=episodes, by_policy=rollouts)


class Parameters(NamedTuple):
    """The model's vector and the normaliser, as the learner sends them to actors."""

    vector: Vector
    mean: Vector
    scale: Vector
    version: int
    """How many times the learner has changed them."""


Heads = Callable[[Array], tuple[Array, Array]]
"""A function from rows of raw observations to the policy's outputs and the values."""


class Exploration:
    """How actors choose actions in training. This one samples from the policy's distribution.

    An algorithm may subclass it, and gives an instance in its `RolloutSpec`. That is pickled to
    workers, so it must not need JAX.
    """

    def epsilon(self, actor: int, actors: int, version: int) -> float:
        """The chance of a random action, for one actor and one version of the parameters."""
        return 0.0

    def noise(
        self, space: Actions, log_std: Array, rng: np.random.Generator, rows: int, epsilon: Array
    ) -> Array:
        """Draw the noise to add to `rows` outputs. The best of each noisy row is the action."""
        return distributions.noise(space, log_std, rng, rows)

    def errors(self, steps: RolloutArrays, heads: Heads) -> Array | None:
        """The value of `Rollout.errors`, which is computed where the steps were taken."""
        return None


class EpsilonGreedy(Exploration):
    """Takes the best `Discrete` action, or with the chance `epsilon` a random one.

    Subclass it and define `epsilon`, which is otherwise 0.
    """

    def noise(
        self, space: Actions, log_std: Array, rng: np.random.Generator, rows: int, epsilon: Array
    ) -> Array:
        return distributions.epsilon_noise(space.size, epsilon, rng, rows)


class RolloutSpec(NamedTuple):
    """The rollouts that an algorithm wants. Actors and collectors know nothing else of it.

    `GradientAlgorithm.rollout_spec` returns one.
    """

    steps: int
    """T, the rows of a rollout."""
    envs: int
    """N, its columns: in all if it is synchronous, and otherwise for each worker."""
    gamma: float
    """The discount of the running returns, by whose deviation rewards may be scaled."""
    reward_clip: float | None
    """The bound on the rewards in a rollout, if any."""
    queue_size: int | None = None
    """How many rollouts may wait for the learner. With None, the actors wait for it instead."""
    exploration: Exploration = Exploration()

    @property
    def is_synchronous(self) -> bool:
        """Whether actors wait. A rollout then must not depend on how workers share its columns."""
        return self.queue_size is None


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    """Join rollouts of one length into one with all their columns."""
    if len(rollouts) == 1:
        return rollouts[0]
    if names := rollouts[0].by_policy:
        joined = {name: side_by_side([each.by_policy[name] for each in rollouts]) for name in names}
        return Rollout.of_policies(joined, [one for each in rollouts for one in each.episodes])
    steps, discounted, versions, episodes, errors, truncated, extras, continues, _ = zip(
        *rollouts, strict=True
    )
    return Rollout(
        RolloutArrays(*(np.concatenate(parts, axis=1) for parts in zip(*steps, strict=True))),
        np.concatenate(discounted, axis=1),
        sum(versions) / len(versions),
        [episode for each in episodes for episode in each],
        None if errors[0] is None else np.concatenate(errors, axis=1),
        None if truncated[0] is None else np.concatenate(truncated, axis=1),
        {name: np.concatenate([each[name] for each in extras], axis=1) for name in extras[0]},
        None if continues[0] is None else np.concatenate(continues),
    )


class ReturnAccumulator:
    """Adds up the rewards of one episode.

    `usual` is the size of the largest reward of other episodes, or 0. In the discounted sums, from
    which rewards get their scale, one that is far larger counts as that. So a simulator that blows
    up once leaves the scale alone, and a jackpot moves it from its second time on.
    """

    _WILD = 100

    def __init__(self, gamma: float, clip: float | None, usual: float = 0.0) -> None:
        self._gamma, self._clip, self.usual = gamma, clip, usual
        self.total = self.largest = self._discounted = 0.0
        self.steps = 0

    def add(self, rewards: list[float]) -> tuple[list[float], list[float]]:
        """Count `rewards`. Returns them clipped for learning, and the running discounted sums."""
        total, running, gamma, discounted = self.total, self._discounted, self._gamma, []
        for reward in rewards:  # `sum` would depend on where rollouts end.
            total += reward
        if clip := self._clip:
            rewards = [min(max(reward, -clip), clip) for reward in rewards]
        for reward in rewards:
            self.largest = max(self.largest, size := abs(reward))
            if size > self._WILD * self.usual > 0:
                reward = reward / size * self.usual
            discounted.append(running := gamma * running + reward)
        self.total, self._discounted = total, running
        self.steps += len(rewards)
        return rewards, discounted


class RunningReturns:
    """Adds up the rewards of many environments' episodes, as `ReturnAccumulator` does for one."""

    def __init__(self, count: int, gamma: float, clip: float | None) -> None:
        self._factors, self._clip = np.array([[1], [gamma], [1]]), clip or np.inf
        self._carried = np.zeros((3, count))

    def add(self, rewards: Array, goes_on: Array) -> tuple[Array, Array, Array, Array]:
        """Count a grid of rewards, with whether each step's episode goes on after it.

        Returns grids of the rewards clipped for learning, and of each episode's return, discounted
        sum and length so far.
        """
        clipped = rewards.clip(-self._clip, self._clip)
        sums, carried = np.stack([rewards, clipped, np.ones_like(rewards)], axis=1), self._carried
        for row, factors in zip(sums, goes_on[:, None] * self._factors, strict=True):
            row += carried
            np.multiply(row, factors, carried)
        return clipped, sums[:, 0], sums[:, 1], sums[:, 2].astype(np.int64)
