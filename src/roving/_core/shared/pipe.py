"""A pipe's end, used from another host.

The real socket stays where it is, and two streams reach it: one carries writes, the other reads.
Reads are on demand, and peeking does not take. A process may be handed both ends of a pipe, or
share one with others, and must never swallow a message that it does not itself receive.

Writes do not wait to be acknowledged. A thread collects its acknowledgements before it uses a lock
or returns, which keeps the order that a lock gives to several writers.
"""

from __future__ import annotations

import contextlib
import socket
import threading

from roving._core import flush, loop, routing
from roving._core.routing import Endpoint, here
from roving._core.wire import sockets
from roving._core.wire.frames import FrameReader, Piece
from roving._errors import RovingError

# What a new stream is for.
_SOCKET, _WRITES, _READS = b"s", b"w", b"r"
# Requests on the stream for reads, and the answers to a peek. After _EMPTY, _READY comes unasked.
_TAKE, _PEEK, _EMPTY, _READY = b"t", b"l", b"0", b"1"
# The answer to each write. A writer goes on without them for what may be a long round trip's worth.
_WRITTEN = b"!"
_MOST_UNANSWERED = 512


class PipeService:
    """Serves one end of a pipe: as the socket itself on this host, and as a bridge to others.

    It holds the end open until it is released and no bridge is left.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._sock = loop.private(sock.dup())
        self._holders = 1
        self.endpoint = here.serve(self._on_stream)

    def release(self) -> None:
        """On the I/O thread: let go of one hold, and close the end if that was the last."""
        self._holders -= 1
        if not self._holders:
            here.withdraw(self.endpoint)
            self._sock.close()

    def _on_stream(self, stream: socket.socket, origin: str) -> None:
        self._holders += 1
        loop.spawn(self._serve(stream))

    async def _serve(self, stream: socket.socket) -> None:
        with stream, contextlib.suppress(EOFError, OSError):
            purpose = await routing.read_byte(stream)
            if purpose == _SOCKET:
                await routing.lend_descriptors(stream, [self._sock.fileno()])
            else:
                await routing.send_descriptors(stream, [])
                # A copy of its own, since the loop allows one waiter for each descriptor.
                with loop.private(self._sock.dup()) as sock:
                    await (_serve_writes if purpose == _WRITES else _serve_reads)(sock, stream)
        self.release()


async def _serve_writes(sock: socket.socket, stream: socket.socket) -> None:
    reader = FrameReader(stream)
    while True:
        await routing.write_to_shared(sock, await routing.read(reader))
        with contextlib.suppress(OSError):  # A writer that has gone may have more on its way.
            await routing.write_byte(stream, _WRITTEN)


async def _serve_reads(sock: socket.socket, stream: socket.socket) -> None:
    reader = FrameReader(sock)
    while True:
        request = await routing.read_byte(stream)
        ready = sockets.is_readable(sock)
        if request == _PEEK and not ready:
            stream.send(_EMPTY)
        # Anything on the stream now is its end, or a _TAKE that overtakes a _PEEK.
        if not ready and await routing.readable(stream, sock) is stream and request == _TAKE:
            return
        if request == _PEEK:
            stream.send(_READY)
        else:
            await routing.write(stream, await routing.read(reader))


class Bridge:
    """A pipe's end on another host: the far side of a `PipeService`'s two streams."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.writes = _open(endpoint, _WRITES)[0]
        self.reads = _open(endpoint, _READS)[0]
        self._reader = FrameReader(self.reads)
        self._answer_due = self._taking = False
        self._unanswered = 0
        self._settling = threading.Lock()
        flush.may_be_unsettled = True

    def wrote(self) -> None:
        self._unanswered += 1
        flush.unsettled.pipes.add(self.settle)
        if self._unanswered >= _MOST_UNANSWERED:
            self.settle(_MOST_UNANSWERED // 2)

    def settle(self, leaving: int = 0) -> None:
        """Wait until what has been written is in the pipe itself."""
        with self._settling, contextlib.suppress(OSError):
            while self._unanswered > leaving and (answers := self.writes.recv(_MOST_UNANSWERED)):
                self._unanswered -= len(answers)

    def peek(self) -> None:
        """Have `reads` be readable exactly when the pipe is."""
        if self._answer_due or self._taking:
            return
        try:
            self.reads.send(_PEEK)
            self._answer_due = True
            if self.reads.recv(1, socket.MSG_PEEK) == _EMPTY:
                self.reads.recv(1)
        except ConnectionError:
            pass  # At its end, it is readable.

    def read(self) -> list[Piece]:
        """Take the next message. A read that was interrupted goes on where it stopped."""
        try:
            if not self._taking:
                self.reads.send(_TAKE)
                self._taking = True
            while self._answer_due:
                self._answer_due = self.reads.recv(1) == _EMPTY
        except ConnectionError:
            pass  # The reader will find the end.
        parts = self._reader.read()
        self._taking = False
        return parts

    def close(self) -> None:
        self.reads.close()


def reach(endpoint: Endpoint) -> tuple[socket.socket, Bridge | None]:
    """A socket to write to, and the bridge to read from if that is not the pipe's own socket."""
    if not here.shares_host_with(endpoint.address):
        bridge = Bridge(endpoint)
        return bridge.writes, bridge
    stream, fds = _open(endpoint, _SOCKET)
    stream.close()
    return sockets.adopt(fds[0]), None


def _open(endpoint: Endpoint, purpose: bytes) -> tuple[socket.socket, list[int]]:
    stream = endpoint.connect()
    with contextlib.suppress(ConnectionError):
        stream.send(purpose)
        answer, fds = sockets.receive_with(stream, 1)
        if answer:
            return stream, fds
    stream.close()
    raise RovingError(
        "A pipe's end cannot be received: the process that sent it has ended, or was not started "
        "by Roving. Make the pipe in a process that outlives its users, such as the driver."
    )
