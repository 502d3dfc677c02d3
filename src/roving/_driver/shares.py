"""Large values that cross to each job once, and lie once in each host's memory.

The owner keeps the packed value in a memory file. A worker on its host is handed that file. A
worker elsewhere asks its supervisor, which fetches a copy and keeps it while any worker uses it.
"""

import weakref
from collections.abc import Callable
from typing import Any

from roving._driver import loans
from roving._driver.node import Endpoint, here, job_of
from roving._driver.stored import Stored, cache
from roving._errors import RovingError
from roving._wire import pickling
from roving._wire.frames import Parts, Reader
from roving._wire.handles import Handle

_loaded: dict[Endpoint, object] = {}


class Shared(Handle):
    """Stands for a value: it is unpickled as the value itself. The value lives as long as this."""

    __slots__ = ("__weakref__", "endpoint")

    def __init__(self, parts: Parts, lent: list[loans.Loan]) -> None:
        self.endpoint = here.serve(Stored(parts).serve)
        weakref.finalize(self, _withdraw, self.endpoint, lent).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, tuple(self.endpoint)

    def when_dropped(self, callback: Callable[[tuple[str, ...]], object]) -> None:
        """Call `callback` with what `forget` takes, once this handle is collected."""
        weakref.finalize(self, callback, tuple(self.endpoint)).atexit = False


def _withdraw(endpoint: Endpoint, lent: list[loans.Loan]) -> None:
    here.withdraw(endpoint)
    loans.end(lent)


def fetch(endpoint: Endpoint) -> Parts:
    """A stored value's parts. In a job, the supervisor keeps a copy for its other workers."""
    if job_of(here.address) and not here.shares_host_with(endpoint.address):
        return cache.fetch(endpoint)
    with endpoint.connect() as stream:
        return Reader(stream).read()


def load_copy(endpoint: Endpoint) -> object:
    """A new copy of a shared value, whose pages are copied only when they are written to."""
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
    if (key := Endpoint(*endpoint)) in _loaded:
        del _loaded[key]
        cache.release(key)
