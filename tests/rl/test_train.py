"""Whole runs, on real workers."""

import json
import shutil
from functools import partial

import gymnasium
import numpy as np
import pytest
from safetensors.numpy import load_file
from small_runs import bits, newest_checkpoint, train
from toy_envs import (
    DrawsGlobally,
    Endless,
    Faulty,
    Follow,
    HoldsALicence,
    IgnoresSeeds,
    KillsItsWorker,
    Remembers,
)

import roving
from roving import RovingError, rl
from roving.rl._math.randomness import Stream, seeds
from roving.rl._policy_files import load_saved


def state(folder):
    return json.loads((folder / "run.json").read_text())["state"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train("es", Follow, tmp_path_factory.mktemp("unbroken"), workers=1)


@pytest.mark.parametrize("algorithm", ["es", "ars", "pgpe"])
@pytest.mark.slow
def test_it_learns_to_balance_a_pole(algorithm, tmp_path):
    result = rl.train(algorithm, "CartPole-v1", workers=2, until=475, steps=300_000, out=tmp_path)
    *earlier, last = [
        row["eval_return_mean"] for row in result.metrics if "eval_return_mean" in row
    ]
    assert max(earlier, default=0) < 475 <= last
    assert result.metrics[0]["return_mean"] < 100

    env, policy = gymnasium.make("CartPole-v1"), rl.load_policy(tmp_path)
    observation, _ = env.reset(seed=123)
    for _ in range(300):
        observation, _, fell, _, _ = env.step(policy.act(observation))
        assert not fell


def test_metrics_count_totals_and_end_at_the_first_iteration_over_the_budget(unbroken):
    rows = unbroken.metrics
    assert [row["iteration"] for row in rows] == list(range(1, len(rows) + 1))
    assert [row["episodes"] for row in rows] == [16 * row["iteration"] for row in rows]
    assert rows[-2]["steps"] < 1500 <= rows[-1]["steps"]
    lines = (unbroken.path / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == rows
    assert state(unbroken.path) == "finished"


def test_the_best_policy_is_kept_when_later_ones_are_worse(tmp_path):
    result = train("es", Follow, tmp_path, step_size=3.0, eval_every=1)
    best = max(result.metrics, key=lambda row: row["eval_return_mean"])
    assert best is not result.metrics[-1]
    for policy in (result.policy, rl.load_policy(tmp_path)):
        assert np.linalg.norm(policy.parameters) == pytest.approx(best["parameter_norm"], rel=1e-5)
    last = rl.load_policy(newest_checkpoint(tmp_path)).parameters
    assert np.linalg.norm(last) == pytest.approx(result.metrics[-1]["parameter_norm"], rel=1e-5)


@pytest.mark.slow
def test_the_number_of_workers_changes_nothing_and_the_seed_does(unbroken, tmp_path):
    assert bits(train("es", Follow, tmp_path / "a", workers=3)) == bits(unbroken)
    assert bits(train("es", Follow, tmp_path / "b", seed=1))[2] != bits(unbroken)[2]
    assert not roving.active_children()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("ars", "Hopper-v5", {}), ("es", "Humanoid-v5", {"hidden": (256, 256)})],
)
@pytest.mark.long
def test_mujoco_repeats_whatever_the_number_of_workers(algorithm, env, settings, tmp_path):
    one, two = (train(algorithm, env, tmp_path / str(n), workers=n, **settings) for n in (1, 2))
    assert bits(one) == bits(two)
    assert not load_saved(one.path).env_spec.rebuild_env


@pytest.mark.slow
def test_workers_killed_in_mid_episode_change_nothing(unbroken, tmp_path):
    orders = tmp_path / "orders"
    orders.mkdir()

    def order_a_kill(row):
        if row["iteration"] in (1, 3, 6):
            (orders / str(row["iteration"])).touch()

    result = train("es", partial(KillsItsWorker, orders), tmp_path / "run", callback=order_a_kill)
    assert not list(orders.iterdir())
    assert bits(result) == bits(unbroken)


@pytest.mark.slow
def test_an_environment_that_always_kills_its_worker_is_named(tmp_path):
    for number in range(50):
        (tmp_path / f"order{number}").touch()
    with pytest.raises(roving.WorkerLost, match="KillsItsWorker keeps killing its worker"):
        train("es", partial(KillsItsWorker, tmp_path), tmp_path.with_suffix(".run"))


@pytest.mark.slow
def test_a_run_resumed_with_larger_budgets_equals_an_unbroken_one(unbroken, tmp_path):
    # Iteration 3 is between evaluations, so ending there adds one that must leave no trace.
    first = train("es", Follow, tmp_path, callback=lambda row: row["iteration"] == 3)
    assert len(first.metrics) == 3
    train("es", Follow, tmp_path, steps=900, workers=1)
    result = train("es", Follow, tmp_path, keep_checkpoints=2, checkpoint_seconds=0)
    assert bits(result) == bits(unbroken)
    seconds = [row["seconds"] for row in result.metrics]
    assert seconds == sorted(seconds)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


def test_a_finished_run_is_not_trained_further(unbroken, tmp_path):
    shutil.copytree(unbroken.path, tmp_path, dirs_exist_ok=True)
    again = train("es", Follow, tmp_path, callback=pytest.fail)
    assert bits(again) == bits(unbroken)


def test_a_damaged_checkpoint_costs_only_time(unbroken, tmp_path, caplog):
    shutil.copytree(unbroken.path, tmp_path, dirs_exist_ok=True)
    newest = newest_checkpoint(tmp_path)
    newest.write_bytes(newest.read_bytes()[:-100])
    assert bits(train("es", Follow, tmp_path)) == bits(unbroken)
    assert f"{newest} is damaged" in caplog.text


def test_an_error_in_the_callback_loses_no_work(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train("es", Follow, tmp_path, callback=lambda row: 1 / (3 - row["iteration"]))
    assert newest_checkpoint(tmp_path).name == "000001-000000003.safetensors"
    assert state(tmp_path) == "failed"
    assert not roving.active_children()


@pytest.mark.parametrize(("answer", "ends"), [(np.float64(2) > 1, True), (17, False)])
def test_only_a_callback_that_says_true_ends_the_run(answer, ends, tmp_path):
    result = train("ars", Follow, tmp_path, steps=400, callback=lambda row: answer)
    assert (len(result.metrics) == 1) == ends


def test_a_function_that_cannot_be_sent_to_workers_is_named(tmp_path):
    stream = (line for line in "ab")
    with pytest.raises(RovingError, match=r"makes Follow cannot be sent to workers.*generator"):
        train("ars", lambda: stream and Follow(), tmp_path)


def test_every_environment_is_closed_at_the_end(tmp_path):
    train("ars", partial(HoldsALicence, tmp_path), tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_budget_of_seconds(tmp_path):
    rows = train("ars", Follow, tmp_path, steps=None, seconds=1).metrics
    assert [row for row in rows if row["seconds"] >= 1] == [rows[-1]]


@pytest.mark.parametrize(("env", "rebuilt"), [(Remembers, True), (DrawsGlobally, False)])
@pytest.mark.slow
def test_an_untidy_environment_repeats_too(env, rebuilt, tmp_path, caplog):
    one, two = (train("ars", env, tmp_path / str(n), workers=n) for n in (1, 2))
    assert bits(one) == bits(two)
    assert ("built anew" in caplog.text) == rebuilt


@pytest.mark.slow
def test_an_environment_that_cannot_repeat_is_named(tmp_path, caplog):
    train("ars", IgnoresSeeds, tmp_path)
    assert "IgnoresSeeds gave different episodes for the same seed" in caplog.text


@pytest.mark.slow
def test_an_id_registered_only_in_the_driver_and_without_a_time_limit(tmp_path, caplog):
    gymnasium.register("toys/Endless-v0", lambda: Endless())
    try:
        result = train("ars", "toys/Endless-v0", tmp_path, directions=1, eval_episodes=1)
    finally:
        del gymnasium.registry["toys/Endless-v0"]
    assert result.return_mean == 10_000
    assert "toys/Endless-v0 has no time limit" in caplog.text


@pytest.mark.slow
def test_failed_episodes_are_named_and_leave_no_mark(tmp_path, caplog):
    faults = ("raise", "reward", "inf")
    results = [train("ars", partial(Faulty, f, 0.1), tmp_path / f, steps=6000) for f in faults]
    # The same episodes fail in each run, so any leak of what they held would tell them apart.
    assert bits(results[0]) == bits(results[1]) == bits(results[2])
    assert sum(row["failed_episodes"] for row in results[0].metrics) > 0
    assert results[0].return_mean > results[0].metrics[0]["return_mean"] / 2
    assert "Environment Faulty raised RuntimeError: the simulator melted" in caplog.text
    assert "Environment Faulty gave a reward of NaN" in caplog.text
    assert "Traceback" in (tmp_path / "raise/logs/driver-000001.log").read_text()


def test_a_failure_in_a_scheduled_evaluation_is_named(tmp_path, caplog):
    (unlucky,) = seeds(0, Stream.EVALUATION, 2, 1)

    class Shy(Follow):
        def reset(self, *, seed=None, options=None):
            if seed == unlucky:
                raise RuntimeError("stage fright")
            return super().reset(seed=seed)

    train("ars", Shy, tmp_path)
    assert "Environment Shy raised RuntimeError: stage fright" in caplog.text
    assert "Evaluation of iteration 2" in (tmp_path / "logs/driver-000001.log").read_text()


def test_an_environment_that_always_fails_ends_the_run(tmp_path):
    with pytest.raises(RovingError, match="Faulty gave an observation with NaN"):
        train("es", partial(Faulty, "nan", 1), tmp_path)
    assert all(np.isfinite(each).all() for each in load_file(newest_checkpoint(tmp_path)).values())
    assert state(tmp_path) == "failed"


def test_an_update_that_overflows_is_discarded(tmp_path):
    with pytest.raises(RovingError, match=r"overflowed and was discarded \(step_size=1e\+39"):
        train("ars", Follow, tmp_path, step_size=1e39)
    assert np.isfinite(rl.load_policy(tmp_path).parameters).all()
