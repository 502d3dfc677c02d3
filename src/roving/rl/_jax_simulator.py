"""A simulator that is written in JAX, with the interface of gymnax 1.1, as a Gymnasium environment.

`ppo` takes the simulator out again, and compiles it with its update. All else steps it from Python.
Nothing here imports gymnax but `make_gymnax`, so any object with its methods will do.
"""

import dataclasses
import importlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from roving import UsageError
from roving.rl._extra import GYMNAX, require_extra
from roving.rl._math.arrays import Array, jax
from roving.settings import SettingError, unknown

_METHODS = "reset", "step", "observation_space", "action_space"


class JaxEnv(gymnasium.Env[Any, Any]):
    """One copy of a JAX simulator. Each of its parameters is an attribute, which may be set."""

    def __init__(self, simulator: Any, params: Any) -> None:
        self.simulator, self.params = simulator, params
        self.observation_space = _space(simulator.observation_space(params))
        self.action_space = _space(simulator.action_space(params))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.parameter_names]

    def __getattr__(self, name: str) -> Any:
        if name not in self.parameter_names:
            raise AttributeError(f"{type(self).__name__} has no attribute or parameter {name!r}")
        return getattr(self.params, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.parameter_names:
            name, value = "params", dataclasses.replace(self.params, **{name: value})
        super().__setattr__(name, value)

    @property
    def parameter_names(self) -> list[str]:
        return _fields(vars(self).get("params"))

    @property
    def time_limit(self) -> int | None:
        """The step at which gymnax's own rule truncates an episode, if the simulator keeps it."""
        rule = getattr(self.simulator, "is_truncated", None)
        is_usual = getattr(rule, "__module__", "").startswith("gymnax.")
        return int(self.params.max_steps_in_episode) if is_usual else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._seed = np.uint32(self.np_random.integers(2**31) if seed is None else seed % 2**32)
        self._steps = 0
        observation, self._state = _compiled(begin)(self.simulator, self.params, self._seed)
        return jax.tree.map(np.array, observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        _, self._state, *rest = _compiled(advance)(
            self.simulator, self.params, self._seed, self._steps, self._state, np.asarray(action)
        )
        reward, terminated, truncated, info = jax.tree.map(np.array, rest)
        return info.pop("final_observation"), reward.item(), bool(terminated), bool(truncated), info


def begin(simulator: Any, params: Any, seed: Array) -> tuple[Any, Any]:
    """The first observation and state of the episode with this seed."""
    return simulator.reset(jax.random.fold_in(jax.random.key(seed), 0), params)  # type: ignore[no-any-return]


def advance(simulator: Any, params: Any, seed: Array, step: Array, state: Any, action: Any) -> Any:
    """Take one step, counted from 1, of the episode with this seed."""
    key = jax.random.fold_in(jax.random.key(seed), step)
    return checked(simulator.step(key, state, action, params))


def checked(returned: Any) -> Any:
    """What `step` returned, if it tells a truncation apart and has its last observation."""
    if len(returned) != 6 or "final_observation" not in returned[-1]:
        raise UsageError(
            "The JAX simulator's step must return (observation, state, reward, terminated, "
            "truncated, info), with info['final_observation'], as in gymnax 1.1. Upgrade gymnax."
        )
    return returned


def adapted(made: Any) -> Any:
    """A `JaxEnv` for a simulator, or a pair of one and its parameters. Others stay as they are."""
    simulator, *params = made if isinstance(made, tuple) and len(made) == 2 else (made,)
    has_methods = all(callable(getattr(simulator, method, None)) for method in _METHODS)
    # A PettingZoo game has the same methods, but no parameters.
    if not (has_methods and (params or hasattr(simulator, "default_params"))):
        return made
    return JaxEnv(simulator, params[0] if params else simulator.default_params)


def make_gymnax(name: str, args: Mapping[str, Any]) -> JaxEnv:
    """Make one of gymnax's own. `args` are its parameters, or else its constructor's arguments."""
    require_extra("gymnax", "gymnax")
    gymnax = importlib.import_module("gymnax")
    env_id = name.removeprefix(GYMNAX)
    if env_id not in gymnax.registered_envs:
        raise SettingError(
            "env", str(unknown("gymnax environment", env_id, gymnax.registered_envs))
        )
    simulator = _registered(env_id)
    fields = _fields(simulator.default_params)
    if others := {key: value for key, value in args.items() if key not in fields}:
        try:
            simulator, _ = gymnax.make(env_id, **others)
        except TypeError as error:
            message = f"{name} does not take these env_args: {error}. Its parameters are "
            raise SettingError("env_args", f"{message}{', '.join(fields)}.") from None
    changes = {key: args[key] for key in fields if key in args}
    return JaxEnv(simulator, dataclasses.replace(simulator.default_params, **changes))


@cache
def _registered(env_id: str) -> Any:
    """One simulator for all copies, since JAX compiles anew for each object."""
    return importlib.import_module("gymnax").make(env_id)[0]


@cache
def _compiled(function: Any) -> Any:
    return jax.jit(function, static_argnums=0)


def _fields(params: Any) -> list[str]:
    is_table = dataclasses.is_dataclass(params)
    return [field.name for field in dataclasses.fields(params)] if is_table else []


def _space(space: Any) -> Any:
    """Gymnasium's form of one of gymnax's spaces."""
    if isinstance(space, spaces.Box | spaces.Discrete):
        return space
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return spaces.Dict({key: _space(part) for key, part in parts.items()})
    if parts is not None:
        return spaces.Tuple(map(_space, parts))
    if hasattr(space, "n") and not getattr(space, "shape", ()):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise UsageError(
            f"The JAX simulator has the space {space}. Give it a Box or a Discrete, or for "
            "observations a Dict or a Tuple of those."
        )
    shape, dtype = tuple(map(int, np.ravel(space.shape))), np.dtype(space.dtype)
    dtype = np.dtype(np.int8) if dtype.kind == "b" else dtype
    low, high = (np.broadcast_to(bound, shape).astype(dtype) for bound in (space.low, space.high))
    return spaces.Box(low, high, shape, dtype.type)
