"""`VectorEnv`, which is Gymnasium's interface to environments that run in workers."""

import atexit
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, create_empty_array, iterate
from numpy.typing import NDArray

from roving import UsageError
from roving.rl._settings import Positive
from roving.rl._vector import arguments
from roving.rl._vector.encoding import Env, Info, ResetResult, StepTable
from roving.rl._vector.episodes import EpisodeTracker
from roving.settings import parse

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

    _Base = gymnasium.vector.VectorEnv[Any, Any, Any]
else:
    _Base = gymnasium.vector.VectorEnv


class VectorEnv(_Base):
    """A Gymnasium vector environment whose environments run in workers, on any backend.

    Its output is that of `gymnasium.vector.SyncVectorEnv`. Close it, or use it in a `with` block.
    Environments then have ten seconds to close, as they do when the program ends.

    It differs from `SyncVectorEnv` in three ways. What crosses to or from a worker is a copy, so
    workers share no globals, and `numpy.random.seed` does not reach them. `reset` leaves
    `reset_mask` in the caller's options, where `RecordEpisodeStatistics` sees it. `final_obs` and
    `final_info` are right even if an environment's `reset` writes over them.

    After a `step` or `reset` that failed or was interrupted, some environments have moved and
    others have not, so `step` refuses until you reset them all. That also replaces any worker that
    ended.

    With `rebuild`, a failure in `step` or `reset` is only a warning, and the environment is built
    again, as are all those of a worker that died. Its step has reward 0 and `truncated`, ends on
    its last good observation, and is marked in `infos["rebuilt"]`. The new environment gets a
    derived seed and the values of `set_attr`, but not the effects of `call`. Its fourth failure
    with no good step between raises, as does a failed first build or an observation that cannot be
    batched.

    While steps follow each other within a millisecond, a worker stays awake between them, and gives
    its core to any process that wants it.

    Args:
        env_fns: A function for each environment, which its worker calls to build it. All the
            environments must have the same spaces.
        workers: How many workers share the environments. The default is `roving.cpu_count()`,
            and there is at most one for each environment.
        autoreset_mode: When an ended episode is reset: "NextStep", "SameStep" or "Disabled".
        copy: If false, each call writes over the observations that the last one returned.
        timeout: The seconds that a worker may take over one call, for all of its environments.
            A worker that takes longer is killed. Building has at least 600 seconds.
        rebuild: If true, an environment that fails is built again, and its episode is reported
            as truncated.

    Raises:
        UsageError: An argument is not valid, or the environments' spaces differ.
        RovingError: An environment could not be built. It is a `WorkerLost` if its worker ended.

    Example:
        import gymnasium
        from roving import rl

        with rl.VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 16, workers=4) as envs:
            observations, infos = envs.reset(seed=0)
            actions = envs.action_space.sample()
            observations, rewards, terminated, truncated, infos = envs.step(actions)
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
        env_fns = arguments.env_functions(env_fns)
        self.num_envs = len(env_fns)
        self.workers = arguments.worker_count(workers, self.num_envs)
        self.autoreset_mode = arguments.autoreset_mode(autoreset_mode)
        self.copy: bool = parse("copy", copy, bool)
        self._episodes = EpisodeTracker(
            env_fns, parse("timeout", timeout, Positive | None), parse("rebuild", rebuild, bool)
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
        # Workers would otherwise be terminated, with no time to release a simulator or a licence.
        atexit.register(_close_at_exit, weakref.ref(self), os.getpid())

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, Info]:
        """Reset the environments, and return their observations and infos.

        Args:
            seed: A whole number, which seeds environment `i` with `seed + i`, or a list with a seed
                or None for each environment.
            options: Passed to each environment's `reset`. If it has a `reset_mask`, which is a
                NumPy array of booleans, only the chosen environments are reset.

        Raises:
            UsageError: The seed or the mask is not valid.
            RovingError: An environment failed. It is a `WorkerLost` if its worker ended.
        """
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
            self._episodes.require_reset("reset")
            raise

    def step(
        self, actions: Any
    ) -> tuple[Any, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]:
        """Step every environment with its action.

        Args:
            actions: A batch of actions, as `action_space.sample()` gives.

        Returns:
            Batches of observations, rewards, terminations and truncations, and the merged infos.

        Raises:
            UsageError: The actions do not fit `action_space`, or the environments need a `reset`.
            RovingError: An environment failed. It is a `WorkerLost` if its worker ended.
        """
        try:
            each = list(iterate(self.action_space, actions))
        except (TypeError, ValueError, LookupError) as error:
            raise UsageError(f"The actions do not fit {self.action_space}: {error}") from error
        steps = self._episodes.step(each, self.autoreset_mode)
        if isinstance(steps, StepTable) and self._fits(seen := steps.column("observation")):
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
            self._episodes.require_reset("step")
            raise
        return observations, np.array(rewards), np.array(terminated), np.array(truncated), infos

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call each environment's method `name`, or read it if it is not callable.

        An exception is raised here with its own type, and with a note that names the environment.
        """
        indices = self._episodes.indices
        results = self._episodes.call("call_or_get", dict.fromkeys(indices, (name, args, kwargs)))
        return tuple(results[index] for index in indices)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each environment's attribute `name`, or its result if it is callable."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set the attribute `name` of every environment.

        Args:
            name: The attribute's name.
            values: A list or tuple with a value for each environment, or one value for them all.

        Raises:
            UsageError: A list or tuple has the wrong length.
        """
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs:
            raise UsageError(
                f"set_attr was given {len(each)} values for {self.num_envs} environments. "
                f"To give them all the same list, pass `[values] * {self.num_envs}`."
            )
        self._episodes.assign("set_where_found", name, dict(enumerate(each)))

    def render(self) -> tuple[Any, ...]:
        """Return what each environment's `render` returns."""
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each environment's random generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's random generator."""
        return self.get_attr("np_random_seed")

    def as_sb3(self) -> "VecEnv":
        """Return the same environments as a Stable-Baselines3 `VecEnv`.

        Step through only one of the two. Closing either closes both. Workers need that library only
        if they are sent one of its classes, such as `Monitor`.
        """
        from roving.rl._vector.sb3 import StableBaselinesEnv

        return StableBaselinesEnv(self, self._episodes)

    def close_extras(self) -> None:
        """Close the environments and end their workers. Gymnasium's `close` calls this."""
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
        self._buffer = arguments.batch(space, self._episodes.observations, self._buffer)
        return deepcopy(self._buffer) if self.copy else self._buffer

    def _infos(self, own: Sequence[Info], ends: Sequence[ResetResult | None]) -> Info:
        infos: Info = {}
        for index, end in enumerate(ends):
            if end:
                infos = self._add_info(infos, {"final_obs": end[0], "final_info": end[1]}, index)
            infos = self._add_info(infos, own[index], index)
        return infos


def _close_at_exit(reference: "weakref.ref[VectorEnv]", owner: int) -> None:
    if (envs := reference()) is not None and os.getpid() == owner:  # A fork must leave it open.
        envs.close()
