"""Steps learnt from in a second by the gradient learners, against other libraries' on two cores.

Everyone has the same environments, batch, minibatch and epochs, separate 64x64 networks for the
policy and the value, and normalised observations. Nobody evaluates. A step counts once, however
often it is gone over, and the clock starts after two iterations, which start up and compile.

RLlib's APPO is set up like `appo` for one figure, and like `impala`, with one gradient step
for a batch, for the other. It keeps a target network, which Roving does not. Its batches
run about 2% over 512 steps and count as 512, and the rows that it adds at the ends of episodes make
a fifth minibatch where `appo` has four.

Each peer runs in the first of its `SETUPS`: Stable-Baselines3 and SBX with DummyVecEnv and one
PyTorch thread, RLlib's PPO with no env runner, and its APPO with two and the learner in the driver.
With BENCHMARKS_TRY_SETUPS=1, each set-up is timed once first, and the fastest is used.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator

from benchmarks.gradients_probe import TASKS
from benchmarks.harness import OURS, Figure, apart, compare, number

SB3, SBX, RLLIB_PPO, RLLIB_APPO = "Stable-Baselines3", "SBX", "RLlib's PPO", "RLlib's APPO"
TARGETS = {
    "ppo": {SB3: 6, SBX: 3, RLLIB_PPO: 8},
    "appo": {RLLIB_APPO: 15},
    "impala": {RLLIB_APPO: 15},
}
LIBRARIES = {SB3: "stable_baselines3", SBX: "sbx", RLLIB_PPO: "ray", RLLIB_APPO: "ray"}
SETUPS = {
    # The vector environment, and PyTorch's threads.
    SB3: [("DummyVecEnv", 1), ("DummyVecEnv", 2), ("SubprocVecEnv", 1)],
    SBX: [("DummyVecEnv", 1), ("SubprocVecEnv", 1)],
    # Env runners, and learners outside the driver.
    RLLIB_PPO: [(0, 0), (1, 0), (2, 0)],
    RLLIB_APPO: [(2, 0), (2, 1), (1, 1), (1, 0), (0, 0)],
}


def figures() -> Iterator[Figure]:
    for algorithm, targets in TARGETS.items():
        contenders = {OURS: apart("benchmarks.gradients_probe", algorithm)}
        for peer in targets:
            if importlib.util.find_spec(LIBRARIES[peer]):
                contenders[peer] = probe(peer, algorithm, choose_setup(peer, algorithm))
            else:
                print(f"{peer} is not installed, so its figure is left out.", file=sys.stderr)
        name = f"{algorithm} steps learnt from a second, {TASKS[algorithm]}"
        yield from compare(name, "steps/s", contenders, at_least=targets, rounds=3)


def probe(peer: str, algorithm: str, setup: tuple) -> Callable[[], float]:
    if LIBRARIES[peer] == "ray":
        return apart("benchmarks.rllib_peer", algorithm, *setup)
    return apart("benchmarks.sb3_peer", LIBRARIES[peer], *setup)


def choose_setup(peer: str, algorithm: str) -> tuple:
    def rate(setup: tuple) -> float:
        measured = probe(peer, algorithm, setup)()
        print(f"{peer} against {algorithm}, {setup}: {number(measured)} steps/s", file=sys.stderr)
        return measured

    setups = SETUPS[peer]
    return max(setups, key=rate) if os.environ.get("BENCHMARKS_TRY_SETUPS") else setups[0]
