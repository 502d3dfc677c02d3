"""`roving exec`"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Argument

from roving._cli.launch import On
from roving._cli.output import JobOption, RunArgument
from roving._errors import RovingError, unknown


def execute(
    run: RunArgument,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", show_default=False)],
    job: JobOption = None,
    on: On = None,
) -> None:
    """Run a command in a live run's job, and end with its status."""
    from roving._runs.run import Run
    from roving.backends._base import Streams, WorkersJob

    found = Run(run, on)
    status = found.status() if job else found._tracker.summary()
    if status.state != "running":
        raise RovingError(f"{found.name} is {status.state}, so it has no job to enter.")
    jobs = {
        worker["job"]: WorkersJob(worker["job_id"] or worker["job"], worker["host"])
        for worker in status.workers
        if worker["job"] and worker["host"]
    }
    if job and job not in jobs:
        raise unknown("job", job, jobs) if jobs else RovingError(f"{run} has no workers' jobs.")
    launcher, worker = found._tracker.launcher, jobs.get(job or "")
    terminal = os.isatty(0) and os.isatty(1) and launcher.has_terminals
    with _raw_keys() if terminal else contextlib.nullcontext():
        code = launcher.execute(
            found._tracker.entry.job, command, Streams(0, 1, 2, terminal), worker
        )
    sys.exit(code if code >= 0 else 128 - code)


@contextlib.contextmanager
def _raw_keys() -> Iterator[None]:
    """The job's own terminal does the echoing, and acts on Ctrl-C."""
    import termios
    import tty

    before = termios.tcgetattr(0)
    tty.setraw(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
