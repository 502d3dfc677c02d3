"""CartPole's fast path: Gymnasium's task restated over arrays, with each episode seeded apart.

Gymnasium's own batched form draws all first states from one generator, takes a step to reset, and
spends most of a step on that. Here every constant is read from the environment, and the arithmetic
keeps its order, so that episodes are the ordinary environment's, to the last bit.
"""

from collections.abc import Collection, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from roving.rl._envs.batch import BatchEnv, Ending
from roving.rl._envs.environment import Env, class_name, without_bookkeeping

FEWEST_ENVS = 6
"""Fewer are stepped faster one by one."""
_CLASS = "gymnasium.envs.classic_control.cartpole.CartPoleEnv"
_CHECKED_STEPS = 60
_FIRST_STATES = -0.05, 0.05


def has_batched_form(env: Env) -> bool:
    """Whether `env` is a CartPole whose batched form gives its numbers. This steps it.

    It goes by the exact class, since a subclass or a wrapper may change anything.
    """
    single: Any = without_bookkeeping(env)
    if class_name(single) != _CLASS or single.render_mode:
        return False
    try:
        batch = CartPoleBatchEnv(env, np.zeros((1, 4), np.float32))
        batch.reset({0: 0})
        single.reset(seed=0)
        for action in [0, 1, 0] * (_CHECKED_STEPS // 3):
            endings = batch.step(np.array([action]), ())
            observation, reward, terminated, truncated, info = single.step(action)
            found = batch.observations[0], batch.states[0].ravel(), batch.take_rewards()[0, 0]
            if not all(map(np.array_equal, found, (observation, single.state, reward))):
                return False
            if terminated or endings or truncated or info:
                return bool(terminated and endings and not info)
    except Exception:  # Another version of Gymnasium may have other attributes.
        return False
    return False


class CartPoleBatchEnv(BatchEnv):
    """Many copies of the CartPole `env`, with its constants."""

    def __init__(self, env: Env, observations: NDArray[Any]) -> None:
        self.observations, count = observations, len(observations)
        self._single = single = cast(Any, without_bookkeeping(env))
        # The places, the speeds and the accelerations, each of the carts and then of the poles.
        # The views are made once, since making one costs about as much as an addition.
        motion = np.zeros((3, 2, count))
        self._rows, self._orders = tuple(motion.reshape(6, count)), tuple(motion)
        self._changing, self._rates = motion[:2], motion[1:]
        self.states, self._observed = motion[:2].T, observations.reshape(count, 2, 2)
        self._forces = np.array([-single.force_mag, single.force_mag], np.float64)
        self._limits = np.tile([[single.x_threshold], [single.theta_threshold_radians]], count)
        masses = single.masspole, single.total_mass, single.polemass_length
        # NumPy would convert a plain number anew in each operation.
        self._constants = [
            np.array(each, np.float64)
            for each in (*masses, single.length, single.gravity, single.tau, 4 / 3)
        ]
        self._is_euler = single.kinematics_integrator == "euler"
        self._reward, self._last_reward = (0.0, -1.0) if single._sutton_barto_reward else (1.0, 1.0)
        self._are_outside: list[NDArray[np.bool_]] = []

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        for index, seed in seeds.items():
            first = np.random.default_rng(seed).uniform(*_FIRST_STATES, (2, 2))
            self._observed[index], self.states[index] = first.astype(np.float32), first
        return {}

    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        pole_mass, mass, moment, length, gravity, tau, four_thirds = self._constants
        _, angle, _, spin, speeding, turning = self._rows
        places, speeds, accelerations = self._orders
        cos, sin = np.cos(angle), np.sin(angle)
        push = (self._forces[actions] + moment * (spin * spin) * sin) / mass
        inertia = length * (four_thirds - pole_mass * (cos * cos) / mass)
        np.divide(gravity * sin - cos * push, inertia, turning)
        np.subtract(push, moment * turning * cos / mass, speeding)
        if self._is_euler:
            self._changing += tau * self._rates
        else:
            speeds += tau * accelerations
            places += tau * speeds
        self._observed[...] = self.states
        self._are_outside.append(is_outside := np.abs(places) > self._limits)
        if not np.count_nonzero(is_outside):
            return {}
        fallen = sorted(is_outside.nonzero()[1].tolist())
        return {index: "terminated" for index in fallen if index not in idle}

    def take_rewards(self) -> NDArray[np.float64]:
        taken, self._are_outside = self._are_outside, []
        fell = np.array(taken, bool).reshape(-1, 2, len(self.observations)).any(axis=1)
        return np.where(fell, self._last_reward, self._reward)

    def close(self) -> None:
        self._single.close()
