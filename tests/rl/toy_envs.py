"""Tiny environments, each with one way of being awkward."""

import os
import signal
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Follow(gymnasium.Env):
    """The best action equals the observation. Episodes vary in length, so they end out of order."""

    observation_space = spaces.Box(-1, 1, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(5, 15)
        self.target = self.draw()
        return self.target, {}

    def step(self, action):
        reward = -float(np.square(action - self.target).sum())
        self.steps_left -= 1
        self.target = self.draw()
        return self.target, reward, self.steps_left == 0, False, {}

    def draw(self):
        return self.np_random.uniform(-1, 1, 2)


class Remembers(Follow):
    """Its reward depends on how many episodes it has played."""

    episodes = 0

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.episodes += terminated
        return observation, reward * (1 + self.episodes), terminated, truncated, info


class DrawsGlobally(Follow):
    def draw(self):
        return np.random.uniform(-1, 1, 2)


class IgnoresSeeds(Follow):
    def draw(self):
        return np.random.default_rng().uniform(-1, 1, 2)


class Faulty(Follow):
    """Goes wrong at the third step of a `share` of its episodes, and stays wrong if it raised."""

    def __init__(self, fault, share):
        self.fault, self.share, self.broken = fault, share, False

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.fails_at = self.steps_left - 3 if self.np_random.random() < self.share else None
        return first

    def step(self, action):
        assert np.isfinite(action).all()
        observation, reward, *rest = super().step(action)
        if self.broken or self.steps_left == self.fails_at:
            if self.fault == "raise":
                self.broken = True
                raise RuntimeError("the simulator melted")
            if self.fault == "reward":
                reward = float("nan")
            else:
                observation = np.array([0.0, float(self.fault)])
        return observation, reward, *rest


class KillsItsWorker(Follow):
    """In mid-episode, kills the process that manages to delete a file from `orders`."""

    def __init__(self, orders):
        self.orders = Path(orders)

    def step(self, action):
        if self.steps_left == 2:
            for order in self.orders.iterdir():
                try:
                    order.unlink()
                except FileNotFoundError:
                    continue
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Stalls(Follow):
    """In mid-episode, the process that manages to delete a file from `orders` hangs for good."""

    def __init__(self, orders):
        self.orders = Path(orders)

    def step(self, action):
        hang_if_ordered(self.orders)
        return super().step(action)


def hang_if_ordered(orders):
    for order in orders.iterdir():
        try:
            order.unlink()
        except FileNotFoundError:
            continue
        time.sleep(3600)


class HoldsALicence(Follow):
    def __init__(self, folder):
        descriptor, self.licence = tempfile.mkstemp(dir=folder)
        os.close(descriptor)

    def close(self):
        os.remove(self.licence)


class Endless(gymnasium.Env):
    """Counts its steps, in one array that it reuses."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.zeros(1)
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, False, False, {}


class WithSpaces(gymnasium.Env):
    """Insists that each action is in its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}
