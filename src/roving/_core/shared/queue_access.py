"""A process's access to a queue: direct on the maker's host, and by posts and loans elsewhere."""

import functools
import itertools
import math
import socket
import time
import weakref
from collections.abc import Callable

from roving._core.loans import Borrower, note_call
from roving._core.shared import primitives, queue
from roving._core.shared.client import Reference
from roving._core.shared.queue import (
    GOT,
    HANDED_OVER,
    HAS_FRONT,
    PUT,
    READING,
    SENT,
    WAITING,
    QueueCounters,
    fence,
)
from roving._core.wire import frames, sockets
from roving._core.wire.frames import Parts

_PATIENCE_SECONDS = 0.1
# A larger item takes longer to send than its answer to come, and is not worth copying.
_LARGEST_POST = 4 << 20


class DirectAccess:
    """This process's own access to a queue on its host."""

    def __init__(self, index: int, fds: list[int]) -> None:
        shared = primitives.map_granted(fds)
        assert shared
        self.counters = QueueCounters(shared)
        self.header, self.row = self.counters.header, self.counters.row(index)
        self._is_watched = False
        self.inlet, self.outlet = sockets.adopt(fds[1]), sockets.adopt(fds[2])
        weakref.finalize(self, _close, self.inlet, self.outlet).atexit = False
        self.sender = queue.Sender(self.inlet, self.outlet, self.counters, SENT)

    def put(self, parts: Parts, limit: int, before_backlog: Callable[[], object]) -> bool:
        """Count an item and send it, if there is room. Ctrl-C leaves both done, or neither."""
        row, sender = self.row, self.sender
        with sender.lock:
            try:
                if not limit:
                    row[PUT] += 1
                elif not self.counters.reserve(row, limit):
                    return False
                sender.send(parts, row, before_backlog)
            except BaseException:
                row[PUT] = row[SENT] + row[HANDED_OVER] + len(sender.backlog)
                raise
        return True

    def put_within(
        self, parts: Parts, limit: int, before_backlog: Callable[[], object], timeout: float | None
    ) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.row[WAITING] += 1
        try:
            while self.counters.room(limit) <= 0 or not self.put(parts, limit, before_backlog):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                queue.wait_for_room(self.inlet, min(left, _PATIENCE_SECONDS))
        finally:
            self.row[WAITING] -= 1
        return True

    def put_back(self, parts: Parts, before_backlog: Callable[[], object]) -> None:
        """Send an item that was taken back into the queue. It is still counted as put."""
        with self.sender.lock:
            self.row[SENT] -= 1
            self.row[GOT] -= 1
            self.sender.send(parts, self.row, before_backlog)

    def take_within(self, taken: list[Parts], timeout: float | None) -> bool:
        if timeout is None:
            queue.take(self.outlet, 0, self.row, taken)
            return True
        deadline = time.monotonic() + timeout
        while True:
            try:
                queue.take(self.outlet, sockets.DONT_WAIT, self.row, taken)
            except BlockingIOError:
                left = deadline - time.monotonic()
            else:
                return True
            if left <= 0 and self.counters.on_their_way() > 0:
                left += _PATIENCE_SECONDS  # A queue that has items is not empty.
            if left <= 0:
                return False
            sockets.is_readable(self.outlet, left)

    def watch(self) -> socket.socket:
        """Return a socket that is readable if there are items. From now on none is lent."""
        if not self._is_watched:
            with fence:
                self._is_watched = True
                self.row[READING] += 1
        return _always_readable() if self.header[HAS_FRONT] else self.outlet


def _close(*socks: socket.socket) -> None:
    for sock in socks:
        sock.close()


@functools.cache
def _always_readable() -> socket.socket:
    sock, other = sockets.pair()
    other.close()
    weakref.finalize(sock, sock.close)
    return sock


class RemoteAccess:
    """This process's access to a queue on another host: what it has on loan, and what it owes."""

    def __init__(self, maker: str) -> None:
        self.items: Borrower[Parts] = Borrower(maker, holds_others_up=True)
        self.room: Borrower[None] = Borrower(maker, holds_others_up=False)
        self.unfinished = 0
        """The items that it has got, less its calls of `task_done`."""

    def take(self, hold: Reference, taken: list[Parts], timeout: float | None) -> None:
        """Add the next item to `taken`, if one comes in time. Ctrl-C loses none."""
        items = self.items
        items.begin_use(hold._client.round_trip)
        items.take(taken)
        if not taken:
            request, receipts = items.ask(hold._client.round_trip)
            began = time.monotonic()
            lengths, parts, _ = hold._exchange("get", request, timeout=timeout)
            if lengths:
                taken += (parts[: lengths[0]],)
            if receipts:
                ends = itertools.pairwise(itertools.accumulate(lengths or ()))
                items.accept(receipts, (parts[start:end] for start, end in ends))
            note_call(began, len(lengths) - 1 if lengths else 0)
        items.end_use()

    def put(self, hold: Reference, parts: Parts, limit: int, timeout: float | None) -> bool:
        """Add an item, and return whether there was room in time."""
        room = self.room
        if frames.size_of(parts) > _LARGEST_POST:
            room.give_back()
            return hold._exchange("put", limit, None, timeout=timeout, parts=parts)[0] is not None
        if not limit:
            hold._post("add", parts=parts)
            return True
        room.begin_use(hold._client.round_trip)
        if not (is_accepted := self._post_in_lent_room(hold, parts)):
            request, receipts = room.ask(hold._client.round_trip)
            began = time.monotonic()
            lent = hold._exchange("put", limit, request, timeout=timeout, parts=parts)[0]
            is_accepted = lent is not None
            if receipts:
                room.accept(receipts, [None] * (lent or 0))
            note_call(began, lent or 0)
        room.end_use()
        return is_accepted

    def _post_in_lent_room(self, hold: Reference, parts: Parts) -> bool:
        room, place = self.room, list[None]()
        with room.lock:
            try:
                room.take(place)
                if place:
                    hold._post("add", parts=parts)
            except BaseException:
                if place and room.receipts:  # The maker would keep the place for ever.
                    room.give_back()
                    hold._post("return_room", room.receipts.ticket)
                raise
        return bool(place)
