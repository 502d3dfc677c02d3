"""Limits on a user's jobs: those to wait for, and those that no wait would satisfy."""

import json
import os

import psutil
import pytest
from engines import command, eventually, squeue

import roving

POOL = "import roving; print(roving.Pool(2).map(abs, [-1]))"
WAITS = 'echo old >word; until [ -e "$0" ]; do sleep 0.2; done; echo "$KEY" >key-{n}'


def other_job(*options):
    return command("sbatch", "--parsable", "-o/dev/null", *options, "--wrap=sleep 600").strip()


def test_a_pool_runs_with_what_fits_and_tops_itself_up(use):
    others = [other_job("--qos=submit5", "--hold") for _ in range(2)]
    use("slurm", qos="submit5")
    with roving.Pool(8) as pool:
        assert pool.map(abs, range(-20, 0)) == list(range(20, 0, -1))
        eventually(lambda: len(squeue("--states=running")) == 3)
        command("scancel", *others)
        pool.map(roving.Barrier(5).wait, [120] * 5, chunksize=1)


def test_a_drivers_own_job_counts_against_the_limit(user):
    program = "import roving; print(roving.Pool(8).map(roving.Barrier(4).wait, [120] * 4, 1))"
    said = user(
        "run", "--on=slurm", "--option=qos=submit5", "--name=eight", "python", "-c", program
    )
    assert sorted(json.loads(said.stdout.splitlines()[-1])) == [0, 1, 2, 3]
    accounts = "sacct", "-nXP", "--name=eight.workers", "--format=JobID"
    eventually(lambda: len(command(*accounts).split()) == 4, "the accounts to have its name")


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("--option=qos=run1", "QOS run1 has a limit of 1 on running jobs"),
        ("--option=qos=submit1", "QOS submit1 has a limit of 1 on queued jobs"),
        ("--queue=debug", "QOS run1 has a limit of 1 on running jobs"),
        ("--option=account=run1", "account run1 of labuser has a limit of 1 on running jobs"),
        ("--option=qos=cpu4 --cpu=3", "QOS cpu4 has a limit of 4 on CPUs"),
        ("--option=account=cpu4 --cpu=4", "account cpu4 has a limit of 4 on CPUs"),
        ("--option=qos=gpu1 --gpu=1 --worker-gpu=1", "QOS gpu1 has a limit of 1 on GPUs"),
        ("--option=qos=node1 --queue=whole", "QOS node1 has a limit of 1 on nodes"),
    ],
)
def test_a_driver_that_can_never_get_workers_says_so(user, options, limit):
    unrelated = other_job("--hold")
    said = user("run", "--on=slurm", *options.split(), "python", "-c", POOL, status=1).stdout
    command("scancel", unrelated)
    assert limit in said
    assert "--workers-on local" in said


def test_of_drivers_that_fill_a_limit_between_them_the_newest_gives_way(user, tmp_path):
    script = f"echo up; until [ -e '{tmp_path}/go' ]; do sleep 0.2; done; python -c '{POOL}'"
    runs = []
    for _ in range(2):
        runs.append(user.start("run", "--on=slurm", "--option=qos=cpu4", "sh", "-c", script))
        assert runs[-1].stdout.readline() == "up\n"
    (tmp_path / "go").touch()
    first, second = (run.communicate(timeout=300)[0] for run in runs)
    assert [run.returncode for run in runs] == [0, 1], first + second
    assert "limit of 4 on CPUs (QOSMaxCpuPerUserLimit), and drivers whose workers" in second


def test_a_worker_that_is_larger_than_the_limit_is_refused(use):
    use("slurm", qos="cpu4")
    with pytest.raises(roving.RovingError, match=r"limit of 4 on CPUs .* one job needs 6"):
        roving.Pool(1, cpu=5).apply(abs, (-1,))


def test_a_limit_that_other_jobs_fill_is_waited_for(user):
    other = other_job("--qos=cpu4")
    user("run", "--on=slurm", "--option=qos=cpu4", "--name=w", "--detach", "python", "-c", POOL)
    eventually(lambda: "pending: QOSMaxCpuPerUserLimit" in user("logs", "w").stdout)
    command("scancel", other)
    assert user.ended("w") == "finished"


def test_a_sweep_keeps_the_queue_full(user, tmp_path):
    words = "sweep", "--on=slurm", "--option=qos=submit5", "--grid=n=0..6", "--name=s"
    sweep = user.start(*words, "sh", "-c", WAITS, f"{tmp_path}/go-{{n}}")
    eventually(lambda: len(squeue("--states=running")) == 5)
    (tmp_path / "go-0").touch()
    eventually((user.folder / "runs/s/n=5/run.json").exists, "one run's end to let in the next")
    for n in range(7):
        (tmp_path / f"go-{n}").touch()
    table, said = sweep.communicate(timeout=200)
    assert (table.count("finished"), "keeps back 2 runs" in said) == (7, True), said
    assert len(list(user.folder.glob("runs/s/code-*"))) == 1


def test_a_sweep_waits_for_room_that_other_jobs_take_until_its_timeout(user):
    other = other_job("--qos=submit1", "--hold")
    words = "sweep", "--on=slurm", "--option=qos=submit1", "--grid=n=0,1"
    said = user(*words, "--option=start_timeout=1", "echo", "{n}", status=1).stderr
    assert "no room for a run in 1 s" in said
    sweep = user.start(*words, "echo", "{n}")
    assert any("waits for room" in line for line in sweep.stderr)
    command("scancel", other)
    assert sweep.communicate(timeout=200)[0].count("finished") == 2


def on_login_host():
    """The `roving sweep` commands that are running outside any job."""
    everyone = (process.info for process in psutil.process_iter(["pid", "cmdline", "environ"]))
    return [
        each
        for each in everyone
        if "sweep" in (each["cmdline"] or ())
        if "SLURM_JOB_ID" not in (each["environ"] or ())
    ]


def test_a_detached_sweep_goes_on_with_no_client_and_with_its_first_code(user, tmp_path):
    user.write("trial.sh", WAITS.replace("$0", "$1").replace("{n}", "$2"))
    words = "sweep", "--on=slurm", "--option=qos=submit5", "--grid=n=0..8", "--name=s"
    trial = "--secret=KEY", "sh", "trial.sh", f"{tmp_path}/go", "{n}"
    key = os.urandom(8).hex()
    user(*words, "--detach", *trial, KEY=key)
    assert (len(squeue()), on_login_host()) == (5, [])
    assert key.encode() not in next(tmp_path.glob("home/sweeps/*")).read_bytes()
    user.write("trial.sh", "echo new >word")
    eventually(lambda: squeue("--name=s.more", "--format=%r") == ["Dependency"], "it to sleep")
    (tmp_path / "go").touch()
    eventually(lambda: not squeue(), "the sweep to end", 300)
    for n in range(9):
        written = [(user.folder / f"runs/s/n={n}" / name) for name in ("word", f"key-{n}")]
        assert [path.read_text() for path in written] == ["old\n", f"{key}\n"]
    assert "0 runs to start, 0 going, 9 finished" in user(*words, *trial, KEY=key).stderr


def test_attaching_to_a_detached_sweep_keeps_its_code_and_stop_ends_all_of_it(user, tmp_path):
    user.write("trial.sh", WAITS.replace("$0", "$1"))
    words = "sweep", "--on=slurm", "--option=qos=submit5", "--grid=n=0..8", "--name=s"
    trial = "sh", "trial.sh", f"{tmp_path}/go-{{n}}"
    user(*words, "--detach", *trial)
    user.write("trial.sh", "echo new >word")
    attached = user.start(*words, *trial)
    for n in (0, 4):
        (tmp_path / f"go-{n}").touch()
    eventually((word := user.folder / "runs/s/n=4/word").exists)
    assert word.read_text() == "old\n"
    user("stop", "s")
    attached.communicate(timeout=60)
    assert squeue("--states=pending,running") == []
    assert not list(tmp_path.glob("home/sweeps/*"))
    assert not (user.folder / "runs/s/n=8").exists()


def test_with_room_for_one_job_a_process_here_tops_a_detached_sweep_up(user):
    words = "sweep", "--on=slurm", "--option=qos=submit1", "--grid=n=0..2", "--name=s", "--detach"
    assert "A process on this machine" in user(*words, "echo", "{n}").stderr
    eventually((table := user.folder / "runs/s/results.csv").exists)
    assert table.read_text().count("finished") == 3
    eventually(lambda: not on_login_host())
