"""`BaseManager` and `SyncManager`, whose server is a Roving process."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterable
from multiprocessing import managers as standard
from typing import Any

from roving import _resources, _stdlib, synchronize
from roving._driver.node import Endpoint
from roving._errors import RovingError
from roving.connection import Connection, Pipe
from roving.context import check_context
from roving.managers import _transport
from roving.pool import Pool
from roving.process import Process


class BaseManager(standard.BaseManager):
    """With no `address`, it serves the processes of this run, on any host, and opens no port.

    With one, it listens there for any program that has the `authkey`, as the standard one does.
    """

    def __init__(
        self,
        address: Any = None,
        authkey: bytes | None = None,
        serializer: str = "pickle",
        ctx: object = None,
        *,
        shutdown_timeout: float = 1.0,
    ) -> None:
        self._method = check_context(ctx)
        self._is_in_run = serializer == "pickle" and (address is None or type(address) is Endpoint)
        serializer = _transport.SERIALIZER if self._is_in_run else serializer
        super().__init__(address, authkey, serializer, shutdown_timeout=shutdown_timeout)

    def start(
        self, initializer: Callable[..., object] | None = None, initargs: Iterable[Any] = ()
    ) -> None:
        """Start the server, sized by the `meta` of a registered class, and wait until it is up."""
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        make_server, classes = _stdlib.server_recipe(self)
        near, far = Pipe()
        target = _Serve(make_server, initializer, tuple(initargs))
        if needs := _resources.largest(filter(None, map(_resources.of, classes))):
            setattr(target, _resources.ATTRIBUTE, needs)
        process = Process(target=target, args=(far,))
        process._method = self._method
        process.name = process.name.replace("Process", type(self).__name__)
        with near:
            with far:
                process.start()
            try:
                address = near.recv()
            except EOFError:
                process.join()
                obituary = process._worker.obituary()
                raise RovingError(f"The manager could not start. {obituary}") from None
        if self._is_in_run:
            _transport.servers[address] = process._worker
        _stdlib.mark_manager_started(self, process, address)


class _Serve:
    def __init__(
        self, make_server: Callable[[], Any], initializer: Any, initargs: tuple[Any, ...]
    ) -> None:
        self._make_server, self._initializer, self._initargs = make_server, initializer, initargs

    def __call__(self, parent: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # It outlives Ctrl-C, for the clean-up.
        if self._initializer is not None:
            self._initializer(*self._initargs)
        server = self._make_server()
        with parent:
            parent.send(server.address)
        server.serve_forever()


class _Workshop:
    def make(self, kind: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return kind(*args, **kwargs)


def _made_in_manager(name: str) -> Any:
    """The standard manager's locks are threading's, which cannot know that a holder has died."""

    def make(self: SyncManager, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_run:
            return getattr(standard.SyncManager, name)(self, *args, **kwargs)
        return self._Workshop().make(getattr(synchronize, name), args, kwargs)

    make.__name__ = name
    return make


class SyncManager(BaseManager, standard.SyncManager):
    """The standard library's shared types."""

    _Workshop: Any

    Lock = _made_in_manager("Lock")
    RLock = _made_in_manager("RLock")
    Semaphore = _made_in_manager("Semaphore")
    BoundedSemaphore = _made_in_manager("BoundedSemaphore")
    Condition = _made_in_manager("Condition")
    Barrier = _made_in_manager("Barrier")


SyncManager.register("Pool", Pool, standard.PoolProxy)  # type: ignore[attr-defined]
SyncManager.register("_Workshop", _Workshop)


def Manager() -> SyncManager:
    """A `SyncManager` that has been started."""
    manager = SyncManager()
    manager.start()
    return manager
