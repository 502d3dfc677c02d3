"""Chains of runs, and `submit_all`, on the real engines."""

import json
import shutil
import time

import pytest
from engines import IS_HOSTS_LAB, REMOTE, command, eventually, evict, objects, squeue

import roving

STEP = """
import os, pathlib, sys, time, roving
name, *earlier = sys.argv[1:]
while name == "a" and not os.path.exists(os.environ["ROVING_RUN_DIR"] + "/go"):
    time.sleep(0.1)
seen = [pathlib.Path(f"runs/{each}/note").read_text() for each in earlier]
(roving.run_dir() / "note").write_text(name.upper())
os.makedirs("ignored", exist_ok=True)
with open("ignored/trail", "a") as file:
    file.write(f"{name} saw {seen}\\n")
"""
HELD = """
import os, time, roving
print("start", os.environ["ROVING_START"], flush=True)
while os.environ["ROVING_START"] == "1" and not roving.should_stop():
    time.sleep(0.1)
"""
WITH_QUEUES = ["slurm", "gridengine"] if IS_HOSTS_LAB else []
ENGINES = sorted({*REMOTE, *WITH_QUEUES})


def detach(user, backend, name, *words):
    return user("run", "--on", backend, "--name", name, "--detach", *words)


def started(user, name):
    eventually(lambda: "start 1" in user("logs", name).stdout, f"{name} to start")


@pytest.mark.parametrize("backend", ENGINES)
@pytest.mark.long_on("docker", "ssh", "ray", "gridengine")
def test_a_chain_of_three_passes_files_along(backend, user):
    user.write("step.py", STEP)
    user.write(".gitignore", "ignored/")
    detach(user, backend, "a", "python", "step.py", "a")
    detach(user, backend, "b", "--after", "a", "python", "step.py", "b", "a")
    detach(user, backend, "c", "--after", "b", "python", "step.py", "c", "a", "b")
    user.write("step.py", "raise SystemExit('An edit has reached a run that waited.')")
    assert [user.status(name)["reason"] for name in "bc"] == ["it waits for a", "it waits for b"]
    if backend == "slurm":
        assert len([line for line in squeue("--format=%E") if line.startswith("afterok:")]) == 2
    eventually(lambda: user.status("a")["state"] == "running", "a to start")
    folder = user.status("a")["folder"].replace("~", "$HOME")
    release = 'until touch "$0/go" 2>/dev/null; do sleep 0.1; done'
    user("exec", "a", "--", "sh", "-c", release, folder)
    if backend in ("kubernetes", "ssh", "ray"):  # The chain needs nothing of this machine.
        home = user.folder.with_name("home")
        away = home.rename(home.with_name("away"))

        def has_finished():
            listed = json.loads(user("ls", "--on", backend, "--json").stdout)
            return ("c", "finished") in [(run["name"], run["state"]) for run in listed]

        try:
            eventually(lambda: time.sleep(2) or has_finished(), "c to finish", 400)
        finally:
            shutil.rmtree(home, ignore_errors=True)
            away.rename(home)
    assert user("wait", "c").stdout == "c: finished.\n"
    trail = "a saw []\nb saw ['A']\nc saw ['A', 'B']\n"
    assert (user.folder / "ignored/trail").read_text() == trail
    assert (user.folder / "runs/c/note").read_text() == "C"


@pytest.mark.parametrize("backend", ENGINES)
@pytest.mark.long
@pytest.mark.parametrize("how", ["failed", "was stopped"])
def test_a_predecessor_that_does_not_finish_cancels_its_followers(backend, how, user):
    user.write("held.py", HELD + ("raise SystemExit(3)" if how == "failed" else ""))
    limit = ["--time", "20"] if how == "failed" else []
    detach(user, backend, "a", *limit, "python", "held.py")
    detach(user, backend, "b", "--after", "a", "touch", "b")
    detach(user, backend, "c", "--after", "b", "touch", "c")
    if how != "failed":
        started(user, "a")
        user("stop", "a")  # Its command exits with 0, which satisfies a scheduler.
    if backend == "slurm":  # With no help from Roving.
        eventually(lambda: not squeue(), "Slurm's queue to empty")
    assert user("wait", "b", "c", status=1).stdout.splitlines() == [
        f"b: cancelled. It was to follow a, which {how}.",
        "c: cancelled. It was to follow b, which was cancelled.",
    ]
    assert not list(user.folder.glob("[bc]"))


@pytest.mark.parametrize("backend", ["slurm" if IS_HOSTS_LAB else "kubernetes"])
@pytest.mark.long
def test_a_predecessor_that_is_preempted_and_requeued_is_still_followed(backend, user):
    user.write("held.py", HELD)
    detach(user, backend, "a", "--requeue", "2", "python", "held.py")
    detach(user, backend, "b", "--after", "a", "sh", "-c", "cat runs/a/logs/output-*")
    started(user, "a")
    if backend == "slurm":
        command("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    else:
        evict(*objects("pods", "roving/run-name=a"))
    user("wait", "b")
    assert "start 2" in user("logs", "b").stdout


@pytest.mark.parametrize("backend", ENGINES)
@pytest.mark.long_on("docker", "kubernetes", "ssh", "ray", "gridengine")
def test_submit_all_shares_one_snapshot_and_can_be_followed(backend, user, monkeypatch):
    def square(number):
        with open(f"square-{number}", "w") as file:
            file.write(f"{number**2}\n")
        return number**2

    monkeypatch.chdir(user.folder)
    runs = roving.submit_all(square, [1, 2, 3], on=backend, parallel=2, name="many")
    last = roving.submit(["sh", "-c", "cat square-*"], on=backend, after=runs)
    assert last.result() == 0
    assert last.logs().split() == ["1", "4", "9"]
    assert [run.result() for run in runs] == [1, 4, 9]
    records = [json.loads(path.read_text()) for path in user.folder.glob("runs/many/?/run.json")]
    assert len(records) == 3
    assert len({record["code_hash"] for record in records}) == 1
    if backend == "slurm":
        assert len({run._tracker.entry.job.partition("_")[0] for run in runs}) == 1
        assert len(list(user.folder.glob("runs/many/code-*"))) == 1


@pytest.mark.parametrize("backend", ENGINES)
@pytest.mark.long
def test_an_array_is_fetched_and_stopped_by_its_name(backend, user, monkeypatch):
    monkeypatch.chdir(user.folder)
    options = {"on": backend, "parallel": 1, "name": "naps", "detach": True}
    runs = roving.submit_all(time.sleep, [0, 600, 600], **options)
    eventually(lambda: runs[1].status().state == "running", "the second run to start")
    user("fetch", "naps")
    assert json.loads((user.folder / "runs/naps/0/run.json").read_text())["state"] == "finished"
    assert "2 of its runs had not ended" in user("stop", "naps").stdout
    assert "1 finished, 2 stopped" in user("status", "naps").stdout


@pytest.mark.parametrize("backend", [REMOTE[0] if IS_HOSTS_LAB else "kubernetes"])
@pytest.mark.long
def test_a_sweep_follows_a_run_and_a_local_run_follows_the_sweep(backend, user):
    detach(user, backend, "first", "sh", "-c", "sleep 5; echo 7 > data")
    point = 'echo {n}$(cat data) > "$ROVING_RUN_DIR/out"'
    sweep = "sweep", "--on", backend, "--detach", "--name=s", "--after=first", "--grid=n=1,2"
    user(*sweep, "--", "sh", "-c", point)
    last = user("run", "--after=s", "--", "sh", "-c", "cat runs/s/*/out")
    assert last.stdout.split() == ["17", "27"]
