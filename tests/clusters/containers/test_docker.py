"""Docker's GPUs, and an engine behind `ssh`.

The lab's engine has a stand-in for NVIDIA's hook, so it grants GPUs that do not exist, and names
them to the container in NVIDIA_VISIBLE_DEVICES.
"""

import os
import signal

import pytest
from engines import BASE_IMAGE, command, eventually, to_lend

import roving
from roving.backends import JobSpec, Resources, Settings
from roving.backends._docker.client import Client
from roving.backends._docker.gpus import Gpus
from roving.backends._docker.workers import DockerWorkers
from roving.backends._options import DockerOptions

pytestmark = pytest.mark.lab
HOLD = "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES $WORD; exec sleep 600"
POOL = """
    import os, sys, roving
    def gpus(barrier):
        barrier.wait(120)
        return os.environ["NVIDIA_VISIBLE_DEVICES"]
    if __name__ == "__main__":
        size = int(sys.argv[1])
        with roving.Pool(size, gpu=1) as pool:
            print(*sorted(pool.map(gpus, [roving.Barrier(size)] * size, chunksize=1)), flush=True)
            sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setenv("ROVING_IMAGE", BASE_IMAGE)


@pytest.mark.long
def test_workers_and_runs_take_turns_at_the_gpus(user, monkeypatch):
    monkeypatch.chdir(user.folder)
    monkeypatch.setenv("WORD", "secret")
    user.write("main.py", POOL)
    first = user.start("2", python=["main.py"], ROVING_BACKEND="docker")
    assert first.stdout.readline() == "3 5\n"
    run, withdrawn = (roving.submit(HOLD, on="docker", gpu=2, secret="WORD") for _ in range(2))
    assert run.status().reason == "Docker does not have 2 GPUs free"
    withdrawn.stop()
    first.kill()
    assert eventually(lambda: run.status().state == "running" and run.logs()) == "3,5 secret\n"
    labelled = "docker", "ps", "--filter", f"label=roving.run={run.name}"
    assert command(*labelled, "--format", '{{.Label "roving.gpus"}}') == "3,5\n"
    second = user.start("1", python=["main.py"], ROVING_BACKEND="docker")
    assert any("1 pending: Docker does not have 1 GPU free" in line for line in second.stderr)
    run.stop()
    assert second.communicate("")[0] == "3\n"
    assert withdrawn.status().state == "stopped"


def test_of_two_programs_that_choose_the_same_gpu_the_later_gives_way():
    config = {
        "Image": BASE_IMAGE,
        "Entrypoint": ["true"],
        "Labels": {"roving.role": "workers"},
        "HostConfig": {"DeviceRequests": [{"Count": 1}]},
    }

    class Overtaken(Client):
        def create(self, name, chosen):
            if not gpus.claims():
                assert gpus.create("roving-quick", config)
            super().create(name, chosen)

    gpus = Gpus(client := Client(""), BASE_IMAGE)
    try:
        assert Gpus(Overtaken(""), BASE_IMAGE).create("roving-slow", config)
        held = {claim.container: claim.gpus for claim in gpus.claims()}
        assert held == {"roving-quick": ["3"], "roving-slow": ["5"]}
    finally:
        client.remove("roving-quick")
        client.remove("roving-slow")


@pytest.mark.long
def test_a_driver_that_waited_has_workers_and_what_can_never_fit_is_refused(user):
    user.write("main.py", POOL)
    lent = (f"--option={key}={value}" for key, value in to_lend("docker").items())
    options = "run", "--on", "docker", *lent, "--gpu"
    assert "has 2 GPUs, too few for gpu=3" in user(*options, "3", "true", status=2).stderr
    user(*options, "2", "--name", "first", "--detach", *HOLD)
    second = user.start(*options, "1", "python3", "main.py", "1")
    assert any("is pending" in line for line in second.stderr)
    user("stop", "first")
    assert second.communicate()[0] == "5\n"
    assert "The driver holds" in user(*options, "2", "python3", "main.py", "1", status=1).stderr
    group = "run", "--workers-on", "docker", "--gpu", "1", "--replicas"
    said = user(*group, "2", "printenv", "NVIDIA_VISIBLE_DEVICES").stdout
    assert sorted(line[-1] for line in said.splitlines()) == ["3", "5"]
    assert "need more GPUs than Docker's 2" in user(*group, "3", "true", status=1).stderr


@pytest.mark.long
def test_of_drivers_that_hold_each_others_gpus_one_gives_way(user):
    user.write("main.py", POOL)
    lent = [f"--option={key}={value}" for key, value in to_lend("docker").items()]
    script = "echo up; until [ -e /tmp/go ]; do sleep 0.1; done; python3 main.py 1"
    runs = {}
    for name in ("first", "second"):
        options = "--on", "docker", *lent, "--gpu=1", "--name", name
        runs[name] = user.start("run", *options, "sh", "-c", script)
        assert runs[name].stdout.readline() == "up\n"
    for name in runs:
        user("exec", name, "--", "touch", "/tmp/go")
    first, second = ("".join(run.communicate(timeout=300)) for run in runs.values())
    assert [run.returncode for run in runs.values()] == [0, 1], first + second
    assert "5" in first.splitlines(), first
    assert "other drivers hold the GPUs that it needs" in second, second


@pytest.mark.long
def test_a_run_that_waited_in_vain_says_why(user, monkeypatch):
    monkeypatch.chdir(user.folder)
    first = roving.submit(HOLD, on="docker", gpu=2)
    orphan = roving.submit(HOLD, on="docker", gpu=1)
    listing = "docker", "ps", "--all", "--filter", f"name={orphan.name}", "--format"
    os.kill(int(command(*listing, '{{.Label "roving.waiter"}}').split()[1]), signal.SIGKILL)
    eventually(lambda: "the process that waited for its GPUs was killed" in orphan.status().reason)
    refused = roving.submit(HOLD, on="docker", gpu=1, network="nowhere")
    first.stop()
    eventually(lambda: "network nowhere not found" in refused.status().reason)


def test_a_workers_job_has_its_runs_name_and_tells_of_a_lack_of_memory():
    jobs = DockerWorkers(Settings(image=BASE_IMAGE, options=DockerOptions()), Client(""))
    program = b"import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.1)\nb'x' * 2**30"
    (job,) = jobs.submit(JobSpec("hungry", program, Resources(memory=50), run="mine"), 1)
    try:
        (container,) = command("docker", "ps", "-q", "--filter", "label=roving.run=mine").split()
        command("docker", "exec", "--detach", container, "touch", "/tmp/go")
        eventually(lambda: jobs.status([job])[job].state == "ended")
        assert jobs.status([job])[job].out_of_memory
    finally:
        jobs.cancel([job])


def test_an_engine_behind_ssh_runs_workers_and_is_asked_for_its_gpus(user, tmp_path):
    """The lab has no sshd, so this `ssh` runs its command here."""
    (ssh := tmp_path / "bin/ssh").parent.mkdir()
    engine = f"DOCKER_HOST={os.environ['DOCKER_HOST']}"
    ssh.write_text(f'#!/bin/sh\nuntil [ "$1" = Box ]; do shift; done; shift; {engine} exec "$@"\n')
    ssh.chmod(0o755)
    tool = r"printf '#!/bin/sh\necho 0; echo 1' > /usr/bin/nvidia-smi; chmod +x /usr/bin/nvidia-smi"
    recipe = f"FROM {BASE_IMAGE}\nRUN {tool}"
    command("docker", "build", "--tag", image := "roving-test-gpus", "-", input=recipe)
    user.write("main.py", POOL)
    settings = {"DOCKER_HOST": "ssh://me@Box", "PATH": f"{ssh.parent}:{os.environ['PATH']}"}
    settings |= {"python": ["main.py"], "ROVING_BACKEND": "docker"}
    done = user("2", ROVING_IMAGE=image, **settings)
    assert (done.stdout, "failed" in done.stderr) == ("0 1\n", False)
    ssh.write_text("#!/bin/sh\necho 'Permission denied (publickey).' >&2; exit 255")
    assert "at ssh://me@Box: Permission denied" in user("2", status=1, **settings).stderr
