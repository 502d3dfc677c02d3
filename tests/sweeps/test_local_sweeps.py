import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import is_gone, wait_until

TRIAL = """
import os, sys, time, roving
word = sys.argv[1]
project = os.environ["PROJECT"]
with open(f"{project}/starts", "a") as file:
    print(word, os.getpid(), file=file)
while os.path.exists(f"{project}/hold"):
    time.sleep(0.02)
roving.log(length=0, said=word)
roving.log(length=len(word), cpus=sorted(os.sched_getaffinity(0)))
roving.log(gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
sys.exit(word == "bad" and os.path.exists("broken"))
"""
COMMAND = "--", "python", "trial.py", "{word}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PROJECT", str(tmp_path))
    (tmp_path / "trial.py").write_text(TRIAL)
    (tmp_path / "starts").touch()


def start(*words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", "roving", *words], text=True, **pipes)


def roving(*words, status=0):
    process = start(*words)
    out, err = process.communicate(timeout=90)
    assert process.returncode == status, out + err
    return out if status == 0 else out + err


def starts():
    with open("starts") as file:
        return [line.split() for line in file]


@pytest.mark.slow
def test_it_redoes_what_failed_and_what_is_new_and_ends_in_a_table(tmp_path):
    (tmp_path / "broken").touch()
    options = "sweep", "--name", "s", "--metric", "length", "--lowest", "--grid"
    said = roving(*options, "word=longest,bad", *COMMAND, status=1)
    assert "1 of 2 runs did not finish" in said
    (tmp_path / "broken").unlink()
    table = roving(*options, "word==1+1,longest,bad", *COMMAND).splitlines()
    assert sorted(word for word, _ in starts()) == ["=1+1", "bad", "bad", "longest"]
    assert [line.split()[:4] for line in table] == [
        ["RUN", "STATE", "word", "length"],
        ["s-1", "finished", "bad", "3"],
        ["s-2", "finished", "=1+1", "4"],
        ["s-0", "finished", "longest", "7"],
    ]
    with open("runs/s/results.csv", newline="") as file:
        rows = [(row["word"], row["said"], row["length"]) for row in csv.DictReader(file)]
    assert rows == [("bad", "bad", "3"), ("'=1+1", "'=1+1", "4"), ("longest", "longest", "7")]
    assert "another command" in roving(*options, "word=a", "echo", "{word}", status=2)
    assert "other -e" in roving(*options, "word=a", "-e", "DATA=new", *COMMAND, status=2)
    assert "s has 3 points: 3 finished." in roving("status", "s")
    assert "s is a sweep" in roving("logs", "s", status=2)


def test_runs_that_go_together_have_cpus_and_gpus_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    (tmp_path / "hold").touch()
    sweep = start(
        "sweep", "--grid", "word=a,b", "--gpu", "1", "--parallel", "2", "--json", *COMMAND
    )
    wait_until(lambda: len(starts()) == 2)
    (tmp_path / "hold").unlink()
    first, second = (run["metrics"] for run in json.loads(sweep.communicate()[0])["runs"])
    assert (first["gpus"], second["gpus"]) == ("4", "7")
    assert first["cpus"] + second["cpus"] == (sorted(os.sched_getaffinity(0)) * 2)[:2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_the_same_command_takes_over_from_one_that_was_cut_off(number, tmp_path):
    (tmp_path / "hold").touch()
    words = "sweep", "--grid", "word=a,b", "--parallel", "1", *COMMAND
    sweep = start(*words)
    ((_, pid),) = wait_until(starts)
    assert "is in use by process" in roving(*words, status=2)
    sweep.send_signal(number)
    sweep.communicate()
    assert is_gone(int(pid)) == (number == signal.SIGINT)
    (tmp_path / "hold").unlink()
    roving(*words)
    assert [word for word, _ in starts()] == ["a"] * (1 + (number == signal.SIGINT)) + ["b"]


@pytest.mark.slow
def test_a_detached_sweep_is_stopped_by_its_name_or_goes_on_to_its_table(tmp_path):
    (tmp_path / "hold").touch()
    words = "sweep", "--grid", "word=a,b", "--parallel", "1", "--name", "far", "--detach", *COMMAND
    assert roving(*words) == "far\n"
    ((_, pid),) = wait_until(starts)
    roving("stop", "far")
    assert (is_gone(int(pid)), len(starts())) == (True, 1)
    (tmp_path / "hold").unlink()
    roving(*words)
    wait_until(lambda: "results.csv" in (tmp_path / "runs/far/sweep.log").read_text())
    assert len(starts()) == 3


def test_a_dry_run_starts_and_writes_nothing(tmp_path):
    shown = roving(
        "sweep", "--on", "slurm", "--grid", "word=a,b,c", "--parallel", "2", "--dry-run", *COMMAND
    )
    assert "sbatch --array=0-2%2" in shown
    assert not (tmp_path / "runs").exists()


SCRIPT = """
import sys
from roving import rl
if __name__ == "__main__":
    result = rl.train("ars", "CartPole-v1", steps=1000, workers=1, step_size=float(sys.argv[1]))
    assert (rl.load_policy(result.path.name).parameters == result.policy.parameters).all()
"""


@pytest.mark.parametrize(
    "command",
    ["python train.py {size}", "roving train ars CartPole-v1 --steps 1000 --set step_size={size}"],
)
@pytest.mark.long
def test_trainings_have_a_folder_each_and_the_table_has_their_results(tmp_path, command):
    (tmp_path / "train.py").write_text(SCRIPT)
    words = command.replace("roving", "python -m roving").split()
    said = roving("sweep", "--name=s", "--grid=size=0.01,0.02", "--json", "--", *words)
    assert os.listdir("runs") == ["s"]
    for row in json.loads(said)["runs"]:
        (best,) = Path(row["folder"]).rglob("best.safetensors")
        result = json.loads(best.with_name("run.json").read_text())["result"]
        assert row["metrics"]["return_mean"] == result["return_mean"]
        assert row["metrics"]["steps"] >= 1000


def test_a_sweep_waits_for_the_quota_that_its_ended_run_still_holds():
    program = """
from roving import _cli
from roving._sweeps import sweep
from roving.backends import QueueFull
from roving.backends._local.drivers import LocalDrivers
sweep._SECONDS_AFTER_REFUSAL = 0.01
refusals, submit = [False, True, True, False], LocalDrivers.submit
def refusing(self, spec):
    if refusals.pop(0):
        raise QueueFull("The quota is full.")
    return submit(self, spec)
LocalDrivers.submit = refusing
_cli.main()
"""
    words = "sweep", "--parallel", "1", "--grid", "word=a,b", *COMMAND
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("The quota is full.")) == (0, 1), done.stderr
    assert len(starts()) == 2
