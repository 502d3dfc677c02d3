"""Tests of workers and replicas as steps of one allocation, for each lab that has Slurm.

They need two nodes, each with two threads a core, four CPUs or more and two GPUs.
"""

import json
import shlex
import subprocess
import sys

import pytest

# It reports on a pool once `running` workers have met, and the rest are said to have no room.
PLACES = """
    import json, logging, os, subprocess, sys, threading, roving
    def place(barrier):
        barrier.wait(120)
        keys = "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_STEP_ID"
        return [*map(os.environ.get, keys), os.environ.get("SLURM_CPUS_PER_TASK")]
    def report(running, size=None, **needs):
        full, listener = threading.Event(), logging.Handler()
        said = f"{running} of {size} workers running, {(size or 0) - running} pending: the alloc"
        listener.emit = lambda record: said in record.getMessage() and full.set()
        logging.getLogger("roving").addHandler(listener)
        with roving.Pool(size, **needs) as pool:
            places = pool.map(place, [roving.Barrier(running)] * running, chunksize=1)
            assert size in (None, running) or full.wait(120)
            steps = subprocess.check_output(["squeue", "-hs", "--format=%j"], text=True).split()
        steps = [name for name in steps if name.endswith(".workers")]
        print(json.dumps({"places": sorted(places, key=str), "steps": steps}))
"""
EACH_GPU = [[node, gpu] for node in ("node1", "node2") for gpu in "01"]
PYTHON = "env", "ROVING_BACKEND=slurm", sys.executable, "-c"


def shell(user, *words):
    done = subprocess.run(words, cwd=user.folder, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def reports(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def test_replicas_own_one_gpu_each_and_can_open_their_neighbours(user):
    shown = "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_STEP_GPUS $SLURM_PROCID$NCCL_HOSTID"
    words = "run", "--replicas", "4", "--gpu", "1", "--on", "slurm", "--nodes", "2"
    lines = user(*words, "--", "sh", "-c", f"echo {shown}").stdout.splitlines()
    seen = sorted(line.split()[1:] for line in lines if line.startswith("["))
    assert seen == [[*place, "0,1"] for place in EACH_GPU]


def test_a_pool_with_no_size_has_a_worker_on_every_thread_of_every_node(user):
    user.write("places.py", PLACES)
    words = "run", "--on", "slurm", "--nodes", "2", "--cpu", "2", "--name", "wide"
    done = user(*words, "python", "-c", "import places; places.report(4, cpu=1)")
    (seen,) = reports(done.stdout)
    nodes, _, jobs, steps, cpus = zip(*seen["places"], strict=True)
    assert nodes == ("node1", "node1", "node2", "node2")
    assert (len(set(jobs)), len(set(steps)), set(cpus)) == (1, 4, {"1"})
    assert seen["steps"] == ["wide.workers"] * 4


@pytest.mark.long
def test_in_a_batch_script_workers_take_no_more_gpus_than_there_are(user):
    user.write("places.py", PLACES)
    script = shlex.join([*PYTHON, "import places; places.report(4, 6, gpu=1)"])
    size = "--nodes=2", "--gres=gpu:2"
    shell(user, "sbatch", "--wait", "-o/dev/null", *size, f"--wrap={script} >out")
    (seen,) = reports((user.folder / "out").read_text())
    assert [place[:2] for place in seen["places"]] == EACH_GPU
    assert len(seen["steps"]) == 4


@pytest.mark.long
def test_workers_take_no_more_cpus_or_memory_than_there_are(user):
    user.write("places.py", PLACES)
    program = """if True:
        import places, pytest, roving
        places.report(8, 8, cpu=1)
        places.report(2, 3, cpu=3)
        places.report(4, 6, memory=400)
        with pytest.raises(roving.RovingError, match="each has cpu=4, gpu=0, memory=1000"):
            roving.Pool(1, memory=4000).apply(abs, (1,))
    """
    size = "--nodes=2", "--ntasks-per-node=4", "--mem=1000"
    found = reports(shell(user, "salloc", *size, *PYTHON, program).stdout)
    assert [len(seen["steps"]) for seen in found] == [8, 2, 4]


@pytest.mark.long
def test_nodes_that_differ_are_each_filled(user):
    user.write("places.py", PLACES)
    program = "import places; places.report(3, gpu=1); places.report(2, 2)"
    done = shell(user, "salloc", "--nodes=2", "--ntasks-per-node=2", "--gpus=3", *PYTHON, program)
    own, shared = reports(done.stdout)
    assert len({tuple(place[:2]) for place in own["places"]}) == 3
    assert sorted(len(place[1].split(",")) for place in shared["places"]) == [1, 2]


def test_two_drivers_that_srun_started_never_give_away_the_same_gpu(user):
    user.write(
        "twin.py",
        """
        import os, time, roving
        def hold():
            open("gpu-" + os.environ["CUDA_VISIBLE_DEVICES"], "x").close()
            while not (os.path.exists("gpu-0") and os.path.exists("gpu-1")):
                time.sleep(0.05)
        def run():
            with roving.Pool(1, gpu=1) as pool:
                pool.apply(hold)
        """,
    )
    size = "--nodes=1", "--ntasks=2", "--gres=gpu:2", "--kill-on-bad-exit"
    shell(user, "srun", *size, *PYTHON, "import twin; twin.run()")
    assert not list(user.folder.parent.glob("home/slurm/claims-*"))


@pytest.mark.long
def test_a_waiting_worker_has_the_gpu_of_one_that_ends_and_a_worker_can_have_workers(user):
    user.write(
        "turns.py",
        """
        import os, roving
        @roving.meta(cpu=2, gpu=1)
        def work():
            with open("busy", "x"), roving.Pool(1, cpu=1) as pool:
                print(os.environ["CUDA_VISIBLE_DEVICES"], pool.apply(abs, (-1,)))
            os.unlink("busy")
        def run():
            both = [roving.Process(target=work) for _ in range(2)]
            for step in (roving.Process.start, roving.Process.join):
                list(map(step, both))
        """,
    )
    done = shell(user, "salloc", "-c2", "--gres=gpu:1", *PYTHON, "import turns; turns.run()")
    assert done.stdout == "0 1\n0 1\n", done.stderr


@pytest.mark.long
def test_a_cancelled_step_is_reported_and_replaced(user):
    program = """if True:
        import os, subprocess, roving
        with roving.Pool(1, gpu=1) as pool:
            step = pool.apply(os.getenv, ("SLURM_STEP_ID",))
            subprocess.run(["scancel", os.environ["SLURM_JOB_ID"] + "." + step])
            while pool.apply(os.getenv, ("SLURM_STEP_ID",)) == step:
                pass
    """
    said = shell(user, "salloc", "--gres=gpu:1", *PYTHON, program).stderr
    assert "was cancelled" in said


def test_a_local_pool_says_that_it_leaves_nodes_idle(user):
    program = "import roving; roving.Pool(1).apply(abs, (1,))"
    said = shell(user, "salloc", "--nodes=2", sys.executable, "-c", program).stderr
    assert said.count("has 2 nodes, but the backend is local") == 1
