"""Several GPUs, for which JAX's simulated devices stand in."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from roving import RovingError, rl
from roving.rl._algorithms.jax_model import devices

pytestmark = pytest.mark.pure


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(["ppo"], marks=pytest.mark.slow),
        pytest.param(
            ["fused", "lstm", "cnn", "impala", "appo", "dqn", "apex", "sac"], marks=pytest.mark.long
        ),
    ],
)
def test_four_devices_share_the_batch_and_learn_what_one_does(cases):
    command = [sys.executable, Path(__file__).with_name("on_devices.py"), *cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{case} agrees" for case in cases], done.stderr


def test_a_learner_with_fewer_gpus_than_it_was_given_fails(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(platform="gpu")] * 2)
    monkeypatch.setenv("ROVING_DRIVER_SIZE", "0 0.5")
    assert len(devices()) == 1
    monkeypatch.setenv("ROVING_DRIVER_SIZE", "8 3")
    with pytest.raises(RovingError, match="given 3 GPUs, but JAX finds only 2"):
        devices()


def test_a_script_that_was_given_a_gpu_trains_on_the_cpu_only_if_it_says_so(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(platform="cpu")])
    monkeypatch.setenv("ROVING_DRIVER_SIZE", "0 1")
    with pytest.raises(RovingError, match="given a GPU, but JAX finds only the CPU"):
        rl.train("ppo", "CartPole-v1", out=tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert len(devices()) == 1
