"""The edge between hosts: one TLS connection that carries all of a job's streams.

At each end a stream is a Unix socket, whose bytes the link copies. Each stream has a window of its
own, so one that nobody reads holds up no other, and holds no more than its window in memory.

Posts and receipts wait for no answer, so nothing that was written after them may overtake them. The
link sends their streams first, and has the posts that are for this process carried out before it
passes anything else on.

Where a job has its own copy of the folder, each end holds its streams' data until the other has the
files that were written before. So no task, result, item or lock arrives ahead of its files.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import select
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, cast

from roving._core import flush, loans, loop
from roving._core.routing import Route, here
from roving._core.wire import sockets
from roving._runner import packets
from roving._runner.bootstrap import tune
from roving._runner.packets import Kind

_WINDOW = 2 << 20
_READ_BYTES = 256 << 10

Message = dict[str, Any]


class Owner(Protocol):
    """What receives a link's messages: a job in the driver, or the supervisor in a job."""

    def on_message(self, link: "Link", message: Message) -> None: ...
    def on_link_closed(self, link: "Link") -> None: ...


class Files(Protocol):
    """What keeps the other end's files up to date."""

    def is_behind(self, is_for_tasks: bool, /) -> bool: ...
    def send_changes(self, then: Callable[[], object], /) -> None: ...


class Link(asyncio.Protocol):
    """One end of a job's TLS connection, which carries messages, files and streams."""

    def __init__(self, owner: Owner, *, dialled: bool) -> None:
        self.owner = owner
        self.heard = False
        self._transport: asyncio.Transport | None = None
        self.on_files: Callable[[bytes], object] = lambda payload: None
        self.files: Files | None = None
        self._held: deque[list[Callable[[], object]]] = deque()
        self.writable = asyncio.Event()
        self.writable.set()
        self._parser = packets.Parser()
        self._streams: dict[int, _LinkStream] = {}
        self._numbers = itertools.count(1 if dialled else 2, 2)  # Each end has its own.
        self._ahead = {flush.RECEIPTS: _StreamsAhead(), flush.SESSION: _StreamsAhead()}
        """By service, the streams that are sent ahead of the rest, in this order."""
        self._sessions: dict[int, str] = {}
        """The origins of the sessions that end in this process, by number."""
        self._unread: dict[_LinkStream, str] = {}
        loans.serve_expiry()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        tune(transport.get_extra_info("socket"))

    def data_received(self, data: bytes) -> None:
        self.heard = True
        for kind, number, payload in self._parser.feed(data):
            is_session = kind in (Kind.DATA, Kind.END) and number in self._sessions
            if self._unread and not is_session:
                self._read_sessions()
            if kind is Kind.MESSAGE:
                self.owner.on_message(self, json.loads(payload))
            elif kind is Kind.FILES:
                self.on_files(payload)
            elif kind is Kind.OPEN:
                self._accept(number, Route(*json.loads(payload)))
            elif stream := self._streams.get(number):
                if is_session:
                    self._unread[stream] = self._sessions[number]
                stream.on_packet(kind, payload)
        self._read_sessions()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None  # Its TLS buffers are large, and a worker's handle may outlive it.
        for stream in list(self._streams.values()):
            stream.on_packet(Kind.END, b"")
        self.writable.set()
        self.owner.on_link_closed(self)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def send(self, kind: str, **fields: object) -> None:
        self.write(Kind.MESSAGE, 0, json.dumps({"kind": kind, **fields}).encode())

    def open(self, route: Route, stream: socket.socket) -> None:
        number = next(self._numbers)
        self.write(Kind.OPEN, number, json.dumps(route).encode())
        self._streams[number] = _LinkStream(self, number, stream, route.key)
        if ahead := self._ahead.get(route.key):
            ahead.add(stream.fileno(), self._streams[number])

    def send_ahead_of(self, service: str) -> None:
        """Send the posts and receipts that what was just read for `service` must not overtake."""
        for key, ahead in self._ahead.items():
            if key == service:
                return
            ahead.flush()

    def flush_closed_streams(self) -> None:
        """Send all that is left in streams whose writer is gone, be their windows full or not."""
        self.send_ahead_of("")
        for number in list(self._streams):
            if stream := self._streams.get(number):  # One may have been sent ahead of another.
                stream.flush_if_closed()

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def write(self, kind: Kind, number: int, payload: bytes = b"") -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(packets.encode(kind, number, payload))

    def write_behind_files(
        self, kind: Kind, number: int, payload: bytes = b"", is_for_tasks: bool = False
    ) -> None:
        if self.files and self.files.is_behind(is_for_tasks):
            self.files.send_changes(self.hold(functools.partial(self.write, kind, number, payload)))
        elif self._held:
            self._held[-1].append(functools.partial(self.write, kind, number, payload))
        else:
            self.write(kind, number, payload)

    def hold(self, send: Callable[[], object]) -> Callable[[], None]:
        """Hold `send` and all later data. Any thread may call the result, to let the oldest go."""
        self._held.append([send])
        return functools.partial(loop.call, self._release)

    def _release(self) -> None:
        for send in self._held.popleft():
            send()

    def forget(self, number: int, fd: int) -> None:
        self._streams.pop(number, None)
        self._sessions.pop(number, None)
        for ahead in self._ahead.values():
            ahead.discard(fd)

    def _read_sessions(self) -> None:
        while self._unread:
            stream, origin = self._unread.popitem()
            while (read := flush.session_readers.get(origin)) and read():
                stream.write_more()

    def _accept(self, number: int, route: Route) -> None:
        try:
            near, far = sockets.pair()
        except OSError:  # Out of descriptors: lose this stream, not the whole job.
            self.write(Kind.END, number)
            return
        self._streams[number] = _LinkStream(self, number, loop.private(near))
        self._streams[number].is_for_tasks = route.key.startswith(flush.TASKS)
        if route[:2] == (here.address, flush.SESSION):
            self._sessions[number] = route.origin
        here.route(route, far)


class _StreamsAhead:
    """Streams that can be flushed together, with one system call if they have nothing to send."""

    def __init__(self) -> None:
        self._streams: dict[int, _LinkStream] = {}
        self._poll = select.poll()

    def add(self, fd: int, stream: "_LinkStream") -> None:
        self._streams[fd] = stream
        self._poll.register(fd, select.POLLIN)

    def discard(self, fd: int) -> None:
        if self._streams.pop(fd, None):
            self._poll.unregister(fd)

    def flush(self) -> None:
        if self._streams:
            for fd, _ in self._poll.poll(0):
                self._streams[fd].flush()


class _LinkStream:
    """Copies between one stream's socket and the link, within the stream's window."""

    def __init__(self, link: Link, number: int, sock: socket.socket, service: str = "") -> None:
        self._link, self._number, self._sock, self._service = link, number, sock, service
        self._loop = loop.get()
        self.is_for_tasks = False
        self._credit = _WINDOW
        self._passed_on = 0
        self._backlog: deque[memoryview] = deque()
        self._ending = False
        sock.setblocking(False)
        self._loop.add_reader(sock, self._read)

    def on_packet(self, kind: Kind, payload: bytes) -> None:
        if kind is Kind.CREDIT:
            if self._credit <= 0 < self._credit + _WINDOW // 2:
                self._loop.add_reader(self._sock, self._read)
            self._credit += _WINDOW // 2
            return
        stalled = bool(self._backlog)
        if kind is Kind.DATA:
            self._backlog.append(memoryview(payload))
        else:
            self._ending = True
            self._link.forget(self._number, self._sock.fileno())
            self._loop.remove_reader(self._sock)
            # A writer that is blocked would never get round to reading the backlog.
            with contextlib.suppress(OSError):
                self._sock.shutdown(socket.SHUT_RD)
        if not stalled and not self._write():
            self._loop.add_writer(self._sock, self.write_more)

    def flush(self) -> None:
        """Send what has been written so far, be the window full or not."""
        while self._read() == _READ_BYTES:
            pass

    def flush_if_closed(self) -> None:
        if sockets.events(self._sock, select.POLLIN, 0) & select.POLLHUP:
            while self._read():
                pass

    def write_more(self) -> None:
        if self._backlog and self._write() and not self._ending:
            self._loop.remove_writer(self._sock)

    def _read(self) -> int:
        try:
            data = self._sock.recv(_READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        self._link.send_ahead_of(self._service)
        if not data:
            self._link.write_behind_files(Kind.END, self._number)
            self._close()
            return 0
        self._link.write_behind_files(Kind.DATA, self._number, data, self.is_for_tasks)
        self._credit -= len(data)
        if self._credit <= 0:
            self._loop.remove_reader(self._sock)
        return len(data)

    def _write(self) -> bool:
        """Pass on the backlog, and say whether all of it went."""
        backlog = self._backlog
        while backlog:
            try:
                sent = self._sock.send(backlog[0])
            except BlockingIOError:
                return False
            except OSError:
                sent = len(backlog[0])  # The reader is gone, but what it wrote must still be read.
            if rest := backlog.popleft()[sent:]:
                backlog.appendleft(rest)
            self._passed_on += sent
            if self._passed_on >= _WINDOW // 2:
                self._passed_on -= _WINDOW // 2
                self._link.write(Kind.CREDIT, self._number)
        if self._ending:
            self._close()
        return True

    def _close(self) -> None:
        self._link.forget(self._number, self._sock.fileno())
        self._loop.remove_reader(self._sock)
        self._loop.remove_writer(self._sock)
        self._sock.close()
