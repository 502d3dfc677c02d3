"""Two tasks that take seconds to learn, for trying an LSTM and a CNN.

roving train ppo examples.toy_tasks:Recall-v0 --set lstm=32 --until 1
roving train appo examples.toy_tasks:Catch-v0 --until 1
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Recall(gymnasium.Env):
    """Shows one of four signs, then nothing, and then asks for it. A guess earns 0.25."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(4)
    NOTHING, QUESTION = 4, 5

    def __init__(self, delay=8):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.steps_left = int(self.np_random.integers(4)), self.delay
        return self.sign, {}

    def step(self, action):
        if self.steps_left == 0:
            return self.NOTHING, float(action == self.sign), True, False, {}
        self.steps_left -= 1
        return self.NOTHING if self.steps_left else self.QUESTION, 0.0, False, False, {}


class Catch(gymnasium.Env):
    """A red ball falls, and a blue paddle moves to meet it. A catch earns 1, and a miss -1."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, size=10):
        self.size = size
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column = 0, self.np_random.integers(self.size)
        self.paddle = self.size // 2
        return self.picture(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + action, 0), self.size - 1)
        self.row += 1
        has_landed = self.row == self.size - 1
        reward = has_landed * (1.0 if self.paddle == self.column else -1.0)
        return self.picture(), reward, has_landed, False, {}

    def picture(self):
        pixels = np.zeros(self.observation_space.shape, np.uint8)
        pixels[self.row, self.column, 0] = pixels[-1, self.paddle, 2] = 255
        return pixels


gymnasium.register("Recall-v0", Recall, max_episode_steps=1000)
gymnasium.register("Catch-v0", Catch, max_episode_steps=1000)
