"""Reinforcement learning on Roving's pool. See docs/training.md.

`train` runs an `Algorithm` on an environment and gives a `Policy`, which `load_policy` reads back.
Workers step their environments as a `BatchEnv`. `maximize` runs evolution on any function,
`Collector` and `VectorEnv` lend workers to other learners, and `PolicyClient` calls `roving serve`.
"""

from typing import TYPE_CHECKING, Any

from roving import _lazy, _old_names
from roving.rl._extra import needs_rl_extra

if TYPE_CHECKING:
    from roving.rl._algorithms.evolution import EvolutionAlgorithm
    from roving.rl._algorithms.gradient import GradientAlgorithm
    from roving.rl._collect.own_learner import CollectedRollout, Collector
    from roving.rl._collect.rollout import EpsilonGreedy, Exploration, RolloutSpec
    from roving.rl._envs.batch import BatchEnv
    from roving.rl._envs.batched import Batched
    from roving.rl._maximize import Maximum, maximize
    from roving.rl._policy.policy import Policy
    from roving.rl._policy_files import load_policy
    from roving.rl._serving.client import EpisodeLost, PolicyClient
    from roving.rl._settings import Preset
    from roving.rl._train import Result, train
    from roving.rl._training.algorithm import Algorithm, Iteration
    from roving.rl._vector.vector_env import VectorEnv

__all__ = [
    "Algorithm",
    "BatchEnv",
    "Batched",
    "CollectedRollout",
    "Collector",
    "EpisodeLost",
    "EpsilonGreedy",
    "EvolutionAlgorithm",
    "Exploration",
    "GradientAlgorithm",
    "Iteration",
    "Maximum",
    "Policy",
    "PolicyClient",
    "Preset",
    "Result",
    "RolloutSpec",
    "VectorEnv",
    "load_policy",
    "maximize",
    "train",
]

# Imported on first use, so that a machine which only runs a policy needs no Gymnasium.
_get, __dir__ = _lazy.attributes(
    __name__,
    {
        "roving.rl._algorithms.evolution": "EvolutionAlgorithm",
        "roving.rl._algorithms.gradient": "GradientAlgorithm",
        "roving.rl._collect.own_learner": "CollectedRollout Collector",
        "roving.rl._collect.rollout": "EpsilonGreedy Exploration RolloutSpec",
        "roving.rl._envs.batch": "BatchEnv",
        "roving.rl._envs.batched": "Batched",
        "roving.rl._maximize": "Maximum maximize",
        "roving.rl._policy.policy": "Policy _restore_policy",
        "roving.rl._policy_files": "load_policy",
        "roving.rl._serving.client": "EpisodeLost PolicyClient",
        "roving.rl._settings": "Preset",
        "roving.rl._training.algorithm": "Algorithm Iteration",
        "roving.rl._train": "Result train",
        "roving.rl._vector.vector_env": "VectorEnv",
    },
)


# Unpickling imports this package before it looks for a module in it.
_old_names.install()

# A type checker that saw this function would accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        with needs_rl_extra():
            return _get(name)
