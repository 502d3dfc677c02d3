"""The driver's one port. A caller must knock, and then pass TLS, before it is heard at all.

A knock sent backwards asks for a parcel first. Streams that the driver itself has opened to its
jobs come in by the same door.
"""

import asyncio
import contextlib
import hmac
import socket
import weakref

from roving._driver import delivery, loop, ports, streams
from roving._driver.link import Link, Owner
from roving._settings import Settings
from roving._shipping.parcel import Parcel
from roving._wire import tls

HANDSHAKE_SECONDS = 10.0
MOST_STRANGERS = 256


class Listener:
    def __init__(
        self, host: str | None, credentials: tls.Credentials, owner: Owner, settings: Settings
    ) -> None:
        self._owner = owner
        self._knock = credentials.knock
        self._context = credentials.context(server=True)
        self._strangers: dict[socket.socket, bytes] = {}  # oldest first: what each has sent
        self.parcels: weakref.WeakValueDictionary[str, Parcel] = weakref.WeakValueDictionary()
        self.addresses: list[tuple[str, int]] = []
        if host:
            server, self.addresses = ports.listen(host, settings.interface, settings.ports)
            self._sock = loop.private(server)
            self._sock.setblocking(False)
            loop.call(self._listen)

    def _listen(self) -> None:
        loop.get().add_reader(self._sock, self._accept)

    def _accept(self) -> None:
        try:
            caller, _ = self._sock.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # Out of descriptors: the port stays readable, so do not spin on it.
            loop.get().remove_reader(self._sock)
            loop.get().call_later(0.1, self._listen)
            return
        # A job knocks at once, so a crowd of silent callers can only push out its own members.
        if len(self._strangers) >= MOST_STRANGERS:
            self._turn_away(next(iter(self._strangers)))
        self.adopt(caller)

    def adopt(self, caller: socket.socket) -> None:
        caller.setblocking(False)
        self._strangers[loop.private(caller)] = b""
        loop.get().add_reader(caller, self._hear, caller)
        loop.get().call_later(HANDSHAKE_SECONDS, self._turn_away, caller)

    def _hear(self, caller: socket.socket) -> None:
        try:
            data = caller.recv(tls.KNOCK_BYTES - len(self._strangers[caller]))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        knock = self._strangers[caller] = self._strangers[caller] + data
        if hmac.compare_digest(knock, self._knock):
            self._forget(caller)
            loop.spawn(self._admit(caller))
        elif hmac.compare_digest(knock, self._knock[::-1]):
            self._forget(caller)
            loop.spawn(self._deliver(caller))
        elif not data or len(knock) == tls.KNOCK_BYTES:
            self._turn_away(caller)

    async def _deliver(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError), caller:
            known = await delivery.deliver(caller, self._context, self.parcels, HANDSHAKE_SECONDS)
            await streams.readable(known)  # Unpacking may take longer than a stranger is given.
            self.adopt(known)

    async def _admit(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Link(self._owner, dialled=False),
                caller,
                ssl=self._context,
                ssl_handshake_timeout=HANDSHAKE_SECONDS,
            )

    def _forget(self, caller: socket.socket) -> None:
        del self._strangers[caller]
        loop.get().remove_reader(caller)

    def _turn_away(self, caller: socket.socket) -> None:
        if caller in self._strangers:
            self._forget(caller)
            caller.close()
