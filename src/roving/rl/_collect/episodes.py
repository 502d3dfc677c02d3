"""What a worker is asked to play, and what is known of an episode once it is over."""

import math
import traceback
from typing import NamedTuple

from roving.rl._envs.batch import BadEnvOutput
from roving.rl._envs.environment import summarise
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import NoiseTable
from roving.rl._policy.mlp import FastMlp
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import Vector


class Failure(NamedTuple):
    """Why an episode failed."""

    summary: str
    """The rest of a sentence that begins with the environment's name."""
    traceback: str = ""


class Episode(NamedTuple):
    """What is known of an episode once it is over. One that failed has a reward of NaN."""

    reward: float
    steps: int
    hit_limit: bool = False
    observations: Moments | None = None
    failure: Failure | None = None
    signs: int = 0
    """How many more of its rewards were above zero than below."""
    worker: int = 0


def failed_episode(error: BaseException, steps: int, seed: int) -> Episode:
    """Describe the episode that `error` ended, in words for the environment's author."""
    where = f"at step {steps} of the episode with seed {seed}"
    lines = "".join(traceback.format_exception(error))
    if isinstance(error, BadEnvOutput):
        failure = Failure(f"gave {error} {where}")
    elif _raised_here(error):
        failure = Failure(
            f"broke Gymnasium's interface ({error}) {where}. It must take reset(seed=...), "
            "and step must return (observation, reward, terminated, truncated, info), "
            "with an observation that fits its space and one number as the reward",
            lines,
        )
    else:
        failure = Failure(f"raised {summarise(error)} {where}", lines)
    return Episode(math.nan, steps, failure=failure)


def _raised_here(error: BaseException) -> bool:
    """Whether calling the environment or reading its answer failed, and not a line of its own."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("roving.rl.")


class EpisodeSpec(NamedTuple):
    """One episode of the policy, with its parameters moved by `distance * noise[direction]`."""

    seed: int
    direction: int = 0
    distance: float = 0.0
    observe: bool = False
    cutoff: int | None = None
    action_std: float = 0.0


class Population(NamedTuple):
    """A policy, and the noise that evolution makes variations of it with."""

    policy: Policy
    noise_scale: Vector | None = None
    """A factor on the noise for each parameter."""
    noise: NoiseTable | None = None

    def load(self, mlp: FastMlp, spec: EpisodeSpec) -> None:
        """Give `mlp` the variation that `spec` names."""
        policy, direction = self.policy, None
        if spec.distance:
            assert self.noise
            direction = self.noise.scaled(spec.direction, self.noise_scale)
        normaliser = policy.observation_mean, policy.observation_scale
        mlp.load(policy.parameters, *normaliser, direction, spec.distance)
