"""What goes into an iteration, and what comes out of it, on real workers."""

import itertools
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from small_runs import bits, train
from support import wait_until
from toy_envs import Endless, Follow, Stalls, WithSpaces

import roving
from roving import rl
from roving._core import control

ONE = {"workers": 1}


def each_iteration(rows, key):
    return np.diff([0, *(row[key] for row in rows)]).tolist()


@pytest.mark.slow
def test_an_iteration_goes_on_to_min_steps_whatever_the_workers(tmp_path):
    one, two = (train("pgpe", Follow, tmp_path / str(n), min_steps=500, workers=n) for n in (1, 2))
    assert bits(one) == bits(two)
    assert all(500 <= steps < 700 for steps in each_iteration(one.metrics, "steps"))
    capped = train("pgpe", Follow, tmp_path / "capped", min_steps=500, max_directions=9, **ONE)
    assert set(each_iteration(capped.metrics, "episodes")) == {18}


def test_the_cutoff_grows_survives_a_resume_and_spares_evaluations(tmp_path):
    settings = {
        "cutoff_steps": 1,
        "cutoff_growth": 1.5,
        "episode_steps": 15,
        "directions": 1,
        **ONE,
    }
    train("es", Endless, tmp_path, steps=20, **settings)
    result = train("es", Endless, tmp_path, steps=100, **settings)
    assert [row["length_mean"] for row in result.metrics] == [1, 2, 3, 4, 6, 9, 13, 15]
    assert result.metrics[1]["eval_return_mean"] == 15


def test_the_cutoff_stays_while_few_episodes_reach_it(tmp_path):
    result = train("es", Follow, tmp_path, cutoff_steps=14, cutoff_share=0.9, **ONE)
    assert {row["cutoff"] for row in result.metrics} == {14}


def test_shaping_by_signs_is_blind_to_the_size_of_rewards(tmp_path):
    # Every reward is negative, and both of a pair are equally long.
    result = train("es", Follow, tmp_path, shaping="centered_sign_rank", weight_decay=0, **ONE)
    assert {row["update_norm"] for row in result.metrics} == {0}


def test_action_noise_is_for_training_alone(tmp_path):
    env = partial(WithSpaces, spaces.Discrete(1), spaces.Box(-9, 9, (1,)))
    settings = {"noise_std": 1e-9, "episode_steps": 1, "directions": 200, "step_size": 1e-9}
    result = train("ars", env, tmp_path, action_noise_std=2, steps=1, **settings, **ONE)
    assert result.metrics[0]["return_std"] == pytest.approx(2, rel=0.15)
    assert result.return_std == 0


def test_evaluating_alongside_changes_no_update_and_judges_the_earlier_policy(tmp_path):
    after = train("es", Follow, tmp_path / "a", eval_every=1, **ONE)
    beside = train("es", Follow, tmp_path / "b", eval_every=1, eval_alongside=True, **ONE)
    for key, same in (("parameter_norm", True), ("steps", True), ("eval_return_mean", False)):
        assert ([r[key] for r in after.metrics] == [r[key] for r in beside.metrics]) is same


@pytest.mark.slow
def test_the_starters_table_and_snapshots_follow_a_rewound_run(tmp_path):
    settings = {
        "starter_table": True,
        "snapshot_every": 2,
        "checkpoint_seconds": 0,
        "eval_every": 1,
    }
    train("es", Follow, tmp_path, steps=400, **settings)
    max((tmp_path / "checkpoints").iterdir()).unlink()
    rows = train("es", Follow, tmp_path, steps=700, **settings).metrics
    log = (tmp_path / "logs/table.log").read_text().splitlines()
    assert [line for line in log if "Iteration" in line] == [
        f"Iteration {row['iteration']}" for row in rows
    ]
    assert f"| TimestepsSoFar      | {rows[-1]['steps']:<12} |" in log[-10:]
    for before, row in itertools.pairwise(rows):
        assert row["ObCount"] == row["TimestepsThisIter"] == row["steps"] - before["steps"]
        assert row["UpdateRatio"] == pytest.approx(row["update_norm"] / before["Norm"] ** 0.5)
        assert (row["EpisodesThisIter"], row["EvalEpCount"]) == (16, 3)
        assert row["UniqueWorkers"] == round(row["UniqueWorkersFrac"] * 19) in (1, 2)
        assert 0 <= row["EvalPopRank"] <= 1 and row["GradNorm"] > 0  # noqa: PT018

    snapshots = sorted((tmp_path / "snapshots").iterdir())
    norms = [np.linalg.norm(rl.load_policy(path).parameters) for path in snapshots]
    assert norms == pytest.approx([row["parameter_norm"] for row in rows[1::2]], rel=1e-5)
    train("es", Follow, tmp_path, steps=1, fresh=True, **ONE)
    assert not [*tmp_path.glob("snapshots/*"), *tmp_path.glob("logs/table.log")]


@pytest.mark.slow
def test_a_worker_that_hangs_and_workers_that_come_and_go_change_nothing(tmp_path):
    (orders := tmp_path / "orders").mkdir()

    def disturb(row):
        (pool,) = (pool for pool in control.pools if pool._running)
        if row["iteration"] == 2:
            (orders / "hang").touch()
        pool.resize({4: 3, 7: 2}.get(row["iteration"], pool._size))

    calm = train("pgpe", Follow, tmp_path / "calm", **ONE)
    disturbed = train("pgpe", partial(Stalls, orders), tmp_path / "disturbed", callback=disturb)
    assert not list(orders.iterdir())
    assert {row["workers"] for row in disturbed.metrics} == {2, 3}
    assert bits(disturbed) == bits(calm)


@pytest.mark.slow
def test_an_elastic_pool_and_a_pause_change_nothing(tmp_path):
    def pause(row):
        (pool,) = (pool for pool in control.pools if pool._running)
        assert pool._report() == {"min_workers": 0, "max_workers": 2, "paused": False}
        if row["iteration"] == 2:
            pool.resize(0)
            wait_until(lambda: not roving.active_children())
            pool.resize(2)

    calm = train("pgpe", Follow, tmp_path / "calm", **ONE)
    elastic = train("pgpe", Follow, tmp_path / "elastic", workers="0:2", callback=pause)
    assert bits(elastic) == bits(calm)
