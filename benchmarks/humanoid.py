"""How soon `roving train ppo Humanoid-v5 --until 5000` ends, from the command to its exit.

A run ends on an evaluation that may have been lucky, so its best policy then plays new episodes.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import curves
from benchmarks.harness import Figure, by_seed

ROVING = sys.executable, "-m", "roving"
SEEDS = (0, 1, 2)
AIM, MOST_MINUTES, EPISODES = 5000, 60, 100


def figures() -> Iterator[Figure]:
    folder = curves.emptied("humanoid")
    minutes, steps, returns = zip(*(walk(folder / f"seed{n}", n) for n in SEEDS), strict=True)
    curves.draw("humanoid", "--x=seconds")
    name = f"ppo on Humanoid-v5, until an evaluation reaches {AIM:,}"
    yield Figure(name, minutes, "minutes", at_most=MOST_MINUTES, detail=by_seed(SEEDS, minutes))
    yield Figure("its steps until then", steps, "steps", detail=by_seed(SEEDS, steps))
    yield Figure(
        f"its return over {EPISODES} new episodes", returns, detail=by_seed(SEEDS, returns)
    )


def walk(run: Path, seed: int) -> tuple[float, int, float]:
    options = f"--until={AIM}", f"--seed={seed}", f"--out={run}", "--workers=2"
    began = time.perf_counter()
    trained = roving("train", "ppo", "Humanoid-v5", *options, f"--seconds={120 * MOST_MINUTES}")
    minutes = (time.perf_counter() - began) / 60
    played = roving("eval", str(run), f"--episodes={EPISODES}")
    return minutes, trained["steps"], played["return_mean"]


def roving(*words: str) -> dict:
    return json.loads(subprocess.check_output([*ROVING, *words, "--json"]))
