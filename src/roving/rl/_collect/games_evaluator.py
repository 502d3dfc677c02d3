"""Play whole episodes of several agents, for evaluations, matches and evolution.

As with one agent, an episode depends only on its players and its seed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from roving.rl._collect.evaluator import Episode, EpisodeSpec, Population
from roving.rl._collect.players import (
    InPlay,
    NetworkPlayer,
    Player,
    RandomPlayer,
    noise_for,
    player_of,
    unit_noise,
    with_returns_by_policy,
)
from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import Ending
from roving.rl._envs.games import TURN, Games
from roving.rl._envs.pettingzoo import make_copies
from roving.rl._math.arrays import Array
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator, seed_globals
from roving.rl._policy.flat import output_std
from roving.rl._policy.policy import Policy
from roving.rl._policy.team import RANDOM, Member, Script, Team, member_for
from roving.rl._settings import EnvSpec

_NOISE_ROWS = 64
_MOST_COPIES, _MOST_FAST_GAMES = 8, 256


@np.errstate(all="ignore")  # A number that is not finite is reported as the environment's.
def play_games(
    games: Games,
    players: Sequence[Player],
    seeds: Sequence[int],
    env_spec: EnvSpec,
    *,
    opening: int = 0,
    cutoff: int | None = None,
    counts: Sequence[bool] | None = None,
    watch: Callable[[InPlay, Array], None] | None = None,
) -> list[Episode]:
    """Play an episode for each seed at once, each in a game of its own.

    Args:
        games: At least as many as there are seeds.
        players: One for each agent.
        seeds: They decide the games, and the players' noise.
        env_spec: Has the time limit and the keys of the info to report.
        opening: So many of the first steps are taken at random.
        cutoff: A further limit on the steps.
        counts: Whether each agent's return counts in an episode's reward. By default, all do.
        watch: Gets the games and the agents' rewards, after the reset and after each step.
    """
    play = InPlay(games, min(env_spec.episode_steps, cutoff or env_spec.episode_steps))
    play.widen_states(max(player.state_size for player in players))
    rngs = [generator(seed, Stream.ACTIONS) for seed in seeds]
    spaces, counted = games.agents.actions, list(counts or [True] * len(players))
    seats = {player: np.array([each is player for each in players]) for player in players}
    at_random: dict[Player, Array] = {RandomPlayer(): np.ones(len(players), bool)}
    is_active, episodes = np.arange(len(games.status)) < len(seeds), dict[int, Episode]()
    endings: Mapping[int, Ending] = play.reset(dict(enumerate(seeds)))
    rewards, steps = play.returns, 0
    while True:
        for game, ending in endings.items():
            episodes[game], is_active[game] = play.episode(game, ending, env_spec, counted), False
        if watch:
            watch(play, rewards)
        if not is_active.any():
            return [episodes[game] for game in range(len(seeds))]
        if steps % _NOISE_ROWS == 0:
            noise = noise_for(spaces, _NOISE_ROWS, len(seeds))
            for game in np.flatnonzero(is_active).tolist():
                for agent, space in enumerate(spaces):
                    drawn = unit_noise(space, rngs[game], _NOISE_ROWS)
                    noise[:, game, agent, : drawn.shape[1]] = drawn
        has_turn = (games.status == TURN) & is_active[:, None]
        for player, own in (at_random if steps < opening else seats).items():
            where, who = np.nonzero(has_turn & own)
            if len(where):
                player.move(play, where, who, noise[steps % _NOISE_ROWS, where, who])
        (endings, rewards), steps = play.step(is_active), steps + 1


class GamesEvaluator:
    """Plays whole episodes of several agents. Evolution uses it as it does an `Evaluator`."""

    def __init__(
        self, make: Callable[[], Any], agents: Agents, env_spec: EnvSpec, *, tuned: bool = True
    ) -> None:
        self._make, self._agents, self.env_spec, self._tuned = make, agents, env_spec, tuned
        self._games: Games | None = None
        self._key: object = None

    def match(
        self,
        members: Sequence[Member | Player],
        seeds: Sequence[int],
        *,
        stochastic: bool = False,
        **options: Any,
    ) -> list[Episode]:
        """Play an episode for each seed, with a member for each agent.

        `options` are those of `play_games`.
        """
        made = {id(each): player_of(each, stochastic=stochastic) for each in members}
        players = [made[id(each)] for each in members]
        agents = self._agents.as_seen_by([player.architecture for player in players])
        fast = self._tuned and not any(map(needs_copies, members)) and agents.fast
        make = fast or partial(make_copies, self._make, self.env_spec.environment, agents)
        count = min(len(seeds), _MOST_FAST_GAMES if fast else _MOST_COPIES)
        if self._key != (agents, bool(fast)) or (self._games and len(self._games.status) < count):
            self.close()
        episodes, self._key = [], (agents, bool(fast))
        for first in range(0, len(seeds), count):
            games = self._games = self._games or make(count)
            seed_globals(seeds[first])
            some = seeds[first : first + count]
            episodes += play_games(games, players, some, self.env_spec, **options)
            if self.env_spec.rebuild_env:
                self.close()
        return episodes

    def play_all(self, population: Population, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        """Play an episode for each spec, with the variation of the policy that it names."""
        if population.noise or any(spec.observe for spec in specs):
            return [self._vary(population, spec) for spec in specs]
        return self.play_together(population.policy, [spec.seed for spec in specs])

    def close(self) -> None:
        games, self._games = self._games, None
        if games:
            games.close()

    def play_together(self, policy: Policy, seeds: Sequence[int], **options: Any) -> list[Episode]:
        """Play an episode for each seed with a run's policies. `options` are those of `match`."""
        names = self._agents.names
        members = [member_for(policy, name) for name in names]
        if not isinstance(policy, Team):
            return self.match(members, seeds, **options)
        own = [policy.agents[name] for name in names]
        counts = [name in policy.learnt for name in own]
        episodes = self.match(members, seeds, counts=counts, **options)
        return [with_returns_by_policy(episode, own) for episode in episodes]

    def _vary(self, population: Population, spec: EpisodeSpec) -> Episode:
        """Play an episode for evolution, in which one variation of a policy plays every agent."""
        policy, rows, signs = population.policy, [], 0
        if spec.distance:
            assert population.noise
            direction = population.noise.scaled(spec.direction, population.noise_scale)
            moved = policy.parameters + np.float32(spec.distance) * direction
            normaliser = policy.observation_mean, policy.observation_scale
            policy = Policy(policy.architecture, moved, *normaliser)

        def watch(play: InPlay, rewards: Array) -> None:
            nonlocal signs
            signs += int(np.sign(rewards[0].sum()))
            if spec.observe:
                rows.append(play.games.observations[0, play.games.status[0] == TURN])

        std = output_std(policy.architecture.actions, spec.action_std) if spec.action_std else None
        players = [NetworkPlayer(policy, std)] * len(self._agents.names)
        (episode,) = self.match(players, [spec.seed], cutoff=spec.cutoff, watch=watch)
        if spec.observe and not episode.failure:
            episode = episode._replace(observations=Moments.of(np.concatenate(rows)))
        return episode._replace(signs=signs)


def needs_copies(member: object) -> bool:
    """Whether a member needs observations as the environment gives them, as no fast path does."""
    return isinstance(member, Script) and member != RANDOM
