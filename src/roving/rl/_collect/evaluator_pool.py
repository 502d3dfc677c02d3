"""Episodes on many workers. Tasks carry seeds; answers carry scalars and statistics.

The policy and the noise table are shared values: each crosses to a job once, and lies once in its
memory. An episode depends on nothing but its trial, so any worker may play it, and more than once.
"""

import atexit
import dataclasses
import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from roving.rl._collect.episodes import Episode, EpisodeSpec, Population
from roving.rl._collect.evaluator import Evaluator
from roving.rl._collect.mujoco_evaluator import Mismatch, MujocoEvaluator, report_mismatch, tune
from roving.rl._collect.survey import Repeats, Survey, repeats, survey
from roving.rl._collect.workers import Workers
from roving.rl._envs.environment import Env, Environment
from roving.rl._math.randomness import NoiseTable
from roving.rl._policy.files import Rules
from roving.rl._policy.mlp import Architecture
from roving.rl._policy.policy import AnyArchitecture, Policy
from roving.rl._policy.spaces import Vector

notices = logging.getLogger("roving.rl")

# The most episodes that a straggler or a lost worker can take with it.
_LARGEST_BATCH = 64

Centre = tuple[Policy, Vector | None]


class Setup(NamedTuple):
    make: Callable[[], Env]
    architecture: AnyArchitecture


class Findings(NamedTuple):
    repeats: Repeats
    mismatch: str | None
    even_wave: int


def start_workers(
    count: int,
    setup: Setup,
    name: str,
    check_stop: Callable[[], None],
    prepare: Callable[[], None] | None = None,
) -> Workers:
    """`prepare` readies each for other tasks than episodes."""
    subject, sent = f"Environment {name}", f"The function that makes {name}"
    return Workers(count, partial(_prepare, setup, prepare), check_stop, subject=subject, sent=sent)


class EvaluatorPool:
    """The driver's side. Each worker has a player."""

    def __init__(
        self, workers: Workers, rules: Rules, noise: NoiseTable | None, *, tuned: bool
    ) -> None:
        self._workers = workers
        self.rules = rules
        self._tuned = tuned
        self._even_wave = 0
        self._noise = noise and workers.share(noise)
        self._centre: Centre | None = None
        self._shared: Centre

    def probe(self) -> None:
        """Try the environment in a worker, and settle how its episodes are to be played."""
        (found,) = self._workers.map(_probe, [(self.rules, self._tuned)])
        name, self._even_wave = self.rules.environment, found.even_wave
        if found.mismatch:
            self._tuned = False
            report_mismatch(name, found.mismatch)
        if found.repeats is Repeats.WHEN_REBUILT:
            self.rules = replace(self.rules, rebuild_env=True)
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
        trials: Sequence[EpisodeSpec],
        spread: Vector | None = None,
        timeout: float | None = None,
    ) -> list[Episode]:
        """An episode for each trial, in the same order."""
        if not (self._centre and self._centre[0] is policy and self._centre[1] is spread):
            self._centre = policy, spread
            self._shared = self._workers.share(self._centre)
        play = partial(_play, self._shared, self._noise, self.rules, self._tuned)
        evenly = len(trials) <= self._workers.count * self._even_wave
        return self._workers.map(
            play, trials, batch_size=_LARGEST_BATCH, evenly=evenly, timeout=timeout
        )


class _Worker:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.token = secrets.randbits(62)
        self.mismatch: str | None = None
        self._player: Evaluator | MujocoEvaluator | None = None
        self._terms: tuple[Rules, bool] | None = None
        atexit.register(self._close)

    def player(self, rules: Rules, tuned: bool) -> Evaluator | MujocoEvaluator:
        """Each worker checks the tuned path for itself, since hosts may differ."""
        if self._player is None or self._terms != (rules, tuned):
            self._close()
            self._player = general = Evaluator(self.setup.make, self.setup.architecture, rules)
            try:
                if tuned and not rules.rebuild_env:
                    self._player = tune(general) or general
            except Mismatch as mismatch:
                self.mismatch = str(mismatch)
            self._terms = rules, tuned
        return self._player

    def _close(self) -> None:
        if self._player:
            self._player.close()


_worker: _Worker


def _prepare(setup: Setup, further: Callable[[], None] | None) -> None:
    global _worker
    _worker = _Worker(setup)
    if further:
        further()


def _play(
    centre: Centre,
    noise: NoiseTable | None,
    rules: Rules,
    tuned: bool,
    trials: list[EpisodeSpec],
) -> list[Episode]:
    episodes = _worker.player(rules, tuned).play_all(Population(*centre, noise), trials)
    return [episode._replace(worker=_worker.token) for episode in episodes]


def survey_in_worker(batch: list[tuple[Environment, int]]) -> list[Survey]:
    """The environment comes without its `make`, which this worker has."""
    return [survey(dataclasses.replace(env, make=_worker.setup.make), n) for env, n in batch]


def _probe(batch: list[tuple[Rules, bool]]) -> list[Findings]:
    ((rules, tuned),) = batch
    make, architecture = _worker.setup
    assert isinstance(architecture, Architecture)
    found = repeats(make, architecture, rules)
    player = _worker.player(rules, tuned and found is Repeats.ALWAYS)
    even_wave = player.even_wave if isinstance(player, MujocoEvaluator) else 0
    return [Findings(found, _worker.mismatch, even_wave)]
