"""REINFORCE with a linear policy in NumPy, as a direct subclass of `rl.Algorithm`.

From this folder: roving train reinforce:Reinforce CartPole-v1 --until 200 --set eval_every=2
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from roving import rl, runs

Weights = NDArray[np.float32]


class ReinforceSettings(rl.AlgorithmSettings, frozen=True, kw_only=True):
    step_size: float = 0.5
    """The length of each update."""
    hidden: tuple[int, ...] = ()


class Reinforce(rl.Algorithm[ReinforceSettings, Weights]):
    Settings = ReinforceSettings
    adjustable = ("step_size",)

    def initial_state(self) -> Weights:
        return self.initial_parameters()

    def iterate(
        self, state: Weights, iteration: int, evaluation: Sequence[rl.EpisodeSpec]
    ) -> rl.Iteration[Weights]:
        rollout = next(self.collector(Sampling(self.policy(state)), envs=8, steps=256))
        valid, zeros = rollout.valid, np.zeros_like(rollout.rewards)
        returns = rollout.gae(zeros, zeros, gamma=0.99, lambda_=1)[1][valid]
        odds = np.exp(rollout.extras["outputs"][valid])
        scores = np.eye(odds.shape[1])[rollout.actions[valid]] - odds / odds.sum(1, keepdims=True)
        scores *= (returns - returns.mean())[:, None]
        gradient = np.append(scores.T @ rollout.observations[valid], scores.sum(axis=0))
        length = float(np.linalg.norm(gradient))
        moved = (state + self.settings.step_size / length * gradient).astype(np.float32)
        episodes = rollout.episodes + rollout.failures
        return rl.Iteration(moved, int(valid.sum()), episodes, metrics={"gradient_norm": length})

    def policy(self, state: Weights) -> rl.Policy:
        return self.policy_with(state)

    def to_checkpoint(self, state: Weights) -> runs.Checkpoint:
        return runs.Checkpoint({"weights": state}, {})

    def from_checkpoint(self, checkpoint: runs.Checkpoint) -> Weights:
        return checkpoint.tensors["weights"]


class Sampling:
    def __init__(self, policy: rl.Policy) -> None:
        self.policy = policy

    def act_batch(self, observations: Weights, rng: np.random.Generator) -> object:
        return self.policy.act_batch(observations, deterministic=False, rng=rng, return_extras=True)
