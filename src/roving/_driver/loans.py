"""Objects that stay in one process while their pickle travels: pipe ends, queues and locks.

The process that made one hosts it, for as long as anything holds it: a handle there, a stream from
elsewhere, or a pickle on its way. A pickle's hold is a loan, which whoever pickled it keeps until
the unpickler has a hold of its own. A sender ends the loans of a pickle that will never arrive,
since an unclaimed pipe end would keep its pipe open for ever.
"""

from __future__ import annotations

import abc
import contextlib
import socket
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from roving._driver import loop, streams
from roving._driver.node import Endpoint, here
from roving._errors import RovingError
from roving._wire import pickling, sockets
from roving._wire.frames import Parts

if TYPE_CHECKING:
    from roving._driver.worker import Worker


class Hosted(abc.ABC):
    """Served to other processes until its last holder lets go. Its maker is the first holder."""

    def __init__(self) -> None:
        self._holders = 1
        self.endpoint = here.serve(self._serve_held)

    @abc.abstractmethod
    async def serve(self, stream: socket.socket, purpose: bytes) -> None:
        """Answer one `hold` with `grant`, and talk until either side ends the stream."""

    def close(self) -> None:  # noqa: B027  (most have nothing to free)
        """Called on the I/O thread when no holder is left."""

    def release(self) -> None:
        """Give up the maker's hold, from any thread."""
        if self.endpoint.address == here.address:  # not in a forked child
            loop.call(self._release)

    async def _serve_held(self, stream: socket.socket, origin: str) -> None:
        if not self._holders:
            stream.close()
            return
        self._holders += 1
        try:
            with stream, contextlib.suppress(EOFError, OSError):
                await self.serve(stream, await streams.read_byte(stream))
        finally:
            self._release()

    def _release(self) -> None:
        self._holders -= 1
        if not self._holders:
            here.withdraw(self.endpoint)
            self.close()


def hold(hosted: Endpoint, purpose: bytes, what: str) -> tuple[socket.socket, list[int]]:
    """A stream to a hosted object, which holds it; and the descriptors that it granted."""
    stream = hosted.connect()
    with contextlib.suppress(ConnectionError):
        stream.send(purpose)
        answer, fds = sockets.receive_with(stream, 1)
        if answer:
            return stream, fds
    stream.close()
    raise RovingError(
        f"{what} cannot be reached: the process that it lives in has ended, or nothing held it any "
        "more. Make it in a process that outlives its users, such as the driver."
    )


def grant(stream: socket.socket, fds: list[int]) -> None:
    sockets.send_with(stream, b"+", fds)


class Loan:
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


def end(loans: Iterable[Loan]) -> None:
    for loan in loans:
        loop.call(loan._end)


class _Packing(threading.local):
    loans: list[Loan] | None = None


_packing = _Packing()


def pack(value: object, reusable: bool = False) -> tuple[Parts, list[Loan]]:
    """`value` packed, and the loans that this made."""
    outer = _packing.loans
    loans: list[Loan] = []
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
