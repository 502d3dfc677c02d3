"""Pipes, whose ends can be sent to any process of a run.

On the host where a pipe was made, an end is its real socket. Elsewhere it is a bridge to that
socket, through the process that sent it. `Listener` and `Client` are the standard library's own.
"""

from __future__ import annotations

import contextlib
import pickle
import socket
from collections.abc import Iterable
from multiprocessing import BufferTooShort
from typing import TYPE_CHECKING, Any, Self, TypeVar

from roving._core import flush, in_flight
from roving._core.in_flight import PATIENCE_SECONDS, Recipients
from roving._core.routing import Endpoint
from roving._core.shared import pipe
from roving._core.state import reducers
from roving._core.wire import pickling, sockets
from roving._core.wire.frames import Frame, FrameReader, Parts, Piece, send_if_small
from roving._core.wire.pickling import Handle

if TYPE_CHECKING:
    from multiprocessing.connection import Client, Listener

__all__ = ["Client", "Connection", "Listener", "Pipe", "wait"]

# At least as many small messages fit as in the standard library's pipes, despite larger headers.
_BUFFER_BYTES = 208 << 10

_W = TypeVar("_W")

reducers.register()


class Connection(Handle):
    """One end of a `Pipe`, which sends and receives whole messages.

    It can be passed to a process or a task, or sent through another pipe. Leaving a `with` block
    closes it. To use an end that is closed, or in a direction that it lacks, raises `OSError`.
    """

    def __init__(
        self,
        sock: socket.socket,
        readable: bool = True,
        writable: bool = True,
        bridge: pipe.Bridge | None = None,
        same_host: bool = True,
        recipients: tuple[Recipients, Recipients] | None = None,
    ) -> None:
        self._sock, self._readable, self._writable, self._bridge = sock, readable, writable, bridge
        self._read = (bridge or FrameReader(sock)).read
        self._same_host = same_host and not bridge
        self._watched = False
        self._recipients, self._peers = recipients or (Recipients(), Recipients())

    @property
    def closed(self) -> bool:
        """Whether this copy of the end has been closed."""
        return self._sock.fileno() < 0

    @property
    def readable(self) -> bool:
        """Whether this end can receive."""
        return self._readable

    @property
    def writable(self) -> bool:
        """Whether this end can send."""
        return self._writable

    def fileno(self) -> int:
        """Return a descriptor to wait on. Its bytes are not in the standard library's format."""
        self._watched = True
        return self._waitable().fileno()

    def close(self) -> None:
        """Close this copy of the end. Once every copy is closed, the other end sees `EOFError`."""
        if self._bridge:
            self._bridge.settle()
        self._let_go()

    def _let_go(self) -> None:
        self._sock.close()
        if self._bridge:
            self._bridge.close()

    def send(self, obj: Any) -> None:
        """Pickle `obj` and send it, waiting for the reader if the pipe is full.

        Raises:
            BrokenPipeError: The other end is closed, or the processes that held it have died.
        """
        parts, references = in_flight.pack(obj)
        try:
            self._send(parts)
        except BaseException:
            in_flight.end(references)
            raise

    def send_bytes(self, buf: Any, offset: int = 0, size: int | None = None) -> None:
        """Send bytes as one message, without pickling them.

        Args:
            buf: Any bytes-like object.
            offset: The first byte to send.
            size: How many bytes to send. The default is all the rest.

        Raises:
            ValueError: `offset` and `size` do not fit in `buf`.
            BrokenPipeError: The other end is closed, or the processes that held it have died.
        """
        view = memoryview(buf).cast("B")
        end = len(view) if size is None else offset + size
        if not 0 <= offset <= end <= len(view):
            raise ValueError(f"offset {offset} and size {size} do not fit in {len(view)} bytes")
        self._send([view[offset:end]])

    def recv(self) -> Any:
        """Wait for the next message, and return the object that was sent.

        Raises:
            EOFError: No message is left, and the other end is closed or its holders have died. If a
                process died, the error says how.
        """
        return pickling.unpack(self._receive())

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        """Wait for the next message, and return its bytes.

        Args:
            maxlength: The most bytes to accept.

        Raises:
            OSError: The message was longer than `maxlength`. This end can then receive no more.
            EOFError: No message is left, and none can come.
        """
        if maxlength is not None and maxlength < 0:
            raise ValueError("negative maxlength")
        data = self._receive_bytes()
        if maxlength is not None and len(data) > maxlength:
            self._readable = False
            if not self._writable:
                self.close()
            raise OSError("bad message length")
        return bytes(data)

    def recv_bytes_into(self, buf: Any, offset: int = 0) -> int:
        """Wait for the next message, copy it into a buffer, and return its length in bytes.

        Args:
            buf: A writable bytes-like object.
            offset: The byte of `buf` at which to put the message.

        Raises:
            BufferTooShort: The message does not fit. It is the error's first argument.
            EOFError: No message is left, and none can come.
        """
        with memoryview(buf) as whole, whole.cast("B") as view:
            if not 0 <= offset <= len(view):
                raise ValueError(f"offset {offset} does not fit in {len(view)} bytes")
            data = self._receive_bytes()
            if offset + len(data) > len(view):
                raise BufferTooShort(bytes(data))
            view[offset : offset + len(data)] = data
        return len(data)

    def poll(self, timeout: float | None = 0.0) -> bool:
        """Return whether there is a message to receive, or the other end is closed.

        Args:
            timeout: The most seconds to wait for that. With None, there is no limit.
        """
        self._check(self._readable, "write-only")
        if timeout is None:
            return bool(wait([self]))
        return sockets.is_readable(self._waitable(), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._let_go()

    def __reduce__(self) -> tuple[Any, ...]:
        self._check()
        if self._bridge:
            endpoint, release = self._bridge.endpoint, self._sock.dup().close
        else:
            service = pipe.PipeService(self._sock)
            endpoint, release = service.endpoint, service.release
        reference = in_flight.InFlightReference(release)
        self._recipients.add(reference)
        return _rebuild, (endpoint, reference.endpoint, self._readable, self._writable)

    def _check(self, allowed: bool = True, otherwise: str = "") -> None:
        if self._sock.fileno() < 0:
            raise OSError("handle is closed")
        if not allowed:
            raise OSError(f"connection is {otherwise}")

    def _explain(self, kind: type[Exception], problem: str) -> Exception:
        """Return the error to raise about `problem`, with a peer's death as its `__cause__`."""
        return self._peers.explain(kind, problem)

    def _waitable(self) -> socket.socket:
        self._check()
        if self._bridge and self._readable:
            self._bridge.peek()
            return self._bridge.reads
        return self._sock

    def _send(self, parts: Parts) -> None:
        self._check(self._writable, "read-only")
        if flush.may_be_unsettled:
            flush.settle_posts(by_link=bool(self._bridge))
        try:
            sent = send_if_small(self._sock, parts) or self._send_frame(parts)
        except ConnectionError:
            sent = False
        if not sent:
            raise self._explain(BrokenPipeError, "No one is left to read")
        if self._bridge:
            self._bridge.wrote()

    def _send_frame(self, parts: Parts) -> bool:
        frame = Frame(parts, self._same_host)
        while frame.must_wait_for_reader(self._sock):
            with sockets.watch_reads(self._sock) as watch:
                # It may have read before the watch began.
                waits = frame.must_wait_for_reader(self._sock)
                if waits and not watch.poll(PATIENCE_SECONDS) and self._peers.have_all_died():
                    return False
        while True:
            with contextlib.suppress(BlockingIOError):
                frame.write(self._sock)
                return True
            if self._peers.have_all_died():
                return False

    def _receive(self) -> list[Piece]:
        self._check(self._readable, "write-only")
        while True:
            try:
                parts = self._read()
            except BlockingIOError:
                if self._peers.have_all_died() and not sockets.is_readable(self._sock):
                    raise self._explain(EOFError, "No one is left to write")  # noqa: B904
            except EOFError as error:
                raise self._explain(EOFError, str(error))  # noqa: B904
            else:
                if self._watched and self._bridge:
                    self._bridge.peek()
                return parts

    def _receive_bytes(self) -> Piece:
        parts = self._receive()
        return parts[0] if len(parts) == 1 else pickle.dumps(pickling.unpack(parts))


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    """Return the two ends of a new pipe.

    Args:
        duplex: Whether both ends send and receive. If not, the first only receives and the second
            only sends.

    Example:
        >>> near, far = roving.Pipe()
        >>> process = roving.Process(target=far.send, args=([1, 2],))
        >>> process.start()
        >>> near.recv()
        [1, 2]
        >>> process.join()
    """
    ends = sockets.pair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    of_first, of_second = Recipients(waiter=ends[1]), Recipients(waiter=ends[0])
    return (
        Connection(ends[0], writable=duplex, recipients=(of_first, of_second)),
        Connection(ends[1], readable=duplex, recipients=(of_second, of_first)),
    )


def wait(object_list: Iterable[_W], timeout: float | None = None) -> list[_W]:
    """Wait until any of the objects is ready to read, and return all those that are.

    Args:
        object_list: Connections, sockets and the `sentinel`s of processes.
        timeout: The most seconds to wait, after which the list is empty. With None there is no
            limit, and a connection whose peers have all died counts as ready.
    """
    from multiprocessing.connection import wait as wait_for_descriptors

    objects = list(object_list)
    waitables: list[Any] = [o._waitable() if isinstance(o, Connection) else o for o in objects]
    while True:
        ready = set(
            wait_for_descriptors(waitables, PATIENCE_SECONDS if timeout is None else timeout)
        )
        if ready or timeout is not None:
            return [o for o, waitable in zip(objects, waitables, strict=True) if waitable in ready]
        if dead := [o for o in objects if isinstance(o, Connection) and o._peers.have_all_died()]:
            return list(dead)


def _rebuild(endpoint: Endpoint, reference: Endpoint, readable: bool, writable: bool) -> Connection:
    sock, bridge = pipe.reach(endpoint)
    in_flight.claim(reference)
    return Connection(sock, readable, writable, bridge)


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one that this supplies.

    def __getattr__(name: str) -> Any:
        """Give the standard library's other names, such as `Listener` and `Client`, as they are."""
        if name.startswith("_"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import multiprocessing.connection

        return getattr(multiprocessing.connection, name)
