"""`Algorithm`, which is all that training knows of an algorithm, and its `RunConfig`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
import psutil

from roving import RovingError, UsageError
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.evaluator_pool import EvaluatorPool, Setup, start_workers
from roving.rl._collect.own_learner import Collector
from roving.rl._collect.workers import Workers, default_count
from roving.rl._envs.batch import EnvCall
from roving.rl._envs.environment import Environment
from roving.rl._envs.fingerprint import source_code
from roving.rl._envs.sample import Sample
from roving.rl._extra import is_hdf5
from roving.rl._math.arrays import Vector
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.layers import Architecture
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import scaled
from roving.rl._policy_files import latest_in, load_start, policy_for, with_network
from roving.rl._settings import (
    DEFAULT_PRESET,
    AlgorithmSettings,
    Budget,
    Count,
    EnvSpec,
    Given,
    Preset,
    RunOptions,
)
from roving.rl._training.functions import Function, scheduled
from roving.rl._training.loop import record_of
from roving.runs import Checkpoint, Record, checkpoint_paths, read_checkpoint
from roving.settings import SettingError, parse

S = TypeVar("S", bound=AlgorithmSettings)
State = TypeVar("State")


class Evaluation(NamedTuple):
    """The episodes that a policy played to be judged by."""

    policy: Policy
    iteration: int
    """The iteration that made the policy."""
    episodes: Sequence[Episode]


@dataclass(frozen=True)
class Iteration(Generic[State]):
    """What `Algorithm.iterate` returns: the next state, and what its line of metrics needs."""

    state: State
    steps: int
    """The environment steps that it took, which count towards the budget."""
    episodes: Sequence[Episode] = ()
    """The training episodes that ended in it, failed ones too."""
    recent: Sequence[Episode] | None = None
    """The episodes that its returns are reported from, if not from `episodes`."""
    lost_share: float = 0.0
    """The share of it that failures spoiled. Over half, three times in a row, ends the run."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The algorithm's own metrics."""
    evaluation: Evaluation | None = None
    """The evaluation that was asked for. With None, Roving evaluates the new state's policy."""
    columns: Callable[[dict[str, Any], float], dict[str, Any]] | None = None
    """Computes further metrics from the finished line and the seconds that the iteration took."""


class MemoryNeed(NamedTuple):
    """Something large that the driver will hold, and what to change if it does not fit."""

    what: str
    size_bytes: int
    advice: str


class Algorithm(ABC, Generic[S, State]):
    """A way to train a policy: its settings, presets and state, and how an iteration changes that.

    `rl.train` takes a subclass in place of a name, and `roving train` takes `module:Class`. Roving
    supplies the rest: the command line, the budget, evaluations, the best policy, metrics,
    checkpoints and resuming. This interface is provisional, and may change between releases.

    Most algorithms should subclass `EvolutionAlgorithm` or `GradientAlgorithm`, which implement all
    of it but the update. A direct subclass defines `initial_state`, `iterate`, `policy`,
    `to_checkpoint` and `from_checkpoint`. A run calls the methods in this order:

    1. The class methods and `resolve`, before anything has started. They may run on a machine that
       only submits the run, so they must be quick and must not need a GPU.
    2. `start_workers`, and then `connect`.
    3. `initial_state`, or `from_checkpoint` if the run resumes.
    4. `iterate`, until the budget is met, with `to_checkpoint` now and then.

    The state holds all that is learnt. Never change it in place: if an iteration is interrupted,
    the state that it began with is saved.

    Args:
        config: The run's configuration. Roving makes the instances, and may make several.

    Example:
        Evolution that moves along the one direction whose two sides differed most::

            class Greedy(rl.EvolutionAlgorithm):
                @classmethod
                def estimate_gradient(cls, settings, search, directions, fitness):
                    differences = fitness[:, 0] - fitness[:, 1]
                    best = abs(differences).argmax()
                    return directions[best] * float(numpy.sign(differences[best]))

            rl.train(Greedy, "CartPole-v1", step_size=0.05)
    """

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    """A subclass of `rl.AlgorithmSettings`. The docstring under each field is its help."""
    Options: ClassVar[type[RunOptions]] = RunOptions
    """The same for the settings that may change when a run resumes."""
    presets: ClassVar[Mapping[str, Preset]] = {}
    """Presets by task name. Names have no version: a preset is a fair start for the next one."""
    packages: ClassVar[tuple[str, ...]] = ()
    """Packages whose versions affect the result, beyond those that every run records."""

    adjustable: ClassVar[tuple[str, ...]] = ()
    """The numbers among the settings that may follow a schedule, or be changed by a callback.

    `self.settings` has their present values, so read them there each time.
    """
    structural: ClassVar[tuple[str, ...]] = ("hidden", "activation", "normalize", "action_masks")
    """The settings that the state depends on, and that `resume_from` therefore cannot change."""

    def __init__(self, config: "RunConfig") -> None:
        self.config = config
        self.settings: S = config.settings
        self.environment = config.environment
        self.changed: Mapping[str, Any] = {}
        """The settings that a callback has changed."""
        self.varying: Mapping[str, Any] = {}
        """The present values of those, and of the schedules."""
        self._steps: int | None = None
        self._calls: tuple[EnvCall, ...] = ()
        self._own_collector: Collector | None = None
        self._collector_shape: Mapping[str, object] = {}

    def adjust(self, steps: int) -> None:
        """Bring `settings` up to date after so many steps. Roving does, before each iteration."""
        self._steps = steps
        schedules = {k: v for k, v in self.config.functions.items() if k not in self.changed}
        self.varying = {**scheduled(self.Settings, schedules, steps), **self.changed}
        if self.varying:
            self.settings = msgspec.structs.replace(self.config.settings, **self.varying)

    @contextmanager
    def following_variables(self) -> Iterator[None]:
        """Surround a callback, and compile again if it changes what `extra_loss` computes."""
        yield

    # Before the run starts.

    @classmethod
    def with_environment_defaults(cls, env: object, given: Given) -> Given:
        """Add to the user's settings any with which `env` is usually built."""
        return given

    @classmethod
    def preset_for(cls, environment: Environment) -> Preset:
        """Choose the preset for an environment."""
        return cls.presets.get(environment.task or "", DEFAULT_PRESET)

    @classmethod
    def adapt_preset(cls, preset: Given, asked: S, given: Given) -> Given:
        """Adapt a preset's settings to the user's, which are `given`, and parsed in `asked`."""
        return preset

    @classmethod
    def choose_workers(cls, asked: object, settings: S) -> int:
        """Decide how many workers to start. `asked` is what the user gave, or None."""
        return int(parse("workers", asked, Count | None) or default_count())

    @classmethod
    def for_agents(cls, config: "RunConfig") -> "Algorithm[Any, Any]":
        """Make the algorithm for an environment of several agents. By default, that is refused."""
        raise SettingError(
            "algorithm",
            f"{config.algorithm} trains one agent, and {config.environment.name} is PettingZoo's. "
            "Use ppo, appo or impala; or es, ars or pgpe if its agents share a reward.",
        )

    def resolve(self, given: Given, preset: Given) -> "RunConfig":
        """Return the configuration with the defaults that follow from other settings filled in.

        By default it refuses `init_from` and the normaliser's settings, which nothing would read.

        Raises:
            UsageError: If the settings conflict, or do not suit the environment.
        """
        self.refuse_oversized()
        for key in ("init_from", "normalize", "observation_clip", "observation_min_std"):
            if key in given:  # An algorithm that honours these has a `resolve` of its own.
                raise SettingError(key, f"{self.config.algorithm} does not read {key}. Drop it.")
        return self.config

    @cached_property
    def architecture(self) -> Architecture:
        """The layers of the policy. By default, it is an MLP that follows the settings."""
        return Architecture(
            observations=self.environment.observations,
            actions=self.environment.actions,
            hidden=self.settings.hidden,
            activation=self.settings.activation,
            observation_clip=None,
        )

    def initial_parameters(self) -> Vector:
        """Draw a new policy's flat parameters from the run's seed: each layer's weight and bias."""
        rng = generator(self.config.seed, Stream.INITIAL_PARAMETERS)
        return self.architecture.initial_parameters(rng)

    def policy_with(
        self,
        parameters: Vector,
        mean: Vector | None = None,
        scale: Vector | None = None,
        action_std: Vector | None = None,
    ) -> Policy:
        """Make the policy that has `parameters`, and takes `(observation - mean) * scale`."""
        size = self.architecture.observations.size
        return Policy(
            self.architecture,
            np.asarray(parameters, np.float32),
            np.zeros(size, np.float32) if mean is None else np.asarray(mean, np.float32),
            np.ones(size, np.float32) if scale is None else np.asarray(scale, np.float32),
            action_std,
        )

    def memory_needs(self) -> Iterator[MemoryNeed]:
        """List the large things that the driver will hold."""
        return iter(())

    def refuse_oversized(self) -> None:
        """Raise `UsageError` if any of `memory_needs` is more than this machine has."""
        if not self.config.trains_here:
            return
        memory = psutil.virtual_memory().total
        for what, size_bytes, advice in self.memory_needs():
            if size_bytes > memory:
                raise UsageError(
                    f"{what} needs about {size_bytes // 10**9:,} GB, and this machine has "
                    f"{memory // 10**9} GB. {advice}"
                )

    # Workers.

    def start_workers(self, check_stop: Callable[[], None]) -> Workers:
        """Start the pool. Call `check_stop` during any wait: it raises if the run must stop."""
        env, config = self.environment, self.config
        setup = Setup(env.make, self.architecture, env.agents)
        return start_workers(config.workers, config.min_workers, setup, env.name, check_stop)

    @contextmanager
    def connect(self, workers: Workers, check_stop: Callable[[], None]) -> Iterator[None]:
        """Use `workers` for as long as the returned context lasts."""
        tuned = self.config.options.tuned
        self._workers = workers
        self._evaluators = EvaluatorPool(workers, self.env_spec, None, tuned=tuned)
        try:
            yield
        finally:
            if self._own_collector:
                self._own_collector.close()

    def collector(
        self, policy: object, *, envs: int = 16, steps: int = 128, asynchronous: bool = False
    ) -> Collector:
        """Return an `rl.Collector` on the run's workers and environment, which acts with `policy`.

        Call it in each iteration. The first call makes it, and later ones update its policy. It
        has the run's seed, and gets the calls that a callback makes.
        """
        shape = {"envs": envs, "steps": steps, "asynchronous": asynchronous}
        if self._own_collector:
            if shape != self._collector_shape:
                raise UsageError(
                    f"The run's collector has {self._collector_shape}, and cannot change to "
                    f"{shape}. Give the same each time."
                )
            self._own_collector.update(policy)
            return self._own_collector
        self._collector_shape = shape
        options = {**shape, "seed": self.config.seed, "tuned": self.config.options.tuned}
        made = Collector._on(self._workers, self.environment, self.env_spec, **options)
        made._publish(policy, self._steps or 0)  # So that a run that resumes plays new episodes.
        self._own_collector = made
        for call in self._calls:
            self._own_collector._source.call(call)
        return self._own_collector

    @property
    def worker_count(self) -> int:
        """How many workers there are now."""
        return self._workers.count

    def call_environments(self, call: EnvCall) -> None:
        """Make a callback's call in every training environment, now and whenever one is built."""
        if self._own_collector:
            self._own_collector._source.call(call)
        elif self._steps is None:  # The run is resuming, and has yet to make its collector.
            self._calls += (call,)
        else:
            raise UsageError(f"{self.config.algorithm} cannot call into its environments.")

    @property
    def stall_seconds(self) -> float | None:
        """How long an environment may take before it counts as hung. None sets no limit."""
        return None

    @property
    def env_spec(self) -> EnvSpec:
        """How episodes are played. Checkpoints keep this, so that `roving eval` does the same."""
        return self.environment.spec(
            self.settings.episode_steps,
            env_args=self.settings.env_args,
            wrappers=self.settings.wrappers,
            info_keys=self.config.options.info_keys,
        )

    # Training.

    @abstractmethod
    def initial_state(self) -> State:
        """Make the state of a new run."""

    @abstractmethod
    def iterate(
        self, state: State, iteration: int, evaluation: Sequence[EpisodeSpec]
    ) -> Iteration[State]:
        """Make one iteration. It may play the episodes in `evaluation`, or leave them to Roving."""

    @property
    def evaluates_alongside(self) -> bool:
        """Whether an iteration evaluates the policy that it starts with, and not its result."""
        return False

    @abstractmethod
    def policy(self, state: State) -> Policy:
        """Take the policy out of a state."""

    def rating(self, state: State, policy: Policy, iteration: int) -> float | None:
        """The rating that the best policy is chosen by, in place of its mean return, if any."""
        return None

    @property
    def keeps_latest(self) -> bool:
        """Whether no return says which policy is best, so that the latest counts as the best."""
        return False

    def restored(self, policy: Policy) -> Policy:
        """Give a policy from a checkpoint the user's objects, which a checkpoint cannot hold."""
        own = self.architecture.network
        return with_network(policy, own and own.source)

    def evaluate(self, policy: Policy, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        """Play an episode of `policy` for each of `specs`, without exploring."""
        return self._evaluators.play(policy, specs)

    def table(self, rows: Sequence[Mapping[str, Any]]) -> str:
        """Format lines of metrics for `logs/table.log`. By default, there is no such file."""
        return ""

    @abstractmethod
    def to_checkpoint(self, state: State) -> Checkpoint:
        """Name the arrays and facts that resuming needs. The policy is saved beside them."""

    @abstractmethod
    def from_checkpoint(self, checkpoint: Checkpoint) -> State:
        """Rebuild the state from a checkpoint."""


@dataclass(frozen=True)
class RunConfig:
    """Everything about a training run that can be decided, or refused, before it starts."""

    algorithm: str
    """The algorithm's name, as the run records it."""
    algorithm_class: type[Algorithm[Any, Any]]
    environment: Environment
    settings: Any
    """An instance of the algorithm's `Settings`."""
    options: Any
    """An instance of the algorithm's `Options`."""
    budget: Budget
    seed: int
    workers: int
    name: str
    path: Path
    fresh: bool
    trains_here: bool
    """Whether this process trains, and does not only check the run before sending it elsewhere."""
    network: OwnNetwork | None = None
    """The user's own layers, once the algorithm's `resolve` has tried them."""
    warm_start: Any = None
    """The starting point that the algorithm's `resolve` read from `init_from`."""
    min_workers: int | None = None
    """The fewest workers to keep, if the pool is to grow and shrink. `workers` is then the most."""
    functions: Mapping[str, Function] = field(default_factory=dict)
    """The settings that are functions. `settings` has a schedule's first value."""
    given: Sequence[str] = ()
    """The names of the settings and limits that the user gave."""
    continues: Checkpoint | None = None
    """The checkpoint that `resume_from` names, unless the run has one of its own."""
    first_steps: int = 0
    """The steps that the run took over by `resume_from`."""
    policies: Any = None
    """With several agents, what the algorithm's `resolve` found for each of their policies."""

    def build(self) -> Algorithm[Any, Any]:
        """Make the algorithm for this configuration. That starts nothing."""
        kind = self.algorithm_class
        return kind.for_agents(self) if self.environment.agents else kind(self)

    def with_scaled_actions(self) -> Self:
        """Scale the actions as in the policy that the run continues, or else by their bounds."""
        if is_hdf5(self.starts_from or ""):  # The ES starter scaled nothing.
            return self
        environment = replace(self.environment, actions=scaled(self.environment.actions))
        config = replace(self, environment=environment)
        if not (policy := self.earlier_policy()):
            return config
        with suppress(UsageError):  # A run that had other policies is refused later.
            own = policy_for(policy, environment.agent)
            config = config.continuing(own, resumes=not self.starts_from)
        return config

    def continuing(self, policy: Policy, resumes: bool = True) -> Self:
        """Scale the spaces as `policy` has them."""
        return replace(self, environment=self.environment.as_in(policy, resumes=resumes))

    def fitted_to(self, sample: Sample) -> Self:
        """Fit a new run's observation space to a sample, unless it has several agents."""
        before, settings = self.environment, self.settings
        if settings.init_from or self.continues or not settings.normalize or before.agents:
            return self
        environment = before.fitted_to(sample, settings.observation_min_std)
        return self if environment == before else replace(self, environment=environment)

    @property
    def episode_limit(self) -> int | None:
        """The shorter of the user's limit on episodes and the environment's."""
        limits = (self.settings.episode_steps, self.environment.time_limit)
        return min(filter(None, limits), default=None)

    @property
    def starts_from(self) -> str | None:
        """`init_from`, unless the run resumes: then it is not needed, and may be gone."""
        return None if checkpoint_paths(self.path) and not self.fresh else self.settings.init_from

    @property
    def is_raw(self) -> bool:
        """Whether the user, and not only a preset, has set `normalize=false`."""
        return "normalize" in self.given and not self.settings.normalize

    def record(self) -> Record:
        """Describe the run for `run.json`."""
        functions = self.functions.items()
        return record_of(
            self.environment.source_code + "".join(source_code(f.call) for _, f in functions),
            *self.algorithm_class.packages,
            *(("pettingzoo", "mpe2") if self.environment.agents else ()),
            name=self.name,
            algorithm=self.algorithm,
            environment=self.environment.name,
            seed=self.seed,
            settings=msgspec.to_builtins(self.settings) | {key: f.label for key, f in functions},
            budget=msgspec.to_builtins(self.budget),
            given=list(self.given),
            first_steps=self.first_steps,
            structural=list(self.algorithm_class.structural),
        )

    def earlier_policy(self) -> Policy | None:
        """The policy that the run resumes, continues or starts from, if there is one."""
        # A policy that cannot be read is reported when the run comes to need it.
        if self.continues:
            return latest_in(self.continues).policy
        if self.starts_from:
            with suppress(RovingError):
                spaces = self.environment.observations, self.environment.actions
                return load_start(self.starts_from, *spaces, self.environment.agent, self.is_raw)
        for path in [] if self.fresh else sorted(checkpoint_paths(self.path), reverse=True):
            with suppress(RovingError):
                return latest_in(read_checkpoint(path)).policy
        return None
