"""EvoTorch's PGPE on Humanoid-v5, set up like Roving's `es` preset. Prints steps a second.

It has the same network, initial parameters, population, noise and observation normalisation, and
two actors of one thread each. Starting Ray and a first generation are not timed, and it runs no
evaluations.
"""

import os
import sys
import time

from benchmarks.__main__ import ISOLATED
from benchmarks.training import HUMANOID_HIDDEN, WORKERS

POPULATION = 512
# As many as Roving is timed over, since steps get dearer as the humanoid stays up longer.
GENERATIONS = 5


def make_env():
    import gymnasium

    return gymnasium.make("Humanoid-v5", disable_env_checker=True)


def initial_parameters():
    """What a step costs depends on the actions, so both sides start from the same policy."""
    from roving.rl._configure import configure

    return configure("es", "Humanoid-v5", {"hidden": HUMANOID_HIDDEN}).build().initial_parameters()


def rate() -> float:
    os.environ.update(OMP_NUM_THREADS="1", RAY_USAGE_STATS_ENABLED="0")
    import ray
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import GymNE

    first, second = HUMANOID_HIDDEN
    ray.init(num_cpus=WORKERS, include_dashboard=False, log_to_driver=False)
    try:
        problem = GymNE(
            env=make_env,
            network=f"Linear(obs_length, {first}) >> Tanh() >> Linear({first}, {second}) "
            f">> Tanh() >> Linear({second}, act_length)",
            observation_normalization=True,
            num_actors=WORKERS,
        )
        # In distributed mode each actor draws its own noise, which is the faster way here.
        searcher = PGPE(
            problem,
            popsize=POPULATION,
            center_init=initial_parameters(),
            stdev_init=0.02,
            center_learning_rate=0.01,
            stdev_learning_rate=0.1,
            optimizer="adam",
            distributed=True,
        )
        searcher.step()
        before, start = problem.interaction_count, time.perf_counter()
        for _ in range(GENERATIONS):
            searcher.step()
        return (problem.interaction_count - before) / (time.perf_counter() - start)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    if sys.platform == "linux" and not os.environ.get(ISOLATED):
        sys.exit("Run `python -m benchmarks training`, which keeps Ray off the network.")
    print(rate())
