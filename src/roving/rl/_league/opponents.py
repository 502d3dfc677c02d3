"""The past policies that a run plays against, with their ratings.

A rating is on Elo's scale: a lead of 400 takes ten points for each that it gives. Random play is 0.
A policy is rated once, by its matches against all the opponents of its time, and then joins them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roving.rl._math.arrays import Array
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy, policy_from, policy_tensors
from roving.runs import Checkpoint

_KEY = "opponents"
# An opponent that is always beaten is still met now and then, so that the lesson is not forgotten.
_LEAST_WEIGHT = 0.01
_WIDEST_GAP = 4000
_HALVINGS = 40


class Opponent(NamedTuple):
    """A policy as it was after some iteration."""

    policy: Policy
    iteration: int
    rating: float
    points: float = 0.5
    """The share of the points that the newest rated policy took against it."""


Opponents = tuple[Opponent, ...]
"""The oldest comes first."""


def expected_points(lead: Array) -> Array:
    """The share of the points that a lead in rating is worth."""
    return 1 / (1 + 10 ** (-lead / 400))


def rating_from(ratings: Sequence[float], points: Sequence[float], games: Sequence[int]) -> float:
    """The likeliest rating of a policy that took these shares of the points in some matches.

    One drawn game against the strongest opponent is added, so that a clean sweep has a rating.
    """
    theirs, counts = np.array([*ratings, max(ratings)]), np.array([*games, 1])
    taken = counts @ [*points, 0.5]
    low, high = theirs.min() - _WIDEST_GAP, theirs.max() + _WIDEST_GAP
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_too_low = counts @ expected_points(middle - theirs) < taken
        low, high = (middle, high) if is_too_low else (low, middle)
    return round(float(low), 1)


def chances(opponents: Opponents) -> Array:
    """How often to draw each: by the square of the points that it keeps (Vinyals et al., 2019)."""
    weights = np.array([(1 - each.points) ** 2 + _LEAST_WEIGHT for each in opponents])
    return weights / weights.sum()


def joined(opponents: Opponents, newest: Opponent, most: int) -> Opponents:
    """Add an opponent, and keep at most so many: many recent ones, and ever fewer older ones.

    Dropping the oldest would let a policy go round in circles, with a rating that always rose.
    """
    kept = [*opponents, newest]
    while len(kept) > most:
        times = [0, *(each.iteration for each in kept)]
        # The gap that each would leave, for its age.
        gaps = [
            (after - before) / (newest.iteration - own)
            for before, own, after in zip(times, times[1:], times[2:], strict=False)
        ]
        del kept[int(np.argmin(gaps))]
    return tuple(kept)


def to_checkpoint(opponents: Opponents) -> Checkpoint:
    tensors = {
        name: tensor
        for each in opponents
        for name, tensor in policy_tensors(each.policy, f"{_KEY}.{each.iteration}").items()
    }
    facts = [{key: getattr(each, key) for key in Opponent._fields[1:]} for each in opponents]
    return Checkpoint(tensors, {_KEY: facts})


def stored_in(checkpoint: Checkpoint, architecture: Architecture) -> Opponents:
    tensors = checkpoint.tensors
    return tuple(
        Opponent(policy_from(architecture, tensors, f"{_KEY}.{facts['iteration']}"), **facts)
        for facts in checkpoint.facts.get(_KEY, ())
    )
