"""Many environments that are stepped together, through Gymnasium or straight through MuJoCo."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from roving.rl._collect.episodes import BadAnswer, first_observation
from roving.rl._collect.evaluator import BLOCK_STEPS, Evaluator
from roving.rl._collect.mujoco_evaluator import tune
from roving.rl._envs.environment import Env, build, without_bookkeeping
from roving.rl._envs.mujoco import Simulations, Task
from roving.rl._policy.files import Rules
from roving.rl._policy.layers import Array, DeepArchitecture
from roving.rl._policy.mlp import Architecture
from roving.rl._policy.spaces import Observations, encode, is_plain_box

# The learner works in float32, and squares what it is given.
LARGEST_REWARD = 1e15


class End(Enum):
    TERMINATED = auto()
    TRUNCATED = auto()


Endings = dict[int, End | BaseException]


class Envs(Protocol):
    """Each has a *lane*."""

    seen: Array
    """A flat observation for each."""

    def reset(self, lane: int, seed: int) -> None:
        """Raises what the environment raises."""

    def step(self, actions: Sequence[Any], lanes: list[int]) -> Endings:
        """`actions` has one for every lane, stepped or not."""

    def take_rewards(self, lane: int) -> list[float]:
        """Those not yet taken, since `reset`. A step that failed may have left one."""

    def discard(self, lane: int) -> None:
        """After a failure, nothing in its environment can be trusted."""

    def close(self) -> None: ...


def tuned_task(make: Callable[[], Env], like: DeepArchitecture, rules: Rules) -> Task | None:
    """Raises `Mismatch` if the tuned path should apply, and does not give Gymnasium's numbers."""
    spaces: dict[str, Any] = {"observations": like.observations, "actions": like.actions}
    linear = Architecture(**spaces, hidden=(), activation="tanh", bias=False, observation_clip=None)
    with closing(Evaluator(make, linear, rules)) as player:
        tuned = tune(player)
        return tuned.task if tuned else None


class GymnasiumEnvs:
    def __init__(
        self, make: Callable[[], Env], name: str, space: Observations, seen: Array
    ) -> None:
        self.seen = seen
        self._make, self._name, self._space = make, name, space
        self._envs: list[Env | None] = [None] * len(seen)
        self._steppers: list[Any] = [None] * len(seen)
        self._rewards: list[list[float]] = [[] for _ in seen]
        is_box = is_plain_box(space)
        self._boxes = (
            list(seen.reshape(len(seen), 1, *getattr(space, "shape", ()))) if is_box else []
        )

    def reset(self, lane: int, seed: int) -> None:
        if (env := self._envs[lane]) is None:
            env = self._envs[lane] = build(self._name, self._make)
            self._steppers[lane] = without_bookkeeping(env).step
        self._rewards[lane] = []
        encode(self._space, first_observation(self._space, env.reset(seed=seed)), self.seen[lane])

    def step(self, actions: Sequence[Any], lanes: list[int]) -> Endings:
        endings: Endings = {}
        steppers, rewards, boxes = self._steppers, self._rewards, self._boxes
        for lane in lanes:
            try:
                observation, reward, terminated, truncated, _ = steppers[lane](actions[lane])
                gain = reward.item() if type(reward) is np.ndarray else float(reward)
                if not math.fabs(gain) < LARGEST_REWARD:
                    raise BadAnswer.reward(gain)
                if boxes:
                    boxes[lane][0] = observation
                else:
                    encode(self._space, observation, self.seen[lane])
                rewards[lane].append(gain)
                if terminated or truncated:
                    endings[lane] = End.TERMINATED if terminated else End.TRUNCATED
            except (Exception, SystemExit) as error:
                endings[lane] = error
        return endings

    def take_rewards(self, lane: int) -> list[float]:
        taken, self._rewards[lane] = self._rewards[lane], []
        return taken

    def discard(self, lane: int) -> None:
        env, self._envs[lane] = self._envs[lane], None
        if env is not None:
            with suppress(Exception):
                env.close()

    def close(self) -> None:
        for lane in range(len(self._envs)):
            self.discard(lane)


class MujocoEnvs:
    """Rewards are worked out only when they are taken, for many steps at once."""

    def __init__(self, env: Env, task: Task, seen: Array) -> None:
        self.seen = seen
        self._env = env
        self._simulations = Simulations(without_bookkeeping(env), task, len(seen), BLOCK_STEPS)
        self._rewards: list[list[float]] = [[] for _ in seen]

    def reset(self, lane: int, seed: int) -> None:
        self._simulations.reset(lane, seed)
        self._simulations.observe(self._simulations.raw_observations[lane], self.seen[lane])
        self._rewards[lane] = []

    def step(self, actions: Sequence[Any], lanes: list[int]) -> Endings:
        simulations = self._simulations
        if simulations.is_full:
            self._rewards = [self.take_rewards(lane) for lane in range(len(self.seen))]
            simulations.rewind()
        simulations.actions[...] = actions
        try:
            endings: Endings = dict.fromkeys(simulations.step(lanes), End.TERMINATED)
        except simulations.FatalError as error:  # It does not say whose fault it was.
            return dict.fromkeys(lanes, error)
        simulations.observe(simulations.raw_observations, self.seen)
        return endings

    def take_rewards(self, lane: int) -> list[float]:
        taken, self._rewards[lane] = self._rewards[lane], []
        return [*taken, *self._simulations.take_rewards(lane).tolist()]

    def discard(self, lane: int) -> None:
        """`reset` clears all of a simulation's state."""

    def close(self) -> None:
        self._env.close()
