"""Continuing a run with other settings, and resuming one whose preset has changed."""

import json

import gymnasium
import numpy as np
import pytest
from small_runs import bits, newest_checkpoint, train

from roving import UsageError, rl
from roving.rl._algorithms.ars import Ars
from roving.rl._configure import configure
from roving.runs import read_checkpoint, read_record

pytestmark = [pytest.mark.usefixtures("direct"), pytest.mark.usefixtures("compilation_cache")]


def pendulum(g):
    return gymnasium.make("Pendulum-v1", g=g)


@pytest.mark.slow
def test_ppo_keeps_its_critic_optimizer_normalisers_counts_and_other_settings(tmp_path):
    tiny = {"envs": 2, "batch_steps": 16, "minibatch_size": 16, "epochs": 1, "hidden": (4,)}
    tiny |= {"env_args": {"g": 9}, "eval_episodes": 1}
    old = rl.train("ppo", "Pendulum-v1", workers=1, steps=32, out=tmp_path / "old", **tiny)
    changes = {"resume_from": old.path, "learning_rate": 1e-4, "env_args": {"g": 3}}
    options = {"workers": 1, "out": tmp_path / "new", "report_episodes": 1}
    new = rl.train("ppo", "Pendulum-v1", steps=48, **options, **changes)

    last = read_checkpoint(newest_checkpoint(old.path))
    first = read_checkpoint(min((new.path / "checkpoints").glob("*.safetensors")))
    assert {"learner.parameters", "optimizer.square", "returns.mean"} < first.tensors.keys()
    for name, tensor in first.tensors.items():
        assert np.array_equal(tensor, last.tensors[name]), name
    (row,) = new.metrics
    assert (row["iteration"], row["steps"], row["updates"]) == (3, 48, 3)
    assert row["learning_rate"] == pytest.approx(1e-4)

    # The environment is never built without the arguments that it inherits.
    inherited = configure("ppo", pendulum, {"resume_from": old.path}, out=tmp_path / "x")
    assert inherited.settings.env_args == {"g": 9}
    with pytest.raises(UsageError, match=r"other settings.* resume_from"):
        rl.train("ppo", "Pendulum-v1", out=old.path, learning_rate=1e-4, **tiny)

    # It resumes by its own checkpoints, and no longer needs the other run.
    old.path.rename(tmp_path / "gone")
    again = configure("ppo", "Pendulum-v1", changes, out=new.path)
    assert again.record().identity() == read_record(new.path).identity()
    assert again.settings.hidden == (4,)


@pytest.mark.slow
def test_evolution_goes_on_as_if_unbroken_and_refuses_what_cannot_carry_over(tmp_path):
    schedule = {"step_size": lambda steps: 0.03}
    whole = train("es", "CartPole-v1", tmp_path / "whole", workers=1, **schedule)
    old = train("es", "CartPole-v1", tmp_path / "old", workers=1, steps=500, **schedule)
    start = {"resume_from": old.path, "step_size": 0.03}
    new = rl.train("es", "CartPole-v1", out=tmp_path / "new", workers=1, steps=1500, **start)
    ours, theirs = (
        {name: each for name, each in bits(run)[0].items() if not name.startswith("best.")}
        for run in (new, whole)
    )
    assert ours == theirs

    def refused(message, algorithm="es", env="CartPole-v1", out=tmp_path / "x", steps=None, **more):
        with pytest.raises(UsageError, match=message):
            configure(algorithm, env, start | more, out=out, steps=steps, fresh=True)

    refused("cannot change hidden.* it was 16 in .* and is now 8,8", hidden=(8, 8))
    refused("cannot change optimizer", optimizer="sgd")
    refused("trained with es, whose state ars cannot continue", algorithm="ars")
    refused("The observations of Acrobot-v1 .* same spaces", env="Acrobot-v1")
    refused("they count here too. Give more steps", steps=500)
    refused("in the same folder", out=old.path)
    refused("does not hold a training's whole state", resume_from=old.path / "best.safetensors")
    refused("each say where to start", init_from=str(old.path))
    with pytest.raises(UsageError, match=r"The step_size of .* was .*<lambda>, which a checkpoint"):
        configure("es", "CartPole-v1", {"resume_from": old.path}, out=tmp_path / "x")
    usual = configure("es", "CartPole-v1", start, out=tmp_path / "x")
    assert usual.budget.steps == old.metrics[-1]["steps"] + 300_000


@pytest.mark.slow
def test_a_run_resumes_with_the_preset_that_it_began_with(tmp_path, monkeypatch, caplog):
    def ships(steps, **settings):
        monkeypatch.setitem(Ars.presets, "CartPole", rl.Preset.of(steps, **settings))

    def run(**more):
        return rl.train("ars", "CartPole-v1", out=tmp_path, workers=1, eval_episodes=2, **more)

    ships(2000, directions=4, best_directions=2, step_size=0.05)
    first = run(noise_std=0.1, callback=lambda row: True)
    began = read_record(tmp_path)
    ships(10**9, directions=6, hidden=(8,), noise_std=0.5, min_steps=100)
    resumed = run(noise_std=0.1)
    assert len(first.metrics) < len(resumed.metrics)
    now = read_record(tmp_path)
    assert (now.settings, now.budget) == (began.settings, began.budget)
    assert "keeps the settings that it began with: hidden=none" in caplog.text

    # What the user gave is no part of the preset, so it must be given again.
    with pytest.raises(UsageError, match=r"noise_std was 0\.1 and is now 0\.5"):
        run()
    with pytest.raises(UsageError, match="directions was 4 and is now 6"):
        run(noise_std=0.1, directions=6)

    # Earlier releases did not record what was given.
    record = json.loads((tmp_path / "run.json").read_text())
    del record["given"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert configure("ars", "CartPole-v1", {}, out=tmp_path).record().identity() == began.identity()
    assert configure("ars", "CartPole-v1", {}, out=tmp_path, fresh=True).settings.hidden == (8,)
