"""A sweep that chooses its points by TPE, prunes its runs by ASHA, or both.

What is chosen and judged is a *group*: one run, or with `--over seed` all seeds of one setting.
ASHA reads the runs' metrics from outside, so the runs know nothing of it.
"""

import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from roving._errors import RovingError, require_extra
from roving._messages import notice
from roving._sweeps import curves, points, results
from roving._sweeps.curves import Curve
from roving._sweeps.history import Trial
from roving._sweeps.member import Member
from roving._sweeps.plan import Plan
from roving._sweeps.points import Point
from roving._sweeps.sweep import Sweep

if TYPE_CHECKING:
    from roving._sweeps.study import Asha

_REDUCTION = 3
# With no --grace, runs are judged at a ninth and at a third of their length.
_RUNGS = 2
# To prune a run that has come so far would lose its result, and save little.
_NEARLY_DONE = 0.9
_MOST_RANDOM_POINTS = 10
# TPE learns nothing from runs that are still going, so by default they go in this many waves.
_WAVES = 4
_READING_AT_ONCE = 8
# One run may finish without the metric by chance. So many show a mistake.
_RUNS_WITHOUT_METRIC = 3

Group = list[Member]


class Search(Sweep):
    """A sweep with `--search tpe` or `--scheduler asha`."""

    extras = frozenset({"optuna"})

    def __init__(self, plan: Plan, on: str | None, options: Mapping[str, Any]) -> None:
        require_extra("optuna", "optuna")
        super().__init__(plan, on, options)
        self._space = plan.source if isinstance(plan.source, dict) else {}
        self._draws = {self._group_of(point): self._settings_of(point) for point in plan.points}
        """The groups that the sweep would have without TPE."""
        self._group_size = len(plan.points) // len(self._draws)
        self._groups: dict[str, Group] = {}
        self._asha: Asha | None = None
        self._curves: dict[Member, Curve] = {}
        self._results: dict[Member, float | None] = {}
        self._has_seen_metric, self._next_reading = False, 0.0

    @property
    def planned(self) -> int:
        return max(len(self._points), len(self._draws) * self._group_size)

    def _settings_of(self, point: Point) -> Point:
        return points.without(point, self.plan.ranking.over)

    def _group_of(self, point: Point) -> str:
        return points.folder_of(self._settings_of(point))

    def _recall(self) -> None:
        super()._recall()
        self._groups, self._asha = {}, None
        if not self.plan.search:
            return
        tried = (trial.point for trial in self._history.trials.values())
        groups = {self._group_of(point): self._settings_of(point) for point in tried}
        at_random = min(_MOST_RANDOM_POINTS, max(2, len(self._draws) // 3))
        for name, settings in self._draws.items():
            if len(groups) < at_random:
                groups.setdefault(name, settings)
        self._points = {k: v for each in groups.values() for k, v in self._runs_of(each).items()}

    def _runs_of(self, settings: Point) -> dict[str, Point]:
        return {points.folder_of(point): point for point in points.repeated(settings, self._space)}

    def _capacity(self) -> int:
        waves = max(2, self.planned // _WAVES) if self.plan.search else self.planned
        return min(super()._capacity(), waves)

    def _has_more_to_start(self) -> bool:
        return len(self._members) < self.planned

    def _steer(self, running: Sequence[Member]) -> None:
        if not self._groups:
            self._take_in(self._members)
        ended = [m for m in self._members if m.ending and m not in self._results]
        for member in ended:
            self._note_end(member)
        if ended and not self._has_seen_metric:
            finished = [member for member in self._members if member.is_finished]
            if len(finished) >= min(_RUNS_WITHOUT_METRIC, self.planned):
                raise self._refuse_metric(finished[0])
        if self.plan.scheduler and (ended or time.monotonic() > self._next_reading):
            self._read(running)
            for name, group in self._groups.items():
                self._judge(name, group)
        while self._has_more_to_start() and self._has_room():
            self._choose()

    def _take_in(self, members: Sequence[Member]) -> None:
        for member in members:
            self._groups.setdefault(self._group_of(member.point), []).append(member)
            self._history.trials.setdefault(member.key, Trial(member.point))
        self._save()

    def _trials(self, group: Group) -> list[Trial]:
        return [self._history.trials[member.key] for member in group]

    def _rungs_of(self, group: Group) -> list[float | None]:
        return max((trial.rungs for trial in self._trials(group)), key=len)

    def _note_end(self, member: Member) -> None:
        self._results[member] = None
        self._curves.pop(member, None)
        if not member.is_finished:
            return
        logged = results.last_metrics(member.folder)
        result = self._results[member] = results.as_number(logged.get(self._metric))
        if self.plan.scheduler:
            curve = self._whole_curve(member)
            # A script that diverges often gives up, long before the others' end.
            self._keep(member, curve, curve.length or (0 if result is None else curve.reached))
        elif result is not None or logged.get(self._metric, "") is None:  # NaN is logged as null.
            self._has_seen_metric = True

    # ASHA.

    @property
    def _step_key(self) -> str | None:
        return self.plan.step_key or self._history.step_key or None

    def _whole_curve(self, member: Member) -> Curve:
        """Read a finished run's curve. If its steps start again in each epoch, count epochs."""
        curve = curves.read(member.folder, self._metric, self._step_key)
        if not curve.outer_key:
            return curve
        if self.plan.grace or self._history.length:  # Runs have been judged by those steps.
            notice(f"The steps start again in each {curve.outer_key}. Give a --step-key.")
            return curve
        self._history.step_key = curve.outer_key
        self._curves.clear()
        return curves.read(member.folder, self._metric, self._step_key)

    def _keep(self, member: Member, curve: Curve, length: float) -> None:
        if curve.reports:
            self._curves[member], self._has_seen_metric = curve, True
        if length > 0 and not self._history.length:
            self._history.length = length
            self._save()

    def _steps_of_rungs(self) -> Iterator[float]:
        length = self._history.length
        if not (first := self.plan.grace or length / _REDUCTION**_RUNGS):
            return iter(())
        steps = (round(first * _REDUCTION**rung, 6) for rung in itertools.count())
        return itertools.takewhile(lambda step: not self._is_nearly_done(step), steps)

    def _is_nearly_done(self, step: float) -> bool:
        return 0 < _NEARLY_DONE * self._history.length <= step

    def _next_rung(self, group: Group) -> float | None:
        """Return the step at which a group is next to be judged, if it is."""
        if any(trial.state for trial in self._trials(group)):
            return None
        return next(
            itertools.islice(self._steps_of_rungs(), len(self._rungs_of(group)), None), None
        )

    def _read(self, running: Sequence[Member]) -> None:
        """Read the curves that a decision may need. That takes at most a fifth of the time."""

        def read(member: Member) -> Curve:
            assert member.run
            try:
                return curves.of_live_run(member.run, self._metric, self._step_key)
            except RovingError as error:
                if member.run.is_live():
                    notice(f"{member.name} cannot be judged until its metrics can be read. {error}")
                return Curve([])

        began, groups = time.monotonic(), (self._groups[self._group_of(m.point)] for m in running)
        wanted = [
            member
            for member, group in zip(running, groups, strict=True)
            if not self._history.length or self._next_rung(group)
        ]
        with ThreadPoolExecutor(_READING_AT_ONCE) as threads:
            for member, curve in zip(wanted, threads.map(read, wanted), strict=True):
                self._keep(member, curve, curve.length)
        self._next_reading = time.monotonic() + 4 * (time.monotonic() - began)

    def _judge(self, name: str, group: Group) -> None:
        """Judge a group at each rung that all of its runs that have begun have reached."""
        if not (begun := {m: self._curves[m] for m in group if m in self._curves}):
            return
        while (step := self._next_rung(group)) is not None:
            if not all(m.is_finished or curve.reached >= step for m, curve in begun.items()):
                return
            if not self._history.length and all(curve.reached < step for curve in begun.values()):
                return  # With no length, the rungs have no end.
            numbers = [value for curve in begun.values() if (value := curve.at(step)) is not None]
            value = statistics.fmean(numbers) if len(numbers) == len(begun) else None
            earlier = self._rungs_of(group)
            is_promoted = self._pruner().promotes(name, len(earlier), value)
            for trial in self._trials(group):
                trial.rungs = [*earlier, value]
            losers = [] if is_promoted else [m for m in group if self._can_be_pruned(m)]
            shown = "nan" if value is None else f"{value:.6g}"
            when = f"{step:,.0f}" if step >= 100 else f"{step:.3g}"
            why = f"At step {when} it logged {self._metric}={shown}"
            for trial in self._trials(losers):
                trial.state, trial.reason = "pruned", f"{why}, which was not in the best third."
            self._save()
            for member in losers:
                member.verdict = self._history.verdict_on(member.key)
        for member in begun if self._history.length else ():
            del self._curves[member]

    def _can_be_pruned(self, member: Member) -> bool:
        reached = self._curves[member].reached if member in self._curves else 0
        return not (member.ending or self._is_nearly_done(reached))

    def _pruner(self) -> "Asha":
        from roving._sweeps.study import Asha

        if not self._asha:
            self._asha = Asha(_REDUCTION, self.plan.ranking.lowest)
            for name, group in self._groups.items():
                for rung, value in enumerate(self._rungs_of(group)):
                    self._asha.promotes(name, rung, value)
        return self._asha

    # TPE.

    def _has_room(self) -> bool:
        return len(self._going()) + len(self._waiting()) < self._at_once

    def _choose(self) -> None:
        from roving._sweeps import study

        tried = []
        for group in self._groups.values():
            numbers = [value for m in group if (value := self._results.get(m)) is not None]
            result = statistics.fmean(numbers) if len(numbers) == len(group) else None
            has_ended = all(member.ending for member in group)
            tried.append(study.Tried(group[0].point, has_ended, result, self._rungs_of(group)))
        space = points.without(self._space, self.plan.ranking.over)
        liked = study.suggestions(space, tried, self.plan.ranking.lowest)
        # Where there are few points, those that TPE likes may all have been tried.
        candidates = itertools.chain(liked, self._draws.values())
        runs = self._runs_of(next(c for c in candidates if self._group_of(c) not in self._groups))
        self._history.trials |= {folder: Trial(point) for folder, point in runs.items()}
        self._save()
        self._take_in(self._add(runs))
