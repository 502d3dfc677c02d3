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
    file: Annotated[
        str | None,
        Option("--file", "-f", metavar="FILE", help="Roles, or a TFJob or PyTorchJob manifest."),
    ] = None,
    replicas: Annotated[
        str | None,
        Option(metavar="N", help="Run N together. --cpu, --gpu and --memory are then each one's."),
    ] = None,
    restarts: Annotated[
        str | None, Option(metavar="N", help="How often a failure starts the replicas again.")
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
    """Run a command or a group of roles, here or on a cluster, and end with its status."""
    from roving import _swap
    from roving._submit import arrange

    of_group = {"replicas": replicas, "restarts": restarts}
    launch |= {key: value for key, value in of_group.items() if value is not None}
    submission, command, files = arrange(command or [], file, launch)
    settings = submission.settings
    if as_json and not settings.detach:
        raise UsageError("--json needs --detach: an attached run's output is its command's.")
    if swap or swap_in:
        submission.variables |= _swap.variables(swap_in or [])
        submission.search_path.append(_swap.HOOK_FOLDER)
    if submission.backend.is_here and not (settings.detach or settings.dry_run):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.exit(submission.run_here(command, files))
    started = submission.launch(command, files)
    if settings.dry_run:
        return
    if not settings.detach:
        sys.exit(attach(started))
    show_result(
        {"name": started.name, "folder": submission.entry.folder}, started.name, as_json=as_json
    )
