"""One iteration of `es`, `ars` or `pgpe`: perturb, play, and move towards what did better."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from roving._runs.checkpoints import Checkpoint
from roving.rl._collect.episodes import Episode, EpisodeSpec
from roving.rl._collect.evaluator_pool import EvaluatorPool
from roving.rl._collect.workers import Workers
from roving.rl._evolution.settings import EsSettings
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import NoiseTable, Stream, seeds
from roving.rl._math.search import Search, advance, norm
from roving.rl._policy.files import Rules, latest_in
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import ScaledActions
from roving.rl._settings import LARGEST_BATCH
from roving.rl._training import starter_table
from roving.rl._training.algorithm import Evaluation, Iteration

if TYPE_CHECKING:
    from roving.rl._evolution.plan import EvolutionPlan

# Rounding to whole numbers would hide a small perturbation. With this noise, which both sides of a
# direction share, it changes how often an action is rounded up.
_DITHER_STD = 0.3


class State(NamedTuple):
    search: Search
    observations: Moments
    cutoff: int | None


class Evolution:
    def __init__(self, plan: "EvolutionPlan", workers: Workers) -> None:
        self._plan = plan
        self._settings = plan.settings
        self._architecture = plan.architecture
        self._action_std, actions = plan.settings.action_noise_std, plan.architecture.actions
        if isinstance(actions, ScaledActions) and np.dtype(actions.dtype).kind != "f":
            self._action_std = max(self._action_std, _DITHER_STD)
        self._workers = workers
        self._noise = NoiseTable(plan.seed, plan.architecture.parameter_count)
        self._players = EvaluatorPool(
            workers, plan.rules, self._noise, tuned=plan.run_options.tuned
        )
        self._players.probe()

    @property
    def rules(self) -> Rules:
        return self._players.rules

    @property
    def workers(self) -> int:
        return self._workers.count

    def start(self) -> State:
        parameters, observations = self._plan.warm_start or (
            self._plan.initial_parameters(),
            Moments.empty(self._architecture.observations.size),
        )
        search = Search.start(parameters, self._settings)
        return State(search, observations, self._settings.cutoff_steps)

    def policy(self, state: State) -> Policy:
        mean, scale = state.observations.normaliser(self._settings.observation_min_std)
        return Policy(self._architecture, state.search.parameters, mean, scale)

    def play(self, policy: Policy, trials: Sequence[EpisodeSpec]) -> list[Episode]:
        return self._players.play(policy, trials)

    def iterate(
        self, state: State, iteration: int, trials: Sequence[EpisodeSpec]
    ) -> Iteration[State]:
        reissued = self._workers.reissued
        alongside = trials if self._settings.eval_alongside else []
        pairs, episodes, beside = self._explore(state, iteration, alongside)
        moved, gradient_norm, lost_share = self._move(state, pairs, episodes)

        evaluation = None
        if alongside:
            evaluation = Evaluation(self.policy(state), iteration - 1, beside)
        elif trials:
            policy = self.policy(moved)
            evaluation = Evaluation(policy, iteration, self.play(policy, trials))

        columns = None
        if self._plan.run_options.starter_table:
            details = starter_table.Details(
                episodes,
                evaluation.episodes if evaluation else [],
                norm(state.search.parameters),
                gradient_norm,
                observed=moved.observations.samples - state.observations.samples,
                reissued=self._workers.reissued - reissued,
            )
            columns = partial(starter_table.columns, details)
        steps = sum(episode.steps for episode in episodes if not episode.failure)
        metrics = moved.search.metrics(state.search)
        metrics |= {"cutoff": state.cutoff} if state.cutoff else {}
        return Iteration(moved, steps, episodes, episodes, lost_share, metrics, evaluation, columns)

    def _explore(
        self, state: State, iteration: int, alongside: Sequence[EpisodeSpec]
    ) -> tuple[list[EpisodeSpec], list[Episode], list[Episode]]:
        """Pairs of trials, their episodes, and those of `alongside`, played with the first."""
        policy, spread = self.policy(state), state.search.spread
        trials = self._pairs(state, iteration, 0, self._settings.directions)
        answers = self._players.play(policy, [*alongside, *trials], spread)
        beside, episodes = answers[: len(alongside)], answers[len(alongside) :]
        while more := self._pairs_lacking(episodes):
            further = self._pairs(state, iteration, len(trials) // 2, more)
            trials += further
            episodes += self._players.play(policy, further, spread)
        return trials, episodes, beside

    def _move(
        self, state: State, trials: list[EpisodeSpec], episodes: list[Episode]
    ) -> tuple[State, float, float]:
        """The next state, the length of the gradient, and the share of the episodes left out."""
        # A failed episode takes its mirror image with it: half a pair says nothing of the slope.
        pairs = zip(trials[::2], episodes[::2], episodes[1::2], strict=True)
        whole = [(t, pair) for t, *pair in pairs if not (pair[0].failure or pair[1].failure)]
        search, observations, gradient_norm = state.search, state.observations, 0.0
        if whole:
            fitness = np.array([[self._fitness(each) for each in pair] for _, pair in whole], float)
            directions = [self._noise[trial.direction] for trial, _ in whole]
            search, slope = advance(search, self._settings, directions, fitness)
            gradient_norm = norm(slope.parameters)
        for _, pair in whole:
            for episode in pair:
                if episode.observations:
                    observations = observations.merge(episode.observations)
        moved = State(search, observations, self._next_cutoff(state.cutoff, episodes))
        return moved, gradient_norm, 1 - 2 * len(whole) / len(episodes)

    def to_checkpoint(self, state: State) -> Checkpoint:
        search, observations = state.search.to_checkpoint(), state.observations
        tensors = {**observations.tensors("observations"), **search.tensors}
        facts = {**search.facts, "observed": observations.samples, "cutoff": state.cutoff}
        return Checkpoint(tensors, facts)

    def from_checkpoint(self, checkpoint: Checkpoint) -> State:
        tensors, facts = checkpoint.tensors, checkpoint.facts
        search = Search.from_checkpoint(checkpoint, latest_in(checkpoint).policy.parameters)
        observations = Moments.from_tensors(facts["observed"], tensors, "observations")
        cutoff = facts.get("cutoff", self._settings.cutoff_steps)
        return State(search, observations, cutoff)

    def _pairs(self, state: State, iteration: int, first: int, count: int) -> list[EpisodeSpec]:
        settings, seed, end = self._settings, self._plan.seed, first + count
        directions = seeds(seed, Stream.DIRECTIONS, iteration, end)
        starts = seeds(seed, Stream.TRAINING, iteration, end)
        observed = settings.normalize_episodes if settings.normalize else 0
        distance = state.search.distance(settings)
        # Both of a pair start alike, so that their difference is the direction's doing.
        return [
            EpisodeSpec(
                starts[index],
                directions[index],
                sign * distance,
                observe=2 * index + side < observed,
                cutoff=state.cutoff,
                action_std=self._action_std,
            )
            for index in range(first, end)
            for side, sign in enumerate((1, -1))
        ]

    def _pairs_lacking(self, episodes: Sequence[Episode]) -> int:
        """To reach `min_steps`, at the length of the episodes so far."""
        pairs = len(episodes) // 2
        steps = sum(episode.steps for episode in episodes if not episode.failure)
        lacking = (self._settings.min_steps or 0) - steps
        if lacking <= 0 or not steps:
            return 0
        room = (self._settings.max_directions or LARGEST_BATCH) - pairs
        return min(math.ceil(lacking * pairs / steps), room)

    def _next_cutoff(self, cutoff: int | None, episodes: Sequence[Episode]) -> int | None:
        if cutoff is None:
            return None
        longest = self._plan.rules.episode_steps
        reached = sum(episode.steps == cutoff for episode in episodes) / len(episodes)
        if reached >= self._settings.cutoff_share and self._settings.cutoff_growth > 1:
            return int(min(max(self._settings.cutoff_growth * cutoff, cutoff + 1), longest))
        return min(cutoff, longest)

    def _fitness(self, episode: Episode) -> float:
        if isinstance(self._settings, EsSettings) and self._settings.shaping != "centered_rank":
            return episode.signs
        # With its bonus left in, standing still is a local optimum that is hard to leave.
        return episode.reward - self._settings.survival_bonus * episode.steps
