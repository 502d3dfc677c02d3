"""The examples of roles, on this machine. tests/clusters runs them over two nodes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import roving

pytestmark = pytest.mark.timeout(600)
EXAMPLES = Path(__file__).parents[2] / "examples/roles"
TENSORFLOW = os.path.join(sys.prefix, "tensorflow")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def python(*words, **variables):
    done = subprocess.run(
        [sys.executable, *words], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def replicate(name, count, *command, gpu=0):
    options = "--name", name, "--replicas", str(count), "--gpu", str(gpu)
    return python("-m", "roving", "run", *options, "--", *command)


def test_ddp_gives_the_weights_of_a_single_process_also_under_torchrun():
    python("torch_ddp.py", ROVING_RUN_DIR="runs/alone")
    expected = torch.load("runs/alone/weights.pt")
    for name, launcher, gpu, ranks in (("plain", "python", 0, 2), ("launched", "torchrun", 2, 4)):
        output = replicate(name, 2, launcher, "torch_ddp.py", gpu=gpu)
        assert f"[worker-1] Rank {ranks - 1} of {ranks} ends" in output
        torch.testing.assert_close(torch.load(f"runs/{name}/weights.pt"), expected)
        losses = [row["loss"] for row in roving.Run(name).metrics()]
        assert (len(losses), losses[-1] < losses[0] / 5) == (100, True)


def test_jax_sums_over_processes_though_it_seems_to_be_in_a_pod(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    lines = replicate("sum", 3, "python", "jax_sum.py").splitlines()
    assert {f"[worker-{n}] Process {n} of 3 has the sum 6." for n in range(3)} <= set(lines)
    assert roving.Run("sum").metrics() == [{"total": 6}]


def test_a_ring_reduces_with_pytorch():
    output = python("ring.py")
    assert [f"Rank {n} of 3 has the sum 6." in output for n in range(3)] == [True] * 3


@pytest.mark.parametrize(
    ("manifest", "line"),
    [
        ("pytorchjob.yaml", "[worker-1] Rank 2 of 3 ends"),
        pytest.param("trainjob.yaml", "[node-1] Rank 1 of 2 ends", marks=pytest.mark.long),
        (
            "tfjob.yaml",
            "[chief-0] Weights on /job:ps/replica:0/task:0/device:CPU:0: 2.00 -3.00 0.50",
        ),
    ],
    ids=["PyTorchJob", "TrainJob", "TFJob"],
)
def test_kubeflows_manifests_run_as_they_are(manifest, line, tmp_path):
    shutil.copytree(EXAMPLES.parent, tmp_path / "examples")
    lent = {"PYTHONPATH": TENSORFLOW} if manifest == "tfjob.yaml" else {}
    assert line in python("-m", "roving", "run", "-f", f"examples/kubeflow/{manifest}", **lent)
