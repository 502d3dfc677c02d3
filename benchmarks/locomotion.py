"""What `ppo`, `sac` and the PyTorch example reach on continuous tasks, as medians of three seeds.

PPO's figure is the return of its training episodes over the last 50,000 steps, with its exploring
noise, as CleanRL's is. The example's is that of its last 20 training episodes. SAC's is the return
that the run reports: that of its best policy, on episodes that played no part in choosing it.
"""

import subprocess
import sys
from collections.abc import Iterator
from statistics import mean

from benchmarks import curves
from benchmarks.harness import Figure, by_seed, number
from roving import rl

SEEDS = (0, 1, 2)
PPO = {"HalfCheetah-v5": 4000, "Walker2d-v5": 3400, "Ant-v5": 2500}
SAC = {"Pendulum-v1": (-200, 15_000), "HalfCheetah-v5": (3000, 100_000)}
# A run ends at the first iteration past its steps, so sac is given an iteration less.
SAC_ITERATION = 1024


def figures() -> Iterator[Figure]:
    for algorithm in ("ppo", "sac"):
        curves.emptied(algorithm)
    for env, target in PPO.items():
        yield ppo(env, target)
    yield pytorch_example("HalfCheetah-v5")
    for env, (target, budget) in SAC.items():
        runs = train("sac", env, steps=budget - SAC_ITERATION)
        returns = [run.return_mean for run in runs]
        name = f"sac return within {budget:,} steps, {env}"
        yield Figure(name, returns, at_least=target, detail=by_seed(SEEDS, returns))
    curves.draw("ppo", "--metric=return_mean")


def ppo(env: str, target: float) -> Figure:
    runs = train("ppo", env, steps=1_000_000, eval_every=None)
    last = [
        mean(row["return_mean"] for row in run.metrics if row["steps"] > 950_000) for run in runs
    ]
    detail = "; ".join(
        f"seed {seed}: {number(value)}, and {number(run.return_mean)} without noise"
        for seed, value, run in zip(SEEDS, last, runs, strict=True)
    )
    return Figure(f"ppo return at 1M steps, {env}", last, at_least=target, detail=detail)


def pytorch_example(env: str) -> Figure:
    returns = []
    for seed in SEEDS:
        command = sys.executable, "examples/torch_ppo.py", f"--env={env}", f"--seed={seed}"
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        returns.append(float(output.split()[-1]))
    name = f"the PyTorch example's return at 1M steps, {env}"
    return Figure(name, returns, at_least=PPO[env], detail=by_seed(SEEDS, returns))


def train(algorithm: str, env: str, **options: object) -> list[rl.Result]:
    folder = curves.FOLDER / algorithm
    return [
        rl.train(algorithm, env, seed=seed, out=folder / f"{env}-{seed}", **options)
        for seed in SEEDS
    ]
