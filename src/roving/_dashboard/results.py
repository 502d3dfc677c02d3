"""What a run came to, and the settings that it had.

A training's result is that of its best policy, as the terminal prints it. Its `return_mean` means
one thing in `run.json` and another in `metrics.jsonl`, so the page is given labels, never that key.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from roving._dashboard import curves
from roving._dashboard.storage import Folder
from roving._messages import show_return
from roving._runs.index import Entry
from roving._runs.record import Record, as_object
from roving._runs.tracker import Tracker
from roving._sweeps.results import Ranking

_TAIL_BYTES, _LONG_TAIL_BYTES = 8 << 10, 256 << 10
_OPTION = re.compile(r"--?[^\W\d][\w.-]*")
_ASSIGNMENT = re.compile(r"(-{0,2}[^\W\d][\w./-]*)=(.*)", re.DOTALL)

Latest = dict[str, float | None]
"""Each metric's latest value, or None where that was not a number."""


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """The number by which a run is ranked. Only those with the same label can be compared."""

    label: str
    value: float | None
    text: str
    error: str = ""
    """The standard error, as text."""
    detail: str = ""
    is_final: bool = False
    """Whether it is a finished training's, and not the latest value of a metric."""
    lowest_first: bool = False


class Facts(msgspec.Struct, frozen=True):
    """What the list and a comparison can show of a run."""

    result: Result | None = None
    settings: dict[str, Any] = {}
    metrics: Latest = {}
    """By their labels."""

    def columns(self) -> dict[str, Any]:
        settings = {f"setting:{key}": value for key, value in self.settings.items()}
        return settings | {f"metric:{label}": value for label, value in self.metrics.items()}


def facts_of(record: Record | None, latest: Latest, command: Sequence[str] = ()) -> Facts:
    """Gather a run's facts. For a script that trains, give the training's record and metrics."""
    is_training = curves.is_training(latest)
    return Facts(
        _final_result(record) or _latest_result(latest),
        _options_in(command) | _settings_in(record),
        {curves.label_of(key, is_training): value for key, value in latest.items()},
    )


def facts_in(folder: Folder, entry: Entry) -> Facts:
    """Read the facts of a run from the folder that has its metrics."""
    record, command = folder.record(), [] if entry.is_training else entry.command
    if not Tracker(entry).owns_metrics(record):
        return facts_of(None, {}, command)
    return facts_of(record, latest_in(folder), command)


def as_part_of(sweep: Mapping[str, Any], entry: Entry, facts: Facts) -> Facts:
    """Judge a sweep's script by the sweep's metric, and add the parameters that went by `-e`."""
    point = sweep.get("points", {}).get(os.path.basename(entry.local), {})
    command = " ".join(sweep["command"])
    variables = {key: value for key, value in point.items() if f"{{{key}}}" not in command}
    result, ranking = facts.result, Ranking(**sweep.get("ranking", {}))
    if ranking.metric in facts.metrics and "algorithm" not in facts.settings:
        result = _latest_result(facts.metrics, ranking)
    return Facts(result, variables | facts.settings, facts.metrics)


def latest_in(folder: Folder) -> Latest:
    """Read the latest values from the end of a run's metrics."""
    size, tail = folder.read_or_nothing(curves.FILE, -_TAIL_BYTES, _TAIL_BYTES)
    latest: dict[str, object] = {}
    for line in tail.split(b"\n")[:-1]:
        latest |= as_object(line) or {}
    is_seldom = curves.is_training(latest) and "eval_return_mean" not in latest
    if size > len(tail) and (is_seldom or not latest):
        tail = folder.read_or_nothing(curves.FILE, -_LONG_TAIL_BYTES, _LONG_TAIL_BYTES).data
        lines = tail.split(b"\n")[:-1]
        evaluations = [line for line in lines if b'"eval_return_mean"' in line]
        for line in (*lines[-1:], *evaluations[-1:]):
            latest = (as_object(line) or {}) | latest
    return {
        key: value if curves.is_drawable(value) else None
        for key, value in latest.items()
        if value is None or isinstance(value, int | float)
    }


def _final_result(record: Record | None) -> Result | None:
    result = {k: v for k, v in ((record and record.result) or {}).items() if curves.is_drawable(v)}
    policy = f"The policy of iteration {result.get('iteration', 0):,}"
    if (rating := result.get("rating")) is not None:
        won = f"{policy} won {result.get('win_rate', 0):.1%} of its games against random play."
        return Result("Rating", rating, f"{rating:,.0f}", detail=won, is_final=True)
    if (mean := result.get("return_mean")) is not None:
        error = show_return(result["return_stderr"]) if "return_stderr" in result else ""
        episodes = f", over {result['episodes']:,} new episodes" if "episodes" in result else ""
        detail = f"{policy}{episodes}."
        return Result("Evaluation return", mean, show_return(mean), error, detail, is_final=True)
    if (fitness := result.get("fitness")) is not None:
        return Result("Best fitness", fitness, f"{fitness:.6g}", is_final=True)
    return None


def _latest_result(latest: Latest, ranking: Ranking | None = None) -> Result | None:
    keys = curves.by_interest(latest.keys() - curves.AXES, list(latest))
    if not (key := ranking.metric if ranking else next(iter(keys), None)):
        return None
    is_training = curves.is_training(latest)
    label, value = curves.label_of(key, is_training), latest[key]
    if value is None:
        text = "no value"
    elif is_training:
        text = f"{value:,.0f}" if key == "rating" else show_return(value)
    else:
        text = f"{value:.6g}"
    label = f"Latest {label.lower() if is_training else label}"
    return Result(label, value, text, lowest_first=ranking.lowest if ranking else _is_a_loss(key))


def _is_a_loss(metric: str) -> bool:
    return not {"loss", "error"}.isdisjoint(re.split(r"[\W_]", metric.lower()))


def _settings_in(record: Record | None) -> dict[str, Any]:
    if not record:
        return {}
    identity = {"algorithm": record.algorithm, "environment": record.environment}
    settings = identity | {"seed": record.seed} | record.settings if record.algorithm else {}
    settings |= {f"budget.{key}": limit for key, limit in record.budget.items()}
    settings |= {f"version.{name}": version for name, version in record.packages.items()}
    return settings | ({"version.code": record.code_hash[:8]} if record.code_hash else {})


def _options_in(command: Sequence[str]) -> dict[str, Any]:
    """Take a script's settings from `--key value` and `key=value`. The rest is its `program`."""
    options: dict[str, list[str]] = {}
    rest, values = list[str](), None
    for word in without_path(command):
        if assigned := _ASSIGNMENT.fullmatch(word):
            options.setdefault(assigned[1], []).append(assigned[2])
            values = None
        elif _OPTION.fullmatch(word):
            values = options.setdefault(word, [])
        else:
            (rest if values is None else values).append(word)
    program = {"program": shlex.join(rest)} if rest else {}
    return program | {key: " ".join(given) if given else True for key, given in options.items()}


def without_path(command: Sequence[str]) -> list[str]:
    """Drop the path that a shell found for the program, which would crowd out its arguments."""
    if command and os.path.isabs(command[0]):
        return [os.path.basename(command[0]), *command[1:]]
    return list(command)
