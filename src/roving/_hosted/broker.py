"""The maker's part in a queue: it acts for processes on other hosts, and for the departed."""

from __future__ import annotations

import itertools
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any

from roving._driver import loop
from roving._hosted import ledger, tube
from roving._hosted.ledger import DONE, FORWARDED, GOT, HANDED_OVER, PUT, SENT, WAITING
from roving._hosted.primitives import Memory
from roving._hosted.server import WAIT, Call, Holder, Refusal
from roving._notices import notice
from roving._wire import sockets
from roving._wire.frames import Parts

if TYPE_CHECKING:
    import asyncio

# Processes on this host change the counts without telling the maker.
_SECONDS_BETWEEN_LOOKS = 0.005
_SECONDS_BETWEEN_AUDITS = 0.25


class Broker(Memory):
    def __init__(self) -> None:
        super().__init__(ledger.SIZE)
        self._ledger = ledger.Ledger(self._bytes)
        self._inlet, self._outlet = sockets.datagram_pair(tube.BUFFER_BYTES)
        self._sender = tube.Sender(self._inlet, self._outlet, self._ledger, FORWARDED)
        self._rows: dict[Holder, int] = {}
        self._unfinished_before: dict[Holder, int] = {}
        self._free_rows: list[int] = []
        self._owed: dict[str, int] = {}
        """By process: items that it took, and had not marked as done when it ended."""
        self._timer: asyncio.TimerHandle | None = None

    def welcome(self, call: Call) -> int:
        if call.holder not in self._rows:
            settled = (index for index in self._free_rows if self._is_settled(index))
            if index := next(settled, 0):
                self._free_rows.remove(index)
            self._rows[call.holder] = index or self._ledger.add_row()
            self._unfinished_before[call.holder] = self._unfinished_by(call.holder)
        super().welcome(call)
        if call.reply_fds:
            call.reply_fds += self._inlet.fileno(), self._outlet.fileno()
        return self._rows[call.holder]

    def part_with(self, holder: Holder) -> None:
        row = self._row(holder)
        row[WAITING] = 0
        if lost := row[PUT] - row[SENT] - row[HANDED_OVER]:
            row[PUT] -= lost
            if lost > 1:  # One may just be the `put` that it was killed in.
                notice(f"{holder.title} was killed with {lost} items not yet in their queue.")
        owed = self._unfinished_by(holder) - self._unfinished_before.pop(holder)
        if holder.gone and owed > 0:
            self._owed[holder.title] = owed
        index = self._rows.pop(holder)
        if holder.gone and not holder.said_goodbye:
            self._audit(index, holder.title, None)
        else:
            self._free_rows.append(index)

    def close(self) -> None:
        super().close()
        self._sender.take_backlog()
        self._sender.stop_waiting()
        loop.get().remove_reader(self._outlet)
        self._inlet.close()
        self._outlet.close()

    def do_put(self, call: Call, limit: int) -> Any:
        row = self._row(call.holder)
        if not limit:
            row[PUT] += 1
        elif not self._ledger.reserve(row, limit):
            return self._look_again_soon()
        self.do_hand_over(call, [len(call.parts)])
        return True

    def do_hand_over(self, call: Call, lengths: list[int]) -> None:
        """Take on items that have been counted as put."""
        self._row(call.holder)[HANDED_OVER] += len(lengths)
        parts = iter(call.parts)
        for length in lengths:
            self._sender.send(_own(list(itertools.islice(parts, length))), self._row(call.holder))

    def do_get(self, call: Call, limit: int) -> Any:
        row = self._row(call.holder)
        taken: list[Parts] = []
        try:
            tube.take(self._outlet, sockets.DONT_WAIT, row, taken)
        except BlockingIOError:
            loop.get().add_reader(self._outlet, self._on_item)
            return WAIT
        except OSError as error:
            raise Refusal("RovingError", f"The queue's maker lost an item: {error}") from None
        if limit and self._ledger.total(WAITING):
            tube.ring(self._outlet)
        call.reply_parts, call.undo = taken[0], lambda: self._put_back(taken[0], row)
        return True

    def do_put_back(self, call: Call) -> None:
        """Take back the item of a `get` that was interrupted."""
        self._put_back(_own(call.parts), self._row(call.holder))

    def do_size(self, call: Call) -> int:
        return self._ledger.size()

    def do_task_done(self, call: Call) -> None:
        if self._ledger.unfinished() <= 0:
            raise Refusal("ValueError", "task_done() called too many times")
        self._row(call.holder)[DONE] += 1

    def do_join(self, call: Call) -> Any:
        unfinished = self._ledger.unfinished()
        if unfinished <= 0:
            self._owed.clear()
            return True
        if unfinished <= sum(self._owed.values()):
            raise Refusal(
                "WorkerLost",
                f"{', '.join(self._owed)} ended without calling `task_done()`, which leaves "
                f"{unfinished} of the queue's items unfinished for good.",
            )
        return self._look_again_soon()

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
        if not self._ledger.on_their_way():
            counts = self._ledger.size(), self._ledger.total(PUT)
            missing = None if sockets.is_readable(self._outlet) else counts
        if missing and missing[0] > 0 and missing == missing_before:
            self._ledger.row(index)[GOT] += 1
            self._owed[title] = self._owed.get(title, 0) + 1
        elif not missing or missing[0] > 0:
            loop.get().call_later(_SECONDS_BETWEEN_AUDITS, self._audit, index, title, missing)
            return
        self._free_rows.append(index)

    def _row(self, holder: Holder) -> memoryview:
        return self._ledger.row(self._rows[holder])

    def _unfinished_by(self, holder: Holder) -> int:
        return self._row(holder)[GOT] - self._row(holder)[DONE]

    def _is_settled(self, index: int) -> bool:
        return self._ledger.row(index)[HANDED_OVER] == self._ledger.row(index)[FORWARDED]

    def _on_item(self) -> None:
        loop.get().remove_reader(self._outlet)
        self.retry()

    def _look_again_soon(self) -> Any:
        if self._timer is None:
            self._timer = loop.get().call_later(_SECONDS_BETWEEN_LOOKS, self._look)
        return WAIT

    def _look(self) -> None:
        self._timer = None
        self.retry()


def _own(parts: Parts) -> Parts:
    """A small item as bytes, so that it goes in a datagram and does not pin its whole frame."""
    if len(parts) == 1 and len(view := PickleBuffer(parts[0]).raw()) <= tube.LARGEST_DATAGRAM:
        return [bytes(view)]
    return parts
