"""Choosing the files of the working folder that are shipped, and saying why the rest are not.

A file that a run has brought here goes with the next job even if Git ignores it, since it is often
a checkpoint. It counts towards `ship_limit`, and only `.rovingignore` leaves it out.
"""

import glob
import math
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from roving._bundle import credentials, dockerfile
from roving._bundle.requirements import Requirements
from roving._config import read_text
from roving._errors import UsageError
from roving._messages import counted, describe_size, first_few
from roving._runner.paths import folders_above, has_any, is_run_folder, is_within

RUN_FOLDER, RUN_FOLDERS = "a run folder", "run folders"
PAST_THE_LIMIT = "a result that is past `ship_limit`"
_CLUTTER = {
    ".git", ".hg", ".svn", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox",
    ".nox", ".hypothesis", ".ipynb_checkpoints", ".DS_Store", "node_modules",
}  # fmt: skip

MOST_FILES = 50_000
_NAMED = 8
_HIDDEN_FROM_CODE_ALONE = ".gitignore", ".git/info/exclude", ".rovingignore"
_NO_BAR_TO_A_RESULT = ".gitignore", ".git/info/exclude", ".dockerignore", RUN_FOLDER, RUN_FOLDERS
_CLOCK_TICK = 0.01


class Rules:
    """The ignore files that apply in one folder, outermost first."""

    def __init__(
        self, specs: Iterable[tuple[str, str, Any]] = (), allows_credentials: bool = False
    ) -> None:
        self._specs = list(specs)
        self._allows_credentials = allows_credentials

    @classmethod
    def of_project(cls, root: str) -> "Rules":
        """Return the rules of the repository above `root`, and of its `.dockerignore`."""
        specs = []
        for folder in _down_from_repository(root):
            specs += _read(folder, ".git/info/exclude")
            specs += _read(folder, ".gitignore") if folder != root else []
        # A folder that its repository ignores whole is a project of its own.
        specs = [spec for spec in specs if not cls([spec])._verdict(root, True)]
        return cls(specs + _read(root, ".dockerignore"))

    @classmethod
    def of_image(cls, root: str) -> "Rules":
        """Return the rules for an image's context.

        Docker applies its own file again, so these need only save the copying.
        """
        specs = _read(root, ".dockerignore")
        has_exceptions = any(p.include is False for _, _, spec in specs for p in spec.patterns)
        return cls(() if has_exceptions else specs)

    @classmethod
    def of_user(cls, root: str) -> "Rules":
        """Return the rules that the user has written for Roving alone."""
        return cls(_read(root, ".rovingignore"))

    def ignores(self, path: str) -> bool:
        return bool(self._verdict(path, False))

    def within(self, folder: str) -> "Rules":
        """Return these rules, with those of a subfolder's own ignore files."""
        own = _read(folder, ".gitignore") + _read(folder, ".rovingignore")
        return Rules(self._specs + own) if own else self

    def reason_to_skip(self, entry: os.DirEntry[str]) -> str | None:
        """Return why an entry is left out, or None. It is "" for clutter such as caches."""
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name in _CLUTTER:
            return "history" if entry.name == ".git" else ""
        if not self._allows_credentials and credentials.by_name(entry.name, entry.is_dir()):
            return credentials.REASON
        if is_folder and has_any(entry.path, "pyvenv.cfg", "conda-meta"):
            return "an environment"
        if is_folder and is_run_folder(entry.path):
            return RUN_FOLDER
        if is_folder and entry.name == "runs" and not glob.glob("*.py", root_dir=entry.path):
            return RUN_FOLDERS
        if verdict := self._verdict(entry.path, is_folder):
            return verdict
        is_read = not self._allows_credentials and entry.is_file(follow_symlinks=False)
        return credentials.REASON if is_read and credentials.by_content(entry.path) else None

    def _verdict(self, path: str, is_folder: bool) -> str | None:
        for folder, name, spec in reversed(self._specs):
            relative = os.path.relpath(path, folder) + ("/" if is_folder else "")
            ignored = spec.check_file(relative).include
            if ignored is not None:
                return name if ignored else None
        return None


def _down_from_repository(root: str) -> list[str]:
    """Return the folders from the top of the Git repository to `root`, if it is in one."""
    folders = [root, *map(str, Path(root).parents)]
    top = next((n for n, folder in enumerate(folders) if has_any(folder, ".git")), None)
    return [] if top is None else folders[top::-1]


def _read(folder: str, name: str) -> list[tuple[str, str, Any]]:
    if not os.path.isfile(path := os.path.join(folder, name)):
        return []
    from pathspec import GitIgnoreSpec

    # Git matches bytes, so a pattern must be decoded as this locale decodes a file's name.
    lines = os.fsdecode(read_text(path, errors="replace").encode()).split("\n")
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


class Snapshot:
    """The files of the folder `root` that are to be shipped.

    Paths are relative to `root`, and each folder comes before what it holds. With `megabytes` of
    None, neither its size nor its number of files has a limit.
    """

    def __init__(
        self,
        root: str,
        include: Iterable[str],
        megabytes: int | None,
        volumes: Iterable[str] = (),
        results: Iterable[str] = (),
    ) -> None:
        """Choose the files. `results` are those that runs brought here, in order of priority."""
        self.root = os.path.realpath(root)
        self.paths: dict[str, None] = {}
        self.links: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.rewritten: dict[str, str] = {}
        """The text of each file that goes without its indexes' logins."""
        self.named: set[str] = set()
        """The files that `include` names, which go as they are."""
        self.results: list[str] = []
        """The ignored files that go because a run wrote them."""
        self._megabytes = megabytes
        self._taken = time.time()
        self._volumes = {os.path.realpath(folder) for folder in volumes}
        self._sizes: Counter[str] = Counter()
        self._files = 0
        try:
            self._walk(self.root, Rules.of_project(self.root))
            for path in include:
                self._include(path)
            self._add_results(results)
            self._remove_logins()
            self.for_image = sorted({*self._asked_for_by_image()})
            """What is not shipped, but the Dockerfile or the requirements name."""
        except OSError as error:
            raise UsageError(
                f"Cannot ship {error.filename}: {error.strerror}. Name it in .rovingignore."
            ) from None
        if megabytes is not None and self._sizes.total() > megabytes << 20:
            raise self._too_large()

    @property
    def size(self) -> int:
        return self._sizes.total()

    @property
    def summary(self) -> str:
        return f"{counted(self._files, 'file')}, {describe_size(self.size)}, from {self.root}"

    def __str__(self) -> str:
        text = f"Shipping {self.summary}."
        if skipped := {k: why for k, why in self.skipped.items() if k not in self.for_image}:
            text += f" Left out: {_listed(skipped)}."
        if self.results:
            text += (
                f" Ignored, but shipped as the results of earlier runs: {first_few(self.results)}."
            )
        if self.rewritten:
            text += f" The logins in {', '.join(self.rewritten)} are left out."
        if self.for_image:
            text += f" Not shipped, but named by an image's build: {first_few(self.for_image)}."
        return text

    def is_current(self) -> bool:
        """Whether nothing has changed since. A new or removed file changes its folder's time."""
        try:
            changed = (
                os.stat(os.path.join(self.root, name)).st_ctime for name in ["", *self.paths]
            )
            return max(changed) < self._taken - _CLOCK_TICK
        except OSError:
            return False

    def _walk(self, folder: str, rules: Rules, forced: bool = False) -> None:
        rules = rules if forced else rules.within(folder)
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if self._consider(entry, rules):
                self.paths[os.path.relpath(entry.path, self.root)] = None
                self._walk(entry.path, rules, forced)

    def _consider(self, entry: os.DirEntry[str], rules: Rules) -> bool:
        """Take a file or a link, or note why not. Return whether it is a folder to look through."""
        name = os.path.relpath(entry.path, self.root)
        reason = "a volume" if entry.path in self._volumes else rules.reason_to_skip(entry)
        if reason is None and entry.is_symlink():
            reason = self._link(name, entry.path)
        elif reason is None and entry.is_file():
            self._add_file(name)
        if reason is None:
            self.skipped.pop(name, None)
        elif reason and name not in self.paths:
            self.skipped[name] = reason
        return reason is None and entry.is_dir(follow_symlinks=False)

    def _why_skipped(self, name: str) -> str:
        """Return why a path is left out, by itself or with a folder above it, or ""."""
        return next(filter(None, map(self.skipped.get, [*folders_above(name), name])), "")

    def _link(self, name: str, path: str) -> str | None:
        target = os.path.realpath(path)
        if not is_within(self.root, target):
            return "a link out of the folder"
        self.links[name] = os.path.relpath(target, os.path.dirname(path))
        return None

    def _add_file(self, name: str) -> None:
        if name in self.paths:
            return
        size = os.path.getsize(os.path.join(self.root, name))
        self.paths[name] = None
        self._sizes[name.partition("/")[0] + ("/" if "/" in name else "")] += size
        self._files += 1
        if self._megabytes is not None and self._files > MOST_FILES:
            raise self._too_large()

    def _include(self, given: str) -> None:
        name = os.path.normpath(os.path.relpath(os.path.join(self.root, given), self.root))
        path = os.path.join(self.root, name)
        if name.split("/")[0] == "..":
            raise UsageError(
                f"Cannot include {given}: it is outside {self.root}. Link to it there."
            )
        if not os.path.exists(path):
            raise UsageError(f"Cannot include {given}: there is no such file in {self.root}.")
        self.skipped.pop(name, None)
        if name in self.links:
            return self._include(os.path.realpath(path))
        if not os.path.isdir(path):
            self.named.add(name)
            return self._add_file(name)
        self.paths[name] = None
        # To name `data` is not to name a key in it, but to name `.ssh` is.
        is_asked_for = any(credentials.by_name(part, True) for part in name.split("/"))
        return self._walk(path, Rules(allows_credentials=is_asked_for), forced=True)

    def _add_results(self, names: Iterable[str]) -> None:
        """Add earlier runs' results. Git often ignores checkpoints, but jobs need them."""
        room = (self._megabytes << 20) - self._sizes.total() if self._megabytes else math.inf
        own_rules = Rules.of_user(self.root)
        for name in names:
            path, reason = os.path.join(self.root, name), self._why_skipped(name)
            if name in self.paths or reason not in _NO_BAR_TO_A_RESULT or os.path.islink(path):
                continue
            if own_rules.ignores(path) or credentials.holds(path, name.split("/")):
                continue
            if (size := os.path.getsize(path)) > room or self._files >= MOST_FILES:
                self.skipped[name] = PAST_THE_LIMIT
                continue
            room -= size
            self.skipped.pop(name, None)
            self.paths.update(dict.fromkeys(folders_above(name)))
            self._add_file(name)
            self.results.append(name)

    def _remove_logins(self) -> None:
        for name in (name for name in self.paths if name not in self.named):
            text = credentials.text_with_logins(os.path.join(self.root, name))
            if text and (rest := credentials.removed(text)) != text:
                self.rewritten[name] = rest

    def _asked_for_by_image(self) -> Iterator[str]:
        if os.path.isfile(path := os.path.join(self.root, "Dockerfile")):
            return self._copied_though_ignored(read_text(path, errors="replace"))
        try:
            paths = Requirements(self.root).paths
        except UsageError:  # No image can be built, and perhaps none is wanted.
            return iter(())
        names = (os.path.relpath(path, self.root) for path in paths)
        return (name for name in names if name not in self.paths and not name.startswith("../"))

    def _copied_though_ignored(self, text: str) -> Iterator[str]:
        for name in dockerfile.copied(self.root, text, everything=False):
            if name in self.paths or self._why_skipped(name) not in _HIDDEN_FROM_CODE_ALONE:
                continue
            if credentials.holds(os.path.join(self.root, name), name.split("/")):
                self.skipped[name] = credentials.REASON
            else:
                yield name

    def _too_large(self) -> UsageError:
        largest = "".join(
            f"\n  {describe_size(size):>9}  {n}" for n, size in self._sizes.most_common(5)
        )
        excess = (
            f"more than {MOST_FILES:,} files"
            if self._files > MOST_FILES
            else f"{describe_size(self._sizes.total())}, and `ship_limit` is {self._megabytes:,} MB"
        )
        return UsageError(
            f"{self.root} is too large to ship: it has {excess}. The largest parts:{largest}\n"
            "Name them in .rovingignore, and put data on a volume with `roving cp`."
        )


def _listed(skipped: dict[str, str]) -> str:
    """Name every credential, and then the first few of the rest, each with its reason."""
    secret: list[str] = []
    others: list[str] = []
    for path, why in sorted(skipped.items(), key=lambda pair: (pair[0].count("/"), pair[0])):
        (secret if why == credentials.REASON else others).append(f"{path} ({why})")
    return first_few(secret + others, len(secret) + _NAMED)
