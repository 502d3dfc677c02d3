"""Games in play, and what chooses their agents' actions: a network, chance, or a script.

Rollouts and whole games both stand on this. A player is called once for all its agents that have
the turn, in any game.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from roving import RovingError
from roving.rl._collect.evaluator import Episode, failed_episode
from roving.rl._envs.batch import Ending, reported_info, unsound_clearer
from roving.rl._envs.errors import BadEnvOutput, summarise
from roving.rl._envs.games import IDLE, TURN, Games
from roving.rl._math.arrays import Array, Vector
from roving.rl._policy import distributions, masks
from roving.rl._policy.flat import batch_decoder, bin_chooser
from roving.rl._policy.layers import BY_ROWS, NUMPY, Architecture, Layers
from roving.rl._policy.policy import DEFAULT_ACTION_STD, Policy
from roving.rl._policy.spaces import Actions, BinnedActions, BoxActions, Discrete, plain_actions
from roving.rl._policy.team import RANDOM, Member, Script
from roving.rl._settings import EnvSpec

_BLOCK = 16
_NO_BOUND = 1e30


class InPlay:
    """Some games, with their time limit and what each episode has come to so far."""

    def __init__(self, games: Games, limit: int) -> None:
        self.games, self._limit, shape = games, limit, games.status.shape
        self.seeds, self.lengths = np.zeros((2, shape[0]), np.int64)
        self.returns, self.took_part = np.zeros(shape), np.zeros(shape, bool)
        self.states = np.zeros((*shape, 0), np.float32)
        """Each agent's recurrent state."""
        self.actions = np.zeros((*shape, games.agents.action_width))
        self._cut_short = set[int]()
        self._clear_unsound = unsound_clearer(games)

    def widen_states(self, size: int) -> None:
        if (lacking := size - self.states.shape[2]) > 0:
            self.states = np.pad(self.states, ((0, 0), (0, 0), (0, lacking)))

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        """Begin an episode in some games, and return the errors of those that failed to."""
        games, chosen = self.games, np.array(list(seeds))
        self.seeds[chosen] = list(seeds.values())
        for each in games.status, games.rewards, self.lengths, self.returns, self.states:
            each[chosen] = 0
        self.took_part[chosen] = False
        self._cut_short -= seeds.keys()
        errors: dict[int, Any] = dict(games.reset(seeds))
        self._take_rewards(errors)
        games.status[chosen] = games.status[chosen] == TURN
        return errors

    def step(self, is_active: Array) -> tuple[dict[int, Ending], Array]:
        """Make the `actions` in the active games. Returns their ends, and each agent's reward."""
        games = self.games
        games.status[is_active] = IDLE
        endings = games.step(self.actions, set(np.flatnonzero(~is_active).tolist()))
        self.lengths += is_active
        for game in np.flatnonzero(is_active & (self.lengths >= self._limit)).tolist():
            if game not in endings:
                try:
                    games.truncate(game)
                    endings[game] = "truncated"
                    self._cut_short.add(game)
                except (Exception, SystemExit) as error:
                    endings[game] = error
        return endings, self._take_rewards(endings)

    def _take_rewards(self, endings: dict[int, Ending]) -> Array:
        """Fail the games whose observations are not finite, and count the others' rewards."""
        games = self.games
        for game in self._clear_unsound():
            endings[game] = BadEnvOutput.observation()
        for game, ending in endings.items():
            if isinstance(ending, BaseException):
                games.status[game] = IDLE
                games.discard(game)
        rewards = games.take_rewards()
        self.returns += rewards
        self.took_part |= games.status != IDLE
        return rewards

    def episode(self, game: int, ending: Ending, env_spec: EnvSpec, counts: list[bool]) -> Episode:
        """Report an episode that has ended. Its reward is the mean of the agents that count."""
        steps = self.lengths.item(game)
        if isinstance(ending, BaseException):
            return failed_episode(ending, steps, self.seeds.item(game))
        pairs = zip(self.returns[game].tolist(), self.took_part[game].tolist(), strict=True)
        returns = tuple(total if took_part else math.nan for total, took_part in pairs)
        own = [x for x, is_own in zip(returns, counts, strict=True) if is_own and x == x]
        info = reported_info(self.games.last_info(game), env_spec.info_keys)
        mean, hit_limit = sum(own) / max(len(own), 1), game in self._cut_short
        return Episode(mean, steps, hit_limit, info=info, returns=returns)


def with_returns_by_policy(episode: Episode, policies: Sequence[str]) -> Episode:
    """Add the mean return of each policy's agents. `policies` has a name for each agent."""
    returns: dict[str, list[float]] = {}
    for name, total in zip(policies, episode.returns, strict=False):  # A failure has none.
        if not math.isnan(total):
            returns.setdefault(name, []).append(total)
    return episode._replace(policies={name: sum(x) / len(x) for name, x in returns.items()})


def unit_noise(space: Actions, rng: np.random.Generator, rows: int) -> Array:
    """Draw noise from which any player can sample actions in `space`."""
    return distributions.noise(plain_actions(space), np.float32(0), rng, rows)


def noise_for(spaces: Sequence[Actions], rows: int, count: int) -> Array:
    """An array with room for the `unit_noise` of every agent of `count` games."""
    return np.zeros((rows, count, len(spaces), max(space.size for space in spaces)), np.float32)


class Player(ABC):
    """Chooses the actions of some agents, which all have the same spaces."""

    state_size = 0
    """The numbers that it keeps for each agent in `InPlay.states`."""
    architecture: Architecture | None = None
    """That of its network, which says how it reads observations."""

    @abstractmethod
    def act(self, play: InPlay, games: Array, agents: Array, noise: Array) -> Array:
        """Return an action for each agent that the indices name, given `unit_noise` for each."""

    def move(self, play: InPlay, games: Array, agents: Array, noise: Array) -> None:
        """Put the actions that `act` gives into `play.actions`."""
        actions = self.act(play, games, agents, noise).reshape(len(games), -1)
        play.actions[games, agents, : actions.shape[1]] = actions


class NetworkPlayer(Player):
    """Plays a policy. With a `std` it samples, and that is the deviation of a Box's outputs.

    A row's outputs do not depend on the other rows, unless `products` is "any". With "blocks", each
    row has its game's place in a matrix product of a fixed shape, which is quicker for many.
    """

    def __init__(
        self,
        policy: Policy,
        std: float | Vector | None = None,
        products: str = "rows",
        first_game: int = 0,
    ) -> None:
        self.architecture = architecture = policy.architecture
        self._std, self._first_game = std, first_game
        self.state_size, self._size = architecture.state_size, architecture.observations.size
        backends = {"rows": BY_ROWS, "any": NUMPY, "blocks": NUMPY._replace(dot=self._dot)}
        self._layers = Layers(architecture, backends[products])
        self._in_blocks = products == "blocks"
        self._weights = architecture.tensors(policy.parameters)
        self._normaliser = policy.observation_mean, policy.observation_scale
        self.space, self._choose_bins = architecture.actions, None
        if isinstance(bins := self.space, BinnedActions):
            self.space, self._choose_bins = bins.box, bin_chooser(bins)
        self._decode = batch_decoder(self.space)
        self.last: tuple[Array, Array]
        """The outputs of the last call, without their noise and with it."""

    def act(self, play: InPlay, games: Array, agents: Array, noise: Array) -> Array:
        rows, size = play.games.observations[games, agents, : self._size], self.state_size
        if self._in_blocks:
            self._places = _places((games + self._first_game) % _BLOCK)
        x = self._layers.normalise(rows, *self._normaliser)
        state = play.states[games, agents, :size] if size else rows[:, :0]
        outputs, state = self._layers.outputs(self._weights, x, state)
        if size:
            play.states[games, agents, :size] = state
        noisy = outputs = self._choose_bins(outputs) if self._choose_bins else outputs
        if self._std is not None:
            noise = noise[:, : self.space.size]
            is_box = isinstance(self.space, BoxActions)
            noisy = distributions.noisy(self.space, outputs, noise * self._std if is_box else noise)
        self.last = outputs, noisy
        return self._decode(noisy)

    def _dot(self, x: Array, weight: Array) -> Array:
        places = self._places
        blocks = np.zeros((places.max() // _BLOCK + 1, _BLOCK, x.shape[1]), x.dtype)
        blocks.reshape(-1, x.shape[1])[places] = x
        return np.matmul(blocks, weight.T).reshape(-1, len(weight))[places]


def _places(within: Array) -> Array:
    """Give each row its place `within` the first block in which that is still free."""
    order = np.argsort(within, kind="stable")
    ordered, places = within[order], np.empty_like(within)
    places[order] = (np.arange(len(order)) - np.searchsorted(ordered, ordered)) * _BLOCK + ordered
    return places


class RandomPlayer(Player):
    """Takes any action that is allowed. In a Box, it is uniform where there are bounds."""

    def act(self, play: InPlay, games: Array, agents: Array, noise: Array) -> Array:
        known, actions = play.games.agents, play.actions[games, agents]
        for agent in np.unique(agents).tolist():
            seen, space = known.observations[agent], plain_actions(known.actions[agent])
            outputs = noise[own := agents == agent, : space.size]
            if isinstance(space, BoxActions):
                low, high = np.array(space.low), np.array(space.high)
                shares = 0.5 + 0.5 * np.vectorize(math.erf)(outputs / math.sqrt(2))
                outputs = np.where(high - low < _NO_BOUND, low + shares * (high - low), outputs)
            rows = play.games.observations[games[own], agent, : seen.size]
            chosen = batch_decoder(space)(masks.apply(seen, rows, outputs)).reshape(len(rows), -1)
            actions[own, : chosen.shape[1]] = chosen
        return actions


class ScriptPlayer(Player):
    """Calls the user's function for each agent."""

    def __init__(self, script: Script) -> None:
        self._name = script.label.partition("#")[0]
        self._function, self._takes = script.loaded()

    def act(self, play: InPlay, games: Array, agents: Array, noise: Array) -> Array:
        known, actions = play.games.agents, play.actions[games, agents]
        for row, game, agent in zip(actions, games.tolist(), agents.tolist(), strict=True):
            (observation, mask), name = play.games.shown(game, agent), known.names[agent]
            offered: dict[str, Any] = {"mask": mask, "agent": name}
            if "rng" in self._takes:
                seed = [play.seeds[game], play.lengths[game], agent]
                offered["rng"] = np.random.default_rng(seed)
            try:
                action = self._function(observation, **{key: offered[key] for key in self._takes})
            except Exception as error:
                raise RovingError(
                    f"The scripted policy {self._name} raised {summarise(error)} as it played "
                    f"{name}. Mend it, then run this again."
                ) from error
            numbers = _flat_action(plain_actions(known.actions[agent]), action, mask)
            if numbers is None:
                raise RovingError(
                    f"The scripted policy {self._name} chose {action!r} for {name}. It must return "
                    "a member of the agent's action space that its mask, if it has one, allows."
                )
            row[: numbers.size] = numbers
        return actions


def _flat_action(space: Any, action: Any, mask: Array | None) -> Array | None:
    """The numbers in an action, or None if it is not one that can be taken."""
    try:
        numbers = np.asarray(action, np.float64).reshape(math.prod(space.shape))
    except (TypeError, ValueError):
        return None
    if isinstance(space, Discrete):
        index = numbers[0] - space.start
        if index not in range(space.size) or not (mask is None or mask[int(index)]):
            return None
    return numbers if np.isfinite(numbers).all() else None


def player_of(member: Member | Player, *, stochastic: bool = False, **products: Any) -> Player:
    """The player for a policy or a script. A policy takes its best actions unless `stochastic`."""
    if isinstance(member, Player):
        return member
    if isinstance(member, Script):
        return RandomPlayer() if member == RANDOM else ScriptPlayer(member)
    std = DEFAULT_ACTION_STD if member.action_std is None else member.action_std
    return NetworkPlayer(member, std if stochastic else None, **products)
