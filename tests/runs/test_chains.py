"""Runs that follow others, and `submit_all`, on this machine. tests/clusters has the engines."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import psutil
import pytest
from support import wait_until, waiters

import roving
from roving._bundle import bundle
from roving._bundle.snapshot import Snapshot
from roving._runner.predecessors import why_not_to_start
from roving._runs import chains, sweep_record
from roving._runs.lookup import settings_of
from roving._sweeps.backlog import Backlog
from roving.backends import BatchRequest, JobStatus, Resources
from roving.backends._slurm.drivers import SlurmDrivers
from roving.backends._slurm.sbatch import options_for

GATE = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / ".home"))
    yield
    Path("go").touch()
    wait_until(lambda: not waiters(), "the waiters to end")


def cli(*words, status=0):
    command = [sys.executable, "-m", "roving", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def shell(script, **options):
    return roving.submit(["sh", "-c", script], **options)


def standing(run):
    status = run.status()
    return status.state, status.reason


def test_a_follower_waits_reads_its_predecessors_files_and_has_the_code_that_it_was_given():
    Path("follow.py").write_text("print('as submitted', open('made').read())")
    first = shell(f"{GATE}; echo hello > made", name="first")
    second = roving.submit("python follow.py", after=first)
    Path("follow.py").write_text("print('edited')")
    assert standing(second) == ("pending", "it waits for first")
    assert (second.logs(), second.metrics()) == ("", [])
    with pytest.raises(roving.RovingError, match="has not started"):
        second.fetch()
    Path("go").touch()
    assert second.result() == 0
    assert second.logs().strip().endswith("as submitted hello")


@pytest.mark.slow
def test_a_failure_cancels_the_rest_of_a_chain_whose_submitters_have_gone():
    for name, after, script in ("a", [], f"{GATE}; exit 3"), ("b", ["a"], ">b"), ("c", ["b"], ">c"):
        flags = [f"--after={each}" for each in after]
        cli("run", "--detach", "--name", name, *flags, "--", "sh", "-c", script)
    assert "pending (it waits for b)" in cli("ls")
    Path("go").touch()
    assert cli("wait", "b", "c", status=1).splitlines()[:2] == [
        "b: cancelled. It was to follow a, which failed.",
        "c: cancelled. It was to follow b, which was cancelled.",
    ]
    assert "cancelled (it was to follow a, which failed)" in cli("ls")
    assert standing(roving.Run("b")) == ("cancelled", "It was to follow a, which failed.")
    assert "a, which failed" in cli("run", "--after=a", "--", "touch", "d", status=1)
    assert not any(map(os.path.exists, "bcd"))


@pytest.mark.slow
def test_a_predecessor_that_is_stopped_cancels_its_follower_though_it_exits_with_0():
    first = shell(f"trap 'exit 0' TERM; >began; {GATE}", name="first")
    second = shell(">second", after=first)
    wait_until(Path("began").exists)
    first.stop()
    with pytest.raises(roving.RovingError, match=r"cancelled\. .* first, which was stopped"):
        second.result()
    wait_until(lambda: not waiters())
    assert not Path("second").exists()


@pytest.mark.slow
def test_a_follower_that_is_stopped_or_whose_waiter_is_killed_never_starts():
    first = shell(GATE)
    stopped = shell(">stopped", after=first)
    stopped.stop()
    wait_until(lambda: not waiters())
    orphan = shell(">orphan", after=first)
    psutil.Process(*waiters()).kill()
    with pytest.raises(roving.RovingError, match="the process that waited to do so has gone"):
        orphan.result()
    Path("go").touch()
    first.result()
    assert (stopped.status().state, orphan.status().state) == ("stopped", "failed")
    assert not any(map(os.path.exists, ("stopped", "orphan")))


@pytest.mark.slow
def test_a_predecessors_folder_is_kept_until_its_follower_has_started():
    done, slow = shell("true", name="done"), shell(GATE)
    done.result()
    follower = shell("true", after=[done, slow])
    with pytest.raises(roving.UsageError, match="has yet to start, and to read its files"):
        shell("false", name="done")
    Path("go").touch()
    assert follower.result() == 0


@pytest.mark.slow
def test_a_sweep_follows_a_run_and_is_followed():
    shell(f"{GATE}; echo 7 > data", name="first")
    point = 'echo {n}$(cat data) > "$ROVING_RUN_DIR/out"'
    cli("sweep", "--detach", "--name=s", "--after=first", "--grid=n=1,2", "--", "sh", "-c", point)
    last = shell("cat runs/s/*/out", after="s")
    assert standing(last) == ("pending", "it waits for s")
    Path("go").touch()
    assert cli("wait", "s").strip() == "s: finished."
    last.result()
    assert last.logs().split() == ["17", "27"]


@pytest.mark.slow
def test_a_sweep_whose_predecessor_has_failed_is_cancelled():
    shell("false", name="first")
    sweep = "sweep", "--name=s", "--after=first", "--grid=n=1", "--", "touch", "{n}"
    why = "cancelled. It was to follow first, which failed."
    assert why in cli(*sweep, status=1)
    assert why in cli("status", "s")
    assert why in cli("wait", "s", status=1)


def gate_here():
    return GATE.replace("go", os.path.abspath("go"), 1)


@pytest.mark.slow
def test_a_follower_in_a_copy_has_the_ignored_files_that_a_local_run_wrote(host):
    Path(".gitignore").write_text("data\nruns\n*.pt\n.env\n")
    Path(".rovingignore").write_text("scratch.pt")
    Path("data").mkdir()
    Path("data/before").touch()
    script = """
        mkdir -p data/new runs/board; touch -t 200001010000 data/new/unpacked
        touch model.pt scratch.pt .env runs/board/events
    """
    first = shell(script, on="local", name="first")
    first.result()
    record = Path("runs/first/run.json").stat()
    wait_until(lambda: Path("later.pt").touch() or os.stat("later.pt").st_mtime > record.st_mtime)
    last = shell("find . -type f ! -path './runs/first/*'", after=first)
    last.result()
    assert set(last.logs().split()) - {"./.gitignore", "./.rovingignore", "./roving.toml"} == {
        "./data/new/unpacked",
        "./model.pt",
        "./runs/board/events",
    }
    large = shell("head -c 2000000 /dev/zero >large.pt", on="local")
    large.result()
    with pytest.raises(roving.UsageError, match=r"large\.pt\) are past `ship_limit`"):
        shell("true", after=large, ship_limit=1)


@pytest.mark.long
def test_a_controller_reads_the_files_of_a_run_that_have_come_home_meanwhile(host):
    Path("doomed").touch()
    first = shell(f"rm doomed; echo 1 > log; {gate_here()}; echo 2 >> log", detach=True, name="a")
    wait_until(lambda: list(host.glob("jobs/a-*/stash/changes.json")))
    wait_until(lambda: first.fetch() and Path("log").exists(), "a part of the log")
    slow = shell(f"until [ -e {host}/go ]; do sleep 0.02; done", detach=True)
    last = shell("echo 3 >> log; ls . runs/a", after=[first, slow], detach=True)
    assert not waiters()
    Path("go").touch()
    first.result()
    assert Path("log").read_text().split() == ["1", "2"]
    cli("clean")
    (host / "go").touch()
    last.result()
    assert Path("log").read_text().split() == ["1", "2", "3"]
    assert {"doomed", "run.json"} & set(last.logs().split()) == {"run.json"}


@pytest.mark.long
def test_a_follower_with_a_controller_is_stopped_or_cancelled(host):
    first = shell(f"{gate_here()}; exit 3", detach=True, name="a")
    stopped = shell(">stopped", after=first, detach=True, name="b")
    cancelled = shell(">cancelled", after=stopped, detach=True)
    assert standing(cancelled) == ("pending", "it waits for b")
    stopped.stop()
    assert standing(cancelled) == ("cancelled", "It was to follow b, which was stopped.")
    last = shell(">last", after=first, detach=True)
    Path("go").touch()
    wait_until(lambda: list(host.glob("jobs/*-waiter-*/status")), "the controller to end")
    assert standing(last) == ("cancelled", "It was to follow a, which failed.")
    cli("wait", "a", status=1)


@pytest.mark.long
def test_a_controller_follows_a_sweeps_controller(host):
    point = gate_here() + '; echo {n} > "$ROVING_RUN_DIR/out"'
    cli("sweep", "--detach", "--name=s", "--grid=n=1,2", "--", "sh", "-c", point)
    last = shell("cat runs/s/*/out", after="s", detach=True)
    assert not waiters()
    Path("go").touch()
    cli("wait", "s")
    last.result()
    assert last.logs().split() == ["1", "2"]


@pytest.mark.long
def test_a_training_goes_on_from_one_that_had_not_begun_when_it_was_submitted():
    shell(GATE, name="gate")
    train = "train", "es", "CartPole-v1", "--workers=1", "--steps=300", "--detach"
    cli(*train, "--name=one", "--after=gate")
    cli(*train, "--name=two", "--after=one", "--set=init_from=one")
    Path("go").touch()
    cli("wait", "two")
    assert json.loads(Path("runs/two/run.json").read_text())["settings"]["init_from"].endswith(
        "one"
    )


def test_submit_all_keeps_to_parallel_and_gives_each_items_value_or_error():
    def invert(number):
        os.mkdir("alone")  # Two at once would fail here.
        subprocess.run(["sh", "-c", GATE])
        os.rmdir("alone")
        return 1 / number

    runs = roving.submit_all(invert, iter([2, 0, 5, 4]), parallel=1, name="many")
    assert [run.name for run in runs] == [f"many-{n}" for n in range(4)]
    assert standing(runs[1]) == ("pending", "it waits for its turn")
    runs[2].stop()
    Path("go").touch()
    assert (runs[0].result(), runs[3].result()) == (0.5, 0.25)
    with pytest.raises(ZeroDivisionError):
        runs[1].result()
    assert runs[2].status().state == "stopped"
    folders = sorted(name.partition("-")[0] for name in os.listdir("runs/many"))
    assert folders == ["0", "1", "3", "code"]
    with pytest.raises(roving.UsageError, match="taken by earlier runs"):
        roving.submit_all(invert, [1], name="many")


@pytest.mark.slow
def test_an_arrays_name_stands_for_all_of_its_runs():
    def work(number):
        subprocess.run(["sh", "-c", GATE])
        Path(f"made-{number}").touch()

    roving.submit_all(work, range(2), parallel=1, name="pair")
    last = shell("ls made-*", after="pair")
    assert standing(last) == ("pending", "it waits for pair-0, pair-1")
    assert "pair has 2 runs: 1 running, 1 pending." in cli("status", "runs/pair")
    with pytest.raises(roving.UsageError, match="is an array"):
        roving.Run("pair")
    with pytest.raises(roving.UsageError, match="pair-0 is still running"):
        shell("true", name="pair")

    doomed = roving.submit_all(os.system, [GATE] * 3, parallel=1, name="doomed")
    assert "3 of its runs had not ended" in cli("stop", "doomed")
    assert [run.status().state for run in doomed[1:]] == ["stopped"] * 2
    Path("go").touch()
    # Whether the second has begun by now is up to chance.
    said = cli("wait", "pair").replace("pair-1 is pending: it waits for its turn\n", "")
    assert said.splitlines() == ["pair-0: finished.", "pair-1: finished."]
    last.result()
    assert last.logs().split() == ["made-0", "made-1"]
    assert cli("fetch", "pair").strip() == os.path.abspath("runs/pair")
    assert cli("clean", "--forget", "pair").count("Forgot") == 2


@pytest.mark.pure
@pytest.mark.parametrize(
    ("submit", "complaint"),
    [
        (lambda: shell("true", after="nothing"), "no run nothing"),
        (lambda: shell("true", after=3), "after is 3"),
        (lambda: shell("true", after=[""]), "names of runs or sweeps"),
        (lambda: roving.submit_all("true", [1]), "not a function"),
        (lambda: roving.submit_all(abs, [1], parallel=0), "parallel cannot be 0"),
        (lambda: roving.submit_all(abs, [1], replicas=2), "needs a command"),
        (lambda: roving.submit_all(abs, [1, (n for n in ())]), "cannot be pickled"),
    ],
)
def test_bad_input_is_refused_and_nothing_starts(submit, complaint):
    with pytest.raises(roving.UsageError, match=complaint):
        submit()
    assert not os.path.exists("runs")


@pytest.mark.pure
def test_submit_all_is_one_array_on_slurm(capsys):
    assert roving.submit_all(abs, [], on="slurm", dry_run=True) == []
    roving.submit_all(abs, range(50), on="slurm", parallel=20, dry_run=True)
    shown = capsys.readouterr().out
    assert shown.count("sbatch ") == 1
    assert "--array=0-49%20" in shown


@pytest.mark.pure
def test_a_sweep_goes_on_while_only_its_recurring_job_is_in_the_queue(monkeypatch, tmp_path):
    (folder := tmp_path / "s").mkdir()
    sweep_record.write(folder, {"command": [], "env": "", "runs": ["n=1"]})
    queue = {"7 folder": JobStatus("pending")}
    monkeypatch.setattr(SlurmDrivers, "status", lambda self, job: queue.get(job))
    Backlog(folder, _job=(settings_of("slurm")[0], "7 folder")).save()
    assert chains.find("s")[0].state() == "running"
    queue.clear()
    assert chains.find("s")[0].state() == "stopped"


@pytest.mark.pure
def test_slurm_waits_for_the_very_tasks_that_are_followed():
    request = BatchRequest("x", Resources(), after=["5_1", "7_2", "8"], after_success=["7_2", "8"])
    words = options_for(request, settings_of("slurm")[0], "/jobs")
    assert {"--dependency=afterany:5,afterok:7_2:8", "--kill-on-invalid-dep=yes"} <= set(words)


@pytest.mark.pure
@pytest.mark.parametrize(
    ("state", "follows_success", "said"),
    [
        ("finished", False, ""),
        ("stopped", True, "was stopped"),
        ("failed", False, "failed"),
        ("running", False, "failed"),
        ("running", True, ""),  # A shared disk may show an old record for a while.
        (None, False, "was cancelled"),
    ],
)
def test_a_job_checks_what_its_scheduler_cannot(state, follows_success, said):
    Path("a/logs").mkdir(parents=True)
    record = {"format": 1, "name": "a", "command": [], "code_hash": "", "packages": {}}
    Path("a/run.json").write_text(json.dumps({**record, "state": state or "finished"}))
    if state:
        Path("a/logs/.submission-1").touch()
    why = why_not_to_start({"after": [("a", "1", "a")], "follows_success": follows_success})
    assert why == (said and f"It was to follow a, which {said}.")


@pytest.mark.pure
def test_a_followers_bundle_has_its_old_code_and_the_new_data():
    names = "main.py", "generated.py", "data.csv", "gone.csv", "gone.py"
    for name in names:
        Path(name).write_text("old")
    packed = bundle._archive({"code": Snapshot(".", (), 1)}, {"lib": b"library"})
    for name in (*names, "new.csv"):
        Path(name).unlink() if name.startswith("gone") else Path(name).write_text("new")
    snapshot = Snapshot(".", (), 1)
    repacked = bundle.with_data(packed, snapshot, ["generated.py"], {"runs/a/out": "new.csv"})
    with tarfile.open(fileobj=io.BytesIO(repacked)) as archive:
        files = [(m.name, archive.extractfile(m).read()) for m in archive if m.isfile()]
    assert sorted(each for each in files if each[0] != "bin/roving") == [
        ("code/data.csv", b"new"),
        ("code/generated.py", b"new"),
        ("code/gone.py", b"old"),
        ("code/main.py", b"old"),
        ("code/new.csv", b"new"),
        ("code/runs/a/out", b"new"),
        ("lib", b"library"),
    ]
