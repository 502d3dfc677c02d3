"""Choose the fast path of a PettingZoo environment, and check it against the environment itself."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import wrapped_by
from roving.rl._envs.boards import boards_for
from roving.rl._envs.environment import class_name
from roving.rl._envs.games import IDLE, TRUNCATED, TURN, Games
from roving.rl._envs.particles import particles_for
from roving.rl._envs.pettingzoo import make_copies
from roving.rl._policy.spaces import Masked

_CHECKED_COPIES, _CHECKED_STEPS = 2, 50
_USUAL_WRAPPERS = (
    "pettingzoo.utils.conversions.aec_to_parallel_wrapper",
    "pettingzoo.utils.wrappers.order_enforcing.OrderEnforcingWrapper",
    "pettingzoo.utils.wrappers.assert_out_of_bounds.AssertOutOfBoundsWrapper",
    "pettingzoo.utils.wrappers.terminate_illegal.TerminateIllegalWrapper",
)


def fast_form(env: Any, make: Callable[[], Any], agents: Agents) -> Callable[[int], Games] | None:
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
