"""The runs in `format-1/` were written by Roving 0.1.0, and must open in every release.

There is one for each layout of a checkpoint: `pgpe` has binned actions, and `appo` has convolutions
and an LSTM. `unscaled`, which test_scaling.py opens, has spaces that a new run would scale.
`taxi` was trained without the action mask that a new run would use.
`sac` came after that release, and has squashed actions and a replay buffer in segments.
Never regenerate them. For a new layout, add a run.
"""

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
from roving.rl._configure import configure
from roving.rl._evaluate import evaluate_run

pytestmark = pytest.mark.usefixtures("compilation_cache")

KEPT = Path(__file__).parent / "format-1"
RUN = KEPT / "es"
TRAINED = "es", "pgpe", "ppo", "appo", "apex", "sac", "taxi"


def record_of(name):
    return json.loads((KEPT / name / "run.json").read_text())


def metrics_of(name):
    return list(map(json.loads, (KEPT / name / "metrics.jsonl").read_text().splitlines()))


def test_its_policy_acts_as_the_specification_says():
    tensors = {k.removeprefix("policy."): v for k, v in load_file(RUN / "best.safetensors").items()}
    observation = np.array([0.6, -0.8, 7.0])
    x = ((observation - tensors["observation_mean"]) * tensors["observation_scale"]).clip(-5, 5)
    x = np.tanh(tensors["layers.0.weight"] @ x + tensors["layers.0.bias"])
    expected = tensors["layers.1.weight"] @ x + tensors["layers.1.bias"]
    assert 0 < abs(expected[0]) < 2
    np.testing.assert_allclose(rl.load_policy(RUN).act(observation), expected, rtol=1e-4)


def test_a_policy_runs_without_gymnasium():
    script = (
        "import sys; sys.modules.update(gymnasium=None, mujoco=None, threadpoolctl=None);"
        "from roving import rl; print(float(rl.load_policy(sys.argv[1]).act([1, 0, 0])[0]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, RUN])
    assert float(printed) == rl.load_policy(RUN).act([1, 0, 0])[0]


@pytest.mark.parametrize("name", TRAINED)
def test_its_policy_earns_what_it_did(name):
    result = record_of(name)["result"]
    saved, returns = evaluate_run(KEPT / name, episodes=result["episodes"])
    assert saved.iteration == result["iteration"]
    assert returns.return_mean == pytest.approx(result["return_mean"], rel=1e-2)


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.slow
def test_it_resumes(name, tmp_path):
    shutil.copytree(KEPT / name, tmp_path, dirs_exist_ok=True)
    record, before = record_of(name), metrics_of(name)
    what, steps = (record["algorithm"], record["environment"]), before[-1]["steps"] + 1
    result = rl.train(*what, workers=1, steps=steps, out=tmp_path, **record["settings"])
    assert result.metrics[:-1] == before
    assert result.metrics[-1]["iteration"] == len(before) + 1
    if "updates" in before[-1]:  # The optimizer goes on too.
        assert result.metrics[-1]["updates"] > before[-1]["updates"] > 0
    if name == "sac":
        assert result.metrics[-1]["replay_size"] == result.metrics[-1]["steps"]


def test_a_policy_that_was_trained_without_its_environments_mask_needs_none():
    assert rl.load_policy(KEPT / "taxi").act(7) in range(6)


@pytest.mark.parametrize("algorithm", ["ars", "ppo"])
def test_a_new_run_from_such_a_policy_has_its_weights_and_the_mask(algorithm, tmp_path):
    old, same = rl.load_policy(KEPT / "taxi"), {"hidden": (), "observation_clip": None}
    settings = {"init_from": str(KEPT / "taxi"), **same}
    built = configure(algorithm, "Taxi-v4", settings, out=tmp_path).build()
    parameters, moments = built.starting_point() if algorithm == "ppo" else built.config.warm_start
    own = parameters[: built.architecture.parameter_count]
    new = rl.Policy(built.architecture, own, *moments.normaliser(0.01))
    mask = [1, 0, 1, 0, 1, 0]
    assert [new.act(n, mask) for n in range(500)] == [old.act(n, mask) for n in range(500)]
    with pytest.raises(UsageError, match="trained with an action mask"):
        new.act(7)


def test_a_search_resumes(tmp_path):
    def bowl(x):
        return -float((x * x).sum())

    shutil.copytree(KEPT / "maximize", tmp_path, dirs_exist_ok=True)
    found = rl.maximize(bowl, [1, 2, 3], workers=1, iterations=3, directions=2, out=tmp_path)
    assert found.metrics[:-1] == metrics_of("maximize")
    assert found.metrics[-1]["fitness"] == pytest.approx(record_of("maximize")["result"]["fitness"])


def test_a_setting_that_is_newer_than_it_cannot_be_changed_unnoticed(tmp_path):
    shutil.copytree(RUN, tmp_path, dirs_exist_ok=True)
    settings = record_of("es")["settings"]
    with pytest.raises(UsageError, match="min_steps was none and is now 9"):
        rl.train("es", "Pendulum-v1", out=tmp_path, min_steps=9, **settings)
