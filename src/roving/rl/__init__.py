"""Reinforcement learning on Roving's pool. See docs/training.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from roving.rl._extra import needs_rl_extra

if TYPE_CHECKING:
    from roving.rl._maximize import Maximum, maximize
    from roving.rl._policy import Policy
    from roving.rl._policy_files import load_policy
    from roving.rl._serving.client import EpisodeLost, PolicyClient
    from roving.rl._train import Result, train
    from roving.rl._vector import VectorEnv

__all__ = [
    "EpisodeLost",
    "Maximum",
    "Policy",
    "PolicyClient",
    "Result",
    "VectorEnv",
    "load_policy",
    "maximize",
    "train",
]

# Imported on first use, so that a machine which only runs a policy needs no Gymnasium.
_MODULES = {
    "EpisodeLost": "_serving.client",
    "Maximum": "_maximize",
    "Policy": "_policy",
    "PolicyClient": "_serving.client",
    "Result": "_train",
    "VectorEnv": "_vector",
    "load_policy": "_policy_files",
    "maximize": "_maximize",
    "train": "_train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_rl_extra():
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
