"""The two tasks of mpe2, and the one measure that Roving's and RLlib's policies are both put to.

In simple_tag one side's return depends on how good the other is, so each is measured against
random play.
"""

import importlib
from collections.abc import Callable
from statistics import mean

SHARED = "shared"
POLICIES = {
    "simple_spread": {"agent": SHARED},
    "simple_tag": {"adversary": "hunter", "agent": "prey"},
}
EPISODES = 300
PEER = "RLlib's PPO"


def make(task: str):
    return importlib.import_module(f"mpe2.{task}_v4").parallel_env()


def policy_of(task: str, agent: str) -> str:
    return POLICIES[task][agent.rpartition("_")[0]]


def mean_return(task: str, policy: str, act: Callable[[object], int] | None) -> float:
    """The mean return of that policy's agents. Others act at random, and all do without `act`."""
    env, returns = make(task), []
    ours = [agent for agent in env.possible_agents if policy_of(task, agent) == policy]
    for number, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(number)
    for seed in range(EPISODES):
        (observations, _), total = env.reset(seed=10**6 + seed), 0.0
        while env.agents:
            actions = {
                agent: act(observations[agent])
                if act and agent in ours
                else env.action_space(agent).sample()
                for agent in env.agents
            }
            observations, rewards, *_ = env.step(actions)
            total += mean(rewards[agent] for agent in ours)
        returns.append(total)
    return float(mean(returns))
