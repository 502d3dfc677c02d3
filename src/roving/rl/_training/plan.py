"""Everything about a training run that can be settled, or refused, before it starts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import msgspec
import psutil

from roving._errors import RovingError, UsageError
from roving._runs import checkpoints
from roving._runs.record import Record
from roving.rl._collect.survey import Sample
from roving.rl._collect.workers import Workers
from roving.rl._envs.environment import Environment
from roving.rl._extra import is_hdf5
from roving.rl._policy.files import Rules, latest_in, load_saved
from roving.rl._policy.policy import AnyArchitecture, Policy
from roving.rl._policy.spaces import scaled
from roving.rl._provenance import record_of
from roving.rl._settings import Budget, Preset, RunOptions, Wrapper
from roving.rl._training.algorithm import Algorithm

# A deterministic policy can go round in circles for ever where there is no time limit.
FALLBACK_EPISODE_STEPS = 10_000

Given = Mapping[str, object]


class Settings(Protocol):
    """Those that every algorithm has."""

    @property
    def env_args(self) -> dict[str, Any]: ...
    @property
    def wrappers(self) -> tuple[Wrapper, ...]: ...
    @property
    def episode_steps(self) -> int | None: ...
    @property
    def init_from(self) -> str | None: ...
    @property
    def normalize(self) -> bool: ...
    @property
    def observation_min_std(self) -> float: ...
    @property
    def eval_every(self) -> int | None: ...
    @property
    def eval_episodes(self) -> int: ...


class MemoryNeed(NamedTuple):
    what: str
    size_bytes: int
    advice: str


@dataclass(frozen=True)
class Plan(ABC):
    """Each family of algorithms has its own kind."""

    ALGORITHMS: ClassVar[Mapping[str, type[msgspec.Struct]]]
    RUN_OPTIONS: ClassVar[type[RunOptions]]
    PACKAGES: ClassVar[tuple[str, ...]] = ()
    """Those that its results depend on, beyond what every run uses."""

    algorithm: str
    environment: Environment
    settings: Settings
    run_options: RunOptions
    budget: Budget
    seed: int
    workers: int
    name: str
    path: Path
    fresh: bool
    trains_here: bool
    """If not, the plan is made only to find mistakes before the run is sent elsewhere."""

    @classmethod
    def with_usual_environment(cls, env: object, given: Given) -> Given:
        """`given`, and any settings with which `env` is usually built."""
        return given

    @classmethod
    @abstractmethod
    def preset(cls, algorithm: str, environment: Environment) -> Preset: ...

    @classmethod
    def adapted(cls, preset: Given, asked: Any, given: Given) -> Given:
        """The preset's settings, in the light of the user's."""
        return preset

    @classmethod
    @abstractmethod
    def worker_count(cls, asked: object, settings: Any) -> int: ...

    @abstractmethod
    def settled(self, given: Given, preset: Given) -> Self:
        """Fill in the defaults that follow from other settings, and refuse what cannot be."""

    def with_scaled_actions(self) -> Self:
        """Scaled as the policy that the run goes on from has them, or else to suit their bounds."""
        environment = replace(self.environment, actions=scaled(self.environment.actions))
        if is_hdf5(self.starts_from or ""):  # The ES starter scaled nothing.
            return self
        plan = replace(self, environment=environment)
        return plan.going_on_from(policy) if (policy := self._earlier_policy()) else plan

    def going_on_from(self, policy: Policy) -> Self:
        return replace(self, environment=self.environment.as_in(policy))

    def fitted_to(self, sample: Sample) -> Self:
        """For a new run: with observations like these made fit for its normaliser."""
        if self.settings.init_from or not self.settings.normalize:
            return self
        environment = sample.fit(self.environment, self.settings.observation_min_std)
        return self if environment == self.environment else replace(self, environment=environment)

    def _earlier_policy(self) -> Policy | None:
        """One that cannot be read is reported when the run comes to need it."""
        if self.starts_from:
            with suppress(RovingError):
                return load_saved(self.starts_from).policy
        for path in [] if self.fresh else sorted(checkpoints.paths(self.path), reverse=True):
            with suppress(RovingError):
                return latest_in(checkpoints.read(path)).policy
        return None

    @abstractmethod
    def start_workers(self, check_stop: Callable[[], None]) -> Workers: ...

    @abstractmethod
    def start(
        self, workers: Workers, check_stop: Callable[[], None]
    ) -> AbstractContextManager[Algorithm[Any]]: ...

    @property
    @abstractmethod
    def architecture(self) -> AnyArchitecture: ...

    @abstractmethod
    def memory_needs(self) -> Iterator[MemoryNeed]:
        """The large things that the driver holds."""

    def refuse_oversized(self) -> None:
        if not self.trains_here:
            return
        memory = psutil.virtual_memory().total
        for what, size_bytes, advice in self.memory_needs():
            if size_bytes > memory:
                raise UsageError(
                    f"{what} needs about {size_bytes // 10**9:,} GB, and this machine has "
                    f"{memory // 10**9} GB. {advice}"
                )

    @property
    def evaluates_alongside(self) -> bool:
        """Whether an iteration evaluates the policy that it starts with."""
        return False

    @property
    def episode_limit(self) -> int | None:
        limits = (self.settings.episode_steps, self.environment.time_limit)
        return min(filter(None, limits), default=None)

    @property
    def rules(self) -> Rules:
        return Rules(
            environment=self.environment.name,
            from_function=self.environment.from_function,
            episode_steps=self.episode_limit or FALLBACK_EPISODE_STEPS,
            rebuild_env=getattr(self.settings, "rebuild_env", False),
            env_args=self.settings.env_args,
            wrappers=self.settings.wrappers,
        )

    @property
    def starts_from(self) -> str | None:
        """A run that resumes has no more need of `init_from`, which may be gone."""
        return None if checkpoints.paths(self.path) and not self.fresh else self.settings.init_from

    def record(self) -> Record:
        return record_of(
            self.environment.source_code,
            *self.PACKAGES,
            name=self.name,
            algorithm=self.algorithm,
            environment=self.environment.name,
            seed=self.seed,
            settings=msgspec.to_builtins(self.settings),
            budget=msgspec.to_builtins(self.budget),
        )
