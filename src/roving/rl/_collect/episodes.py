"""What is known of an episode once it is over, and the words for one that went wrong.

What a worker is asked to play: a policy, and variations on it that are named by seeds.
"""

import math
import traceback
from typing import Any, NamedTuple

import numpy as np

from roving.rl._envs.environment import summarise
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import NoiseTable
from roving.rl._policy.mlp import Network
from roving.rl._policy.policy import AnyNetwork, Policy, load_into
from roving.rl._policy.spaces import Composite, Observations, Vector


class Failure(NamedTuple):
    summary: str
    """The rest of a sentence that begins with the environment's name."""
    traceback: str = ""


class Episode(NamedTuple):
    reward: float
    steps: int
    hit_limit: bool = False
    observations: Moments | None = None
    failure: Failure | None = None
    signs: int = 0
    """How many more of its rewards were above zero than below."""
    worker: int = 0


class BadAnswer(Exception):
    """What the environment gave, as the rest of a sentence that begins "It gave"."""

    @classmethod
    def reward(cls, reward: Any) -> "BadAnswer":
        return cls(f"a reward of {'NaN' if np.isnan(reward) else reward}")

    @classmethod
    def observation(cls) -> "BadAnswer":
        return cls("an observation with NaN or infinity")


def failed_episode(error: BaseException, steps: int, seed: int) -> Episode:
    where = f"at step {steps} of the episode with seed {seed}"
    lines = "".join(traceback.format_exception(error))
    if isinstance(error, BadAnswer):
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


def first_observation(space: Observations, answer: Any) -> Any:
    """Of what `reset` returned."""
    # Gym's old reset gave the observation alone, and one of two numbers would unpack.
    if not isinstance(answer, tuple | list) or len(answer) != 2 or np.isscalar(answer[1]):
        raise BadAnswer(f"a {type(answer).__name__} from reset() in place of (observation, info)")
    check_size(space, answer[0])
    return answer[0]


def check_size(space: Observations, observation: Any) -> None:
    # NumPy would spread one number over a whole row. Checking every step would cost too much.
    if not isinstance(space, Composite) and np.size(observation) != math.prod(space.shape):
        raise BadAnswer(
            f"an observation of shape {np.shape(observation)} in place of {space.shape}"
        )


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
    policy: Policy
    spread: Vector | None = None
    """A factor on the noise for each parameter."""
    noise: NoiseTable | None = None

    def load(self, network: AnyNetwork, trial: EpisodeSpec) -> None:
        if not trial.distance:
            return load_into(network, self.policy)
        assert self.noise
        assert isinstance(network, Network)
        policy, direction = self.policy, self.noise.scaled(trial.direction, self.spread)
        return network.load(
            policy._parameters, policy._mean, policy._scale, direction, trial.distance
        )
