"""Steps a second that the PyTorch example collects on HalfCheetah, against `AsyncVectorEnv`.

Both act with the example's agent in its 16 environments, and keep the same arrays of 128 steps.
Roving has two workers, and is sent the weights anew for each rollout. `AsyncVectorEnv` has its
defaults. Neither learning nor starting is timed.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import closing

import gymnasium
import numpy as np
import torch

from benchmarks.harness import OURS, Figure, apart, compare
from benchmarks.vector import ASYNC, ENV_ID, WORKERS, make
from examples.torch_ppo import Agent, Args
from roving import rl

SECONDS = 3.0


def figures() -> Iterator[Figure]:
    contenders = {name: apart("benchmarks.collector", name) for name in (ASYNC, OURS)}
    name = f"steps a second for a PyTorch PPO, {Args.envs} x {ENV_ID}"
    yield from compare(name, "steps/s", contenders, at_least={ASYNC: 3}, rounds=3)


def on_roving(agent: Agent) -> Iterator[int]:
    with rl.Collector(ENV_ID, agent, workers=WORKERS, envs=Args.envs, steps=Args.steps) as source:
        for rollout in source:
            source.update(agent)
            yield int(rollout.valid.sum())


def on_gymnasium(agent: Agent) -> Iterator[int]:
    with closing(gymnasium.vector.AsyncVectorEnv([make] * Args.envs)) as envs:
        observations, _ = envs.reset(seed=0)
        low, high, has_ended = envs.action_space.low, envs.action_space.high, False
        while True:
            rows = []
            for _ in range(Args.steps):
                with torch.inference_mode():
                    actions, extras = agent.act_batch(torch.from_numpy(observations).float())
                row = observations, actions.numpy(), extras["log_probs"].numpy()
                observations, rewards, terminated, truncated, _ = envs.step(row[1].clip(low, high))
                valid = np.ones(Args.envs, bool) & ~np.asarray(has_ended)
                has_ended = terminated | truncated
                rows.append((*row, rewards, terminated, truncated, valid))
            *_, valid = map(np.array, zip(*rows, strict=True))
            yield int(valid.sum())


def rate(contender: str, seconds: float = SECONDS) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with make() as env:
        agent = Agent(env)
    with closing((on_roving if contender == OURS else on_gymnasium)(agent)) as rollouts:
        next(rollouts)
        steps, start = 0, time.perf_counter()
        while (took := time.perf_counter() - start) < seconds:
            steps += next(rollouts)
    return steps / took


if __name__ == "__main__":
    print(rate(sys.argv[1], *map(float, sys.argv[2:])))
