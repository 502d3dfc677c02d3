"""The pages about training, really run."""

import json

import pytest
from reading import files

pytestmark = pytest.mark.timeout(600)


def test_first_agent(reader):
    # It is run at its real size, since the page says what the reader will see.
    reader.instead |= {r"(--name dock) --steps 1 .*": r"\1 --workers 2"}
    reader.save("docking.py")
    said = reader.follow()
    assert "Resuming from iteration 20" in said
    assert said.count("Mean is_success: 1\n") == 3
    assert abs(float(said.split()[-1])) <= 0.05
    assert files(reader, "plot.png")


def test_train(reader):
    reader.instead |= {
        "Pong-v5": "Pong-v5 --set iteration_steps=64 --set eval_episodes=1",
        "--episodes 100": "--episodes 2",
    }
    assert "2 episodes" in reader.follow("import jax")
    reader.save("my_module.py")
    reader.follow()
    assert len(files(reader, "runs/*/best.safetensors")) == 6


def test_evolve(reader):
    reader.instead |= {"hidden=256,256": "hidden=256,256 --set directions=4"}
    assert "es on Humanoid-v5" in reader.follow("import numpy")
    reader.python(then="assert __name__ != '__main__' or result.fitness > -1")


def test_add_an_algorithm(reader):
    reader.save("my_module.py")
    reader.follow()
    assert files(reader, "runs/*/best.safetensors")


def test_change_a_training(reader):
    # The run that is continued has taken one batch, and that counts.
    reader.instead |= {r"(learning_rate=1e-4).*": r"\1 --steps 3000"}
    reader.save("my_changes.py")
    reader.follow()
    assert len(files(reader, "runs/*/best.safetensors")) == 4
    assert '"extra_kl"' in (reader.folder / "runs/near/metrics.jsonl").read_text()
    assert '"gravity"' in (reader.folder / "runs/swing/metrics.jsonl").read_text()


def test_serve(reader):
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
    assert '{"return":1.0,"steps":1}' in reader.follow("[observations]")
    reader.save("spaces.toml")
    assert reader.shell("roving serve ppo --spaces spaces.toml --port 0 --dry-run --on docker")


def test_see_results(reader):
    reader.instead |= {
        "--video-seconds 4": "--video-seconds 0.2",
        "--watch": "",  # tests/extras/test_video.py opens the window.
        "--name walker --on": "--name walker --fresh --on",
        "s3://": "$PWD/",
    }
    reader.define("export AWS_ACCESS_KEY_ID=key AWS_SECRET_ACCESS_KEY=secret")
    for words in ("ars CartPole-v1", "es CartPole-v1", "ars Walker2d-v5 --name walker"):
        reader.shell(f"roving train {words} --steps 1 --set episode_steps=10")
    reader.follow("import numpy")
    assert files(reader, "walker.*") == ["walker.gif", "walker.mp4"]
    assert files(reader, "compare.svg")
    assert files(reader, "runs/ars-Hopper-v5-seed0/tensorboard/*")
    reader.python(then="assert actions.shape == (3, 6)")
    reader.follow()
    assert files(reader, "bucket/runs/walker/best.safetensors")


def test_experiment_files(reader):
    reader.instead |= {"episodes_per_batch=2000": "episodes_per_batch=8"}
    starter = json.loads((reader.folder / "examples/experiments/swimmer-starter.json").read_text())
    starter["config"] |= {"episodes_per_batch": 8, "timesteps_per_batch": 1}
    reader.write("humanoid.json", json.dumps(starter | {"env_id": "Humanoid-v1"}))
    reader.save("hopper.toml")
    reader.follow()
    assert len(files(reader, "runs/**/best.safetensors")) == 2
    for example in reader.folder.glob("examples/experiments/*"):
        words = "--steps 1 --set episode_steps=20 --set directions=8 --set min_steps=none --json"
        assert '"iteration": 1' in reader.shell(f"roving train {example} --fresh {words}")
