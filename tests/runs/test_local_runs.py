"""The life of a run on this machine. tests/clusters takes it through every backend."""

import json
import os
import signal
import subprocess
import sys

import numpy
import pytest
from support import announced_pid, is_gone, wait_until

import roving
from roving._core import reporting

BUSY = """
import os, time, roving, helper
if __name__ == "__main__":
    with roving.Pool(1) as pool:
        while not roving.should_stop():
            pool.map(helper.nap, range(8), chunksize=1)
    print("asked to stop at start", os.environ["ROVING_START"])
"""
ROVING = sys.executable, "-m", "roving"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / ".home"))
    (tmp_path / "busy.py").write_text(BUSY)
    (tmp_path / "helper.py").write_text("import time\ndef nap(_): time.sleep(0.01)")


def cli(*words, status=0):
    done = subprocess.run([*ROVING, *words], capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def working(run, count):
    def look():
        workers = run.status().workers
        return len(workers) == count and all(worker["tasks_done"] for worker in workers) and workers

    return wait_until(look, f"{count} workers to work")


@pytest.mark.slow
def test_status_explains_a_paused_or_elastic_pool():
    run = roving.submit("python busy.py", name="busy")
    try:
        working(run, 1)
        assert "is pausing" in cli("scale", "busy", "0")
        wait_until(lambda: not run.status().workers)
        assert "paused. Resume it with `roving scale busy N`." in cli("status", "busy")
        with pytest.raises(roving.UsageError, match="at least 3 workers and at most 2"):
            run.scale(2, min_workers=3)
        cli("scale", "busy", "0:2")
        assert run.status().pool == {"min_workers": 0, "max_workers": 2, "paused": False}
        assert "between 0 and 2 workers" in cli("status", "busy")
    finally:
        run.stop()


@pytest.mark.slow
def test_a_run_is_watched_scaled_joined_and_stopped(tmp_path):
    run = roving.submit("python busy.py", name="busy")
    try:
        working(run, 1)
        cli("scale", "busy", "2")
        working(run, 2)
        cli("invite", "runs/busy", "--to", "door")
        assert os.stat("door").st_mode & 0o777 == 0o600
        (tmp_path / "resaved").write_text((tmp_path / "door").read_text(), "utf-16", newline="\r\n")
        (elsewhere := tmp_path / "elsewhere").mkdir()
        join = [*ROVING, "worker", "--join", "../resaved", "--workers", "2"]
        with (
            subprocess.Popen(join, cwd=elsewhere) as first,
            subprocess.Popen(join, cwd=elsewhere) as second,
        ):
            working(run, 6)
            first.kill()
            assert "joined-" in working(run, 4)[-1]["job"]
            assert "4 of 4 workers running" in cli("status", "busy")
            with pytest.raises(TimeoutError, match="still running"):
                run.result(timeout=0.1)
            run.stop()
            assert second.wait(60) == 0
    finally:
        run.stop()
    assert "asked to stop" in cli("logs", "busy")
    assert [(r["name"], r["state"]) for r in json.loads(cli("ls", "--json"))] == [
        ("busy", "stopped")
    ]
    assert "Cannot reach the driver" in cli("worker", "--join", "door", status=1)
    assert "is stopped" in cli("scale", "busy", "3", status=1)
    assert "Did you mean 'busy'" in cli("status", "bsuy", status=2)
    assert (cli("clean", "--forget"), cli("ls")) == ("Forgot busy.\n", "No runs.\n")


@pytest.mark.slow
def test_a_time_limit_is_announced_and_the_command_requeued():
    program = (
        "import roving, time\nwhile not roving.should_stop(): time.sleep(0.01)\nprint('saved')"
    )
    said = cli("run", "--time", "4s", "--requeue", "1", "python", "-c", program, status=124)
    assert (said.count("saved"), said.count("The time limit of 4 s was reached")) == (2, 2)
    cli("run", "--time", "0.2", "sleep", "600", status=124)


def test_stop_reaches_what_a_script_has_started():
    program = "import support; support.announce_and_block('pid')"
    tests = os.path.dirname(os.path.dirname(__file__))
    run = roving.submit(["sh", "-c", 'python -c "$0"; true', program], env={"PYTHONPATH": tests})
    pid = announced_pid("pid")
    run.stop()
    assert is_gone(pid)


def test_a_folder_that_cannot_be_written_is_refused_at_submission():
    assert "is not a folder" in cli("run", "--detach", "--out", "busy.py/x", "true", status=2)


def test_a_command_dies_with_its_killed_runner_and_the_run_says_so():
    command = "sh", "-c", "echo $$ > pid.new; mv pid.new pid; exec sleep 600"
    with subprocess.Popen([*ROVING, "run", "--name", "killed", *command]) as runner:
        pid = announced_pid("pid")
        runner.send_signal(signal.SIGKILL)
    wait_until(lambda: is_gone(pid))
    with pytest.raises(roving.RovingError, match=r"killed failed\. Its driver was killed"):
        roving.Run("killed").result()


@pytest.mark.slow
def test_training_is_a_run_too_and_can_be_mirrored(tmp_path):
    train = "train", "ars", "Pendulum-v1", "--workers", "1", "--name", "swing"
    with subprocess.Popen([*ROVING, *train, "--seconds", "100"]) as driver:
        wait_until(lambda: "swing" in cli("ls"))
        working(run := roving.Run("swing"), 1)
        run.scale(2)
        wait_until(lambda: [row["workers"] for row in run.metrics()][-1:] == [2])
        run.stop()
        assert driver.wait() == 1
    said = cli(*train, "--steps", "1", "--mirror", f"file://{tmp_path}/store", "--json")
    assert json.loads(said.splitlines()[0])["steps"] == run.metrics()[-1]["steps"]
    for pattern in ("metrics.jsonl", "checkpoints/*"):
        ours, mirrored = (sorted((tmp_path / d / "swing").glob(pattern)) for d in ("runs", "store"))
        assert (
            [path.read_bytes() for path in mirrored] == [path.read_bytes() for path in ours] != []
        )


def test_a_script_logs_outside_any_run(tmp_path, monkeypatch, supervised):
    monkeypatch.setattr(reporting, "_default", None)
    roving.log(loss=numpy.float32(0.5), curve=numpy.array([1.0, numpy.nan]))
    with roving.Pool(1) as pool:
        pool.apply(roving.log, kwds={"by": "worker"})
    assert roving.run_dir().parent == tmp_path / "runs"
    assert roving.Run(roving.run_dir()).metrics() == [
        {"loss": 0.5, "curve": [1, None]},
        {"by": "worker"},
    ]
    assert not roving.should_stop()
    with pytest.raises(roving.RovingError, match="model is a set"):
        roving.log(model=set())


@pytest.mark.slow
def test_a_training_and_a_command_are_refused_each_others_folder(tmp_path):
    logs = "--", "python", "-c", "import roving; roving.log(iteration=1, loss=2)"
    train = "train", "ars", "CartPole-v1", "--steps=10", "--workers=1", "--name=shared"
    metrics = tmp_path / "runs/shared/metrics.jsonl"
    cli("run", "--name=shared", *logs)
    assert "metrics that another command logged" in cli(*train, status=2)
    assert json.loads(metrics.read_text()) == {"iteration": 1, "loss": 2}
    cli(*train, "--fresh")
    trained = metrics.read_text()
    assert "holds a training" in cli("run", "--name=shared", *logs, status=2)
    assert metrics.read_text() == trained


@pytest.mark.parametrize(
    ("word", "advice"), [("busy.py", "Try `python busy.py`"), ("python busy.py", "the quotes")]
)
def test_a_command_that_cannot_start_leaves_no_run(word, advice):
    assert advice in cli("run", word, status=2)
    assert cli("ls").strip() == "No runs."
