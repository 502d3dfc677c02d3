"""Copies of a PettingZoo environment as `Games`, whether it is turn-based (AEC) or parallel."""

import math
import traceback
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import LARGEST_REWARD, Copies, Ending, reset_each, wrapped_by
from roving.rl._envs.environment import build
from roving.rl._envs.errors import BadEnvOutput
from roving.rl._envs.games import IDLE, TERMINATED, TRUNCATED, TURN, Games
from roving.rl._policy import masks
from roving.rl._policy.flat import encode
from roving.rl._policy.spaces import Actions, Discrete, Masked, plain_actions

# These only check calls and actions, which are right here, and they slow every attribute down.
_CHECKS = "OrderEnforcingWrapper", "AssertOutOfBoundsWrapper"


class BrokenRule(BadEnvOutput):
    """Describes what breaks PettingZoo's rules, as the rest of a sentence that begins "It gave"."""


def make_copies(
    make: Callable[[], Any], name: str, agents: Agents, count: int
) -> "PettingZooGames":
    """Make so many games, each a copy of the environment itself."""
    return (TurnBasedGames if agents.is_turn_based else ParallelGames)(make, name, agents, count)


class PettingZooGames(Copies, Games):
    """What both kinds share."""

    def __init__(self, make: Callable[[], Any], name: str, agents: Agents, count: int) -> None:
        Games.__init__(self, count, agents)
        Copies.__init__(self, count, lambda: _without_checks(build(name, make, agents=True)))
        self._indices: dict[Any, int] = {}
        self._converters = [_converter(space) for space in agents.actions]
        self._rows = [
            [row[: space.size] for row, space in zip(rows, agents.observations, strict=True)]
            for rows in self.observations
        ]
        self._shown: list[list[Any]] = [[None] * len(agents.names) for _ in range(count)]
        self._agent_infos: list[list[Any]] = [[None] * len(agents.names) for _ in range(count)]
        self._infos: list[dict[str, Any]] = [{} for _ in range(count)]

    @abstractmethod
    def _begin(self, game: int, env: Any, seed: int) -> None: ...

    @abstractmethod
    def _move(self, game: int, env: Any, actions: list[list[float]]) -> None: ...

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        return {game: _explained(e) for game, e in reset_each(self._reset, seeds).items()}

    def _reset(self, game: int, seed: int) -> None:
        env = self._built(game)
        self._indices = self._indices or {agent: n for n, agent in enumerate(env.possible_agents)}
        self._infos[game] = {}
        self._begin(game, env, seed)
        if TURN not in self.status[game]:
            raise BrokenRule("no agent to act after reset()")

    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        endings: dict[int, Ending] = {}
        for game, (env, own) in enumerate(zip(self._envs, actions.tolist(), strict=True)):
            if game not in idle:
                try:
                    self._move(game, env, own)
                    if not env.agents:
                        endings[game] = "terminated"
                except (Exception, SystemExit) as error:
                    endings[game] = _explained(error)
        return endings

    def shown(self, game: int, agent: int) -> tuple[Any, NDArray[np.bool_] | None]:
        shown = self._shown[game][agent]
        return shown if isinstance(self.agents.observations[agent], Masked) else (shown, None)

    def info_of(self, game: int, agent: int) -> Mapping[str, Any]:
        """The info of an agent whose turn it is."""
        return _as_table(self._agent_infos[game][agent])

    def last_info(self, index: int) -> Mapping[str, Any]:
        """The last infos of all the game's agents. Of those that share a key, the last counts."""
        return self._infos[index]

    def _report(
        self, game: int, agent: Any, status: int, observation: Any, reward: Any, info: Any
    ) -> int:
        """Write what has become of an agent, and return its index."""
        if (index := self._indices.get(agent)) is None:
            raise BrokenRule(f"the agent {agent!r}, which is not among its possible_agents,")
        gain = reward.item() if type(reward) is np.ndarray else float(reward)
        if not math.fabs(gain) < LARGEST_REWARD:
            raise BadEnvOutput.reward(gain)
        if gain:
            self.rewards[game, index] += gain
        self.status[game, index] = status
        if status != TURN:
            self._infos[game].update(_as_table(info))
        if status == TERMINATED:  # Nothing follows, and many games show nothing once they are over.
            return index
        space = self.agents.observations[index]
        if type(space) is Masked:
            observation = observation, _mask(space, agent, observation, info, status)
        try:
            encode(space, observation, self._rows[game][index])
        except (TypeError, ValueError) as error:
            raise BrokenRule(
                f"{agent!r} an observation that does not fit its space ({error})"
            ) from None
        self._shown[game][index], self._agent_infos[game][index] = observation, info
        return index

    def _show_state(self, game: int, indices: Collection[int]) -> None:
        """Write the game's state after the observations of these agents."""
        if not (self.agents.shows_state and indices):
            return
        state, size = np.ravel(self._envs[game].state()), self.agents.state_size
        if state.size != size:
            raise BrokenRule(f"a state() of {state.size} numbers in place of {size}")
        for index in indices:
            start = self.agents.observations[index].size
            self.observations[game, index, start : start + size] = state


class TurnBasedGames(PettingZooGames):
    """Copies of an `AECEnv`. Rewards are those that its `last` gives."""

    def __init__(self, make: Callable[[], Any], name: str, agents: Agents, count: int) -> None:
        super().__init__(make, name, agents, count)
        self._movers = [0] * count
        self._unended = [set[Any]() for _ in range(count)]
        """The agents that have acted, and have yet to be told of their end."""

    def _begin(self, game: int, env: Any, seed: int) -> None:
        env.reset(seed=seed)
        self._unended[game].clear()
        self._go_to_next_turn(game, env)

    def _move(self, game: int, env: Any, actions: list[list[float]]) -> None:
        mover = self._movers[game]
        env.step(self._converters[mover](actions[mover]))
        self._go_to_next_turn(game, env)

    def _go_to_next_turn(self, game: int, env: Any) -> None:
        """Give each agent that has ended its last step, until one is selected that can act."""
        ended, unended = [], self._unended[game]
        while env.agents:
            if (agent := env.agent_selection) in ended:
                raise BrokenRule(
                    f"{agent!r} another turn after its last step(None), which must remove it from "
                    "agents (as _was_dead_step does),"
                )
            observation, reward, terminated, truncated, info = env.last()
            status = TERMINATED if terminated else TRUNCATED if truncated else TURN
            index = self._report(game, agent, status, observation, reward, info)
            if status != TERMINATED:
                self._show_state(game, (index,))
            if status == TURN:
                self._movers[game] = index
                unended.add(agent)
                return
            ended.append(agent)
            unended.discard(agent)
            env.step(None)
        if unended:  # Its last reward, such as that for losing, would be lost.
            raise BrokenRule(
                f"{min(unended, key=str)!r} no last turn, with its termination or truncation, "
                "before it left agents"
            )

    def truncate(self, game: int) -> None:
        env, status = self._envs[game], self.status[game]
        for agent in env.agents:
            if (was := status[self._indices[agent]]) in (IDLE, TURN):
                reward = env._cumulative_rewards[agent] if was == IDLE else 0
                now = TERMINATED if env.terminations[agent] else TRUNCATED
                index = self._report(game, agent, now, env.observe(agent), reward, env.infos[agent])
                self._show_state(game, (index,))


class ParallelGames(PettingZooGames):
    """Copies of a `ParallelEnv`."""

    def __init__(self, make: Callable[[], Any], name: str, agents: Agents, count: int) -> None:
        super().__init__(make, name, agents, count)
        self._movers: list[dict[Any, int]] = [{}] * count

    def _begin(self, game: int, env: Any, seed: int) -> None:
        returned = env.reset(seed=seed)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            kind = type(returned).__name__
            raise BrokenRule(f"a {kind} from reset() in place of (observations, infos)")
        self._give_turns(game, env, returned[0], {}, returned[1], [])

    def _move(self, game: int, env: Any, actions: list[list[float]]) -> None:
        movers, converters = self._movers[game], self._converters
        returned = env.step({agent: converters[i](actions[i]) for agent, i in movers.items()})
        if len(returned) != 5:
            raise BrokenRule(
                f"{len(returned)} values from step() in place of (observations, rewards, "
                "terminations, truncations, infos)"
            )
        observations, rewards, terminations, truncations, infos = returned
        remaining, truncated = env.agents, []
        for agent in movers:
            if not (agent in rewards and agent in terminations and agent in truncations):
                raise BrokenRule(f"{agent!r} no reward, termination or truncation for its action")
            has_ended = terminations[agent] or truncations[agent]
            if has_ended and agent in remaining:
                raise BrokenRule(f"an end to {agent!r} without removing it from agents")
            if has_ended:
                status = TERMINATED if terminations[agent] else TRUNCATED
                last = observations.get(agent), rewards[agent], infos.get(agent)
                index = self._report(game, agent, status, *last)
                truncated += [index] if status == TRUNCATED else []
            elif agent not in remaining:
                raise BrokenRule(f"{agent!r} no termination or truncation as it left agents")
        self._give_turns(game, env, observations, rewards, infos, truncated)

    def _give_turns(
        self, game: int, env: Any, observations: Any, rewards: Any, infos: Any, truncated: list[int]
    ) -> None:
        movers = self._movers[game] = {}
        for agent in env.agents:
            if agent not in observations:
                raise BrokenRule(f"no observation to {agent!r}, which is among its agents,")
            seen = observations[agent], rewards.get(agent, 0), infos.get(agent)
            movers[agent] = self._report(game, agent, TURN, *seen)
        self._show_state(game, [*movers.values(), *truncated])

    def truncate(self, game: int) -> None:
        for index in self._movers[game].values():
            self.status[game, index] = TRUNCATED
            self._infos[game].update(self.info_of(game, index))


def _as_table(info: object) -> Mapping[str, Any]:
    return info if isinstance(info, Mapping) else {}


def _mask(space: Masked, agent: Any, observation: Any, info: Any, status: int) -> masks.Allowed:
    if status != TURN:  # It only gives a value.
        return np.ones(space.mask_size, bool)
    try:
        return masks.checked(space, masks.found_in(space, observation, info))
    except masks.BadMask as error:
        raise BrokenRule(f"{agent!r} {error}") from None


def _converter(space: Actions) -> Callable[[list[float]], Any]:
    """A function from a flat action to a member of the space."""
    plain: Any = plain_actions(space)
    if isinstance(plain, Discrete):
        return lambda numbers: int(numbers[0])
    size, dtype = math.prod(plain.shape), getattr(plain, "dtype", np.int8)
    return lambda numbers: np.array(numbers[:size]).astype(dtype).reshape(plain.shape)


def _explained(error: BaseException) -> BaseException:
    """A `BrokenRule` for an error that came from calling the environment or reading its result."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, BadEnvOutput) or frame.f_globals.get("__name__") != __name__:
        return error
    return BrokenRule(f"what PettingZoo's interface does not ({type(error).__name__}: {error})")


def _is_pettingzoos(env: object, *names: str) -> bool:
    return type(env).__module__.startswith("pettingzoo.") and type(env).__name__ in names


def _without_checks(env: Any) -> Any:
    while _is_pettingzoos(env, *_CHECKS):
        env = env.env
    layer = env
    while layer is not None and not _is_pettingzoos(layer, "aec_to_parallel_wrapper"):
        layer = wrapped_by(layer)
    if layer is not None:
        inner = layer.aec_env = _without_checks(layer.aec_env)
        if inner is inner.unwrapped:
            # The wrapper asks for each observation twice, and drops the first.
            inner.last = partial(inner.last, observe=False)
    return env
