"""What an actor puts in a rollout at each way that an episode can end. No learner is needed."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Endless, Faulty, Follow, WithSpaces

from roving import RovingError
from roving.rl._collect import actor
from roving.rl._collect.actor import Order
from roving.rl._collect.rollout import Parameters, side_by_side
from roving.rl._envs.batch import MujocoEnvs
from roving.rl._planning import make_plan

pytestmark = pytest.mark.no_workers


class Stops(Endless):
    def __init__(self, terminated, truncated):
        self.flags = terminated, truncated

    def step(self, action):
        count, *_ = super().step(action)
        return count, 10 * count[0], *(flag and count[0] == 2 for flag in self.flags), {}


class Theatre:
    """A worker's stage, with parameters that are far from zero."""

    def __init__(self, env, rows, lanes=1, tuned=True, **settings):
        sizes = {"envs": lanes, "batch_steps": rows * lanes, "preset": False}
        plan = make_plan("ppo", env, sizes | settings, workers=1)
        env, size = plan.environment, plan.environment.observations.size
        self.script = actor.Script(
            env.make, plan.model, plan.settings.rollouts, plan.rules, 0, env.pixels, tuned
        )
        self.stage, self.lanes = actor._Stage(self.script), range(lanes)
        vector = np.random.default_rng(0).normal(0, 0.1, plan.model.size).astype(np.float32)
        self.parameters = Parameters(vector, np.zeros(size, "f"), np.ones(size, "f"), 0)

    def answer(self, number=0, lanes=None, **more):
        order = Order(lanes or self.lanes, (0, number), is_exact=True, **more)
        return self.stage.perform(order, self.parameters)

    def rollout(self, number=0, **more):
        return self.answer(number, **more).rollout


def rows_of(rollout):
    steps = rollout.steps
    parts = steps.observations, steps.rewards, steps.terminated, steps.valid
    return [part.ravel().astype(int).tolist() for part in parts]


def bits(rollout):
    return [part.tobytes() for part in (*rollout.steps, rollout.discounted)], sorted(
        episode[:3] for episode in rollout.episodes
    )


@pytest.mark.parametrize("truncated", [False, True])
def test_a_termination_is_followed_at_once_by_the_next_episode(truncated):
    rollout = Theatre(partial(Stops, True, truncated), rows=5).rollout()
    assert rows_of(rollout) == [[0, 1, 0, 1, 0, 1], [10, 20, 10, 20, 10], [0, 1, 0, 1, 0], [1] * 5]
    assert [episode[:2] for episode in rollout.episodes] == [(30, 2)] * 2


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (partial(Stops, False, True), {}),
        (partial(Stops, False, False), {"episode_steps": 2}),
        (lambda: gymnasium.wrappers.TimeLimit(Stops(False, False), 2), {}),
    ],
)
def test_a_cut_keeps_its_true_last_observation_even_across_rollouts(env, settings):
    theatre = Theatre(env, rows=5, gamma=0.5, **settings)
    first, second = theatre.rollout(0), theatre.rollout(1)
    assert rows_of(first) == [[0, 1, 2, 0, 1, 2], [10, 20, 0, 10, 20], [0] * 5, [1, 1, 0, 1, 1]]
    assert rows_of(second) == [[2, 0, 1, 2, 0, 1], [0, 10, 20, 0, 10], [0] * 5, [0, 1, 1, 0, 1]]
    assert second.discounted.ravel().tolist() == [0, 10, 25, 0, 10]
    assert [len(rollout.episodes) for rollout in (first, second)] == [2, 1]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("raise", "melted"), ("reward", "a reward of NaN"), ("inf", "an observation with NaN")],
)
def test_a_failed_step_is_left_out_and_those_before_it_are_kept(fault, words):
    rollout = Theatre(partial(Faulty, fault, share=1), rows=6).rollout()
    assert rows_of(rollout)[2:] == [[0] * 6, [1, 1, 0, 1, 1, 0]]
    assert all(np.isfinite(part).all() for part in rollout.steps)
    assert (rollout.steps.rewards != 0).ravel().tolist() == [1, 1, 0, 1, 1, 0]
    for episode in rollout.episodes:
        assert words in episode.failure.summary
        assert "at step 3" in episode.failure.summary


def test_an_environment_that_cannot_begin_ends_the_run():
    class Stuck(Follow):
        def reset(self, **arguments):
            raise OSError("no licence")

    with pytest.raises(RovingError, match=r"no licence.*10 episodes in a row"):
        Theatre(Stuck, rows=2).rollout()


@pytest.mark.parametrize(
    "actions",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[5, 0]]),
        spaces.MultiBinary(3),
        spaces.Box(-0.1, 0.2, (2,)),
        spaces.Box(0, 3, (2, 1), np.int32),
    ],
)
def test_every_kind_of_action_is_within_its_space(actions):
    observations = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, ()))
    rollout = Theatre(partial(WithSpaces, observations, actions), rows=20, lanes=2).rollout()
    assert rollout.steps.valid.all()
    assert len(np.unique(rollout.steps.rewards)) > 1


@pytest.mark.parametrize("task", ["Hopper-v5", "HalfCheetah-v5"])
def test_the_tuned_path_gives_gymnasiums_rollouts(task):
    settings = {"rows": 200, "lanes": 2, "episode_steps": 300 if "Cheetah" in task else 20}
    tuned, general = (Theatre(task, tuned=tuned, **settings) for tuned in (True, False))
    for number in range(2):
        assert bits(rollout := tuned.rollout(number)) == bits(general.rollout(number))
    assert not rollout.steps.valid.all()
    assert isinstance(tuned.stage._kept[tuned.lanes].actor._envs, MujocoEnvs)


@pytest.mark.parametrize(("env", "settings"), [(Follow, {"lstm": 4}), ("Hopper-v5", {})])
def test_actors_that_split_and_catch_up_go_on_as_the_unbroken_one_does(env, settings):
    unbroken = Theatre(env, rows=7, lanes=6, episode_steps=10 if settings else 14, **settings)
    history = []
    for number in range(6):
        answer = unbroken.answer(number)
        if history:
            parts = []
            for lanes in (range(1), range(1, 6)):
                other = actor._Stage(unbroken.script._replace(tuned=number == 2))
                order = Order(lanes, (0, number), is_exact=True, follows=(0, number - 1))
                assert other.perform(order, unbroken.parameters) is None
                trail = trail_of(history, lanes)
                parts.append(
                    other.perform(order._replace(trail=trail), unbroken.parameters).rollout
                )
            assert bits(side_by_side(parts)) == bits(answer.rollout)
        history.append(answer)


def trail_of(history, lanes):
    actions = np.concatenate([answer.rollout.steps.actions for answer in history])
    valid = np.concatenate([answer.rollout.steps.valid for answer in history])
    bookmarks = [history[-1].bookmarks[lane] for lane in lanes]
    taken = [actions[valid[:, lane], lane] for lane in lanes]
    return bookmarks, [
        each[len(each) - mark.steps :] for each, mark in zip(taken, bookmarks, strict=True)
    ]


@pytest.mark.parametrize("argument", ["ctrl_cost_weight", "healthy_reward"])
def test_a_reward_too_large_to_learn_from_fails_where_the_tuned_path_would_apply(argument):
    rollout = Theatre("Hopper-v5", rows=3, env_args={argument: 1e20}).rollout()
    assert not rollout.steps.valid.any()
    assert "gave a reward of" in rollout.episodes[0].failure.summary
