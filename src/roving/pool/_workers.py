"""A pool's workers: starting them, knowing which are idle, and letting them go.

It knows nothing of tasks. All but its waits is under the scheduler's lock.

One worker as its pool sees it: starting, then idle and busy by turns, then leaving.

Noticing a pool that holds machines and gives them nothing to do.

Requests from any thread to one that waits in a selector.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import selectors
import signal
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from roving._core import loop
from roving._core.routing import here
from roving._core.wire.frames import Frame, Reader, send_if_small
from roving._core.wire.pickling import pack
from roving._errors import RovingError
from roving._messages import notice, record_event
from roving._variables import RUN_ID
from roving.pool._backlog import Batch
from roving.pool._worker_main import PoolWorker, Setup

if TYPE_CHECKING:
    from roving._core.spawn import Ending
    from roving._core.worker_group import WorkerGroup
    from roving._core.worker_handle import Worker

_BRIEF_MILLISECONDS = 1


class Member:
    worker: Worker
    reader: Reader
    _selector: selectors.BaseSelector

    def __init__(self, volunteer: WorkerGroup | None) -> None:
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


_LOOKS = 4
_LEAST_BUSY_SHARE = 0.05


def watch_for_waste(crew: Crew) -> None:
    """A script's or a notebook's own local pool costs nothing, and is left alone."""
    backend = crew.worker_group.backend
    is_asked_for = "warn_after" in backend.settings.changed() or RUN_ID in os.environ
    if backend.settings.warn_after and (is_asked_for or not backend.is_here):
        loop.call(_Watch(crew, backend.settings.warn_after).look)


class _Look(NamedTuple):
    time: float
    seconds_busy: dict[str, float]
    tasks_done: int


class _Watch:
    """Runs on the I/O thread, until it has warned or the pool has gone."""

    def __init__(self, crew: Crew, span: float) -> None:
        self._crew, self._span = weakref.ref(crew), span
        self._looks: deque[_Look] = deque(maxlen=_LOOKS + 1)

    def look(self) -> None:
        if not (crew := self._crew()):
            return
        workers: list[Worker] = [m.worker for m in list(crew.members) if m.was_ready]
        now = time.perf_counter()
        busy = {worker.name: worker.seconds_busy(now) for worker in workers}
        self._looks.append(_Look(now, busy, sum(worker.tasks_done for worker in workers)))
        is_due = len(self._looks) > _LOOKS
        if is_due and (warning := warning_between(self._looks[0], self._looks[-1], self._span)):
            notice(f"{warning} To hear no more of this, set `warn_after` to 0.")
        else:
            loop.get().call_later(self._span / _LOOKS, self.look)


def warning_between(first: _Look, last: _Look, span: float) -> str:
    (then, before, done_before), (now, after, done) = first, last
    lasting = before.keys() & after.keys()
    if 2 * len(lasting) <= len(after):  # Workers that come and go are doing something.
        return ""
    share = sum(after[name] - before[name] for name in lasting) / (now - then) / len(lasting)
    unused = sum(after[name] == before[name] for name in lasting)
    if done - done_before <= len(lasting) - unused:  # This may be the end of a long `map`.
        unused = sum(not after[name] for name in lasting)
    if share < _LEAST_BUSY_SHARE:
        if before.keys() != after.keys():  # One that came or went may have had all the work.
            return ""
        return (
            f"A pool of {len(after)} is not being used: its workers have been idle for "
            f"{1 - share:.0%} of the last {span:g} s. Give it the program's work with "
            "`map` or `imap_unordered`, or close it until there is some."
        )
    if 2 * unused >= len(after):
        return (
            f"{unused} of a pool's {len(after)} workers have had no task in {span:g} s. "
            "Give it more tasks at a time (`map` or `apply_async`, where `apply` waits for "
            "each), or make it smaller."
        )
    return ""


class Mailbox:
    """Takes no lock, so it is safe in a finalizer or a signal handler."""

    def __init__(self) -> None:
        self.bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self.requests: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self.rung = self._is_closed = False

    def ask(self, function: Callable[..., object], *args: object) -> None:
        self.requests.append((function, args))
        if self._is_closed:
            self._discard()
        self.ring()

    def ring(self) -> None:
        self.rung = True
        with contextlib.suppress(OSError):  # It is ringing already, or no one is left to hear.
            self._button.send(b"!")

    def answer(self) -> None:
        self.bell.recv(4096)
        self.rung = False
        while self.requests:
            function, args = self.requests.popleft()
            function(*args)

    def close(self) -> None:
        self._is_closed = True
        self._discard()
        self.bell.close()
        self._button.close()

    def _discard(self) -> None:
        """A worker that became ready too late would leave its socket to the garbage collector."""
        with contextlib.suppress(IndexError):
            while True:
                for argument in self.requests.popleft()[1]:
                    if isinstance(argument, socket.socket):
                        argument.close()


SECONDS_TO_OBEY = 2.0
# Beyond one for each worker, since whatever killed one may have killed them all.
_SPARE_FAILED_STARTS = 8


class Crew:
    def __init__(
        self,
        worker_group: WorkerGroup,
        size: int,
        setup: Setup,
        selector: selectors.BaseSelector,
        mailbox: Mailbox,
        on_end: Callable[[Member], None],
    ) -> None:
        """`on_end` is to rescue a dead worker's tasks, and then `remove` it."""
        self.worker_group, self.size = worker_group, size
        self.members: dict[Member, None] = {}
        self.idle: list[Member] = []
        self.connected = 0
        self.volunteers: dict[WorkerGroup, int] = {}
        """Machines that have joined by invitation, and their workers, who are beyond `size`."""
        self.shortfall = ""
        """Why the last worker that the engine did not start is missing."""
        self.may_be_short = False
        """Whether `fill` may have something to do."""
        self.failed_starts = 0
        self._setup, self._selector, self._mailbox, self._on_end = setup, selector, mailbox, on_end
        self._has_started = self._has_ended = False
        self._changed = threading.Condition(threading.Lock())

    @property
    def full_size(self) -> int:
        return self.size + sum(self.volunteers.values())

    @property
    def staying(self) -> list[Member]:
        return [member for member in self.members if not (member.leaving or member.volunteer)]

    def fill(self) -> None:
        """Start workers until there are `size`."""
        if not self._has_started:
            watch_for_waste(self)
        self._has_started, self.may_be_short = True, False
        if (missing := self.size - len(self.staying)) > 0:
            self.worker_group.expect(self.size)
            for _ in range(missing):
                self._start(None)
        for worker_group, count in self.volunteers.items():
            for _ in range(
                count - sum(member.volunteer is worker_group for member in self.members)
            ):
                self._start(worker_group)

    def welcome(self, worker_group: WorkerGroup, count: int) -> None:
        self.volunteers[worker_group] = count
        self.may_be_short = True

    def resize(self, size: int) -> None:
        """The first to go are those that have not started, and the last the busy."""
        self.size = size
        self.may_be_short |= self._has_started
        for member in sorted(self.staying, key=lambda m: (not m.was_ready, m.batch is None))[size:]:
            self._let_go(member)
            if not member.was_ready:
                member.kill()

    def rest(self, member: Member) -> None:
        """It has nothing to do."""
        if member.batches_run == self._setup.most_batches:
            member.leaving = True  # It is replaced when it has gone, and its memory with it.
        if member.leaving:
            self.disconnect(member)
        elif member.slowness > 1:
            self.idle.insert(0, member)  # the last to be chosen
        else:
            self.idle.append(member)

    def disconnect(self, member: Member) -> None:
        if member in self.idle:
            self.idle.remove(member)
        self.connected -= member.stream is not None
        member.disconnect()

    def drop_share(self, share: tuple[str, ...]) -> None:
        for member in self.members:
            member.dropped_shares.append(share)

    def remove(self, member: Member) -> None:
        """Forget a worker that has ended. Raises if it is plain that no worker can start."""
        del self.members[member]
        self.may_be_short = True
        ending = member.worker.ending
        assert ending
        if ending.exitcode and not member.leaving:
            record_event("error", member.worker.exit_message())
        if member.volunteer and (ending.host_lost or not member.was_ready):
            self._part_with(member.volunteer, member.worker.exit_message())
        elif not (member.was_ready or member.leaving):
            self._on_failed_start(member, ending)

    def dismiss(self) -> None:
        """Have every worker exit by itself."""
        self.idle.clear()
        for member in self.members:
            member.leaving = True
            self.disconnect(member)
            if member.worker.pid is None:  # Its job may stay in the engine's queue for hours.
                member.kill()

    def stop(self) -> None:
        """End every worker now, and wait until they have."""
        for member in self.members:
            member.worker.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + SECONDS_TO_OBEY
        for member in self.members:
            if not member.worker.wait(deadline - time.monotonic()):
                member.kill()
        for member in self.members:
            member.worker.wait()
        self.members.clear()
        for worker_group in (self.worker_group, *self.volunteers):
            worker_group.close()
        if self._setup.inheritance:
            self._setup.inheritance.close()

    def wait_for(self, count: int) -> bool:
        """Whether `count` workers come up, before one is refused or the pool ends."""
        self.shortfall = ""
        with self._changed:
            self._changed.wait_for(
                lambda: self.connected >= count or self.shortfall or self._has_ended
            )
        return self.connected >= count

    def end_waits(self) -> None:
        self._has_ended = True
        self._announce()

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _start(self, volunteer: WorkerGroup | None) -> None:
        member, ask = Member(volunteer), self._mailbox.ask
        endpoint = here.serve(lambda stream, origin: ask(self._on_ready, member, stream, origin))

        def on_end() -> None:
            here.withdraw(endpoint)
            member.worker.on_drain = lambda: None  # Or the two would keep each other.
            ask(self._on_end, member)

        process = PoolWorker(endpoint, self._setup)
        try:
            process._start_in(volunteer or self.worker_group, self._setup.inheritance)
        except BaseException:
            here.withdraw(endpoint)
            raise
        member.worker = process._worker
        self.members[member] = None
        member.worker.on_drain = lambda: ask(self._on_drain, member)
        if member.worker.is_draining:
            ask(self._on_drain, member)
        member.worker.when_ended(on_end)

    def _on_ready(self, member: Member, stream: socket.socket, origin: str) -> None:
        member.connect(stream, origin, self._selector)
        self.connected += 1
        self.failed_starts = 0
        self.rest(member)
        self._announce()

    def _on_drain(self, member: Member) -> None:
        """Its successor joins the engine's queue while it finishes what it has."""
        self._let_go(member)
        self.may_be_short = True

    def _let_go(self, member: Member) -> None:
        member.leaving = True
        if member.batch is None:
            self.disconnect(member)

    def _on_failed_start(self, member: Member, ending: Ending) -> None:
        if ending.never_scheduled:  # A full cluster: go on with the workers that there are.
            permanent = not any(other.was_ready for other in self.members)
            self.shortfall = member.worker.exit_message()
            if not permanent:
                notice(f"The pool goes on with fewer workers: {_without_names(ending.cause)}")
        elif ending.exitcode >= 0 and not ending.host_lost:  # Its own code failed, and would again.
            permanent = True
        else:  # A signal or a lost host may be bad luck.
            self.failed_starts += 1
            permanent = self.failed_starts > self.size + _SPARE_FAILED_STARTS
        if permanent:
            raise RovingError(f"The pool's workers cannot start. {member.worker.exit_message()}")
        self._announce()

    def _part_with(self, worker_group: WorkerGroup, reason: str) -> None:
        if self.volunteers.pop(worker_group, None):
            notice(f"A machine that had joined has left the pool. {reason}")
            worker_group.close(reason)


def _without_names(cause: str) -> str:
    """So that a refusal that recurs is one notice."""
    return re.sub(r'^was lost: its job \S+( on \S+)?|"roving-[^"]+"', "a job", cause) + "."
