"""Environment steps a second while training, on two workers, against two processes that only step.

What a MuJoCo step costs depends on the contacts and joint limits in play, so those processes replay
episodes of the run that is being timed: through Gymnasium, or by calling `mj_step` and nothing
else, with their resets left out of the time. For `es` they also play random actions.

Roving is timed with a task's preset over whole evaluation periods, after an iteration to warm up.
The time of the evaluations counts against it, and their steps do not count for it.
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
import psutil

import roving
from benchmarks.harness import OURS, Figure, apart, compare
from roving import rl
from roving.rl._envs.mujoco import _stop_profiling

WORKERS = 2
RANDOM = "bare Gymnasium on random actions"
REPLAY = "bare Gymnasium on the same actions"
PHYSICS = "mj_step alone on the same actions"
BARE_SECONDS = 5.0
HUMANOID_HIDDEN = (256, 256)
LEAST_STEPS = {"Humanoid-v5": 50_000, "HalfCheetah-v5": 500_000, "Hopper-v5": 300_000}


def figures() -> Iterator[Figure]:
    for env_id in LEAST_STEPS:
        with tempfile.TemporaryDirectory() as scratch:
            tapes = record("ars", env_id, Path(scratch, "tapes"))
            contenders = {
                PHYSICS: apart("benchmarks.training", "physics", env_id, tapes),
                OURS: apart("benchmarks.training", "ars", env_id),
                REPLAY: apart("benchmarks.training", "gymnasium", env_id, tapes),
            }
            name = f"ars steps a second, {env_id}"
            yield from compare(name, "steps/s", contenders, at_least={PHYSICS: 0.8}, rounds=3)
    yield from es_figures("Humanoid-v5")


def es_figures(env_id: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        tapes = record("es", env_id, Path(scratch, "tapes"))
        contenders = {
            RANDOM: apart("benchmarks.training", "gymnasium", env_id),
            REPLAY: apart("benchmarks.training", "gymnasium", env_id, tapes),
            OURS: apart("benchmarks.training", "es", env_id),
        }
        if importlib.util.find_spec("evotorch"):
            contenders["EvoTorch"] = apart("benchmarks.evotorch_peer")
        else:
            print("EvoTorch is not installed, so its figure is left out.", file=sys.stderr)
        name, targets = (
            f"es steps a second, {env_id}, 256x256",
            {RANDOM: 1, REPLAY: 1, "EvoTorch": 3},
        )
        yield from compare(name, "steps/s", contenders, at_least=targets, rounds=3)
    yield Figure(
        f"es memory of a worker, {env_id}, 256x256", worker_sizes(env_id), "MB", at_most=250
    )


def record(algorithm: str, env_id: str, tapes: Path) -> Path:
    """Runs repeat exactly, so one that is not timed can record the episodes of those that are."""
    training_rate(
        algorithm,
        env_id,
        lambda: Recorder(make(env_id), tapes),
        lambda: tapes.mkdir(exist_ok=True),
    )
    return tapes


def training_rate(
    algorithm: str, env_id: str, env=None, on_iteration: Callable[[], None] = lambda: None
) -> float:
    def enough_periods_have_passed(row: dict) -> bool:
        on_iteration()
        rows.append(row)
        is_whole = len(rows) > 1 and "eval_return_mean" in rows[-2]
        return is_whole and row["steps"] - rows[0]["steps"] >= LEAST_STEPS[env_id]

    rows: list[dict] = []
    train(algorithm, env or env_id, enough_periods_have_passed)
    first, last = rows[0], rows[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def train(algorithm: str, env, callback: Callable[[dict], bool]) -> None:
    settings = {"hidden": HUMANOID_HIDDEN} if algorithm == "es" else {}
    with tempfile.TemporaryDirectory() as out:
        rl.train(algorithm, env, workers=WORKERS, out=out, callback=callback, **settings)


def worker_sizes(env_id: str) -> list[float]:
    """All that is resident after each of a few iterations, shared libraries and noise included."""

    def measure(row: dict) -> bool:
        workers = [psutil.Process(child.pid) for child in roving.active_children()]
        sizes.append(max(worker.memory_info().rss for worker in workers) / 1e6)
        return len(sizes) == 3

    sizes: list[float] = []
    train("es", env_id, measure)
    return sizes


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


def bare_rate(kind: str, env_id: str, tapes: str | None = None) -> float:
    context = multiprocessing.get_context("spawn")
    ready, rates = context.Barrier(WORKERS), context.Queue()
    arguments = (kind, env_id, tapes, ready, rates)
    processes = [context.Process(target=only_step, args=arguments) for _ in range(WORKERS)]
    for process in processes:
        process.start()
    total = sum(rates.get(timeout=120) for _ in processes)
    for process in processes:
        process.join()
    return total


def only_step(kind: str, env_id: str, tapes: str | None, ready, rates) -> None:
    env = make(env_id)
    if tapes:
        episodes = [read_tape(path) for path in Path(tapes).iterdir()]
        random.shuffle(episodes)
    else:
        episodes = [(None, [env.action_space.sample() for _ in range(1000)]) for _ in range(20)]
    play = through_mujoco if kind == "physics" else through_gymnasium
    ready.wait()
    steps = seconds = 0
    for seed, actions in itertools.cycle(episodes):
        played, took = play(env, seed, actions)
        steps, seconds = steps + played, seconds + took
        if seconds >= BARE_SECONDS:
            rates.put(steps / seconds)
            return


def through_gymnasium(env: gymnasium.Env, seed: int | None, actions: list) -> tuple[int, float]:
    steps, start = 0, time.perf_counter()
    env.reset(seed=seed)
    for action in actions:
        steps += 1
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            break
    return steps, time.perf_counter() - start


def through_mujoco(env: gymnasium.Env, seed: int, actions: list) -> tuple[int, float]:
    env.reset(seed=seed)
    model, data, frames = env.unwrapped.model, env.unwrapped.data, env.unwrapped.frame_skip
    _stop_profiling(mujoco)  # As Roving does, so that this is a ceiling.
    ctrl, step = data.ctrl.data, mujoco.mj_step
    rows = [row.data for row in np.array(actions, np.float64)]
    start = time.perf_counter()
    for row in rows:
        ctrl[:] = row
        step(model, data, frames)
    return len(rows), time.perf_counter() - start


def read_tape(path: Path) -> tuple[int, list]:
    with np.load(path) as tape:
        return int(tape["seed"]), list(tape["actions"])


if __name__ == "__main__":
    print((bare_rate if sys.argv[1] in ("physics", "gymnasium") else training_rate)(*sys.argv[1:]))
