"""Ape-X (Horgan et al., 2018, arXiv:1803.00933): n-step, double, duelling Q-learning from replay.

Each actor explores with an epsilon of its own, and says how wrong its values were for each step,
which is the step's first priority. The learner draws `replay_ratio` samples for each step that
comes in, so what is learnt from a number of steps does not depend on the machine.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from roving.rl._collect.replay import Replay, Transitions, duelling, n_steps
from roving.rl._learning.differentiable import Figures, Point, Terms
from roving.rl._learning.learner import Learner, State
from roving.rl._learning.settings import ApexSettings
from roving.rl._math import losses
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.layers import Array, Weights

Both = tuple[Point, Array]
"""Where the optimizer stands, and the target network's parameters."""


class Apex(Learner[ApexSettings]):
    _replay: Replay | None = None
    """It is not in checkpoints: a run that resumes fills it again."""

    def learn(self, state: State) -> State:
        state, rollout = self.gather(state)
        settings, steps = self.settings, rollout.steps
        replay = self._replay or Replay(settings.replay_size, steps, settings.priority_exponent)
        self._replay = replay
        targets = n_steps(
            steps.rewards, steps.terminated, steps.valid, settings.gamma, settings.n_step
        )
        replay.add(steps, targets, rollout.errors)
        self.report({"replay_size": replay.size})
        if replay.size < (1 if replay.is_full else settings.warmup_steps):
            return self.after(state, rollout, state.point)

        rng = generator(self.seed, Stream.MINIBATCHES, state.version)
        shape = settings.minibatches, settings.minibatch_size
        slots, transitions = replay.draw(rng, shape, settings.importance_exponent)
        terms = self.terms(state)
        target = state.point.parameters if state.target is None else state.target
        (point, target), figures = self.compiled_update((state.point, target), terms, transitions)
        replay.reprioritise(slots, np.asarray(figures.pop("errors")))
        self.report(figures | {"learning_rate": terms.learning_rate})
        return self.after(state._replace(target=target), rollout, point)

    def update(self, both: Both, terms: Terms, minibatches: Transitions) -> tuple[Both, Figures]:
        def minibatch(both: Both, transitions: Transitions) -> tuple[Both, Figures]:
            point, target = both
            loss = partial(self._loss, terms, transitions, self.model.weights(target))
            point, figures = self.model.descend(point, terms, loss)
            is_due = point.adam.count % self.settings.target_every == 0
            return (point, jnp.where(is_due, point.parameters, target)), figures

        both, figures = jax.lax.scan(minibatch, both, minibatches)
        errors = figures.pop("errors")
        return both, {name: values.mean() for name, values in figures.items()} | {"errors": errors}

    def _loss(
        self, terms: Terms, transitions: Transitions, target: Weights, weights: Weights
    ) -> tuple[Array, Figures]:
        def q_of(weights: Weights, observations: Array) -> Array:
            advantages, values = self.model.heads(weights, terms, observations)
            return duelling(values, advantages)

        q = q_of(weights, transitions.observations)
        errors = losses.double_q_errors(
            q,
            transitions.actions,
            transitions.rewards,
            transitions.discounts,
            later_q=q_of(jax.lax.stop_gradient(weights), transitions.later_observations),
            target_q=q_of(target, transitions.later_observations),
        )
        loss = (transitions.weights * optax.huber_loss(errors)).mean()
        return loss, {"q_loss": loss, "q_mean": q.max(axis=-1).mean(), "errors": errors}
