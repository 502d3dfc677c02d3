"""What clients' calls come to: replies, refusals, and the rollouts that a learner is given."""

import math
import random

import numpy as np
import pytest
from served import SWITCH, Desk, WouldWait, call

from roving.rl._collect.evaluator import EpisodeSpec
from roving.rl._policy.layers import Architecture, Convolution
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import BinnedActions, BoxActions, BoxObservations
from roving.rl._policy_files import load_saved
from roving.rl._serving.policies import InferenceOnly
from roving.rl._serving.requests import RequestError, read_call
from roving.rl._serving.schemas import Schemas
from roving.rl._serving.service import ServerSettings, Service
from roving.rl._train import open_folder
from roving.rl._training.training import Training

pytestmark = pytest.mark.pure

THROTTLE = {"type": "Box", "shape": [2], "low": -0.7, "high": 0.7}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path, gamma=0.5)


def refused(desk, *arguments, **fields):
    with pytest.raises(RequestError) as caught:
        desk(*arguments, **fields)
    return caught.value.status, caught.value.code


def test_episodes_are_packed_down_the_columns(desk):
    assert desk.play("ends", 10, 2) == {"return": 21, "steps": 2}
    desk.play("spills", 20, 3, truncated=True)
    desk.play("follows", 30, 3)
    steps, discounted, _, episodes, *_ = desk.clients.take()
    assert steps.observations[..., 0].T.tolist() == [[10, 11, 20, 21, 22], [22, 23, 30, 31, 32]]
    assert steps.valid.T.tolist() == [[1, 1, 1, 1], [1, 0, 1, 1]]
    assert steps.terminated.T.tolist() == [[0, 1, 0, 0], [0, 0, 0, 0]]
    assert steps.rewards.T.tolist() == [[10, 11, 20, 21], [22, 0, 30, 31]]
    assert discounted.T.tolist() == [[10, 16, 20, 31], [37.5, 0, 30, 46]]
    assert [(each.reward, each.steps) for each in episodes] == [(21, 2), (63, 3), (93, 3)]
    assert desk.clients.buffer.size == 1


@pytest.mark.parametrize("takes_every", [1, 40])
def test_each_step_of_overlapping_episodes_arrives_once_or_is_counted_as_dropped(desk, takes_every):
    rng, showing, sent, learnt = random.Random(0), {}, {}, {}
    for seen in range(1, 1500):
        name = rng.choice("abcde")
        if name not in showing:
            desk("start_episode", name)
        before = showing.pop(name, None)
        if before and rng.random() < 0.2:
            truncated = rng.random() < 0.5
            desk("end_episode", name, observation=[seen], reward=-seen, truncated=truncated)
            sent[before[0]] = before[1], -seen, seen if truncated else None
        else:
            showing[name] = (
                seen,
                desk("get_action", name, observation=[seen], reward=-seen)["action"],
            )
            sent |= {before[0]: (before[1], -seen, seen)} if before else {}
        assert desk.clients.buffer.size <= 16
        while seen % takes_every == 0 and desk.clients.queue_depth:
            steps = desk.clients.take().steps
            for row, column in np.argwhere(steps.valid):
                at, (now, later) = (row, column), steps.observations[row : row + 2, column, 0]
                assert now not in learnt
                outcome = None if steps.terminated[at] else later
                learnt[now] = steps.actions[at].argmax(), steps.rewards[at], outcome
    buffer = desk.clients.buffer
    assert learnt.items() <= sent.items()
    assert len(learnt) + buffer.size + buffer.dropped == len(sent)
    assert bool(buffer.dropped) == (takes_every > 1)


def test_a_slow_learner_gets_the_newest_steps(desk):
    desk.play("old", 0, 100)
    desk.publish(7)
    desk.play("new", 100, 16)
    assert desk.clients.take().version == 7
    assert desk.service.metrics()["dropped_steps"] == 100


def test_a_step_waits_for_its_next_observation_and_sums_its_rewards(tmp_path):
    desk = Desk(tmp_path, reward_clip=5)
    desk("start_episode")
    desk("log_returns", reward=100)
    for seen in range(8):
        desk("get_action", observation=[seen])
        desk("log_returns", reward=1)
        desk("log_returns", reward=2)
    with pytest.raises(WouldWait):
        desk.clients.take()
    assert desk("end_episode", reward=4) == {"return": 128, "steps": 8}
    assert desk.clients.take().steps.rewards.T.ravel().tolist() == [3] * 7 + [5]


def test_a_retry_counts_once_even_in_the_same_batch(desk):
    calls = [
        call("start_episode", "a", sequence=1),
        call("get_action", "a", observation=[0], sequence=2),
        call("log_returns", "a", reward=1, sequence=3),
        call("get_action", "a", observation=[1], reward=2, sequence=4),
        call("end_episode", "a", reward=4, sequence=9),
    ]
    answers = desk.service.answer([each for each in calls for _ in range(2)])
    assert answers[::2] == answers[1::2]
    assert answers[-1] == {"return": 7, "steps": 2}
    assert desk.clients.buffer.size == 2


def test_an_old_or_reused_sequence_is_refused(desk):
    desk("start_episode", sequence=5)
    assert refused(desk, "start_episode", sequence=77) == (409, "episode_open")
    desk("log_returns", reward=1, sequence=6)
    assert refused(desk, "log_returns", reward=2, sequence=6) == (409, "out_of_sequence")
    desk("log_returns", reward=1, sequence=7)
    assert refused(desk, "log_returns", reward=1, sequence=6) == (409, "out_of_sequence")


def test_empty_unknown_abandoned_and_twice_ended_episodes(tmp_path):
    desk = Desk(tmp_path, abandon_seconds=10, max_open_episodes=2)
    assert refused(desk, "get_action", observation=[0]) == (404, "unknown_episode")
    desk("start_episode")
    assert desk("end_episode") == {"return": 0, "steps": 0}
    assert refused(desk, "end_episode") == (409, "episode_ended")
    for name in ("busy", "silent"):
        desk("start_episode", name)
        desk("get_action", name, observation=[1])
        desk("get_action", name, observation=[2])
    assert refused(desk, "start_episode", "third") == (429, "too_many_episodes")
    desk.now = 9
    desk("log_returns", "busy", reward=0)
    desk.now = 11
    assert refused(desk, "end_episode", "silent") == (410, "episode_abandoned")
    desk("log_returns", "busy", reward=0)
    desk.play("third", 10, 6)
    rollout = desk.clients.take()
    assert rollout.steps.observations[:4, 0, 0].tolist() == [1, 2, 1, 2]
    assert rollout.steps.valid[:, 0].tolist() == [1, 0, 1, 0]
    assert [episode.steps for episode in rollout.episodes] == [6]
    assert desk.service.metrics()["abandoned_episodes"] == 1


@pytest.mark.parametrize(
    ("verb", "fields", "words"),
    [
        ("get_action", {"observation": [1, 2]}, r"shape \[2\]"),
        ("get_action", {"observation": 1}, "a list of"),
        ("get_action", {"observation": [[1]]}, "a list of"),
        ("get_action", {"observation": ["1"]}, "a list of"),
        ("get_action", {"observation": [None]}, "NaN"),
        ("get_action", {"observation": [math.nan]}, "NaN"),
        ("get_action", {"observation": [2e9]}, r"observation\[0\] is 2e\+09"),
        ("get_action", {"observation": [10**400]}, "observation"),
        ("get_action", {"observation": [1], "rewrd": 1}, "rewrd"),
        ("get_action", {"observation": [1], "reward": 1e9}, "add up"),
        ("get_action", {}, "observation"),
        ("log_action", {"observation": [1], "action": 2}, "from 0 to 1"),
        ("log_action", {"observation": [1], "action": 0.5}, "whole"),
        ("log_returns", {"reward": math.inf}, "infinity"),
        ("log_returns", {"reward": -1e10}, "reward"),
        ("end_episode", {"truncated": True}, "last observation"),
        ("end_episode", {"observation": [], "reward": 3}, "shape"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(desk, verb, fields, words):
    desk("start_episode")
    desk("get_action", observation=[0])
    desk("log_returns", reward=5)
    with pytest.raises(RequestError, match=words) as caught:
        desk(verb, **{"reward": 1, "sequence": 1} | fields)
    assert caught.value.status in (400, 422)
    assert desk.clients.buffer.size == 0
    assert desk("end_episode", sequence=1) == {"return": 5, "steps": 1}


@pytest.mark.parametrize(
    "body", [b"[]", b"\x80\x04K\x01.", b'{"episode_id": "\xff"}', b"[" * 10**5]
)
def test_a_body_that_is_no_call_is_refused(body):
    for wrapped in (body, b'{"observation": ' + body):
        with pytest.raises(RequestError):
            read_call("/get_action", wrapped)


def test_parts_and_images_become_the_learners_rows(tmp_path):
    pair = {"type": "Tuple", "spaces": [SWITCH, {"type": "MultiDiscrete", "nvec": [2, 3]}]}
    parts = {"type": "Dict", "spaces": {"z": {"type": "MultiBinary", "n": 2}, "pair": pair}}
    schemas = Desk(tmp_path, observations=parts).service.schemas
    row = schemas.observation_row({"z": [True, 0], "pair": [1.0, [0, 2]]})
    assert row.tolist() == [0, 1, 1, 0, 0, 0, 1, 1, 0]
    for wrong in ({"z": [0, 0]}, {"z": [0, 0], "pair": [1]}, {"z": [0, 0], "pair": [1, [2, 2]]}, 3):
        with pytest.raises(RequestError):
            schemas.observation_row(wrong)
    image = {"type": "Box", "shape": [1, 2], "dtype": "uint8"}
    schemas = Desk(tmp_path, observations=image).service.schemas
    assert schemas.observation_row([[0, 255]]).dtype == np.uint8
    with pytest.raises(RequestError, match="from 0 to 255"):
        schemas.observation_row([[0, 256]])


def test_a_box_is_learnt_from_unclipped_and_a_logged_action_as_it_was(tmp_path):
    desk = Desk(tmp_path, actions=THROTTLE)
    desk("start_episode")
    assert desk("log_action", observation=[0], action=[0.7, -0.25]) == {}
    given = [desk("get_action", observation=[0])["action"] for _ in range(8)]
    steps = desk.clients.take().steps
    actions = steps.actions.transpose(1, 0, 2).reshape(8, 2)
    assert actions[0] == pytest.approx([0.7, -0.25])
    assert abs(actions).max() > 0.7
    assert actions[1:].clip(-0.7, 0.7) == pytest.approx(np.array(given[:7]))
    standard_normal = -0.5 * (actions**2).sum(axis=1) - math.log(math.tau)
    assert steps.log_probs.T.ravel() == pytest.approx(standard_normal, abs=1e-5)


def test_without_training_actions_are_the_best_and_nothing_is_kept(tmp_path):
    desk = Desk(tmp_path, actions=THROTTLE)
    policy = desk.config.build().model.policy(*desk.parameters[:3])
    desk("start_episode", training_enabled=False)
    for seen in range(10):
        action = desk("get_action", observation=[seen])["action"]
        assert action == pytest.approx(policy.act([seen]), abs=1e-6)
    assert desk("end_episode", reward=3) == {"return": 3, "steps": 10}
    assert desk.clients.buffer.size == 0
    assert desk.clients.play(policy, [EpisodeSpec(0)]) == []


def test_an_evaluation_is_enough_new_episodes_of_the_policys_own(tmp_path):
    desk = Desk(tmp_path, eval_episodes=2)

    def evaluation():
        return [
            episode.reward for episode in desk.clients.play(None, [EpisodeSpec(0), EpisodeSpec(1)])
        ]

    desk.play("a", 1, 1)
    desk("start_episode", "expert")
    desk("log_action", "expert", observation=[0], action=1)
    desk("end_episode", "expert", reward=500)
    assert evaluation() == []
    desk.play("b", 2, 1)
    desk.play("c", 3, 1, truncated=True)
    assert evaluation() == [2, 3]
    assert evaluation() == []


def test_an_episode_of_dqn_is_evaluated_though_epsilon_has_fallen_meanwhile(tmp_path):
    desk = Desk(tmp_path, "dqn", eval_episodes=1)
    desk("start_episode")
    desk("get_action", observation=[0])
    desk.publish(5)
    desk("end_episode", reward=3)
    assert [episode.reward for episode in desk.clients.play(None, [EpisodeSpec(0)])] == [3]


@pytest.mark.slow
def test_an_early_policy_is_not_kept_as_the_best_if_later_ones_cannot_be_evaluated(tmp_path):
    desk = Desk(tmp_path, eval_episodes=1, epochs=1)
    desk.play("own", 0, 8)
    desk("start_episode")

    def log_more(metrics):
        kept.append(training.best and training.best.iteration)
        for _ in range(12):
            desk("log_action", observation=[0], action=1)
        return metrics["iteration"] == 6

    kept = []
    desk.clients.algorithm.attach(desk.clients)
    with open_folder(desk.config) as folder:
        training = Training(folder, desk.clients.algorithm)
        training.run(log_more, lambda: None)
    assert kept == [1] * 5 + [None]
    assert load_saved(desk.config.path).iteration == 6


def test_apex_explores_by_episode_and_gives_priorities(tmp_path):
    desk = Desk(tmp_path, "apex", epsilon=0.5, epsilon_exponent=70)
    for name in "ab":
        desk("start_episode", name)
    wild, tame = (
        {desk("get_action", name, observation=[1])["action"] for _ in range(40)} for name in "ab"
    )
    assert (len(wild), len(tame)) == (2, 1)
    assert desk.clients.take().errors.shape == (4, 2)


BOX = BoxActions((2,), "float32", (-9, -9), (9, 9))
COMMON = {"observations": BoxObservations((4, 4)), "activation": "elu", "observation_clip": 2.0}


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture(actions=BOX, hidden=(), bias=False, **COMMON),
        Architecture(actions=BinnedActions(BOX, (-1, 0, 1)), hidden=(5,), bias=True, **COMMON),
        Architecture(
            actions=BOX, hidden=(5,), lstm=3, convolutions=(Convolution(2, 3, 1),), **COMMON
        ),
    ],
)
def test_an_inference_only_policy_acts_in_batches_as_it_does_alone(architecture):
    rng = np.random.default_rng(0)
    numbers = [rng.normal(0, 0.5, n).astype("f4") for n in (architecture.parameter_count, 16, 16)]
    alone = {name: Policy(architecture, *numbers) for name in "abc"}
    schemas = Schemas(architecture.observations, architecture.actions)
    service = Service(InferenceOnly(alone["a"]), schemas, ServerSettings())
    started = service.answer([call("start_episode", name) for name in alone])
    assert not any(reply["training_enabled"] for reply in started)
    for names in ("abc", "ca", "bcb"):
        seen = rng.normal(size=(len(names), 4, 4)).tolist()
        calls = [call("get_action", n, observation=o) for n, o in zip(names, seen, strict=True)]
        for each, reply in zip(calls, service.answer(calls), strict=True):
            expected = alone[each.episode_id].act(each.observation)
            assert reply["action"] == pytest.approx(expected, abs=1e-5)
    assert (service.metrics()["actions"], service.metrics()["batches"]) == (8, 4)


def moments_after(desk, *batches):
    """The learner's statistics of observations, after a client has sent these batches of 8."""
    algorithm = desk.clients.algorithm
    algorithm.learn = lambda state, rollout: (state, {})
    state = algorithm.initial_state()
    for batch in batches:
        desk("start_episode")
        for seen in batch:
            desk("get_action", observation=[seen])
        desk("end_episode")
        state, _ = algorithm.learn_batch(state, desk.clients.take())
    return state.observations.normaliser(0.01)


@pytest.mark.parametrize(
    ("sent", "counted"),
    [
        ([[1, 2, 1e9, 3, 1, -1e6, 2, 3]], [1, 2, 3, 3, 1, 1, 2, 3]),
        ([[0, 1] * 4, [1] * 7 + [1e9]], [0, 1] * 4 + [1] * 8),
        ([[1, 2] * 3 + [1, 90]], None),
        ([[0] * 7 + [1e6]], None),
        ([[0, 1] * 4, [1e6] * 8], None),
    ],
    ids=["wild", "wild among constants", "large", "rare", "moved"],
)
def test_only_a_wild_observation_is_kept_out_of_the_normaliser(desk, sent, counted):
    mean, scale = moments_after(desk, *sent)
    counted = counted or sent
    assert (mean[0], 1 / scale[0]) == pytest.approx((np.mean(counted), np.std(counted)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "impala", "appo"])
def test_logged_actions_train_the_policy_only_where_it_has_no_steps_of_its_own(tmp_path, name):
    desk = Desk(tmp_path, name, batch_steps=8, hidden=(), normalize_advantages=False)
    algorithm = desk.clients.algorithm
    state = algorithm.initial_state()

    def change_after(logged, action):
        """Eight episodes of one step, of which so many are logged."""
        for index in range(8):
            desk("start_episode")
            if index < logged:
                desk("log_action", observation=[index], action=action)
            else:
                desk("get_action", observation=[index])
            desk("end_episode", reward=index + 1)
        after, _ = algorithm.learn_batch(state, desk.clients.take())
        change = np.asarray(after.train_state.parameters - state.train_state.parameters)
        return np.split(change, [algorithm.architecture.parameter_count])

    def with_its_own_step(action):
        desk.clients._rng = np.random.default_rng(0)
        return change_after(7, action)

    (policy, values), (other_policy, _) = with_its_own_step(0), with_its_own_step(1)
    assert policy.any()
    assert values.any()
    assert policy == pytest.approx(other_policy)
    assert change_after(8, 0)[0] != pytest.approx(change_after(8, 1)[0])


@pytest.mark.parametrize(
    ("sent", "counted"),
    [
        ([[1, 2, 1, 2], [1, -1e6, 1e9, 1]], [1, 2, 1, 2, 1, -2, 2, 1]),
        ([[1, 2], [1, 1e6], [1e6, 1, 1, 1]], [1, 2, 1, 2, 1e6, 1, 1, 1]),
        ([[0, 0, 0, 0], [0, 0, 0, 1e6]], [0] * 7 + [1e6]),
        ([[1, 2, 1, 2], [1, 150, 1, 1]], [1, 2, 1, 2, 1, 150, 1, 1]),
        ([[1], [1e6] * 1015], [1e6] * 8),
    ],
    ids=["wild", "jackpot again", "sparse", "large", "endless"],
)
def test_one_episodes_wild_rewards_do_not_set_the_scale(tmp_path, sent, counted):
    desk, rollouts = Desk(tmp_path, gamma=0), []
    for rewards in sent:
        desk("start_episode")
        for reward in rewards:
            desk("get_action", observation=[0])
            desk("log_returns", reward=reward)
        assert desk("end_episode")["return"] == sum(rewards)
    while desk.clients.queue_depth:
        rollouts.append(desk.clients.take())
    algorithm = desk.clients.algorithm
    algorithm.learn = lambda state, rollout: (state, {})
    state, _ = algorithm.learn_batch(algorithm.initial_state(), rollouts[-1])
    mean, scale = state.returns.normaliser(1e-3)
    assert (mean[0], 1 / scale[0]) == pytest.approx((np.mean(counted), max(np.std(counted), 1e-3)))
