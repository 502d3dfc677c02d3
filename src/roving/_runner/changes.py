"""Finding what a job has created, changed or deleted in its copy of the user's working folder.

A `Watcher` compares the folder with what was shipped. A `Stash` keeps the changes in a place that
outlasts the job, as `files/` and `changes.json`, until they are fetched. On Linux, `Inotify`
reports writes as they happen, so that a folder need not be scanned.

The list of changes has the digest of each file as it was shipped. A fetch overwrites only a file
that has that digest, or that an earlier fetch wrote, so no clock decides whether a file survives.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import shutil
import signal
import stat
import struct
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from roving._runner import disk
from roving._runner.paths import (
    PARTIAL,
    discard,
    folders_above,
    has_any,
    is_plain_folder,
    partial_in,
)

FILES, MANIFEST = "files", "changes.json"

_CACHES = {
    ".cache", ".git", ".hypothesis", ".ipynb_checkpoints", ".mypy_cache", ".nox", ".nv",
    ".pytest_cache", ".ruff_cache", ".tox", ".triton", "__pycache__", "node_modules",
}  # fmt: skip
_MARKS_OF_A_CACHE = "CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"
_TEMPORARY_ENDINGS = ".pyc", ".tmp", ".swp", "~", PARTIAL
_LEAST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_PAUSE_FOR_EACH_SECOND_OF_WORK = 20

# inotify's events.
MODIFIED, CLOSED, MOVED_AWAY, OVERFLOWED, OF_FOLDER = 0x2, 0x8, 0x40, 0x4000, 0x40000000
REPLACED = MOVED_AWAY | 0x80 | 0x100 | 0x200  # or moved here, created or deleted
_ATTRIBUTES, _UNWATCHED, _ONLY_FOLDERS = 0x4, 0x8000, 0x1000000
_WANTED = MODIFIED | CLOSED | REPLACED | _ATTRIBUTES | _ONLY_FOLDERS
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name


class Change(NamedTuple):
    """One file, link or folder that is not as it was shipped."""

    size: int
    shipped: str
    """The digest of the file that was shipped under this name, if one was."""


class Manifest(NamedTuple):
    """How a folder differs from what was shipped. Each folder comes before what it holds."""

    changed: dict[str, Change]
    deleted: dict[str, str]
    """The digest of each shipped file that has gone, or has become a folder. A folder has none."""


class Signature(NamedTuple):
    """The facts that show, without reading a file, that it may have changed."""

    inode: int
    size: int
    mtime: int
    mode: int
    ctime: int
    """Any write moves this, and so does a new link to the file."""

    @property
    def content(self) -> tuple[int, int, int]:
        """The part that a new mode or link leaves as it is."""
        return self.inode, self.size, self.mtime


def signature(facts: os.stat_result) -> Signature:
    return Signature(
        facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_mode, facts.st_ctime_ns
    )


def digest(path: str) -> str:
    """The SHA-256 of a file's content, or of a link's target."""
    if os.path.islink(path):
        return digest_of_link(os.readlink(path))
    with open(path, "rb") as file:
        return digest_of_content(file)


def digest_of_content(file: IO[bytes]) -> str:
    hashed = hashlib.sha256()
    while data := file.read(1 << 20):
        hashed.update(data)
    return hashed.hexdigest()


def digest_of_link(target: str) -> str:
    return "link:" + hashlib.sha256(os.fsencode(target)).hexdigest()


def is_wanted(path: str, facts: os.stat_result) -> bool:
    """Whether it is a file, link or folder, and neither temporary, a cache nor mounted."""
    name = os.path.basename(path)
    if stat.S_ISDIR(facts.st_mode):
        # `ismount` alone would take a system call for each folder above.
        is_mounted = facts.st_dev != os.stat(os.path.dirname(path)).st_dev and os.path.ismount(path)
        return not (is_mounted or name in _CACHES or has_any(path, *_MARKS_OF_A_CACHE))
    is_temporary = name.endswith(_TEMPORARY_ENDINGS) or name.startswith(".nfs")
    return not is_temporary and (stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode))


def walk(
    folder: str, wants: Callable[[str, os.stat_result], bool] = is_wanted
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each entry that `wants` accepts by its relative path, a folder before its entries."""
    # The command may just have removed an entry, or closed it to its own user.
    if_gone = contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError)
    pending = [""]
    while pending:
        within, names = pending.pop(), []
        with if_gone:
            names = sorted(os.listdir(os.path.join(folder, within)))
        for name in (os.path.join(within, name) for name in names):
            with if_gone:
                if wants(path := os.path.join(folder, name), facts := os.lstat(path)):
                    if stat.S_ISDIR(facts.st_mode):
                        pending.append(name)
                    yield name, facts


class Watcher:
    """Finds the changes in a folder since the watcher was made."""

    def __init__(self, folder: str, skipped: Iterable[str] = ()) -> None:
        self.folder, self._skipped = folder, set(skipped)
        self._shipped = self._present()
        self._digests: dict[str, str] = {}
        self._once_deleted: set[str] = set()
        """A fetch may have removed these at home, so one that comes back counts as changed."""
        for name, facts in self._shipped.items():
            if not stat.S_ISDIR(facts.st_mode):
                with contextlib.suppress(PermissionError):  # An image's own folder may have such.
                    self._digests[name] = digest(os.path.join(folder, name))

    def _present(self) -> dict[str, os.stat_result]:
        def wants(path: str, facts: os.stat_result) -> bool:
            return path not in self._skipped and is_wanted(path, facts)

        return dict(walk(self.folder, wants))

    def changes(self) -> Manifest:
        """Return each path that is new, changed or deleted."""
        present = self._present()
        deleted = self._deleted(present)
        self._once_deleted.update(deleted)
        found = {}
        for name, facts in present.items():
            before = None if name in self._once_deleted else self._shipped.get(name)
            if stat.S_ISDIR(facts.st_mode):
                if not before:
                    found[name] = Change(0, "")
            elif not before or self._has_changed(name, before, facts):
                found[name] = Change(facts.st_size, self._digests.get(name, ""))
        return Manifest(found, deleted)

    def _deleted(self, present: dict[str, os.stat_result]) -> dict[str, str]:
        deleted: dict[str, str] = {}
        if not os.path.isdir(self.folder):  # That is a clean-up of the host, and not the command.
            return deleted
        for name, before in self._shipped.items():
            if name in present:
                is_gone = stat.S_ISDIR(before.st_mode) != stat.S_ISDIR(present[name].st_mode)
            else:  # It may only be out of sight, as in a folder that has become a cache.
                path = os.path.join(self.folder, name)
                is_missing = not (os.path.lexists(path) or is_hidden(path))
                is_gone = is_missing or os.path.dirname(name) in deleted
            if is_gone:
                deleted[name] = self._digests.get(name, "")
        return deleted

    def _has_changed(self, name: str, before: os.stat_result, now: os.stat_result) -> bool:
        if signature(before) == signature(now):
            return False
        if signature(before).content != signature(now).content:
            return True
        # `cp -p` keeps the time, so only the content can tell.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return digest(os.path.join(self.folder, name)) != self._digests.get(name)
        return False


def is_hidden(path: str) -> bool:
    """Whether there is no telling if a path exists, as in a folder that cannot be entered."""
    try:
        os.lstat(path)
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
    return False


def has_writer(file: IO[bytes], otherwise: bool) -> bool:
    """Whether any program has a file open to write, or `otherwise` if there is no telling."""
    if sys.platform == "linux":  # It then refuses a lease.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end this process.
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # Another thread may have forked.
            return False
    return otherwise


def check_readable(folder: str) -> None:
    """Raise for a folder that `walk` would take for an empty one."""
    os.scandir(os.path.join(folder, ".")).close()


class Stash:
    """Keeps a copy of a working folder's changes up to date in `place`.

    On the same disk the copies are hard links, which cost nothing and are never behind. What an
    earlier start of the job changed or deleted is first repeated in the working folder.
    """

    def __init__(self, folder: str, place: str, skipped: Iterable[str] = ()) -> None:
        self._watcher = Watcher(folder, [place, *skipped])
        self._place, self._files = place, os.path.join(place, FILES)
        self._copied: dict[str, tuple[int, int, int]] = {}
        self._listed = Manifest({}, {})
        with contextlib.suppress(FileNotFoundError):
            self._listed = read_manifest(os.path.join(place, MANIFEST))
        for name in self._listed.deleted:
            _remove(os.path.join(folder, name))
        for name, _ in walk(self._files):
            _copy(os.path.join(self._files, name), os.path.join(folder, name))

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Update the stash now and then within the block, in case the job is lost."""
        done = threading.Event()

        def repeat() -> None:
            pause = _LEAST_PAUSE
            while not done.wait(pause):
                began = time.monotonic()
                with contextlib.suppress(OSError):  # The last update reports it.
                    self.update()
                spent = time.monotonic() - began
                pause = min(_LEAST_PAUSE + _PAUSE_FOR_EACH_SECOND_OF_WORK * spent, _LONGEST_PAUSE)

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def update(self) -> None:
        """Copy what has changed. If a file cannot be copied, copy the rest and then raise."""
        folder, changes = self._watcher.folder, self._watcher.changes()
        if self._listed.changed and not os.access(folder, os.R_OK):  # These are the only copies.
            raise FileNotFoundError(errno.ENOENT, "It is gone or unreadable", "the working folder")
        for name, change in self._listed.changed.items():
            if name not in changes.changed and is_hidden(os.path.join(folder, name)):
                changes.changed[name] = change
        # An old checkpoint goes only once the new one is here, unless that needs its room.
        failures = self._keep_all(changes.changed)
        self._remove_all_but(changes.changed)
        if failures := self._keep_all(failures):
            # What has gone may have been renamed to a file that is not here.
            earlier = {k: v for k, v in changes.deleted.items() if k in self._listed.deleted}
            changes = changes._replace(deleted=earlier)
        if changes != self._listed:
            disk.write_json(os.path.join(self._place, MANIFEST), changes._asdict())
            self._listed = changes
        if failures:
            raise next(iter(failures.values()))

    def _remove_all_but(self, names: Iterable[str]) -> None:
        """Remove each copy that is neither one of these nor a folder above one."""
        wanted = {each for name in names for each in (*folders_above(name), name)}
        for name in [name for name, _ in walk(self._files) if name not in wanted]:
            _remove(os.path.join(self._files, name))
            self._copied.pop(name, None)

    def _keep_all(self, names: Iterable[str]) -> dict[str, OSError]:
        """Copy each of these, and return the failures."""
        failures = {}
        for name in names:
            try:
                self._keep(name)
            except FileNotFoundError:
                continue
            except OSError as error:
                failures[name] = OSError(error.errno, error.strerror, name)
        return failures

    def _keep(self, name: str) -> None:
        source, copy = os.path.join(self._watcher.folder, name), os.path.join(self._files, name)
        content = signature(os.lstat(source)).content
        if is_plain_folder(source):
            check_readable(source)
        if self._copied.get(name) != content or not os.path.lexists(copy):
            _copy(source, copy, may_link=True)
            target = os.readlink(source) if os.path.islink(source) else ""
            if target.startswith(f"{self._watcher.folder}/"):  # The user's folder has another path.
                os.unlink(copy)
                os.symlink(os.path.relpath(target, os.path.dirname(source)), copy)
            self._copied[name] = content


def read_manifest(path: str) -> Manifest:
    """Read a stash's list of changes. A shell may have written it, with names unescaped."""
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        listed = json.load(file, strict=False)
    changed = {name: Change(*fields) for name, fields in listed.get("changed", {}).items()}
    return Manifest(changed, listed.get("deleted", {}))


def _copy(source: str, target: str, may_link: bool = False) -> None:
    """Copy a file, a link or an empty folder. No file has its name until it is whole."""
    is_folder = is_plain_folder(source)
    if os.path.lexists(target) and is_folder != is_plain_folder(target):
        _remove(target)
    os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
    if is_folder:
        return
    partial = partial_in(os.path.dirname(target))
    try:
        if not (may_link and _link(source, partial)):
            shutil.copyfile(source, partial, follow_symlinks=False)
            with contextlib.suppress(OSError):  # A network share may have no modes.
                shutil.copystat(source, partial, follow_symlinks=False)
        disk.rename(partial, target)
    finally:
        discard(partial)  # Renaming does nothing where both names are links to one file.


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        return False
    return True


def _remove(path: str) -> None:
    if is_plain_folder(path):
        shutil.rmtree(path)
    else:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


class Inotify:
    """Linux's reports of what any program has written in some folders.

    Making one raises `OSError` on other systems, and once the user's limit on watchers is reached.
    """

    def __init__(self) -> None:
        try:
            import ctypes

            self._libc, self._errno = ctypes.CDLL(None, use_errno=True), ctypes.get_errno
            self._fd = self._checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        except (ImportError, AttributeError) as error:
            raise OSError(str(error)) from None
        self._names: dict[int, str] = {}

    def watch(self, folder: str, name: str, events: int = _WANTED) -> None:
        """Report each entry of `folder` as `name/entry`."""
        watch = self._libc.inotify_add_watch(self._fd, os.fsencode(folder), events)
        self._names[self._checked(watch)] = name

    def close(self) -> None:
        os.close(self._fd)

    def has_events(self) -> bool:
        """Whether `read` would yield anything. Any thread may ask."""
        return any(fcntl.ioctl(self._fd, termios.FIONREAD, bytes(4)))

    def read(self) -> Iterator[tuple[str, int]]:
        """Yield the name and mask of each event so far."""
        try:
            data, start = os.read(self._fd, 4 << 20), 0  # The kernel queues less than that.
        except BlockingIOError:
            return
        while start < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, start)
            start += _EVENT.size + length
            entry = os.fsdecode(data[start - length : start].rstrip(b"\0"))
            if mask & OVERFLOWED:
                yield "", mask
            elif mask & _UNWATCHED:
                self._names.pop(watch, None)
            elif entry and watch in self._names:
                yield f"{self._names[watch]}/{entry}", mask

    def _checked(self, result: int) -> int:
        if result < 0:
            raise OSError(self._errno(), os.strerror(self._errno()))
        return result
