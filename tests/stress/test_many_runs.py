"""The index of runs, an array and a chain, each at ten times its usual size."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
from gauges import Gauges

import roving
from roving._runs import index

pytestmark = pytest.mark.timeout(120)

GATE = ["sh", "-c", "until [ -e go ]; do sleep 0.2; done"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    with Gauges(seconds=1) as gauges:
        yield
    for entry in reversed(index.entries()):
        if not entry.ending:
            roving.Run(entry.id).stop()
    print(f"{gauges.most_megabytes:.0f} MB at most")
    assert gauges.most_megabytes < 3000


@contextlib.contextmanager
def timed(what):
    began = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began:.2f} s")


def cli(*words):
    with timed(f"roving {words[0]}"):
        command = [sys.executable, "-m", "roving", *words, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_an_index_of_ten_thousand_runs(tmp_path):
    first = roving.submit(["true"], name="first")
    first.result()
    (model,) = index.entries()
    for number in range(10_000):
        own = {"name": f"old-{number}", "id": f"{number:08x}", "local": f"{model.local}-{number}"}
        content = msgspec.json.encode(msgspec.structs.replace(model, **own))
        (tmp_path / f"home/runs/{number:08x}.json").write_bytes(content)
    with timed("five submissions"):
        runs = [roving.submit(["true"], name=f"new-{number}") for number in range(5)]
    assert [run.result() for run in runs] == [0] * 5
    assert len(cli("ls")) == 10_006
    assert cli("status", "new-3")["state"] == "finished"
    assert cli("wait", "new-3")[0]["state"] == "finished"
    assert len(cli("clean", "--forget")["done"]) == 10_006


def test_an_array_of_a_thousand_runs_that_follows_an_array_and_is_followed():
    gate = roving.submit(GATE)
    first = roving.submit_all(abs, range(100), name="first", after=gate)
    with timed("submit_all"):
        runs = roving.submit_all(abs, range(1000), name="many", parallel=2, after=first)
    with timed("its follower"):
        last = roving.submit(["true"], after=runs)
    assert {run["state"] for run in cli("status", "many")["runs"]} == {"pending"}
    assert len(cli("ls")) == 1102
    assert cli("stop", "many")["state"] == "stopped"
    assert last.status().state == "cancelled"
    assert os.listdir("runs") == [gate.name]


def test_a_chain_of_forty_runs():
    last = roving.submit(GATE)
    with timed("submitting"):
        for number in range(40):
            last = roving.submit(["sh", "-c", f"echo {number} >> order"], after=last)
    assert [run["state"] for run in cli("ls")] == ["running", *["pending"] * 40]
    Path("go").touch()
    with timed("running"):
        last.result()
    assert Path("order").read_text().split() == [str(number) for number in range(40)]
