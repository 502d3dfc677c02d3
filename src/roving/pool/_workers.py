"""One worker as its pool sees it, and what the pool's thread waits on besides its workers.

Nothing here decides which task runs where. All is used under the scheduler's lock, except for the
waits and the `Wakeup`.
"""

from __future__ import annotations

import contextlib
import math
import select
import selectors
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._core.routing import here
from roving._core.wire.frames import Frame, FrameReader, send_if_small
from roving._core.wire.pickling import pack
from roving._messages import notice
from roving.pool._tasks import Batch

if TYPE_CHECKING:
    from roving._core.worker_group import WorkerGroup
    from roving._core.worker_handle import WorkerHandle

SECONDS_TO_OBEY = 2.0
_BRIEF_MILLISECONDS = 1
# A longer one is more likely a pause of the driver's, or a large message.
_LONGEST_ROUND_TRIP = 0.5
_ROUND_TRIPS_AHEAD = 2
_MOST_BATCHES_AHEAD = 64
_MOST_BYTES_AHEAD = 8 << 20


class WorkerState:
    """One worker as its pool sees it: starting, then idle and busy by turns, then leaving."""

    handle: WorkerHandle
    reader: FrameReader
    _selector: selectors.BaseSelector

    def __init__(self, external_group: WorkerGroup | None) -> None:
        self.external_group = external_group
        self.stream: socket.socket | None = None
        self.was_ready = False
        self.leaving = False
        self.batches: deque[Batch] = deque()
        """The batch that it is running, and then those that wait behind that one."""
        self.batches_run = 0
        self.idle_since = time.monotonic()
        """When it last became idle or, until it is ready, when it was asked for."""
        self.same_host = False
        self.round_trip = 0.0
        """The seconds that a batch and its reply spend on the way. On this host it is left at 0."""
        self.blameless = False
        """If it dies, its tasks are not charged: they never reached it."""
        self.timed_out = False
        self.slowness = 1.0
        """How many times longer than others it takes over `map_batches`, once that is plain."""
        self.times_overtaken = 0
        self.dropped_shares: list[tuple[str, ...]] = []
        self._hand_backs = 0
        self._unsent: deque[Frame] = deque()
        self._events = 0

    @property
    def is_stale(self) -> bool:
        """Whether it is busy, and only with batches whose answers are no longer wanted."""
        return bool(self.batches) and all(batch.is_stale for batch in self.batches)

    @property
    def has_room(self) -> bool:
        """Whether it is busy, but would run out of work before a batch sent later could arrive."""
        batches = self.batches
        if not (batches and batches[-1].may_be_followed) or self.leaving or self.timed_out:
            return False
        ahead = sum(batch.expected_seconds for batch in batches) - batches[0].expected_seconds
        return (
            ahead < _ROUND_TRIPS_AHEAD * self.round_trip
            and len(batches) < _MOST_BATCHES_AHEAD
            and sum(batch.expected_bytes for batch in batches) < _MOST_BYTES_AHEAD
        )

    def connect(self, stream: socket.socket, origin: str, selector: selectors.BaseSelector) -> None:
        stream.setblocking(False)
        self.stream, self.reader, self._selector = stream, FrameReader(stream), selector
        self.same_host = here.shares_host_with(origin)
        self._poll = select.poll()
        self._poll.register(stream, select.POLLIN)
        self.was_ready = True
        self.handle.ready_since = time.perf_counter()

    def disconnect(self) -> None:
        """Close the stream, which an idle worker takes as leave to exit."""
        if self.stream:
            self.watch(False)
            self.stream.close()
            self.stream = None
            self._unsent.clear()

    def send(self, batch: Batch) -> None:
        """Begin to send `batch`, the last of its `batches`, without waiting."""
        if len(self.batches) > 1:
            batch.was_queued = True
        else:
            self.handle.busy_since = time.perf_counter()
        dropped, self.dropped_shares = self.dropped_shares, []
        patience, is_timed = batch.patience, batch.task_timeout is not None
        parts = pack(
            (batch.functions, batch.on_wire, dropped, self._hand_backs, patience, is_timed)
        )
        assert self.stream
        try:
            if not self._unsent and send_if_small(self.stream, parts):
                return
        except OSError:
            pass
        self._unsent.append(Frame(parts, self.same_host))
        if not self.send_more() and not batch.was_queued:
            self.blameless = True  # It died while idle.

    def finish_batch(self, seconds: float) -> None:
        """Drop the first batch, over which the worker says that it took `seconds`."""
        batch, handle, now = self.batches.popleft(), self.handle, time.perf_counter()
        self.batches_run += 1
        elapsed = now - handle.busy_since
        handle.busy_since = now if self.batches else 0.0
        handle.busy_seconds += elapsed
        if not (self.same_host or batch.was_queued):
            # Delays only ever add to a round trip, so a shorter one is believed at once.
            latest, usual = min(max(elapsed - seconds, 0), _LONGEST_ROUND_TRIP), self.round_trip
            self.round_trip = min(latest, (3 * usual + latest) / 4) if usual else latest

    def take_back(self) -> list[Batch]:
        """Remove and return the batches behind the first, which the worker will not run."""
        self._hand_backs += 1
        first, *queued = self.batches
        first.may_be_followed = False
        self.batches = deque([first])
        return queued

    def wait_briefly(self) -> None:
        """Wait for a reply for as long as a quick task takes. Needs no lock."""
        try:  # noqa: SIM105  (`suppress` is too slow here)
            self._poll.poll(_BRIEF_MILLISECONDS)
        except RuntimeError:
            pass  # Another caller is still in it.

    def send_more(self) -> bool:
        """Go on sending its batches. Returns False if the worker is gone."""
        assert self.stream
        try:
            while self._unsent:
                self._unsent[0].write(self.stream)
                self._unsent.popleft()
        except BlockingIOError:
            return True
        except OSError:
            self._unsent.clear()
            return False
        return True

    def watch(self, wanted: bool = True) -> bool:
        """Have the pool's thread wait on this worker, or not. Returns whether that is a change."""
        events = 0
        if wanted and self.stream:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
        if events == self._events or not self.stream:
            return False
        self._events = -1  # unknown, should Ctrl-C come now
        with contextlib.suppress(KeyError):
            self._selector.unregister(self.stream)
        if events:
            self._selector.register(self.stream, events, self)
        self._events = events
        return True

    def kill(self) -> None:
        self.handle.send_signal(signal.SIGKILL)


class Deadlines(dict[WorkerState, float]):
    """When each worker is to be killed, by `time.monotonic`."""

    earliest = math.inf
    """No deadline is before this, so most of the scheduler's steps need look at none."""

    def set(self, worker: WorkerState, seconds: float) -> None:
        """Have a worker killed in `seconds`, unless it has an earlier deadline already."""
        deadline = self[worker] = min(time.monotonic() + seconds, self.get(worker, math.inf))
        self.earliest = min(self.earliest, deadline)

    def enforce(self) -> None:
        """Kill the workers whose deadlines have passed."""
        now = time.monotonic()
        if now < self.earliest:
            return
        for worker in [worker for worker, deadline in self.items() if deadline <= now]:
            del self[worker]
            worker.timed_out = worker.stream is not None
            if worker.timed_out and worker.batches and worker.batches[0].is_stale:
                notice(
                    f"{worker.handle} is being replaced: it has spent "
                    f"{time.perf_counter() - worker.handle.busy_since:.0f} s on a batch that is no "
                    "longer needed. If this recurs, look for a call that hangs in your function."
                )
            worker.kill()
        self.earliest = min(self.values(), default=math.inf)


class Wakeup:
    """Lets any thread wake the one that waits in a selector, and have it call a function.

    It takes no lock, so it is safe in a finalizer or a signal handler.
    """

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self.requests: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self.is_pending = self._is_closed = False

    def call_soon(self, function: Callable[..., object], *args: object) -> None:
        self.requests.append((function, args))
        if self._is_closed:
            self._discard()
        self.wake()

    def wake(self) -> None:
        self.is_pending = True
        with contextlib.suppress(OSError):  # The socket is full, or closed.
            self._writer.send(b"!")

    def run_requests(self) -> None:
        self.reader.recv(4096)
        self.is_pending = False
        while self.requests:
            function, args = self.requests.popleft()
            function(*args)

    def close(self) -> None:
        self._is_closed = True
        self._discard()
        self.reader.close()
        self._writer.close()

    def _discard(self) -> None:
        """Drop the requests, and close the socket of any worker that became ready too late."""
        with contextlib.suppress(IndexError):
            while True:
                for argument in self.requests.popleft()[1]:
                    if isinstance(argument, socket.socket):
                        argument.close()
