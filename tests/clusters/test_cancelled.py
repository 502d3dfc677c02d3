"""Workers' jobs that someone ends with the engine's own commands."""

import pytest
from engines import CONTAINERS, IS_HOSTS_LAB, command, containers, eventually, kubectl, squeue

import roving


def cancel_workers(backend):
    if backend == "slurm":
        command("scancel", "--me")
    elif backend == "docker":
        command("docker", "stop", *containers())
    else:
        kubectl("delete", "pods", "--all", "--wait=false")


@pytest.mark.parametrize("backend", ["slurm"] if IS_HOSTS_LAB else CONTAINERS)
@pytest.mark.long_on("docker", "kubernetes")
def test_the_user_is_told_in_one_line_and_the_pool_goes_on(backend, use, caplog):
    use(backend)
    # On Slurm each takes most of a node, so the third is cancelled while it is pending.
    size, cpu = (3, 5) if backend == "slurm" else (2, None)
    with roving.Pool(size, cpu=cpu) as pool:
        pool.map(roving.Barrier(2).wait, [120] * 2, chunksize=1)
        assert backend != "slurm" or squeue("--states=pending")
        cancel_workers(backend)
        (line,) = eventually(lambda: [line for line in caplog.messages if "workers' job" in line])
        assert pool.apply(abs, (-1,)) == 1
    print(line)
    cause = {"slurm": "was cancelled", "docker": "SIGTERM", "kubernetes": "was deleted"}[backend]
    assert cause in line
    assert "The pool replaces" in line
