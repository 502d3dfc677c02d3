"""A job that is killed whole for its memory, as on cgroup v2, fails only the task to blame."""

import os
import signal
import time

import pytest
from support import PATIENCE, block, wait_for_file

import roving
from roving._core import worker_group
from roving.backends._local import LocalWorkers
from roving.pool import _rescue

pytestmark = pytest.mark.one_pass


@pytest.fixture(autouse=True)
def every_end_is_for_memory(supervised, monkeypatch):
    """What the local backend cannot be made to show: an engine that blames a job's memory."""

    def status(self, ids):
        blame = {"reason": "ran out of memory", "out_of_memory": True}
        statuses = real_status(self, ids).items()
        return {job: it._replace(**blame) if it.state == "ended" else it for job, it in statuses}

    real_status = LocalWorkers.status
    monkeypatch.setattr(worker_group, "_connected", {})
    monkeypatch.setattr(LocalWorkers, "status", status)


def fill_memory(log):
    with open(log, "a") as file:
        file.write("x")
    os.kill(os.getppid(), signal.SIGKILL)
    block()


@pytest.mark.slow
def test_its_chunks_other_tasks_succeed(tmp_path):
    with roving.Pool(1, retries=1) as pool:
        results = pool.imap(lambda n: fill_memory(tmp_path / "log") if n == 1 else n, range(4), 4)
        assert results.next(PATIENCE) == 0
        with pytest.raises(roving.WorkerLost, match=r"\(1\) .* 2 times.*retries=1.*out of memory"):
            results.next(PATIENCE)
        assert list(results) == [2, 3]
    assert (tmp_path / "log").read_text() in ("xxx", "xx")


@pytest.mark.slow
def test_the_tasks_of_its_jobs_other_workers_succeed(tmp_path):
    log = tmp_path / "log"

    def guilty():
        wait_for_file(tmp_path / "began")
        fill_memory(log)

    def innocent():
        with open(tmp_path / "turns", "a") as file:
            file.write("x")
        (tmp_path / "began").touch()
        if os.getppid() == first_job:
            block()
        time.sleep(1)  # Long enough to be killed again, if it were not kept apart.

    roving.init(workers_per_job=2)
    with roving.Pool(2, retries=1) as pool:
        pool.wait_until_workers_up()
        first_job = pool.apply(os.getppid)
        culprit, bystander = pool.apply_async(guilty), pool.apply_async(innocent)
        with pytest.raises(roving.WorkerLost, match=r"guilty\(\) .* 2 times.*out of memory"):
            culprit.get(PATIENCE)
        bystander.get(PATIENCE)
        assert (tmp_path / "turns").read_text() == "xx"
        assert log.read_text() == "xxx"  # once among others, and twice alone
        barrier = roving.Barrier(2)
        pool.map(barrier.wait, [PATIENCE] * 2)  # Both workers are back at work.


@pytest.fixture
def impatient(monkeypatch):
    """Two workers share a job, and tasks are kept apart only for a moment."""
    deadline = property(lambda isolation: isolation._last_progress + 0.2)
    monkeypatch.setattr(_rescue.Isolation, "deadline", deadline)
    roving.init(workers_per_job=2)


def meet(folder, name):
    """Wait for the other task to be running in this job."""
    (folder / f"{os.getppid()}-{name}").touch()
    for other in "ab":
        wait_for_file(folder / f"{os.getppid()}-{other}")


@pytest.mark.slow
def test_tasks_that_wait_for_each_other_run_together_again(impatient, tmp_path):
    def task(name):
        meet(tmp_path, name)
        if os.getppid() == first_job:
            fill_memory(tmp_path / "log")
        return name

    with roving.Pool(2) as pool:
        first_job = pool.apply(os.getppid)
        results = [pool.apply_async(task, name) for name in "ab"]
        assert [result.get(PATIENCE) for result in results] == ["a", "b"]


@pytest.mark.slow
def test_tasks_that_fill_a_job_only_together_fail(impatient, tmp_path):
    def task(name):
        meet(tmp_path, name)
        fill_memory(tmp_path / "log")

    with roving.Pool(2, retries=1) as pool:
        for result in [pool.apply_async(task, name) for name in "ab"]:
            with pytest.raises(roving.WorkerLost, match="one of several on 3 jobs that ran out of"):
                result.get(PATIENCE)
