"""The calling side of shared objects: a process's hold on one, and its calls to the maker."""

from __future__ import annotations

import contextlib
import itertools
import marshal
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing import current_process
from typing import Any, ClassVar, TypeVar

from roving._core import flush, in_flight, loop
from roving._core.in_flight import PATIENCE_SECONDS, Recipients
from roving._core.routing import Endpoint, here, job_of
from roving._core.shared import server, session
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


def _parent(address: str) -> str:
    return address.rpartition("/")[0]


class Client:
    """This process's streams to one maker: a session, and one for each call in progress."""

    def __init__(self, address: str) -> None:
        self._address, self._pid = address, os.getpid()
        self._same_host = here.shares_host_with(address)
        self._idle: list[FrameReader] = []
        self._given_up: list[socket.socket] = []
        self._numbers = itertools.count()
        self.round_trip = math.inf
        """The seconds that the quickest call has taken."""
        # A process that its supervisor started sends its results, too, over the link.
        job = job_of(here.address)
        self._is_in_order = (job, address) == (_parent(here.address), _parent(job))
        self._settling = threading.RLock()
        self.session = session.Writer(Endpoint(address, flush.SESSION).connect())
        self.tell(server.TITLE, _own_title())

    def post(self, key: str, operation: str, *args: object, parts: Parts = ()) -> None:
        """Have an operation carried out, and wait for no answer."""
        self._settle_others(by_link=False)  # A link keeps no order among sessions.
        pieces = list(map(frames.flat, parts))
        try:
            self.session.send((server.POST, key, operation, args, pieces))
        finally:
            with self._settling:
                flush.note_post(self.settle, self._is_in_order)

    def settle(self) -> None:
        """Wait until the maker has carried out this process's posts, or has gone."""
        try:
            self._call(("", "", None, ()), ())
        except (EOFError, ConnectionError):
            self._note_settled(self.session.position)

    def call(
        self, key: str, operation: str, *args: object, timeout: float | None, parts: Parts = ()
    ) -> tuple[Any, Parts, list[int]]:
        """Return an operation's answer, with its parts and descriptors, or raise its error."""
        if flush.may_be_unsettled:
            self._settle_others(by_link=not self._same_host)
        value, failure, parts, fds = self._call((key, operation, timeout, args), parts)
        if failure:
            raise _ERRORS[failure[0]](failure[1])
        return value, parts, fds

    def _settle_others(self, by_link: bool) -> None:
        flush.settle_pipes()
        flush.settle_posts(by_link, except_for=self.settle)

    def _note_settled(self, position: int) -> None:
        with self._settling:
            if position == self.session.position:
                (flush.posts_in_order if self._is_in_order else flush.posts).discard(self.settle)

    def _call(self, request: tuple[Any, ...], parts: Parts) -> tuple[Any, Any, Parts, list[int]]:
        if loop.is_current():
            loop.refuse_to_wait()
        if self._given_up:
            self._wait_for_undoing()
        position = self.session.position
        self.session.flush()
        try:
            reader = self._idle.pop()
        except IndexError:
            reader = FrameReader(Endpoint(self._address, server.CALLS).connect())
        number, began = next(self._numbers), time.monotonic()
        message, is_half_sent = [marshal.dumps((number, position, *request)), *parts], False
        try:
            if not frames.send_if_small(reader.sock, message):
                is_half_sent = True
                frames.Frame(message, self._same_host).write(reader.sock)
                is_half_sent = False
            head, *reply_parts = reader.read()
            value, failure, has_fds = marshal.loads(head)
            fds = sockets.receive_with(reader.sock, 1)[1] if has_fds else []
            if not self._same_host:
                self.round_trip = min(self.round_trip, time.monotonic() - began)
                self._note_settled(position)
        except BaseException:
            # After Ctrl-C, a lock or an item may be on its way to a caller who will never see it.
            self._given_up.append(reader.sock)
            with contextlib.suppress(OSError):
                if is_half_sent:
                    reader.sock.shutdown(socket.SHUT_WR)
                    self.tell(server.GIVE_UP, number)  # A link may be carrying all of it still.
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

    def tell(self, kind: str, value: object = None) -> None:
        with contextlib.suppress(OSError):
            self.session.send((kind, value))

    def has_ended(self) -> bool:
        return self.session.poll()

    def drop(self, key: str) -> None:
        if self._pid != os.getpid():
            return
        if self._address == here.address:  # The I/O thread may be the one that collected it.
            loop.call(server.drop, key, here.address)
        else:
            self.tell(server.DROP, key)


_clients: dict[str, Client] = {}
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
        self._client = connect(self._address)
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
        try:
            return self._client.call(self._key, operation, *args, timeout=timeout, parts=parts)
        except (EOFError, ConnectionError):
            raise self._unreachable() from None

    def _post(self, operation: str, *args: object, parts: Parts = ()) -> None:
        try:
            self._client.post(self._key, operation, *args, parts=parts)
        except ConnectionError:
            raise self._unreachable() from None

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


def connect(address: str) -> Client:
    with _connecting:
        if address not in _clients:
            _clients[address] = Client(address)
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
