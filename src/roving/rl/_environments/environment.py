"""From an id or a function to an environment that any worker can build."""

import importlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from roving._errors import MissingExtra, RovingError, UsageError, require_extra, unknown
from roving.rl._environments.gymnasium_spaces import (
    actions_of,
    has_pixels,
    is_picture,
    observations_of,
)
from roving.rl._environments.wrappers import raised_in_wrapper, wrapping
from roving.rl._extra import is_atari, needs_rl_extra
from roving.rl._parsing import SettingError
from roving.rl._policy import Policy
from roving.rl._provenance import source_code
from roving.rl._scaling import origin_of, scaled_like, shifted
from roving.rl._spaces import Actions, Observations

Env = gymnasium.Env[Any, Any]
EnvSource = str | Callable[..., Env]

_BOOKKEEPING = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
# How environments and wrappers turn down an argument.
_REFUSALS = (TypeError, ValueError, KeyError, AssertionError)


@dataclass(frozen=True)
class Environment:
    name: str
    make: Callable[[], Env]
    from_function: bool
    task: str | None
    time_limit: int | None
    observations: Observations
    actions: Actions
    source_code: str
    pixels: bool = False
    """Whether observations are a Box of uint8."""
    is_picture: bool = False
    """Whether they are also a picture, which a gradient learner only divides by 255."""

    def as_in(self, policy: Policy) -> "Environment":
        """With observations and actions scaled as `policy` has them, so that it acts as it did."""
        trained = policy._architecture
        is_divided = not policy._mean.any() and np.allclose(policy._scale, 1 / 255)
        return replace(
            self,
            observations=shifted(self.observations, origin_of(trained.observations)),
            actions=scaled_like(self.actions, trained.actions),
            is_picture=self.pixels and bool(is_divided),
        )


def resolve(
    source: EnvSource,
    args: Mapping[str, Any] | None = None,
    wrappers: Sequence[str | Mapping[str, Any]] = (),
) -> Environment:
    """Builds the environment once, so that a wrong one is refused before any worker starts."""
    if isinstance(source, str):
        module, spec = _find_spec(source)
        name = f"{module}:{spec.id}" if ":" in source else spec.id
        # Workers get the whole spec, since the id may be registered in this process only.
        make: Callable[[], Env] = partial(_make_from_spec, module, spec, args or {})
    elif callable(source):
        name = getattr(source, "__name__", type(source).__name__)
        make = partial(source, **args) if args else source
    else:
        raise UsageError(
            f"Each worker builds its own environment, so a {type(source).__name__} will not do. "
            "Pass an id, or a function such as `lambda: gymnasium.make('CartPole-v1')`."
        )
    make = wrapping(make, wrappers)
    try:
        env = build(name, make)
    except RovingError as error:
        if (args or wrappers) and isinstance(cause := error.__cause__, _REFUSALS):
            key = "wrappers" if raised_in_wrapper(cause) or not args else "env_args"
            raise SettingError(
                key, f"Environment {name} could not be built with these {key}: {summarise(cause)}."
            ) from cause
        raise
    try:
        made = env.unwrapped.spec
        if not isinstance(source, str):
            name = made.id if made else type(env.unwrapped).__name__
        return Environment(
            name=name,
            make=make,
            from_function=not isinstance(source, str),
            task=made.name if made and made.namespace is None else None,
            time_limit=_time_limit(env),
            observations=observations_of(name, getattr(env, "observation_space", None)),
            actions=actions_of(name, getattr(env, "action_space", None)),
            source_code=source_code(type(env.unwrapped)) + source_code(source),
            pixels=has_pixels(env.observation_space),
            is_picture=is_picture(env.observation_space),
        )
    finally:
        with suppress(Exception):
            env.close()


def build(name: str, make: Callable[[], Env]) -> Env:
    try:
        with needs_rl_extra():
            env = make()
    except MissingExtra:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        raise RovingError(f"Environment {name} lacks a package: {error}") from error
    except (Exception, SystemExit) as error:
        spec = gymnasium.registry.get(name)
        if spec and (newest := _newest_id(spec)) != name:
            raise UsageError(
                f"Environment {name} is an old version that could not be built: {error} "
                f"Did you mean {newest!r}?"
            ) from error
        raise RovingError(
            f"Environment {name} could not be built: {summarise(error)}. "
            "Check that it can be built outside Roving."
        ) from error
    if not isinstance(env, gymnasium.Env):
        raise UsageError(
            f"{name} gave a {type(env).__name__}. Return one gymnasium.Env, not a vector of them."
        )
    return env


def without_bookkeeping(env: Env) -> Env:
    """What lies under the outer wrappers that only check calls and count steps, as players do."""
    while isinstance(env, gymnasium.Wrapper) and type(env) in _BOOKKEEPING:
        env = env.env
    return env


def summarise(error: BaseException) -> str:
    """An exception on one line, with the place that raised it."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {message} ({place.filename}, line {place.lineno})"


def _find_spec(given: str) -> tuple[str, EnvSpec]:
    module, _, env_id = given.rpartition(":")
    if not module and is_atari(env_id):
        require_extra("atari", module := "ale_py")
    if module:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, ModuleNotFoundError) else summarise(error)
            raise SettingError(
                "env",
                f"Could not import {module!r} for environment {given}: {cause}. "
                "Check that Python can import it from this folder.",
            ) from error
    with suppress(gymnasium.error.Error):
        namespace, task, version = parse_env_id(env_id)
        if version is None and env_id not in gymnasium.registry:
            env_id = get_env_id(namespace, task, find_highest_version(namespace, task))
    if env_id not in gymnasium.registry:
        choices = map(_newest_id, gymnasium.registry.values())
        raise SettingError("env", str(unknown("environment", env_id, choices)))
    return module, gymnasium.registry[env_id]


def _newest_id(spec: EnvSpec) -> str:
    """Older versions are often registered only to say that they no longer work."""
    return get_env_id(spec.namespace, spec.name, find_highest_version(spec.namespace, spec.name))


def _make_from_spec(module: str, spec: EnvSpec, args: Mapping[str, Any]) -> Env:
    if module:
        importlib.import_module(module)
    stock_model = str(spec.entry_point).startswith("gymnasium.envs.mujoco.")
    own_model = "xml_file" in {*spec.kwargs, *args}
    with _quiet_mujoco() if stock_model and not own_model else nullcontext():
        return gymnasium.make(spec, **{"disable_env_checker": True, **args})


@contextmanager
def _quiet_mujoco() -> Iterator[None]:
    """Hide remarks on Gymnasium's own model files, which a user can do nothing about.

    Every worker would print them over the progress display, and into a MUJOCO_LOG.TXT.
    """
    mujoco = importlib.import_module("mujoco")
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda remark: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


def _time_limit(env: Env) -> int | None:
    """The limit that `without_bookkeeping` leaves to players, or else a wrapped one."""
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            limits.append(int(env._max_episode_steps))
        env = env.env
    return min(limits, default=None)
