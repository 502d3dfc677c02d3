"""What `BatchBackend` does for a scheduler that gives it little, beyond the contract."""

import json
import os
from importlib.metadata import distribution

import pytest
from engines import command, eventually

import roving


@pytest.fixture(autouse=True)
def nothing_is_left_in_the_queue():
    yield
    eventually(lambda: not command("qstat"), "Grid Engine's queue to be empty", 60)


def test_the_example_is_an_installed_package():
    (entry,) = distribution("roving-gridengine").entry_points
    assert (entry.group, entry.name) == ("roving.backends", "gridengine")
    assert "site-packages" in __import__(entry.module).__file__


def test_a_waiting_runs_secret_is_hidden_from_other_users_and_goes_when_it_is_stopped(user):
    blocker = command("qsub", "-terse", "-h", "-b", "y", "true").strip()
    user.write(".sge_request", f"-hold_jid {blocker}")
    options = "--cpu=2", "--memory=1G", "--gpu=1", "--time=1m", "--option=queue=main"
    words = "--on=gridengine", "--name=1st", "--secret=TOKEN", "--detach", *options
    user("run", *words, "true", TOKEN="hunter2")
    assert "is on hold" in user("status", "1st").stdout
    shown = command("qstat", "-j", "run-1st")
    assert all(text in shown for text in ("smp range: 2", "mem_free=512M", "gpu=1", "h_rt=90"))
    assert "hunter2" not in shown

    def holders():
        files = filter(os.path.isfile, user.folder.parent.rglob("*"))
        return [file for file in files if b"hunter2" in file.read_bytes()]

    assert [file.stat().st_mode & 0o777 for file in holders()] == [0o600]
    user("stop", "1st")
    command("qdel", blocker)
    assert holders() == []


def test_a_failed_set_up_is_shown_though_the_queue_forgets_the_job(use, user):
    use("gridengine", setup="echo no such module; false")
    with pytest.raises(roving.RovingError, match=r"(?s)status 2.*no such module"):
        roving.Pool(1).apply(abs, (-1,))
    roving.init()
    said = user("run", "--on=gridengine", "--option=setup=false", "true", status=2).stderr
    assert "This set-up line failed: false" in said


@pytest.mark.parametrize(
    ("option", "status", "reason"),
    [("--cpu=20", 1, "no suitable queues"), ("--requeue=2", 2, "cannot requeue")],
)
def test_what_cannot_be_done_is_refused(option, status, reason, user):
    assert reason in user("run", "--on=gridengine", option, "true", status=status).stderr
    assert not list(user.folder.glob("runs/*"))


@pytest.mark.long
def test_a_sweep_keeps_to_its_cap_when_it_grows(user):
    words = "sweep", "--on=gridengine", "--parallel=1", "--name=capped", "--detach", "--grid"
    user(*words, "n=1,2", "sleep", "60{n}")
    user(*words, "n=1..4", "sleep", "60{n}")

    def states():
        return sorted(line.split()[4] for line in command("qstat", "-g", "d").splitlines()[2:])

    eventually(lambda: states() == ["hqw", "hqw", "qw", "r"], "one run to start", 30)
    user("stop", "capped")
    assert {run["state"] for run in json.loads(user("ls", "--json").stdout)} == {"stopped"}
