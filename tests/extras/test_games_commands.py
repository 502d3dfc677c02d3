"""The commands that follow a training, on runs of several agents: a team's, and self-play's."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pettingzoo
import pytest
from commands import ROVING, result, roving
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from roving import rl
from roving.runs import newest_checkpoint, read_metrics

pytestmark = pytest.mark.long

BOARD, TAG = "pettingzoo:tictactoe", "pettingzoo:simple_tag"
SMALL = "envs_per_worker=4", "rollout_steps=8", "batch_steps=32", "iteration_steps=64", "hidden=8"
SMALL += "eval_every=1", "eval_episodes=2", "report_episodes=4"


def train(algorithm, env, name, steps, *settings):
    changes = (f"--set={setting}" for setting in (*SMALL, *settings))
    roving("train", algorithm, env, "--name", name, "--steps", steps, "--workers=1", *changes)
    return read_metrics(Path("runs", name, "metrics.jsonl"))


def frames_in(path):
    with Image.open(path) as gif:
        return gif.n_frames


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_TOKEN", "my-own")


def test_a_team_is_resumed_logged_filmed_served_and_frozen():
    settings = "state_critic=true", "env_args.max_cycles=6", "log_to=tensorboard"
    first = train("appo", TAG, "tag", 400, *settings)
    rows = train("appo", TAG, "tag", 800, *settings)
    assert rows[: len(first)] == first
    assert rows[-1]["prey/updates"] == 4 * len(rows) > 4 * len(first)
    board = EventAccumulator("runs/tag/tensorboard").Reload()
    assert [each.step for each in board.Tensors("hunter/entropy")] == [r["steps"] for r in rows]

    assert result("eval", "tag", "--video", "tag.gif")["policies"].keys() == {"hunter", "prey"}
    assert frames_in("tag.gif") > 3

    prey = rl.load_policy("tag", name="prey")
    seen = np.random.default_rng(0).normal(size=(20, 14)).tolist()
    command = *ROVING, "serve", "--policy", "tag#prey", "--port=0"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = filter(None, (re.search(r"Serving at (\S+)", x) for x in server.stderr))
            with rl.PolicyClient(next(found)[1]) as client:
                episode = client.start_episode()
                assert [client.get_action(episode, x) for x in seen] == list(map(prey.act, seen))
        finally:
            server.kill()

    train("impala", TAG, "new", 100, "policies=adversary_*=hunter,agent_0=run:tag#prey")
    assert (rl.load_policy("new", name="agent_0").parameters == prey.parameters).all()


def test_self_play_with_a_network_in_jax_is_resumed_filmed_and_met_in_a_match():
    Path("mine.py").write_text(
        "import jax\n"
        "class Net:\n"
        "    def init(self, key, x):\n"
        "        return {'w': jax.random.normal(key, (18, 5))}\n"
        "    def apply(self, parameters, x):\n"
        "        return jax.numpy.tanh(x @ parameters['w'])\n"
        "network = Net()\n"
    )
    settings = "network=mine:network", "past_share=0.5"
    first = train("impala", BOARD, "own", 300, *settings)
    kept = newest_checkpoint(Path("runs/own")).facts["opponents"]
    rows = train("impala", BOARD, "own", 600, *settings)
    assert [row["opponents"] for row in rows] == list(range(1, len(rows) + 1))
    assert [each["rating"] for each in kept] == [row["rating"] for row in rows[: len(first)]]
    assert len(rows) > len(first)

    match = result("eval", "own", "--against", "own", "--episodes=2", "--video", "own.gif")
    assert (match["games"], match["points"]) == (2, 0.5)
    assert frames_in("own.gif") > 5


def test_a_sweep_ranks_self_play_by_its_rating_and_a_winner_is_exported():
    changes = (f"--set={setting}" for setting in SMALL)
    command = "roving", "train", "appo", BOARD, "--seed={seed}", "--steps=200", "--workers=1"
    options = "--name=s", "--grid=seed=0,1", "--metric=rating", "--json"
    sweep = json.loads(roving("sweep", *options, "--", *command, *changes).stdout)
    ratings = [read_metrics(path)[-1]["rating"] for path in Path("runs/s").glob("*/metrics.jsonl")]
    assert [run["metrics"]["rating"] for run in sweep["runs"]] == sorted(ratings, reverse=True)
    assert len(ratings) == 2

    roving("export", "runs/s/seed=0", "--to", "model.onnx")
    session, policy = onnxruntime.InferenceSession("model.onnx"), rl.load_policy("runs/s/seed=0")
    (env := pettingzoo.make("aec", "classic/tictactoe-v3")).reset()
    while not any(env.terminations.values()):
        seen = env.last()[0]
        feed = {"observation.observation": seen["observation"][None].astype("f")}
        (action,) = session.run(None, feed | {"action_mask": seen["action_mask"][None] > 0})[0]
        assert action == policy.act(seen)
        env.step(action)
