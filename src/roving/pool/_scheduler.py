"""The pool's thread: it hands batches to idle workers, and waits on replies and deaths together.

All state is under one lock, which is never held during a callback or a wait. A caller takes it to
hand a lone task straight to an idle worker, which saves a switch of threads on each round trip.
"""

from __future__ import annotations

import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._driver import loans, loop
from roving._driver.node import here
from roving._errors import RovingError
from roving._wire.frames import Frame, Reader, size_of
from roving._wire.pickling import pack, unpack
from roving.pool import _outcomes
from roving.pool._backlog import Backlog, Batch
from roving.pool._crew import SECONDS_TO_OBEY, Crew, Member
from roving.pool._mailbox import Mailbox
from roving.pool._tasks import Call, Chunk

if TYPE_CHECKING:
    from roving._driver.team import Team

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Scheduler:
    def __init__(
        self,
        team: Team,
        size: int,
        initializer: Callable[..., object] | None,
        initargs: Any,
        batches_per_worker: int | None,
        retries: int,
    ) -> None:
        self._batches_per_worker, self._retries = batches_per_worker, retries
        self._mailbox = Mailbox()
        self.crew = Crew(
            team,
            size,
            initializer,
            initargs,
            on_ready=lambda *args: self._mailbox.ask(self._on_ready, *args),
            on_end=lambda member: self._mailbox.ask(self._on_end, member),
        )
        self._changed = threading.Condition(threading.Lock())
        self._lock = threading.Lock()
        self._backlog = Backlog(self._on_unpicklable)
        self.waiting = self._backlog.chunks
        self.feeding: set[Call] = set()
        """Calls that may submit more chunks."""
        self.error: BaseException | None = None
        """Once set, the pool runs nothing more."""
        self._idle: list[Member] = []
        self._deadlines: dict[Member, float] = {}
        self._deliveries: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._closing = self._terminated = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._mailbox.bell, _READ)
        self.thread = threading.Thread(target=self._run, name="roving-pool", daemon=True)
        self.thread.start()

    # For any thread.

    def start_workers(self) -> None:
        with self._lock:
            if not self.error:
                self.crew.fill()

    def wait_for_workers(self, count: int) -> None:
        def are_up() -> bool:
            return sum(member.stream is not None for member in list(self.crew.members)) >= count

        with self._changed:
            self._changed.wait_for(lambda: self.error or are_up())
        if self.error:
            raise self.error

    def submit(self, chunk: Chunk) -> None:
        self.waiting.append(chunk)
        if self.error:
            self._turn_away()
        elif self._idle and not self._mailbox.rung:
            self._mailbox.ring()

    def submit_now(self, chunk: Chunk) -> None:
        """`submit`, but send the task from this thread if a worker is idle."""
        if self._idle and not self.waiting and not self._lock.locked():
            with self._lock:
                if self._idle and not self.error:
                    self._send_from_caller(chunk)
                    return
        self.submit(chunk)

    def stop_feeding(self, call: Call) -> None:
        self.feeding.discard(call)
        self._mailbox.ring()

    def resize(self, size: int) -> None:
        self._mailbox.ask(self._resize, size)

    def drop_share(self, share: tuple[str, ...]) -> None:
        self._mailbox.ask(self._drop_share, share)

    def close(self) -> None:
        self._closing = True
        self._mailbox.ring()

    def terminate(self) -> None:
        if not self.error:
            self._terminated = True
            self.error = RovingError(
                "The pool was terminated before this task finished. Get results inside its `with` "
                "block, or call `close()` and `join()` first."
            )
        self._mailbox.ring()

    def _send_from_caller(self, chunk: Chunk) -> None:
        batch = Batch()
        if not self._backlog.add_to(batch, chunk):
            self._mailbox.ring()
            return
        member = self._idle.pop()
        try:
            self._send(member, batch)
        except BaseException:  # Ctrl-C may have left half a frame.
            member.blameless = True
            member.worker.send_signal(signal.SIGKILL)
            raise
        if member in self._deadlines or member.unsent:
            self._mailbox.ring()

    def _turn_away(self) -> None:
        assert self.error
        while True:
            try:
                chunk = self.waiting.popleft()
            except IndexError:
                return
            if self._terminated:
                chunk.end_loans()
                chunk.call._abandon(self.error)
            else:
                _outcomes.fail(chunk, self.error)

    # For the pool's thread.

    def _run(self) -> None:
        loop.leave_signals_to_main_thread()
        try:
            while not self.error and not self._step():
                pass
        except BaseException as error:
            self.error = self.error or error
        self._shut_down()

    def _step(self) -> bool:
        """Wait for something to happen and deal with it. Returns whether the pool is finished."""
        deadline = min(list(self._deadlines.values()), default=None)
        events = self._selector.select(deadline and deadline - time.monotonic())
        with self._lock:
            for key, mask in events:
                member = key.data
                if member is None:
                    self._mailbox.answer()
                    continue
                if mask & _WRITE and member.stream:
                    self._write(member)
                if mask & _READ and member.stream:
                    self._read(member)
            if self._deadlines:
                self._enforce_deadlines()
            while self._idle and self.waiting:
                self._dispatch()
        self._deliver()
        return self._closing and self._wind_down()

    def _deliver(self) -> None:
        deliveries = self._deliveries
        while deliveries:
            function, args = deliveries.popleft()
            function(*args)

    def _dispatch(self) -> None:
        fair_share = -(-len(self.waiting) // max(len(self.crew.members), 1))
        batch = self._backlog.next_batch(1 if self._batches_per_worker else fair_share)
        if batch.chunks:
            self._send(self._idle.pop(), batch)

    def _send(self, member: Member, batch: Batch) -> None:
        member.batch = batch
        dropped, member.dropped_shares = member.dropped_shares, []
        member.unsent = Frame(pack((batch.functions, batch.on_wire, dropped)), member.same_host)
        batch.on_wire = []
        if (timeout := batch.chunks[0].call._timeout) is not None:
            self._deadlines[member] = time.monotonic() + timeout
        assert member.stream
        try:
            member.unsent.write(member.stream)
        except BlockingIOError:
            self._selector.modify(member.stream, _READ | _WRITE, member)
        except OSError:
            member.blameless = True  # It died while idle, and reading will find that out.
        else:
            member.unsent = None

    def _write(self, member: Member) -> None:
        assert member.stream
        assert member.unsent
        try:
            member.unsent.write(member.stream)
        except BlockingIOError:
            return
        except OSError:
            pass  # Reading will find the end.
        member.unsent = None
        self._selector.modify(member.stream, _READ, member)

    def _read(self, member: Member) -> bool:
        try:
            parts = member.reader.read()
        except BlockingIOError:
            return False
        except (EOFError, OSError):
            self._disconnect(member)
            self._deadlines[member] = time.monotonic() + SECONDS_TO_OBEY
            return False
        self._on_reply(member, size_of(parts), *unpack(parts))
        return True

    def _on_reply(
        self, member: Member, size: int, outcomes: Any, unrun: int, seconds: float, finished: bool
    ) -> None:
        batch, tasks = member.batch, 0
        assert batch
        for count, succeeded, payload in outcomes:
            chunk = _outcomes.take_first(batch.chunks, count)
            self._deliveries.append((_outcomes.deliver, (chunk, succeeded, payload, member.worker)))
            tasks += count
        if unrun:
            self._backlog.put_back(_outcomes.take_last(batch.chunks, unrun))
        self._backlog.learn(tasks, seconds, batch.size + size)
        self.crew.failed_starts = 0
        if finished:
            loans.end(batch.loans)
            member.batch = None
            member.batches_run += 1
            if not member.timed_out:
                self._deadlines.pop(member, None)
                self._on_idle(member)

    def _on_ready(self, member: Member, stream: socket.socket, origin: str) -> None:
        stream.setblocking(False)
        member.stream, member.reader = stream, Reader(stream)
        member.same_host = here.shares_host_with(origin)
        member.was_ready = True
        self.crew.failed_starts = 0
        self._selector.register(stream, _READ, member)
        self._on_idle(member)
        with self._changed:
            self._changed.notify_all()

    def _on_idle(self, member: Member) -> None:
        if member.batches_run == self._batches_per_worker:
            member.leaving = True  # It is replaced when it has gone, and its memory with it.
        if member.leaving:
            self._disconnect(member)
        else:
            self._idle.append(member)

    def _disconnect(self, member: Member) -> None:
        """An idle worker takes this as leave to exit."""
        if member in self._idle:
            self._idle.remove(member)
        if member.stream:
            self._selector.unregister(member.stream)
            member.stream.close()
            member.stream = member.unsent = None

    def _on_end(self, member: Member) -> None:
        while member.stream and self._read(member):
            pass
        self._disconnect(member)
        self._deadlines.pop(member, None)
        if member.batch:
            loans.end(member.batch.loans)
            self._rescue(member, member.batch.chunks)
        self.crew.remove(member)
        if not self._closing or self.waiting or self.feeding:
            self._replace()

    def _replace(self) -> None:
        if not self.error:
            self.crew.fill()

    def _rescue(self, member: Member, chunks: deque[Chunk]) -> None:
        if member.blameless:
            self._backlog.put_back(chunks)
            return
        singles = [single for chunk in chunks for single in chunk.singles()]
        survivors = []
        for chunk in singles:
            error: RovingError | None
            if member.timed_out:
                error = _outcomes.time_out(chunk, member.worker)
            else:
                error = _outcomes.charge(chunk, member.worker, self._retries, len(singles) == 1)
            if error:
                self._deliveries.append((_outcomes.fail, (chunk, error)))
            else:
                survivors.append(chunk)
        self._backlog.put_back(survivors)

    def _on_unpicklable(self, chunk: Chunk, error: Exception) -> None:
        error.add_note(f"Task {chunk} could not be pickled.")
        self._deliveries.append((_outcomes.fail, (chunk, error)))

    def _enforce_deadlines(self) -> None:
        now = time.monotonic()
        for member in [member for member, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[member]
            member.timed_out = member.stream is not None
            member.worker.send_signal(signal.SIGKILL)

    def _resize(self, size: int) -> None:
        self.crew.size = size
        # Let go first of those that have not started, and last of those that are busy.
        staying = sorted(self.crew.staying, key=lambda m: (not m.was_ready, m.batch is None))
        for member in staying[size:]:
            member.leaving = True
            if not member.was_ready:
                member.worker.send_signal(signal.SIGKILL)
            elif member.batch is None:
                self._disconnect(member)
        if self.crew.started:
            self._replace()

    def _drop_share(self, share: tuple[str, ...]) -> None:
        for member in self.crew.members:
            member.dropped_shares.append(share)

    def _wind_down(self) -> bool:
        with self._lock:
            busy = any(member.batch for member in self.crew.members)
            if self.feeding or self.waiting or busy or self._deliveries:
                if self.waiting:
                    self._replace()
                return False
            for member in self.crew.members:
                member.leaving = True
                self._disconnect(member)
            return not self.crew.members

    def _shut_down(self) -> None:
        with self._lock:
            for member in self.crew.members:
                self._disconnect(member)
                if member.batch:
                    loans.end(member.batch.loans)
                    self._backlog.put_back(member.batch.chunks)
        try:
            self.crew.stop()
            self._deliver()
        finally:
            if self.error:
                self._turn_away()
                for call in list(self.feeding):
                    call._abandon(self.error)
            self._selector.close()
            self._mailbox.close()
            with self._changed:
                self._changed.notify_all()
