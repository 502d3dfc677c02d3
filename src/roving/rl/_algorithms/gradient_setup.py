"""What is settled about a gradient algorithm before it runs: settings, presets, layers and sizes.

None of it needs JAX or a worker, so a machine that only submits a run can refuse a wrong one.
`gradient.py` has what happens once it runs.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from msgspec import Meta, structs

from roving import UsageError
from roving.rl._algorithms import warm_start
from roving.rl._collect.rollout import RolloutSpec
from roving.rl._collect.workers import worker_count
from roving.rl._envs.environment import Environment
from roving.rl._extra import is_atari, require_extra
from roving.rl._math.arrays import Vector
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.flat import packed
from roving.rl._policy.layers import Architecture, Convolution
from roving.rl._policy.model import LOG_STD, Model
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import images_in, seen
from roving.rl._policy_files import load_start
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
from roving.rl._training.algorithm import Algorithm, MemoryNeed, RunConfig
from roving.settings import SettingError, parse, refuse_idle

# The optimizer, a gradient, the last state and a checkpoint.
_BYTES_A_PARAMETER = 48


class GradientSettings(AlgorithmSettings, frozen=True, kw_only=True):
    """The settings that every gradient algorithm has. Subclass it to add your own."""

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
    """CHANNELSxKERNELxSTRIDE for each convolution of each image, whose smaller end is its channels.
    With the preset, a uint8 Box of 2 or 3 dimensions gets 32x8x4,64x4x2,64x3x1 and hidden=512, or
    below 36 pixels a side 16x3x1 and hidden=128, with relu, share_layers and entropy_weight=0.01.
    If there is no uint8 image, this applies to each Box of 2 or 3 dimensions."""
    network: str | None = None
    """Your own first layers in place of cnn, as module:name."""


class GradientOptions(RunOptions, frozen=True, kw_only=True):
    stall_seconds: Annotated[float, Meta(gt=0, le=1e8)] = 600.0
    """A worker that takes longer than this over a rollout is replaced. An evaluation's episode that
    takes as long ends the run."""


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


S = TypeVar("S", bound=GradientSettings)
State = TypeVar("State")


class GradientSetup(Algorithm[S, State]):
    """The half of `GradientAlgorithm` that follows from the settings and the environment."""

    Settings: ClassVar[type[GradientSettings]] = GradientSettings
    Options = GradientOptions
    packages: ClassVar[tuple[str, ...]] = ("jax", "optax")
    adjustable: ClassVar[tuple[str, ...]] = ("learning_rate",)
    structural: ClassVar[tuple[str, ...]] = (*Algorithm.structural, "cnn", "network")

    # What an algorithm defines.

    @classmethod
    @abstractmethod
    def rollout_spec(cls, settings: S) -> RolloutSpec:
        """Describe the rollouts to collect: their shape, who waits for whom, and how to explore."""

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

    # Before the run starts.

    @classmethod
    def choose_workers(cls, asked: object, settings: S) -> int:
        if (spec := cls.rollout_spec(settings)).is_synchronous:
            return worker_count(asked, spec.envs, "environments", "envs")
        return super().choose_workers(asked, settings)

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
        agents = environment.agents
        views = map(environment.seen_by, range(len(agents.names))) if agents else [environment]
        # Several agents' policies have the same layers, which must fit the smallest images.
        if side := min((side for side in map(_image_side, views) if side >= 3), default=0):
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
            env = self.environment
            policy = load_start(path, env.observations, env.actions, env.agent)
            self._check_warm_start(path, policy)
        except UsageError as error:
            raise SettingError("init_from", str(error)) from None
        return policy

    def _check_warm_start(self, path: str, policy: Policy) -> None:
        """Refuse a policy that does not fit, and warn of one that will act differently."""
        ours, theirs, where = self.architecture, policy.architecture, f"The policy in {path}"
        warm_start.refuse_other_layers(policy, ours, where)
        if ours.network and ours.network.differs_from(theirs.network):
            warm_start.warn_of_change(path, "network to the one that it had, as it was then")
        warm_start.refuse_other_activation(path, theirs.activation, ours)
        if self.environment.is_image:
            if not self.settings.normalize:
                raise UsageError(f"{where} divides its pixels by 255. Set normalize=true.")
        elif (size := policy.observation_mean.size) != ours.observations.size:
            # Convolutions, or the user's own layers, may fit observations of several sizes.
            raise UsageError(
                f"{where} normalises {size} numbers, and this run observes "
                f"{ours.observations.size}. Use the environment that it was trained with."
            )
        warm_start.warn_of_clip(path, theirs.observation_clip, ours.observation_clip)
        if self.tracks_observations:
            moments = warm_start.as_moments(policy.observation_mean, 1 / policy.observation_scale)
            warm_start.warn_of_min_std(path, moments, self.settings.observation_min_std)


def constrain(settings: S, given: Given, key: str, nearest: int, rule: str) -> S:
    """Move a default to the `nearest` value that keeps a rule, or refuse what the user gave."""
    if key in given and getattr(settings, key) != nearest:
        message = f"{key} cannot be {getattr(settings, key)}: it must be {rule}. Try {nearest}."
        raise SettingError(key, message)
    return structs.replace(settings, **{key: nearest})


def _image_side(environment: Environment) -> int:
    """The shorter side of the largest image in the observations, or 0 if they have none."""
    space = environment.observations
    shapes = [image.shape for image, _ in images_in(space)]
    if environment.pixels and not shapes:
        shapes = [getattr(seen(space), "shape", ())]
    return max((sorted(shape)[-2] for shape in shapes if len(shape) in (2, 3)), default=0)


def _convolution(text: str) -> Convolution:
    if not (sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)):
        raise SettingError(
            "cnn", f"cnn cannot have {text!r}. Give CHANNELSxKERNELxSTRIDE, as in 32x8x4,64x4x2."
        )
    return Convolution(*map(int, sizes.groups()))
