"""What the lab's Slurm cannot be made to say."""

import pytest

from roving.backends._slurm import commands, states

pytestmark = pytest.mark.no_workers


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)

    return install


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
    row = states.parse(f"A banner\n7_1|9|{state}|{reason}|n/a|{exit_code}|0|a|b|\n")["7_1"]
    assert (row.status.state, row.status.permanent, row.status.exit_status) == expected
    assert (row.number, row.comment, row.status.restarts, row.status.host) == ("9", "a|b", 0, "")


def test_accounts_are_used_where_there_are_any(program):
    assert states.from_accounts("7") is None
    program("sacct", "echo 'CANCELLED by 1000|0:15'")
    assert states.from_accounts("7").reason == "was cancelled (CANCELLED)"


def test_an_id_is_found_among_a_sites_own_words(program):
    program("sbatch", "echo 'You have 3 hours left'; echo '42;cluster'")
    assert commands.submit([], "") == "42"


def test_a_controller_that_is_away_is_not_taken_for_a_refusal(program):
    program("squeue", "echo 'squeue: error: Unable to contact slurm controller' >&2; exit 1")
    with pytest.raises(commands.Unreachable, match="Unable to contact"):
        states.queue()
