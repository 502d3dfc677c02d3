"""Everything about a training run that can be settled, or refused, before it starts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import msgspec
import psutil

from roving._errors import UsageError
from roving._runs import checkpoints
from roving._runs.record import Record
from roving.rl._environments.environment import Environment
from roving.rl._policy import AnyArchitecture
from roving.rl._policy_files import Rules
from roving.rl._provenance import record_of
from roving.rl._settings import Budget, Housekeeping, Preset, Wrapper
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
    def eval_every(self) -> int | None: ...
    @property
    def eval_episodes(self) -> int: ...


@dataclass(frozen=True)
class Plan(ABC):
    """Each family of algorithms has its own kind."""

    ALGORITHMS: ClassVar[Mapping[str, type[msgspec.Struct]]]
    HOUSEKEEPING: ClassVar[type[Housekeeping]]
    PACKAGES: ClassVar[tuple[str, ...]] = ()
    """Those that its results depend on, beyond what every run uses."""

    algorithm: str
    environment: Environment
    settings: Settings
    housekeeping: Housekeeping
    budget: Budget
    seed: int
    workers: int
    name: str
    path: Path
    fresh: bool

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

    @abstractmethod
    def start(self, check_stop: Callable[[], None]) -> AbstractContextManager[Algorithm[Any]]:
        """The algorithm, with its workers."""

    @property
    @abstractmethod
    def architecture(self) -> AnyArchitecture: ...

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


def refuse_oversized(what: str, needed_bytes: int, advice: str) -> None:
    if needed_bytes > (memory := psutil.virtual_memory().total):
        raise UsageError(
            f"{what} needs about {needed_bytes // 10**9:,} GB, and this machine has "
            f"{memory // 10**9} GB. {advice}"
        )
