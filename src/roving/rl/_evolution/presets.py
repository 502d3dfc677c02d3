"""A preset for each algorithm on each well-known task."""

from typing import Any

from roving.rl._settings import Preset


def _ars(
    steps: float, step_size: float, noise_std: float, directions: int, best: int, **more: Any
) -> Preset:
    core = {"step_size": step_size, "noise_std": noise_std, "directions": directions}
    return Preset(int(steps), {**core, "best_directions": best, **more})


def _es(steps: float, step_size: float, noise_std: float, directions: int, **more: Any) -> Preset:
    core = {"step_size": step_size, "noise_std": noise_std, "directions": directions}
    return Preset(int(steps), {**core, **more})


def _pgpe(steps: float, step_size: float, directions: int, **more: Any) -> Preset:
    return Preset(int(steps), {"step_size": step_size, "directions": directions, **more})


# Task names have no version: a preset is a fair start for a neighbouring one.
PRESETS: dict[str, dict[str, Preset]] = {
    "ars": {
        "Acrobot": _ars(5e5, 0.02, 0.05, 8, 4),
        "CartPole": _ars(3e5, 0.02, 0.03, 8, 4, eval_every=5),
        "MountainCar": _ars(5e5, 0.5, 0.5, 16, 16, bias=True),
        "MountainCarContinuous": _ars(1e6, 0.2, 1.0, 16, 4, eval_every=5),
        "Pendulum": _ars(3e6, 0.5, 0.3, 16, 16, hidden=(16,), bias=True),
        "Ant": _ars(75e6, 0.015, 0.025, 60, 20, survival_bonus=1),
        "HalfCheetah": _ars(6e6, 0.02, 0.03, 16, 4, eval_every=20),
        "Hopper": _ars(5e6, 0.01, 0.025, 8, 4, survival_bonus=1),
        "Humanoid": _ars(250e6, 0.02, 0.0075, 230, 230, survival_bonus=5),
        "HumanoidStandup": _ars(20e6, 0.01, 0.0075, 16, 8),
        "InvertedDoublePendulum": _ars(2e6, 0.01, 0.02, 16, 8),
        "InvertedPendulum": _ars(3e5, 0.3, 0.5, 8, 4, normalize=False),
        "Pusher": _ars(5e6, 0.01, 0.02, 16, 8, bias=True),
        "Reacher": _ars(3e6, 0.005, 0.01, 32, 16, bias=True),
        "Swimmer": _ars(1e6, 0.1, 0.2, 4, 4, normalize=False),
        "Walker2d": _ars(75e6, 0.03, 0.025, 40, 30, survival_bonus=1),
    },
    "es": {
        "Acrobot": _es(1e6, 0.03, 0.1, 16, hidden=(16,)),
        "CartPole": _es(3e5, 0.03, 0.1, 16, hidden=(16,)),
        "MountainCar": _es(1e6, 0.05, 0.3, 16, hidden=(16,)),
        "MountainCarContinuous": _es(2e6, 0.1, 0.5, 16, hidden=(16,)),
        "Pendulum": _es(
            3e6, 5, 0.3, 16, hidden=(16,), optimizer="sgd", momentum=0.5, weight_decay=0
        ),
        "Ant": _es(75e6, 0.01, 0.02, 64, survival_bonus=1),
        "HalfCheetah": _es(10e6, 0.01, 0.05, 16, hidden=(32,)),
        "Hopper": _es(10e6, 0.02, 0.05, 16, hidden=(32,), survival_bonus=1, eval_every=10),
        "Humanoid": _es(500e6, 0.01, 0.02, 256, hidden=(256, 256)),
        "HumanoidStandup": _es(20e6, 0.01, 0.02, 16),
        "InvertedDoublePendulum": _es(3e6, 0.02, 0.02, 16, hidden=(16,), weight_decay=0),
        "InvertedPendulum": _es(5e5, 0.03, 0.1, 16, hidden=(16,)),
        "Pusher": _es(5e6, 0.005, 0.02, 32, hidden=(32,)),
        "Reacher": _es(5e6, 0.005, 0.02, 64, hidden=(32,)),
        "Swimmer": _es(2e6, 0.1, 0.2, 8, hidden=(), bias=False, normalize=False),
        "Walker2d": _es(50e6, 0.02, 0.05, 32, hidden=(32,), survival_bonus=1),
    },
    "pgpe": {
        "Acrobot": _pgpe(5e5, 0.075, 16),
        "CartPole": _pgpe(3e5, 0.075, 16),
        "MountainCar": _pgpe(1e6, 0.15, 16),
        "MountainCarContinuous": _pgpe(1e6, 0.15, 16),
        "Pendulum": _pgpe(3e6, 0.5, 16, hidden=(16,), noise_std=0.3),
        "Ant": _pgpe(75e6, 0.0075, 50, survival_bonus=1, observation_min_std=0.1),
        "HalfCheetah": _pgpe(6e6, 0.03, 8, noise_std=0.05, eval_every=20),
        "Hopper": _pgpe(10e6, 0.0075, 16, survival_bonus=1, eval_every=10),
        "Humanoid": _pgpe(
            60e6,
            0.02,
            64,
            max_speed=0.027,
            noise_std=0.005,
            min_steps=40_000,
            normalize_episodes=200,
            observation_min_std=0.1,
            survival_bonus=5,
            eval_every=10,
        ),
        "HumanoidStandup": _pgpe(20e6, 0.0075, 16, observation_min_std=0.1),
        "InvertedDoublePendulum": _pgpe(3e6, 0.0075, 32),
        "InvertedPendulum": _pgpe(5e5, 0.15, 16, normalize=False),
        "Pusher": _pgpe(5e6, 0.015, 32),
        "Reacher": _pgpe(3e6, 0.003, 32),
        "Swimmer": _pgpe(2e6, 0.15, 8, bias=False, normalize=False),
        "Walker2d": _pgpe(50e6, 0.0075, 50, survival_bonus=1),
    },
}
