"""What pip installs on a host for a project, and the name that says whether it has before."""

import hashlib
import os
import re
import sys
from importlib import util
from pathlib import Path
from typing import NamedTuple

from roving._errors import UsageError
from roving._shipping.requirements import Requirements, of_roving


class Environment(NamedTuple):
    name: str
    files: dict[str, bytes]
    """`requirements.txt`, `constraints.txt`, and the archives that they name."""


def for_project(root: str, python: str) -> Environment:
    """It is made before any command is known, so it can train if this machine can."""
    wanted = Requirements(root)
    extras = wanted.extras | (
        {"rl"} if util.find_spec("safetensors") and util.find_spec("gymnasium") else set()
    )
    try:
        files = {name: Path(path).read_bytes() for name, path in wanted.archives.items()}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    lines = [*wanted.lines, *of_roving(extras, pinned=not wanted.lines)]
    files["requirements.txt"] = "\n".join(lines).encode()
    files["constraints.txt"] = "\n".join(wanted.constraints).encode()
    digest = hashlib.sha256(repr((python, sys.version_info[:2], sorted(files.items()))).encode())
    project = hashlib.sha256(os.fsencode(root)).hexdigest()[:6]
    return Environment(f"{slug_of(root)}-{project}-{digest.hexdigest()[:16]}", files)


def slug_of(root: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", os.path.basename(root).lower()))[:60] or "project"
