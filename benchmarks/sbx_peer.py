"""The SAC of SBX, with one update for each step. Prints updates a second.

python -m benchmarks.sbx_peer STEPS_BETWEEN_UPDATES

That is 1 by default in SBX. With 64 it makes its updates in one compiled call, as Roving does.
"""

import sys

from benchmarks.gradients_probe import Stopwatch
from benchmarks.sac_probe import HIDDEN, ITERATION_STEPS, MINIBATCH_SIZE, TASK, WARMUP_STEPS


def rate(steps_between_updates: int) -> float:
    import gymnasium
    import sbx
    import torch

    torch.set_num_threads(1)
    model = sbx.SAC(
        "MlpPolicy",
        gymnasium.make(TASK, disable_env_checker=True),
        batch_size=MINIBATCH_SIZE,
        learning_starts=WARMUP_STEPS,
        train_freq=steps_between_updates,
        gradient_steps=steps_between_updates,
        policy_kwargs={"net_arch": list(HIDDEN)},
    )
    stopwatch = Stopwatch()
    while True:
        model.learn(ITERATION_STEPS, reset_num_timesteps=False)
        model.policy.actor_state.step.block_until_ready()
        if stopwatch.mark(model.num_timesteps):
            return stopwatch.rate


if __name__ == "__main__":
    print(rate(int(sys.argv[1])))
