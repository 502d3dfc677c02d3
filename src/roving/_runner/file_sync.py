"""A job's side of storing the files that its driver sends, and of asking for those that it lacks.

The driver sends its own changes, and other jobs', while programs run here. One is refused if it
would lose something that was written here, which `FileSender` knows. Where the driver withholds a
new version, the old one is marked as outdated and removed. It stays only if it is being written
here, or is a log to which a child program may append. `open_hook` then asks for what is missing or
marked, and waits.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from roving._runner import changes, transfer
from roving._runner.changes import signature
from roving._runner.file_sender import FileSender, Version, begins_with, version_of
from roving._runner.paths import discard, partial_in
from roving._runner.transfer import packet

_LEFT_OUT, _WITHHELD, _WANTED, _HAS_PROGRAMS = "left-out", "withheld", "wanted", "has-programs"
_LARGEST_COMPARED = 1 << 20
_LARGEST_CHANGED_IN_PLACE = 256 << 20


class FileSync(FileSender):
    """Keeps a job's folders and its driver's alike, in both directions."""

    def __init__(self, folder: str, write: Callable[[bytes], object]) -> None:
        self._askers: deque[tuple[str, str]] = deque()
        self._is_withheld_from = False
        super().__init__(folder, write)  # It starts the thread.

    def _must_wait(self) -> bool:
        """Also wait where a round would cross a file that has been asked for."""
        is_ending = any(is_last for _, is_last in self._requests)
        return self._is_sending or (bool(self._askers) and not is_ending)

    # From the driver.

    def _folder_for_partial(self, name: str) -> str:
        self._crossed.clear()
        return self._folder

    def _store(self, operation: str, name: str, source: str) -> None:
        """Also carry out `left out`, `withhold`, `outdated` and `current`."""
        if operation == "left out":
            return os.makedirs(self._path(f"{_LEFT_OUT}/{name}"), exist_ok=True)
        if operation == "current":
            return discard(self._mark_of(name))
        is_marked = False
        if operation in ("withhold", "outdated"):
            self._let_programs_ask()
            if is_marked := self._kind(name) not in (0, stat.S_IFDIR):
                self._mark(name)  # First, for a program that is about to open it or to start one.
        # A shell can append to an outdated log, but would begin a missing one anew.
        if operation == "outdated" and not os.path.exists(self._path(_HAS_PROGRAMS)):
            operation = "withhold"
        is_crossed = (operation == "file" and name in self._crossed) or (
            self._is_sending and name in self._before_round
        )
        if operation != "outdated" and not is_crossed and self._change(operation, name, source):
            self._write(packet("stored", name))
            if not is_marked:
                discard(self._mark_of(name))
        elif self._kind(name) != stat.S_IFDIR:
            self._mark(name)
        return None

    def _change(self, operation: str, name: str, source: str) -> bool:
        """Replace or remove what is here, unless that would lose something."""
        path, given = self._path(name), None
        if operation == "file":
            now = time.time_ns()  # Finer than the kernel's clock, so that files keep their order.
            os.utime(source, ns=(now, now))
            given = version_of(source)
        with self._notes.complete():
            kind, before = self._kind(name), self._versions.get(name)
            is_log = kind and (name in self._extended or self._notes.is_appended.get(name))
            if is_log and given and self._extend(name, source, given):
                return True
            if is_log and operation == "withhold":  # The next append may come at any moment.
                return False
            if kind == stat.S_IFDIR and operation != "folder":
                if _holds_anything(path):
                    return False
                shutil.rmtree(path)
            elif kind != stat.S_IFDIR and (kind or before):
                if not self._is_as_driver_had_it(name):
                    return False
                if operation not in ("file", "link"):
                    os.unlink(path)
            if operation in ("file", "link", "folder"):
                os.makedirs(path if operation == "folder" else os.path.dirname(path), exist_ok=True)
            if operation == "link":  # A program may be about to follow the old one.
                os.symlink(source, partial := partial_in(self._folder))
                os.rename(partial, path)
            if given and not _put(source, path, may_replace=bool(kind)):
                return False
            self._notes.forget(name)
            if not self._notes.is_appended.get(name):  # A program may still have it open.
                self._notes.is_appended.pop(name, None)
            self._versions.pop(name, None)
            if given:
                after = signature(os.lstat(path))
                is_intact = after.content == given.signature[:3]
                self._versions[name] = given._replace(signature=after) if is_intact else given
            elif operation in ("link", "folder"):
                self._versions[name] = version_of(path)
        return True

    def _is_as_driver_had_it(self, name: str) -> bool:
        """Whether a file or link has no change to send, and no program is about to make one."""
        path, before = self._path(name), self._versions.get(name)
        with contextlib.suppress(OSError):
            if before and before.signature == signature(os.lstat(path)):
                if before.kind != stat.S_IFREG:
                    return True
                with transfer.open_to_read(path) as file:
                    is_same = before.size > _LARGEST_COMPARED or begins_with(file, before)
                    is_open = changes.has_writer(file, name in self._open)
                return is_same and not is_open and name not in self._notes.rewritten
        return False

    def _extend(self, name: str, source: str, given: Version) -> bool:
        """Update a file in place, and keep whatever is appended to it meanwhile at its end."""
        path, before = self._path(name), self._versions.get(name)
        if not before or not before.hashed or name in self._notes.rewritten:
            return False
        if not before.size <= given.size <= _LARGEST_CHANGED_IN_PLACE:
            return False
        with open(source, "rb") as new, open(path, "r+b") as file, open(path, "ab", 0) as end:
            facts, data = os.fstat(file.fileno()), new.read()
            is_same = signature(facts) == before.signature
            if not (is_same or self._is_extended(name, file, facts, before)):
                return False
            # Appending reserves the room. All that lies before that room is then ours to arrange.
            if (written := end.write(data[before.size :])) < given.size - before.size:
                end.truncate(end.tell() - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            unsent = os.pread(file.fileno(), end.tell() - written - before.size, before.size)
            file.seek(0)
            file.write(data + unsent)
        after = signature(os.lstat(path))._replace(size=given.size)
        self._versions[name] = given._replace(signature=after)
        self._notes.appended_from.pop(name, None)
        return True

    # For programs that ask.

    def _mark_of(self, name: str) -> str:
        return self._path(f"{_WITHHELD}/{name}~")

    def _mark(self, name: str) -> None:
        self._let_programs_ask()
        os.makedirs(os.path.dirname(self._mark_of(name)), exist_ok=True)
        os.close(os.open(self._mark_of(name), os.O_CREAT, 0o600))

    def _let_programs_ask(self) -> None:
        """Begin to read requests, and then make the folder that tells `open_hook` to ask."""

        def read(pipe: IO[bytes]) -> None:
            for line in pipe:
                reply, depth, name = line.decode().split()
                request = reply, os.fsdecode(bytes.fromhex(name)), int(depth)
                self.send_changes(functools.partial(self._ask, *request))

        if not self._is_withheld_from:
            os.mkfifo(self._path(_WANTED), 0o600)
            pipe = open(os.open(self._path(_WANTED), os.O_RDWR), "rb")  # noqa: SIM115
            threading.Thread(target=read, args=[pipe], name="roving-wanted", daemon=True).start()
            os.mkdir(self._path(_WITHHELD))
            self._is_withheld_from = True

    def _ask(self, reply: str, name: str, depth: int) -> None:
        self._askers.append((reply, name))
        self._write(packet("wants", name, depth))

    def _hear(self, remark: str, arguments: list[Any]) -> None:
        """Tell the first program that asked whether its file is now up to date."""
        reply, name = self._askers.popleft()
        if is_outdated := os.path.exists(mark := self._mark_of(name)):
            with contextlib.suppress(OSError):
                os.truncate(mark, 1)  # It is not worth asking again only to learn its size.
        with contextlib.suppress(OSError):  # The program may have ended.
            pipe = os.open(self._path(reply), os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb") as file:
                file.write(b"-" if is_outdated else b"+")

    def _report(self, problems: list[str]) -> None:
        """Say nothing here: the driver is sent the failed names, and tells the user."""


def _holds_anything(folder: str) -> bool:
    """Whether a folder has more than caches and temporary files in it. A volume counts."""

    def counts(path: str, facts: os.stat_result) -> bool:
        return changes.is_wanted(path, facts) or os.path.ismount(path)

    return any(changes.walk(folder, counts))


def _put(source: str, path: str, may_replace: bool) -> bool:
    """Rename a file, unless a program has just made one that must not be replaced."""
    try:
        if not may_replace:
            os.link(source, path)
            os.unlink(source)
            return True
    except FileExistsError:
        return False
    except OSError:  # The disk has no hard links.
        pass
    os.rename(source, path)
    return True
