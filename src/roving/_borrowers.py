"""Which workers were given a pipe's end or a queue, so that a wait can say what became of them."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import weakref
from typing import TYPE_CHECKING

from roving._driver.loans import Loan
from roving._errors import WorkerLost

if TYPE_CHECKING:
    from roving._driver.worker import Worker

PATIENCE_SECONDS = 0.25
# A process's sockets close a moment before its parent learns how it ended.
_SECONDS_FOR_CAUSE = 0.5


class Borrowers:
    def __init__(self, waiter: socket.socket | None = None) -> None:
        """Waits on `waiter` will wake now and then, once there is a borrower to check on."""
        self._waiter = weakref.ref(waiter) if waiter else lambda: None
        self._loans: list[Loan] = []
        self._untraceable = False

    def add(self, loan: Loan) -> None:
        self._untraceable |= any(earlier.borrower is None for earlier in self._loans)
        alive = [old for old in self._loans if old.borrower and not old.borrower.ending]
        self._loans = [*self._failed()[:1], *alive, loan]
        if waiter := self._waiter():
            # A blocked call then raises `BlockingIOError`, which costs a quick one nothing.
            patience = struct.pack("@ll", 0, int(PATIENCE_SECONDS * 1e6))
            with contextlib.suppress(OSError):  # It is closed.
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    waiter.setsockopt(socket.SOL_SOCKET, option, patience)

    def may_be_lost(self) -> bool:
        """Whether this is the main thread, and every borrower is a `Process` that it started.

        Another thread may be waiting for the child that the main one will start next.
        """
        in_main_thread = threading.current_thread() is threading.main_thread()
        return bool(self._loans) and not self._untraceable and in_main_thread

    def have_all_died(self) -> bool:
        """Whether the borrowers have all ended, and at least one by failing."""
        ended = all(loan.borrower and loan.borrower.ending for loan in self._loans)
        return ended and self.may_be_lost() and bool(self._failed())

    def explain(self, kind: type[Exception], problem: str) -> Exception:
        suspects = self._failed() if self.have_all_died() else self._loans
        error = blame(suspects[-1].borrower if suspects else None, kind, problem)
        if not error.__cause__:
            self._loans = []  # It closed its end and lives on: do not wait for it again.
        return error

    def _failed(self) -> list[Loan]:
        return [
            loan
            for loan in self._loans
            if loan.borrower and loan.borrower.ending and loan.borrower.ending.exitcode
        ]


def blame(worker: Worker | None, kind: type[Exception], problem: str) -> Exception:
    """An error of `kind`, whose cause is the worker's end if that has just come."""
    if not worker or not worker.wait(_SECONDS_FOR_CAUSE):
        error = kind(f"{problem}.")
        error.__cause__ = None
    else:
        error = kind(f"{problem}: {worker.obituary()}")
        error.__cause__ = WorkerLost(worker.obituary())
    return error
