"""What verbs print: results go to standard output, and notices and progress to standard error."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from roving._errors import RovingError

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


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows in aligned columns."""
    cells = [heads, *([cell or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
