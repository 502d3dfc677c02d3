"""The driver's one port, at which its jobs call.

A caller must send a secret preamble, and then pass TLS, before it is heard at all. The preamble
sent backwards asks for the code bundle first. Streams that the driver itself has opened to its jobs
are adopted, and pass the same checks.

A job is given nothing but a *join script*, and uses one connection for both the code and its link.
So a forwarded job costs one stream, and the file that `roving invite` writes is just such a script.
"""

import asyncio
import contextlib
import dataclasses
import errno
import hmac
import socket
import ssl
import weakref
from collections.abc import Callable, Mapping
from typing import TypeVar

from roving import _tls
from roving._bundle import programs
from roving._bundle.bundle import Bundle
from roving._bundle.credentials import JOIN_SCRIPT
from roving._config import Settings
from roving._core import loop, reporting, routing, versions
from roving._core.link import Link, Message
from roving._core.wire.by_value import PYTHON
from roving._errors import RovingError, unknown
from roving._interpreter import HOME
from roving._runner.bootstrap import SIZE_BYTES, tune
from roving.backends import EVERY_ADDRESS


def listen(host: str, interface: str, ports: str) -> tuple[socket.socket, list[tuple[str, int]]]:
    """Return a listening socket, and the addresses at which to try it, the likeliest first."""
    hosts = _own_addresses(interface) if host == EVERY_ADDRESS else [host]
    if interface and host == EVERY_ADDRESS:
        host, hosts = hosts[0], hosts[:1]
    first, last = map(int, (ports or "0-0").split("-"))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first, last + 1):
        try:
            server = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise RovingError(f"Cannot listen at {host}:{port}: {error.strerror}.") from None
        else:
            return server, [(each, server.getsockname()[1]) for each in hosts]
    raise RovingError(f"Every port from {first} to {last} is taken. Widen the setting `ports`.")


def _own_addresses(interface: str) -> list[str]:
    """List this machine's addresses, loopback last, since elsewhere it means another machine."""
    import psutil

    found = {
        name: addresses
        for name, each in psutil.net_if_addrs().items()
        if (addresses := [a.address for a in each if a.family == socket.AF_INET])
    }
    everything = {address for addresses in found.values() for address in addresses}
    if not interface:
        return sorted(everything, key=lambda address: (address.startswith("127."), address))
    if interface not in {*found, *everything}:
        raise unknown(f"interface of {socket.gethostname()}", interface, found)
    return found.get(interface, [interface])


_DIGEST_BYTES = 64
_STEP_BYTES = 256 << 10

_T = TypeVar("_T")


async def upload_bundle(
    sock: socket.socket, context: ssl.SSLContext, bundles: Mapping[str, Bundle], patience: float
) -> socket.socket:
    """Send a job the bundle that it asks for, in a TLS session that leaves `sock` connected.

    asyncio's own TLS closes its socket, so this steps the session by hand. It takes over `sock`,
    and returns a plain socket on the same connection. Raises `OSError` if the caller is not ours.
    """
    tune(sock)
    with loop.private(context.wrap_socket(sock, True, do_handshake_on_connect=False)) as secure:
        async with asyncio.timeout(patience):
            await _finish(secure, secure.do_handshake)
        digest = await _finish(secure, secure.recv, _DIGEST_BYTES)
        if not (bundle := bundles.get(digest.decode("latin-1"))):
            raise ConnectionAbortedError
        await _finish(secure, secure.send, len(bundle.data).to_bytes(SIZE_BYTES))
        rest = memoryview(bundle.data)
        while rest:
            rest = rest[await _finish(secure, secure.send, rest[:_STEP_BYTES]) :]
            await asyncio.sleep(0)  # Other jobs' pings must get through.
        await _finish(secure, secure.unwrap)
        plain = socket.socket(fileno=secure.detach())
    plain.setblocking(False)
    return loop.private(plain)


async def _finish(secure: ssl.SSLSocket, step: Callable[..., _T], *arguments: object) -> _T:
    while True:
        try:
            return step(*arguments)
        except ssl.SSLWantReadError:
            await routing.readable(secure)
        except ssl.SSLWantWriteError:
            await routing.writable(secure)


HANDSHAKE_SECONDS = 10.0
MOST_PENDING = 256


class JobListener:
    """Accepts connections from the jobs that were given its join script, and from no one else.

    `on_hello(link, message)` is called on the I/O thread, and gives the link its owner.
    """

    def __init__(
        self, host: str | None, settings: Settings, on_hello: Callable[[Link, Message], None]
    ) -> None:
        self._lost_after, self._on_hello = settings.lost_after, on_hello
        own, self.job_credentials = _tls.issue()
        self._preamble, self._context = own.preamble, own.context(server=True)
        self._pending: dict[socket.socket, bytes] = {}  # oldest first: what each has sent
        self._bundles: weakref.WeakValueDictionary[str, Bundle] = weakref.WeakValueDictionary()
        self.addresses: list[tuple[str, int]] = []
        if host:
            server, self.addresses = listen(host, settings.interface, settings.ports)
            self._sock = loop.private(server)
            self._sock.setblocking(False)
            loop.call(self._listen)
        reporting.serve()
        versions.serve()

    def join_script(
        self, bundle: Bundle | None, jobs_name: str = "", first_port: int = 0, role: str = ""
    ) -> bytes:
        """Return the bootstrap, with a call that has this driver's addresses and a secret key.

        With no addresses, the job waits to be called. With no `jobs_name`, it joins as an external
        worker. The job of a `role` exchanges no pickles, and so may have any Python.
        """
        if bundle:
            self._bundles[bundle.digest] = bundle
        fields = {
            "driver": routing.here.address,
            "python": "" if role else PYTHON,
            "credentials": dataclasses.asdict(self.job_credentials),
            "preamble": self._preamble.hex(),
            "lost_after": self._lost_after,
            "bundle": bundle and bundle.digest,
            "home": None if bundle else HOME,
            "then": "roving._runner.replica_agent" if role else "roving._core.supervisor",
            "addresses": self.addresses,
            "jobs_name": jobs_name,
            "first_port": first_port,
        }
        heading = f"{JOIN_SCRIPT} a run of Roving. Whoever holds it can run code in that run."
        bootstrap = programs.definition("roving._runner.bootstrap")
        # The fields have a line of their own, so that no traceback shows the key.
        return f"{heading}\n{bootstrap}fields = {fields!a}\nmain(fields)\n".encode()

    def on_message(self, link: Link, message: Message) -> None:
        self._on_hello(link, message)

    def on_link_closed(self, link: Link) -> None:
        """The link never said which job it was, so there is nothing to undo."""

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
        # A job sends its preamble at once, so silent callers can only push out each other.
        if len(self._pending) >= MOST_PENDING:
            self._reject(next(iter(self._pending)))
        self.adopt(caller)

    def adopt(self, caller: socket.socket) -> None:
        """Take a new connection, which is pending until it has sent the preamble."""
        caller.setblocking(False)
        self._pending[loop.private(caller)] = b""
        loop.get().add_reader(caller, self._read_preamble, caller)
        loop.get().call_later(HANDSHAKE_SECONDS, self._reject, caller)

    def _read_preamble(self, caller: socket.socket) -> None:
        try:
            data = caller.recv(_tls.PREAMBLE_BYTES - len(self._pending[caller]))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        preamble = self._pending[caller] = self._pending[caller] + data
        if hmac.compare_digest(preamble, self._preamble):
            self._forget(caller)
            loop.spawn(self._start_link(caller))
        elif hmac.compare_digest(preamble, self._preamble[::-1]):
            self._forget(caller)
            loop.spawn(self._upload(caller))
        elif not data or len(preamble) == _tls.PREAMBLE_BYTES:
            self._reject(caller)

    async def _upload(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError), caller:
            known = await upload_bundle(caller, self._context, self._bundles, HANDSHAKE_SECONDS)
            await routing.readable(known)  # Unpacking may take longer than a new caller is given.
            self.adopt(known)

    async def _start_link(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Link(self, dialled=False),
                caller,
                ssl=self._context,
                ssl_handshake_timeout=HANDSHAKE_SECONDS,
            )

    def _forget(self, caller: socket.socket) -> None:
        del self._pending[caller]
        loop.get().remove_reader(caller)

    def _reject(self, caller: socket.socket) -> None:
        if caller in self._pending:
            self._forget(caller)
            caller.close()
