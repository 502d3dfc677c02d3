"""Games with action masks, which raise on a forbidden action, and one with images in a Dict."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Shop(gymnasium.Env):
    """Some of six goods are in stock. Taking the one with the highest number earns 1.

    The stock is only in the mask, so a policy that ignores it cannot help breaking the rules. The
    last observation allows nothing.
    """

    def __init__(self, source="info", choices=1, empty_at=None):
        self._source, self._choices, self._empty_at = source, choices, empty_at
        self.action_space = spaces.Discrete(6) if choices == 1 else spaces.MultiDiscrete([6] * 2)
        self.observation_space = spaces.Box(0, 1, (1,))
        if source == "observation":
            parts = {"action_mask": spaces.MultiBinary(6 * choices), "time": self.observation_space}
            self.observation_space = spaces.Dict(parts)
        if source == "method":
            self.action_masks = lambda: self._stock.ravel().astype(bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._observe()

    def step(self, action):
        taken = np.ravel(action)
        if not self._stock[range(self._choices), taken].all():
            raise AssertionError(f"{action} is forbidden by {self._stock}")
        best = 5 - self._stock[:, ::-1].argmax(axis=1)
        self._time += 1
        observation, info = self._observe()
        return observation, float((taken == best).mean()), self._time == 8, False, info

    def _observe(self):
        self._stock = np.zeros((self._choices, 6), np.int8)
        if self._time not in (8, self._empty_at):
            for row in self._stock:
                row[self.np_random.choice(6, 3, replace=False)] = 1
        time = np.float32([self._time / 8])
        if self._source == "observation":
            return {"action_mask": self._stock.ravel(), "time": time}, {}
        mask = self._stock[0] if self._choices == 1 else tuple(self._stock)
        return time, {"action_mask": mask} if self._source == "info" else {}


class Signs(gymnasium.Env):
    """One side of an image is lit, and a number far from zero says whether to go there or away."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {"camera": spaces.Box(0, 255, (8, 8, 1), np.uint8), "order": spaces.Box(0, 2000, (1,))}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action):
        reward, self._time = float(action == self._side ^ self._away), self._time + 1
        return self._observe(), reward, self._time == 8, False, {}

    def _observe(self):
        self._side, self._away = self.np_random.integers(2, size=2).tolist()
        camera = np.zeros((8, 8, 1), np.uint8)
        camera[self.np_random.integers(8), 4 * self._side : 4 * self._side + 4] = 255
        return {"camera": camera, "order": np.float32([1000.25 + self._away / 2])}
