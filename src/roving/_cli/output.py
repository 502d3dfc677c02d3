"""Results go to standard output; notices and progress go to standard error."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated

import typer

from roving._errors import RovingError

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage())


def show_notices() -> None:
    logger = logging.getLogger("roving")
    logger.addHandler(_Notices())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def say(line: str) -> None:
    # sys.stderr is looked up each time, since a live display replaces it to print above itself.
    print(line, file=sys.stderr, flush=True)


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


def show_result(for_programs: Mapping[str, object], for_people: str, *, as_json: bool) -> None:
    try:
        print(json.dumps(for_programs) if as_json else for_people, flush=True)
    except OSError as error:
        # Otherwise Python tries again as it exits, and prints a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise RovingError(
            f"Could not print the result: {error.strerror}. Send standard output elsewhere."
        ) from error


def show_return(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
