"""Training on gymnax's own environments."""

import json
import subprocess
import sys

import gymnax
import pytest
from gymnax.wrappers import FlattenObservationWrapper

from roving import UsageError, rl

WIDE = {"envs": 64, "batch_steps": 2048, "minibatch_size": 256, "epochs": 4}


def test_ppo_learns_cartpole_and_roving_eval_plays_the_same_episodes(tmp_path):
    arguments = {"max_steps_in_episode": 200}
    result = rl.train(
        "ppo", "gymnax:CartPole-v1", out=tmp_path, steps=1e6, until=200, env_args=arguments, **WIDE
    )
    assert result.return_mean > 180
    assert max(row["return_max"] for row in result.metrics) <= 200
    episodes = json.loads((tmp_path / "run.json").read_text())["result"]["episodes"]
    command = "eval", tmp_path, "--episodes", str(episodes), "--json"
    done = subprocess.run([sys.executable, "-m", "roving", *command], capture_output=True)
    assert json.loads(done.stdout)["return_mean"] == pytest.approx(result.return_mean, rel=0.01)


@pytest.mark.long
def test_box_actions_an_lstm_and_gymnaxs_wrappers(tmp_path):
    def make(steps):
        env, params = gymnax.make("Pendulum-v1")
        return FlattenObservationWrapper(env), params.replace(max_steps_in_episode=steps)

    settings = {"env_args": {"steps": 7}, "lstm": 8, **WIDE}
    (row,) = rl.train("ppo", make, out=tmp_path, steps=1, **settings).metrics
    assert (row["length_mean"], row["steps"]) == (7, 20480 * 7 // 8)


@pytest.mark.long
def test_an_algorithm_with_workers_steps_it_there(tmp_path):
    result = rl.train("ars", "gymnax:CartPole-v1", out=tmp_path, steps=200, workers=1)
    assert result.metrics[-1]["failed_episodes"] == 0
    assert result.return_mean > 5


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("gymnax:CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("gymnax:CartPole-v1", {"env_args": {"gravty": 1}}, "Its parameters are .*gravity"),
    ],
)
def test_a_mistake_is_named(env, settings, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        rl.train("ppo", env, out=tmp_path, **settings)
