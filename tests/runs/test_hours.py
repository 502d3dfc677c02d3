"""Core-hours and GPU-hours. tests/clusters compares them with real engines' accounts."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import announced_pid, finish, start, wait_for_file, wait_until

import roving
from roving._core.usage import Holding
from roving._runner import run_record, usage
from roving._runs.folder import RunFolder
from roving._runs.record import Record, read_record
from roving.backends import Resources
from roving.backends._local import LocalWorkers

pytestmark = pytest.mark.one_pass

HOLDS = """
import os, time, roving
if __name__ == "__main__":
    with roving.Pool(1, cpu=10, gpu=1) as pool:
        pool.apply(time.sleep, (0.2,))
        open("pid.new", "w").write(str(os.getpid()))
        os.rename("pid.new", "pid")
        time.sleep(600)
"""
RECORD = {"name": "a", "command": [], "code_hash": "", "packages": {}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / ".home"))


def seconds(folder="run"):
    record = read_record(Path(folder))
    return record.core_hours * 3600, record.gpu_hours * 3600


def training(**options):
    return RunFolder(Path("run"), Record(**RECORD, algorithm="es"), **options)


def hold_an_hour(cpus, gpus):
    (holding := Holding(cpus, gpus)).correct(cpus, gpus, time.monotonic() - 3600)
    holding.release()


def test_a_run_shows_its_hours_while_it_lives_and_after_its_driver_is_killed():
    Path("holds.py").write_text(HOLDS)
    began = time.monotonic()
    run = roving.submit("python holds.py", out="run")
    try:
        pid = announced_pid("pid")
        wait_until(lambda: run.status().gpu_hours * 3600 > 0.2)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: run.status().state == "failed")
    finally:
        run.stop()
    cores, gpus = seconds()
    # The worker has ten CPUs for each GPU, and the rest is the driver's one.
    assert 0.2 < gpus < cores - 10 * gpus < time.monotonic() - began
    assert run.status().gpu_hours * 3600 == pytest.approx(gpus, abs=0.1 * gpus + 1)
    said = subprocess.check_output([sys.executable, "-m", "roving", "status", "run"], text=True)
    assert "core-hours and 0.0" in said


@pytest.mark.pure
def test_a_training_adds_up_its_attempts_until_it_is_made_fresh():
    for fresh, hours in ((False, 1), (False, 2), (True, 1)):
        hold_an_hour(100, 100)  # This is no part of any training.
        with training(fresh=fresh):
            hold_an_hour(3, 1)
        status = roving.Run("run").status()
        assert (status.core_hours, status.gpu_hours) == pytest.approx((3 * hours, hours), abs=0.02)
        assert seconds() == pytest.approx((3600 * status.core_hours, 3600 * status.gpu_hours))


@pytest.mark.pure
def test_a_killed_writers_account_stops_at_the_time_of_its_next_write(monkeypatch):
    usage.Account("run", "dead").write(7200, 3600, cpus=3600, gpus=0)
    later = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert usage.hours_in("run") == {"core_hours": 3, "gpu_hours": 1}
    assert usage.hours_in("run", "another") == {}


@pytest.mark.pure
def test_a_folder_of_an_earlier_release_has_no_figure():
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"format": 1, **RECORD, "state": "finished"}))
    status = roving.Run("run").status()
    assert (status.state, status.core_hours, status.gpu_hours) == ("finished", None, None)


def job_runners_record(submission="one", **more):
    record = {"format": 1, **RECORD, "submission": submission, "state": "running"}
    started = run_record.RunRecord({"folder": "run", "record": record, **more})
    os.close(started.log)
    return started


@pytest.mark.pure
def test_a_drivers_job_counts_as_granted_over_its_starts_and_not_for_the_next_run():
    for starts in (1, 2):
        job_runners_record(granted=["echo", "8", "2"], seconds_used=3600).end("stopped", 143, "")
        assert seconds() == pytest.approx((starts * 8 * 3600, starts * 2 * 3600), rel=0.02)
    asked = {"ROVING_DRIVER_SIZE": "0.5 0"}
    job_runners_record("two", variables=asked, seconds_used=3600).end("finished", 0, "")
    assert seconds() == pytest.approx((1800, 0), rel=0.02)


@pytest.mark.pure
def test_the_job_runner_keeps_only_its_own_record_up_to_date(monkeypatch):
    monkeypatch.setattr(run_record, "MARK_SECONDS", 0)
    record = job_runners_record()
    usage.Account("run", "one").write(0, 3600, 0, 0)
    record.heartbeat()
    assert seconds()[1] == 3600
    Path("run/run.json").write_text("{}")
    record.heartbeat()
    assert Path("run/run.json").read_text() == "{}"


@pytest.mark.parametrize(("size", "counts"), [("0 0", True), ("4 0", False)])
def test_a_job_counts_as_granted_from_its_start_unless_the_drivers_holds_it(
    size, counts, supervised, monkeypatch
):
    status, granted = LocalWorkers.status, Resources(1000, 1000)
    monkeypatch.setattr(
        LocalWorkers,
        "status",
        lambda self, ids: {
            job: s._replace(granted=granted) for job, s in status(self, ids).items()
        },
    )
    monkeypatch.setenv("ROVING_DRIVER_SIZE", size)
    with training():
        process = start(wait_for_file, "go")
        wait_until(lambda: process.pid and process._worker.job.status.state == "running")
        time.sleep(0.01)
        Path("go").touch()
        finish(process)
    assert seconds()[1] >= 10 if counts else seconds()[1] == 0
