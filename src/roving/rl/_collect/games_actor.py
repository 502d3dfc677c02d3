"""A worker's side of collecting rollouts from games of several agents.

Each learnt policy has a grid of its own, as rollout.py describes it, with a column for each of its
agents in each game. A column gains a row only when its agent acts, so taking turns leaves no gaps.
A game is paused once an agent has the turn whose column is full.

Another agent may then have acted, and still wait for its reward. That step is *open*. Its row is
not valid here, and only gives the step before it a value. It is the first row of the next rollout.

    row                0    1    2    3                 0    1    2    3
    first player       a0   a1   a2   a3    and next    a3   a4   c0   c1
    second player      b0   b1   b2   .                 b2   b3   d0   .

Here T is 3, and the game is paused as the first player sees a3. The second player's step b2 is
open, and a3 may yet win the game. So b2 is learnt from in the next rollout, with its whole reward.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from roving.rl._collect.actor import MOST_FAILED_RESETS, BaseActor
from roving.rl._collect.behaviour import Draws
from roving.rl._collect.evaluator import Episode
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
from roving.rl._collect.rollout import Parameters, Rollout, RolloutArrays, RolloutSpec
from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import Ending, EnvCall
from roving.rl._envs.games import TERMINATED, TRUNCATED, TURN, Games
from roving.rl._math.arrays import Array
from roving.rl._policy import distributions
from roving.rl._policy.flat import packed
from roving.rl._policy.model import LOG_STD, Model
from roving.rl._policy.team import Member
from roving.rl._settings import EnvSpec

OWN = -1
"""In place of an opponent's id, this says that an agent is played by its usual policy."""

_NOISE_ROWS = 32
# A game whose learners seldom act is paused after this many steps for each row and agent.
_MOST_STEPS_A_ROW = 4


class Matchmaker(Protocol):
    """Chooses opponents to play in place of some agents' usual policies.

    Their steps are not learnt from.
    """

    def seat(self, seeds: Array) -> Array:
        """An id or `OWN` for each agent of each new episode, which depends on its seed alone."""

    def opening(self, seeds: Array) -> Array:
        """How many of each new episode's first steps are random, and are not learnt from."""

    def policy(self, opponent: int) -> Member:
        """The opponent that has this id in this rollout."""


class Seating(NamedTuple):
    """Which policy plays each agent in a run."""

    agents: Agents
    policies: tuple[str, ...]
    """The name of each agent's policy."""
    models: Mapping[str, Model]
    """The models of those that are learnt."""
    may_be_fast: bool


class Lineup(NamedTuple):
    """What the driver sends with each request."""

    version: int
    learnt: Mapping[str, Parameters]
    fixed: Mapping[str, Member] = {}
    opponents: Matchmaker | None = None


GameCursors = dict[str, Array]
"""Where some games stand. Each array has a row for each game."""


class _Grid:
    """One learnt policy's rollout, as it is filled."""

    def __init__(self, name: str, seating: Seating, spec: RolloutSpec, count: int) -> None:
        self.model, self._spec, agents = seating.models[name], spec, seating.agents
        self.agents = np.flatnonzero(np.array(seating.policies) == name)
        architecture, first = self.model.architecture, self.agents[0]
        self._space, self._is_pixels = architecture.observations, agents.pixels[first]
        self._size = self._space.size + agents.shows_state * agents.state_size
        shape, row = (count, len(self.agents)), self._stored(np.zeros(self._size, np.float32))
        self.open = {
            "is_open": np.zeros(shape, bool),
            "observations": np.zeros((*shape, row.size), row.dtype),
            "actions": np.zeros((*shape, architecture.actions.size), np.float32),
            "log_probs": np.zeros(shape, np.float32),
            "states": np.zeros((*shape, architecture.state_size), np.float32),
            "sums": np.zeros(shape),
        }
        """Each column's open step, the recurrent state before it, and the discounted sum so far."""
        self._open = {k: v.reshape(count * shape[1], *v.shape[2:]) for k, v in self.open.items()}

    def _stored(self, rows: Array) -> Array:
        return rows.astype(np.uint8) if self._is_pixels else packed(self._space, rows)

    def begin(self, parameters: Parameters, **products: Any) -> None:
        """Start a rollout, with the open steps as its first row."""
        policy = self.model.policy(*parameters[:3])
        std = 1.0 if policy.action_std is None else policy.action_std
        self.player, self._parameters = NetworkPlayer(policy, std, **products), parameters
        rows, is_open = self._spec.steps, self._open["is_open"]
        self._grids = {}
        for name in "observations", "actions", "log_probs":
            # The row after a truncated episode's last observation may be two beyond the last.
            carried = self._open[name]
            self._grids[name] = np.zeros((rows + 2, *carried.shape), carried.dtype)
            self._grids[name][0, is_open] = carried[is_open]
        self._rewards, self._discounted = np.zeros((2, rows, len(is_open)), np.float32)
        self._statuses = np.zeros((rows, len(is_open)), np.int8)
        self.rows = is_open.astype(np.int64)
        """Each column's first free row."""
        self._first_states = self._open["states"] * is_open[:, None]
        self._taken: list[tuple[Array, ...]] = []

    def show(self, columns: Array, observations: Array) -> Array:
        """Write the next observation of some columns, and return whether each is full."""
        rows = self.rows[columns]
        self._grids["observations"][rows, columns] = self._stored(observations[:, : self._size])
        return rows >= self._spec.steps

    def act(self, play: InPlay, games: Array, agents: Array, columns: Array, noise: Array) -> None:
        rows = self.rows[columns]
        if size := self.player.state_size:
            states = self._open["states"][columns] = play.states[games, agents, :size]
            self._first_states[columns[rows == 0]] = states[rows == 0]
        self.player.move(play, games, agents, noise)
        self._taken.append((rows, columns, *self.player.last))
        self.rows[columns], self._open["is_open"][columns] = rows + 1, True

    def close(self, columns: Array, statuses: Array, rewards: Array, shown: Array) -> None:
        """End the open steps of these columns. `shown` has the observations of those truncated."""
        spec, rows, sums = self._spec, self.rows[columns] - 1, self._open["sums"]
        if spec.reward_clip:
            rewards = rewards.clip(-spec.reward_clip, spec.reward_clip)
        self._rewards[rows, columns], self._statuses[rows, columns] = rewards, statuses
        discounted = self._discounted[rows, columns] = spec.gamma * sums[columns] + rewards
        sums[columns], self._open["is_open"][columns] = discounted * (statuses == TURN), False
        if len(shown):
            self.show(truncated := columns[statuses == TRUNCATED], shown)
            self.rows[truncated] += 1

    def is_open(self, columns: Array) -> Array:
        return self._open["is_open"][columns]

    def abandon(self, games: Array | int) -> None:
        """Drop the open steps of some games. Each still gives the step before it a value."""
        self.open["is_open"][games], self.open["sums"][games] = False, 0

    def finish(self) -> Rollout:
        grids, steps, space = self._grids, self._spec.steps, self.player.space
        if self._taken:
            rows, columns, outputs, noisy = map(np.concatenate, zip(*self._taken, strict=True))
            actions = grids["actions"][rows, columns] = distributions.chosen(space, noisy)
            log_std = self.model.weights(self._parameters.vector).get(LOG_STD)
            log_probs = distributions.log_probs(space, outputs, log_std, actions)
            grids["log_probs"][rows, columns] = log_probs
        columns = np.flatnonzero(self._open["is_open"])
        for name, grid in grids.items():
            self._open[name][columns] = grid[self.rows[columns] - 1, columns]
        arrays = RolloutArrays(
            grids["observations"][: steps + 1],
            grids["actions"][:steps],
            grids["log_probs"][:steps],
            self._rewards,
            self._statuses == TERMINATED,
            self._statuses != 0,
            self._first_states[None],
        )
        version, truncated = self._parameters.version, self._statuses == TRUNCATED
        return Rollout(arrays, self._discounted, version, [], None, truncated)


class GamesActor(BaseActor[Games]):
    """Fills a rollout for each learnt policy from some games."""

    def __init__(self, games: Games, seating: Seating, spec: RolloutSpec, env_spec: EnvSpec):
        super().__init__(games, spec, env_spec)
        self._seating = seating
        self._play, shape = InPlay(games, env_spec.episode_steps), games.status.shape
        self._grids = {name: _Grid(name, seating, spec, shape[0]) for name in seating.models}
        self._seats = {name: np.array(seating.policies) == name for name in seating.policies}
        self._is_learnt = [name in seating.models for name in seating.policies]
        self._has_several = len(self._seats) > 1
        self._opponents, self._openings = np.full(shape, OWN), np.zeros(shape[0], np.int64)
        self._places = np.zeros(shape, np.int64)
        """Which of its policy's columns in the game each agent has."""
        self._widths = np.array([self._seats[name].sum() for name in seating.policies])
        self._histories: list[list[tuple[int, Array]]] = [[] for _ in range(shape[0])]
        """Each episode's actions, in parts, each with the number of the last call before it."""

    @np.errstate(all="ignore")  # A number that is not finite is reported as the environment's.
    def roll_out(self, lineup: Lineup, draws: Draws, epsilon: float = 0) -> Rollout:
        """Collect a rollout, whose `by_policy` has the grid of each learnt policy."""
        play, (count, width) = self._play, self._opponents.shape
        self._take_seats(lineup, draws)
        self._episodes: list[tuple[int, Episode]] = []
        firsts, lasts, actions = np.zeros(count, int), np.zeros(count, int), []
        self._begin(self._unbegun, draws.seeds(1)[0])
        self._unbegun, is_active = [], np.ones(count, bool)
        most = _MOST_STEPS_A_ROW * self._spec.steps * width
        for step in range(most + 1):
            self._show_turns(is_active)
            if step == most or not is_active.any():
                break
            if step % _NOISE_ROWS == 0:
                noise, seeds = self._draw(draws)
            self._act(is_active, noise[step % _NOISE_ROWS])
            if draws.is_exact:
                actions.append(play.actions.copy())
                lasts[is_active] = step + 1
            endings, rewards = play.step(is_active)
            self._close_steps(is_active, rewards)
            if endings:
                self._note(endings)
                self._begin(ended := list(endings), seeds[step % _NOISE_ROWS])
                firsts[ended] = step + 1
        if draws.is_exact:
            grid = np.array(actions)
            for game, history in enumerate(self._histories):
                history.append((self.last_call, grid[firsts[game] : lasts[game], game].copy()))
        rollouts = {name: grid.finish() for name, grid in self._grids.items()}
        # By game, so that their order is the same on any workers.
        episodes = [episode for _, episode in sorted(self._episodes, key=lambda each: each[0])]
        return Rollout.of_policies(rollouts, episodes)

    def _take_seats(self, lineup: Lineup, draws: Draws) -> None:
        products = ("rows" if draws.block == 1 else "blocks") if draws.is_exact else "any"
        self._lineup = lineup
        self._products: dict[str, Any] = {"products": products, "first_game": draws.indices.start}
        for name, grid in self._grids.items():
            grid.begin(lineup.learnt[name], **self._products)
        self._fixed = {k: player_of(each, **self._products) for k, each in lineup.fixed.items()}
        self._others: dict[int, Player] = {}
        for player in (*self._fixed.values(), *(grid.player for grid in self._grids.values())):
            self._play.widen_states(player.state_size)

    def _draw(self, draws: Draws) -> tuple[Array, Array]:
        """Draw noise and seeds for the next steps, whoever turns out to need them."""
        spaces = self.envs.agents.actions
        noise = noise_for(spaces, _NOISE_ROWS, len(self._opponents))
        for agent, space in enumerate(spaces):
            drawn = draws.grid(partial(unit_noise, space), _NOISE_ROWS)
            noise[:, :, agent, : drawn.shape[2]] = drawn
        return noise, draws.seeds(_NOISE_ROWS)

    def _learners(self, name: str, among: Array) -> tuple[Array, Array, Array]:
        """The games, agents and columns of those `among` all agents that this policy plays."""
        games, agents = np.nonzero(among & self._seats[name] if self._has_several else among)
        return games, agents, games * self._widths[agents] + self._places[games, agents]

    def _show_turns(self, is_active: Array) -> None:
        """Write the observation of each learner whose turn it is, and pause the full games."""
        among = (self.envs.status == TURN) & (self._opponents == OWN) & is_active[:, None]
        for name, grid in self._grids.items():
            games, agents, columns = self._learners(name, among)
            is_active[games[grid.show(columns, self.envs.observations[games, agents])]] = False

    def _act(self, is_active: Array, noise: Array) -> None:
        play, has_turn = self._play, (self.envs.status == TURN) & is_active[:, None]
        if self._lineup.opponents:
            is_opening = (play.lengths < self._openings)[:, None]
            games, agents = np.nonzero(has_turn & is_opening)
            if len(games):
                RandomPlayer().move(play, games, agents, noise[games, agents])
            has_turn &= ~is_opening
        own = has_turn & (self._opponents == OWN)
        for name in self._seats:
            games, agents, columns = self._learners(name, own)
            if len(games) and name in self._grids:
                self._grids[name].act(play, games, agents, columns, noise[games, agents])
            elif len(games):
                self._fixed[name].move(play, games, agents, noise[games, agents])
        if opponents := self._lineup.opponents:
            games, agents = np.nonzero(has_turn & ~own)
            ids = self._opponents[games, agents]
            for each in np.unique(ids).tolist():
                if each not in self._others:
                    member = opponents.policy(each)
                    self._others[each] = player_of(member, stochastic=True, **self._products)
                    play.widen_states(self._others[each].state_size)
                where, who = games[ids == each], agents[ids == each]
                self._others[each].move(play, where, who, noise[where, who])

    def _close_steps(self, is_active: Array, rewards: Array) -> None:
        """End the open step of each learner whose turn has come, or whose episode has ended."""
        status, observations = self.envs.status, self.envs.observations
        among = (status != 0) & (self._opponents == OWN) & is_active[:, None]
        for name, grid in self._grids.items():
            found = self._learners(name, among)
            is_open = grid.is_open(found[2])  # An agent that has only just joined has no step.
            games, agents, columns = (each[is_open] for each in found)
            statuses = status[games, agents]
            truncated = statuses == TRUNCATED
            shown = observations[games[truncated], agents[truncated]]
            grid.close(columns, statuses, rewards[games, agents], shown)
        if self._play.states.size:
            self._play.states[status > TURN] = 0

    def _note(self, endings: Mapping[int, Ending]) -> None:
        for game, ending in endings.items():
            opponents = self._opponents[game].tolist()
            pairs = zip(self._is_learnt, opponents, strict=True)
            counts = [is_learnt and each == OWN for is_learnt, each in pairs]
            episode = self._play.episode(game, ending, self._env_spec, counts)
            if self._has_several:
                episode = with_returns_by_policy(episode, self._seating.policies)
            self._episodes.append((game, episode))

    def _begin(self, games: list[int], seeds: Array) -> None:
        """Begin an episode in each of these games, with a new seed after each failure."""
        if not games:
            return None
        failed: Mapping[int, Any] = dict.fromkeys(games)
        for attempt in range(MOST_FAILED_RESETS):
            failed = self._play.reset({game: seeds.item(game) ^ attempt for game in failed})
            self._note(failed)
            if not failed:
                return self._seat(np.array(games))
        raise self._never_began(self._episodes[-1][1])

    def _seat(self, games: Array) -> None:
        """Choose the opponents of new episodes, and give their learners the emptiest columns."""
        opponents, seeds = self._lineup.opponents, self._play.seeds[games]
        self._opponents[games] = opponents.seat(seeds) if opponents else OWN
        self._openings[games] = opponents.opening(seeds) if opponents else 0
        for game in games.tolist():
            self._histories[game] = []
        for grid in self._grids.values():
            grid.abandon(games)
            is_other = self._opponents[games][:, grid.agents] != OWN
            order = grid.agents[is_other.argsort(axis=1, kind="stable")]
            rows = grid.rows.reshape(-1, len(grid.agents))[games]
            self._places[games[:, None], order] = rows.argsort(axis=1, kind="stable")

    def _kept(self) -> GameCursors:
        """The arrays that playing the episodes again does not bring back."""
        opened = {f"{n}.{k}": v for n, grid in self._grids.items() for k, v in grid.open.items()}
        return opened | {
            "opponents": self._opponents,
            "openings": self._openings,
            "places": self._places,
        }

    def cursors(self) -> GameCursors:
        play, histories = self._play, np.empty(len(self._histories), object)
        for game, history in enumerate(self._histories):
            histories[game] = list(history)
        arrays: GameCursors = {
            "seeds": play.seeds,
            "states": play.states,
            "status": self.envs.status,
        }
        return {k: v.copy() for k, v in (arrays | self._kept()).items()} | {"histories": histories}

    @np.errstate(all="ignore")
    def catch_up(self, cursors: GameCursors, calls: Sequence[EnvCall]) -> None:
        """Play each episode again, up to its cursor. One that goes otherwise is begun anew."""
        play, histories, lost = self._play, list(cursors["histories"]), set[int]()
        for number in sorted({number for history in histories for number, _ in history}):
            self.call(calls, up_to=number)
            if due := [game for game, history in enumerate(histories) if history[0][0] == number]:
                lost |= play.reset({game: int(cursors["seeds"][game]) for game in due}).keys()
            parts = [
                [a for n, part in history if n == number for a in part] for history in histories
            ]
            for step in range(max(map(len, parts))):
                is_active = np.array([step < len(part) for part in parts])
                is_active[list(lost)] = False
                for game in np.flatnonzero(is_active).tolist():
                    play.actions[game] = parts[game][step]
                lost |= play.step(is_active)[0].keys()
        lost |= set(np.flatnonzero((self.envs.status != cursors["status"]).any(axis=1)).tolist())
        for name, array in self._kept().items():
            array[...] = cursors[name]
        play.states, self._histories = cursors["states"].copy(), list(map(list, histories))
        self._unbegun = sorted(lost)


class CursorLog:
    """The driver's side of the cursors. It takes the place of an `ActionLog`."""

    def __init__(self) -> None:
        self._cursors: GameCursors = {}

    def add(self, actions: Array, cursors: Sequence[GameCursors], last_call: int = 0) -> None:
        widest = max(each["states"].shape[2] for each in cursors)
        for each in cursors:  # An actor widens them only when it meets an opponent that needs it.
            lacking = widest - each["states"].shape[2]
            each["states"] = np.pad(each["states"], ((0, 0), (0, 0), (0, lacking)))
        self._cursors = {key: np.concatenate([each[key] for each in cursors]) for key in cursors[0]}

    @property
    def first_call(self) -> int:
        """The number of the last call before the oldest unfinished episode, or -1 with none."""
        return min((history[0][0] for history in self._cursors.get("histories", ())), default=-1)

    def history(self, indices: range) -> GameCursors:
        return {key: array[indices.start : indices.stop] for key, array in self._cursors.items()}
