"""What is refused before any worker starts, and how settings are read."""

import json
import re
import subprocess
import sys
from collections import UserDict, UserList
from pathlib import Path
from types import MappingProxyType

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import ClipAction
from toy_envs import Follow, WithSpaces

from roving import RovingError, rl
from roving._errors import UsageError
from roving._runs.submission import Submission
from roving.rl._algorithms import load
from roving.rl._configure import configure
from roving.rl._experiments import from_file
from roving.rl._settings import Budget

pytestmark = pytest.mark.pure

EVOLUTION = "ars", "es", "pgpe"

BOX = spaces.Box(-1, 1, (1,))


def test_the_public_names():
    assert all(callable(getattr(rl, name)) for name in rl.__all__)
    assert all(path.name.startswith("_") for path in Path(rl.__file__).parent.glob("*.py"))


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("hidden", "256,256", (256, 256)),
        ("hidden", "[8, 4]", (8, 4)),
        ("hidden", "none", ()),
        ("hidden", "", ()),
        ("hidden", 16, (16,)),
        ("hidden", np.array([3, 2]), (3, 2)),
        ("directions", "1e3", 1000),
        ("directions", 1e3, 1000),
        ("directions", np.int64(7), 7),
        ("step_size", "1", 1.0),
        ("step_size", "3e-2", 0.03),
        ("normalize", "False", False),
        ("observation_clip", "none", None),
        ("observation_clip", "2.5", 2.5),
        ("action_bins", "-1, 0.5,1", (-1.0, 0.5, 1.0)),
        ("wrappers", "ClipAction", ("ClipAction",)),
        ("wrappers", '[{"ClipReward": {"max_reward": 1}}]', ({"ClipReward": {"max_reward": 1}},)),
        ("wrappers", [ClipAction], ("gymnasium.wrappers.transform_action:ClipAction",)),
    ],
)
def test_values_are_read_as_people_write_them(key, given, expected):
    value = getattr(configure("es", Follow, {key: given}).settings, key)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "arz"}, "Unknown algorithm 'arz'. Did you mean 'ars'?"),
        ({"algorithm": "muzero"}, "Choose from: apex, appo, ars,"),
        ({"env": "HalfCheeta-v5"}, "Did you mean 'HalfCheetah-v5'?"),
        ({"env": "cartpole-v1"}, "Did you mean 'CartPole-v1'?"),
        ({"env": "Hopper-v9"}, "Did you mean 'Hopper-v5'?"),
        ({"env": "Hopper-v3"}, "Did you mean 'Hopper-v5'?"),
        ({"env": "what is this?"}, "Unknown environment 'what is this?'"),
        ({"env": "absent_module:Walk-v0"}, "No module named 'absent_module'"),
        ({"env": lambda: WithSpaces(spaces.Tuple([spaces.Text(3)]), BOX)}, "observations in Text("),
        ({"env": lambda: WithSpaces(BOX, spaces.Dict(a=BOX))}, "has actions in Dict("),
        ({"env": lambda: WithSpaces(spaces.Dict(), BOX)}, "has no observations"),
        ({"env": Follow()}, "Pass an id, or a function"),
        ({"env": lambda: None}, "gave a NoneType"),
        ({"stepsize": 1}, "Unknown ars setting 'stepsize'. Did you mean 'step_size'?"),
        ({"worker": 1}, "Did you mean 'workers'?"),
        ({"algorithm": "es", "best_directions": 1}, "Unknown es setting 'best_directions'"),
        ({"optimizer": "adamw"}, "Unknown optimizer 'adamw'. Did you mean 'adam'?"),
        ({"step_size": -1}, "step_size cannot be -1. Give a finite number above 0."),
        ({"noise_std": "inf"}, "noise_std cannot be 'inf'"),
        ({"until": float("nan")}, "until cannot be nan"),
        ({"momentum": 1}, "of at least 0 and below 1."),
        ({"directions": 2.5}, "Give a whole number of at least 1 and at most 1,000,000."),
        ({"directions": 1e12}, "at most 1,000,000"),
        ({"directions": True}, "directions cannot be True"),
        ({"directions": 2, "best_directions": 3}, "there are only 2 directions"),
        ({"hidden": "64,0"}, "Give sizes such as 64,64, or none."),
        ({"hidden": "1e7,1e7"}, "Give smaller sizes for hidden."),
        ({"bias": "maybe"}, "Give true or false."),
        ({"workers": 0}, "workers cannot be 0"),
        ({"seed": -1}, "seed cannot be -1"),
        ({"steps": "many"}, "steps cannot be 'many'"),
        ({"name": "../up"}, "as in 'up'"),
        ({"name": 3}, "as in '3'"),
        ({"out": 3}, "out cannot be 3. Give a path."),
        ({"out": ""}, "out cannot be ''. Give a path."),
        ({"fresh": "never"}, "fresh cannot be 'never'. Give true or false."),
        ({"algorithm": ["ars"]}, "Did you mean 'ars'?"),
        ({"env": lambda: WithSpaces(spaces.Box(0, 1, (0,)), BOX)}, "has no observations"),
        ({"env": lambda: WithSpaces(BOX, spaces.Box(0, 1, (0,)))}, "has no actions"),
        ({"env": "Pendulum-v1", "env_args": {"gee": 1}}, "with these env_args: TypeError"),
        ({"env_args": {"f": print}}, "pass a function as the environment"),
        ({"env_args": {"table": {0: 1}}}, "tables keyed by text"),
        ({"eval_alongside": True, "eval_every": None}, "no effect without eval_every"),
        ({"env_args": "g=1"}, 'Give a table such as {"g": 9.8}'),
        ({"wrappers": "ClipActions"}, "Unknown wrapper 'ClipActions'. Did you mean 'ClipAction'?"),
        ({"wrappers": "os:system"}, "os has no gymnasium.Wrapper system"),
        ({"wrappers": [{"ClipReward": {}, "ClipAction": {}}]}, "names one class"),
        (
            {"env": "Pendulum-v1", "env_args": {"g": 1}, "wrappers": [{"ClipReward": {"top": 1}}]},
            "with these wrappers: TypeError",
        ),
        ({"env": "CartPole-v1", "action_bins": "-1,1"}, "action_bins needs actions in a Box"),
        ({"env": "CartPole-v1", "action_noise_std": 1}, "action_noise_std needs actions in a Box"),
        ({"action_bins": "-2,2"}, "each item a finite number of at least -1 and at most 1"),
        ({"action_bins": "0"}, "two or more values"),
        ({"max_speed": 1}, "max_speed has no effect without optimizer=clipup"),
        ({"cutoff_growth": 3}, "cutoff_growth has no effect without cutoff_steps"),
        ({"min_steps": 9, "max_directions": 2}, "an iteration begins with 16 directions"),
        ({"until": 1, "eval_every": None}, "eval_every cannot be none"),
        ({"log_to": "tensorbord"}, "Did you mean 'tensorboard'?"),
        ({"init_from": "nowhere"}, "nowhere"),
        ({"callback": 3}, "callback cannot be 3"),
    ],
)
def test_a_wrong_call_is_refused_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=re.escape(message)):
        rl.train(**{"algorithm": "ars", "env": Follow, **arguments})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [OSError, SystemExit])
def test_an_environment_that_cannot_be_built_is_named(kind):
    def broken_robot():
        raise kind("no licence")

    message = f"broken_robot could not be built: {kind.__name__}: no licence"
    with pytest.raises(RovingError, match=message):
        rl.train("es", broken_robot)


def test_the_default_folder_is_stable_and_does_not_depend_on_the_budget():
    plans = [configure("es", "CartPole", {}, seed=3, steps=steps) for steps in (10, 20)]
    assert {config.path for config in plans} == {Path("runs/es-CartPole-v1-seed3")}


def test_the_presets_budget_applies_only_when_none_is_given():
    assert configure("ars", "Swimmer-v5", {}).budget == Budget(steps=1_000_000)
    assert configure("ars", "Swimmer-v5", {}, seconds=5).budget == Budget(seconds=5)


def test_workers_that_could_only_be_idle(monkeypatch, caplog):
    monkeypatch.setattr("roving._core.worker_group.cpu_count", lambda: 64)
    assert configure("es", Follow, {"directions": 3}).workers == 6
    assert configure("es", Follow, {"directions": 3}, workers=8).workers == 8
    assert "2 of 8 workers will be idle" in caplog.text


def test_workers_may_be_a_range(tmp_path):
    (file := tmp_path / "range.yaml").write_text("{algorithm: es, env: Swimmer-v5, workers: 2:8}")
    config = configure("es", Follow, {}, **from_file(str(file), {}, {}).options)
    assert (config.min_workers, config.workers) == (2, 8)
    for wrong in ("8:2", "0:0", "-1:4", ":4", "1:2:3"):
        with pytest.raises(UsageError, match="a range from the least to the most"):
            configure("es", Follow, {}, workers=wrong)


def test_settings_override_a_preset_which_a_function_gets_too():
    settings = configure("ars", lambda: gymnasium.make("Hopper-v5"), {"directions": 2}).settings
    assert (settings.survival_bonus, settings.directions, settings.best_directions) == (1, 2, 2)


def test_a_preset_can_be_turned_off_but_for_its_budget():
    config = configure("ars", "Hopper-v5", {"preset": "off"})
    assert (config.settings, config.budget.steps) == (load("ars").Settings(), 5_000_000)


def test_a_presets_survival_bonus_follows_the_environments(caplog):
    assert (
        configure("ars", "Hopper-v5", {"env_args": {"healthy_reward": 0}}).settings.survival_bonus
        == 0
    )
    for task, bonus in ("Humanoid-v5", 2), ("Walker2d-v5", 1.4):
        settings = configure("ars", task, {"env_args": {"healthy_reward": 2}}).settings
        assert settings.survival_bonus == bonus
    configure("ars", "Hopper-v5", {"wrappers": {"ClipReward": {"max_reward": 0.1}}})
    assert "The preset takes 1 off each step's reward" in caplog.text


def test_lists_reach_gymnasiums_wrappers_as_the_shapes_and_bounds_that_they_insist_on():
    bounds = {"min_action": [0, 0], "max_action": [1, 2]}
    wrappers = [{"RescaleAction": bounds}, {"ReshapeObservation": {"shape": [2, 1]}}]
    environment = configure("es", Follow, {"wrappers": wrappers}).environment
    assert (environment.observations.shape, environment.actions.high) == ((2, 1), (1, 2))


def test_pgpe_starts_at_a_radius_of_15_longest_steps():
    config = configure("pgpe", Follow, {"max_speed": 0.1, "bias": False})
    assert config.settings.noise_std == 15 * 0.1 / 4**0.5


@pytest.mark.parametrize("algorithm", EVOLUTION)
def test_every_mujoco_and_classic_control_task_has_a_valid_preset(algorithm):
    families = ("gymnasium.envs.mujoco", "gymnasium.envs.classic_control")
    specs = gymnasium.registry.values()
    tasks = {spec.name for spec in specs if str(spec.entry_point).startswith(families)}
    assert set(load(algorithm).presets) == tasks
    for preset in load(algorithm).presets.values():
        settings = configure(algorithm, Follow, preset.settings).settings
        assert {key: getattr(settings, key) for key in preset.settings} == preset.settings


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/reference/algorithms.md").read_text()
    keys = {
        key
        for algorithm in map(load, EVOLUTION)
        for struct in (algorithm.Settings, algorithm.Options)
        for key in struct.__struct_fields__
    }
    assert {key for key in keys if f"| `{key}` |" not in manual} == set()


def test_a_missing_extra_is_one_line_from_python():
    script = "import sys; sys.modules['numpy'] = None; from roving import rl; rl.train"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "numpy is not installed" in done.stderr.splitlines()[-1]
    assert "pip install '.[rl]'" in done.stderr.splitlines()[-1]


def test_any_sequence_or_mapping_is_a_setting():
    clip = MappingProxyType({"ClipReward": UserDict(min_reward=-1, max_reward=1)})
    theirs = {
        "hidden": range(4, 6),
        "action_bins": UserList([-1, 1]),
        "env_args": UserDict(g=9),
        "wrappers": UserList([clip, {"ReshapeObservation": {"shape": UserList([3, 1])}}]),
    }
    settings = configure("es", "Pendulum-v1", theirs).settings
    assert (settings.hidden, settings.action_bins) == ((4, 5), (-1, 1))
    assert json.dumps([settings.env_args, *settings.wrappers]) == (
        '[{"g": 9}, {"ClipReward": {"min_reward": -1, "max_reward": 1}}, '
        '{"ReshapeObservation": {"shape": [3, 1]}}]'
    )
    launch = Submission("docker", {"env": UserDict(MODE="a"), "include": UserList(["b"])}, "run")
    assert (launch.settings.env, launch.settings.include) == (("MODE=a",), ("b",))
