"""Keeps an object that lives in one process alive while its pickle travels.

Whoever pickles a pipe's end, a queue or a lock holds an in-flight reference to it, until the
unpickler has a hold of its own and claims the reference. A sender ends the references of a pickle
that will never arrive, since an unclaimed end would keep its pipe open for ever.

The references also record which workers an object was sent to. So a wait that only those workers
could end raises an error once they have died, and the error says how they died.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from roving._core import loop
from roving._core.routing import Endpoint, here
from roving._core.wire import pickling
from roving._errors import WorkerLost

if TYPE_CHECKING:
    from roving._core.spawn import WorkerExit
    from roving._core.worker_handle import WorkerHandle

_T = TypeVar("_T")


class InFlightReference:
    """A hold on an object whose pickle has not arrived yet.

    It calls `on_end` when it is claimed; or, if it is `reusable`, only when its sender ends it.
    """

    def __init__(self, on_end: Callable[[], object]) -> None:
        self.reusable = False
        self.recipient: WorkerHandle | None = None
        self._on_end: Callable[[], object] | None = on_end
        self.endpoint = here.serve(self._on_claim)
        if _packing.references is not None:
            _packing.references.append(self)

    @property
    def ending(self) -> WorkerExit | None:
        return self.recipient.ending if self.recipient else None

    def _on_claim(self, stream: socket.socket, origin: str) -> None:
        stream.close()
        if not self.reusable:
            self._end()

    def _end(self) -> None:
        here.withdraw(self.endpoint)
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end()


def claim(reference: Endpoint) -> None:
    """In the unpickler: tell the sender that the object has arrived."""
    reference.connect().close()


def end(references: Iterable[InFlightReference]) -> None:
    """In the sender: give up the references of a pickle that will not be unpickled again."""
    for reference in references:
        loop.call(reference._end)


class _Packing(threading.local):
    references: list[InFlightReference] | None = None


_packing = _Packing()


def record(
    pickle: Callable[[Any], _T], value: object, reusable: bool = False
) -> tuple[_T, list[InFlightReference]]:
    """Return `pickle(value)`, and the references that it made. They are ended if it raises."""
    outer = _packing.references
    references: list[InFlightReference] = []
    _packing.references = references
    try:
        pickled = pickle(value)
    except BaseException:
        end(references)
        raise
    finally:
        _packing.references = outer
    for reference in references:
        reference.reusable = reusable
    return pickled, references


pack = functools.partial(record, pickling.pack)


PATIENCE_SECONDS = 0.25
"""How often a wait with no timeout checks whether anyone is left to end it."""
# A process's sockets close a moment before its parent learns how it ended.
_SECONDS_FOR_CAUSE = 0.5


class Recipients:
    """The workers that were given a pipe's end or a shared object, and what became of them."""

    def __init__(self, waiter: socket.socket | None = None) -> None:
        """Have waits on `waiter` wake now and then, once there is a recipient to check on."""
        self._waiter = weakref.ref(waiter) if waiter else lambda: None
        self._references: list[InFlightReference] = []
        self._untraceable = False

    def add(self, reference: InFlightReference) -> None:
        self._untraceable |= any(earlier.recipient is None for earlier in self._references)
        alive = [old for old in self._references if old.recipient and not old.ending]
        self._references = [*self._failed()[:1], *alive, reference]
        if waiter := self._waiter():
            # A blocked call then raises `BlockingIOError`, which costs a quick one nothing.
            patience = struct.pack("@ll", 0, int(PATIENCE_SECONDS * 1e6))
            with contextlib.suppress(OSError):  # It is closed.
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    waiter.setsockopt(socket.SOL_SOCKET, option, patience)

    def may_be_lost(self) -> bool:
        """Whether this is the main thread, and every recipient is a `Process` that it started.

        Another thread may be waiting for the child that the main one will start next.
        """
        in_main_thread = threading.current_thread() is threading.main_thread()
        return bool(self._references) and not self._untraceable and in_main_thread

    def have_all_died(self) -> bool:
        """Whether the recipients have all ended, and at least one by failing."""
        ended = all(reference.ending for reference in self._references)
        return ended and self.may_be_lost() and bool(self._failed())

    def explain(self, kind: type[Exception], problem: str) -> Exception:
        """Return an error about `problem` that says how a recipient ended, if one has."""
        suspects = self._failed() if self.have_all_died() else self._references
        error = blame(suspects[-1].recipient if suspects else None, kind, problem)
        if not error.__cause__:
            self._references = []  # It closed its end and lives on: do not wait for it again.
        return error

    def _failed(self) -> list[InFlightReference]:
        return [each for each in self._references if each.ending and each.ending.exitcode]


def blame(worker: WorkerHandle | None, kind: type[Exception], problem: str) -> Exception:
    """Return an error of `kind`, whose cause is the worker's end if that has just come."""
    if not worker or not worker.wait(_SECONDS_FOR_CAUSE):
        error = kind(f"{problem}.")
        error.__cause__ = None
    else:
        error = kind(f"{problem}: {worker.exit_message()}")
        error.__cause__ = WorkerLost(f"{worker} has ended.")
    return error
