"""`Pool.share`: a value that is sent once to each job, and unpickled once by each worker.

`large_values` carries the bytes. This is the part that unpickles, which a supervisor never imports.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from roving._core import in_flight
from roving._core.large_values import Stored, cache, fetch
from roving._core.routing import Endpoint, here
from roving._core.wire import pickling
from roving._core.wire.frames import Parts
from roving._core.wire.pickling import Handle
from roving._errors import RovingError

OnDrop = Callable[[tuple[str, ...]], object]
"""Tells the workers to forget the shared value at an endpoint."""


_loaded: dict[Endpoint, object] = {}


class Shared(Handle):
    """A handle that is unpickled as the value that it stands for, and keeps that alive."""

    __slots__ = ("__weakref__", "endpoint")

    def __init__(
        self, parts: Parts, references: list[in_flight.InFlightReference], on_drop: OnDrop
    ) -> None:
        self.endpoint = here.serve(Stored(parts).serve)
        weakref.finalize(self, _withdraw, self.endpoint, references).atexit = False
        weakref.finalize(self, on_drop, tuple(self.endpoint)).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, tuple(self.endpoint)


def _withdraw(endpoint: Endpoint, references: list[in_flight.InFlightReference]) -> None:
    here.withdraw(endpoint)
    in_flight.end(references)


def load_copy(endpoint: Endpoint) -> object:
    """Return a new copy of a shared value, whose pages are copied only when written to."""
    _loaded[endpoint] = None  # So that `forget` releases it.
    return pickling.unpack(fetch(endpoint))


def _load(address: str, key: str) -> object:
    endpoint = Endpoint(address, key)
    if endpoint not in _loaded:
        try:
            parts = fetch(endpoint)
        except (EOFError, ConnectionError):
            raise RovingError(
                "A value from `pool.share` is gone. Keep its handle for as long as it is needed."
            ) from None
        _loaded[endpoint] = pickling.unpack(parts)
    return _loaded[endpoint]


def forget(endpoint: tuple[str, str]) -> None:
    """In a worker: let go of a value whose handle has been dropped."""
    if (key := Endpoint(*endpoint)) in _loaded:
        del _loaded[key]
        cache.release(key)
