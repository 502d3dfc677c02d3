"""The PPO of Stable-Baselines3, or of SBX, which has the same interface. Prints steps a second.

python -m benchmarks.sb3_peer stable_baselines3|sbx DummyVecEnv|SubprocVecEnv TORCH_THREADS
"""

import importlib
import sys

from benchmarks.gradients_probe import HIDDEN, WORKS, Stopwatch


def rate(library: str, vector_class: str, torch_threads: int) -> float:
    import torch
    from stable_baselines3.common import env_util, vec_env

    torch.set_num_threads(torch_threads)
    _, task, settings = WORKS["ppo"]
    envs = env_util.make_vec_env(
        task,
        settings["envs"],
        env_kwargs={"disable_env_checker": True},
        vec_env_cls=getattr(vec_env, vector_class),
    )
    try:
        model = importlib.import_module(library).PPO(
            "MlpPolicy",
            vec_env.VecNormalize(envs),
            n_steps=settings["batch_steps"] // settings["envs"],
            batch_size=settings["minibatch_size"],
            n_epochs=settings["epochs"],
            policy_kwargs={"net_arch": list(HIDDEN)},
            device="cpu",
        )
        stopwatch = Stopwatch()
        while True:
            model.learn(settings["batch_steps"], reset_num_timesteps=False)
            if stopwatch.mark(model.num_timesteps):
                return stopwatch.rate
    finally:
        envs.close()


if __name__ == "__main__":
    print(rate(sys.argv[1], sys.argv[2], int(sys.argv[3])))
