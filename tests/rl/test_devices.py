"""Several GPUs, for which JAX's simulated devices stand in."""

import subprocess
import sys
from pathlib import Path

import pytest

from roving import RovingError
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


def test_a_learner_with_fewer_devices_than_it_was_given_fails(monkeypatch):
    monkeypatch.setenv("ROVING_DRIVERS_GPUS", "0.5")
    assert len(devices()) == 1
    monkeypatch.setenv("ROVING_DRIVERS_GPUS", "64")
    with pytest.raises(RovingError, match="given 64 GPUs, but JAX finds only"):
        devices()
