"""The calling side of shared objects: a process's hold on one, and its calls to the maker."""

from __future__ import annotations

import contextlib
import itertools
import marshal
import os
import socket
import threading
import weakref
from collections.abc import Callable
from multiprocessing import current_process
from typing import Any, ClassVar, TypeVar

from roving._core import flush, in_flight, loop
from roving._core.in_flight import PATIENCE_SECONDS, Recipients
from roving._core.routing import Endpoint, here
from roving._core.shared import server
from roving._core.wire import frames, sockets
from roving._core.wire.frames import FrameReader, Parts
from roving._core.wire.pickling import Handle
from roving._errors import LockAbandoned, RovingError, WorkerLost

_T = TypeVar("_T")
_R = TypeVar("_R", bound="Reference")
_OWN = ("_client", "_recipients")
_ERRORS = {
    kind.__name__: kind
    for kind in (ValueError, RovingError, LockAbandoned, WorkerLost, threading.BrokenBarrierError)
}


def _own_title() -> str:
    return f"{current_process().name} (pid {os.getpid()} on {socket.gethostname()})"


class _Client:
    """This process's streams to one maker: a session, and one for each call in progress."""

    def __init__(self, address: str) -> None:
        self._address, self._pid = address, os.getpid()
        self._same_host = here.shares_host_with(address)
        self._idle: list[FrameReader] = []
        self._given_up: list[socket.socket] = []
        self._numbers = itertools.count()
        self._session = Endpoint(address, server.SESSION).connect()
        try:
            frames.send(self._session, [marshal.dumps(_own_title())], False)
            FrameReader(self._session).read()
        except BaseException:
            self._session.close()
            raise

    def call(self, request: tuple[Any, ...], parts: Parts) -> tuple[Any, Any, Parts, list[int]]:
        if loop.is_current():
            loop.refuse_to_wait()
        if self._given_up:
            self._wait_for_undoing()
        try:
            reader = self._idle.pop()
        except IndexError:
            reader = FrameReader(Endpoint(self._address, server.CALLS).connect())
        number = next(self._numbers)
        message, is_half_sent = [marshal.dumps((number, *request)), *parts], False
        try:
            if not frames.send_if_small(reader.sock, message):
                is_half_sent = True
                frames.Frame(message, self._same_host).write(reader.sock)
                is_half_sent = False
            head, *reply_parts = reader.read()
            value, failure, has_fds = marshal.loads(head)
            fds = sockets.receive_with(reader.sock, 1)[1] if has_fds else []
        except BaseException:
            # After Ctrl-C, a lock or an item may be on its way to a caller who will never see it.
            self._given_up.append(reader.sock)
            with contextlib.suppress(OSError):
                if is_half_sent:
                    reader.sock.shutdown(socket.SHUT_WR)
                else:
                    frames.send(reader.sock, [marshal.dumps((server.GIVE_UP, number))], False)
            raise
        # Ctrl-C is raised as a call returns, so `append` could lose the reply.
        self._idle += (reader,)
        return value, failure, reply_parts, fds

    def _wait_for_undoing(self) -> None:
        """Wait until the maker is done with interrupted calls, so as not to overtake them."""
        with contextlib.suppress(IndexError):  # None is left.
            while True:
                with self._given_up.pop() as sock, contextlib.suppress(ConnectionError):
                    while sock.recv(frames.LARGE):
                        pass

    def tell(self, message: str) -> None:
        with contextlib.suppress(OSError):
            frames.send(self._session, [marshal.dumps(message)], False)

    def has_ended(self) -> bool:
        return sockets.is_readable(self._session)

    def drop(self, key: str) -> None:
        if self._pid != os.getpid():
            return
        if self._address == here.address:  # The I/O thread may be the one that collected it.
            loop.call(server.drop, key, here.address)
        else:
            self.tell(key)


_clients: dict[str, _Client] = {}
_references: weakref.WeakValueDictionary[tuple[str, str], Any] = weakref.WeakValueDictionary()
_connecting = threading.RLock()


def _start_afresh() -> None:
    """A forked child takes a hold of its own on each object, when it first uses it."""
    global _connecting
    _connecting = threading.RLock()
    _clients.clear()
    for reference in _references.values():
        for name in (*_OWN, *reference._OWN):
            vars(reference).pop(name, None)
        reference._detach()


os.register_at_fork(after_in_child=_start_afresh)


def report_clean_exit() -> None:
    """Tell each maker that this process is ending as it meant to, and has not failed."""
    for client in list(_clients.values()):
        client.tell(server.CLEAN_EXIT)


class _SetUpOnUse:
    """Stands for an attribute that a fork has dropped. `__getattr__` would slow all the others."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, reference: Reference | None, kind: type | None = None) -> Any:
        if reference is None:
            return self
        with _connecting:
            if self._name not in vars(reference):
                reference._hold()
        return vars(reference)[self._name]


class Reference(Handle):
    """A process's hold on a shared object, and the base of the public queues and locks.

    A process has one reference to an object, however often it is sent there.
    """

    _OWN: ClassVar[tuple[str, ...]] = ()
    """The attributes that belong to this process, and are not pickled."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in (*_OWN, *cls._OWN):
            setattr(cls, name, _SetUpOnUse(name))

    def __init__(self, target: server.SharedObject) -> None:
        self._address, self._key, self._maker = here.address, target.key, _own_title()
        self._hold()

    def _attach(self, details: Any, fds: list[int]) -> None:
        """Set up the attributes in `_OWN`."""

    def _detach(self) -> None:
        """In a forked child: forget whatever else belonged to the parent."""

    def _hold(self) -> None:
        try:
            self._client = _connect(self._address)
        except (EOFError, ConnectionError):
            raise self._unreachable() from None
        self._recipients = Recipients()
        details, _, fds = self._exchange("hold")
        weakref.finalize(self, self._client.drop, self._key).atexit = False
        self._attach(details, fds)
        _references[self._address, self._key] = self

    def _call(self, operation: str, *args: object, timeout: float | None = None) -> Any:
        """Return the operation's answer, or None if there is none within `timeout`."""
        return self._exchange(operation, *args, timeout=timeout)[0]

    def _exchange(
        self, operation: str, *args: object, timeout: float | None = None, parts: Parts = ()
    ) -> tuple[Any, Parts, list[int]]:
        timeout = None if timeout is None else min(max(0.0, float(timeout)), threading.TIMEOUT_MAX)
        if flush.unsettled.pipes:
            flush.settle()
        request = self._key, operation, timeout, args
        try:
            value, failure, parts, fds = self._client.call(request, parts)
        except (EOFError, ConnectionError):
            raise self._unreachable() from None
        if failure:
            raise _ERRORS[failure[0]](failure[1])
        return value, parts, fds

    def _wait_for_others(
        self,
        attempt: Callable[[float | None], _T],
        timeout: float | None,
        what: str,
        own_threads_may: bool = True,
    ) -> _T:
        """Return `attempt(timeout)`, but end an endless wait once all who could help have died."""
        if timeout is not None or not self._recipients.may_be_lost():
            return attempt(timeout)
        while not (result := attempt(PATIENCE_SECONDS)):
            if (
                self._recipients.have_all_died()
                and not (own_threads_may and _has_other_threads())
                and self._call("count_holders") == 1
            ):
                if result := attempt(0):
                    break
                raise self._recipients.explain(WorkerLost, f"No one is left to {what}")
        return result

    def _unreachable(self) -> RovingError:
        return RovingError(
            f"This {type(self).__name__} lives in {self._maker}, which has ended or no longer has "
            "it. Make it in a process that outlives its users, such as the driver."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        own = (*_OWN, *self._OWN)
        state = {name: value for name, value in vars(self).items() if name not in own}
        travelling = in_flight.InFlightReference(lambda: self)
        self._recipients.add(travelling)
        return _rebuild, (travelling.endpoint, type(self), state)


def _has_other_threads() -> bool:
    threads = threading.enumerate()
    return sum(not thread.name.startswith("roving-") for thread in threads) > 1


def _connect(address: str) -> _Client:
    with _connecting:
        if address not in _clients:
            _clients[address] = _Client(address)
        return _clients[address]


def _rebuild(travelling: Endpoint, kind: type[_R], state: dict[str, Any]) -> _R:
    with _connecting:
        reference: _R | None = _references.get((state["_address"], state["_key"]))
        if reference is None:
            reference = kind.__new__(kind)
            vars(reference).update(state)
            reference._hold()
    in_flight.claim(travelling)
    return reference
