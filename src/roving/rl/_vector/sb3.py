"""Stable-Baselines3's interface to the environments. No other module imports that library."""

from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.vec_env import VecEnv

from roving import UsageError
from roving.rl._collect.workers import notices
from roving.rl._vector import arguments
from roving.rl._vector.encoding import Info
from roving.rl._vector.episodes import EpisodeTracker

Indices = int | Iterable[int] | None


class StableBaselinesEnv(VecEnv):  # type: ignore[misc,unused-ignore]
    """A `VecEnv` over the environments of a `VectorEnv`, with the output of `DummyVecEnv`."""

    def __init__(
        self, owner: "gymnasium.vector.VectorEnv[Any, Any, Any]", episodes: EpisodeTracker
    ) -> None:
        self._owner, self._episodes = owner, episodes
        self._actions: Any = ()
        super().__init__(owner.num_envs, owner.single_observation_space, owner.single_action_space)
        self.metadata = {k: v for k, v in owner.metadata.items() if k != "autoreset_mode"}

    def reset(self) -> Any:
        keywords: dict[int, dict[str, Any]] = {}
        for index, seed in enumerate(arguments.seeds(self._seeds, self.num_envs)):
            keywords[index] = {"seed": seed}
            if options := self._options[index]:
                keywords[index]["options"] = options
        infos = self._episodes.reset(keywords)
        self.reset_infos = [infos[index] for index in keywords]
        self._reset_seeds()
        self._reset_options()
        return self._observations("reset")

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, Any, Any, list[Info]]:
        actions, self._actions = list(self._actions), ()
        steps = self._episodes.step(actions, AutoresetMode.SAME_STEP).values()
        rewards, dones = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        infos = []
        for index, (_, reward, terminated, truncated, info, end) in enumerate(steps):
            added: Info = {"TimeLimit.truncated": truncated and not terminated}
            if end:
                self.reset_infos[index] = info
                added["terminal_observation"], info = end
            rewards[index], dones[index] = reward, terminated or truncated
            infos.append({**info, **added})
        return self._observations("step"), rewards, dones, infos

    def has_attr(self, attr_name: str) -> bool:
        """Whether every environment has the attribute, even if it cannot be pickled."""
        return all(self._call("has", None, attr_name))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return self._call("get", indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        values = dict.fromkeys(self._chosen(indices), value)
        self._episodes.assign("set_outermost", attr_name, values)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._call("call", indices, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        return self._call("is_wrapped", indices, wrapper_class)

    def get_images(self) -> Sequence[Any]:
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        notices.warning("Images need render_mode='rgb_array', not %r.", self.render_mode)
        return [None] * self.num_envs

    def close(self) -> None:
        self._owner.close()

    def _observations(self, operation: str) -> Any:
        buffer = create_empty_array(self.observation_space, self.num_envs)
        try:
            return arguments.batch(self.observation_space, self._episodes.observations, buffer)
        except BaseException:
            self._episodes.require_reset(operation)
            raise

    def _chosen(self, indices: Indices) -> list[int]:
        try:
            return [self._episodes.indices[index] for index in self._get_indices(indices)]
        except (IndexError, TypeError):
            raise UsageError(
                f"indices cannot be {indices!r}. Choose from 0 to {self.num_envs - 1}."
            ) from None

    def _call(self, operation: str, indices: Indices, *given: Any) -> list[Any]:
        chosen = self._chosen(indices)
        results = self._episodes.call(operation, dict.fromkeys(chosen, given))
        return [results[index] for index in chosen]
