"""What an actor puts in a rollout at each way that an episode can end. No learner is needed."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Endless, Faulty, Follow, WithSpaces

from roving import RovingError, rl
from roving.rl._collect import actor
from roving.rl._collect.actor import RolloutRequest
from roving.rl._collect.mujoco_evaluator import BatchEnvFactory
from roving.rl._collect.rollout import Parameters, side_by_side
from roving.rl._configure import configure
from roving.rl._envs.mujoco import MujocoBatchEnv

pytestmark = pytest.mark.pure


class Stops(Endless):
    def __init__(self, terminated, truncated):
        self.flags = terminated, truncated

    def step(self, action):
        count, *_ = super().step(action)
        return count, 10 * count[0], *(flag and count[0] == 2 for flag in self.flags), {}


class Worker:
    """A worker's actor host, with parameters that are far from zero."""

    def __init__(self, env, rows, envs=1, tuned=True, **settings):
        sizes = {"envs": envs, "batch_steps": rows * envs, "preset": False}
        config = configure("ppo", env, sizes | settings, workers=1)
        env, size = config.environment, config.environment.observations.size
        self.config = actor.ActorConfig(
            env.make,
            config.build().model,
            config.build().rollouts,
            config.build().env_spec,
            0,
            env.pixels,
            tuned,
        )
        self.host, self.envs = actor.ActorHost(self.config), range(envs)
        vector = (
            np.random.default_rng(0).normal(0, 0.1, config.build().model.size).astype(np.float32)
        )
        self.parameters = Parameters(vector, np.zeros(size, "f"), np.ones(size, "f"), 0)

    def result(self, number=0, envs=None, **more):
        request = RolloutRequest(envs or self.envs, (0, number), is_exact=True, **more)
        return self.host.collect(request, self.parameters)

    def rollout(self, number=0, **more):
        return self.result(number, **more).rollout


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
    rollout = Worker(partial(Stops, True, truncated), rows=5).rollout()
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
def test_a_truncation_keeps_its_true_last_observation_even_across_rollouts(env, settings):
    worker = Worker(env, rows=5, gamma=0.5, **settings)
    first, second = worker.rollout(0), worker.rollout(1)
    assert rows_of(first) == [[0, 1, 2, 0, 1, 2], [10, 20, 0, 10, 20], [0] * 5, [1, 1, 0, 1, 1]]
    assert rows_of(second) == [[2, 0, 1, 2, 0, 1], [0, 10, 20, 0, 10], [0] * 5, [0, 1, 1, 0, 1]]
    assert second.discounted.ravel().tolist() == [0, 10, 25, 0, 10]
    assert [len(rollout.episodes) for rollout in (first, second)] == [2, 1]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("raise", "melted"), ("reward", "a reward of NaN"), ("inf", "an observation with NaN")],
)
def test_a_failed_step_is_left_out_and_those_before_it_are_kept(fault, words):
    rollout = Worker(partial(Faulty, fault, share=1), rows=6).rollout()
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
        Worker(Stuck, rows=2).rollout()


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
    rollout = Worker(partial(WithSpaces, observations, actions), rows=20, envs=2).rollout()
    assert rollout.steps.valid.all()
    assert len(np.unique(rollout.steps.rewards)) > 1


@pytest.mark.parametrize("task", ["Hopper-v5", "HalfCheetah-v5"])
def test_the_fast_path_gives_gymnasiums_rollouts(task):
    settings = {"rows": 200, "envs": 2, "episode_steps": 300 if "Cheetah" in task else 20}
    tuned, general = (Worker(task, tuned=tuned, **settings) for tuned in (True, False))
    for number in range(2):
        assert bits(rollout := tuned.rollout(number)) == bits(general.rollout(number))
    assert not rollout.steps.valid.all()
    assert isinstance(tuned.host._kept[tuned.envs].actor._envs, MujocoBatchEnv)


@pytest.mark.parametrize(("env", "settings"), [(Follow, {"lstm": 4}), ("Hopper-v5", {})])
def test_actors_that_split_and_catch_up_go_on_as_the_unbroken_one_does(env, settings):
    unbroken = Worker(env, rows=7, envs=6, episode_steps=10 if settings else 14, **settings)
    history = []
    for number in range(6):
        result = unbroken.result(number)
        if history:
            parts = []
            for envs in (range(1), range(1, 6)):
                other = actor.ActorHost(unbroken.config._replace(tuned=number == 2))
                request = RolloutRequest(envs, (0, number), is_exact=True, follows=(0, number - 1))
                assert other.collect(request, unbroken.parameters) is None
                action_log = action_log_of(history, envs)
                parts.append(
                    other.collect(
                        request._replace(action_log=action_log), unbroken.parameters
                    ).rollout
                )
            assert bits(side_by_side(parts)) == bits(result.rollout)
        history.append(result)


def action_log_of(history, envs):
    actions = np.concatenate([result.rollout.steps.actions for result in history])
    valid = np.concatenate([result.rollout.steps.valid for result in history])
    cursors = [history[-1].cursors[index] for index in envs]
    taken = [actions[valid[:, index], index] for index in envs]
    return cursors, [
        each[len(each) - cursor.steps :] for each, cursor in zip(taken, cursors, strict=True)
    ]


@pytest.mark.parametrize("argument", ["ctrl_cost_weight", "healthy_reward"])
def test_a_reward_too_large_to_learn_from_fails_where_the_fast_path_would_apply(argument):
    rollout = Worker("Hopper-v5", rows=3, env_args={argument: 1e20}).rollout()
    assert not rollout.steps.valid.any()
    assert "gave a reward of" in rollout.episodes[0].failure.summary


class BatchedStops(rl.BatchEnv):
    """What `Stops` does, for all the environments at once."""

    def __init__(self, count, ending):
        self.observations = np.zeros((count, 1), np.float32)
        self.taken, self.ending = np.zeros(count, int), ending

    def reset(self, seeds):
        self.observations[list(seeds)] = self.taken[list(seeds)] = 0
        return {}

    def step(self, actions, indices):
        self.observations[indices] += 1
        return {index: self.ending for index in indices if self.observations[index] == 2}

    def take_rewards(self, index):
        first, self.taken[index] = self.taken[index], self.observations[index, 0]
        return [10.0 * (step + 1) for step in range(first, self.taken[index])]

    def close(self):
        self.observations = None


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_actor_can_step_any_batch_env(ending):
    worker = Worker(partial(Stops, ending == "terminated", True), rows=5, envs=3)
    _, model, spec, env_spec, *_ = worker.config
    own = actor.Actor(BatchedStops(3, ending), model, spec, env_spec)
    behaviour = actor.Behaviour(model, spec, worker.parameters)
    for number in range(2):
        rollout = own.roll_out(behaviour, [np.random.default_rng(0)], 0)
        assert rows_of(rollout) == rows_of(worker.rollout(number))


@pytest.mark.parametrize("tuned", [False, True])
def test_a_batch_env_plays_gymnasiums_episodes(tuned):
    make, model, _, env_spec, *_ = Worker("Hopper-v5", rows=1).config
    envs = BatchEnvFactory(make, model.architecture, env_spec, pixels=False, tuned=tuned)(3)
    assert isinstance(envs, rl.BatchEnv)
    assert isinstance(envs, MujocoBatchEnv) == tuned
    actions = np.float32([[1, 1, 1], [0, 0, 0], [-0.5, 0.2, 0]])
    assert envs.reset({0: 5, 2: 6}) == {}
    envs.step(actions, [0, 2])  # The next reset drops these rewards.
    assert envs.reset({0: 7, 2: 8}) == {}
    references = {0: make(), 2: make()}
    rewards = {0: [], 2: []}
    for index, seed in (0, 7), (2, 8):
        assert (envs.observations[index] == np.float32(references[index].reset(seed=seed)[0])).all()
    while references:
        endings = envs.step(actions, list(references))
        for index, env in list(references.items()):
            observation, reward, terminated, *_ = env.step(actions[index])
            rewards[index].append(reward)
            assert (envs.observations[index] == np.float32(observation)).all()
            assert endings.get(index) == ("terminated" if terminated else None)
            if terminated:
                del references[index]
                assert envs.take_rewards(index) == rewards[index]
                assert envs.take_rewards(index) == []
    envs.close()
