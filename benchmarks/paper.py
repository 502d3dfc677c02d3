"""The steps that `es` takes to reach the scores in the ES paper (arXiv 1703.03864, table 3).

It uses its presets on today's tasks, where the paper had a 64x64 network on the `-v1` ones, so the
comparison is a rough one. A run ends when the unperturbed policy, evaluated after every iteration
on ten new episodes, reaches the score. Steps are training steps.
"""

import math
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Figure, by_seed
from roving import rl

SEEDS = (0, 1, 2)
SCORE_AND_STEPS = {"Swimmer-v5": (128, 1_390_000), "HalfCheetah-v5": (2_386, 2_880_000)}
MOST_STEPS = 6_000_000


def figures() -> Iterator[Figure]:
    for env_id, (score, theirs) in SCORE_AND_STEPS.items():
        ours = [steps_to(score, env_id, seed) for seed in SEEDS]
        yield Figure(
            f"es steps to a return of {score:,}, {env_id}",
            ours,
            "steps",
            detail=f"{by_seed(SEEDS, ours)}; the paper, on -v1: {theirs:,}",
        )


def steps_to(score: float, env_id: str, seed: int) -> float:
    """Infinity if it is not reached in `MOST_STEPS`."""
    with tempfile.TemporaryDirectory() as out:
        *_, last = rl.train(
            "es", env_id, workers=2, seed=seed, until=score, steps=MOST_STEPS, eval_every=1, out=out
        ).metrics
    return last["steps"] if last["eval_return_mean"] >= score else math.inf
