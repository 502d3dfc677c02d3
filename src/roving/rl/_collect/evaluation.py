"""Measure a policy on episodes that played no part in training or choosing it."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from roving import RovingError, UsageError
from roving.rl._collect.evaluator import Episode, Evaluator
from roving.rl._collect.survey import survey
from roving.rl._envs.environment import Environment, resolve
from roving.rl._envs.fingerprint import compare
from roving.rl._math.randomness import Stream, seeds
from roving.rl._policy.layers import Architecture
from roving.rl._policy.spaces import plain_actions, plain_observations
from roving.rl._policy_files import SPACES_PREFIX, SavedPolicy, load_saved
from roving.rl._settings import Batch
from roving.settings import parse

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


def summarise_returns(episodes: Sequence[Episode]) -> Returns | None:
    played = [episode for episode in episodes if not episode.failure]
    if not played:
        return None
    returns = np.array([episode.reward for episode in played])
    keys = sorted({key for episode in played for key in episode.info})
    return Returns(
        episodes=len(played),
        return_mean=float(returns.mean()),
        return_std=float(returns.std()),
        return_min=float(returns.min()),
        return_max=float(returns.max()),
        length_mean=sum(episode.steps for episode in played) / len(played),
        return_stderr=float(returns.std(ddof=1) / len(played) ** 0.5) if played[1:] else None,
        info={k: float(np.mean([e.info[k] for e in played if k in e.info])) for k in keys},
    )


def report_seeds(count: int) -> list[int]:
    """The seeds of the reported episodes. Every run has the same, so that it compares fairly."""
    return seeds(0, Stream.REPORT, 0, count)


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


def evaluate(
    run: str | os.PathLike[str], *, episodes: object, stochastic: bool = False, anyway: bool = False
) -> tuple[SavedPolicy, Returns]:
    """Load a run's best policy and measure it, as `roving eval` does.

    It plays in this process, and reseeds the global random generators. An environment that has
    changed since the training is refused, unless `anyway`.
    """
    count: int = parse("episodes", episodes, Batch)
    saved = load_saved(run)
    env_spec, architecture = saved.env_spec, saved.policy.architecture
    if env_spec.from_function and env_spec.environment.startswith(SPACES_PREFIX):
        raise UsageError(
            f"{run} learnt from clients with --spaces, so there is no environment to play it in. "
            f"Run `roving serve --policy {run}`, and play it from your simulator."
        )
    if env_spec.from_function:
        raise UsageError(
            f"{run} was trained on {env_spec.environment} from a Python function, which a "
            "checkpoint cannot hold. Play it from Python, with "
            "rl.load_policy(...).act(observation)."
        )
    if own := architecture.network:
        own.check()
    environment = resolve(env_spec.environment, env_spec.env_args, env_spec.wrappers)
    refuse_other_spaces(environment, architecture)
    if saved.fingerprint and not anyway:
        _, changes = compare(saved.fingerprint, lambda n: survey(environment, n).fingerprint)
        if changes:
            raise UsageError(
                f"{environment.name} is not the environment that {run} was trained on: "
                f"{'; '.join(changes)}. Restore it, or add --anyway to play it as it is now."
            )
    with (
        threadpool_limits(1),
        closing(Evaluator(environment.make, architecture, env_spec)) as evaluator,
    ):
        evaluator.load(saved.policy)
        played = [evaluator.play(seed, stochastic=stochastic) for seed in report_seeds(count)]
    return saved, report(environment.name, played)


def refuse_other_spaces(environment: Environment, trained: Architecture) -> None:
    """Raise `UsageError` if the environment's spaces are not those that `trained` has."""
    for kind, before, now in (
        (
            "observations",
            *map(plain_observations, (trained.observations, environment.observations)),
        ),
        ("actions", *map(plain_actions, (trained.actions, environment.actions))),
    ):
        if before != now:
            raise UsageError(
                f"The {kind} of {environment.name} have changed since the policy was trained: "
                f"from {before} to {now}. Restore the environment, or train again with --fresh."
            )
