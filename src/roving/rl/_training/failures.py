"""Telling the user about episodes that went wrong, and giving up when most of them do."""

import logging
from collections.abc import Sequence

from roving._errors import RovingError
from roving._runs.folder import RunFolder
from roving.rl._collect.episodes import Episode
from roving.rl._training.plan import FALLBACK_EPISODE_STEPS, Plan

notices = logging.getLogger("roving.rl")

# One bad iteration can be chance, when it has few directions.
_PATIENCE = 3


class FailureWatch:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._name = plan.environment.name
        self._folder = folder
        self._warn_of_cuts = plan.episode_limit is None
        self._failed = 0
        self._next_notice = 1
        self._bad_iterations = 0

    def review(self, iteration: int, episodes: Sequence[Episode], lost_share: float) -> None:
        if self._warn_of_cuts and any(
            episode.hit_limit and episode.steps == FALLBACK_EPISODE_STEPS for episode in episodes
        ):
            self._warn_of_cuts = False
            notices.warning(
                "Environment %s has no time limit, so episodes are cut at %d steps. "
                "To choose another limit, set episode_steps and add --fresh.",
                self._name,
                FALLBACK_EPISODE_STEPS,
            )
        self._bad_iterations = self._bad_iterations + 1 if lost_share > 0.5 else 0
        self._report(f"Iteration {iteration}", episodes, give_up=self._bad_iterations == _PATIENCE)

    def review_evaluation(self, iteration: int, episodes: Sequence[Episode]) -> None:
        self._report(f"Evaluation of iteration {iteration}", episodes, give_up=False)

    def _report(self, when: str, episodes: Sequence[Episode], *, give_up: bool) -> None:
        failures = [episode.failure for episode in episodes if episode.failure]
        if not failures:
            return
        self._failed += len(failures)
        evidence = f"Environment {self._name} {failures[0].summary}."
        log = self._folder.log(f"{when}: {evidence}\n{failures[0].traceback}")
        if give_up:
            raise RovingError(
                f"{evidence} Such failures spoiled most of {_PATIENCE} iterations in a row; "
                f"see {log}. Mend the environment, then run the same command to resume."
            )
        if self._failed >= self._next_notice:
            self._next_notice = 10 * self._failed
            notices.warning(
                "%s Failed episodes are left out (%d so far); see %s.",
                evidence,
                self._failed,
                log,
            )
