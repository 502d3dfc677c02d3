"""`roving worker`"""

import os
import sys
from typing import Annotated

from typer import Option

from roving._errors import UsageError


def worker(
    join: Annotated[str, Option(metavar="FILE", help="From `roving invite`.")],
    workers: Annotated[int, Option(metavar="N", min=1, help="How many to add.")] = 1,
) -> None:
    """Add workers on this machine to a live run, until it ends."""
    from roving._bundle.credentials import JOIN_SCRIPT
    from roving._config import read_text
    from roving._core.wire.frames import new_file

    program = read_text(join).strip()
    if not (program.startswith(JOIN_SCRIPT) and program.endswith("main(fields)")):
        raise UsageError(f"{join} is not a whole invitation. Make one with `roving invite`.")
    # In a new interpreter, since the run's own copy of Roving is to be used, and not this one.
    os.dup2(new_file([program.encode()]), 0)
    os.lseek(0, 0, os.SEEK_SET)
    os.execv(sys.executable, [sys.executable, "-P", "-", str(workers)])
