"""A run's own copy of the user's folder, on a shared disk.

It lies in `.work` in the run folder, and has the frozen code and the data as it is when the run
starts. The folders above it hold links, so that `../configs` is found.

A sweep's run is kept *apart*. Its data is copied, since any program may write to a file, or linked
if it is too large for that (see `copy_on_write`). When the command ends, what it created or changed
moves to the run folder, and the next start takes that back, less the data that it deleted. Code
that the user has edited since wins, and the run's own version goes to `conflicts/`.

Credentials are linked and never copied. A mounted disk and other runs' folders are shared, even for
Python's writes. Compiled code can write through any link: `LinkWatch` then fails the run, on Linux
and for a hard link, and `collecting` warns of any other change.

Any other run shares all data with the user by links, and its new files move to the user's folder.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import shutil
import stat
import sys
from typing import Any, NamedTuple

from roving._runner import changes, disk
from roving._runner.collecting import CONFLICTS, FOLDER, RECEIPTS, signature
from roving._runner.copy_on_write import STATE
from roving._runner.frozen import FrozenCode
from roving._runner.other_programs import OtherPrograms
from roving._runner.paths import (
    below,
    discard,
    folders_above,
    free_name,
    has_any,
    is_run_folder,
    is_within,
    json_of,
)

MOST_BYTES, MOST_FILES = 512 << 20, 5000
"""How much data is copied for each run of a sweep."""
MOST_NAMED_BYTES = 4 << 30
"""How much more is, of the files that programs other than Python are given by name."""
MOST_ENTRIES = 20_000
"""How many files are copied or linked one by one, before folders are linked whole."""

_LARGEST_KEY = 16 << 10
_DATABASES = ".db", ".db3", ".sqlite", ".sqlite3"
_MOST_IN_ONE_FOLDER = 2000
_LEVELS_ABOVE = 3


class _Entry(NamedTuple):
    """A file or folder of the user's. Its `kind` says how it gets into a workspace.

    A "file" is copied or linked, and a "folder" is made anew. A "large" folder and a "private" file
    are linked, and stand for copies. A "link" is shared. An "inner link" stays in the workspace.
    """

    name: str
    kind: str
    size: int


def path_of(run_folder: str, origins: dict[str, str]) -> str:
    """Return the path of a run's workspace, given its snapshot's origins."""
    root = origins["code"]
    depth = len(os.path.relpath(root, origins.get("project", root)).split("/"))
    return os.path.join(run_folder, FOLDER, "root", *root.split("/")[1:][-depth - _LEVELS_ABOVE :])


def create(
    run_folder: str, code: FrozenCode, others: OtherPrograms, edited: set[str], is_apart: bool
) -> dict[str, list[int]]:
    """Make `code.workspace`, with what earlier starts wrote. Returns each hard link's signature.

    `edited` are the user's files that must give way to their frozen copies.
    """
    os.mkdir(top := os.path.join(run_folder, FOLDER), 0o700)
    os.makedirs(code.workspace)
    above = _link_neighbours(code.workspace, code.root, os.path.join(top, "root"))
    filler = _Filler(code, others, is_apart)
    filler.add_code(edited)
    filler.add_data()
    state: dict[str, Any] = {
        "is_apart": is_apart,
        "links": filler.links,
        "has_hard_links": bool(filler.linked),
    }
    disk.write_json(os.path.join(code.workspace, STATE), state)
    state.update(origin=code.root, workspace=os.path.relpath(code.workspace, top), above=above)
    state.update(placed=filler.placed, shared=filler.shared, originals=filler.originals)
    state.update(snapshot=code.folder, edited=sorted(edited), data=filler.data)
    state["environments"] = _environments(code.root, filler.data)
    state["placed_above"] = _freeze_neighbours(code, edited, os.path.join(top, "root"), above)
    # The command cannot delete this one. Until it exists there is nothing to collect.
    disk.write_json(os.path.join(top, STATE), state)
    if is_apart:
        _take_all_back(run_folder, code)
    return filler.linked


def _environments(root: str, names: list[str]) -> list[str]:
    """List the folders that may be environments of the user's: active ones, and the project's."""
    folders = {sys.prefix, *map(os.path.dirname, os.get_exec_path())}
    folders.update(os.environ.get(key, "") for key in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    links = filter(os.path.isdir, (os.path.join(root, name) for name in names))
    return sorted(filter(os.path.isabs, {*folders, *links}))


def _take_all_back(run_folder: str, code: FrozenCode) -> None:
    receipts = json_of(os.path.join(run_folder, RECEIPTS), {})
    for name in (name for name, kept_as in receipts.items() if not kept_as):
        folder = os.path.dirname(path := os.path.join(os.path.realpath(code.workspace), name))
        if os.path.realpath(folder) == folder:  # Never through a link into the project.
            discard(path)
    for name, kept_as in receipts.items():
        if not (kept_as and os.path.lexists(source := os.path.join(run_folder, kept_as))):
            continue
        if _is_edited_since(source, code, name):
            aside = os.path.join(run_folder, free_name(run_folder, os.path.join(CONFLICTS, name)))
            os.makedirs(os.path.dirname(aside), exist_ok=True)
            disk.rename(source, aside)
        else:
            _take_back(source, code, name)


def _is_edited_since(written: str, code: FrozenCode, name: str) -> bool:
    """Whether the user changed this code after the run had, and before it was frozen again."""
    if not os.path.isfile(os.path.join(code.folder, "code", name)):
        return False
    try:
        edited = os.path.getmtime(os.path.join(code.root, name))
        return os.lstat(written).st_mtime < edited <= os.path.getmtime(code.folder)
    except OSError:
        return False


def _link_neighbours(workspace: str, origin: str, top: str) -> dict[str, str]:
    """Fill the folders above the workspace, and say which folder each stands for."""
    above = {}
    while workspace != top:
        workspace, origin = os.path.dirname(workspace), os.path.dirname(origin)
        above[os.path.relpath(workspace, top)] = origin
        with contextlib.suppress(PermissionError), os.scandir(origin) as entries:
            # Far above may be the homes of a whole site.
            limit = _MOST_IN_ONE_FOLDER if len(above) > 1 else None
            for entry in itertools.islice(entries, limit):
                with contextlib.suppress(FileExistsError):
                    os.symlink(entry.path, os.path.join(workspace, entry.name))
    return above


def _freeze_neighbours(
    code: FrozenCode, edited: set[str], top: str, above: dict[str, str]
) -> dict[str, list[int]]:
    """Put in the frozen copies of files such as `../setup.sh`, and return their signatures."""
    placed, outermost = {}, above["."]
    for copy, original in code.copies.items():
        name = below(outermost, original)
        if original not in edited or name is None or is_within(code.root, original):
            continue
        for within in folders_above(name):
            if within not in above:
                above[within] = os.path.join(outermost, within)
                _open_up(os.path.join(top, within), above[within])
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path := os.path.join(top, name))
        _copy(copy, path, like="")
        placed[name] = signature(path)
    return placed


def _open_up(link: str, original: str) -> None:
    """Replace the link to a folder by a folder of links."""
    if os.path.islink(link):
        os.unlink(link)
    os.mkdir(link)
    for child in os.listdir(original) if os.path.isdir(original) else ():
        os.symlink(os.path.join(original, child), os.path.join(link, child))


class _Filler:
    """Copies the code, and then the data, smallest first, for as long as the limits allow."""

    def __init__(self, code: FrozenCode, others: OtherPrograms, is_apart: bool) -> None:
        self._code, self._origin, self._workspace = code, code.root, code.workspace
        self._others, self._is_apart = others, is_apart
        self._never_copied = set(code.manifest["never_copied"])
        self._credential = re.compile(code.manifest["credential_names"])
        self._secrets = [*map(re.compile, code.manifest["credential_contents"])]
        self._to_survey = MOST_ENTRIES
        self.placed: dict[str, list[int]] = {}
        """The signature of each file that was put in the workspace."""
        self.originals: dict[str, list[int]] = {}
        """In a run that is not apart, the signature of each file that it may replace. For data,
        which it shares with the user, this is only the inode."""
        self.data: list[str] = []
        """The files and links that are not code."""
        self.shared: dict[str, list[int]] = {}
        """In a run that is apart, the signature of each file or folder that it has no copy of."""
        self.links: list[str] = []
        """The symbolic links that stand for copies."""
        self.linked: dict[str, list[int]] = {}
        """The signature of each hard link."""

    def add_code(self, edited: set[str]) -> None:
        for copy, original in self._code.copies.items():
            if (name := below(os.path.join(self._code.folder, "code"), copy)) is None:
                continue
            if self._is_apart or original in edited or name.endswith(".py"):
                # `make` goes by the times, and must build again what was built from an edit.
                is_same = original not in edited and os.path.isfile(original)
                self._copy(copy, name, like=original if is_same else "")
                if is_same and not self._is_apart:
                    self.originals[name] = signature(original)

    def add_data(self) -> None:
        names = []
        for folder, _, _ in os.walk(self._workspace):
            within = below(self._workspace, folder) or ""
            with contextlib.suppress(OSError):  # It has been deleted since.
                missing = {*os.listdir(os.path.join(self._origin, within))} - {*os.listdir(folder)}
                names += [os.path.join(within, name) for name in missing - {"__pycache__"}]
        trees, room = [], MOST_ENTRIES
        for entries in sorted(map(self._survey, sorted(names)), key=len):
            top = entries[0]
            is_whole = room <= 0 and top.kind == "folder" and not self._others.may_enter(top.name)
            trees.append([_Entry(top.name, "large", 0)] if is_whole else entries)
            room -= len(entries)
        if self._is_apart:
            to_copy = self._choose_copies(trees)
        else:
            files = (each.name for tree in trees for each in tree if each.kind == "file")
            to_copy = set(filter(self._others.compresses, files))
        for name, kind, size in itertools.chain(*trees):
            self._add(name, kind, size, name in to_copy)

    def _choose_copies(self, trees: list[list[_Entry]]) -> set[str]:
        """Choose the smallest files, and then those that other programs may write."""
        files = [[entry for entry in tree if entry.kind == "file"] for tree in trees]
        chosen: set[str] = set()
        room = MOST_BYTES
        # Files at the top come before those of a data set, however small those are.
        ranked = ((len(tree) > MOST_FILES, each.size, each.name) for tree in files for each in tree)
        for _, size, name in sorted(ranked):
            if size <= room and len(chosen) < MOST_FILES:
                chosen.add(name)
                room -= size
        room = MOST_NAMED_BYTES
        for tree in sorted(files, key=lambda tree: sum(each.size for each in tree)):
            rest = [each for each in tree if each.name not in chosen]
            all_fit = sum(each.size for each in rest) <= room  # More is a data set, and only read.
            for name, _, size in rest:
                is_in_named = all_fit and any(map(self._others.names, name.split("/")))
                if size <= room and (is_in_named or self._others.names(name)):
                    chosen.add(name)
                    room -= size
        return chosen

    def _survey(self, top: str) -> list[_Entry]:
        """List a file, or a folder and what it holds. Of a data set, list only the top."""
        entries = self._list(top, max(self._to_survey, _MOST_IN_ONE_FOLDER))
        if len(entries) > _MOST_IN_ONE_FOLDER and any(each.kind == "large" for each in entries):
            entries = self._list(top, _MOST_IN_ONE_FOLDER)
        self._to_survey -= len(entries)
        return entries

    def _list(self, top: str, most: int, is_elsewhere: bool = False) -> list[_Entry]:
        """List about `most` entries. A folder behind a link is entered only if all of it fits."""
        entries: list[_Entry] = []
        pending = collections.deque([top])
        while pending:
            name = pending.popleft()
            kind, size = self._kind(name)
            if kind == "folder":
                room = max(0, most - len(entries) - len(pending))
                if not is_elsewhere and os.path.islink(os.path.join(self._origin, name)):
                    inner = self._list(name, room, is_elsewhere=True)
                    is_whole = all(each.kind != "large" for each in inner)
                    entries += inner if is_whole else [_Entry(name, "large", 0)]
                    continue
                try:
                    with os.scandir(os.path.join(self._origin, name)) as listing:
                        children = [each.name for each in itertools.islice(listing, room + 1)]
                        is_large = len(children) > room
                        if is_large and not is_elsewhere and self._others.may_enter(name):
                            children += (each.name for each in listing)
                        elif is_large:
                            kind, size, children = "large", 0, []
                except OSError:
                    kind, children = "link", []
                pending += (os.path.join(name, child) for child in children)
            entries.append(_Entry(name, kind, size))
        return entries

    def _kind(self, name: str) -> tuple[str, int]:
        path = os.path.join(self._origin, name)
        try:
            facts = os.stat(path)
        except OSError:
            return "link", 0
        if os.path.islink(path):
            if is_within(self._origin, real := os.path.realpath(path)):
                return "inner link", 0
            if not self._is_apart or is_within(real, self._origin):
                return "link", 0
        as_named = os.path.basename(name) + ("/" if stat.S_ISDIR(facts.st_mode) else "")
        if name in self._never_copied or self._credential.fullmatch(as_named):
            return ("private" if stat.S_ISREG(facts.st_mode) else "link"), 0
        if stat.S_ISREG(facts.st_mode):
            return "file", facts.st_size
        return ("folder" if stat.S_ISDIR(facts.st_mode) and not _is_shared(path) else "link"), 0

    def _add(self, name: str, kind: str, size: int, is_copied: bool) -> None:
        original, path = os.path.join(self._origin, name), os.path.join(self._workspace, name)
        if kind == "folder":
            os.mkdir(path)
            return
        self.data.append(name)
        if not self._is_apart:
            self.originals[name] = signature(original)[:1]
        if kind == "inner link":
            target = os.path.relpath(os.path.realpath(original), os.path.dirname(original))
            os.symlink(target, path)
            self.placed[name] = signature(path)
        elif kind == "link":
            os.symlink(original, path)
        elif is_copied:
            try:
                if not self._holds_secret(original, size):
                    self._copy(original, name, like=original)
                    return
            except (FileNotFoundError, PermissionError):
                pass
            self._link(name, can_be_hard=False)
        else:
            self._link(name, can_be_hard=kind == "file")

    def _holds_secret(self, path: str, size: int) -> bool:
        if size > _LARGEST_KEY:
            return False
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read()
        return any(secret.search(text) for secret in self._secrets)

    def _link(self, name: str, can_be_hard: bool) -> None:
        """Link to the user's file, by a hard link if it can: `find` and `tar` see a file."""
        original, path = os.path.join(self._origin, name), os.path.join(self._workspace, name)
        if self._is_apart:
            self.shared[name] = signature(original, follows=True)
        # SQLite keeps its log beside the file, and all who share the file must find the same one.
        if can_be_hard and not (os.path.islink(original) or name.endswith(_DATABASES)):
            with contextlib.suppress(OSError):
                os.link(original, path)
                self.linked[name] = self.placed[name] = signature(path)
                return
        os.symlink(original, path)
        self.links.append(name)

    def _copy(self, source: str, name: str, like: str) -> None:
        _copy(source, path := os.path.join(self._workspace, name), like)
        self.placed[name] = signature(path)


def _copy(source: str, path: str, like: str) -> None:
    """Copy a file, and give it the mode and times of `like`. Without that, it is new."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    facts = os.stat(like or source)
    shutil.copyfile(source, path)
    with contextlib.suppress(PermissionError):  # A network share may have no modes.
        os.chmod(path, stat.S_IMODE(facts.st_mode) | stat.S_IWUSR)
        if like:
            os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))


class LinkWatch:
    """Finds the hard links that a run's own programs have written through, where Linux tells.

    A change of the file's time would not say who wrote it. The kernel says by which of its names.
    """

    def __init__(self, code: FrozenCode, linked: dict[str, list[int]]) -> None:
        self._code, self._before, self._inotify = code, linked, None
        with contextlib.suppress(OSError):
            for folder in dict.fromkeys(map(os.path.dirname, linked)):
                self._inotify = self._inotify or changes.Inotify()
                self._inotify.watch(os.path.join(code.workspace, folder), folder, changes.CLOSED)

    def find_problem(self) -> str:
        """Explain which shared file the run wrote to, or return "". Call it once."""
        if not self._inotify:
            return ""
        with contextlib.closing(self._inotify):
            closed = {name.lstrip("/") for name, _ in self._inotify.read()}
        for name in sorted(closed & self._before.keys()):
            now = signature(os.path.join(self._code.root, name))
            if self._before[name] != now == signature(os.path.join(self._code.workspace, name)):
                return (
                    f"This run wrote to {name} in {self._code.root}, which all runs share, since "
                    "there is too much data to copy for each. Move that file away, or have the "
                    "command write in $ROVING_RUN_DIR."
                )
        return ""


def _is_shared(folder: str) -> bool:
    """Whether a folder is a repository's history, an environment, a cache, a mount or a run's."""
    is_run = has_any(folder, FOLDER) or is_run_folder(folder)
    return is_run or not changes.is_wanted(folder, os.stat(folder))


def _take_back(source: str, code: FrozenCode, name: str) -> None:
    """Move a file into the workspace, and never through a link into the project."""
    for within in folders_above(name):
        folder, original = os.path.join(code.workspace, within), os.path.join(code.root, within)
        if os.path.islink(folder) and os.path.isdir(original):
            _open_up(folder, original)
    with contextlib.suppress(FileExistsError, IsADirectoryError, NotADirectoryError):
        os.makedirs(os.path.join(code.workspace, os.path.dirname(name)), exist_ok=True)
        os.replace(source, os.path.join(code.workspace, name))
