"""Choose the `BatchEnv` for an actor: a fast path where one applies, or else the general one."""

from collections.abc import Callable
from contextlib import closing
from functools import cached_property

import numpy as np

from roving.rl._collect.evaluator import Evaluator
from roving.rl._collect.mujoco_evaluator import Mismatch, fast_evaluator
from roving.rl._envs.batch import BatchEnv, GymnasiumBatchEnv
from roving.rl._envs.batched import MakeOne
from roving.rl._envs.cartpole import FEWEST_ENVS, CartPoleBatchEnv, has_batched_form
from roving.rl._envs.environment import Env, build
from roving.rl._envs.mujoco import MujocoBatchEnv, Task
from roving.rl._envs.vector import VectorBatchEnv
from roving.rl._policy.layers import Architecture
from roving.rl._policy.spaces import is_plain_box
from roving.rl._settings import EnvSpec


class BatchEnvFactory:
    """Makes an actor's `BatchEnv`: on a fast path where that is allowed and passes its check."""

    def __init__(
        self,
        make: Callable[[], Env],
        architecture: Architecture,
        env_spec: EnvSpec,
        *,
        pixels: bool,
        tuned: bool,
        wide: bool = False,
    ) -> None:
        self._make, self._architecture, self._env_spec = make, architecture, env_spec
        self._dtype = np.uint8 if pixels else np.float64 if wide else np.float32
        self._may_be_fast = tuned
        self.is_independent = not isinstance(make, MakeOne)
        """The value that `BatchEnv.is_independent` will have."""
        self._is_cartpole = False
        self.mismatch: str | None = None

    def __call__(self, count: int, *, takes_calls: bool = False) -> BatchEnv:
        name, space = self._env_spec.environment, self._architecture.observations
        observations = np.zeros((count, space.size), self._dtype)
        actions, limit = self._architecture.actions, self._env_spec.episode_steps
        if isinstance(self._make, MakeOne):
            return VectorBatchEnv(self._make.simulator, space, observations, limit)
        if self._may_be_fast and not takes_calls and is_plain_box(space):
            if self._task:
                return MujocoBatchEnv(build(name, self._make), self._task, observations)
            if self._is_cartpole and count >= FEWEST_ENVS:
                return CartPoleBatchEnv(build(name, self._make), observations)
        return GymnasiumBatchEnv(self._make, name, space, actions, observations, limit)

    @staticmethod
    def is_tuned(envs: BatchEnv) -> bool:
        """Whether these are on a fast path, which has no environments to make calls in."""
        return isinstance(envs, MujocoBatchEnv | CartPoleBatchEnv)

    @cached_property
    def _task(self) -> Task | None:
        """The MuJoCo task, if it is one. One environment is built, to check both fast paths."""
        spaces = self._architecture.observations, self._architecture.actions
        linear = Architecture.linear(*spaces, bias=False)
        with closing(Evaluator(self._make, linear, self._env_spec)) as general:
            self._is_cartpole = has_batched_form(general.env)
            try:
                fast = fast_evaluator(general)
            except Mismatch as mismatch:
                self.mismatch = str(mismatch)
                return None
        return fast.task if fast else None
