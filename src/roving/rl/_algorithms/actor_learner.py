"""The base of algorithms whose workers are actors, and whose driver learns from their rollouts."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from roving.rl._algorithms.jax_model import Metrics, announce_devices, devices, given_gpus
from roving.rl._collect.actor_host import ActorConfig
from roving.rl._collect.collectors import PoolCollector, make_collector, start_actors
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.workers import Workers
from roving.rl._envs.batch import EnvCall
from roving.rl._policy.policy import Policy
from roving.rl._training.algorithm import Algorithm, Iteration, S, State

_FEWEST_REPORTED_EPISODES = 10


class ActorLearner(Algorithm[S, State]):
    """Starts the actors, and reaches them through a collector."""

    @property
    @abstractmethod
    def _actors(self) -> ActorConfig: ...

    def start_workers(self, check_stop: Callable[[], None]) -> Workers:
        if given_gpus():
            devices()  # It may refuse, and workers may be long in coming.
        return start_actors(self._actors, self.config.workers, self.config.min_workers, check_stop)

    @contextmanager
    def connect(self, workers: Workers, check_stop: Callable[[], None]) -> Iterator[None]:
        collector = make_collector(self._actors, workers, self.stall_seconds)
        with super().connect(workers, check_stop), closing(collector):
            self.attach(collector)
            yield

    def attach(self, collector: Any) -> None:
        """Take rollouts from `collector` from now on: the actors', or a server's clients."""
        self._collector = collector
        self._recent: deque[Episode] = deque(maxlen=_FEWEST_REPORTED_EPISODES)
        announce_devices()

    @property
    def worker_count(self) -> int:
        return int(self._collector.workers)

    @property
    def stall_seconds(self) -> float:
        return float(self.config.options.stall_seconds)

    def call_environments(self, call: EnvCall) -> None:
        if not isinstance(self._collector, PoolCollector):
            return super().call_environments(call)
        return self._collector.call(call)

    def evaluate(self, policy: Policy, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        return list(self._collector.play(policy, specs))

    def _finished(
        self, state: State, steps: int, episodes: list[Episode], envs: int, metrics: dict[str, Any]
    ) -> Iteration[State]:
        """Sum up an iteration in which `episodes` ended, in so many environments."""
        whole = [episode for episode in episodes if not episode.failure]
        self._recent += whole
        # Unfinished episodes count too, or failures would be all that a short iteration had.
        lost_share = (len(episodes) - len(whole)) / (len(episodes) + envs)
        recent = max(whole, list(self._recent), key=len)
        return Iteration(state, steps, episodes, recent, lost_share, metrics)


def mean_metrics(reports: list[Metrics]) -> dict[str, Any]:
    """The mean of each metric over the batches that have it."""
    values: dict[str, list[float]] = {}
    for metrics in reports:
        for name, value in metrics.items():
            # By way of NumPy, since `float` takes seven times as long over an array of JAX's.
            values.setdefault(name, []).append(float(np.asarray(value)))
    means = {name: sum(each) / len(each) for name, each in values.items()}
    # JSON has no infinity.
    return {name: mean if np.isfinite(mean) else None for name, mean in means.items()}
