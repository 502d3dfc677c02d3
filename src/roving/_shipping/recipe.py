"""How a project's image is made, and the hash that says whether it has been made before."""

import glob
import hashlib
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from roving._settings import Settings, read_text
from roving._shipping import context
from roving._shipping.requirements import Requirements, of_roving

_DEPENDENCY_FILES = (
    "*requirements*.txt", "requirements/*.txt", "constraints*.txt", "pyproject.toml", "setup.py",
    "setup.cfg", "*.lock", "environment.y*ml", ".dockerignore",
)  # fmt: skip
_PIP = "PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir"
_CAN_RUN_ROVING = "python3 -c 'import sys, pip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null"


class Recipe(NamedTuple):
    origin: str
    dockerfile: str
    context: list[str] | None
    """The project's files to build with, or None for just `files`."""
    files: dict[str, bytes]
    """What the image depends on."""
    platform: str

    @property
    def digest(self) -> str:
        parts = self.dockerfile, self.platform, sorted(self.files.items())
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def for_project(
    root: str,
    settings: Settings,
    extras: Collection[str],
    platform: str,
    volumes: Collection[str] = (),
) -> Recipe:
    if os.path.isfile(path := os.path.join(root, "Dockerfile")):
        text = re.sub(r"[ \t]+\n", "\n", read_text(path)).rstrip()
        names = context.files(root, settings.include, volumes)
        own = of_roving({*extras, *context.extras(root, names)}, pinned=False)
        install = f"{_PIP} {shlex.join(own)}"
        dockerfile = f"{text}\nUSER 0\nRUN if {_CAN_RUN_ROVING}; then {install}; fi\n"
        inputs = {*names} & {*_inputs(root, text)} if settings.ship else {*names} - {"Dockerfile"}
        paths = {name: os.path.join(root, name) for name in inputs}
        files = {name: _fingerprint(path) for name, path in paths.items() if os.path.isfile(path)}
        return Recipe("the Dockerfile", dockerfile, names, files, platform)
    wanted = Requirements(root)
    if not wanted.lines:
        return for_roving(settings, {*extras, *wanted.extras}, platform)
    files = {name: Path(path).read_bytes() for name, path in wanted.archives.items()}
    files["requirements.txt"] = "\n".join(wanted.lines).encode()
    files["constraints.txt"] = "\n".join(wanted.constraints).encode()
    steps = [
        f"FROM {base_image(settings)}",
        "COPY . /opt/requirements/",
        f"RUN cd /opt/requirements && {_PIP} -r requirements.txt -c constraints.txt",
        f"RUN {_PIP} {shlex.join(of_roving({*extras, *wanted.extras}, pinned=False))}",
    ]
    return Recipe("the project's requirements", "\n".join(steps) + "\n", None, files, platform)


def for_roving(settings: Settings, extras: Collection[str], platform: str) -> Recipe:
    base, own = base_image(settings), of_roving({*extras}, pinned=True)
    return Recipe(base, f"FROM {base}\nRUN {_PIP} {shlex.join(own)}\n", None, {}, platform)


def base_image(settings: Settings) -> str:
    return settings.base_image or "python:{}.{}-slim".format(*sys.version_info)


def _inputs(root: str, dockerfile: str) -> Iterator[str]:
    """The files whose change calls for a new image, where code is shipped."""
    copied = re.findall(r"(?im)^\s*(?:COPY|ADD)\s(.*)", dockerfile.replace("\\\n", " "))
    for source in (word for line in copied for word in re.findall(r'[^\s,"[\]]+', line)[:-1]):
        names = map(os.path.normpath, glob.glob(source.lstrip("/"), root_dir=root))
        yield from (name for name in names if not name.endswith((".py", ".ipynb", "Dockerfile")))
    for pattern in _DEPENDENCY_FILES:
        yield from glob.glob(pattern, root_dir=root)


def _fingerprint(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
