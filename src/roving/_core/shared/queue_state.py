"""The maker's part in a queue: it acts for processes on other hosts, and for ended ones.

A process on another host posts its items and its `task_done`, and waits for no answer. To get
items, or to put them in a queue that has a `maxsize`, it calls, and may be given a loan with the
answer. `_core/loans.py` says why none is lost or used twice. These rules keep loans unseen:

- **Items leave in order.** Lent items stay at the *front* of the queue, in the maker, until their
  receipts come. While any are on loan no one else is given an item, so no reader gets a sentinel
  ahead of them, and those that come back are still the first.
- **No one takes from the socket while there is a front.** A reader on this host sets READING and
  then looks at HAS_FRONT, and the maker sets HAS_FRONT and then looks at READING.
- **A loan never makes a queue seem empty or full, or changes its size.** A call whose answer may
  depend on a loan waits for its end, whatever its timeout. Lent room is not counted as items.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from roving._core import loans, loop
from roving._core.loans import Loan, Request
from roving._core.routing import here
from roving._core.shared.primitives import SharedBytes
from roving._core.shared.queue import (
    BUFFER_BYTES,
    DONE,
    FILES,
    FORWARDED,
    GOT,
    HANDED_OVER,
    HAS_FRONT,
    HAS_LENT,
    LARGEST_DATAGRAM,
    MAY_LEND,
    PUT,
    READING,
    ROOM_LENT,
    SENT,
    SIZE,
    WAITING,
    QueueCounters,
    Sender,
    fence,
    notify_writers,
    take,
)
from roving._core.shared.server import WAIT, Holder, Invocation, OperationError
from roving._core.wire import frames, sockets
from roving._core.wire.frames import Parts
from roving._messages import notice

if TYPE_CHECKING:
    import asyncio

# Processes on this host change the counts without telling the maker.
_POLL_SECONDS = 0.005
_SECONDS_BETWEEN_AUDITS = 0.25
_SECONDS_TO_REFILL = 1.0
_MOST_BYTES_LENT = 256 << 10


@dataclass
class _Room:
    """Places in the queue that a writer has on loan, and has not yet filled with a post."""

    ticket: bytes
    places: int


class QueueState(SharedBytes):
    """A queue, as its maker keeps it."""

    def __init__(self) -> None:
        super().__init__(SIZE)
        self._counters = QueueCounters(self._bytes)
        self._inlet, self._outlet = sockets.datagram_pair(BUFFER_BYTES)
        self._sender = Sender(self._inlet, self._outlet, self._counters, FORWARDED)
        self._rows: dict[Holder, int] = {}
        self._unfinished_before: dict[Holder, int] = {}
        self._free_rows: list[int] = []
        self._owed: dict[str, int] = {}
        """By process: items that it took, and had not marked as done when it ended."""
        self._timer: asyncio.TimerHandle | None = None
        self._header = self._counters.header
        self._front: deque[Parts] = deque()
        self._loan: Loan | None = None
        """The loan of the first items of the front."""
        self._borrower: Holder | None = None
        self._awaiting_loan: set[Invocation] = set()
        self._rooms: dict[Holder, _Room] = {}
        self._readers: set[Holder] = set()
        self._writers: set[Holder] = set()
        self._got_here = 0
        self._last_loan_ended = -math.inf

    def add_holder(self, call: Invocation) -> Any:
        if call.holder not in self._rows:
            settled = (index for index in self._free_rows if self._is_settled(index))
            if index := next(settled, 0):
                self._free_rows.remove(index)
            self._rows[call.holder] = index or self._counters.add_row()
            self._unfinished_before[call.holder] = self._unfinished_by(call.holder)
        location = super().add_holder(call)
        if call.reply_fds:
            call.reply_fds += self._inlet.fileno(), self._outlet.fileno()
        else:
            self._header[MAY_LEND] = 1
        return location, self._rows[call.holder]

    def remove_holder(self, holder: Holder) -> None:
        self._return_room(holder)
        self._readers.discard(holder)
        self._writers.discard(holder)
        if holder is self._borrower:
            return  # Its last receipts may be on their way. The loan's end comes back here.
        row = self._row(holder)
        row[WAITING] = row[READING] = 0
        if lost := row[PUT] - row[SENT] - row[HANDED_OVER]:
            row[PUT] -= lost
            if lost > 1:  # One may just be the `put` that it was killed in.
                notice(f"{holder.title} was killed with {lost} items not yet in their queue.")
        owed = self._unfinished_by(holder) - self._unfinished_before.pop(holder)
        if holder.gone and owed > 0:
            self._owed[holder.title] = owed
        index = self._rows.pop(holder)
        if holder.gone and not holder.exited_cleanly:
            self._audit(index, holder.title, None)
        else:
            self._free_rows.append(index)

    def close(self) -> None:
        super().close()
        if self._loan:
            self._loan.close()
        self._sender.take_backlog()
        self._sender.stop_waiting()
        loop.get().remove_reader(self._outlet)
        self._inlet.close()
        self._outlet.close()

    def do_put(self, call: Invocation, limit: int, request: Request | None) -> Any:
        """Add an item, if there is room. The answer is the number of places that are lent."""
        row = self._row(call.holder)
        self._writers.add(call.holder)
        if not limit:
            row[PUT] += 1
        elif not self._counters.reserve(row, limit):
            is_room_lent = self._header[ROOM_LENT] and self._counters.size() < limit
            call.may_time_out = not (self._must_await_loan(call) or is_room_lent)
            return self._poll_soon()
        self.do_hand_over(call, [len(call.parts)])
        return self._lend_room(call.holder, limit, request) if request else 0

    def do_add(self, call: Invocation) -> None:
        """Add a posted item. If the queue has a `maxsize`, its place was on loan."""
        self._row(call.holder)[PUT] += 1
        if call.holder in self._rooms:
            self._change_room(call.holder, -1)
        self.do_hand_over(call, [len(call.parts)])

    def do_return_room(self, call: Invocation, ticket: bytes) -> None:
        """Take back the places of a writer that was interrupted between a receipt and its post."""
        if call.holder in self._rooms and self._rooms[call.holder].ticket == ticket:
            self._return_room(call.holder)

    def do_await_loans(self, call: Invocation) -> Any:
        """Answer once the counts hold no lent room, and all that has been got so far."""
        return WAIT if self._must_await_loan(call) or self._rooms else True

    def do_hand_over(self, call: Invocation, lengths: list[int]) -> None:
        """Take on items that have been counted as put."""
        self._row(call.holder)[HANDED_OVER] += len(lengths)
        parts = iter(call.parts)
        for length in lengths:
            self._sender.send(_own(list(itertools.islice(parts, length))), self._row(call.holder))

    def do_get(self, call: Invocation, request: Request | None) -> Any:
        """Give an item, and perhaps lend more. The answer is the number of parts of each."""
        self._readers.add(call.holder)
        call.may_time_out = not self._loan
        if self._loan:
            return WAIT
        row = self._row(call.holder)
        try:
            if not self._front and not self._extend_front(row):
                return self._wait_for_item(call)
        except OSError as error:
            row[GOT] += 1
            raise OperationError(
                "RovingError", f"The queue's maker lost an item: {error}"
            ) from None
        item = self._front.popleft()
        self._count_as_got(row, 1)
        items = [item, *(self._lend_items(call.holder, request) if request else ())]
        self._header[HAS_FRONT] = bool(self._front)
        call.reply_parts = [part for parts in items for part in parts]
        call.undo = lambda: self._put_back(item, row)
        return list(map(len, items))

    def do_put_back(self, call: Invocation) -> None:
        """Take back the item of a `get` that was interrupted."""
        self._put_back(_own(call.parts), self._row(call.holder))

    def do_size(self, call: Invocation) -> Any:
        return WAIT if self._must_await_loan(call) else self._counters.size()

    def do_task_done(self, call: Invocation) -> None:
        if self._counters.unfinished() <= 0:
            raise OperationError("ValueError", "task_done() called too many times")
        self._row(call.holder)[DONE] += 1

    def do_join(self, call: Invocation) -> Any:
        unfinished = self._counters.unfinished()
        if unfinished <= 0:
            self._owed.clear()
            return True
        if unfinished <= sum(self._owed.values()):
            raise OperationError(
                "WorkerLost",
                f"{', '.join(self._owed)} ended without calling `task_done()`, which leaves "
                f"{unfinished} of the queue's items unfinished for good.",
            )
        return self._poll_soon()

    def _extend_front(self, row: memoryview) -> bool:
        """Move the socket's next item to the front, if it has one. It is not counted as got."""
        counts = memoryview(bytearray(row.nbytes)).cast("q")
        taken: list[Parts] = []
        try:
            take(self._outlet, sockets.DONT_WAIT, counts, taken)
        except BlockingIOError:
            return False
        finally:
            row[FILES] += counts[FILES]
        self._front += taken
        return True

    def _wait_for_item(self, call: Invocation) -> Any:
        loop.get().add_reader(self._outlet, self._on_item)
        # A loan may have emptied the socket faster than a writer with a backlog can fill it.
        is_refilling = time.monotonic() < self._last_loan_ended + _SECONDS_TO_REFILL
        if is_refilling and self._counters.on_their_way():
            call.may_time_out = False
            return self._poll_soon()
        return WAIT

    def _count_as_got(self, row: memoryview, count: int) -> None:
        row[GOT] += count
        if self._counters.total(WAITING):
            notify_writers(self._outlet)

    def _lend_items(self, holder: Holder, request: Request) -> list[Parts]:
        loan = holder.unused_loans.get(request[0])
        size = loans.size_for(request, self._counters.size(), len(self._readers))
        if not loan or not size or self._was_read_here():
            return []
        with fence:
            self._header[HAS_FRONT] = 1
        if self._counters.total(READING):
            return []
        lent: list[Parts] = []
        row, room = self._row(holder), _MOST_BYTES_LENT
        while len(lent) < size and room > 0:
            try:
                if len(lent) == len(self._front) and not self._extend_front(row):
                    break
            except OSError as error:
                row[GOT] += 1
                notice(f"A queue's maker lost an item: {error}")
                break
            if (room := room - frames.size_of(item := self._front[len(lent)])) >= 0:
                lent.append(item)
        if lent:
            self._header[HAS_LENT], self._loan, self._borrower = 1, loan, holder
            loan.begin(request, len(lent), partial(self._on_items_used, loan, holder))
        return lent

    def _was_read_here(self) -> bool:
        """Whether a reader on this host, who needs no loans, has got an item since last asked."""
        near = (holder for holder in self._rows if here.shares_host_with(holder.address))
        before, self._got_here = self._got_here, sum(self._row(holder)[GOT] for holder in near)
        return self._got_here != before

    def _on_items_used(self, loan: Loan, holder: Holder, count: int) -> None:
        for _ in range(count):
            self._front.popleft()
        self._count_as_got(self._row(holder), count)
        if not loan.is_open:
            self._loan = self._borrower = None
            self._last_loan_ended = time.monotonic()
            self._awaiting_loan.clear()
            self._header[HAS_FRONT] = bool(self._front)
            if self.key not in holder.holds:
                self.remove_holder(holder)
        self.retry()

    def _must_await_loan(self, call: Invocation) -> bool:
        """Whether the loan of items that was open when the call came is open still."""
        if self._loan and not call.has_waited:
            self._awaiting_loan.add(call)
        return call in self._awaiting_loan

    def _lend_room(self, holder: Holder, limit: int, request: Request) -> int:
        loan, counters = holder.unused_loans.get(request[0]), self._counters
        # Loans of room can run side by side, so each writer gets a share.
        size = loans.size_for(request, counters.room(limit) // len(self._writers), users=1)
        if not loan or not size or holder in self._rooms or counters.total(WAITING):
            return 0
        room = self._rooms[holder] = _Room(request[0], size)
        with fence:
            self._header[HAS_LENT] = 1
            self._header[ROOM_LENT] += size
        if counters.room(limit) < 0:  # A writer on this host came first.
            self._return_room(holder)
            return 0

        def on_change(receipts: int) -> None:
            if not loan.is_open and self._rooms.get(holder) is room:
                self._change_room(holder, loan.used - size)
                self.retry()

        loan.begin(request, size, on_change)
        return size

    def _change_room(self, holder: Holder, places: int) -> None:
        self._rooms[holder].places += places
        self._header[ROOM_LENT] += places
        if not self._rooms[holder].places:
            del self._rooms[holder]
        if places < 0 and self._counters.total(WAITING):
            notify_writers(self._outlet)

    def _return_room(self, holder: Holder) -> None:
        if room := self._rooms.get(holder):
            self._change_room(holder, -room.places)

    def _put_back(self, item: Parts, row: memoryview) -> None:
        if self._outlet.fileno() >= 0:
            row[GOT] -= 1
            row[FORWARDED] -= 1
            self._sender.send(item, row)

    def _audit(self, index: int, title: str, missing_before: tuple[int, int] | None) -> None:
        """Write off an item that a killed reader took but did not count: it would stay for ever.

        That shows only once the socket is empty; and twice running, since a live reader may be
        between the same two steps.
        """
        if self._outlet.fileno() < 0:
            return
        missing = None
        if not self._counters.on_their_way() and not self._front:
            counts = self._counters.size(), self._counters.total(PUT)
            missing = None if sockets.is_readable(self._outlet) else counts
        if missing and missing[0] > 0 and missing == missing_before:
            self._counters.row(index)[GOT] += 1
            self._owed[title] = self._owed.get(title, 0) + 1
        elif not missing or missing[0] > 0:
            loop.get().call_later(_SECONDS_BETWEEN_AUDITS, self._audit, index, title, missing)
            return
        self._free_rows.append(index)

    def _row(self, holder: Holder) -> memoryview:
        return self._counters.row(self._rows[holder])

    def _unfinished_by(self, holder: Holder) -> int:
        return self._row(holder)[GOT] - self._row(holder)[DONE]

    def _is_settled(self, index: int) -> bool:
        return self._counters.row(index)[HANDED_OVER] == self._counters.row(index)[FORWARDED]

    def _on_item(self) -> None:
        loop.get().remove_reader(self._outlet)
        self.retry()

    def _poll_soon(self) -> Any:
        if self._timer is None:
            self._timer = loop.get().call_later(_POLL_SECONDS, self._poll)
        return WAIT

    def _poll(self) -> None:
        self._timer = None
        self.retry()


def _own(parts: Parts) -> Parts:
    """Copy a small item to bytes, so that it goes in a datagram and does not pin its frame."""
    if len(parts) == 1 and len(view := frames.flat(parts[0])) <= LARGEST_DATAGRAM:
        return [bytes(view)]
    return parts
