"""Measure a policy on episodes that played no part in training or choosing it."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from roving import RovingError, UsageError
from roving.rl._collect.evaluator import Episode
from roving.rl._envs.environment import Environment
from roving.rl._math.randomness import Stream, seeds
from roving.rl._policy.layers import Architecture
from roving.rl._policy.spaces import plain_actions, plain_observations

notices = logging.getLogger("roving.rl")


class Returns(NamedTuple):
    """A summary of the episodes that did not fail, as `rl.evaluate` returns it."""

    episodes: int
    return_mean: float
    return_std: float
    """The standard deviation of one episode's return."""
    return_min: float
    return_max: float
    length_mean: float
    return_stderr: float | None
    """The standard error of `return_mean`. One episode has none."""
    info: dict[str, float]
    """The mean of `is_success` and of each of `info_keys`, over the episodes that ended with it."""
    policies: dict[str, float] = {}  # noqa: RUF012
    """With several policies, the mean return of each one's agents, by its name."""


def summarise_returns(episodes: Sequence[Episode]) -> Returns | None:
    played = [episode for episode in episodes if not episode.failure]
    if not played:
        return None
    returns = np.array([episode.reward for episode in played])
    return Returns(
        episodes=len(played),
        return_mean=float(returns.mean()),
        return_std=float(returns.std()),
        return_min=float(returns.min()),
        return_max=float(returns.max()),
        length_mean=sum(episode.steps for episode in played) / len(played),
        return_stderr=float(returns.std(ddof=1) / len(played) ** 0.5) if played[1:] else None,
        info=_means([episode.info for episode in played]),
        policies=_means([episode.policies for episode in played]),
    )


def _means(tables: Sequence[Mapping[str, float]]) -> dict[str, float]:
    keys = sorted({key for table in tables for key in table})
    return {key: float(np.mean([table[key] for table in tables if key in table])) for key in keys}


def report_seeds(count: int, seed: int = 0) -> list[int]:
    """The seeds of the reported episodes. Every run has the same, so that it compares fairly."""
    return seeds(seed, Stream.REPORT, 0, count)


def report(environment: str, episodes: Sequence[Episode]) -> Returns:
    """Summarise `episodes`, with a warning if some failed, or an error if all did."""
    returns = summarise_returns(episodes)
    if failures := [episode.failure for episode in episodes if episode.failure]:
        evidence = (
            f"Environment {environment} failed in {len(failures)} of {len(episodes)} evaluation "
            f"episodes. It {failures[0].summary}."
        )
        if returns is None:
            raise RovingError(f"{evidence} Mend the environment, then run this again.")
        notices.warning("%s They are left out of the return.", evidence)
    assert returns is not None
    return returns


def refuse_other_spaces(
    environment: Environment,
    trained: Architecture,
    advice: str = "Restore the environment, or train again with --fresh.",
) -> None:
    """Raise `UsageError` if the environment's spaces are not those that `trained` has."""
    for kind, plain in ("observations", plain_observations), ("actions", plain_actions):
        before, now = (plain(getattr(each, kind)) for each in (trained, environment))
        if before != now:
            raise UsageError(
                f"The {kind} of {environment.name} have changed since the policy was trained. "
                f"They were {before}, and are now {now}. {advice}"
            )
