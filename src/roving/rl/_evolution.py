"""One iteration of `es` or `ars`: perturb, play, and move towards what did better."""

from typing import Any, NamedTuple

import numpy as np

from roving._errors import RovingError
from roving._runs.checkpoints import Checkpoint
from roving.rl._moments import Moments
from roving.rl._network import Architecture
from roving.rl._player import Episode
from roving.rl._policy import Policy
from roving.rl._policy_files import Tensors, latest_in
from roving.rl._randomness import NoiseTable, Stream, generator, seeds
from roving.rl._search import Search, advance
from roving.rl._settings import EvolutionSettings
from roving.rl._workers import Trial, Workers


class State(NamedTuple):
    """All that is learnt. It is never changed in place, so a partial iteration leaves no trace."""

    search: Search
    observations: Moments


class Iteration(NamedTuple):
    state: State
    episodes: list[Episode]
    lost_share: float
    metrics: dict[str, Any]


class Evolution:
    def __init__(self, settings: EvolutionSettings, architecture: Architecture, seed: int) -> None:
        self._settings = settings
        self._architecture = architecture
        self._seed = seed
        self._noise = NoiseTable(seed, architecture.parameter_count)

    def start(self) -> State:
        rng = generator(self._seed, Stream.INITIAL_PARAMETERS)
        search = Search(self._architecture.initial_parameters(rng), optimizer={}, updates=0)
        return State(search, Moments.empty(self._architecture.observations.size))

    def policy(self, state: State) -> Policy:
        mean, scale = state.observations.normaliser(self._settings.observation_min_std)
        return Policy(self._architecture, state.search.parameters, mean, scale)

    def iterate(self, state: State, iteration: int, workers: Workers) -> Iteration:
        settings = self._settings
        directions = seeds(self._seed, Stream.DIRECTIONS, iteration, settings.directions)
        starts = seeds(self._seed, Stream.TRAINING, iteration, settings.directions)
        observed = settings.normalize_episodes if settings.normalize else 0
        # Both of a pair start alike, so that their difference is the direction's doing.
        trials = [
            Trial(start, direction, sign * settings.noise_std, observe=2 * index + side < observed)
            for index, (start, direction) in enumerate(zip(starts, directions, strict=True))
            for side, sign in enumerate((1, -1))
        ]
        episodes = workers.play(self.policy(state), trials)

        # A failed episode takes its mirror image with it: half a pair says nothing of the slope.
        pairs = zip(directions, episodes[::2], episodes[1::2], strict=True)
        whole = [(seed, pair) for seed, *pair in pairs if not (pair[0].failure or pair[1].failure)]
        search, observations = state
        if whole:
            fitness = np.array([[self._fitness(each) for each in pair] for _, pair in whole])
            with np.errstate(over="ignore", invalid="ignore"):
                search = advance(search, settings, [self._noise[s] for s, _ in whole], fitness)
            self._refuse_overflow(search, iteration)
        for _, pair in whole:
            for episode in pair:
                if episode.observations:
                    observations = observations.merge(episode.observations)

        parameters = search.parameters.astype(np.float64)
        metrics = {
            "parameter_norm": _norm(parameters),
            "update_norm": _norm(parameters - state.search.parameters),
        }
        lost_share = 1 - len(whole) / len(directions)
        return Iteration(State(search, observations), episodes, lost_share, metrics)

    def to_checkpoint(self, state: State) -> Checkpoint:
        """What resuming needs besides the policy."""
        search, observations = state
        tensors: Tensors = {
            "observations.mean": observations.mean,
            "observations.squared_deviations": observations.squared_deviations,
            **{f"optimizer.{name}": vector for name, vector in search.optimizer.items()},
        }
        return Checkpoint(tensors, {"updates": search.updates, "observed": observations.samples})

    def from_checkpoint(self, checkpoint: Checkpoint) -> State:
        tensors, facts = checkpoint.tensors, checkpoint.facts
        optimizer = {
            name.removeprefix("optimizer."): vector
            for name, vector in tensors.items()
            if name.startswith("optimizer.")
        }
        search = Search(latest_in(checkpoint).policy.parameters, optimizer, facts["updates"])
        sums = tensors["observations.mean"], tensors["observations.squared_deviations"]
        return State(search, Moments(facts["observed"], *sums))

    def _fitness(self, episode: Episode) -> float:
        # With its bonus left in, standing still is a local optimum that is hard to leave.
        return episode.reward - self._settings.survival_bonus * episode.steps

    def _refuse_overflow(self, search: Search, iteration: int) -> None:
        if not np.isfinite(search.parameters).all():
            raise RovingError(
                f"The update of iteration {iteration} overflowed and was discarded "
                f"(step_size={self._settings.step_size}, "
                f"weight_decay={self._settings.weight_decay}). "
                "Train again with smaller values and --fresh."
            )


def _norm(vector: Any) -> float:
    return float(np.sqrt(np.square(vector).sum()))
