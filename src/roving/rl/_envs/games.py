"""`Games`, the `BatchEnv` of environments that have several agents.

A *game* is one copy of such an environment, whether its agents compete or cooperate. An agent's
step begins when it acts, and ends when its turn comes again or its episode ends. Its reward is all
that came in between, on whoever's turn. A reward before its first action counts in its return, and
is not learnt from.
"""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import BatchEnv, Ending

IDLE, TURN, TERMINATED, TRUNCATED = range(4)
"""An agent's status. One that is idle waits for others, has yet to join, or has left."""


class Games(BatchEnv):
    """Many games that are stepped at once. A column is one agent of one game.

    The indices that its methods take and give are those of games. Its arrays have the shape
    (games, agents, ...), and an agent uses as much of its row as its spaces need.

    Attributes:
        observations: Flat rows, and after each the game's state if `Agents.shows_state`. Only
            those of an agent that has the turn, or has been truncated, are read.
        status: What has become of each agent. The caller makes a game's agents idle before it
            resets or steps the game.
        rewards: What each agent has earned. The caller takes it once the agent is not idle.
    """

    def __init__(self, count: int, agents: Agents) -> None:
        shape = count, len(agents.names)
        self.agents = agents
        self.observations = np.zeros((*shape, agents.observation_width), np.float32)
        self.status = np.zeros(shape, np.int8)
        self.rewards = np.zeros(shape)

    @abstractmethod
    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        """Step each game that is not `idle`, until some agent has the turn or the game is over.

        Args:
            actions: A flat action for each agent that had the turn, in float64.
            idle: The games to leave as they are.

        Returns:
            For each game that is over: "terminated", or the exception that it raised.
        """

    @abstractmethod
    def truncate(self, game: int) -> None:
        """Truncate every agent that is still in a game, and write its last observation."""

    def take_rewards(self) -> NDArray[np.float64]:
        """Return the rewards of the steps that have ended, of shape (games, agents)."""
        taken = np.where(self.status, self.rewards, 0)
        self.rewards -= taken
        return taken

    def close(self) -> None:
        """Release the games. Those on a fast path hold nothing but arrays."""

    def shown(self, game: int, agent: int) -> tuple[Any, NDArray[np.bool_] | None]:
        """The observation of an agent whose turn it is, as the environment gave it, and a mask."""
        raise NotImplementedError(f"{type(self).__name__} has only flat observations.")
