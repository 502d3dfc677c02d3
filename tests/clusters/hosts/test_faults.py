"""A node that falls silent, and requests that cannot be met, on each backend."""

import contextlib
import os
import signal

import engines
import psutil
import pytest
from engines import HOSTS, eventually, lab

import roving

THROUGH_A_CUT = """
    import os, socket, sys, time, roving
    def work(number):
        time.sleep(0.2)
        return number, socket.gethostname()
    if __name__ == "__main__":
        with roving.Pool(4) as pool:
            pool.wait_until_workers_up()
            results = pool.imap(work, range(80))
            first = [next(results) for _ in range(8)]
            print(*sorted({host for _, host in first}), flush=True)
            print([number for number, _ in (*first, *results)] == list(range(80)), flush=True)
            sys.stdin.readline()
            pool.resize(2)
            print(*{host for _, host in pool.map(work, range(8), chunksize=1)})
"""


@contextlib.contextmanager
def cut(node):
    lab("cut", node)
    try:
        yield
    finally:
        lab("mend", node)
        for engine in ("slurm", "ray"):
            lab("up", engine)


@pytest.mark.parametrize("backend", [*HOSTS, "steps"])
@pytest.mark.long_on("ray", "steps")
def test_cutting_a_node_loses_no_result(backend, user):
    user.write("main.py", THROUGH_A_CUT)
    settings = {
        "ROVING_BACKEND": "slurm" if backend == "steps" else backend,
        "ROVING_LOST_AFTER": "4",
    }
    settings |= {"ROVING_WORKER_CPU": "4"} if backend == "slurm" else {}
    words = ["main.py"]
    if backend == "steps":
        words = ["-c", "import os; os.execvp('salloc', 'salloc -k -N2 python main.py'.split())"]
    driver = user.start(python=words, **settings)
    assert driver.stdout.readline() == "node1 node2\n"
    with cut("node2"):
        assert driver.stdout.readline() == "True\n"
        driver.stdin.write("\n")
        driver.stdin.flush()
        assert driver.stdout.readline() == "node1\n"
    assert driver.wait(120) == 0, driver.stderr.read()


@pytest.mark.long
def test_impala_learns_over_two_nodes_while_a_worker_is_killed(user):
    words = "train", "impala", "CartPole-v1", "--workers", "2", "--name", "pole", "--steps", "1e9"
    user(*words, "--detach", "--on", "slurm", "--worker-cpu", "5", "--set", "eval_every=2")
    workers = user.working("pole", 2)
    assert {worker["host"] for worker in workers} == {"node1", "node2"}
    os.kill(workers[0]["pid"], signal.SIGKILL)

    def is_replaced():
        return workers[0]["pid"] not in {worker["pid"] for worker in user.working("pole", 2)}

    eventually(is_replaced, "another worker to take its place")
    metrics = roving.Run("pole").metrics
    so_far = len(metrics())
    eventually(
        lambda: any(row.get("eval_return_mean", 0) > 200 for row in metrics()[so_far:]),
        "the pole to be balanced",
    )
    user("stop", "pole")
    assert [row["iteration"] for row in metrics()] == list(range(1, len(metrics()) + 1))


BAD_REQUESTS = [
    ("slurm", {"partition": "nowhere"}, "invalid partition specified: nowhere"),
    ("slurm", {"partition": "short", "time": "3h"}, "Slurm holds it for Partition"),
    ("slurm", {"constraint": "quantum"}, "Invalid feature specification"),
    ("slurm", {"gpu": 9}, "Requested node configuration is not available"),
    ("slurm", {"sbatch": "--no-such-flag"}, "unrecognized option '--no-such-flag'"),
    ("slurm", {"sbatch": "--array=1-3"}, "cannot have --array"),
    ("slurm", {"sbatch": "--outp=mine"}, "cannot have --outp"),
    ("slurm", {"setup": "module load nothing"}, "module: command not found"),
    ("slurm", {"job_folder": "/run/scratch/login"}, "that all nodes share"),
    ("slurm", {"image": "missing.sif"}, "There is no image at"),
    ("ssh", {"hosts": "node1,node9"}, "Could not resolve hostname node9"),
    ("ssh", {"ssh_options": "-o UserKnownHostsFile=/dev/null"}, "Host key verification failed"),
    ("ssh", {"ssh_options": "-l daemon"}, "Permission denied"),
    ("ssh", {"cpu": 999}, "No host is large enough for cpu=999"),
    ("ssh", {"python": "/no/python"}, "has no /no/python"),
    ("ray", {"token_file": "/etc/hostname"}, "uthentication token"),
    ("ray", {"address": "login:1", "dashboard": "login:1"}, "Cannot reach Ray"),
    pytest.param(
        "ray", {"gpu": 9}, "No node of Ray's is large enough for ", marks=pytest.mark.long
    ),
]


@pytest.mark.parametrize(("backend", "settings", "reason"), BAD_REQUESTS, ids=str)
def test_a_bad_request_gets_the_engines_reason(backend, settings, reason, use, user):
    options = [f"--option={key}={value}" for key, value in settings.items()]
    terminal = user.start("run", "--on", backend, *options, "true")
    said = terminal.communicate(timeout=120)[1]
    assert terminal.returncode
    assert reason in said
    assert "Traceback" not in said
    use(backend, **{f"worker_{k}" if k in ("cpu", "gpu") else k: v for k, v in settings.items()})
    with pytest.raises(roving.RovingError) as caught, roving.Pool(2) as pool:
        pool.apply(abs, (1,))
    assert reason in str(caught.value)


@pytest.mark.parametrize("backend", HOSTS)
@pytest.mark.long_on("ray")
def test_a_command_that_is_not_there_is_named(backend, user):
    done = user("run", "--on", backend, "no-such-program", status=2)
    assert "Cannot run 'no-such-program'" in done.stdout + done.stderr


@pytest.mark.parametrize("backend", HOSTS)
@pytest.mark.long_on("ray")
def test_the_sigkill_of_a_submitted_driver_leaves_no_job(backend, user):
    user.write("busy.py", engines.BUSY.replace('"begun"', '__import__("os").getpid()'))
    terminal = user.start("run", "--on", backend, "python", "busy.py")
    driver = int(terminal.stdout.readline())
    assert terminal.stdout.readline() == "from a worker\n"
    os.kill(driver, signal.SIGKILL)
    assert terminal.wait(120) == 137
    eventually(lambda: not engines.jobs(), "its workers to end", 60)


@pytest.mark.parametrize("backend", ["ssh", "ray"])
@pytest.mark.long_on("ray")
def test_the_default_folder_works_and_nothing_that_was_started_stays(backend, user, tmp_path):
    """The fixture looks for the `sleep` that the command leaves."""
    (tmp_path / "roving.toml").write_text('[targets.ssh]\nhosts = "node1"')
    script = f"sleep 600 & until [ -e {tmp_path}/go ]; do sleep 0.1; done; "
    script += 'echo kept >"$ROVING_RUN_DIR/file"'
    terminal = user.start("run", "--on", backend, "--name", "plain", "sh", "-c", f"echo; {script}")
    terminal.stdout.readline()
    entered = user.start("exec", "plain", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(entered.stdout.readline())
    entered.send_signal(signal.SIGINT)
    eventually(lambda: not psutil.pid_exists(pid), "the command of `exec` to end", 30)
    (tmp_path / "go").touch()
    assert terminal.wait(120) == 0
    assert (user.folder / "runs/plain/file").read_text() == "kept\n"
