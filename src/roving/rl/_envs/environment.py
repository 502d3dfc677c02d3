"""Turn an id or a function into an `Environment` that any worker can build.

Gymnasium's spaces become Roving's own, and those that a policy cannot have are refused.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from roving import RovingError, UsageError
from roving.rl._envs.agents import Agents
from roving.rl._envs.batched import (
    ENVPOOL_PREFIX,
    Batched,
    MakeOne,
    OneEnv,
    UnfitSimulator,
    envpool_named,
)
from roving.rl._envs.errors import summarise
from roving.rl._envs.fingerprint import source_code
from roving.rl._envs.ids import gymnasium_maker, newest_id, pettingzoo_maker
from roving.rl._envs.sample import Sample
from roving.rl._envs.wrappers import has_agents, raised_in_wrapper, wrapping
from roving.rl._extra import (
    MissingExtra,
    is_gymnax,
    is_pettingzoo,
    needs_rl_extra,
)
from roving.rl._jax_simulator import JaxEnv, adapted, make_gymnax
from roving.rl._policy import masks
from roving.rl._policy.policy import Policy, observations_like
from roving.rl._policy.spaces import (
    Actions,
    BoxActions,
    BoxObservations,
    Choices,
    Composite,
    Discrete,
    Image,
    MaskSource,
    MultiBinary,
    MultiDiscrete,
    Observations,
    scaled_like,
    unmasked,
)
from roving.rl._settings import FALLBACK_EPISODE_STEPS, EnvSpec
from roving.settings import SettingError

Env = gymnasium.Env[Any, Any]

_Space = TypeVar("_Space", bound=Observations | Actions)

_SMALLEST_IMAGE_SIDE = 8


def observations_of(name: str, space: object) -> Observations:
    return _refuse_empty(name, "observations", space, _observations(name, space))


def actions_of(name: str, space: object) -> Actions:
    return _refuse_empty(name, "actions", space, _actions(name, space))


def parts_of(space: object) -> dict[Any, Any] | None:
    """The parts of Gymnasium's Dict by key, or of its Tuple by index. Other spaces have None."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def leaves_of(space: object) -> list[Any]:
    """The spaces inside any nesting of Dicts and Tuples, in order."""
    parts = parts_of(space)
    return [space] if parts is None else [leaf for p in parts.values() for leaf in leaves_of(p)]


def has_pixels(space: object) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8


def is_image(space: Any) -> bool:
    """Whether a space holds images, by its type, bounds and size. A board or a vector does not."""
    if not has_pixels(space) or len(space.shape) < 2:
        return False
    return bool((space.high == 255).all()) and sorted(space.shape)[-2] >= _SMALLEST_IMAGE_SIDE


def _observations(name: str, space: object) -> Observations:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return BoxObservations(tuple(map(int, space.shape)))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _choices(space)
    parts = parts_of(space)
    if parts is not None and all(isinstance(key, str | int) for key in parts):
        return Composite(tuple(parts), tuple(_part(name, p) for p in parts.values()))
    raise UsageError(
        f"Environment {name} has observations in {space}, and only Box, Discrete, MultiDiscrete, "
        "MultiBinary, and Dict and Tuple of those are supported. Wrap it in a "
        "gymnasium.ObservationWrapper that gives one of those."
    )


def _part(name: str, space: Any) -> Observations:
    if has_pixels(space) and len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= 3:
        return Image(tuple(map(int, space.shape)), is_rescaled=is_image(space))
    return _observations(name, space)


def _actions(name: str, space: object) -> Actions:
    if isinstance(space, spaces.Box):
        # JSON has no infinity, and no output exceeds the largest float32.
        largest = float(np.finfo(np.float32).max)
        low, high = (
            tuple(bound.astype(np.float64).clip(-largest, largest).ravel().tolist())
            for bound in (space.low, space.high)
        )
        return BoxActions(space.shape, str(space.dtype), low, high)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _choices(space)
    if isinstance(space, spaces.MultiBinary):
        return MultiBinary(tuple(map(int, space.shape)))
    raise UsageError(
        f"Environment {name} has actions in {space}, and only Box, Discrete, MultiDiscrete and "
        "MultiBinary are supported. Wrap it in a gymnasium.ActionWrapper that takes one of those."
    )


def _choices(space: Any) -> Discrete | MultiDiscrete:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    parts = map(Discrete, space.nvec.ravel().tolist(), space.start.ravel().tolist())
    return MultiDiscrete(space.shape, str(space.dtype), tuple(parts))


def _refuse_empty(name: str, kind: str, space: object, converted: _Space) -> _Space:
    if not converted.size:
        form = f"their Box has shape {space.shape}" if isinstance(space, spaces.Box) else space
        raise UsageError(f"Environment {name} has no {kind}: {form}. Give it at least one number.")
    return converted


EnvSource = str | Callable[..., Env] | Batched

_RESETS_TRIED = 3
_SEVERAL_AGENTS = (
    "a PettingZoo environment, and this takes environments of one agent. Give it to rl.train, or "
    "wrap it in a gymnasium.Env that plays the other agents."
)
_BOOKKEEPING = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
# How environments and wrappers turn down an argument.
_REFUSALS = (TypeError, ValueError, KeyError, AssertionError)


@dataclass(frozen=True)
class Environment:
    """A picklable description of an environment, with the function that builds it."""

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
    is_image: bool = False
    """Whether they are also images, which a gradient learner only divides by 255."""
    is_jax: bool = False
    """Whether it is a JAX simulator. It may be inside wrappers of Gymnasium's."""
    agents: Agents | None = None
    """Its agents, if it is PettingZoo's."""
    agent: str | None = None
    """The one of them whose spaces those above are."""

    @property
    def is_batched(self) -> bool:
        """Whether it is a simulator that steps many environments itself."""
        return isinstance(self.make, MakeOne)

    def spec(self, episode_steps: int | None, **fields: Any) -> EnvSpec:
        """How its episodes are played under this further limit. `fields` are those of `EnvSpec`."""
        limit = min(filter(None, (episode_steps, self.time_limit)), default=FALLBACK_EPISODE_STEPS)
        return EnvSpec(
            environment=self.name,
            from_function=self.from_function,
            episode_steps=limit,
            rebuild_env=False,
            **fields,
        )

    def seen_by(self, index: int) -> "Environment":
        """A copy with the spaces of one of its agents."""
        assert self.agents
        return replace(
            self,
            agent=self.agents.names[index],
            observations=self.agents.observations[index],
            actions=self.agents.actions[index],
            pixels=self.agents.pixels[index],
            is_image=self.agents.is_image[index],
        )

    def fitted_to(self, sample: Sample, min_std: float) -> "Environment":
        """A copy with the normalisation that suits observations like those of `sample`."""
        space, is_image = sample.fit(self.observations, self.is_image, min_std)
        return replace(self, observations=space, is_image=is_image)

    def without_masks(self) -> "Environment":
        agents = self.agents
        if agents:
            spaces = tuple(map(unmasked, agents.observations))
            agents = replace(agents, observations=spaces, fast=None)
        return replace(self, observations=unmasked(self.observations), agents=agents)

    def as_in(self, policy: Policy, *, resumes: bool = True) -> "Environment":
        """A copy with its spaces scaled as `policy` has them, so that the policy acts as it did.

        Unless the policy's own run `resumes`, masks stay on even if it was trained without them.
        """
        trained = policy.architecture
        is_divided = not policy.observation_mean.any() and np.allclose(
            policy.observation_scale, 1 / 255
        )
        return replace(
            self,
            observations=observations_like(self.observations, policy, resumes=resumes),
            actions=scaled_like(self.actions, trained.actions),
            is_image=self.pixels and bool(is_divided),
        )


def resolve(
    source: EnvSource,
    args: Mapping[str, Any] | None = None,
    wrappers: Sequence[str | Mapping[str, Any]] = (),
    describe_agents: Callable[[str, Callable[[], Any], Any], Environment] | None = None,
) -> Environment:
    """Describe an environment. It is built once, so a wrong one is refused before workers start.

    One of several agents is refused too, unless there is a function to describe it.
    """
    name, make = _maker(source, args or {})
    if wrappers and isinstance(make, MakeOne):
        raise SettingError(
            "wrappers",
            "wrappers go around one environment, and this is a batched simulator. Put "
            "Gymnasium's vector wrappers on it in a function, and give that to rl.Batched.",
        )
    make = wrapping(make, wrappers)
    try:
        env = build(name, make, agents=bool(describe_agents))
    except RovingError as error:
        if (args or wrappers) and isinstance(cause := error.__cause__, _REFUSALS):
            key = "wrappers" if raised_in_wrapper(cause) or not args else "env_args"
            raise SettingError(
                key, f"Environment {name} could not be built with these {key}: {summarise(cause)}."
            ) from cause
        raise
    try:
        if describe_agents and has_agents(env):
            return describe_agents(name, make, env)
        made, inner = env.unwrapped.spec, _simulator_in(env)
        task = made.name if made and made.namespace is None else None
        if not isinstance(source, str):
            name = made.id if made else type(inner).__name__
        elif source.startswith(ENVPOOL_PREFIX):
            is_game = type(inner).__name__.startswith("Atari")
            task = "ALE" if is_game else name.removeprefix(ENVPOOL_PREFIX).rpartition("-v")[0]
        observations = observations_of(name, getattr(env, "observation_space", None))
        actions = actions_of(name, getattr(env, "action_space", None))
        return Environment(
            name=name,
            make=make,
            from_function=not isinstance(source, str),
            task=task,
            time_limit=_time_limit(env),
            observations=masks.masked(
                observations, actions, _mask_source(env, observations, actions)
            ),
            actions=actions,
            source_code=source_code(type(inner))
            + source_code(source.make if isinstance(source, Batched) else source),
            pixels=has_pixels(env.observation_space),
            is_image=is_image(env.observation_space),
            is_jax=isinstance(env.unwrapped, JaxEnv),
        )
    finally:
        with suppress(Exception):
            env.close()


def _maker(source: object, args: Mapping[str, Any]) -> tuple[str, Callable[[], Env]]:
    """A name for an environment that is not built yet, and the function that builds it."""
    if isinstance(source, str):
        if is_pettingzoo(source):
            return pettingzoo_maker(source, args)
        if is_gymnax(source):
            return source, partial(make_gymnax, source, args)
        if source.startswith(ENVPOOL_PREFIX):
            return source, _maker(envpool_named(source), args)[1]
        return gymnasium_maker(source, args)
    function = source.make if isinstance(source, Batched) else source
    if not callable(function):
        raise UsageError(
            f"Each worker builds its own environment, so a {type(source).__name__} will not do. "
            "Pass an id, or a function such as `lambda: gymnasium.make('CartPole-v1')`."
        )
    name = getattr(function, "__name__", type(function).__name__)
    function = partial(function, **args) if args else function
    return name, MakeOne(function) if isinstance(source, Batched) else function


def _simulator_in(env: Env) -> object:
    """The user's own object, inside any wrappers and any adapter of Roving's."""
    inner = env.unwrapped
    if isinstance(inner, OneEnv):
        return inner.simulator.env.unwrapped
    return inner.simulator if isinstance(inner, JaxEnv) else inner


def _mask_source(env: Env, observations: Observations, actions: Actions) -> MaskSource | None:
    """Find where an environment keeps its action mask. Only a reset shows one in the info."""
    source = masks.source_of(observations, actions, env=env)
    has_info = not isinstance(env.unwrapped, JaxEnv)
    if isinstance(actions, Choices) and source != "observation" and has_info:
        # Training reports a reset that fails, and a server's environment may have none.
        for seed in range(_RESETS_TRIED):
            with suppress(Exception, SystemExit):
                return masks.source_of(observations, actions, env.reset(seed=seed)[1], env)
    return source


def build(name: str, make: Callable[[], Env], *, agents: bool = False) -> Env:
    """Call `make`, and turn its failure into an error that says what to do.

    With `agents`, it may give an environment of PettingZoo's.
    """
    try:
        with needs_rl_extra():
            env = adapted(make())
    except (MissingExtra, SettingError, UnfitSimulator):
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        raise RovingError(f"Environment {name} lacks a package: {error}") from error
    except (Exception, SystemExit) as error:
        spec = gymnasium.registry.get(name)
        if spec and (newest := newest_id(spec)) != name:
            raise UsageError(
                f"Environment {name} is an old version that could not be built: {error} "
                f"Did you mean {newest!r}?"
            ) from error
        raise RovingError(
            f"Environment {name} could not be built: {summarise(error)}. "
            "Check that it can be built outside Roving."
        ) from error
    if has_agents(env):
        if agents:
            return cast(Env, env)
        raise UsageError(f"{name} gave {_SEVERAL_AGENTS}")
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise UsageError(
            f"{name} gave a {type(env).__name__}. Return one gymnasium.Env, not a vector of them, "
            "or give rl.Batched a function from the count to a vector environment."
        )
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"{name} gave a {type(env).__name__}. Return one gymnasium.Env.")
    return env


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Episodes seed the global generators, which the caller's own training may be drawing from."""
    plain, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(plain)
        np.random.set_state(numpys)


def without_bookkeeping(env: Env) -> Env:
    """Strip the outer wrappers that only check calls and count steps, which Roving does itself."""
    while isinstance(env, gymnasium.Wrapper) and type(env) in _BOOKKEEPING:
        env = env.env
    return env


def class_name(env: object) -> str:
    """The full name of an object's exact class, by which a fast path knows its environment."""
    return f"{type(env).__module__}.{type(env).__qualname__}"


def _time_limit(env: Env) -> int | None:
    """The shortest limit of any `TimeLimit` wrapper, or of a simulator itself."""
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            limits.append(int(env._max_episode_steps))
        env = env.env
    own = env.simulator if isinstance(env, OneEnv) else env if isinstance(env, JaxEnv) else None
    if own and own.time_limit:
        limits.append(own.time_limit)
    return min(limits, default=None)
