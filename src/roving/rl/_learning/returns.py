"""Advantages and value targets for a rollout. `rollout.py` explains its rows.

Values have shape (T + 1, N), and all else (T, N). A row that is not valid has no advantage, so
nothing is carried back across a cut, while its value is what the step before it bootstraps from.
"""

import jax
import jax.numpy as jnp

from roving.rl._deep import Array


def gae(
    rewards: Array, values: Array, terminated: Array, valid: Array, gamma: float, lambda_: float
) -> tuple[Array, Array]:
    """Advantages, and targets for the values (Schulman et al., 2016, arXiv:1506.02438, eq. 16)."""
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
    """The same for steps of an older policy (Espeholt et al., 2018, arXiv:1802.01561, section 4).

    `log_ratios` are of the present policy's chance of each action over the older one's. The
    advantages come weighted by them. Where the two agree, this is `gae`.
    """
    ratios, discounts = jnp.exp(log_ratios), gamma * ~terminated
    weights = jnp.minimum(ratios, max_importance) * valid
    traces = lambda_ * jnp.minimum(ratios, 1) * valid
    errors = rewards + discounts * values[1:] - values[:-1]
    corrections = _sum_backwards(weights * errors, traces * discounts)
    later = jnp.concatenate([corrections[1:], jnp.zeros_like(corrections[:1])])
    return weights * (errors + lambda_ * discounts * later), values[:-1] + corrections


def _sum_backwards(terms: Array, factors: Array) -> Array:
    """sums[t] = terms[t] + factors[t] * sums[t + 1]"""

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * later
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(terms[0]), (terms, factors), reverse=True)[1]
