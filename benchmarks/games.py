"""What `ppo` reaches with its presets for games of many agents, as medians of three seeds.

The board games are trained for a time, and then played on PettingZoo's own environments against
the searches of games_search.py. It all takes about two hours. For a part, a shorter
trial or other seeds, set BENCHMARKS_GAMES="tictactoe simple_tag", BENCHMARKS_SHARE=0.01 or
BENCHMARKS_SEEDS="0 1".
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from statistics import median

from benchmarks import curves, games_mpe
from benchmarks.games_search import connect_four_search, perfect_tic_tac_toe
from benchmarks.harness import Figure, by_seed, medians
from roving import rl

SEEDS = tuple(map(int, os.environ.get("BENCHMARKS_SEEDS", "0 1 2").split()))
SHARE = float(os.environ.get("BENCHMARKS_SHARE", "1"))
GAMES = max(round(1000 * SHARE), 10)
CONNECT_FOUR = {
    "random play": ("random", 0.97),
    "a search of two plies": (connect_four_search(2), 0.6),
    "a search of four plies": (connect_four_search(4), None),
}
MPE_STEPS = round(600_000 * SHARE)
PEER = "RLlib's PPO"


def figures() -> Iterator[Figure]:
    boards = {"tictactoe": tic_tac_toe, "connect_four": connect_four}
    for task in os.environ.get("BENCHMARKS_GAMES", "").split() or (*boards, *games_mpe.POLICIES):
        yield from boards[task]() if task in boards else particles(task)


def tic_tac_toe() -> Iterator[Figure]:
    runs = train("classic/tictactoe-v3", seconds=120 * SHARE)
    matches = [rl.evaluate(r.path, against=perfect_tic_tac_toe, episodes=2 * GAMES) for r in runs]
    for side, agent in (("first", "player_1"), ("second", "player_2")):
        lost = [100 * match.sides[agent].losses / match.sides[agent].games for match in matches]
        name = f"tic-tac-toe after 2 minutes: games lost to perfect play, moving {side}"
        yield Figure(name, lost, "%", at_most=2, detail=by_seed(SEEDS, lost))


def connect_four() -> Iterator[Figure]:
    runs = train("classic/connect_four-v3", seconds=1200 * SHARE)
    for name, (opponent, target) in CONNECT_FOUR.items():
        points = [
            rl.evaluate(run.path, against=opponent, episodes=GAMES, opening_moves=2).points
            for run in runs
        ]
        name = f"Connect Four after 20 minutes: points against {name}"
        yield Figure(name, points, at_least=target, detail=by_seed(SEEDS, points))
    steps = [run.metrics[-1]["steps"] for run in runs]
    yield Figure("Connect Four: steps in 20 minutes", steps, detail=by_seed(SEEDS, steps))
    curves.draw("connect_four")


def particles(task: str) -> Iterator[Figure]:
    runs = train(f"mpe/{task}-v4", steps=MPE_STEPS)
    theirs = [rllib(task, seed) for seed in SEEDS]
    for policy in games_mpe.POLICIES[task].values():
        name = None if policy == games_mpe.SHARED else policy
        returns = [
            games_mpe.mean_return(task, policy, rl.load_policy(run.path, name=name).act)
            for run in runs
        ]
        peers = [each["returns"][policy] for each in theirs]
        whose = f"the {policy}'s return against random play" if name else "an agent's return"
        yield Figure(
            f"{task} after {MPE_STEPS:,} agents' steps: {whose}",
            returns,
            at_least=round(median(peers), 1),
            detail=f"{by_seed(SEEDS, returns)}. {PEER}: {by_seed(SEEDS, peers)}",
        )
    rates = [run.metrics[-1]["steps"] / run.metrics[-1]["seconds"] for run in runs]
    peers = [each["rate"] for each in theirs]
    yield Figure(
        f"{task}: agents' steps a second",
        [ours / peer for ours, peer in zip(rates, peers, strict=True)],
        f"x {PEER}",
        at_least=5,
        detail=medians({"roving": rates, PEER: peers}, "steps/s"),
    )


def train(game: str, **budget: float) -> list[rl.Result]:
    folder = curves.emptied(game.partition("/")[2].partition("-")[0])
    return [
        rl.train("ppo", f"pettingzoo:{game}", seed=seed, out=folder / str(seed), **budget)
        for seed in SEEDS
    ]


def rllib(task: str, seed: int) -> dict:
    command = sys.executable, "-m", "benchmarks.rllib_games_peer", task, str(seed), str(MPE_STEPS)
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])
