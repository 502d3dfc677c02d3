"""The PPO of RLtools, which is C++ around Gymnasium's environments. Prints steps a second.

It compiles itself at first use, and needs a C++ compiler and BLAS (`libopenblas-dev`). It runs on
one core, and has no way to use a second but BLAS's threads.

python -m benchmarks.rltools_peer TANH|FAST_TANH BLAS_THREADS
"""

import os
import sys

from benchmarks.gradients_probe import HIDDEN, WORKS, Stopwatch


def rate(activation: str, blas_threads: str) -> float:
    os.environ["OPENBLAS_NUM_THREADS"] = blas_threads
    import gymnasium
    import rltools
    from rltools.src.link_blas import link_blas

    if sys.platform == "linux" and not link_blas("roving")[0]:
        sys.exit("Without BLAS, RLtools would be slower than it can be. Install libopenblas-dev.")
    _, task, settings = WORKS["ppo"]
    layers = {"HIDDEN_DIM": HIDDEN[0], "NUM_LAYERS": len(HIDDEN) + 1}
    layers["ACTIVATION_FUNCTION"] = activation
    ppo = rltools.PPO(
        lambda: gymnasium.make(task, disable_env_checker=True),
        interface_name=f"roving_{activation}",
        enable_evaluation=False,
        TOTAL_STEP_LIMIT=10**9,
        N_ENVIRONMENTS=settings["envs"],
        ON_POLICY_RUNNER_STEPS_PER_ENV=settings["batch_steps"] // settings["envs"],
        BATCH_SIZE=settings["minibatch_size"],
        N_EPOCHS=settings["epochs"],
        NORMALIZE_OBSERVATIONS=True,
        ACTION_ENTROPY_COEFFICIENT=0.0,
        OPTIMIZER_ALPHA=3e-4,
        **{f"{part}_{key}": value for part in ("ACTOR", "CRITIC") for key, value in layers.items()},
    )
    state, stopwatch, steps = ppo.State(0), Stopwatch(), 0
    while True:
        state.step()
        if stopwatch.mark(steps := steps + settings["batch_steps"]):
            return stopwatch.rate


if __name__ == "__main__":
    print(rate(*sys.argv[1:]))
