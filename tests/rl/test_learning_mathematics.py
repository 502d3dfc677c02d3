"""The learners' pure functions, on numbers that were worked out on paper."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from roving.rl._algorithms.apex import ApexExploration, ApexSettings
from roving.rl._algorithms.jax_model import JaxModel, Sequences, UpdateInputs
from roving.rl._collect.replay import Replay, Steps, SumTree, priorities_of
from roving.rl._collect.rollout import ReturnAccumulator, RolloutArrays
from roving.rl._math import losses
from roving.rl._math.returns import duelling, gae, n_step_errors, n_steps, vtrace
from roving.rl._policy import distributions
from roving.rl._policy.layers import BY_ROWS, NUMPY, Architecture, Convolution, Layers
from roving.rl._policy.model import Model
from roving.rl._policy.spaces import (
    BoxActions,
    BoxObservations,
    Discrete,
    MultiBinary,
    MultiDiscrete,
)


def column(*values, dtype=np.float32):
    return np.array(values, dtype)[:, None]


# An episode terminates in row 1, the next is cut after row 3, and a third is still going.
REWARDS = column(1, 2, 3, 4, 99, 5)
VALUES = column(2, 4, 8, 2, 6, 4, 10)
TERMINATED = column(0, 1, 0, 0, 0, 0, dtype=bool)
VALID = column(1, 1, 1, 1, 0, 1, dtype=bool)
ROLLOUT = REWARDS, VALUES, TERMINATED, VALID
# With gamma = 0.5, the errors are 1, -2, -4, 5, none and 6.


def test_gae_bootstraps_at_a_cut_and_not_at_a_termination_and_crosses_neither():
    advantages, targets = gae(*ROLLOUT, gamma=0.5, lambda_=0.5)
    assert advantages.ravel().tolist() == [1 - 2 / 4, -2, -4 + 5 / 4, 5, 0, 6]
    assert targets.ravel().tolist() == [2.5, 2, 5.25, 7, 6, 10]


def test_vtrace_is_gae_on_its_own_policy():
    ours = vtrace(*ROLLOUT, np.zeros((6, 1)), gamma=0.5, lambda_=0.5, max_importance=1)
    assert np.array_equal(ours, gae(*ROLLOUT, gamma=0.5, lambda_=0.5))


def test_vtrace_truncates_weights_and_traces_apart():
    log_ratios = np.log(column(0.5, 3, 4, 0.25, 1, 1))
    advantages, targets = vtrace(*ROLLOUT, log_ratios, gamma=0.5, lambda_=1, max_importance=2)
    # The weights are 0.5, 2, 2, 0.25 and the traces 0.5, 1, 1, 0.25.
    corrections = [0.5 * 1 + 0.5 * 0.5 * -4, -4, 2 * -4 + 0.5 * 1.25, 1.25, 0, 6]
    assert (targets - VALUES[:-1]).ravel() == approx(corrections)
    assert advantages.ravel() == approx([0.5 * (1 - 2), -4, 2 * (-4 + 0.625), 1.25, 0, 6])


def test_n_steps_stop_at_a_termination_a_cut_and_the_rollouts_end():
    rewards, discounts, spans = (
        each[VALID] for each in n_steps(REWARDS, TERMINATED, VALID, gamma=0.5, n=3)
    )
    assert rewards.tolist() == [2, 2, 5, 4, 5]
    assert discounts.tolist() == [0, 0, 0.25, 0.5, 0.5]
    assert spans.tolist() == [2, 1, 2, 1, 1]
    unbroken = n_steps(column(1, 2, 4, 8), *(column(*[n] * 4, dtype=bool) for n in (0, 1)), 0.5, 3)
    assert [each.ravel().tolist() for each in unbroken] == [
        [3, 6, 8, 8],
        [0.125, 0.125, 0.25, 0.5],
        [3, 3, 2, 1],
    ]


def steps_of(offset=0):
    observations = np.arange(offset, offset + 7, dtype=np.float32).reshape(7, 1, 1)
    second = np.tile(np.float32([0, 1]), (6, 1, 1))
    return RolloutArrays(observations, second, None, REWARDS, TERMINATED, VALID, None)


def test_an_actors_errors_are_against_the_best_later_value():
    q = np.stack([VALUES, np.ones_like(VALUES)], axis=-1)
    steps = steps_of()
    targets = n_steps(steps.rewards, steps.terminated, steps.valid, gamma=0.5, n=3)
    errors = n_step_errors(q, steps.actions, targets)
    assert errors[VALID].tolist() == [1, 1, 5 + 0.25 * 6 - 1, 4 + 3 - 1, 5 + 5 - 1]


@pytest.mark.slow
def test_double_q_chooses_by_one_network_judges_by_the_other_and_holds_its_target_still():
    def error(q, later_q, target_q):
        return losses.double_q_errors(q, np.array([0]), 1.0, 0.5, later_q, target_q).sum()

    values = jnp.array([[2.0, 7]]), jnp.array([[1.0, 3]]), jnp.array([[100.0, 8]])
    assert error(*values) == 1 + 0.5 * 8 - 2
    gradients = jax.grad(error, argnums=(0, 1, 2))(*values)
    assert [each.tolist() for each in gradients] == [[[-1, 0]], [[0, 0]], [[0, 0]]]
    assert duelling(np.array([[10]]), np.array([[1, 2, 6]])).tolist() == [[8, 9, 13]]


def test_the_clip_removes_only_the_gain_from_moving_far():
    log_ratios, advantages = jnp.log(jnp.array([1.5, 1.5, 0.5, 0.5, 1.1])), np.r_[2, -2, 2, -2, 1.0]
    surrogate = losses.clipped_surrogate(log_ratios, advantages, clip=0.2)
    assert surrogate == approx(np.array([-2.4, 3, -1, 1.6, -1.1]))
    assert losses.policy_gradient(jnp.array(-2.0), 3) == 6
    assert losses.divergence(jnp.log(2)) == approx(1 - math.log(2))
    assert losses.total({"policy_loss": 1, "value_loss": 10, "entropy": 100}, 0.5, 0.01) == 5


def test_rows_that_are_not_valid_count_for_nothing():
    values, valid = jnp.array([1, 5, np.nan]), np.array([True, True, False])
    assert losses.mean_of(values, valid) == 3
    assert losses.standardised(values, valid)[:2].tolist() == [-1, 1]
    assert losses.mean_of(values, np.zeros(3, bool)) == 0


def test_a_score_clips_what_is_learnt_from_and_not_what_is_reported():
    accumulator = ReturnAccumulator(gamma=0.5, clip=2)
    assert accumulator.add([1.0, 8.0]) == ([1, 2], [1, 2.5])
    assert accumulator.add([-3.0]) == ([-2], [-0.75])
    assert (accumulator.total, accumulator.steps) == (6, 3)


@pytest.mark.parametrize(
    ("space", "outputs", "action", "chance", "entropy"),
    [
        (Discrete(2), [0, math.log(3)], [0, 1], 0.75, 0.5623),
        (MultiBinary((2,)), [0, math.log(3)], [1, 0], 0.125, 0.6931 + 0.5623),
        (
            MultiDiscrete((2,), "int64", (Discrete(2), Discrete(2))),
            [5, 5, 0, math.log(3)],
            [1, 0, 0, 1],
            0.375,
            0.6931 + 0.5623,
        ),
        (BoxActions((1,), "float32", (-1,), (1,)), [1], [3], 0.1210, 1.4189 + 0.6931),
    ],
)
def test_chances_and_entropies_agree_with_what_is_drawn(space, outputs, action, chance, entropy):
    outputs, action, log_std = np.float32(outputs), np.float32(action), np.log(np.float32([2]))
    for array in (np.asarray, jnp.asarray):
        log_prob = distributions.log_probs(space, array(outputs), log_std, action)
        assert np.exp(log_prob) == approx(chance, abs=1e-4)
        assert distributions.entropies(space, array(outputs), log_std) == approx(entropy, abs=2e-4)
    noise = distributions.noise(space, log_std, np.random.default_rng(0), 50_000)
    drawn = distributions.chosen(space, outputs + noise)
    assert -distributions.log_probs(space, outputs, log_std, drawn).mean() == approx(entropy, 0.01)


def test_each_actor_has_its_epsilon_and_explores_by_it():
    exploration = ApexExploration(ApexSettings())
    assert [exploration.epsilon(n, 8, version=0) for n in (0, 1, 7)] == approx([0.4, 0.16, 0.4**8])
    noise = distributions.epsilon_noise(4, 0.4, np.random.default_rng(0), 50_000)
    shares = distributions.chosen(Discrete(4), np.float32([0, 1e6, 0, 0]) + noise).mean(axis=0)
    assert shares == approx([0.1, 0.7, 0.1, 0.1], abs=0.01)


def test_a_sum_tree_draws_in_proportion():
    tree = SumTree(5)
    tree.set(np.arange(5), np.array([9, 0, 3, 0, 4]))
    tree.set(np.array([0]), np.array([1]))
    drawn = tree.draw(np.random.default_rng(0), 40_000)
    assert np.bincount(drawn) / 5000 == approx([1, 0, 3, 0, 4], rel=0.05)


def test_replay_keeps_the_newest_valid_steps_and_weighs_them_against_their_priority():
    def kept(offset):
        return Steps(steps_of(offset).observations, column(*range(6)), REWARDS, TERMINATED, VALID)

    replay, rng = Replay(12, kept(0), priority_exponent=0.5), np.random.default_rng(0)
    for offset in (0, 100, 200):
        targets = n_steps(REWARDS, TERMINATED, VALID, 0.5, 3)
        replay.add(kept(offset), targets, priorities_of(column(1, 1, -16, 1, 99, 1), 0.5))
    slots, drawn = replay.draw(rng, (1, 8000), importance_exponent=0.5)
    seen, later = drawn.observations.ravel(), drawn.later_observations.ravel()
    spans = {0: 2, 1: 2, 2: 4, 3: 4, 5: 6}
    assert replay.size == 10
    assert (drawn.actions.ravel() == seen % 100).all()
    assert set(zip(seen, later, strict=True)) == {
        (offset + row, offset + end) for offset in (100, 200) for row, end in spans.items()
    }
    is_urgent = seen % 100 == 2
    assert is_urgent.mean() == approx(0.5, abs=0.02)
    assert drawn.weights.ravel() == approx(np.where(is_urgent, 0.5, 1), 1e-4)
    replay.reprioritise(slots, np.where(seen == 105, 1e12, 0))
    assert set(replay.draw(rng, (2, 4), 0.5)[1].observations.ravel()) == {105}


@pytest.mark.parametrize("shape", [(9, 8, 2), (2, 9, 8), (9, 8)])
def test_actors_compute_what_the_learner_does(shape):
    architecture = Architecture(
        observations=BoxObservations(shape),
        actions=Discrete(3),
        hidden=(7,),
        activation="elu",
        observation_clip=2.0,
        convolutions=(Convolution(4, 3, 2), Convolution(5, 2, 1)),
        lstm=6,
    )
    model, rng = Model(architecture, shares_layers=True), np.random.default_rng(0)
    weights = model.weights(rng.normal(0, 0.3, model.size).astype(np.float32))
    observations = rng.normal(0, 3, (4, 2, math.prod(shape))).astype(np.float32)
    begins = np.array([[0, 0], [0, 0], [1, 0], [0, 0]], bool)
    first = rng.normal(size=(1, 2, 12)).astype(np.float32)
    expected, _ = jax.jit(JaxModel(model, 0.5, 1e-5).unroll)(
        weights, UpdateInputs(0.5, 0.7, 1, 1), Sequences(observations, begins, first)
    )
    for arithmetic in (NUMPY, BY_ROWS):
        layers, lstm_state = Layers(architecture, arithmetic), first[0]
        for row, seen in enumerate(observations):
            x = layers.normalise(seen, 0.5, 0.7)
            outputs, lstm_state = layers.outputs(weights, x, lstm_state * ~begins[row, :, None])
            assert outputs == approx(np.asarray(expected[row]), abs=1e-5)
