"""`roving run`, and staying attached to a run until it ends."""

import os
import re
import signal
import sys
from typing import Annotated

from typer import Argument, Option

from roving import _swap
from roving._bundle.requirements import explain_missing_module
from roving._cli.launch import Launch, with_launch_options
from roving._cli.output import JsonFlag, show_result
from roving._errors import RovingError, Stopped, UsageError
from roving._messages import say
from roving._runner.disk import write_all
from roving._runs import launching
from roving._runs.lookup import backend_of
from roving._runs.run import Run, output
from roving._submit import arrange
from roving.backends import storage_session

_TAIL_BYTES = 4096


def attach(run: Run, results_to: int = 1) -> int:
    """Show a run's output as it comes, say how it ended, and return its exit status."""

    try:
        with storage_session():
            tail = show_output(run, True, None, results_to)
            ending = run._tracker.conclude()
    except Stopped:
        raise RovingError(
            f"{run.name} goes on. Follow it with `roving logs -f {run.name}`, "
            f"or end it with `roving stop {run.name}`."
        ) from None
    if ending.state != "finished":
        is_news = ending.reason and ending.reason.encode() not in tail
        say(f"{run.name} {ending.state}. {ending.reason if is_news else ''}".strip())
        if missing := re.findall(rb"No module named '([\w.]+)'", tail):
            say(_explain_missing(missing[-1].decode(), run))
    entry = run._tracker.entry
    if entry.has_folder_here and not entry.is_on_volume and os.path.isdir(entry.local):
        say(f"Its run folder is in {entry.local}.")
    return int(ending.state != "finished") if ending.exit_status is None else ending.exit_status


def show_output(run: Run, follow: bool, job: str | None, results_to: int = 1) -> bytes:
    """Copy a run's output to this process's, and return the last few thousand bytes."""

    tail = b""
    for fd, data in output(run._tracker, follow, job):
        try:
            write_all(results_to if fd == 1 else 2, data)
        except BrokenPipeError:  # As in `roving logs RUN | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sys.exit(1)
        tail = (tail + data)[-_TAIL_BYTES:]
    return tail


def _explain_missing(module: str, run: Run) -> str:

    backend = backend_of(run._tracker.entry)
    remedy = backend.remedy_for_packages()
    of_roles = run._tracker.entry.images_of_roles
    image = " or ".join(filter(None, of_roles)) if of_roles else backend.settings.image
    return explain_missing_module(
        module, "This machine", image, os.getcwd(), remedy, runs_roving=not of_roles
    )


@with_launch_options
def run(
    command: Annotated[
        list[str] | None,
        Argument(metavar="[--] [COMMAND...]", help="The program and its arguments."),
    ] = None,
    file: Annotated[
        str | None,
        Option(
            "--file",
            "-f",
            metavar="FILE",
            help="Run the roles in this file, or a Kubeflow manifest.",
        ),
    ] = None,
    replicas: Annotated[
        str | None,
        Option(
            metavar="N",
            help="Run N copies as a group. --cpu, --gpu, --memory and --image are then each one's.",
        ),
    ] = None,
    restarts: Annotated[
        str | None, Option(metavar="N", help="Start the group again up to N times after a failure.")
    ] = None,
    swap: Annotated[
        bool,
        Option("--swap", help="Give your code Roving for multiprocessing and ProcessPoolExecutor."),
    ] = False,
    swap_in: Annotated[
        list[str] | None,
        Option(metavar="PACKAGE", help="Swap in this installed package too. Repeatable."),
    ] = None,
    as_json: JsonFlag = False,
    *,
    launch: Launch,
) -> None:
    """Run a command or a group of roles, here or on a cluster.

    Roving shows the output and exits with the command's status. Options after the command's first
    word are the command's own. With no command, the image's own runs as it is: nothing is shipped,
    and there is no run folder. --json needs --detach, and prints the run's name and folder.
    """

    of_group = {"replicas": replicas, "restarts": restarts}
    launch |= {key: value for key, value in of_group.items() if value is not None}
    submission, command, files = arrange(command or [], file, launch)
    settings = submission.settings
    if as_json and not settings.detach:
        raise UsageError("--json needs --detach: an attached run's output is its command's.")
    if swap or swap_in:
        submission.variables |= _swap.variables(swap_in or [], command)
        submission.search_path.append(_swap.HOOK_FOLDER)
    if not (settings.detach or settings.dry_run) and submission.can_run_here():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.exit(submission.run_here(command, files))
    started = launching.launch(submission, command, files)
    if settings.dry_run:
        return
    if not settings.detach:
        sys.exit(attach(started))
    show_result(
        {"name": started.name, "folder": submission.entry.folder}, started.name, as_json=as_json
    )
