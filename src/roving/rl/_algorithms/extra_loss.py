"""`rl.LossBatch`, which is what the user's `extra_loss` is given, and adding that to a loss."""

import re
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from roving import UsageError
from roving.rl._algorithms.jax_model import JaxModel, Metrics, UpdateInputs
from roving.rl._math import losses
from roving.rl._math.arrays import Array, jax, jnp
from roving.rl._policy.flat import unpacked
from roving.rl._policy.layers import Weights
from roving.rl._policy.model import LOG_STD, Model
from roving.rl._policy.policy import Policy


class LossBatch:
    """The samples of one gradient step, and the model that is learning from them.

    `extra_loss` takes one, and returns a scalar, or a scalar and a dict of scalars to report. JAX
    traces it, so it must compute with `jax.numpy`. Gradients flow through `weights`,
    `outputs`, `values` and the methods.

    Attributes:
        weights: The model's arrays by name, such as "layers.0.weight".
        observations: Of shape (B, size): flat, and not normalised.
        actions: Of shape (B, size): choices one-hot, and `Box` actions in the outputs' units.
        outputs: Of shape (B, size): the logits, the means, or the values of the actions.
        values: Of shape (B,): the value function's estimates, or None if there is none.
        valid: Of shape (B,): false in a row that is no step. `mean` leaves those out.
        steps: The run's steps so far, for a weight that follows a schedule.

    In `sac` the term joins the policy's loss. Its `outputs` are the means and then the
    log-deviations, and its `actions` are those before the tanh.

    Example:
        Stay near a reference policy, and keep the weights small::

            def extra_loss(batch):
                log_ratios = batch.log_probs(policy=reference) - batch.log_probs()
                kl = batch.mean(jax.numpy.exp(log_ratios) - 1 - log_ratios)
                l2 = sum((array**2).sum() for array in batch.weights.values())
                return 0.1 * kl + 1e-5 * l2, {"reference_kl": kl}
    """

    def __init__(
        self,
        model: JaxModel,
        weights: Weights,
        inputs: UpdateInputs,
        rows: "Rows",
        outputs_of: Callable[[Weights, UpdateInputs, Array], Array],
    ) -> None:
        self._model, self._inputs, self._outputs_of = model, inputs, outputs_of
        self.weights: Mapping[str, Array] = weights
        flat = unpacked(model.architecture.observations, rows.observations)
        self.observations: Array = flat.astype(jnp.float32)
        self.actions: Array = rows.actions
        self.outputs: Array = rows.outputs
        self.values: Array | None = rows.values
        self.valid: Array = jnp.ones(len(rows.actions), bool) if rows.valid is None else rows.valid
        self.steps: Array = inputs.steps

    def mean(self, values: Array) -> Array:
        """The mean of a number for each row, over the rows that are `valid`."""
        return losses.mean_of(values, self.valid)

    def outputs_for(
        self, observations: Array | None = None, *, policy: Policy | None = None
    ) -> Array:
        """The outputs for rows of other observations, or those of a fixed `policy`, or both.

        In `dqn` and `apex` they are the values of the actions, as `outputs` are. A saved policy
        has no value head, so its outputs differ from those by one number in each row.

        Raises:
            UsageError: The model that is asked has an LSTM, which needs whole episodes.
        """
        return self._forward(observations, policy)[2]

    def log_probs(
        self,
        observations: Array | None = None,
        actions: Array | None = None,
        *,
        policy: Policy | None = None,
    ) -> Array:
        """The log-probability of each row's action: by default, the batch's under the model.

        Give `observations` and `actions` for demonstrations, or a fixed `policy` for a reference.
        """
        model, weights, outputs = self._forward(observations, policy)
        actions = self.actions if actions is None else jnp.asarray(actions, jnp.float32)
        if actions.shape != (wanted := (len(outputs), self.actions.shape[1])):
            raise UsageError(
                f"extra_loss gave log_probs actions of shape {actions.shape}, and it needs "
                f"{wanted}: a row for each observation, with choices one-hot."
            )
        return model.log_probs(weights, outputs, actions)

    def _forward(
        self, observations: Array | None, policy: Policy | None
    ) -> tuple[JaxModel, Weights, Array]:
        model, weights, inputs = self._model, self.weights, self._inputs
        if observations is None and policy is None:
            return model, weights, self.outputs
        rows = self.observations if observations is None else jnp.asarray(observations)
        rows = rows.reshape(len(rows), -1)
        if not policy:
            return model, weights, self._outputs_of(weights, inputs, rows)
        model, weights = _fixed(policy)
        inputs = inputs._replace(mean=policy.observation_mean, scale=policy.observation_scale)
        return model, weights, outputs_of(model, weights, inputs, rows)


def outputs_of(model: JaxModel, weights: Weights, inputs: UpdateInputs, rows: Array) -> Array:
    """What the policy's head gives for rows of raw observations."""
    if model.architecture.lstm:
        raise UsageError(
            "extra_loss cannot run an LSTM on single observations. Use batch.outputs and "
            "batch.log_probs(), or a policy with no lstm."
        )
    x = model.layers.normalise(rows, inputs.mean, inputs.scale)
    return model.layers.outputs(weights, x, None)[0]


class Rows(NamedTuple):
    """What an algorithm's loss has of its samples, with a row for each. See `LossBatch`."""

    observations: Array
    actions: Array
    outputs: Array
    values: Array | None = None
    valid: Array | None = None


def added(
    extra_loss: Callable[[LossBatch], Any], batch: LossBatch, loss: Array, metrics: Metrics
) -> tuple[Array, Metrics]:
    """Add the user's loss to `loss`, and its value and its own metrics to `metrics`."""
    returned = extra_loss(batch)
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    term, own = returned if is_pair and isinstance(returned[1], Mapping) else (returned, {})
    for name, value in {**own, "a loss": term}.items():
        if not (isinstance(value, int | float) or getattr(value, "shape", None) == ()):
            form = getattr(value, "shape", type(value).__name__)
            raise UsageError(
                f"extra_loss returned {name} of the form {form}. Return one number, as "
                "batch.mean(...) gives, or that and a dict of numbers to report."
            )
    # The prefix keeps the user's names apart from the run's own.
    reported = {"extra_loss": term, **{f"extra_{name}": v for name, v in own.items()}}
    return loss + term, metrics | {k: jnp.asarray(v, jnp.float32) for k, v in reported.items()}


def with_copies(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a trace, with copies of the NumPy arrays that it holds.

    While a trace has JAX's own float32 copy of an array, later traces miss any edit to the array.
    """
    traced, shapes = jax.make_jaxpr(partial(function), return_shape=True)(*arguments)
    held = [each if isinstance(each, jax.Array) else np.array(each) for each in traced.consts]
    results = jax.core.eval_jaxpr(traced.jaxpr, held, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def traced_form(function: Callable[..., Any], shapes: Any) -> tuple[str, list[int]]:
    """What JAX makes of `function` now: its operations, and checksums of the arrays it holds."""
    # A new function each time, since JAX remembers the trace of one that it has seen.
    traced = jax.make_jaxpr(partial(function))(*shapes)
    without_addresses = re.sub(r"0x[0-9a-f]+", "", str(traced))
    return without_addresses, [_checksum(array) for array in traced.consts]


def _checksum(array: Array) -> int:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return zlib.crc32(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())


def _fixed(policy: Policy) -> tuple[JaxModel, Weights]:
    """A model that computes `policy`. Its value head is all zeros."""
    layout = Model(policy.architecture, shares_layers=True)
    parameters = np.zeros(layout.size, np.float32)
    parameters[: policy.parameters.size] = policy.parameters
    if policy.action_std is not None:
        layout.weights(parameters)[LOG_STD][...] = np.log(policy.action_std)
    return JaxModel(layout, 1.0, 1.0), layout.weights(jnp.asarray(parameters))
