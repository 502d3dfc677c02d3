"""One worker as its pool sees it: starting, then idle and busy by turns, then leaving."""

from __future__ import annotations

import contextlib
import select
import selectors
import signal
import socket
import time
from typing import TYPE_CHECKING

from roving._driver.node import here
from roving._wire.frames import Frame, Reader, send_if_small
from roving._wire.pickling import pack
from roving.pool._backlog import Batch

if TYPE_CHECKING:
    from roving._driver.team import Team
    from roving._driver.worker import Worker

_BRIEF_MILLISECONDS = 1


class Member:
    worker: Worker
    reader: Reader
    _selector: selectors.BaseSelector

    def __init__(self, volunteer: Team | None) -> None:
        self.volunteer = volunteer
        self.stream: socket.socket | None = None
        self.was_ready = False
        self.leaving = False
        self.batch: Batch | None = None
        self.batches_run = 0
        self.blameless = False
        """If it dies, its tasks are not charged: they never reached it."""
        self.timed_out = False
        self.slowness = 1.0
        """How many times longer than others it takes over `map_batches`, once that is plain."""
        self.times_overtaken = 0
        self.dropped_shares: list[tuple[str, ...]] = []
        self._same_host = False
        self._unsent: Frame | None = None
        self._events = 0

    @property
    def is_stale(self) -> bool:
        """It is busy with a batch whose answer is no longer wanted."""
        return bool(self.batch and self.batch.attempt and self.batch.attempt.is_stale)

    def connect(self, stream: socket.socket, origin: str, selector: selectors.BaseSelector) -> None:
        stream.setblocking(False)
        self.stream, self.reader, self._selector = stream, Reader(stream), selector
        self._same_host = here.shares_host_with(origin)
        self._poll = select.poll()
        self._poll.register(stream, select.POLLIN)
        self.was_ready = True
        self.worker.ready_since = time.perf_counter()

    def disconnect(self) -> None:
        """An idle worker takes this as leave to exit."""
        if self.stream:
            self.watch(False)
            self.stream.close()
            self.stream = self._unsent = None

    def send(self, batch: Batch) -> None:
        """Begin to send `batch`, without waiting."""
        self.batch = batch
        self.worker.busy_since = time.perf_counter()
        dropped, self.dropped_shares = self.dropped_shares, []
        parts = pack((batch.functions, batch.on_wire, dropped))
        assert self.stream
        try:
            if send_if_small(self.stream, parts):
                return
        except OSError:
            pass
        self._unsent = Frame(parts, self._same_host)
        if not self.send_more():
            self.blameless = True  # It died while idle.

    def finish_batch(self) -> None:
        self.batch = None
        self.batches_run += 1
        worker = self.worker
        began, worker.busy_since = worker.busy_since, 0.0
        worker.busy_seconds += time.perf_counter() - began

    def wait_briefly(self) -> None:
        """Wait for a reply for as long as a quick task takes. Needs no lock."""
        try:  # noqa: SIM105  (`suppress` is too slow here)
            self._poll.poll(_BRIEF_MILLISECONDS)
        except RuntimeError:
            pass  # Another caller is still in it.

    def send_more(self) -> bool:
        """Returns False if the worker is gone, which reading will find too."""
        assert self.stream
        try:
            if self._unsent:
                self._unsent.write(self.stream)
        except BlockingIOError:
            return True
        except OSError:
            self._unsent = None
            return False
        self._unsent = None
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
        self.worker.send_signal(signal.SIGKILL)
