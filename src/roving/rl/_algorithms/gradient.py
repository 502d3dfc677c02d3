"""What the gradient algorithms share: actors on the pool's workers, and a learner in the driver.

The learner sends its parameters to the actors, takes a batch of rollouts, and gives it to the
algorithm's `learn`. This module does all that surrounds that call: it makes the model,
keeps the normaliser, and saves the state.

Nothing that comes before the run starts needs JAX or a worker, so a machine that only submits a run
can refuse a wrong one.
"""

import copy
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from msgspec import Meta, structs

from roving import RovingError
from roving.rl._algorithms import extra_loss, presets, warm_start
from roving.rl._algorithms.actor_learner import ActorLearner, mean_metrics
from roving.rl._algorithms.jax_model import JaxModel, Metrics, TrainState, UpdateInputs, jit
from roving.rl._collect.actor_host import ActorConfig
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.rollout import Parameters, Rollout, RolloutSpec, side_by_side
from roving.rl._collect.workers import worker_count
from roving.rl._envs.environment import Environment
from roving.rl._extra import is_atari, require_extra
from roving.rl._math.arrays import Array, Vector, jax, jnp
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.flat import packed
from roving.rl._policy.layers import Architecture, Convolution, Weights
from roving.rl._policy.model import LOG_STD, VALUE, Model
from roving.rl._policy.normalising import moments_of, normaliser, tame_moments_of
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.policy import Policy
from roving.rl._policy_files import latest_in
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
    about_setting,
)
from roving.rl._training.algorithm import Algorithm, Iteration, MemoryNeed, RunConfig
from roving.rl._training.functions import EXTRA_LOSS
from roving.runs import Checkpoint
from roving.settings import SettingError, parse, refuse_idle

_FINAL_RATE_SHARE = 0.1
# The optimizer, a gradient, the last state and a checkpoint.
_BYTES_A_PARAMETER = 48


class GradientSettings(AlgorithmSettings, frozen=True, kw_only=True):
    """The settings that every gradient algorithm has. Subclass it to add your own."""

    gamma: Share = 0.99
    """The discount on each later step's reward."""
    learning_rate: Positive = 3e-4
    """Adam's learning rate."""
    anneal_steps: Count | None = None
    """The learning rate falls linearly to a tenth at this many steps, and stays there."""
    adam_epsilon: Positive = 1e-5
    """What Adam adds to its denominator."""
    max_gradient_norm: Positive = 0.5
    """A longer gradient is shortened to this."""
    reward_clip: Positive | None = None
    """The bound on rewards that are learnt from. Reported returns are not clipped."""
    cnn: tuple[Word, ...] = ()
    """The convolutions for each image, each as CHANNELSxKERNELxSTRIDE.
    An image is a uint8 Box of 2 or 3 dimensions, or if there is none, any Box of that shape. The
    smaller of its first and last axes holds its channels. For a uint8 image, the preset gives
    32x8x4,64x4x2,64x3x1 and hidden=512, or 16x3x1 and hidden=128 if a side is under 36 pixels. It
    also sets activation=relu, share_layers=true and entropy_weight=0.01."""
    network: str | None = None
    """Your own first layers in place of cnn, as module:name."""


class GradientOptions(RunOptions, frozen=True, kw_only=True):
    stall_seconds: Annotated[float, Meta(gt=0, le=1e8)] = 600.0
    """A worker that takes longer than this over a rollout is replaced. An evaluation's episode that
    takes as long ends the run."""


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


class GradientAlgorithm(ActorLearner[S, LearnerState]):
    """The base of algorithms that learn from rollouts by gradient descent, in JAX.

    A subclass defines `rollout_spec`, `learn` and `update`. For further settings, set `Settings` to
    a subclass of `rl.GradientSettings`. The model has a policy head and a value head.

    Actors wait for the learner, so that a seed repeats, unless the `RolloutSpec` has a
    `queue_size`. Its `exploration` runs in the workers. Inside `update`, use an `adjustable`
    setting only in arithmetic, since JAX traces it.
    """

    Settings: ClassVar[type[GradientSettings]] = GradientSettings
    Options = GradientOptions
    packages: ClassVar[tuple[str, ...]] = ("jax", "optax")
    adjustable: ClassVar[tuple[str, ...]] = ("learning_rate",)
    structural: ClassVar[tuple[str, ...]] = (*Algorithm.structural, "cnn", "network")

    _latest: Parameters | None = None
    _has_clients = False
    """Whether the steps come from a server's clients, any one of which may send a wild number."""

    # What an algorithm defines.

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
        """An iteration learns from batches until they add up to this many steps.

        By default that is the setting of the same name, or else one batch.
        """
        return getattr(self.settings, "iteration_steps", None) or self.batch_steps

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
    def jax_model(self) -> JaxModel:
        """The model as pure functions, for `update`.

        `weights(parameters)` names the arrays, and `heads(weights, inputs, observations)` gives the
        outputs and the values. `log_probs(weights, outputs, actions)` and `entropies(weights,
        outputs)` describe the outputs' distribution. `gradient_step(train_state, inputs, loss)`
        takes one step of Adam down a function of the weights that returns a scalar and metrics.
        """
        return JaxModel(self.model, self.settings.max_gradient_norm, self.settings.adam_epsilon)

    @cached_property
    def jitted_update(self) -> Any:
        """`update`, compiled."""
        # The partial is new to JAX, which would otherwise use an earlier trace of the method.
        return jit(partial(self.pure_update), rows=self._dense_rows, parameters=self.model.size)

    @property
    def _dense_rows(self) -> int:
        """The rows in a gradient step, or 0 unless the model is an MLP."""
        rows = getattr(self.settings, "minibatch_size", None) or self.batch_steps
        return rows if self.architecture.is_mlp else 0

    def pure_update(self, *arguments: Any, **keywords: Any) -> tuple[Any, Metrics]:
        """`update`, with the settings that vary taken from the `UpdateInputs` that it is given.

        `update` reads them from `self.settings` like the others, and yet is compiled only once.
        """
        traced = copy.copy(self)
        traced._loss_forms = self._loss_forms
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
        if own := self.architecture.network:
            # A penalty on all weights must not move the frozen ones.
            names = [key for key in weights if key.removeprefix(f"{VALUE}.") in own.frozen]
            weights = {**weights, **{key: jax.lax.stop_gradient(weights[key]) for key in names}}

        def added(loss: Array, metrics: Metrics, *parts: Any) -> tuple[Array, Metrics]:
            weights, inputs, rows = parts
            batch = extra_loss.LossBatch(self.jax_model, weights, inputs, rows, self.outputs_of)
            return extra_loss.added(function.call, batch, loss, metrics)

        shapes = jax.eval_shape(lambda: (loss, {}, weights, inputs, rows))
        self._loss_forms[:] = [partial(extra_loss.traced_form, added, shapes)]
        total, reported = extra_loss.with_copies(added, loss, metrics, weights, inputs, rows)
        return total, reported

    @cached_property
    def _loss_forms(self) -> list[Callable[[], object]]:
        """A function that traces `extra_loss` again, once an update has traced it."""
        return []

    @contextmanager
    def following_variables(self) -> Iterator[None]:
        before = [form() for form in self._loss_forms]
        yield
        if before != [form() for form in self._loss_forms]:
            self._forget_compiled()

    def _forget_compiled(self) -> None:
        vars(self).pop("jitted_update", None)

    def outputs_of(self, weights: Weights, inputs: UpdateInputs, observations: Array) -> Array:
        """The outputs for rows of raw observations, in the form that `extra_loss` is given."""
        return extra_loss.outputs_of(self.jax_model, weights, inputs, observations)

    def update_inputs(self, state: LearnerState) -> UpdateInputs:
        """The normaliser, the learning rate and the settings that vary, for the next update."""
        self.adjust(state.steps)
        settings, (_, mean, scale, _) = self.settings, self._parameters(state)
        rate = settings.learning_rate
        if settings.anneal_steps and "learning_rate" not in self.varying:
            rate *= 1 - min(state.steps / settings.anneal_steps, 1) * (1 - _FINAL_RATE_SHARE)
        varying = jax.tree.map(np.float32, {**self.varying})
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
        moved, episodes, reports = self._learn_batches(state)
        self._collector.publish(self._parameters(moved))
        metrics = {"updates": int(moved.train_state.adam.count), **mean_metrics(reports)}
        steps = moved.steps - state.steps
        return self._finished(moved, steps, episodes, self.rollouts.envs, metrics)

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
            state, metrics = self.learn_batch(state, rollout)
            episodes += rollout.episodes
            reports.append({"policy_lag": lag, "queue_depth": depth, **metrics})
        return state, episodes, reports

    def learn_batch(self, state: LearnerState, rollout: Rollout) -> tuple[LearnerState, Metrics]:
        """Call `learn`, and keep the schedules, the statistics and the counts up to date."""
        self.adjust(state.steps)
        if (sums := rollout.discounted[rollout.steps.valid]).size:
            state = state._replace(returns=state.returns.merge(Moments.of(sums[:, None])))
        state, metrics = self.learn(state, rollout)
        return self._with_steps_of(rollout, state), metrics

    def _with_steps_of(self, rollout: Rollout, state: LearnerState) -> LearnerState:
        """Count a rollout's steps after the update, which must normalise as the actors did."""
        observations, valid = state.observations, rollout.steps.valid
        if self.tracks_observations and valid.any():
            space, grid = self.environment.observations, rollout.steps.observations[:-1]
            rows = grid.reshape(valid.size, -1).compress(valid.ravel(), axis=0)
            # With no clip, only the statistics keep such a number small for the network.
            if self._has_clients and self.settings.observation_clip:
                observations = observations.merge(tame_moments_of(space, rows, observations))
            else:
                observations = observations.merge(moments_of(space, rows))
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

    @property
    def _actors(self) -> ActorConfig:
        env, seed, tuned = self.environment, self.config.seed, self.config.options.tuned
        shape = self.model, self.rollouts, self.env_spec
        return ActorConfig(env.make, *shape, seed, env.pixels, tuned)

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

    def starting_point(self) -> tuple[Vector, Moments]:
        """The first parameters and statistics of observations: new ones, or `init_from`'s."""
        rng = generator(self.config.seed, Stream.INITIAL_PARAMETERS)
        parameters = self.model.initial_parameters(rng, getattr(self.settings, "action_std", None))
        observations = Moments.empty(self.environment.observations.size)
        if policy := self.config.warm_start:
            weights = self.model.weights(parameters)
            for name, tensor in policy.architecture.tensors(policy.parameters).items():
                weights[name][...] = tensor  # A bias that it lacks stays at zero.
            if policy.action_std is not None and LOG_STD in weights:
                weights[LOG_STD][...] = np.log(policy.action_std)
            if not self.environment.is_image:
                observations = warm_start.moments_in(policy)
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
        usual = {**presets.ATARI_ENVIRONMENT, **given}
        if "wrappers" not in given:  # The usual ones skip frames themselves.
            asked = parse("env_args", given.get("env_args"), dict[str, Any])
            usual["env_args"] = {"frameskip": 1, **asked}
        return usual

    @classmethod
    def preset_for(cls, environment: Environment) -> Preset:
        """The task's own preset, on top of the layers that suit its observations."""
        task = "ALE" if is_atari(environment.name) else environment.task
        steps, settings = cls.presets.get(task or "", DEFAULT_PRESET)
        return Preset(steps, presets.layers_for_images(environment) | settings)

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
            with about_setting("network"):
                config = replace(config, network=OwnNetwork.of(network, *seeing))
        resolved = type(self)(config)
        for image in resolved.architecture.images:
            if not image.fits:
                height, width, _ = image.shapes[0]
                message = f"Images of {height}x{width} are too small for cnn. Give smaller kernels."
                raise SettingError("cnn", message)
        resolved.refuse_oversized()
        return replace(config, warm_start=warm_start.for_gradients(config, resolved.architecture))

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield MemoryNeed(
            f"A model of {self.model.size:,} parameters",
            self.model.size * _BYTES_A_PARAMETER,
            "Give smaller sizes for hidden.",
        )
        yield MemoryNeed("A batch", 8 * self.step_bytes * self.batch_steps, "Give it fewer steps.")


def constrain(settings: S, given: Given, key: str, nearest: int, rule: str) -> S:
    """Move a default to the `nearest` value that keeps a rule, or refuse what the user gave."""
    if key in given and getattr(settings, key) != nearest:
        message = f"{key} cannot be {getattr(settings, key)}: it must be {rule}. Try {nearest}."
        raise SettingError(key, message)
    return structs.replace(settings, **{key: nearest})


def _convolution(text: str) -> Convolution:
    if not (sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)):
        raise SettingError(
            "cnn", f"cnn cannot have {text!r}. Give CHANNELSxKERNELxSTRIDE, as in 32x8x4,64x4x2."
        )
    return Convolution(*map(int, sizes.groups()))


def _tensor_name(path: Any) -> str:
    return f"learner.{jax.tree_util.keystr(path, simple=True, separator='.')}"
