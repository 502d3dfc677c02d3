"""Large values that cross to each job once, and lie once in each host's memory.

The owner keeps the packed value in a memory file. A worker on its host is handed that file. A
worker elsewhere asks its supervisor, which fetches a copy and keeps it while any worker uses it.

Nothing here unpickles, so a supervisor need not import what does.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import weakref
from typing import TYPE_CHECKING

from roving._core import loop, routing
from roving._core.routing import Endpoint, here, job_of
from roving._core.wire import frames, sockets
from roving._core.wire.frames import Frame, FrameReader, Parts

if TYPE_CHECKING:
    import asyncio

CACHE = "shares"
_RELEASE = b"release"

_with_files: weakref.WeakSet[Stored] = weakref.WeakSet()


class Stored:
    """A copy of a packed value, ready to be sent to whoever asks.

    A large one is in a file, which its readers on this host map. Each file keeps a descriptor open,
    so once they have a quarter of `ulimit -n`, further values are sent as copies.
    """

    def __init__(self, parts: Parts) -> None:
        pieces, self._size = frames.join(parts)
        self._count = len(parts)
        self._parts: Parts = ()
        if self._size >= frames.LARGE and len(_with_files) < sockets.descriptor_limit() // 4:
            # A limit on file size holds for these files too. The socket still works.
            with contextlib.suppress(OSError):
                self._fd = frames.new_file(pieces)
                weakref.finalize(self, os.close, self._fd).atexit = False
                _with_files.add(self)
                return
        self._parts = frames.split(b"".join(pieces), self._count)

    async def send(self, stream: socket.socket, origin: str) -> None:
        if self._parts:
            return await routing.write(stream, self._parts)
        fd = os.dup(self._fd)
        if here.shares_host_with(origin):
            return await routing.send(stream, Frame.of_file(fd, self._size, self._count))
        return await routing.write(stream, frames.read_file(fd, self._size, self._count))

    async def serve(self, stream: socket.socket, origin: str) -> None:
        with stream, contextlib.suppress(OSError):
            await self.send(stream, origin)


def serve_cache() -> None:
    """In a supervisor: serve copies, and keep each while a worker that asked for it needs it."""
    copies: weakref.WeakValueDictionary[Endpoint, asyncio.Task[Stored]]
    copies = weakref.WeakValueDictionary()

    async def fetch(endpoint: Endpoint) -> Stored:
        with endpoint.connect() as stream:
            return Stored(await routing.read(FrameReader(stream)))

    async def serve(stream: socket.socket, origin: str) -> None:
        reader = FrameReader(stream)
        needed: dict[Endpoint, asyncio.Task[Stored]] = {}
        with stream, contextlib.suppress(EOFError, OSError):
            while True:
                request, *is_release = await routing.read(reader)
                endpoint = Endpoint(*json.loads(bytes(request)))
                if is_release:
                    needed.pop(endpoint, None)
                    continue
                needed[endpoint] = copies.get(endpoint) or loop.get().create_task(fetch(endpoint))
                copies[endpoint] = needed[endpoint]
                await (await needed[endpoint]).send(stream, origin)

    here.serve(serve, CACHE)


class _CacheClient:
    """A worker's stream to its supervisor's cache. One serves all values, to save descriptors."""

    _stream: socket.socket | None

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def fetch(self, endpoint: Endpoint) -> Parts:
        """Return the value at `endpoint`. Raises `EOFError` or `ConnectionError` if it is gone."""
        with self._lock:
            stream = self._stream = self._stream or Endpoint(job_of(here.address), CACHE).connect()
            try:
                frames.send(stream, [json.dumps(endpoint).encode()], False)
                return FrameReader(stream).read()
            except BaseException:
                self._stream = None
                stream.close()
                raise

    def release(self, endpoint: Endpoint) -> None:
        """Tell the supervisor that this worker no longer needs its copy, if it has one."""
        with self._lock, contextlib.suppress(ConnectionError):
            if self._stream:
                frames.send(self._stream, [json.dumps(endpoint).encode(), _RELEASE], False)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._stream = None


cache = _CacheClient()


def fetch(endpoint: Endpoint) -> Parts:
    """Return a stored value's parts. In a job, the supervisor keeps a copy for other workers."""
    if job_of(here.address) and not here.shares_host_with(endpoint.address):
        return cache.fetch(endpoint)
    with endpoint.connect() as stream:
        return FrameReader(stream).read()
