"""Losses, for each sample. Lower is better.

Advantages and value targets for a rollout. `rollout.py` explains its rows.

Values have shape (T + 1, N), and all else (T, N). A row that is not valid has no advantage, so
nothing is carried back across a cut, while its value is what the step before it bootstraps from.
"""

import jax
import jax.numpy as jnp

from roving.rl._policy.layers import Array

# An action that the policy would now hardly take must not overflow a ratio.
_LARGEST_LOG_RATIO = 20.0


def mean_of(values: Array, valid: Array) -> Array:
    return jnp.where(valid, values, 0).sum() / jnp.maximum(valid.sum(), 1)


def means(valid: Array, **figures: Array) -> dict[str, Array]:
    return {name: mean_of(values, valid) for name, values in figures.items()}


def total(means: dict[str, Array], value_weight: float, entropy_weight: float) -> Array:
    bonus = entropy_weight * means["entropy"]
    return means["policy_loss"] + value_weight * means["value_loss"] - bonus


def standardised(values: Array, valid: Array) -> Array:
    deviations = values - mean_of(values, valid)
    return deviations / (jnp.sqrt(mean_of(deviations**2, valid)) + 1e-8)


def policy_gradient(log_probs: Array, advantages: Array) -> Array:
    return -log_probs * advantages


def clipped_surrogate(log_ratios: Array, advantages: Array, clip: float) -> Array:
    """Schulman et al., 2017, arXiv:1707.06347, equation 7."""
    ratios = _ratios(log_ratios)
    return -jnp.minimum(ratios * advantages, ratios.clip(1 - clip, 1 + clip) * advantages)


def divergence(log_ratios: Array) -> Array:
    """An estimate of the KL divergence from the older policy, which is never negative."""
    return _ratios(log_ratios) - 1 - log_ratios


def squared_error(values: Array, targets: Array) -> Array:
    return 0.5 * (values - targets) ** 2


def double_q_errors(
    q: Array, actions: Array, rewards: Array, discounts: Array, later_q: Array, target_q: Array
) -> Array:
    """Target less value. The learner's own values choose the later action, and the target
    network's judge it (van Hasselt et al., 2016, arXiv:1509.06461)."""
    later = _pick(target_q, later_q.argmax(axis=-1))
    return jax.lax.stop_gradient(rewards + discounts * later) - _pick(q, actions)


def _ratios(log_ratios: Array) -> Array:
    return jnp.exp(jnp.minimum(log_ratios, _LARGEST_LOG_RATIO))


def _pick(q: Array, actions: Array) -> Array:
    return (q * jax.nn.one_hot(actions, q.shape[-1])).sum(axis=-1)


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
