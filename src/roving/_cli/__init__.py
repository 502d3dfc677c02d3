"""The command line: parse, call the Python layer, print. One file a verb.

A verb imports what it needs when it runs, so that `--help` is quick and needs no extra.
"""

import os
import signal
import sys
from typing import NoReturn

from roving._errors import RovingError, UsageError


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        _dispatch()
    except RovingError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except _Stopped as stopped:
        print(f"Stopped by {stopped}. Run the same command to resume.", file=sys.stderr)
        sys.exit(1)


def _dispatch() -> None:
    # Imported here, since every worker imports the `roving` script and so this module.
    import typer

    from roving._cli.eval import evaluate
    from roving._cli.output import show_notices
    from roving._cli.run import run
    from roving._cli.train import train

    app = typer.Typer(
        help="Write it for your laptop, run it on any cluster.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("train", no_args_is_help=True)(train)
    app.command("eval", no_args_is_help=True)(evaluate)
    # Options after the command's first word are the command's own.
    app.command("run", no_args_is_help=True, context_settings={"allow_interspersed_args": False})(
        run
    )

    # `python -m roving` finds an environment's module in the working folder; `roving` should too.
    sys.path.append(os.getcwd())
    show_notices()
    app(prog_name="roving")


class _Stopped(BaseException):
    """Typer would turn KeyboardInterrupt into a silent exit, with a status of its own."""


def _stop(number: int, frame: object) -> NoReturn:
    raise _Stopped(signal.Signals(number).name)
