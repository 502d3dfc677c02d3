"""A port, with or without TLS, and the thread that serves it."""

import errno
import ipaddress
import logging
import socket
import ssl
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn, Self

from roving._core.loop import raise_descriptor_limit
from roving._errors import RovingError, UsageError

notices = logging.getLogger("roving")

_BACKLOG = 2048
_SECONDS_TO_START = 60
_SECONDS_TO_END = 4
# A call gives up the GIL at each read and write. While JAX traces an update, Python's own 5 ms
# would be the wait to get it back each time.
_SWITCH_SECONDS = 0.0005


class Address(NamedTuple):
    """Where a server listens, and the files of its TLS certificate if it has one."""

    host: str
    port: int
    certificate: str | None = None
    key: str | None = None
    """The key's file, unless the key is in the certificate's file."""


class HttpListener:
    """A listening port, and the thread that serves an application on it.

    The port is taken at once, so that a wrong one is refused before a run folder is touched.
    """

    def __init__(self, address: Address, offers_tls: bool = True) -> None:
        """Take the port. `offers_tls` says whether a warning may suggest the flags for TLS."""
        self._tls = _tls_context(address.certificate, address.key) if address.certificate else None
        self._socket = _listen(address.host, address.port)
        self._thread: threading.Thread | None = None
        self._switch_seconds = sys.getswitchinterval()
        self.ip, port = self._socket.getsockname()[:2]
        host = f"[{address.host}]" if ":" in address.host else address.host
        if ipaddress.ip_address(self.ip).is_unspecified:
            host = socket.gethostname()
        self.url = f"{'https' if self._tls else 'http'}://{host}:{port}"
        warn_if_exposed(self.ip, bool(self._tls), offers_tls)

    def serve(self, app: Callable[..., Awaitable[None]]) -> None:
        """Start serving `app` in a thread, and return once calls are being answered."""
        from roving._web.server import HttpServer

        raise_descriptor_limit()
        self._server = HttpServer(app, self._socket, self._tls)
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._thread = threading.Thread(target=self._server.run, name="roving-server", daemon=True)
        self._thread.start()
        deadline = time.monotonic() + _SECONDS_TO_START
        while not self._server.started:
            self.check(wait_seconds=0.005)
            if time.monotonic() > deadline:
                raise RovingError(
                    f"The server did not start within {_SECONDS_TO_START} s. Check this "
                    "machine's load, and run the same command again."
                )

    def check(self, wait_seconds: float = 0) -> None:
        """Raise `RovingError` if the server's thread has ended, or ends within `wait_seconds`."""
        if self._thread:
            self._thread.join(wait_seconds)
            if not self._thread.is_alive():
                raise RovingError(
                    f"The server at {self.url} has failed, with the error above. "
                    "Run the same command to start it again."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._thread:
            self._server.should_exit = True
            self._thread.join(_SECONDS_TO_END)
        self._socket.close()
        sys.setswitchinterval(self._switch_seconds)


def warn_if_exposed(ip: str, has_tls: bool, offers_tls: bool = True) -> None:
    if not (has_tls or ipaddress.ip_address(ip).is_loopback):
        advice = "Add --tls-cert and --tls-key, or keep" if offers_tls else "Keep"
        notices.warning(
            f"Listening on {ip} without TLS: whoever can watch the network can read the token and "
            f"every call. {advice} to 127.0.0.1 and use a tunnel."
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: where `localhost` is both, that is the one that every client tries.
        family, kind, protocol, _, place = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0]
        )
        # asyncio turns off Nagle's delay only for a socket that names its protocol.
        listening = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot listen on {host!r}: {error}. Give another --host.") from None
    try:
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listening.bind(place)
        listening.listen(_BACKLOG)
    except OSError as error:
        listening.close()
        advice = "Give another --port, or 0 for any that is free."
        if error.errno == errno.EADDRNOTAVAIL:
            advice = "Give one of this machine's addresses as --host."
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. {advice}"
        ) from None
    return listening


def _tls_context(certificate: str, key: str | None) -> ssl.SSLContext:
    def refuse_to_prompt() -> NoReturn:
        raise UsageError(f"The key in {key or certificate} has a password. Give one without.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except OSError as error:
        raise UsageError(
            f"Cannot use {' and '.join(filter(None, (certificate, key)))} for TLS: "
            f"{error.strerror}. Give a PEM certificate as --tls-cert, and its key as --tls-key."
        ) from None
    return context
