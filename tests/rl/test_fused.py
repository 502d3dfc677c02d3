"""`ppo` on a JAX simulator, which is compiled with the update."""

import jax
import numpy as np
import pytest
from toy_simulator import MaskedCounter, counter

from roving import UsageError, rl
from roving.rl._algorithms.fused import FusedPpo
from roving.rl._algorithms.jax_model import JAX
from roving.rl._algorithms.ppo import Ppo
from roving.rl._collect.jax_actor import ActorInputs, JaxActor
from roving.rl._collect.rollout import Rollout
from roving.rl._configure import configure
from roving.rl._jax_simulator import adapted
from roving.rl._math.randomness import Stream, seeds
from roving.rl._policy.layers import Layers

pytestmark = [pytest.mark.pure, pytest.mark.usefixtures("compilation_cache")]
SMALL = {"envs": 4, "batch_steps": 32, "minibatch_size": 16, "epochs": 2, "hidden": (8,)}


def roll_out(env, **settings):
    """One rollout of 8 rows, by a policy that has learnt nothing."""
    algorithm = configure("ppo", env, SMALL | settings).build()
    made, model = adapted(algorithm.environment.make()), algorithm.model
    spaces = model.architecture.observations, model.architecture.actions
    layers = Layers(model.architecture, JAX)
    actor = JaxActor(made.simulator, layers, spaces, algorithm.rollouts, algorithm.env_spec)
    acting = ActorInputs(model.weights(algorithm.starting_point()[0]), 0.0, 1.0, made.params)

    def both(key):
        return actor.roll_out(acting, actor.start(made.params, key, 0), key)[1:]

    return jax.device_get(jax.jit(both)(jax.random.key(0)))


@pytest.mark.parametrize(
    ("settings", "shown", "marks", "lengths"),
    [
        ({}, "012301230", "...-...-", [3, 3]),
        ({"env_args": {"ends_at": 3}}, "012012012", "..T..T..", [3, 3]),
        ({"episode_steps": 2}, "012012012", "..-..-..", [2, 2, 2]),
        ({"env_args": {"breaks_at": 2}}, "010101010", ".-.-.-.-", [2, 2, 2, 2]),
    ],
    ids=["truncated", "terminated at the limit", "episode_steps", "NaN"],
)
@pytest.mark.slow
def test_the_grid_is_an_actors(settings, shown, marks, lengths):
    steps, discounted, endings = roll_out(counter, gamma=0.5, **settings)
    assert (list(map(int, shown)) == steps.observations[..., 0].T).all()
    assert ([mark != "-" for mark in marks] == steps.valid.T).all()
    assert ([mark == "T" for mark in marks] == steps.terminated.T).all()
    paid = steps.actions.argmax(axis=-1) == steps.observations[:-1, :, 1]
    assert (steps.rewards == paid * steps.valid).all()
    episodes = endings.episodes()
    assert [episode.steps for episode in episodes[::4]] == lengths
    if "breaks_at" in settings.get("env_args", {}):
        assert all("NaN" in episode.failure.summary for episode in episodes)
        return
    last = lengths[0] - 1
    assert [each.reward for each in episodes[:4]] == paid[: last + 1].sum(axis=0).tolist()
    assert [each.info["is_success"] for each in episodes[:4]] == paid[last].tolist()
    assert (discounted[1] == 0.5 * paid[0] + paid[1]).all()
    assert {episode.hit_limit for episode in episodes} == {"episode_steps" in settings}


@pytest.mark.slow
def test_a_mask_in_the_observation_is_kept_to():
    steps, _, _ = roll_out(MaskedCounter)
    assert (steps.rewards == steps.valid).all()
    assert (steps.log_probs[steps.valid] == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"learning_rate": lambda steps: 1 / (100 + steps)},
        pytest.param({"anneal_steps": 96}, marks=pytest.mark.long),
    ],
    ids=["constant", "schedule", "anneal_steps"],
)
def test_an_iteration_learns_what_ppo_learns_from_the_same_rollouts(changes):
    settings = SMALL | {"iteration_steps": 96, "learning_rate": 0.01} | changes
    config = configure("ppo", counter, settings)
    fused, plain = config.build(), Ppo(config)
    assert type(fused) is FusedPpo
    start, *keys = map(jax.random.key, seeds(0, Stream.ROLLOUTS, 0, 4))

    class Replaying:
        queue_depth, columns = 0, None

        def publish(self, parameters):
            self.parameters = parameters

        def take(self):
            vector, mean, scale, version = self.parameters
            acting = ActorInputs(plain.model.weights(vector), mean, scale, params)
            self.columns, *rest = act(acting, self.columns or first, keys[version])
            steps, discounted, endings = jax.device_get(rest)
            return Rollout(steps, discounted, version, endings.episodes())

    with fused.start_workers(None) as workers, fused.connect(workers, None):
        ours = fused.iterate(fused.initial_state(), 1, [])
    params, act = fused._env.params, jax.jit(fused._actor.roll_out)
    first = jax.jit(fused._actor.start, static_argnums=2)(params, start, 0)
    plain.attach(Replaying())
    theirs = plain.iterate(plain.initial_state(), 1, [])

    assert (ours.steps, ours.episodes) == (theirs.steps, theirs.episodes)
    assert ours.metrics == pytest.approx(theirs.metrics, abs=1e-5)
    for mine, other in zip(*map(jax.tree.leaves, (ours.state, theirs.state)), strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-4, atol=1e-5)


@pytest.mark.long
def test_it_learns_is_bent_and_resumes(tmp_path):
    def callback(metrics, controls):
        if metrics["iteration"] == 4:
            with pytest.raises(UsageError, match="set_attr on one of its parameters: ends_at"):
                controls.call("reset")
            controls.set_attr("bonus", 10.0)

    settings = SMALL | {
        "out": tmp_path,
        "learning_rate": lambda steps: 0.03 if steps < 900 else 0.001,
        "extra_loss": lambda batch: 0 * batch.mean(batch.values) + batch.steps,
    }
    first = rl.train("ppo", counter, steps=1200, callback=callback, **settings)
    rows = first.metrics
    assert [row["steps"] for row in rows] == [240, 480, 720, 960, 1200]
    assert [row["updates"] for row in rows] == [40, 80, 120, 160, 200]
    assert {row["workers"] for row in rows} == {0}
    assert [rows[n]["learning_rate"] for n in (0, 4)] == pytest.approx([0.03, 0.001])
    assert rows[0]["extra_loss"] == 4.5 * 24
    assert (rows[3]["return_max"], rows[4]["return_max"]) == (3, 33)
    assert rows[4]["eval_return_mean"] == first.return_mean == 3
    assert [rl.load_policy(tmp_path).act([1, coin]) for coin in (0, 1)] == [0, 1]

    resumed = rl.train("ppo", counter, steps=1300, **settings).metrics
    assert resumed[:5] == rows
    assert (resumed[5]["updates"], resumed[5]["return_max"]) == (240, 33)


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        ({"workers": 2}, {}, "has no workers"),
        ({}, {"wrappers": ["RecordEpisodeStatistics"]}, "gymnax's own wrappers"),
    ],
)
def test_what_means_nothing_is_refused(options, settings, words):
    with pytest.raises(UsageError, match=words):
        configure("ppo", counter, settings, **options)


def test_other_algorithms_step_it_as_a_gymnasium_environment():
    env = adapted(configure("dqn", counter, {}, workers=1).environment.make())
    observation, _ = env.reset(seed=1)
    for step in (1, 2, 3):
        observation, reward, terminated, truncated, _ = env.step(int(observation[1]))
        assert (observation[0], reward, terminated, truncated) == (step, 1, False, step == 3)
