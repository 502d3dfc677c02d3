"""Continuing a run with other settings, and resuming one whose preset has changed."""

import json

import gymnasium
import jax
import numpy as np
import pytest
from small_runs import bits, newest_checkpoint, train

from roving import UsageError, rl
from roving._cli.training import provide_for
from roving._runs.submission import Submission
from roving.rl._algorithms.ars import Ars
from roving.rl._configure import configure
from roving.rl._experiments import from_words
from roving.rl._policy_files import SavedPolicy
from roving.rl._train import for_folder, open_folder
from roving.rl._training.resuming import taken_over
from roving.runs import Checkpoint, read_checkpoint, read_record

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


TINY_DQN = {"envs": 1, "rollout_steps": 4, "hidden": (), "anneal_steps": 100}


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """Makes a run of dqn that has 200,000 steps and a replay buffer, with no training."""
    monkeypatch.chdir(tmp_path)

    def make(name="old", changes=None, **settings):
        config = configure("dqn", "CartPole-v1", settings or TINY_DQN, name=name, steps=250_000)
        algorithm = config.build()
        algorithm.attach(None)
        policy = SavedPolicy(algorithm.policy(algorithm.initial_state()), algorithm.env_spec, 1)
        saved = policy.to_checkpoint()
        facts = {**saved.facts, "steps": 200_000, "seconds": 1, **(changes or {})}
        with open_folder(config) as folder:
            segments = {"replay": lambda: Checkpoint({}, {})}
            folder.save_checkpoint(1, Checkpoint(saved.tensors, facts, segments), keep=1)

    return make


def continued(**changes):
    return configure("dqn", "CartPole-v1", {"resume_from": "old", **changes}, name="new")


@pytest.mark.pure
def test_a_new_learning_rate_is_not_annealed_by_the_old_runs_steps(stopped, caplog):
    stopped()
    assert continued(learning_rate=1e-4).settings.anneal_steps is None
    assert continued(learning_rate=1e-4, anneal_steps=7).settings.anneal_steps == 7
    taken_over(continued(), is_same=True)
    assert "keeps anneal_steps=100 of old" in caplog.text
    stopped("set", {"changed": {"learning_rate": 0.5}})
    assert continued(resume_from="set").settings.anneal_steps is None


@pytest.mark.pure
def test_a_replay_buffer_is_sent_and_kept_only_if_its_steps_suit_the_new_run(stopped, caplog):
    def sent(config):
        words = {"resume_from": config.settings.resume_from}
        provide_for(from_words("dqn", "", {}, words), job := Submission("docker", {}, "a"), config)
        return job.settings.include

    stopped()
    last = "runs/old/checkpoints/000001-000000001.safetensors"
    assert taken_over(same := continued(gamma=0.5), is_same=True).segments
    assert sent(same) == ("runs/old",)
    assert sent(continued(resume_from=last)) == (last, "runs/old/checkpoints/segments")
    for key, value in {"reward_clip": 0.5, "envs": 2, "wrappers": ["OrderEnforcing"]}.items():
        assert not taken_over(other := continued(**{key: value}), is_same=True).segments
        assert f"left behind, since this run has another {key}." in caplog.text
        assert sent(other) == (last, "runs/old/run.json")


@pytest.mark.pure
def test_a_continued_run_that_resumes_with_no_limit_has_the_budget_of_a_new_one(stopped):
    stopped()
    assert continued().budget.steps == 300_000
    stopped("new", resume_from="old")
    assert continued().budget.steps == 300_000


class Layer:
    def __init__(self, activation):
        self.activation = activation

    def init(self, key, x):
        return {"weight": jax.numpy.ones((x.shape[1], 3))}

    def apply(self, parameters, x):
        return self.activation(x @ parameters["weight"])


@pytest.mark.pure
@pytest.mark.slow
def test_a_network_that_computes_something_else_is_not_taken_for_the_old_one(stopped, caplog):
    def resume(network, **more):
        config = configure("dqn", "CartPole-v1", {"network": network, **more}, name="old")
        with open_folder(config) as folder:
            for_folder(config, folder)

    stopped(network=Layer(jax.nn.tanh))
    same, edited = Layer(lambda x: 2 * jax.nn.sigmoid(2 * x) - 1), Layer(jax.nn.relu)
    resume(same)
    continued(network=same)
    rl.load_policy("old", network=same)
    assert "something else" not in caplog.text
    with pytest.raises(UsageError, match="another network: Layer computes something else"):
        resume(edited)
    with pytest.raises(UsageError, match="computes something else than it did in old"):
        continued(network=edited)
    resume(edited, resume_anyway=True)
    rl.load_policy("old", network=edited)
    assert "computes something else than when" in caplog.text
    configure("dqn", "CartPole-v1", {"network": edited, "init_from": "old"}, name="new")
    assert "The policy in old will act differently" in caplog.text


@pytest.mark.slow
def test_dqn_explores_by_its_steps_when_its_rollouts_change_size(tmp_path):
    tiny = {"workers": 1, "eval_episodes": 1, "report_episodes": 1, "iteration_steps": 64}
    first = {"hidden": (4,), "envs": 8, "rollout_steps": 16, "epsilon_steps": 1024}
    first |= {"final_epsilon": 0.01, "warmup_steps": 5000}
    rl.train("dqn", "CartPole-v1", steps=480, out=tmp_path / "old", **first, **tiny)
    changes = {"resume_from": tmp_path / "old", "envs": 4, "steps": 520}
    new = rl.train("dqn", "CartPole-v1", out=tmp_path / "new", **changes, **tiny)
    assert new.metrics[0]["epsilon"] == pytest.approx(0.5, abs=0.05)
