"""What an actor puts in a rollout at each way that an episode can end. No learner is needed."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Endless, Faulty, Follow, WithSpaces

from roving import RovingError, rl
from roving.rl._collect.actor import ActionLog, Actor
from roving.rl._collect.actor_host import ActorConfig, ActorHost, RolloutRequest
from roving.rl._collect.behaviour import Behaviour, Draws
from roving.rl._collect.evaluator import Evaluator
from roving.rl._collect.rollout import Parameters, side_by_side
from roving.rl._collect.survey import random_policy
from roving.rl._configure import configure
from roving.rl._envs.batch import EnvCall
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
        self.config = ActorConfig(
            env.make,
            config.build().model,
            config.build().rollouts,
            config.build().env_spec,
            0,
            env.pixels,
            tuned,
        )
        self.host, self.envs = ActorHost(self.config), range(envs)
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
    assert isinstance(tuned.host._kept[tuned.envs].actor.envs, MujocoBatchEnv)


class Scaled(Follow):
    """Its episodes depend on what calls have set, both when they begin and at each step."""

    scale = 1

    def grow(self, by):
        self.scale += by

    def draw(self):
        return self.scale * super().draw()


@pytest.mark.parametrize(
    ("env", "envs", "settings"),
    [
        (Follow, 6, {"lstm": 4, "episode_steps": 10}),
        (Scaled, 6, {"episode_steps": 10}),
        ("Hopper-v5", 6, {"episode_steps": 14}),
        ("CartPole-v1", 40, {"episode_steps": 14}),
    ],
)
def test_actors_that_split_and_catch_up_go_on_as_the_unbroken_one_does(env, envs, settings):
    unbroken, log, calls = Worker(env, rows=7, envs=envs, **settings), ActionLog(), ()
    for number in range(6):
        if env is Scaled:
            calls += (EnvCall(number + 1, "grow", (0.5,)),)
        result = unbroken.result(number, calls=calls)
        if number:
            parts = []
            for part in (range(1), range(1, 3), range(3, envs)):
                other = ActorHost(unbroken.config._replace(tuned=number == 2))
                request = RolloutRequest(
                    part, (0, number), is_exact=True, follows=(0, number - 1), calls=calls
                )
                assert other.collect(request, unbroken.parameters) is None
                request = request._replace(history=log.history(part))
                parts.append(other.collect(request, unbroken.parameters).rollout)
            assert bits(side_by_side(parts)) == bits(result.rollout)
        log.add(result.rollout.steps.actions, [result.cursors], len(calls))
        assert len(log._grids) <= 3


def test_a_call_reaches_through_wrappers_and_into_environments_that_are_built_again():
    class Breaks(Stops):
        gain = 1

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.gain / (2 - int(observation[0])), *rest

    worker = Worker(lambda: gymnasium.wrappers.TimeLimit(Breaks(False, False), 9), rows=4)
    assert rows_of(worker.rollout(0))[1] == [1, 0, 1, 0]
    calls = (EnvCall(1, "gain", (7,), sets=True),)
    assert rows_of(worker.rollout(1, calls=calls))[1] == [7, 0, 7, 0]
    with pytest.raises(RovingError, match="Setting gian in an environment raised AttributeError"):
        worker.rollout(2, calls=(*calls, EnvCall(2, "gian", (7,), sets=True)))


@pytest.mark.parametrize("envs", [2, 40])
@pytest.mark.parametrize("settings", [{"observation_clip": 0.5}, {"activation": "relu"}])
def test_an_actors_quicker_forward_pass_is_the_policys(envs, settings):
    worker = Worker(Follow, rows=3, envs=envs, **settings)
    worker.parameters = worker.parameters._replace(
        mean=np.float32([1, 0]), scale=np.float32([2, 3])
    )
    steps = worker.rollout().steps
    behaviour = Behaviour(worker.config.model, worker.config.spec, worker.parameters)
    outputs, _ = behaviour.outputs(steps.observations[-2], None)
    expected = behaviour.log_probs(outputs, steps.actions[-1])
    np.testing.assert_allclose(steps.log_probs[-1], expected, rtol=0 if envs == 2 else 1e-5)


def test_an_actor_of_sac_takes_the_fast_path():
    sac = configure("sac", "Hopper-v5", {"hidden": [8]}).build()
    assert isinstance(ActorHost(sac._actors).make_envs(1, may_be_fast=True), MujocoBatchEnv)


def test_a_call_takes_an_actor_off_the_fast_path():
    worker = Worker("Hopper-v5", rows=3)
    worker.rollout(0)
    calls = (EnvCall(1, "_healthy_reward", (1000,), sets=True),)
    assert worker.rollout(1, calls=calls).steps.rewards.min() > 900


def test_an_episode_has_the_numbers_in_the_info_of_its_last_step():
    class Tells(Stops):
        def step(self, action):
            *outcome, _ = super().step(action)
            info = {"is_success": np.True_, "count": self.count, "other": 1, "word": "a"}
            return *outcome, info

    worker = Worker(partial(Tells, True, False), rows=2, info_keys=["count", "word", "absent"])
    config, env_spec = worker.config, worker.config.env_spec
    evaluator = Evaluator(config.make, config.model.architecture, env_spec)
    evaluator.load(random_policy(config.model.architecture))
    for episode in *worker.rollout().episodes, evaluator.play(0):
        assert episode.info == {"is_success": 1, "count": 2}


@pytest.mark.parametrize("argument", ["ctrl_cost_weight", "healthy_reward"])
def test_a_reward_too_large_to_learn_from_fails_where_the_fast_path_would_apply(argument):
    rollout = Worker("Hopper-v5", rows=3, env_args={argument: 1e20}).rollout()
    assert not rollout.steps.valid.any()
    assert "gave a reward of" in rollout.episodes[0].failure.summary


class BatchedStops(rl.BatchEnv):
    """What `Stops` does, for all the environments at once."""

    def __init__(self, count, ending):
        self.observations = np.zeros((count, 1), np.float32)
        self.rewards, self.ending = [], ending

    def reset(self, seeds):
        self.observations[list(seeds)] = 0
        return {}

    def step(self, actions, idle):
        self.observations += 1
        self.rewards.append(10.0 * self.observations[:, 0])
        return dict.fromkeys(np.flatnonzero(self.observations == 2).tolist(), self.ending)

    def take_rewards(self):
        taken, self.rewards = self.rewards, []
        return np.array(taken)

    def close(self):
        self.observations = None


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_actor_can_step_any_batch_env(ending):
    worker = Worker(partial(Stops, ending == "terminated", True), rows=5, envs=3)
    _, model, spec, env_spec, *_ = worker.config
    own = Actor(BatchedStops(3, ending), 0, spec, env_spec)
    behaviour = Behaviour(model, spec, worker.parameters)
    for number in range(2):
        rollout = own.roll_out(behaviour, Draws(0, (0,), spec, range(3), is_exact=False), 0)
        assert rows_of(rollout) == rows_of(worker.rollout(number))


@pytest.mark.parametrize("tuned", [False, True])
def test_a_batch_env_plays_gymnasiums_episodes(tuned):
    worker = Worker("Hopper-v5", rows=1)
    make, envs = worker.config.make, worker.host.make_envs(3, may_be_fast=tuned)
    assert isinstance(envs, rl.BatchEnv)
    assert isinstance(envs, MujocoBatchEnv) == tuned
    actions = np.float32([[1, 1, 1], [0, 0, 0], [-0.5, 0.2, 0]])
    assert envs.reset({0: 5, 2: 6}) == {}
    envs.step(actions, {1})
    assert envs.reset({0: 7, 2: 8}) == {}
    references = {0: make(), 2: make()}
    rewards = {0: [], 2: []}
    for index, seed in (0, 7), (2, 8):
        assert (envs.observations[index] == np.float32(references[index].reset(seed=seed)[0])).all()
    while references:
        endings = envs.step(actions, {0, 1, 2} - references.keys())
        for index, env in list(references.items()):
            observation, reward, terminated, *_ = env.step(actions[index])
            rewards[index].append(reward)
            assert (envs.observations[index] == np.float32(observation)).all()
            assert endings.get(index) == ("terminated" if terminated else None)
            if terminated:
                del references[index]
    taken = envs.take_rewards()
    for index, expected in rewards.items():
        assert taken[1 : 1 + len(expected), index].tolist() == expected
    assert envs.take_rewards().shape == (0, 3)
    envs.close()
