"""A queue's items on the host of its maker: datagrams in a socket that all its users share.

A datagram is written and read whole, so no lock is needed, and a process that is killed leaves no
half item behind. A large item is a memory file, which its datagram carries.
"""

import contextlib
import os
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable

from roving._driver import loop
from roving._hosted.ledger import FORWARDED, HANDED_OVER, SENT
from roving._wire import frames, memory, sockets
from roving._wire.frames import Parts
from roving._wire.sockets import DONT_WAIT

BUFFER_BYTES = 1 << 20
LARGEST_DATAGRAM = 32 << 10
_IN_FILE = struct.Struct("<QI")  # size, parts
_RETRY_SECONDS = 0.005
_PUTS_BETWEEN_FLUSHES = 16


def take(outlet: socket.socket, flags: int) -> Parts:
    data, fds = sockets.receive_with(outlet, LARGEST_DATAGRAM, flags)
    return frames.read_file(fds[0], *_IN_FILE.unpack(data)) if fds else [data]


def ring(outlet: socket.socket) -> None:
    """Tell a writer that waits that there is room. The socket's other direction is free for it."""
    with contextlib.suppress(OSError):  # It is ringing already.
        outlet.send(b"!", DONT_WAIT)


def wait_for_bell(inlet: socket.socket, timeout: float) -> bool:
    rung = sockets.is_readable(inlet, timeout)
    with contextlib.suppress(BlockingIOError):  # Another writer answered it.
        inlet.recv(1, DONT_WAIT)
    return rung


class Sender:
    """Sends items in order without ever waiting. What does not fit yet is left to the I/O thread.

    Each item is counted, as it goes, in `column` of the row that came with it.
    """

    def __init__(self, inlet: socket.socket, column: int) -> None:
        self.inlet, self._column = inlet, column
        self.backlog: deque[tuple[Parts, memoryview]] = deque()
        self.lock = threading.RLock()
        self._file: tuple[bytes, int] | None = None
        self._waiting = False
        self.on_drained: Callable[[], object] | None = None
        """Called once, when the backlog is next empty."""

    def send(self, parts: Parts, row: memoryview) -> bool:
        """Returns whether it has gone."""
        with self.lock:
            backlog = self.backlog
            # The I/O thread seldom gets the GIL from a busy writer, so that lends a hand.
            if backlog and not len(backlog) % _PUTS_BETWEEN_FLUSHES:
                self._flush()
            if not backlog and self._try(parts, row):
                return True
            backlog.append((frames.snapshot(parts), row))
            if not self._waiting:
                self._waiting = True
                loop.call(self._flush_and_wait)
            return False

    def take_backlog(self) -> list[Parts]:
        with self.lock:
            items = [parts for parts, _ in self.backlog]
            self.backlog.clear()
            self._close_file()
            return items

    def _flush(self) -> bool:
        while self.backlog and self._try(*self.backlog[0]):
            self.backlog.popleft()
        return not self.backlog

    def _flush_and_wait(self) -> None:
        events = loop.get()
        if self.inlet.fileno() < 0:
            return
        events.remove_writer(self.inlet)
        if not self.lock.acquire(blocking=False):
            events.call_later(_RETRY_SECONDS, self._flush_and_wait)
            return
        try:
            before = len(self.backlog)
            self._waiting = not self._flush()
            if not self._waiting and (on_drained := self.on_drained):
                self.on_drained = None
                on_drained()
            if self._waiting and (
                len(self.backlog) < before or not sockets.is_writable(self.inlet)
            ):
                events.add_writer(self.inlet, self._flush_and_wait)
            elif self._waiting:  # Something other than a full buffer is in the way.
                events.call_later(_RETRY_SECONDS, self._flush_and_wait)
        finally:
            self.lock.release()

    def _try(self, parts: Parts, row: memoryview) -> bool:
        if self._column == SENT and row[HANDED_OVER] != row[FORWARDED]:
            return False  # What was handed over goes first.
        try:
            only = parts[0]
            if len(parts) == 1 and type(only) is bytes and len(only) <= LARGEST_DATAGRAM:
                self.inlet.send(only, DONT_WAIT)
            else:
                self._send_in_file(parts)
        except BaseException as error:
            if isinstance(error, OSError) and sockets.is_congested(error):
                return False
            self._close_file()
            raise
        row[self._column] += 1
        return True

    def _send_in_file(self, parts: Parts) -> None:
        if self._file is None:  # It is kept if there is no room, so as not to copy it again.
            pieces, size = frames.join(parts)
            self._file = _IN_FILE.pack(size, len(parts)), memory.store(pieces, size)
        sockets.send_with(self.inlet, self._file[0], [self._file[1]], DONT_WAIT)
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            os.close(file[1])
