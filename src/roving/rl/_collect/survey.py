"""Try an environment briefly before it is trained on.

`survey` takes its fingerprint and a sample of its observations, and `repeats` finds out whether it
gives the same episode for the same seed. Both step the environment, which may crash or hang, so a
training has them done in a worker.
"""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from roving.rl._collect.evaluator import Episode, EpisodeSpec, Evaluator, Population
from roving.rl._collect.games_evaluator import GamesEvaluator
from roving.rl._envs.agents import Agents
from roving.rl._envs.batched import OPEN_TYPES
from roving.rl._envs.environment import Env, Environment, build, leaves_of
from roving.rl._envs.fingerprint import PLAY_SECONDS, Fingerprint, Values, checksum
from roving.rl._envs.games import TURN
from roving.rl._envs.pettingzoo import make_copies
from roving.rl._envs.pettingzoo_rules import random_play
from roving.rl._envs.sample import Sample
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator, seed_globals
from roving.rl._policy import masks
from roving.rl._policy.flat import decoder
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import Masked, plain_actions, plain_observations, scaled
from roving.rl._settings import EnvSpec

# By seed. Longer ones would let the rounding of another processor grow past any tolerance.
_EPISODE_STEPS = (100, 10, 10, 10, 100, 10, 10, 10)
_REPEATED_STEPS = 1000
_STOCK_PACKAGES = "gymnasium", "ale_py"
_ONLY_WATCHING = "PassiveEnvChecker", "OrderEnforcing", "RecordEpisodeStatistics", "RecordVideo"


class Survey(NamedTuple):
    fingerprint: Fingerprint
    sample: Sample


def survey(environment: Environment, rounds: int) -> Survey:
    """Fingerprint an environment, and sample its observations, with a new copy in each round.

    It reseeds the global random generators.
    """
    sample, taken = Sample(plain_observations(environment.observations).size), list[Fingerprint]()
    seeds = list(range(len(_EPISODE_STEPS)))
    for _ in range(rounds):
        if environment.agents:
            taken.append(_fingerprint_of_games(environment, environment.agents, seeds))
        else:
            with _built(environment) as env:
                values, versions = _values_of(env, environment), _stock_versions(env, environment)
                outputs = (
                    {} if versions else _record(partial(_episode, env, environment, sample), seeds)
                )
            taken.append(Fingerprint(values.found, outputs, versions))
        seeds.reverse()  # An episode that depends on those before it proves nothing.
    return Survey(Fingerprint.of_rounds(taken), sample)


def _fingerprint_of_games(
    environment: Environment, agents: Agents, seeds: list[int]
) -> Fingerprint:
    values = Values()
    values.add("the list of its agents", " ".join(agents.names))
    values.add("env", environment.make)
    agents = replace(agents, observations=agents.described)
    games = make_copies(environment.make, environment.name, agents, 1)

    def episode(seed: int) -> Iterator[dict[str, float]]:
        for rewards in random_play(games, seed, _EPISODE_STEPS[seed]):
            arrays = {"rewards": rewards, "turns and ends": games.status[0]}
            if not any(agents.pixels):  # Renderers differ.
                arrays["observations"] = games.observations[0, games.status[0] == TURN]
            yield {name: checksum(x.astype(np.float64).ravel()) for name, x in arrays.items()}

    with closing(games):
        return Fingerprint(values.found, _record(episode, seeds))


def first_observations(environment: Environment) -> Sample:
    """Sample the observations that `reset` gives, without a step.

    The sample is empty unless they are wider than float32, since a server's environment may have a
    `reset` that is all but unused.
    """
    space = plain_observations(environment.observations)
    sample = Sample(space.size)
    with suppress(Exception), _built(environment) as env:
        if _has_wide_box(env.observation_space) and not _stock_versions(env, environment):
            for seed in range(len(_EPISODE_STEPS)):
                sample.add(space, env.reset(seed=seed)[0])
    return sample


@contextmanager
def _built(environment: Environment) -> Iterator[Env]:
    seed_globals(0)
    env = build(environment.name, environment.make)
    try:
        yield env
    finally:
        with suppress(Exception):
            env.close()


def _layers(env: Env) -> list[Env]:
    """The environment itself, and then its wrappers."""
    inner = _layers(env.env) if isinstance(env, gymnasium.Wrapper) else []
    return inner if inner and type(env).__name__ in _ONLY_WATCHING else [*inner, env]


def _values_of(env: Env, environment: Environment) -> Values:
    values = Values(open_types=(gymnasium.Env, gymnasium.Space, *OPEN_TYPES))
    names = [type(layer).__name__ for layer in _layers(env)]
    values.add("the list of its wrappers", " ".join(names[1:]))
    values.add_attributes(
        {
            name if name not in names[:index] else f"{name}{index}": layer
            for index, (name, layer) in enumerate(zip(names, _layers(env), strict=True))
        }
    )
    values.add("env", environment.make)
    return values


def _stock_versions(env: Env, environment: Environment) -> str:
    """The versions of the library whose own environment this is, or "" for any other.

    A library's own environment is fully described by its id and its arguments.
    """
    packages = {type(layer).__module__.partition(".")[0] for layer in _layers(env)}
    arguments = getattr(env.unwrapped.spec, "kwargs", {})
    if environment.from_function or packages - {*_STOCK_PACKAGES} or "xml_file" in arguments:
        return ""
    packages |= {"mujoco"} if hasattr(env.unwrapped, "mujoco_renderer") else set()
    return " ".join(map(metadata.version, sorted(packages)))


def _record(
    episode: Callable[[int], Iterator[dict[str, float]]], seeds: list[int]
) -> dict[str, list[float]]:
    """Make a series of each number that `episode` yields for each seed, as time allows."""
    outputs: dict[str, list[float]] = {}
    deadline = time.monotonic() + PLAY_SECONDS
    # Training reports a failure, and after one nothing in the environment can be trusted.
    with suppress(Exception, SystemExit), np.errstate(all="ignore"):
        for seed in seeds:
            for step, numbers in enumerate(episode(seed)):
                if not all(map(math.isfinite, numbers.values())):
                    return outputs
                for name, number in numbers.items():
                    outputs.setdefault(f"{name} for seed {seed}", []).append(float(f"{number:.7g}"))
                if step and time.monotonic() > deadline:
                    return outputs
    return outputs


def _episode(
    env: Env, environment: Environment, sample: Sample, seed: int
) -> Iterator[dict[str, float]]:
    plain = plain_observations(environment.observations)
    actions = scaled(plain_actions(environment.actions))
    # Python promises these numbers for every version, and NumPy does not.
    draw, decode = random.Random(seed).random, decoder(actions)
    seed_globals(seed)
    space, player = environment.observations, masks.with_masks(environment.observations, env)
    observation, reward, terminated, truncated = player.reset(seed=seed)[0], 0, False, False
    for left in range(_EPISODE_STEPS[seed], -1, -1):
        outputs = np.array([2 * draw() - 1 for _ in range(actions.size)], np.float32)
        if isinstance(space, Masked):
            observation, allowed = observation
            outputs = masks.forbid(space.actions, allowed, outputs)
        ending = bool(terminated) + 2 * bool(truncated)
        numbers = {"rewards": float(np.asarray(reward).item()), "ends of episodes": ending}
        row = sample.add(plain, observation)
        if not (environment.pixels and len(plain.shape) > 1):  # Renderers differ.
            numbers["observations"] = checksum(row)
        yield numbers
        if terminated or truncated or not left:
            return
        observation, reward, terminated, truncated, _ = player.step(decode(outputs))


def _has_wide_box(space: Any) -> bool:
    boxes = [leaf for leaf in leaves_of(space) if isinstance(leaf, gymnasium.spaces.Box)]
    return not all(np.can_cast(box.dtype, np.float32) for box in boxes)


class Repeats(Enum):
    """The condition under which an environment gives the same episode for the same seed."""

    ALWAYS = auto()
    WHEN_REBUILT = auto()
    NEVER = auto()


def repeats(
    make: Callable[[], Env],
    architecture: Architecture,
    env_spec: EnvSpec,
    agents: Agents | None = None,
) -> Repeats:
    """Play one seed in a new environment, in a used one, and in another new one."""
    population = Population(random_policy(architecture))
    with closing(
        GamesEvaluator(make, agents, env_spec)
        if agents
        else Evaluator(make, architecture, env_spec)
    ) as evaluator:

        def play(seed: int) -> object:
            spec = EpisodeSpec(seed, observe=True, cutoff=_REPEATED_STEPS)
            return outcome(evaluator.play_all(population, [spec])[0])

        new, _, used = play(0), play(1), play(0)
        evaluator.close()
        if play(0) != new:
            return Repeats.NEVER
        return Repeats.ALWAYS if used == new else Repeats.WHEN_REBUILT


def random_policy(architecture: Architecture) -> Policy:
    parameters = generator(0, Stream.PROBE).normal(0, 0.1, architecture.parameter_count)
    normaliser = Moments.empty(architecture.observations.size).normaliser(min_std=1)
    return Policy(architecture, parameters.astype(np.float32), *normaliser)


def outcome(episode: Episode) -> object:
    """A value to compare observed episodes by. All failed episodes have the same."""
    moments = episode.observations
    return moments and (episode.reward, episode.steps, episode.hit_limit, moments.mean.tobytes())
