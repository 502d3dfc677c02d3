"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561), and APPO.

Actors do not wait for the learner, so their steps are of a slightly older policy, and V-trace
corrects for that. IMPALA takes one step down the policy gradient for each batch. APPO goes over the
batch as PPO does, with the ratio clipped against the policy that the batch found at the learner, so
that lag does not use up the clip (Hilton et al., 2022, arXiv:2110.00641).
"""

import jax

from roving.rl._collect.rollout import Steps
from roving.rl._learning.differentiable import Figures, Point, Sequences, Terms
from roving.rl._learning.learner import Learner, State
from roving.rl._learning.ppo import Samples, clipped_epochs, shuffles
from roving.rl._learning.settings import AppoSettings, ImpalaSettings
from roving.rl._math import losses
from roving.rl._math.losses import vtrace
from roving.rl._policy.layers import Array, Weights


class Impala(Learner[ImpalaSettings]):
    def learn(self, state: State) -> State:
        state, rollout = self.gather(state, self.settings.rollouts_a_batch)
        terms = self.terms(state)
        point, figures = self.compiled_update(state.point, terms, rollout.steps)
        self.report(figures | {"learning_rate": terms.learning_rate})
        return self.after(state, rollout, point)

    def update(self, point: Point, terms: Terms, steps: Steps) -> tuple[Point, Figures]:
        settings, model = self.settings, self.model

        def loss(weights: Weights) -> tuple[Array, Figures]:
            outputs, values = model.unroll(weights, terms, Sequences.of(steps))
            log_probs = model.log_probs(weights, outputs[:-1], steps.actions)
            advantages, targets = _corrected(self, terms, steps, values, log_probs)
            if settings.normalize_advantages:
                advantages = losses.standardised(advantages, steps.valid)
            figures = losses.means(
                steps.valid,
                policy_loss=losses.policy_gradient(log_probs, advantages),
                value_loss=losses.squared_error(values[:-1], targets),
                entropy=model.entropies(weights, outputs[:-1]),
                kl_divergence=losses.divergence(log_probs - steps.log_probs),
            )
            return losses.total(figures, settings.value_weight, settings.entropy_weight), figures

        return model.descend(point, terms, loss)


class Appo(Learner[AppoSettings]):
    def learn(self, state: State) -> State:
        state, rollout = self.gather(state, self.settings.rollouts_a_batch)
        terms = self.terms(state)
        orders = shuffles(self.settings, self.seed, state.version, rollout.steps)
        point, figures = self.compiled_update(state.point, terms, rollout.steps, orders)
        self.report(figures | {"learning_rate": terms.learning_rate})
        return self.after(state, rollout, point)

    def update(
        self, point: Point, terms: Terms, steps: Steps, orders: Array
    ) -> tuple[Point, Figures]:
        weights, sequences = self.model.weights(point.parameters), Sequences.of(steps)
        outputs, values = self.model.unroll(weights, terms, sequences)
        log_probs = self.model.log_probs(weights, outputs[:-1], steps.actions)
        advantages, targets = _corrected(self, terms, steps, values, log_probs)
        samples = Samples(
            sequences.but_last(), steps.actions, log_probs, advantages, targets, steps.valid
        )
        return clipped_epochs(self.model, self.settings, point, terms, samples, orders)


def _corrected(
    learner: Impala | Appo, terms: Terms, steps: Steps, values: Array, log_probs: Array
) -> tuple[Array, Array]:
    values, log_ratios = jax.lax.stop_gradient((values, log_probs - steps.log_probs))
    return vtrace(
        learner.scaled(steps.rewards, terms),
        values,
        steps.terminated,
        steps.valid,
        log_ratios,
        gamma=learner.settings.gamma,
        lambda_=learner.settings.gae_lambda,
        max_importance=learner.settings.max_importance,
    )
