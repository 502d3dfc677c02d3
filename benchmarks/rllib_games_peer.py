"""RLlib's PPO on a task of mpe2. Prints its steps a second and each policy's return, as JSON.

    python -m benchmarks.rllib_games_peer TASK SEED AGENT_STEPS

It has RLlib's own defaults, but for the settings that its examples for PettingZoo change. Its
value loss is not clipped, since the default bound of 10 is less than these tasks' returns.
"""

import json
import sys
import time
from functools import partial

from benchmarks import games_mpe
from benchmarks.gradients_probe import WORKERS
from benchmarks.rllib_peer import start_ray


def build(task: str, seed: int):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune.registry import register_env

    register_env(task, lambda config: ParallelPettingZooEnv(games_mpe.make(task)))
    return (
        PPOConfig()
        .environment(task, disable_env_checking=True)
        .env_runners(num_env_runners=WORKERS)
        .multi_agent(
            policies=set(games_mpe.POLICIES[task].values()),
            policy_mapping_fn=lambda agent, *_, **__: games_mpe.policy_of(task, agent),
        )
        .training(vf_loss_coeff=0.005, vf_clip_param=float("inf"))
        .debugging(seed=seed)
        .build_algo()
    )


def best_action(module, observation) -> int:
    import torch

    with torch.no_grad():
        outputs = module.forward_inference({"obs": torch.as_tensor(observation)[None]})
    return int(outputs["action_dist_inputs"].argmax())


def measure(task: str, seed: int, steps: int) -> dict:
    # Every agent acts in every step of these tasks.
    agents, trainer = len(games_mpe.make(task).possible_agents), build(task, seed)
    try:
        began, done = time.monotonic(), 0
        while done < steps:
            done = agents * trainer.train()["env_runners"]["num_env_steps_sampled_lifetime"]
        rate = done / (time.monotonic() - began)
        returns = {
            name: games_mpe.mean_return(task, name, partial(best_action, trainer.get_module(name)))
            for name in games_mpe.POLICIES[task].values()
        }
        return {"rate": float(rate), "returns": returns}
    finally:
        trainer.stop()


if __name__ == "__main__":
    start_ray()
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
