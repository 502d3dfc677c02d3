"""Actions and observations far from the numbers that suit a network."""

import math
import pickle
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from served import Desk
from toy_envs import WithSpaces

from roving import rl
from roving.rl._collect.survey import first_observations, survey
from roving.rl._configure import configure
from roving.rl._envs.environment import actions_of
from roving.rl._policy.flat import decoder
from roving.rl._policy.spaces import BinnedActions, origin_of, scaled
from roving.rl._serving.client import _array_maker
from roving.rl._serving.policies import ActionRequest, InferenceOnly
from roving.rl._serving.schemas import Schemas

KEPT = Path(__file__).parent / "format-1"
LINE, SWITCH = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
EPOCH = 1.7e9


def box(low, high, dtype=np.float64):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


MIXED = box([15, 0, -1e6, 1e9, 100], [30, 1e-4, 1e6, 1e9 + 2, np.inf])
MIXED_BEST = np.array([[19, 2e-5, -5e5, 1e9 + 0.5, 100.5], [26, 8e-5, 5e5, 1e9 + 1.5, 101.5]])
WHOLE_BEST = np.array([[102], [108]])


class Signal(gymnasium.Env):
    """Shows one of two signs, each with its best action. The other's best earns -1."""

    def __init__(self, observation_space, signs, action_space=SWITCH, best=(0, 1)):
        self.observation_space, self.action_space = observation_space, action_space
        self.signs, self.best = signs, np.array(best)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 4
        return self.show(), {}

    def step(self, action):
        assert action in self.action_space
        misses = abs(action - self.best[self.sign]) / (self.best[1] - self.best[0])
        self.left -= 1
        return self.show(), -float(np.mean(misses)), self.left == 0, False, {}

    def show(self):
        self.sign = int(self.np_random.integers(2))
        return self.signs[self.sign]


def clock(actions=SWITCH, best=(0, 1)):
    space = spaces.Dict(time=spaces.Tuple([box([0], [np.inf])]), mode=SWITCH)
    signs = [{"time": (np.array([EPOCH + late]),), "mode": 0} for late in (0, 30)]
    return Signal(space, signs, actions, best)


def board(high=2, shape=(3, 3)):
    signs = np.zeros((2, *shape), np.uint8)
    signs[0].flat[0] = signs[1].flat[1] = 1
    return Signal(spaces.Box(0, high, shape, np.uint8), signs)


def served(policy, observation):
    schemas, policy = (
        Schemas(policy.architecture.observations, policy.architecture.actions),
        InferenceOnly(policy),
    )
    request = ActionRequest(policy.begin(False), schemas.observation_row(observation), None)
    return _array_maker()(policy.act([request])[0].action.tolist())


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (
            box([15, -1, 0], [30, 1, 1e-6], np.float32),
            [[15, -1, 0], [22.5, 0, 5e-7], [30, 1, 1e-6]],
        ),
        (box([-100, -2, 7], [100, 2, 7]), [[-100, -1, 7], [0, 0, 7], [100, 1, 7]]),
        (box([5, -np.inf, -9], [np.inf, 0, np.inf]), [[5, -2, -1], [6, -1, 0], [7, 0, 1]]),
        (box([10, -(2**63)], [20, 2**63 - 1], np.int64), [[10, -1], [15, 0], [20, 1]]),
    ],
)
def test_outputs_from_minus_one_to_one_span_a_box(space, actions):
    decode = decoder(scaled(actions_of("env", space)))
    outputs = np.repeat(np.float32([[-1], [0], [1]]), space.shape[0], axis=1)
    assert_allclose(decode(outputs), actions, rtol=1e-6)
    assert all(decode(row) in space for row in 9 * outputs)


@pytest.mark.parametrize("reach", [0.4, 1, 2, 3, np.inf])
def test_the_boxes_of_the_presets_are_not_scaled(reach):
    space = actions_of("env", spaces.Box(-reach, reach, (2,)))
    assert scaled(space) == space


def test_bins_keep_their_digits_in_a_distant_box():
    binned = BinnedActions(scaled(actions_of("env", box([1e9], [1e9 + 2]))), (-1, 0.5))
    assert decoder(binned)(np.float32([0, 1])).tolist() == [1e9 + 1.5]


@pytest.mark.parametrize(("settings", "expected"), [({}, 1), ({"action_std": 25}, 0.25)])
def test_a_deviation_that_is_given_is_in_the_units_of_the_actions(settings, expected):
    config = configure("ppo", partial(WithSpaces, LINE, box([-100], [100])), settings)
    assert_allclose(
        config.build().model.weights(config.build().starting_point()[0])["log_std"],
        math.log(expected),
    )


@pytest.mark.parametrize(
    ("algorithm", "actions", "best", "settings"),
    [
        ("es", MIXED, MIXED_BEST, {"hidden": 8}),
        ("ars", box([100], [110], np.int64), WHOLE_BEST, {}),
        ("ppo", MIXED, MIXED_BEST, {"batch_steps": 256, "learning_rate": 3e-3, "hidden": 16}),
    ],
)
@pytest.mark.slow
def test_distant_actions_are_learnt_from_distant_observations(
    algorithm, actions, best, settings, tmp_path
):
    env = partial(clock, actions, best)
    train = partial(rl.train, algorithm, env, workers=1, eval_every=2, **settings)
    assert train(out=tmp_path / "a", until=-0.4, steps=60_000).return_mean > -0.6
    policy = pickle.loads(pickle.dumps(rl.load_policy(tmp_path / "a")))
    for sign, wanted in zip(env().signs, best, strict=True):
        action = policy.act(sign)
        assert (abs(action - wanted) < 0.35 * (best[1] - best[0])).all()
        as_json = {"mode": 0, "time": [sign["time"][0].tolist()]}
        assert_allclose(served(policy, as_json) - wanted, action - wanted, atol=1e-5, rtol=1e-4)

    for config in (
        configure(algorithm, env, settings | {"eval_every": 2}, out=tmp_path / "a"),
        configure(algorithm, env, settings | {"init_from": tmp_path / "a"}, out=tmp_path / "b"),
    ):
        assert config.build().architecture == policy.architecture


@pytest.mark.long
def test_a_board_of_bytes_is_learnt(tmp_path):
    settings = {"batch_steps": 256, "steps": 1500, "workers": 1}
    assert rl.train("ppo", board, out=tmp_path, **settings).return_mean == 0


@pytest.mark.parametrize(
    ("env", "is_image"),
    [
        (board, False),
        (partial(board, 255), False),
        (partial(board, 255, (128,)), False),
        (partial(board, 2, (19, 19)), False),
        (partial(board, 255, (19, 19)), False),
        (partial(WithSpaces, spaces.Box(0, 255, (8, 8, 3), np.uint8), SWITCH), True),
    ],
)
def test_only_an_image_goes_without_a_running_normaliser(env, is_image):
    config = configure("ppo", env, {})
    assert (
        config.fitted_to(survey(config.environment, 1).sample).build().tracks_observations
        != is_image
    )


@pytest.mark.parametrize("look", [first_observations, lambda env: survey(env, 1).sample])
@pytest.mark.parametrize(
    ("dtype", "settings", "is_shifted"),
    [
        (np.float64, {}, True),
        (np.int64, {}, True),
        (np.float32, {}, False),
        (np.float64, {"normalize": False}, False),
    ],
)
def test_only_numbers_that_float32_would_blur_get_an_origin(look, dtype, settings, is_shifted):
    signs = np.array([[EPOCH, 500, -EPOCH], [EPOCH + 30, 501, EPOCH]], dtype)
    config = configure("es", partial(Signal, spaces.Box(-2e9, 2e9, (3,), dtype), signs), settings)
    origin = origin_of(config.fitted_to(look(config.environment)).build().architecture.observations)
    assert_allclose(origin, [EPOCH * is_shifted, 0, 0], atol=30, rtol=0)


def test_a_server_learns_from_a_logged_action_as_from_its_own(tmp_path):
    desk = Desk(tmp_path, actions={"type": "Box", "shape": [1], "low": 10, "high": 30})
    desk("start_episode")
    desk("log_action", observation=[0], action=[25])
    given = [desk("get_action", observation=[0])["action"] for _ in range(8)]
    outputs = desk.clients.take().steps.actions.transpose(1, 0, 2).reshape(8, 1)
    assert_allclose((20 + 10 * outputs).clip(10, 30), [[25], *given[:7]], rtol=1e-6)


def test_a_run_of_the_first_release_keeps_its_unscaled_spaces():
    policy, signs = rl.load_policy(KEPT / "unscaled"), board().signs
    weights, (mean, scale) = policy.parameters, (policy.observation_mean, policy.observation_scale)
    assert_array_equal([mean, scale], np.float32([[0] * 9, [1 / 255] * 9]))
    for sign in signs:
        assert_allclose(policy.act(sign), weights[:9] @ sign.ravel() / 255 + weights[9], rtol=1e-5)


@pytest.mark.slow
def test_a_run_of_the_first_release_resumes_unscaled(tmp_path):
    shutil.copytree(KEPT / "unscaled", tmp_path, dirs_exist_ok=True)
    before = rl.load_policy(tmp_path)
    env = partial(WithSpaces, board().observation_space, spaces.Box(-1, 30, (1,)))
    settings = {"cnn": (), "hidden": (), "batch_steps": 64, "episode_steps": 4, "eval_episodes": 1}
    result = rl.train("ppo", env, workers=1, steps=200, out=tmp_path, **settings)
    assert result.metrics[-1]["iteration"] > 2
    assert result.policy.architecture == before.architecture
    assert_array_equal(result.policy.observation_scale, before.observation_scale)
