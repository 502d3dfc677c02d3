"""The plan of a run of `es`, `ars` or `pgpe`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from roving._errors import UsageError
from roving._messages import notice
from roving.rl._collect.evaluator_pool import Setup, start_workers
from roving.rl._collect.workers import Workers, worker_count
from roving.rl._envs.environment import Environment
from roving.rl._evolution.evolution import Evolution
from roving.rl._evolution.presets import PRESETS
from roving.rl._evolution.settings import (
    ALGORITHMS,
    EvolutionRunOptions,
    EvolutionSettings,
    settle,
)
from roving.rl._evolution.warm_start import read_start, starting_point
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator
from roving.rl._parsing import SettingError
from roving.rl._policy.mlp import Architecture
from roving.rl._policy.spaces import BinnedActions, BoxActions, Vector
from roving.rl._settings import DEFAULT, Preset
from roving.rl._training.plan import Given, MemoryNeed, Plan
from roving.rl._training.warm_start import warn_of_min_std

# The noise table, the optimizer and a checkpoint, in the driver or a worker.
_BYTES_A_PARAMETER = 40


@dataclass(frozen=True)
class EvolutionPlan(Plan):
    ALGORITHMS = ALGORITHMS
    RUN_OPTIONS = EvolutionRunOptions

    settings: EvolutionSettings
    run_options: EvolutionRunOptions
    warm_start: tuple[Vector, Moments] | None = None

    @classmethod
    def preset(cls, algorithm: str, environment: Environment) -> Preset:
        return PRESETS[algorithm].get(environment.task or "", DEFAULT)

    @classmethod
    def adapted(cls, preset: Given, asked: EvolutionSettings, given: Given) -> Given:
        if "survival_bonus" in given or not (bonus := preset.get("survival_bonus")):
            return preset
        # Taking off more than the environment pays would teach the policy to end its episodes.
        bonus = asked.env_args.get("healthy_reward", bonus)
        if asked.wrappers and bonus:
            notice(
                f"The preset takes {bonus} off each step's reward when it compares directions. If "
                "your wrappers change the reward, set survival_bonus to what a step now earns for "
                "surviving."
            )
        return {**preset, "survival_bonus": bonus}

    @classmethod
    def worker_count(cls, asked: object, settings: EvolutionSettings) -> int:
        return worker_count(asked, 2 * settings.directions, "episodes", "directions")

    def settled(self, given: Given, preset: Given) -> Self:
        self.refuse_oversized()
        self._refuse_conflicts(given)
        settings = settle(self.settings, self.architecture.parameter_count, given, preset)
        return replace(self, settings=settings, warm_start=self._warm_start())

    def memory_needs(self) -> Iterator[MemoryNeed]:
        count = self.architecture.parameter_count
        yield MemoryNeed(
            f"In each process, a policy of {count:,} parameters",
            count * _BYTES_A_PARAMETER,
            "Give smaller sizes for hidden.",
        )

    def start_workers(self, check_stop: Callable[[], None]) -> Workers:
        setup = Setup(self.environment.make, self.architecture)
        return start_workers(self.workers, setup, self.environment.name, check_stop)

    @contextmanager
    def start(self, workers: Workers, check_stop: Callable[[], None]) -> Iterator[Evolution]:
        yield Evolution(self, workers)

    @property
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

    @property
    def evaluates_alongside(self) -> bool:
        return self.settings.eval_alongside

    def initial_parameters(self) -> Vector:
        return self.architecture.initial_parameters(generator(self.seed, Stream.INITIAL_PARAMETERS))

    def _refuse_conflicts(self, given: Given) -> None:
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
        by_signs = getattr(settings, "shaping", "centered_rank") != "centered_rank"
        if by_signs and settings.survival_bonus and "survival_bonus" in given:
            raise SettingError(
                "survival_bonus", "survival_bonus has no effect when shaping counts signs. Drop it."
            )

    def _warm_start(self) -> tuple[Vector, Moments] | None:
        if (path := self.starts_from) is None:
            return None
        try:
            if not self.trains_here:  # The new policy may be too large for this machine.
                read_start(path, self.architecture)
                return None
            parameters, moments = starting_point(path, self.architecture, self.initial_parameters())
        except UsageError as error:
            raise SettingError("init_from", str(error)) from None
        warn_of_min_std(path, moments, self.settings.observation_min_std)
        return parameters, moments
