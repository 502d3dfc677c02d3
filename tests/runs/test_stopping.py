"""How a run that was asked to stop has ended. tests/clusters has the same on each engine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import wait_until

import roving
from roving._runs.index import Ending
from roving._runs.record import Record
from roving._runs.status import judge, judge_stop
from roving.backends import JobStatus

AFTER = "after it was asked to stop"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / ".home"))


def started(on_stop, **options):
    script = f"trap '{on_stop}' TERM; touch ready-$RANK; while :; do sleep 0.05; done"
    run = roving.submit(["sh", "-c", script], name="job", **options)
    wait_until(lambda: len(list(Path().glob("ready-*"))) == options.get("replicas", 1))
    return run


def ending_of(run):
    status = run.status()
    return status.state, status.exit_status, status.reason


@pytest.mark.parametrize("on_stop", ["exit 0", "exit 143", "trap - TERM; kill $$"])
def test_a_command_that_obeys_has_stopped(on_stop):
    (run := started(on_stop)).stop()
    assert ending_of(run) == ("stopped", None, "")


def test_a_command_that_crashes_as_it_saves_has_failed():
    (run := started("kill -SEGV $$")).stop()
    state, status, reason = ending_of(run)
    assert (state, status, "SIGSEGV" in reason, AFTER in reason) == ("failed", 139, True, True)
    assert json.loads(Path("runs/job/run.json").read_text())["state"] == "failed"
    with pytest.raises(roving.RovingError, match=f"job failed.*{AFTER}"):
        run.result()


def test_the_terminal_is_told_of_the_failure_and_its_status():
    started("exit 3")
    done = subprocess.run([sys.executable, "-m", "roving", "stop", "job"], capture_output=True)
    assert done.stdout == b"job has failed with status 3.\n"
    assert f"exited with status 3 {AFTER}" in done.stderr.decode()


@pytest.mark.slow
def test_a_replica_that_fails_as_it_saves_fails_its_group():
    (run := started("exit $((RANK * 4))", replicas=2)).stop()
    assert ending_of(run) == ("failed", 4, f"worker-1 failed {AFTER}: it exited with status 4.")


@pytest.mark.slow
@pytest.mark.parametrize("can_save", [True, False])
def test_a_training_has_failed_only_if_it_cannot_save(can_save):
    words = "train", "ars", "CartPole-v1", "--steps=1e9", "--workers=1", "--name=job", "--detach"
    subprocess.run([sys.executable, "-m", "roving", *words, "--set=checkpoint_seconds=1e4"])
    wait_until((run := roving.Run("job")).metrics)
    if not can_save:
        Path("runs/job/checkpoints").rename("aside")
        Path("runs/job/checkpoints").touch()
    run.stop()
    state, status, reason = ending_of(run)
    expected = ("stopped", None, False) if can_save else ("failed", 2, True)
    assert (state, status, "checkpoints" in reason) == expected


def record(**facts):
    return Record(name="job", command=[], code_hash="", packages={}, **facts)


@pytest.mark.pure
def test_neither_a_kill_nor_an_earlier_time_limit_is_taken_for_the_commands_failure():
    limited = record(state="failed", exit_status=124, error="The time limit was reached.")
    assert judge_stop(limited) == judge_stop(None) == Ending("stopped")
    assert "may not have saved" in judge_stop(record(state="running")).reason
    slow = record(state="stopped", exit_status=137, error="It was killed.")
    assert judge_stop(slow) == Ending("stopped", "It was killed.", 137)


@pytest.mark.pure
def test_an_eviction_is_still_the_cause_when_the_command_fails_to_save():
    failed = record(state="failed", exit_status=1, error=f"The command exited {AFTER}.")
    assert judge(JobStatus("ended", "was preempted"), failed).reason == "Its job was preempted."
