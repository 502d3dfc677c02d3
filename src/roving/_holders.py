"""Which workers were given one end of a pipe, so that the other end can say what became of them."""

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


class Holders:
    def __init__(self, other_end: socket.socket | None = None) -> None:
        self._other_end = weakref.ref(other_end) if other_end else lambda: None
        self._loans: list[Loan] = []
        self._untraceable = False

    def add(self, loan: Loan) -> None:
        """Record a new holder. From now on, waits at the other end wake to check on it."""
        self._untraceable |= any(earlier.borrower is None for earlier in self._loans)
        alive = [old for old in self._loans if old.borrower and not old.borrower.ending]
        self._loans = [*(old for old in alive if not old.reusable), loan]
        if other_end := self._other_end():
            patience = struct.pack("@ll", 0, int(PATIENCE_SECONDS * 1e6))
            with contextlib.suppress(OSError):  # It is closed.
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    other_end.setsockopt(socket.SOL_SOCKET, option, patience)

    def have_all_died(self) -> bool:
        """Whether the main thread is waiting for processes that have failed.

        A parent that keeps its copy of the child's end never gets end-of-file. Another thread may
        be waiting for the child that the main one will start next, and so is left to wait.
        """
        if self._untraceable or threading.current_thread() is not threading.main_thread():
            return False
        endings = [loan.borrower and loan.borrower.ending for loan in self._loans]
        return all(endings) and any(ending and ending.exitcode for ending in endings)

    def explain(self, kind: type[Exception], problem: str) -> Exception:
        worker = self._loans[-1].borrower if self._loans else None
        error = blame(worker, kind, problem)
        if not error.__cause__:
            self._loans = []  # It closed its end and lives on: do not wait for it again.
        return error


def blame(worker: Worker | None, kind: type[Exception], problem: str) -> Exception:
    """An error of `kind`, whose cause is the worker's end if that has just come."""
    if not worker or not worker.wait(_SECONDS_FOR_CAUSE):
        error = kind(f"{problem}.")
        error.__cause__ = None
    else:
        error = kind(f"{problem}: {worker.obituary()}")
        error.__cause__ = WorkerLost(worker.obituary())
    return error
