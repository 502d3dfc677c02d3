"""Pipes. An end is a real socket, wherever it is sent."""

from __future__ import annotations

import contextlib
import pickle
import socket
from collections.abc import Iterable
from multiprocessing import BufferTooShort
from typing import TYPE_CHECKING, Any, Self, TypeVar

from roving._core import in_flight
from roving._core.in_flight import PATIENCE_SECONDS, Recipients
from roving._core.routing import Endpoint
from roving._core.shared import pipe
from roving._core.state import reducers
from roving._core.wire import pickling, sockets
from roving._core.wire.frames import Frame, Parts, Piece, Reader, send_if_small
from roving._core.wire.handles import Handle

if TYPE_CHECKING:
    from multiprocessing.connection import Client, Listener

__all__ = ["Client", "Connection", "Listener", "Pipe", "wait"]

# At least as many small messages fit as in the standard library's pipes, despite larger headers.
_BUFFER_BYTES = 208 << 10

_W = TypeVar("_W")

reducers.register()


class Connection(Handle):
    """One end of a `Pipe`."""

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
        self._read = (bridge or Reader(sock)).read
        self._same_host = same_host and not bridge
        self._watched = False
        self._recipients, self._peers = recipients or (Recipients(), Recipients())

    @property
    def closed(self) -> bool:
        return self._sock.fileno() < 0

    @property
    def readable(self) -> bool:
        return self._readable

    @property
    def writable(self) -> bool:
        return self._writable

    def fileno(self) -> int:
        """A descriptor to wait on. Use `send` and `recv` for the data."""
        self._watched = True
        return self._waitable().fileno()

    def close(self) -> None:
        if self._bridge:
            self._bridge.settle()
        self._let_go()

    def _let_go(self) -> None:
        self._sock.close()
        if self._bridge:
            self._bridge.close()

    def send(self, obj: Any) -> None:
        parts, references = in_flight.pack(obj)
        try:
            self._send(parts)
        except BaseException:
            in_flight.end(references)
            raise

    def send_bytes(self, buf: Any, offset: int = 0, size: int | None = None) -> None:
        view = memoryview(buf).cast("B")
        end = len(view) if size is None else offset + size
        if not 0 <= offset <= end <= len(view):
            raise ValueError(f"offset {offset} and size {size} do not fit in {len(view)} bytes")
        self._send([view[offset:end]])

    def recv(self) -> Any:
        return pickling.unpack(self._receive())

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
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
        with memoryview(buf) as whole, whole.cast("B") as view:
            if not 0 <= offset <= len(view):
                raise ValueError(f"offset {offset} does not fit in {len(view)} bytes")
            data = self._receive_bytes()
            if offset + len(data) > len(view):
                raise BufferTooShort(bytes(data))
            view[offset : offset + len(data)] = data
        return len(data)

    def poll(self, timeout: float | None = 0.0) -> bool:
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
            endpoint, reference = (
                self._bridge.endpoint,
                in_flight.InFlightReference(self._sock.dup().close),
            )
        else:
            service = pipe.PipeService(self._sock)
            endpoint, reference = service.endpoint, in_flight.InFlightReference(service.release)
        self._recipients.add(reference)
        return _rebuild, (endpoint, reference.endpoint, self._readable, self._writable)

    def _check(self, allowed: bool = True, otherwise: str = "") -> None:
        if self._sock.fileno() < 0:
            raise OSError("handle is closed")
        if not allowed:
            raise OSError(f"connection is {otherwise}")

    def _explain(self, kind: type[Exception], problem: str) -> Exception:
        """The error comes with its own `__cause__`."""
        return self._peers.explain(kind, problem)

    def _waitable(self) -> socket.socket:
        self._check()
        if self._bridge and self._readable:
            self._bridge.peek()
            return self._bridge.reads
        return self._sock

    def _send(self, parts: Parts) -> None:
        self._check(self._writable, "read-only")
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
    """Two connected ends. Unless `duplex`, the first only receives and the second only sends."""
    ends = sockets.pair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    of_first, of_second = Recipients(waiter=ends[1]), Recipients(waiter=ends[0])
    return (
        Connection(ends[0], writable=duplex, recipients=(of_first, of_second)),
        Connection(ends[1], readable=duplex, recipients=(of_second, of_first)),
    )


def wait(object_list: Iterable[_W], timeout: float | None = None) -> list[_W]:
    """Those of the connections, sockets and sentinels that are ready, once any is."""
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


def __getattr__(name: str) -> Any:
    """`Listener` and `Client` speak to addresses of the user's choosing, as they always did."""
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import multiprocessing.connection

    return getattr(multiprocessing.connection, name)
