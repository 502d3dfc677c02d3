"""Ratings, the pool of opponents, and who is seated where, on worked numbers."""

import math

import numpy as np
import pytest

from roving.rl._league.opponents import Opponent, chances, joined, rating_from
from roving.rl._league.self_play import Drawn
from roving.rl._training.training import Best

pytestmark = pytest.mark.pure


def test_a_rating_is_the_one_that_expects_the_points_taken():
    # With the drawn game that is added, these are 10 points of 11.
    assert rating_from([0], [0.95], [10]) == pytest.approx(400, abs=0.1)
    assert rating_from([0], [1], [100]) == pytest.approx(400 * math.log10(201), abs=0.1)
    assert rating_from([0, 800], [10 / 11, 1 / 11], [10**6] * 2) == pytest.approx(400, abs=0.1)
    assert rating_from([0, 500], [0.5, 0.5], [0, 10]) == pytest.approx(500, abs=0.1)


def test_harder_opponents_are_drawn_more_often_and_none_is_forgotten():
    pool = tuple(Opponent(None, n, 0, points) for n, points in enumerate([1, 0.8, 0.3]))
    assert chances(pool) == pytest.approx(np.array([0.01, 0.05, 0.5]) / 0.56)


def test_the_pool_is_bounded_and_spans_the_whole_run():
    pool = ()
    for iteration in range(1, 1001):
        pool = joined(pool, Opponent(None, iteration, 0), 16)
        assert (len(pool), pool[-1].iteration) == (min(iteration, 16), iteration)
    ages = [1000 - each.iteration for each in pool]
    for low, high in (1, 5), (5, 25), (25, 125), (125, 1000):
        assert sum(low <= age < high for age in ages) >= 2, ages
    assert [each.iteration for each in joined(pool, Opponent(None, 1001, 0), 1)] == [1001]


def test_past_policies_take_either_side_of_their_share_of_the_games():
    seeds = np.random.default_rng(0).integers(2**31, size=40_000)
    drawn = Drawn((), past_share=0.2, opening_moves=3)
    seats, counts = np.unique(drawn.seat(seeds), axis=0, return_counts=True)
    assert seats.tolist() == [[-1, -1], [-1, 0], [-1, 1], [0, -1], [1, -1]]
    assert counts / 40_000 == pytest.approx([0.8, 0.05, 0.05, 0.05, 0.05], abs=0.01)
    openings = drawn.opening(seeds[drawn.seat(seeds)[:, 0] == 1])
    assert np.bincount(openings) / len(openings) == pytest.approx([0.25] * 4, abs=0.04)
    assert (drawn._replace(past_share=0).seat(seeds) == -1).all()
    assert (drawn._replace(past_share=1).seat(seeds).max(axis=1) >= 0).all()


def test_the_best_is_the_latest_whose_rating_is_near_the_highest():
    best, kept = Best(None, 0, 0, 100, 0, 100), []
    for iteration, rating in enumerate([500, 480, 460, 470, 520, 489], 1):
        best = best.or_newer(Best(None, iteration, -iteration, rating, 0, rating))
        kept.append(best.iteration)
    assert kept == [1, 2, 2, 4, 5, 5]


def test_until_is_a_win_rate_up_to_1_and_otherwise_a_rating():
    best = Best(None, 1, return_mean=0.95, rating=300, win_rate=0.9)
    assert [best.has_reached(x) for x in (0.9, 0.92, 300, 301)] == [True, False, True, False]
    assert Best(None, 1, return_mean=0.95).has_reached(0.92)
