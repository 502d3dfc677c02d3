"""A sweep's ranked table, for the terminal and the dashboard. All of it is read from files."""

import csv
import io
import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from roving._runs import sweep_record
from roving._runs.files import write_whole
from roving._runs.record import read_metrics, read_record
from roving._sweeps import history, points
from roving._sweeps.points import Point

FILE = "results.csv"
GROUPS_FILE = "groups.csv"
_ENDED_WELL = "finished", "pruned", "replaced"
_OF_EPISODES = "return_", "length_"
_OF_THE_RESULT = *_OF_EPISODES, "rating", "win_rate", "fitness"
_USUAL_METRICS = "rating", "return_mean", "fitness"
# A group is in the first of these states that any of its runs is in.
_STATES = "running", "pending", "waiting", "failed", "stopped", "ended", "pruned", "replaced"


class Ranking(NamedTuple):
    """How a sweep's table is ordered: `--metric`, `--lowest` and `--over`."""

    metric: str | None = None
    lowest: bool = False
    over: Sequence[str] = ()


class Outcome(NamedTuple):
    """How one run stands."""

    state: str
    reason: str
    metrics: dict[str, Any]
    run: str = ""
    """Its name, where that is known better than from its number."""


class SweepResult(NamedTuple):
    """One run's line in the table of results."""

    run: str
    state: str
    reason: str
    folder: str
    parameters: Point
    metrics: dict[str, Any]
    result: float | None = None
    """Its value of the metric that the table is ranked by."""
    parent: str = ""
    """In PBT, the run that it began as a copy of."""
    first_steps: int = 0
    """How many steps that run had taken."""


class Group(NamedTuple):
    """The runs that differ only in the parameters of `--over`."""

    parameters: Point
    state: str
    mean: float | None
    std: float | None
    """The sample standard deviation. One result has none."""
    results: int
    """How many finished runs the mean is of."""
    runs: list[str]

    @property
    def is_whole(self) -> bool:
        """Whether every run has a result. A mean without the seeds that diverged is too good."""
        return self.results == len(self.runs)


class Table(NamedTuple):
    """A sweep's runs and, with `--over`, its groups. The best of each comes first."""

    ranking: Ranking
    rows: list[SweepResult]
    groups: list[Group]

    @property
    def unfinished(self) -> list[str]:
        """The runs that the same command would start again."""
        return [row.run for row in self.rows if row.state not in _ENDED_WELL]

    @property
    def parameter_names(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.parameters))

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.metrics))


def table(
    folder: Path,
    outcome_of: Callable[[Path], Outcome],
    only: Iterable[str] | None = None,
    ranking: Ranking | None = None,
) -> Table:
    """Rank the sweep in `folder`, as its last command asked.

    Finished runs come before all others, whose results are only those of part of a run.

    Args:
        folder: The sweep's folder.
        outcome_of: Says how the run in a folder stands.
        only: The names of the runs' folders to rank. By default, all that the sweep has had.
        ranking: How to rank them, in place of what that command asked.
    """
    record, past = sweep_record.read(folder), history.read(folder)
    known, stem = record.get("points", {}), record.get("name", folder.name)
    names = {run: f"{stem}-{number}" for number, run in enumerate(record.get("runs", ()))}
    outcomes = {run: outcome_of(folder / run) for run in (names if only is None else only)}
    names |= {run: outcome.run for run, outcome in outcomes.items() if outcome.run}
    ranking = ranking or Ranking(**record.get("ranking", {}))
    if not ranking.metric:
        logged = {key for outcome in outcomes.values() for key in outcome.metrics}
        ranking = ranking._replace(metric=next((k for k in _USUAL_METRICS if k in logged), None))
    rows = []
    for run, (state, reason, metrics, _) in outcomes.items():
        trial = past.trials.get(run) or history.Trial(known.get(run) or points.named_by(run))
        # A run may finish before word that it is pruned reaches it.
        if trial.state and (trial.state, state) != ("pruned", "finished"):
            state, reason = trial.state, trial.reason
        elif past.round_end and state == "finished" and _has_rounds_left(folder / run, past):
            state = "waiting"
        facts = names[run], state, reason, str(folder / run), trial.point, metrics
        result = as_number(metrics.get(ranking.metric or ""))
        rows.append(SweepResult(*facts, result, names.get(trial.parent, ""), trial.first_steps))
    groups = _groups(rows, ranking.over) if ranking.over else []
    if ranking.metric:
        rows.sort(key=lambda row: _rank(row.state == "finished", row.result, ranking.lowest))
        groups.sort(key=lambda group: _rank(group.is_whole, group.mean, ranking.lowest))
    return Table(ranking, rows, groups)


def _has_rounds_left(folder: Path, past: history.History) -> bool:
    """Whether a training of PBT that has finished has only ended one of its rounds."""
    record = read_record(folder)
    return ((record and record.budget.get("steps")) or past.round_end) < past.length


def as_number(value: object) -> float | None:
    """Return a logged value if it can be ranked."""
    return value if isinstance(value, int | float) and -math.inf < value < math.inf else None


def _rank(is_whole: bool, value: float | None, lowest: bool) -> tuple[bool, bool, float]:
    signed = 0 if value is None else value if lowest else -value
    return value is None, not is_whole, signed


def _groups(rows: Sequence[SweepResult], over: Sequence[str]) -> list[Group]:
    alike: dict[str, list[SweepResult]] = {}
    for row in rows:
        alike.setdefault(points.folder_of(points.without(row.parameters, over)), []).append(row)
    groups = []
    for members in alike.values():
        values = [r.result for r in members if r.state == "finished" and r.result is not None]
        states = {row.state for row in members}
        other = min(states - {"finished"}, default="finished")  # Such as `cancelled`.
        groups.append(
            Group(
                points.without(members[0].parameters, over),
                next((state for state in _STATES if state in states), other),
                statistics.fmean(values) if values else None,
                statistics.stdev(values) if len(values) > 1 else None,
                len(values),
                [row.run for row in members],
            )
        )
    return groups


def last_metrics(folder: Path) -> dict[str, Any]:
    """Return the last value of each metric: the run's own, then those of a training within it."""
    own = _last_in(folder)
    if not (training := training_within(folder)):
        return own
    return own | {key: value for key, value in _last_in(training).items() if key not in own}


def training_within(folder: Path) -> Path | None:
    """Find the folder of a run's training, if its script has called `rl.train` once."""
    submission = _submission_in(folder)
    # A training that this run never opened is a predecessor's.
    found = [p.parent for p in folder.glob("*/run.json") if _submission_in(p.parent) == submission]
    return found[0] if len(found) == 1 else None


def _submission_in(folder: Path) -> str:
    return getattr(read_record(folder), "submission", "")


def _last_in(folder: Path) -> dict[str, Any]:
    lines, record = read_metrics(folder / "metrics.jsonl"), read_record(folder)
    last = {key: value for line in lines for key, value in line.items()}
    if not (record and record.algorithm):
        return last
    # A training comes to an evaluation of its best policy, and not to its last episodes' returns.
    so_far = {"return_mean": last.get("eval_return_mean")} if "return_mean" in last else {}
    result = {k: v for k, v in (record.result or so_far).items() if k.startswith(_OF_THE_RESULT)}
    return {k: v for k, v in last.items() if k in result or not k.startswith(_OF_EPISODES)} | result


def write(ranked: Table, folder: Path) -> None:
    """Write `results.csv`, and with `--over` also `groups.csv`."""
    rows, keys, names = ranked.rows, ranked.parameter_names, ranked.metric_names
    lineage = ["parent", "first_steps"] if any(row.parent for row in rows) else []
    own = "run", "state", "folder", *lineage
    heads = [f"metric.{name}" if name in (*keys, *own) else name for name in names]
    lines: list[list[object]] = [["run", "state", *_heads(keys, own), *heads, *lineage, "folder"]]
    for row in rows:
        values = [*map(row.parameters.get, keys), *map(row.metrics.get, names)]
        lines.append([row.run, row.state, *values, *(getattr(row, k) for k in lineage), row.folder])
    _write_csv(folder / FILE, lines)
    if not ranked.groups:
        return (folder / GROUPS_FILE).unlink(missing_ok=True)
    keys, own = list(ranked.groups[0].parameters), ("state", "metric", "mean", "std", "count")
    lines = [[*_heads(keys, own), *own]]
    for group in ranked.groups:
        summary = group.state, ranked.ranking.metric, group.mean, group.std, group.results
        lines.append([*map(group.parameters.get, keys), *summary])
    return _write_csv(folder / GROUPS_FILE, lines)


def _heads(keys: Sequence[str], taken: Sequence[str]) -> list[str]:
    return [f"parameter.{key}" if key in taken else key for key in keys]


def _write_csv(path: Path, lines: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in lines)
    write_whole(path, text.getvalue().encode(errors="replace"))


def _cell(value: object) -> str:
    """Format a cell, and quote text that a spreadsheet would run as a formula."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
    return (
        f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else text
    )
