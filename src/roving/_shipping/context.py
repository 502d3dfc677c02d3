"""The folder in which a project's Dockerfile is built.

It is a copy, so that `COPY . .` cannot put secrets in an image, and so that pip is never asked for
`roving`, which on an index is a stranger's.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from roving._settings import Settings, read_text
from roving._shipping import credentials
from roving._shipping.ignore import Rules
from roving._shipping.logins import Logins, text_with_logins
from roving._shipping.requirements import without_roving
from roving._shipping.snapshot import Snapshot

_REQUIREMENTS = re.compile(r"(.*/)?(.*requirements.*\.txt|requirements/.*\.txt|pyproject\.toml)")


class Context(NamedTuple):
    names: list[str]
    rewritten: Mapping[str, str]
    """The text of each file that goes without its indexes' logins."""
    credentials: list[str]
    """Those that are left out."""


def of_project(root: str, settings: Settings, volumes: Collection[str], logins: Logins) -> Context:
    """What is shipped, and the ignored files that the Dockerfile asks for by name.

    Where nothing is shipped, what Git ignores is there too, as it is for `docker build`.
    """
    root = os.path.realpath(root)
    rules, unwanted = Rules.of_image(root), set(map(os.path.realpath, volumes))
    named = {os.path.relpath(os.path.join(root, path), root) for path in settings.include}
    skipped: dict[str, str] = {}

    def walk(folder: str) -> Iterator[str]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = os.path.relpath(entry.path, root)
            reason = "a volume" if entry.path in unwanted else rules.reason_to_skip(entry)
            if reason is not None and name not in named:
                skipped[name] = reason
            elif entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path)
            elif entry.is_file() or entry.is_symlink():
                yield name

    if settings.ship:
        snapshot = Snapshot(root, settings.include, None, volumes)
        skipped |= snapshot.skipped
        names = {name for name in snapshot.paths if os.path.isfile(os.path.join(root, name))}
        names |= snapshot.links.keys()
        for name in snapshot.for_image:
            names.update(walk(path) if os.path.isdir(path := os.path.join(root, name)) else [name])
        if os.path.isfile(os.path.join(root, ".dockerignore")):
            names.add(".dockerignore")  # Docker must see it, though it may name itself.
    else:
        names = set(walk(root))
    rewritten = {}
    for name in sorted(names - named):
        text = text_with_logins(os.path.join(root, name))
        if text and (rest := logins.take(text, name)) != text:
            rewritten[name] = rest
    left_out = sorted(name for name, why in skipped.items() if why == credentials.REASON)
    return Context(sorted(names), rewritten, left_out)


def fill(folder: Path, root: str, context: Context) -> None:
    for name in context.names:
        source, copy, text = os.path.join(root, name), folder / name, context.rewritten.get(name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if _REQUIREMENTS.fullmatch(name) and os.path.isfile(source):
            text = without_roving(read_text(source) if text is None else text, name)[0]
        if text is not None:
            copy.write_bytes(text.encode())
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
