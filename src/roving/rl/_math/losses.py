"""The losses of the gradient algorithms, in JAX. Lower is better.

A loss takes arrays of one shape, usually (T, N), and returns a value for each sample. `means` then
averages over the samples that are `valid`.
"""

from roving.rl._math.arrays import Array, jax, jnp

# An action that the policy would now hardly take must not overflow a ratio.
_LARGEST_LOG_RATIO = 20.0


def mean_of(values: Array, valid: Array) -> Array:
    """The mean of `values` where they are `valid`, or 0 if none is."""
    return jnp.where(valid, values, 0).sum() / jnp.maximum(valid.sum(), 1)


def means(valid: Array, **metrics: Array) -> dict[str, Array]:
    """The `mean_of` each keyword."""
    return {name: mean_of(values, valid) for name, values in metrics.items()}


def total(means: dict[str, Array], value_weight: float, entropy_weight: float) -> Array:
    """The actor-critic loss, from the means of `policy_loss`, `value_loss` and `entropy`."""
    bonus = entropy_weight * means["entropy"]
    return means["policy_loss"] + value_weight * means["value_loss"] - bonus


def standardised(values: Array, valid: Array) -> Array:
    """Shift and scale `values` so that the valid ones have mean 0 and deviation 1."""
    deviations = values - mean_of(values, valid)
    return deviations / (jnp.sqrt(mean_of(deviations**2, valid)) + 1e-8)


def policy_gradient(log_probs: Array, advantages: Array) -> Array:
    """The loss whose gradient is the policy gradient (Williams, 1992)."""
    return -log_probs * advantages


def clipped_surrogate(log_ratios: Array, advantages: Array, clip: float) -> Array:
    """PPO's clipped objective, negated (Schulman et al., 2017, arXiv:1707.06347, equation 7).

    `log_ratios` are of the new policy's chance of each action over the old one's.
    """
    ratios = _ratios(log_ratios)
    return -jnp.minimum(ratios * advantages, ratios.clip(1 - clip, 1 + clip) * advantages)


def divergence(log_ratios: Array) -> Array:
    """An estimate of the KL divergence from the older policy, which is never negative."""
    return _ratios(log_ratios) - 1 - log_ratios


def squared_error(values: Array, targets: Array) -> Array:
    """Half the squared difference."""
    return 0.5 * (values - targets) ** 2


def double_q_errors(
    q: Array, actions: Array, rewards: Array, discounts: Array, later_q: Array, target_q: Array
) -> Array:
    """Double Q-learning's target less the action's value (van Hasselt et al., 2016).

    The online network's `later_q` chooses the later action, and the target network's `target_q`
    values it (arXiv:1509.06461). The three sets of values have shape (B, choices), and all else
    (B,).
    """
    later = _pick(target_q, later_q.argmax(axis=-1))
    return jax.lax.stop_gradient(rewards + discounts * later) - _pick(q, actions)


def _ratios(log_ratios: Array) -> Array:
    return jnp.exp(jnp.minimum(log_ratios, _LARGEST_LOG_RATIO))


def _pick(q: Array, actions: Array) -> Array:
    return (q * jax.nn.one_hot(actions, q.shape[-1])).sum(axis=-1)
