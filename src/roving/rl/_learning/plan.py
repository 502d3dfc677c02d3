"""The plan of a run of `ppo`, `impala`, `appo` or `apex`. It can be made without importing JAX."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import roving
from roving._errors import UsageError, require_extra
from roving.rl._collect import actor
from roving.rl._collect.collectors import Lockstep, Streaming
from roving.rl._collect.evaluator_pool import Setup, start_workers
from roving.rl._collect.rollout import Experience
from roving.rl._collect.workers import Workers, worker_count
from roving.rl._envs.environment import Environment
from roving.rl._extra import is_atari
from roving.rl._learning import presets
from roving.rl._learning.settings import (
    LEARNERS,
    ApexSettings,
    LearnerSettings,
    LearningRunOptions,
    PpoSettings,
)
from roving.rl._learning.settling import settle
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator
from roving.rl._parsing import SettingError, parse
from roving.rl._policy.files import load_saved
from roving.rl._policy.layers import Convolution, DeepArchitecture, Shapes
from roving.rl._policy.model import LOG_STD, Model
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.policy import AnyArchitecture, Policy
from roving.rl._policy.spaces import BoxObservations, Vector
from roving.rl._settings import Count, Preset
from roving.rl._training.plan import Given, MemoryNeed, Plan
from roving.rl._training.warm_start import as_moments, warn_of_clip, warn_of_min_std

if TYPE_CHECKING:
    from roving.rl._learning.learner import Learner

# The optimizer, a gradient, the last state and a checkpoint.
_BYTES_A_PARAMETER = 48


@dataclass(frozen=True)
class LearningPlan(Plan):
    ALGORITHMS = LEARNERS
    RUN_OPTIONS = LearningRunOptions
    PACKAGES = ("jax", "optax")

    settings: LearnerSettings
    run_options: LearningRunOptions
    network: OwnNetwork | None = None
    warm_start: Policy | None = None

    @classmethod
    def with_usual_environment(cls, env: object, given: Given) -> Given:
        if not is_atari(env):
            return given
        usual = {**presets.ATARI_ENVIRONMENT, **given}
        if "wrappers" not in given:  # The usual ones skip frames themselves.
            asked = parse("env_args", given.get("env_args"), dict[str, Any])
            usual["env_args"] = {"frameskip": 1, **asked}
        return usual

    @classmethod
    def preset(cls, algorithm: str, environment: Environment) -> Preset:
        return presets.preset_for(algorithm, environment)

    @classmethod
    def adapted(cls, preset: Given, asked: LearnerSettings, given: Given) -> Given:
        # The user's own layers take the place of the preset's convolutions.
        return {**preset, "cnn": ()} if asked.network else preset

    @classmethod
    def worker_count(cls, asked: object, settings: LearnerSettings) -> int:
        if isinstance(settings, PpoSettings):
            return worker_count(asked, settings.envs, "environments", "envs")
        return int(parse("workers", asked, Count | None) or roving.cpu_count())

    def settled(self, given: Given, preset: Given) -> Self:
        require_extra("learn", "jax", "optax")
        plan = replace(self, settings=settle(self.settings, self.environment, given))
        if plan.settings.network:
            space = self.environment.observations
            takes = space.shape or (1,) if isinstance(space, BoxObservations) else (space.size,)
            try:
                plan = replace(plan, network=OwnNetwork.of(given["network"], takes))
            except UsageError as error:
                raise SettingError("network", str(error)) from error.__cause__
        plan._refuse_misfit()
        return replace(plan, warm_start=plan._warm_start())

    def start_workers(self, check_stop: Callable[[], None]) -> Workers:
        env, tuned = self.environment, self.run_options.tuned
        script = actor.Script(
            env.make, self.model, self.settings.rollouts, self.rules, self.seed, env.pixels, tuned
        )
        setup, prepare = Setup(env.make, self.architecture), partial(actor.prepare, script)
        return start_workers(self.workers, setup, env.name, check_stop, prepare)

    @contextmanager
    def start(self, workers: Workers, check_stop: Callable[[], None]) -> Iterator["Learner[Any]"]:
        kind = Lockstep if isinstance(self.settings, PpoSettings) else Streaming
        with closing(kind(self, workers, check_stop)) as actors:
            yield self.learner(actors)

    def learner(self, experience: Experience) -> "Learner[Any]":
        from roving.rl._learning.apex import Apex
        from roving.rl._learning.impala import Appo, Impala
        from roving.rl._learning.ppo import Ppo

        kinds: dict[str, Any] = {"ppo": Ppo, "impala": Impala, "appo": Appo, "apex": Apex}
        learner: Learner[Any] = kinds[self.algorithm](self, experience)
        return learner

    @cached_property
    def model(self) -> Model:
        settings = self.settings
        architecture = DeepArchitecture(
            observations=self.environment.observations,
            actions=self.environment.actions,
            hidden=settings.hidden,
            activation=settings.activation,
            observation_clip=settings.observation_clip if self.tracks_observations else None,
            convolutions=tuple(map(_convolution, settings.cnn)),
            lstm=getattr(settings, "lstm", None),
            network=self.network,
        )
        return Model(architecture, shares_layers=getattr(settings, "share_layers", True))

    @property
    def architecture(self) -> AnyArchitecture:
        return self.model.architecture.simplified()

    @property
    def tracks_observations(self) -> bool:
        """Pictures are only divided by 255."""
        return self.settings.normalize and not self.environment.is_picture

    @property
    def rows_an_update(self) -> int:
        return getattr(self.settings, "batch_steps", math.prod(self.settings.rollout_shape))

    def normaliser(self, observations: Moments) -> tuple[Vector, Vector]:
        mean, scale = observations.normaliser(self.settings.observation_min_std)
        is_rescaled = self.environment.is_picture and self.settings.normalize
        return mean, scale / np.float32(255) if is_rescaled else scale

    def starting_point(self) -> tuple[Vector, Moments]:
        rng = generator(self.seed, Stream.INITIAL_PARAMETERS)
        parameters = self.model.initial_parameters(rng, getattr(self.settings, "action_std", 1))
        observations = Moments.empty(self.environment.observations.size)
        if policy := self.warm_start:
            weights = self.model.weights(parameters)
            for name, tensor in policy._architecture.tensors(policy.parameters).items():
                weights[name][...] = tensor  # A bias that it lacks stays at zero.
            if policy._action_std is not None and LOG_STD in weights:
                weights[LOG_STD][...] = np.log(policy._action_std)
            if not self.environment.is_picture:
                observations = as_moments(policy._mean, 1 / policy._scale)
        return parameters, observations

    def refuse_other_layers(self, policy: Policy, where: str) -> None:
        theirs, ours = _shapes(policy._architecture), _shapes(self.architecture)
        if not policy._architecture.bias:
            ours = {name: shape for name, shape in ours.items() if not name.endswith(".bias")}
        for name in {**ours, **theirs}:
            if (was := theirs.get(name, "missing")) != (now := ours.get(name, "missing")):
                raise UsageError(
                    f"{where} has other layers than this run: its {name} is {was}, and this "
                    f"run's is {now}. Give the run the same layers."
                )

    def _refuse_misfit(self) -> None:
        architecture = self.model.architecture
        if architecture.convolutions and min(map(min, architecture.pictures)) < 1:
            height, width, _ = architecture.pictures[0]
            message = f"Pictures of {height}x{width} are too small for cnn. Give smaller kernels."
            raise SettingError("cnn", message)
        self.refuse_oversized()

    def memory_needs(self) -> Iterator[MemoryNeed]:
        settings = self.settings
        yield MemoryNeed(
            f"A model of {self.model.size:,} parameters",
            self.model.size * _BYTES_A_PARAMETER,
            "Give smaller sizes for hidden.",
        )
        row = self.environment.observations.size * (1 if self.environment.pixels else 4) + 40
        yield MemoryNeed("A batch", 8 * row * self.rows_an_update, "Give it fewer steps.")
        if isinstance(settings, ApexSettings):
            yield MemoryNeed("The replay", row * settings.replay_size, "Lower replay_size.")
            drawn = settings.minibatches * settings.minibatch_size
            yield MemoryNeed("An update", 4 * row * drawn, "Lower minibatch_size or replay_ratio.")
        shuffled = getattr(settings, "epochs", 0) * self.rows_an_update
        yield MemoryNeed("An update", 24 * shuffled, "Lower epochs.")

    def _warm_start(self) -> Policy | None:
        if (path := self.starts_from) is None:
            return None
        try:
            policy = load_saved(path).policy
            self.refuse_other_layers(policy, f"The policy in {path}")
        except UsageError as error:
            raise SettingError("init_from", str(error)) from None
        activation = policy._architecture.activation
        if activation != self.settings.activation and (self.settings.hidden or self.settings.cnn):
            message = f"The policy in {path} was trained with {activation}. Set that activation."
            raise SettingError("init_from", message)
        if self.environment.is_picture:
            if not self.settings.normalize:
                message = f"The policy in {path} divides its pixels by 255. Set normalize=true."
                raise SettingError("init_from", message)
        elif (theirs := policy._mean.size) != (ours := self.environment.observations.size):
            # Convolutions, or the user's own layers, may fit observations of several sizes.
            raise SettingError(
                "init_from",
                f"The policy in {path} normalises {theirs} numbers, and this run observes {ours}. "
                "Use the environment that it was trained with.",
            )
        warn_of_clip(
            path, policy._architecture.observation_clip, self.architecture.observation_clip
        )
        if self.tracks_observations:
            moments = as_moments(policy._mean, 1 / policy._scale)
            warn_of_min_std(path, moments, self.settings.observation_min_std)
        return policy


def _shapes(architecture: AnyArchitecture) -> Shapes:
    views = architecture.tensors(np.broadcast_to(np.float32(0), architecture.parameter_count))
    return {name: view.shape for name, view in views.items()}


def _convolution(text: str) -> Convolution:
    if not (sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)):
        raise SettingError(
            "cnn", f"cnn cannot have {text!r}. Give CHANNELSxKERNELxSTRIDE, as in 32x8x4,64x4x2."
        )
    return Convolution(*map(int, sizes.groups()))
