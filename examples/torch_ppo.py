"""PPO in PyTorch, for continuous actions, with its rollouts collected by Roving's workers.

python examples/torch_ppo.py --env HalfCheetah-v5
roving run --on TARGET -- python examples/torch_ppo.py --workers 16 --envs 64
"""

import argparse
import dataclasses
import itertools
import time
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

from roving import rl


@dataclasses.dataclass
class Args:
    env: str = "HalfCheetah-v5"
    total_steps: int = 1_000_000
    seed: int = 0
    device: str = "cpu"
    workers: int = 0  # One for each CPU.
    envs: int = 16
    steps: int = 128
    learning_rate: float = 4e-4
    gamma: float = 0.98
    gae_lambda: float = 0.9
    epochs: int = 10
    minibatches: int = 8
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.0
    max_gradient_norm: float = 0.5
    log_std: float = -0.9


class RunningMoments(nn.Module):
    """A running mean and variance. They are buffers, so they go to the workers with the weights."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))
        self.count = 1e-4

    def add(self, batch: torch.Tensor) -> None:
        self.count += len(batch)
        share, shift = len(batch) / self.count, batch.mean(0) - self.mean
        self.var += share * (batch.var(0, correction=0) - self.var + (1 - share) * shift**2)
        self.mean += share * shift

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10)


def mlp(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, last_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, env: gymnasium.Env, log_std: float = 0.0) -> None:
        super().__init__()
        (inputs,), (outputs,) = env.observation_space.shape, env.action_space.shape
        self.normalise = RunningMoments(inputs)
        self.actor, self.critic = mlp(inputs, outputs, 0.01), mlp(inputs, 1, 1.0)
        self.log_std = nn.Parameter(torch.full((outputs,), log_std))

    def distribution(self, normalised: torch.Tensor) -> Normal:
        return Normal(self.actor(normalised), self.log_std.exp(), validate_args=False)

    def act_batch(self, observations: torch.Tensor):
        """Act in a worker. The values are left to the learner, which computes them all at once."""
        distribution = self.distribution(self.normalise(observations))
        actions = distribution.sample()
        return actions, {"log_probs": distribution.log_prob(actions).sum(-1)}


class RewardScaler:
    """Divides rewards by the deviation of the discounted return, as `NormalizeReward` does."""

    def __init__(self, envs: int, gamma: float) -> None:
        self.moments, self.running, self.gamma = RunningMoments(), np.zeros(envs), gamma

    def __call__(self, rollout: rl.CollectedRollout) -> np.ndarray:
        returns = np.zeros_like(rollout.rewards)
        goes_on = rollout.valid & ~rollout.terminated & ~rollout.truncated
        for step, rewards in enumerate(rollout.rewards):
            returns[step] = self.gamma * self.running + rewards
            self.running = returns[step] * goes_on[step]
        self.moments.add(torch.as_tensor(returns[rollout.valid]))
        return (rollout.rewards / (self.moments.var.item() + 1e-8) ** 0.5).clip(-10, 10)


def learn(agent: Agent, optimizer, rollout: rl.CollectedRollout, args: Args) -> None:
    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=args.device)

    with torch.no_grad():
        values = agent.critic(agent.normalise(tensor(rollout.observations)))
        next_values = agent.critic(agent.normalise(tensor(rollout.next_observations)))
    advantages, returns = rollout.gae(values, next_values, args.gamma, args.gae_lambda)

    # Only valid steps are learnt from. Choosing them also flattens the batch.
    grids = rollout.observations, rollout.actions, rollout.log_probs, advantages, returns
    raw, actions, log_probs, advantages, returns = (tensor(grid[rollout.valid]) for grid in grids)
    observations = agent.normalise(raw)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    for _ in range(args.epochs):
        for rows in torch.randperm(len(raw)).tensor_split(args.minibatches):
            distribution = agent.distribution(observations[rows])
            ratios = (distribution.log_prob(actions[rows]).sum(-1) - log_probs[rows]).exp()
            clipped = ratios.clamp(1 - args.clip, 1 + args.clip)
            policy_loss = -torch.min(ratios * advantages[rows], clipped * advantages[rows]).mean()
            value_loss = (
                0.5 * (agent.critic(observations[rows])[:, 0] - returns[rows]).pow(2).mean()
            )
            entropy = distribution.entropy().sum(-1).mean()
            loss = policy_loss + args.value_weight * value_loss - args.entropy_weight * entropy

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_gradient_norm)
            optimizer.step()

    # This comes last, since the update must normalise as the workers did.
    agent.normalise.add(raw)


def train(args: Args) -> Agent:
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The networks are too small to gain from more.
    with gymnasium.make(args.env) as env:
        agent = Agent(env, args.log_std).to(args.device)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    scale_rewards = RewardScaler(args.envs, args.gamma)
    iterations = max(args.total_steps // (args.envs * args.steps), 1)
    recent, steps, began = deque(maxlen=20), 0, time.monotonic()

    with rl.Collector(
        args.env,
        agent,
        workers=args.workers or None,
        envs=args.envs,
        steps=args.steps,
        seed=args.seed,
    ) as collector:
        for iteration, rollout in enumerate(itertools.islice(collector, iterations)):
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - iteration / iterations)
            scaled = dataclasses.replace(rollout, rewards=scale_rewards(rollout))
            learn(agent, optimizer, scaled, args)
            collector.update(agent)

            steps += int(rollout.valid.sum())
            if rollout.episodes:
                recent.extend(episode.reward for episode in rollout.episodes)
                rate = steps / (time.monotonic() - began)
                print(f"steps {steps:,}  steps/s {rate:,.0f}  return {np.mean(recent):.1f}")
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in vars(Args()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    train(Args(**vars(parser.parse_args())))
