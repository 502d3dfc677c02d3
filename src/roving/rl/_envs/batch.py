"""`rl.BatchEnv`, the interface that actors step, and its implementation for Gymnasium."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from roving import RovingError
from roving.rl._envs.environment import Env, build, without_bookkeeping
from roving.rl._policy.spaces import Composite, Observations, encode, is_plain_box

# The learner works in float32, and squares what it is given.
LARGEST_REWARD = 1e15

Ending = Literal["terminated", "truncated"] | BaseException


class BatchEnv(ABC):
    """Many environments that are stepped at once. Each is known by its index.

    Roving's actors collect rollouts through this interface alone. It is implemented for copies of
    a Gymnasium environment, and for MuJoCo stepped directly. Its form lets an implementation do
    little for each environment on a step: observations are written in place, `step` reports only
    the episodes that ended, and rewards are asked for later, many at a time.

    An environment never resets itself. One that fails is reported, and the others go on. The
    caller applies the time limit, and checks that observations are finite. If an episode depends
    only on its seed and actions, an actor that is lost can be replaced without changing the run.

    Attributes:
        observations: An array with the latest observation of each environment as a flat row, in
            float32 or, for pixels, uint8. A choice is one-hot, and the parts of a `Dict` or
            `Tuple` lie end to end.

    Example:
        envs.reset({0: 11, 1: 12})
        while not (endings := envs.step(choose(envs.observations), [0, 1])):
            pass
        returns = {index: sum(envs.take_rewards(index)) for index in endings}
    """

    observations: NDArray[Any]

    @abstractmethod
    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        """Begin an episode in some environments, and drop their rewards that were not taken.

        Args:
            seeds: A seed for the index of each environment to reset.

        Returns:
            The exception that each environment raised, for those that failed.

        Raises:
            RovingError: Trying again cannot help, as when an environment cannot be built.
        """

    @abstractmethod
    def step(self, actions: Sequence[Any], indices: list[int]) -> dict[int, Ending]:
        """Step some environments, and write their next observations into `observations`.

        Args:
            actions: An action for every environment, stepped or not.
            indices: The environments to step. Each of the others has ended its episode, or has not
                begun one, and is reset before it is stepped again.

        Returns:
            For each environment whose episode ended: "terminated", "truncated", or the exception
            that it raised. After either of the first two, its row has the last observation.
        """

    @abstractmethod
    def take_rewards(self, index: int) -> list[float]:
        """Return one environment's reward for each step since the last call, or since `reset`.

        A step that failed may or may not have left a reward at the end.
        """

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


class GymnasiumBatchEnv(BatchEnv):
    """Copies of a Gymnasium environment, stepped in turn. Each is built at its first reset."""

    def __init__(
        self, make: Callable[[], Env], name: str, space: Observations, observations: NDArray[Any]
    ) -> None:
        self.observations, count = observations, len(observations)
        self._make, self._name, self._space = make, name, space
        self._envs: list[Env | None] = [None] * count
        self._steppers: list[Any] = [None] * count
        self._rewards: list[list[float]] = [[] for _ in range(count)]
        self._boxes = []
        if is_plain_box(space):
            self._boxes = list(observations.reshape(count, 1, *space.shape))

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        return reset_each(self._reset, seeds)

    def _reset(self, index: int, seed: int) -> None:
        env = self._envs[index]
        if env is None:
            env = self._envs[index] = build(self._name, self._make)
            self._steppers[index] = without_bookkeeping(env).step
        self._rewards[index] = []
        observation = first_observation(self._space, env.reset(seed=seed))
        encode(self._space, observation, self.observations[index])

    def step(self, actions: Sequence[Any], indices: list[int]) -> dict[int, Ending]:
        endings: dict[int, Ending] = {}
        steppers, rewards, boxes = self._steppers, self._rewards, self._boxes
        for index in indices:
            try:
                observation, reward, terminated, truncated, _ = steppers[index](actions[index])
                gain = reward.item() if type(reward) is np.ndarray else float(reward)
                if not math.fabs(gain) < LARGEST_REWARD:
                    raise BadEnvOutput.reward(gain)
                if boxes:
                    boxes[index][0] = observation
                else:
                    encode(self._space, observation, self.observations[index])
                rewards[index].append(gain)
                if terminated or truncated:
                    endings[index] = "terminated" if terminated else "truncated"
            except (Exception, SystemExit) as error:
                endings[index] = error
        return endings

    def take_rewards(self, index: int) -> list[float]:
        taken, self._rewards[index] = self._rewards[index], []
        return taken

    def discard(self, index: int) -> None:
        env, self._envs[index] = self._envs[index], None
        if env is not None:
            with suppress(Exception):
                env.close()

    def close(self) -> None:
        for index in range(len(self._envs)):
            self.discard(index)


class BadEnvOutput(Exception):
    """Describe the environment's output, as the rest of a sentence that begins "It gave"."""

    @classmethod
    def reward(cls, reward: Any) -> "BadEnvOutput":
        return cls(f"a reward of {'NaN' if np.isnan(reward) else reward}")

    @classmethod
    def observation(cls) -> "BadEnvOutput":
        return cls("an observation with NaN or infinity")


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
    if not isinstance(space, Composite) and np.size(observation) != math.prod(space.shape):
        raise BadEnvOutput(
            f"an observation of shape {np.shape(observation)} in place of {space.shape}"
        )
