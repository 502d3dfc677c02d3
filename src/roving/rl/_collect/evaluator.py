"""Play whole episodes through Gymnasium, for evolution and for every evaluation.

An `EpisodeSpec` asks for an episode, and an `Episode` reports it. Each depends only on its policy
and its seed, and on nothing played before, so any worker may play it.
"""

import math
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from roving.rl._envs.batch import check_size, first_observation, reported_info
from roving.rl._envs.environment import Env, build, without_bookkeeping
from roving.rl._envs.errors import BadEnvOutput, summarise
from roving.rl._math.arrays import Vector
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import NoiseTable, Stream, generator, seed_globals
from roving.rl._policy.flat import decoder, encode, output_std, sampler
from roving.rl._policy.layers import Architecture
from roving.rl._policy.masks import BadMask, with_masks
from roving.rl._policy.mlp import Act, FastMlp
from roving.rl._policy.policy import DEFAULT_ACTION_STD, Policy
from roving.rl._settings import EnvSpec


class Failure(NamedTuple):
    """Why an episode failed."""

    summary: str
    """The rest of a sentence that begins with the environment's name."""
    traceback: str = ""


class Episode(NamedTuple):
    """The result of an episode. One that failed has a reward of NaN."""

    reward: float
    """The sum of its rewards."""
    steps: int
    hit_limit: bool = False
    """Whether the limit on an episode's steps ended it."""
    observations: Moments | None = None
    """The statistics of its observations, if its `EpisodeSpec` asked to `observe` them."""
    failure: Failure | None = None
    """If an error ended it, that error's `summary` and `traceback`."""
    signs: int = 0
    """How many more of its rewards were above zero than below."""
    worker: int = 0
    """A number that tells the worker that played it from the others."""
    info: Mapping[str, float] = {}
    """The numbers under `info_keys` and `is_success` in the info of its last step."""
    returns: tuple[float, ...] = ()
    """With several agents, the return of each, or NaN if it took no part. `reward` is then the mean
    of those that a learnt policy played."""
    policies: Mapping[str, float] = {}
    """With several policies, the mean return of each one's agents."""


def failed_episode(error: BaseException, steps: int, seed: int | None) -> Episode:
    """Describe the episode that `error` ended, in words for the environment's author."""
    episode = "an episode" if seed is None else f"the episode with seed {seed}"
    where = f"at step {steps} of {episode}"
    lines = "".join(traceback.format_exception(error))
    if isinstance(error, BadEnvOutput | BadMask):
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
    """Whether calling the environment or reading its result failed, and not a line of its own."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("roving.rl.")


class EpisodeSpec(NamedTuple):
    """One episode of the policy, with its parameters moved by `distance * noise[direction]`."""

    seed: int
    direction: int = 0
    distance: float = 0.0
    observe: bool = False
    """Whether to report the statistics of its observations."""
    cutoff: int | None = None
    """A further limit on its steps."""
    action_std: float = 0.0
    """The deviation of the noise on its actions. With 0, it takes the best ones."""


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


# Observations are checked and summed up a block at a time, which is far cheaper than singly.
BLOCK_STEPS = 256
# Beyond this, the squares in a standard deviation would overflow.
LARGEST_RETURN = 1e100


class Evaluator:
    """Plays whole episodes in one Gymnasium environment. `load` a policy, then `play`."""

    def __init__(
        self, make: Callable[[], Env], architecture: Architecture, env_spec: EnvSpec
    ) -> None:
        self.architecture = architecture
        self.mlp = FastMlp(architecture, BLOCK_STEPS) if architecture.is_mlp else None
        shape = BLOCK_STEPS, architecture.observations.size
        self._observations = self.mlp.observations if self.mlp else np.zeros(shape, np.float32)
        self._best_action = decoder(architecture.actions)
        self._policy: Policy
        self._make = make
        self.env_spec = env_spec
        self._env: Env | None = None
        self._steps = 0
        # NumPy would blame the network for an infinite observation, which is reported properly.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=FastMlp.__module__)

    @property
    def env(self) -> Env:
        if self._env is None:
            seed_globals(0)
            self._env = build(self.env_spec.environment, self._make)
        return self._env

    def load(self, policy: Policy) -> None:
        self._policy = policy
        if self.mlp:
            self.mlp.load(policy.parameters, policy.observation_mean, policy.observation_scale)

    def limit(self, cutoff: int | None) -> int:
        """The most steps that an episode with this cutoff may have."""
        return min(self.env_spec.episode_steps, cutoff or self.env_spec.episode_steps)

    def play_all(self, population: Population, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        """Play an episode for each spec, with the variation of the policy that it names."""
        self._policy, episodes = population.policy, []
        for spec in specs:
            if self.mlp:  # Evolution varies no other kind of policy.
                population.load(self.mlp, spec)
            std = output_std(self.architecture.actions, spec.action_std)
            episodes.append(self._attempt(spec, std))
        return episodes

    def play(self, seed: int, *, observe: bool = False, stochastic: bool = False) -> Episode:
        """Play one episode. The environment's exceptions and NaNs come back as its `failure`."""
        std = DEFAULT_ACTION_STD if stochastic else 0
        return self._attempt(EpisodeSpec(seed, observe=observe, action_std=std), std)

    def _attempt(self, spec: EpisodeSpec, std: float | Vector) -> Episode:
        """Play one episode, and turn an exception into its failure.

        `std` is the deviation of the noise on the outputs, unless the policy has learnt its own.
        """
        env, seed = self.env, spec.seed
        seed_globals(seed)
        try:
            episode = self._play(env, spec, std)
        except (Exception, SystemExit) as error:
            episode = failed_episode(error, self._steps, seed)
        # After a failure, nothing in the environment can be trusted.
        if episode.failure or self.env_spec.rebuild_env:
            self.close()
        return episode

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            with suppress(Exception):
                env.close()

    def _play(self, env: Env, spec: EpisodeSpec, std: float | Vector) -> Episode:
        act, rows = self._acting(spec, std), self._observations
        space, limit = self.architecture.observations, self.limit(spec.cutoff)
        step = with_masks(space, without_bookkeeping(env), limit).step
        moments = Moments.empty(rows.shape[1]) if spec.observe else None
        total, signs, ended, self._steps = 0.0, 0, False, 0
        observation = first_observation(space, with_masks(space, env).reset(seed=spec.seed))
        while not ended and self._steps < limit:
            filled = 0
            try:
                for row in range(min(BLOCK_STEPS, limit - self._steps)):
                    filled += 1
                    observation, reward, terminated, truncated, info = step(act(observation, row))
                    gain = reward.item() if type(reward) is np.ndarray else float(reward)
                    total += gain
                    signs += (gain > 0) - (gain < 0)
                    if not abs(total) < LARGEST_RETURN:
                        raise BadEnvOutput.reward(gain)
                    if ended := terminated or truncated:
                        break
            finally:
                # A bad observation comes before, and explains, anything raised above.
                self._check_observations(filled)
                self._steps += filled
            if moments is not None:
                moments = moments.merge(Moments.of(rows[:filled]))
        check_size(space, observation)
        encode(space, observation, rows[0])
        self._check_observations(1)
        reported = reported_info(info, self.env_spec.info_keys)
        return Episode(total, self._steps, not ended, moments, signs=signs, info=reported)

    def _acting(self, spec: EpisodeSpec, std: float | Vector) -> Act:
        """The function that chooses the actions of one episode."""
        architecture, to_action = self.architecture, self._best_action
        if spec.action_std:
            std = std if self._policy.action_std is None else self._policy.action_std
            to_action = sampler(architecture.actions, generator(spec.seed, Stream.ACTIONS), std)
        if self.mlp:
            return self.mlp.acting(to_action)
        state = np.zeros((1, architecture.state_size), np.float32)

        @np.errstate(all="ignore")  # A bad observation is reported as the environment's.
        def act(observation: Any, row: int) -> Any:
            nonlocal state
            encode(architecture.observations, observation, self._observations[row])
            outputs, state = self._policy.forward(self._observations[row : row + 1], state)
            return to_action(outputs[0])

        return act

    def _check_observations(self, count: int) -> None:
        finite = np.isfinite(self._observations[:count])
        if not finite.all():
            self._steps += int(finite.all(axis=1).argmin())
            raise BadEnvOutput.observation()
