"""Self-play: one policy learns both sides of a game, against itself and against its past selves.

At each evaluation the policy plays a match against random play and one against each opponent. They
give it a rating, and say how hard each opponent now is. Then it becomes an opponent itself. All of
that follows from the run's seed, so it does not depend on the workers. Training games say nothing
of ratings, since their policies explore and change.

Workers keep nothing. A game's seed says which side, if any, a past policy takes. Each of those is a
shared value, so it crosses to a job once, and is freed when it leaves the pool.
"""

import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from roving import RovingError
from roving.pool import TaskTimeout
from roving.rl._algorithms.many_agents import AgentsState, ManyAgents
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.games_actor import OWN
from roving.rl._league import opponents as pool
from roving.rl._league.matches import OPENING_MOVES, Game, Rules, games_for, share_of_stakes
from roving.rl._league.opponents import Opponent, Opponents
from roving.rl._math.arrays import Array
from roving.rl._math.randomness import Stream, generator, seeds
from roving.rl._policy.policy import Policy
from roving.rl._policy.team import RANDOM, Member
from roving.rl._settings import Given
from roving.rl._training.algorithm import Evaluation, Iteration, RunConfig
from roving.runs import Checkpoint
from roving.settings import SettingError

# Each opponent in play costs a call of its network on every step.
_IN_PLAY = 2
_USUAL_GAMES = 40
# The win rate is measured on this many times the games of another match.
_TIMES_AGAINST_RANDOM = 4
_SHARES = 1000


class Drawn(NamedTuple):
    """The opponents of one batch, and the rule that gives each game its players and its opening.

    A game that outlasts the batch is finished by the opponent that is drawn for the same place.
    """

    members: Sequence[Member]
    past_share: float
    opening_moves: int

    def seat(self, seeds: Array) -> Array:
        rest, share = np.divmod(seeds, _SHARES)
        is_past, seats = share < self.past_share * _SHARES, np.full((len(seeds), 2), OWN)
        seats[is_past, rest[is_past] % 2] = rest[is_past] // 2 % _IN_PLAY
        return seats

    def opening(self, seeds: Array) -> Array:
        return seeds // (_SHARES * 2 * _IN_PLAY) % (self.opening_moves + 1)

    def policy(self, opponent: int) -> Member:
        return self.members[opponent]


class _Pairing(NamedTuple):
    """A match for a worker to play."""

    opponent: Member
    games: Sequence[Game]
    opening: int


class _Rated(NamedTuple):
    rating: float
    opponents: Opponents
    """With the points that the policy took against each."""
    against_random: list[Episode]


class SelfPlay(ManyAgents):
    """Runs an algorithm on a game of two sides. Its state's `league` holds the `Opponents`."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self._shared: dict[Policy, Policy] = {}
        """A handle for each opponent, so that it crosses to a job only once."""
        self._drawn: tuple[int, Drawn] | None = None

    def resolve(self, given: Given, preset: Given) -> RunConfig:
        name, count = self.environment.name, len(self._known.names)
        if count != 2:
            raise SettingError("self_play", f"self_play needs two agents, and {name} has {count}.")
        if self.settings.policies:
            message = "self_play has one policy for both sides, so policies cannot be given too."
            raise SettingError("self_play", f"{message} Drop one.")
        if self.settings.eval_every is None:
            raise SettingError(
                "eval_every",
                "Self-play rates and keeps a policy at each evaluation, so eval_every cannot be "
                "none. Raise it, or set self_play=false.",
            )
        changes: dict[str, Any] = {"self_play": True}
        if "eval_episodes" not in {*given, *preset}:
            changes["eval_episodes"] = _USUAL_GAMES
        config = dataclasses.replace(
            self.config, settings=structs.replace(self.settings, **changes)
        )
        return ManyAgents(config).resolve(given, preset)

    def initial_state(self) -> AgentsState:
        return super().initial_state()._replace(league=())

    def opponents(self, state: AgentsState) -> Drawn:
        (learner,), past, settings = state.learners.values(), state.league, self.settings
        if not self._drawn or self._drawn[0] != learner.version:
            members: list[Member] = [RANDOM] * _IN_PLAY
            if past:
                rng = generator(self.config.seed, Stream.OPPONENTS, learner.version)
                chosen = rng.choice(len(past), _IN_PLAY, p=pool.chances(past))
                members = [self._handle(past[index].policy) for index in chosen]
            self._drawn = (
                learner.version,
                Drawn(members, settings.past_share, settings.opening_moves),
            )
        return self._drawn[1]

    def iterate(
        self, state: AgentsState, iteration: int, evaluation: Sequence[EpisodeSpec]
    ) -> Iteration[AgentsState]:
        done = super().iterate(state, iteration, ())
        if evaluation:
            policy = self.policy(done.state)
            rating, past, episodes = self._rate(policy, iteration, state.league)
            past = pool.joined(past, Opponent(policy, iteration, rating), self.settings.opponents)
            self._shared = {each.policy: self._handle(each.policy) for each in past}
            evaluated = Evaluation(policy, iteration, episodes)
            done = dataclasses.replace(
                done, state=done.state._replace(league=past), evaluation=evaluated
            )
        metrics = {**done.metrics, "opponents": len(done.state.league)}
        return dataclasses.replace(done, metrics=metrics)

    def evaluate(self, policy: Policy, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        """Play against random play, from each side in turn."""
        pairing = _Pairing(RANDOM, games_for([spec.seed for spec in specs]), opening=0)
        return self._play(policy, [pairing])[0]

    def rating(self, state: AgentsState, policy: Policy, iteration: int) -> float:
        past: Opponents = state.league
        if past and past[-1].iteration == iteration:
            return past[-1].rating
        return self._rate(policy, iteration, past).rating

    def to_checkpoint(self, state: AgentsState) -> Checkpoint:
        learnt, past = super().to_checkpoint(state), pool.to_checkpoint(state.league)
        return Checkpoint({**learnt.tensors, **past.tensors}, {**learnt.facts, **past.facts})

    def from_checkpoint(self, checkpoint: Checkpoint) -> AgentsState:
        past = pool.stored_in(checkpoint, self.architecture)
        return super().from_checkpoint(checkpoint)._replace(league=past)

    def _rate(self, policy: Policy, iteration: int, past: Opponents) -> _Rated:
        count = self.settings.eval_episodes
        first = _TIMES_AGAINST_RANDOM * count
        drawn = seeds(self.config.seed, Stream.EVALUATION, iteration, first + count * len(past))
        pairings = [_Pairing(RANDOM, games_for(drawn[:first]), opening=0)]
        for each, start in zip(past, range(first, len(drawn), count), strict=True):
            games = games_for(drawn[start : start + count])
            pairings.append(_Pairing(self._handle(each.policy), games, OPENING_MOVES))
        played = self._play(policy, pairings)
        points, ratings = list(map(share_of_stakes, played)), [0, *(each.rating for each in past)]
        counts = [sum(not episode.failure for episode in match) for match in played]
        rating = pool.rating_from(ratings, points, counts)
        past = tuple(each._replace(points=x) for each, x in zip(past, points[1:], strict=True))
        return _Rated(rating, past, played[0])

    def _play(self, policy: Policy, pairings: Sequence[_Pairing]) -> list[list[Episode]]:
        play, seconds = partial(_play, self._rules, self._handle(policy)), self.stall_seconds
        try:
            return self._workers.map(play, pairings, batch_size=1, timeout=seconds)
        except TaskTimeout as error:
            raise RovingError(
                f"Environment {self.environment.name} took more than {seconds:g} s over a match. "
                "Look for a call that hangs, lower eval_episodes, or raise stall_seconds."
            ) from error

    def _handle(self, policy: Policy) -> Policy:
        if policy not in self._shared:
            self._shared[policy] = self._workers.share(policy)
        return self._shared[policy]

    @cached_property
    def _rules(self) -> Rules:
        rules = Rules(self.environment.make, self.agents, self.env_spec, self.config.options.tuned)
        return self._workers.share(rules)


def _play(rules: Rules, policy: Policy, pairings: list[_Pairing]) -> list[list[Episode]]:
    return [
        rules.play(policy, each.opponent, each.games, opening=each.opening) for each in pairings
    ]
