"""Describe a PettingZoo environment, and refuse one that breaks PettingZoo's rules.

Both come from a few short episodes of seeded random play, so they are the same each time. Such play
also checks a fast path, where the environment has one, against the environment itself.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from roving import UsageError
from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import wrapped_by
from roving.rl._envs.boards import boards_for
from roving.rl._envs.environment import (
    Environment,
    EnvSource,
    actions_of,
    class_name,
    has_pixels,
    is_image,
    keeping_random_state,
    observations_of,
    resolve,
)
from roving.rl._envs.fingerprint import source_code
from roving.rl._envs.games import IDLE, TERMINATED, TRUNCATED, TURN, Games
from roving.rl._envs.particles import particles_for
from roving.rl._envs.pettingzoo import BrokenRule, PettingZooGames, make_copies
from roving.rl._envs.sample import Sample
from roving.rl._envs.wrappers import is_a
from roving.rl._math.randomness import seed_globals
from roving.rl._policy import masks
from roving.rl._policy.flat import decoder
from roving.rl._policy.spaces import MASK_KEY, Masked, scaled, unmasked

_EPISODES, _MOST_STEPS, _SAMPLED_STEPS = 8, 600, 4
# Chess pays only at its end, and random play wins one game in several.
_MOST_UNREWARDED_STEPS = 5000
_RIVALS_CORRELATION = -0.8
_ADVICE = "Mend it. The api_test and parallel_api_test of pettingzoo.test check such rules."
_CHECKED_COPIES, _CHECKED_STEPS = 2, 50
_USUAL_WRAPPERS = (
    "pettingzoo.utils.conversions.aec_to_parallel_wrapper",
    "pettingzoo.utils.wrappers.order_enforcing.OrderEnforcingWrapper",
    "pettingzoo.utils.wrappers.assert_out_of_bounds.AssertOutOfBoundsWrapper",
    "pettingzoo.utils.wrappers.terminate_illegal.TerminateIllegalWrapper",
)


def resolve_any(
    source: EnvSource,
    args: Mapping[str, Any] | None = None,
    wrappers: Sequence[str | Mapping[str, Any]] = (),
) -> Environment:
    """`resolve`, for a caller that also takes environments of several agents."""
    with keeping_random_state():
        return resolve(source, args, wrappers, partial(_describe, source))


def _describe(source: EnvSource, name: str, make: Callable[[], Any], env: Any) -> Environment:
    from roving.rl._envs.pettingzoo_wrappers import may_be_shaped, refuse_hidden_last

    inner = env.unwrapped
    if isinstance(source, str):
        task = name.rpartition(":")[2].rpartition("/")[2].rpartition("-v")[0] or None
    else:
        name, task = getattr(env, "metadata", {}).get("name") or type(inner).__name__, None
    refuse_hidden_last(name, env)
    agents = _tried(name, make, env)
    if not agents.is_zero_sum and may_be_shaped(env):
        # Shaped rewards no longer add up to 0, and the game is still one that is won or lost.
        with suppress(UsageError):  # It may need its wrappers, as for a space that they replace.
            bare = _tried(name, lambda: make().unwrapped, inner)
            agents = replace(agents, is_zero_sum=bare.is_zero_sum)
    agents = replace(agents, fast=_fast_form(env, make, agents))
    described = Environment(
        name=name,
        make=make,
        from_function=not isinstance(source, str),
        task=task,
        time_limit=None,
        observations=agents.observations[0],
        actions=agents.actions[0],
        source_code=source_code(type(inner)) + source_code(source),
        agents=agents,
    )
    return described.seen_by(0)


def _tried(name: str, make: Callable[[], Any], env: Any) -> Agents:
    """Describe the agents of `env`, with what random play in new copies shows of them."""
    agents = _agents_of(name, env)
    seen = _play_at_random(name, make, agents)
    # An agent that waits, or has yet to join, may have had no mask in its info after a reset.
    described = tuple(
        masks.masked(space, agents.actions[index], "info")
        if seen.has_mask.get(index) and not isinstance(space, Masked)
        else space
        for index, space in enumerate(agents.described)
    )
    if described != agents.described:
        agents = replace(agents, observations=described, described=described)
        seen = _play_at_random(name, make, agents)
    rows, samples = tuple(tuple(each.tolist()) for each in seen.returns), tuple(seen.samples)
    is_zero_sum = _is_zero_sum(seen, agents.is_turn_based)
    return replace(agents, random_returns=rows, samples=samples, is_zero_sum=is_zero_sum)


def _is_zero_sum(seen: "_Seen", is_turn_based: bool) -> bool | None:
    """Whether returns add up to 0, or the agents divide a fixed prize, as of 1 for a win."""
    rewarded = np.array([each for each in seen.returns if each.any()])
    if not len(rewarded):
        return False if seen.has_failed else None
    totals, ranges = rewarded.sum(axis=1), np.ptp(rewarded, axis=0)
    is_enough = len(rewarded) >= _EPISODES // 2
    if np.allclose(totals, 0, atol=1e-6) or (is_enough and np.ptp(totals) < 1e-6 < ranges.max()):
        return True
    if len(ranges) != 2 or np.allclose(*rewarded.T):
        return False
    # A game may shape its own rewards so heavily that rivals' returns rise and fall together.
    is_opposed = is_enough and ranges.all() and np.corrcoef(rewarded.T)[0, 1] < _RIVALS_CORRELATION
    return None if is_turn_based or seen.has_loser or is_opposed else False


def _agents_of(name: str, env: Any) -> Agents:
    possible = list(getattr(env, "possible_agents", None) or ())
    names = tuple(map(str, possible))
    if not names or len(set(names)) < len(names):
        raise UsageError(
            f"Environment {name} has {'an agent twice in its' if names else 'no'} possible_agents. "
            "List there, once, every agent that may ever take part."
        )
    given, observations, actions = [], [], []
    for agent in possible:
        try:
            spaces = env.observation_space(agent), env.action_space(agent)
        except Exception as error:
            raise UsageError(
                f"Environment {name} has no spaces for {agent!r} ({type(error).__name__}: {error})."
                " Its observation_space(agent) and action_space(agent) must give them."
            ) from error
        given.append(spaces[0])
        observations.append(observations_of(f"{name}, for {agent!r},", spaces[0]))
        actions.append(actions_of(f"{name}, for {agent!r},", spaces[1]))
    is_turn_based, infos, state_size = is_a(env, "AECEnv"), dict[Any, Any](), 0
    with suppress(Exception, SystemExit):  # Random play reports a reset that fails.
        seed_globals(0)
        returned = env.reset(seed=0)
        infos = dict(env.infos if is_turn_based else returned[1])
        state = np.asarray(env.state())
        state_size = state.size if state.dtype.kind in "biuf" else 0
    # Agents with the same actions are taken to be alike, though one may never play at random.
    with_masks = {
        space: info
        for space, info in zip(actions, map(infos.get, possible), strict=True)
        if isinstance(info, Mapping) and info.get(MASK_KEY) is not None
    }
    described = tuple(
        masks.masked(seen, space, masks.source_of(seen, space, with_masks.get(space)))
        for seen, space in zip(observations, actions, strict=True)
    )
    return Agents(
        names=names,
        observations=described,
        described=described,
        actions=tuple(actions),
        pixels=tuple(map(has_pixels, given)),
        is_image=tuple(map(is_image, given)),
        is_turn_based=is_turn_based,
        state_size=state_size,
    )


class _Seen:
    """What random play has shown."""

    def __init__(self, agents: Agents) -> None:
        self.returns: list[Any] = []
        """Each agent's return in each episode, as far as that was played."""
        self.has_failed = self.has_loser = False
        """The second is whether a game has ended with one agent's gain and another's loss."""
        self.has_mask: dict[int, bool] = {}
        """For each agent that has had a turn, whether its info had a mask at the first."""
        # Those with one space must keep one, or they could no longer share a policy.
        by_space = {space: Sample(unmasked(space).size) for space in agents.described}
        self.samples = [by_space[space] for space in agents.described]

    def add_turns(self, games: PettingZooGames, step: int) -> None:
        for agent in np.flatnonzero(games.status[0] == TURN).tolist():
            if step < _SAMPLED_STEPS or agent not in self.has_mask:
                space = unmasked(games.agents.described[agent])
                self.samples[agent].add(space, games.shown(0, agent)[0])
            self.has_mask.setdefault(agent, games.info_of(0, agent).get(MASK_KEY) is not None)


def _play_at_random(name: str, make: Callable[[], Any], agents: Agents) -> _Seen:
    """Play a few episodes, or their beginnings."""
    from roving.rl._envs.pettingzoo_wrappers import audited

    seen, spent = _Seen(agents), 0
    returns = seen.returns
    # Only a reward shows whether two who take turns are rivals.
    plays_on = agents.is_turn_based and len(agents.names) == 2
    checked = partial(audited, name, make) if agents.is_turn_based else make
    with closing(make_copies(checked, name, agents, 1)) as games:
        while (seed := len(returns)) < _EPISODES or (plays_on and spent < _MOST_UNREWARDED_STEPS):
            steps = max(_MOST_STEPS - spent, 0) // 2 + 1
            if seed >= _EPISODES:
                steps = _MOST_UNREWARDED_STEPS - spent
            total, played = np.zeros(len(agents.names)), 0
            try:
                for rewards in random_play(games, seed, steps):
                    seen.add_turns(games, played)
                    total, played = total + rewards, played + 1
                    plays_on = plays_on and not rewards.any()
                    if (games.status == TERMINATED).all():
                        seen.has_loser |= rewards.min() < 0 < rewards.max()
            except BrokenRule as error:
                raise UsageError(
                    f"Environment {name} breaks PettingZoo's rules. It gave {error} at step "
                    f"{played} of the episode with seed {seed}. {_ADVICE}"
                ) from None
            except (Exception, SystemExit):  # Training reports it, and goes on if it is rare.
                total[:], plays_on, seen.has_failed = 0, False, True
                games.discard(0)
            returns.append(total)
            spent += played
    return seen


def random_play(games: Games, seed: int, steps: int) -> Iterator[Any]:
    """Play the first game at random. Yields the agents' rewards after its reset and each step."""
    known, status = games.agents, games.status[0]
    # Python promises these numbers for every version, and NumPy does not.
    draw, spaces = random.Random(seed).random, [scaled(space) for space in known.actions]
    decoders, actions = list(map(decoder, spaces)), np.zeros((1, len(spaces), known.action_width))
    seed_globals(seed)
    status[:], games.rewards[:] = IDLE, 0
    ending: object = games.reset({0: seed}).get(0)
    for left in range(steps, -1, -1):
        if not (ending or left):
            games.truncate(0)  # So that the agents that wait get their rewards.
        if isinstance(ending, BaseException):
            raise ending
        yield games.take_rewards()[0]
        if ending or not left:
            return
        for agent in np.flatnonzero(status == TURN).tolist():
            outputs = np.array([2 * draw() - 1 for _ in range(spaces[agent].size)], np.float32)
            seen = known.observations[agent]
            outputs = masks.apply(seen, games.observations[0, agent, : seen.size], outputs)
            action = np.ravel(decoders[agent](outputs))
            actions[0, agent, : action.size] = action
        status[:] = IDLE
        ending = games.step(actions, ()).get(0)


def _fast_form(env: Any, make: Callable[[], Any], agents: Agents) -> Callable[[int], Games] | None:
    """What makes many games like `env` on a fast path, if that gives the games that `make` does.

    It goes by the exact classes, since a subclass or another wrapper may change anything.
    """
    while (kind := class_name(env)) in _USUAL_WRAPPERS:
        env = wrapped_by(env)
    try:
        fast = boards_for(kind, agents) or particles_for(kind, env, agents)
        if not fast or env.render_mode:
            return None
        with closing(make_copies(make, kind, agents, _CHECKED_COPIES)) as usual:
            return fast if _go_alike(fast(_CHECKED_COPIES), usual) else None
    except Exception:  # Another version may have other spaces or attributes.
        return None


def _go_alike(fast: Games, usual: Games) -> bool:
    """Whether the same random moves give the same numbers in both."""
    rng, pair, agents = np.random.default_rng(0), (fast, usual), fast.agents
    moves, over = agents.actions[0].size, list(range(len(fast.status)))
    for _ in range(_CHECKED_STEPS):
        if seeds := {game: int(rng.integers(2**31)) for game in over}:
            for games in pair:
                games.status[over] = IDLE
                games.reset(seeds)
        if not _look_alike(fast, usual):
            return False
        odds = 1 + rng.random((*usual.status.shape, moves))
        if isinstance(agents.observations[0], Masked):
            odds *= usual.observations[..., -moves:]
        actions = odds.argmax(axis=2)[..., None].astype(np.float64)
        fast.status[:] = usual.status[:] = IDLE
        ours, theirs = (games.step(actions, ()) for games in pair)
        if ours != theirs or not _look_alike(fast, usual):
            return False
        over = list(theirs)
    return True


def _look_alike(fast: Games, usual: Games) -> bool:
    is_read = np.isin(usual.status, (TURN, TRUNCATED))
    return (
        np.array_equal(fast.status, usual.status)
        and np.array_equal(fast.observations[is_read], usual.observations[is_read])
        and np.array_equal(fast.take_rewards(), usual.take_rewards())
    )
