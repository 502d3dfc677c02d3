"""`AsyncManager`, whose proxies' calls return at once."""

from __future__ import annotations

import functools
import multiprocessing
from concurrent import futures
from typing import Any

from roving._driver import loans
from roving._wire.frames import snapshot
from roving._wire.pickling import unpack
from roving.managers._managers import SyncManager


class AsyncManager(SyncManager):
    """Subclass it and `register` a class. Each call on a proxy returns a handle with `get()`.

    Calls on one proxy run in order; calls on different proxies run side by side.
    """

    @classmethod
    def register(cls, typeid: str, *args: Any, **kwargs: Any) -> None:
        super().register(typeid, *args, **kwargs)
        if create := vars(cls).get(typeid):

            @functools.wraps(create)
            def create_async(self: AsyncManager, /, *args: Any, **kwargs: Any) -> AsyncProxy:
                return AsyncProxy(create(self, *args, **kwargs))

            setattr(cls, typeid, create_async)


class PendingCall:
    def __init__(self, future: futures.Future[Any]) -> None:
        self._future = future

    def ready(self) -> bool:
        return self._future.done()

    def wait(self, timeout: float | None = None) -> None:
        futures.wait([self._future], timeout)

    def get(self, timeout: float | None = None) -> Any:
        """The call's result, or its exception."""
        self.wait(timeout)
        if not self.ready():
            raise multiprocessing.TimeoutError(f"No result after {timeout:g} s")
        return self._future.result()


class AsyncProxy:
    def __init__(self, proxy: Any) -> None:
        self._proxy = proxy
        # A proxy has a connection for each thread, and the server a thread for each connection.
        self._caller = futures.ThreadPoolExecutor(1, "roving-proxy")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._proxy, name)
        if not callable(method):
            return method

        def call(*args: Any, **kwargs: Any) -> PendingCall:
            now = [_Frozen(arg) for arg in args], {k: _Frozen(v) for k, v in kwargs.items()}
            return PendingCall(self._caller.submit(method, *now[0], **now[1]))

        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncProxy, (self._proxy,)

    def __repr__(self) -> str:
        return f"<AsyncProxy for {self._proxy!r}>"


class _Frozen:
    """An argument as it was at the call, however long it waits to be sent."""

    def __init__(self, value: object) -> None:
        self._parts = snapshot(loans.pack(value)[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (self._parts,)
