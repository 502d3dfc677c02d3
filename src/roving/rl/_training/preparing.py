"""The part of a plan that needs the run's folder or its workers, and so comes last."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import gymnasium

from roving._errors import RovingError, UsageError
from roving._runs.folder import RunFolder
from roving.pool import TaskTimeout
from roving.rl._collect.evaluation import refuse_other_spaces
from roving.rl._collect.evaluator_pool import survey_in_worker
from roving.rl._collect.survey import Survey
from roving.rl._collect.workers import Workers
from roving.rl._envs.fingerprint import ROUNDS, Comparison, Fingerprint, compare, refuse_to_resume
from roving.rl._policy.files import latest_in
from roving.rl._training.plan import Plan

P = TypeVar("P", bound=Plan)

_MOST_STALLS = 3
# A survey builds its own environments and plays a few rounds, which a rollout does not.
_LEAST_SURVEY_SECONDS = 60


@contextmanager
def prepared(
    plan: Plan, folder: RunFolder, check_stop: Callable[[], None]
) -> Iterator[tuple[Plan, Workers, Comparison]]:
    """The final plan and its workers. Another environment than the folder's is refused."""
    plan, resumed = for_folder(plan, folder), folder.resumed
    stored = Fingerprint.stored_in(resumed) if resumed else None
    with plan.start_workers(check_stop) as workers:
        survey = cache(partial(_survey, plan, workers))
        comparison = compare(stored, lambda rounds: survey(rounds).fingerprint)
        has_learnt = resumed and resumed.facts["steps"]
        if comparison.changes and has_learnt and not plan.run_options.resume_anyway:
            raise refuse_to_resume(folder, "environment", comparison.changes)
        fitted = plan if resumed else plan.fitted_to(survey(ROUNDS).sample)
        if fitted is plan:
            yield plan, workers, comparison
            return
    # Workers are told the spaces when they start.
    with fitted.start_workers(check_stop) as workers:
        yield fitted, workers, comparison


def for_folder(plan: P, folder: RunFolder) -> P:
    """`plan`, fitted to the folder's checkpoint. A restarted job has one despite `fresh`."""
    if not folder.resumed:
        return plan
    policy = latest_in(folder.resumed).policy
    try:
        refuse_other_spaces(plan.environment, policy._architecture)
    except UsageError:
        folder.withdraw()
        raise
    return plan.going_on_from(policy)


def _survey(plan: Plan, workers: Workers, rounds: int) -> Survey:
    limit = getattr(plan.run_options, "stall_seconds", None)
    seconds = limit and max(limit, _LEAST_SURVEY_SECONDS)
    described = replace(plan.environment, make=gymnasium.Env, source_code="")
    for _ in range(_MOST_STALLS):
        with suppress(TaskTimeout):
            return workers.map(survey_in_worker, [(described, rounds)], timeout=seconds)[0]
    raise RovingError(
        f"Environment {plan.environment.name} took more than {seconds:g} s over its first steps, "
        f"{_MOST_STALLS} times in a row. Look for a call that hangs, or raise stall_seconds."
    )
