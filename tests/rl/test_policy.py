import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from toy_envs import Endless, Faulty, Follow, WithSpaces

from roving import RovingError, rl
from roving.rl._collect.evaluator import Evaluator
from roving.rl._planning import make_plan
from roving.rl._policy.mlp import Architecture, Network
from roving.rl._policy.spaces import BoxActions, BoxObservations, Discrete

pytestmark = pytest.mark.no_workers

WIDE = BoxActions((1,), "float32", (-100.0,), (100.0,))


def architecture(**changes):
    plain = {"observations": BoxObservations((2,)), "actions": WIDE, "hidden": ()}
    plain |= {"activation": "tanh", "bias": False, "observation_clip": None}
    return Architecture(**plain | changes)


def policy(parameters, mean=(0, 0), scale=(1, 1), **changes):
    numbers = (np.array(each, np.float32) for each in (parameters, mean, scale))
    return rl.Policy(architecture(**changes), *numbers)


def player(env, **settings):
    plan = make_plan("ars", env, settings)
    made = Evaluator(env, plan.architecture, plan.rules)
    parameters = np.random.default_rng(0).normal(0, 5, plan.architecture.parameter_count)
    size = plan.architecture.observations.size
    made.network.load(parameters, np.zeros(size), np.ones(size))
    return made


def test_observations_are_normalised_then_clipped():
    numbers = {"parameters": [1, 10], "mean": [1, 0], "scale": [0.5, 2]}
    assert policy(**numbers).act([5, 4]) == [2 + 80]
    assert policy(**numbers, observation_clip=5.0).act([5, 4]) == [2 + 50]


def test_a_mean_far_from_zero_costs_no_precision():
    far = policy([0.3, 0.7, 2], mean=[1e6, 0], scale=[100, 1], bias=True)
    assert_allclose(far.act([1e6, 1]), [2.7], rtol=1e-6)
    near = policy([0.3, 0.7, 2], mean=[1, 0], scale=[100, 1], bias=True)
    assert_allclose(near.act([1, 1]), [2.7], rtol=1e-5)


@pytest.mark.parametrize(
    ("activation", "expected"), [("relu", 2 * 2 + 7), ("tanh", 2 * np.tanh(2) + np.tanh(-1) + 7)]
)
def test_an_mlp(activation, expected):
    layers = [1, 0, 0, -1, *[1, 1], *[2, 1], 7]
    mlp = policy(layers, hidden=(2,), bias=True, activation=activation)
    assert_allclose(mlp.act([1, 2]), [expected], rtol=1e-6)


def test_actions_stay_in_bounds_and_are_the_callers_to_keep():
    linear = policy([1, 0])
    first, second = linear.act([1e6, 0]), linear.act([-1e6, 0])
    assert (first, second) == ([100], [-100])


def test_a_discrete_action_counts_from_the_start_of_its_space():
    chooser = policy([1, 0, 0, 1], actions=Discrete(2, start=5))
    assert [chooser.act([1, 0]), chooser.act([0, 1])] == [5, 6]


def test_stochastic_discrete_actions_follow_the_softmax():
    network = Network(architecture(actions=Discrete(2), bias=True))
    network.load(np.array([0, 0, 0, 0, 0, np.log(3)]), np.zeros(2), np.ones(2))
    act = network.see_and_act(np.random.default_rng(0), std=0)
    assert np.mean([act([0, 0], 0) for _ in range(4000)]) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("observation", [[1, 2, 3], 1.0, [[1, 2]], [np.nan, 0], ["a", "b"]])
def test_a_wrong_observation_is_refused(observation):
    with pytest.raises(RovingError, match=r"one observation of shape \(2,\)"):
        policy([1, 1]).act(observation)


@pytest.mark.parametrize("observation", [2, np.inf, [0]])
def test_a_wrong_discrete_observation_is_refused(observation):
    with pytest.raises(RovingError, match="cannot act on this observation"):
        policy([1, 1], observations=Discrete(2)).act(observation)


def test_a_used_policy_can_be_pickled_and_shared_between_threads():
    adder = policy([1, 1])
    with ThreadPoolExecutor(4) as threads:
        sums = list(threads.map(lambda x: adder.act([x % 50, 1])[0], range(2000)))
    assert sums == [x % 50 + 1 for x in range(2000)]
    assert pickle.loads(pickle.dumps(adder)).act([2, 3]) == [5]


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(4, start=-2), spaces.Discrete(3, start=1)),
        (spaces.Box(0, 255, (3, 2, 2), np.uint8), spaces.Box(-0.1, 0.1, (2, 2), np.float64)),
        (spaces.Box(-1, 1, ()), spaces.Box(-3, 3, (2,), np.int32)),
        (spaces.Box(-1, 1, (2,)), spaces.Box(-np.inf, np.inf, (1,))),
        (spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, ())),
    ],
)
def test_any_box_or_discrete_space_can_be_played(observations, actions):
    playing = player(lambda: WithSpaces(observations, actions), episode_steps=20)
    episode = playing.play(0, observe=True)
    assert episode.failure is None
    assert episode.steps == 20


def test_statistics_cover_each_observation_acted_on_however_long_the_episode():
    episode = player(Endless, episode_steps=600).play(0, observe=True)
    assert (episode.reward, episode.steps, episode.hit_limit) == (600, 600, True)
    assert episode.observations.samples == 600
    assert_array_equal(episode.observations.mean, [299.5])
    assert_allclose(episode.observations.squared_deviations, [600 * np.arange(600).var()])


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.wrappers.ClipAction])
def test_an_episode_is_the_one_that_gymnasium_plays(wrap):
    def make():
        return wrap(gymnasium.make("Pendulum-v1", max_episode_steps=300))

    playing, env = player(make), make()
    observation, _ = env.reset(seed=4)
    rewards, truncated = [], False
    while not truncated:
        playing.network.see(observation)
        observation, reward, _, truncated, _ = env.step(playing.network.act())
        rewards.append(reward)
    episode = playing.play(4)
    assert (episode.steps, episode.reward) == (300, pytest.approx(sum(rewards)))


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        ("raise", "raised RuntimeError: the simulator melted ("),
        ("reward", "gave a reward of NaN"),
        ("nan", "gave an observation with NaN or infinity"),
        ("-inf", "gave an observation with NaN or infinity"),
    ],
)
def test_a_failure_ends_the_episode_and_gives_no_statistics(fault, evidence):
    episode = player(lambda: Faulty(fault, share=1)).play(7, observe=True)
    assert episode.failure.summary.startswith(evidence)
    assert episode.failure.summary.endswith("at step 3 of the episode with seed 7")
    assert episode.observations is None


@pytest.mark.parametrize(
    ("method", "answer", "evidence"),
    [
        ("reset", np.zeros(2), "gave a ndarray from reset() in place of (observation, info)"),
        ("reset", (np.zeros(1), {}), "gave an observation of shape (1,) in place of (2,)"),
        ("step", (0.0, 0, True, False, {}), "gave an observation of shape () in place of (2,)"),
        ("step", (np.zeros(2), 0, False, {}), "broke Gymnasium's interface (not enough values"),
        ("step", (np.zeros(2), None, False, False, {}), "broke Gymnasium's interface"),
        ("step", (np.zeros(3), 0, False, False, {}), "broke Gymnasium's interface"),
    ],
)
def test_an_answer_of_the_wrong_form_is_described(method, answer, evidence):
    wrong = type("Wrong", (Follow,), {method: lambda *_, **__: answer})
    assert player(wrong).play(7).failure.summary.startswith(evidence)


def test_an_environment_that_exits_fails_only_its_episode():
    quitter = type("Quitter", (Follow,), {"step": lambda *_: sys.exit(3)})
    assert player(quitter).play(7).failure.summary.startswith("raised SystemExit: 3 (")


def test_a_policy_that_the_first_release_pickled_still_acts():
    policy = pickle.loads(Path(__file__).with_name("first-release-policy.pickle").read_bytes())
    assert [policy.act(0), policy.act(1)] == [0.25, 0.5]
