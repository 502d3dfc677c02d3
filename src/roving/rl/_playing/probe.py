"""Finding out whether an environment gives the same episode for the same seed."""

from collections.abc import Callable
from contextlib import closing
from enum import Enum, auto

import numpy as np

from roving.rl._environments.environment import Env
from roving.rl._moments import Moments
from roving.rl._network import Architecture
from roving.rl._playing.episodes import Episode
from roving.rl._playing.player import Player
from roving.rl._policy import Policy
from roving.rl._policy_files import Rules
from roving.rl._randomness import Stream, generator

_STEPS = 1000


class Repeats(Enum):
    ALWAYS = auto()
    WHEN_REBUILT = auto()
    NEVER = auto()


def repeats(make: Callable[[], Env], architecture: Architecture, rules: Rules) -> Repeats:
    """Play one seed in a new environment, in a used one, and in another new one."""
    with closing(Player(make, architecture, rules)) as player:
        player.load(random_policy(architecture))

        def play(seed: int) -> object:
            return fingerprint(player.play(seed, observe=True, cutoff=_STEPS))

        new, _, used = play(0), play(1), play(0)
        player.close()
        if play(0) != new:
            return Repeats.NEVER
        return Repeats.ALWAYS if used == new else Repeats.WHEN_REBUILT


def random_policy(architecture: Architecture) -> Policy:
    parameters = generator(0, Stream.PROBE).normal(0, 0.1, architecture.parameter_count)
    normaliser = Moments.empty(architecture.observations.size).normaliser(min_std=1)
    return Policy(architecture, parameters.astype(np.float32), *normaliser)


def fingerprint(episode: Episode) -> object:
    """Of an episode that was observed. All failed ones have the same."""
    seen = episode.observations
    return seen and (episode.reward, episode.steps, episode.hit_limit, seen.mean.tobytes())
