"""Whole trainings on several agents."""

import os
import shutil
import signal

import numpy as np
import pytest
from gymnasium import spaces
from safetensors.numpy import load_file

import roving
from roving import UsageError, rl
from roving.rl._configure import configure
from roving.rl._policy_files import load_saved
from tests.rl.small_runs import bits, newest_checkpoint

pytest.importorskip("pettingzoo")
pytest.importorskip("jax")
from tests.rl.toy_games import Relay, Senses, Shifts, Signals, echo

pytestmark = pytest.mark.slow
TOYS = "tests.rl.toy_games"
TEAMS = {
    "policies": {"red_*": "red", "blue_0": "blue"},
    "state_critic": True,
    "envs": 4,
    "batch_steps": 64,
    "epochs": 4,
    "hidden": (8,),
    "learning_rate": 0.02,
    "eval_every": 4,
}
# Three agents take 64 steps in each iteration.
STEPS = 12 * 3 * 64


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    out = tmp_path_factory.mktemp("teams")
    return rl.train("ppo", Signals, out=out, workers=1, steps=STEPS, **TEAMS)


def test_each_policy_is_learnt_reported_and_loaded_by_its_name(teams):
    last = teams.metrics[-1]
    assert (last["steps"], last["red/updates"], last["blue/updates"]) == (STEPS, 96, 48)
    assert last["red/eval_return_mean"] == last["blue/eval_return_mean"] == 3
    assert teams.metrics[0]["red/return_mean"] < 2 < last["red/return_mean"]

    for name in "red", "blue":
        policy = rl.load_policy(teams.path, name=name)
        assert [policy.act(0), policy.act(1)] == [0, 1]
        assert (policy.parameters == teams.policy[name].parameters).all()
    assert (teams.policy["red"].parameters != teams.policy["blue"].parameters).any()
    assert rl.evaluate(teams.path, Signals, episodes=3).policies == {"blue": 3, "red": 3}
    with pytest.raises(UsageError, match="learnt several policies: red, blue"):
        rl.load_policy(teams.path).act(0)
    with pytest.raises(UsageError, match="Did you mean 'blue'"):
        rl.load_policy(teams.path, name="blu")


def test_a_run_of_one_agent_cannot_continue_it(teams):
    with pytest.raises(UsageError, match="only one has several agents"):
        configure("ppo", "CartPole-v1", {"resume_from": teams.path, "policies": {}})


def test_the_critic_reads_the_state_and_its_statistics_are_saved(teams):
    tensors = load_file(newest_checkpoint(teams.path))
    assert tensors["learners.red.learner.state.samples"] == [STEPS * 2 // 3]
    assert tensors["learners.red.learner.state.mean"] == pytest.approx([0.5] * 3, abs=0.1)
    # Two numbers of observation and three of state go into 8 units, and those into the value.
    assert tensors["learners.red.learner.parameters"].size == (5 + 1) * 8 + 9


def test_ppo_is_the_same_on_other_workers_of_which_one_is_lost(teams, tmp_path):
    def kill_one(metrics):
        if metrics["iteration"] == 5:
            os.kill(roving.active_children()[0].pid, signal.SIGKILL)

    other = rl.train(
        "ppo", Signals, out=tmp_path, workers=2, steps=STEPS, callback=kill_one, **TEAMS
    )
    assert bits(other) == bits(teams)


def test_a_run_resumes_with_its_frozen_and_scripted_policies(teams, tmp_path):
    source = shutil.copytree(teams.path, tmp_path / "source")
    settings = {
        "policies": {"red_0": "new", "red_1": echo, "blue_0": f"run:{source}"},
        "wrappers": [f"{TOYS}:Tripled"],
        "lstm": 4,
        "hidden": (),
        "rollout_steps": 6,
        "envs_per_worker": 2,
        "batch_steps": 24,
        "iteration_steps": 48,
        "eval_every": 1,
    }
    first = rl.train("impala", Signals, out=tmp_path / "run", workers=1, steps=48, **settings)
    shutil.rmtree(source)
    second = rl.train("impala", Signals, out=tmp_path / "run", workers=1, steps=96, **settings)

    assert [(row["steps"], row["updates"]) for row in second.metrics] == [(48, 2), (96, 4)]
    assert (second.policy["blue_0"].parameters == teams.policy["blue"].parameters).all()
    # The two that are not learnt are always right, and each is worth a third of 3 x 3.
    assert min(row["return_min"] for row in second.metrics) >= 6
    assert rl.evaluate(second.policy, Signals, episodes=2).return_min >= 2
    assert first.policy.act(0) in (0, 1)


def test_appo_takes_turns_with_masks_a_schedule_a_call_and_a_network_of_ones_own(tmp_path):
    def raise_bonus(metrics, controls):
        controls.set_attr("bonus", 1000)

    result = rl.train(
        "appo",
        Relay,
        out=tmp_path,
        workers=1,
        steps=400,
        self_play=False,
        network="tests.rl.toy_network:network",
        learning_rate=lambda steps: 1e-3 / (1 + steps),
        callback=raise_bonus,
        rollout_steps=8,
        envs_per_worker=2,
        batch_steps=16,
        iteration_steps=16,
    )

    assert not any(row["failed_episodes"] for row in result.metrics)
    before, last = result.metrics[-2:]
    assert last["learning_rate"] == pytest.approx(1e-3 / (1 + before["steps"]))
    assert load_file(newest_checkpoint(tmp_path))["learners.shared.observations.mean"][1] > 100
    assert result.policy.act({"observation": [0, 0], "action_mask": [0, 0, 1]}) == 2


def test_rivals_keep_their_last_policies_and_another_run_starts_from_them(tmp_path):
    small = {"workers": 1, "envs": 1, "batch_steps": 8, "epochs": 1, "eval_every": 1}
    small["policies"] = {"early": "a", "late": "b"}
    first = rl.train("ppo", Shifts, out=tmp_path / "first", steps=20, **small)
    second = rl.train(
        "ppo",
        Shifts,
        out=tmp_path / "second",
        steps=1,
        init_from=first.path,
        learning_rate=1e-9,
        **small,
    )

    assert load_saved(first.path).iteration == len(first.metrics)
    for name in "ab":
        assert np.allclose(second.policy[name].parameters, first.policy[name].parameters, atol=1e-6)
    assert first.policy["b"].act([2, 2]).shape == (2, 1)


def test_evolution_learns_one_policy_for_a_team_on_any_workers(tmp_path):
    settings = {"directions": 8, "steps": 500, "noise_std": 0.5, "step_size": 0.5}
    one, two = (
        rl.train("ars", Signals, out=tmp_path / str(n), workers=n, **settings) for n in (1, 2)
    )

    assert one.return_mean == 3
    assert bits(one) == bits(two)


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["es", "pgpe"])
def test_the_other_kinds_of_evolution_learn_for_a_team_and_resume(tmp_path, algorithm):
    settings = {"directions": 16, "hidden": (), "noise_std": 0.5, "step_size": 0.3, "workers": 1}
    first = rl.train(algorithm, Signals, out=tmp_path, steps=200, **settings)
    second = rl.train(algorithm, Signals, out=tmp_path, steps=1500, **settings)

    assert second.metrics[: len(first.metrics)] == first.metrics
    assert first.metrics[0]["return_mean"] < 2
    assert second.return_mean == rl.evaluate(tmp_path, Signals, episodes=5).return_mean == 3


@pytest.mark.long
def test_a_loaded_policy_plays_frozen_and_outlasts_a_resume(teams, tmp_path):
    red = rl.load_policy(teams.path, name="red")
    settings = TEAMS | {"policies": {"red_*": red, "blue_0": "new"}, "workers": 1}
    rl.train("ppo", Signals, out=tmp_path, steps=64, **settings)
    result = rl.train("ppo", Signals, out=tmp_path, steps=128, **settings)

    assert [row["steps"] for row in result.metrics] == [64, 128]
    assert min(row["return_min"] for row in result.metrics) >= 2
    assert (rl.load_policy(tmp_path, name="red").parameters == red.parameters).all()


class Clocks(Signals):
    """Each agent's bit is the last digit of a Unix time, which float32 would lose."""

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (1,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def _draw(self):
        return {agent: np.array([1.7e9 + bit]) for agent, bit in super()._draw().items()}


@pytest.mark.long
def test_observations_far_from_zero_keep_their_digits_across_a_resume(tmp_path):
    settings = TEAMS | {"state_critic": False, "workers": 1}
    rl.train("ppo", Clocks, out=tmp_path, steps=1, **settings)
    result = rl.train("ppo", Clocks, out=tmp_path, steps=STEPS, **settings)

    assert result.return_mean == rl.evaluate(tmp_path, Clocks, episodes=3).return_mean == 3
    assert [result.policy["blue"].act([1.7e9 + bit]) for bit in (0, 1)] == [0, 1]
    evolving = {"directions": 8, "steps": 1000, "noise_std": 0.5, "step_size": 0.5, "workers": 1}
    assert rl.train("ars", Clocks, out=tmp_path / "ars", **evolving).return_mean == 3


def test_pixels_images_in_a_dict_and_masks_in_an_info_reach_their_own_learners(tmp_path):
    settings = {"policies": "eye=eye,mixed=mixed", "envs": 1, "batch_steps": 4, "epochs": 1}
    result = rl.train("ppo", Senses, out=tmp_path, workers=1, steps=1, hidden=(4,), **settings)

    (row,) = result.metrics
    assert (row["steps"], row["failed_episodes"], row["eye/entropy"]) == (4, 0, 0)
    assert result.policy["eye"].observation_scale[0] == pytest.approx(1 / 255)
    assert result.policy["mixed"].observation_mean[-1] == 0.25
    assert result.policy["mixed"].architecture.convolutions
