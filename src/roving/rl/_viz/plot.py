"""`roving plot`: read runs' metrics as labelled curves, and draw them into a file.

The seeds of one experiment make one curve. Drawing never touches pyplot, and so needs no display.
"""

import json
import logging
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter
from msgspec.structs import replace
from numpy.typing import NDArray

from roving import UsageError
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._viz import out_path
from roving.runs import find_runs, read_metrics, read_record, replacing
from roving.settings import unknown

if TYPE_CHECKING:
    from roving.rl._train import Result

notices = logging.getLogger("roving.rl")

LINE = "line"
"""The x axis of runs that logged no count of their own: the line's number in `metrics.jsonl`."""

SUFFIXES = ".png", ".svg", ".pdf"

_METRICS = "metrics.jsonl"
_USUAL_X = "steps", "step", "iteration", "epoch", LINE
_USUAL_METRICS = "eval_return_mean", "return_mean", "fitness"
_LONGEST_LABEL = 60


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
    """The runs of one experiment, under one label."""

    environment: str
    label: str
    seeds: list[Series]

    def band(self) -> Band:
        """The seeds' mean and range, where all have data. A mean of the survivors would jump."""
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
    """All that decides a training run's outcome, but for the seed."""

    def series(self, x: str, metric: str) -> Series:
        # A command that went back to a checkpoint has logged some points twice.
        points = {row[x]: row[metric] for row in self.rows if x in row and metric in row}
        return Series(*np.array(sorted(points.items()), np.float64).reshape(-1, 2).T)


def chart(names: Sequence[str], metric: str | None = None, x: str | None = None) -> Chart:
    """Read the named runs, and group their series into curves."""
    folders = {folder.resolve(): folder for name in names for folder in find_runs(name)}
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
        notices.warning(f"Left out, with {lack}: {', '.join(lacking)}.")
    return kept


def _usual_metric(runs: list[_Run], x: str, logged: list[str]) -> str:
    choices = [key for key in logged if key not in (x, *_USUAL_X)]
    if all(_has(run, "rating") or run.experiment.get("self_play") for run in runs):
        return "rating"  # A return says nothing of self-play.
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
            f"These share settings and a seed, so there is no band: {', '.join(twins)}."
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
    """Give each curve the shortest label that tells it from the others of its environment."""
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


_AXIS_NAMES = {
    "steps": "Environment steps",
    "seconds": "Seconds of training",
    "iteration": "Iteration",
    "episodes": "Episodes",
    "rating": "Rating (random play is 0)",
    "win_rate": "Win rate against random play",
    "eval_return_mean": "Evaluation return",
    "return_mean": "Mean training return",
}
# Okabe and Ito's colours, which people with colour blindness can tell apart.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333"
_DASHES = "-", "--", ":", "-."
_PANELS_IN_A_ROW = 3
_MOST_LABELS_INSIDE = 5
_STYLE = {
    "text.parse_math": False,  # A run may have a dollar sign in its name.
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.xmargin": 0.01,
    "grid.color": "#e8e8e8",
    "legend.edgecolor": "none",
    "xtick.color": "#555555",
    "ytick.color": "#555555",
}


def plot(
    runs: "str | os.PathLike[str] | Result | Iterable[str | os.PathLike[str] | Result]",
    to: str | os.PathLike[str] | None = None,
    *,
    metric: str | None = None,
    x: str | None = None,
    title: str | None = None,
) -> Figure:
    """Draw learning curves, with a band over seeds, as `roving plot` does.

    Each environment gets a panel, and labels name the settings that differ. A band ends with its
    shortest run, and longer ones go on as thin lines. In a sweep, the parameter `seed` makes it.

    Args:
        runs: One or several of: a result of `rl.train`, a run's name or folder, a sweep, or a
            folder of runs.
        to: A `.png`, `.svg` or `.pdf` file to write. By default, none is written.
        metric: The key of the metric. By default, the rating or the evaluation return, or the
            training return if a run has fewer than two evaluations.
        x: The key of the horizontal axis. By default, the first that every run has of `steps`,
            `step`, `iteration`, `epoch` and `line`, which is the line's number.
        title: By default, the environment.

    Returns:
        Matplotlib's figure, which you can change and save.

    Raises:
        UsageError: There is no such run, or no run has logged `metric` or `x`.

    Example:
        rl.plot(["ppo-Hopper-v5-seed0", "ppo-Hopper-v5-seed1"], "hopper.png")
    """
    is_one = isinstance(runs, str | os.PathLike) or not isinstance(runs, Iterable)
    several: Any = [runs] if is_one else runs
    names = [os.fspath(run if isinstance(run, str | os.PathLike) else run.path) for run in several]
    if not names:
        raise UsageError("There is nothing to plot. Give at least one run.")
    path = None if to is None else out_path("to", os.fspath(to), SUFFIXES)
    return render(chart(names, metric, x), title, path)


def render(found: Chart, title: str | None, path: Path | None) -> Figure:
    """Draw a chart in Roving's style, and write it to `path` if there is one."""
    with (
        style.context(["default", _STYLE]),
        warnings.catch_warnings(record=True, action="always") as complaints,
    ):
        figure = draw(found, title)
        if path is None:
            return figure
        with replacing(path) as partial:
            # A legend beside the axes makes the image grow, and never squeezes them.
            figure.savefig(partial, dpi=150, bbox_inches="tight", pad_inches=0.15)
    is_drawn_here = path.suffix.lower() != ".svg"
    if is_drawn_here and any("Glyph" in str(each.message) for each in complaints):
        notices.warning("The font lacks some letters of the labels. An .svg file would keep them.")
    return figure


def draw(found: Chart, title: str | None) -> Figure:
    """A panel for each environment, since their returns have nothing in common."""
    environments = list(dict.fromkeys(curve.environment for curve in found.curves))
    panels = [[c for c in found.curves if c.environment == name] for name in environments]
    is_crowded = max(map(len, panels)) > _MOST_LABELS_INSIDE
    columns = 1 if is_crowded else min(len(panels), _PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    width, height = (7.0, 4.0) if columns == 1 else (4.6, 3.4)
    figure = Figure((width * columns, height * rows), layout=None if is_crowded else "constrained")
    if is_crowded:
        figure.subplots_adjust(hspace=0.35)
    # A label looks the same in every panel.
    labels = list(dict.fromkeys(curve.label for curve in found.curves))
    for number, curves in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        lines = [_draw_curve(axes, curve, labels.index(curve.label)) for curve in curves]
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1.0)}
        # Given outright, since a legend that finds its own labels skips those that start with _.
        legend = axes.legend(lines, ["."] * len(lines), **(beside if is_crowded else {}))
        for text, curve in zip(legend.get_texts(), curves, strict=True):
            text.set_text(_printable(describe(curve)))
        heading = title if title is not None and len(panels) == 1 else curves[0].environment
        axes.set_title(_printable(heading))
        axes.set_xlabel(_printable(_AXIS_NAMES.get(found.x, found.x)))
        axes.set_ylabel(_printable(_AXIS_NAMES.get(found.metric, found.metric)))
        axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter(_short_numbers(max(map(abs, axes.get_xlim())), 1e4))
        axes.yaxis.set_major_formatter(_short_numbers(max(map(abs, axes.get_ylim())), 1e5))
    if title and len(panels) > 1:
        figure.suptitle(_printable(title), fontweight="bold")
    return figure


def describe(curve: Curve) -> str:
    return f"{curve.label} ({len(curve.seeds)} seeds)" if len(curve.seeds) > 1 else curve.label


def _draw_curve(axes: Axes, curve: Curve, number: int) -> Line2D:
    colour = _COLOURS[number % len(_COLOURS)]
    appearance: dict[str, Any] = {
        "color": colour,
        "linestyle": _DASHES[number // len(_COLOURS) % len(_DASHES)],
        "markersize": 4,
    }
    band = curve.band()
    (line,) = axes.plot(band.x, band.mean, linewidth=1.8, marker=_marker(band.x), **appearance)
    if len(curve.seeds) == 1:
        return line
    axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.18, linewidth=0)
    for seed in curve.seeds:
        # What a seed did after the others had ended is drawn thin, and by itself.
        x, y = seed.after(band.x[-1]) if len(band.x) > 1 else seed
        axes.plot(x, y, linewidth=0.8, alpha=0.6, marker=_marker(seed.x), **appearance)
    return line


def _marker(x: Any) -> str:
    return "o" if len(x) == 1 else ""


def _short_numbers(largest: float, shorten_from: float) -> FuncFormatter:
    units = [(1e9, "B"), (1e6, "M"), (1e3, "k")] if shorten_from <= largest < 1e13 else []
    size, letter = next((unit for unit in units if largest >= unit[0]), (1.0, ""))

    def show(value: float, position: int) -> str:
        if abs(value) <= largest * 1e-12:
            return "0"
        return f"{value / size:,.10g}{letter}".replace("-", "\N{MINUS SIGN}")

    return FuncFormatter(show)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)
