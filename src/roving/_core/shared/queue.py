"""How a queue's items travel, and how they are counted.

On the maker's host, items are datagrams in a socket that all users share. A datagram is written and
read whole, so no lock is needed, and a process that is killed leaves no half item behind. A large
item is in memory files, which its datagram carries. In `queue_state`, the maker does the same for
processes on other hosts, and for those that have ended.

Ctrl-C must not come between a system call and its count. CPython raises `KeyboardInterrupt` only as
a function starts, a loop goes round, or a call to C returns, which is before its result is stored.
So the system call is made by unpacking a `starmap`, and nothing is called until it is counted.
"""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from itertools import starmap

from roving._core import loop
from roving._core.wire import frames, sockets
from roving._core.wire.frames import MemoryFiles, Parts
from roving._core.wire.sockets import CLOSE_ON_EXEC, DONT_WAIT, ROOM_FOR_FDS, TRUNCATED
from roving._messages import notice

PUT, SENT, HANDED_OVER, FORWARDED, GOT, DONE, WAITING, FILES, READING = range(9)
"""An item that is put is then sent, or is handed over to the maker, who forwards it.

WAITING counts a process's threads that wait for room. FILES is the memory files that it has
sent, less those that it has taken. READING counts its threads that may take from the socket.
"""

_ROWS, MAY_LEND, HAS_FRONT, HAS_LENT, ROOM_LENT = range(5)
"""The header, which only the maker writes to.

MAY_LEND says that a process on another host has held the queue. HAS_FRONT says that the first items
are with the maker, and not in the socket. HAS_LENT says that it has ever made a loan, so that only
it can vouch for the counts. ROOM_LENT counts the places that writers have on loan.
"""

_COLUMNS = 16  # whole cache lines
_MOST_ROWS = 1 << 16
SIZE = (_MOST_ROWS + 1) * _COLUMNS * 8  # The pages that are never touched cost nothing.

fence = threading.Lock()
"""Leaving this lock publishes a write to the counts before any later read of them."""


class QueueCounters:
    """A queue's counts, in shared memory.

    Each process has a row that only it writes to, or that the queue's maker writes to for it. So no
    lock is needed, and there is none for a process to die or be stopped with.
    """

    def __init__(self, shared: mmap.mmap) -> None:
        self._cells = memoryview(shared).cast("q")
        self.header = self.row(0)

    def add_row(self) -> int:
        self._cells[_ROWS] += 1
        return self._cells[_ROWS]

    def row(self, index: int) -> memoryview:
        return self._cells[index * _COLUMNS : (index + 1) * _COLUMNS]

    def total(self, column: int) -> int:
        return sum(self._cells[_COLUMNS + column : (self._cells[_ROWS] + 1) * _COLUMNS : _COLUMNS])

    # What leaves is read before what enters, so a race can only make these too high.

    def size(self) -> int:
        cells = self._cells
        end = (cells[_ROWS] + 1) * _COLUMNS
        got = sum(cells[_COLUMNS + GOT : end : _COLUMNS])
        return sum(cells[_COLUMNS + PUT : end : _COLUMNS]) - got

    def unfinished(self) -> int:
        return -self.total(DONE) + self.total(PUT)

    def on_their_way(self) -> int:
        """Items that have been put, but are not yet where a reader can take them."""
        return -self.total(SENT) - self.total(FORWARDED) + self.total(PUT)

    def reserve(self, row: memoryview, limit: int) -> bool:
        """Count one more item, unless that would make more than `limit`."""
        while True:
            with fence:
                row[PUT] += 1
            if self._cells[ROOM_LENT] + self.size() <= limit:
                return True
            row[PUT] -= 1
            if self.room(limit) <= 0:  # Otherwise two claims met, and both were withdrawn.
                return False

    def room(self, limit: int) -> int:
        return limit - self._cells[ROOM_LENT] - self.size()


BUFFER_BYTES = 1 << 20
LARGEST_DATAGRAM = 32 << 10
_PUTS_BETWEEN_FLUSHES = 16
_PATIENCE_SECONDS = 0.1


def take(outlet: socket.socket, flags: int, row: memoryview, taken: list[Parts]) -> None:
    """Add the next item to `taken`, and count it in `row`. Ctrl-C leaves both done, or neither."""
    arguments = LARGEST_DATAGRAM, ROOM_FOR_FDS, flags | CLOSE_ON_EXEC
    (datagram,) = starmap(outlet.recvmsg, (arguments,))
    row[GOT] += 1
    data, ancillary, outcome, _ = datagram
    if not ancillary and not outcome & TRUNCATED:
        taken += ([data],)
        return
    fds: list[int] = []
    try:
        _open(datagram, fds, row, taken)
    except BaseException:
        try:
            _open(datagram, fds, row, taken)
        finally:
            sockets.close_all(fds)
        raise


def _open(datagram: sockets.Received, fds: list[int], row: memoryview, taken: list[Parts]) -> None:
    """Add the item in a datagram's files to `taken`. A second call finishes that."""
    layout, _, outcome, _ = datagram
    if not taken:
        if not fds:
            fds += sockets.fds_of(datagram)
            row[FILES] -= len(fds)
        if outcome & TRUNCATED:
            raise sockets.out_of_descriptors()
        taken.append(frames.read_files(layout, fds))
    sockets.close_all(fds)


def _fits_in_datagram(parts: Parts) -> bool:
    return len(parts) == 1 and type(only := parts[0]) is bytes and len(only) <= LARGEST_DATAGRAM


def notify_writers(outlet: socket.socket) -> None:
    """Tell a writer that waits that there is room. The socket's other direction is free for it."""
    with contextlib.suppress(OSError):  # Notifications are waiting already.
        outlet.send(b"!", DONT_WAIT)


class Sender:
    """Sends items in order without ever waiting. What does not fit yet is left to the I/O thread.

    Each item is counted, as it goes, in `column` of the row that came with it.
    """

    def __init__(
        self, inlet: socket.socket, outlet: socket.socket, counters: QueueCounters, column: int
    ) -> None:
        self._inlet, self._outlet, self._counters, self._column = inlet, outlet, counters, column
        self.backlog: deque[tuple[Parts, memoryview]] = deque()
        self.lock = threading.RLock()
        self._stored: tuple[Parts, MemoryFiles] | None = None
        """An item that found no room, and its files, so as not to copy it again."""
        self._waiting = False
        self._watch: select.epoll | None = None
        self.before_backlog: Callable[[], object] = lambda: None
        """Called before each item is added to the backlog."""
        self.on_drained: Callable[[], object] | None = None
        """Called once, when the backlog is next empty."""

    def send(self, parts: Parts, row: memoryview) -> None:
        """Send an item, or add it to the backlog. The caller holds the lock.

        If this raises, the item is either sent and counted, or in the backlog, or neither.
        """
        backlog = self.backlog
        try:
            # The I/O thread seldom gets the GIL from a busy writer, so that lends a hand.
            if backlog and not len(backlog) % _PUTS_BETWEEN_FLUSHES:
                self._flush()
            if not backlog and self._try(parts, row):
                return
        except OSError as error:
            if not sockets.is_over_limit(error) and self._column == SENT:
                raise  # The maker has no one to raise it to, and so tries again.
        if not backlog:
            self._close_files()  # Their item views the caller's own buffers.
        parts = frames.snapshot(parts)
        self.before_backlog()
        if not self._waiting:
            loop.call(self._flush_and_wait)
            self._waiting = True
        backlog.append((parts, row))

    def take_backlog(self) -> list[Parts]:
        with self.lock:
            items = [parts for parts, _ in self.backlog]
            self.backlog.clear()
            self._close_files()
            if self._waiting:
                loop.call(self._flush_and_wait)  # It finds nothing to wait for any more.
            return items

    def stop_waiting(self) -> None:
        """On the I/O thread: stop watching for room."""
        if self._inlet.fileno() >= 0:
            loop.get().remove_writer(self._inlet)
        if watch := self._watch:
            self._watch = None
            loop.get().remove_reader(watch)
            watch.close()

    def _flush(self) -> bool:
        while self.backlog and self._try(*self.backlog[0]):
            pass
        return not self.backlog

    def _flush_and_wait(self, failures: int = 0) -> None:
        events = loop.get()
        self.stop_waiting()
        if self._inlet.fileno() < 0:
            return
        if not self.lock.acquire(blocking=False):
            events.call_later(sockets.RETRY_SECONDS, self._flush_and_wait)
            return
        before = len(self.backlog)
        try:
            self._waiting = not self._flush()
            if self._waiting:
                self._wait(has_moved=len(self.backlog) < before)
            elif on_drained := self.on_drained:
                self.on_drained = None
                on_drained()
        except OSError as error:  # Descriptors have run out, for now.
            failures = 0 if len(self.backlog) < before else failures + 1
            if failures == sockets.MOST_RETRIES:
                why = sockets.TOO_MANY_IN_FLIGHT if sockets.is_over_limit(error) else error
                notice(f"Items are waiting to enter their queue. {why}")
            events.call_later(sockets.RETRY_SECONDS, self._flush_and_wait, failures)
        finally:
            self.lock.release()

    def _wait(self, has_moved: bool) -> None:
        """Have the backlog flushed again once its first item may go."""
        events = loop.get()
        parts, row = self.backlog[0]
        if not _fits_in_datagram(parts) and not self._has_room_for(parts, row):
            self._watch = sockets.watch_reads(self._inlet)
            events.add_reader(self._watch, self._flush_and_wait)
            if self._has_room_for(parts, row):  # A reader came before the watch began.
                events.call_soon(self._flush_and_wait)
        elif has_moved or not sockets.is_writable(self._inlet):
            events.add_writer(self._inlet, self._flush_and_wait)
        else:  # Something other than a full buffer is in the way.
            events.call_later(sockets.RETRY_SECONDS, self._flush_and_wait)

    def _try(self, parts: Parts, row: memoryview) -> bool:
        """Send an item if there is room. If there is a backlog, it must be the first of that."""
        if self._column == SENT and row[HANDED_OVER] != row[FORWARDED]:
            return False  # What was handed over goes first.
        files = None
        sending: starmap[int]
        if _fits_in_datagram(parts):
            sending = starmap(self._inlet.send, ((parts[0], DONT_WAIT),))
        elif self._has_room_for(parts, row):
            files = self._store(parts)
            arguments = [files.layout], sockets.rights(files.fds), DONT_WAIT
            sending = starmap(self._inlet.sendmsg, (arguments,))
        else:
            return False
        try:
            (_,) = sending
        except OSError as error:
            if sockets.is_congested(error):
                return False
            raise
        row[self._column] += 1
        if self.backlog:
            del self.backlog[0]
        if files:
            row[FILES] += len(files.fds)
            self._close_files()
        return True

    def _store(self, parts: Parts) -> MemoryFiles:
        if not self._stored or self._stored[0] is not parts:
            self._close_files()
            self._stored = parts, MemoryFiles.of(frames.group(parts))
        return self._stored[1]

    def _close_files(self) -> None:
        stored, self._stored = self._stored, None
        if stored:
            stored[1].close()

    def _has_room_for(self, parts: Parts, row: memoryview) -> bool:
        """Whether the item's files are within the queue's share of descriptors in flight."""
        if not sockets.LIMITS_FDS_IN_FLIGHT:
            return True
        in_flight = self._counters.total(FILES)
        if in_flight and not sockets.is_readable(self._outlet):
            row[FILES] -= in_flight  # A process was killed or interrupted before it counted.
            return True
        return in_flight + len(frames.group(parts)) <= sockets.share_in_flight()


class DirectAccess:
    """This process's own access to a queue on its host."""

    def __init__(self, shared: mmap.mmap, index: int, fds: list[int], limit: int) -> None:
        self.counters = QueueCounters(shared)
        self.header, self.row = self.counters.header, self.counters.row(index)
        self._limit, self._is_watched = limit, False
        self.inlet, self.outlet = map(sockets.adopt, fds)
        for sock in (self.inlet, self.outlet):
            weakref.finalize(self, sock.close).atexit = False
        self.sender = Sender(self.inlet, self.outlet, self.counters, SENT)

    def put(self, parts: Parts) -> bool:
        """Count an item and send it, if there is room. Ctrl-C leaves both done, or neither."""
        row, sender = self.row, self.sender
        with sender.lock:
            try:
                if not self._limit:
                    row[PUT] += 1
                elif not self.counters.reserve(row, self._limit):
                    return False
                sender.send(parts, row)
            except BaseException:
                row[PUT] = row[SENT] + row[HANDED_OVER] + len(sender.backlog)
                raise
        return True

    def put_within(self, parts: Parts, timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.row[WAITING] += 1
        try:
            while self.counters.room(self._limit) <= 0 or not self.put(parts):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                sockets.is_readable(self.inlet, min(left, _PATIENCE_SECONDS))
                with contextlib.suppress(BlockingIOError):  # Another writer was notified.
                    self.inlet.recv(1, DONT_WAIT)
        finally:
            self.row[WAITING] -= 1
        return True

    def put_back(self, parts: Parts) -> None:
        """Send an item that was taken back into the queue. It is still counted as put."""
        with self.sender.lock:
            self.row[SENT] -= 1
            self.row[GOT] -= 1
            self.sender.send(parts, self.row)

    def take_within(self, taken: list[Parts], timeout: float | None) -> bool:
        if timeout is None:
            take(self.outlet, 0, self.row, taken)
            return True
        deadline = time.monotonic() + timeout
        while True:
            try:
                take(self.outlet, DONT_WAIT, self.row, taken)
            except BlockingIOError:
                left = deadline - time.monotonic()
            else:
                return True
            if left <= 0 and self.counters.on_their_way() > 0:
                left += _PATIENCE_SECONDS  # A queue that has items is not empty.
            if left <= 0:
                return False
            sockets.is_readable(self.outlet, left)

    def watch(self) -> socket.socket:
        """Return a socket that is readable if there are items. From now on none is lent."""
        if not self._is_watched:
            with fence:
                self._is_watched = True
                self.row[READING] += 1
        return _always_readable() if self.header[HAS_FRONT] else self.outlet


@functools.cache
def _always_readable() -> socket.socket:
    sock, other = sockets.pair()
    other.close()
    weakref.finalize(sock, sock.close)
    return sock
