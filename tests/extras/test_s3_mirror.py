"""`--mirror` against a real S3 server, SeaweedFS, which listens on loopback alone."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import s3fs
from commands import program, roving
from safetensors.numpy import load_file
from support import wait_until

from roving._runs import mirror

KEY, SECRET = "roving-test", "not-a-secret"
SETTINGS = "--set=directions=2", "--set=checkpoint_seconds=1e-6", "--set=eval_episodes=1"
TRAIN = "train", "ars", "Pendulum-v1", "--workers=1", "--name=swing", *SETTINGS
STEPS_AN_ITERATION = 800


def listener():
    return socket.create_server(("127.0.0.1", 0))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its port, and a client of it."""
    folder = tmp_path_factory.mktemp("seaweedfs")
    user = {"name": "t", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [{**user, "actions": ["Admin"]}]}))
    parts = [f"{p}.port{g}" for p in ("s3", "filer", "volume", "master") for g in ("", ".grpc")]
    with contextlib.ExitStack() as stack:
        ports = {part: stack.enter_context(listener()).getsockname()[1] for part in parts}
    command = [
        *(program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=16"),
        *("-volume.max=200", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
        *("-s3", "-s3.ip.bind=127.0.0.1", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        "-s3.localSocket=s3.sock",
        *(f"-{part}={port}" for part, port in ports.items()),
    ]
    log = folder / "log"
    with (
        pytest.MonkeyPatch.context() as patch,
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as weed,
    ):
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        for name, value in {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)

        def is_listening():
            assert weed.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        try:
            wait_until(is_listening, "SeaweedFS to listen")
            client = s3fs.S3FileSystem(
                key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
            )
            client.mkdir("bucket")
            client.pipe_file("bucket/ready", b"yes")
            yield ports["s3.port"], client
        finally:
            weed.kill()


class Store:
    def __init__(self, client, prefix):
        self.client, self.root, self.url = client, f"bucket/{prefix}", f"s3://bucket/{prefix}"

    def files(self, run="swing"):
        root = f"{self.root}/{run}/"
        return {p.removeprefix(root): self.client.cat_file(p) for p in self.client.find(root)}

    def checkpoints(self):
        return sorted(name for name in self.files() if name.startswith("checkpoints/"))

    def others(self):
        names = {path.rpartition("/")[2] for path in self.client.glob(f"{self.root}/swing.*")}
        return sorted(names)


@pytest.fixture
def store(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Store(server[1], tmp_path.name)


def train(iterations, *options, **variables):
    done = roving(*TRAIN, f"--steps={iterations * STEPS_AN_ITERATION}", *options, **variables)
    return done.stdout + done.stderr


def local_checkpoints():
    return sorted(f"checkpoints/{name}" for name in os.listdir("runs/swing/checkpoints"))


def tensors(folder):
    newest = max(Path(folder, "checkpoints").iterdir())
    return {name: tensor.tobytes() for name, tensor in load_file(newest).items()}


def test_a_run_restored_from_its_mirror_ends_as_an_unbroken_one(store):
    train(2, "--mirror", store.url)
    train(6, "--mirror", store.url)
    assert store.checkpoints() == local_checkpoints(), "the first attempt's are pruned too"
    for name in ("metrics.jsonl", "run.json", "best.safetensors", local_checkpoints()[-1]):
        assert store.files()[name] == Path("runs/swing", name).read_bytes()

    shutil.rmtree("runs")
    store.client.get(f"{store.root}/swing/", "runs/swing/", recursive=True)
    assert "Resuming from iteration 6" in train(10, "--mirror", store.url)
    train(10, "--out=unbroken")
    assert tensors("runs/swing") == tensors("unbroken")
    assert store.checkpoints() == local_checkpoints()
    assert store.others() == []


def test_starting_again_without_restoring_loses_nothing(store):
    train(4, "--mirror", store.url)
    first = store.files()
    shutil.rmtree("runs")
    said = train(1, "--mirror", store.url)
    (aside,) = store.others()
    assert f"or a longer one: see {store.root}/{aside}." in said
    assert store.files(aside) == first
    assert store.checkpoints() == local_checkpoints()


def test_a_refused_key_is_reported_and_training_is_not_harmed(store):
    said = train(1, "--mirror", store.url, AWS_SECRET_ACCESS_KEY="wrong")
    assert "The run has ended, and its mirror is not up to date: " in said
    assert "Evaluation return" in said
    assert store.files() == {}
    train(1, "--mirror", store.url)
    assert store.checkpoints() == local_checkpoints()


def test_without_s3fs_nothing_starts(store):
    said = train(1, "--mirror", store.url, without="s3fs", status=1)
    assert said.splitlines() == [
        "s3fs is not installed. It comes with Roving's s3 extra: "
        "run `pip install '.[s3]'` in Roving's source folder. If you installed from a wheel or a "
        "git URL, repeat that command with [s3] after the wheel or the name."
    ]
    assert not Path("runs").exists()


def test_an_outage_is_reported_once_and_made_good(store, tmp_path):
    """These are the passes that a job runner makes 30 s apart."""
    folder = tmp_path / "runs/swing"
    train(1)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"state": "running"}))

    def one_pass(**variables):
        variables |= {"ROVING_RUN_DIR": str(folder), "ROVING_WORK_DIR": str(tmp_path)}
        command = [sys.executable, "-m", mirror.__name__, f"{store.url}/swing"]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        return done.stderr

    assert one_pass() == ""
    before = store.files()
    for name in ("snapshots/snapshot_iter00002.h5", "logs/table.log"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / local_checkpoints()[0]).unlink()
    with socket.socket() as closed:  # Bound, so that the port is ours, and refusing.
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        down = {"AWS_ENDPOINT_URL": nowhere, "FSSPEC_S3_ENDPOINT_URL": nowhere}
        assert one_pass(**down).startswith("Could not mirror the run, which goes on: ")
        assert one_pass(**down) == ""
    assert store.files() == before
    assert one_pass() == "The mirror is up to date again.\n"
    assert store.checkpoints() == local_checkpoints()
    assert store.files()["logs/table.log"] == b"logs/table.log"
    assert "snapshots/snapshot_iter00002.h5" in store.files()
