"""What verbs print: results go to standard output, and notices and progress to standard error."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from roving._errors import RovingError
from roving._messages import counted, show_return

if TYPE_CHECKING:
    from roving.rl._collect.evaluation import Returns
    from roving.rl._league.matches import Match
    from roving.rl._train import Result

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's name, folder or id.")]
JobOption = Annotated[
    str | None,
    typer.Option(
        "--job", metavar="JOB", help="A workers' job or a replica, as `roving status` names it."
    ),
]


@contextmanager
def stray_output_to_stderr() -> Iterator[None]:
    """Keep what environments print, here or in workers started here, out of the result."""
    result = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(result, 1)
        os.close(result)


def show_result(for_programs: object, for_people: str, *, as_json: bool) -> None:
    """Print a verb's result, as JSON or as text."""
    text = json.dumps(for_programs) if as_json else for_people
    try:
        try:
            print(text, flush=True)
        except UnicodeEncodeError as error:  # The locale lacks one of its letters.
            print(
                text.encode(error.encoding, "backslashreplace").decode(error.encoding), flush=True
            )
    except OSError as error:
        # Otherwise Python tries again as it exits, and prints a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise RovingError(
            f"Could not print the result: {error.strerror}. Send standard output elsewhere."
        ) from error


def show_evaluation(returns: "Result | Returns") -> str:
    """Format a mean return with its standard error, and below it any means of the info."""
    error = "" if returns.return_stderr is None else f" ± {show_return(returns.return_stderr)}"
    spread = f"std {show_return(returns.return_std)}, {counted(returns.episodes, 'episode')}"
    lines = [f"Evaluation return: {show_return(returns.return_mean)}{error} ({spread})"]
    lines += (f"Mean {key}: {show_return(mean)}" for key, mean in returns.info.items())
    lines += (f"Return of {name}: {show_return(mean)}" for name, mean in returns.policies.items())
    return "\n".join(lines)


def show_match(match: "Match", opponent: str) -> str:
    """Format a policy's points with their standard error, and below them its results by side."""
    if not match.games:
        return "No game was finished."
    error = "" if match.points_stderr is None else f" ± {match.points_stderr:.3f}"
    rows = [
        [name, *(f"{count:,}" for count in each[:4]), f"{each.points:.3f}"]
        for name, each in {**match.sides, "both": match}.items()
    ]
    # Where each game is worth the same, the return says no more than the points.
    has_stakes = abs(match.return_mean - (2 * match.points - 1)) > 1e-9
    stakes = f"; mean return {show_return(match.return_mean)}" if has_stakes else ""
    return (
        f"The policy's points against {opponent}: {match.points:.3f}{error}{stakes}\n"
        f"{table(['As', 'Games', 'Wins', 'Draws', 'Losses', 'Points'], rows)}"
    )


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows in aligned columns."""
    cells = [heads, *([cell or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
