"""`Agents`: what is known of an environment of several agents before it is trained on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from roving.rl._policy.layers import Architecture
from roving.rl._policy.spaces import Actions, Observations, plain_actions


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
    is_zero_sum: bool = False
    """Whether returns added up to 0 in random play, without the run's `wrappers`."""
    share_rewards: bool = False
    """Whether the agents' returns rose and fell together in that play."""
    fast: Callable[[int], Any] | None = None
    """Makes so many `Games` on a fast path, if there is one for these spaces."""

    @property
    def observation_width(self) -> int:
        return max(space.size for space in self.observations) + self.shows_state * self.state_size

    @property
    def action_width(self) -> int:
        """The numbers in the longest flat action."""
        return max(math.prod(getattr(plain_actions(each), "shape", ())) for each in self.actions)

    def as_seen_by(self, architectures: Sequence[Architecture | None]) -> "Agents":
        """A copy in which each agent's observations are read as its policy reads them."""
        pairs = zip(architectures, self.observations, strict=True)
        observations = tuple(own.observations if own else usual for own, usual in pairs)
        if observations == self.observations:
            return self
        return replace(self, observations=observations, fast=None)
