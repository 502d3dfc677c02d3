"""Batched simulators in an actor, on worked numbers, and then in whole trainings."""

import time
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from masked_envs import Shop
from test_actor import Worker, bits

from roving import RovingError, UsageError, rl
from roving.rl._collect.evaluator import Evaluator
from roving.rl._collect.survey import random_policy, survey
from roving.rl._collect.workers import Workers
from roving.rl._envs.batch import EnvCall, GymnasiumBatchEnv
from roving.rl._envs.batched import Batched, info_of
from roving.rl._envs.cartpole import CartPoleBatchEnv
from roving.rl._envs.environment import resolve
from roving.rl._envs.vector import VectorBatchEnv
from roving.rl._policy.spaces import BoxObservations
from roving.rl._train import train

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
pure = pytest.mark.pure


class Counts(gymnasium.Env):
    """Shows its count of steps, earns `gain` times that, and ends in some way at `length`."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)
    gain = 10

    def __init__(self, length, ending):
        self.length, self.ending = length, ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.float32([0]), {"is_success": False}

    def step(self, action):
        self.count += 1
        ending = self.ending if self.count == self.length else None
        if ending == "raise":
            raise OSError("the simulator melted")
        shown = np.float32([np.nan if ending == "nan" else self.count])
        flags = ending == "terminated", ending == "truncated"
        return shown, self.gain * self.count, *flags, {"is_success": ending is not None}


class Rigid(SyncVectorEnv):
    """Resets every environment, whatever it is asked."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)


def simulator(mode, *columns, kind=SyncVectorEnv):
    makers = [partial(Counts, *column) for column in columns]
    return Batched(lambda count: kind(makers[:count], autoreset_mode=mode))


def column(rollout, index):
    """A column as text: each observation, then its reward, or - if it is not learnt from."""
    steps = rollout.steps
    cells = [
        f"{seen:.0f}{f'+{reward:.0f}' if valid else '-'}{'.' * int(terminated)}"
        for seen, reward, terminated, valid in zip(
            steps.observations[:-1, index, 0],
            *(part[:, index] for part in (steps.rewards, steps.terminated, steps.valid)),
            strict=True,
        )
    ]
    return " ".join([*cells, f"{steps.observations[-1, index, 0]:.0f}"])


def results(*rollouts):
    return [episode[:2] for rollout in rollouts for episode in rollout.episodes]


@pure
@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
def test_each_autoreset_mode_gives_true_ends_and_exact_returns(mode):
    worker = Worker(simulator(mode, (2, "terminated"), (3, "truncated")), rows=6, envs=2, gamma=0.5)
    first, second = worker.rollout(0), worker.rollout(1)
    assert column(first, 1) == "0+10 1+20 2+30 3- 0+10 1+20 2"
    assert first.discounted[:, 1].tolist() == [10, 25, 42.5, 0, 10, 25]
    assert first.truncated[:, 1].tolist() == [0, 0, 1, 0, 0, 0]
    if mode is NEXT:
        assert column(first, 0) == "0+10 1+20. 2- 0+10 1+20. 2- 0"
        assert column(second, 1) == "2+30 3- 0+10 1+20 2+30 3- 0"
        assert results(first, second) == [(30, 2)] * 2 + [(60, 3)] + [(30, 2)] * 2 + [(60, 3)] * 2
    else:
        assert column(first, 0) == "0+10 1+20. 0+10 1+20. 0+10 1+20. 0"
        assert column(second, 1) == "0+10 1+20 2+30 3- 0+10 1+20 2"
        assert results(first) == results(second) == [(30, 2)] * 3 + [(60, 3)] * 2
    assert all(episode.info == {"is_success": 1} for episode in first.episodes)


@pure
@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
def test_a_truncation_in_the_last_row_is_the_rollouts_last_observation(mode):
    worker = Worker(simulator(mode, (3, "truncated")), rows=3)
    assert column(worker.rollout(0), 0) == "0+10 1+20 2+30 3"
    after = "3- 0+10 1+20 2" if mode is NEXT else "0+10 1+20 2+30 3"
    assert column(worker.rollout(1), 0) == after


@pure
@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
def test_a_limit_of_rovings_resets_one_environment_alone(mode):
    columns = (2, "terminated"), (9, "terminated")
    rollout = Worker(simulator(mode, *columns), rows=7, envs=2, episode_steps=3).rollout()
    assert column(rollout, 1) == "0+10 1+20 2+30 3- 0+10 1+20 2+30 3"
    assert {episode[:3] for episode in rollout.episodes} == {(30, 2, False), (60, 3, True)}


@pure
@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
def test_an_episode_that_roving_ends_has_its_info_when_the_simulator_ends_another(mode):
    columns = (3, "terminated"), (9, "terminated")
    rollout = Worker(simulator(mode, *columns), rows=3, envs=2, episode_steps=3).rollout()
    assert [episode.info for episode in rollout.episodes] == [{"is_success": 1}, {"is_success": 0}]


@pure
@pytest.mark.parametrize("mode", [None, NEXT, SAME, DISABLED])
@pytest.mark.parametrize("limit", [3, 4])
def test_a_mask_may_allow_nothing_at_the_time_limit_and_not_before(mode, limit):
    make = partial(Shop, empty_at=3)
    batched = Batched(lambda count: SyncVectorEnv([make] * count, autoreset_mode=mode))
    worker = Worker(batched if mode else make, rows=12, episode_steps=limit)
    config = worker.config
    evaluator = Evaluator(config.make, config.model.architecture, config.env_spec)
    evaluator.load(config.model.policy(*worker.parameters[:3]))
    episodes = [*worker.rollout().episodes, evaluator.play(0)]
    assert len(episodes) > 2
    assert {(each.hit_limit, not each.failure) for each in episodes} == {(limit == 3,) * 2}


@pure
@pytest.mark.parametrize(
    ("mode", "expected"),
    [(NEXT, "0+10 1+20 2+30 3- 4- 5- 0+10 1"), (SAME, "0+10 1+20 2+30 3- 4- 0+10 1+20 2")],
)
def test_an_environment_that_cannot_be_reset_alone_waits_for_its_own_end(mode, expected):
    columns = (2, "terminated"), (5, "terminated")
    rollout = Worker(simulator(mode, *columns, kind=Rigid), 7, 2, episode_steps=3).rollout()
    assert column(rollout, 1) == expected
    assert set(results(rollout)) == {(30, 2), (60, 3)}


@pure
def test_once_most_environments_wait_all_begin_anew():
    columns = (2, "terminated"), (99, None), (99, None)
    rollout = Worker(simulator(SAME, *columns, kind=Rigid), 6, 3, episode_steps=3).rollout()
    assert column(rollout, 0) == "0+10 1+20. 0+10 1- 0+10 1+20. 0"
    assert column(rollout, 1) == "0+10 1+20 2+30 3- 0+10 1+20 2"
    assert results(rollout) == [(30, 2), (30, 2), (60, 3), (60, 3)]


@pure
@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
@pytest.mark.parametrize(
    ("fault", "other", "words"),
    [
        ("raise", "0+10 1+20 2- 0+10 1", "raised OSError: the simulator melted"),
        ("nan", "0+10 1+20 2+30 3+40 4", "gave an observation with NaN"),
    ],
)
def test_an_exception_ends_every_episode_and_a_nan_only_its_own(mode, fault, other, words):
    rollout = Worker(simulator(mode, (3, fault), (99, None)), rows=4, envs=2).rollout()
    assert [column(rollout, 0), column(rollout, 1)] == ["0+10 1+20 2- 0+10 1", other]
    assert words in rollout.episodes[0].failure.summary
    assert "at step 3 of an episode" in rollout.episodes[0].failure.summary


@pure
def test_a_failure_in_resetting_one_environment_ends_every_episode():
    class Fragile(SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            assert not options, "no licence"
            return super().reset(seed=seed)

    source = simulator(DISABLED, (2, "terminated"), (99, None), kind=Fragile)
    rollout = Worker(source, rows=4, envs=2).rollout()
    assert [column(rollout, 0), column(rollout, 1)] == [
        "0+10 1+20. 2- 0+10 1",
        "0+10 1+20 2- 0+10 1",
    ]
    assert "no licence" in rollout.episodes[1].failure.summary


@pure
def test_calls_reach_a_simulator_and_a_lost_actor_begins_new_episodes():
    worker = Worker(simulator(NEXT, (9, None)), rows=2)
    assert worker.result(0).cursors is None
    calls = (EnvCall(1, "gain", (1,), sets=True),)
    assert column(worker.rollout(1, follows=(0, 0), calls=calls), 0) == "2+3 3+4 4"
    assert column(worker.rollout(3, follows=(0, 2), calls=calls), 0) == "0+1 1+2 2"
    with pytest.raises(RovingError, match="Calling grow"):
        worker.rollout(4, calls=(EnvCall(2, "grow"),))


class Picky(Counts):
    """Allows one action, which changes at each step, and says so in one of three ways."""

    action_space = spaces.Discrete(3)

    def __init__(self, source):
        super().__init__(4, "truncated")
        self.source = source
        if source == "method":
            self.action_masks = self.mask
        if source == "observation":
            mask = spaces.MultiBinary(3)
            self.observation_space = spaces.Dict(action_mask=mask, count=Counts.observation_space)

    def mask(self):
        return np.int8(np.arange(3) == self.count % 3)

    def told(self, observation, *rest):
        if self.source == "observation":
            observation = {"action_mask": self.mask(), "count": observation}
        info = {"action_mask": self.mask()} if self.source == "info" else {}
        return observation, *rest[:-1], info

    def reset(self, **arguments):
        return self.told(*super().reset(**arguments))

    def step(self, action):
        assert self.mask()[action]
        return self.told(*super().step(action))


@pure
@pytest.mark.parametrize("mode", [None, NEXT, SAME, DISABLED])
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_no_forbidden_action_is_taken_in_rollouts_evaluation_or_the_survey(source, mode):
    env = make = partial(Picky, source)
    if mode:
        env = Batched(lambda count: SyncVectorEnv([make] * count, autoreset_mode=mode))
    worker = Worker(env, rows=7, envs=2)
    rollout = worker.rollout()
    assert column(rollout, 1) == "0+10 1+20 2+30 3+40 4- 0+10 1+20 2"
    allowed = rollout.steps.observations[:, 1, 1:]
    assert allowed[[0, 1, 2, 3, 5]].argmax(axis=1).tolist() == [0, 1, 2, 0, 0]
    assert allowed[4].tolist() == ([1, 1, 1] if (source, mode) == ("method", SAME) else [0, 1, 0])
    config, architecture = worker.config, worker.config.model.architecture
    with closing(Evaluator(config.make, architecture, config.env_spec)) as evaluator:
        evaluator.load(random_policy(architecture))
        assert evaluator.play(0, stochastic=True)[:2] == (100, 4)
    answers = survey(resolve(env), 1).fingerprint.answers
    assert answers["rewards for seed 0"] == [0, 10, 20, 30, 40]


class Silent(SyncVectorEnv):
    def __init__(self, makers, autoreset_mode):
        super().__init__(makers)
        del self.autoreset_mode, self.metadata["autoreset_mode"]


@pure
@pytest.mark.parametrize(
    ("source", "wrappers", "words"),
    [
        (Batched(lambda count: Counts(1, None)), (), "gave a Counts"),
        (Batched(lambda count: gymnasium.make_vec("CartPole-v1", 8)), (), "asked for 1 .* gave 8"),
        (simulator(NEXT, (1, None), kind=Silent), (), "does not say when it resets"),
        (simulator(NEXT, (1, None)), ["ClipAction"], "vector wrappers"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), (), "rl.Batched"),
    ],
)
def test_what_cannot_be_stepped_is_refused(source, wrappers, words):
    with pytest.raises(UsageError, match=words):
        resolve(source, {}, wrappers)


@pure
def test_infos_that_are_not_batches_are_passed_over():
    infos = {"a": np.arange(2), "_a": [False, True], "ended": [], "time": 3.5, "b": {"c": [7, 8]}}
    assert [info_of(infos, 0), info_of(infos, 1)] == [{"b": {"c": 7}}, {"a": 1, "b": {"c": 8}}]


@pure
def test_a_changed_simulator_is_noticed():
    def fingerprint(gravity):
        def make(count):
            envs = gymnasium.make_vec("CartPole-v1", count)
            envs.gravity = gravity
            return envs

        return survey(resolve(Batched(make)), 2).fingerprint

    assert not fingerprint(9.8).changes(fingerprint(9.8))
    assert "gravity was 9.8 and is now 5.0" in fingerprint(9.8).changes(fingerprint(5.0))[0]


def heavy_cartpole():
    env = gymnasium.make("CartPole-v1", sutton_barto_reward=True)
    env.unwrapped.gravity = 20
    env.unwrapped.x_threshold = 0.06
    env.unwrapped.kinematics_integrator = "semi-implicit euler"
    return env


@pure
@pytest.mark.parametrize(
    ("env", "settings", "kind"),
    [
        ("CartPole-v1", {"episode_steps": 15}, CartPoleBatchEnv),
        (heavy_cartpole, {}, CartPoleBatchEnv),
        ("CartPole-v1", {"wrappers": [{"ClipReward": {"max_reward": 0.5}}]}, GymnasiumBatchEnv),
    ],
)
def test_cartpoles_batched_form_is_used_only_where_it_gives_the_same_numbers(env, settings, kind):
    tuned, general = (Worker(env, 20, 8, tuned=tuned, **settings) for tuned in (True, False))
    for number in range(2):
        assert bits(tuned.rollout(number)) == bits(general.rollout(number))
    assert type(tuned.host._kept[tuned.envs].actor.envs) is kind
    assert type(general.host._kept[tuned.envs].actor.envs) is GymnasiumBatchEnv


@pytest.mark.slow
def test_rovings_own_vector_environment_is_a_simulator():
    def make(count):
        makers = [partial(gymnasium.make, "CartPole-v1")] * count
        return rl.VectorEnv(makers, workers=1, autoreset_mode=SAME)

    envs = VectorBatchEnv(make, BoxObservations((4,)), np.zeros((2, 4), np.float32))
    with closing(envs):
        assert envs.reset({0: 3, 1: 4}) == {}
        assert envs.step(np.array([0, 1]), ()) == {}
        other = envs.observations[0].copy()
        assert envs.reset({1: 5}) == {}
        assert (envs.observations[0] == other).all()
        assert np.abs(envs.observations[1]).max() < 0.05 < np.abs(other).max()


@pytest.mark.long
@pytest.mark.parametrize("kind", [partial(rl.VectorEnv, workers=1), AsyncVectorEnv])
def test_a_simulator_may_start_processes_in_a_worker(kind, tmp_path):
    source = Batched(lambda count: kind([partial(gymnasium.make, "CartPole-v1")] * count))
    settings = {"envs": 2, "batch_steps": 128, "epochs": 1, "eval_episodes": 1, "workers": 1}
    (row,) = train("ppo", source, steps=100, out=tmp_path, **settings).metrics
    assert row["episodes"]
    assert row["failed_episodes"] == 0


@pytest.mark.long
@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 60_000), ("ars", 300_000)])
def test_a_batched_cartpole_is_learnt_and_resumed(algorithm, steps, tmp_path):
    source = Batched(lambda count: gymnasium.make_vec("CartPole-v1", count))
    train(algorithm, source, steps=1000, out=tmp_path, workers=2)
    result = train(algorithm, source, steps=steps, until=400, out=tmp_path, workers=2)
    assert result.return_mean > 300


def start_in_turn(folder):
    try:
        (folder / "first").touch(exist_ok=False)
    except FileExistsError:
        time.sleep(0.5)
        (folder / "second").touch()


def test_a_late_worker_is_waited_for(tmp_path):
    with Workers(2, partial(start_in_turn, tmp_path), lambda: None, subject="", sent="") as workers:
        workers.wait_until_up()
        assert (tmp_path / "second").exists()
