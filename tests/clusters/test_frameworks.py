"""The examples of roles, with the real PyTorch, JAX and TensorFlow, over two nodes."""

import json
import re
import shutil
from pathlib import Path

import engines
import pytest

import roving

pytestmark = pytest.mark.lab
EXAMPLES = Path(__file__).parents[2] / "examples/roles"
BACKEND = "slurm" if engines.IS_HOSTS_LAB else "kubernetes"
TRUTH = "2.00 -3.00 0.50"


@pytest.fixture
def run(user):
    shutil.copytree(EXAMPLES, user.folder, dirs_exist_ok=True)

    def on_two_nodes(name, lent, *words, on=BACKEND):
        options = [f"--{key}={value}" for key, value in lent.items()]
        options += ["--nodes", "2"] * (on == "slurm")
        done = user("run", "--on", on, "--name", name, *options, *words)
        said = done.stdout + done.stderr
        (places,) = re.findall(r"replicas are running: (.*)", said)
        assert set(re.findall(r"on (node\d)", places)) == {"node1", "node2"}
        return said.splitlines(), roving.Run(name).metrics()

    return on_two_nodes


@pytest.mark.parametrize("backend", [BACKEND])
@pytest.mark.long
def test_pytorchs_ddp_gives_the_weights_of_a_single_process(backend, run, user):
    import torch

    alone = user.start(python=["torch_ddp.py"], ROVING_RUN_DIR="runs/alone")
    words = "--replicas", "2", "python", "torch_ddp.py"
    lines, metrics = run("ddp", engines.to_lend(backend), *words)
    assert any(line.startswith("[worker-1] Rank 1 of 2 ends") for line in lines)
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 5
    assert alone.wait(120) == 0, alone.stderr.read()
    weights = (torch.load(user.folder / "runs" / name / "weights.pt") for name in ("ddp", "alone"))
    torch.testing.assert_close(*weights)


@pytest.mark.long
def test_torchrun_meets_by_an_elastic_policy(run, user):
    container = {"name": "pytorch", "image": "any"}
    container["command"] = ["python3", "-m", "torch.distributed.run", "torch_ddp.py"]
    specs = {"Worker": {"replicas": 2, "template": {"spec": {"containers": [container]}}}}
    spec = {"elasticPolicy": {"minReplicas": 2, "maxReplicas": 2}, "pytorchReplicaSpecs": specs}
    head = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "elastic"}}
    user.write("job.json", json.dumps(head | {"spec": spec}))
    on = "ssh" if engines.IS_HOSTS_LAB else BACKEND  # Slurm would pull the manifest's image.
    lines, _ = run("elastic", engines.to_lend(on), "--ship", "-f", "job.json", on=on)
    assert sum(bool(re.search(r"Rank \d of 2 ends", line)) for line in lines) == 2


@pytest.mark.long
def test_jax_takes_its_ranks_from_the_group_and_not_from_the_engine(run):
    lines, metrics = run("sum", engines.to_lend(BACKEND), "--replicas", "2", "python", "jax_sum.py")
    assert "[worker-1] Process 1 of 2 has the sum 3." in lines
    assert metrics == [{"total": 3}]


@pytest.mark.long
def test_tensorflow_trains_with_mirrored_workers(run):
    words = "--replicas", "2", "python", "tf_mirrored.py"
    lines, metrics = run("mirrored", engines.to_lend(BACKEND, "tensorflow"), *words)
    assert {f"[worker-{n}] Weights: {TRUTH}" for n in (0, 1)} <= set(lines)
    assert [(row["step"], row["replicas"]) for row in metrics] == [(n, 2) for n in range(1, 51)]
    assert metrics[-1]["loss"] < 1e-4 < 1 < metrics[0]["loss"]


@pytest.mark.long
def test_tensorflow_trains_with_a_chief_workers_and_a_parameter_server(run):
    lines, metrics = run(
        "ps", engines.to_lend(BACKEND, "tensorflow"), "-f", "parameter_server.yaml"
    )
    assert f"[chief-0] Weights on /job:ps/replica:0/task:0/device:CPU:0: {TRUTH}" in lines
    assert metrics[-1]["loss"] < 1e-4 < 1 < metrics[0]["loss"]
