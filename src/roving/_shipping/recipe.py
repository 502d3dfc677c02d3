"""How a project's image is made, and the hash that says whether it has been made before."""

import glob
import hashlib
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from typing import NamedTuple

from roving._settings import Settings, read_text
from roving._shipping.requirements import Requirements, of_roving
from roving._shipping.snapshot import Snapshot

_DEPENDENCY_FILES = (
    "*requirements*.txt", "requirements/*.txt", "constraints*.txt", "pyproject.toml", "setup.py",
    "setup.cfg", "*.lock", "environment.y*ml", ".dockerignore",
)  # fmt: skip
_PIP = "PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir"
_CAN_RUN_ROVING = "python3 -c 'import sys, pip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null"


class Recipe(NamedTuple):
    origin: str
    dockerfile: str
    context: str | None
    """The folder to build in, or None for one that holds just `files`."""
    files: dict[str, bytes]
    """What the image depends on."""
    platform: str

    @property
    def digest(self) -> str:
        parts = self.dockerfile, self.platform, sorted(self.files.items())
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def for_project(root: str, settings: Settings, extras: Collection[str], platform: str) -> Recipe:
    if os.path.isfile(path := os.path.join(root, "Dockerfile")):
        text = read_text(path)
        install = f"{_PIP} {shlex.join(of_roving(extras, pinned=False))}"
        dockerfile = f"{text}\nUSER 0\nRUN if {_CAN_RUN_ROVING}; then {install}; fi\n"
        files = {name: _content(root, name) for name in _inputs(root, text, settings)}
        return Recipe("the Dockerfile", dockerfile, root, files, platform)
    wanted = Requirements(root)
    base = settings.base_image or "python:{}.{}-slim".format(*sys.version_info)
    steps, files = [f"FROM {base}"], {}
    if wanted.lines:
        files = {name: _content(root, path) for name, path in wanted.archives.items()}
        files["requirements.txt"] = "\n".join(wanted.lines).encode()
        files["constraints.txt"] = "\n".join(wanted.constraints).encode()
        steps += [
            "COPY . /opt/requirements/",
            f"RUN cd /opt/requirements && {_PIP} -r requirements.txt -c constraints.txt",
        ]
    own = of_roving({*extras, *wanted.extras}, pinned=not wanted.lines)
    steps.append(f"RUN {_PIP} {shlex.join(own)}")
    origin = "the project's requirements" if wanted.lines else base
    return Recipe(origin, "\n".join(steps) + "\n", None, files, platform)


def _inputs(root: str, dockerfile: str, settings: Settings) -> Iterator[str]:
    """The files whose change calls for a new image. Code is not among them, if it is shipped."""
    if not settings.ship:
        names = list(Snapshot(root, settings.include, settings.ship_limit).paths)
    else:
        copied = re.findall(r"(?im)^\s*(?:COPY|ADD)\s(.*)", dockerfile.replace("\\\n", " "))
        sources = [word for line in copied for word in re.findall(r'[^\s,"[\]]+', line)[:-1]]
        names = [name for pattern in sources for name in _matches(root, pattern.lstrip("/"))]
        names = [name for name in names if not name.endswith((".py", ".ipynb"))]
        names += [name for pattern in _DEPENDENCY_FILES for name in _matches(root, pattern)]
    return (name for name in names if os.path.isfile(os.path.join(root, name)))


def _matches(root: str, pattern: str) -> list[str]:
    return glob.glob(pattern, root_dir=root)


def _content(root: str, name: str) -> bytes:
    with open(os.path.join(root, name), "rb") as file:
        return file.read()
