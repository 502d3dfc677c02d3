"""Large values that cross to each job once, and lie once in each host's memory.

The owner keeps the packed value in a memory file. A worker on its host is handed that file. A
worker elsewhere asks its supervisor, which fetches a copy and keeps it while any worker uses it.
"""

import json
import socket
import weakref
from collections.abc import Callable
from typing import Any

from roving._driver import loans
from roving._driver.node import Endpoint, here, job_of
from roving._driver.stored import CACHE, Stored
from roving._errors import RovingError
from roving._wire import frames, pickling
from roving._wire.frames import Parts, Reader
from roving._wire.handles import Handle

_loaded: dict[Endpoint, tuple[object, socket.socket | None]] = {}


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
        stream = (Endpoint(supervisor, CACHE) if cached else endpoint).connect()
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
