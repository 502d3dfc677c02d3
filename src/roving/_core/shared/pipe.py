"""A pipe's end, used from another host.

The real socket stays where it is, and two streams reach it: one carries writes, the other reads.
Reads are on demand, and looking does not take. A process may be handed both ends of a pipe, or
share one with others, and must never swallow a message that it does not itself receive.

Which workers were given a pipe's end or a queue, so that a wait can say what became of them.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import weakref
from typing import TYPE_CHECKING

from roving._core import flush, loop, routing
from roving._core.in_flight import InFlightReference
from roving._core.routing import Endpoint, here
from roving._core.wire import sockets
from roving._core.wire.frames import Piece, Reader
from roving._errors import RovingError, WorkerLost

if TYPE_CHECKING:
    from roving._core.worker_handle import Worker

# What a new stream is for.
_SOCKET, _WRITES, _READS = b"s", b"w", b"r"
# Requests on the stream for reads, and the answers to a look. After _EMPTY, _READY comes unasked.
_TAKE, _LOOK, _EMPTY, _READY = b"t", b"l", b"0", b"1"
# The answer to each write. Writers collect these long before a socket's buffer is full of them.
_WRITTEN = b"!"
_MOST_UNANSWERED = 64


class Outlet:
    """Serves one end of a pipe: as the socket itself on this host, and as a bridge to others.

    It holds the end open until it is released and no bridge is left.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._sock = loop.private(sock.dup())
        self._holders = 1
        self.endpoint = here.serve(self._on_stream)

    def release(self) -> None:
        """On the I/O thread."""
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
            await routing.send_descriptors(
                stream, [self._sock.fileno()] if purpose == _SOCKET else []
            )
            if purpose != _SOCKET:
                # A copy of its own, since the loop allows one waiter for each descriptor.
                with loop.private(self._sock.dup()) as sock:
                    await (_serve_writes if purpose == _WRITES else _serve_reads)(sock, stream)
        self.release()


async def _serve_writes(sock: socket.socket, stream: socket.socket) -> None:
    reader = Reader(stream)
    while True:
        await routing.write(sock, await routing.read(reader), same_host=True)
        with contextlib.suppress(OSError):  # A writer that has gone may have more on its way.
            stream.send(_WRITTEN, sockets.DONT_WAIT)


async def _serve_reads(sock: socket.socket, stream: socket.socket) -> None:
    reader = Reader(sock)
    while True:
        request = await routing.read_byte(stream)
        ready = sockets.is_readable(sock)
        if request == _LOOK and not ready:
            stream.send(_EMPTY)
        # Anything on the stream now is its end, or a _TAKE that overtakes a _LOOK.
        if not ready and await routing.readable(stream, sock) is stream and request == _TAKE:
            return
        if request == _LOOK:
            stream.send(_READY)
        else:
            await routing.write(stream, await routing.read(reader))


class Bridge:
    """The far side of an outlet's two streams."""

    def __init__(self, outlet: Endpoint) -> None:
        self.outlet = outlet
        self.writes = _open(outlet, _WRITES)[0]
        self.reads = _open(outlet, _READS)[0]
        self._reader = Reader(self.reads)
        self._answer_due = self._taking = False
        self._unanswered = 0
        self._settling = threading.Lock()
        flush.has_bridges = True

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

    def look(self) -> None:
        """Have `reads` be readable exactly when the pipe is."""
        if self._answer_due or self._taking:
            return
        try:
            self.reads.send(_LOOK)
            self._answer_due = True
            if self.reads.recv(1, socket.MSG_PEEK) == _EMPTY:
                self.reads.recv(1)
        except ConnectionError:
            pass  # At its end, it is readable.

    def read(self) -> list[Piece]:
        """A read that was interrupted goes on where it stopped."""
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


def reach(outlet: Endpoint) -> tuple[socket.socket, Bridge | None]:
    """A socket to write to, and the bridge to read from if that is not the pipe's own socket."""
    if not here.shares_host_with(outlet.address):
        bridge = Bridge(outlet)
        return bridge.writes, bridge
    stream, fds = _open(outlet, _SOCKET)
    stream.close()
    return sockets.adopt(fds[0]), None


def _open(outlet: Endpoint, purpose: bytes) -> tuple[socket.socket, list[int]]:
    stream = outlet.connect()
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


PATIENCE_SECONDS = 0.25
# A process's sockets close a moment before its parent learns how it ended.
_SECONDS_FOR_CAUSE = 0.5


class Borrowers:
    def __init__(self, waiter: socket.socket | None = None) -> None:
        """Waits on `waiter` will wake now and then, once there is a borrower to check on."""
        self._waiter = weakref.ref(waiter) if waiter else lambda: None
        self._loans: list[InFlightReference] = []
        self._untraceable = False

    def add(self, loan: InFlightReference) -> None:
        self._untraceable |= any(earlier.borrower is None for earlier in self._loans)
        alive = [old for old in self._loans if old.borrower and not old.borrower.ending]
        self._loans = [*self._failed()[:1], *alive, loan]
        if waiter := self._waiter():
            # A blocked call then raises `BlockingIOError`, which costs a quick one nothing.
            patience = struct.pack("@ll", 0, int(PATIENCE_SECONDS * 1e6))
            with contextlib.suppress(OSError):  # It is closed.
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    waiter.setsockopt(socket.SOL_SOCKET, option, patience)

    def may_be_lost(self) -> bool:
        """Whether this is the main thread, and every borrower is a `Process` that it started.

        Another thread may be waiting for the child that the main one will start next.
        """
        in_main_thread = threading.current_thread() is threading.main_thread()
        return bool(self._loans) and not self._untraceable and in_main_thread

    def have_all_died(self) -> bool:
        """Whether the borrowers have all ended, and at least one by failing."""
        ended = all(loan.borrower and loan.borrower.ending for loan in self._loans)
        return ended and self.may_be_lost() and bool(self._failed())

    def explain(self, kind: type[Exception], problem: str) -> Exception:
        suspects = self._failed() if self.have_all_died() else self._loans
        error = blame(suspects[-1].borrower if suspects else None, kind, problem)
        if not error.__cause__:
            self._loans = []  # It closed its end and lives on: do not wait for it again.
        return error

    def _failed(self) -> list[InFlightReference]:
        return [
            loan
            for loan in self._loans
            if loan.borrower and loan.borrower.ending and loan.borrower.ending.exitcode
        ]


def blame(worker: Worker | None, kind: type[Exception], problem: str) -> Exception:
    """An error of `kind`, whose cause is the worker's end if that has just come."""
    if not worker or not worker.wait(_SECONDS_FOR_CAUSE):
        error = kind(f"{problem}.")
        error.__cause__ = None
    else:
        error = kind(f"{problem}: {worker.exit_message()}")
        error.__cause__ = WorkerLost(worker.exit_message())
    return error
