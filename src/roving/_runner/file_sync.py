"""A job's side of keeping its driver's folders up to date with what its processes write.

The job has a copy of the working folder, and a run folder of its own. A thread sends what changes
in them: each second, in case the job is lost, and whenever its owner is about to pass on a message
that could tell of a new file. inotify says where to look, so a job that writes nothing is not
slowed. It sees the writes of C libraries and child programs too. Without it, as on macOS, the
folders are scanned before each batch of messages.

Content cannot tell an append from a rewrite, so `open_hook` notes how Python opened each file. What
another program adds counts as an append only if the job was given the file with a line in it.

The driver sends its own changes, and other jobs', while programs run here. One is refused if it
would lose something that was written here. Where the driver withholds a new version, the old one is
marked as outdated. It is removed too, unless it must stay, as one that is being appended to must.
`open_hook` then asks for what is missing or marked, and waits.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import queue
import shutil
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from roving._runner import changes, transfer
from roving._runner.changes import signature
from roving._runner.paths import discard, folders_above, is_open_as
from roving._runner.transfer import CODE, RUN, packet

_NOTES, _LEFT_OUT, _WITHHELD, _WANTED = "opened", "left-out", "withheld", "wanted"
_PAUSE = 1.0
_PAUSE_FOR_EACH_SECOND_OF_WORK = 20
_LARGEST_SENT_WHILE_OPEN = 1 << 20
_LARGEST_CHANGED_IN_PLACE = 256 << 20
_TAIL_BYTES = 64


class _Version(NamedTuple):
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
        self._fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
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


class FileSync(transfer.Peer):
    """Sends the driver the changes in `code/` and `run/` of `folder`, and stores what it sends.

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
        self._versions: dict[str, _Version] = {}
        self._before_round: dict[str, _Version | None] = {}
        self._modified: set[str] = set()
        self._open: set[str] = set()
        self._closed: set[str] = set()
        self._extended: set[str] = set()
        self._crossed: set[str] = set()
        """What was sent while a file from the driver was on its way, and so may not be in it."""
        self._askers: deque[tuple[str, str]] = deque()
        self._is_withheld_from = False
        for root in self._roots:
            for name, _ in self._walk(root):
                with contextlib.suppress(OSError):
                    self._versions[name] = _version_of(self._path(name))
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
        """Whether a round has not ended, or would cross a file that has been asked for."""
        if self._is_sending or not self._askers:
            return self._is_sending
        return not any(is_last for _, is_last in self._requests)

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
                self._note(name, _Version(kind))
                yield packet("folder", name)
            changes.check_readable(self._path(name))
        elif kind == stat.S_IFLNK:
            if not before or before.signature != signature(facts):
                path = self._path(name)
                target = os.path.relpath(os.path.realpath(path), os.path.dirname(path))
                self._note(name, _Version(kind, signature(facts)))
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
        if may_wait and name in self._open:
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
        self._note(name, _Version(stat.S_IFREG, signature(facts), size, tail, hashed, not whole))

    def _is_same(self, name: str, file: IO[bytes], before: _Version) -> bool:
        """Whether a file of the same size and time has the same content."""
        return self._notes.is_appended.get(name, False) or _begins_with(file, before)

    def _is_extended(
        self, name: str, file: IO[bytes], facts: os.stat_result, before: _Version
    ) -> bool:
        """Whether all that has happened to the file is that something was appended."""
        if facts.st_ino != before.signature[0] or facts.st_size < before.size:
            return False
        if os.pread(file.fileno(), len(before.tail), before.size - len(before.tail)) != before.tail:
            return False
        is_appended = self._notes.is_appended.get(name)
        if is_appended is None:  # The program is not Python, so only the content can tell.
            has_more_lines = before.tail.endswith(b"\n") and facts.st_size > before.size
            return before.is_shared and has_more_lines and _begins_with(file, before)
        # A long log is not read again for each line.
        is_sure = name not in self._notes.appended_from and facts.st_size > before.size
        return is_appended and (is_sure or _begins_with(file, before))

    def _note(self, name: str, version: _Version) -> None:
        self._before_round.setdefault(name, self._versions.get(name))
        self._versions[name] = version

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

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
        if operation == "withhold":
            self._let_programs_ask()
        is_crossed = (operation == "file" and name in self._crossed) or (
            self._is_sending and name in self._before_round
        )
        is_file = self._kind(name) == stat.S_IFREG
        if operation != "outdated" and not is_crossed and self._change(operation, name, source):
            self._write(packet("stored", name))
            discard(self._mark_of(name))
            is_marked = operation == "withhold" and is_file
        else:
            is_marked = self._kind(name) != stat.S_IFDIR
        if is_marked:
            self._let_programs_ask()
            os.makedirs(os.path.dirname(self._mark_of(name)), exist_ok=True)
            os.close(os.open(self._mark_of(name), os.O_CREAT, 0o600))
        return None

    def _change(self, operation: str, name: str, source: str) -> bool:
        """Replace or remove what is here, unless that would lose something."""
        path, given = self._path(name), None
        if operation == "file":
            now = time.time_ns()  # Finer than the kernel's clock, so that files keep their order.
            os.utime(source, ns=(now, now))
            given = _version_of(source)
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
                if not given:
                    os.unlink(path)
            if operation in ("file", "link", "folder"):
                os.makedirs(path if operation == "folder" else os.path.dirname(path), exist_ok=True)
            if operation == "link":
                os.symlink(source, path)
            if given and not _put(source, path, may_replace=bool(kind)):
                return False
            self._notes.forget(name)
            if not self._notes.is_appended.get(name):  # A program tells of its appending only once.
                self._notes.is_appended.pop(name, None)
            self._versions.pop(name, None)
            if given:
                after = signature(os.lstat(path))
                is_intact = after.content == given.signature[:3]
                self._versions[name] = given._replace(signature=after) if is_intact else given
            elif operation in ("link", "folder"):
                self._versions[name] = _version_of(path)
        return True

    def _is_as_driver_had_it(self, name: str) -> bool:
        """Whether a file or link has no change to send, and no program is about to make one."""
        path, before = self._path(name), self._versions.get(name)
        with contextlib.suppress(OSError):
            if before and before.signature == signature(os.lstat(path)):
                if before.kind != stat.S_IFREG:
                    return True
                with transfer.open_to_read(path) as file:
                    is_same = before.size > _LARGEST_SENT_WHILE_OPEN or _begins_with(file, before)
                    is_open = changes.has_writer(file, name in self._open)
                return is_same and not is_open and name not in self._notes.rewritten
        return False

    def _extend(self, name: str, source: str, given: _Version) -> bool:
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


def _version_of(path: str) -> _Version:
    """Describe what the driver has given."""
    facts = os.lstat(path)
    if not stat.S_ISREG(facts.st_mode):
        return _Version(stat.S_IFMT(facts.st_mode), signature(facts))
    with transfer.open_to_read(path) as file:
        hashed = _hash_of(file, facts.st_size)
        tail = os.pread(file.fileno(), _TAIL_BYTES, max(0, facts.st_size - _TAIL_BYTES))
    return _Version(stat.S_IFREG, signature(facts), facts.st_size, tail, hashed, is_shared=True)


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


def _hash_of(file: IO[bytes], size: int) -> Any:
    hashed = hashlib.sha256()
    for piece in transfer.read_pieces(file, 0, size):
        hashed.update(piece)
    return hashed


def _begins_with(file: IO[bytes], version: _Version) -> bool:
    return bool(_hash_of(file, version.size).digest() == version.hashed.digest())
