"""From the runs that a user names to labelled curves, with the seeds of one experiment together."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from roving._errors import UsageError, unknown
from roving._runs import index
from roving._runs.files import RUNS, as_path, matching
from roving._runs.record import read_metrics, read_record
from roving._runs.run import up_to_date
from roving.rl._algorithms import ALGORITHMS, load

notices = logging.getLogger("roving.rl")

LINE = "line"
"""The x axis of runs that logged no count of their own: the line's number in `metrics.jsonl`."""

_METRICS = "metrics.jsonl"
_USUAL_X = "steps", "step", "iteration", "epoch", LINE
_USUAL_METRICS = "eval_return_mean", "return_mean", "fitness"
_LONGEST_LABEL = 60
_VISIBLE = re.compile(r"[^.].*")


class Series(NamedTuple):
    """One run's points, in order of x."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]

    def after(self, start: float) -> "Series":
        x = np.concatenate([[start], self.x[self.x > start]])
        return Series(x, np.interp(x, self.x, self.y))


class Band(NamedTuple):
    x: NDArray[np.float64]
    mean: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


class Curve(NamedTuple):
    environment: str
    label: str
    seeds: list[Series]

    def band(self) -> Band:
        """Only where every seed has data: a mean of the survivors would jump as each one ends."""
        x = np.unique(np.concatenate([seed.x for seed in self.seeds]))
        x = x[(x >= max(s.x[0] for s in self.seeds)) & (x <= min(s.x[-1] for s in self.seeds))]
        y = np.array([np.interp(x, seed.x, seed.y) for seed in self.seeds])
        return Band(x, y.mean(axis=0), y.min(axis=0), y.max(axis=0))


class Chart(NamedTuple):
    x: str
    metric: str
    curves: list[Curve]


class _Run(NamedTuple):
    folder: Path
    rows: list[dict[str, float]]
    environment: str
    seed: int | None
    experiment: dict[str, Any]
    """Of a training run: all that decides its outcome, but for the seed."""

    def series(self, x: str, metric: str) -> Series:
        # A command that went back to a checkpoint has logged some points twice.
        points = {row[x]: row[metric] for row in self.rows if x in row and metric in row}
        return Series(*np.array(sorted(points.items()), np.float64).reshape(-1, 2).T)


def chart(names: Sequence[str], metric: str | None = None, x: str | None = None) -> Chart:
    folders = {folder.resolve(): folder for name in names for folder in _folders(name)}
    runs = _keep(list(map(_read, folders.values())), (), "no metrics yet")
    logged = list(dict.fromkeys(key for run in runs for row in run.rows for key in row))
    for kind, key in (("metric", metric), ("x axis", x)):
        if key is not None and key not in logged:
            raise unknown(kind, key, logged)
    x = x or next(key for key in _USUAL_X if all(_has(run, key) for run in runs))
    metric = metric or _usual_metric(runs, x, logged)
    runs = _keep(runs, (x, metric), f"no line with both {metric} and {x}")
    groups = _grouped(runs)
    curves = [
        Curve(group[0].environment, label, [run.series(x, metric) for run in group])
        for group, label in zip(groups, _labels(groups), strict=True)
    ]
    return Chart(x, metric, curves)


def _folders(name: str) -> list[Path]:
    """A run's folder, or those of the runs in a sweep or any other folder."""
    given = as_path("run", up_to_date(name))
    for path in (given, RUNS / given):
        if found := _runs_in(path):
            return found
    entries = index.entries()
    named = [entry for entry in entries if name in (entry.name, entry.id)][-1:]
    named = named or [entry for entry in entries if entry.sweep == name]
    if found := [folder for entry in named for folder in _runs_in(Path(entry.local))]:
        return found
    if elsewhere := [entry.name for entry in named if not entry.has_folder_here]:
        raise UsageError(f"{name} has no metrics here. Run `roving fetch {elsewhere[0]}` first.")
    if named or os.path.exists(given) or os.path.exists(RUNS / given):
        raise UsageError(
            f"{name} holds no {_METRICS}. Name a run that has logged some, or a folder of runs."
        )
    nearby = [path.name for path in matching(RUNS, _VISIBLE) if _runs_in(path)]
    nearby += [str(path) for path in matching(given.parent, _VISIBLE) if _runs_in(path)]
    if nearby:
        raise unknown("run", name, nearby)
    raise UsageError(f"There is no run at {name}. Make one with `roving train`.")


def _runs_in(folder: Path) -> list[Path]:
    if os.path.exists(folder / _METRICS):
        return [folder]
    inside = matching(folder, _VISIBLE) if os.access(folder, os.R_OK) else []
    return [path for path in inside if os.path.exists(path / _METRICS)]


def _read(folder: Path) -> _Run:
    lines = [_numbers(row) for row in read_metrics(folder / _METRICS)]
    rows = [{LINE: number, **row} for number, row in enumerate(lines, 1) if row]
    record = read_record(folder)
    if not record or not record.algorithm:
        return _Run(folder, rows, "", None, {})
    # The run may be older than some settings.
    if record.algorithm in ALGORITHMS:
        kind = load(record.algorithm).Settings
        record = replace(record, settings=msgspec.to_builtins(kind()) | record.settings)
    experiment = {key: value for key, value in record.identity().items() if key != "seed"}
    return _Run(folder, rows, record.environment or "", record.seed, experiment)


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in row.items()
        if isinstance(value, int | float) and abs(value) < 1e150  # Not NaN, nor too big to draw.
    }


def _has(run: _Run, *keys: str) -> bool:
    return any(all(key in row for key in keys) for row in run.rows)


def _keep(runs: list[_Run], keys: Sequence[str], lack: str) -> list[_Run]:
    kept = [run for run in runs if _has(run, *keys)]
    if not kept:
        raise UsageError(
            f"There is nothing to plot: {runs[0].folder} has {lack}. "
            + ("Choose another --metric or --x." if keys else "Wait for its first line.")
        )
    if lacking := [str(run.folder) for run in runs if not _has(run, *keys)]:
        notices.warning("Left out, with %s: %s.", lack, ", ".join(lacking))
    return kept


def _usual_metric(runs: list[_Run], x: str, logged: list[str]) -> str:
    choices = [key for key in logged if key not in (x, *_USUAL_X)]
    usual = [key for key in _USUAL_METRICS if key in choices]
    # A short run may not have had two evaluations yet.
    ample = [key for key in usual if all(len(run.series(x, key).x) > 1 for run in runs)]
    if found := ample[:1] or usual[-1:] or (choices if len(choices) == 1 else []):
        return found[0]
    raise UsageError(
        f"Say what to plot with --metric. Choose from: {', '.join(choices or logged)}."
    )


def _grouped(runs: list[_Run]) -> list[list[_Run]]:
    def experiment(run: _Run) -> str:
        return json.dumps(run.experiment, sort_keys=True)

    seeds = Counter((experiment(run), run.seed) for run in runs)
    # With one seed twice, something else tells them apart, such as the number of workers.
    repeated = {key for (key, _), count in seeds.items() if count > 1}
    if twins := [str(r.folder) for r in runs if r.experiment and seeds[experiment(r), r.seed] > 1]:
        notices.warning(
            "These share settings and a seed, so there is no band: %s.", ", ".join(twins)
        )
    groups: dict[tuple[str, ...], list[_Run]] = {}
    for run in runs:
        key: tuple[str, ...] = (experiment(run),)
        if not run.experiment or key[0] in repeated:
            key += (str(run.folder.resolve().parent), _name(run.folder))
        groups.setdefault(key, []).append(run)
    return list(groups.values())


def _name(folder: Path) -> str:
    """A run's name. In a sweep, its parameters less the seed."""
    folder = folder.resolve()
    if not os.path.exists(folder.parent / "sweep.json"):
        return folder.name
    # A digest is added where parameters have capitals, or were changed or cut to make a name.
    parameters = re.sub(r"-[0-9a-f]{8}$", "", folder.name)
    if parameters != folder.name and re.search(r"=[^,]*_|.{100}", parameters):
        return folder.name
    kept = [pair for pair in parameters.split(",") if not pair.startswith("seed=")]
    return ", ".join(kept) or folder.parent.name


def _labels(groups: list[list[_Run]]) -> list[str]:
    """The shortest of these that tells each curve from the others of its environment."""
    firsts = [group[0] for group in groups]
    labels = [_settings_label(run, firsts) or _name(run.folder) for run in firsts]
    longer_names: list[Callable[[_Run], str]] = [
        lambda run: _name(run.folder),
        lambda run: f"{run.folder.resolve().parent.name}: {_name(run.folder)}",
        lambda run: str(run.folder),
    ]
    for longer in longer_names:
        keys = [(run.environment, label) for run, label in zip(firsts, labels, strict=True)]
        uses = Counter(keys)
        labels = [
            key[1] if uses[key] == 1 else longer(run) for run, key in zip(firsts, keys, strict=True)
        ]
    return labels


def _settings_label(run: _Run, others: Iterable[_Run]) -> str:
    if not run.experiment:
        return ""
    own = run.experiment
    peers = [
        other.experiment
        for other in others
        if all(other.experiment.get(key) == own[key] for key in ("algorithm", "environment"))
    ]
    differing = [key for key in own if any(peer.get(key) != own[key] for peer in peers)]
    label = ", ".join([own["algorithm"], *(f"{key}={_brief(own[key])}" for key in differing)])
    return label if len(label) <= _LONGEST_LABEL else ""


def _brief(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
