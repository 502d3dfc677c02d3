"""Actions as a learner sees them, for NumPy and JAX alike.

An action has its space's `size` in numbers: a Box's own before they are clipped or squashed,
one-hot choices, or bits. It is drawn by adding noise to the outputs and taking the best, so the
noise for a whole rollout can be drawn ahead.
"""

import math

import numpy as np

from roving.rl._math.arrays import Array
from roving.rl._policy.spaces import (
    LOG_STD_BOUNDS,
    Actions,
    BoxActions,
    MultiBinary,
    MultiDiscrete,
    SquashedActions,
    choice_spans,
)

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
# Far more than any two values differ by, and far less than what a mask takes off.
_OVERWHELMING = 1e24


def noise(space: Actions, log_std: Array, rng: np.random.Generator, rows: int) -> Array:
    """Draw noise of shape (rows, size) for sampling actions.

    The best of the outputs plus the noise is a sample from their Gaussian, sigmoid or softmax.
    """
    shape = rows, space.size
    if isinstance(space, SquashedActions):
        return rng.standard_normal(shape, np.float32)
    if isinstance(space, BoxActions):
        return rng.standard_normal(shape, np.float32) * np.exp(log_std)
    draw = rng.logistic if isinstance(space, MultiBinary) else rng.gumbel
    return draw(size=shape).astype(np.float32)


def epsilon_noise(choices: int, epsilon: Array, rng: np.random.Generator, rows: int) -> Array:
    """Draw noise that leaves the best output the best, or with chance `epsilon` drowns them all.

    Each action that a mask allows is then as likely as any other to come out best.
    """
    is_random = (rng.random(rows) < epsilon)[:, None]
    return rng.random((rows, choices), np.float32) * is_random * np.float32(_OVERWHELMING)


def noisy(space: Actions, outputs: Array, noise: Array) -> Array:
    """Add noise to the outputs. The result has the noise's shape."""
    if isinstance(space, SquashedActions):
        means, log_std = _gaussian(space, outputs)
        return means + outputs.__array_namespace__().exp(log_std) * noise
    return outputs + noise


def chosen(space: Actions, noisy: Array) -> Array:
    """The best action for each row of noisy outputs, in the same shape."""
    if isinstance(space, BoxActions | SquashedActions):
        return noisy
    if isinstance(space, MultiBinary):
        return (noisy > 0).astype(np.float32)
    parts = [noisy[..., span] for span in _choices(space)]
    hot = [np.arange(part.shape[-1]) == part.argmax(axis=-1, keepdims=True) for part in parts]
    return np.concatenate(hot, axis=-1, dtype=np.float32)


def log_probs(space: Actions, outputs: Array, log_std: Array, actions: Array) -> Array:
    """The log-probability of each action. It takes the shape (..., size) to (...).

    That of a squashed action is its density between -1 and 1 (arXiv:1801.01290, equation 21).
    """
    xp = outputs.__array_namespace__()
    if isinstance(space, SquashedActions):
        # log(1 - tanh(u)^2), in a form that keeps its digits where tanh rounds to 1.
        slopes = 2 * (math.log(2) - actions - xp.logaddexp(0, -2 * actions))
        return log_probs(space.box, *_gaussian(space, outputs), actions) - slopes.sum(axis=-1)
    if isinstance(space, BoxActions):
        distances = (actions - outputs) * xp.exp(-log_std)
        return (-0.5 * distances**2 - log_std - _HALF_LOG_TAU).sum(axis=-1)
    if isinstance(space, MultiBinary):
        return (actions * outputs - xp.logaddexp(0, outputs)).sum(axis=-1)
    return (actions * _log_softmax(space, outputs)).sum(axis=-1)


def entropies(space: Actions, outputs: Array, log_std: Array) -> Array:
    """The entropy of each row's distribution. It takes the shape (..., size) to (...).

    A squashed Gaussian's has no closed form, so that is the entropy before tanh.
    """
    xp = outputs.__array_namespace__()
    if isinstance(space, SquashedActions):
        return (_gaussian(space, outputs)[1] + 0.5 + _HALF_LOG_TAU).sum(axis=-1)
    if isinstance(space, BoxActions):
        return xp.broadcast_to((log_std + 0.5 + _HALF_LOG_TAU).sum(), outputs.shape[:-1])
    if isinstance(space, MultiBinary):
        softplus = xp.logaddexp(0, outputs)
        return (softplus - outputs * xp.exp(outputs - softplus)).sum(axis=-1)
    logs = _log_softmax(space, outputs)
    return -(xp.exp(logs) * logs).sum(axis=-1)


def _gaussian(space: SquashedActions, outputs: Array) -> tuple[Array, Array]:
    """The means and the log-deviations in `outputs`."""
    return outputs[..., : space.size], outputs[..., space.size :].clip(*LOG_STD_BOUNDS)


def _log_softmax(space: Actions, outputs: Array) -> Array:
    xp, logs = outputs.__array_namespace__(), []
    for span in _choices(space):
        shifted = outputs[..., span] - outputs[..., span].max(axis=-1, keepdims=True)
        logs.append(shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True)))
    return xp.concatenate(logs, axis=-1)


def _choices(space: Actions) -> list[slice]:
    return choice_spans(space) if isinstance(space, MultiDiscrete) else [slice(None)]
