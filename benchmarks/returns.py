"""What the gradient learners reach with their presets, on three seeds.

Each run stops at its target. Its figure is the return of the best policy on episodes that played no
part in training or choosing it.
"""

import re
from collections.abc import Iterator
from typing import Any

from benchmarks import curves
from benchmarks.harness import Figure, number
from roving import rl

SEEDS = (0, 1, 2)
CLASSIC = {"CartPole-v1": 475, "Acrobot-v1": -100}
RECALL, CATCH = "examples.toy_tasks:Recall-v0", "examples.toy_tasks:Catch-v0"


def figures() -> Iterator[Figure]:
    for group in ("actors", "pixels-and-memory"):
        curves.emptied(group)
    for env, target in CLASSIC.items():
        for algorithm in ("impala", "appo", "apex"):
            yield reach(algorithm, env, target, 1_000_000)
    yield reach("ppo", RECALL, 0.95, 200_000, label="with an LSTM", lstm=32)
    yield reach("ppo", RECALL, None, 200_000, label="with an MLP")
    yield reach("appo", CATCH, 0.9, 500_000, label="with a CNN")
    curves.draw("actors", "--metric=return_mean")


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


def train(algorithm: str, env: str, name: str, seed: int, **more: object) -> rl.Result:
    group = "pixels-and-memory" if env in (RECALL, CATCH) else "actors"
    out = curves.FOLDER / group / re.sub(r"\W", "-", f"{env.rpartition(':')[2]} {name} {seed}")
    return rl.train(algorithm, env, seed=seed, workers=2, out=out, **more)
