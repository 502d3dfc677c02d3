"""How a queue's items travel, and how they are counted.

On the maker's host, items are datagrams in a socket that all users share. A datagram is written and
read whole, so no lock is needed, and a process that is killed leaves no half item behind. A large
item is in memory files, which its datagram carries. The maker's `QueueState` does the same for
processes on other hosts, and for those that have ended.

Ctrl-C must not come between a system call and its count. CPython raises `KeyboardInterrupt` only as
a function starts, a loop goes round, or a call to C returns, which is before its result is stored.
So the system call is made by unpacking a `starmap`, and nothing is called until it is counted.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from itertools import starmap
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any

from roving._core import loop
from roving._core.shared.primitives import SharedBytes
from roving._core.shared.server import WAIT, Holder, Invocation, OperationError
from roving._core.wire import frames, sockets
from roving._core.wire.frames import MemoryFiles, Parts
from roving._core.wire.sockets import CLOSE_ON_EXEC, DONT_WAIT, ROOM_FOR_FDS, TRUNCATED
from roving._messages import notice

if TYPE_CHECKING:
    import asyncio

PUT, SENT, HANDED_OVER, FORWARDED, GOT, DONE, WAITING, FILES = range(8)
"""An item that is put is then sent, or is handed over to the maker, who forwards it.

WAITING counts a process's threads that wait for room. FILES is the memory files that it has
sent, less those that it has taken.
"""

_COLUMNS = 8  # a cache line
_MOST_ROWS = 1 << 16
SIZE = (_MOST_ROWS + 1) * _COLUMNS * 8  # The pages that are never touched cost nothing.

_fence = threading.Lock()


class QueueCounters:
    """A queue's counts, in shared memory.

    Each process has a row that only it writes to, or that the queue's maker writes to for it. So no
    lock is needed, and there is none for a process to die or be stopped with.
    """

    def __init__(self, shared: mmap.mmap) -> None:
        self._cells = memoryview(shared).cast("q")

    def add_row(self) -> int:
        self._cells[0] += 1
        return self._cells[0]

    def row(self, index: int) -> memoryview:
        return self._cells[index * _COLUMNS : (index + 1) * _COLUMNS]

    def total(self, column: int) -> int:
        return sum(self._cells[_COLUMNS + column : (self._cells[0] + 1) * _COLUMNS : _COLUMNS])

    # What leaves is read before what enters, so a race can only make these too high.

    def size(self) -> int:
        cells = self._cells
        end = (cells[0] + 1) * _COLUMNS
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
            with _fence:  # Leaving it publishes the claim before the others' are read.
                row[PUT] += 1
            if self.size() <= limit:
                return True
            row[PUT] -= 1
            if self.size() >= limit:  # Otherwise two claims met, and both were withdrawn.
                return False


BUFFER_BYTES = 1 << 20
LARGEST_DATAGRAM = 32 << 10
_PUTS_BETWEEN_FLUSHES = 16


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


def wait_for_room(inlet: socket.socket, timeout: float) -> bool:
    has_room = sockets.is_readable(inlet, timeout)
    with contextlib.suppress(BlockingIOError):  # Another writer answered it.
        inlet.recv(1, DONT_WAIT)
    return has_room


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
        self.on_drained: Callable[[], object] | None = None
        """Called once, when the backlog is next empty."""

    def send(
        self, parts: Parts, row: memoryview, before_backlog: Callable[[], object] | None = None
    ) -> None:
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
        if before_backlog:
            before_backlog()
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


# Processes on this host change the counts without telling the maker.
_POLL_SECONDS = 0.005
_SECONDS_BETWEEN_AUDITS = 0.25


class QueueState(SharedBytes):
    """The maker's part in a queue: it acts for processes on other hosts, and for ended ones."""

    def __init__(self) -> None:
        super().__init__(SIZE)
        self._counters = QueueCounters(self._bytes)
        self._inlet, self._outlet = sockets.datagram_pair(BUFFER_BYTES)
        self._sender = Sender(self._inlet, self._outlet, self._counters, FORWARDED)
        self._rows: dict[Holder, int] = {}
        self._unfinished_before: dict[Holder, int] = {}
        self._free_rows: list[int] = []
        self._owed: dict[str, int] = {}
        """By process: items that it took, and had not marked as done when it ended."""
        self._timer: asyncio.TimerHandle | None = None

    def add_holder(self, call: Invocation) -> int:
        if call.holder not in self._rows:
            settled = (index for index in self._free_rows if self._is_settled(index))
            if index := next(settled, 0):
                self._free_rows.remove(index)
            self._rows[call.holder] = index or self._counters.add_row()
            self._unfinished_before[call.holder] = self._unfinished_by(call.holder)
        super().add_holder(call)
        if call.reply_fds:
            call.reply_fds += self._inlet.fileno(), self._outlet.fileno()
        return self._rows[call.holder]

    def remove_holder(self, holder: Holder) -> None:
        row = self._row(holder)
        row[WAITING] = 0
        if lost := row[PUT] - row[SENT] - row[HANDED_OVER]:
            row[PUT] -= lost
            if lost > 1:  # One may just be the `put` that it was killed in.
                notice(f"{holder.title} was killed with {lost} items not yet in their queue.")
        owed = self._unfinished_by(holder) - self._unfinished_before.pop(holder)
        if holder.gone and owed > 0:
            self._owed[holder.title] = owed
        index = self._rows.pop(holder)
        if holder.gone and not holder.exited_cleanly:
            self._audit(index, holder.title, None)
        else:
            self._free_rows.append(index)

    def close(self) -> None:
        super().close()
        self._sender.take_backlog()
        self._sender.stop_waiting()
        loop.get().remove_reader(self._outlet)
        self._inlet.close()
        self._outlet.close()

    def do_put(self, call: Invocation, limit: int) -> Any:
        row = self._row(call.holder)
        if not limit:
            row[PUT] += 1
        elif not self._counters.reserve(row, limit):
            return self._poll_soon()
        self.do_hand_over(call, [len(call.parts)])
        return True

    def do_hand_over(self, call: Invocation, lengths: list[int]) -> None:
        """Take on items that have been counted as put."""
        self._row(call.holder)[HANDED_OVER] += len(lengths)
        parts = iter(call.parts)
        for length in lengths:
            self._sender.send(_own(list(itertools.islice(parts, length))), self._row(call.holder))

    def do_get(self, call: Invocation, limit: int) -> Any:
        row = self._row(call.holder)
        taken: list[Parts] = []
        try:
            take(self._outlet, sockets.DONT_WAIT, row, taken)
        except BlockingIOError:
            loop.get().add_reader(self._outlet, self._on_item)
            return WAIT
        except OSError as error:
            raise OperationError(
                "RovingError", f"The queue's maker lost an item: {error}"
            ) from None
        if limit and self._counters.total(WAITING):
            notify_writers(self._outlet)
        call.reply_parts, call.undo = taken[0], lambda: self._put_back(taken[0], row)
        return True

    def do_put_back(self, call: Invocation) -> None:
        """Take back the item of a `get` that was interrupted."""
        self._put_back(_own(call.parts), self._row(call.holder))

    def do_size(self, call: Invocation) -> int:
        return self._counters.size()

    def do_task_done(self, call: Invocation) -> None:
        if self._counters.unfinished() <= 0:
            raise OperationError("ValueError", "task_done() called too many times")
        self._row(call.holder)[DONE] += 1

    def do_join(self, call: Invocation) -> Any:
        unfinished = self._counters.unfinished()
        if unfinished <= 0:
            self._owed.clear()
            return True
        if unfinished <= sum(self._owed.values()):
            raise OperationError(
                "WorkerLost",
                f"{', '.join(self._owed)} ended without calling `task_done()`, which leaves "
                f"{unfinished} of the queue's items unfinished for good.",
            )
        return self._poll_soon()

    def _put_back(self, item: Parts, row: memoryview) -> None:
        if self._outlet.fileno() >= 0:
            row[GOT] -= 1
            row[FORWARDED] -= 1
            self._sender.send(item, row)

    def _audit(self, index: int, title: str, missing_before: tuple[int, int] | None) -> None:
        """Write off an item that a killed reader took but did not count: it would stay for ever.

        That shows only once the socket is empty; and twice running, since a live reader may be
        between the same two steps.
        """
        if self._outlet.fileno() < 0:
            return
        missing = None
        if not self._counters.on_their_way():
            counts = self._counters.size(), self._counters.total(PUT)
            missing = None if sockets.is_readable(self._outlet) else counts
        if missing and missing[0] > 0 and missing == missing_before:
            self._counters.row(index)[GOT] += 1
            self._owed[title] = self._owed.get(title, 0) + 1
        elif not missing or missing[0] > 0:
            loop.get().call_later(_SECONDS_BETWEEN_AUDITS, self._audit, index, title, missing)
            return
        self._free_rows.append(index)

    def _row(self, holder: Holder) -> memoryview:
        return self._counters.row(self._rows[holder])

    def _unfinished_by(self, holder: Holder) -> int:
        return self._row(holder)[GOT] - self._row(holder)[DONE]

    def _is_settled(self, index: int) -> bool:
        return self._counters.row(index)[HANDED_OVER] == self._counters.row(index)[FORWARDED]

    def _on_item(self) -> None:
        loop.get().remove_reader(self._outlet)
        self.retry()

    def _poll_soon(self) -> Any:
        if self._timer is None:
            self._timer = loop.get().call_later(_POLL_SECONDS, self._poll)
        return WAIT

    def _poll(self) -> None:
        self._timer = None
        self.retry()


def _own(parts: Parts) -> Parts:
    """Copy a small item to bytes, so that it goes in a datagram and does not pin its frame."""
    if len(parts) == 1 and len(view := PickleBuffer(parts[0]).raw()) <= LARGEST_DATAGRAM:
        return [bytes(view)]
    return parts
