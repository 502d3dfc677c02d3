"""Uvicorn's quick HTTP parser, less two faults that its slow one does not have.

It drops the body of a request that offers an upgrade, as Java's HttpClient and `curl --http2` do.
And it keeps headers of any length, before the token has been looked at.
"""

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_BYTES_BESIDE_A_BODY = 1 << 20


class HttpProtocol(HttpToolsProtocol):
    # All are of the request that is arriving.
    _beginning = b""
    """What has come, up to the read in which its headers end."""
    _bytes_beside_body = 0
    _has_headers = _offers_upgrade = False

    def data_received(self, data: bytes) -> None:
        self._bytes_beside_body += len(data)
        if not self._has_headers:
            self._beginning += data
        super().data_received(data)
        if self._bytes_beside_body > _MOST_BYTES_BESIDE_A_BODY:
            self.transport.abort()
        elif self._offers_upgrade:
            self._hand_over()

    def on_headers_complete(self) -> None:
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

    def _hand_over(self) -> None:
        """The slow parser reads this request again, declines the offer, and keeps the client."""
        self.connections.discard(self)
        slow = H11Protocol(self.config, self.server_state, self.app_state)
        slow.connection_made(self.transport)
        self.transport.set_protocol(slow)
        slow.data_received(self._beginning)
