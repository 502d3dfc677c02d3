"""Reinforcement learning on Roving's pool.

`train` runs an `Algorithm` on an environment and gives a `Policy`, which `load_policy` reads back.
Workers step their environments as a `BatchEnv`. `maximize` runs evolution on any function,
`Collector` and `VectorEnv` lend workers to other learners, and `PolicyClient` calls `roving serve`.
"""

from typing import TYPE_CHECKING, Any

from roving import _lazy, _old_names
from roving.rl._extra import needs_rl_extra

if TYPE_CHECKING:
    from roving.rl._algorithms.evolution import EvolutionAlgorithm
    from roving.rl._algorithms.evolution_search import EvolutionSettings
    from roving.rl._algorithms.extra_loss import LossBatch
    from roving.rl._algorithms.gradient import GradientAlgorithm, GradientSettings, LearnerState
    from roving.rl._algorithms.jax_model import TrainState, UpdateInputs
    from roving.rl._collect.evaluation import Returns
    from roving.rl._collect.evaluator import Episode, EpisodeSpec
    from roving.rl._collect.own_learner import CollectedRollout, Collector
    from roving.rl._collect.rollout import (
        EpsilonGreedy,
        Exploration,
        Rollout,
        RolloutArrays,
        RolloutSpec,
    )
    from roving.rl._envs.batch import BatchEnv, EnvCall
    from roving.rl._envs.batched import Batched
    from roving.rl._evaluate import evaluate
    from roving.rl._league.matches import Match
    from roving.rl._maximize import Maximum, maximize
    from roving.rl._policy.policy import Policy
    from roving.rl._policy_files import load_policy
    from roving.rl._serving.client import EpisodeLost, PolicyClient
    from roving.rl._settings import AlgorithmSettings, Preset
    from roving.rl._train import Result, train
    from roving.rl._training.algorithm import Algorithm, Iteration, RunConfig
    from roving.rl._training.controls import Controls
    from roving.rl._vector.vector_env import VectorEnv
    from roving.rl._viz.plot import plot

__all__ = [
    "Algorithm",
    "AlgorithmSettings",
    "BatchEnv",
    "Batched",
    "CollectedRollout",
    "Collector",
    "Controls",
    "EnvCall",
    "Episode",
    "EpisodeLost",
    "EpisodeSpec",
    "EpsilonGreedy",
    "EvolutionAlgorithm",
    "EvolutionSettings",
    "Exploration",
    "GradientAlgorithm",
    "GradientSettings",
    "Iteration",
    "LearnerState",
    "LossBatch",
    "Match",
    "Maximum",
    "Policy",
    "PolicyClient",
    "Preset",
    "Result",
    "Returns",
    "Rollout",
    "RolloutArrays",
    "RolloutSpec",
    "RunConfig",
    "TrainState",
    "UpdateInputs",
    "VectorEnv",
    "evaluate",
    "load_policy",
    "maximize",
    "plot",
    "train",
]

# Imported on first use, so that a machine which only runs a policy needs no Gymnasium.
_get, __dir__ = _lazy.attributes(
    __name__,
    {
        "roving.rl._algorithms.evolution": "EvolutionAlgorithm",
        "roving.rl._algorithms.evolution_search": "EvolutionSettings",
        "roving.rl._algorithms.extra_loss": "LossBatch",
        "roving.rl._algorithms.gradient": "GradientAlgorithm GradientSettings LearnerState",
        "roving.rl._algorithms.jax_model": "TrainState UpdateInputs",
        "roving.rl._collect.evaluation": "Returns",
        "roving.rl._collect.evaluator": "Episode EpisodeSpec",
        "roving.rl._collect.own_learner": "CollectedRollout Collector",
        "roving.rl._collect.rollout": "EpsilonGreedy Exploration Rollout RolloutArrays RolloutSpec",
        "roving.rl._envs.batch": "BatchEnv EnvCall",
        "roving.rl._envs.batched": "Batched",
        "roving.rl._evaluate": "evaluate",
        "roving.rl._league.matches": "Match",
        "roving.rl._maximize": "Maximum maximize",
        "roving.rl._policy.policy": "Policy _restore_policy",
        "roving.rl._policy_files": "load_policy",
        "roving.rl._serving.client": "EpisodeLost PolicyClient",
        "roving.rl._settings": "AlgorithmSettings Preset",
        "roving.rl._train": "Result train",
        "roving.rl._training.algorithm": "Algorithm Iteration RunConfig",
        "roving.rl._training.controls": "Controls",
        "roving.rl._vector.vector_env": "VectorEnv",
        "roving.rl._viz.plot": "plot",
    },
)


# Unpickling imports this package before it looks for a module in it.
_old_names.install()

# A type checker that saw this function would accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        with needs_rl_extra():
            return _get(name)
