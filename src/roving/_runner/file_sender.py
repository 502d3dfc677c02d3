"""A job's side of keeping its driver's folders up to date with what its processes write.

The job has a copy of the working folder, and a run folder of its own. A thread sends what changes
in them: each second, in case the job is lost, and whenever its owner is about to pass on a message
that could tell of a new file. inotify says where to look, so a job that writes nothing is not
slowed. It sees the writes of C libraries and child programs too. Without it, as on macOS, the
folders are scanned before each batch of messages.

Content cannot tell an append from a rewrite, so `open_hook` notes how Python opened each file. What
another program adds counts as an append only if the job was given the file with a line in it.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import queue
import stat
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from roving._runner import changes, transfer
from roving._runner.changes import signature
from roving._runner.paths import folders_above, is_open_as
from roving._runner.transfer import CODE, RUN, packet

_NOTES = "opened"
_PAUSE = 1.0
_PAUSE_FOR_EACH_SECOND_OF_WORK = 20
_LARGEST_SENT_WHILE_OPEN = 1 << 20
_LONGEST_NOTES = 1 << 20
_TAIL_BYTES = 64


class Version(NamedTuple):
    """A file, link or folder as the driver last had it from this job, or gave it."""

    kind: int
    signature: tuple[int, ...] = ()
    size: int = 0
    tail: bytes = b""
    hashed: Any = None
    is_shared: bool = False
    """Whether other jobs may have the same beginning, so that added lines are an append."""


class _StillWritten(Exception):
    """The file changed while it was being sent."""


class _Notes:
    """Reads what `open_hook` has noted about how files were opened."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._unfinished = b""
        self.is_appended: dict[str, bool] = {}
        self.rewritten: set[str] = set()
        self.appended_from: dict[str, int] = {}
        """This and `rewritten` go back only to the last sending of each file."""

    def are_at(self, path: str) -> bool:
        return is_open_as(self._fd, path)

    @contextlib.contextmanager
    def complete(self) -> Iterator[None]:
        """Read the notes, and within the block keep Python from opening a file to write."""
        with contextlib.suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_EX)
        try:
            self.read()
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_UN)

    def read(self) -> None:
        while data := os.read(self._fd, 1 << 20):
            *notes, self._unfinished = (self._unfinished + data).split(b"\0")
            for note in notes:
                size, _, path = note.partition(b" ")
                name = os.fsdecode(path)
                if size == b"-1":
                    self.rewritten.add(name)
                    self.appended_from.pop(name, None)
                elif size.isdigit() and not self.is_appended.get(name):
                    self.appended_from[name] = int(size)
                self.is_appended[name] = size != b"-1"

    def forget(self, name: str) -> None:
        self.rewritten.discard(name)
        self.appended_from.pop(name, None)

    def shorten(self, is_there: Callable[[str], object]) -> None:
        """Empty the notes' file once it is long, and forget the rewrites of files that are gone."""
        if os.lseek(self._fd, 0, os.SEEK_CUR) > _LONGEST_NOTES:
            with self.complete():
                os.ftruncate(self._fd, os.lseek(self._fd, 0, os.SEEK_SET))
            for name, is_appended in list(self.is_appended.items()):
                if not (is_appended or is_there(name)):
                    del self.is_appended[name]
                    self.forget(name)


class FileSender(transfer.Peer):
    """Sends the driver the changes in `code/` and `run/` of `folder`. `FileSync` completes it.

    `write` sends a packet, and is called from this object's own thread.
    """

    def __init__(self, folder: str, write: Callable[[bytes], object]) -> None:
        super().__init__(lambda payload: None if self._is_stopped else write(payload))
        self._folder, self._is_stopped = os.path.realpath(folder), False
        # systemd ages nothing out of a locked folder. What it removed would be removed at home.
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.makedirs(self._path(RUN), exist_ok=True)
        self._roots = [root for root in (CODE, RUN) if os.path.isdir(self._path(root))]
        self._notes = _Notes(self._path(_NOTES))
        self._inotify: changes.Inotify | None = None
        with contextlib.suppress(OSError):
            self._inotify = changes.Inotify()
        self._versions: dict[str, Version] = {}
        self._before_round: dict[str, Version | None] = {}
        self._modified: set[str] = set()
        self._open: set[str] = set()
        self._closed: set[str] = set()
        self._extended: set[str] = set()
        self._crossed: set[str] = set()
        """What was sent while a file from the driver was on its way, and so may not be in it."""
        for root in self._roots:
            for name, _ in self._walk(root):
                with contextlib.suppress(OSError):
                    self._versions[name] = version_of(self._path(name))
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._requests: list[tuple[Callable[[], object], bool]] = []
        self._is_sending = False
        self._next_scan = time.monotonic() + _PAUSE
        threading.Thread(target=self._run, name="roving-files", daemon=True).start()

    # For any thread.

    def take(self, payload: bytes) -> None:
        """Take a packet from the driver."""
        self._inbox.put(functools.partial(self._receive, payload))

    def is_behind(self, is_for_tasks: bool = False) -> bool:
        """Whether something may have been written that the driver does not have."""
        # A round sets the flag before it reads the events, so they are asked about in this order.
        watcher = self._inotify
        return not watcher or watcher.has_events() or self._is_sending

    def unsent(self) -> list[str]:
        """Name the files that are known to have changed, and whose sending has not begun."""
        return sorted(filter(self._is_wanted, self._modified.copy()))

    def send_changes(self, then: Callable[[], object], is_last: bool = False) -> None:
        """Call `then` once the driver has what has been written so far.

        A large file that is still open is left for later, unless this `is_last`.
        """
        self._inbox.put(lambda: self._requests.append((then, is_last)))

    def stop(self) -> None:
        """Send nothing more, or clearing the job's folder would remove the driver's files."""
        self._is_stopped = True

    # For its own thread.

    def _run(self) -> None:
        while True:
            wait = max(0.0, self._next_scan - time.monotonic())
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=None if self._must_wait() else wait)()
            is_due = self._requests or time.monotonic() >= self._next_scan
            if is_due and not self._must_wait() and self._inbox.empty():
                self._begin_round()

    def _must_wait(self) -> bool:
        """Whether no round may begin now."""
        return self._is_sending

    def _begin_round(self) -> None:
        requests, self._requests = self._requests, []
        self._is_sending, self._before_round, began = True, {}, time.monotonic()

        def finish(failed: list[str]) -> None:
            for name in self._before_round.keys() & failed:  # The last round tries again.
                self._versions.pop(name, None)
                if version := self._before_round[name]:
                    self._versions[name] = version
            self._crossed.update(self._before_round if self._partial else ())
            self._is_sending, now = False, time.monotonic()
            pause = 0.0 if self._inotify else _PAUSE_FOR_EACH_SECOND_OF_WORK * (now - began)
            self._next_scan = now + max(_PAUSE, pause)
            for then, _ in requests:
                then()

        self._send_round(self._round(any(is_last for _, is_last in requests)), finish)

    def _round(self, is_last: bool) -> Iterator[bytes]:
        """Yield the packets for each change. What has gone is removed last, if it can be."""
        try:
            found, gone = self._scan(self._read_events(is_last))
            self._notes.read()
            self._notes.shorten(self._kind)
        except Exception as error:  # The round must end, since a worker's end waits for it.
            yield packet("problem", f"{CODE}/The working folder", str(error))
            return
        if gone and self._is_cleared_away():
            gone = set()
            yield packet("problem", f"{CODE}/The working folder", "it was deleted on its host")
        removals = self._removals(gone)
        # On the driver's disk, names that differ only in case may be one file.
        if not set(map(str.casefold, gone)).isdisjoint(map(str.casefold, found)):
            yield from removals
        for name in transfer.oldest_first(found):
            try:
                yield from self._packets(name, found[name], is_last)
            except (FileNotFoundError, NotADirectoryError, _StillWritten):
                yield packet("cancel", name)
            except Exception as error:
                yield packet("cancel", name)
                yield packet("problem", name, getattr(error, "strerror", None) or repr(error))
        yield from removals

    def _is_cleared_away(self) -> bool:
        """Whether the job's own folder is going, which is a clean-up of the host."""
        has_lost_code = CODE in self._roots and not os.path.isdir(self._path(CODE))
        return has_lost_code or not self._notes.are_at(self._path(_NOTES))

    def _read_events(self, is_last: bool) -> dict[str, bool]:
        """Return the names to scan, and for each whether to scan below it too."""
        names, everything = {}, dict.fromkeys(self._roots, True)
        if not self._inotify:
            self._open.clear()
            return everything
        for name, mask in self._inotify.read():
            if mask & changes.OVERFLOWED:
                names.update(everything)
                self._open.clear()
                continue
            names[name] = names.get(name, False) or bool(mask & changes.REPLACED)
            if mask & changes.MODIFIED:
                self._modified.add(name)
                self._open.add(name)
            elif mask & (changes.CLOSED | changes.REPLACED) and name in self._open:
                self._open.remove(name)
                self._closed.add(name)
        return everything if is_last else names

    def _scan(self, names: dict[str, bool]) -> tuple[dict[str, os.stat_result], set[str]]:
        """Return what is there now, and the known names that are gone or of another kind."""
        found = {}
        is_wanted = functools.lru_cache(None)(self._is_wanted)
        for name, is_deep in names.items():
            if all(map(is_wanted, [*folders_above(name), name][1:])):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    facts = os.lstat(self._path(name))
                    if name not in self._roots:
                        found[name] = facts
                    if is_deep and stat.S_ISDIR(facts.st_mode):
                        found.update(self._walk(name))
        suspects = set(names)
        if tops := {name for name, is_deep in names.items() if is_deep and self._was_folder(name)}:
            suspects.update(n for n in self._versions if not tops.isdisjoint(folders_above(n)))
        self._modified &= found.keys() | self._open
        self._closed &= found.keys()
        known = suspects & self._versions.keys()
        unlike = (name for name in known if self._kind(name) != self._versions[name].kind)
        return found, {name for name in unlike if not changes.is_hidden(self._path(name))}

    def _was_folder(self, name: str) -> bool:
        version = self._versions.get(name)
        return version.kind == stat.S_IFDIR if version else name in self._roots

    def _is_wanted(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            return changes.is_wanted(self._path(name), os.lstat(self._path(name)))
        return False

    def _kind(self, name: str) -> int:
        with contextlib.suppress(OSError):
            return stat.S_IFMT(os.lstat(self._path(name)).st_mode)
        return 0

    def _walk(self, top: str) -> Iterator[tuple[str, os.stat_result]]:
        """Yield a tree's entries. Each folder is watched before it is listed, so none is missed."""
        self._watch(top)
        for path, facts in changes.walk(self._path(top)):
            if stat.S_ISDIR(facts.st_mode):
                self._watch(f"{top}/{path}")
            yield f"{top}/{path}", facts

    def _watch(self, name: str) -> None:
        try:
            if self._inotify:
                self._inotify.watch(self._path(name), name)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except OSError:  # The user has no watches left.
            self._inotify = None

    def _removals(self, gone: set[str]) -> Iterator[bytes]:
        for name in sorted(gone, reverse=True):
            self._before_round.setdefault(name, self._versions.pop(name, None))
            yield packet("remove", name)

    def _packets(self, name: str, facts: os.stat_result, is_last: bool) -> Iterator[bytes]:
        before, kind = self._versions.get(name), stat.S_IFMT(facts.st_mode)
        if kind == stat.S_IFDIR:
            if not before:
                self._note(name, Version(kind))
                yield packet("folder", name)
            changes.check_readable(self._path(name))
        elif kind == stat.S_IFLNK:
            if not before or before.signature != signature(facts):
                path = self._path(name)
                target = os.path.relpath(os.path.realpath(path), os.path.dirname(path))
                self._note(name, Version(kind, signature(facts)))
                yield packet("link", name, target)
        elif (
            not before
            or before.signature != signature(facts)
            or name in self._modified  # Two writes within a tick of the clock have one time.
            or name in self._closed  # Writing through a memory map need not change the time.
            or name in self._notes.rewritten
        ):
            with transfer.open_to_read(self._path(name)) as file:
                yield from self._file_packets(name, file, is_last)

    def _file_packets(self, name: str, file: IO[bytes], is_last: bool) -> Iterator[bytes]:
        """Yield a changed file's packets: all of it, or only what was appended."""
        facts, before, notes = os.fstat(file.fileno()), self._versions.get(name), self._notes
        notes.read()  # After `fstat`, so that it covers every write that is to be sent.
        size, is_rewritten = facts.st_size, name in notes.rewritten
        self._closed.discard(name)
        looks_same = before and before.signature[:-1] == signature(facts)[:-1]
        is_written_anew = is_rewritten and name in self._modified
        if before and looks_same and not is_written_anew and self._is_same(name, file, before):
            self._modified.discard(name)
            notes.rewritten.discard(name)
            self._versions[name] = before._replace(signature=signature(facts))
            return
        if before and not is_rewritten and self._is_extended(name, file, facts, before):
            whole, start, hashed = False, before.size, before.hashed.copy()
        elif not before and not is_rewritten and notes.is_appended.get(name):
            start, hashed = min(size, notes.appended_from.get(name, 0)), hashlib.sha256()
            whole = start > 0
        else:
            whole, hashed = True, hashlib.sha256()
            start = min(size, notes.appended_from.get(name, size)) if is_rewritten else size
        may_wait = start == size > _LARGEST_SENT_WHILE_OPEN and whole and not is_last
        # `truncate` writes to a file without opening it, so no closing follows.
        if may_wait and name in self._open and changes.has_writer(file, True):
            return
        self._modified.discard(name)
        notes.forget(name)
        self._before_round.setdefault(name, before)
        (self._extended.discard if whole else self._extended.add)(name)
        tail = b"" if whole or not before else before.tail

        def pieces(first: int, last: int) -> Iterator[bytes]:
            nonlocal tail
            for piece in transfer.read_pieces(file, first, last):
                hashed.update(piece)
                tail = (tail + piece[-_TAIL_BYTES:])[-_TAIL_BYTES:]
                yield piece
            if may_wait and signature(os.fstat(file.fileno())) != signature(facts):
                raise _StillWritten

        if whole:
            yield from transfer.file_packets("file", name, facts.st_mode, pieces(0, start))
        if start < size or not (whole or before):
            yield from transfer.file_packets("append", name, facts.st_mode, pieces(start, size))
        self._note(name, Version(stat.S_IFREG, signature(facts), size, tail, hashed, not whole))

    def _is_same(self, name: str, file: IO[bytes], before: Version) -> bool:
        """Whether a file of the same size and time has the same content."""
        return self._notes.is_appended.get(name, False) or begins_with(file, before)

    def _is_extended(
        self, name: str, file: IO[bytes], facts: os.stat_result, before: Version
    ) -> bool:
        """Whether all that has happened to the file is that something was appended."""
        if facts.st_ino != before.signature[0] or facts.st_size < before.size:
            return False
        if os.pread(file.fileno(), len(before.tail), before.size - len(before.tail)) != before.tail:
            return False
        is_appended = self._notes.is_appended.get(name)
        if is_appended is None:  # The program is not Python, so only the content can tell.
            has_more_lines = before.tail.endswith(b"\n") and facts.st_size > before.size
            return before.is_shared and has_more_lines and begins_with(file, before)
        # A long log is not read again for each line.
        is_sure = name not in self._notes.appended_from and facts.st_size > before.size
        return is_appended and (is_sure or begins_with(file, before))

    def _note(self, name: str, version: Version) -> None:
        self._before_round.setdefault(name, self._versions.get(name))
        self._versions[name] = version

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


def version_of(path: str) -> Version:
    """Describe what the driver has given."""
    facts = os.lstat(path)
    if not stat.S_ISREG(facts.st_mode):
        return Version(stat.S_IFMT(facts.st_mode), signature(facts))
    with transfer.open_to_read(path) as file:
        hashed = _hash_of(file, facts.st_size)
        tail = os.pread(file.fileno(), _TAIL_BYTES, max(0, facts.st_size - _TAIL_BYTES))
    return Version(stat.S_IFREG, signature(facts), facts.st_size, tail, hashed, is_shared=True)


def _hash_of(file: IO[bytes], size: int) -> Any:
    hashed = hashlib.sha256()
    for piece in transfer.read_pieces(file, 0, size):
        hashed.update(piece)
    return hashed


def begins_with(file: IO[bytes], version: Version) -> bool:
    """Whether a file has all of that version at its start."""
    return bool(_hash_of(file, version.size).digest() == version.hashed.digest())
