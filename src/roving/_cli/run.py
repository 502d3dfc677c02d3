"""`roving run`: run a command."""

import os
import signal
from typing import Annotated

import typer

from roving._errors import UsageError


def run(
    command: Annotated[list[str], typer.Argument(metavar="[--] COMMAND...", show_default=False)],
    swap: Annotated[
        bool, typer.Option("--swap", help="Make `import multiprocessing` give Roving in your code.")
    ] = False,
    swap_in: Annotated[
        list[str] | None,
        typer.Option(metavar="PACKAGE", help="Swap in this installed package too. Repeatable."),
    ] = None,
) -> None:
    """Run a command, and end with its status."""
    from roving import _swap, init

    init()  # A mistake in the settings shows now, not when the command first starts a worker.
    environment = dict(os.environ)
    if swap or swap_in:
        environment |= _swap.environment(os.getcwd(), swap_in or [])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The command would inherit Python's SIG_IGN.
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        hint = f" Try `python {command[0]}`." if command[0].endswith(".py") else ""
        raise UsageError(f"Cannot run {command[0]!r}: {error.strerror}.{hint}") from None
