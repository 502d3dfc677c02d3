"""Groups on every backend."""

import json
import sys
from pathlib import Path

import pytest
from engines import BASE_IMAGE, CONTAINERS, IS_HOSTS_LAB, REMOTE, WITH_NODES, eventually

sys.path.append(str(Path(__file__).parents[1] / "roles"))
from groups import MEET

# In the first attempt a worker dies. In the second, the chief ends once it is let.
LIFE = """
import signal, roving
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if rank == 2:
        print("saved", file=open("checkpoint", "w"), flush=True)
        signal.raise_signal(signal.SIGILL)
    time.sleep(600)
with open(roving.run_dir() / "resumed.log", "a") as log:
    print(rank, open("checkpoint").read().strip(), file=log)
roving.log(rank=rank, word=os.environ["WORD"], secret=os.environ["KEY"][::-1])
(roving.run_dir() / "from" / task["type"]).mkdir(parents=True, exist_ok=True)
(roving.run_dir() / "from" / task["type"] / str(rank)).write_bytes(bytes([rank]) * 600_000)
print("at work")
while task["type"] != "worker" and not os.path.exists(os.environ["GO"]):
    time.sleep(0.1)
while task["type"] == "ps":
    time.sleep(600)
"""


def to_spread(backend):
    return ("--nodes", "2") * (backend == "slurm")


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("docker", "ssh", "ray")
def test_a_group_meets_restarts_and_leaves_its_work(backend, user, tmp_path):
    go = f"/tmp/go-{tmp_path.name}" if backend in CONTAINERS else str(tmp_path / "go")
    roles = {"chief": None, "worker": {"replicas": 2}, "ps": {"cpu": 0.2}}
    job = {"name": "life", "command": "python life.py", "restarts": 1, "roles": roles}
    user.write("life.py", MEET + LIFE)
    user.write("job.json", json.dumps(job | {"env": {"WORD": "a $(b) 'c'", "GO": go}}))
    image = ("--image", BASE_IMAGE) * (backend in CONTAINERS)
    options = "--on", backend, "--secret", "KEY", *image, *to_spread(backend)
    attached = user.start("run", "-f", "job.json", *options, KEY="terces")
    before = ""
    while "[chief-0] at work" not in before or "[ps-0] at work" not in before:
        line = attached.stdout.readline()
        assert line, before + attached.stderr.read()
        before += line
    states = {worker["job"]: worker["state"] for worker in user.status("life")["workers"]}
    assert states["chief-0"] == states["ps-0"] == "running"
    user("exec", "life", "--job", "chief-0", "--", "touch", go)
    said = before + attached.stdout.read() + attached.stderr.read()
    assert attached.wait() == 0, said
    assert "worker-1 on " in said
    assert "failed first: it was killed by SIGILL" in said
    assert "Stopping ps-0." in said
    assert "Warning" not in said
    assert backend not in WITH_NODES or ("on node1" in said and "on node2" in said)
    folder = user.folder / "runs" / "life"
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    assert sorted(line.pop("rank") for line in lines) == [0, 1, 2, 3]
    assert lines == [{"word": "a $(b) 'c'", "secret": "secret"}] * 4
    saved = {int(path.name): path.read_bytes() for path in folder.glob("from/*/*")}
    assert saved == {rank: bytes([rank]) * 600_000 for rank in range(4)}
    assert (user.folder / "checkpoint").read_text() == "saved\n"
    resumed = sorted((folder / "resumed.log").read_text().splitlines())
    assert resumed == [f"{rank} saved" for rank in range(4)]
    assert user("logs", "life", "--job", "worker-0").stdout == "at work\n"


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("kubernetes", "ssh", "ray")
def test_a_rings_members_reach_each_other(backend, user):
    source = """
        import os, socket, time, roving
        def greet(ring):
            own, ahead = ring.members[ring.rank], ring.members[ring.rank - 1]
            with socket.create_server((own.ip, own.port)) as server:
                while (sock := socket.socket()).connect_ex((ahead.ip, ahead.port)):
                    time.sleep(0.05)
                server.accept()
            with open("members", "a") as file:
                print(ring.rank, file=file)
            os.write(1, own.ip.encode() + b" ")  # In one piece, since both write at once.
        if __name__ == "__main__":
            roving.Ring(2, roving.meta(memory=4200 if {slurm} else 300)(lambda *_: 0), greet).run()
    """
    user.write("main.py", source.format(slurm=backend == "slurm"))
    image = {"ROVING_IMAGE": BASE_IMAGE} if backend in CONTAINERS else {}
    done = user(python=["main.py"], ROVING_BACKEND=backend, **image)
    assert len(set(done.stdout.split())) == 2
    assert sorted((user.folder / "members").read_text().split()) == ["0", "1"]


@pytest.mark.parametrize("backend", ["slurm" if IS_HOSTS_LAB else "kubernetes"])
@pytest.mark.long
def test_a_group_that_cannot_start_whole_runs_nothing_and_says_why(backend, user):
    """Each node holds one of them."""
    size = "--gpu=2" if IS_HOSTS_LAB else "--memory=14G"
    options = "--on", "local", "--workers-on", backend, size, "--option", "start_timeout=15"
    image = () if IS_HOSTS_LAB else ("--image", BASE_IMAGE)
    done = user("run", *options, *image, "--replicas", "3", "--", "echo", "begun", status=1)
    assert "The group cannot start" in done.stderr
    assert ("Resources" if IS_HOSTS_LAB else "Insufficient memory") in done.stderr
    assert "begun" not in done.stdout


if IS_HOSTS_LAB:

    def test_replicas_in_an_array_have_gpus_of_their_own(user):
        command = "sh", "-c", "echo $SLURMD_NODENAME/$CUDA_VISIBLE_DEVICES/$SLURM_PROCID"
        done = user("run", "--on", "slurm", "--replicas", "4", "--gpu", "1", "--", *command)
        seen = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("[")}
        assert seen == {f"node{node}/{gpu}/" for node in (1, 2) for gpu in (0, 1)}

    @pytest.mark.long
    def test_unlike_roles_all_find_room_in_their_allocation(user):
        user.write("job.yaml", "roles: {chief: {cpu: 7}, worker: {replicas: 3, cpu: 1, gpu: 1}}")
        done = user("run", "--on", "slurm", "--nodes", "2", "-f", "job.yaml", "--", "true")
        assert "4 replicas are running: 2 on node1, 2 on node2." in done.stdout + done.stderr

else:

    def test_a_missing_package_is_laid_to_the_replicas_image(user):
        options = "--on", "docker", "--image", BASE_IMAGE, "--replicas", "1"
        done = user("run", *options, "--", "python", "-c", "import msgspec", status=1)
        assert f"the image {BASE_IMAGE} has none. Name it in requirements.txt" in done.stderr

    MANIFEST = """
        apiVersion: kubeflow.org/v1
        kind: PyTorchJob
        metadata: {{name: mnist}}
        spec:
          pytorchReplicaSpecs:
            Master: &role
              restartPolicy: Never
              template:
                spec:
                  nodeSelector: {{kubernetes.io/hostname: node1}}
                  containers:
                    - name: pytorch
                      image: {image}
                      command: [sh, -c]
                      args: ["echo rank $(RANK) of $WORLD_SIZE on $NODE as `id -u`"]
                      env:
                        - name: NODE
                          valueFrom: {{fieldRef: {{fieldPath: spec.nodeName}}}}
            Worker:
              <<: *role
              replicas: 4
    """

    def test_a_manifest_runs_with_no_registry_and_crowded_pods_are_explained(user):
        user.write("job.yaml", MANIFEST.format(image=BASE_IMAGE))
        done = user("run", "--on", "kubernetes", "-f", "job.yaml", ROVING_REGISTRY="")
        assert "so it runs on this machine, and the group ends if" in done.stderr
        assert "[worker-3] rank 4 of 5 on node1 as 0" in done.stdout
        assert "5 of 5 replicas are on node1" in done.stderr
        assert "Give each role the `cpu`" in done.stderr

    @pytest.mark.long
    def test_eight_pods_are_spread_and_stop_removes_them(user):
        options = "--on", "kubernetes", "--image", BASE_IMAGE, "--name", "wide", "--detach"
        user("run", *options, "--replicas", "8", "--", "sleep", "600")
        said = eventually(lambda: "are running" in (text := user("logs", "wide").stdout) and text)
        assert "8 replicas are running: 4 on node1, 4 on node2." in said
        user("stop", "wide")
