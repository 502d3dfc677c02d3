"""Managers: a worker that holds Python objects, and proxies that call them from any host.

The server and the proxies are the standard library's. They look up their listener and client by the
name of a serializer, so Roving registers one that uses its own streams.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import signal
import socket
import threading
from collections.abc import Callable, ItemsView, Iterable, KeysView, ValuesView
from concurrent import futures
from multiprocessing import connection as standard_connection
from multiprocessing import managers as standard
from multiprocessing.managers import BaseProxy, RemoteError, SharedMemoryManager, Token
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from roving import _stdlib, synchronize
from roving._config import resources as _resources
from roving._core import in_flight, loop
from roving._core.in_flight import blame
from roving._core.routing import Endpoint, here
from roving._core.start_method import check_context
from roving._core.wire import pickling
from roving._core.wire.frames import snapshot
from roving._core.wire.pickling import CallOnLoad, unpack
from roving._errors import RovingError
from roving.connection import Connection, Pipe
from roving.pool import AsyncResult, Pool
from roving.pool._worker_main import KEYWORDS
from roving.process import Process

if TYPE_CHECKING:
    from roving._core.worker_handle import WorkerHandle

servers: WeakValueDictionary[Endpoint, WorkerHandle] = WeakValueDictionary()
"""The workers of the managers that this process started, by address."""
_kept_until_exit: list[object] = []


class _Serializer(str):
    """The transport's name. Unpickling it imports this module, so a proxy works anywhere."""

    __slots__ = ()

    def __reduce__(self) -> str:
        return "SERIALIZER"


SERIALIZER = _Serializer("roving")


class _ServerEnd(Connection):
    def send(self, obj: Any) -> None:
        kind, value = obj
        is_view = isinstance(value, ItemsView | KeysView | ValuesView)
        super().send((kind, list(value) if is_view else value))


class _ClientEnd(Connection):
    _server: Endpoint

    def _explain(self, kind: type[Exception], problem: str) -> Exception:
        return blame(servers.get(self._server), kind, "The proxy's manager has ended")


class _ManagerListener:
    def __init__(self, address: None, backlog: int) -> None:
        """Take the standard listener's arguments. Nothing is bound, and any number may wait."""
        self._callers: queue.SimpleQueue[tuple[socket.socket, str]] = queue.SimpleQueue()
        self.address = here.serve(lambda *caller: self._callers.put(caller))

    def accept(self) -> Connection:
        stream, origin = self._callers.get()
        return _ServerEnd(stream, same_host=here.shares_host_with(origin))


class _DeferredClient:
    """The connection of a proxy that is collected on the I/O thread, which must not wait."""

    def __init__(self, address: Endpoint, authkey: bytes) -> None:
        self._manager = address, authkey

    def send(self, request: tuple[Any, ...]) -> None:
        if request[1] != "decref":
            loop.refuse_to_wait()
        threading.Thread(target=self._tell, args=(request,), daemon=True).start()

    def recv(self) -> tuple[str, None]:
        return "#RETURN", None

    def _tell(self, request: tuple[Any, ...]) -> None:
        with contextlib.suppress(EOFError, OSError), _connect(*self._manager) as client:
            client.send(request)
            client.recv()


def _connect(address: Endpoint, authkey: bytes) -> Any:
    if loop.is_current():
        return _DeferredClient(address, authkey)
    client = _ClientEnd(address.connect(), same_host=here.shares_host_with(address.address))
    client._server = address
    standard_connection.answer_challenge(client, authkey)  # type: ignore[arg-type]
    standard_connection.deliver_challenge(client, authkey)  # type: ignore[arg-type]
    return client


def _reduce_proxy(proxy: Any) -> Any:
    """Pickle a proxy with an in-flight reference, so that its object outlives the journey."""
    if not _stdlib.proxy_uses(proxy, SERIALIZER):
        return NotImplemented
    held = [proxy]
    reference = in_flight.InFlightReference(lambda: _let_go(held))
    return _rebuild_proxy, (*proxy.__reduce__(), reference.endpoint)


def _let_go(held: list[object]) -> None:
    """Drop a proxy on a new thread, since dropping the last one waits for its manager."""
    try:
        threading.Thread(target=held.clear, name="roving-proxy", daemon=True).start()
    except RuntimeError:
        _kept_until_exit.append(held)


def _rebuild_proxy(rebuild: Any, args: tuple[Any, ...], reference: Endpoint) -> Any:
    proxy = rebuild(*args)
    _stdlib.hold_proxy(proxy)
    in_flight.claim(reference)
    return proxy


_stdlib.register_manager_transport(SERIALIZER, _ManagerListener, _connect)
pickling.reduce_with("multiprocessing.managers.BaseProxy", _reduce_proxy)


class BaseManager(standard.BaseManager):
    """A process that holds objects of the classes given to `register`, for proxies to call.

    Args:
        address: With None, the manager serves the processes of this run, on any host, and opens no
            port. With an address, it listens there for any program that has the `authkey`, as the
            standard one does.
        authkey: The key that clients must have. The default is the current process's.
        serializer: "pickle", or "xmlrpclib" for the standard library's other transport.
        ctx: A context from `get_context`, which fixes the server's start method.
        shutdown_timeout: The seconds that `shutdown` waits before it terminates the server.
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
        serializer = SERIALIZER if self._is_in_run else serializer
        super().__init__(address, authkey, serializer, shutdown_timeout=shutdown_timeout)

    def start(
        self, initializer: Callable[..., object] | None = None, initargs: Iterable[Any] = ()
    ) -> None:
        """Start the server, sized by the `meta` of the registered classes, and wait for it.

        Args:
            initializer: A function that the server calls first.
            initargs: The arguments of `initializer`.

        Raises:
            ProcessError: The manager has been started before.
            RovingError: The server ended before it was ready.
        """
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        make_server, classes = _stdlib.server_recipe(self)
        near, far = Pipe()
        target = functools.partial(_run_server, make_server, initializer, tuple(initargs))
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
                exit_message = process._worker.exit_message()
                raise RovingError(f"The manager could not start. {exit_message}") from None
        if self._is_in_run:
            servers[address] = process._worker
        _stdlib.mark_manager_started(self, process, address)


def _run_server(
    make_server: Callable[[], Any], initializer: Any, initargs: tuple[Any, ...], parent: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It outlives Ctrl-C, for the clean-up.
    if initializer is not None:
        initializer(*initargs)
    server = make_server()
    with parent:
        parent.send(server.address)
    server.serve_forever()


class _Factory:
    """Makes an object in the manager's process, so that it lives as long as the manager."""

    def make(self, kind: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return kind(*args, **kwargs)


def _made_in_manager(name: str) -> Any:
    """Return a method that makes one of Roving's locks, conditions or barriers in the manager.

    The standard manager's are those of `threading`, which cannot know that a holder has died.
    """

    def make(self: SyncManager, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_run:
            return getattr(standard.SyncManager, name)(self, *args, **kwargs)
        return self._Factory().make(getattr(synchronize, name), args, kwargs)

    make.__name__ = name
    make.__doc__ = f"Make a `{name}` that lives in the manager. It takes that class's arguments."
    return make


class SyncManager(BaseManager, standard.SyncManager):
    """A manager of the standard library's shared types, such as `dict`, `list` and `Queue`.

    It takes the arguments of `BaseManager`. Its locks, conditions and barriers are Roving's own,
    not proxies, unless it has an `address`.
    """

    _Factory: Any

    Lock = _made_in_manager("Lock")
    RLock = _made_in_manager("RLock")
    Semaphore = _made_in_manager("Semaphore")
    BoundedSemaphore = _made_in_manager("BoundedSemaphore")
    Condition = _made_in_manager("Condition")
    Barrier = _made_in_manager("Barrier")


SyncManager.register("Pool", Pool, standard.PoolProxy)  # type: ignore[attr-defined]
SyncManager.register("_Factory", _Factory)


def Manager() -> SyncManager:
    """Start a `SyncManager` and return it. Leaving a `with` block shuts it down.

    Raises:
        RovingError: The manager's process could not start.

    Example:
        >>> with roving.Manager() as manager, roving.Pool(1) as pool:
        ...     scores = manager.dict()
        ...     pool.apply(scores.update, ({"a": 1},))
        ...     scores["a"]
        1
    """
    manager = SyncManager()
    manager.start()
    return manager


class AsyncManager(SyncManager):
    """A manager whose proxies' calls return at once, each with an `AsyncResult`.

    Subclass it and `register` a class. Calls on one proxy run in order; calls on different proxies
    run side by side.

    Example:
        >>> class Texts(roving.managers.AsyncManager): ...
        >>> Texts.register("Text", str)
        >>> with Texts() as manager:
        ...     calls = [manager.Text(word).upper() for word in ("a", "b")]
        ...     [call.get() for call in calls]
        ['A', 'B']
    """

    @classmethod
    def register(cls, typeid: str, *args: Any, **kwargs: Any) -> None:
        """Add the method `typeid`, which makes an object and returns an `AsyncProxy` for it.

        The arguments are those of the standard `BaseManager.register`.
        """
        super().register(typeid, *args, **kwargs)
        if create := vars(cls).get(typeid):

            @functools.wraps(create)
            def create_async(self: AsyncManager, /, *args: Any, **kwargs: Any) -> AsyncProxy:
                return AsyncProxy(create(self, *args, **kwargs))

            setattr(cls, typeid, create_async)


class AsyncProxy:
    """A proxy whose methods return an `AsyncResult` in place of waiting."""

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

        def call(*args: Any, **kwargs: Any) -> AsyncResult[Any]:
            keywords = {key: _pickle_now(value) for key, value in kwargs.items()}
            result: AsyncResult[Any] = AsyncResult(None, method, KEYWORDS, None)
            self._caller.submit(_call_for, result, [*map(_pickle_now, args)], keywords)
            return result

        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncProxy, (self._proxy,)

    def __repr__(self) -> str:
        return f"<AsyncProxy for {self._proxy!r}>"


def _call_for(result: AsyncResult[Any], args: list[Any], keywords: dict[str, Any]) -> None:
    try:
        result._succeed(0, [result._function(*args, **keywords)], 0)
    except BaseException as error:
        result._fail(0, 1, error)


def _pickle_now(value: object) -> CallOnLoad:
    """Keep an argument as it is at the call, however long it waits to be sent."""
    return CallOnLoad(unpack, snapshot(in_flight.pack(value)[0]))


__all__ = [
    "AsyncManager",
    "BaseManager",
    "BaseProxy",
    "Manager",
    "RemoteError",
    "SharedMemoryManager",
    "SyncManager",
    "Token",
]


def __getattr__(name: str) -> Any:
    """Give the standard library's proxy classes, such as `DictProxy`, as they are."""
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(standard, name)
