"""Environments for `rl.VectorEnv`, and an exact comparison of what they give."""

import ctypes
import os
import resource
import signal
import sys
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from support import Unloadable, Unpicklable, block, die, wait_for_file

FINE, END, RAISE, EXIT, SEGFAULT, KILL, HANG, INTERRUPT, UNPICKLABLE, UNLOADABLE, MISFIT = range(11)
NO_INFO = 11


class Varied(gymnasium.Env):
    """Nested spaces, episodes of random length, and infos whose keys and types come and go."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012
    render_mode = "rgb_array"
    level = 1

    def __init__(self, nested=True):
        observed = {"place": spaces.Box(-9, 9, (2,)), "count": spaces.Discrete(99)}
        self.action_space = spaces.Box(-1, 1, (2,))
        if nested:
            observed["more"] = spaces.Tuple([spaces.MultiBinary(2), spaces.Text(5)])
            self.action_space = spaces.Dict(push=self.action_space, gear=spaces.Discrete(3))
        self.observation_space = spaces.Dict(observed)
        self.nested = nested

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(0), {"options": repr(options), "luck": self.np_random.random()}

    def step(self, action):
        self.count += 1
        push = action["push"] * action["gear"] if self.nested else action
        luck = self.np_random.random()
        info = {"cost": np.float32(luck), "inner": {"push": push, "count": self.count}}
        if luck < 0.5:
            info |= {"rare": [luck], "odd": np.bool_(self.count % 2)}
        return self.observe(push), self.level * np.float32(luck), luck < 0.2, self.count == 4, info

    def observe(self, push):
        seen = {"place": (self.np_random.random(2) + push).astype(np.float32), "count": self.count}
        if self.nested:
            seen["more"] = np.array([self.count % 2, 1], np.int8), f"n{self.count}"
        return seen

    def render(self):
        return np.full((2, 2, 3), self.count, np.uint8)

    def scaled(self, value, *, plus=0):
        return self.level * value + plus


class Fragile(gymnasium.Env):
    """Fails as its action says. It shows its count of steps, in one array that it writes over."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Discrete(12)
    level = 1

    def __init__(self, folder=None, driver=None):
        self.folder, self.driver = folder, driver
        self.count = np.zeros(1, np.float32)
        self.fails_to_reset = False

    @property
    def pid(self):
        return os.getpid()

    def spoil_resets(self):
        self.fails_to_reset = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.fails_to_reset:
            raise OSError("the simulator has gone")
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        info = {
            UNPICKLABLE: {"bad": Unpicklable()},
            UNLOADABLE: {"bad": Unloadable()},
            NO_INFO: None,
        }
        self.misbehave(action)
        seen = np.zeros(3) if action == MISFIT else self.count
        return seen, self.level, action == END, False, info.get(action, {})

    def misbehave(self, action):
        if action == RAISE:
            raise ZeroDivisionError("the physics blew up")
        if action == EXIT:
            sys.exit(3)
        if action == SEGFAULT:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if action == KILL:
            die()
        if action == HANG:
            block()
        if action == INTERRUPT:
            for pid in (os.getpid(), self.driver):  # as a terminal does
                os.kill(pid, signal.SIGINT)
            wait_for_file(Path(self.folder, "interrupted"))

    def close(self):
        if self.folder:
            with open(Path(self.folder, "closed"), "a") as file:
                file.write("x")


class InterruptsPickling:
    def __reduce__(self):
        raise KeyboardInterrupt


def assert_same(ours, theirs):
    """Values, types, dtypes and the order of keys."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.flags.writeable
        assert_same(ours.tolist(), theirs.tolist())
    elif isinstance(ours, list | tuple):
        for own, their in zip(ours, theirs, strict=True):
            assert_same(own, their)
    else:
        assert ours == theirs
