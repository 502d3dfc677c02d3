"""Learn from the same steps on one and on four of JAX's simulated devices, and compare.

It is a program, since JAX fixes its devices when it starts: `python on_devices.py CASE...`.
"""

import os
import sys
from contextlib import ExitStack

import gymnasium
import jax
import numpy as np
from toy_simulator import counter

from roving.rl._collect.rollout import Rollout, RolloutArrays
from roving.rl._configure import configure
from roving.rl._policy.layers import Layers


def grid():
    return gymnasium.wrappers.ReshapeObservation(gymnasium.make("CartPole-v1"), (2, 2))


PPO = {"envs": 6, "batch_steps": 30, "minibatch_size": 15, "epochs": 2}  # Four divides none.
ASYNCHRONOUS = {"envs_per_worker": 4, "rollout_steps": 8, "batch_steps": 32, "iteration_steps": 64}
REPLAY = {"warmup_steps": 16, "minibatch_size": 8, "iteration_steps": 96}
CASES = {
    "ppo": ("ppo", "CartPole-v1", PPO),
    "fused": ("ppo", counter, PPO | {"iteration_steps": 60}),
    "lstm": (
        "ppo",
        "Pendulum-v1",
        PPO | {"envs": 8, "batch_steps": 32, "minibatch_size": 16, "lstm": 4},
    ),
    "cnn": ("ppo", grid, PPO | {"cnn": ("3x1x1", "2x2x1")}),
    "impala": ("impala", "CartPole-v1", ASYNCHRONOUS),
    "appo": ("appo", "CartPole-v1", ASYNCHRONOUS | {"minibatch_size": 16}),
    "dqn": ("dqn", "CartPole-v1", REPLAY),
    "apex": ("apex", "CartPole-v1", REPLAY),
    "sac": ("sac", "Pendulum-v1", REPLAY),
}


class RandomRollouts:
    queue_depth = 0

    def __init__(self, algorithm):
        self.grid = algorithm.rollouts.steps, algorithm.rollouts.envs
        self.architecture, self.rng = algorithm.architecture, np.random.default_rng(0)

    def publish(self, parameters):
        pass

    def take(self):
        (rows, envs), rng, architecture = self.grid, self.rng, self.architecture
        choices = architecture.actions.size
        numbers = rng.standard_normal(self.grid, "f4")
        steps = RolloutArrays(
            rng.standard_normal((rows + 1, envs, architecture.observations.size), "f4"),
            np.eye(choices, dtype="f4")[rng.integers(choices, size=self.grid)],
            np.full(self.grid, -0.7, "f4"),
            numbers,
            rng.random(self.grid) < 0.1,
            np.ones(self.grid, bool),
            np.zeros((1, envs, architecture.state_size), "f4"),
        )
        return Rollout(steps, numbers, 0, [], abs(numbers))


def learn(case, gpus):
    """The parameters before and after, and how the compiler laid out each layer's output."""
    os.environ.update(ROVING_DRIVER_SIZE=f"0 {gpus}", JAX_PLATFORMS="cpu")
    name, env, settings = CASES[case]
    algorithm, layouts = configure(name, env, settings | {"hidden": (8,)}).build(), []

    def watched(*arguments):
        outputs = dense(*arguments)
        jax.debug.inspect_array_sharding(outputs, callback=layouts.append)
        return outputs

    Layers.dense = watched if gpus > 1 else dense
    with ExitStack() as stack:
        if case == "fused":
            stack.enter_context(algorithm.connect(algorithm.start_workers(None), None))
        else:
            algorithm.attach(RandomRollouts(algorithm))
        first = state = algorithm.initial_state()
        for iteration in (1, 2):
            state = algorithm.iterate(state, iteration, []).state
        jax.device_get(algorithm.to_checkpoint(state).tensors)
    return first.train_state.parameters, state.train_state.parameters, layouts


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 5)
    dense = Layers.dense
    for case in sys.argv[1:]:
        first, alone, _ = learn(case, 1)
        _, together, layouts = learn(case, 4)
        assert alone.devices() == {jax.devices()[0]}
        assert together.devices() == set(jax.devices()[:4])
        assert layouts
        assert not any(layout.is_fully_replicated for layout in layouts), layouts
        moved, apart = (abs(np.asarray(alone) - np.asarray(x)).max() for x in (first, together))
        assert apart < moved / 100, (case, moved, apart)
        print(case, "agrees")
