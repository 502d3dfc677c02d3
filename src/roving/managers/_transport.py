"""The standard library's server and proxies, on Roving's streams.

They look their listener and client up by the name of a serializer, which is the seam used here.
"""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
from collections.abc import ItemsView, KeysView, ValuesView
from multiprocessing import connection as standard
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from roving import _stdlib
from roving._borrowers import blame
from roving._driver import loans, loop
from roving._driver.node import Endpoint, here
from roving._wire import pickling
from roving.connection import Connection

if TYPE_CHECKING:
    from roving._driver.worker import Worker

servers: WeakValueDictionary[Endpoint, Worker] = WeakValueDictionary()
"""The managers that this process started."""


_kept_until_exit: list[object] = []


class _Serializer(str):
    """Unpickling it imports this module, so a proxy works wherever it lands."""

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


class _Listener:
    def __init__(self, address: None, backlog: int) -> None:
        """There is nothing to bind, and no limit on how many may wait."""
        self._callers: queue.SimpleQueue[tuple[socket.socket, str]] = queue.SimpleQueue()
        self.address = here.serve(lambda *caller: self._callers.put(caller))

    def accept(self) -> Connection:
        stream, origin = self._callers.get()
        return _ServerEnd(stream, same_host=here.shares_host_with(origin))


class _Postponed:
    """For a proxy that is collected on the I/O thread, which cannot wait for the manager."""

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
        return _Postponed(address, authkey)
    client = _ClientEnd(address.connect(), same_host=here.shares_host_with(address.address))
    client._server = address
    standard.answer_challenge(client, authkey)  # type: ignore[arg-type]
    standard.deliver_challenge(client, authkey)  # type: ignore[arg-type]
    return client


def _reduce_proxy(proxy: Any) -> Any:
    """The standard pickle holds nothing, so the object can be freed before the pickle arrives."""
    if not _stdlib.proxy_uses(proxy, SERIALIZER):
        return NotImplemented
    held = [proxy]
    return _rebuild_proxy, (*proxy.__reduce__(), loans.Loan(lambda: _let_go(held)).endpoint)


def _let_go(held: list[object]) -> None:
    """Dropping the last proxy calls its manager, which the I/O thread must not wait for."""
    try:
        threading.Thread(target=held.clear, name="roving-proxy", daemon=True).start()
    except RuntimeError:
        _kept_until_exit.append(held)


def _rebuild_proxy(rebuild: Any, args: tuple[Any, ...], loan: Endpoint) -> Any:
    proxy = rebuild(*args)
    _stdlib.hold_proxy(proxy)
    loans.claim(loan)
    return proxy


_stdlib.register_manager_transport(SERIALIZER, _Listener, _connect)
pickling.reduce_with("multiprocessing.managers.BaseProxy", _reduce_proxy)
