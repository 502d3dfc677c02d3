"""Elastic and paused pools hold jobs only while they have work, as the engines themselves see."""

import pytest
from engines import BUSY, IS_HOSTS_LAB, eventually, objects, squeue

import roving

BACKEND = "slurm" if IS_HOSTS_LAB else "kubernetes"


def held():
    """The workers' jobs that the engine has, pending or running."""
    return squeue() if IS_HOSTS_LAB else objects("pods")


@pytest.mark.parametrize("backend", [BACKEND])
@pytest.mark.long_on("kubernetes")
def test_a_bursty_load_takes_the_most_workers_and_then_none(backend, use, tasks):
    use(backend)
    with roving.Pool(3, min_workers=0, idle_timeout="3s") as pool:
        pool.wait_until_workers_up()
        assert not held()
        barrier = roving.Barrier(4)
        burst = pool.map_async(tasks.meet, [barrier] * 3)
        eventually(lambda: barrier.n_waiting == 3, "the pool to reach its most")
        assert len(held()) == 3
        barrier.wait()
        first = set(burst.get())
        eventually(lambda: not held(), "the idle jobs to be given back")
        assert pool.apply(tasks.location) not in first


@pytest.mark.long
def test_a_run_that_is_scaled_to_nothing_holds_no_job_and_resumes(user):
    user.write("busy.py", BUSY)
    where = "--on", "local", "--workers-on", BACKEND
    user("run", *where, "--name", "busy", "--detach", "--", "python", "busy.py")
    user.working("busy", 2)
    assert "is pausing" in user("scale", "busy", "0").stdout
    eventually(lambda: not held(), "the paused pool's jobs to be given back")
    assert "paused" in user("status", "busy").stdout
    user("scale", "busy", "0:3")
    user.working("busy", 3)
    user("stop", "busy")
    assert user.state("busy") == "stopped"
