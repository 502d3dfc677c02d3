"""Drawing curves into a file. It never touches pyplot, and so needs no display."""

import logging
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from roving.rl._viz.curves import Chart, Curve, chart
from roving.rl._viz.out_files import out_path, replacing

notices = logging.getLogger("roving.rl")

_AXIS_NAMES = {
    "steps": "Environment steps",
    "seconds": "Seconds of training",
    "iteration": "Iteration",
    "episodes": "Episodes",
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
    runs: Sequence[str], out: str, *, metric: str | None, x: str | None, title: str | None
) -> tuple[Path, Chart]:
    path = out_path("--to", out, (".png", ".svg", ".pdf"))
    found = chart(runs, metric, x)
    with (
        style.context(["default", _STYLE]),
        warnings.catch_warnings(record=True, action="always") as complaints,
        replacing(path) as partial,
    ):
        # A legend beside the axes makes the picture grow, and never squeezes them.
        draw(found, title).savefig(partial, dpi=150, bbox_inches="tight", pad_inches=0.15)
    is_drawn_here = path.suffix.lower() != ".svg"
    if is_drawn_here and any("Glyph" in str(each.message) for each in complaints):
        notices.warning("The font lacks some letters of the labels. An .svg file would keep them.")
    return path, found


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
    look: dict[str, Any] = {
        "color": colour,
        "linestyle": _DASHES[number // len(_COLOURS) % len(_DASHES)],
        "markersize": 4,
    }
    band = curve.band()
    (line,) = axes.plot(band.x, band.mean, linewidth=1.8, marker=_marker(band.x), **look)
    if len(curve.seeds) == 1:
        return line
    axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.18, linewidth=0)
    for seed in curve.seeds:
        # What a seed did after the others had ended is drawn thin, and by itself.
        x, y = seed.after(band.x[-1]) if len(band.x) > 1 else seed
        axes.plot(x, y, linewidth=0.8, alpha=0.6, marker=_marker(seed.x), **look)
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
