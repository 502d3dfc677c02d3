"""Sending a parcel to a starter, in a TLS session that leaves the connection usable afterwards.

asyncio's own TLS closes its socket, so this steps the session by hand, on the I/O thread.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable, Mapping
from typing import TypeVar

from roving._driver import loop, streams
from roving._shipping.parcel import Parcel
from roving._standalone.starter import SIZE_BYTES, tune

_DIGEST_BYTES = 64
_STEP_BYTES = 256 << 10

_T = TypeVar("_T")


async def deliver(
    sock: socket.socket, context: ssl.SSLContext, parcels: Mapping[str, Parcel], patience: float
) -> socket.socket:
    """Takes over `sock`, and returns its successor. Raises `OSError` if the caller is not ours."""
    tune(sock)
    with loop.private(context.wrap_socket(sock, True, do_handshake_on_connect=False)) as secure:
        async with asyncio.timeout(patience):
            await _finish(secure, secure.do_handshake)
        digest = await _finish(secure, secure.recv, _DIGEST_BYTES)
        if not (parcel := parcels.get(digest.decode("latin-1"))):
            raise ConnectionAbortedError
        await _finish(secure, secure.send, len(parcel.data).to_bytes(SIZE_BYTES))
        rest = memoryview(parcel.data)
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
            await streams.readable(secure)
        except ssl.SSLWantWriteError:
            await streams.writable(secure)
