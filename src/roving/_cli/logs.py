"""`roving logs`"""

import contextlib
from typing import Annotated

from typer import Option

from roving._cli.attach import show_output
from roving._cli.launch import On
from roving._cli.output import JobOption, RunArgument
from roving._errors import Stopped
from roving._messages import say


def logs(
    run: RunArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")] = False,
    job: JobOption = None,
    on: On = None,
) -> None:
    """Print a run's output, or that of one job's workers or one replica."""
    from roving._runs.run import Run, jobs_with_output

    found = Run(run, on)
    if job and follow and job not in {worker["job"] for worker in found.status().workers}:
        follow = False  # It has ended, or never was.
    with contextlib.suppress(Stopped), found._tracker.batch():
        if not show_output(found, follow, job):
            whose = f"a job {job} of {found.name}" if job else found.name
            others = ", ".join(jobs_with_output(found._tracker)) if job else ""
            advice = f"These have some: {others}." if others else found._tracker.summary().reason
            if not advice and found._tracker.entry.is_training:
                advice = "A training in the foreground prints only to its terminal."
            say(f"There is no output of {whose}. {advice}".strip())
        if follow:
            found._tracker.conclude()
