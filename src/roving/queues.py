"""Queues. An item goes to a reader that asks for it, on any host.

A queue lives in the process that made it, its *maker*. Processes on that host read and write it
directly. On other hosts, `put` and `task_done` do not wait for the maker. An item is in the queue
all the same by the time that another process hears from its writer, through a result, a `join`, a
pipe, an event or a lock.

The next items are reserved for a remote process that calls `get` in quick succession, for three
round trips (from 50 ms to a second). Meanwhile other readers, `qsize` and `get_nowait` wait. Items
that it leaves are still first in the queue, even if it was killed. Room in a bounded queue is
reserved for a quick writer in the same way. Any other `get` or bounded `put` takes a round trip, as
do `qsize`, an item of over 4 MB and each record of the `logging` module.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import socket
import threading
import time
import weakref
from queue import Empty, Full
from typing import Any, Generic, NamedTuple, TypeVar

from roving._core import flush, in_flight
from roving._core.loans import Borrower, note_call
from roving._core.shared import memory, queue
from roving._core.shared.client import Reference
from roving._core.shared.queue import (
    DONE,
    GOT,
    HAS_FRONT,
    HAS_LENT,
    MAY_LEND,
    PUT,
    READING,
    WAITING,
    fence,
)
from roving._core.shared.queue_state import QueueState
from roving._core.start_method import check_context
from roving._core.state import reducers
from roving._core.wire import sockets
from roving._core.wire.frames import Parts, size_of
from roving._core.wire.pickling import unpack
from roving._errors import RovingError

__all__ = ["Empty", "Full", "JoinableQueue", "Queue", "SimpleQueue"]

_T = TypeVar("_T")
# A larger item takes longer to send than its answer to come, and is not worth copying.
_LARGEST_POST = 4 << 20

reducers.register()


class _BaseQueue(Reference, Generic[_T]):
    """What the three kinds of queue share. `_core/shared/queue.py` explains how items travel."""

    _OWN = ("_direct", "_lent_items", "_lent_room", "_unfinished", "_closed")

    def __init__(self, maxsize: int, ctx: object) -> None:
        check_context(ctx)
        self._maxsize = max(0, operator.index(maxsize))
        super().__init__(QueueState())

    def _attach(self, details: Any, fds: list[int]) -> None:
        self._lent_items: Borrower[Parts] = Borrower(self._address, holds_others_up=True)
        self._lent_room: Borrower[None] = Borrower(self._address, holds_others_up=False)
        self._unfinished = 0
        """On another host: the items that this process has got, less its calls of `task_done`."""
        self._closed = False
        direct, (location, index) = None, details
        if fds and (shared := memory.map_offered(location, fds[:1])):
            direct = queue.DirectAccess(shared, index, fds[1:], self._maxsize)
            own = weakref.proxy(self)  # The hold must end as soon as the queue is dropped.
            direct.sender.before_backlog = lambda: own._guard_backlog()
        self._direct = direct

    def empty(self) -> bool:
        """Return whether the queue has no items. Another process may change that at once."""
        if self._closed and self._direct and self._direct.row[PUT]:  # As the standard one does.
            raise OSError(f"Queue {self!r} is closed")
        return not ((not self._direct and self._lent_items.has_any()) or self._size())

    def close(self) -> None:
        """Give up this process's use of the queue. What it has put still arrives."""
        self._closed = True
        self._lent_items.give_back()
        self._lent_room.give_back()

    def _size(self) -> int:
        size: int = self._direct.counters.size() if self._direct else 0
        if not self._direct or self._direct.header[HAS_LENT]:
            self._lent_items.give_back()  # The maker would wait for the loan's end.
            size = self._call("size")
        return max(0, min(size, self._maxsize or size))  # A claim may be about to be withdrawn.

    def _put(self, item: _T, timeout: float | None) -> None:
        if self._closed:
            raise ValueError(f"Queue {self!r} is closed")
        try:
            parts, references = in_flight.pack(item)
        except Exception as error:
            self._on_queue_feeder_error(error, item)
            return
        if direct := self._direct:
            if flush.may_be_unsettled:
                flush.settle_posts(by_link=False)
            accepted = direct.put(parts) or self._put_when_room(direct, parts, timeout)
        else:
            accepted = self._put_through_maker(parts, timeout)
        if not accepted:
            in_flight.end(references)
            raise Full

    def _put_when_room(
        self, direct: queue.DirectAccess, parts: Parts, timeout: float | None
    ) -> bool:
        attempt = functools.partial(direct.put_within, parts)
        if self._wait_for_others(attempt, timeout, "read this full queue", bool(direct.row[GOT])):
            return True
        if not direct.header[HAS_LENT]:
            return False
        direct.row[WAITING] += 1  # No more room is lent meanwhile.
        try:
            self._call("await_loans")
            return attempt(0)
        finally:
            direct.row[WAITING] -= 1

    def _put_through_maker(self, parts: Parts, timeout: float | None) -> bool:
        room, limit = self._lent_room, self._maxsize
        if size_of(parts) > _LARGEST_POST:
            room.give_back()
            return self._exchange("put", limit, None, timeout=timeout, parts=parts)[0] is not None
        if not limit:
            self._post("add", parts=parts)
            return True
        room.begin_use(self._client.round_trip)
        if not (is_accepted := self._post_in_lent_room(parts)):
            request, receipts = room.ask(self._client.round_trip)
            began = time.monotonic()
            lent = self._exchange("put", limit, request, timeout=timeout, parts=parts)[0]
            is_accepted = lent is not None
            if receipts:
                room.accept(receipts, [None] * (lent or 0))
            note_call(began, lent or 0)
        room.end_use()
        return is_accepted

    def _post_in_lent_room(self, parts: Parts) -> bool:
        room, place = self._lent_room, list[None]()
        with room.lock:
            try:
                room.take(place)
                if place:
                    self._post("add", parts=parts)
            except BaseException:
                if place and room.receipts:  # The maker would keep the place for ever.
                    room.give_back()
                    self._post("return_room", room.receipts.ticket)
                raise
        return bool(place)

    def _on_queue_feeder_error(self, error: Exception, item: object) -> None:
        """Raise the error of an item that cannot be pickled. Subclasses override this hook."""
        raise error

    def _get(self, timeout: float | None) -> _T:
        if self._closed:
            raise ValueError(f"Queue {self!r} is closed")
        direct = self._direct
        taken: list[Parts] = []
        try:
            if direct:
                row = direct.row
                row[READING] += 1
                try:
                    try:
                        if direct.header[MAY_LEND]:
                            self._take_from_front(direct, taken)
                        if not taken:
                            queue.take(direct.outlet, sockets.DONT_WAIT, row, taken)
                    except BlockingIOError:
                        pass  # A wait in here would show this error in the traceback of Ctrl-C.
                    if not taken:
                        attempt = functools.partial(direct.take_within, taken)
                        what = "write to this queue"
                        self._wait_for_others(attempt, timeout, what, bool(row[PUT]))
                finally:
                    row[READING] -= 1
                if taken and self._maxsize and direct.counters.total(WAITING):
                    queue.notify_writers(direct.outlet)
            else:
                self._take_through_maker(taken, timeout)
            if not taken:
                raise Empty
            try:
                item: _T = unpack(taken[0])
            except (Exception, SystemExit):
                taken.clear()  # It would fail its next reader too.
                raise
        except BaseException:
            # After Ctrl-C no one would see the item, or call `task_done` for it.
            if taken and direct:
                direct.put_back(taken[0])
            elif taken:
                self._exchange("put_back", parts=taken[0])
            raise
        if not direct:
            self._unfinished += 1
        return item

    def _take_through_maker(self, taken: list[Parts], timeout: float | None) -> None:
        """Add the next item to `taken`, if one comes in time. Ctrl-C loses none."""
        items = self._lent_items
        items.begin_use(self._client.round_trip)
        items.take(taken)
        if not taken:
            request, receipts = items.ask(self._client.round_trip)
            began = time.monotonic()
            lengths, parts, _ = self._exchange("get", request, timeout=timeout)
            if lengths:
                taken += (parts[: lengths[0]],)
            if receipts:
                ends = itertools.pairwise(itertools.accumulate(lengths or ()))
                items.accept(receipts, (parts[start:end] for start, end in ends))
            note_call(began, len(lengths) - 1 if lengths else 0)
        items.end_use()

    def _take_from_front(self, direct: queue.DirectAccess, taken: list[Parts]) -> None:
        """Take the first item from the maker, if a loan has left it there."""
        with fence:
            pass
        if direct.header[HAS_FRONT] and (parts := self._exchange("get", None, timeout=0)[1]):
            taken += (parts,)

    def _guard_backlog(self) -> None:
        assert self._direct
        flush.add(self._hand_over)
        self._direct.sender.on_drained = lambda: flush.pending.discard(self._hand_over)

    def _hand_over(self) -> None:
        """Give the maker what has not fitted yet, so that this process is free to end."""
        assert self._direct
        with self._direct.sender.lock:
            if items := self._direct.sender.take_backlog():
                parts = [part for item in items for part in item]
                with contextlib.suppress(RovingError):  # The queue has ended with its maker.
                    self._exchange("hand_over", list(map(len, items)), parts=parts)

    # Undocumented, but libraries use them: the standard library's own pool and executor do.

    @property
    def _reader(self) -> _QueueEnd:
        return _QueueEnd(self)

    _writer = _reader

    @property
    def _rlock(self) -> threading.Lock:
        """A lock that guards nothing, since no reader is ever in the middle of an item."""
        return threading.Lock()


class _QueueEnd(NamedTuple):
    """A queue in the shape of a pipe's end."""

    queue: _BaseQueue[Any]

    def fileno(self) -> int:
        return self._outlet().fileno()

    def poll(self, timeout: float | None = 0.0) -> bool:
        return sockets.is_readable(self._outlet(), timeout)

    def recv(self) -> Any:
        return self.queue._get(None)

    def send(self, item: Any) -> None:
        self.queue._put(item, None)

    def close(self) -> None:
        """Do nothing: both directions share sockets, which close when the queue is dropped."""

    def _outlet(self) -> socket.socket:
        if (direct := self.queue._direct) is None:
            raise RovingError("A queue can be waited on only on its maker's host. Use `get`.")
        return direct.watch()


class SimpleQueue(_BaseQueue[_T]):
    """A queue with no size limit and no timeouts, for any processes of a run.

    It lives in the process that made it, which must outlive its users.

    Args:
        ctx: A context of Roving's, or None. It makes no difference.

    Example:
        >>> results = roving.SimpleQueue()
        >>> roving.Process(target=results.put, args=(42,)).start()
        >>> results.get()
        42
    """

    def __init__(self, *, ctx: object = None) -> None:
        super().__init__(0, ctx)

    def put(self, obj: _T) -> None:
        """Pickle `obj` and add it to the queue. This never waits for a reader.

        Raises:
            ValueError: This process has closed the queue.
        """
        self._put(obj, None)

    def get(self) -> _T:
        """Wait for an item, and remove and return it.

        Raises:
            WorkerLost: The processes that could put one have died.
            ValueError: This process has closed the queue.
        """
        return self._get(None)


class Queue(_BaseQueue[_T]):
    """A first-in, first-out queue for any processes of a run, on any host.

    It lives in the process that made it, which must outlive its users. `put` pickles an item
    itself, so a failure is raised there, and later changes to the item are not sent.

    The queue's buffer holds some hundreds of items or, of those over 32 KB, one for each 256 of
    `ulimit -n`. Further items wait in their writer, without blocking it, until there is room or its
    function or task returns. If the writer is killed first, they are lost, and a notice says so.

    Args:
        maxsize: The most items that it holds. With 0, there is no limit.
        ctx: A context of Roving's, or None. It makes no difference.

    Example:
        >>> results = roving.Queue()
        >>> with roving.Pool(1) as pool:
        ...     pool.apply(results.put, (42,))
        >>> results.get()
        42
    """

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        super().__init__(maxsize, ctx)

    def put(self, obj: _T, block: bool = True, timeout: float | None = None) -> None:
        """Pickle `obj` and add it to the queue.

        Args:
            obj: The item.
            block: Whether to wait for room if the queue is full.
            timeout: The most seconds to wait. With None, there is no limit.

        Raises:
            queue.Full: There was no room in time.
            WorkerLost: There is no room, and the processes that could make some have died.
            ValueError: This process has closed the queue.
        """
        self._put(obj, timeout if block else 0)

    def put_nowait(self, obj: _T) -> None:
        """Add `obj` to the queue if there is room now, and otherwise raise `queue.Full`."""
        self.put(obj, False)

    def get(self, block: bool = True, timeout: float | None = None) -> _T:
        """Remove the next item from the queue, and return it.

        Args:
            block: Whether to wait for an item if the queue is empty.
            timeout: The most seconds to wait. With None, there is no limit.

        Raises:
            queue.Empty: No item came in time.
            WorkerLost: There is no item, and the processes that could put one have died.
            ValueError: This process has closed the queue.
        """
        return self._get(timeout if block else 0)

    def get_nowait(self) -> _T:
        """Remove and return an item if there is one now, and otherwise raise `queue.Empty`."""
        return self.get(False)

    def qsize(self) -> int:
        """Return the number of items. Another process may change that at once."""
        return self._size()

    def full(self) -> bool:
        """Return whether the queue has `maxsize` items. Another process may change that at once."""
        return 0 < self._maxsize <= self._size()

    def join_thread(self) -> None:
        """Return once all that this process has put would survive its end."""
        if self._direct:
            self._hand_over()

    def cancel_join_thread(self) -> None:
        """Do nothing, since a process never waits for a reader before it exits."""


class JoinableQueue(Queue[_T]):
    """A `Queue`, with the same arguments, that also counts the items that are not done yet.

    Example:
        >>> tasks = roving.JoinableQueue()
        >>> tasks.put("a")
        >>> tasks.get()
        'a'
        >>> tasks.task_done()
        >>> tasks.join()
    """

    def task_done(self) -> None:
        """Record that the work on one item from `get` is done.

        Raises:
            ValueError: It has been called more often than items were put.
        """
        if self._direct and self._direct.counters.unfinished() > 0:
            self._direct.row[DONE] += 1
        elif self._unfinished > 0:
            self._unfinished -= 1
            self._post("task_done")
        else:
            self._call("task_done")

    def join(self) -> None:
        """Wait until `task_done` has been called for every item that was put.

        Raises:
            WorkerLost: The items that are left were taken by processes that have ended, or no
                process is left to take them.
        """
        self._wait_for_others(
            lambda seconds: self._call("join", timeout=seconds), None, "finish this queue's items"
        )
