"""In a worker: one environment, and all that the driver can ask of it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium

Env = gymnasium.Env[Any, Any]
Info = dict[str, Any]
Seen = tuple[Any, Info]
"""An observation and its info."""
Step = tuple[Any, float, bool, bool, Info, Seen | None]
"""What `Env.step` gives, and the end of the episode if the next one has already begun."""


class Description(NamedTuple):
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class Slot:
    _env: Env

    def __init__(self, make: Callable[[], Env]) -> None:
        self._make = make

    def build(self) -> Description:
        env = self._make()
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"its function gave a {type(env).__name__}, not a gymnasium.Env")
        self._env = env
        return Description(env.observation_space, env.action_space, env.metadata, env.render_mode)

    def rebuild(self, assigned: Mapping[tuple[str, str], Any], keywords: dict[str, Any]) -> None:
        """It is reset at once, so that it is seeded and can be rendered like the others."""
        with suppress(Exception, SystemExit):  # It has failed once already.
            self.close()
        self.build()
        for (setter, name), value in assigned.items():
            getattr(self, setter)(name, value)
        self.reset(keywords)

    def reset(self, keywords: dict[str, Any]) -> Seen:
        observation, info = self._env.reset(**keywords)
        return observation, _checked(info)

    def step(self, action: Any, reset_instead: bool, reset_at_end: bool) -> Step:
        if reset_instead:
            observation, info = self.reset({})
            return observation, 0.0, False, False, info, None
        observation, reward, terminated, truncated, info = self._env.step(action)
        info, last = _checked(info), None
        if reset_at_end and (terminated or truncated):
            last = deepcopy((observation, info))  # The reset may write over them.
            observation, info = self.reset({})
        return observation, float(reward), bool(terminated), bool(truncated), info, last

    def get(self, name: str) -> Any:
        return self._env.get_wrapper_attr(name)

    def has(self, name: str) -> bool:
        return self._env.has_wrapper_attr(name)

    def call(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.get(name)(*args, **keywords)

    def call_or_get(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        found = self.get(name)
        return found(*args, **keywords) if callable(found) else found

    def set_where_found(self, name: str, value: Any) -> None:
        self._env.set_wrapper_attr(name, value)

    def set_outermost(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    def is_wrapped(self, wrapper: type) -> bool:
        layer = self._env
        while isinstance(layer, gymnasium.Wrapper):
            if isinstance(layer, wrapper):
                return True
            layer = layer.env
        return False

    def close(self) -> None:
        if (env := vars(self).pop("_env", None)) is not None:
            env.close()


def _checked(info: Info) -> Info:
    """In the driver, where all are merged, an error would not say whose it was."""
    if type(info) is not dict and not isinstance(info, Mapping):
        raise TypeError(f"its info is a {type(info).__name__}, not a dict")
    return info
