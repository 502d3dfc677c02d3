"""What ASHA and PBT find among `ppo`'s settings, and for how many steps, against a full search.

Each search is one `roving sweep`, with the scheduler's defaults and a run on each core. The full
search and ASHA have the same random points and the same seed, so a run that ASHA lets finish has
the score that it has in the full search. Steps are all that were trained: those of replaced runs,
and those that a pruned run took before it could be stopped.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from statistics import mean, median, stdev

from benchmarks.harness import Figure, number

ENV = "Reacher-v5"
SPACE = {
    "learning_rate": "loguniform(1e-5,1e-2)",
    "gamma": "uniform(0.9,0.999)",
    "gae_lambda": "uniform(0.7,1)",
    "entropy_weight": "loguniform(1e-4,1e-1)",
}
FIXED = "envs=16", "minibatch_size=256"
SHARE = 0.4


def figures(points: int = 32, steps: int = 120_000, seeds: int = 5) -> Iterator[Figure]:
    space = [f"--grid={key}={values}" for key, values in SPACE.items()]
    full = sweep(steps, *space, "--grid=seed=0", f"--samples={points}")
    best, scores = full[0], [run["result"] for run in full if run["state"] == "finished"]
    yield Figure(
        f"full search's best score, {ENV}",
        [best["result"]],
        detail=f"the median point {number(median(scores))}, the worst {number(min(scores))}; "
        f"{describe(best)}; {steps_of(full):,} steps",
    )

    settings = [f"--grid={key}={best['parameters'][key]}" for key in SPACE]
    again = sweep(steps, *settings, f"--grid=seed=1..{seeds - 1}")
    repeats = [run["result"] for run in (best, *again)]
    noise = stdev(repeats)
    detail = f"{', '.join(map(number, repeats))}; mean {number(mean(repeats))}"
    yield Figure(f"its noise, over {seeds} seeds", [noise], detail=detail)

    members = max(2, int(SHARE * points))
    for name, samples in (("ASHA", points), ("PBT", members)):
        options = "--grid=seed=0", f"--samples={samples}", f"--scheduler={name.lower()}"
        runs, is_held = sweep(steps, *space, *options), name == "ASHA"
        ended = [run["state"] for run in runs]
        yield Figure(
            f"{name}'s best score, short of the full search's by",
            [(best["result"] - runs[0]["result"]) / noise],
            "x the noise",
            at_most=1 if is_held else None,
            detail=f"{number(runs[0]['result'])} with {describe(runs[0])}",
        )
        yield Figure(
            f"{name}'s steps",
            [steps_of(runs) / steps_of(full)],
            "x the full search's",
            at_most=SHARE if is_held else None,
            detail=", ".join(f"{ended.count(state)} {state}" for state in dict.fromkeys(ended)),
        )


def sweep(steps: int, *options: str) -> list[dict]:
    """The rows of a sweep's table, the best first. A run may diverge, and then has no score."""
    roving = sys.executable, "-m", "roving"
    train = [*roving, "train", "ppo", ENV, f"--steps={steps}", "--workers=1", "--seed={seed}"]
    train += [f"--set={text}" for text in (*FIXED, *(f"{key}={{{key}}}" for key in SPACE))]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        done = subprocess.run(
            [*roving, "sweep", "--json", "--metric=return_mean", *options, "--", *train],
            cwd=folder,
            env=os.environ | {"ROVING_HOME": home},
            stdout=subprocess.PIPE,
        )
    runs = json.loads(done.stdout)["runs"]
    assert runs[0]["state"] == "finished", runs[0]
    return runs


def steps_of(runs: list[dict]) -> int:
    return sum(max(0, run["metrics"].get("steps", 0) - run["first_steps"]) for run in runs)


def describe(run: dict) -> str:
    return ", ".join(f"{key} {float(run['parameters'][key]):.3g}" for key in SPACE)
