"""`roving.log` in a training's callback."""

import json
import os
from collections import UserDict, UserList

import pytest
from small_runs import train
from toy_envs import Follow

import roving
from roving import rl
from roving.rl._viz.plot import chart

SHORT = {"workers": 1, "steps": 400}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROVING_RUN_DIR", raising=False)


def log_success(row):
    roving.log(success=row["iteration"] / 10, steps=row["steps"], episodes=-1)


def lines_in(folder):
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def test_it_joins_the_trainings_metrics_and_lasts_through_a_resume():
    first = train("ars", Follow, "run", callback=log_success, **SHORT)
    rows = train("ars", Follow, "run", callback=log_success, **SHORT | {"steps": 800}).metrics
    assert os.listdir() == ["run"]
    assert rows[: len(first.metrics)] == first.metrics != rows
    assert [row["success"] for row in rows] == [n / 10 for n in range(1, len(rows) + 1)]
    assert all(row["episodes"] > 0 > row["logged_episodes"] for row in rows)
    assert not any("logged_steps" in row for row in rows)
    ((series,),) = (curve.seeds for curve in chart(["run"], "success").curves)
    assert series.x.tolist() == [row["steps"] for row in rows]

    roving.log(afterwards=1)
    assert "afterwards" not in lines_in(first.path)[-1]


@pytest.mark.parametrize("out", ["launched", "own"])
def test_a_launched_run_gets_each_line_once(out, tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_RUN_DIR", str(tmp_path / "launched"))
    rows = train("ars", Follow, out, callback=log_success, **SHORT).metrics
    logged = [line["success"] for line in lines_in(tmp_path / "launched") if "success" in line]
    assert logged == [row["success"] for row in rows]


def test_a_search_takes_it_too(tmp_path):
    def log(row):
        roving.log(extra=UserDict(sizes=UserList([row["iteration"]])))

    found = rl.maximize(sum, [0], iterations=2, workers=1, out="run", callback=log)
    assert [row["extra"] for row in found.metrics] == [{"sizes": [1]}, {"sizes": [2]}]
    assert lines_in(tmp_path / "run")[-1]["extra"] == {"sizes": [2]}
