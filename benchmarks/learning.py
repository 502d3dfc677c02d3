"""What `ars` learns with its presets within a budget of steps, as the median of three seeds.

A seed's figure is the mean return of the run's best policy on episodes that played no part in
training or choosing it, played here through `policy.act` and plain Gymnasium. To save time a
seed stops early once that confirms the target, so a figure is a floor and not the best possible.
Steps are training steps, as in the metrics: evaluations are not among them.
"""

import tempfile
from collections.abc import Iterator
from itertools import count, islice
from statistics import mean

import gymnasium
import mujoco

from benchmarks.harness import Figure, number
from roving import rl

SEEDS = (0, 1, 2)
EPISODES = 20
TASKS = {
    "Swimmer-v5": (325, 1_000_000),
    "Hopper-v5": (2_800, 5_000_000),
    "HalfCheetah-v5": (3_000, 6_000_000),
}


def figures() -> Iterator[Figure]:
    mujoco.set_mju_user_warning(lambda remark: None)  # or it leaves a MUJOCO_LOG.TXT here
    for env_id, (target, budget) in TASKS.items():
        runs = {seed: learn(env_id, seed, target, budget) for seed in SEEDS}
        yield Figure(
            f"ars evaluation return, {env_id}, within {budget:,} steps",
            [reached for reached, _ in runs.values()],
            at_least=target,
            detail=", ".join(
                f"seed {seed}: {number(reached)} after {steps:,} steps"
                for seed, (reached, steps) in runs.items()
            ),
        )


def learn(env_id: str, seed: int, target: float, budget: int) -> tuple[float, int]:
    """The return, and the training steps that it took."""
    unused_seeds = count(10**6)
    steps, spent = 0, False

    def should_pause(row: dict) -> bool:
        nonlocal steps, spent
        # `steps=` would end on the first iteration past the budget; this ends before it.
        spent = row["steps"] + 2 * (row["steps"] - steps) > budget
        steps = row["steps"]
        return spent or row.get("eval_return_mean", 0) >= target

    with tempfile.TemporaryDirectory() as out:
        while True:
            result = rl.train(
                "ars", env_id, workers=2, seed=seed, steps=budget, out=out, callback=should_pause
            )
            reached = mean(play(env_id, result.policy, s) for s in islice(unused_seeds, EPISODES))
            if reached >= target or spent:
                return reached, steps


def play(env_id: str, policy: rl.Policy, seed: int) -> float:
    with gymnasium.make(env_id) as env:
        observation, _ = env.reset(seed=seed)
        total, ended = 0.0, False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, ended = total + float(reward), terminated or truncated
    return total
