"""Gymnasium's interface to the environments."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, create_empty_array, iterate
from numpy.typing import NDArray

from roving._errors import UsageError
from roving.rl._parsing import parse
from roving.rl._settings import Positive
from roving.rl._vector import arguments
from roving.rl._vector.arguments import batch
from roving.rl._vector.encoding import Table
from roving.rl._vector.episodes import Episodes
from roving.rl._vector.slot import Env, Info, Seen

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

    _Base = gymnasium.vector.VectorEnv[Any, Any, Any]
else:
    _Base = gymnasium.vector.VectorEnv


class VectorEnv(_Base):
    """Environments in workers on the backend in force, with the output of `SyncVectorEnv`.

    `timeout` is the seconds that a worker may take over one call for all of its environments. With
    `rebuild`, an environment that fails is built again and its episode is reported as truncated.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env]],
        workers: int | None = None,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        copy: bool = True,
        timeout: float | None = None,
        rebuild: bool = False,
    ) -> None:
        self.closed = True  # Some versions of Gymnasium close even a half-made one in `__del__`.
        makers = arguments.makers(env_fns)
        self.num_envs = len(makers)
        self.workers = arguments.worker_count(workers, self.num_envs)
        self.autoreset_mode = arguments.autoreset_mode(autoreset_mode)
        self.copy: bool = parse("copy", copy, bool)
        self._episodes = Episodes(
            makers, parse("timeout", timeout, Positive | None), parse("rebuild", rebuild, bool)
        )
        try:
            descriptions = self._episodes.start(self.workers)
            arguments.check_spaces_match(descriptions)
            first = descriptions[0]
            self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = first.render_mode
            self.single_observation_space = first.observation_space
            self.single_action_space = first.action_space
            self.observation_space = batch_space(first.observation_space, self.num_envs)
            self.action_space = batch_space(first.action_space, self.num_envs)
            self._buffer: Any = create_empty_array(first.observation_space, self.num_envs)
        except BaseException:
            self._episodes.close()
            raise
        self.closed = False

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, Info]:
        """A whole number seeds environment `i` with `seed + i`."""
        seeds = arguments.seeds(seed, self.num_envs)
        chosen: Sequence[int] = self._episodes.indices
        if options is not None and "reset_mask" in options:
            options = dict(options)  # Wrappers read the mask from the caller's afterwards.
            chosen = arguments.masked(options.pop("reset_mask"), self.num_envs)
        own = self._episodes.reset({i: {"seed": seeds[i], "options": options} for i in chosen})
        infos: Info = {}
        try:
            for index in chosen:
                infos = self._add_info(infos, own[index], index)
            return self._observations(), infos
        except BaseException:
            self._episodes.spoil("reset")
            raise

    def step(
        self, actions: Any
    ) -> tuple[Any, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]:
        try:
            each = list(iterate(self.action_space, actions))
        except (TypeError, ValueError, LookupError) as error:
            raise UsageError(f"The actions do not fit {self.action_space}: {error}") from error
        steps = self._episodes.step(each, self.autoreset_mode)
        if isinstance(steps, Table) and self._fits(seen := steps.column("observation")):
            if not self.copy:
                self._buffer[...] = seen
                seen = self._buffer
            rewards, terminated, truncated = map(
                steps.column, ("reward", "terminated", "truncated")
            )
            return seen, rewards, terminated, truncated, steps.infos()
        _, rewards, terminated, truncated, own_infos, ends = zip(*steps.values(), strict=True)
        try:
            observations, infos = self._observations(), self._infos(own_infos, ends)
        except BaseException:
            self._episodes.spoil("step")
            raise
        return observations, np.array(rewards), np.array(terminated), np.array(truncated), infos

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each environment's attribute `name`, or the result of calling it if it is a method."""
        indices = self._episodes.indices
        results = self._episodes.call("call_or_get", dict.fromkeys(indices, (name, args, kwargs)))
        return tuple(results[index] for index in indices)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each environment. Anything else is for all of them."""
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs:
            raise UsageError(
                f"set_attr was given {len(each)} values for {self.num_envs} environments. "
                f"To give them all the same list, pass `[values] * {self.num_envs}`."
            )
        self._episodes.assign("set_where_found", name, dict(enumerate(each)))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each environment's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def as_sb3(self) -> "VecEnv":
        """The same environments as a Stable-Baselines3 `VecEnv`. Closing either closes both."""
        from roving.rl._vector.sb3 import StableBaselinesEnv

        return StableBaselinesEnv(self, self._episodes)

    def close_extras(self) -> None:
        self._episodes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _fits(self, observations: Any) -> bool:
        like = self._buffer
        is_array = isinstance(like, np.ndarray)
        return is_array and (like.shape, like.dtype) == (observations.shape, observations.dtype)

    def _observations(self) -> Any:
        space = self.single_observation_space
        self._buffer = batch(space, self._episodes.observations, self._buffer)
        return deepcopy(self._buffer) if self.copy else self._buffer

    def _infos(self, own: Sequence[Info], ends: Sequence[Seen | None]) -> Info:
        infos: Info = {}
        for index, end in enumerate(ends):
            if end:
                infos = self._add_info(infos, {"final_obs": end[0], "final_info": end[1]}, index)
            infos = self._add_info(infos, own[index], index)
        return infos
