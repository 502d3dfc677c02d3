"""Matches: games of a policy against an opponent, from each side in turn.

Each two games share a seed, and so their opening, which evens out its luck. A game is won by the
higher return. That is counted beneath all wrappers, so shaped rewards do not decide it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from roving.rl._collect.evaluator import Episode
from roving.rl._collect.games_evaluator import GamesEvaluator
from roving.rl._collect.players import Player
from roving.rl._envs.agents import Agents
from roving.rl._policy.policy import Policy
from roving.rl._policy.team import Member, Team, member_for
from roving.rl._settings import EnvSpec

OPENING_MOVES = 2
"""The random moves that open a game of two policies, which would otherwise always be the same."""

# Keys of the info, for the first agent's lead in the game's own rewards and for the game's own end.
_LEAD, _IS_OVER = "roving_lead", "roving_is_over"


class Match(NamedTuple):
    """A policy's results against an opponent, as `rl.evaluate` returns them."""

    games: int
    wins: int
    draws: int
    losses: int
    points: float
    """The share of the points, where a win is 1 and a draw is a half. With no game, it is NaN."""
    points_stderr: float | None
    """The standard error of `points`. Games that all share one seed have none."""
    length_mean: float
    """The mean number of moves in a game, of both sides."""
    sides: dict[str, "Match"]
    """The same for the games that the policy played as each agent."""
    return_mean: float
    """Half its mean lead in the game's own rewards, which in a zero-sum game is its mean return."""


class Game(NamedTuple):
    """One game of a match."""

    seed: int
    side: int
    """The index of the agent that the policy plays."""


def games_for(seeds: Sequence[int], sides: Sequence[int] = (0, 1)) -> list[Game]:
    """As many games as there are seeds, with the sides in turn."""
    count = len(sides)
    return [Game(seeds[n - n % count], sides[n % count]) for n in range(len(seeds))]


def sides_of(policy: Policy, agents: Agents) -> list[int]:
    """The agents that a policy can play. Of several policies, those that were learnt count."""
    if not isinstance(policy, Team):
        return [0, 1]
    return [side for side in (0, 1) if policy.agents.get(agents.names[side]) in policy.learnt]


class Rules(NamedTuple):
    """All that is needed to play a game, here or in a worker."""

    make: Callable[[], Any]
    agents: Agents
    env_spec: EnvSpec
    tuned: bool = True

    def play(
        self, policy: Policy, opponent: Member | Player, games: Sequence[Game], **options: Any
    ) -> list[Episode]:
        """Play `games`. An episode's reward is half the policy's lead, and so above 0 if it won.

        `options` are those of `GamesEvaluator.match`.
        """
        env_spec = replace(self.env_spec, info_keys=(*self.env_spec.info_keys, _LEAD, _IS_OVER))
        make, played = partial(_with_lead, self.make), dict[Game, Episode]()
        with closing(GamesEvaluator(make, self.agents, env_spec, tuned=self.tuned)) as evaluator:
            for side in sorted({game.side for game in games}):
                own = [game for game in games if game.side == side]
                pair = (policy, opponent) if side == 0 else (opponent, policy)
                members = [
                    member_for(each, name) if isinstance(each, Policy) else each
                    for each, name in zip(pair, self.agents.names, strict=True)
                ]
                episodes = evaluator.match(members, [game.seed for game in own], **options)
                played |= dict(zip(own, episodes, strict=True))
        return [_judged(played[game], game.side) for game in games]


def _with_lead(make: Callable[[], Any]) -> Any:
    """Build an environment whose innermost layer puts the first agent's lead into the infos."""
    env = make()
    inner = env.unwrapped
    inner.__class__ = _counting(inner.__class__)  # Its wrappers are on it already.
    return env


@cache
def _counting(kind: Any) -> Any:
    class Counting(kind):  # type: ignore[misc]
        def reset(self, *arguments: Any, **keywords: Any) -> Any:
            self.__lead = 0.0
            return super().reset(*arguments, **keywords)

        def step(self, action: Any) -> Any:
            is_move_in_turn = hasattr(kind, "last") and action is not None
            if is_move_in_turn:
                # Some games never clear them, and so would keep what a wrapper had added.
                self.rewards: Any = dict.fromkeys(self.rewards, 0)
            returned = super().step(action)
            if is_move_in_turn:
                self.__note(self.rewards, self.terminations, self.truncations, self.infos)
            elif action is not None:
                self.__note(*returned[1:])
            return returned

        def __note(self, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> None:
            own = [float(np.sum(rewards.get(agent, 0))) for agent in self.possible_agents]
            if len(own) == 2:  # A wrapper may hide further agents.
                self.__lead += own[0] - own[1]
                is_over = any(terminations.values()) or any(truncations.values())
                for agent in infos:
                    infos[agent] = {**infos[agent], _LEAD: self.__lead, _IS_OVER: is_over}

    return Counting


def _judged(episode: Episode, side: int) -> Episode:
    if episode.failure:
        return episode
    info = dict(episode.info)
    lead, is_over = info.pop(_LEAD, None), info.pop(_IS_OVER, False)
    # A wrapper that ends a game, as for an illegal move, also says who has won it.
    if lead is None or not (is_over or episode.hit_limit):
        first, second = np.nan_to_num(episode.returns)
        lead = first - second
    return episode._replace(reward=float(lead if side == 0 else -lead) / 2 + 0.0, info=info)


def share_of_stakes(episodes: Sequence[Episode]) -> float:
    """A policy's share of the points, where each game counts by its margin.

    In poker, the policy that wins the most hands is not the one that wins the most. A draw counts
    as the mean game that was decided. Games that all failed say nothing, and so count as a draw.
    """
    leads = np.array([episode.reward for episode in episodes if not episode.failure])
    if not leads.any():
        return 0.5
    return float(((leads / np.abs(leads[leads != 0]).mean() + 1) / 2).mean())


def summarise_match(
    games: Sequence[Game], episodes: Sequence[Episode], names: Sequence[str] = ()
) -> Match:
    """Count the games that did not fail, and with the agents' `names` those of each side too."""
    played = [pair for pair in zip(games, episodes, strict=True) if not pair[1].failure]
    sides = {
        name: summarise_match(*zip(*own, strict=True))
        for side, name in enumerate(names)
        if (own := [pair for pair in played if pair[0].side == side])
    }
    if not played:
        return Match(0, 0, 0, 0, math.nan, None, math.nan, sides, math.nan)
    leads = np.array([episode.reward for _, episode in played])
    points = (np.sign(leads) + 1) / 2
    wins, draws, losses = (int((points == each).sum()) for each in (1, 0.5, 0))
    # Games that share a seed are not independent, so their deviations are added up first.
    _, pairs = np.unique([game.seed for game, _ in played], return_inverse=True)
    deviations = np.bincount(pairs, points - points.mean())
    count, stderr = len(deviations), None
    if count > 1:
        stderr = math.sqrt(deviations @ deviations * count / (count - 1)) / len(points)
    length = sum(episode.steps for _, episode in played) / len(played)
    share, lead = float(points.mean()), float(leads.mean())
    return Match(len(played), wins, draws, losses, share, stderr, length, sides, lead)
