"""How any process of a run opens a stream to any other.

The processes form a tree, and an address is a path in it: `5f3a` is a driver, `5f3a/w1` its child,
and `5f3a/j2/w3` a worker in one of its jobs. To connect, a process makes a socket pair and sends
one end along the tree. On one host the descriptor itself travels, over a `Channel`, and the two
processes then talk directly; a link between hosts carries the stream's bytes instead.

So nothing on a host listens: there is no port or socket file to guard, or to leave behind.
Streams are plain sockets, and not a messaging library's, since a pipe needs `fileno` and an end.

A child that `os.fork` or `multiprocessing` started is outside the tree. It inherits its parent's
*fork channel* to send streams through, and so can use its parent's locks and pipes, but no stream
can be sent to it.

The coroutines at the end read and write frames for services on the I/O thread. macOS ignores a
send's request not to wait, so a stream that they write to is made non-blocking. That mode is shared
by every copy of a descriptor, so a socket that the user also holds goes to `write_to_shared`.
"""

import contextlib
import errno
import itertools
import json
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from multiprocessing import reduction
from typing import Any, NamedTuple, Protocol, TypeVar

from roving import _stdlib
from roving._core import loop
from roving._core.wire import sockets
from roving._core.wire.frames import Frame, FrameReader, Parts, Piece
from roving._core.wire.sockets import DONT_WAIT
from roving._errors import RovingError
from roving._messages import notice

BUFFER_BYTES = 256 << 10
_LARGEST_MESSAGE = 64 << 10
_TRACEBACK_CHARACTERS = 4000


class Route(NamedTuple):
    """Where a stream is going, as a process's address and a service's key, and where it is from."""

    address: str
    key: str
    origin: str


class Channel:
    """The edge between a process and its child on one host. It passes streams by descriptor."""

    def __init__(self, sock: socket.socket) -> None:
        self.last_traceback = ""
        self.sock = sock
        self._on_stream: Callable[[Route, socket.socket], None] | None = None
        self._backlog: deque[tuple[Route, socket.socket]] = deque()

    def listen(self, on_stream: Callable[[Route, socket.socket], None]) -> None:
        self._on_stream = on_stream
        loop.get().add_reader(self.sock, self._receive)

    def open(self, route: Route, stream: socket.socket) -> None:
        """On the I/O thread: pass `stream` to the other process, now or when there is room."""
        self._backlog.append((route, stream))
        if len(self._backlog) == 1:
            self._flush()

    def open_and_wait(self, route: Route, stream: socket.socket) -> None:
        """On any other thread: pass `stream` to the other process, and wait for room if need be."""
        refusals = 0
        while error := self._try_to_pass(route, stream, 0):
            refusals += sockets.is_over_limit(error)
            if refusals > sockets.MOST_RETRIES:
                stream.close()
                raise RovingError(sockets.TOO_MANY_IN_FLIGHT)
            time.sleep(sockets.RETRY_SECONDS)

    def report_traceback(self, text: str) -> None:
        """Tell the parent why this process is about to exit."""
        with contextlib.suppress(OSError):
            self.sock.send(json.dumps(text[-_TRACEBACK_CHARACTERS:]).encode())

    def close(self) -> None:
        """Take in what the other process sent before it ended, and let go of the rest."""
        self._receive()
        loop.get().remove_reader(self.sock)
        self.sock.close()

    def _flush(self, refusals: int = 0) -> None:
        while self._backlog:
            if error := self._try_to_pass(*self._backlog[0], sockets.DONT_WAIT):
                refusals += sockets.is_over_limit(error)
                if refusals <= sockets.MOST_RETRIES:
                    loop.get().call_later(sockets.RETRY_SECONDS, self._flush, refusals)
                    return
                notice(sockets.TOO_MANY_IN_FLIGHT)
                self._backlog[0][1].close()  # Whoever waits on its other end sees end-of-file.
            else:
                refusals = 0
            self._backlog.popleft()

    def _try_to_pass(self, route: Route, stream: socket.socket, flags: int) -> OSError | None:
        """Pass on `stream` and close it, or return an error that may go away."""
        receipt: list[int] = []
        try:
            receipt += os.pipe() if sockets.LOSES_SOCKETS_IN_FLIGHT else ()
            fds = [stream.fileno(), *receipt[1:]]
            sockets.send_with(self.sock, json.dumps(route).encode(), fds, flags)
        except OSError as error:
            sockets.close_all(receipt)
            if sockets.is_congested(error) or sockets.is_over_limit(error):
                return error
        if receipt:
            _close_once_received(stream, *receipt)
        else:
            stream.close()
        return None

    def _receive(self) -> None:
        assert self._on_stream
        while True:
            try:
                data, fds = sockets.receive_with(self.sock, _LARGEST_MESSAGE, sockets.DONT_WAIT)
            except OSError:
                return  # If a descriptor was lost, its stream's other end sees end-of-file.
            if not data:
                return
            if fds:
                stream = sockets.adopt(fds.pop(0))
                sockets.close_all(fds)
                self._on_stream(Route(*json.loads(data)), stream)
            else:
                self.last_traceback = json.loads(data)


def _close_once_received(stream: socket.socket, watched: int, sent: int) -> None:
    """Close a stream that is in flight once the pipe whose end went with it has been closed."""
    os.close(sent)

    def close() -> None:
        if loop.is_current():
            loop.get().remove_reader(watched)
        os.close(watched)
        stream.close()

    if loop.is_current():
        loop.get().add_reader(watched, close)
        return
    try:
        os.read(watched, 1)
    finally:
        close()


Service = Callable[[socket.socket, str], Coroutine[Any, Any, None] | None]
"""Takes over a new stream, given its origin's address. Runs on the I/O thread: must not block."""


class Edge(Protocol):
    """A connection to a neighbour in the tree: a `Channel` on one host, or a `Link` between two."""

    def open(self, route: Route, stream: socket.socket) -> None:
        """Take over `stream`, and pass it to the neighbour."""


class Endpoint(NamedTuple):
    """A service of some process."""

    address: str
    key: str

    def connect(self) -> socket.socket:
        """A stream to the service. If that or its process is gone, the stream is at its end."""
        near, far = sockets.pair()
        self.open(far)
        return loop.private(near)

    def open(self, stream: socket.socket) -> None:
        """Take over `stream`, and pass it to the service."""
        route = Route(self.address, self.key, here.address)
        if isinstance(here.uplink, Channel) and not here.is_above(self.address):
            here.uplink.open_and_wait(route, stream)
        else:
            loop.call(here.route, route, stream)

    def __reduce__(self) -> tuple[Any, ...]:
        fork_channel = here if _stdlib.is_starting_standard_process() else None
        return _rebuild_endpoint, (fork_channel, *self)


def _rebuild_endpoint(fork_channel: None, address: str, key: str) -> Endpoint:
    return Endpoint(address, key)


class Node:
    """This process's place in the tree."""

    def __init__(self) -> None:
        self.address = os.urandom(4).hex()
        self.uplink: Edge | None = None
        self.edges: dict[str, Edge] = {}
        self._services: dict[str, Service] = {}
        self._numbers = itertools.count(1)
        self._fork_channel: Channel | None = None
        self._not_listening: Channel | None = None

    def join(self, address: str, parent: Channel) -> None:
        """Take the place in the tree that this process's parent has given it."""
        self.address = address
        self.uplink = self._fork_channel = self._not_listening = parent

    def become_forked_child(self, parent: str, fork_channel: Channel | None) -> None:
        """Forget the parent's services and edges. With no channel, start a new tree."""
        self.edges, self._services, self._not_listening = {}, {}, None
        self.uplink = self._fork_channel = fork_channel
        self.address = f"{parent}/g{os.getpid()}" if fork_channel else os.urandom(4).hex()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle for a child that `multiprocessing` is starting, which gets the fork channel."""
        assert self._fork_channel
        return _join_as_forked_child, (
            self.address,
            reduction.DupFd(self._fork_channel.sock.fileno()),
        )

    def new_name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def serve(self, service: Service, key: str = "") -> Endpoint:
        """Have `service` called with each stream that is opened to the returned endpoint."""
        endpoint = self.serve_workers(service, key)
        self.start_routing()
        return endpoint

    def serve_workers(self, service: Service, key: str = "") -> Endpoint:
        """Do as `serve` does, for a service that only this process's descendants can know of.

        The I/O thread is left to start after the first worker, which then need not wait for asyncio
        to be imported.
        """
        key = key or self.new_name("s")
        self._services[key] = service
        return Endpoint(self.address, key)

    def withdraw(self, endpoint: Endpoint) -> None:
        self._services.pop(endpoint.key, None)

    def start_routing(self) -> None:
        """Start the I/O thread, which a process needs only once a stream has something to reach."""
        if self.uplink is None and self._fork_channel is None:
            inside, outside = sockets.datagram_pair(BUFFER_BYTES)
            self._fork_channel, self._not_listening = (
                Channel(outside),
                Channel(loop.private(inside)),
            )
        channel, self._not_listening = self._not_listening, None
        if channel:
            loop.call(channel.listen, self.route)

    def is_above(self, address: str) -> bool:
        """Whether `address` is this process or one of its descendants."""
        return f"{address}/".startswith(f"{self.address}/")

    def shares_host_with(self, address: str) -> bool:
        return job_of(address) == job_of(self.address)

    def route(self, route: Route, stream: socket.socket) -> None:
        """On the I/O thread: deliver `stream`, pass it on, or close it if it has nowhere to go."""
        loop.private(stream)
        if route.address == self.address:
            if service := self._services.get(route.key):
                if work := service(stream, route.origin):
                    loop.spawn(work)
                return
            edge = None
        elif self.is_above(route.address):
            edge = self.edges.get(route.address[len(self.address) + 1 :].partition("/")[0])
        else:
            edge = self.uplink
        if edge:
            edge.open(route, stream)
        else:
            stream.close()


def _join_as_forked_child(parent: str, fork_channel: Any) -> None:
    here.become_forked_child(parent, Channel(sockets.adopt(fork_channel.detach())))


def job_of(address: str) -> str:
    """The address of the supervisor that the process runs under, or "" on the driver's host."""
    above, marker, below = address.rpartition("/j")
    return above + marker + below.partition("/")[0] if marker else ""


here = Node()
os.register_at_fork(
    after_in_child=lambda: here.become_forked_child(here.address, here._fork_channel)
)


_F = TypeVar("_F", socket.socket, "select.epoll")


async def readable(*socks: socket.socket) -> socket.socket:
    """Wait until one of `socks` has data or is at its end, and return that one."""
    return await _ready(socks, loop.get().add_reader, loop.get().remove_reader)


async def writable(sock: socket.socket) -> None:
    await _ready((sock,), loop.get().add_writer, loop.get().remove_writer)


async def _ready(socks: tuple[_F, ...], add: Callable[..., Any], remove: Callable[..., Any]) -> _F:
    ready = loop.get().create_future()

    def on_ready(sock: _F) -> None:
        if not ready.done():
            ready.set_result(sock)

    for sock in socks:
        add(sock, on_ready, sock)
    try:
        first: _F = await ready
        return first
    finally:
        for sock in socks:
            remove(sock)


async def read(reader: FrameReader) -> list[Piece]:
    while True:
        try:
            return reader.read(DONT_WAIT)
        except BlockingIOError:
            await readable(reader.sock)


async def read_byte(sock: socket.socket) -> bytes:
    await readable(sock)
    if byte := sock.recv(1):
        return byte
    raise EOFError


async def write(sock: socket.socket, parts: Parts, same_host: bool = False) -> None:
    await send(sock, Frame(parts, same_host))


async def send(sock: socket.socket, frame: Frame) -> None:
    await _wait_for_reader(sock, frame)
    await _when_writable(sock, frame.write, sock)


async def write_byte(sock: socket.socket, byte: bytes) -> None:
    await _when_writable(sock, sock.send, byte)


async def write_to_shared(sock: socket.socket, parts: Parts) -> None:
    """Write to a blocking socket that others hold too. A write that may wait gets a thread."""
    frame = Frame(parts, same_host=True)
    await _wait_for_reader(sock, frame)
    if sockets.takes_at_once(sock, frame.size):
        frame.write(sock)
        return
    import asyncio
    from concurrent.futures import Future

    written: Future[None] = Future()

    def write_and_wait() -> None:
        try:
            frame.write(sock)
            written.set_result(None)
        except OSError as error:
            written.set_exception(error)

    # An executor's thread would be joined at exit, though no one may ever read.
    threading.Thread(target=write_and_wait, name="roving-pipe", daemon=True).start()
    await asyncio.wrap_future(written)


async def _wait_for_reader(sock: socket.socket, frame: Frame) -> None:
    while frame.must_wait_for_reader(sock):
        with sockets.watch_reads(sock) as watch:
            if frame.must_wait_for_reader(sock):  # It may have read before the watch began.
                await _ready((watch,), loop.get().add_reader, loop.get().remove_reader)


async def _when_writable(sock: socket.socket, send: Callable[..., object], *args: object) -> None:
    if sock.getblocking():
        sock.setblocking(False)
    while True:
        try:
            send(*args)
            return
        except BlockingIOError:
            await writable(sock)


async def lend_descriptors(sock: socket.socket, fds: list[int]) -> None:
    """Send `fds`, and wait until the receiver has closed `sock`, which shows that it has them."""
    await send_descriptors(sock, fds)
    await readable(sock)


async def send_descriptors(sock: socket.socket, fds: list[int]) -> None:
    """Send one byte with `fds`, waiting a while if the user has too many in flight.

    The caller must keep a socket open until it has been received: see `LOSES_SOCKETS_IN_FLIGHT`.
    """
    import asyncio

    for _ in range(sockets.MOST_RETRIES):
        try:
            sockets.send_with(sock, b"+", fds, DONT_WAIT)
        except OSError as error:
            if not sockets.is_over_limit(error):
                raise
            await asyncio.sleep(sockets.RETRY_SECONDS)
        else:
            return
    notice(sockets.TOO_MANY_IN_FLIGHT)
    raise OSError(errno.ETOOMANYREFS, sockets.TOO_MANY_IN_FLIGHT)
