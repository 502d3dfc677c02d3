"""Showing a run's metrics as they come: a live display on a terminal, and lines elsewhere."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import TYPE_CHECKING, Any

from rich.columns import Columns
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from roving._messages import say, show_return

if TYPE_CHECKING:
    from roving._cli.terminal_log import TerminalLog
    from roving.rl._settings import Budget

Row = Mapping[str, Any]

_SECONDS_BETWEEN_LINES = 2.0
_WIDTH = 60
# The labels, and room for the terminal's "^C": a line that wraps is left behind on the screen.
_MARGIN = 18
_BARS = "▁▂▃▄▅▆▇█"


@contextmanager
def progress(budget: "Budget", log: "TerminalLog | None") -> Iterator[Callable[[Row], None]]:
    """Give a function that shows a row of metrics. A `log` gets lines in place of the display."""
    console = Console(file=log.terminal) if log else Console(stderr=True)
    display = _Display(budget, draw_curve=console.encoding.startswith("utf"))
    is_live, last_line = sys.stderr.isatty() and not console.is_dumb_terminal, -math.inf

    def show(row: Row) -> None:
        nonlocal last_line
        display.show(row)
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            line = "  ".join(f"{name} {value}" for name, value in _figures(display.row))
            if not is_live:
                say(line)
            elif log:
                log.write(f"{line}\n")

    with ExitStack() as stack:
        if is_live:
            # Drawing takes CPU time from the workers, so it is done seldom.
            live = Live(display, console=console, refresh_per_second=2, redirect_stdout=False)
            stack.enter_context(live)
            if log:  # The display has put its own stream there.
                stack.enter_context(redirect_stderr(log.copying(sys.stderr)))
        yield show


class _Display:
    def __init__(self, budget: "Budget", *, draw_curve: bool) -> None:
        self._budget = budget
        self._draw_curve = draw_curve
        self.row: Row = {}
        self._curve: list[float] = []

    def show(self, row: Row) -> None:
        if (point := row.get("rating" if _is_self_play(row) else "return_mean")) is not None:
            self._curve.append(point)
        self.row = {**self.row, **row}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not (row := self.row):
            return
        figures = [
            Text.assemble((name, "dim"), "\n", (value, "bold")) for name, value in _figures(row)
        ]
        yield Columns(figures, padding=(0, 2))
        width = max(1, min(_WIDTH, options.max_width - _MARGIN))
        charts = Table.grid(padding=(0, 2))
        if self._draw_curve and self._curve:
            name = "rating" if _is_self_play(row) else "return"
            charts.add_row(name, Text(sparkline(self._curve, width), style="cyan"))
        limits = {"steps": self._budget.steps, "seconds": self._budget.seconds}
        if shares := [row[key] / limit for key, limit in limits.items() if limit]:
            done = min(1.0, max(shares))
            charts.add_row("budget", ProgressBar(1, done, width=width), f"{done:.0%}")
        yield charts


def sparkline(values: Sequence[float], width: int) -> str:
    count = min(width, len(values))
    spans = [
        values[len(values) * i // count : len(values) * (i + 1) // count] for i in range(count)
    ]
    means = [sum(span) / len(span) for span in spans]
    low, high = min(means), max(means)
    top = len(_BARS) - 1
    return "".join(_BARS[round(top * (mean - low) / (high - low or 1))] for mean in means)


def _is_self_play(row: Row) -> bool:
    return "opponents" in row


def _figures(row: Row) -> list[tuple[str, str]]:
    """The figures to show. `row` has the latest value of each key, from whichever line had it."""
    scores = [
        ("return", show_return(row["return_mean"])),
        ("evaluation", show_return(row.get("eval_return_mean"))),
    ]
    if _is_self_play(row):
        is_rated = "rating" in row and "win_rate" in row
        scores = [
            ("rating", f"{row['rating']:,.0f}" if is_rated else "-"),
            ("beats random", f"{row['win_rate']:.0%}" if is_rated else "-"),
        ]
    return [
        ("iteration", f"{row['iteration']:,}"),
        ("steps", f"{row['steps']:,}"),
        ("seconds", f"{row['seconds']:,.0f}"),
        ("steps/s", f"{row['steps'] / row['seconds']:,.0f}"),
        *scores,
    ]
