"""A person who plays a match at the terminal."""

import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from roving import UsageError
from roving.rl._collect.evaluator import Episode
from roving.rl._collect.players import InPlay, Player
from roving.rl._envs.games import TURN
from roving.rl._league.matches import Game, Rules
from roving.rl._math.arrays import Array
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import MASK_KEY, Discrete

_WAYS_TO_STOP = "q", "quit", "exit"
_ENDINGS = {1: "The policy wins.", 0: "It is a draw.", -1: "You win."}
_WIDTH = 80


class _Stopped(BaseException):
    """The person has had enough. An evaluator would blame an Exception on the environment."""


def play_with_person(
    rules: Rules, policy: Policy, games: Iterable[Game], **options: Any
) -> list[Episode]:
    """Play `games` one by one, until the person stops. Returns those that were finished."""
    if not all(isinstance(space, Discrete) for space in rules.agents.actions):
        raise UsageError(
            f"A move in {rules.env_spec.environment} is not one choice, so it cannot be typed. "
            "Play against random, or against another run."
        )
    episodes: list[Episode] = []
    with suppress(_Stopped):
        for number, game in enumerate(games, 1):
            person = _Person(rules.make, 1 - game.side)
            _say(f"\nGame {number}. You are {rules.agents.names[person.side]}. Type q to stop.")
            own = rules._replace(make=person.make, tuned=False)
            episodes += own.play(policy, person, [game], watch=person.watch, **options)
            if episodes[-1].failure:
                break
            _say(_ENDINGS[int(np.sign(episodes[-1].reward))])
    return episodes


class _Person(Player):
    """Shows one game to a person, and asks for their moves."""

    def __init__(self, make: Callable[[], Any], side: int) -> None:
        self._make, self.side = make, side
        self._env: Any = None
        self._is_others_turn = False

    def make(self) -> Any:
        self._env = self._make()
        self._env.reset()  # Its outer checks are never stepped, and would refuse to show anything.
        return self._env

    def act(self, play: InPlay, games: Array, agents: Array, noise: Array) -> Array:
        observation, mask = play.games.shown(0, self.side)
        space: Any = play.games.agents.actions[self.side]
        legal = np.arange(space.size) if mask is None else np.flatnonzero(mask)
        self._show(observation, space)
        return np.array([_ask((legal + space.start).tolist())])

    def watch(self, play: InPlay, rewards: Array) -> None:
        agents, has_turn = play.games.agents, play.games.status[0] == TURN
        if self._is_others_turn:
            _say(f"The policy plays {play.actions[0, 1 - self.side, 0]:.0f}.")
        self._is_others_turn = has_turn[1 - self.side]
        if not has_turn.any():
            with suppress(Exception):  # Many games show nothing once they are over.
                last = self._env.observe(agents.names[self.side])
                self._show(last, agents.actions[self.side])

    def _show(self, observation: Any, space: Any) -> None:
        """Print the game's own text if it has the `ansi` render mode, or else the observation."""
        game, text = self._env.unwrapped, None
        if "ansi" in getattr(game, "metadata", {}).get("render_modes", ()):
            # Only for this call, since many games also render at each step if they have a mode.
            mode, game.render_mode = getattr(game, "render_mode", None), "ansi"
            try:
                text = game.render()
            finally:
                game.render_mode = mode
        _say(f"\n{text if isinstance(text, str) else picture(observation, space)}")


def picture(observation: Any, space: Any) -> str:
    """Draw a board, which is two planes of stones. Any other observation is written as it is."""
    if isinstance(observation, Mapping) and observation.keys() == {"observation", MASK_KEY}:
        observation = observation["observation"]
    planes: Any = observation if isinstance(observation, np.ndarray) else np.empty(0)
    if planes.shape[2:] != (2,) or not np.isin(planes, (0, 1)).all():
        return str(observation)
    rows, columns, _ = planes.shape
    moves = np.arange(space.start, space.start + space.size).astype(str)
    empty = moves.reshape(rows, columns) if space.size == rows * columns else "."
    lines = np.where(planes[..., 0], "X", np.where(planes[..., 1], "O", empty)).tolist()
    if space.size == columns:
        lines.append(moves.tolist())
    width = 2 + max(len(square) for line in lines for square in line)
    drawn = ["".join(square.rjust(width) for square in line) for line in lines]
    return "\n".join([f"{drawn[0]}     You are X.", *drawn[1:]])


def _ask(legal: Sequence[int]) -> int:
    choices = textwrap.fill(f"Your move ({' '.join(map(str, legal))}):", _WIDTH)
    while True:
        _say(choices, end=" ")
        try:
            line = sys.stdin.readline() if sys.stdin else ""
        except UnicodeDecodeError:
            line = "?"
        except OSError:
            line = ""
        if not line:
            _say("")
        if not line or (typed := line.strip().lower()) in _WAYS_TO_STOP:
            raise _Stopped
        if typed in map(str, legal):
            return int(typed)
        _say("That is not a legal move. Type one of those numbers, or q to stop.")


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, flush=True)
