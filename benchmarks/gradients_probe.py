"""Roving's gradient learners, and what their peers' probes share. Prints steps a second."""

import sys
import tempfile
import time

WORKERS = 2
HIDDEN = (64, 64)
TASKS = {"ppo": "HalfCheetah-v5", "appo": "CartPole-v1", "impala": "CartPole-v1"}
_ACTORS = {"envs_per_worker": 16, "rollout_steps": 32, "batch_steps": 512}
SETTINGS = {
    "ppo": {"envs": 8, "batch_steps": 2048, "minibatch_size": 64, "epochs": 10},
    "appo": {**_ACTORS, "minibatch_size": 256, "epochs": 2},
    "impala": _ACTORS,
}
WARM_UP_ITERATIONS = 2
LEAST_SECONDS = 4.0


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


def rate(algorithm: str) -> float:
    from roving import rl

    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        rl.train(
            algorithm,
            TASKS[algorithm],
            workers=WORKERS,
            seconds=600,  # in place of the preset's steps, which might run out first
            out=out,
            callback=lambda row: stopwatch.mark(row["steps"]),
            eval_every=None,
            hidden=HIDDEN,
            **SETTINGS[algorithm],
        )
    return stopwatch.rate


if __name__ == "__main__":
    print(rate(sys.argv[1]))
