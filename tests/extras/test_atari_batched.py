"""ALE's own vector environment as a batched simulator."""

import ale_py
import gymnasium
import numpy as np
import pytest

from roving.rl._collect import actor_host
from roving.rl._collect.rollout import Parameters
from roving.rl._configure import configure
from roving.rl._envs.batched import Batched

pytestmark = pytest.mark.pure


def rollout_in(mode, frames, **settings):
    def make(count):
        gymnasium.register_envs(ale_py)
        small = {"img_height": 40, "img_width": 40, "noop_max": 0, "use_fire_reset": False}
        same = {"autoreset_mode": mode, "repeat_action_probability": 0.0, "num_threads": 1}
        return gymnasium.make_vec(
            "ALE/Pong-v5", count, max_num_frames_per_episode=frames, **small, **same
        )

    given = {"envs": 1, "batch_steps": 7, "hidden": [4], **settings}
    ppo = configure("ppo", Batched(make), given, workers=1).build()
    assert ppo.settings.reward_clip == 1  # It is the preset for Atari games.
    config = actor_host.ActorConfig(
        ppo.environment.make, ppo.model, ppo.rollouts, ppo.env_spec, 0, True, True
    )
    size = ppo.environment.observations.size
    parameters = Parameters(ppo.starting_point()[0], np.zeros(size, "f"), np.ones(size, "f"), 0)
    return actor_host.ActorHost(config).collect(
        actor_host.RolloutRequest(range(1), (0, 0)), parameters
    )[0]


@pytest.mark.slow
def test_each_way_of_truncating_keeps_the_last_observation():
    first, *others = (
        rollout_in("NextStep", 16),
        rollout_in("SameStep", 16),
        rollout_in("NextStep", 1000, episode_steps=4),
    )
    for rollout in first, *others:
        assert rollout.steps.valid.ravel().tolist() == [1, 1, 1, 1, 0, 1, 1]
        assert [episode.steps for episode in rollout.episodes] == [4]
        frames = rollout.steps.observations.reshape(8, 4, -1)
        assert (frames[:4].ravel() == first.steps.observations[:4].ravel()).all()
        # The last observation goes on from the one before, and the next begins with an empty stack.
        assert (frames[4, :3] == frames[3, 1:]).all()
        assert frames[5].any(axis=1).tolist() == [0, 0, 0, 1]
