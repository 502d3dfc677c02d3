"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347).

Every environment takes its steps with the present policy, and the learner then goes over them
several times, in minibatches, while a clipped ratio keeps the policy near the one that acted.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from roving.rl._collect.rollout import Steps
from roving.rl._learning.differentiable import (
    Differentiable,
    Figures,
    Point,
    Sequences,
    Terms,
)
from roving.rl._learning.learner import Learner, State
from roving.rl._learning.settings import AppoSettings, PpoSettings
from roving.rl._math import losses
from roving.rl._math.losses import gae
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.layers import Array, Weights


class Samples(NamedTuple):
    """Each has the shape (T, N, ...)."""

    sequences: Sequences
    actions: Array
    log_probs: Array
    """Of the policy that the ratio is to."""
    advantages: Array
    targets: Array
    valid: Array


class Ppo(Learner[PpoSettings]):
    def learn(self, state: State) -> State:
        state, rollout = self.gather(state)
        terms = self.terms(state)
        orders = shuffles(self.settings, self.seed, state.version, rollout.steps)
        point, figures = self.compiled_update(state.point, terms, rollout.steps, orders)
        self.report(figures | {"learning_rate": terms.learning_rate})
        return self.after(state, rollout, point)

    def update(
        self, point: Point, terms: Terms, steps: Steps, orders: Array
    ) -> tuple[Point, Figures]:
        settings, sequences = self.settings, Sequences.of(steps)
        _, values = self.model.unroll(self.model.weights(point.parameters), terms, sequences)
        rewards = self.scaled(steps.rewards, terms)
        advantages, targets = gae(
            rewards, values, steps.terminated, steps.valid, settings.gamma, settings.gae_lambda
        )
        samples = Samples(
            sequences.but_last(), steps.actions, steps.log_probs, advantages, targets, steps.valid
        )
        return clipped_epochs(self.model, settings, point, terms, samples, orders)


def shuffles(settings: PpoSettings | AppoSettings, seed: int, version: int, steps: Steps) -> Array:
    """Indices of shape (epochs, minibatches, size): of steps, or with an LSTM of whole columns."""
    rng, total = generator(seed, Stream.MINIBATCHES, version), steps.valid.size
    count = steps.valid.shape[1] if settings.lstm else total
    orders = [rng.permutation(count) for _ in range(settings.epochs)]
    return np.reshape(orders, (settings.epochs, total // settings.minibatch_size, -1)).astype("i4")


def clipped_epochs(
    model: Differentiable,
    settings: PpoSettings | AppoSettings,
    point: Point,
    terms: Terms,
    samples: Samples,
    orders: Array,
) -> tuple[Point, Figures]:
    if settings.normalize_advantages:
        samples = samples._replace(
            advantages=losses.standardised(samples.advantages, samples.valid)
        )
    if not settings.lstm:
        # Each step becomes a column of its own.
        count = samples.valid.size
        samples = samples._replace(sequences=samples.sequences._replace(memory=None))
        samples = jax.tree.map(lambda x: x.reshape(1, count, *x.shape[2:]), samples)

    def minibatch(point: Point, columns: Array) -> tuple[Point, Figures]:
        chosen = jax.tree.map(lambda x: x.take(columns, axis=1, mode="clip"), samples)
        return model.descend(point, terms, partial(_loss, model, settings, terms, chosen))

    point, figures = jax.lax.scan(minibatch, point, orders.reshape(-1, orders.shape[-1]))
    return point, {name: values.mean() for name, values in figures.items()}


def _loss(
    model: Differentiable,
    settings: PpoSettings | AppoSettings,
    terms: Terms,
    samples: Samples,
    weights: Weights,
) -> tuple[Array, Figures]:
    outputs, values = model.unroll(weights, terms, samples.sequences)
    log_ratios = model.log_probs(weights, outputs, samples.actions) - samples.log_probs
    figures = losses.means(
        samples.valid,
        policy_loss=losses.clipped_surrogate(log_ratios, samples.advantages, settings.clip),
        value_loss=losses.squared_error(values, samples.targets),
        entropy=model.entropies(weights, outputs),
        kl_divergence=losses.divergence(log_ratios),
    )
    return losses.total(figures, settings.value_weight, settings.entropy_weight), figures
