"""The table that a sweep ends in. All of it is read from the runs' folders."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from roving._errors import unknown
from roving._messages import notice
from roving._runs.files import write_whole
from roving._runs.record import read_metrics, read_record

FILE = "results.csv"
_OF_THE_BEST_POLICY = "return_", "length_", "rating", "win_rate"
_OWN_COLUMNS = "run", "state", "folder"


class SweepResult(NamedTuple):
    """One run's line in the table of results."""

    run: str
    state: str
    reason: str
    folder: str
    parameters: dict[str, str]
    metrics: dict[str, Any]


def last_metrics(folder: str) -> dict[str, Any]:
    """Return the last value of each metric: the run's own, then those of a training within it."""
    own, submission = _last_in(Path(folder)), _submission_in(Path(folder))
    # A training that this run never opened is a predecessor's.
    trainings = [
        path
        for path in Path(folder).glob("*/run.json")
        if _submission_in(path.parent) == submission
    ]
    if len(trainings) != 1:
        return own
    of_training = _last_in(trainings[0].parent)
    return own | {key: value for key, value in of_training.items() if key not in own}


def _submission_in(folder: Path) -> str:
    return getattr(read_record(folder), "submission", "")


def _last_in(folder: Path) -> dict[str, Any]:
    lines = read_metrics(folder / "metrics.jsonl")
    last = {key: value for line in lines for key, value in line.items()}
    # What a training came to is its best policy's return, and not its last iteration's.
    result = getattr(read_record(folder), "result", None) or {}
    return last | {key: result[key] for key in result if key.startswith(_OF_THE_BEST_POLICY)}


def metric_names(rows: Sequence[SweepResult]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row.metrics))


def ranked(
    rows: Sequence[SweepResult], metric: str | None, lowest_first: bool
) -> list[SweepResult]:
    """Sort the rows by `metric`, with those that lack it last."""
    if not metric:
        return list(rows)
    if metric not in (names := metric_names(rows)):
        notice(str(unknown("metric", metric, names)) if names else f"No run logged {metric}.")

    def rank(row: SweepResult) -> tuple[bool, float]:
        if not isinstance(value := row.metrics.get(metric), int | float):
            return True, 0
        return False, value if lowest_first else -value

    return sorted(rows, key=rank)


def write_csv(rows: Sequence[SweepResult], path: Path) -> None:
    keys, names = list(rows[0].parameters), metric_names(rows)
    heads = [f"parameter.{key}" if key in _OWN_COLUMNS else key for key in keys]
    heads += [f"metric.{name}" if name in (*keys, *_OWN_COLUMNS) else name for name in names]
    table: list[list[object]] = [["run", "state", *heads, "folder"]]
    for row in rows:
        values = [*row.parameters.values(), *map(row.metrics.get, names)]
        table.append([row.run, row.state, *values, row.folder])
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in table)
    write_whole(path, text.getvalue().encode(errors="replace"))


def _cell(value: object) -> str:
    """Format a cell, and quote text that a spreadsheet would run as a formula."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
    return (
        f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else text
    )
