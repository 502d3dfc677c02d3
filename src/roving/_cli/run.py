"""`roving run`"""

import signal
import sys
from typing import Annotated

from typer import Argument, Option

from roving._cli.attach import attach
from roving._cli.launch import Launch, with_launch_options
from roving._cli.output import JsonFlag, show_result
from roving._errors import UsageError


@with_launch_options
def run(
    command: Annotated[
        list[str] | None, Argument(metavar="[--] [COMMAND...]", show_default=False)
    ] = None,
    swap: Annotated[
        bool, Option("--swap", help="Make `import multiprocessing` give Roving in your code.")
    ] = False,
    swap_in: Annotated[
        list[str] | None,
        Option(metavar="PACKAGE", help="Swap in this installed package too. Repeatable."),
    ] = None,
    as_json: JsonFlag = False,
    *,
    launch: Launch,
) -> None:
    """Run a command, here or on a cluster, and end with its status."""
    from roving import _swap
    from roving._runs.submission import Submission, stem_of

    command = command or []
    submission = Submission(launch.pop("on", None), launch, stem_of(command))
    settings = submission.settings
    if as_json and not settings.detach:
        raise UsageError("--json needs --detach: an attached run's output is its command's.")
    if swap or swap_in:
        submission.variables |= _swap.variables(swap_in or [])
        submission.search_path.append(_swap.HOOK_FOLDER)
    if submission.backend.is_here and not (settings.detach or settings.dry_run):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.exit(submission.run_here(command))
    started = submission.launch(command)
    if settings.dry_run:
        return
    if not settings.detach:
        sys.exit(attach(started))
    show_result(
        {"name": started.name, "folder": submission.entry.folder}, started.name, as_json=as_json
    )
