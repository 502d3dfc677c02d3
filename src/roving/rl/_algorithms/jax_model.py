"""The model in JAX: outputs and values for whole rollouts, and a step down a loss's gradient.

With several GPUs, each has a copy of the parameters and of the batch, and works on its share of
the rows that go into any layer. `split` says so, and the compiler adds the sums across them.
"""

import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import roving
from roving import RovingError
from roving._variables import DRIVER_SIZE, parse_size
from roving.rl._collect.rollout import RolloutArrays
from roving.rl._math.arrays import Array, jax, jnp, optax, within
from roving.rl._math.convolution import convolve, multiply, multiply_columns
from roving.rl._policy import distributions
from roving.rl._policy.layers import ArrayBackend, Layers, Weights
from roving.rl._policy.model import LOG_STD, VALUE, Model
from roving.rl._policy.own_network import OwnNetwork

notices = logging.getLogger("roving.rl")

Metrics = dict[str, Array]
"""Numbers to log, by name."""

_BATCH = "batch"
_MANY_ROWS = 512
_WIDEST_IN_COLUMNS = 128
_LARGE_STEP = 1 << 24


class TrainState(NamedTuple):
    """The parameters and Adam's state. With one flat vector, Adam is a few kernels, not dozens."""

    parameters: Array
    adam: "optax.ScaleByAdamState"


class UpdateInputs(NamedTuple):
    """The values that change between updates, and stay fixed within one."""

    mean: Array
    """The mean of the observations' normaliser, whose other half is `scale`."""
    scale: Array
    reward_scale: Array
    learning_rate: Array
    varying: Mapping[str, Array] = {}
    """The present values of the settings that a schedule or the callback has changed."""
    steps: Array | None = None
    """The steps so far, as a float, if there is an extra loss to tell."""
    logged: Array | None = None
    """(T, N): in a server, whether the client chose the step's action, and not the policy."""

    def own(self, valid: Array) -> Array:
        """Mark the steps whose actions the policy chose. Only they estimate its gradient."""
        return valid if self.logged is None else valid & ~self.logged


class Sequences(NamedTuple):
    """Raw observations of shape (T, N, size), and what an LSTM needs to go through them."""

    observations: Array
    begins: Array
    """(T, N): whether an episode begins there, and so the recurrent state is cleared."""
    lstm_state: Array

    @classmethod
    def of(cls, steps: RolloutArrays) -> "Sequences":
        ends = steps.terminated | ~steps.valid
        begins = jnp.concatenate([jnp.zeros_like(ends[:1]), ends])
        return cls(steps.observations, begins, steps.lstm_state)

    def but_last(self) -> "Sequences":
        """Drop the last row, which a rollout has only to bootstrap from."""
        return Sequences(self.observations[:-1], self.begins[:-1], self.lstm_state)


class _JaxLayers(Layers):
    """`Layers` that take a batch through a narrow MLP as columns, if they are on one CPU device.

    A gradient then transposes the weights and not the batch, and the few inputs and outputs do not
    leave most of a vector register empty. XLA cancels the transposes between the methods.
    """

    def dense(self, weights: Weights, name: str, x: Array) -> Array:
        if not self._goes_in_columns(x):
            return super().dense(weights, name, x)
        return _pinned(self._dense_of_columns(weights, name, x.T)).T

    def _through_hidden(self, weights: Weights, x: Array) -> Array:
        if not self._goes_in_columns(x):
            return super()._through_hidden(weights, x)
        columns = _pinned(x.T)
        for name in self._hidden:
            columns = self._activate(self._dense_of_columns(weights, name, columns))
        return columns.T

    def _dense_of_columns(self, weights: Weights, name: str, columns: Array) -> Array:
        columns = multiply_columns(weights[f"{name}.weight"], columns)
        return columns + weights[f"{name}.bias"][:, None] if self._architecture.bias else columns

    def _goes_in_columns(self, x: Array) -> bool:
        is_on_cpu = jax.default_backend() == "cpu" and not _sharding()
        if not (is_on_cpu and self._architecture.is_mlp and self._hidden):
            return False
        return x.ndim == 2 and max(self._architecture.hidden) <= min(len(x), _WIDEST_IN_COLUMNS)


def _pinned(array: Array) -> Array:
    """Keep XLA from folding a transpose into a product, which would then take a slow kernel."""
    barrier: Callable[[Array], Array] = jax.lax.optimization_barrier
    return barrier(array)


class JaxModel:
    """The forward pass and the optimizer of a `Model`, as pure functions for JAX to trace."""

    def __init__(self, model: Model, max_gradient_norm: float, adam_epsilon: float) -> None:
        self._model, self.architecture = model, model.architecture
        self.layers: Layers = _JaxLayers(model.architecture, JAX)
        self._clip = optax.clip_by_global_norm(max_gradient_norm)
        self._adam = optax.scale_by_adam(eps=adam_epsilon)
        self.weights = model.weights

    def init(self, parameters: Array) -> TrainState:
        """Start the optimizer at `parameters`."""
        return TrainState(jnp.asarray(parameters), self._adam.init(parameters))

    def heads(
        self, weights: Weights, inputs: UpdateInputs, observations: Array
    ) -> tuple[Array, Array]:
        """Compute outputs and values for rows of raw observations. It cannot run an LSTM."""
        x = self.layers.normalise(observations, inputs.mean, inputs.scale)
        return self._heads(weights, x, self.layers.features(weights, x))

    def unroll(
        self, weights: Weights, inputs: UpdateInputs, sequences: Sequences
    ) -> tuple[Array, Array]:
        """Compute outputs of shape (T, N, size), and values of shape (T, N)."""
        *grid, size = sequences.observations.shape
        x = self.layers.normalise(
            sequences.observations.reshape(-1, size), inputs.mean, inputs.scale
        )
        features = self.layers.features(weights, x)
        if self.architecture.lstm:

            def step(lstm_state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
                output, lstm_state = self.layers.lstm_step(
                    weights, row[0], lstm_state * ~row[1][:, None]
                )
                return lstm_state, output

            rows = features.reshape(*grid, -1), sequences.begins
            features = jax.lax.scan(step, sequences.lstm_state[0], rows)[1].reshape(len(x), -1)
        outputs, values = self._heads(weights, x, features)
        return outputs.reshape(*grid, -1), values.reshape(grid)

    def log_probs(self, weights: Weights, outputs: Array, actions: Array) -> Array:
        space = self.architecture.actions
        return distributions.log_probs(space, outputs, weights.get(LOG_STD), actions)

    def entropies(self, weights: Weights, outputs: Array) -> Array:
        return distributions.entropies(self.architecture.actions, outputs, weights.get(LOG_STD))

    def gradient_step(
        self,
        train_state: TrainState,
        inputs: UpdateInputs,
        loss: Callable[[Weights], tuple[Array, Metrics]],
    ) -> tuple[TrainState, Metrics]:
        """Take one step of Adam down `loss`, which returns a scalar and metrics."""
        by_name, metrics = jax.grad(loss, has_aux=True)(self.weights(train_state.parameters))
        gradient = jnp.concatenate([by_name[name].ravel() for name in self._model.shapes])
        clipped, _ = self._clip.update(gradient, optax.EmptyState())
        direction, adam = self._adam.update(clipped, train_state.adam)
        moved = TrainState(train_state.parameters - inputs.learning_rate * direction, adam)
        return moved, metrics | {"gradient_norm": jnp.linalg.norm(gradient)}

    def _heads(self, weights: Weights, x: Array, features: Array) -> tuple[Array, Array]:
        outputs = self.layers.head(weights, features, x)
        if not self._model.shares_layers:
            features = self.layers.features(within(weights, VALUE), x)
        return outputs, self.layers.dense(weights, VALUE, features)


def given_gpus() -> int:
    """How many GPUs this process was given, as a run's driver. Part of one counts as one."""
    # A worker inherits its driver's variables, but not its GPUs.
    size = "" if roving.parent_process() else os.environ.get(DRIVER_SIZE, "")
    return math.ceil(parse_size(size)[1])


def devices() -> list[Any]:
    """The learner's devices: one for each GPU that the driver was given, and at least one.

    Raises:
        RovingError: JAX cannot use those GPUs, and `JAX_PLATFORMS` does not keep it on the CPU.
    """
    count = given_gpus()
    if not count or os.environ.get("JAX_PLATFORMS") == "cpu":
        return list(jax.local_devices()[: count or 1])
    try:
        found = [device for device in jax.local_devices() if device.platform != "cpu"]
        evidence = f"finds only {len(found) or 'the CPU'}"
    except RuntimeError as error:
        found, evidence = [], f"cannot start: {str(error).rstrip('.')}"
    if len(found) < count:
        raise RovingError(
            f"This run was given {'a GPU' if count == 1 else f'{count} GPUs'}, but JAX {evidence}. "
            "Check that the job has `jax[cuda12]` and NVIDIA's driver, and that "
            "CUDA_VISIBLE_DEVICES hides no GPU; or lower --gpu. If the GPU is only for your own "
            "code, set JAX_PLATFORMS=cpu."
        )
    return found[:count]


def announce_devices() -> None:
    """Say where the learner is, unless that is the CPU of a machine with no GPU."""
    if (own := devices())[0].platform != "cpu":
        notices.info(f"The learner is on {len(own)} x {own[0].device_kind}.")
    elif given_gpus():
        notices.info("The learner is on the CPU, since JAX_PLATFORMS says so.")
    elif os.path.exists("/dev/nvidiactl") and "JAX_PLATFORMS" not in os.environ:
        notices.info("The learner is on the CPU. To use the GPU, install `jax[cuda12]`.")


def split(arrays: Any) -> Any:
    """Divide the rows of each array among the devices, in a function that `jit` compiles.

    What is computed from the arrays is divided too. The shares need not be equal.
    """
    return _laid_out(arrays, _sharding(_BATCH))


def gathered(arrays: Any) -> Any:
    """Undo `split`: give each device the whole of each array."""
    return _laid_out(arrays, _sharding())


def _laid_out(arrays: Any, sharding: Any) -> Any:
    constrain: Any = jax.lax.with_sharding_constraint
    return constrain(arrays, sharding) if sharding else arrays


def _sharding(*axes: str | None) -> Any:
    """The way to lay out an array that has these axes, or None if there is only one device."""
    if len(own := devices()) == 1:
        return None
    layouts: Any = jax.sharding
    return layouts.NamedSharding(layouts.Mesh(own, (_BATCH,)), layouts.PartitionSpec(*axes))


def jit(update: Callable[..., Any], *, rows: int = 0, parameters: int = 0) -> Any:
    """Compile an update, with the options that suit it if it is on a CPU.

    For an MLP, give the `rows` in a gradient step. Give its `parameters` too if the update is
    little but such steps.
    """
    if whole := _sharding():
        compiled = jax.jit(update, out_shardings=whole)

        def on_all_devices(*arguments: Any, **keywords: Any) -> Any:
            # A first state that lay on one device would have it compiled twice.
            arguments, keywords = jax.device_put((arguments, keywords), whole)
            return compiled(*arguments, **keywords)

        return on_all_devices
    if jax.default_backend() != "cpu":
        return jax.jit(update)
    # XLA's library of kernels is slow at convolutions, and at many sums over a few actions.
    for_library = ["INDIVIDUAL_DOT"] if rows >= _MANY_ROWS else ["INDIVIDUAL_DOT", "REDUCE"]
    library = _first_known(
        xla_cpu_experimental_ynn_fusion_type=",".join(
            f"LIBRARY_FUSION_TYPE_{each}" for each in for_library
        )
    )
    # Handing small operations from thread to thread takes half as long again as running them.
    serial = _first_known(
        xla_cpu_scheduler_type="CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        xla_cpu_enable_concurrency_optimized_scheduler=False,
    )
    wide = _first_known(xla_cpu_prefer_vector_width=512)
    is_large = rows * parameters >= _LARGE_STEP
    return jax.jit(update, compiler_options=library | wide | ({} if is_large else serial))


@cache
def _first_known(**options: object) -> dict[str, object]:
    """The first of these options that this release of XLA has, since they come and go."""
    for name, value in options.items():
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
            return {name: value}
    return {}


def _dot(x: Array, weight: Array) -> Array:
    return multiply(split(x), weight)


def _convolve(images: Array, weight: Array, stride: int) -> Any:
    return convolve(split(images), weight.transpose(1, 2, 3, 0), (stride, stride))


def _apply(network: OwnNetwork, weights: Weights, x: Array) -> Array:
    return network.apply(weights, split(x))


JAX = ArrayBackend(jnp, _dot, _convolve, _apply)
