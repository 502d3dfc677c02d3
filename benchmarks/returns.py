"""What the gradient learners reach with their presets, on three seeds.

PPO's figure is the return of its training episodes over the last 50,000 steps, with its exploring
noise, as CleanRL's is. The others stop at their target, and their figure is the return of the best
policy on episodes that played no part in training or choosing it.
"""

import re
from collections.abc import Iterator
from statistics import mean
from typing import Any

from benchmarks import curves
from benchmarks.harness import Figure, number
from roving import rl

SEEDS = (0, 1, 2)
# CleanRL's published mean less one deviation, on the -v4 tasks.
PPO = {"HalfCheetah-v5": 1443 - 46, "Hopper-v5": 2383 - 272, "Walker2d-v5": 2288 - 572}
CLASSIC = {"CartPole-v1": 475, "Acrobot-v1": -100}
RECALL, CATCH = "examples.toy_tasks:Recall-v0", "examples.toy_tasks:Catch-v0"


def figures() -> Iterator[Figure]:
    for group in ("actors", "ppo", "pixels-and-memory"):
        curves.emptied(group)
    for env, target in CLASSIC.items():
        for algorithm in ("impala", "appo", "apex"):
            yield reach(algorithm, env, target, 1_000_000)
    yield reach("appo", "HalfCheetah-v5", 1500, 2_000_000)
    yield reach("ppo", RECALL, 0.95, 200_000, label="with an LSTM", lstm=32)
    yield reach("ppo", RECALL, None, 200_000, label="with an MLP")
    yield reach("appo", CATCH, 0.9, 500_000, label="with a CNN")
    for env, target in PPO.items():
        yield ppo(env, target)
    yield pong()
    for group in ("actors", "ppo"):
        curves.draw(group, "--metric=return_mean")


def ppo(env: str, target: float) -> Figure:
    runs = [train("ppo", env, "ppo", seed, steps=1_000_000, eval_every=None) for seed in SEEDS]
    last = [
        mean(row["return_mean"] for row in run.metrics if row["steps"] > 950_000) for run in runs
    ]
    detail = "; ".join(
        f"seed {seed}: {number(value)}, and {number(run.return_mean)} without noise"
        for seed, value, run in zip(SEEDS, last, runs, strict=True)
    )
    name = f"ppo mean return at 1M steps, {env}"
    return Figure(name, [mean(last)], at_least=target, detail=detail)


def reach(
    algorithm: str, env: str, target: float | None, budget: int, label: str = "", **settings: object
) -> Figure:
    """The figure is the worst seed's."""
    name = f"{algorithm} {label}".strip()
    runs = [train_to(target, budget, algorithm, env, name, seed, **settings) for seed in SEEDS]
    return Figure(
        f"{name}, worst return within {budget:,} steps, {env}",
        [min(run.return_mean for run in runs)],
        at_least=target,
        detail="; ".join(
            f"seed {seed}: {number(run.return_mean)} after {run.metrics[-1]['steps']:,} steps"
            for seed, run in zip(SEEDS, runs, strict=True)
        ),
    )


def train_to(target: float | None, budget: int, *what: Any, **settings: object) -> rl.Result:
    """A lucky evaluation may pause a run too soon, and then it goes on."""
    goal = float("inf") if target is None else target

    def should_pause(row: dict) -> bool:
        return (row.get("eval_return_mean") or -float("inf")) >= goal

    # A run ends at the first iteration past its steps, and no iteration is as long as this margin.
    steps = budget - 15_000
    while True:
        run = train(*what, steps=steps, callback=should_pause, eval_episodes=20, **settings)
        if run.return_mean >= goal or run.metrics[-1]["steps"] >= steps:
            return run


def pong() -> Figure:
    """That it runs. Learning the game takes millions of steps."""
    first, *_, last = train("impala", "ALE/Pong-v5", "impala", 0, steps=30_000).metrics
    speed = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
    return Figure("impala with a CNN, ALE/Pong-v5", [speed], "steps a second")


def train(algorithm: str, env: str, name: str, seed: int, **more: object) -> rl.Result:
    group = "ppo" if algorithm == "ppo" else "actors"
    group = group if env in CLASSIC | PPO else "pixels-and-memory"
    out = curves.FOLDER / group / re.sub(r"\W", "-", f"{env.rpartition(':')[2]} {name} {seed}")
    return rl.train(algorithm, env, seed=seed, workers=2, out=out, **more)
