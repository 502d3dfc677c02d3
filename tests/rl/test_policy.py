import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from toy_envs import Endless, Faulty, Follow, WithSpaces

from roving import RovingError, rl
from roving.rl._collect.evaluator import Evaluator
from roving.rl._configure import configure
from roving.rl._envs.environment import actions_of, observations_of
from roving.rl._policy.layers import Architecture, Convolution
from roving.rl._policy.mlp import FastMlp, StackedMlps
from roving.rl._policy.spaces import (
    BinnedActions,
    BoxActions,
    BoxObservations,
    Discrete,
    scaled,
    shifted,
)

pytestmark = pytest.mark.pure

WIDE = BoxActions((1,), "float32", (-100.0,), (100.0,))


def architecture(**changes):
    plain = {"observations": BoxObservations((2,)), "actions": WIDE, "hidden": ()}
    plain |= {"activation": "tanh", "bias": False, "observation_clip": None}
    return Architecture(**plain | changes)


def policy(parameters, mean=(0, 0), scale=(1, 1), **changes):
    numbers = (np.array(each, np.float32) for each in (parameters, mean, scale))
    return rl.Policy(architecture(**changes), *numbers)


def evaluator(env, **settings):
    config = configure("ars", env, settings)
    made = Evaluator(env, config.build().architecture, config.build().env_spec)
    made.load(arbitrary(config.build().architecture))
    return made


def arbitrary(architecture, seed=0, action_std=None):
    rng, size = np.random.default_rng(0), architecture.observations.size
    normaliser = rng.normal(0, 0.3, size), rng.uniform(0.5, 2, size)
    parameters = np.random.default_rng(seed).normal(size=architecture.parameter_count)
    return rl.Policy(architecture, *map(np.float32, (parameters, *normaliser)), action_std)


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
    chooser = policy([0, 0, 0, 0, 0, np.log(3)], actions=Discrete(2), bias=True)
    actions, extras = sample(chooser, np.zeros((4000, 2)))
    assert actions.mean() == pytest.approx(0.75, abs=0.03)
    assert_allclose(np.exp(extras["log_probs"]), np.where(actions, 0.75, 0.25), rtol=1e-5)
    assert_allclose(extras["outputs"][0], [0, np.log(3)], rtol=1e-6)
    assert_array_equal(sample(chooser, np.zeros((4000, 2)))[0], actions)
    assert chooser.act_batch(np.zeros((50, 2))).all()


def sample(acting, observations):
    rng = np.random.default_rng(0)
    return acting.act_batch(observations, deterministic=False, rng=rng, return_extras=True)


@pytest.mark.parametrize(("learnt", "std"), [(None, 0.01), (np.float32([2]), 2)])
def test_stochastic_box_actions_are_gaussian_around_the_best(learnt, std):
    acting = arbitrary(architecture(), action_std=learnt)
    actions, extras = sample(acting, np.ones((4000, 2)))
    distances = (actions - acting.act([1, 1]))[:, 0] / std
    assert (distances.mean(), distances.std()) == pytest.approx((0, 1), abs=0.05)
    densities = np.exp(-(distances**2) / 2) / (std * np.sqrt(2 * np.pi))
    assert_allclose(np.exp(extras["log_probs"]), densities, rtol=1e-3)


@pytest.mark.parametrize("activation", ["tanh", "relu", "lrelu", "elu"])
@pytest.mark.parametrize("hidden", [(), (7, 3)])
@pytest.mark.parametrize(("bias", "clip"), [(True, None), (False, None), (True, 1.0)])
def test_the_fast_mlp_equals_the_general_forward_pass(activation, hidden, bias, clip):
    shape = architecture(activation=activation, hidden=hidden, bias=bias, observation_clip=clip)
    rows = np.random.default_rng(1).normal(size=(3, 2)).astype(np.float32)
    fast, alone, general = FastMlp(shape, rows=3), [], []
    fast.observations[:] = rows
    stack = None
    for index in range(3):
        each = arbitrary(shape, seed=index)
        fast.load(each.parameters, each.observation_mean, each.observation_scale)
        stack = stack or StackedMlps(fast, 3)
        stack.copy_to(index)
        alone.append(fast.forward(index).copy())
        general.append(each.forward(rows, np.zeros((3, 0)))[0][index])
    stack.observations[:] = rows
    assert fast.is_folded == (clip is None)
    assert_allclose(alone, general, rtol=1e-5, atol=1e-5)
    assert_array_equal(stack.forward(slice(0, 3))(), alone)
    assert_array_equal(stack.forward(1)(), alone[1])


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(4, start=-2), spaces.Discrete(3, start=1)),
        (spaces.Box(0, 255, (3, 2), np.uint8), spaces.Box(10, 30, (2, 2), np.float64)),
        (spaces.Box(-1, 1, ()), spaces.Box(-9, 9, ())),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)),
        (
            spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)] * 2), b=spaces.Box(-1, 1, (2,))),
            spaces.MultiDiscrete([[2, 3]], start=[[5, 0]]),
        ),
    ],
)
def test_a_batch_gets_the_actions_that_its_observations_get_alone(observations, actions):
    origin = np.array([0.5 if observations.shape == () else 0])
    ours = shifted(observations_of("", observations), origin), scaled(actions_of("", actions))
    acting = arbitrary(architecture(observations=ours[0], actions=ours[1], hidden=(4,)))
    batches, members = (gymnasium.vector.utils.batch_space(s, 6) for s in (observations, actions))
    batches.seed(0)
    batch = batches.sample()
    listed = list(gymnasium.vector.utils.iterate(batches, batch))
    for given in batch, listed:
        assert_allclose(acting.act_batch(given), [acting.act(each) for each in listed], atol=1e-4)
        assert acting.act_batch(given) in members
        assert acting.act_batch(given, deterministic=False) in members


def test_a_batch_of_binned_actions_is_among_the_bins():
    acting = arbitrary(architecture(actions=BinnedActions(WIDE, (-1, 0, 0.5))))
    batch = np.random.default_rng(0).normal(size=(50, 2))
    best = acting.act_batch(batch)
    assert_array_equal(best, [acting.act(each) for each in batch])
    assert set(best.ravel()) == {-100, 0, 50}
    assert 0 < abs(sample(acting, batch)[0] - best).max() < 0.1


def test_each_row_of_a_batch_has_a_recurrent_state_that_can_be_reset():
    layers = {"convolutions": (Convolution(2, 2, 1),), "lstm": 3, "bias": True}
    shape = architecture(observations=BoxObservations((3, 3)), **layers)
    together, *alone = (arbitrary(shape) for _ in range(4))
    together.reset([1])  # There is no state yet.
    batches = np.random.default_rng(0).normal(size=(4, 3, 3, 3))
    for batch, rows in zip(batches, ([], [2], [True, False, False], None), strict=True):
        expected = [each.act(observation) for each, observation in zip(alone, batch, strict=True)]
        assert_array_equal(together.act_batch(batch), expected)
        together.reset(rows)
        for index in range(3) if rows is None else np.arange(3)[rows]:
            alone[index].reset()
    first, second = together.act_batch(batch[:2]), together.act_batch(batch[:2])
    assert (first != second).all()
    with ThreadPoolExecutor(1) as thread:
        assert_array_equal(thread.submit(together.act_batch, batch[:2]).result(), first)
    with pytest.raises(RovingError, match=r"state of 2 episodes, and was given 3.*reset"):
        together.act_batch(batch)
    with pytest.raises(RovingError, match="do not fit the last batch, of 2"):
        together.reset([True, False, True])


@pytest.mark.parametrize(
    "batch",
    [[], 1.0, [1, 2], [[1, 2, 3]], [[1, 2], [1]], [[np.nan, 0]], [[1e300, 0]], [["a", "b"]]],
)
def test_a_wrong_batch_is_refused(batch):
    with pytest.raises(RovingError, match=r"one or more observations of shape \(2,\)"):
        policy([1, 1]).act_batch(batch)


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
    playing = evaluator(lambda: WithSpaces(observations, actions), episode_steps=20)
    episode = playing.play(0, observe=True)
    assert episode.failure is None
    assert episode.steps == 20


def test_statistics_cover_each_observation_acted_on_however_long_the_episode():
    episode = evaluator(Endless, episode_steps=600).play(0, observe=True)
    assert (episode.reward, episode.steps, episode.hit_limit) == (600, 600, True)
    assert episode.observations.samples == 600
    assert_array_equal(episode.observations.mean, [299.5])
    assert_allclose(episode.observations.squared_deviations, [600 * np.arange(600).var()])


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.wrappers.ClipAction])
def test_an_episode_is_the_one_that_gymnasium_plays(wrap):
    def make():
        return wrap(gymnasium.make("Pendulum-v1", max_episode_steps=300))

    playing, env = evaluator(make), make()
    acting = arbitrary(playing.architecture)
    observation, _ = env.reset(seed=4)
    rewards, truncated = [], False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(acting.act(observation))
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
    episode = evaluator(lambda: Faulty(fault, share=1)).play(7, observe=True)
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
    assert evaluator(wrong).play(7).failure.summary.startswith(evidence)


def test_an_environment_that_exits_fails_only_its_episode():
    quitter = type("Quitter", (Follow,), {"step": lambda *_: sys.exit(3)})
    assert evaluator(quitter).play(7).failure.summary.startswith("raised SystemExit: 3 (")


class FirstAllowed(rl.Policy):
    def __init__(self, offset):
        self.offset = offset

    def act_batch(self, observations, *, mask, **how):
        return mask.argmax(axis=1) + observations["x"][:, 0] + self.offset


def test_a_policy_of_ones_own_needs_only_act_batch():
    own = pickle.loads(pickle.dumps(FirstAllowed(100)))
    own.reset()
    assert own.act({"x": [10]}, mask=[0, 1, 1]) == 111
    assert "FirstAllowed" in repr(own)
