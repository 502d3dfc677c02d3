"""What `es`, `ars` and `pgpe` share: perturb the parameters, play, and follow what did better.

Each iteration draws directions, and plays one episode on either side of each. An algorithm says
only how those returns become a gradient. That part knows nothing of environments, so `rl.maximize`
uses it on any function.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from msgspec import structs

from roving import RovingError
from roving.rl._algorithms import starter_table, warm_start
from roving.rl._algorithms.evolution_search import (
    SEARCH_SETTINGS,
    EvolutionSettings,
    optimizer_step,
    perturbation_scale,
    restore_search,
    save_search,
    search_metrics,
)
from roving.rl._algorithms.policy_map import read_map
from roving.rl._collect.collectors import without_overridden
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.evaluator_pool import EvaluatorPool
from roving.rl._collect.workers import Workers, worker_count
from roving.rl._envs.batch import EnvCall
from roving.rl._math.arrays import Vector
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import NoiseTable, Stream, seeds
from roving.rl._math.search import Scalars, SearchState, norm
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import BinnedActions, BoxActions, ScaledActions
from roving.rl._policy_files import latest_in
from roving.rl._settings import LARGEST_BATCH, EnvSpec, Given, RunOptions
from roving.rl._training.algorithm import Algorithm, Evaluation, Iteration, MemoryNeed, RunConfig
from roving.runs import Checkpoint, notice
from roving.settings import SettingError, parse, refuse_idle

# Rounding to whole numbers would hide a small perturbation. With this noise, which both sides of a
# direction share, it changes how often an action is rounded up.
_DITHER_STD = 0.3

# The noise table, the optimizer and a checkpoint, in the driver or a worker.
_BYTES_A_PARAMETER = 40


class EvolutionOptions(RunOptions, frozen=True, kw_only=True):
    starter_table: bool = False
    """Add the table of OpenAI's ES starter to the metrics and to logs/table.log."""


class EvolutionState(NamedTuple):
    search: SearchState
    observations: Moments
    cutoff: int | None
    """The present limit on the length of training episodes."""


S = TypeVar("S", bound=EvolutionSettings)


class EvolutionAlgorithm(Algorithm[S, EvolutionState]):
    """The base of algorithms that learn from returns alone. A subclass defines `estimate_gradient`.

    Both `rl.train` and `rl.maximize` take such a class. `Algorithm` has an example. For further
    settings, set `Settings` to a subclass of `rl.EvolutionSettings`.
    """

    Settings: ClassVar[type[EvolutionSettings]] = EvolutionSettings
    Options = EvolutionOptions
    adjustable: ClassVar[tuple[str, ...]] = ("step_size", "noise_std", "weight_decay")
    structural: ClassVar[tuple[str, ...]] = (
        *Algorithm.structural,
        *("bias", "action_bins", "optimizer", "cutoff_steps"),
    )
    takes_infinity: ClassVar[bool] = False
    """Whether a fitness may be infinite, as it may where only its rank counts."""

    # The search, for any function of a vector.

    @classmethod
    @abstractmethod
    def estimate_gradient(
        cls, settings: S, search: SearchState, directions: Sequence[Vector], fitness: Scalars
    ) -> Vector:
        """Estimate the gradient of the fitness at `search.parameters`, as a float32 vector.

        Args:
            settings: The run's settings.
            search: The parameters that were perturbed, and the optimizer's state.
            directions: The standard normal vectors that they were perturbed along.
            fitness: Of shape (directions, 2): the fitness forwards along each, then backwards.
        """

    @classmethod
    def update(
        cls, settings: S, search: SearchState, directions: Sequence[Vector], fitness: Scalars
    ) -> tuple[SearchState, Vector]:
        """Take one step of the optimizer. Returns the next state and the gradient."""
        with np.errstate(over="ignore", invalid="ignore"):
            gradient = cls.estimate_gradient(settings, search, directions, fitness)
            moved = optimizer_step(settings, search, gradient)
        if not np.isfinite(moved.parameters).all():
            raise RovingError(
                f"Update {moved.updates} overflowed and was discarded "
                f"(step_size={settings.step_size}, weight_decay={settings.weight_decay}). "
                "Train again with smaller values and --fresh."
            )
        return moved, gradient

    @classmethod
    def start_search(cls, settings: S, parameters: Vector) -> SearchState:
        """Make the state of a search that starts at `parameters`."""
        return SearchState(parameters, {}, 0)

    @classmethod
    def search_settings(cls) -> set[str]:
        """The names of the settings that apply without an environment, as in `rl.maximize`."""
        of_episodes = set(EvolutionSettings.__struct_fields__) - SEARCH_SETTINGS
        return set(cls.Settings.__struct_fields__) - of_episodes

    @classmethod
    def resolve_settings(cls, settings: S, parameter_count: int, given: Given, preset: Given) -> S:
        """Fill in the defaults that follow from other settings, and refuse any with no effect."""
        needs = {
            "adam_beta2": ("optimizer=adam", settings.optimizer == "adam"),
            "adam_epsilon": ("optimizer=adam", settings.optimizer == "adam"),
            "max_speed": ("optimizer=clipup", settings.optimizer == "clipup"),
            "max_directions": ("min_steps", settings.min_steps),
            "cutoff_share": ("cutoff_steps", settings.cutoff_steps),
            "cutoff_growth": ("cutoff_steps", settings.cutoff_steps),
            "eval_alongside": ("eval_every", settings.eval_every),
        }
        refuse_idle(settings, given, needs)
        if not settings.max_directions or settings.max_directions >= settings.directions:
            return settings
        if "max_directions" in given:
            raise SettingError(
                "max_directions",
                f"max_directions cannot be {settings.max_directions}, since an iteration begins "
                f"with {settings.directions} directions. Raise it, or lower directions.",
            )
        return structs.replace(settings, max_directions=settings.directions)

    # An iteration on an environment.

    def fitness(self, episode: Episode) -> float:
        """The number by which an episode is compared with the others."""
        # With its bonus left in, standing still is a local optimum that is hard to leave.
        return episode.reward - self.settings.survival_bonus * episode.steps

    def initial_state(self) -> EvolutionState:
        parameters, observations = self.config.warm_start or (
            self.initial_parameters(),
            Moments.empty(self.architecture.observations.size),
        )
        search = self.start_search(self.settings, parameters)
        return EvolutionState(search, observations, self.settings.cutoff_steps)

    def iterate(
        self, state: EvolutionState, iteration: int, evaluation: Sequence[EpisodeSpec]
    ) -> Iteration[EvolutionState]:
        reissued = self._workers.reissued
        alongside = evaluation if self.settings.eval_alongside else []
        pairs, episodes, beside = self._explore(state, iteration, alongside)
        moved, gradient_norm, lost_share = self._learn(state, pairs, episodes)

        evaluated = None
        if alongside:
            evaluated = Evaluation(self.policy(state), iteration - 1, beside)
        elif evaluation:
            policy = self.policy(moved)
            evaluated = Evaluation(policy, iteration, self.evaluate(policy, evaluation))

        columns = None
        if self.config.options.starter_table:
            columns = partial(
                starter_table.columns,
                episodes,
                evaluated.episodes if evaluated else [],
                earlier_norm=norm(state.search.parameters),
                gradient_norm=gradient_norm,
                observed=moved.observations.samples - state.observations.samples,
                reissued=self._workers.reissued - reissued,
            )
        steps = sum(episode.steps for episode in episodes if not episode.failure)
        metrics = search_metrics(moved.search, state.search)
        metrics |= {"cutoff": state.cutoff} if state.cutoff else {}
        return Iteration(moved, steps, episodes, episodes, lost_share, metrics, evaluated, columns)

    def _explore(
        self, state: EvolutionState, iteration: int, alongside: Sequence[EpisodeSpec]
    ) -> tuple[list[EpisodeSpec], list[Episode], list[Episode]]:
        """Play both sides of the iteration's directions.

        Returns their specifications, their episodes, and the episodes of `alongside`, which are
        played with the first batch.
        """
        policy, sigma = self.policy(state), state.search.sigma
        specs = self._pairs(state, iteration, 0, self.settings.directions)
        play = partial(self._evaluators.play, policy, noise_scale=sigma, calls=self._calls)
        if self._calls and alongside:  # An evaluation's environments get no calls.
            beside, episodes = self.evaluate(policy, alongside), play(specs)
        else:
            played = play([*alongside, *specs])
            beside, episodes = played[: len(alongside)], played[len(alongside) :]
        while more := self._pairs_lacking(episodes):
            further = self._pairs(state, iteration, len(specs) // 2, more)
            specs += further
            episodes += play(further)
        return specs, episodes, beside

    def _pairs(
        self, state: EvolutionState, iteration: int, first: int, count: int
    ) -> list[EpisodeSpec]:
        """Specify the mirrored episodes of `count` directions, from the index `first`."""
        settings, seed, end = self.settings, self.config.seed, first + count
        directions = seeds(seed, Stream.DIRECTIONS, iteration, end)
        starts = seeds(seed, Stream.TRAINING, iteration, end)
        observed = settings.normalize_episodes if settings.normalize else 0
        distance = perturbation_scale(settings, state.search)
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
        """Estimate how many more pairs would reach `min_steps`."""
        pairs = len(episodes) // 2
        steps = sum(episode.steps for episode in episodes if not episode.failure)
        lacking = (self.settings.min_steps or 0) - steps
        if lacking <= 0 or not steps:
            return 0
        room = (self.settings.max_directions or LARGEST_BATCH) - pairs
        return min(math.ceil(lacking * pairs / steps), room)

    def _learn(
        self, state: EvolutionState, specs: list[EpisodeSpec], episodes: list[Episode]
    ) -> tuple[EvolutionState, float, float]:
        """Return the next state, the gradient's norm, and the share of episodes left out."""
        # A failed episode takes its mirror image with it: half a pair says nothing of the gradient.
        pairs = zip(specs[::2], episodes[::2], episodes[1::2], strict=True)
        whole = [(t, pair) for t, *pair in pairs if not (pair[0].failure or pair[1].failure)]
        search, observations, gradient_norm = state.search, state.observations, 0.0
        if whole:
            fitness = np.array([[self.fitness(each) for each in pair] for _, pair in whole], float)
            directions = [self._noise[spec.direction] for spec, _ in whole]
            search, gradient = self.update(self.settings, search, directions, fitness)
            gradient_norm = norm(gradient)
        for _, pair in whole:
            for episode in pair:
                if episode.observations:
                    observations = observations.merge(episode.observations)
        moved = EvolutionState(search, observations, self._next_cutoff(state.cutoff, episodes))
        return moved, gradient_norm, 1 - 2 * len(whole) / len(episodes)

    def _next_cutoff(self, cutoff: int | None, episodes: Sequence[Episode]) -> int | None:
        if cutoff is None:
            return None
        longest = self.env_spec.episode_steps
        reached = sum(episode.steps == cutoff for episode in episodes) / len(episodes)
        if reached >= self.settings.cutoff_share and self.settings.cutoff_growth > 1:
            return int(min(max(self.settings.cutoff_growth * cutoff, cutoff + 1), longest))
        return min(cutoff, longest)

    def policy(self, state: EvolutionState) -> Policy:
        mean, scale = state.observations.normaliser(self.settings.observation_min_std)
        return Policy(self.architecture, state.search.parameters, mean, scale)

    @property
    def evaluates_alongside(self) -> bool:
        return self.settings.eval_alongside

    def table(self, rows: Sequence[Mapping[str, Any]]) -> str:
        return starter_table.as_text(rows)

    def to_checkpoint(self, state: EvolutionState) -> Checkpoint:
        search, observations = save_search(state.search), state.observations
        tensors = {**observations.tensors("observations"), **search.tensors}
        facts = {**search.facts, "observed": observations.samples, "cutoff": state.cutoff}
        return Checkpoint(tensors, facts)

    def from_checkpoint(self, checkpoint: Checkpoint) -> EvolutionState:
        tensors, facts = checkpoint.tensors, checkpoint.facts
        search = restore_search(checkpoint, latest_in(checkpoint).policy.parameters)
        observations = Moments.from_tensors(facts["observed"], tensors, "observations")
        cutoff = facts.get("cutoff", self.settings.cutoff_steps)
        return EvolutionState(search, observations, cutoff)

    # Workers.

    _probed_env_spec: EnvSpec | None = None

    @classmethod
    def choose_workers(cls, asked: object, settings: S) -> int:
        return worker_count(asked, 2 * settings.directions, "episodes", "directions")

    @contextmanager
    def connect(self, workers: Workers, check_stop: Callable[[], None]) -> Iterator[None]:
        with super().connect(workers, check_stop):
            self._noise = NoiseTable(self.config.seed, self.architecture.parameter_count)
            tuned = self.config.options.tuned
            self._evaluators = EvaluatorPool(workers, self.env_spec, self._noise, tuned=tuned)
            self._evaluators.probe()
            self._probed_env_spec = self._evaluators.env_spec
            yield

    def call_environments(self, call: EnvCall) -> None:
        self._calls = without_overridden((*self._calls, call), up_to=math.inf)

    @property
    def env_spec(self) -> EnvSpec:
        asked = structs.replace(super().env_spec, rebuild_env=self.settings.rebuild_env)
        return self._probed_env_spec or asked

    # Before the run starts.

    @classmethod
    def adapt_preset(cls, preset: Given, asked: S, given: Given) -> Given:
        if "survival_bonus" in given or not (bonus := preset.get("survival_bonus")):
            return preset
        # Taking off more than the environment pays would teach the policy to end its episodes.
        if "healthy_reward" in asked.env_args:
            # A preset's bonus is all of the usual one, or else a share of 1.
            share = min(parse("survival_bonus", bonus, float), 1)
            bonus = share * parse("env_args", asked.env_args["healthy_reward"], float)
        if asked.wrappers and bonus:
            notice(
                f"The preset takes {bonus} off each step's reward when it compares directions. If "
                "your wrappers change the reward, set survival_bonus to what a step now earns for "
                "surviving."
            )
        return {**preset, "survival_bonus": bonus}

    @classmethod
    def for_agents(cls, config: RunConfig) -> Algorithm[Any, Any]:
        """One policy plays every agent, and an episode's fitness is their mean return."""
        agents, name = config.environment.agents, config.environment.name
        assert agents
        read_map({}, agents, name)
        if not agents.share_a_reward():
            raise SettingError(
                "algorithm",
                f"{config.algorithm} needs agents that share a reward, and in random play those of "
                f"{name} did not gain and lose together. Use ppo, appo or impala.",
            )
        return cls(config)

    def resolve(self, given: Given, preset: Given) -> RunConfig:
        self.refuse_oversized()
        self._refuse_misfit_actions()
        count = self.architecture.parameter_count
        settings = self.resolve_settings(self.settings, count, given, preset)
        return replace(self.config, settings=settings, warm_start=warm_start.for_evolution(self))

    @cached_property
    def architecture(self) -> Architecture:
        actions, bins = self.environment.actions, self.settings.action_bins
        if bins and isinstance(actions, BoxActions):
            actions = BinnedActions(actions, bins)
        return Architecture(
            observations=self.environment.observations,
            actions=actions,
            hidden=self.settings.hidden,
            activation=self.settings.activation,
            bias=self.settings.bias,
            observation_clip=self.settings.observation_clip if self.settings.normalize else None,
        )

    def memory_needs(self) -> Iterator[MemoryNeed]:
        count = self.architecture.parameter_count
        yield MemoryNeed(
            f"In each process, a policy of {count:,} parameters",
            count * _BYTES_A_PARAMETER,
            "Give smaller sizes for hidden.",
        )

    @cached_property
    def _action_std(self) -> float:
        actions = self.architecture.actions
        is_rounded = isinstance(actions, ScaledActions) and np.dtype(actions.dtype).kind != "f"
        return max(self.settings.action_noise_std, _DITHER_STD if is_rounded else 0.0)

    def _refuse_misfit_actions(self) -> None:
        settings, name, actions = self.settings, self.environment.name, self.environment.actions
        for key in ("action_bins", "action_noise_std"):
            if getattr(settings, key) and not isinstance(actions, BoxActions):
                raise SettingError(
                    key, f"{key} needs actions in a Box, which {name} does not have."
                )
        if settings.action_bins and isinstance(actions, BoxActions):
            if len(settings.action_bins) < 2:
                message = "action_bins needs two or more values, as in -1,0,1."
                raise SettingError("action_bins", message)
            if max(map(abs, actions.low + actions.high)) > 1e38:
                raise SettingError("action_bins", f"action_bins needs bounds, which {name} lacks.")
