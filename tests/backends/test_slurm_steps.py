"""What the labs' `srun` cannot be made to say."""

import pytest
from support import wait_until

from roving import backends
from roving._config import Settings
from roving.backends import JobSpec, Resources
from roving.backends._options import SlurmOptions


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("sh", "cat", "rm"):
        (tmp_path / name).symlink_to(f"/bin/{name}")

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.fixture
def slurm(tmp_path):
    options = SlurmOptions(job_folder=str(tmp_path / "jobs"), workers_as="steps")
    return backends.create(Settings(backend="slurm", options=options))


@pytest.mark.parametrize(
    ("printed", "is_out_of_memory"),
    [
        ("srun: error: bloom1: task 0: Exited with exit code 1", False),
        ("srun: error: oom-kill: task 0: Killed", False),
        ("srun: Job step aborted: roving-Zoom-0 in /home/room", False),
        ("srun: error: bloom1: task 0: Out Of Memory", True),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.", True),
        ("slurmstepd: error: Detected 2 oom_kill events in StepId=7.0.", True),
    ],
)
def test_only_slurms_own_words_mean_that_a_step_ran_out_of_memory(
    printed, is_out_of_memory, program, slurm, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    program("scontrol", "echo JobId=7 Nodes=bloom1 CPU_IDs=0 Mem=0 GRES=")
    program("srun", f"echo '{printed}' >&2; exit 1")
    steps = slurm.workers
    (job,) = steps.submit(JobSpec("w", b"", Resources()), 1)
    wait_until(lambda: steps.status([job])[job].state == "ended", "the step to end")
    reason = steps.status([job])[job].reason
    steps.cancel([job])
    steps._watchdog.communicate()
    assert ("memory" in reason) == is_out_of_memory
