"""What is left out of a snapshot, and why."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from roving._settings import read_text
from roving._shipping import credentials

RUN_FOLDER, RUN_FOLDERS = "a run folder", "run folders"
_CLUTTER = {
    ".git", ".hg", ".svn", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox",
    ".nox", ".hypothesis", ".ipynb_checkpoints", ".DS_Store", "node_modules",
}  # fmt: skip


class Rules:
    """The ignore files that apply in one folder, outermost first."""

    def __init__(
        self, specs: Iterable[tuple[str, str, Any]] = (), allows_credentials: bool = False
    ) -> None:
        self._specs = list(specs)
        self._allows_credentials = allows_credentials

    @classmethod
    def of_project(cls, root: str) -> "Rules":
        specs = []
        for folder in reversed(list(_up_to_repository(root))):
            specs += _read(folder, ".git/info/exclude")
            specs += _read(folder, ".gitignore") if folder != root else []
        # A folder that its repository ignores whole is a project of its own.
        specs = [spec for spec in specs if not cls([spec])._verdict(root, True)]
        return cls(specs + _read(root, ".dockerignore"))

    @classmethod
    def of_image(cls, root: str) -> "Rules":
        """Docker applies its own file again, so this need only save the copying."""
        specs = _read(root, ".dockerignore")
        has_exceptions = any(p.include is False for _, _, spec in specs for p in spec.patterns)
        return cls(() if has_exceptions else specs)

    @classmethod
    def of_user(cls, root: str) -> "Rules":
        """Those that the user has written for Roving alone."""
        return cls(_read(root, ".rovingignore"))

    def ignores(self, path: str) -> bool:
        return bool(self._verdict(path, False))

    def within(self, folder: str) -> "Rules":
        own = _read(folder, ".gitignore") + _read(folder, ".rovingignore")
        return Rules(self._specs + own) if own else self

    def reason_to_skip(self, entry: os.DirEntry[str]) -> str | None:
        """Empty for clutter, which is not worth a word."""
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name in _CLUTTER:
            return "history" if entry.name == ".git" else ""
        if not self._allows_credentials and credentials.by_name(entry.name, entry.is_dir()):
            return credentials.REASON
        if is_folder and _has(entry.path, "pyvenv.cfg", "conda-meta"):
            return "an environment"
        if is_folder and _is_run_folder(entry.path):
            return RUN_FOLDER
        if is_folder and entry.name == "runs" and not glob.glob("*.py", root_dir=entry.path):
            return RUN_FOLDERS
        if verdict := self._verdict(entry.path, is_folder):
            return verdict
        is_read = not self._allows_credentials and entry.is_file(follow_symlinks=False)
        return credentials.REASON if is_read and credentials.by_content(entry.path) else None

    def _verdict(self, path: str, is_folder: bool) -> str | None:
        for folder, name, spec in reversed(self._specs):
            ignored = spec.check_file(os.path.relpath(path, folder) + "/" * is_folder).include
            if ignored is not None:
                return name if ignored else None
        return None


def _has(folder: str, *names: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in names)


def _is_run_folder(folder: str) -> bool:
    return _has(folder, "run.json", "sweep.json") and _has(folder, "logs", "attempts")


def _up_to_repository(root: str) -> Iterator[str]:
    folders = [root]
    while not _has(folders[-1], ".git"):
        if os.path.dirname(folders[-1]) == folders[-1]:
            return iter(())
        folders.append(os.path.dirname(folders[-1]))
    return iter(folders)


def _read(folder: str, name: str) -> list[tuple[str, str, Any]]:
    if not os.path.isfile(path := os.path.join(folder, name)):
        return []
    from pathspec import GitIgnoreSpec

    lines = read_text(path).split("\n")
    if name == ".dockerignore":
        lines = [line.strip() for line in lines if line.strip("! \t") and line[0] != "#"]
        if {"*", "**"} & set(lines):  # It lists what an image needs, which the code is not.
            return []
        lines = [re.sub(r"^(!?)(\./|/)?", r"\1/", line) for line in lines]
    return [(folder, name, GitIgnoreSpec.from_lines(filter(_is_valid, lines)))]


def _is_valid(line: str) -> bool:
    """Git passes over a pattern that it cannot read."""
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
