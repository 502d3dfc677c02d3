"""Where each environment is in its episode, and what becomes of that when it fails.

Results are by index here. The Gymnasium and Stable-Baselines3 interfaces each batch them.

A failure makes an environment *broken* until it has been built again, and its episode *cut* until
the caller has been told, by a truncated step or by a reset.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from roving._errors import UsageError

# Loading this module is also what puts the rl extra in the workers' image.
from roving.rl._collect.workers import notices
from roving.rl._vector.encoding import Table
from roving.rl._vector.failure import Failure, named
from roving.rl._vector.slot import Description, Env, Info, Step
from roving.rl._vector.workers import Calls, Crew

_FLAG = {"rebuilt": True}
_MOST_REBUILDS_IN_A_ROW = 3


class Episodes:
    def __init__(
        self, makers: Sequence[Callable[[], Env]], timeout: float | None, rebuild: bool
    ) -> None:
        self.indices = range(len(makers))
        self.observations: list[Any] = [None for _ in makers]
        self._crew = Crew(makers, timeout)
        self._rebuild = rebuild
        self._ended = [False for _ in makers]
        self._broken: set[int] = set()
        self._cut: set[int] = set()
        self._failures_in_a_row: Counter[int] = Counter()
        self._rebuilds: Counter[int] = Counter()
        self._seeds: dict[int, int] = {}
        self._reset_keywords: dict[int, dict[str, Any]] = {}
        self._assigned: list[dict[tuple[str, str], Any]] = [{} for _ in makers]
        self._why_reset_is_needed = "No episode has begun"
        self._closed = False

    def start(self, workers: int) -> list[Description]:
        self._crew.start(workers)
        built, failures = self._crew.ask("build", dict.fromkeys(self.indices, ()), hear_all=False)
        if failures:
            raise failures[0].error()
        return [built[index] for index in self.indices]

    def reset(self, keywords: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        """Resets those that `keywords` has, each with its own."""
        self._check(needs_episodes=len(keywords) < len(self.indices))
        self.spoil("reset")
        self._reset_keywords.update(keywords)
        for index, own in keywords.items():
            if own["seed"] is not None:
                self._seeds[index], self._rebuilds[index] = own["seed"], 0
        self._crew.settle()  # So that a worker that died meanwhile is replaced now.
        infos = self._begin(keywords)
        self._why_reset_is_needed = ""
        return infos

    def step(self, actions: Sequence[Any], mode: AutoresetMode) -> Mapping[int, Step]:
        """In order."""
        self._check(needs_episodes=True)
        if len(actions) != len(self.indices):
            raise UsageError(
                f"step was given {len(actions)} actions for {len(self.indices)} environments."
            )
        if mode is AutoresetMode.DISABLED and any(self._ended):
            raise UsageError(
                f"{named([i for i in self.indices if self._ended[i]])} ended an episode, and "
                'autoreset is disabled. Call reset(options={"reset_mask": terminated | truncated}).'
            )
        self.spoil("step")
        reset_at_end = mode is AutoresetMode.SAME_STEP
        calls = {
            index: (action, self._ended[index], reset_at_end)
            for index, action in enumerate(actions)
            if index not in self._cut
        }
        steps = self._attempt("step", calls)
        for index in list(self._failures_in_a_row):
            if index in steps and not self._ended[index]:
                del self._failures_in_a_row[index]
        if isinstance(steps, Table) and not self._cut:
            self.observations = list(steps.column("observation"))
            self._ended = (steps.column("terminated") | steps.column("truncated")).tolist()
        else:
            steps = self._completed(dict(steps), reset_at_end)
            self.observations = [step[0] for step in steps.values()]
            self._ended = [not reset_at_end and (step[2] or step[3]) for step in steps.values()]
        self._why_reset_is_needed = ""
        return steps

    def spoil(self, operation: str) -> None:
        """A caller that does not get its results may miss the end of an episode."""
        self._why_reset_is_needed = f"The last {operation} failed or was interrupted"

    def call(self, operation: str, calls: Calls) -> Mapping[int, Any]:
        """An exception here is the caller's to handle, and is no reason to build anything again."""
        self._check(needs_episodes=False)
        if self._rebuild:
            self._mend()
        results, failures = self._crew.ask(operation, calls, hear_all=False)
        if failures:
            raise failures[0].original_error()
        return results

    def assign(self, setter: str, name: str, values: Mapping[int, Any]) -> None:
        self.call(setter, {index: (name, value) for index, value in values.items()})
        for index, value in values.items():
            self._assigned[index].pop((setter, name), None)  # They are repeated in order.
            self._assigned[index][setter, name] = value

    def close(self) -> None:
        self._closed = True
        self._crew.close()

    def _check(self, *, needs_episodes: bool) -> None:
        if self._closed:
            raise UsageError("This VectorEnv is closed. Make a new one.")
        if needs_episodes and self._why_reset_is_needed:
            raise UsageError(f"{self._why_reset_is_needed}. Call reset() for all environments.")

    def _begin(self, keywords: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        infos = {}
        waiting = list(keywords)
        while waiting:
            self._mend()
            seen = self._attempt("reset", {index: (keywords[index],) for index in waiting})
            for index, (observation, info) in seen.items():
                self.observations[index], self._ended[index] = observation, False
                infos[index] = info | _FLAG if index in self._cut else info
            waiting = [index for index in keywords if index in self._broken]
        self._cut -= keywords.keys()
        return infos

    def _completed(self, steps: dict[int, Step], reset_at_end: bool) -> dict[int, Step]:
        if self._cut:
            steps |= self._cut_short([i for i in self.indices if i not in steps], reset_at_end)
        return {index: steps[index] for index in self.indices}

    def _cut_short(self, indices: Sequence[int], reset_at_end: bool) -> dict[int, Step]:
        """The steps of those that failed. One that was between episodes has none to truncate."""
        last = {index: self.observations[index] for index in indices if not self._ended[index]}
        self._mend()
        begun = self._begin({i: {} for i in indices if reset_at_end or i not in last})
        self._cut.difference_update(indices)
        steps: dict[int, Step] = {}
        for index in indices:
            end = (last[index], dict(_FLAG)) if index in last and index in begun else None
            info = begun.get(index, dict(_FLAG))
            steps[index] = self.observations[index], 0.0, False, index in last, info, end
        return steps

    def _attempt(self, operation: str, calls: Calls) -> Mapping[int, Any]:
        """The results of those that did not fail, if the others can be built again."""
        results, failures = self._crew.ask(operation, calls, hear_all=self._rebuild)
        if failures and not self._rebuild:
            raise failures[0].error("With rebuild=True, one that fails is built again.")
        for failure in failures:
            self._break(failure.casualties)
        for failure in failures:
            self._forgive(failure)
        return results

    def _break(self, indices: Sequence[int]) -> None:
        self._broken.update(indices)
        self._cut.update(indices)

    def _forgive(self, failure: Failure) -> None:
        self._failures_in_a_row.update(failure.suspects)
        count = max((self._failures_in_a_row[index] for index in failure.suspects), default=0)
        if count > _MOST_REBUILDS_IN_A_ROW:
            self._failures_in_a_row.clear()
            raise failure.error(f"That is {count} failures with no step between them.")
        notices.warning("%s\n%s will be built again.", failure.story, named(failure.casualties))

    def _mend(self) -> None:
        if unnoticed := [index for index in self._crew.lost() if index not in self._broken]:
            self._break(unnoticed)
            notices.warning("%s will be built again, in a new worker.", named(unnoticed))
        while self._broken:
            self._crew.replace_lost()
            calls = {i: (self._assigned[i], self._fresh_keywords(i)) for i in self._broken}
            self._broken -= self._attempt("rebuild", calls).keys()

    def _fresh_keywords(self, index: int) -> dict[str, Any]:
        """A seeded run stays repeatable, and does not replay the episodes that led to the crash."""
        self._rebuilds[index] += 1
        seed = None
        if index in self._seeds:
            sequence = np.random.SeedSequence([self._seeds[index], self._rebuilds[index]])
            seed = int(sequence.generate_state(1)[0])
        return self._reset_keywords.get(index, {}) | {"seed": seed}
