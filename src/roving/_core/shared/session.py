"""A session: the stream on which a process tells a maker things, and waits for no answer.

Its end tells the maker that the process has gone, after all that the process had posted. A message
is plain data behind its length. A *position* is a count of the stream's bytes, and each call brings
its caller's, so that the maker can deal with earlier messages first.
"""

import contextlib
import marshal
import socket
import struct
import threading
from collections.abc import Iterator
from itertools import starmap
from select import POLLOUT
from typing import Any

from roving._core import loop
from roving._core.wire import sockets

_LENGTH = struct.Struct("<I")
_READ_BYTES = 256 << 10


class Writer:
    """A holder's end. Each message goes whole, whatever threads, finalizers and Ctrl-C do."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.position = 0
        self._sock = sock
        self._unsent = bytearray()
        self._lock = threading.RLock()  # It is never held during a wait.
        self._is_sending = False
        self.was_warned = False
        """Whether `poll` has found that the maker could not carry out a post."""

    def send(self, message: tuple[Any, ...]) -> None:
        body = marshal.dumps(message)
        data = _LENGTH.pack(len(body)) + body
        size = len(data)
        with self._lock:
            self._unsent += data
            self.position += size
        self.flush()

    def flush(self) -> None:
        """Send what is left. Raises `ConnectionError` if the maker has gone."""
        while self._unsent:
            sending = starmap(self._sock.send, ((self._unsent,),))
            with self._lock:
                if self._is_sending:  # This is a finalizer, which ran in the middle of a send.
                    return
                self._is_sending = True
                try:
                    (sent,) = sending  # Ctrl-C cannot come between this line and the next.
                    del self._unsent[:sent]
                    continue
                except BlockingIOError:
                    pass
                except ConnectionError:
                    self._unsent.clear()
                    raise
                finally:
                    self._is_sending = False
            if loop.is_current():  # It may be the thread that has to make room.
                loop.get().call_later(sockets.RETRY_SECONDS, self._flush_quietly)
                return
            sockets.events(self._sock, POLLOUT, None)

    def poll(self) -> bool:
        """Take in the maker's warnings, and return whether it has gone."""
        try:
            while self._sock.recv(256):
                self.was_warned = True
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        return True

    def _flush_quietly(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()


class Reader:
    """The maker's end, on its I/O thread."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.position = 0
        self._buffer = bytearray()

    def read(self) -> Iterator[Any]:
        """Yield the messages that one read completes. Raises `BlockingIOError` or `EOFError`."""
        try:
            data = self.sock.recv(_READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._buffer += data
        return self._messages()

    def warn(self) -> None:
        with contextlib.suppress(OSError):  # It has gone, or has warnings waiting.
            self.sock.send(b"!")

    def _messages(self) -> Iterator[Any]:
        buffer = self._buffer
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = marshal.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            self.position += end
            yield message
