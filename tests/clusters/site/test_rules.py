"""Partitions, clusters, signals, and the user's own options for `sbatch`."""

import re
import sys

import pytest
from engines import command, eventually, squeue

import roving

# As Lightning does: it passes over SIGTERM, and on SIGUSR1 it saves and may requeue its own job.
SAVES = """
    import os, pathlib, signal, subprocess, sys, time
    def save(number, frame):
        time.sleep(0.5)
        pathlib.Path("saved").write_text(signal.Signals(number).name)
        if sys.argv[1:]:
            subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
        sys.exit()
    if os.path.exists("saved"):
        sys.exit(print("resumed"))
    # The lab has no cgroups, and so loses track of a process whose parent has ended.
    signal.signal(signal.SIGTERM, lambda number, frame: signal.alarm(15))
    signal.signal(signal.SIGUSR1, save)
    signal.signal(signal.SIGUSR2, save)
    pathlib.Path("ready").touch()
    time.sleep(600)
"""


def job_of(name, *options):
    return squeue(*options, f"--name={name}", "--format=%i")[-1]


def test_a_job_that_one_of_its_partitions_refuses_runs_in_the_other(user):
    words = "sbatch", "--parsable", "-o/dev/null", "-N2", "--exclusive", "--wrap=sleep 600"
    other = command(*words).strip()
    user("run", "--on=slurm", "--queue=main,short", "--time=1h", "--name=r", "--detach", "true")
    eventually(lambda: "one of which has PartitionTimeLimit" in user.status("r")["reason"])
    assert "pending" in user("ls").stdout
    assert (user.folder / "runs/r/logs").is_dir()  # Or NFS would remember that it is missing.
    command("scancel", other)
    assert user.ended("r") == "finished"


@pytest.mark.parametrize(
    ("settings", "needs", "jobs"),
    [
        ({"queue": "whole"}, {}, ["8"]),
        ({"sbatch": "--exclusive --mem=0"}, {"cpu": 2}, ["8", "8"]),
        ({"queue": "whole", "sbatch": "--hint=nomultithread"}, {}, ["8", "8"]),
        ({"queue": "whole"}, {"memory": "2G"}, ["8", "8"]),
        ({}, {}, ["2"] * 5),
    ],
)
def test_workers_fill_whole_nodes(use, settings, needs, jobs):
    use("slurm", **settings)
    with roving.Pool(5, **needs) as pool:
        pool.map(roving.Barrier(5).wait, [120] * 5, chunksize=1)
        assert squeue("--format=%C") == jobs


def test_a_pool_that_begins_while_the_queue_is_full_fills_whole_nodes_too(use):
    other = command("sbatch", "--parsable", "--qos=submit1", "--hold", "--wrap=true").strip()
    use("slurm", queue="whole", qos="submit1")
    with roving.Pool(3, cpu=1) as pool:
        command("scancel", other)
        pool.map(roving.Barrier(3).wait, [120] * 3, chunksize=1)


def test_workers_on_whole_nodes_have_a_gpu_each(use, tasks):
    use("slurm", queue="whole")
    with roving.Pool(4, gpu=1) as pool:
        gpus = pool.map(tasks.gpus_after, [roving.Barrier(4)] * 4, chunksize=1)
        assert (sorted(gpus), len(squeue())) == (["0", "0", "1", "1"], 2)


def test_the_doctor_tells_of_whole_nodes(user):
    assert (
        "8 workers fit in one. A pool fills" in user("doctor", "--on=slurm", "--queue=whole").stdout
    )
    options = "--option=partition=whole", "--option=workers_per_job=2"
    assert "paid for and idle" in user("doctor", "--on=slurm", *options).stdout


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (["--option=clusters=annex"], {}),
        (["--option=sbatch=-M annex"], {"SLURM_CLUSTERS": "home"}),
        ([], {"SLURM_CLUSTERS": "annex"}),
        ([], {"SBATCH_CLUSTERS": "annex"}),
    ],
)
def test_a_run_on_another_cluster(user, options, variables):
    user.write(
        "a.py", "import roving, time; (p := roving.Pool(1)).apply(abs, (1,)); time.sleep(600)"
    )
    user("run", "--on=slurm", *options, "--name=far", "--detach", "python", "a.py", **variables)
    (worker,) = user.working("far", 1)
    assert (worker["host"], user.status("far")["host"], squeue()) == ("node3", "node3", [])
    assert user("exec", "far", "--", "hostname").stdout == "node3\n"
    assert user("exec", "far", "--job", worker["job"], "--", "hostname").stdout == "node3\n"
    user("stop", "far")


def test_a_run_stays_on_its_cluster_whatever_the_shell_says_later(user):
    user("run", "--on=slurm", "--name=near", "--detach", "sleep", "600")
    eventually(lambda: user.status("near")["state"] == "running")
    assert "running" in user("ls", SLURM_CLUSTERS="annex").stdout
    user("stop", "near", SLURM_CLUSTERS="annex")


def test_of_several_clusters_the_one_with_room_is_taken(user):
    words = "sbatch", "-o/dev/null", "-N2", "--exclusive", "--time=60", "--wrap=sleep 600"
    command(*words)
    eventually(lambda: squeue("--states=running"))
    for clusters in ("home,annex", "all"):
        said = user("run", "--on=slurm", f"--option=sbatch=--clusters={clusters}", "hostname")
        assert said.stdout == "node3\n"
    command("scancel", "--me")


def test_the_watchdog_cancels_on_the_right_cluster(user):
    program = "import roving; (p := roving.Pool(6, cpu=4)).apply(print, ('up',)); input()"
    driver = user.start(python=("-uc", program), ROVING_BACKEND="slurm", SLURM_CLUSTERS="annex")
    assert driver.stdout.readline() == "up\n"
    assert squeue("--clusters=annex", "--states=pending", "--Format=Cluster")
    driver.kill()
    eventually(lambda: not squeue("--clusters=annex", "--Format=Cluster"))
    accounts = "sacct", "-nXP", "--clusters=annex", "--format=State,Start"
    assert re.search(r"CANCELLED.*\|None", command(*accounts))


@pytest.mark.parametrize(
    ("own", "users", "expected"),
    [
        ("--gpu=1", "--gpus-per-node=2", "gres/gpu=2"),
        ("--gpu=2", "-G 1", "gres/gpu=1"),
        ("--gpu=2", "--gpus-per-task=1", "gres/gpu=1"),
        ("--gpu=1", "--gres=gpu:fake:2", "gres/gpu=2"),
        ("--gpu=1", "--cpus-per-gpu=4", "ReqTRES=cpu=4,"),
        ("--memory=1G", "--mem-per-cpu=100", "MinMemoryCPU=100M"),
        ("--cpu=2", "--ntasks=3", "ReqTRES=cpu=6,"),
        ("--gpu=2", "--ntasks-per-gpu=1", "NumTasks=2"),
        ("--time=1m", "--time=60", "TimeLimit=01:00:00"),
    ],
)
def test_the_users_own_options_win(user, own, users, expected):
    options = own, f"--option=sbatch={users}", "--name=mine", "--detach"
    said = user("run", "--on=slurm", *options, "sleep", "600").stderr
    assert expected in command("scontrol", "show", "job", job_of("mine"))
    assert ("with a time limit of 1 hour." in said) == ("--time" in users)


def test_a_cancelled_job_is_put_down_to_its_user(user):
    user("run", "--on=slurm", "--name=gone", "--detach", "sleep", "600")
    eventually(lambda: user.status("gone")["state"] == "running")
    command("scancel", job := job_of("gone"))
    eventually(lambda: " by " in command("sacct", "-nXP", f"--jobs={job}", "--format=State"))
    eventually(lambda: not squeue())
    assert "was cancelled by labuser" in user("status", "gone").stdout


def saving_run(user, *options, script=""):
    user.write("saves.py", SAVES)
    shell = "sh", "-c", f"{sys.executable} saves.py {script}; echo after"
    user("run", "--on=slurm", *options, "--name=saves", "--detach", *shell)
    eventually((user.folder / "ready").exists)
    return job_of("saves")


def resumed_after(user, name):
    assert user.ended("saves") == "finished", user("logs", "saves").stdout
    assert "resumed" in user("logs", "saves").stdout
    return (user.folder / "saved").read_text() == name


def test_a_script_saves_on_its_signal_at_a_preemption(user):
    saving_run(user, "--signal=USR1", "--requeue=1")
    command("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    assert resumed_after(user, "SIGUSR1")


def test_a_script_saves_on_sbatchs_signal_and_may_requeue_itself(user):
    job = saving_run(user, "--option=sbatch=--signal=USR2@90", "--requeue=1", script="requeue")
    command("scancel", "--batch", "--signal=USR1", job)  # As before a limit.
    assert resumed_after(user, "SIGUSR2")


def test_replicas_have_the_seconds_that_sbatchs_signal_gives_also_when_stopped(user):
    user.write("saves.py", SAVES.replace("sleep(0.5)", "sleep(65)"))
    options = "--on=slurm", "--option=sbatch=--signal=USR2@120", "--replicas=1", "--name=slow"
    user("run", *options, "--detach", "python", "saves.py")
    eventually((user.folder / "ready").exists)
    user("stop", "slow")
    assert (user.folder / "saved").read_text() == "SIGUSR2"


def test_a_run_says_that_it_does_not_use_the_allocation_that_it_is_typed_in(user):
    run = "roving run --on=slurm true 2>&1"
    said = command("salloc", "--nodes=2", "sh", "-c", run, cwd=user.folder)
    assert "does not use the allocation that you are in" in said


def test_a_script_that_requeues_itself_does_not_undo_scancel(user):
    command("scancel", saving_run(user, "--signal=USR1", "--requeue=1", script="requeue"))
    assert user.ended("saves") == "failed"
    assert not (user.folder / "saved").exists()
