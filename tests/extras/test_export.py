"""`roving export`, judged by onnxruntime against `Policy.act`."""

import os

import gymnasium
import numpy as np
import onnxruntime
import pytest
from commands import result, roving
from gymnasium import spaces
from msgspec.structs import replace

from roving import RovingError, rl
from roving._runs import checkpoints
from roving.rl._envs.environment import actions_of, observations_of
from roving.rl._policy import masks
from roving.rl._policy.layers import Architecture, Convolution
from roving.rl._policy.spaces import BinnedActions, SquashedActions, scaled, shifted
from roving.rl._policy.team import Team
from roving.rl._policy_files import SavedPolicy
from roving.rl._settings import EnvSpec
from roving.rl._viz import export
from roving.rl._viz.export import to_onnx

BOX = spaces.Box(-9, 9, (2, 3))
CHOICES = spaces.MultiDiscrete([[2, 3], [4, 2]], np.int32, start=[[0, -1], [5, 0]])
NESTED = spaces.Dict(
    {"arm": spaces.Tuple([BOX, spaces.Discrete(3)]), "arm.0": CHOICES, "on": spaces.MultiBinary(2)}
)


def random_policy(observations, actions, bins=None, squashed=False, mask=None, **settings):
    actions = scaled(actions_of("test", actions))
    actions = SquashedActions(actions) if squashed else actions
    usual = {"hidden": (8, 8), "activation": "tanh", "bias": True, "observation_clip": 1.5}
    architecture = Architecture(
        observations=masks.masked(observations_of("test", observations), actions, mask),
        actions=BinnedActions(actions, bins) if bins else actions,
        **usual | settings,
    )
    rng, size = np.random.default_rng(0), architecture.observations.size
    numbers = rng.normal(0, 0.6, architecture.parameter_count), *rng.uniform(0.2, 1, (2, size))
    return rl.Policy(architecture, *(part.astype(np.float32) for part in numbers))


def inputs(observation):
    if not isinstance(observation, dict):
        return {"observation": observation}
    (box, choice), choices, on = observation.values()
    names = "observation.arm.0", "observation.arm.1", "observation.arm.0_", "observation.on"
    return dict(zip(names, (box, choice, choices, on), strict=True))


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        *((BOX, BOX, {"activation": name}) for name in ("tanh", "relu", "lrelu", "elu")),
        (BOX, spaces.Box(-np.inf, 0.5, (2,), np.float64), {"hidden": (), "bias": False}),
        (BOX, spaces.Box(-1, 2, (3,), np.int16), {"observation_clip": None}),
        (spaces.Box(-9, 9, ()), spaces.Box(-9, 9, ()), {}),
        (BOX, spaces.Box(-1, 3, (2, 2)), {"bins": (-1.0, 0.3, 1.0)}),
        (spaces.Discrete(9, start=-2), spaces.Discrete(4, start=7), {"hidden": ()}),
        (BOX, spaces.Box(np.float32([15, -1, 0]), np.float32([30, 1, np.inf])), {}),
        (CHOICES, spaces.MultiBinary([2, 3]), {}),
        (NESTED, CHOICES, {}),
        (BOX, spaces.Box(np.float32([15, -1]), np.float32([30, 1])), {"squashed": True}),
    ],
)
def test_the_model_acts_as_the_policy_does(observations, actions, settings):
    policy = random_policy(observations, actions, **settings)
    export.check(model := to_onnx(policy, {}), policy)

    session = onnxruntime.InferenceSession(model)
    observations.seed(0)
    batch = [observations.sample() for _ in range(50)]
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    feed = {
        port.name: np.array([inputs(each)[port.name] for each in batch], types[port.type])
        for port in session.get_inputs()
    }
    (actual,) = session.run(["action"], feed)
    expected = np.array([policy.act(each) for each in batch])
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("actions", "mask", "only"),
    [
        (spaces.Discrete(3, start=7), [0, 1, 0], 8),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 0], [1, 0]),
        (spaces.MultiBinary(2), [0, 1, 1, 0], [1, 0]),
    ],
)
@pytest.mark.parametrize("source", ["observation", "info"])
def test_the_model_takes_a_mask(actions, mask, only, source):
    part = {"action_mask": spaces.MultiBinary(len(mask))} if source == "observation" else {}
    policy = random_policy(spaces.Dict(x=BOX, **part), actions, mask=source)
    export.check(model := to_onnx(policy, {}), policy)
    batch = np.random.default_rng(0).normal(size=(50, 2, 3)).astype(np.float32)
    feed = {"observation.x": batch, "action_mask": np.bool_([mask] * 50)}
    assert onnxruntime.InferenceSession(model).run(None, feed)[0].tolist() == [only] * 50


def test_each_image_in_a_dict_goes_through_its_convolutions():
    first, last = (spaces.Box(0, 255, shape, np.uint8) for shape in [(2, 9, 9), (4, 4, 3)])
    observations = spaces.Dict(a=first, b=spaces.Discrete(3), c=last, d=BOX)
    policy = random_policy(observations, BOX, convolutions=(Convolution(2, 5, 2),), lstm=3)
    assert len(policy.architecture.images) == 2
    export.check(to_onnx(policy, {}), policy)


@pytest.mark.parametrize("actions", [BOX, spaces.Discrete(4)])
def test_the_check_notices_a_model_without_the_clipping(actions):
    wrong = to_onnx(random_policy(BOX, actions, observation_clip=None), {})
    with pytest.raises(RovingError, match="acts unlike the policy"):
        export.check(wrong, random_policy(BOX, actions))


@pytest.mark.parametrize(("low", "high"), [(0, 1e-6), (1e9, 1e9 + 1)])
def test_the_check_is_as_strict_in_a_narrow_or_a_distant_box(low, high):
    actions = spaces.Box(low, high, (2,), np.float64)
    policy = random_policy(BOX, actions)
    export.check(to_onnx(policy, {}), policy)
    with pytest.raises(RovingError, match="acts unlike the policy"):
        export.check(to_onnx(random_policy(BOX, actions, observation_clip=None), {}), policy)


def test_observations_far_from_zero_are_taken_as_float64():
    near = random_policy(spaces.Box(-9, 9, (2,)), BOX)
    space = shifted(near.architecture.observations, origin := np.array([1.7e9, 0]))
    architecture = replace(near.architecture, observations=space)
    far = rl.Policy(architecture, near.parameters, near.observation_mean, near.observation_scale)
    export.check(model := to_onnx(far, {}), far)
    offsets = np.array([[0.0, 1], [0.5, 1], [2, -1]])
    (actions,) = onnxruntime.InferenceSession(model).run(None, {"observation": origin + offsets})
    np.testing.assert_allclose(actions, [near.act(each) for each in offsets], atol=1e-4)


def test_an_exported_policy_balances_the_pole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rl.train("ars", "CartPole-v1", workers=1, until=500, name="pole", eval_episodes=3)
    assert "onnx extra" in roving("export", "pole", without="onnxruntime", status=1).stderr
    for flag in ("--to", "--out"):
        assert "ends in .onnx" in roving("export", "pole", flag, "pole.txt", status=2).stderr
    said = result("export", "pole")
    assert said["inputs"] == [{"name": "observation", "dtype": "float32", "shape": [4]}]
    assert sorted(os.listdir()) == [said["path"], "runs"]

    session, env = onnxruntime.InferenceSession(said["path"]), gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(300):
        (actions,) = session.run(None, {"observation": observation[None]})
        observation, _, fell, _, _ = env.step(actions[0])
        assert not fell


@pytest.mark.parametrize("shape", [(7, 8, 2), (2, 7, 8)])
def test_convolutions_and_memory_act_as_the_policy_does_over_an_episode(shape):
    architecture = Architecture(
        observations=observations_of("test", spaces.Box(0, 1, shape)),
        actions=actions_of("test", BOX),
        hidden=(5,),
        activation="lrelu",
        observation_clip=None,
        convolutions=(Convolution(3, 3, 2), Convolution(4, 2, 1)),
        lstm=4,
    )
    rng, ones = np.random.default_rng(0), np.ones(architecture.observations.size, np.float32)
    parameters = rng.normal(0, 0.3, architecture.parameter_count).astype(np.float32)
    policy = rl.Policy(architecture, parameters, ones / 2, ones)
    export.check(model := to_onnx(policy, {}), policy)
    session, memory = onnxruntime.InferenceSession(model), np.zeros((1, 8), np.float32)
    policy.reset()
    for seen in rng.random((5, 1, *shape), np.float32):
        action, memory = session.run(None, {"observation": seen, "memory": memory})
        assert action[0] == pytest.approx(policy.act(seen[0]), abs=1e-5)


def test_one_of_several_policies_is_exported_by_its_name(tmp_path):
    members = {
        "hunter": random_policy(spaces.Box(-1, 1, (3,)), spaces.Discrete(2)),
        "prey": random_policy(spaces.Box(-1, 1, (5,)), spaces.Discrete(4)),
    }
    team = Team(members, {"adversary_0": "hunter", "agent_0": "prey"}, list(members))
    rules = EnvSpec(environment="tag", from_function=True, episode_steps=9, rebuild_env=False)
    path = tmp_path / "best.safetensors"
    path.write_bytes(checkpoints.encode(SavedPolicy(team, rules, 1).to_checkpoint()))

    with pytest.raises(RovingError, match="several policies: hunter, prey"):
        export.write_model(str(path), str(tmp_path / "both.onnx"))
    written = export.write_model(f"{path}#prey", str(tmp_path / "prey.onnx"))
    assert [port.shape for port in written.inputs] == [(5,)]
