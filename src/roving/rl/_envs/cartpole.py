"""CartPole's fast path: Gymnasium's own batched form of it, with each episode seeded apart.

Left to itself, that form draws all first states from one generator, and takes a step to reset. Here
each first state is drawn from its own seed, so that episodes are the ordinary environment's, to the
last bit.
"""

from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from roving.rl._envs.batch import BatchEnv, Ending
from roving.rl._envs.environment import Env, without_bookkeeping

FEWEST_ENVS = 6
"""Fewer are stepped faster one by one."""
_CHECKED_STEPS = 60


def has_batched_form(env: Env) -> bool:
    """Whether `env` is a CartPole whose batched form gives its numbers. This steps it.

    It goes by the exact class, since a subclass or a wrapper may change anything.
    """
    single: Any = without_bookkeeping(env)
    name = f"{type(single).__module__}.{type(single).__qualname__}"
    if name != "gymnasium.envs.classic_control.cartpole.CartPoleEnv" or single.render_mode:
        return False
    try:
        batch = CartPoleBatchEnv(env, np.zeros((1, 4), np.float32))
        batch.reset({0: 0})
        single.reset(seed=0)
        for action in [0, 1, 0] * (_CHECKED_STEPS // 3):
            endings = batch.step(np.array([action]), ())
            observation, reward, terminated, truncated, info = single.step(action)
            found = batch.observations[0], batch.states[:, 0], batch.take_rewards()[0, 0]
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
        from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

        self.observations = observations
        self._single: Any = without_bookkeeping(env)
        self._batch = cast(Any, CartPoleVectorEnv(len(observations)))
        for name, value in vars(self._single).items():
            if name in vars(self._batch) and isinstance(value, float | int | str):
                setattr(self._batch, name, value)
        self._batch.max_episode_steps = np.iinfo(np.int32).max
        self._batch.reset(seed=0)
        # Checking the actions, which are always valid, would take much of a step.
        self._batch.action_space = SimpleNamespace(contains=lambda actions: True)
        self._rewards: list[NDArray[Any]] = []

    @property
    def states(self) -> Any:
        return self._batch.state

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        batch = self._batch
        for index, seed in seeds.items():
            first = np.random.default_rng(seed).uniform(batch.low, batch.high, 4)
            self.observations[index], batch.state[:, index] = first.astype(np.float32), first
        return {}

    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        self._batch.prev_done.fill(False)
        self.observations[...], rewards, terminated, _, _ = self._batch.step(actions)
        self._rewards.append(rewards)
        fallen = terminated.nonzero()[0].tolist()
        return {index: "terminated" for index in fallen if index not in idle}

    def take_rewards(self) -> NDArray[np.float64]:
        taken, self._rewards = self._rewards, []
        # Adding zero turns the batched form's -0.0 into the other's 0.0.
        return np.array(taken, np.float64).reshape(-1, len(self.observations)) + 0.0

    def close(self) -> None:
        self._single.close()
