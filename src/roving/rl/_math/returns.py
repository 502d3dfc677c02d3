"""Advantages and value targets for a rollout, whose rows `_collect/rollout.py` explains.

Values have shape (T + 1, N), and all else (T, N). A row that is not valid has no advantage, so
nothing is carried back across a truncation, while the step before it bootstraps from its value.
"""

from typing import NamedTuple

import numpy as np

from roving.rl._math.arrays import FORBIDDEN, Array, jax, jnp


def gae(
    rewards: Array, values: Array, terminated: Array, valid: Array, gamma: float, lambda_: float
) -> tuple[Array, Array]:
    """Generalised advantage estimation (Schulman et al., 2016, arXiv:1506.02438, equation 16).

    Returns the advantages and the targets for the values, each of shape (T, N).
    """
    discounts = gamma * ~terminated
    errors = rewards + discounts * values[1:] - values[:-1]
    advantages = _sum_backwards(errors * valid, lambda_ * discounts * valid)
    return advantages, values[:-1] + advantages


def vtrace(
    rewards: Array,
    values: Array,
    terminated: Array,
    valid: Array,
    log_ratios: Array,
    gamma: float,
    lambda_: float,
    max_importance: float,
) -> tuple[Array, Array]:
    """V-trace: `gae` for the steps of an older policy (Espeholt et al., 2018, arXiv:1802.01561).

    `log_ratios` are of the present policy's chance of each action over the older one's. The
    advantages come weighted by them. Where the two policies agree, this is `gae`.
    """
    ratios, discounts = jnp.exp(log_ratios), gamma * ~terminated
    weights = jnp.minimum(ratios, max_importance) * valid
    traces = lambda_ * jnp.minimum(ratios, 1) * valid
    errors = rewards + discounts * values[1:] - values[:-1]
    corrections = _sum_backwards(weights * errors, traces * discounts)
    later = jnp.concatenate([corrections[1:], jnp.zeros_like(corrections[:1])])
    return weights * (errors + lambda_ * discounts * later), values[:-1] + corrections


def _sum_backwards(terms: Array, factors: Array) -> Array:
    """Compute `sums[t] = terms[t] + factors[t] * sums[t + 1]`, from the last row back."""

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * later
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(terms[0]), (terms, factors), reverse=True)[1]


class NSteps(NamedTuple):
    """The parts of n-step targets.

    The target for row t is `rewards + discounts * value[t + spans]`.
    """

    rewards: Array
    discounts: Array
    spans: Array


def n_steps(rewards: Array, terminated: Array, valid: Array, gamma: float, n: int) -> NSteps:
    """Sum up to `n` discounted rewards from each row (Sutton and Barto, 2018, section 7.1).

    A span stops early at an episode's end or truncation, and at the rollout's end.
    """
    sums, spans = rewards.copy(), np.ones(rewards.shape, np.int64)
    discounts = np.float32(gamma) * ~terminated
    goes_on = ~terminated
    for ahead in range(1, min(n, len(rewards))):
        goes_on = goes_on[:-1] & valid[ahead:]
        here = slice(0, len(goes_on))
        sums[here] += goes_on * discounts[here] * rewards[ahead:]
        discounts[here] *= np.where(goes_on, gamma * ~terminated[ahead:], 1)
        spans[here] += goes_on
        goes_on &= ~terminated[ahead:]
    return NSteps(sums, discounts, spans)


def n_step_errors(q: Array, actions: Array, targets: NSteps) -> Array:
    """Temporal-difference errors of shape (T, N): each step's target less its action's value.

    `q` has shape (T + 1, N, choices), and `actions` are one-hot, of shape (T, N, choices).
    """
    rewards, discounts, spans = targets
    later = np.take_along_axis(q.max(axis=-1), np.arange(len(spans))[:, None] + spans, axis=0)
    return rewards + discounts * later - (q[:-1] * actions).sum(axis=-1)


def duelling(values: Array, advantages: Array) -> Array:
    """Action values, from values and advantages (Wang et al., 2016, equation 9).

    `values` has shape (..., 1), and `advantages` (..., choices). The advantages are centred over
    the actions that a mask allows.
    """
    allowed = advantages > FORBIDDEN / 2
    total = (advantages * allowed).sum(axis=-1, keepdims=True)
    return values + advantages - total / allowed.sum(axis=-1, keepdims=True).astype(total.dtype)
