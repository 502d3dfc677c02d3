"""Agents' steps learnt from in a second by `ppo` and by RLlib's PPO, on two tasks of mpe2.

They are set up as in particles.py, and each has two workers. As in gradients.py, nobody evaluates,
and the clock starts after two iterations, which start up and compile. RLlib steps mpe2's own
environments. By default `ppo` steps its batched form of them, so it is also timed without that.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from unittest.mock import patch

from benchmarks.gradients import JAX_CACHE
from benchmarks.gradients_probe import WORKERS, Stopwatch
from benchmarks.harness import OURS, Figure, apart, in_turn, medians
from benchmarks.particles_tasks import PEER, POLICIES

BATCHED, ONE_BY_ONE = "in Roving's batched form", "in mpe2's own environments (`tuned=false`)"
TARGETS = {BATCHED: 5, ONE_BY_ONE: None}


def figures() -> Iterator[Figure]:
    # Compiling is not timed, so later rounds need not wait for it.
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, {JAX_CACHE: cache}):
        for task in POLICIES:
            probes = {form: apart(__name__, task, form) for form in TARGETS}
            rates = in_turn({**probes, PEER: apart("benchmarks.rllib_particles_peer", task)}, 3)
            for form, target in TARGETS.items():
                yield Figure(
                    f"ppo steps a second, {task} {form}",
                    [ours / theirs for ours, theirs in zip(rates[form], rates[PEER], strict=True)],
                    f"x the speed of {PEER}",
                    at_least=target,
                    detail=medians({OURS: rates[form], PEER: rates[PEER]}, "steps/s"),
                )


def rate(task: str, form: str) -> float:
    from roving import rl

    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        rl.train(
            "ppo",
            f"pettingzoo:mpe/{task}-v4",
            workers=WORKERS,
            seconds=600,  # in place of the preset's steps, which might run out first
            out=out,
            callback=lambda row: stopwatch.mark(row["steps"]),
            tuned=form == BATCHED,
            eval_every=None,
            eval_episodes=1,
            report_episodes=1,
        )
    return stopwatch.rate


if __name__ == "__main__":
    print(rate(*sys.argv[1:]))
