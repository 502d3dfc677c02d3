"""What the lab's Slurm cannot be made to say."""

import pytest
from support import wait_until

from roving import backends
from roving._config import Settings
from roving._errors import Unreachable
from roving.backends import JobSpec, Resources
from roving.backends._options import SlurmOptions
from roving.backends._slurm.states import parse_queue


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
    ("state", "reason", "exit_code", "expected"),
    [
        ("PENDING", "QOSMaxCpuPerUserLimit", 0, ("pending", False, None)),
        ("PENDING", "ReqNodeNotAvail, Reserved for maintenance", 0, ("pending", False, None)),
        ("PENDING", "QOSMaxWallDurationPerJobLimit", 0, ("ended", True, None)),
        ("SUSPENDED", "None", 0, ("running", False, None)),
        ("OUT_OF_MEMORY", "OutOfMemory", 253, ("ended", False, None)),
        ("FAILED", "NonZeroExitCode", 768, ("ended", True, 3)),
        ("FAILED", "NonZeroExitCode", "3:0", ("ended", True, 3)),
        ("FAILED", "RaisedSignal", "0:4", ("ended", False, 132)),
        ("FAILED", "JobLaunchFailure", "?", ("ended", False, None)),
        ("COMPLETED", "None", "0:0", ("ended", False, 0)),
        ("PENDING", "PartitionNodeLimit", 0, ("pending", False, None)),
        ("FAILED", "RaisedSignal", 4, ("ended", False, 132)),
    ],
)
def test_a_row_of_the_queue(state, reason, exit_code, expected):
    row = parse_queue(f"A banner\n7_1|9|{state}|{reason}|n/a|{exit_code}|0|a|b|\n")["7_1"]
    assert (row.status.state, row.status.permanent, row.status.exit_status) == expected
    assert (row.number, row.comment, row.status.restarts, row.status.host) == ("9", "a|b", 0, "")


def test_accounts_are_used_where_there_are_any(program, slurm):
    assert slurm.drivers.status_from_accounts("7") is None
    program("sacct", "echo 'CANCELLED by 1000|0:15'")
    assert slurm.drivers.status_from_accounts("7").reason == "was cancelled (CANCELLED)"


def test_an_id_is_found_among_a_sites_own_words(program, slurm):
    program("sbatch", "echo 'You have 3 hours left'; echo '42;cluster'")
    assert slurm.submit(["sbatch"], "", {}) == "42"


def test_a_controller_that_is_away_is_not_taken_for_a_refusal(program, slurm):
    program("squeue", "echo 'squeue: error: Unable to contact slurm controller' >&2; exit 1")
    with pytest.raises(Unreachable, match="Unable to contact"):
        slurm.query()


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
