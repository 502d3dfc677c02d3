"""Spaces as flat vectors, and environments with arguments and wrappers."""

import json
import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from small_runs import train
from toy_envs import WithSpaces

from roving import rl
from roving._errors import UsageError
from roving.rl._collect.evaluation import refuse_other_spaces
from roving.rl._collect.evaluator import Evaluator
from roving.rl._collect.survey import random_policy
from roving.rl._configure import configure
from roving.rl._envs.environment import actions_of, observations_of
from roving.rl._evaluate import evaluate_run
from roving.rl._policy.flat import decoder, encode, sampler
from roving.rl._policy.layers import Architecture
from roving.rl._policy.spaces import BinnedActions

BOX = spaces.Box(-1, 1, (1,))
NESTED = spaces.Dict(
    arm=spaces.Box(-9, 9, (2, 1)),
    mode=spaces.Tuple([spaces.Discrete(2, start=5), spaces.MultiBinary(2)]),
    keys=spaces.MultiDiscrete([2, 3], start=[0, -1]),
)
OBSERVATION = {"keys": np.array([1, -1]), "arm": [[3], [4]], "mode": (6, [1, 0])}


def vector(*values):
    return np.array(values, np.float32)


def test_parts_lie_end_to_end_with_choices_one_hot():
    space = observations_of("env", NESTED)
    encode(space, OBSERVATION, out := np.full(space.size, np.nan, np.float32))
    flat = {"arm": [3, 4], "mode": [0, 1, 1, 0], "keys": [0, 1, 1, 0, 0]}
    assert_array_equal(out, [number for key in NESTED for number in flat[key]])


@pytest.mark.parametrize(
    ("space", "outputs", "action"),
    [
        (spaces.MultiDiscrete([2, 3], start=[10, -1]), (1, 0, 0, 0, 7), [10, 1]),
        (spaces.MultiDiscrete([[2], [2]], dtype=np.int8), (0, 1, 1, 0), [[1], [0]]),
        (spaces.MultiBinary([1, 3]), (0.1, -2, np.nan), [[1, 0, 0]]),
    ],
)
def test_the_best_action(space, outputs, action):
    decoded = decoder(actions_of("env", space))(vector(*outputs))
    assert decoded in space
    assert (decoded.tolist(), decoded.dtype) == (action, space.dtype)


def test_bins_are_scaled_to_each_actions_bounds():
    box = actions_of("env", spaces.Box(vector(0, -4), vector(10, 4)))
    assert_allclose(decoder(BinnedActions(box, (-1, 0.5, 1)))(vector(0, 1, 0, 1, 0, 0)), [7.5, -4])


def test_binary_actions_are_sampled_by_their_sigmoid():
    sample = sampler(actions_of("env", spaces.MultiBinary(2)), np.random.default_rng(0), 0)
    assert_allclose(np.mean([sample(vector(0, 1)) for _ in range(2000)], 0), [0.5, 0.73], atol=0.03)


@pytest.mark.parametrize(("activation", "expected"), [("lrelu", -0.2), ("elu", np.exp(-1) - 1)])
def test_activations_below_and_above_zero(activation, expected):
    settings = {"hidden": 1, "bias": False, "activation": activation}
    architecture = configure("es", partial(WithSpaces, BOX, BOX), settings).build().architecture
    policy = rl.Policy(architecture, vector(1, 1), vector(0), vector(1))
    for actions in [policy.act([-1]), policy.act([0.5])], policy.act_batch([[-1], [0.5]]):
        assert_allclose(actions, [[expected], [0.5]], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": (6,)}, "has no part 1"),
        ({"arm": 3}, "cannot reshape array of size 1"),
        ({"keys": [1, 2]}, "observation 2 is outside"),
        ({"arm": [np.nan, 1]}, "NaN"),
    ],
)
def test_a_wrong_part_is_named_by_a_policy_and_by_an_evaluator(change, message):
    class Wrong(WithSpaces):
        def reset(self, *, seed=None, options=None):
            return OBSERVATION | change, {}

    config = configure("es", partial(Wrong, NESTED, BOX), {"episode_steps": 1})
    with pytest.raises(UsageError, match=message):
        random_policy(config.build().architecture).act(OBSERVATION | change)
    evaluator = Evaluator(
        config.environment.make, config.build().architecture, config.build().env_spec
    )
    assert message in evaluator.play(0).failure.summary


@pytest.mark.parametrize(
    ("actions", "best"), [(spaces.MultiDiscrete([3, 2]), [2, 1]), (spaces.MultiBinary(2), [1, 1])]
)
@pytest.mark.slow
def test_it_learns_with_nested_observations(actions, best, tmp_path):
    env = partial(WithSpaces, NESTED, actions)
    result = train("pgpe", env, tmp_path, episode_steps=2, steps=1200, workers=1)
    policy = pickle.loads(pickle.dumps(rl.load_policy(tmp_path)))
    assert policy.act(OBSERVATION).tolist() == best
    stored = json.loads(json.dumps(result.policy.architecture.to_facts()))
    assert Architecture.from_facts(stored) == policy.architecture


def test_arguments_and_wrappers_apply_in_training_and_again_in_evaluation(tmp_path):
    wrappers = ["TimeAwareObservation", {"ClipReward": {"min_reward": 2, "max_reward": 3}}]
    changes = {"env_args": {"max_episode_steps": 7}, "wrappers": wrappers, "workers": 1}
    result = train("ars", "Pendulum-v1", tmp_path, steps=1, **changes)
    assert result.policy.architecture.observations.size == 4
    assert result.metrics[0]["return_mean"] == 14
    assert evaluate_run(tmp_path, episodes=1)[1].return_mean == 14
    with pytest.raises(UsageError, match="env_args was"):
        train("ars", "Pendulum-v1", tmp_path, **changes | {"env_args": {"max_episode_steps": 8}})


@pytest.mark.pure
@pytest.mark.parametrize(
    ("kind", "space", "words"),
    [
        ("actions", spaces.Discrete(3, start=1), "a choice from 1 to 3"),
        ("actions", spaces.MultiBinary(2), "bits of shape (2,)"),
        ("actions", spaces.MultiDiscrete([2, 3]), "int64 choices of shape (2,) from 0 to [1, 2]"),
        ("actions", spaces.Box(-0.4, 2, (2,)), "float32 numbers of shape (2,) from -0.4 to 2"),
        ("observations", spaces.Dict(arm=BOX), "the parts {'arm': numbers of shape (1,)}"),
    ],
)
def test_other_spaces_are_named_in_plain_words(kind, space, words):
    trained = configure("ppo", "CartPole-v1", {}).build()
    read = actions_of if kind == "actions" else observations_of
    with pytest.raises(UsageError) as caught:
        refuse_other_spaces(
            replace(trained.environment, **{kind: read("", space)}), trained.architecture
        )
    before = "a choice from 0 to 1" if kind == "actions" else "numbers of shape (4,)"
    assert f"They were {before}, and are now {words}. " in str(caught.value)
