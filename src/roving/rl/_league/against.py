"""`against=` and `roving eval --against`: who a policy plays, and the match in this process."""

import os
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from roving import UsageError
from roving.rl._algorithms.policy_map import refuse_misfit
from roving.rl._collect.evaluation import Returns, report
from roving.rl._envs.environment import Environment
from roving.rl._league.matches import (
    OPENING_MOVES,
    Game,
    Match,
    Rules,
    games_for,
    sides_of,
    summarise_match,
)
from roving.rl._league.terminal import play_with_person
from roving.rl._policy.policy import Policy
from roving.rl._policy.team import RANDOM, Member, Script, member_for
from roving.rl._policy_files import load_saved
from roving.rl._settings import EnvSpec
from roving.rl._training.functions import label_of
from roving.settings import parse

Against = str | os.PathLike[str] | Policy | Callable[..., Any]

_HUMAN = "human"


class Rival(NamedTuple):
    """The other side of a match."""

    name: str
    member: Member | None
    """None stands for a person at the terminal."""
    opening: int
    is_match: bool = True
    """Whether the result is a `Match`, and not the policy's `Returns`."""

    @classmethod
    def parse(cls, against: Against | None, opening_moves: object) -> "Rival | None":
        opening = parse("opening_moves", opening_moves, Annotated[int, Meta(ge=0)] | None)
        if against is None:
            if opening is not None:
                raise UsageError("Opening moves are those of a match. Say who it is against.")
            return None
        member = None if against == _HUMAN else _member(against)
        if opening is None:
            opening = OPENING_MOVES if isinstance(member, Policy) else 0
        return cls("you" if member is None else str(against), member, opening)

    def games(self, policy: Policy, environment: Environment, seeds: Sequence[int]) -> list[Game]:
        """The games of the match, once it is known that it can be played."""
        agents = environment.agents
        if not agents or len(agents.names) != 2:
            raise UsageError(
                f"A match needs a game of two agents, and {environment.name} has "
                f"{len(agents.names) if agents else 'one'}. Evaluate it against nobody."
            )
        sides = sides_of(policy, agents)
        if self.member is None:  # The person begins, and must not be dealt a hand twice.
            return [Game(seed, sides[(n + 1) % len(sides)]) for n, seed in enumerate(seeds)]
        if isinstance(self.member, Policy):
            try:
                for side in sides:
                    refuse_misfit(member_for(self.member, agents.names[1 - side]), agents, 1 - side)
            except UsageError as error:
                raise UsageError(f"{self.name} cannot play {environment.name}. {error}") from None
        return games_for(seeds, sides)

    def play(
        self,
        policy: Policy,
        environment: Environment,
        env_spec: EnvSpec,
        seeds: Sequence[int],
        stochastic: bool,
    ) -> Match | Returns:
        games = self.games(policy, environment, seeds)
        assert environment.agents
        rules = Rules(environment.make, environment.agents, env_spec)
        options = {"stochastic": stochastic, "opening": self.opening}
        if self.member is None:
            episodes = play_with_person(rules, policy, games, **options)
        else:
            episodes = rules.play(policy, self.member, games, **options)
        if not self.is_match:
            return report(environment.name, episodes)
        if episodes:
            report(environment.name, episodes)
        return summarise_match(games[: len(episodes)], episodes, environment.agents.names)


def _member(against: Against) -> Member:
    if against == RANDOM.label:
        return RANDOM
    if isinstance(against, Policy):
        if not against._has_network:
            raise UsageError(f"against cannot be a {type(against).__name__}. Give its act method.")
        return against
    if callable(against):
        return Script(label_of(against), against)
    if not isinstance(against, str | os.PathLike):
        raise UsageError(
            f"against cannot be {against!r}. Give random, human, a run, a policy or a function."
        )
    if isinstance(against, str) and ":" in against and not os.path.exists(against):
        return Script(against)
    return load_saved(against).policy
