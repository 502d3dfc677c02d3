"""Steps learnt from in a second by the gradient learners, against other libraries' on two cores.

Everyone has the same environments, batch, minibatch and epochs, separate 64x64 networks for the
policy and the value, and normalised observations. On Pong, the two share the usual convolutions.
Nobody evaluates. A step counts once, however often it is gone over, and the clock starts after two
iterations, which start up and compile. HalfCheetah has Roving's defaults, and not its preset.

The one-function PPO is jax_peer.py, and always steps gymnax's CartPole. It normalises nothing.
Against it there are 256 environments of 32 steps, minibatches of 2,048 and one epoch.
RLtools needs a C++ compiler and `libopenblas-dev`.

RLlib's APPO is set up like `appo` for one figure, and like `impala`, with one gradient step
for a batch, for the other. It keeps a target network, which Roving does not. Its batches
run about 2% over 512 steps and count as 512, and the rows that it adds at the ends of episodes make
a fifth minibatch where `appo` has four.

`impala` on CartPole has two workers of 32 environments, and batches of 512 steps. Sample Factory
steps Gymnasium's single environments, and Roving its own batched form of them.

Each peer runs in the first of its `setups`: RLtools with its approximate tanh, Sample Factory with
batched sampling and one PyTorch thread, Stable-Baselines3 and SBX with DummyVecEnv and one such
thread, RLlib's PPO with no env runner, and its APPO with two and the learner in the driver.
With BENCHMARKS_TRY_SETUPS=1, each set-up is timed once first, and the fastest is used.
BENCHMARKS_WORKS="ppo impala" chooses among the `TARGETS`.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.gradients_probe import WORKS
from benchmarks.harness import OURS, Figure, apart, compare, number, python_of

JAX_CACHE = "JAX_COMPILATION_CACHE_DIR"


class Peer(NamedTuple):
    name: str
    package: str
    module: str
    setups: tuple[tuple, ...] = ((),)
    """Its probe's arguments. "{}" stands for the work."""
    venv: str | None = None


ONE_FUNCTION = Peer(
    "one-function PPO", "gymnax", "jax_peer", (("everything",), ("products",)), "simulators"
)
# The activation, and BLAS's threads.
RLTOOLS = Peer(
    "RLtools", "rltools", "rltools_peer", (("FAST_TANH", 1), ("TANH", 1), ("FAST_TANH", 2))
)
# The halves that a worker's environments take turns in, or everything in one process; whether they
# are sampled as a batch; and PyTorch's threads.
SAMPLE_FACTORY = Peer(
    "Sample Factory",
    "sample_factory",
    "sample_factory_peer",
    (
        ("{}", 1, "batched", 1),
        ("{}", 1, "batched", 2),
        ("{}", 2, "batched", 1),
        ("{}", 1, "single", 1),
        ("{}", "serial", "batched", 1),
    ),
    "sample-factory",
)
# The vector environment, and PyTorch's threads.
_VECTORS = ("DummyVecEnv", 1), ("SubprocVecEnv", 1), ("DummyVecEnv", 2)
SB3 = Peer(
    "Stable-Baselines3",
    "stable_baselines3",
    "sb3_peer",
    tuple(("stable_baselines3", *each) for each in _VECTORS),
)
SBX = Peer("SBX", "sbx", "sb3_peer", tuple(("sbx", *each) for each in _VECTORS[:2]))
# Env runners, and learners outside the driver.
RLLIB_PPO = Peer("RLlib's PPO", "ray", "rllib_peer", (("{}", 0, 0), ("{}", 1, 0), ("{}", 2, 0)))
RLLIB_APPO = Peer(
    "RLlib's APPO",
    "ray",
    "rllib_peer",
    (("{}", 2, 0), ("{}", 2, 1), ("{}", 1, 1), ("{}", 1, 0), ("{}", 0, 0)),
)
# The steps between its calls to update: its own default, and Roving's, which is faster.
SBX_SAC = Peer("SBX at its defaults", "sbx", "sbx_peer", ((1,),))
SBX_SAC_AS_OURS = Peer("SBX, 64 updates a call", "sbx", "sbx_peer", ((64,),))
TARGETS = {
    "ppo-gymnax": {ONE_FUNCTION: 0.9},
    "ppo-cartpole": {ONE_FUNCTION: 0.5},
    "ppo": {RLTOOLS: 1.7, SBX: 3, SB3: 6, RLLIB_PPO: 8},
    "appo": {RLLIB_APPO: 15},
    "impala": {SAMPLE_FACTORY: 20, RLLIB_APPO: 15},
    "impala-pong": {SAMPLE_FACTORY: 1},
    "sac": {SBX_SAC_AS_OURS: 1.5, SBX_SAC: 1.5},
}
# These are nearly all XLA's threads, whose speed differs by half from one process to the next.
UNSTEADY = {"ppo-gymnax", "ppo-cartpole", "sac"}


def figures() -> Iterator[Figure]:
    # Compiling is not timed, so later rounds need not wait for it.
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, {JAX_CACHE: cache}):
        for work in os.environ.get("BENCHMARKS_WORKS", "").split() or TARGETS:
            yield from figures_of(work)


def figures_of(work: str) -> Iterator[Figure]:
    if peers := list(filter(is_installed, TARGETS[work])):
        name, unit, ours = our_probe(work)
        contenders = {OURS: ours}
        contenders |= {peer.name: probe(peer, work, choose_setup(peer, work)) for peer in peers}
        targets = {peer.name: target for peer, target in TARGETS[work].items()}
        rounds = 9 if work in UNSTEADY else 3
        yield from compare(name, unit, contenders, at_least=targets, rounds=rounds)


def our_probe(work: str) -> tuple[str, str, Callable[[], float]]:
    """The name of a figure, its unit, and Roving's measurement."""
    if work == "sac":
        return "sac updates a second, HalfCheetah-v5", "updates/s", apart("benchmarks.sac_probe")
    algorithm, task, _ = WORKS[work]
    python = python_of("simulators" if task.startswith("gymnax:") else None)
    ours = apart("benchmarks.gradients_probe", work, python=python)
    return f"{algorithm} steps learnt from a second, {task}", "steps/s", ours


def is_installed(peer: Peer) -> bool:
    python = python_of(peer.venv)
    code = f"import importlib.util as u; exit(not u.find_spec({peer.package!r}))"
    found = os.path.exists(python) and subprocess.run([python, "-c", code]).returncode == 0
    if not found:
        print(f"{python} lacks {peer.package}, so its figure is left out.", file=sys.stderr)
    return found


def probe(peer: Peer, work: str, setup: tuple) -> Callable[[], float]:
    arguments = (str(each).format(work) for each in setup)
    return apart(f"benchmarks.{peer.module}", *arguments, python=python_of(peer.venv))


def choose_setup(peer: Peer, work: str) -> tuple:
    def rate(setup: tuple) -> float:
        measured = probe(peer, work, setup)()
        print(f"{peer.name} on {work}, {setup}: {number(measured)} steps/s", file=sys.stderr)
        return measured

    tries = os.environ.get("BENCHMARKS_TRY_SETUPS") and len(peer.setups) > 1
    return max(peer.setups, key=rate) if tries else peer.setups[0]
