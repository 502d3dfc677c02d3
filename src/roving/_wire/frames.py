"""Messages on a stream socket.

A message is a list of parts: a pickle and its out-of-band buffers, say. A frame is a header and a
body. With one part the body is that part; with more it is a table of lengths and the parts, each
aligned so that NumPy can use it in place. On one host a large body is in a memory file, whose
descriptor rides on the header.

A reader never reads past the end of its frame, since several processes may share one socket. So
that a small message still takes one system call, a header has a fixed size with room for it.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Sequence
from pickle import PickleBuffer

from roving._wire import memory, sockets
from roving._wire.memory import Piece

Parts = Sequence[Piece | PickleBuffer]

_SMALL = 240
# The body's size, the number of parts, whether it is in a file, and the body itself if it is small.
HEADER = struct.Struct(f"<QI?3x{_SMALL}s")
LARGE = 128 << 10
_ALIGNMENT = 64
_PIECES_PER_SEND = 512  # under every system's IOV_MAX


class FrameError(OSError):
    """The bytes on a socket are not a frame."""


def size_of(parts: Parts) -> int:
    first = parts[0]
    if type(first) is bytes and len(parts) == 1:
        return len(first)
    return sum(memoryview(part).nbytes for part in parts)


def join(parts: Parts) -> tuple[list[Piece], int]:
    """The pieces of a body, without copying them, and its size."""
    views: list[Piece] = [p if type(p) is bytes else PickleBuffer(p).raw() for p in parts]
    if len(views) == 1:
        return views, len(views[0])
    table = struct.pack(f"<{len(views)}Q", *map(len, views))
    pieces: list[Piece] = [table]
    size = len(table)
    for view in views:
        padding = -size % _ALIGNMENT
        pieces += bytes(padding), view
        size += padding + len(view)
    return pieces, size


def split(body: Piece, count: int) -> list[Piece]:
    """The parts of a body, as views of it."""
    if count == 1:
        return [body]
    offset = 8 * count
    if offset > len(body):
        raise FrameError(f"A frame of {len(body)} bytes cannot hold {count} parts")
    view = memoryview(body)
    parts: list[Piece] = []
    for length in struct.unpack_from(f"<{count}Q", body):
        offset += -offset % _ALIGNMENT
        parts.append(view[offset : offset + length])
        offset += length
    if offset != len(body):
        raise FrameError(f"A frame of {len(body)} bytes has parts that need {offset}")
    return parts


def read_file(fd: int, size: int, count: int) -> list[Piece]:
    """The parts of a body that is in a file. Closes the descriptor."""
    try:
        return split(memory.view(fd, size), count)
    finally:
        os.close(fd)


def snapshot(parts: Parts) -> Parts:
    """`parts`, safe from later changes to the buffers that they view."""
    if len(parts) == 1:
        return parts
    pieces, size = join(parts[1:])
    copies = None
    if size >= LARGE and memory.RECYCLES:
        with contextlib.suppress(OSError):
            copies = read_file(memory.store(pieces, size), size, len(parts) - 1)
    copies = copies or split(bytearray().join(pieces), len(parts) - 1)
    return [parts[0], *map(PickleBuffer, copies)]


class Frame:
    """A message on its way out, which remembers how much of it has been sent."""

    __slots__ = ("_fds", "_pieces")

    def __init__(self, parts: Parts, same_host: bool) -> None:
        self._fds: list[int] = []
        pieces, size = join(parts)
        small = b""
        if size <= _SMALL:
            small, pieces = b"".join(pieces), []
        elif same_host and size >= LARGE and memory.RECYCLES:
            # With no descriptor, no /proc or a limit on file size, the socket still works.
            with contextlib.suppress(OSError):
                self._fds, pieces = [memory.store(pieces, size)], []
        header = HEADER.pack(size, len(parts), bool(self._fds), small)
        self._pieces: list[Piece] = [header, *filter(len, pieces)]

    @classmethod
    def of_file(cls, fd: int, size: int, count: int) -> "Frame":
        """A frame whose body is in a file already. It takes over the descriptor."""
        frame = cls([], False)
        frame._fds, frame._pieces = [fd], [HEADER.pack(size, count, True, b"")]
        return frame

    def __del__(self) -> None:
        for fd in self._fds:
            os.close(fd)

    def write(self, sock: socket.socket, flags: int = 0) -> None:
        """Send what is left. After `BlockingIOError`, call it again."""
        pieces = self._pieces
        while pieces:
            if self._fds:
                sent = sockets.send_with(sock, bytes(pieces[0]), self._fds, flags)
                os.close(self._fds.pop())
            elif len(pieces) == 1:
                sent = sock.send(pieces[0], flags)
            else:
                sent = sock.sendmsg(pieces[:_PIECES_PER_SEND], (), flags)
            while sent >= (size := len(pieces[0])):
                sent -= size
                del pieces[0]
                if not pieces:
                    return
            if sent:
                pieces[0] = memoryview(pieces[0])[sent:]


def send_if_small(sock: socket.socket, parts: Parts) -> bool:
    """The quick way, which returns False if the message needs a `Frame` after all."""
    if len(parts) != 1 or type(only := parts[0]) is not bytes or len(only) > _SMALL:
        return False
    try:
        sock.sendall(HEADER.pack(len(only), 1, False, only))  # A Unix socket takes it whole or not.
    except BlockingIOError:
        return False
    return True


def send(sock: socket.socket, parts: Parts, same_host: bool) -> None:
    """For a socket that blocks."""
    if not send_if_small(sock, parts):
        Frame(parts, same_host).write(sock)


class Reader:
    """Reads frames from one socket. After `BlockingIOError`, it goes on where it stopped."""

    __slots__ = ("_body", "_fds", "_filled", "_header", "sock")

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._header = b""
        self._fds: list[int] = []
        self._body: memoryview | None = None
        self._filled = 0

    def read(self, flags: int = 0) -> list[Piece]:
        """The next message. Raises `EOFError` once the other end is closed."""
        try:
            while len(self._header) < HEADER.size:
                data, fds = sockets.receive_with(self.sock, HEADER.size - len(self._header), flags)
                if not data:
                    raise self._end_of_file()
                self._header += data
                self._fds += fds
            size, count, in_file, small = HEADER.unpack(self._header)
            if in_file:
                self._header = b""
                if not self._fds:
                    raise FrameError("A frame arrived without its memory file")
                return read_file(self._fds.pop(), size, count)
            body = small[:size] if size <= _SMALL else self._read_body(size, count, flags)
        except ConnectionResetError:
            raise self._end_of_file() from None
        self._header = b""
        return [body] if count == 1 else split(body, count)

    def _read_body(self, size: int, count: int, flags: int) -> Piece:
        if self._body is None:
            start = self.sock.recv(size, flags) if count == 1 and size < LARGE else b""
            if len(start) == size:
                return start
            try:
                self._body = memoryview(bytearray(size))
            except (MemoryError, OverflowError):
                raise FrameError(f"A frame of {size:,} bytes does not fit in memory") from None
            self._filled = len(start)
            self._body[: len(start)] = start
        while self._filled < size:
            received = self.sock.recv_into(self._body[self._filled :], 0, flags)
            if not received:
                raise self._end_of_file()
            self._filled += received
        body, self._body = self._body, None
        return body

    def _end_of_file(self) -> EOFError:
        midway = " in the middle of a message" if self._header else ""
        return EOFError(f"The other end was closed{midway}")
