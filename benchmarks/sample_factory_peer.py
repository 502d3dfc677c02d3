"""Sample Factory's asynchronous learner, set up like `impala`. Prints steps a second.

It needs NumPy 1 and Gymnasium 0.29, and so a venv of its own. It estimates advantages with GAE,
as it does by default: its V-trace fails in 2.1.1.

python -m benchmarks.sample_factory_peer impala|impala-pong SPLITS|serial batched|single THREADS
"""

import os
import sys
import tempfile

import gymnasium
import torch
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.gradients_probe import HIDDEN, WORKERS, WORKS, Stopwatch

VECTORS = {
    "encoder_mlp_layers": HIDDEN,
    "nonlinearity": "tanh",
    "actor_critic_share_weights": False,
}
PIXELS = {
    "encoder_conv_architecture": "convnet_atari",
    "encoder_conv_mlp_layers": 512,
    "nonlinearity": "relu",
    "normalize_input": False,
    "obs_scale": 255,
}
# Roving's probe has as many steps in an iteration, and so warms up for as long.
ITERATION_STEPS = {"impala": 10_000, "impala-pong": 1024}


def make(work, cfg=None, env_config=None, render_mode=None):
    if work == "impala":
        return gymnasium.make(WORKS[work].task, disable_env_checker=True)
    from ale_py.env import AtariEnv

    game = AtariEnv("pong", frameskip=1, repeat_action_probability=0.25)
    frames = gymnasium.wrappers.FrameStack(gymnasium.wrappers.AtariPreprocessing(game), 4)
    return gymnasium.wrappers.TransformObservation(frames, lambda lazy: lazy[:])


class Timing(AlgoObserver):
    def __init__(self, iteration_steps: int) -> None:
        self.stopwatch, self.iteration_steps = Stopwatch(), iteration_steps
        self.marked, self.rate = 0, None

    def on_training_step(self, runner, iteration: int) -> None:
        steps = runner.env_steps.get(0, 0)
        if self.rate is None and steps - self.marked >= self.iteration_steps:
            self.marked = steps
            if self.stopwatch.mark(steps):
                self.rate, runner.cfg.train_for_env_steps = self.stopwatch.rate, 0


def rate(work: str, setup: str, sampling: str, threads: str) -> float:
    torch.set_num_threads(int(threads))
    os.environ["OMP_NUM_THREADS"] = threads
    settings, is_serial = WORKS[work].settings, setup == "serial"
    workers = 1 if is_serial else WORKERS
    register_env(work, make)
    with tempfile.TemporaryDirectory() as out:
        options = {
            "env": work,
            "train_dir": out,
            "device": "cpu",
            "serial_mode": is_serial,
            "batched_sampling": sampling == "batched",
            "num_workers": workers,
            "num_envs_per_worker": settings["envs_per_worker"] * WORKERS // workers,
            "worker_num_splits": 1 if is_serial else setup,
            "rollout": settings["rollout_steps"],
            "batch_size": settings["batch_steps"],
            "num_batches_per_epoch": 1,
            "num_epochs": 1,
            "use_rnn": False,
            "decorrelate_experience_max_seconds": 0,
            "decorrelate_envs_on_one_worker": False,
            **(VECTORS if work == "impala" else PIXELS),
        }
        words = []
        for key, value in options.items():
            words += [f"--{key}", *map(str, value if isinstance(value, tuple) else [value])]
        _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
        runner.register_observer(timing := Timing(ITERATION_STEPS[work]))
        runner.init()
        runner.run()
    assert timing.rate, "Sample Factory ended before it was timed."
    return timing.rate


if __name__ == "__main__":
    print(rate(*sys.argv[1:]))
