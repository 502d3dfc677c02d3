"""`format-1/` was written by Roving 0.1.0 and must open in every release. Never regenerate it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from roving import rl
from roving._errors import UsageError

RUN = Path(__file__).parent / "format-1"


@pytest.mark.no_workers
def test_its_policy_acts_as_the_specification_says():
    tensors = {k.removeprefix("policy."): v for k, v in load_file(RUN / "best.safetensors").items()}
    observation = np.array([0.6, -0.8, 7.0])
    x = ((observation - tensors["observation_mean"]) * tensors["observation_scale"]).clip(-5, 5)
    x = np.tanh(tensors["layers.0.weight"] @ x + tensors["layers.0.bias"])
    expected = tensors["layers.1.weight"] @ x + tensors["layers.1.bias"]
    assert 0 < abs(expected[0]) < 2
    np.testing.assert_allclose(rl.load_policy(RUN).act(observation), expected, rtol=1e-4)


@pytest.mark.no_workers
def test_a_policy_runs_without_gymnasium():
    script = (
        "import sys; sys.modules.update(gymnasium=None, mujoco=None, threadpoolctl=None);"
        "from roving import rl; print(float(rl.load_policy(sys.argv[1]).act([1, 0, 0])[0]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, RUN])
    assert float(printed) == rl.load_policy(RUN).act([1, 0, 0])[0]


def test_it_resumes(tmp_path):
    shutil.copytree(RUN, tmp_path, dirs_exist_ok=True)
    settings = json.loads((RUN / "run.json").read_text())["settings"]
    before = list(map(json.loads, (RUN / "metrics.jsonl").read_text().splitlines()))
    steps = before[-1]["steps"] + 1
    result = rl.train("es", "Pendulum-v1", workers=1, steps=steps, out=tmp_path, **settings)
    assert result.metrics[:-1] == before
    assert result.metrics[-1]["iteration"] == len(before) + 1


@pytest.mark.no_workers
def test_a_setting_that_is_newer_than_it_cannot_be_changed_unnoticed(tmp_path):
    shutil.copytree(RUN, tmp_path, dirs_exist_ok=True)
    settings = json.loads((RUN / "run.json").read_text())["settings"]
    with pytest.raises(UsageError, match="min_steps was none and is now 9"):
        rl.train("es", "Pendulum-v1", out=tmp_path, min_steps=9, **settings)
