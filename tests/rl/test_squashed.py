"""Policies whose outputs are a Gaussian that tanh squashes into a box."""

import math
import pickle

import numpy as np
import pytest

from roving import rl
from roving.rl._policy import distributions
from roving.rl._policy.flat import sampler
from roving.rl._policy.layers import Architecture
from roving.rl._policy.spaces import BoxActions, BoxObservations, SquashedActions
from roving.rl._serving.schemas import Schemas

pytestmark = pytest.mark.pure

SPACE = SquashedActions(BoxActions((1,), "float32", (10.0,), (14.0,)))


def test_its_actions_follow_a_mean_and_a_deviation_that_depend_on_the_state():
    architecture = Architecture(
        observations=BoxObservations((2,)),
        actions=SPACE,
        hidden=(),
        activation="relu",
        bias=False,
        observation_clip=None,
    )
    numbers = map(np.float32, ([1, 0, 0, 1], [0, 0], [1, 1]))
    policy = pickle.loads(pickle.dumps(rl.Policy(architecture, *numbers)))
    state, rng = np.float32([0.5, math.log(0.3)]), np.random.default_rng(0)
    assert (
        policy.act(state)
        == policy.act_batch([state])[0]
        == pytest.approx([12 + 2 * math.tanh(0.5)])
    )

    sample = sampler(SPACE, rng, std=0.01)
    for actions in (
        policy.act_batch([state] * 4000, deterministic=False, rng=rng),
        np.array([sample(state) for _ in range(4000)]),
    ):
        before_tanh = np.arctanh((actions - 12) / 2)
        assert (before_tanh.mean(), before_tanh.std()) == pytest.approx((0.5, 0.3), abs=0.02)


def test_its_density_sums_to_one_and_stays_finite_at_the_bounds():
    outputs, squashed = np.array([0.5, math.log(0.7)]), np.linspace(-1, 1, 4001)[1:-1, None]
    densities = np.exp(distributions.log_probs(SPACE, outputs, None, np.arctanh(squashed)))
    assert densities.sum() / 2000 == pytest.approx(1, abs=1e-4)
    far = distributions.log_probs(SPACE, np.float32([30, 0]), None, np.float32([30]))
    assert far == pytest.approx(-0.5 * math.log(math.tau) + 60 - math.log(4))


def test_a_logged_action_is_kept_as_it_was_before_tanh():
    schemas = Schemas(BoxObservations((2,)), SPACE)
    assert np.tanh(schemas.action_row([13])) == pytest.approx([0.5])
    assert np.isfinite(schemas.action_row([14])).all()
