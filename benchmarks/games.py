"""What `ppo` reaches with its presets for two board games, as medians of three seeds.

They are trained for a time, and then played on PettingZoo's own environments against the searches
of games_search.py. It all takes 25 minutes. For a part, a shorter trial or other seeds, set
BENCHMARKS_GAMES=tictactoe, BENCHMARKS_SHARE=0.01 or BENCHMARKS_SEEDS="0 1".
"""

import os
from collections.abc import Iterator

from benchmarks import curves
from benchmarks.games_search import connect_four_search, perfect_tic_tac_toe
from benchmarks.harness import Figure, by_seed
from roving import rl

SEEDS = tuple(map(int, os.environ.get("BENCHMARKS_SEEDS", "0 1 2").split()))
SHARE = float(os.environ.get("BENCHMARKS_SHARE", "1"))
GAMES = max(round(1000 * SHARE), 10)
MINUTES = 5 * SHARE
"""For Connect Four, whose targets allow 20."""
CONNECT_FOUR = {
    "random play": ("random", 0.97),
    "a search of two plies": (connect_four_search(2), 0.6),
    "a search of four plies": (connect_four_search(4), None),
}


def figures() -> Iterator[Figure]:
    boards = {"tictactoe": tic_tac_toe, "connect_four": connect_four}
    for task in os.environ.get("BENCHMARKS_GAMES", "").split() or boards:
        yield from boards[task]()


def tic_tac_toe() -> Iterator[Figure]:
    runs = train("classic/tictactoe-v3", seconds=120 * SHARE)
    matches = [rl.evaluate(r.path, against=perfect_tic_tac_toe, episodes=2 * GAMES) for r in runs]
    for side, agent in (("first", "player_1"), ("second", "player_2")):
        lost = [100 * match.sides[agent].losses / match.sides[agent].games for match in matches]
        name = f"tic-tac-toe after 2 minutes: games lost to perfect play, moving {side}"
        yield Figure(name, lost, "%", at_most=2, detail=by_seed(SEEDS, lost))


def connect_four() -> Iterator[Figure]:
    runs = train("classic/connect_four-v3", seconds=60 * MINUTES)
    for name, (opponent, target) in CONNECT_FOUR.items():
        points = [
            rl.evaluate(run.path, against=opponent, episodes=GAMES, opening_moves=2).points
            for run in runs
        ]
        name = f"Connect Four after {MINUTES:g} minutes: points against {name}"
        yield Figure(name, points, at_least=target, detail=by_seed(SEEDS, points))
    steps = [run.metrics[-1]["steps"] for run in runs]
    yield Figure(f"Connect Four: steps in {MINUTES:g} minutes", steps, detail=by_seed(SEEDS, steps))
    curves.draw("connect_four")


def train(game: str, **settings: float | None) -> list[rl.Result]:
    folder = curves.emptied(game.partition("/")[2].partition("-")[0])
    return [
        rl.train("ppo", f"pettingzoo:{game}", seed=seed, out=folder / str(seed), **settings)
        for seed in SEEDS
    ]
