"""RLlib, set up like one of Roving's algorithms. Prints the steps learnt from in a second.

    python -m benchmarks.rllib_peer ppo|appo|impala ENV_RUNNERS REMOTE_LEARNERS

With no env runners, or no remote learners, the driver does that work. The environments are as many
however they are spread. For `impala` this is APPO too, with one step down the gradient for a batch.
"""

import os
import sys

from benchmarks.__main__ import ISOLATED
from benchmarks.gradients_probe import HIDDEN, WORKERS, WORKS, Stopwatch

BATCHES_LEARNT = "batches_learnt"


def counting_batches(learner_class: type) -> type:
    """RLlib's steps sampled include those it drops, and its steps trained include repeats."""

    class Counting(learner_class):
        def after_gradient_based_update(self, *, timesteps: dict) -> None:
            super().after_gradient_based_update(timesteps=timesteps)
            self.metrics.log_value(("__all_modules__", BATCHES_LEARNT), 1, reduce="lifetime_sum")

    return Counting


def ppo_config(settings: dict, runners: int):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().env_runners(num_envs_per_env_runner=settings["envs"] // max(runners, 1))
    # The others have no KL term to compute.
    return config.training(use_kl_loss=False)


def appo_config(settings: dict, runners: int):
    from ray.rllib.algorithms.appo import APPOConfig

    envs = settings["envs_per_worker"] * WORKERS // max(runners, 1)
    config = APPOConfig().env_runners(
        num_envs_per_env_runner=envs, rollout_fragment_length=settings["batch_steps"] // envs
    )
    return config.training(
        # The buffer repeats some batches and drops others. From a queue, each is taken once.
        use_circular_buffer=False,
        # By default the driver spins on a core while it waits for samples.
        timeout_s_sampler_manager=0.01,
    ).reporting(min_time_s_per_iteration=1)


def configure(algorithm: str, runners: int, learners: int):
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    settings = WORKS[algorithm].settings
    network = DefaultModelConfig(fcnet_hiddens=list(HIDDEN), vf_share_layers=False)
    config = (ppo_config if algorithm == "ppo" else appo_config)(settings, runners)
    learner_class = counting_batches(config.get_default_learner_class())
    return (
        config.environment(WORKS[algorithm].task, disable_env_checking=True)
        .env_runners(
            num_env_runners=runners,
            env_to_module_connector=lambda env, spaces, device: MeanStdFilter(),
        )
        .learners(num_learners=learners, learner_class=learner_class)
        .rl_module(model_config=network)
        .training(
            train_batch_size_per_learner=settings["batch_steps"],
            minibatch_size=settings.get("minibatch_size"),
            num_epochs=settings.get("epochs", 1),
        )
    )


def rate(algorithm: str, runners: int, learners: int) -> float:
    trainer = configure(algorithm, runners, learners).build_algo()
    try:
        stopwatch = Stopwatch()
        while True:
            counts = trainer.train().get("learners", {}).get("__all_modules__", {})
            steps = counts.get(BATCHES_LEARNT, 0) * WORKS[algorithm].settings["batch_steps"]
            if steps > 0 and stopwatch.mark(steps):
                return stopwatch.rate
    finally:
        trainer.stop()


def start_ray() -> None:
    if sys.platform == "linux" and not os.environ.get(ISOLATED):
        sys.exit("Run `python -m benchmarks gradients`, which keeps Ray off the network.")
    # Ray's workers would otherwise run at a lower priority than everyone else's.
    os.environ.update(OMP_NUM_THREADS="1", RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0")
    import ray

    # Ray only counts CPUs, and a remote learner claims one besides the env runners'.
    ray.init(address="local", num_cpus=WORKERS + 1, include_dashboard=False, log_to_driver=False)


if __name__ == "__main__":
    start_ray()
    print(rate(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
