"""Steps a second of 16 HalfCheetahs on random actions, against Gymnasium's vector environments.

Roving has two workers. `AsyncVectorEnv` has its defaults: a process for each environment, and
observations in shared memory. Starting is not timed.
"""

import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import closing

import gymnasium
import mujoco

from benchmarks.harness import OURS, Figure, apart, compare
from roving import rl

ENV_ID = "HalfCheetah-v5"
ENVIRONMENTS = 16
WORKERS = 2
SECONDS = 5.0
WARM_UP_STEPS = 50
ASYNC, SYNC = "AsyncVectorEnv", "SyncVectorEnv"


def figures() -> Iterator[Figure]:
    contenders = {name: apart("benchmarks.vector", name) for name in (ASYNC, OURS, SYNC)}
    name = f"vector steps a second, {ENVIRONMENTS} x {ENV_ID}"
    yield from compare(name, "steps/s", contenders, at_least={ASYNC: 3})


def make() -> gymnasium.Env:
    mujoco.set_mju_user_warning(lambda remark: None)  # or it leaves a MUJOCO_LOG.TXT here
    return gymnasium.make(ENV_ID)


def rate(contender: str, seconds: float = SECONDS) -> float:
    makers = [make] * ENVIRONMENTS
    if contender == OURS:
        envs = rl.VectorEnv(makers, workers=WORKERS)
    else:
        envs = getattr(gymnasium.vector, contender)(makers)
    with closing(envs):
        envs.action_space.seed(0)
        actions = itertools.cycle([envs.action_space.sample() for _ in range(1000)])
        envs.reset(seed=0)
        for _ in range(WARM_UP_STEPS):
            envs.step(next(actions))
        steps, start = 0, time.perf_counter()
        while (took := time.perf_counter() - start) < seconds:
            envs.step(next(actions))
            steps += ENVIRONMENTS
    return steps / took


if __name__ == "__main__":
    print(rate(sys.argv[1], *map(float, sys.argv[2:])))
