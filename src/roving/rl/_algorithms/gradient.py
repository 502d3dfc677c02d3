"""What the gradient algorithms share: actors on the pool's workers, and a learner in the driver.

The learner sends its parameters to the actors, takes a batch of rollouts, and gives it to the
algorithm's `learn`. This module does all that surrounds that call: it keeps the normaliser,
averages the metrics, and saves the state.
"""

import copy
import logging
import os
import re
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from msgspec import Meta, structs

from roving import RovingError, UsageError
from roving.rl._algorithms import extra_loss, warm_start
from roving.rl._algorithms.jax_model import (
    JaxModel,
    Metrics,
    TrainState,
    UpdateInputs,
    devices,
    jit,
)
from roving.rl._collect import actor
from roving.rl._collect.collectors import AsyncCollector, CollectorConfig, SyncCollector
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.evaluator_pool import Setup, start_workers
from roving.rl._collect.rollout import Parameters, Rollout, RolloutSource, RolloutSpec, side_by_side
from roving.rl._collect.workers import Workers, worker_count
from roving.rl._envs.batch import EnvCall
from roving.rl._envs.environment import Environment
from roving.rl._extra import is_atari, require_extra
from roving.rl._math.arrays import Array, Vector, jax, jnp
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.layers import Architecture, Convolution, Weights
from roving.rl._policy.model import LOG_STD, Model
from roving.rl._policy.normalising import moments_of, normaliser
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import images_in, packed, seen
from roving.rl._policy_files import latest_in, load_start
from roving.rl._settings import (
    DEFAULT_PRESET,
    AlgorithmSettings,
    Count,
    Given,
    Positive,
    Preset,
    RunOptions,
    Share,
    Word,
)
from roving.rl._training.algorithm import Algorithm, Iteration, MemoryNeed, RunConfig
from roving.rl._training.functions import EXTRA_LOSS
from roving.runs import Checkpoint
from roving.settings import SettingError, parse, refuse_idle

notices = logging.getLogger("roving.rl")

_FEWEST_REPORTED_EPISODES = 10
_FINAL_RATE_SHARE = 0.1
# The optimizer, a gradient, the last state and a checkpoint.
_BYTES_A_PARAMETER = 48


class GradientSettings(AlgorithmSettings, frozen=True, kw_only=True):
    gamma: Share = 0.99
    """The discount on each later step's reward."""
    learning_rate: Positive = 3e-4
    """Adam's learning rate."""
    anneal_steps: Count | None = None
    """The learning rate falls in a line to a tenth at this many steps, and stays there."""
    adam_epsilon: Positive = 1e-5
    """What Adam adds to its denominator."""
    max_gradient_norm: Positive = 0.5
    """A longer gradient is shortened to this."""
    reward_clip: Positive | None = None
    """The bound on rewards that are learnt from. Reported returns are not clipped."""
    cnn: tuple[Word, ...] = ()
    """CHANNELSxKERNELxSTRIDE for each convolution, as in 32x8x4,64x4x2."""
    network: str | None = None
    """Your own first layers in place of cnn, as module:name."""


class GradientOptions(RunOptions, frozen=True, kw_only=True):
    stall_seconds: Annotated[float, Meta(gt=0, le=1e8)] = 600.0
    """A worker that takes longer than this over a rollout is replaced."""


# Machado et al., 2018, with the game's own sticky actions.
_ATARI_ENVIRONMENT = {
    "wrappers": ["AtariPreprocessing", {"FrameStackObservation": {"stack_size": 4}}],
    "episode_steps": 27_000,
}
_PIXELS = {"activation": "relu", "share_layers": True, "entropy_weight": 0.01}
_SMALL_IMAGES = {**_PIXELS, "cnn": ("16x3x1",), "hidden": (128,)}
# Mnih et al., 2015.
_LARGE_IMAGES = {**_PIXELS, "cnn": ("32x8x4", "64x4x2", "64x3x1"), "hidden": (512,)}
_LEAST_LARGE_SIDE = 36


def atari_preset(**settings: Any) -> Preset:
    """The preset for all Atari games, which an algorithm lists under the task name "ALE"."""
    return Preset.of(1e7, reward_clip=1, eval_every=100, eval_episodes=4, **settings)


class LearnerState(NamedTuple):
    """All that a gradient algorithm has learnt."""

    train_state: TrainState
    extra: Mapping[str, Any]
    """The algorithm's own trees of arrays, such as a target network. They are saved by name."""
    observations: Moments
    returns: Moments
    """The statistics of discounted returns, for scaling rewards."""
    steps: int
    version: int
    """How many batches have been learnt from."""


S = TypeVar("S", bound=GradientSettings)


class GradientAlgorithm(Algorithm[S, LearnerState]):
    """The base of algorithms that learn from rollouts by gradient descent, in JAX.

    A subclass defines `rollout_spec`, `learn` and `update`. For further settings, set `Settings` to
    a subclass of `GradientAlgorithm.Settings`. The model has a policy head and a value head.
    docs/algorithms.md has a whole example, and lists what `learn` is given and can use.
    """

    Settings: ClassVar[type[GradientSettings]] = GradientSettings
    Options = GradientOptions
    packages: ClassVar[tuple[str, ...]] = ("jax", "optax")
    adjustable: ClassVar[tuple[str, ...]] = ("learning_rate",)
    structural: ClassVar[tuple[str, ...]] = (*Algorithm.structural, "cnn", "network")

    _latest: Parameters | None = None

    # What an algorithm defines.

    @classmethod
    @abstractmethod
    def rollout_spec(cls, settings: S) -> RolloutSpec:
        """Describe the rollouts to collect: their shape, who waits for whom, and how to explore."""

    @abstractmethod
    def learn(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        """Learn from one batch, by calling `jitted_update`.

        Returns the state with a new `train_state` and `extra`, and metrics. An iteration reports
        the mean of each over its batches.
        """

    @abstractmethod
    def update(self, *arguments: Any, **keywords: Any) -> tuple[Any, Metrics]:
        """Compute the gradient steps for one batch. It is a pure function, which JAX compiles."""

    def initial_extra(self, train_state: TrainState) -> Mapping[str, Any]:
        """Make the algorithm's own state, such as a target network or a further `TrainState`."""
        return {}

    @property
    def rollouts_per_batch(self) -> int:
        """How many rollouts `learn` gets at once, side by side."""
        return 1

    @property
    def iteration_steps(self) -> int:
        """An iteration learns from batches until they add up to this many steps."""
        return self.batch_steps

    def resolve_settings(self, given: Given) -> S:
        """Fill in the defaults that follow from other settings, and refuse any that conflict."""
        settings = self.settings
        if settings.cnn and not self.architecture.images:
            raise SettingError(
                "cnn",
                "cnn needs observations in a Box of 2 or 3 dimensions, or such a part of a Dict or "
                f"Tuple, which {self.environment.name} lacks.",
            )
        need = "normalize, and observations that are not pixels", self.tracks_observations
        refuse_idle(settings, given, {"observation_clip": need, "observation_min_std": need})
        if settings.cnn and settings.network:
            raise SettingError("cnn", "network takes the place of cnn. Give only one of them.")
        if "learning_rate" in self.config.functions:
            if "anneal_steps" in given and settings.anneal_steps:
                message = "anneal_steps has no effect on a schedule of learning_rate. Drop one."
                raise SettingError("anneal_steps", message)
            settings = structs.replace(settings, anneal_steps=None)
        return settings

    # For `learn` to use.

    @cached_property
    def jitted_update(self) -> Any:
        """`update`, compiled."""
        return jit(self.pure_update)

    def pure_update(self, *arguments: Any, **keywords: Any) -> tuple[Any, Metrics]:
        """`update`, with the settings that vary taken from the `UpdateInputs` that it is given.

        `update` reads them from `self.settings` like the others, and yet is compiled only once.
        """
        traced = copy.copy(self)
        for each in (*arguments, *keywords.values()):
            if isinstance(each, UpdateInputs):
                traced.settings = structs.replace(self.settings, **each.varying)
        return traced.update(*arguments, **keywords)

    def with_extra_loss(
        self,
        loss: Array,
        metrics: Metrics,
        weights: Weights,
        inputs: UpdateInputs,
        rows: extra_loss.Rows,
    ) -> tuple[Array, Metrics]:
        """Add the user's `extra_loss`, if there is one, to a loss and its metrics."""
        if not (function := self.config.functions.get(EXTRA_LOSS)):
            return loss, metrics
        has_lstm = bool(self.architecture.lstm)
        batch = extra_loss.LossBatch(self.jax_model, weights, inputs, rows, has_lstm)
        return extra_loss.added(function.call, batch, loss, metrics)

    def update_inputs(self, state: LearnerState) -> UpdateInputs:
        """The normaliser, the learning rate and the settings that vary, for the next update."""
        self.adjust(state.steps)
        settings, (_, mean, scale, _) = self.settings, self._parameters(state)
        rate = settings.learning_rate
        if settings.anneal_steps and "learning_rate" not in self.varying:
            rate *= 1 - min(state.steps / settings.anneal_steps, 1) * (1 - _FINAL_RATE_SHARE)
        varying = jax.tree.map(np.float32, {**self.varying})
        varying.pop("learning_rate", None)
        steps = np.float32(state.steps) if EXTRA_LOSS in self.config.functions else None
        return UpdateInputs(mean, scale, np.float32(1), np.float32(rate), varying, steps)

    # An iteration.

    def initial_state(self) -> LearnerState:
        parameters, observations = self.starting_point()
        train_state = self.jax_model.init(parameters)
        extra = self.initial_extra(train_state)
        return LearnerState(train_state, extra, observations, Moments.empty(1), steps=0, version=0)

    def iterate(
        self, state: LearnerState, iteration: int, evaluation: Sequence[EpisodeSpec]
    ) -> Iteration[LearnerState]:
        before = state
        state, episodes, reports = self._learn_batches(state)
        self._collector.publish(self._parameters(state))

        finished = [episode for episode in episodes if not episode.failure]
        self._recent += finished
        return Iteration(
            state,
            steps=state.steps - before.steps,
            episodes=episodes,
            recent=max(finished, list(self._recent), key=len),
            # Unfinished episodes count too, or failures would be all that a short iteration had.
            lost_share=(len(episodes) - len(finished)) / (len(episodes) + self.rollouts.envs),
            metrics={"updates": int(state.train_state.adam.count), **_means(reports)},
        )

    def _learn_batches(
        self, state: LearnerState
    ) -> tuple[LearnerState, list[Episode], list[Metrics]]:
        episodes, reports = list[Episode](), list[Metrics]()
        # Rows are counted, not valid steps, so that an iteration ends even if every step fails.
        for _ in range(0, self.iteration_steps, self.batch_steps):
            self._collector.publish(self._parameters(state))
            depth = self._collector.queue_depth
            rollout = side_by_side([self._collector.take() for _ in range(self.rollouts_per_batch)])
            lag = state.version - rollout.version
            self.adjust(state.steps)
            state, metrics = self.learn(_with_returns_of(rollout, state), rollout)
            state = self._with_steps_of(rollout, state)
            episodes += rollout.episodes
            reports.append({"policy_lag": lag, "queue_depth": depth, **metrics})
        return state, episodes, reports

    def _with_steps_of(self, rollout: Rollout, state: LearnerState) -> LearnerState:
        """Count a rollout's steps after the update, which must normalise as the actors did."""
        observations, valid = state.observations, rollout.steps.valid
        if self.tracks_observations and valid.any():
            rows = rollout.steps.observations[:-1][valid]
            observations = observations.merge(moments_of(self.environment.observations, rows))
        steps = state.steps + int(valid.sum())
        return state._replace(observations=observations, steps=steps, version=state.version + 1)

    def _parameters(self, state: LearnerState) -> Parameters:
        """Copy the part of `state` that actors need from the device, once for each version."""
        if not self._latest or self._latest.version != state.version:
            vector = np.asarray(state.train_state.parameters)
            if not self.model.is_sound(vector):
                raise RovingError(
                    f"Training diverged after {state.steps:,} steps: the parameters are not "
                    "finite. The last good iteration is saved. Start again with a lower "
                    "learning_rate, or with observations and rewards normalised."
                )
            space, min_std = self.environment.observations, self.settings.observation_min_std
            if self.settings.normalize:
                mean, scale = normaliser(space, state.observations, min_std)
            else:
                mean, scale = state.observations.normaliser(min_std)
            if self.environment.is_image and self.settings.normalize:
                scale = scale / np.float32(255)
            self._latest = Parameters(vector, mean, scale, state.version)
        return self._latest

    def policy(self, state: LearnerState) -> Policy:
        return self.model.policy(*self._parameters(state)[:3])

    def evaluate(self, policy: Policy, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        return self._collector.play(policy, specs)

    def to_checkpoint(self, state: LearnerState) -> Checkpoint:
        parameters, adam = state.train_state
        tensors = {
            "learner.parameters": parameters[self.model.architecture.parameter_count :],
            "optimizer.mean": adam.mu,
            "optimizer.square": adam.nu,
            **{_tensor_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state.extra)},
            **state.observations.tensors("observations"),
            **state.returns.tensors("returns"),
        }
        facts = {
            "updates": int(adam.count),
            "version": state.version,
            "observed": state.observations.samples,
            "rewarded": state.returns.samples,
        }
        return Checkpoint(jax.device_get(tensors), facts)

    def from_checkpoint(self, checkpoint: Checkpoint) -> LearnerState:
        tensors, facts, policy = checkpoint.tensors, checkpoint.facts, latest_in(checkpoint).policy
        where = f"The checkpoint in {self.config.path}"
        warm_start.refuse_other_layers(policy, self.architecture, where)
        new = self.jax_model.init(
            np.concatenate([policy.parameters, tensors["learner.parameters"]])
        )
        moments = tensors["optimizer.mean"], tensors["optimizer.square"]
        adam = type(new.adam)(jnp.int32(facts["updates"]), *map(jnp.asarray, moments))
        train_state = new._replace(adam=adam)
        # What the checkpoint lacks keeps its initial value.
        extra = jax.tree.map_with_path(
            lambda path, initial: tensors.get(_tensor_name(path), initial),
            self.initial_extra(train_state),
        )
        return LearnerState(
            train_state,
            extra,
            Moments.from_tensors(facts["observed"], tensors, "observations"),
            Moments.from_tensors(facts["rewarded"], tensors, "returns"),
            facts["steps"],
            facts["version"],
        )

    # The model, and the shape of a batch.

    @cached_property
    def model(self) -> Model:
        """The layout of the parameters. By default, both heads read the same layers."""
        settings = self.settings
        architecture = Architecture(
            observations=self.environment.observations,
            actions=self.environment.actions,
            hidden=settings.hidden,
            activation=settings.activation,
            observation_clip=settings.observation_clip if self.tracks_observations else None,
            convolutions=tuple(map(_convolution, settings.cnn)),
            network=self.config.network,
        )
        return Model(architecture, shares_layers=True)

    @cached_property
    def architecture(self) -> Architecture:
        return self.model.architecture

    @property
    def tracks_observations(self) -> bool:
        """Whether observations are normalised by running statistics. Images are only rescaled."""
        return self.settings.normalize and not self.environment.is_image

    @cached_property
    def rollouts(self) -> RolloutSpec:
        """The `rollout_spec` of this run's settings."""
        return self.rollout_spec(self.settings)

    @property
    def batch_steps(self) -> int:
        """The steps that `learn` gets at once."""
        return self.rollouts_per_batch * self.rollouts.steps * self.rollouts.envs

    @property
    def step_bytes(self) -> int:
        """About how much memory one step takes."""
        space, dtype = self.environment.observations, "u1" if self.environment.pixels else "f4"
        return int(packed(space, np.zeros(space.size, dtype)).nbytes) + 40

    @property
    def initial_action_std(self) -> float | None:
        """Where the deviation of `Box` actions starts, in their units. None takes their scale."""
        return None

    def starting_point(self) -> tuple[Vector, Moments]:
        """The first parameters and statistics of observations: new ones, or `init_from`'s."""
        rng = generator(self.config.seed, Stream.INITIAL_PARAMETERS)
        parameters = self.model.initial_parameters(rng, self.initial_action_std)
        observations = Moments.empty(self.environment.observations.size)
        if policy := self.config.warm_start:
            weights = self.model.weights(parameters)
            for name, tensor in policy.architecture.tensors(policy.parameters).items():
                weights[name][...] = tensor  # A bias that it lacks stays at zero.
            if policy.action_std is not None and LOG_STD in weights:
                weights[LOG_STD][...] = np.log(policy.action_std)
            if not self.environment.is_image:
                observations = warm_start.as_moments(
                    policy.observation_mean, 1 / policy.observation_scale
                )
        return parameters, observations

    # Workers.

    @classmethod
    def choose_workers(cls, asked: object, settings: S) -> int:
        if (spec := cls.rollout_spec(settings)).is_synchronous:
            return worker_count(asked, spec.envs, "environments", "envs")
        return super().choose_workers(asked, settings)

    def start_workers(self, check_stop: Callable[[], None]) -> Workers:
        env, config = self.environment, self.config
        actor_config = actor.ActorConfig(
            env.make,
            self.model,
            self.rollouts,
            self.env_spec,
            config.seed,
            env.pixels,
            config.options.tuned,
        )
        setup, prepare = Setup(env.make, self.architecture), partial(actor.prepare, actor_config)
        return start_workers(
            config.workers, config.min_workers, setup, env.name, check_stop, prepare
        )

    @contextmanager
    def connect(self, workers: Workers, check_stop: Callable[[], None]) -> Iterator[None]:
        options = self.config.options
        config = CollectorConfig(self.rollouts, self.env_spec, options.tuned, options.stall_seconds)
        kind = SyncCollector if self.rollouts.is_synchronous else AsyncCollector
        with closing(kind(config, workers, check_stop)) as collector:
            self.attach(collector)
            yield

    def attach(self, collector: RolloutSource) -> None:
        """Take rollouts from `collector` from now on. JAX is first imported here."""
        settings = self.settings
        self.jax_model = JaxModel(self.model, settings.max_gradient_norm, settings.adam_epsilon)
        self._collector = collector
        self._recent: deque[Episode] = deque(maxlen=_FEWEST_REPORTED_EPISODES)
        if (own := devices())[0].platform != "cpu":
            notices.info(f"The learner is on {len(own)} x {own[0].device_kind}.")
        elif os.path.exists("/dev/nvidiactl") and "JAX_PLATFORMS" not in os.environ:
            notices.info("The learner is on the CPU. To use the GPU, install `jax[cuda12]`.")

    @property
    def worker_count(self) -> int:
        return self._collector.workers

    def call_environments(self, call: EnvCall) -> None:
        if not isinstance(self._collector, SyncCollector | AsyncCollector):
            return super().call_environments(call)
        return self._collector.call(call)

    @property
    def stall_seconds(self) -> float:
        return float(self.config.options.stall_seconds)

    # Before the run starts.

    @classmethod
    def with_environment_defaults(cls, env: object, given: Given) -> Given:
        if not is_atari(env):
            return given
        usual = {**_ATARI_ENVIRONMENT, **given}
        if "wrappers" not in given:  # The usual ones skip frames themselves.
            asked = parse("env_args", given.get("env_args"), dict[str, Any])
            usual["env_args"] = {"frameskip": 1, **asked}
        return usual

    @classmethod
    def preset_for(cls, environment: Environment) -> Preset:
        """The task's own preset, on top of the layers that suit its observations."""
        task = "ALE" if is_atari(environment.name) else environment.task
        steps, settings = cls.presets.get(task or "", DEFAULT_PRESET)
        space = environment.observations
        shapes = [image.shape for image, _ in images_in(space)]
        if environment.pixels and not shapes:
            shapes = [getattr(seen(space), "shape", ())]
        side = max((sorted(shape)[-2] for shape in shapes if len(shape) in (2, 3)), default=0)
        if side >= 3:
            layers = _LARGE_IMAGES if side >= _LEAST_LARGE_SIDE else _SMALL_IMAGES
            settings = layers | settings
        return Preset(steps, settings)

    @classmethod
    def adapt_preset(cls, preset: Given, asked: S, given: Given) -> Given:
        # The user's own layers take the place of the preset's convolutions.
        return {**preset, "cnn": ()} if asked.network else preset

    def resolve(self, given: Given, preset: Given) -> RunConfig:
        require_extra("learn", "jax", "optax")
        config = replace(self.config, settings=self.resolve_settings(given))
        if self.settings.network:
            network = given.get("network", self.settings.network)
            seeing = self.environment.observations, self.environment.is_image
            try:
                config = replace(config, network=OwnNetwork.of(network, *seeing))
            except UsageError as error:
                raise SettingError("network", str(error)) from error.__cause__
        resolved = type(self)(config)
        resolved._refuse_misfit()
        return replace(config, warm_start=resolved._read_warm_start())

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield MemoryNeed(
            f"A model of {self.model.size:,} parameters",
            self.model.size * _BYTES_A_PARAMETER,
            "Give smaller sizes for hidden.",
        )
        yield MemoryNeed("A batch", 8 * self.step_bytes * self.batch_steps, "Give it fewer steps.")

    def _refuse_misfit(self) -> None:
        for image in self.architecture.images:
            if not image.fits:
                height, width, _ = image.shapes[0]
                message = f"Images of {height}x{width} are too small for cnn. Give smaller kernels."
                raise SettingError("cnn", message)
        self.refuse_oversized()

    def _read_warm_start(self) -> Policy | None:
        if (path := self.config.starts_from) is None:
            return None
        try:
            policy = load_start(path, self.environment.observations, self.environment.actions)
            warm_start.refuse_other_layers(policy, self.architecture, f"The policy in {path}")
        except UsageError as error:
            raise SettingError("init_from", str(error)) from None
        activation = policy.architecture.activation
        if activation != self.settings.activation and (self.settings.hidden or self.settings.cnn):
            message = f"The policy in {path} was trained with {activation}. Set that activation."
            raise SettingError("init_from", message)
        if self.environment.is_image:
            if not self.settings.normalize:
                message = f"The policy in {path} divides its pixels by 255. Set normalize=true."
                raise SettingError("init_from", message)
        elif (theirs := policy.observation_mean.size) != (
            ours := self.environment.observations.size
        ):
            # Convolutions, or the user's own layers, may fit observations of several sizes.
            raise SettingError(
                "init_from",
                f"The policy in {path} normalises {theirs} numbers, and this run observes {ours}. "
                "Use the environment that it was trained with.",
            )
        warm_start.warn_of_clip(
            path, policy.architecture.observation_clip, self.architecture.observation_clip
        )
        if self.tracks_observations:
            moments = warm_start.as_moments(policy.observation_mean, 1 / policy.observation_scale)
            warm_start.warn_of_min_std(path, moments, self.settings.observation_min_std)
        return policy


def constrain(settings: S, given: Given, key: str, nearest: int, rule: str) -> S:
    """Move a default to the `nearest` value that keeps a rule, or refuse what the user gave."""
    if key in given and getattr(settings, key) != nearest:
        message = f"{key} cannot be {getattr(settings, key)}: it must be {rule}. Try {nearest}."
        raise SettingError(key, message)
    return structs.replace(settings, **{key: nearest})


def _with_returns_of(rollout: Rollout, state: LearnerState) -> LearnerState:
    sums = rollout.discounted[rollout.steps.valid]
    if not sums.size:
        return state
    return state._replace(returns=state.returns.merge(Moments.of(sums[:, None])))


def _tensor_name(path: Any) -> str:
    return f"learner.{jax.tree_util.keystr(path, simple=True, separator='.')}"


def _means(reports: list[Metrics]) -> dict[str, Any]:
    values: dict[str, list[float]] = {}
    for metrics in reports:
        for name, value in metrics.items():
            values.setdefault(name, []).append(float(value))
    means = {name: sum(each) / len(each) for name, each in values.items()}
    # JSON has no infinity.
    return {name: mean if np.isfinite(mean) else None for name, mean in means.items()}


def _convolution(text: str) -> Convolution:
    if not (sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)):
        raise SettingError(
            "cnn", f"cnn cannot have {text!r}. Give CHANNELSxKERNELxSTRIDE, as in 32x8x4,64x4x2."
        )
    return Convolution(*map(int, sizes.groups()))
