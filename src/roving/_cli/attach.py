"""Staying with a run: its output as it comes, and then how it ended."""

import os
import re
import sys
from typing import TYPE_CHECKING

from roving._errors import RovingError, Stopped
from roving._messages import say

if TYPE_CHECKING:
    from roving._runs.run import Run

_TAIL_BYTES = 4096


def attach(run: "Run", results_to: int = 1) -> int:
    """Returns the program's exit status."""
    try:
        with run._tracker.batch():
            tail = show_output(run, True, None, results_to)
            ending = run._tracker.conclude()
    except Stopped:
        raise RovingError(
            f"{run.name} goes on. Follow it with `roving logs -f {run.name}`, "
            f"or end it with `roving stop {run.name}`."
        ) from None
    if ending.state != "finished":
        is_news = ending.reason and ending.reason.encode() not in tail
        say(f"{run.name} {ending.state}. {ending.reason * bool(is_news)}".strip())
        if missing := re.findall(rb"No module named '([\w.]+)'", tail):
            say(_explain_missing(missing[-1].decode(), run))
    entry = run._tracker.entry
    if entry.has_folder_here and not entry.is_on_volume and os.path.isdir(entry.local):
        say(f"Its run folder is in {entry.local}.")
    return int(ending.state != "finished") if ending.exit_status is None else ending.exit_status


def show_output(run: "Run", follow: bool, job: str | None, results_to: int = 1) -> bytes:
    """Returns the last of it."""
    from roving._runs.run import output
    from roving.backends._remote_commands import write_all

    tail = b""
    for fd, data in output(run._tracker, follow, job):
        try:
            write_all(results_to if fd == 1 else 2, data)
        except BrokenPipeError:  # As in `roving logs RUN | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sys.exit(1)
        tail = (tail + data)[-_TAIL_BYTES:]
    return tail


def _explain_missing(module: str, run: "Run") -> str:
    from roving._bundle.missing import explain
    from roving._runs.lookup import backend_of

    backend = backend_of(run._tracker.entry)
    remedy = backend.remedy_for_packages()
    of_roles = run._tracker.entry.images_of_roles
    image = " or ".join(filter(None, of_roles)) if of_roles else backend.settings.image
    return explain(module, "This machine", image, os.getcwd(), remedy, runs_roving=not of_roles)
