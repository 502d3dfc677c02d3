"""Environments whose pictures say which step they are of."""

import os

import gymnasium
import numpy as np


class Painter(gymnasium.Env):
    """Its red counts the steps. Drawing uses up the random numbers that decide its rewards."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 40}  # noqa: RUF012
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.np_random.random(), self.steps == 19, False, {}

    def render(self):
        self.np_random.random()
        if self.steps > 5 and os.environ.get("OUT_OF_PAINT"):
            raise RuntimeError("out of paint")
        return np.full((31, 45, 3), (12 * self.steps, 0, 200), np.uint8)


class Blind(Painter):
    metadata = {"render_modes": []}  # noqa: RUF012


gymnasium.register("Painter-v0", Painter)
gymnasium.register("Blind-v0", Blind)
