"""Changing a built-in algorithm from outside: extra_loss, schedules, target_kl and the callback."""

from functools import partial
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from roving import UsageError, rl
from roving.rl._collect.rollout import Rollout, RolloutArrays
from roving.rl._configure import configure
from roving.runs import read_record

pytestmark = [pytest.mark.usefixtures("direct"), pytest.mark.usefixtures("compilation_cache")]

TINY = {
    "ppo": {"envs": 2, "batch_steps": 16, "minibatch_size": 16, "epochs": 1},
    "appo": {"envs_per_worker": 2, "rollout_steps": 8, "batch_steps": 16, "epochs": 1},
    "impala": {"envs_per_worker": 2, "rollout_steps": 8, "batch_steps": 16},
}


def learner(name="ppo", **settings):
    algorithm = configure(name, "CartPole-v1", {"hidden": (), **TINY[name], **settings}).build()
    algorithm.attach(SimpleNamespace(workers=0))
    return algorithm, algorithm.initial_state()


def rollout():
    """Eight steps of two environments, in which the second action pays. The last is no step."""
    rng = np.random.default_rng(0)
    choices = rng.integers(2, size=(8, 2))
    valid = np.ones((8, 2), bool)
    valid[7, 1] = False
    steps = RolloutArrays(
        observations=rng.normal(size=(9, 2, 4)).astype("f4"),
        actions=np.eye(2, dtype="f4")[choices],
        log_probs=np.full((8, 2), np.log(0.5), "f4"),
        rewards=choices.astype("f4"),
        terminated=np.zeros((8, 2), bool),
        valid=valid,
        lstm_state=np.zeros((1, 2, 0), "f4"),
    )
    return Rollout(steps, steps.rewards, 0, [])


def half(steps):
    return 0.5 / (1 + steps)


@pytest.mark.pure
@pytest.mark.parametrize("name", TINY)
@pytest.mark.slow
def test_an_extra_loss_is_followed_and_reported(name):
    def imitate_first_action(batch):
        shown = batch.log_probs(np.zeros((3, 4)), np.eye(2)[[0, 0, 0]])
        facts = {"rows": batch.valid.sum(), "one": batch.mean(batch.valid), "steps": batch.steps}
        return -100 * shown.mean(), facts

    algorithm, state = learner(name, extra_loss=imitate_first_action, learning_rate=0.25)
    state, metrics = algorithm.learn(state._replace(steps=7), rollout())
    assert float(metrics["extra_loss"]) == pytest.approx(100 * np.log(2))
    assert [metrics[f"extra_{key}"] for key in ("rows", "one", "steps")] == [15, 1, 7]
    # The rewards alone would favour the second action. Adam's first step is the learning rate.
    weights = algorithm.model.weights(np.asarray(state.train_state.parameters))
    bias = weights[f"{algorithm.architecture.head}.bias"]
    assert bias == pytest.approx([0.25, -0.25], abs=1e-3)


@pytest.mark.pure
@pytest.mark.slow
def test_a_reference_policy_is_computed_with_its_own_layers_and_normaliser():
    other, _ = learner(hidden=(5,))
    parameters = np.random.default_rng(1).normal(size=other.architecture.parameter_count)
    reference = rl.Policy(
        other.architecture, parameters.astype("f4"), np.ones(4, "f4"), np.full(4, 0.3, "f4")
    )
    steps = rollout().steps
    _, extras = reference.act_batch(steps.observations[:-1].reshape(-1, 4), return_extras=True)
    chosen = (jax.nn.log_softmax(extras["outputs"]) * steps.actions.reshape(-1, 2)).sum(axis=1)

    algorithm, state = learner(extra_loss=lambda b: b.mean(b.log_probs(policy=reference)))
    _, metrics = algorithm.learn(state, rollout())
    assert float(metrics["extra_loss"]) == pytest.approx(float(chosen[:-1].mean()), rel=1e-4)


@pytest.mark.pure
def test_an_extra_loss_that_is_not_one_number_is_refused():
    algorithm, state = learner(extra_loss=lambda batch: batch.values)
    with pytest.raises(UsageError, match=r"returned a loss of the form \(16,\)"):
        algorithm.learn(state, rollout())


@pytest.mark.pure
def test_schedules_reach_the_update_which_is_compiled_once():
    traces = []

    def count(batch):
        traces.append(batch)
        return 0.0

    algorithm, state = learner(
        extra_loss=count,
        learning_rate=lambda steps: 0.1 - steps / 1000,
        value_weight=lambda steps: 0 if steps < 20 else 1,
    )

    def moved(steps):
        after, metrics = algorithm.learn(state._replace(steps=steps), rollout())
        change = np.asarray(after.train_state.parameters - state.train_state.parameters)
        return float(metrics["learning_rate"]), abs(algorithm.model.weights(change)["value.bias"])

    assert moved(0) == pytest.approx((0.1, 0))
    assert moved(50) == pytest.approx((0.05, 0.05), rel=1e-2)
    assert moved(200) == (0, 0)
    assert len(traces) == 1


@pytest.mark.pure
@pytest.mark.slow
def test_target_kl_ends_the_epochs_before_the_step_that_is_too_far():
    settings = {"epochs": 20, "learning_rate": 0.01}
    algorithm, state = learner(**settings, target_kl=lambda steps: [1e-3, 10][steps > 0])
    stopped, _ = algorithm.learn(state, rollout())
    whole, _ = algorithm.learn(state._replace(steps=1), rollout())
    taken = int(stopped.train_state.adam.count)
    assert 1 < taken < int(whole.train_state.adam.count) == 20

    algorithm, state = learner(**settings | {"epochs": taken})
    same, metrics = algorithm.learn(state, rollout())
    assert np.allclose(stopped.train_state.parameters, same.train_state.parameters, atol=1e-5)
    assert metrics["kl_divergence"] < 1.5e-3


@pytest.mark.pure
def test_the_record_tells_functions_apart_by_their_numbers():
    def label(key, function):
        return configure("ppo", "CartPole-v1", {key: function}).record().settings[key]

    def l2(weight):
        return lambda batch: weight * jnp.sum(batch.weights["value.weight"] ** 2)

    assert label("clip", half) == label("clip", f"{__name__}:half")
    assert label("clip", half).startswith(f"{__name__}:half#")
    assert label("clip", lambda steps: 0.1) != label("clip", lambda steps: 0.2)
    assert label("extra_loss", l2(0.1)) == label("extra_loss", l2(0.1))
    assert label("extra_loss", l2(0.1)) != label("extra_loss", l2(0.2))
    assert label("extra_loss", partial(max, 1)) != label("extra_loss", partial(max, 2))

    def in_script(**variables):
        source = "lambda batch: batch.steps * sum(weight * x for x in batch.values)"
        return label("extra_loss", eval(source, variables))

    assert in_script(steps=1e5, weight=1) == in_script(steps=2e5, weight=1)
    assert in_script(steps=1e5, weight=1) != in_script(steps=1e5, weight=2)


@pytest.mark.pure
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": half}, "gamma cannot follow a schedule.* Only learning_rate, "),
        ({"clip": "nowhere:half"}, "Could not import nowhere:half for clip"),
        ({"clip": lambda progress_remaining: 0.2 * progress_remaining}, "as in Stable-Baselines3"),
        ({"learning_rate": lambda f: 3e-4 * f}, "as in Stable-Baselines3"),
        ({"clip": lambda: 0.1}, "The schedule of clip.* must take the steps"),
        ({"gae_lambda": lambda steps: 2}, "went wrong at 0 steps: gae_lambda cannot be 2"),
        ({"extra_loss": "l2"}, "Give a function, or its module:name"),
        ({"learning_rate": half, "anneal_steps": 10}, "anneal_steps has no effect"),
    ],
)
def test_a_function_that_cannot_work_is_refused_before_the_run(settings, message):
    with pytest.raises(UsageError, match=message):
        configure("ppo", "CartPole-v1", settings)


class Levels(gymnasium.Env):
    """Episodes of one step, which pay the level."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    level = 1

    def raise_level(self, by):
        self.level += by

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, "f4"), {}

    def step(self, action):
        info = {"is_success": self.level > 1, "level": self.level, "text": "no number"}
        return np.zeros(1, "f4"), self.level, True, False, info


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "rate", "settings"),
    [("ppo", "learning_rate", TINY["ppo"]), ("es", "step_size", {"directions": 8})],
)
def test_a_callback_changes_settings_and_environments_and_a_resume_keeps_both(
    algorithm, rate, settings, tmp_path, caplog
):
    def curriculum(metrics, controls):
        if metrics["iteration"] == 1:
            with pytest.raises(UsageError, match=f"hidden cannot change during a run.* {rate}"):
                controls.set(hidden=(3,))
            with pytest.raises(UsageError, match="raise_level can be given only"):
                controls.call("raise_level", object())
            controls.set_attr("level", 2)
            controls.call("raise_level", by=np.int64(3))
            assert controls.policy.act(np.zeros(1)) in (0, 1)
        else:
            controls.set(**{rate: 0.125})
            assert controls.settings[rate] == 0.125

    options = {"workers": 1, "out": tmp_path, "eval_every": 1, "eval_episodes": 2, "hidden": ()}
    options |= {**settings, rate: half, "info_keys": ["level", "text"]}
    rl.train(algorithm, Levels, steps=32, callback=curriculum, **options)
    seen = []
    result = rl.train(
        algorithm, Levels, steps=48, callback=lambda row, own=seen: own.append(row), **options
    )

    def column(key):
        return [row[key] for row in result.metrics]

    assert column(rate) == pytest.approx([0.5, 0.5 / 17, 0.125])
    assert [row["iteration"] for row in seen] == [3]
    assert column("return_max") == [1, 5, 5]
    assert (column("info_level")[0], column("info_is_success")[-1]) == (1, 1)
    assert column("eval_info_level") == column("eval_return_mean") == [1, 1, 1]
    assert "info_keys has 'text'" in caplog.text
    # A tenth of 48 steps pays for four episodes.
    assert (result.episodes, result.return_stderr) == (4, 0)
    assert result.info == read_record(tmp_path).result["info"] == {"is_success": 0, "level": 1}

    with pytest.raises(UsageError, match=f"{rate} was .*half#.* and is now .*<lambda>#"):
        rl.train(algorithm, Levels, steps=64, **options | {rate: lambda steps: 0.1})


@pytest.mark.slow
def test_an_extra_loss_sees_what_a_callback_changes(tmp_path):
    held, compiled = {"weight": 1.0, "table": np.ones(3)}, []

    def callback(metrics, controls):
        compiled.append(controls._algorithm.jitted_update)
        if metrics["iteration"] == 2:
            held["weight"] = 2.0
        if metrics["iteration"] == 3:
            held["table"][0] = 5

    def extra_loss(batch):
        return held["weight"] * (held["table"] + 0 * batch.steps).sum()

    settings = {"hidden": (), "workers": 1, "report_episodes": 1, **TINY["ppo"]}
    result = rl.train(
        "ppo",
        "CartPole-v1",
        steps=64,
        out=tmp_path,
        callback=callback,
        extra_loss=extra_loss,
        **settings,
    )
    assert [row["extra_loss"] for row in result.metrics] == [3, 3, 6, 14]
    assert compiled[0] is compiled[1]
