"""What is settled, and what is refused, before a gradient learner starts."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Follow, WithSpaces

from roving._errors import UsageError
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._configure import configure

pytestmark = pytest.mark.pure

LEARNERS = [name for name, entry in ALGORITHMS.items() if "learn" in entry.extras]
KEPT = Path(__file__).with_name("format-1")
FLAT = SimpleNamespace(init=lambda key, x: {}, apply=lambda parameters, x: x)


def pictures(*shape, dtype=np.uint8):
    return partial(WithSpaces, spaces.Box(0, 255, shape, dtype), spaces.Discrete(2))


def test_ppo_without_a_preset_has_the_papers_sizes():
    settings = configure("ppo", "HalfCheetah-v5", {"preset": False}).settings
    assert (settings.batch_steps, settings.minibatch_size, settings.epochs) == (2048, 64, 10)
    assert settings.hidden == (64, 64)


@pytest.mark.parametrize(
    ("algorithm", "given", "expected"),
    [
        ("ppo", {"envs": 12}, {"batch_steps": 2052, "minibatch_size": 57}),
        ("ppo", {"lstm": 8}, {"minibatch_size": 256, "share_layers": True}),
        ("impala", {"envs_per_worker": 64}, {"batch_steps": 2048}),
        ("apex", {"replay_size": 1000}, {"warmup_steps": 1000}),
    ],
)
def test_defaults_give_way_to_what_is_given(algorithm, given, expected):
    settings = configure(algorithm, "CartPole-v1", given).settings
    assert {key: getattr(settings, key) for key in expected} == expected


@pytest.mark.parametrize("algorithm", LEARNERS)
@pytest.mark.parametrize(
    ("env", "settings", "seen"),
    [
        (pictures(4, 84, 84), {}, (7, 7, 64)),
        (pictures(10, 12, 3), {}, (8, 10, 16)),
        (pictures(10, 12, dtype=np.float32), {"cnn": "4x2x2"}, (5, 6, 4)),
        (pictures(10, 12, 3), {"cnn": "none"}, None),
        (pictures(10, 12, 3), {"network": FLAT}, None),
        (pictures(128), {}, None),
    ],
)
def test_pixels_get_convolutions_that_fit(algorithm, env, settings, seen):
    if algorithm == "sac":
        env = partial(WithSpaces, env.args[0], spaces.Box(-1, 1, (1,)))
        settings = {**settings, "replay_size": 10_000}
    architecture = configure(algorithm, env, settings).build().model.architecture
    assert (architecture.images[0].shapes[-1] if architecture.convolutions else None) == seen


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("apex", Follow, {}, "apex needs Discrete actions"),
        ("dqn", Follow, {}, "dqn needs Discrete actions"),
        ("dqn", "CartPole-v1", {"n_step": 33}, "at most rollout_steps"),
        ("apex", "CartPole-v1", {"lstm": 8}, "Unknown apex setting 'lstm'"),
        ("apex", "CartPole-v1", {"replay_size": 1e13}, "Lower replay_size"),
        ("apex", "CartPole-v1", {"minibatch_size": 1e12}, "Lower minibatch_size"),
        ("apex", "CartPole-v1", {"n_step": 50}, "at most rollout_steps"),
        ("ppo", Follow, {"epochs": 1e12}, "Lower epochs"),
        ("ppo", Follow, {"network": "net"}, "as in net:network"),
        ("ppo", Follow, {"learning_rat": 1}, "Did you mean 'learning_rate'?"),
        ("ppo", Follow, {"batch_steps": 100}, "a multiple of envs, 8. Try 96."),
        ("ppo", Follow, {"minibatch_size": 100}, "a divisor of batch_steps, 2048. Try 128."),
        ("ppo", Follow, {"lstm": 4, "minibatch_size": 64}, "each environment's 256 steps"),
        ("ppo", Follow, {"lstm": 4, "share_layers": False}, "An LSTM is always shared"),
        ("ppo", Follow, {"hidden": (10**6,) * 2}, "Give smaller sizes for hidden"),
        ("ppo", Follow, {"gamma": 1.5}, "at most 1"),
        ("ppo", Follow, {"starter_table": True}, "Unknown ppo setting"),
        ("ppo", "CartPole-v1", {"action_std": 2}, "no effect without actions in a Box"),
        ("ppo", Follow, {"cnn": "8x3x1"}, "a Box of 2 or 3 dimensions"),
        ("ppo", pictures(8, 8, 3), {"cnn": "8x3"}, "CHANNELSxKERNELxSTRIDE"),
        ("ppo", pictures(8, 8, 3), {"cnn": "8x5x2,8x3x1"}, "8x8 are too small"),
        ("ppo", pictures(8, 8, 3), {"observation_clip": 1}, "observations that are not pixels"),
        ("ppo", pictures(8, 8, 3), {"cnn": "8x3x1", "network": FLAT}, "only one of them"),
        ("ppo", Follow, {"network": "absent:net"}, "Could not import the network absent:net"),
        ("ppo", Follow, {"network": SimpleNamespace()}, "Give a PyTorch module, or an object"),
        ("ppo", Follow, {"network": SimpleNamespace(init=min, apply=min)}, "failed on a batch"),
        ("impala", Follow, {"batch_steps": 100}, "rollout_steps times envs_per_worker, 512"),
        ("impala", Follow, {"init_from": "nowhere"}, "nowhere"),
    ],
)
def test_what_cannot_work_is_refused_by_name(algorithm, env, settings, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        configure(algorithm, env, settings)


@pytest.mark.parametrize("algorithm", LEARNERS)
def test_presets_are_valid_as_they_stand(algorithm):
    env = "CartPole-v1" if algorithm in ("apex", "dqn") else Follow
    games = {
        "tictactoe": "pettingzoo:classic/tictactoe-v3",
        "connect_four": "pettingzoo:classic/connect_four-v3",
        "simple_tag": "pettingzoo:mpe/simple_tag-v4",
    }
    for task, preset in load(algorithm).presets.items():
        settings = configure(algorithm, games.get(task, env), preset.settings).settings
        assert {key: getattr(settings, key) for key in preset.settings} == preset.settings


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/reference/algorithms.md").read_text()
    structs = [struct for each in map(load, LEARNERS) for struct in (each.Settings, each.Options)]
    keys = {key for struct in structs for key in struct.__struct_fields__}
    assert {key for key in keys if f"`{key}`" not in manual} == set()


def test_workers_and_planning_do_without_jax_and_its_absence_is_one_line():
    script = """if True:
        import sys
        from roving.rl._configure import configure
        configure("ppo", "CartPole-v1", {"lstm": 4})
        assert "jax" not in sys.modules
        sys.modules["jax"] = None
        configure("ppo", "CartPole-v1", {})
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install '.[learn]'" in done.stderr.splitlines()[-1]


def test_a_policy_of_numbers_can_start_one_of_as_many_choices():
    env = partial(WithSpaces, spaces.Box(-1, 1, (3,)), spaces.MultiBinary(1))
    config = configure("ppo", env, {"hidden": 4, "init_from": KEPT / "ppo"})
    parameters, _ = config.build().starting_point()
    assert parameters[:21].tolist() == config.warm_start.parameters.tolist()


def test_layers_that_fit_do_not_excuse_a_normaliser_that_does_not():
    env = partial(WithSpaces, spaces.Box(-1, 1, (3, 3)), spaces.Discrete(2))
    settings = {"cnn": "2x2x2", "hidden": 4, "lstm": 2, "init_from": KEPT / "appo"}
    with pytest.raises(UsageError, match="normalises 4 numbers, and this run observes 9"):
        configure("appo", env, settings)
