"""The algorithms on numbers small enough to check by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from roving.rl._algorithms.ars import Ars, ArsSettings
from roving.rl._algorithms.es import Es, EsSettings
from roving.rl._algorithms.pgpe import Pgpe, PgpeSettings
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import NoiseTable, Stream, seeds
from roving.rl._math.search import (
    SearchState,
    adam,
    ars_weights,
    centered_ranks,
    clipup,
    es_weights,
    pgpe_mean_gradient,
    pgpe_sigma_gradient,
    sgd,
)

pytestmark = pytest.mark.pure


def vector(*values):
    return np.array(values, np.float32)


def at(*parameters):
    return SearchState(vector(*parameters), {}, 0)


def test_ranks_ignore_the_size_of_returns():
    ranks = centered_ranks(np.array([[10, -3], [1e9, 4]]))
    assert_allclose(ranks, [[1 / 6, -1 / 2], [1 / 2, -1 / 6]])


def test_ties_share_their_rank():
    assert_allclose(centered_ranks(np.array([7.0, 7, 1, 7, 9])), [0, 0, -0.5, 0, 0.5])


def test_es_weights_are_rank_differences_over_the_episodes():
    assert_allclose(es_weights(np.array([[10, -3], [4, 1e9]])), [1 / 6, -1 / 6])


def test_ars_keeps_the_directions_with_the_best_side_and_scales_by_their_spread():
    fitness = np.array([[3.0, 2], [1, 7], [7, 1]])
    # The kept returns 1, 7, 7, 1 have a standard deviation of 3.
    assert_allclose(ars_weights(fitness, 2), [0, -6 / (2 * 3), 6 / (2 * 3)])


def test_equal_returns_push_nowhere():
    flat = np.full((3, 2), 500.0)
    assert not es_weights(flat).any()
    assert not ars_weights(flat, 2).any()


def test_sgd_follows_the_running_mean_of_the_gradient():
    first = sgd(at(1), vector(4), step_size=0.5, momentum=0.75)
    second = sgd(first, vector(-8), step_size=0.5, momentum=0.75)
    assert first.parameters == [1 + 0.5 * 1]
    assert second.parameters == [1.5 + 0.5 * (0.75 - 2)]


def test_adam_first_moves_by_the_step_size_whatever_the_gradient():
    first = adam(at(0, 0), vector(100, -0.01), step_size=0.1, momentum=0.9)
    assert_allclose(first.parameters, [0.1, -0.1], rtol=1e-4)


def test_adam_corrects_the_bias_of_both_moments():
    first = adam(at(0), vector(1), step_size=0.1, momentum=0.9)
    second = adam(first, vector(3), step_size=0.1, momentum=0.9)
    mean, square = 0.39 / 0.19, 0.009999 / 0.001999
    assert_allclose(second.parameters, [0.1 + 0.1 * mean / square**0.5], rtol=1e-5)


def test_an_ars_step():
    settings = ArsSettings(directions=2, best_directions=1, step_size=0.1)
    directions = [vector(9, 9), vector(1, -2)]
    after, _ = Ars.update(settings, at(1, 1), directions, np.array([[0.0, 1], [5, 1]]))
    assert_allclose(after.parameters, [1 + 0.1 * 2 * 1, 1 + 0.1 * 2 * -2], rtol=1e-6)


def test_an_es_step_with_weight_decay():
    settings = EsSettings(optimizer="sgd", momentum=0, step_size=0.1, weight_decay=0.25)
    before = at(2, 0)
    after, _ = Es.update(settings, before, [vector(0, 4)], np.array([[1.0, 2]]))
    assert_allclose(after.parameters, [2 - 0.1 * 0.25 * 2, 0.1 * -0.5 * 4], rtol=1e-6)
    assert_array_equal(before.parameters, [2, 0])


def test_adam_takes_its_second_decay_and_epsilon_from_the_settings():
    settings = EsSettings(step_size=1, momentum=0, weight_decay=0, adam_beta2=0.75, adam_epsilon=1)
    after, gradient = Es.update(settings, at(0), [vector(8)], np.array([[2.0, 1]]))
    assert_array_equal(gradient, [4])
    assert_allclose(after.parameters, [0.5 * 4 / (2 + 1)], rtol=1e-6)


def test_shaping_by_sign_takes_the_values_as_they_are():
    _, gradient = Es.update(EsSettings(shaping="sign"), at(0), [vector(1)], np.array([[10.0, 2]]))
    assert_array_equal(gradient, [4])


def test_clipup_ignores_the_gradients_size_and_limits_the_speed():
    step = {"step_size": 1, "momentum": 0.9, "max_speed": 1.5}
    first = clipup(at(0, 0), vector(3e-30, 4e-30), **step)
    second = clipup(first, vector(300, 400), **step)
    coasting = clipup(first, vector(0, 0), **step)
    assert_allclose(first.parameters, [0.6, 0.8], rtol=1e-6)
    assert_allclose(second.parameters, [0.6 * 2.5, 0.8 * 2.5], rtol=1e-6)
    assert_allclose(coasting.parameters, [0.6 * 1.9, 0.8 * 1.9], rtol=1e-6)


# Their ranks are [[1/2, 1/6], [-1/2, -1/6]].
PGPE_FITNESS = np.array([[9.0, 5], [0, 1]])


def test_the_pgpe_gradients():
    arguments = PGPE_FITNESS, [vector(2, 0), vector(1, 3)], vector(0.5, 2)
    assert_allclose(
        pgpe_mean_gradient(*arguments), [0.5 * (2 - 1) / 12, 2 * (0 - 3) / 12], rtol=1e-6
    )
    assert_allclose(
        pgpe_sigma_gradient(*arguments), [0.5 * (3 - 0) / 6, 2 * (-1 - 8) / 6], rtol=1e-6
    )


def test_pgpe_changes_the_noise_by_at_most_a_share():
    settings = PgpeSettings(noise_std=1, noise_std_step=0.2, noise_std_max_change=0.2)
    before = Pgpe.start_search(settings, vector(0, 0))
    after, _ = Pgpe.update(settings, before, [vector(2, 0), vector(1, 3)], PGPE_FITNESS)
    assert_allclose(after.sigma, [1 + 0.2 * 3 / 6, 1 - 0.2], rtol=1e-6)


def test_merged_moments_equal_those_of_all_the_rows_even_far_from_zero():
    rows = 1e8 + np.random.default_rng(0).normal(size=(50, 3))
    merged = Moments.empty(3)
    for part in np.split(rows, [1, 20]):
        merged = merged.merge(Moments.of(part))
    assert merged.samples == 50
    assert_allclose(merged.mean, rows.mean(axis=0), rtol=1e-14)
    assert_allclose(merged.squared_deviations / 50, rows.var(axis=0), rtol=1e-6)


def test_the_normaliser_does_not_blow_up_a_constant_feature():
    mean, scale = Moments.of(np.array([[1.0, 5], [5, 5]])).normaliser(min_std=0.1)
    assert_allclose([mean, scale], [[3, 5], [0.5, 10]])
    assert_array_equal(Moments.empty(1).normaliser(min_std=0.1), [[0], [1]])


def test_seeds_depend_on_the_index_and_not_on_how_many_are_drawn():
    assert seeds(1, Stream.TRAINING, 2, 9)[:3] == seeds(1, Stream.TRAINING, 2, 3)
    others = [(1, Stream.TRAINING, 2), (2, Stream.TRAINING, 1), (1, Stream.EVALUATION, 2)]
    assert len({seed for key in others for seed in seeds(*key, 5)}) == 15


def test_a_direction_is_standard_normal_and_the_same_in_every_process():
    direction = NoiseTable(3, 10_000)[2**31 - 1]
    assert_array_equal(direction, NoiseTable(3, 10_000)[2**31 - 1])
    assert direction.shape == (10_000,)
    assert_allclose([direction.mean(), direction.std()], [0, 1], atol=0.05)
