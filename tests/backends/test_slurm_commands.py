"""What Roving asks of Slurm, and what the labs' Slurm cannot be made to say."""

import contextlib

import pytest

from roving import backends
from roving._config import Settings
from roving._errors import QueueFull, RovingError, Unreachable, UsageError
from roving.backends import BatchRequest, Resources
from roving.backends._options import SlurmOptions
from roving.backends._slurm.states import parse_queue

pytestmark = pytest.mark.pure


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.fixture
def slurm(tmp_path):
    options = SlurmOptions(job_folder=str(tmp_path / "jobs"))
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
        ("PENDING", "InvalidAccount", 0, ("pending", False, None)),
        ("SPECIAL_EXIT", "JobHeldUser", 0, ("pending", False, None)),
        ("EXPEDITING", "None", 0, ("pending", False, None)),
        ("REVOKED", "None", 0, ("pending", False, None)),
        ("FAILED", "RaisedSignal", 4, ("ended", False, 132)),
    ],
)
def test_a_row_of_the_queue(state, reason, exit_code, expected):
    line = f"7_1|9|{state}|{reason}|n/a|{exit_code}|0|main|normal|physics|cpu=1|a|b|"
    row = parse_queue(f"A banner\n{line}\n")["7_1"]
    assert (row.status.out_of_memory, row.status.granted) == (state == "OUT_OF_MEMORY", None)
    assert (row.status.state, row.status.permanent, row.status.exit_status) == expected
    assert (row.number, row.comment, row.status.restarts, row.status.host) == ("9", "a|b", 0, "")


def test_accounts_are_used_where_there_are_any(program, slurm):
    assert slurm.status_from_accounts("7") is None
    program("sacct", "echo '7|CANCELLED by 0|0:15'")
    assert slurm.status_from_accounts("7").reason == "was cancelled by root (CANCELLED)"


def test_a_request_that_fits_no_partition_is_told_what_there_is(program, slurm):
    program("sbatch", "echo 'sbatch: error: Invalid partition name specified' >&2; exit 1")
    with pytest.raises(RovingError, match=r"name specified\.$"):  # A site may hide `sinfo`.
        slurm.submit(["sbatch"], "", {})
    program("sinfo", "echo 'PARTITION TIMELIMIT'; echo 'short 2:00'")
    with pytest.raises(RovingError, match=r"(?s)name specified.*\nshort 2:00$"):
        slurm.submit(["sbatch"], "", {})


def test_a_full_queue_is_not_taken_for_a_request_that_fits_no_partition(program, slurm):
    said = "QOSMaxSubmitJobPerUserLimit (job submit limit, size and/or time limits)"
    program("sbatch", f"echo 'sbatch: error: {said}' >&2; exit 1")
    with pytest.raises(QueueFull):
        slurm.submit(["sbatch"], "", {})


def test_an_id_is_found_among_a_sites_own_words(program, slurm):
    program("sbatch", "echo 'You have 3 hours left'; echo '42;cluster'")
    assert slurm.submit(["sbatch"], "", {}) == "42"


def test_a_controller_that_is_away_is_not_taken_for_a_refusal(program, slurm):
    program("squeue", "echo 'squeue: error: Unable to contact slurm controller' >&2; exit 1")
    with pytest.raises(Unreachable, match="Unable to contact"):
        slurm.query()


@pytest.mark.parametrize("reason", ["PartitionTimeLimit", "PartitionNodeLimit", "QOSNotAllowed"])
def test_a_job_in_several_partitions_is_never_given_up(reason, slurm):
    (row,) = parse_queue(f"7|7|PENDING|{reason}|n/a|0|0|main,short|normal|a|cpu=1||").values()
    assert row.status.state == "pending"
    slurm.replace(nodes=2).drivers.refuse_if_held(row.status)


def test_a_federations_job_is_where_it_runs_and_holds_what_it_was_given():
    running = "7|7|RUNNING|None|node1|0|0|main|normal|a|cpu=8,mem=1.50G,node=1,gres/gpu=2||"
    revoked = "7|7|REVOKED|None|n/a|0|0|main|normal|a|cpu=1||"
    for listing in (f"{running}\n{revoked}", f"{revoked}\n{running}"):
        assert parse_queue(listing)["7"].status.granted == Resources(8, 2, 1536)


def with_options(*sbatch):
    return backends.create(Settings(backend="slurm", options=SlurmOptions(sbatch=sbatch)))


@pytest.mark.parametrize(
    ("users", "present", "absent"),
    [
        ("--gres=scratch:10", "--gres=gpu:1,scratch:10", "--gres=scratch:10"),
        ("--gpus-per-n 2", "--gpus-per-n", "--gres=gpu:1"),
        ("--mem-per-cpu=1G", "--mem-per-cpu=1G", "--mem=100M"),
        ("-n4", "-n4", "--ntasks-per-node=1"),
        ("-d singleton", "--dependency=afterany:3,singleton", "-d"),
        ("--signal=R:USR2@300", "--signal=RB:USR1@300", "--signal=R:USR2@300"),
        ("-Mannex", "--clusters=annex", "-Mannex"),
    ],
)
def test_the_users_options_replace_rovings_or_add_to_them(users, present, absent):
    request = BatchRequest("a", Resources(1, 1, 100), after=["3_1"], is_driver=True)
    words = with_options(users).submit_command(request)
    assert (present in words, absent in words) == (True, False)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("60", 60), ("1:30", 2), ("1:30:00", 90), ("1-2", 1560), ("1-2:3", 1563), ("UNLIMITED", 0)],
)
def test_sbatchs_time_is_read_as_sbatch_reads_it(text, minutes):
    assert with_options(f"--time={text}").replace(time=5).settings.time == 60 * minutes


@pytest.mark.parametrize("option", ["--arr=1-3", "-o log", "--no-requeue", "--signal=KILL"])
def test_an_option_that_cannot_be_honoured_is_refused(option):
    with pytest.raises(UsageError, match="The setting `sbatch`"):
        with_options(option).prepare(())


@pytest.mark.parametrize(("room", "was_full"), [(0, True), (1, False), (5, True), (700, False)])
def test_all_that_fits_is_submitted_in_few_calls(room, was_full, program, slurm):
    taken, calls = [], []

    def submit(part):
        calls.append(part)
        if len(taken) + len(part) > room:
            raise QueueFull("full")
        taken.extend(part)

    with pytest.raises(QueueFull) if not room else contextlib.nullcontext():
        slurm.submit_what_fits(submit, 1000, was_full)
    assert taken == list(range(room))
    assert len(calls) <= (20 if room else 1)
