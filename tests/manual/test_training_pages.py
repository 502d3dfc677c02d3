"""The pages about training, really run."""

import json

import pytest
from reading import (
    files,
)

pytestmark = pytest.mark.timeout(600)


def test_learning(reader):
    reader.instead |= {"Pong-v5": "Pong-v5 --set iteration_steps=64 --set eval_episodes=1"}
    reader.follow("import jax")
    reader.save("my_module.py")
    reader.follow()
    assert len(files(reader, "runs/*/best.safetensors")) == 5


def test_algorithms(reader):
    reader.instead |= {" --steps 1e5 --until 200": ""}
    reader.save("my_module.py")
    reader.follow("import jax")
    reader.save("my_critic.py")
    reader.follow("from collections.abc")
    reader.save("my_reinforce.py")
    reader.follow()
    assert len(files(reader, "runs/*/best.safetensors")) == 3


def test_changing(reader):
    # The run that is continued has taken one batch, and that counts.
    reader.instead |= {r"(extra_loss=none).*": r"\1 --steps 3000"}
    reader.save("my_changes.py")
    reader.follow()
    assert len(files(reader, "runs/*/best.safetensors")) == 4


def test_serving(reader):
    reader.instead |= {
        "--until 475": "--steps 1 --set batch_steps=256",
        r"TOKEN=\.\.\.": "TOKEN=$(cat $ROVING_HOME/tokens/*)",
        "curl": "curl --silent --fail",
    }
    server = reader.start("roving serve ppo", says="http://127.0.0.1:")
    reader.follow("python")
    reader.start("python examples/policy_client.py", says="Return:")
    assert server.wait() == 0
    reader.close()
    reader.start("roving serve --policy", says="http://127.0.0.1:")
    reader.python(given="import gymnasium; env = gymnasium.make('CartPole-v1')")
    assert '{"return":1.0,"steps":1}' in reader.follow("[observations]")
    reader.save("spaces.toml")
    assert reader.shell("roving serve ppo --spaces spaces.toml --port 0 --dry-run --on docker")


def test_seeing(reader):
    reader.instead |= {
        "--video-seconds 4": "--video-seconds 0.2",
        "--watch": "",  # tests/extras/test_video.py opens the window.
        "--name walker --on": "--name walker --fresh --on",
        "s3://": "$PWD/",
    }
    reader.define("export AWS_ACCESS_KEY_ID=key AWS_SECRET_ACCESS_KEY=secret")
    for words in ("ars CartPole-v1", "es CartPole-v1", "ars Walker2d-v5 --name walker"):
        reader.shell(f"roving train {words} --steps 1 --set episode_steps=10")
    reader.follow("session =")
    assert files(reader, "walker.*") == ["walker.gif", "walker.mp4"]
    assert files(reader, "*.png") + files(reader, "*.svg") == ["plot.png", "compare.svg"]
    assert files(reader, "runs/ars-Hopper-v5-seed0/tensorboard/*")
    reader.shell("roving export walker")
    reader.python(
        given="import numpy, onnxruntime; observations = numpy.zeros((3, 17))",
        then="assert actions.shape == (3, 6)",
    )
    reader.follow()
    assert files(reader, "bucket/runs/walker/best.safetensors")


def test_training(reader):
    reader.instead |= {"--episodes 100": "--episodes 2"}
    reader.write(
        "mine.py",
        """
        import gymnasium
        class Windy(gymnasium.Wrapper):
            def __init__(self, env, force):
                super().__init__(env)
        """,
    )
    assert "2 episodes" in reader.follow("def report")
    reader.python(given="import roving; from roving import rl; measure_success = lambda: 0.5")
    assert '"success":0.5' in (reader.folder / "runs/hopper/metrics.jsonl").read_text().replace(
        " ", ""
    )
    reader.python(
        given="import numpy; from roving import rl; observation = numpy.zeros(17)",
        then="assert action.shape == (6,)",
    )
    reader.python(given="import numpy; from roving import rl", then="assert result.fitness > -1")
    assert "pgpe on Pendulum-v1" in reader.follow()


def test_experiments(reader):
    reader.instead |= {"episodes_per_batch=2000": "episodes_per_batch=8"}
    starter = json.loads((reader.folder / "examples/experiments/swimmer-starter.json").read_text())
    starter["config"] |= {"episodes_per_batch": 8, "timesteps_per_batch": 1}
    reader.write("humanoid.json", json.dumps(starter | {"env_id": "Humanoid-v1"}))
    reader.save("hopper.toml")
    reader.follow()
    assert len(files(reader, "runs/**/best.safetensors")) == 4
    for example in reader.folder.glob("examples/experiments/*"):
        words = "--steps 1 --set episode_steps=20 --set directions=8 --set min_steps=none --json"
        assert '"iteration": 1' in reader.shell(f"roving train {example} --fresh {words}")
