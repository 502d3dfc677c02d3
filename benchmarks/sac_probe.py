"""Roving's SAC, and what its peer's probe shares. Prints updates a second."""

import tempfile

from benchmarks.gradients_probe import WORKERS, Stopwatch

TASK = "HalfCheetah-v5"
HIDDEN = (256, 256)
MINIBATCH_SIZE = 256
WARMUP_STEPS = 128
ITERATION_STEPS = 192


def rate() -> float:
    from roving import rl

    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        rl.train(
            "sac",
            TASK,
            workers=WORKERS,
            seconds=600,
            out=out,
            callback=lambda row: stopwatch.mark(row["updates"]),
            eval_every=None,
            eval_episodes=1,
            report_episodes=1,
            preset=False,
            normalize=False,
            hidden=HIDDEN,
            minibatch_size=MINIBATCH_SIZE,
            warmup_steps=WARMUP_STEPS,
            iteration_steps=ITERATION_STEPS,
        )
    return stopwatch.rate


if __name__ == "__main__":
    print(rate())
