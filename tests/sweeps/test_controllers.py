"""Handing a sweep to a controller and taking it back. The SSH host is this very machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import wait_until

from roving._runs import controller, index, sweep_controllers
from roving._sweeps import handover, manage, progress
from roving._sweeps.plan import Plan
from roving._sweeps.sweep import Sweep

SSH = """#!/bin/sh
for last; do host=$this; this=$last; done
case "$host $*" in far*IdentityAgent=none*) echo 'Permission denied' >&2; exit 255 ;; esac
unset ROVING_HOME; cd /; exec sh -c "$last"
"""
TRIAL = 'echo $1 >>"$2/starts"; while [ -e "$2/hold" ]; do sleep 0.05; done; echo $1 >model.pt'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "laptop/project").mkdir(parents=True)
    (folder / "trial.sh").write_text(TRIAL)
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o700)
    target = f'[targets.ssh]\nhosts = ["near"]\njob_folder = "{tmp_path}/host"\n'
    (tmp_path / "roving.toml").write_text(target)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "laptop/home"))
    yield
    (tmp_path / "hold").unlink(missing_ok=True)


def roving(*words, status=0):
    done = subprocess.run([sys.executable, "-m", "roving", *words], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def sweep(tmp_path, grid, *options):
    words = "sweep", "--on=ssh", "--name=s", "--parallel=1", f"--grid=n={grid}", *options
    return roving(*words, "sh", "trial.sh", "{n}", str(tmp_path))


def states():
    (folder,) = manage.find("s", "ssh")
    return [point.state for point in manage.points_of(folder)]


def models():
    return [path.read_text().strip() for path in sorted(Path().glob("runs/s/*/model.pt"))]


@pytest.mark.slow
@pytest.mark.one_pass
def test_a_fresh_clone_extends_a_live_sweep_and_starts_nothing_twice(tmp_path, monkeypatch):
    (tmp_path / "hold").touch()
    assert "may be turned off" in sweep(tmp_path, "0,1", "--detach").stderr
    shutil.copytree(".", clone := tmp_path / "clone/project", ignore=shutil.ignore_patterns("runs"))
    monkeypatch.chdir(clone)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "clone/home"))
    shutil.rmtree(tmp_path / "laptop")
    wait_until(lambda: states() == ["running", "waiting"])

    assert "new controller" in sweep(tmp_path, "2", "--detach").stderr
    listed = {run["name"]: run["state"] for run in json.loads(roving("ls", "--json").stdout)}
    assert [listed[f"s-{n}"] for n in range(3)] == ["running", "waiting", "waiting"]
    (tmp_path / "hold").unlink()
    sweep(tmp_path, "2")
    assert (tmp_path / "starts").read_text().split() == models() == ["0", "1", "2"]
    assert [entry.name for entry in index.entries() if entry.needs_fetch] == []
    # The first controller's copy stays for the laptop, which may come back for it.
    assert [path.name[:12] for path in (tmp_path / "host/jobs").iterdir()] == ["s-controller"]


@pytest.mark.slow
@pytest.mark.one_pass
def test_wait_says_why_a_controller_failed(tmp_path):
    (tmp_path / "hold").touch()
    sweep(tmp_path, "0,1", "--detach")
    wait_until(lambda: states() == ["running", "waiting"])
    (record,) = (tmp_path / "host").rglob(f"{sweep_controllers.SWEEP}/sweep.json")
    record.parent.rename(tmp_path / "aside")
    (tmp_path / "hold").unlink()
    said = roving("wait", "s", status=1).stdout
    assert "Its controller failed" in said
    assert "was deleted or moved" in said


@pytest.mark.long
def test_stop_ends_the_controller_and_the_same_command_goes_on(tmp_path):
    (tmp_path / "hold").touch()
    sweep(tmp_path, "0,1", "--detach")
    wait_until(lambda: states() == ["running", "waiting"])
    assert "has not started" in roving("logs", "s-1", status=1).stderr
    assert "running" in roving("status", "s-0").stdout
    assert "2 of its runs had not ended" in roving("stop", "s").stdout
    assert states() == ["stopped", "not started"]
    (tmp_path / "hold").unlink()
    said = sweep(tmp_path, "0,1", "--detach").stderr
    assert "may be turned off" in said, said
    wait_until(lambda: not sweep_controllers.controllers_of(Path("runs/s").absolute())[0].is_live())
    assert "roving fetch s" in roving("status", "s").stdout
    roving("clean", "--forget")
    assert (models(), list((tmp_path / "host/jobs").iterdir())) == (["0", "1"], [])
    assert len(list(Path("runs/s/n=0/earlier").iterdir())) == 1
    assert f"{Path.cwd()}/runs/s/n=1" in Path("runs/s/results.csv").read_text()


@pytest.mark.long
def test_where_hosts_have_no_keys_to_each_other_it_says_so_and_goes_on_here(tmp_path):
    said = sweep(tmp_path, "0", "--detach", "--option=hosts=near,far").stderr
    assert "must stay on" in said
    assert "near cannot start runs" in said
    wait_until(Path("runs/s/results.csv").exists)
    assert (models(), list((tmp_path / "host/jobs").iterdir())) == (["0"], [])


def test_a_controller_that_starts_again_does_not_redo_its_own_failed_runs(tmp_path, monkeypatch):
    def control(submission):
        monkeypatch.setenv("ROVING_RUN_ID", submission)
        plan = Plan(["sh", "-c", f"echo {{n}} >>{tmp_path}/starts; exit 3"], [{"n": "0"}])
        found = Sweep(plan, "local", {"name": "s"})
        monkeypatch.setattr(found.submission.drivers, "check_controller", lambda: None)
        status = handover._control(found, [], False, lambda: None)
        return status, len((tmp_path / "starts").read_text().split())

    monkeypatch.setenv("ROVING_RUN_DIR", str(tmp_path))
    assert [control(each) for each in ("first", "first", "next")] == [(1, 1), (1, 1), (1, 2)]


@pytest.mark.pure
def test_secrets_and_passwords_are_left_out_of_a_controllers_work():
    key, address = os.urandom(8).hex(), f"URL=https://me:{os.urandom(8).hex()}@db.lab/x"
    data, hidden = controller._pickled({"a": [key, "plain"], "b": address}, [key])
    assert key.encode() not in data
    assert address.encode() not in data
    assert controller._unpickled(data, hidden) == {"a": [key, "plain"], "b": address}


@pytest.mark.pure
def test_the_points_of_a_sweep_that_recorded_only_its_folders_are_listed():
    (folder := Path("runs/old").absolute()).mkdir(parents=True)
    record = {"command": ["echo", "{n}"], "env": "", "passed": {}, "runs": ["n=1", "n=0"]}
    (folder / "sweep.json").write_text(json.dumps(record))
    ended = {"name": "old-1", "command": [], "code_hash": "", "packages": {}, "state": "finished"}
    (folder / "n=0").mkdir()
    (folder / "n=0/run.json").write_text(json.dumps(ended))
    assert manage.find("old", None) == [folder]
    assert [(p.name, p.state, p.parameters) for p in manage.points_of(folder)] == [
        ("old-0", "not started", {"n": "1"}),
        ("old-1", "finished", {"n": "0"}),
    ]
    assert [point.state for point in progress.read(folder, None)] == ["waiting", "finished"]
