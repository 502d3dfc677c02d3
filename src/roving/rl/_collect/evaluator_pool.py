"""Play episodes on many workers. Tasks carry seeds, and results carry scalars and statistics.

The policy and the noise table are shared values: each crosses to a job once, and lies once in its
memory. An episode depends only on its spec, so any worker may play it, and more than once.
"""

import atexit
import dataclasses
import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from roving.rl._collect.evaluator import Episode, EpisodeSpec, Evaluator, Population
from roving.rl._collect.games_evaluator import GamesEvaluator
from roving.rl._collect.mujoco_evaluator import (
    Mismatch,
    MujocoEvaluator,
    fast_evaluator,
    report_mismatch,
)
from roving.rl._collect.survey import Repeats, Survey, repeats, survey
from roving.rl._collect.workers import Workers
from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import EnvCall
from roving.rl._envs.environment import Env, Environment
from roving.rl._math.arrays import Vector
from roving.rl._math.randomness import NoiseTable
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy
from roving.rl._policy.team import Team
from roving.rl._settings import EnvSpec

notices = logging.getLogger("roving.rl")

# The most episodes that a straggler or a lost worker can take with it.
_LARGEST_BATCH = 64

# A policy's parameters, mean and scale, and the scale of the noise. They are shared as plain
# arrays, since an unpickled `Policy` would have a copy of its parameters in each worker.
_Numbers = tuple[Vector, Vector, Vector, Vector | None]
_AnyEvaluator = Evaluator | MujocoEvaluator | GamesEvaluator


class Setup(NamedTuple):
    """The arguments from which a worker builds its evaluator."""

    make: Callable[[], Env]
    architecture: Architecture
    agents: Agents | None = None


class Findings(NamedTuple):
    """A worker's findings from trying the environment."""

    repeats: Repeats
    mismatch: str | None
    even_batch: int


def start_workers(
    count: int,
    min_workers: int | None,
    setup: Setup,
    name: str,
    check_stop: Callable[[], None],
    prepare: Callable[[], None] | None = None,
) -> Workers:
    """Start a pool whose workers can play episodes. Each also runs `prepare`, if it is given."""
    subject, sent = f"Environment {name}", f"The function that makes {name}"
    prepare = partial(_prepare, setup, prepare)
    return Workers(count, prepare, check_stop, subject=subject, sent=sent, min_workers=min_workers)


class EvaluatorPool:
    """The driver's side of playing episodes. Each worker has an evaluator."""

    def __init__(
        self, workers: Workers, env_spec: EnvSpec, noise: NoiseTable | None, *, tuned: bool
    ) -> None:
        self._workers = workers
        self.env_spec = env_spec
        self._tuned = tuned
        self._even_batch = 0
        self._noise = noise and workers.share(noise)
        self._source: tuple[Policy, Vector | None] | None = None
        self._shared: _Numbers | Team

    def probe(self) -> None:
        """Try the environment in a worker, and decide how its episodes are to be played."""
        (found,) = self._workers.map(_probe, [(self.env_spec, self._tuned)])
        name, self._even_batch = self.env_spec.environment, found.even_batch
        if found.mismatch:
            self._tuned = False
            report_mismatch(name, found.mismatch)
        if found.repeats is Repeats.WHEN_REBUILT:
            self.env_spec = replace(self.env_spec, rebuild_env=True)
            notices.warning(
                "Environment %s carries state from one episode to the next, so it is built anew "
                "for each. That keeps the run repeatable; clearing the state in reset() would be "
                "faster.",
                name,
            )
        elif found.repeats is Repeats.NEVER:
            notices.warning(
                "Environment %s gave different episodes for the same seed, so this run will not "
                "repeat exactly. Draw its random numbers from self.np_random.",
                name,
            )

    def play(
        self,
        policy: Policy,
        specs: Sequence[EpisodeSpec],
        noise_scale: Vector | None = None,
        timeout: float | None = None,
        calls: Sequence[EnvCall] = (),
    ) -> list[Episode]:
        """Return an episode for each spec, in the same order.

        They are played in environments in which all the `calls` have been made, and no others.
        """
        if not (self._source and self._source[0] is policy and self._source[1] is noise_scale):
            self._source = policy, noise_scale
            normaliser = policy.observation_mean, policy.observation_scale
            numbers = policy.parameters, *normaliser, noise_scale
            self._shared = self._workers.share(policy if isinstance(policy, Team) else numbers)
        play = partial(_play, self._shared, self._noise, self.env_spec, self._tuned, tuple(calls))
        evenly = not calls and len(specs) <= self._workers.count * self._even_batch
        return self._workers.map(
            play, specs, batch_size=_LARGEST_BATCH, evenly=evenly, timeout=timeout
        )


class _Worker:
    """A worker's side, which keeps its evaluator from one task to the next."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.token = secrets.randbits(62)
        self.mismatch: str | None = None
        self._kept: dict[bool, tuple[object, _AnyEvaluator]] = {}
        """An evaluator for episodes with calls and one for those without, each after its key."""
        atexit.register(self._close)

    def evaluator(
        self, env_spec: EnvSpec, tuned: bool, calls: Sequence[EnvCall] = ()
    ) -> _AnyEvaluator:
        """Return the evaluator. Each worker checks the fast path itself, since hosts may differ."""
        key = env_spec, tuned, calls[-1].number if calls else 0
        if kept := self._kept.get(bool(calls)):
            if kept[0] == key:
                return kept[1]
            self._kept.pop(bool(calls))[1].close()
        self._kept[bool(calls)] = key, (made := self._new_evaluator(env_spec, tuned, calls))
        return made

    def _new_evaluator(
        self, env_spec: EnvSpec, tuned: bool, calls: Sequence[EnvCall]
    ) -> _AnyEvaluator:
        make, architecture, agents = self.setup
        if calls:
            make, tuned = partial(_make_and_call, make, calls), False
        if agents:
            return GamesEvaluator(make, agents, env_spec, tuned=tuned)
        general = Evaluator(make, architecture, env_spec)
        try:
            return (tuned and not env_spec.rebuild_env and fast_evaluator(general)) or general
        except Mismatch as mismatch:
            self.mismatch = str(mismatch)
            return general

    def _close(self) -> None:
        for _, evaluator in self._kept.values():
            evaluator.close()


def _make_and_call(make: Callable[[], Env], calls: Sequence[EnvCall]) -> Env:
    env = make()
    for call in calls:
        call.make_in(env)
    return env


_worker: _Worker


def _prepare(setup: Setup, further: Callable[[], None] | None) -> None:
    global _worker
    _worker = _Worker(setup)
    if further:
        further()


def _play(
    numbers: _Numbers | Team,
    noise: NoiseTable | None,
    env_spec: EnvSpec,
    tuned: bool,
    calls: Sequence[EnvCall],
    specs: list[EpisodeSpec],
) -> list[Episode]:
    if isinstance(numbers, Team):
        population = Population(numbers)
    else:
        parameters, mean, scale, noise_scale = numbers
        policy = Policy(_worker.setup.architecture, parameters, mean, scale)
        population = Population(policy, noise_scale, noise)
    episodes = _worker.evaluator(env_spec, tuned, calls).play_all(population, specs)
    return [episode._replace(worker=_worker.token) for episode in episodes]


def survey_in_worker(batch: list[tuple[Environment, int]]) -> list[Survey]:
    """Survey an environment here. It is sent without its `make`, which this worker has."""
    return [survey(dataclasses.replace(env, make=_worker.setup.make), n) for env, n in batch]


def _probe(batch: list[tuple[EnvSpec, bool]]) -> list[Findings]:
    ((env_spec, tuned),) = batch
    make, architecture, agents = _worker.setup
    found = repeats(make, architecture, env_spec, agents)
    evaluator = _worker.evaluator(env_spec, tuned and found is Repeats.ALWAYS)
    even_batch = evaluator.even_batch if isinstance(evaluator, MujocoEvaluator) else 0
    return [Findings(found, _worker.mismatch, even_batch)]
