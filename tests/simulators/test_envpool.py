"""EnvPool as a batched simulator, by its id and from a function."""

import envpool
import numpy as np
import pytest

from roving import UsageError, rl
from roving.rl._collect import actor_host
from roving.rl._collect.rollout import Parameters
from roving.rl._configure import configure
from roving.rl._envs.environment import resolve


def rollout_of(env, seed=0, **settings):
    ppo = configure("ppo", env, {"envs": 3, "batch_steps": 3 * 30, **settings}, workers=1).build()
    config = actor_host.ActorConfig(
        ppo.environment.make, ppo.model, ppo.rollouts, ppo.env_spec, seed, False, True
    )
    size = ppo.environment.observations.size
    parameters = Parameters(ppo.starting_point()[0], np.zeros(size, "f"), np.ones(size, "f"), 0)
    request = actor_host.RolloutRequest(range(3), (0, 0), is_exact=True)
    return actor_host.ActorHost(config).collect(request, parameters).rollout


def pool(count):
    return envpool.make_gymnasium("CartPole-v1", num_envs=count)


@pytest.mark.pure
@pytest.mark.parametrize("limit", [{"episode_steps": 4}, {"env_args": {"max_episode_steps": 4}}])
def test_a_truncated_episode_keeps_its_last_observation(limit):
    rollout = rollout_of("envpool:CartPole-v1", **limit)
    steps = rollout.steps
    assert (steps.valid.T == [1, 1, 1, 1, 0] * 6).all()
    assert {episode[:3] for episode in rollout.episodes} == {(4, 4, True)}
    # In a step, the cart moves by a fiftieth of its speed.
    position, speed = steps.observations[..., 0], steps.observations[..., 1]
    follows = np.isclose(position[1:], position[:-1] + speed[:-1] / 50, rtol=0, atol=1e-7)
    assert (follows == steps.valid).all()


@pytest.mark.pure
def test_a_limit_resets_only_the_environments_that_reach_it():
    rollout = rollout_of(rl.Batched(pool), episode_steps=16, batch_steps=600)
    steps = rollout.steps
    assert steps.terminated.any()
    assert rollout.truncated.any()
    position, speed = steps.observations[..., 0], steps.observations[..., 1]
    follows = np.isclose(position[1:], position[:-1] + speed[:-1] / 50, rtol=0, atol=1e-7)
    assert (follows == steps.valid).all()
    assert all(episode.reward == episode.steps <= 16 for episode in rollout.episodes)


@pytest.mark.pure
@pytest.mark.parametrize("env", ["envpool:CartPole-v1", rl.Batched(pool)])
def test_a_pool_is_seeded_by_the_run(env):
    first, again, other = (rollout_of(env, seed).steps.observations for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first[0] != other[0]).all()


@pytest.mark.pure
def test_an_id_has_its_tasks_preset_and_time_limit():
    pong, cheetah = resolve("envpool:Pong-v5"), resolve("envpool:HalfCheetah-v4")
    assert (pong.task, pong.time_limit, pong.is_image) == ("ALE", 27_000, True)
    assert (cheetah.task, cheetah.time_limit) == ("HalfCheetah", 1000)
    with pytest.raises(UsageError, match="Did you mean 'envpool:CartPole-v1'"):
        resolve("envpool:Cartpole-v1")
    with pytest.raises(UsageError, match="batch_size"):
        rollout_of("envpool:CartPole-v1", env_args={"batch_size": 1})


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["ppo", "ars"])
def test_a_run_resumes_and_is_evaluated(algorithm, tmp_path):
    settings = {"workers": 1, "out": tmp_path, "eval_episodes": 2}
    first = rl.train(algorithm, "envpool:CartPole-v1", steps=1, **settings)
    more = first.metrics[-1]["steps"] + 1
    second = rl.train(algorithm, "envpool:CartPole-v1", steps=more, **settings)
    assert [row["iteration"] for row in second.metrics] == [1, 2]
    assert rl.evaluate(tmp_path, episodes=second.episodes).return_mean == second.return_mean
