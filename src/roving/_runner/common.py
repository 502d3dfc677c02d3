"""What the keeper, the resident and those who start them would otherwise each spell out."""

from __future__ import annotations

import os
import tarfile
from typing import IO

RUN_STDIN = "import sys; del sys.path[0]; exec(sys.stdin.buffer.read())"
"""For `python -c`. Unlike `python -`, it keeps the working folder off the path, in any version."""

TENANCY_VARIABLE = "ROVING_TENANCY_FD"
"""A descriptor whose lock tells `roving down` that a job is using the host's environment."""


def for_exec(text: str) -> bytes:
    """An argument or a variable, in UTF-8 if the locale lacks one of its letters."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def unpack(archive: IO[bytes], folder: str) -> None:
    """Only for an archive of the user's own, since nothing in it is checked."""
    with tarfile.open(fileobj=archive) as opened:
        opened.extraction_filter = lambda member, path: member
        opened.extractall(folder)
