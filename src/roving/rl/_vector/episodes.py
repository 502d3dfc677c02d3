"""Track where each environment is in its episode, and rebuild the ones that fail.

Results here are by index of environment. The Gymnasium and Stable-Baselines3 interfaces each batch
them in their own way.

After a failure, an environment is *broken* until it has been built again. Its episode is
*interrupted* until the caller has been told, by a truncated step or by a reset.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from roving import UsageError

# Loading this module is also what puts the rl extra in the workers' image.
from roving.rl._collect.workers import notices
from roving.rl._vector.encoding import Env, EnvDescription, Info, StepResult, StepTable
from roving.rl._vector.workers import Calls, EnvFailure, EnvWorkers, name_environments

_REBUILT_INFO = {"rebuilt": True}
_MOST_REBUILDS_IN_A_ROW = 3


class EpisodeTracker:
    """Resets and steps all the environments, with automatic resets and optional rebuilding."""

    def __init__(
        self, env_fns: Sequence[Callable[[], Env]], timeout: float | None, rebuild: bool
    ) -> None:
        self.indices = range(len(env_fns))
        self.observations: list[Any] = [None for _ in env_fns]
        self._workers = EnvWorkers(env_fns, timeout)
        self._rebuild = rebuild
        self._ended = [False for _ in env_fns]
        self._broken: set[int] = set()
        self._interrupted: set[int] = set()
        self._failures_in_a_row: Counter[int] = Counter()
        self._rebuilds: Counter[int] = Counter()
        self._seeds: dict[int, int] = {}
        self._reset_keywords: dict[int, dict[str, Any]] = {}
        self._assigned: list[dict[tuple[str, str], Any]] = [{} for _ in env_fns]
        self._why_reset_is_needed = "No episode has begun"
        self._closed = False

    def start(self, workers: int) -> list[EnvDescription]:
        """Start the workers, build the environments, and return a description of each."""
        self._workers.start(workers)
        built, failures = self._workers.ask(
            "build", dict.fromkeys(self.indices, ()), wait_for_all=False
        )
        if failures:
            raise failures[0].error()
        return [built[index] for index in self.indices]

    def reset(self, keywords: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        """Reset the environments whose indices are in `keywords`, each with its own arguments."""
        self._check(needs_episodes=len(keywords) < len(self.indices))
        self.require_reset("reset")
        self._reset_keywords.update(keywords)
        for index, own in keywords.items():
            if own["seed"] is not None:
                self._seeds[index], self._rebuilds[index] = own["seed"], 0
        self._workers.drain()  # This finds a worker that died meanwhile, to be replaced now.
        infos = self._begin_episodes(keywords)
        self._why_reset_is_needed = ""
        return infos

    def step(self, actions: Sequence[Any], mode: AutoresetMode) -> Mapping[int, StepResult]:
        """Step every environment, and return the results in order of index."""
        self._check(needs_episodes=True)
        if len(actions) != len(self.indices):
            raise UsageError(
                f"step was given {len(actions)} actions for {len(self.indices)} environments."
            )
        if mode is AutoresetMode.DISABLED and any(self._ended):
            ended = [index for index in self.indices if self._ended[index]]
            raise UsageError(
                f"{name_environments(ended)} ended an episode, and "
                'autoreset is disabled. Call reset(options={"reset_mask": terminated | truncated}).'
            )
        self.require_reset("step")
        reset_at_end = mode is AutoresetMode.SAME_STEP
        calls = {
            index: (action, self._ended[index], reset_at_end)
            for index, action in enumerate(actions)
            if index not in self._interrupted
        }
        steps = self._attempt("step", calls)
        for index in list(self._failures_in_a_row):
            if index in steps and not self._ended[index]:
                del self._failures_in_a_row[index]
        if isinstance(steps, StepTable) and not self._interrupted:
            self.observations = list(steps.column("observation"))
            self._ended = (steps.column("terminated") | steps.column("truncated")).tolist()
        else:
            if self._interrupted:
                failed = [index for index in self.indices if index not in steps]
                steps = {**steps, **self._truncated_steps(failed, reset_at_end)}
            steps = {index: steps[index] for index in self.indices}
            self.observations = [step[0] for step in steps.values()]
            self._ended = [not reset_at_end and (step[2] or step[3]) for step in steps.values()]
        self._why_reset_is_needed = ""
        return steps

    def require_reset(self, operation: str) -> None:
        """Refuse steps until a reset: a caller that lost results may miss an episode's end."""
        self._why_reset_is_needed = f"The last {operation} failed or was interrupted"

    def call(self, operation: str, calls: Calls) -> Mapping[int, Any]:
        """Run an `EnvRunner` method for the caller. An exception breaks no environment."""
        self._check(needs_episodes=False)
        if self._rebuild:
            self._rebuild_broken()
        results, failures = self._workers.ask(operation, calls, wait_for_all=False)
        if failures:
            raise failures[0].original_error()
        return results

    def assign(self, setter: str, name: str, values: Mapping[int, Any]) -> None:
        """Set an attribute of environments, and remember it for any that are built again."""
        self.call(setter, {index: (name, value) for index, value in values.items()})
        for index, value in values.items():
            self._assigned[index].pop((setter, name), None)  # A rebuild repeats them in order.
            self._assigned[index][setter, name] = value

    def close(self) -> None:
        self._closed = True
        self._workers.close()

    def _check(self, *, needs_episodes: bool) -> None:
        if self._closed:
            raise UsageError("This VectorEnv is closed. Make a new one.")
        if needs_episodes and self._why_reset_is_needed:
            raise UsageError(f"{self._why_reset_is_needed}. Call reset() for all environments.")

    def _begin_episodes(self, keywords: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        infos = {}
        waiting = list(keywords)
        while waiting:
            self._rebuild_broken()
            seen = self._attempt("reset", {index: (keywords[index],) for index in waiting})
            for index, (observation, info) in seen.items():
                self.observations[index], self._ended[index] = observation, False
                infos[index] = info | _REBUILT_INFO if index in self._interrupted else info
            waiting = [index for index in keywords if index in self._broken]
        self._interrupted -= keywords.keys()
        return infos

    def _truncated_steps(self, indices: Sequence[int], reset_at_end: bool) -> dict[int, StepResult]:
        """Rebuild environments that failed, and make up their steps.

        One that was between episodes has none to truncate.
        """
        last = {index: self.observations[index] for index in indices if not self._ended[index]}
        self._rebuild_broken()
        begun = self._begin_episodes({i: {} for i in indices if reset_at_end or i not in last})
        self._interrupted.difference_update(indices)
        steps: dict[int, StepResult] = {}
        for index in indices:
            end = (last[index], dict(_REBUILT_INFO)) if index in last and index in begun else None
            info = begun.get(index, dict(_REBUILT_INFO))
            steps[index] = self.observations[index], 0.0, False, index in last, info, end
        return steps

    def _attempt(self, operation: str, calls: Calls) -> Mapping[int, Any]:
        """Run an operation, and return the good results. Without `rebuild`, failures raise."""
        results, failures = self._workers.ask(operation, calls, wait_for_all=self._rebuild)
        if failures and not self._rebuild:
            raise failures[0].error("With rebuild=True, one that fails is built again.")
        for failure in failures:
            self._mark_broken(failure.affected)
        for failure in failures:
            self._count_failure(failure)
        return results

    def _mark_broken(self, indices: Sequence[int]) -> None:
        self._broken.update(indices)
        self._interrupted.update(indices)

    def _count_failure(self, failure: EnvFailure) -> None:
        """Warn of a failure, or raise it if its environment has failed too often in a row."""
        self._failures_in_a_row.update(failure.suspects)
        count = max((self._failures_in_a_row[index] for index in failure.suspects), default=0)
        if count > _MOST_REBUILDS_IN_A_ROW:
            self._failures_in_a_row.clear()
            raise failure.error(f"That is {count} failures with no step between them.")
        notices.warning(
            "%s\n%s will be built again.", failure.message, name_environments(failure.affected)
        )

    def _rebuild_broken(self) -> None:
        if unnoticed := [index for index in self._workers.lost() if index not in self._broken]:
            self._mark_broken(unnoticed)
            notices.warning(
                "%s will be built again, in a new worker.", name_environments(unnoticed)
            )
        while self._broken:
            self._workers.replace_lost()
            calls = {i: (self._assigned[i], self._fresh_keywords(i)) for i in self._broken}
            self._broken -= self._attempt("rebuild", calls).keys()

    def _fresh_keywords(self, index: int) -> dict[str, Any]:
        """Return `reset` arguments for a rebuilt environment, with a newly derived seed.

        A seeded run thus stays repeatable, and does not replay the episodes that led to the crash.
        """
        self._rebuilds[index] += 1
        seed = None
        if index in self._seeds:
            sequence = np.random.SeedSequence([self._seeds[index], self._rebuilds[index]])
            seed = int(sequence.generate_state(1)[0])
        return self._reset_keywords.get(index, {}) | {"seed": seed}
