"""Opponents that search PettingZoo's tic-tac-toe and Connect Four. They share no code with Roving.

Each looks so many moves ahead, knows only wins and losses, and chooses among its best moves at
random. At two plies it takes a win and blocks a threat. At nine it plays tic-tac-toe perfectly.
"""

import random
from collections.abc import Callable
from functools import cache, partial

Observation = dict

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_LINE_BITS = [sum(1 << square for square in line) for line in _LINES]
# A column of Connect Four has seven bits from the bottom up. The last is always empty.
_BOTTOMS = [1 << 7 * column for column in range(7)]


def perfect_tic_tac_toe(observation: Observation) -> int:
    planes = observation["observation"].reshape(9, 2).T.tolist()
    own, other = (sum(bit << square for square, bit in enumerate(plane)) for plane in planes)
    return _any_best(_tic_tac_toe_values(own, other))


@cache
def _tic_tac_toe_values(own: int, other: int) -> dict[int, int]:
    values = {}
    for square in range(9):
        if not (own | other) >> square & 1:
            after = own | 1 << square
            if any(after & line == line for line in _LINE_BITS):
                values[square] = 1
            else:
                values[square] = -max(_tic_tac_toe_values(other, after).values(), default=0)
    return values


def connect_four_search(plies: int) -> Callable[[Observation], int]:
    return partial(_connect_four_move, plies)


def _connect_four_move(plies: int, observation: Observation) -> int:
    planes = observation["observation"][::-1].transpose(2, 1, 0)
    own, other = (
        sum(1 << int(7 * column + row) for column, row in zip(*plane.nonzero(), strict=True))
        for plane in planes
    )
    return _any_best(_connect_four_values(own, other, plies))


def _connect_four_values(own: int, other: int, plies: int) -> dict[int, int]:
    """The value of each legal move. A win is worth more the sooner it comes."""
    taken = own | other
    after = {
        column: own | (taken + bottom) & ~taken
        for column, bottom in enumerate(_BOTTOMS)
        if not taken & bottom << 5
    }
    if wins := {column: plies for column, stones in after.items() if _has_four(stones)}:
        return wins
    if plies == 1:
        return dict.fromkeys(after, 0)
    return {
        column: -max(_connect_four_values(other, stones, plies - 1).values(), default=0)
        for column, stones in after.items()
    }


def _has_four(stones: int) -> bool:
    for step in (1, 6, 7, 8):
        pairs = stones & stones >> step
        if pairs & pairs >> 2 * step:
            return True
    return False


def _any_best(values: dict[int, int]) -> int:
    best = max(values.values())
    return random.choice([move for move, value in values.items() if value == best])
