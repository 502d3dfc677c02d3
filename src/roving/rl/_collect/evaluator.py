"""Playing episodes so that each depends on its policy and seed, and on nothing played before."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from roving.rl._collect.episodes import (
    BadAnswer,
    Episode,
    EpisodeSpec,
    Population,
    check_size,
    failed_episode,
    first_observation,
)
from roving.rl._envs.environment import Env, build, without_bookkeeping
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator, seed_globals
from roving.rl._policy.files import Rules
from roving.rl._policy.mlp import Network
from roving.rl._policy.policy import AnyArchitecture, Policy, load_into, network_for
from roving.rl._policy.spaces import Vector, output_std

# Observations are checked and summed up a block at a time, which is far cheaper than singly.
BLOCK_STEPS = 256
# Beyond this, the squares in a standard deviation would overflow.
LARGEST_RETURN = 1e100
_STOCHASTIC_ACTION_STD = 0.01


class Evaluator:
    """An environment and a network. `load` a policy, then `play`."""

    def __init__(
        self, make: Callable[[], Env], architecture: AnyArchitecture, rules: Rules
    ) -> None:
        self.network = network_for(architecture, slots=BLOCK_STEPS)
        self.architecture = architecture
        self._make = make
        self._rules = rules
        self._env: Env | None = None
        self._steps = 0
        self._learnt_std: Vector | None = None
        # NumPy would blame the network for an infinite observation, which is reported properly.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=Network.__module__)

    @property
    def env(self) -> Env:
        if self._env is None:
            seed_globals(0)
            self._env = build(self._rules.environment, self._make)
        return self._env

    def load(self, policy: Policy) -> None:
        load_into(self.network, policy)
        self._learnt_std = policy._action_std

    def limit(self, cutoff: int | None) -> int:
        return min(self._rules.episode_steps, cutoff or self._rules.episode_steps)

    def play_all(self, population: Population, trials: Sequence[EpisodeSpec]) -> list[Episode]:
        episodes = []
        for trial in trials:
            population.load(self.network, trial)
            std = output_std(self.architecture.actions, trial.action_std)
            episodes.append(self._attempt(trial, std))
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
        std = _STOCHASTIC_ACTION_STD if stochastic else 0
        return self._attempt(EpisodeSpec(seed, observe=observe, cutoff=cutoff, action_std=std), std)

    def _attempt(self, trial: EpisodeSpec, std: float | Vector) -> Episode:
        """`std` is that of the noise on the outputs, unless the policy has learnt its own."""
        env, seed = self.env, trial.seed
        seed_globals(seed)
        try:
            episode = self._play(env, trial, std)
        except (Exception, SystemExit) as error:
            episode = failed_episode(error, self._steps, seed)
        # After a failure, nothing in the environment can be trusted.
        if episode.failure or self._rules.rebuild_env:
            self.close()
        return episode

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            with suppress(Exception):
                env.close()

    def _play(self, env: Env, trial: EpisodeSpec, std: float | Vector) -> Episode:
        rng = generator(trial.seed, Stream.ACTIONS) if trial.action_std else None
        std = std if self._learnt_std is None else self._learnt_std
        act, seen = self.network.see_and_act(rng, std), self.network.seen
        step, limit = without_bookkeeping(env).step, self.limit(trial.cutoff)
        moments = Moments.empty(seen.shape[1]) if trial.observe else None
        total, signs, ended, self._steps = 0.0, 0, False, 0
        observation = first_observation(self.architecture.observations, env.reset(seed=trial.seed))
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
                        raise BadAnswer.reward(gain)
                    if ended := terminated or truncated:
                        break
            finally:
                # A bad observation comes before, and explains, anything raised above.
                self._check_seen(filled)
                self._steps += filled
            if moments is not None:
                moments = moments.merge(Moments.of(seen[:filled]))
        check_size(self.architecture.observations, observation)
        self.network.see(observation)
        self._check_seen(1)
        return Episode(total, self._steps, not ended, moments, signs=signs)

    def _check_seen(self, count: int) -> None:
        finite = np.isfinite(self.network.seen[:count])
        if not finite.all():
            self._steps += int(finite.all(axis=1).argmin())
            raise BadAnswer.observation()
