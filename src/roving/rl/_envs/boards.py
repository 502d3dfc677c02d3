"""The fast path of PettingZoo's tic-tac-toe and Connect Four: many boards at once, in NumPy.

Each is won by a line of one's own stones. A row of observations has, for each square, whether the
agent has a stone there and whether the other has, and then the mask.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import Ending
from roving.rl._envs.games import TERMINATED, TRUNCATED, TURN, Games
from roving.rl._policy.spaces import Masked


class Board(NamedTuple):
    rows: int
    columns: int
    line: int
    """How many stones in a line win."""
    stones_fall: bool
    """Whether a move names a column, and not a square."""

    def lines(self) -> NDArray[np.float32]:
        """A matrix with a row for each square, and a column that marks each winning line."""
        found, reach = [], np.arange(self.line)
        for row, column in np.ndindex(self.rows, self.columns):
            for down, across in (0, 1), (1, 0), (1, 1), (1, -1):
                rows, columns = row + down * reach, column + across * reach
                if rows[-1] < self.rows and 0 <= columns[-1] < self.columns:
                    found.append(rows * self.columns + columns)
        lines = np.zeros((self.rows * self.columns, len(found)), np.float32)
        np.put_along_axis(lines, np.transpose(found), 1, axis=0)
        return lines


_BOARDS = {
    "pettingzoo.classic.tictactoe.tictactoe.raw_env": Board(3, 3, 3, stones_fall=False),
    "pettingzoo.classic.connect_four.connect_four.raw_env": Board(6, 7, 4, stones_fall=True),
}


def boards_for(kind: str, agents: Agents) -> Callable[[int], Games] | None:
    """What makes `Boards` for an environment whose class is named `kind`, if it has such a form."""
    if kind in _BOARDS and all(isinstance(space, Masked) for space in agents.observations):
        return partial(Boards, _BOARDS[kind], agents)
    return None


class Boards(Games):
    """Many games on one kind of board. Every move must be one that the mask allows."""

    def __init__(self, board: Board, agents: Agents, count: int) -> None:
        super().__init__(count, agents)
        self._board, self._lines = board, board.lines()
        self._size = 2 * board.rows * board.columns
        self._played = np.zeros(count, np.int64)
        self._heights = np.zeros((count, board.columns), np.int64)

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        games = np.array(list(seeds))
        self.observations[games, :, : self._size], self.observations[games, :, self._size :] = 0, 1
        self._played[games], self._heights[games], self.status[games, 0] = 0, 0, TURN
        return {}

    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        board, observations = self._board, self.observations
        games = np.delete(np.arange(len(observations)), list(idle))
        movers = self._played[games] % 2
        others, moves = 1 - movers, actions[games, movers, 0].astype(np.int64)
        squares, is_free = moves, np.zeros(len(games), bool)
        if board.stones_fall:
            self._heights[games, moves] += 1
            rows = board.rows - self._heights[games, moves]
            squares, is_free = rows * board.columns + moves, rows > 0
        observations[games, movers, 2 * squares] = observations[games, others, 2 * squares + 1] = 1
        observations[games, :, self._size + moves] = is_free[:, None]
        self._played[games] += 1

        stones = observations[games, movers, : self._size : 2]
        has_won = (stones @ self._lines).max(axis=1, initial=0) == board.line
        self.rewards[games, movers] += has_won
        self.rewards[games, others] -= has_won
        over = games[has_won | (self._played[games] == board.rows * board.columns)]
        self.status[games, others], self.status[over] = TURN, TERMINATED
        return dict.fromkeys(over.tolist(), "terminated")

    def truncate(self, game: int) -> None:
        self.status[game], self.observations[game, :, self._size :] = TRUNCATED, 1
