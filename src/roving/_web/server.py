"""Uvicorn's server and its quick HTTP parser, with a bound on all that a client can make them hold.

Uvicorn accepts connections until no descriptor is left, so `Admission` accepts them in its place.
The quick parser has three faults that the slow one does not. It keeps headers of any length, and
any number of pipelined requests, before the token has been looked at. And it drops the body of a
request that offers an upgrade, as Java's HttpClient and `curl --http2` do.
"""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from roving._web.admission import STATE_KEY, AcceptedConnection, Admission

_KEEP_ALIVE_SECONDS = 75
_SECONDS_TO_FINISH = 1
_MOST_BYTES_OF_HEADERS = 1 << 16
_MOST_BYTES_BESIDE_A_BODY = 1 << 20
_MOST_PIPELINED = 128


class HttpServer(uvicorn.Server):
    """Serves an ASGI application on a socket that is listening already."""

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        listening: socket.socket,
        tls: ssl.SSLContext | None,
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2 * _SECONDS_TO_FINISH,
        )
        config.load()
        super().__init__(config)
        self._listening, self._tls = listening, tls

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._admission = Admission(self._listening, self._tls, self._make_protocol)
        self._admission.start()
        await super().startup(sockets=[])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._admission.stop()
        self._listening.close()
        # Before uvicorn's own patience ends, when it logs a traceback for each stalled request.
        asyncio.get_running_loop().call_later(_SECONDS_TO_FINISH, self._admission.close_all)
        await super().shutdown()
        self._admission.close_all()  # Uvicorn does not know of those in a handshake.
        await self._admission.wait_closed(_SECONDS_TO_FINISH)

    def _make_protocol(self, connection: AcceptedConnection) -> asyncio.Protocol:
        return _QuickProtocol(self.config, self.server_state, {STATE_KEY: connection})


class _ReportsLoss(asyncio.Protocol):
    """A mixin that tells admission control when the connection has closed."""

    app_state: dict[str, Any]

    def connection_lost(self, exc: Exception | None) -> None:
        self.app_state[STATE_KEY].lost.set()
        super().connection_lost(exc)


class _SlowProtocol(_ReportsLoss, H11Protocol):
    """Uvicorn's h11 protocol, for a client that has offered an upgrade."""


class _QuickProtocol(_ReportsLoss, HttpToolsProtocol):
    """Uvicorn's httptools protocol, with bounds on headers and on pipelined requests."""

    _earlier: Sequence[RequestResponseCycle] = ()
    """The requests that were unanswered when the last one was pipelined behind them."""
    # The rest are of the request that is arriving.
    _beginning = b""
    """What has come, up to the read in which its headers end."""
    _bytes_beside_body = 0
    _has_headers = _offers_upgrade = False

    def data_received(self, data: bytes) -> None:
        self._bytes_beside_body += len(data)
        if not self._has_headers:
            self._beginning += data
        super().data_received(data)
        most = _MOST_BYTES_BESIDE_A_BODY if self._has_headers else _MOST_BYTES_OF_HEADERS
        if self._bytes_beside_body > most:
            self.transport.abort()
        elif self._offers_upgrade:
            self._hand_over()

    def on_headers_complete(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            cycles = *self._earlier, self.cycle
            self._earlier = [cycle for cycle in cycles if not cycle.response_complete]
            if len(self._earlier) > _MOST_PIPELINED:
                raise ConnectionAbortedError  # The parser stops, and calls for a 400.
        self._has_headers, self._offers_upgrade = True, self.parser.should_upgrade()
        if not self._offers_upgrade:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_beside_body -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._offers_upgrade:
            self._beginning, self._bytes_beside_body, self._has_headers = b"", 0, False
            super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        if len(self._earlier) > _MOST_PIPELINED:
            self.transport.abort()  # A 400 would be taken for the answer to an earlier request.
        else:
            super().send_400_response(msg)

    def connection_lost(self, exc: Exception | None) -> None:
        # Uvicorn tells only the last request. An earlier one would write on, and log each failure.
        for cycle in self._earlier:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def _hand_over(self) -> None:
        """Pass the client to the slow parser, which rereads the request and declines to upgrade."""
        self.connections.discard(self)
        slow = _SlowProtocol(self.config, self.server_state, self.app_state)
        slow.connection_made(self.transport)
        self.transport.set_protocol(slow)
        slow.data_received(self._beginning)
