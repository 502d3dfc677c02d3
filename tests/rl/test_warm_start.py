"""`init_from`, from snapshots laid out as the ES starter writes them and from Roving's own runs."""

import pickle
import sys
from itertools import pairwise
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from msgspec.structs import replace

from roving._errors import MissingExtra, UsageError
from roving._runs import checkpoints
from roving._runs.record import Record
from roving.rl._algorithms.warm_start import grow_mlp
from roving.rl._configure import configure
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import BinnedActions, BoxActions, BoxObservations
from roving.rl._policy_files import SavedPolicy, load_policy
from roving.rl._settings import EnvSpec

pytestmark = pytest.mark.pure


def shaped(observations, *hidden, actions=2, activation="tanh", bias=True):
    return Architecture(
        observations=BoxObservations((observations,)),
        actions=BoxActions((actions,), "float32", (-99.0,) * actions, (99.0,) * actions),
        hidden=hidden,
        activation=activation,
        bias=bias,
        observation_clip=5.0,
    )


def variables(*widths):
    rng = np.random.default_rng(0)
    arrays = {"ob_mean": rng.normal(size=widths[0]), "ob_std": rng.uniform(0.5, 2, widths[0])}
    names = [*(f"l{index}" for index in range(len(widths) - 2)), "out"]
    for name, shape in zip(names, pairwise(widths), strict=True):
        arrays[f"{name}/w"] = rng.normal(size=shape) / shape[0] ** 0.5
        arrays[f"{name}/b"] = rng.normal(size=shape[1])
    return arrays


def snapshot(folder, arrays, pickled=b"unpickling this would fail"):
    with h5py.File(path := folder / "snapshot.h5", "w") as file:
        for name, array in arrays.items():
            file[f"MujocoPolicy/{name}:0"] = np.float32(array)
        file.attrs["args_and_kwargs"] = np.void(pickled)
    return str(path)


def starters_action(arrays, observation):
    x = np.clip((observation - arrays["ob_mean"]) / arrays["ob_std"], -5, 5)
    for index in range(len(arrays) // 2 - 2):
        x = np.tanh(x @ arrays[f"l{index}/w"] + arrays[f"l{index}/b"])
    return x @ arrays["out/w"] + arrays["out/b"]


def started(path, architecture):
    initial = np.full(architecture.parameter_count, 7, np.float32)
    parameters, moments = grow_mlp(path, architecture, initial)
    assert (initial == 7).all()
    assert moments.samples == 100_000
    return Policy(architecture, parameters, *moments.normaliser(0.1))


def test_a_snapshot_acts_as_it_did_in_the_starter(tmp_path):
    arrays, observation = variables(3, 4, 4, 2), np.array([0.3, -40, 1])
    policy = started(snapshot(tmp_path, arrays), shaped(3, 4, 4))
    assert policy.act(observation) == pytest.approx(starters_action(arrays, observation), abs=1e-5)


def test_a_smaller_snapshot_fills_a_corner(tmp_path, caplog):
    arrays, architecture = variables(3, 4, 2), shaped(5, 6)
    policy = started(snapshot(tmp_path, arrays), architecture)
    weight, bias = architecture.layers(policy.parameters)[0]
    assert weight[:4, :3] == pytest.approx(arrays["l0/w"].T)
    assert bias == pytest.approx([*arrays["l0/b"], 7, 7])
    assert (weight == 7).sum() == 5 * 6 - 3 * 4
    assert "3x4x2" in caplog.text


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("task", "arguments"), [("Humanoid", {}), ("Ant", {"use_contact_forces": True})]
)
def test_observations_from_before_v5_are_converted(task, arguments, tmp_path):
    # v4 still has the first version's layout.
    old, new = gymnasium.make(f"{task}-v4", **arguments), gymnasium.make(f"{task}-v5")
    old.reset(seed=0), new.reset(seed=0), old.action_space.seed(0)
    actions = [old.action_space.sample() for _ in range(30)]
    before, now = (np.array([env.step(action)[0] for action in actions]) for env in (old, new))
    arrays = variables(before.shape[1], 8, 2)
    arrays |= {"ob_mean": before.mean(axis=0), "ob_std": np.maximum(before.std(axis=0), 0.1)}
    policy = started(snapshot(tmp_path, arrays), shaped(now.shape[1], 8))
    assert before.shape[1] > now.shape[1]
    assert policy.act(now[-1]) == pytest.approx(starters_action(arrays, before[-1]), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        (shaped(2, 4), {}, "is 3x4x2 .* is 2x4x2. Use the environment"),
        (shaped(3, 4, actions=1), {}, "action_bins"),
        (shaped(3, 2), {}, "Set hidden=4"),
        (shaped(3, 4, 4), {}, "Set hidden=4"),
        (shaped(3, 4, bias=False), {}, "Set bias=true"),
        (shaped(3, 4), {"out/b": None}, "has no MujocoPolicy/out/b:0"),
        (shaped(3, 4), {"out/w": np.ones((2, 4))}, r"out/w:0, \(2, 4\)"),
        (shaped(3, 4), {"lstm/state": np.ones(2)}, "holds MujocoPolicy/lstm/state:0"),
        (shaped(3, 4), {"ob_std": np.full(3, np.nan)}, "NaN"),
    ],
)
def test_a_snapshot_that_does_not_fit_is_refused(architecture, changes, message, tmp_path):
    arrays = {k: v for k, v in (variables(3, 4, 2) | changes).items() if v is not None}
    with pytest.raises(UsageError, match=message):
        started(snapshot(tmp_path, arrays), architecture)


def test_a_snapshot_that_cannot_be_read_is_one_message(tmp_path, monkeypatch):
    path = tmp_path / "snapshot.h5"
    with pytest.raises(UsageError, match=r"snapshot\.h5: No such file or directory\."):
        started(str(path), shaped(3))
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UsageError, match="signature not found"):
        started(str(path), shaped(3))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(MissingExtra, match="hdf5 extra"):
        started(str(path), shaped(3))


class Exits:
    def __reduce__(self):
        return sys.exit, ()


def test_a_snapshots_activation_and_bins_are_checked_without_unpickling(tmp_path):
    arguments = {"ac_bins": "uniform:2", "hidden_dims": [4], "nonlin_type": "relu"}
    path = snapshot(tmp_path, variables(3, 4, 4), pickle.dumps(((Exits(),), arguments), -1))
    with pytest.raises(UsageError, match="Set activation=relu"):
        started(path, shaped(3, 4, actions=4))
    with pytest.raises(UsageError, match=r"Set action_bins=-1\.0,1\.0"):
        started(path, shaped(3, 4, actions=4, activation="relu"))
    bins = BinnedActions(shaped(3).actions, (-1, 1))
    policy = started(path, replace(shaped(3, 4, activation="relu"), actions=bins))
    assert set(policy.act(np.zeros(3))) <= {-99, 99}


def test_a_checkpoint_acts_as_it_did(tmp_path):
    policy = started(snapshot(tmp_path, variables(3, 4, 2)), shaped(3, 4))
    env_spec = EnvSpec(
        environment="Any-v0", from_function=False, episode_steps=1, rebuild_env=False
    )
    path = tmp_path / "policy.safetensors"
    path.write_bytes(checkpoints.encode(SavedPolicy(policy, env_spec, 1).to_checkpoint()))
    observation = np.array([0.3, -2, 1])
    assert started(str(path), shaped(3, 4)).act(observation) == pytest.approx(
        policy.act(observation), abs=1e-5
    )
    with pytest.raises(UsageError, match="Set activation=tanh"):
        started(str(path), shaped(3, 4, activation="relu"))
    binned = replace(shaped(3, 4), actions=BinnedActions(shaped(3).actions, (-1, 1)))
    with pytest.raises(UsageError, match="Set action_bins=none"):
        started(str(path), binned)


def test_another_way_of_normalising_is_pointed_out(tmp_path, caplog):
    start = str(Path(__file__).with_name("format-1") / "es")
    saved = load_policy(start).architecture
    settings = {"init_from": start, "hidden": saved.hidden}
    configure("es", "Pendulum-v1", settings, out=tmp_path)
    assert not caplog.text
    changes = {"observation_min_std": 9, "observation_clip": None}
    configure("es", "Pendulum-v1", settings | changes, out=tmp_path)
    assert "set observation_clip=5.0" in caplog.text
    assert "set observation_min_std=0." in caplog.text


def test_a_run_resumes_from_wherever_its_first_policy_is_now():
    here, there = (
        Record(name="a", command=[], code_hash="", packages={}, settings={"init_from": path})
        for path in ("start.h5", "experiments/start.h5")
    )
    assert here.identity() == there.identity()
