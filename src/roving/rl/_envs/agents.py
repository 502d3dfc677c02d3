"""`Agents`: what is known of an environment of several agents before it is trained on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from roving.rl._envs.sample import Sample
from roving.rl._policy.layers import Architecture
from roving.rl._policy.spaces import Actions, Observations, plain_actions

# A team's agents may each have a small reward of their own too, as for not colliding.
_LEAST_SHARED_CORRELATION = 0.5


@dataclass(frozen=True)
class Agents:
    """An environment's possible agents. Each tuple has an item for each, in their order."""

    names: tuple[str, ...]
    observations: tuple[Observations, ...]
    actions: tuple[Actions, ...]
    pixels: tuple[bool, ...]
    is_image: tuple[bool, ...]
    is_turn_based: bool
    described: tuple[Observations, ...]
    """The observations as the environment gives them, whatever a run makes of `observations`."""
    state_size: int = 0
    """The numbers in the environment's `state()`, or 0 if it has none."""
    shows_state: bool = False
    """Whether that state follows each observation, for a critic."""
    random_returns: tuple[tuple[float, ...], ...] = ()
    """Each agent's return in each of a few episodes of random play."""
    samples: tuple[Sample, ...] = field(default=(), compare=False)
    """Each agent's first observations in that play. Agents with the same space have one sample."""
    is_zero_sum: bool | None = False
    """Whether what one agent gained in such play the others lost, with wrappers or without.

    It is None if that play left it in doubt, as when nobody earned anything.
    """
    fast: Callable[[int], Any] | None = None
    """Makes so many `Games` on a fast path, if there is one for these spaces."""

    @property
    def observation_width(self) -> int:
        return max(space.size for space in self.observations) + self.shows_state * self.state_size

    @property
    def action_width(self) -> int:
        """The numbers in the longest flat action."""
        return max(math.prod(getattr(plain_actions(each), "shape", ())) for each in self.actions)

    def share_a_reward(self, among: Sequence[int] | slice = slice(None)) -> bool:
        """Whether these agents' returns rose and fell together in random play."""
        returns = np.array(self.random_returns)[:, among]
        varies = returns.std(axis=0) > 1e-9
        if varies.all():
            return bool(np.min(np.corrcoef(returns.T)) > _LEAST_SHARED_CORRELATION)
        return not varies.any() and bool(returns[0].min() >= 0 or returns[0].max() <= 0)

    def fitted(self, min_std: float | None) -> "Agents":
        """A copy with the spaces that suit its samples, which it drops. None keeps the spaces."""
        if min_std is None or not self.samples:
            return replace(self, samples=())
        each = zip(self.samples, self.observations, self.is_image, strict=True)
        fits = [sample.fit(space, is_image, min_std) for sample, space, is_image in each]
        spaces, is_image = zip(*fits, strict=True)
        return replace(self, observations=spaces, is_image=is_image, samples=())

    def as_seen_by(self, architectures: Sequence[Architecture | None]) -> "Agents":
        """A copy in which each agent's observations are read as its policy reads them.

        A player that is no network has its mask, even where the networks are trained without.
        """
        pairs = zip(architectures, self.described, strict=True)
        observations = tuple(own.observations if own else usual for own, usual in pairs)
        if observations == self.observations:
            return self
        return replace(self, observations=observations, fast=None)
