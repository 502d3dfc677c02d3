"""A user's own MuJoCo environment, whose robot leaves the sight of a camera that stands still."""

import gymnasium
from gymnasium.envs.mujoco.swimmer_v5 import SwimmerEnv


class Stray(SwimmerEnv):
    def step(self, action):
        self.data.qpos[0] += 10
        return super().step(action)


gymnasium.register("Stray-v0", Stray)
