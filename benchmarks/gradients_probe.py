"""Roving's gradient learners, and what their peers' probes share. Prints steps a second."""

import sys
import tempfile
import time
from typing import Any, NamedTuple


class Work(NamedTuple):
    algorithm: str
    task: str
    settings: dict[str, Any]


WORKERS = 2
HIDDEN = (64, 64)
_ACTORS = {"envs_per_worker": 16, "rollout_steps": 32, "batch_steps": 512}
_WIDE = {"envs": 256, "batch_steps": 8192, "minibatch_size": 2048, "epochs": 1}
WORKS = {
    "ppo": Work(
        "ppo",
        "HalfCheetah-v5",
        {"preset": False, "envs": 8, "batch_steps": 2048, "minibatch_size": 64, "epochs": 10},
    ),
    "ppo-gymnax": Work("ppo", "gymnax:CartPole-v1", _WIDE),
    "ppo-cartpole": Work("ppo", "CartPole-v1", _WIDE),
    "appo": Work("appo", "CartPole-v1", {**_ACTORS, "minibatch_size": 256, "epochs": 2}),
    "impala": Work(
        "impala", "CartPole-v1", {**_ACTORS, "envs_per_worker": 32, "rollout_steps": 16}
    ),
    "impala-pong": Work(
        "impala",
        "ALE/Pong-v5",
        {**_ACTORS, "envs_per_worker": 8, "hidden": (512,), "iteration_steps": 1024},
    ),
}
WARM_UP_ITERATIONS = 2
LEAST_SECONDS = 3.0


class Stopwatch:
    """Times whole iterations, from the end of those that start up and compile."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def mark(self, steps: int) -> bool:
        """Note the steps learnt from so far, as an iteration ends. True once there are enough."""
        self.marks.append((time.perf_counter(), steps))
        timed = self.marks[WARM_UP_ITERATIONS - 1 :]
        return len(timed) > 2 and timed[-1][0] - timed[0][0] >= LEAST_SECONDS

    @property
    def rate(self) -> float:
        (start, before), (end, after) = self.marks[WARM_UP_ITERATIONS - 1], self.marks[-1]
        return (after - before) / (end - start)


def rate(work: str) -> float:
    from roving import rl

    (algorithm, task, settings), stopwatch = WORKS[work], Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        rl.train(
            algorithm,
            task,
            workers=None if task.startswith("gymnax:") else WORKERS,
            seconds=600,  # in place of the preset's steps, which might run out first
            out=out,
            callback=lambda row: stopwatch.mark(row["steps"]),
            eval_every=None,
            eval_episodes=1,
            report_episodes=1,
            **{"hidden": HIDDEN, **settings},
        )
    return stopwatch.rate


if __name__ == "__main__":
    print(rate(sys.argv[1]))
