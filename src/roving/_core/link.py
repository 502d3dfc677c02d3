"""The edge between hosts: one TLS connection that carries all of a job's streams.

At each end a stream is a Unix socket, whose bytes the link copies. Each stream has a window of its
own, so one that nobody reads holds up no other, and holds no more than its window in memory.
"""

import asyncio
import contextlib
import itertools
import json
import select
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, cast

from roving._core import loop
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


class Link(asyncio.Protocol):
    """One end of a job's TLS connection, which carries messages, files and streams."""

    def __init__(self, owner: Owner, *, dialled: bool) -> None:
        self.owner = owner
        self.heard = False
        self.on_files: Callable[[bytes], object] = lambda payload: None
        self.writable = asyncio.Event()
        self.writable.set()
        self._parser = packets.Parser()
        self._streams: dict[int, _LinkStream] = {}
        self._numbers = itertools.count(1 if dialled else 2, 2)  # Each end has its own.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        tune(transport.get_extra_info("socket"))

    def data_received(self, data: bytes) -> None:
        self.heard = True
        for kind, number, payload in self._parser.feed(data):
            if kind is Kind.MESSAGE:
                self.owner.on_message(self, json.loads(payload))
            elif kind is Kind.FILES:
                self.on_files(payload)
            elif kind is Kind.OPEN:
                self._accept(number, Route(*json.loads(payload)))
            elif stream := self._streams.get(number):
                stream.on_packet(kind, payload)

    def connection_lost(self, exc: Exception | None) -> None:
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
        self._streams[number] = _LinkStream(self, number, stream)

    def flush_closed_streams(self) -> None:
        """Send all that is left in streams whose writer is gone, be their windows full or not."""
        for stream in list(self._streams.values()):
            stream.flush_if_closed()

    def abort(self) -> None:
        self._transport.abort()

    def write(self, kind: Kind, number: int, payload: bytes = b"") -> None:
        if not self._transport.is_closing():
            self._transport.write(packets.encode(kind, number, payload))

    def forget(self, number: int) -> None:
        self._streams.pop(number, None)

    def _accept(self, number: int, route: Route) -> None:
        try:
            near, far = sockets.pair()
        except OSError:  # Out of descriptors: lose this stream, not the whole job.
            self.write(Kind.END, number)
            return
        self._streams[number] = _LinkStream(self, number, loop.private(near))
        here.route(route, far)


class _LinkStream:
    """Copies between one stream's socket and the link, within the stream's window."""

    def __init__(self, link: Link, number: int, sock: socket.socket) -> None:
        self._link, self._number, self._sock = link, number, sock
        self._loop = loop.get()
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
            self._link.forget(self._number)
            self._loop.remove_reader(self._sock)
            # A writer that is blocked would never get round to reading the backlog.
            with contextlib.suppress(OSError):
                self._sock.shutdown(socket.SHUT_RD)
        if not stalled and not self._write():
            self._loop.add_writer(self._sock, self._write_more)

    def flush_if_closed(self) -> None:
        if sockets.events(self._sock, select.POLLIN, 0) & select.POLLHUP:
            while self._read():
                pass

    def _read(self) -> bool:
        try:
            data = self._sock.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._link.write(Kind.END, self._number)
            self._close()
            return False
        self._link.write(Kind.DATA, self._number, data)
        self._credit -= len(data)
        if self._credit <= 0:
            self._loop.remove_reader(self._sock)
        return True

    def _write_more(self) -> None:
        if self._write() and not self._ending:
            self._loop.remove_writer(self._sock)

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
        self._link.forget(self._number)
        self._loop.remove_reader(self._sock)
        self._loop.remove_writer(self._sock)
        self._sock.close()
