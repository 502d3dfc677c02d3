"""`rl.Collector`: rollouts for a learner of the user's own, with policies in NumPy."""

import itertools
import os
import pickle
import sys
import threading
from functools import partial
from types import SimpleNamespace

import cloudpickle
import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from toy_envs import Faulty, Follow, HoldsALicence, KillsItsWorker, Stalls

from roving import RovingError, UsageError, rl
from roving.rl._collect import own_learner
from roving.rl._collect.collectors import without_overridden
from roving.rl._collect.workers import Workers
from roving.rl._envs.batch import EnvCall
from roving.rl._policy.layers import Architecture
from roving.rl._policy.spaces import BoxObservations, Discrete


class Linear:
    """Draws from both generators, and remembers how many steps its episode has had."""

    state_size = 1

    def __init__(self, gain=0.5):
        self.weight = gain * np.eye(2)

    def act_batch(self, observations, state, rng):
        noise = rng.normal(size=observations.shape) + np.random.normal(size=observations.shape)
        extras = {"log_probs": -noise[:, 0], "state": state + 1}
        extras["gain"] = np.full(len(state), self.weight[0, 0])
        return observations @ self.weight + noise, extras


class Acts:
    def __init__(self, function):
        self.function = function

    def act_batch(self, observations):
        return self.function(observations)


class Counts(gymnasium.Env):
    """Shows its step in several types, and allows only the action that is its step modulo 3."""

    observation_space = spaces.Dict(
        step=spaces.Discrete(9, start=-1),
        fine=spaces.Box(0, np.inf, (1,), np.float64),
        pair=spaces.Tuple([spaces.Box(0, 255, (4, 4), np.uint8), spaces.MultiDiscrete([2**40, 2])]),
    )
    action_space = spaces.Discrete(3)

    def __init__(self, ends_at=None):
        self.ends_at = ends_at

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.show(), self.info()

    def step(self, action):
        assert action == self.count % 3
        self.count += 1
        return self.show(), 1.0, self.count == self.ends_at, False, self.info()

    def show(self):
        pair = np.full((4, 4), self.count, np.uint8), np.array([2**39 + self.count, 1])
        return {"step": self.count, "fine": np.array([1e12 + self.count]), "pair": pair}

    def info(self):
        return {"action_mask": np.arange(3) == self.count % 3, "count": self.count}


class Obeys:
    def act_batch(self, observations, mask):
        assert observations["step"].dtype == np.int64
        return mask.argmax(axis=1), {"seen": observations["fine"][:, 0] - 1e12}


class Bonus(KillsItsWorker):
    bonus = 0.0

    def draw(self):
        return super().draw() * (1 - self.bonus)

    def add(self, *, more):
        self.bonus += more


@pytest.fixture
def here(monkeypatch):
    """Run a collector's tasks in this process, as if each slot were a worker."""

    class Here(SimpleNamespace):
        def __init__(self, count, prepare, check_stop, subject, **options):
            super().__init__(count=count, check_stop=check_stop, subject=subject)

        def __enter__(self):
            return self

        def __exit__(self, *details):
            pass

        def wait_until_up(self):
            pass

        def share(self, value):
            return pickle.loads(cloudpickle.dumps(value))

        def submit(self, function, *arguments, callback, error_callback, **options):
            try:
                result = function(*arguments)
            except Exception as error:
                error_callback(error)
            else:
                callback(result)

    monkeypatch.setattr(own_learner, "Workers", Here)


def numbers(rollout):
    grids = rollout.next_observations, rollout.actions, rollout.rewards, rollout.states
    return [grid[rollout.valid].tolist() for grid in grids], rollout.episodes


@pytest.mark.pure
def test_a_rollout_has_the_environments_own_types_its_masks_and_its_last_observations(here):
    options = {"envs": 2, "steps": 6, "episode_steps": 3, "info_keys": ["count"], "workers": 2}
    with rl.Collector(Counts, Obeys(), **options) as collector:
        rollout = next(collector)
    seen, led_to = rollout.observations, rollout.next_observations
    assert seen["step"][:, 1].tolist() == [0, 1, 2, 3, 0, 1]
    assert rollout.valid[:, 1].tolist() == [1, 1, 1, 0, 1, 1]
    assert rollout.truncated[:, 1].tolist() == [0, 0, 1, 0, 0, 0]
    assert not rollout.terminated.any()
    assert (led_to["step"] == seen["step"] + 1)[rollout.valid].all()
    assert (seen["fine"][..., 0] - 1e12 == seen["step"]).all()
    assert (rollout.extras["seen"] == seen["step"]).all()
    image, large = seen["pair"]
    assert (image.dtype, image.shape, large.dtype) == (np.uint8, (6, 2, 4, 4), np.int64)
    assert (large[..., 0] - 2**39 == seen["step"]).all()
    assert (rollout.actions == seen["step"] % 3).all()
    assert (rollout.masks.argmax(axis=-1) == rollout.actions).all()
    assert (rollout.next_masks.argmax(axis=-1) == led_to["step"] % 3).all()
    assert rollout.log_probs is rollout.states is None
    assert [(e.reward, e.steps, e.info) for e in rollout.episodes] == [(3, 3, {"count": 3})] * 2


@pytest.mark.pure
@pytest.mark.parametrize(
    ("ends_at", "advantages"),
    # Each error is 1 + 0.5 * (step + 1) - step, or 1 - step at a termination.
    [(None, [1.5 + 1 / 4, 1, 0, 1.5]), (2, [1.5, 0, 1.5, 0])],
)
def test_gae_bootstraps_at_a_truncation_and_not_at_a_termination(here, ends_at, advantages):
    options = {"envs": 1, "steps": 4, "episode_steps": 2, "env_args": {"ends_at": ends_at}}
    with rl.Collector(Counts, Obeys(), **options) as collector:
        rollout = next(collector)
    values, next_values = rollout.observations["step"], rollout.next_observations["step"]
    found, returns = rollout.gae(values, next_values[..., None], gamma=0.5, lambda_=0.5)
    assert found[:, 0].tolist() == advantages
    assert (returns == found + values).all()
    with pytest.raises(UsageError, match=r"next_values has shape \(1,\).*next_observations"):
        rollout.gae(values, next_values[-1])


@pytest.mark.pure
@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_rollouts_do_not_depend_on_how_workers_share_the_columns(here, batch_size):
    def collected(workers, seed=0):
        options = {"envs": 7, "steps": 9, "batch_size": batch_size, "seed": seed}
        with rl.Collector(Follow, Linear(), workers=workers, **options) as collector:
            return [numbers(rollout) for rollout in itertools.islice(collector, 3)]

    assert collected(1) == collected(2) == collected(7) != collected(1, seed=1)


@pytest.mark.pure
def test_a_state_begins_at_zero_and_actions_are_clipped_only_for_the_environment(here):
    with rl.Collector(Follow, Linear(), envs=3, steps=20, episode_steps=9, workers=1) as collector:
        rollouts = next(collector), next(collector)
    states, valid, terminated = (
        np.concatenate([getattr(rollout, name) for rollout in rollouts])
        for name in ("states", "valid", "terminated")
    )
    assert terminated.any()
    assert not valid.all()
    assert not states[0].any()
    assert (states[1:, :, 0] == np.where(valid & ~terminated, states[..., 0] + 1, 0)[:-1]).all()
    rollout = rollouts[0]
    assert abs(rollout.actions).max() > 1
    assert len(np.unique(rollout.log_probs)) == rollout.log_probs.size
    distances = np.square(rollout.actions.clip(-1, 1) - rollout.observations).sum(axis=-1)
    assert rollout.rewards[rollout.valid] == pytest.approx(-distances[rollout.valid])


@pytest.mark.pure
def test_rovings_own_policy_explores_and_keeps_its_memory(here):
    architecture = Architecture(
        observations=BoxObservations((4,)),
        actions=Discrete(2),
        hidden=(3,),
        activation="tanh",
        observation_clip=None,
        lstm=2,
    )
    parameters = np.random.default_rng(0).normal(size=architecture.parameter_count)
    policy = rl.Policy(architecture, parameters.astype("f"), np.zeros(4, "f"), np.ones(4, "f"))
    with rl.Collector("CartPole-v1", policy, envs=3, steps=30, workers=2) as collector:
        rollout = next(collector)
    outputs = rollout.extras["outputs"]
    assert (rollout.actions != outputs.argmax(axis=-1)).any()
    for row, observations in enumerate(rollout.observations):
        _, extras = policy.act_batch(observations, return_extras=True)
        assert extras["outputs"] == pytest.approx(outputs[row], abs=1e-6)
        policy.reset(rollout.terminated[row])
    assert rollout.terminated.any()


@pytest.mark.pure
def test_a_column_whose_worker_lost_its_episode_does_not_continue(here):
    simulator = rl.Batched(lambda count: gymnasium.vector.SyncVectorEnv([Counts] * count))
    with rl.Collector(simulator, Obeys(), envs=2, steps=1, workers=2) as collector:
        assert [next(collector).continues.tolist() for _ in "ab"] == [[False] * 2, [True] * 2]
        del collector._source._collect.args[0].host._kept[range(1, 2)]
        rollout = next(collector)
    assert rollout.continues.tolist() == [True, False]
    assert rollout.observations["step"].tolist() == [[2, 0]]


@pytest.mark.pure
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_batched_simulator_shows_where_a_truncated_episode_ended(here, mode):
    def make(count):
        limited = [lambda: gymnasium.wrappers.TimeLimit(Counts(), 3)] * count
        return gymnasium.vector.SyncVectorEnv(limited, autoreset_mode=mode)

    with rl.Collector(rl.Batched(make), Obeys(), envs=2, steps=12, workers=1) as collector:
        rollout, later = next(collector), next(collector)
    assert rollout.truncated.any()
    assert later.continues.tolist() == [mode == "NextStep"] * 2  # Otherwise steps were left out.
    assert (rollout.next_observations["step"][rollout.truncated] == 3).all()
    assert (rollout.next_observations["fine"][rollout.truncated] == 1e12 + 3).all()
    assert (rollout.extras["seen"] == rollout.observations["step"])[rollout.valid].all()


@pytest.mark.pure
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "Acts.act_batch raised ZeroDivisionError"),
        (lambda x: x[0, :1], r"actions of shape \(1,\) and type float64 for 3 observations"),
        (lambda x: x[:, 0], r"actions of shape \(\). Return members of Box"),
        (lambda x: x * np.nan, "an action with NaN or infinity, in version 0"),
        (lambda x: (x, x), "a tuple of 2 with no dict"),
        (lambda x: (x, {"entropy": 0.5}), r"entropy of shape \(\)"),
        (lambda x: (x, {str(x[0, 0]): x}), "Return the same ones"),
    ],
)
def test_a_policy_that_goes_wrong_is_named(here, function, message):
    collector = rl.Collector(Follow, Acts(function), envs=3, workers=1)
    with collector, pytest.raises(RovingError, match=message):
        next(collector)


@pytest.mark.pure
@pytest.mark.parametrize("action", [-1, 2])
def test_an_action_outside_a_discrete_space_is_refused(here, action):
    collector = rl.Collector("CartPole-v1", Acts(lambda x: np.full(len(x), action)), workers=1)
    with collector, pytest.raises(RovingError, match="an action outside its space"):
        next(collector)


@pytest.mark.pure
@pytest.mark.parametrize(
    ("env", "policy", "options", "message"),
    [
        (Follow, np.tanh, {}, "must be an object with a method act_batch"),
        (Counts, Acts(abs), {}, r"mask in info\['action_mask'\], which Acts cannot see"),
        (Follow, type("Old", (Acts,), {"state_size": 2})(abs), {}, "Old seems to be recurrent"),
        (Follow, Acts(threading.Lock()), {}, "The policy cannot be sent to workers"),
        (Follow, Linear(), {"envs": 0}, "envs"),
        (Follow, Linear(), {"workers": "3:2"}, "workers must be"),
        (Follow, Linear(), {"asynchronous": True, "batch_size": 2}, "batch_size is for"),
    ],
)
def test_what_cannot_work_is_refused_at_once(here, env, policy, options, message):
    with pytest.raises(UsageError, match=message):
        rl.Collector(env, policy, **options)


@pytest.mark.pure
def test_failed_episodes_are_reported_and_too_many_end_the_collecting(here, caplog):
    with rl.Collector(partial(Faulty, "raise", 0.2), Linear(), envs=2, workers=1) as collector:
        rollout = next(collector)
    assert len(rollout.failures) == (~rollout.valid).sum() > 0
    assert np.isfinite([episode.reward for episode in rollout.episodes]).all()
    assert "the simulator melted" in caplog.text
    collector = rl.Collector(partial(Faulty, "raise", 1), Linear(), envs=2, steps=30, workers=1)
    with collector, pytest.raises(RovingError, match=r"melted.*3 rollouts in a row"):
        list(collector)


@pytest.mark.pure
def test_only_assignments_that_no_actor_can_need_are_dropped():
    names = ["a", "a", "method", "a", "b", "a", "a"]
    calls = [EnvCall(n, name, sets=name != "method") for n, name in enumerate(names, 1)]
    assert [call.number for call in without_overridden(calls, up_to=6)] == [2, 3, 5, 6, 7]


def lessons(collector, disturb):
    policy, seen = Linear(), []
    for number, rollout in enumerate(itertools.islice(collector, 8)):
        assert rollout.version == collector.version == number
        assert (rollout.extras["gain"] == 0.5 + number).all()
        seen.append(numbers(rollout))
        policy.weight += np.eye(2)
        collector.update(policy)
        collector.set_attr("bonus", number / 10)
        if number == 1:
            collector.call("add", more=0.01)
        disturb(number)
    assert abs(rollout.next_observations[1:]).max() <= 0.4
    return seen


@pytest.mark.slow
def test_updates_and_calls_repeat_through_a_death_a_pause_and_scaling(tmp_path):
    env, options = partial(Bonus, tmp_path), {"envs": 5, "steps": 4, "episode_steps": 12}
    with rl.Collector(env, Linear(), workers=1, **options) as collector:
        calm = lessons(collector, lambda number: None)

    def disturb(number):
        pool = collector._workers._pool
        if number == 2:
            (tmp_path / "die").touch()
        elif number == 5:
            pool.resize(0)
            threading.Timer(0.2, pool.resize, [2]).start()

    with rl.Collector(env, Linear(), workers="0:1", **options) as collector:
        assert lessons(collector, disturb) == calm
        assert collector.workers == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_asynchronous_rollouts_have_one_shape_and_their_version_and_outlast_a_hang(
    tmp_path, caplog
):
    options = {"envs": 6, "steps": 5, "workers": 2, "asynchronous": True, "stall_seconds": 3}
    with rl.Collector(partial(Stalls, tmp_path), Linear(0), **options) as collector:
        for rollout in collector:
            assert rollout.actions.shape == (5, 6, 2)
            assert not rollout.continues.any()
            assert rollout.version == rollout.extras["gain"].min() <= collector.version
            collector.update(Linear(collector.version + 1))
            if collector.version == 5:
                (tmp_path / "hang").touch()
            if "Stalls or the policy took more than 3 s" in caplog.text and rollout.version > 5:
                break


def test_leaving_the_block_closes_the_environments_and_ends_the_workers(tmp_path):
    class Tells:
        def act_batch(self, observations):
            facts = {"pid": os.getpid(), "jax": "jax" in sys.modules}
            return observations, {name: np.full(len(observations), n) for name, n in facts.items()}

    options = {"env_args": {"folder": tmp_path}, "wrappers": ["ClipAction"], "steps": 2}
    with rl.Collector(HoldsALicence, Tells(), envs=3, workers=1, **options) as collector:
        extras = next(collector).extras
        worker = psutil.Process(int(extras["pid"][0, 0]))
        assert len(list(tmp_path.iterdir())) == 3
    assert not extras["jax"].any()
    assert not list(tmp_path.iterdir())
    assert not psutil.wait_procs([worker], timeout=30)[1]
    with pytest.raises(UsageError, match="closed"):
        next(collector)


@pytest.mark.parametrize(
    ("name", "value"), [("XLA_PYTHON_CLIENT_PREALLOCATE", "false"), ("JAX_PLATFORMS", "cpu")]
)
def test_jax_is_told_to_spare_the_gpu_before_a_worker_loads_the_program(monkeypatch, name, value):
    monkeypatch.delenv(name, raising=False)

    class AsLoaded:
        """Stands in for an array of JAX's, whose loading would claim the memory."""

        def __reduce__(self):
            return os.getenv, (name, "unset")

    def remember(seen):
        os.environ["SEEN"] = seen

    with Workers(1, partial(remember, AsLoaded()), lambda: None, subject="", sent="") as workers:
        assert workers.map(lambda batch: [os.environ["SEEN"]], [0]) == [value]
    assert name not in os.environ


@pytest.mark.pure
def test_masks_and_the_fast_path_can_be_switched_off(here, monkeypatch):
    first = Acts(lambda seen: seen["step"] % 3)
    with pytest.raises(UsageError, match="action_masks=False"):
        rl.Collector(Counts, first)
    with rl.Collector(Counts, first, envs=1, steps=2, workers=1, action_masks=False) as collector:
        rollout = next(collector)
    assert (rollout.masks, rollout.valid.all()) == (None, True)

    stepped, step = [], CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda *given: stepped.append(1) or step(*given))
    left = Acts(lambda seen: np.zeros(len(seen), int))
    with rl.Collector("CartPole-v1", left, envs=64, steps=2, workers=1, tuned=False) as collector:
        next(collector)
        stepped.clear()
        next(collector)
    assert len(stepped) == 128


@pytest.mark.pure
@pytest.mark.slow
def test_a_jax_simulator_is_stepped_with_a_word_on_its_speed(here, caplog):
    from toy_simulator import counter  # Workers import this module, and must not import JAX.

    left = Acts(lambda seen: np.zeros(len(seen), int))
    with rl.Collector(counter, left, envs=1, steps=2, workers=1) as collector:
        assert next(collector).valid[0, 0]
    assert "one copy at a time" in caplog.text
