"""Whole runs of the gradient learners. Each pays for compiling, so each checks several things."""

import json
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from small_runs import bits, newest_checkpoint
from support import die
from toy_envs import Endless, Faulty, Follow, KillsItsWorker, Stalls, hang_if_ordered

from examples.toy_tasks import Catch, Recall
from roving import RovingError, WorkerLost, rl
from roving._core import control
from roving._runs import checkpoints
from roving.rl._collect.evaluator import EpisodeSpec
from roving.rl._configure import configure
from roving.rl._evaluate import evaluate_run

# The lab runs them through supervisors, and `test_ppo_repeats...` does here.
pytestmark = [pytest.mark.usefixtures("direct"), pytest.mark.usefixtures("compilation_cache")]

TINY_PPO = {"envs": 4, "batch_steps": 64, "minibatch_size": 32, "epochs": 2, "hidden": 8}


def the_pool():
    (pool,) = (pool for pool in control.pools if pool._running)
    return pool


def play(policy, env, seed):
    policy.reset()
    (observation, _), total, ended = env.reset(seed=seed), 0, False
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        total, ended = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "appo", "apex", "dqn"])
@pytest.mark.slow
def test_it_learns_cartpole_and_resumes_where_it_stood(algorithm, tmp_path):
    """A random policy lasts 22 steps, and one whose updates have the wrong sign lasts 9."""
    quick = {"eval_every": 1, "eval_episodes": 3, "workers": 2, "out": tmp_path}
    first = rl.train(algorithm, "CartPole-v1", steps=300_000, until=120, **quick)
    assert first.metrics[-1]["eval_return_mean"] >= 120
    assert play(rl.load_policy(tmp_path), gymnasium.make("CartPole-v1"), 0) > 50
    assert {"policy_lag", "queue_depth", "updates"} <= first.metrics[-1].keys()

    config = configure(algorithm, "CartPole-v1", {"eval_every": 1, "eval_episodes": 3})
    learner, saved = config.build(), newest_checkpoint(tmp_path)
    learner.attach(None)
    again = learner.to_checkpoint(learner.from_checkpoint(checkpoints.read(saved)))
    before = load_file(saved)
    assert all(np.array_equal(before[name], tensor) for name, tensor in again.tensors.items())
    assert again.facts["updates"] == first.metrics[-1]["updates"] > 0
    assert ("learner.target" in again.tensors) == (algorithm in ("apex", "dqn"))


@pytest.mark.slow
def test_dqn_follows_its_schedule_and_repeats_on_any_number_of_workers(tmp_path):
    settings = {"envs": 2, "rollout_steps": 10, "iteration_steps": 20, "epsilon_steps": 80}
    settings |= {"final_epsilon": 0.2, "warmup_steps": 30, "hidden": 8, "eval_every": None}
    one, two = (
        rl.train("dqn", "CartPole-v1", out=tmp_path / str(n), workers=n, steps=120, **settings)
        for n in (1, 2)
    )
    assert bits(one) == bits(two)
    assert [row["epsilon"] for row in one.metrics] == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert ["q_loss" in row for row in one.metrics] == [False] + [True] * 5


@pytest.mark.slow
def test_ppo_repeats_whatever_befalls_its_workers(tmp_path, monkeypatch):
    (orders := tmp_path / "orders").mkdir()

    def disturb(row):
        if row["iteration"] == 2:
            (orders / "die").touch()
        the_pool().resize({4: 3, 7: 2}.get(row["iteration"], the_pool()._size))

    settings = {"steps": 640, "lstm": 4, "episode_steps": 12, "eval_every": 4, **TINY_PPO}
    calm = rl.train("ppo", Follow, out=tmp_path / "calm", workers=1, **settings)
    monkeypatch.setenv("ROVING_SUPERVISED", "1")
    env = partial(KillsItsWorker, orders)
    disturbed = rl.train(
        "ppo", env, out=tmp_path / "other", workers=2, callback=disturb, **settings
    )
    assert not list(orders.iterdir())
    assert {row["workers"] for row in disturbed.metrics} == {2, 3}
    assert bits(disturbed) == bits(calm)


@pytest.mark.slow
def test_impala_goes_on_through_failures_a_death_a_hang_and_a_resume(tmp_path, caplog):
    (deaths := tmp_path / "deaths").mkdir()
    (hangs := tmp_path / "hangs").mkdir()

    class Awful(KillsItsWorker, Faulty):
        def __init__(self):
            self.orders, self.fault, self.share, self.broken = deaths, "nan", 0.1, False

        def step(self, action):
            hang_if_ordered(hangs)
            return super().step(action)

    def disturb(row):
        if folder := {1: deaths, 3: hangs}.get(row["iteration"]):
            (folder / "now").touch()
        has_had_time_to_learn = row["iteration"] >= 20
        return has_had_time_to_learn and "took more than 4 s" in caplog.text

    settings = {"iteration_steps": 2000, "workers": 2, "out": tmp_path / "run", "hidden": 16}
    first = rl.train("impala", Awful, steps=1e9, stall_seconds=4, callback=disturb, **settings)
    assert not [*deaths.iterdir(), *hangs.iterdir()]
    assert "gave an observation with NaN" in caplog.text
    assert first.metrics[-1]["return_mean"] > first.metrics[0]["return_mean"]

    last = first.metrics[-1]
    resumed = rl.train("impala", Awful, steps=last["steps"] + 1, **settings).metrics
    assert resumed[:-1] == first.metrics
    assert resumed[-1]["updates"] == last["updates"] + 4


@pytest.mark.long
def test_an_environment_that_always_kills_its_worker_is_named(tmp_path):
    class Deadly(Follow):
        def step(self, action):
            die()

    with pytest.raises(WorkerLost, match="Deadly keeps killing its worker"):
        rl.train("impala", Deadly, workers=1, out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["state"] == "failed"


def test_a_hang_in_an_evaluation_ends_the_run_with_its_cause(tmp_path):
    (tmp_path / "hang").touch()
    ppo = configure("ppo", partial(Stalls, tmp_path), {"stall_seconds": 0.2}, workers=1).build()
    with (
        ppo.start_workers(lambda: None) as workers,
        ppo.connect(workers, lambda: None),
        pytest.raises(RovingError, match="evaluation episode"),
    ):
        ppo.evaluate(ppo.policy(ppo.initial_state()), [EpisodeSpec(0)])


@pytest.mark.slow
def test_a_few_failures_among_long_episodes_do_not_end_the_run(tmp_path):
    class Flaky(Endless):
        def step(self, action):
            assert self.np_random.random() > 0.05
            return super().step(action)

    settings = TINY_PPO | {"envs": 64, "episode_steps": 12, "steps": 400, "workers": 1}
    rows = rl.train("ppo", Flaky, out=tmp_path, **settings).metrics
    assert not any(row["episodes"] for row in rows[:4])
    assert any(row["failed_episodes"] for row in rows[:4])


@pytest.mark.long
def test_an_lstm_solves_what_an_mlp_cannot(tmp_path):
    settings = {"workers": 2, "eval_every": 2, "eval_episodes": 20, "hidden": 32, "until": 1}
    env = partial(Recall, delay=4)
    result = rl.train("appo", env, lstm=32, learning_rate=3e-3, out=tmp_path, **settings)
    policy = rl.load_policy(tmp_path)
    assert [play(policy, env(), seed) for seed in range(12)] == [1] * 12
    assert result.metrics[-1]["steps"] < 500_000

    # Another thread's episode does not disturb this one's.
    policy.reset()
    policy.act(2)
    other = threading.Thread(target=play, args=(policy, env(), 0))
    other.start()
    other.join()
    assert [policy.act(seen) for seen in (4, 4, 4, 5)][-1] == 2


@pytest.mark.slow
def test_a_cnn_is_chosen_for_pixels_and_learns_and_plays_without_jax(tmp_path):
    env = "examples.toy_tasks:Catch-v0"
    settings = {"env_args": {"size": 5}, "eval_every": 1, "eval_episodes": 20, "workers": 2}
    result = rl.train("appo", env, until=1, steps=300_000, out=tmp_path, **settings)
    assert "convolutions" in repr(result.policy)
    assert np.mean([play(result.policy, Catch(5), seed) for seed in range(20)]) >= 0.8
    script = "import sys; sys.modules['jax'] = None; from roving._cli import main; main()"
    command = [sys.executable, "-c", script, "eval", str(tmp_path), "--episodes=20", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["return_mean"] == result.return_mean


@pytest.mark.slow
def test_the_users_own_network_learns_and_is_asked_for_when_loading(tmp_path):
    network = SimpleNamespace(
        init=lambda key, x: {"mix": [jax.random.normal(key, (x.shape[1], 8))]},
        apply=lambda parameters, x: jax.numpy.sin(0.3 * x @ parameters["mix"][0]),
    )
    settings = {"hidden": (), "learning_rate": 0.01, "workers": 1, "batch_steps": 512, "gamma": 0}
    result = rl.train("ppo", Follow, network=network, steps=5000, out=tmp_path, **settings)
    assert result.return_mean > -1  # Doing nothing earns -6.
    assert load_file(tmp_path / "best.safetensors")["policy.network.mix.0"].shape == (2, 8)
    with pytest.raises(RovingError, match=r"load_policy\(run, network="):
        rl.load_policy(tmp_path)
    policy = rl.load_policy(tmp_path, network=network)
    assert policy.act([0.5, -0.5]).tolist() == result.policy.act([0.5, -0.5]).tolist()


@pytest.mark.slow
def test_a_run_that_diverges_says_so_and_keeps_its_last_good_state(tmp_path):
    settings = {"learning_rate": 1e30, "activation": "relu", "workers": 1, **TINY_PPO}
    with pytest.raises(RovingError, match=r"diverged.*lower learning_rate"):
        rl.train("ppo", Follow, out=tmp_path, **settings)
    assert np.isfinite(rl.load_policy(tmp_path).parameters).all()


@pytest.mark.slow
def test_evolution_and_ppo_start_from_each_others_policies(tmp_path):
    common = {"workers": 1, "steps": 1, "eval_episodes": 2, "observation_clip": 5}
    es = rl.train("es", "Pendulum-v1", out=tmp_path / "es", hidden=8, directions=1, **common)
    rl.train("ars", "Pendulum-v1", out=tmp_path / "ars", directions=1, preset=False, **common)
    linear = configure("appo", "Pendulum-v1", {"hidden": (), "init_from": tmp_path / "ars"})
    assert linear.build().starting_point()[0][:4].tolist() == [*linear.warm_start.parameters, 0]
    still = {"learning_rate": 1e-12, "action_std": 50, **TINY_PPO, **common}
    ppo = rl.train("ppo", "Pendulum-v1", out=tmp_path / "ppo", init_from=es.path, **still)
    assert ppo.policy.parameters == pytest.approx(es.policy.parameters, abs=1e-9)
    # With the deviation that PPO has, sampled actions are all at their bounds.
    calm, wild = (evaluate_run(ppo.path, episodes=2, stochastic=flag)[1] for flag in (False, True))
    assert abs(wild.return_mean - calm.return_mean) > 10
    back = configure("es", "Pendulum-v1", {"hidden": 8, "init_from": ppo.path})
    assert back.warm_start[0].tolist() == ppo.policy.parameters.tolist()
