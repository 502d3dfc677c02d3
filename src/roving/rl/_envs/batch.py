"""`rl.BatchEnv`, the interface that actors step, and its implementation for Gymnasium."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roving import RovingError, UsageError
from roving.rl._envs.environment import Env, build, without_bookkeeping
from roving.rl._envs.errors import BadEnvOutput, summarise
from roving.rl._policy.flat import encode
from roving.rl._policy.masks import with_masks
from roving.rl._policy.spaces import (
    Actions,
    Composite,
    Discrete,
    Masked,
    Observations,
    is_plain_box,
)

# The learner works in float32, and squares what it is given.
LARGEST_REWARD = 1e15

Ending = Literal["terminated", "truncated", "dropped"] | BaseException
NotBegun = Literal["later"] | BaseException


class EnvCall(NamedTuple):
    """A call of a method of every environment, or an assignment to an attribute of each.

    `Controls.call` and `Controls.set_attr` make one, and `Algorithm.call_environments` and
    `BatchEnv.call` are given it. `make_in` carries it out.
    """

    number: int
    """Its place among the calls of a run, from 1."""
    name: str
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = {}
    sets: bool = False
    """Whether it sets the attribute `name` to its one argument."""

    def make_in(self, env: Any) -> None:
        """Make the call in the outermost wrapper of `env` that has the name, or in `env` itself."""
        while self.name not in dir(env) and (inner := wrapped_by(env)) is not None:
            env = inner
        with self.explained():
            found = getattr(env, self.name)  # Setting a misspelt name would do nothing.
            if self.sets:
                setattr(env, self.name, *self.arguments)
            else:
                found(*self.arguments, **self.keywords)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the failure of this call into an error that names it."""
        try:
            yield
        except Exception as error:
            raise RovingError(
                f"{'Setting' if self.sets else 'Calling'} {self.name} in an environment raised "
                f"{summarise(error)}. It must work in an environment that has just been built."
            ) from error


def wrapped_by(env: Any) -> Any:
    """What a wrapper of Gymnasium's or PettingZoo's is around, or None if it is no wrapper."""
    return getattr(env, "env", getattr(env, "aec_env", None))


class BatchEnv(ABC):
    """Many environments that are stepped at once. Each is known by its index.

    Roving's actors collect rollouts through this interface alone. It is implemented for copies of
    a Gymnasium environment, for batched simulators, and for MuJoCo stepped directly. Its form
    needs no Python for each environment on a step: observations are written in place, `step`
    reports only the episodes that ended, and rewards are asked for later, many steps at a time.

    The caller resets each environment whose episode has ended. One that fails is reported, and the
    others go on. The caller applies the time limit, and checks that observations are finite.

    Attributes:
        observations: An array with the latest observation of each environment as a flat row, in
            float32 or, for pixels, uint8. A choice is one-hot, and the parts of a `Dict` or
            `Tuple` lie end to end. An action mask, if there is one, comes last.
        is_independent: Whether an episode depends only on its seed and actions, and any
            environment can be left idle. A lost actor is then replaced without changing the run.
            Otherwise an environment is idle only when `reset` has answered "later".

    Example:
        envs.reset({0: 11, 1: 12})
        while not envs.step(choose(envs.observations), idle=()):
            pass
        returns_so_far = envs.take_rewards().sum(axis=0)
    """

    observations: NDArray[Any]
    is_independent: bool = True

    @abstractmethod
    def reset(self, seeds: Mapping[int, int]) -> Mapping[int, NotBegun]:
        """Begin an episode in some environments, and write its first observation.

        Args:
            seeds: A seed for the index of each environment to reset.

        Returns:
            For each environment that has not begun: the exception that it raised, or "later" if it
            is to be idle for a step and then asked again. Its row is left as it was.

        Raises:
            RovingError: Trying again cannot help, as when an environment cannot be built.
        """

    @abstractmethod
    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        """Step the environments, and write their next observations into `observations`.

        Args:
            actions: An action for every environment, idle or not.
            idle: The environments that are between episodes. Nothing is reported of them.

        Returns:
            For each environment whose episode ended: "terminated"; or "truncated", and its row then
            has the last observation; or the exception that it raised; or "dropped", if the episode
            was given up through no fault of its own. The step counts only in the first two cases.
        """

    @abstractmethod
    def take_rewards(self) -> NDArray[np.float64]:
        """Return the rewards since the last call, in an array of shape (steps, environments).

        Those of idle environments, and of steps that do not count, may be anything.
        """

    def last_info(self, index: int) -> Mapping[str, Any]:
        """The info of the step that has just ended this environment's episode."""
        return {}

    def call(self, call: EnvCall) -> None:
        """Make a call in every environment, and in each that is built from now on."""
        raise UsageError(f"{type(self).__name__} takes no calls, such as this one of {call.name}.")

    def discard(self, index: int) -> None:  # noqa: B027
        """Drop an environment that has failed, so that `reset` starts from a new one.

        By default this does nothing, which is right if `reset` clears all of its state.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the environments."""


def reset_each(
    reset: Callable[[int, int], None], seeds: Mapping[int, int]
) -> dict[int, BaseException]:
    """Implement `BatchEnv.reset` by a function of one index and its seed."""
    failures: dict[int, BaseException] = {}
    for index, seed in seeds.items():
        try:
            reset(index, seed)
        except RovingError:
            raise
        except (Exception, SystemExit) as error:
            failures[index] = error
    return failures


class Copies(BatchEnv):
    """Copies of an environment, stepped in turn. Each is built at its first reset."""

    def __init__(self, count: int, build_one: Callable[[], Any]) -> None:
        self._envs: list[Any] = [None] * count
        self._build_one, self._calls = build_one, list[EnvCall]()

    def _built(self, index: int) -> Any:
        """One of the copies. If it is new, it has had all the calls so far."""
        if self._envs[index] is None:
            env = self._envs[index] = self._build_one()
            for call in self._calls:
                call.make_in(env)
        return self._envs[index]

    def call(self, call: EnvCall) -> None:
        self._calls.append(call)
        for env in self._envs:
            if env is not None:
                call.make_in(env)

    def discard(self, index: int) -> None:
        env, self._envs[index] = self._envs[index], None
        if env is not None:
            with suppress(Exception):
                env.close()

    def close(self) -> None:
        for index in range(len(self._envs)):
            self.discard(index)


class GymnasiumBatchEnv(Copies):
    """Copies of a Gymnasium environment."""

    def __init__(
        self,
        make: Callable[[], Env],
        name: str,
        space: Observations,
        actions: Actions,
        observations: NDArray[Any],
        limit: float = math.inf,
    ) -> None:
        """`limit` is the caller's time limit, at which an action mask may allow nothing."""
        self._split, self._limit = splitter(actions), limit
        self.observations, count = observations, len(observations)
        super().__init__(count, partial(build, name, make))
        self._space = space
        self._steppers: list[Any] = [None] * count
        self._infos: list[Any] = [None] * count
        self._rewards: list[float] = []
        self._boxes = []
        if is_plain_box(space):
            self._boxes = list(observations.reshape(count, 1, *space.shape))

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        return reset_each(self._reset, seeds)

    def _reset(self, index: int, seed: int) -> None:
        # A stepper with masks counts the steps of one episode.
        needs_stepper = self._envs[index] is None or isinstance(self._space, Masked)
        env = self._built(index)
        if needs_stepper:
            inner = without_bookkeeping(env)
            self._steppers[index] = with_masks(self._space, inner, self._limit).step
        observation = first_observation(self._space, with_masks(self._space, env).reset(seed=seed))
        encode(self._space, observation, self.observations[index])

    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        endings: dict[int, Ending] = {}
        boxes, infos, gains = self._boxes, self._infos, [0.0] * len(self._envs)
        each = self._split(np.asarray(actions))
        for index, (step, action) in enumerate(zip(self._steppers, each, strict=True)):
            if index in idle:
                continue
            try:
                observation, reward, terminated, truncated, infos[index] = step(action)
                gain = reward.item() if type(reward) is np.ndarray else float(reward)
                if not math.fabs(gain) < LARGEST_REWARD:
                    raise BadEnvOutput.reward(gain)
                if boxes:
                    boxes[index][0] = observation
                else:
                    encode(self._space, observation, self.observations[index])
                gains[index] = gain
                if terminated or truncated:
                    endings[index] = "terminated" if terminated else "truncated"
            except (Exception, SystemExit) as error:
                endings[index] = error
        self._rewards += gains
        return endings

    def take_rewards(self) -> NDArray[np.float64]:
        taken, self._rewards = self._rewards, []
        return np.array(taken, np.float64).reshape(-1, len(self._envs))

    def last_info(self, index: int) -> Mapping[str, Any]:
        info: Mapping[str, Any] = self._infos[index]
        return info


def splitter(space: Actions) -> Callable[[NDArray[Any]], Iterable[Any]]:
    """A function from an array of actions to each of them, in the type that its space has."""
    if isinstance(space, Discrete):
        return np.ndarray.tolist
    return lambda actions: actions if actions.ndim > 1 else map(np.asarray, actions)


def unsound_clearer(envs: BatchEnv) -> Callable[[], list[int]]:
    """A function that zeroes what is not finite in the observations, and lists whose it was."""
    zeros = np.zeros(envs.observations.size, envs.observations.dtype)

    def clear() -> list[int]:
        observations = envs.observations
        # Zero times any finite number is zero, and this is the quickest way to ask.
        if observations.dtype.kind != "f" or zeros.dot(observations.ravel()) == 0:
            return []
        is_unsound = ~np.isfinite(observations)
        observations[is_unsound] = 0
        return sorted(set(is_unsound.nonzero()[0].tolist()))

    return clear


def reported_info(info: object, keys: Iterable[str]) -> dict[str, float]:
    """The finite numbers under `keys`, and under `is_success`, in the info of a last step."""
    found = {}
    if isinstance(info, dict):
        for key in filter(info.__contains__, ("is_success", *keys)):
            with suppress(TypeError, ValueError):
                if math.isfinite(number := np.asarray(info[key]).item()):
                    found[key] = float(number)
    return found


def first_observation(space: Observations, returned: Any) -> Any:
    """The observation in what `reset` returned, once its form is checked."""
    # Gym's old reset gave the observation alone, and one of two numbers would unpack.
    if not isinstance(returned, tuple | list) or len(returned) != 2 or np.isscalar(returned[1]):
        raise BadEnvOutput(
            f"a {type(returned).__name__} from reset() in place of (observation, info)"
        )
    check_size(space, returned[0])
    return returned[0]


def check_size(space: Observations, observation: Any) -> None:
    # NumPy would spread one number over a whole row. Checking every step would cost too much.
    if isinstance(space, Masked):
        space, observation = space.whole, observation[0]
    if not isinstance(space, Composite) and np.size(observation) != math.prod(space.shape):
        raise BadEnvOutput(
            f"an observation of shape {np.shape(observation)} in place of {space.shape}"
        )
