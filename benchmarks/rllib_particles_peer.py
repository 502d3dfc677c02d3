"""RLlib's PPO on a task of mpe2, set up like `ppo`. Prints its speed, or each policy's return.

    python -m benchmarks.rllib_particles_peer TASK
    python -m benchmarks.rllib_particles_peer TASK SEED STEPS

It takes from the preset of `ppo` its environments, networks, batch, minibatch, epochs, learning
rate and its schedule, discount, GAE, clip and entropy bonus, and it has no KL term either. It
normalises neither observations nor rewards, so its value loss and its gradient are not clipped: the
usual bounds are small beside these returns. Each minibatch holds as many steps of every policy, so
it goes over the prey's three times as often as the hunters', as `ppo` does with `equal_updates`.

Most of its time goes into sampling, so it is timed with an env runner for each core. For the
returns the driver samples the same batches by itself, which takes less work in all.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.gradients_probe import WORKERS, Stopwatch
from benchmarks.particles_tasks import POLICIES, make, mean_return, policy_of
from benchmarks.rllib_peer import start_ray
from roving.rl._algorithms.ppo import PRESETS, PpoSettings


def build(task: str, runners: int, seed: int = 0):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune.registry import register_env

    ours = PpoSettings(**PRESETS[task].settings)
    network = DefaultModelConfig(
        fcnet_hiddens=list(ours.hidden), fcnet_activation=ours.activation, vf_share_layers=False
    )
    register_env(task, lambda config: ParallelPettingZooEnv(make(task)))
    return (
        PPOConfig()
        .environment(task, disable_env_checking=True)
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=ours.envs // max(runners, 1))
        .multi_agent(
            policies=set(POLICIES[task].values()),
            policy_mapping_fn=lambda agent, *_, **__: policy_of(task, agent),
        )
        .rl_module(model_config=network)
        .training(
            train_batch_size_per_learner=ours.batch_steps,
            minibatch_size=ours.minibatch_size,
            num_epochs=ours.epochs,
            # Its schedules count the environments' steps.
            lr=[
                [0, ours.learning_rate],
                [ours.anneal_steps // agents_in(task), ours.learning_rate / 10],
            ],
            gamma=ours.gamma,
            lambda_=ours.gae_lambda,
            clip_param=ours.clip,
            entropy_coeff=ours.entropy_weight,
            use_kl_loss=False,
            vf_clip_param=float("inf"),
        )
        .debugging(seed=seed)
        .build_algo()
    )


def agents_in(task: str) -> int:
    return len(make(task).possible_agents)


def iterations(task: str, trainer) -> Iterator[int]:
    """The steps so far, after each iteration. Every agent acts in every step of these tasks."""
    agents = agents_in(task)
    while True:
        yield agents * int(trainer.train()["env_runners"]["num_env_steps_sampled_lifetime"])


def rate(task: str) -> float:
    trainer, stopwatch = build(task, WORKERS), Stopwatch()
    try:
        return next(stopwatch.rate for steps in iterations(task, trainer) if stopwatch.mark(steps))
    finally:
        trainer.stop()


def best_action(module, observation) -> int:
    import torch

    with torch.no_grad():
        outputs = module.forward_inference({"obs": torch.as_tensor(observation)[None]})
    return int(outputs["action_dist_inputs"].argmax())


def returns(task: str, seed: int, steps: int) -> dict[str, float]:
    trainer = build(task, 0, seed)
    try:
        next(done for done in iterations(task, trainer) if done >= steps)
        return {
            name: mean_return(task, name, partial(best_action, trainer.get_module(name)))
            for name in POLICIES[task].values()
        }
    finally:
        trainer.stop()


if __name__ == "__main__":
    start_ray()
    task, *numbers = sys.argv[1:]
    print(json.dumps(returns(task, *map(int, numbers)) if numbers else rate(task)))
