"""`roving invite`"""

import os
from typing import Annotated

from typer import Option

from roving._cli.launch import On
from roving._cli.output import RunArgument
from roving._errors import UsageError
from roving._messages import say


def invite(
    run: RunArgument,
    to: Annotated[str, Option(metavar="FILE", help="Only you will be able to read it.")],
    on: On = None,
) -> None:
    """Write a file with which any machine or pod can join a live run's pool."""
    import tempfile

    from roving._runs.run import Run

    invitation = Run(run, on)._tracker.ask("invite")["invitation"]
    if os.path.isdir(to):
        raise UsageError(f"Cannot write {to}: it is a folder.")
    try:
        # A new file, since others may have the old one open.
        fd, partial = tempfile.mkstemp(prefix=".invitation-", dir=os.path.dirname(to) or ".")
        with open(fd, "w") as file:
            file.write(invitation)
        os.replace(partial, to)
    except OSError as error:
        raise UsageError(f"Cannot write {to}: {error.strerror}.") from None
    say(
        f"Join with `roving worker --join {to}`, or where Roving is not installed, `python {to}`. "
        "Whoever holds the file can run code in this run."
    )
