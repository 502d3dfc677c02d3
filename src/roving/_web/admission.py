"""Admission control: which connections a server keeps open when there is no room for all.

Each costs a descriptor, which a checkpoint needs too, so their number is bounded. A server that
only stopped accepting at the bound would be shut by idle connections, so a new one displaces an old
one. A connection is *anonymous* until a request on it has shown the token, and *trusted* from then
on. A trusted one is displaced only by another that has shown the token.

Nothing here reads a connection, so it makes no difference where one has stalled: before its first
byte, in the TLS handshake, in a request, or with an answer that it does not read.
"""

import asyncio
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from roving._messages import notice

STATE_KEY = "roving.connection"
"""Where a request's ASGI state has its `AcceptedConnection`."""

# Whatever the limit on descriptors, since TLS takes 256 KB for each.
_MOST_ANONYMOUS = 1024
_LEAST_SPARE_DESCRIPTORS = 64
# Without this time, a crowd of real clients would displace one another before any was heard.
_SECONDS_TO_SHOW_TOKEN = 1.0
_ACCEPTS_A_TURN = 16
_SECONDS_TO_RETRY = 0.02


def trust(scope: Mapping[str, Any]) -> None:
    """Record that this request has shown the token."""
    connection = scope["state"][STATE_KEY]
    connection.admission.trust(connection)


class AcceptedConnection:
    """An accepted socket. Its protocol sets `lost` when it has closed."""

    def __init__(self, admission: "Admission", accepted: socket.socket) -> None:
        self.admission, self.socket = admission, accepted
        self.opened = time.monotonic()
        self.lost = asyncio.Event()


class Admission:
    """Accepts a port's connections on the running loop, and closes old ones to make room."""

    def __init__(
        self,
        listening: socket.socket,
        tls: ssl.SSLContext | None,
        make_protocol: Callable[[AcceptedConnection], asyncio.Protocol],
    ) -> None:
        self._listening, self._tls, self._make_protocol = listening, tls, make_protocol
        self._loop = asyncio.get_running_loop()
        self._most = _most_connections()
        self._most_trusted = self._most * 2 // 3
        # In both, the next to be displaced is first.
        self._anonymous: OrderedDict[AcceptedConnection, None] = OrderedDict()
        self._trusted: OrderedDict[AcceptedConnection, None] = OrderedDict()
        self._tasks: dict[AcceptedConnection, asyncio.Task[None]] = {}
        """The task of each connection with a descriptor, which a displaced one keeps briefly."""
        self._resuming: asyncio.TimerHandle | None = None
        listening.setblocking(False)

    def start(self) -> None:
        self._loop.add_reader(self._listening, self._accept)

    def stop(self) -> None:
        """Stop accepting connections, and leave the open ones open."""
        self._loop.remove_reader(self._listening)
        if self._resuming:
            self._resuming.cancel()

    def close_all(self) -> None:
        for connection in self._tasks:
            self._close(connection)

    async def wait_closed(self, seconds: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=seconds)

    def trust(self, connection: AcceptedConnection) -> None:
        if connection in self._trusted:
            self._trusted.move_to_end(connection)
        elif connection in self._anonymous:
            self._trusted[connection] = self._anonymous.pop(connection)
            if len(self._trusted) > self._most_trusted:
                notice(
                    f"Over {self._most_trusted:,} clients are connected, so the connections that "
                    "have gone longest without a call are being closed. To keep more open, raise "
                    "`ulimit -n`."
                )
                self._close(next(iter(self._trusted)))

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            room = min(_MOST_ANONYMOUS, self._most - len(self._trusted))
            oldest = next(iter(self._anonymous)) if len(self._anonymous) >= room else None
            is_too_soon = oldest and time.monotonic() - oldest.opened < _SECONDS_TO_SHOW_TOKEN
            if is_too_soon or len(self._tasks) >= self._most + _ACCEPTS_A_TURN:
                self._pause()
                return
            try:
                accepted, _ = self._listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # As when something else has used up the descriptors.
                notice(f"The server cannot accept a connection: {error.strerror}. It keeps trying.")
                self._pause()
                return
            if oldest:
                notice(
                    "Many connections are open that have not sent the token. The oldest are "
                    "being closed to make room."
                )
                self._close(oldest)
            connection = AcceptedConnection(self, accepted)
            self._anonymous[connection] = None
            self._tasks[connection] = self._loop.create_task(self._serve(connection))

    def _pause(self) -> None:
        """Leave new connections in the kernel's queue for a moment."""
        self.stop()
        self._resuming = self._loop.call_later(_SECONDS_TO_RETRY, self.start)

    async def _serve(self, connection: AcceptedConnection) -> None:
        make_protocol = partial(self._make_protocol, connection)
        try:
            with suppress(OSError):  # The handshake failed, which is for the client to report.
                await self._loop.connect_accepted_socket(
                    make_protocol, connection.socket, ssl=self._tls
                )
                await connection.lost.wait()
        finally:
            self._forget(connection)
            del self._tasks[connection]

    def _close(self, connection: AcceptedConnection) -> None:
        self._forget(connection)
        # Closing the transport would wait for the client to read, and a handshake has none yet.
        # After this, its next read or write fails, and it closes itself.
        with suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)

    def _forget(self, connection: AcceptedConnection) -> None:
        self._anonymous.pop(connection, None)
        self._trusted.pop(connection, None)


def _most_connections() -> int:
    """Return the number of connections that leaves a quarter of the descriptors for other uses."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        limit = 1 << 16
    return max(limit - max(limit // 4, _LEAST_SPARE_DESCRIPTORS), _ACCEPTS_A_TURN)
