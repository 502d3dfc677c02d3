"""Losses, for each sample. Lower is better."""

import jax
import jax.numpy as jnp

from roving.rl._deep import Array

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
