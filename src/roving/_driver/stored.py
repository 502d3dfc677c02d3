"""Packed values that wait to be fetched, from their owner or from a supervisor's cache.

Nothing here unpickles, so a supervisor need not import what does.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import weakref
from typing import TYPE_CHECKING

from roving._driver import loop, streams
from roving._driver.node import Endpoint, here
from roving._wire import frames, memory
from roving._wire.frames import Frame, Parts, Reader

if TYPE_CHECKING:
    import asyncio

CACHE = "shares"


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

    here.serve(serve, CACHE)
