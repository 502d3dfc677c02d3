"""The folder in which a project's Dockerfile is built.

It is a copy, so that `COPY . .` cannot put secrets in an image, and so that pip is never asked for
`roving`, which on an index is a stranger's.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from roving._settings import read_text
from roving._shipping.ignore import Rules
from roving._shipping.requirements import without_roving

_REQUIREMENTS = re.compile(r"(.*/)?(.*requirements.*\.txt|requirements/.*\.txt|pyproject\.toml)")


def files(root: str, include: Collection[str], volumes: Collection[str]) -> list[str]:
    """Files that only Git ignores are among them, as they are for `docker build`."""
    rules, unwanted = Rules.of_image(root), set(map(os.path.realpath, volumes))
    forced = {os.path.normpath(os.path.join(root, path)) for path in include}

    def walk(folder: str) -> Iterator[str]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            is_skipped = entry.path in unwanted or rules.reason_to_skip(entry) is not None
            if is_skipped and entry.path not in forced:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path)
            elif entry.is_file() or entry.is_symlink():
                yield os.path.relpath(entry.path, root)

    return list(walk(root))


def fill(context: Path, root: str, names: Collection[str]) -> None:
    for name in names:
        source, copy = os.path.join(root, name), context / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if _REQUIREMENTS.fullmatch(name) and os.path.isfile(source):
            copy.write_text(without_roving(read_text(source), name)[0])
            continue
        try:
            os.link(source, copy, follow_symlinks=False)
        except OSError:  # Another file system.
            shutil.copy2(source, copy, follow_symlinks=False)


def extras(root: str, names: Collection[str]) -> set[str]:
    """Those of Roving's that the project asks for."""
    listed = (name for name in names if _REQUIREMENTS.fullmatch(name))
    paths = (path for name in listed if os.path.isfile(path := os.path.join(root, name)))
    return {extra for path in paths for extra in without_roving(read_text(path), path)[1]}
