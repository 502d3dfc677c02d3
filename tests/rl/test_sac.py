"""Soft actor-critic: its mathematics on worked numbers, its update, and whole runs."""

import math
import shutil
from functools import partial

import jax
import numpy as np
import pytest
from gymnasium import spaces
from small_runs import bits
from toy_envs import Follow, WithSpaces

from roving import UsageError, rl
from roving.rl._algorithms.sac import Sac, critic_losses, soft_values, temperature_losses
from roving.rl._collect.rollout import Rollout, RolloutArrays
from roving.rl._configure import configure
from roving.runs import checkpoint_paths, read_checkpoint

pytestmark = [pytest.mark.usefixtures("direct"), pytest.mark.usefixtures("compilation_cache")]

approx = pytest.approx

Q = np.float32([[1, 5], [3, 2]])
LINE = spaces.Box(-1, 1, (1,))


class FarFollow(Follow):
    """The best action is (15, -2) plus (5, 1) times the observation."""

    action_space = spaces.Box(np.float32([10, -3]), np.float32([20, -1]))

    def step(self, action):
        assert action in self.action_space
        return super().step((action - [15, -2]) / [5, 1])


@pytest.mark.pure
def test_a_soft_value_is_the_lower_critics_plus_the_entropys_bonus():
    assert soft_values(Q, np.float32([-2, 4]), 0.5).tolist() == [1 + 1, 2 - 2]


@pytest.mark.pure
def test_both_critics_move_towards_a_target_that_stands_still():
    def losses(q, later):
        return critic_losses(q, np.float32([1, 1]), np.float32([0.5, 0]), later)

    later = np.float32([6, 100])  # The targets are 4 and 1.
    assert losses(Q, later).tolist() == [(9 + 1) / 2, (16 + 1) / 2]
    slopes = jax.jit(jax.grad(lambda *both: losses(*both).sum(), (0, 1)))(Q, later)
    assert [each.tolist() for each in slopes] == [[[-3, 4], [-1, 1]], [0, 0]]


@pytest.mark.pure
@pytest.mark.parametrize(("entropy", "slope"), [(1.0, 3), (-2.5, -0.5)])
def test_the_temperature_falls_while_the_entropy_is_above_its_target(entropy, slope):
    assert jax.grad(temperature_losses, (0, 1))(-7.0, -entropy, -2.0) == (slope, 0)


@pytest.mark.pure
@pytest.mark.parametrize(
    ("actions", "settings", "message"),
    [
        (spaces.Discrete(2), {}, "needs actions in a Box"),
        (spaces.Box(0, np.inf, (2,)), {}, "finite bounds"),
        (spaces.Box(-3e38, 3e38, (2,)), {}, "finite bounds"),
        (LINE, {"temperature": 0.2, "target_entropy": 1}, "target_entropy"),
        (LINE, {"lstm": 8}, "lstm"),
    ],
)
def test_what_it_cannot_do_is_refused(actions, settings, message):
    with pytest.raises(UsageError, match=message):
        configure("sac", partial(WithSpaces, LINE, actions), settings)


@pytest.mark.pure
def test_a_target_entropy_of_none_is_the_default_again():
    sac = configure("sac", partial(WithSpaces, LINE, LINE), {"target_entropy": 3}).build()
    assert sac._target_entropy == 3
    sac.changed = {"target_entropy": None}
    sac.adjust(0)
    assert sac._target_entropy == -1


@pytest.mark.pure
@pytest.mark.slow
def test_a_truncated_step_is_bootstrapped_and_a_terminated_one_is_not(monkeypatch):
    """From 0, a step pays 1 and is truncated at 1. From 1, a step pays 4 and terminates."""
    monkeypatch.setattr(Sac, "_updates_a_call", 200)
    settings = {"envs": 1, "rollout_steps": 3, "hidden": 16, "minibatch_size": 16, "gamma": 0.5}
    settings |= {"warmup_steps": 1, "updates_per_step": 200, "learning_rate": 0.01}
    settings |= {"target_rate": 0.1, "temperature": 1e-6}
    sac = configure("sac", partial(WithSpaces, LINE, LINE), settings).build()
    sac.attach(None)
    steps = RolloutArrays(
        observations=np.float32([0, 1, 1, 0]).reshape(4, 1, 1),
        actions=None,
        log_probs=None,
        rewards=np.float32([[1], [0], [4]]),
        terminated=np.array([[False], [False], [True]]),
        valid=np.array([[True], [False], [True]]),
        lstm_state=None,
    )
    state = sac.initial_state()
    for action in (0, 3, -3):
        steps = steps._replace(actions=np.full((3, 1, 1), action, np.float32))
        state, metrics = sac.learn(state, Rollout(steps, None, 0, []))
    weights = sac.critics.weights(np.asarray(state.extra["critics"].parameters))
    q = jax.jit(sac.critics.values)(weights, np.float32([[0], [1]]), np.zeros((2, 1), np.float32))
    assert np.asarray(q) == approx(np.float32([[1 + 0.5 * 4, 4]] * 2), abs=0.2)
    assert (metrics["temperature"], state.train_state.adam.count) == (approx(1e-6, 1e-4), 3 * 600)


@pytest.mark.slow
def test_it_learns_within_any_bounds_and_a_resumed_run_learns_at_once(tmp_path):
    settings = {"hidden": 32, "minibatch_size": 32, "learning_rate": 0.01, "warmup_steps": 300}
    settings |= {"iteration_steps": 64, "updates_per_step": 0.5, "eval_every": None, "workers": 1}
    first = rl.train("sac", FarFollow, steps=1500, out=tmp_path, **settings)
    assert rl.load_policy(tmp_path).act([0.4, -0.5]) == approx([17, -2.5], abs=0.7)
    assert first.return_mean > -0.5  # Random actions earn -13.
    assert [row["updates"] for row in first.metrics[:6]] == [0, 0, 0, 0, 32, 64]
    # Before the first update the actions are nearly uniform, whose entropy is log(2) for each.
    assert first.metrics[4]["entropy"] == approx(2 * math.log(2), abs=0.15)
    last = first.metrics[-1]
    assert last["temperature"] < 0.2

    more = rl.train("sac", FarFollow, steps=last["steps"] + 1, out=tmp_path, **settings).metrics[-1]
    assert (more["replay_size"], more["updates"]) == (last["steps"] + 64, last["updates"] + 32)
    assert more["temperature"] < 0.2
    assert more["q_loss"] < 2 * last["q_loss"]


@pytest.mark.long
def test_it_repeats_on_any_number_of_workers(tmp_path):
    settings = {"hidden": 8, "warmup_steps": 100, "iteration_steps": 128, "steps": 500}
    one, two = (
        rl.train("sac", Follow, out=tmp_path / str(n), workers=n, **settings) for n in (1, 2)
    )
    assert bits(one) == bits(two)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_its_preset_swings_the_pendulum_up(tmp_path):
    result = rl.train("sac", "Pendulum-v1", workers=1, out=tmp_path)
    assert result.metrics[-1]["steps"] < 16_000
    assert result.return_mean > -200


@pytest.mark.long
@pytest.mark.parametrize("part", ["image", "dict", "network"])
def test_the_critics_learn_first_layers_of_their_own(part, tmp_path):
    image = spaces.Box(0, 255, (8, 8, 1), np.uint8)
    seen = {"image": image, "dict": spaces.Dict(eye=image, ear=LINE), "network": LINE}[part]
    settings = {"hidden": 16, "minibatch_size": 16, "learning_rate": 0.01, "warmup_steps": 64}
    settings |= {"episode_steps": 5, "iteration_steps": 320, "steps": 1, "gamma": 0}
    settings |= {"temperature": 0.01, "replay_size": 1000, "workers": 1}
    settings |= {"network": "toy_network:network"} if part == "network" else {}
    result = rl.train("sac", partial(WithSpaces, seen, LINE), out=tmp_path, **settings)
    assert result.return_mean > 4  # The reward is the action.
    first, last = (read_checkpoint(path).tensors for path in checkpoint_paths(tmp_path))
    name = "learner.critics.parameters"
    assert (first[name][:3] != last[name][:3]).all()


@pytest.mark.long
def test_another_run_can_start_from_its_policy_or_go_on_with_all_of_it(tmp_path):
    settings = {"hidden": 8, "warmup_steps": 200, "iteration_steps": 64, "workers": 1}
    old = rl.train("sac", "Pendulum-v1", steps=256, out=tmp_path / "old", **settings)
    train = partial(rl.train, "sac", "Pendulum-v1", **settings)

    new = train(steps=1, init_from=str(old.path), out=tmp_path / "new")
    assert (new.metrics[-1]["replay_size"], new.metrics[-1]["updates"]) == (64, 0)
    assert np.array_equal(new.policy.parameters, old.policy.parameters)

    more = train(steps=257, resume_from=str(old.path), temperature=0.5, out=tmp_path / "more")
    assert [more.metrics[-1][key] for key in ("replay_size", "updates")] == [320, 128]
    assert more.metrics[-1]["temperature"] == 0.5
    shutil.rmtree(old.path)
    again = train(steps=321, resume_from=str(old.path), temperature=0.5, out=more.path)
    assert again.metrics[-1]["replay_size"] == 384
