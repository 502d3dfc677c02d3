"""A PyTorch network and shaped rewards for Connect Four. connect_four.toml names both."""

import numpy as np
from pettingzoo.utils.wrappers import BaseWrapper

ROWS, COLUMNS = 6, 7
# The squares of each of the 69 lines of four.
LINES = np.array(
    [
        [(row + n * down) * COLUMNS + column + n * across for n in range(4)]
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1))
        for row in range(ROWS - 3 * down)
        for column in range(COLUMNS)
        if 0 <= column + 3 * across < COLUMNS
    ]
)


def make_network(space):
    """Map a batch of boards to features. Roving adds the heads of the policy and the value."""
    from torch import nn  # Workers import this file for the wrapper, and need no PyTorch.

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Conv2d(2, 64, kernel_size=4),
                nn.ReLU(),
                nn.Flatten(),
                nn.Linear(64 * 3 * 4, 128),
                nn.LayerNorm(128),
                nn.ReLU(),
            )

        def forward(self, observation):
            return self.layers(observation["observation"].permute(0, 3, 1, 2))

    return Network()


class RewardThrees(BaseWrapper):
    """Pays a player for each line that lacks one stone, and charges the other player as much.

    It is all paid back when the game ends, so it adds nothing to the return of a game.
    """

    def __init__(self, env, bonus=0.05):
        super().__init__(env)
        self.bonus = bonus

    def reset(self, seed=None, options=None):
        super().reset(seed=seed, options=options)
        self.paid = 0.0
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)

    def step(self, action):
        mover = self.agent_selection
        super().step(action)
        due = 0.0 if all(self.terminations.values()) else self.bonus * self.first_players_lead()
        first, second = self.possible_agents
        extra = {first: due - self.paid, second: self.paid - due}
        self.paid = due
        self.rewards = {agent: self.env.rewards[agent] + extra[agent] for agent in self.agents}
        so_far = {**self._cumulative_rewards, mover: 0.0}
        self._cumulative_rewards = {a: so_far[a] + self.rewards[a] for a in self.agents}

    def first_players_lead(self):
        # The first player's stones count 1 and the second's -1, so only an open three sums to 3.
        sums = np.array([0, 1, -1])[self.unwrapped.board][LINES].sum(axis=1)
        return int((sums == 3).sum() - (sums == -3).sum())
