"""PPO from Stable-Baselines3, as one run of a sweep over seeds.

    roving sweep --on slurm --grid seed=0..11 --cpu 2 --gpu 1 --time 2h --requeue 5 \\
        --metric return_mean -- python train.py --seed {seed}

Near its time limit it saves and ends, and its next start goes on from there.
"""

import argparse
import os
from statistics import fmean

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import roving

STEPS_BETWEEN_SAVES = 20_480


def save(model: PPO) -> None:
    """Whole or not at all, since a preempted job may be killed at any moment."""
    partial = roving.run_dir() / "partial.zip"
    model.save(partial)
    os.replace(partial, roving.run_dir() / "model.zip")


class Report(BaseCallback):
    def _on_rollout_end(self) -> None:
        if returns := [episode["r"] for episode in self.model.ep_info_buffer]:
            roving.log(steps=self.num_timesteps, return_mean=fmean(returns))
        if self.num_timesteps % STEPS_BETWEEN_SAVES < self.model.n_steps * self.model.n_envs:
            save(self.model)

    def _on_step(self) -> bool:
        return not roving.should_stop()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train PPO, or go on training it.")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()

    envs = make_vec_env(options.env, n_envs=4, seed=options.seed)
    if (saved := roving.run_dir() / "model.zip").exists():
        model = PPO.load(saved, envs)
        print(f"Resuming from step {model.num_timesteps}.")
    else:
        model = PPO("MlpPolicy", envs, n_steps=256, seed=options.seed)
    print(f"CPUs: {roving.cpu_count()}. GPUs: {os.environ.get('CUDA_VISIBLE_DEVICES', 'none')}.")
    model.learn(options.steps - model.num_timesteps, Report(), reset_num_timesteps=False)
    save(model)


if __name__ == "__main__":
    main()
