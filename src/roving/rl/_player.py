"""Playing episodes so that each depends on its policy and seed, and on nothing played before."""

import math
import random
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from roving.rl._environment import Env, build, summarise, without_bookkeeping
from roving.rl._moments import Moments
from roving.rl._network import Architecture, Network
from roving.rl._policy_files import Rules
from roving.rl._randomness import Stream, generator

# Observations are checked and summed up a block at a time, which is far cheaper than singly.
_BLOCK_STEPS = 256


class Failure(NamedTuple):
    summary: str
    traceback: str = ""


class Episode(NamedTuple):
    reward: float
    steps: int
    hit_limit: bool = False
    observations: Moments | None = None
    failure: Failure | None = None


class _BadAnswer(Exception):
    """What the environment gave, as the rest of a sentence that begins "It gave"."""


class Player:
    """An environment and a network. Load a policy into `network`, then `play`."""

    def __init__(self, make: Callable[[], Env], architecture: Architecture, rules: Rules) -> None:
        self.network = Network(architecture, slots=_BLOCK_STEPS)
        self._shape: tuple[int, ...] = getattr(architecture.observations, "shape", ())
        self._make = make
        self._rules = rules
        self._env: Env | None = None
        self._steps = 0
        # NumPy would blame the network for an infinite observation, which is reported properly.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=Network.__module__)

    def play(self, seed: int, *, observe: bool = False, stochastic: bool = False) -> Episode:
        """One episode. The environment's exceptions and NaNs come back as its `failure`."""
        if self._env is None:
            _seed_globals(0)
            self._env = build(self._rules.environment, self._make)
        _seed_globals(seed)
        rng = generator(seed, Stream.ACTIONS) if stochastic else None
        try:
            episode = self._play(self._env, seed, observe, rng)
        except (Exception, SystemExit) as error:
            where = f"at step {self._steps} of the episode with seed {seed}"
            if isinstance(error, _BadAnswer):
                failure = Failure(f"gave {error} {where}")
            elif _raised_here(error):
                failure = Failure(
                    f"broke Gymnasium's interface ({error}) {where}. It must take reset(seed=...), "
                    "and step must return (observation, reward, terminated, truncated, info), "
                    "with an observation that fits its space and one number as the reward",
                    traceback.format_exc(),
                )
            else:
                failure = Failure(f"raised {summarise(error)} {where}", traceback.format_exc())
            episode = Episode(math.nan, self._steps, failure=failure)
        # After a failure, nothing in the environment can be trusted.
        if episode.failure or self._rules.rebuild_env:
            self.close()
        return episode

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            with suppress(Exception):
                env.close()

    def _play(self, env: Env, seed: int, observe: bool, rng: np.random.Generator | None) -> Episode:
        act, seen = self.network.see_and_act(rng), self.network.seen
        step, limit = without_bookkeeping(env).step, self._rules.episode_steps
        moments = Moments.empty(seen.shape[1])
        total, ended, self._steps = 0.0, False, 0
        observation = _first_observation(env.reset(seed=seed))
        self._check_size(observation)
        while not ended and self._steps < limit:
            filled = 0
            try:
                for slot in range(min(_BLOCK_STEPS, limit - self._steps)):
                    filled += 1
                    observation, reward, terminated, truncated, _ = step(act(observation, slot))
                    total += reward.item() if type(reward) is np.ndarray else float(reward)
                    # Beyond this bound, the squares in a standard deviation would overflow.
                    if not abs(total) < 1e100:
                        raise _BadAnswer(f"a reward of {'NaN' if math.isnan(total) else reward}")
                    if ended := terminated or truncated:
                        break
            finally:
                # A bad observation comes before, and explains, anything raised above.
                self._check_seen(filled)
                self._steps += filled
            if observe:
                moments = moments.merge(Moments.of(seen[:filled]))
        self._check_size(observation)
        self.network.see(observation)
        self._check_seen(1)
        return Episode(total, self._steps, not ended, moments if observe else None)

    def _check_size(self, observation: Any) -> None:
        # NumPy would spread one number over a whole row. Checking every step would cost too much.
        if np.size(observation) != math.prod(self._shape):
            raise _BadAnswer(
                f"an observation of shape {np.shape(observation)} in place of {self._shape}"
            )

    def _check_seen(self, count: int) -> None:
        finite = np.isfinite(self.network.seen[:count])
        if not finite.all():
            self._steps += int(finite.all(axis=1).argmin())
            raise _BadAnswer("an observation with NaN or infinity")


def _first_observation(answer: Any) -> Any:
    # Gym's old reset gave the observation alone, and one of two numbers would unpack.
    if not isinstance(answer, tuple | list) or len(answer) != 2 or np.isscalar(answer[1]):
        raise _BadAnswer(f"a {type(answer).__name__} from reset() in place of (observation, info)")
    return answer[0]


def _raised_here(error: BaseException) -> bool:
    """Whether calling the environment or reading its answer failed, and not a line of its own."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__") in (__name__, Network.__module__)


def _seed_globals(seed: int) -> None:
    # Many environments draw from these and ignore the seed that `reset` is given.
    random.seed(seed)
    np.random.seed(seed)
