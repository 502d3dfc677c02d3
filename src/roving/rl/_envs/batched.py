"""`rl.Batched`: a simulator that steps many environments itself.

`Simulator` hides how the kinds of them differ. Actors step one as a `BatchEnv`, in vector.py.
Everything else that plays episodes, from evaluation to evolution, takes a simulator of one
environment, which `OneEnv` presents as an ordinary Gymnasium environment.
"""

import importlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate

from roving import RovingError, UsageError
from roving.settings import SettingError, unknown

ENVPOOL_PREFIX = "envpool:"
_HOLD_COPIES = {"gymnasium.SyncVectorEnv", "gymnasium.AsyncVectorEnv", "roving.VectorEnv"}
_ALE = "ale_py.AtariVectorEnv"
_FINAL_OBSERVATION_KEYS = "final_obs", "final_observation"


@dataclass(frozen=True)
class Batched:
    """A simulator that is batched already, to give `rl.train` in place of an environment.

    Each actor builds one for all of its environments, and steps them with one call. Evaluation and
    evolution build one of a single environment. Masks and `info_keys` work as for single
    environments. A call reaches each environment inside a `SyncVectorEnv`, an `AsyncVectorEnv` or
    an `rl.VectorEnv`, and otherwise the simulator itself.

    In every autoreset mode, returns and lengths are exact, and a truncated episode is bootstrapped
    from its true last observation. With `NEXT_STEP`, the end of an episode costs one row of the
    batch. In the other modes, a truncation pushes that environment's last step out of the rollout.

    Roving may end an episode before the simulator does: at `episode_steps`, or for a NaN or an
    empty mask. It then resets that environment alone if the mode is `DISABLED`, or if the simulator
    is one of those three, ALE's or an EnvPool, with no vector wrapper. In any other, the steps are
    left out until the simulator ends the episode too. Once more than half are waiting for that,
    all are reset, and their episodes are not reported. If the simulator raises, all its episodes
    fail, and it is built again.

    A simulator must draw its random numbers from the seed that `reset` is given. Since it is seeded
    as a whole, a lost or moved worker costs its unfinished episodes, and a pool that is resized
    does not repeat. So the first rollout waits up to two minutes for all the workers.

    Args:
        make: A function from a number of environments to a Gymnasium vector environment with that
            many, in any autoreset mode. An EnvPool, ALE's vector environment and `rl.VectorEnv` are
            all such. It must take and give NumPy arrays, and step all its environments at each
            call. It is called in the workers, with `env_args` as further keywords.

    Raises:
        UsageError: `make` is not a function.

    Example:
        rl.train("ppo", rl.Batched(lambda count: gymnasium.make_vec("CartPole-v1", count)))
    """

    make: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise UsageError(
                f"Each worker builds its own simulator, so a {type(self.make).__name__} will not "
                "do. Pass a function of the count, as in "
                "`rl.Batched(lambda count: gymnasium.make_vec('CartPole-v1', count))`."
            )


def envpool_named(name: str) -> Batched:
    """The simulator for an id that begins with `ENVPOOL_PREFIX`."""
    task, tasks = name.removeprefix(ENVPOOL_PREFIX), _envpool().list_all_envs()
    if task not in tasks:
        choices = [ENVPOOL_PREFIX + each for each in tasks]
        raise SettingError("env", str(unknown("environment", name, choices)))
    return Batched(_EnvPoolTask(task))


@dataclass(frozen=True)
class _EnvPoolTask:
    task: str

    def __call__(self, count: int, **arguments: Any) -> Any:
        # The workers already use all the cores.
        arguments = {"num_threads": 1, **arguments}
        return _envpool().make_gymnasium(self.task, num_envs=count, **arguments)


def _envpool() -> Any:
    try:
        return importlib.import_module("envpool")
    except ImportError as error:
        raise RovingError(
            f"An id that begins with {ENVPOOL_PREFIX} needs EnvPool, which could not be imported: "
            f"{error}. Run `pip install envpool`."
        ) from error


class UnfitSimulator(UsageError):
    """A simulator is not of a kind that Roving can step."""


class Simulator:
    """A vector environment, with one way to seed it, reset it and read its episodes' ends."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self.env, self.count = make(count), count
        try:
            self._check()
        except UnfitSimulator:
            self.close()
            raise

    @classmethod
    def built(cls, make: Callable[[int], Any], count: int) -> "Simulator":
        """Make one, and turn its failure into an error that says what to do."""
        try:
            return cls(make, count)
        except RovingError:
            raise
        except (Exception, SystemExit) as error:
            raise RovingError(
                f"A simulator of {count} environments could not be built: {error!r}. "
                "Check that the function can build that many outside Roving."
            ) from error

    def _check(self) -> None:
        env = self.env
        if not isinstance(env, VectorEnv):
            raise UnfitSimulator(
                f"The function in rl.Batched gave a {type(env).__name__}. Return a "
                "gymnasium.vector.VectorEnv, or for one environment drop rl.Batched."
            )
        inner = env.unwrapped
        self._is_envpool = hasattr(inner, "all_env_ids")
        if env.num_envs != self.count:
            raise UnfitSimulator(
                f"The function in rl.Batched was asked for {self.count} environments, and gave "
                f"{env.num_envs}. Pass its argument on as the number of environments."
            )
        if getattr(inner, "is_async", False) or getattr(inner, "batch_size", 0) % self.count:
            raise UnfitSimulator(
                "The simulator in rl.Batched steps only some of its environments at a time. "
                "Leave out its batch_size."
            )
        # ALE's metadata is shared by all its instances, and so may be another's.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        try:
            self.mode = AutoresetMode(mode)
        except ValueError:
            raise UnfitSimulator(
                f"The simulator in rl.Batched, a {type(inner).__name__}, does not say when it "
                f"resets an environment: its metadata['autoreset_mode'] is {mode!r}. Set that to "
                "a member of gymnasium.vector.AutoresetMode."
            ) from None
        # Others may ignore `reset_mask` and reset all, as Gymnasium's own CartPole does.
        is_known = _name_of(type(inner)) in {*_HOLD_COPIES, _ALE}
        # A wrapper may take any reset for a reset of all.
        self.resets_alone = self.mode is AutoresetMode.DISABLED or (
            env is inner and (is_known or self._is_envpool)
        )

    @property
    def time_limit(self) -> int | None:
        """The simulator's own limit on the steps of an episode, if it tells."""
        inner = self.env.unwrapped
        if self._is_envpool:
            limit = inner.config["max_episode_steps"]
            return limit if limit < np.iinfo(np.int32).max else None
        arguments = getattr(inner.spec, "kwargs", {})
        if _name_of(type(inner)) == _ALE and "max_num_frames_per_episode" in arguments:
            return -(-int(arguments["max_num_frames_per_episode"]) // int(arguments["frameskip"]))
        limit = arguments.get("max_episode_steps", getattr(inner.spec, "max_episode_steps", None))
        return limit if limit and limit > 0 else None

    def restart(self, seed: int | None) -> tuple[Any, Any]:
        """Begin a new episode in every environment, from a seed for them all."""
        if self._is_envpool:
            if seed is not None:
                self._rebuild_envpool(seed)
            seed = None
        observations, infos = self.env.reset(seed=seed)
        return observations, infos

    def reset_some(self, indices: list[int]) -> tuple[Any, Any, Any]:
        """Reset some environments, if it `resets_alone`.

        Returns batches of observations and infos, and where in those the environments are.
        """
        chosen = np.zeros(self.count, bool)
        chosen[indices] = True
        observations, infos = self.env.reset(options={"reset_mask": chosen})
        places = np.cumsum(chosen)[indices] - 1 if self._is_envpool else indices
        return observations, infos, places

    def last_observation(self, infos: Mapping[str, Any], index: int) -> Any:
        """The observation that ended an episode, which `SAME_STEP` has already replaced."""
        for key in _FINAL_OBSERVATION_KEYS:
            if key in infos:
                return _item(infos[key], index)
        raise UnfitSimulator(
            f"The simulator in rl.Batched, a {type(self.env.unwrapped).__name__}, resets in the "
            "same step and does not keep an episode's last observation. Put those in "
            "info['final_obs'], as Gymnasium's vector environments do."
        )

    def last_info(self, infos: Mapping[str, Any], index: int) -> dict[str, Any]:
        """The info of the step that ended an episode."""
        final = infos.get("final_info", infos) if self.mode is AutoresetMode.SAME_STEP else infos
        return info_of(final, index) if isinstance(final, Mapping) else dict(final[index])

    def close(self) -> None:
        with suppress(Exception):
            self.env.close()

    def _rebuild_envpool(self, seed: int) -> None:
        """Replace the pool by one with this seed, since only its constructor takes one."""
        old = self.env.unwrapped
        config = old.spec.config._replace(seed=seed)
        if hasattr(config, "env_seed"):
            config = config._replace(env_seed=[])
        new = type(old)(type(old.spec)(config))
        vars(new).update({k: v for k, v in vars(old).items() if k.startswith("_render")})
        if self.env is old:
            self.env = new
        else:
            wrapper = self.env
            while isinstance(wrapper.env, VectorWrapper):
                wrapper = wrapper.env
            wrapper.env = new
        old.close()


def info_of(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One environment's part of a simulator's infos, in which `_key` says who has `key`."""
    info = {}
    for key, values in infos.items():
        has_it, is_marker = infos.get(f"_{key}"), str(key).startswith("_") and key[1:] in infos
        with suppress(LookupError, TypeError):  # It is not a batch.
            if not is_marker and (has_it is None or has_it[index]):
                info[key] = _item(values, index)
    return info


def _item(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return info_of(batch, index)
    return tuple(_item(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


@dataclass(frozen=True)
class MakeOne:
    """Builds a `OneEnv`, and so takes the place of the function that makes an environment."""

    simulator: Callable[[int], Any]

    def __call__(self) -> "OneEnv":
        return OneEnv(Simulator(self.simulator, 1))


class OneEnv(gymnasium.Env[Any, Any]):
    """A simulator of one environment, as an ordinary environment."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, env = simulator, simulator.env
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.metadata, self.render_mode = env.metadata, env.render_mode
        if isinstance(spec := env.unwrapped.spec, gymnasium.envs.registration.EnvSpec):
            self.spec = spec
        self._batch_space = batch_space(self.observation_space, 1)
        if has_mask_method(env):
            self.action_masks = lambda: _item(masks_from_method(simulator.env), 0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.simulator.restart(seed)
        return next(iterate(self._batch_space, observations)), info_of(infos, 0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        simulator = self.simulator
        observations, *outcome, infos = simulator.env.step(np.asarray(action)[None])
        reward, terminated, truncated = (np.asarray(each).item() for each in outcome)
        observation, info = next(iterate(self._batch_space, observations)), info_of(infos, 0)
        if terminated or truncated:
            info = simulator.last_info(infos, 0)
            if simulator.mode is AutoresetMode.SAME_STEP and not terminated:
                observation = simulator.last_observation(infos, 0)
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        frames = self.simulator.env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.simulator.close()


OPEN_TYPES = VectorEnv, Simulator, MakeOne, _EnvPoolTask
"""The types whose attributes may tell one simulator from another."""


def holds_copies(env: Any) -> bool:
    """Whether a simulator is made of ordinary environments, which `call` and `set_attr` reach."""
    return not _HOLD_COPIES.isdisjoint(map(_name_of, type(env.unwrapped).__mro__))


def _name_of(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def has_mask_method(env: Any) -> bool:
    if holds_copies(env):
        return all(env.unwrapped.call("has_wrapper_attr", "action_masks"))
    return hasattr(env.unwrapped, "action_masks")


def masks_from_method(env: Any) -> Any:
    inner = env.unwrapped
    return list(inner.call("action_masks")) if holds_copies(env) else inner.action_masks()
