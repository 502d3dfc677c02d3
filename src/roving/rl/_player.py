"""Playing episodes so that each depends on its policy and seed, and on nothing played before."""

import math
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from roving.rl._environment import Env, build, summarise, without_bookkeeping
from roving.rl._moments import Moments
from roving.rl._network import STOCHASTIC_ACTION_STD, Architecture, Network
from roving.rl._policy_files import Rules
from roving.rl._randomness import Stream, generator, seed_globals
from roving.rl._spaces import Composite
from roving.rl._trials import Population, Trial

# Observations are checked and summed up a block at a time, which is far cheaper than singly.
BLOCK_STEPS = 256
# Beyond this, the squares in a standard deviation would overflow.
LARGEST_RETURN = 1e100


class Failure(NamedTuple):
    summary: str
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


class _BadAnswer(Exception):
    """What the environment gave, as the rest of a sentence that begins "It gave"."""


class Player:
    """An environment and a network. Load a policy into `network`, then `play`."""

    def __init__(self, make: Callable[[], Env], architecture: Architecture, rules: Rules) -> None:
        self.network = Network(architecture, slots=BLOCK_STEPS)
        self.architecture = architecture
        self._make = make
        self._rules = rules
        self._env: Env | None = None
        self._steps = 0
        # NumPy would blame the network for an infinite observation, which is reported properly.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=Network.__module__)

    @property
    def env(self) -> Env:
        if self._env is None:
            seed_globals(0)
            self._env = build(self._rules.environment, self._make)
        return self._env

    def limit(self, cutoff: int | None) -> int:
        return min(self._rules.episode_steps, cutoff or self._rules.episode_steps)

    def play_all(self, population: Population, trials: Sequence[Trial]) -> list[Episode]:
        episodes = []
        for trial in trials:
            population.load(self.network, trial)
            episodes.append(self._attempt(trial))
        return episodes

    def play(
        self,
        seed: int,
        *,
        observe: bool = False,
        stochastic: bool = False,
        cutoff: int | None = None,
    ) -> Episode:
        """One episode. The environment's exceptions and NaNs come back as its `failure`."""
        std = STOCHASTIC_ACTION_STD if stochastic else 0
        return self._attempt(Trial(seed, observe=observe, cutoff=cutoff, action_std=std))

    def _attempt(self, trial: Trial) -> Episode:
        env, seed = self.env, trial.seed
        seed_globals(seed)
        try:
            episode = self._play(env, trial)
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

    def _play(self, env: Env, trial: Trial) -> Episode:
        rng = generator(trial.seed, Stream.ACTIONS) if trial.action_std else None
        act, seen = self.network.see_and_act(rng, trial.action_std), self.network.seen
        step, limit = without_bookkeeping(env).step, self.limit(trial.cutoff)
        moments = Moments.empty(seen.shape[1]) if trial.observe else None
        total, signs, ended, self._steps = 0.0, 0, False, 0
        observation = _first_observation(env.reset(seed=trial.seed))
        self._check_size(observation)
        while not ended and self._steps < limit:
            filled = 0
            try:
                for slot in range(min(BLOCK_STEPS, limit - self._steps)):
                    filled += 1
                    observation, reward, terminated, truncated, _ = step(act(observation, slot))
                    gain = reward.item() if type(reward) is np.ndarray else float(reward)
                    total += gain
                    signs += (gain > 0) - (gain < 0)
                    if not abs(total) < LARGEST_RETURN:
                        raise _BadAnswer(f"a reward of {'NaN' if math.isnan(total) else reward}")
                    if ended := terminated or truncated:
                        break
            finally:
                # A bad observation comes before, and explains, anything raised above.
                self._check_seen(filled)
                self._steps += filled
            if moments is not None:
                moments = moments.merge(Moments.of(seen[:filled]))
        self._check_size(observation)
        self.network.see(observation)
        self._check_seen(1)
        return Episode(total, self._steps, not ended, moments, signs=signs)

    def _check_size(self, observation: Any) -> None:
        # NumPy would spread one number over a whole row. Checking every step would cost too much.
        space = self.architecture.observations
        shape = getattr(space, "shape", ())
        if not isinstance(space, Composite) and np.size(observation) != math.prod(shape):
            raise _BadAnswer(f"an observation of shape {np.shape(observation)} in place of {shape}")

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
    return frame.f_globals.get("__name__") in (__name__, Network.__module__, Composite.__module__)
