"""Large values that cross to each job once, and lie once in each host's memory.

The owner keeps the packed value in a memory file. A worker on its host is handed that file. A
worker elsewhere asks its supervisor, which fetches a copy and keeps it while any worker uses it.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._driver import loans, loop, streams
from roving._driver.node import Endpoint, here, job_of
from roving._errors import RovingError
from roving._wire import frames, memory, pickling
from roving._wire.frames import Frame, Parts, Reader
from roving._wire.handles import Handle

if TYPE_CHECKING:
    import asyncio

_CACHE = "shares"

_loaded: dict[Endpoint, tuple[object, socket.socket | None]] = {}


class Stored:
    """A copy of a packed value, ready to be sent to whoever asks."""

    def __init__(self, parts: Parts) -> None:
        pieces, self._size = frames.join(parts)
        self._count = len(parts)
        self._parts: Parts = ()
        try:
            self._fd = memory.new_file(pieces)
        except OSError:  # A limit on file size holds for these files too. The socket still works.
            self._parts = frames.split(b"".join(pieces), self._count)
        else:
            weakref.finalize(self, os.close, self._fd).atexit = False

    async def send(self, stream: socket.socket, origin: str) -> None:
        if self._parts:
            return await streams.write(stream, self._parts)
        fd = os.dup(self._fd)
        if here.shares_host_with(origin):
            return await streams.send(stream, Frame.of_file(fd, self._size, self._count))
        return await streams.write(stream, frames.read_file(fd, self._size, self._count))

    async def serve(self, stream: socket.socket, origin: str) -> None:
        with stream, contextlib.suppress(OSError):
            await self.send(stream, origin)


class Shared(Handle):
    """Stands for a value: it is unpickled as the value itself. The value lives as long as this."""

    __slots__ = ("__weakref__", "_endpoint")

    def __init__(self, parts: Parts, lent: list[loans.Loan]) -> None:
        self._endpoint = here.serve(Stored(parts).serve)
        weakref.finalize(self, _withdraw, self._endpoint, lent).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, tuple(self._endpoint)

    def when_dropped(self, callback: Callable[[tuple[str, ...]], object]) -> None:
        """Call `callback` with what `forget` takes, once this handle is collected."""
        weakref.finalize(self, callback, tuple(self._endpoint)).atexit = False


def _withdraw(endpoint: Endpoint, lent: list[loans.Loan]) -> None:
    here.withdraw(endpoint)
    loans.end(lent)


def _load(address: str, key: str) -> object:
    endpoint = Endpoint(address, key)
    if endpoint not in _loaded:
        supervisor = job_of(here.address)
        cached = supervisor and not here.shares_host_with(address)
        stream = (Endpoint(supervisor, _CACHE) if cached else endpoint).connect()
        try:
            if cached:
                frames.send(stream, [json.dumps(endpoint).encode()], False)
            parts = Reader(stream).read()
        except (EOFError, ConnectionError):
            stream.close()
            raise RovingError(
                "A value from `pool.share` is gone. Keep its handle for as long as it is needed."
            ) from None
        if not cached:
            stream.close()
        _loaded[endpoint] = pickling.unpack(parts), stream if cached else None
    return _loaded[endpoint][0]


def forget(endpoint: tuple[str, str]) -> None:
    _, claim = _loaded.pop(Endpoint(*endpoint), (None, None))
    if claim:
        claim.close()


def serve_cache() -> None:
    """In a supervisor: serve copies. A worker keeps its stream open for as long as it needs one."""
    copies: weakref.WeakValueDictionary[Endpoint, asyncio.Task[Stored]]
    copies = weakref.WeakValueDictionary()

    async def fetch(endpoint: Endpoint) -> Stored:
        with endpoint.connect() as stream:
            return Stored(await streams.read(Reader(stream)))

    async def serve(stream: socket.socket, origin: str) -> None:
        with stream, contextlib.suppress(EOFError, OSError):
            (request,) = await streams.read(Reader(stream))
            endpoint = Endpoint(*json.loads(bytes(request)))
            copy = copies.get(endpoint) or loop.get().create_task(fetch(endpoint))
            copies[endpoint] = copy
            await (await copy).send(stream, origin)
            await streams.readable(stream)

    here.serve(serve, _CACHE)
