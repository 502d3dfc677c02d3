"""Look at the wrappers of a PettingZoo environment, and add one that checks its rewards.

This imports PettingZoo, and so is imported only once an environment has several agents. That is
also how a pool knows that its workers need the `pettingzoo` extra.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from pettingzoo.utils.env import AECEnv
from pettingzoo.utils.wrappers import BaseWrapper

from roving import UsageError
from roving.rl._envs.batch import wrapped_by
from roving.rl._envs.environment import build
from roving.rl._envs.pettingzoo import BrokenRule


def may_be_shaped(env: Any) -> bool:
    """Whether an environment has a wrapper that is not PettingZoo's own."""
    return not all(map(_is_pettingzoos, _wrappers_of(env)))


def refuse_hidden_last(name: str, env: Any) -> None:
    """Refuse a wrapper whose `last` nothing would call, since its rewards would be lost unseen."""
    for outer, inner in pairwise(_wrappers_of(env)):
        if _has_own_last(inner) and not _has_own_last(outer):
            raise UsageError(
                f"In environment {name}, {inner.__name__} changes what last() gives, and "
                f"{outer.__name__} around it does not pass that on. Make {inner.__name__} the "
                "outermost wrapper, or have its step() change rewards and _cumulative_rewards."
            )


def _wrappers_of(env: Any) -> list[type]:
    """The classes of an environment's wrappers, from the outermost in."""
    inner = None if env is env.unwrapped else wrapped_by(env)
    return [] if inner is None else [type(env), *_wrappers_of(inner)]


def _is_pettingzoos(value: object) -> bool:
    return value.__module__.startswith("pettingzoo.")


def _has_own_last(wrapper: Any) -> bool:
    return hasattr(wrapper, "last") and not _is_pettingzoos(wrapper.last)


def audited(name: str, make: Callable[[], Any]) -> Any:
    """Build a turn-based environment that checks what `last` gives against `rewards`.

    One that forgets to clear or to add them up would otherwise be learnt from without a sign. One
    that has a `last` of its own, as to shape rewards, is taken at its word.
    """
    env: Any = build(name, make, agents=True)
    return _Audited(env) if type(env).last is AECEnv.last else env


class _Audited(BaseWrapper):  # type: ignore[misc]
    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.env.reset(seed=seed)
        self.owed = dict(self.env._cumulative_rewards)

    def step(self, action: Any) -> None:
        self.owed[self.env.agent_selection] = 0
        self.env.step(action)
        for agent, reward in self.env.rewards.items():
            self.owed[agent] = self.owed.get(agent, 0) + reward

    def last(self) -> Any:
        agent, returned = self.env.agent_selection, self.env.last()
        given, owed = (np.asarray(x).item() for x in (returned[1], self.owed.get(agent, 0)))
        if math.isfinite(given) and not math.isclose(given, owed, rel_tol=1e-4, abs_tol=1e-6):
            raise BrokenRule(
                f"{agent!r} a reward of {given:g} from last(), where its rewards since it last "
                f"acted add up to {owed:g},"
            )
        return returned
