"""Arrays, limits and requeues."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from engines import command, eventually, last_parameters, squeue

import roving
from roving import rl
from roving.backends._slurm.drivers import requeue_command

EXAMPLE = Path(__file__).parents[3] / "examples/sb3_sweep/train.py"
PLACES = """
    import json, os, psutil, roving, socket
    def place(barrier):
        barrier.wait(60)
        keys = "SLURM_JOB_ID", "SLURM_STEP_ID", "CUDA_VISIBLE_DEVICES"
        return [socket.gethostname(), *map(os.environ.get, keys)]
    if __name__ == "__main__":
        size = int(os.environ.get("SIZE", 0)) or roving.cpu_count()
        with roving.Pool(size, gpu=int(os.environ["GPUS"])) as pool:
            places = pool.map(place, [roving.Barrier(size)] * size, chunksize=1)
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            ports = [c for process in family for c in process.net_connections("inet")]
        print(json.dumps(dict(job=os.environ["SLURM_JOB_ID"], places=places, ports=len(ports))))
"""
# It is slow while its folder holds the file `slow`, so that a run lasts as long as a test needs.
PATIENT = """
    import os, time, gymnasium
    class Patient(gymnasium.Wrapper):
        def reset(self, **options):
            time.sleep(0.4 * os.path.exists(os.environ.get("SLOW", "")))
            return super().reset(**options)
    gymnasium.register("Patient-v0", lambda: Patient(gymnasium.make("Pendulum-v1")))
"""
COUNTING = """
    import os, time, roving
    saved = roving.run_dir() / "count"
    count = int(saved.read_text()) if saved.exists() else 0
    while not roving.should_stop() and os.path.exists(os.environ["SLOW"]):
        count += 1
        roving.log(count=count)
        time.sleep(0.1)
    saved.write_text(str(count))
"""
DRAINED = """
    import os, time, roving
    def work(number):
        with open("begun", "a") as file:
            print(number, file=file)
        time.sleep(1)
        return os.environ["SLURM_JOB_ID"], time.time()
    if __name__ == "__main__":
        with roving.Pool(1) as pool:
            (first, began), number = pool.apply(work, (0,)), 1
            while (last := pool.apply(work, (number,)))[0] == first:
                number += 1
        assert open("begun").read().split() == list(map(str, range(number + 1)))
        print("each task ran once")
"""
FROZEN = {
    "name.sh": "NAME=sourced-old",
    "sources.sh": '. ./name.sh; exec python train.py "$NAME$1" "in a worker"',
    ".gitignore": "data\n",
    ".env": "KEY=1",
    "data/set": "old",
    "../shared_configs/base.txt": "old",
    "outputs/last": "none",
    "words.py": "WORD = 'old'",
    "run.sh": 'export PYTHONPATH=.; test "$(echo o)ld" = old && python train.py "$@"',
    "envs.py": """
        import gymnasium, words
        assert words.WORD == "o" + "ld"
        gymnasium.register("Own-v0", lambda: gymnasium.make("Pendulum-v1"))
    """,
    "train.py": """
        import pathlib, sys, roving
        def work(name):
            import words
            data = pathlib.Path(__file__).parent / "data/set", "../shared_configs/base.txt"
            seen = "old", words.WORD, *(open(path).read() for path in data)
            pathlib.Path(f"{name}.pt").write_text(" ".join(seen))
            pathlib.Path("outputs/last").write_text(name)
        if __name__ == "__main__":
            roving.Pool(1).apply(work, sys.argv[1:2]) if sys.argv[2:] else work(sys.argv[1])
    """,
}


def restarts(name):
    (line,) = squeue("--states=all", f"--name={name}", "--Format=State:20,RestartCnt") or ["- -1"]
    state, count = line.split()
    return int(count) if state == "RUNNING" else None


def job_of(name):
    return squeue(f"--name={name}", "--format=%i")[0]


def test_workers_are_arrays_with_their_options_split_at_the_sites_limit(use, tasks):
    options = {"partition": "short", "account": "physics", "constraint": "lab", "worker_time": "2m"}
    setup = ["export GREETING='it is set'", "if true; then\n  export GREETING+=' up'\nfi"]
    use("slurm", **options, sbatch="--nice=7 --comment='a b'", setup=setup)
    with roving.Pool(7, memory="300M") as pool:
        pool.wait_until_workers_up()
        assert pool.apply(tasks.variable, ("GREETING",)) == "it is set up"
        assert set(squeue("--format=%P %a %f %l %m %y %k")) == {"short physics lab 2:00 300M 7 a b"}
        assert sorted(squeue("--format=%K")) == ["0", "0", "1", "1", "2", "3", "4"]


def test_workers_in_one_job_divide_its_gpus(use, tasks):
    use("slurm", workers_per_job=2)
    with roving.Pool(2, gpu=1) as pool:
        gpus = pool.map(tasks.gpus_after, [roving.Barrier(2)] * 2, chunksize=1)
        assert (sorted(gpus), squeue("--format=%C %b")) == (["0", "1"], ["2 gres:gpu:2"])


def wrapped(program, lines, folder):
    """A PATH on which these lines run before the program does."""
    (wrapper := folder / "bin" / program).parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\n{lines}\nexec {shutil.which(program)} "$@"\n')
    wrapper.chmod(0o755)
    return f"{wrapper.parent}:{os.environ['PATH']}"


@pytest.mark.long
def test_a_full_cluster_is_said_and_the_controller_is_left_in_peace(user, tmp_path):
    calls = tmp_path / "calls"
    path = wrapped("squeue", f"date +%s.%N >>{calls}", tmp_path)
    program = "import roving; p = roving.Pool(4, cpu=5); print(p.apply(abs, (-1,))); input()"
    driver = user.start(python=("-uc", program), ROVING_BACKEND="slurm", PATH=path)
    assert driver.stdout.readline() == "1\n"
    expected = "2 of 4 workers running, 2 pending: Resources (no node has room)"
    assert any(expected in line for line in driver.stderr)
    eventually(lambda: len(calls.read_text().split()) >= 7)
    times = list(map(float, calls.read_text().split()))
    assert times[6] - times[5] > 2
    driver.kill()  # Those still queued go too, which the fixture checks.


def test_the_local_backend_keeps_to_its_job_and_opens_no_port(user):
    user.write("places.py", PLACES)
    # Each node's first GPU is taken, so that the job's own is not number 0.
    other = command(
        "sbatch", "--parsable", "-N2", "--gres=gpu:1", "-o/dev/null", "--wrap=sleep 600"
    )
    eventually(lambda: squeue("--states=running"))
    words = "srun", "-n1", "-c1", "--gres=gpu:1", "env", "GPUS=1", sys.executable, "places.py"
    seen = json.loads(command(*words, cwd=user.folder))
    command("scancel", other.strip())
    assert ([place[3] for place in seen["places"]], seen["ports"]) == (["1"], 0)


@pytest.mark.long
def test_jobs_that_wait_have_frozen_code_and_work_in_the_users_folder(user):
    for name, text in FROZEN.items():
        user.write(name, text)
    held, image = "--option=sbatch=--hold", os.environ["LAB_SANDBOX"]
    launches = {
        "alone": ("run", "bash", "run.sh", "alone"),
        "boxed": ("run", "--image", image, "python3", "train.py", "boxed"),
        "group": ("run", "--replicas=1", "bash", "run.sh", "group"),
        "pool": ("run", "python", "train.py", "pool", "in a worker"),
        "sourced": ("run", "sh", "sources.sh"),
        "sourced-group": ("run", "--replicas=1", "sh", "sources.sh", "-group"),
        "grid": ("sweep", "--grid=n=a,b", "python", "train.py", "{n}"),
        "grid-boxed": ("sweep", "--image", image, "--grid=n=c", "python3", "train.py", "{n}"),
        "own-es": ("train", "es", "envs:Own-v0", "--steps=1", "--set=directions=2", "--workers=1"),
    }
    for name, (verb, *words) in launches.items():
        user(verb, "--on=slurm", f"--name={name}", held, "--detach", *words)
    assert "pending: JobHeldUser" in user("status", "alone").stdout
    plain = {"ROVING_BACKEND": "slurm", "ROVING_SBATCH": "--hold"}
    scripts = [
        user.start(python=("train.py", name, "in a worker"), **plain, **more)
        for name, more in (("plain", {}), ("plain-boxed", {"ROVING_IMAGE": image}))
    ]
    eventually(lambda: len(squeue()) == len(launches) + 1 + len(scripts))
    for name, text in FROZEN.items():
        user.write(name, text.replace("old", "new"))

    def release():
        if jobs := squeue("--states=pending", "--format=%i"):
            subprocess.run(["scontrol", "release", ",".join(jobs)])
        return not squeue("--states=pending,running")

    eventually(release, "the jobs to end", 200)
    for script in scripts:
        said = script.communicate(timeout=60)[1]
        assert script.returncode == 0, said
    assert user.status("own-es")["state"] == "finished", user("logs", "own-es").stdout
    seen = "old old new new"
    sourced = "sourced-old", "sourced-old-group"
    for name in ("alone", "boxed", "group", "pool", "plain", "plain-boxed", *sourced):
        assert (user.folder / f"{name}.pt").read_text() == seen
    for folder, name in (("grid/n=a", "a"), ("grid/n=b", "b"), ("grid-boxed/n=c", "c")):
        assert (user.folder / "runs" / folder / f"{name}.pt").read_text() == seen
        assert (user.folder / "runs" / folder / "outputs/last").read_text() == name
        assert not (user.folder / f"{name}.pt").exists()
    assert (user.folder / "outputs/last").read_text() not in "abc"
    assert not list(user.folder.glob("runs/**/.env"))
    evaluate = "python", "-c", "import words; print(words.WORD, open('alone.pt').read())"
    assert user("run", "--on", "slurm", "--name", "alone", *evaluate).stdout == f"new {seen}\n"


@pytest.mark.long
def test_runs_and_workers_outlive_their_limits_a_requeue_and_a_preemption(user):
    """They go side by side, since Slurm's shortest limit is a minute."""
    for name, text in (("patient.py", PATIENT), ("count.py", COUNTING), ("slow", "")):
        user.write(name, text)
    user.write("drained.py", DRAINED)
    train = "train es patient:Patient-v0 --seed 3 --steps 150000 --set directions=8".split()  # noqa: SIM905
    launch = "--on", "slurm", "-e", f"SLOW={user.folder}/slow"
    training = user.start(*train, *launch, "--time", "1m", "--workers", "2", "--name", "es")
    spare = "--option", "partition=spare", "--requeue", "3"  # Preemption cancels its jobs.
    user("run", *launch, *spare, "--name", "count", "--detach", "python", "count.py")
    draining = user.start(python=["drained.py"], ROVING_BACKEND="slurm", ROVING_WORKER_TIME="1m")

    counts = roving.Run("count").metrics
    eventually(counts)
    command("scontrol", "requeue", job_of("count"))
    eventually(lambda: restarts("count") == 1, "the requeue")
    before = len(counts())
    eventually(lambda: len(counts()) > before)
    first_start = f"SLURM_JOB_ID={job_of('count')}", "SLURM_RESTART_COUNT=0"
    command("env", *first_start, *requeue_command(3), "time")  # As if it had been cut off.
    assert restarts("count") == 1
    command("scancel", "--batch", "--signal=USR1", job_of("count"))  # As before a limit.
    assert draining.communicate(timeout=300)[0] == "each task ran once\n"

    eventually(lambda: restarts("es") == 1, "the time limit")
    user.working("es", 2)
    command("scontrol", "requeue", job_of("es"))
    eventually(lambda: restarts("count") == 2, "the warning")
    before = len(counts())
    eventually(lambda: len(counts()) > before)
    command("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    (user.folder / "slow").unlink()
    user(*train, "--out", "unbroken")

    output, errors = training.communicate(timeout=400)
    assert (training.returncode, output.count("Resuming from iteration")) == (0, 2), output + errors
    assert "The time limit of 60 s was reached." in output
    assert last_parameters(user.folder / "runs/es") == last_parameters(user.folder / "unbroken")
    iterations = [row["iteration"] for row in roving.Run("es").metrics()]
    assert iterations == list(range(1, len(iterations) + 1))
    assert roving.Run("count").result(timeout=120) == 0
    assert [row["count"] for row in counts()] == list(range(1, len(counts()) + 1))
    assert len(list(user.folder.glob("runs/count/logs/output-*"))) == 4


@pytest.mark.long
def test_twelve_runs_of_a_sweep_that_began_in_an_array_do_not_touch_each_other(user):
    user.write(
        "trial.py",
        """
        import os, socket, sys, time, roving
        began = time.time()
        (roving.run_dir() / "seed").write_text(sys.argv[1])
        time.sleep(1)
        gpu = socket.gethostname() + os.environ["CUDA_VISIBLE_DEVICES"]
        roving.log(began=began, ended=time.time(), gpu=gpu, cpus=roving.cpu_count())
        """,
    )
    sweep = "roving sweep --on slurm --grid seed=0..11 --gpu 1 --parallel 3 --name twelve".split()  # noqa: SIM905
    trial = "--", "python", "trial.py", "{seed}"
    inside = shlex.join([*sweep, "--detach", *trial])
    outer = (
        "--array=3",
        "--cpus-per-task=2",
        "--gres=gpu:2",
        "--mem-per-cpu=100",
        "--output=/dev/null",
    )
    command("sbatch", "--wait", *outer, f"--wrap={inside}", cwd=user.folder)
    assert len(set(squeue("--states=all", "--name=twelve", "--format=%F"))) == 3
    runs = json.loads(user(*sweep[1:], "--json", *trial).stdout)["runs"]
    assert [Path(run["folder"], "seed").read_text() for run in runs] == list(map(str, range(12)))
    logged = [run["metrics"] for run in runs]
    together = [
        [other["gpu"] for other in logged if other["began"] <= one["began"] < other["ended"]]
        for one in logged
    ]
    assert all(len(set(gpus)) == len(gpus) <= 3 for gpus in together)
    assert {len(gpus) > 1 for gpus in together} >= {True}
    assert {each["cpus"] for each in logged} == {1}


def test_a_sweep_is_stopped_by_its_name(user):
    words = "--on", "slurm", "--grid", "n=1..7", "--parallel", "2", "--name", "long", "--detach"
    user("sweep", *words, "sleep", "60{n}")
    eventually(lambda: len(squeue("--states=running")) == 2)
    user("sweep", *words[:3], "n=1..8", *words[4:], "sleep", "60{n}")
    assert squeue("--format=%r").count("Dependency") == 3
    assert "8 of its runs had not ended" in user("stop", "long").stdout
    assert squeue("--states=pending,running") == []
    assert {run["state"] for run in json.loads(user("ls", "--json").stdout)} == {"stopped"}


@pytest.mark.long
def test_the_example_resumes_each_seed_on_a_gpu_of_its_own(user):
    shutil.copy(EXAMPLE, user.folder)
    options = "--on", "slurm", "--grid", "seed=0,1", "--gpu", "1", "--requeue", "1", "--name", "ppo"
    trial = "python", "train.py", "--seed", "{seed}", "--steps", "12000"
    terminal = user.start("sweep", *options, "--metric", "return_mean", "--json", *trial)
    eventually((user.folder / "runs/ppo/seed=1/metrics.jsonl").exists)
    command("scancel", "--batch", "--signal=USR1", squeue("--name=ppo", "--format=%F")[0] + "_1")
    runs = json.loads(terminal.communicate(timeout=400)[0])["runs"]
    assert all(
        run["metrics"]["steps"] >= 12000 and run["metrics"]["return_mean"] > 30 for run in runs
    )
    first, second = (user("logs", f"ppo-{seed}").stdout for seed in (0, 1))
    assert ("Resuming" in first, "Resuming from step" in second) == (False, True)
    assert {log.partition("\n")[0] for log in (first, second)} == {
        f"CPUs: 1. GPUs: {n}." for n in "01"
    }


def test_an_apptainer_image_for_workers_and_for_a_driver(use, tasks, user):
    image = os.environ["LAB_SANDBOX"]
    use("slurm", image=image, volume=f"{user.volume}:/data")
    with roving.Pool(1) as pool:
        assert pool.apply(tasks.read_data) == "hello\n"
        assert pool.apply(os.path.isdir, ("/data",))
        with pytest.raises(ImportError, match="pytest"):
            pool.apply(tasks.load, ("pytest",))
    user.write(
        "main.py",
        "import os, roving, sys\nroving.log(sees=os.path.exists('/usr/bin/ls'), got=sys.argv[1])",
    )
    user(
        "run", "--on", "slurm", "--image", image, "--name", "boxed", "python3", "main.py", "$(id) '"
    )
    assert roving.Run("boxed").metrics() == [{"sees": False, "got": "$(id) '"}]
    grid = "--grid", "a=1", "--grid", "b=2"
    user("sweep", "--on", "slurm", "--image", image, *grid, "python3", "main.py", "{a}{b}")


def test_the_port_and_interface_can_be_set_and_each_failure_is_reported(use):
    use("slurm", interface="eth0", ports="45000-45009")
    with roving.Pool(1) as pool:
        assert pool.apply(abs, (-1,)) == 1
        listening = {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        assert ("10.213.0.10", 45000) in listening
    use("slurm", interface="lo", ports=45010)
    with pytest.raises(roving.RovingError, match=r"at 127\.0\.0\.1:45010: .*refused"):
        roving.Pool(1).apply(abs, (-1,))


def test_workers_have_the_packages_that_their_set_up_gives_them(use, tasks, user, tmp_path):
    (tmp_path / "site/protobuf-3.0.dist-info").mkdir(parents=True)
    (tmp_path / "site/of_the_site.py").touch()
    setup = f"export PYTHONPATH={tmp_path}/site"
    use("slurm", setup=setup)
    with roving.Pool(1) as pool:
        pool.apply(tasks.load, ("of_the_site",))
    user.write("requirements.txt", "numpy==1.0\n")
    said = user("doctor", "--on", "slurm", "--option", f"setup={setup}").stdout
    assert f"protobuf 3.0 in {tmp_path}/site (PYTHONPATH) hides protobuf" in said
    assert "and the project pins 1.0" in said


def test_too_many_nodes_are_refused(user):
    said = user("run", "--on", "slurm", "--nodes", "3", "true", status=1).stderr
    assert "Partition" in said


def test_ctrl_c_during_a_slow_sbatch_loses_no_job(user, tmp_path):
    path = wrapped("sbatch", "kill -INT $PPID", tmp_path)
    user("run", "--on", "slurm", "--name", "kept", "sleep", "600", PATH=path, status=1)
    assert user.status("kept")["state"] in ("pending", "running")


def test_a_sweep_goes_in_parts_where_the_queue_is_limited(user, tmp_path):
    refuse = 'case "$*" in *--array=0-[2-9]*) echo AssocMaxSubmitJobLimit >&2; exit 1; esac'
    path = wrapped("sbatch", refuse, tmp_path)
    said = user("sweep", "--on", "slurm", "--grid", "n=1..4", "echo", "{n}", PATH=path)
    assert said.stdout.count("finished") == 4


@pytest.mark.long
def test_a_policy_server_in_a_job_learns_from_a_client_on_the_login_host(user):
    words = "serve", "ppo", "CartPole-v1", "--set=batch_steps=16", "--steps=1", "--name=served"
    token = os.urandom(16).hex()
    user(*words, "--on=slurm", "--detach", "--host=0.0.0.0", "--port=0", ROVING_TOKEN=token)
    url = eventually(lambda: re.search(r"Serving at (\S+)", user("logs", "served").stdout), "a URL")
    client = rl.PolicyClient(url[1], token, retry_seconds=5)
    episode = client.start_episode()
    assert {client.get_action(episode, [0, 0, 0, n / 100]) for n in range(17)} <= {0, 1}
    eventually(lambda: user.status("served")["state"] == "finished", "its one update")
    assert roving.Run("served").metrics()[0]["steps"] == 16


def test_a_wrong_partition_is_told_the_right_ones(user):
    said = user("run", "--on", "slurm", "--partition", "gpu", "true", status=1).stderr
    assert ["short", "2:00"] in [line.split()[:2] for line in said.splitlines()]
