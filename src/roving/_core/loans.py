"""Loans, which let a process on another host use a queue many times in one round trip.

With its answer to a `get`, a queue's maker may lend the next items; with its answer to a `put`,
some of the room that is left. The borrower sends a *receipt*, one byte on a stream that it has
opened for this loan, before it uses each. The maker takes back the rest when that stream ends.

- **Nothing is used twice, or lost.** The borrower uses a thing only if the kernel accepted its
  receipt, and an accepted receipt reaches the maker even if the borrower is killed. A link sends
  receipts before anything that was written after them. So if a whole job is lost, the items that
  go back are those of which no other process has heard a word through Roving.
- **A loan ends by itself, within its *term*.** The borrower may be busy, stopped or holding the
  GIL, so it hands a copy of its socket to the process that holds its link, usually its supervisor.
  That shuts the socket down, after which the kernel accepts no receipt.
- **A loan is made only where it pays.** Others may have to wait for its end, so it goes only to a
  process that has been quick enough to do more alone than all could do at a round trip each.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from itertools import starmap
from typing import Generic, TypeVar

from roving._core import flush, loop
from roving._core.routing import Endpoint, here, job_of

_SHORTEST_TERM, _LONGEST_TERM = 0.05, 1.0
# A loan must outlast a call to another queue, or a process that uses two could never use it.
_ROUND_TRIPS_A_TERM = 3
_TICKS_A_SECOND = 200  # A term travels as one byte.
_EXPIRY = "loan expiry"
_TICKET_BYTES = 8
_MOST_LENT = 4096
_LEAST_GAIN = 1.5
_MEMORY = 0.99
"""How much of a borrower's past pace still counts after each use."""
_SECONDS_FOR_ANSWER = 0.002
# A refused send is how a loan's end is found, and must not kill a program that heeds SIGPIPE.
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))

Request = tuple[bytes, float, float]
"""The ticket of a stream for receipts, the borrower's seconds a use, and its round trip."""

_T = TypeVar("_T")

_seconds_in_calls = _seconds_borrowing = 0.0


def term_for(round_trip: float) -> float:
    """Return the seconds that a loan lasts."""
    return min(max(_ROUND_TRIPS_A_TERM * round_trip, _SHORTEST_TERM), _LONGEST_TERM)


def note_call(began: float, lent: int) -> None:
    """Record a call to a queue, so that waiting for it does not make this process seem slow."""
    global _seconds_in_calls, _seconds_borrowing
    seconds = time.monotonic() - began
    _seconds_in_calls += seconds
    _seconds_borrowing += seconds * lent / (lent + 1)


def size_for(request: Request, available: int, users: int) -> int:
    """Return how many things to lend, out of those `available`, or 0 if a loan would not pay."""
    _, pace, round_trip = request
    size = min(available, int(term_for(round_trip) / pace), _MOST_LENT)
    with_loans, without = (size + 1) / (size * pace + round_trip), users / (pace + round_trip)
    return size if size > 0 and with_loans > _LEAST_GAIN * without else 0


class Loan:
    """The maker's end of a stream for receipts. It waits in `unused`, under its ticket."""

    def __init__(self, stream: socket.socket, unused: dict[bytes, Loan]) -> None:
        self.size = self.used = 0
        self._stream, self._unused = stream, unused
        self._ticket = b""
        self._on_change: Callable[[int], object] = lambda receipts: None
        stream.setblocking(False)
        loop.get().add_reader(stream, self._read)

    @property
    def is_open(self) -> bool:
        return self._stream.fileno() >= 0

    def begin(self, request: Request, size: int, on_change: Callable[[int], object]) -> None:
        """Lend `size` things. `on_change` is given the number of new receipts, and 0 at the end."""
        del self._unused[self._ticket]
        self.size, self._on_change = size, on_change
        term = term_for(request[2])
        loop.get().call_later(_SECONDS_FOR_ANSWER, self._start_term, term)  # The things go first.

    def close(self) -> None:
        if self.is_open:
            self._unused.pop(self._ticket, None)
            loop.get().remove_reader(self._stream)
            self._stream.close()

    def _start_term(self, term: float) -> None:
        with contextlib.suppress(OSError):  # It has ended already.
            self._stream.send(bytes([round(term * _TICKS_A_SECOND)]), _NO_SIGNAL)

    def _read(self) -> None:
        missing = _TICKET_BYTES - len(self._ticket)
        try:
            data = self._stream.recv(missing or _MOST_LENT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data and missing:
            self._ticket += data
            self._unused[self._ticket] = self
            return
        self.used += len(data)
        if not data or self.used == self.size:
            self.close()
        self._on_change(len(data))


def serve_expiry() -> None:
    """In a process that holds a link: end each loan a term after its maker has begun it."""

    def watch(stream: socket.socket, origin: str) -> None:
        loop.get().add_reader(stream, start_term, stream)

    def start_term(stream: socket.socket) -> None:
        loop.get().remove_reader(stream)
        try:
            ticks = sum(stream.recv(1))
        except OSError:  # The maker has gone.
            ticks = 0
        loop.get().call_later(ticks / _TICKS_A_SECOND, _end, stream)

    here.serve(watch, _EXPIRY)


def _end(sock: socket.socket) -> None:
    """Close a stream for receipts, in every process that has a copy of it."""
    with sock, contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_WR)


class Receipts:
    """The borrower's end of a stream for receipts, which ends when it is dropped."""

    def __init__(self, maker: str) -> None:
        self.ticket = os.urandom(_TICKET_BYTES)
        self.sock = Endpoint(maker, flush.RECEIPTS).connect()
        self.end = weakref.finalize(self, _end, self.sock)
        self.end.atexit = False
        Endpoint(job_of(here.address) or maker.partition("/j")[0], _EXPIRY).open(self.sock.dup())
        self.sock.sendall(self.ticket, _NO_SIGNAL)


class Borrower(Generic[_T]):
    """What one process has on loan from one queue, and how quickly it has been using that queue."""

    def __init__(self, maker: str, *, holds_others_up: bool) -> None:
        self._holds_others_up = holds_others_up
        self.lock = threading.RLock()
        self.receipts: Receipts | None = None
        self._maker = maker
        self._things: deque[_T] = deque()
        self._spare: Receipts | None = None
        self._seconds, self._uses = _SHORTEST_TERM / 8, 1.0  # One quick use proves little.
        self._last_use = -math.inf

    def begin_use(self, round_trip: float) -> None:
        """Note the time that the user's code has taken since `end_use`."""
        if self._last_use > -math.inf:
            # One long pause must not put an end to loans for long.
            seconds = min(max(self._clock() - self._last_use, 0), 2 * term_for(round_trip))
            self._seconds = self._seconds * _MEMORY + seconds
            self._uses = self._uses * _MEMORY + 1

    def end_use(self) -> None:
        self._last_use = self._clock()

    def take(self, taken: list[_T]) -> None:
        """Move the next thing to `taken`, if the loan lasts. Ctrl-C loses none."""
        with self.lock:
            if self._things and self.receipts:
                things = self._things
                sending = starmap(self.receipts.sock.send, ((b".", _NO_SIGNAL),))
                try:
                    (_,) = sending
                except OSError:
                    things.clear()
                else:
                    taken += (things[0],)
                    del things[0]

    def has_any(self) -> bool:
        """Whether `take` would find something just now."""
        with self.lock, contextlib.suppress(OSError):
            if self._things and self.receipts:
                return not self.receipts.sock.send(b"", _NO_SIGNAL)
        return False

    def give_back(self) -> None:
        with self.lock:
            self._things.clear()
            if self.receipts:
                self.receipts.end()

    def ask(self, round_trip: float) -> tuple[Request | None, Receipts | None]:
        """Return what to tell the maker with a call, and the stream to pass to `accept` after."""
        pace = max(self._seconds / self._uses, 1e-6)
        if self._uses == 1 or not size_for((b"", pace, round_trip), _MOST_LENT, users=1):
            return None, None
        with self.lock:
            receipts, self._spare = self._spare, None
        receipts = receipts or self._open()
        return (receipts.ticket, pace, round_trip) if receipts else None, receipts

    def accept(self, receipts: Receipts, things: Iterable[_T]) -> None:
        """Keep what the maker has lent, or else the stream for another time."""
        if not (lent := deque(things)):
            self._spare = receipts
            return
        with self.lock:
            self._things, self.receipts = lent, receipts
        self._spare = self._open()  # The maker must have it by the next call.

    def _clock(self) -> float:
        """Return the time, less the waits for other queues that loans can be expected to spare.

        Two queues would otherwise keep each other slow. A loan that holds no one up takes the first
        step, by assuming that the other queue will lend too.
        """
        spared = _seconds_borrowing if self._holds_others_up else _seconds_in_calls
        return time.monotonic() - spared

    def _open(self) -> Receipts | None:
        try:
            return Receipts(self._maker)
        except OSError:  # Out of descriptors, or the maker has gone. Calls do without.
            return None
