"""Keeps an object that lives in one process alive while its pickle travels.

Whoever pickles a pipe's end, a queue or a lock holds it on loan, until the unpickler has a hold of
its own and claims the loan. A sender ends the loans of a pickle that will never arrive, since an
unclaimed end would keep its pipe open for ever.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from roving._core import loop
from roving._core.routing import Endpoint, here
from roving._core.wire import pickling
from roving._core.wire.frames import Parts

if TYPE_CHECKING:
    from roving._core.worker_handle import Worker


class InFlightReference:
    """Calls `on_end` when it is claimed; or, if `reusable`, only when its sender ends it."""

    def __init__(self, on_end: Callable[[], object]) -> None:
        self.reusable = False
        self.borrower: Worker | None = None
        self._on_end: Callable[[], object] | None = on_end
        self.endpoint = here.serve(self._on_claim)
        if _packing.loans is not None:
            _packing.loans.append(self)

    def _on_claim(self, stream: socket.socket, origin: str) -> None:
        stream.close()
        if not self.reusable:
            self._end()

    def _end(self) -> None:
        here.withdraw(self.endpoint)
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end()


def claim(loan: Endpoint) -> None:
    loan.connect().close()


def end(loans: Iterable[InFlightReference]) -> None:
    for loan in loans:
        loop.call(loan._end)


class _Packing(threading.local):
    loans: list[InFlightReference] | None = None


_packing = _Packing()


@contextlib.contextmanager
def recording(reusable: bool) -> Iterator[list[InFlightReference]]:
    """The loans that are made while this lasts. They are ended if it ends in an error."""
    outer = _packing.loans
    _packing.loans = loans = list[InFlightReference]()
    try:
        yield loans
    except BaseException:
        end(loans)
        raise
    finally:
        _packing.loans = outer
    for loan in loans:
        loan.reusable = reusable


def pack(value: object, reusable: bool = False) -> tuple[Parts, list[InFlightReference]]:
    """`value` packed, and the loans that this made. `recording` would be too slow for this."""
    outer = _packing.loans
    loans: list[InFlightReference] = []
    _packing.loans = loans
    try:
        parts = pickling.pack(value)
    except BaseException:
        end(loans)
        raise
    finally:
        _packing.loans = outer
    for loan in loans:
        loan.reusable = reusable
    return parts, loans
