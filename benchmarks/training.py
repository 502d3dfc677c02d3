"""Environment steps a second while training, on two workers.

The targets are held against two processes that only step the environment, on random actions drawn
beforehand. What a MuJoCo step costs depends on the contacts and joint limits in play, so there is
a second ceiling: the same two processes replaying episodes of the run that is being timed.

Roving is timed with a task's preset over one whole evaluation period, after an iteration to warm
up. The time of the evaluation counts against it, and its steps do not count for it.
"""

import importlib.util
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium
import mujoco
import numpy as np

from benchmarks.harness import OURS, Figure, apart, compare
from roving import rl

WORKERS = 2
RANDOM = "bare stepping on random actions"
REPLAY = "bare stepping on the same actions"
BARE_SECONDS = 6.0
HUMANOID_HIDDEN = (256, 256)


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        yield from compare(
            "ars steps a second, HalfCheetah-v5",
            "steps/s",
            contenders("ars", "HalfCheetah-v5", Path(scratch, "ars")),
            at_least={RANDOM: 0.85},
        )
        humanoid = contenders("es", "Humanoid-v5", Path(scratch, "es"))
        if importlib.util.find_spec("evotorch"):
            humanoid["EvoTorch"] = apart("benchmarks.evotorch_peer")
        else:
            print("EvoTorch is not installed, so its figure is left out.", file=sys.stderr)
        yield from compare(
            "es steps a second, Humanoid-v5, 256x256",
            "steps/s",
            humanoid,
            at_least={RANDOM: 0.75, "EvoTorch": 2.3},
            rounds=3,
        )


def contenders(algorithm: str, env_id: str, tapes: Path) -> dict[str, Callable[[], float]]:
    # Runs repeat exactly, so one that is not timed can record the episodes of those that are.
    training_rate(
        algorithm, lambda: Recorder(make(env_id), tapes), lambda: tapes.mkdir(exist_ok=True)
    )
    return {
        RANDOM: apart("benchmarks.training", "bare", env_id),
        OURS: apart("benchmarks.training", algorithm, env_id),
        REPLAY: apart("benchmarks.training", "bare", env_id, tapes),
    }


def training_rate(algorithm: str, env, on_iteration: Callable[[], None] = lambda: None) -> float:
    def a_period_has_passed(row: dict) -> bool:
        on_iteration()
        rows.append(row)
        return len(rows) > 1 and "eval_return_mean" in rows[-2]

    rows: list[dict] = []
    settings = {"hidden": HUMANOID_HIDDEN} if algorithm == "es" else {}
    with tempfile.TemporaryDirectory() as out:
        rl.train(algorithm, env, workers=WORKERS, out=out, callback=a_period_has_passed, **settings)
    first, last = rows[0], rows[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def make(env_id: str) -> gymnasium.Env:
    mujoco.set_mju_user_warning(lambda remark: None)  # or it leaves a MUJOCO_LOG.TXT here
    return gymnasium.make(env_id, disable_env_checker=True)


class Recorder(gymnasium.Wrapper):
    """Saves each episode's seed and actions in `tapes`, once that folder exists."""

    def __init__(self, env: gymnasium.Env, tapes: Path) -> None:
        super().__init__(env)
        self.tapes = tapes

    def reset(self, *, seed=None, options=None):
        self.seed, self.actions = seed, []
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.actions.append(action)
        outcome = _, _, terminated, truncated, _ = super().step(action)
        if (terminated or truncated) and self.tapes.exists():
            np.savez(self.tapes / uuid.uuid4().hex, seed=self.seed, actions=self.actions)
        return outcome


def bare_rate(env_id: str, tapes: str | None = None) -> float:
    context = multiprocessing.get_context("spawn")
    ready, rates = context.Barrier(WORKERS), context.Queue()
    arguments = (env_id, tapes, ready, rates)
    processes = [context.Process(target=only_step, args=arguments) for _ in range(WORKERS)]
    for process in processes:
        process.start()
    total = sum(rates.get(timeout=120) for _ in processes)
    for process in processes:
        process.join()
    return total


def only_step(env_id: str, tapes: str | None, ready, rates) -> None:
    env = make(env_id)
    if tapes:
        episodes = [read_tape(path) for path in Path(tapes).iterdir()]
        random.shuffle(episodes)
    else:
        episodes = [(None, [env.action_space.sample() for _ in range(1000)]) for _ in range(20)]
    ready.wait()
    steps, start = 0, time.perf_counter()
    for seed, actions in itertools.cycle(episodes):
        env.reset(seed=seed)
        for action in actions:
            steps += 1
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                break
        if (seconds := time.perf_counter() - start) >= BARE_SECONDS:
            rates.put(steps / seconds)
            return


def read_tape(path: Path) -> tuple[int, list]:
    with np.load(path) as tape:
        return int(tape["seed"]), list(tape["actions"])


if __name__ == "__main__":
    contender, *arguments = sys.argv[1:]
    print(bare_rate(*arguments) if contender == "bare" else training_rate(contender, *arguments))
