"""`rl.VectorEnv.as_sb3`, against Stable-Baselines3's own `DummyVecEnv`."""

import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from roving import rl
from roving._errors import UsageError


def cartpoles(count):
    """These travel by value, so that workers import neither this file nor PyTorch."""

    class Marked(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.lock = threading.Lock()
            self.unwrapped.render = lambda: np.full((2, 2, 3), 7, np.uint8)

        def reset(self, *, seed=None, options=None):
            observation, _ = super().reset(seed=seed, options=options)
            return observation, {"first": observation[0]}

        def step(self, action):
            if action == 2:
                raise ZeroDivisionError
            *outcome, _ = super().step(action)
            return *outcome, {"action": action}

        def scaled(self, value, *, by):
            return value * by

    def make():
        return Marked(gymnasium.make("CartPole-v1", max_episode_steps=15, render_mode="rgb_array"))

    return [make] * count


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_the_output_is_that_of_dummy_vec_env(mode):
    theirs, random, ends = DummyVecEnv(cartpoles(3)), np.random.default_rng(0), set()
    with rl.VectorEnv(cartpoles(3), workers=2, autoreset_mode=mode) as envs:
        ours = envs.as_sb3()
        assert isinstance(ours, VecEnv)
        assert (ours.metadata, ours.render_mode) == (theirs.metadata, theirs.render_mode)
        for each in (ours, theirs):
            each.seed(4)
            each.set_options([{"low": 0.1, "high": 0.11}, {}, {}])
        for _ in range(2):  # The second reset has neither seeds nor options.
            np.testing.assert_array_equal(ours.reset(), theirs.reset(), strict=True)
            for actions in random.integers(2, size=(40, 3)):
                *arrays, infos = ours.step(actions)
                *expected, expected_infos = theirs.step(actions)
                for own, their in zip(arrays, expected, strict=True):
                    np.testing.assert_array_equal(own, their, strict=True)
                np.testing.assert_equal(infos, expected_infos)
                assert ours.reset_infos == theirs.reset_infos
                ends |= {i["TimeLimit.truncated"] for i in infos if "terminal_observation" in i}
    assert ends == {True, False}


def test_attributes_methods_images_and_a_crash():
    envs = rl.VectorEnv(cartpoles(3), workers=1, rebuild=True)
    ours = envs.as_sb3()
    first = ours.reset()
    ours.set_attr("gravity", [1, 2], indices=[2])
    assert ours.get_attr("gravity", [-1, 0]) == [[1, 2], 9.8]
    assert ours.env_method("scaled", 2, by=3, indices=1) == [6]
    assert (ours.has_attr("lock"), ours.has_attr("no_such")) == (True, False)
    with pytest.raises(AttributeError):
        ours.get_attr("no_such")
    with pytest.raises(UsageError, match="indices cannot be 3"):
        ours.get_attr("gravity", 3)
    assert ours.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [True] * 3
    assert ours.env_is_wrapped(gymnasium.wrappers.ClipAction, 0) == [False]
    assert ours.render().shape == (4, 4, 3)

    _, _, dones, infos = ours.step(np.array([0, 2, 0]))
    assert dones.tolist() == [False, True, False]
    ending = {"rebuilt": True, "TimeLimit.truncated": True, "terminal_observation": first[1]}
    np.testing.assert_equal(infos[1], ending)
    ours.close()
    assert envs.closed


def test_ppo_learns_the_same_weights_from_dict_observations():
    def make():
        env = gymnasium.make("Pendulum-v1", max_episode_steps=20)
        return Monitor(gymnasium.wrappers.TimeAwareObservation(env, flatten=False))

    def weights(envs):
        model = PPO("MultiInputPolicy", VecNormalize(envs), n_steps=32, n_epochs=1, seed=0)
        return model.learn(128).policy.parameters_to_vector()

    torch.set_num_threads(1)
    with rl.VectorEnv([make] * 2, workers=1) as envs:
        np.testing.assert_array_equal(weights(envs.as_sb3()), weights(DummyVecEnv([make] * 2)))


def test_only_the_adapter_imports_stable_baselines3():
    source = "import sys, roving.rl; roving.rl.VectorEnv; print('stable_baselines3' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "False\n"
