"""A pool whose workers play episodes. Tasks carry seeds; answers carry scalars and statistics."""

import atexit
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

import roving
from roving._errors import UsageError
from roving.rl._environment import Env
from roving.rl._moments import Moments
from roving.rl._network import Architecture
from roving.rl._player import Episode, Player
from roving.rl._policy import Policy, load_into
from roving.rl._policy_files import Rules
from roving.rl._randomness import NoiseTable, Stream, generator

_POLL_SECONDS = 0.05
_CLOSING_SECONDS = 10
_PROBE_STEPS = 1000


class Trial(NamedTuple):
    """One episode of the policy, with its parameters moved by `distance * noise[direction]`."""

    seed: int
    direction: int = 0
    distance: float = 0.0
    observe: bool = False


class Repeats(Enum):
    """Whether an environment gives the same episode for the same seed."""

    ALWAYS = auto()
    WHEN_REBUILT = auto()
    NEVER = auto()


class Setup(NamedTuple):
    make: Callable[[], Env]
    architecture: Architecture
    seed: int


class Workers:
    """The driver's side. While it waits it calls `check_stop`, which may raise."""

    def __init__(
        self, count: int, setup: Setup, rules: Rules, check_stop: Callable[[], None]
    ) -> None:
        self.rules = rules
        self._check_stop = check_stop
        with self._sending_setup():
            self._pool = roving.Pool(count, _start_worker, (setup,))

    @contextmanager
    def _sending_setup(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"The function that makes {self.rules.environment} cannot be sent to workers: "
                f"{error}. Create such objects inside the function, so that each worker has its "
                "own."
            ) from error

    @property
    def count(self) -> int:
        """`roving scale` and machines that join change it."""
        return self._pool._processes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                # Let workers close their environments, which may own a simulator or a licence.
                self._pool.close()
                leaving = threading.Thread(target=self._pool.join, daemon=True)
                leaving.start()
                leaving.join(_CLOSING_SECONDS)
        finally:
            self._pool.terminate()

    def probe(self) -> Repeats:
        with self._sending_setup():  # A remote pool starts its workers at its first task.
            pending = self._pool.apply_async(_probe, (self.rules,))
        repeats: Repeats = self._wait(pending)
        return repeats

    def play(self, policy: Policy, trials: Sequence[Trial]) -> list[Episode]:
        """An episode for each trial, in the same order."""
        shared = self._pool.share(policy)
        tasks = [(shared, self.rules, batch) for batch in batches(trials, self.count)]
        answers = self._wait(self._pool.starmap_async(_play, tasks, chunksize=1))
        return [episode for answer in answers for episode in answer]

    def _wait(self, pending: Any) -> Any:
        while not pending.ready():
            self._check_stop()
            pending.wait(_POLL_SECONDS)
        try:
            return pending.get()
        except roving.WorkerLost as error:
            raise roving.WorkerLost(
                f"Environment {self.rules.environment} keeps killing its worker. {error}"
            ) from error


def batches(trials: Sequence[Trial], workers: int) -> Iterator[Sequence[Trial]]:
    """Large batches first, to save messages; single episodes last, so that all end together."""
    start = 0
    while start < len(trials):
        size = max(1, (len(trials) - start) // (2 * workers))
        yield trials[start : start + size]
        start += size


class _Worker:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.noise = NoiseTable(setup.seed, setup.architecture.parameter_count)
        self._players: dict[Rules, Player] = {}

    def player(self, rules: Rules) -> Player:
        if rules not in self._players:
            self._players[rules] = Player(self.setup.make, self.setup.architecture, rules)
            atexit.register(self._players[rules].close)
        return self._players[rules]


_worker: _Worker


def _start_worker(setup: Setup) -> None:
    global _worker
    # A worker's share of the CPUs depends on how many there are, and sums depend on threads.
    threadpool_limits(1)
    _worker = _Worker(setup)


def _play(policy: Policy, rules: Rules, trials: Sequence[Trial]) -> list[Episode]:
    player = _worker.player(rules)
    episodes = []
    for trial in trials:
        direction = _worker.noise[trial.direction] if trial.distance else None
        load_into(player.network, policy, direction, trial.distance)
        episodes.append(player.play(trial.seed, observe=trial.observe))
    return episodes


def _probe(rules: Rules) -> Repeats:
    """Play one seed in a new environment, in a used one, and in another new one."""
    rules = replace(rules, episode_steps=min(rules.episode_steps, _PROBE_STEPS))
    make, architecture, _ = _worker.setup
    player = Player(make, architecture, rules)
    rng, size = generator(0, Stream.PROBE), architecture.observations.size
    parameters = rng.normal(0, 0.1, architecture.parameter_count).astype(np.float32)
    player.network.load(parameters, *Moments.empty(size).normaliser(min_std=1))

    def fingerprint(seed: int) -> object:
        episode = player.play(seed, observe=True)
        seen = episode.observations
        return seen and (episode.reward, episode.steps, seen.mean.tobytes())

    try:
        new, _, used = fingerprint(0), fingerprint(1), fingerprint(0)
        player.close()
        if fingerprint(0) != new:
            return Repeats.NEVER
        return Repeats.ALWAYS if used == new else Repeats.WHEN_REBUILT
    finally:
        player.close()
