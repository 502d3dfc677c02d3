"""The pool's thread: it hands batches to idle workers, and waits on replies and deaths together.

All state is under one lock, which is never held during a wait; results go to a courier. A caller
takes the lock to hand a lone task straight to an idle worker, and in `apply` to read a quick reply
too. Each of those saves waking a thread, which is most of what a round trip costs.

When each of a pool's workers is to be killed. All of this is under the scheduler's lock.
"""

from __future__ import annotations

import math
import selectors
import threading
import time
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from roving._core.wire.frames import size_of
from roving._core.wire.pickling import unpack
from roving._errors import RovingError
from roving._messages import notice
from roving.pool import _results
from roving.pool._backlog import Backlog, Batch, Seats
from roving.pool._results import BatchResult, Courier
from roving.pool._speculation import Referee
from roving.pool._tasks import Call, Chunk
from roving.pool._workers import SECONDS_TO_OBEY, Crew, Mailbox, Member

if TYPE_CHECKING:
    from roving._core.worker_group import WorkerGroup
    from roving.pool._worker_main import Outcome, Setup

    Reply = tuple[list[Chunk], list[Outcome], int]


class Deadlines(dict[Member, float]):
    earliest = math.inf
    """No deadline is before this, so most of the scheduler's steps need look at none."""

    def set(self, member: Member, seconds: float) -> None:
        """It is killed in `seconds`, or sooner if that was settled already."""
        deadline = self[member] = min(time.monotonic() + seconds, self.get(member, math.inf))
        self.earliest = min(self.earliest, deadline)

    def enforce(self) -> None:
        now = time.monotonic()
        if now < self.earliest:
            return
        for member in [member for member, deadline in self.items() if deadline <= now]:
            del self[member]
            member.timed_out = member.stream is not None
            if member.timed_out and member.is_stale:
                notice(
                    f"{member.worker} is being replaced: it has spent "
                    f"{time.perf_counter() - member.worker.busy_since:.0f} s on a batch that is no "
                    "longer needed. If this recurs, look for a call that hangs in your function."
                )
            member.kill()
        self.earliest = min(self.values(), default=math.inf)


# A selector refuses a wait of more than 24 days, which a `timeout` can ask for.
_LONGEST_WAIT_SECONDS = 86_400.0


class Scheduler:
    def __init__(self, worker_group: WorkerGroup, size: int, setup: Setup, retries: int) -> None:
        # With no retries a death fails a whole batch, so that must hold nothing which can wait.
        self._one_chunk_a_batch = setup.most_batches is not None or not retries
        self._retries = retries
        self._mailbox = Mailbox()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._mailbox.bell, selectors.EVENT_READ)
        self.crew = Crew(worker_group, size, setup, self._selector, self._mailbox, self._on_end)
        self._idle = self.crew.idle
        self._lock = threading.Lock()
        self._backlog = Backlog(self._on_unpicklable)
        self.waiting = self._backlog.chunks
        self._seats = Seats()
        self._referee = Referee(self._on_unpicklable, may_reissue=retries > 0)
        self._races = self._referee.races
        self.feeding: set[Call] = set()
        """Calls that may submit more chunks."""
        self.error: BaseException | None = None
        """Once set, the pool runs nothing more."""
        self._deadlines = Deadlines()
        self.courier = Courier(self._mailbox.ring, self._fail)
        self._closing = self._dismissed = self._terminated = False
        self.thread = threading.Thread(target=self._run, name="roving-pool", daemon=True)
        self.thread.start()

    # For any thread.

    def start_workers(self) -> None:
        with self._lock:
            if not self.error:
                self.crew.fill()

    def wait_for_workers(self, count: int) -> None:
        are_up = self.crew.wait_for(count)
        if self.error:
            raise self.error
        if not are_up:
            reason = self.crew.shortfall or "The pool has been closed."
            raise RovingError(f"Not all of the pool's workers can start. {reason}")

    def submit(self, chunk: Chunk) -> None:
        self.waiting.append(chunk)
        if self.error:
            self._turn_away()
        elif self._idle and not self._mailbox.rung:
            self._mailbox.ring()

    def submit_to_seat(self, chunk: Chunk) -> None:
        self._seats.arriving.append(chunk)
        if self.error:
            self._turn_away()
        else:
            self._mailbox.ring()

    def submit_now(self, chunk: Chunk, await_reply: bool) -> None:
        """`submit`, but from this thread if a worker is idle."""
        if not self._idle or self.waiting or self._lock.locked() or self.courier.is_full:
            return self.submit(chunk)
        batch = Batch()
        try:
            batch.add(chunk)
        except Exception:
            return self.submit(chunk)  # The pool's thread tries again, and reports it.
        if not batch.chunks:
            return None
        member = reply = None
        try:
            with self._lock:
                if self._idle and not self.error:
                    member = self._idle[-1]
                    if self._send(batch, watch=not await_reply) or self._deadlines:
                        self._mailbox.ring()
            if member and await_reply:
                reply = self._await_reply(member, batch)
        except BaseException:
            if member:  # Ctrl-C may have left half a frame.
                with self._lock:
                    member.blameless = member.leaving = True
                    self.crew.disconnect(member)
                    member.kill()
            raise
        if not member:
            return self.submit(chunk)
        if reply:
            chunks, outcomes, _ = reply
            _results.deliver(chunks, outcomes, member.worker)
        return None

    def stop_feeding(self, call: Call) -> None:
        self.feeding.discard(call)
        self._mailbox.ring()

    def start_race(
        self, call: BatchResult[Any], items: list[Any], batch_size: int, evenly: bool
    ) -> None:
        self.feeding.add(call)
        self._mailbox.ask(self._referee.start, call, items, batch_size, evenly)
        if self.error:
            self._turn_away_call(call)

    def end_race(self, call: Call) -> None:
        self._mailbox.ask(self._end_race, call)

    def resize(self, size: int) -> None:
        self._mailbox.ask(self.crew.resize, size)

    def welcome(self, worker_group: WorkerGroup, count: int) -> None:
        self._mailbox.ask(self.crew.welcome, worker_group, count)

    def drop_share(self, share: tuple[str, ...]) -> None:
        self._mailbox.ask(self.crew.drop_share, share)

    def close(self) -> None:
        self._closing = True
        self._mailbox.ring()

    def join(self) -> None:
        self.thread.join()
        if self.courier.thread is not threading.current_thread():  # A callback may end its pool.
            self.courier.thread.join()

    def terminate(self) -> None:
        if not self.error:
            self._terminated = True
            self.error = RovingError(
                "The pool was terminated before this task finished. Get results inside its `with` "
                "block, or call `close()` and `join()` first."
            )
        self._mailbox.ring()

    @property
    def _has_backlog(self) -> bool:
        return bool(self.waiting) or self._seats.has_tasks

    @property
    def _has_work_to_come(self) -> bool:
        return not self._closing or bool(self.feeding) or self._has_backlog

    def _await_reply(self, member: Member, batch: Batch) -> Reply | None:
        member.wait_briefly()
        with self._lock:
            reply = self._read(member) if member.stream and member.batch is batch else None
            if member.batch or self._has_backlog or self._races or self._closing:
                member.watch()
                self._mailbox.ring()
        return reply

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self._mailbox.ring()

    def _turn_away(self) -> None:
        assert self.error
        while True:
            try:
                chunk = (self.waiting or self._seats.arriving).popleft()
            except IndexError:
                if self.waiting or self._seats.arriving:  # Another thread took that one.
                    continue
                return
            if self._terminated:
                chunk.end_loans()
                chunk.call._abandon(self.error)
            else:
                _results.fail(chunk, self.error)

    def _turn_away_call(self, call: Call) -> None:
        assert self.error
        if isinstance(call, BatchResult) and not self._terminated:
            call._fail(0, len(call._answered), self.error)
        else:
            call._abandon(self.error)

    # For the pool's thread.

    def _run(self) -> None:
        try:
            while not self.error and not self._step():
                pass
        except BaseException as error:
            self._fail(error)
        self._shut_down()

    def _step(self) -> bool:
        """Wait for something to happen and deal with it. Returns whether the pool is finished."""
        events = self._selector.select(self._seconds_to_wait())
        with self._lock:
            for key, mask in events:
                member = key.data
                if member is None:
                    self._mailbox.answer()
                    continue
                if mask & selectors.EVENT_WRITE and member.stream:
                    member.send_more()
                    member.watch()
                if mask & selectors.EVENT_READ and member.stream:
                    self._forward(member)
            if self._deadlines.earliest != math.inf:
                self._deadlines.enforce()
            self._dispatch()
            if self.crew.may_be_short and self._has_work_to_come and not self.error:
                self.crew.fill()
            return not self._has_work_to_come and self._wind_down()

    def _seconds_to_wait(self) -> float | None:
        wake = self._deadlines.earliest
        if self._races and self._idle and not self.courier.is_full:
            wake = min(wake, self._referee.next_look)
        return None if wake == math.inf else min(wake - time.monotonic(), _LONGEST_WAIT_SECONDS)

    def _dispatch(self) -> None:
        """Give work to the idle: tasks for their seats first, then the backlog, then races."""
        idle, courier, workers = self._idle, self.courier, len(self.crew.members)
        if idle and self._seats.has_tasks and not courier.is_full:
            for member, chunk in self._seats.assign(idle, self.crew.full_size):
                if batch := Batch.of(chunk, self._on_unpicklable):
                    idle.remove(member)
                    idle.append(member)
                    self._send(batch)
        while idle and self.waiting and not courier.is_full:
            fair_share = -(-len(self.waiting) // workers)
            batch = self._backlog.next_batch(1 if self._one_chunk_a_batch else fair_share)
            if batch.chunks:
                self._send(batch)
        while idle and self._races and not courier.is_full:
            if not (batch := self._referee.next_batch(idle[-1], workers)):
                break
            self._send(batch)

    def _send(self, batch: Batch, watch: bool = True) -> bool:
        """To the last of the idle, whose caches are the warmest. Returns as `Member.watch` does."""
        member = self._idle.pop()
        member.send(batch)
        if (timeout := batch.chunks[0].call._timeout) is not None:
            self._deadlines.set(member, timeout * len(batch.chunks[0].items))
        return member.watch(watch)

    def _forward(self, member: Member) -> bool:
        """Give a reply to the courier, and say whether there was one."""
        if reply := self._read(member):
            chunks, outcomes, size = reply
            self.courier.carry(_results.deliver, chunks, outcomes, member.worker, size=size)
        return reply is not None

    def _read(self, member: Member) -> Reply | None:
        """Take in a reply, if there is one."""
        try:
            parts = member.reader.read()
        except BlockingIOError:
            return None
        except (EOFError, OSError):
            self.crew.disconnect(member)
            self._deadlines.pop(member, None)
            self._deadlines.set(member, SECONDS_TO_OBEY)
            return None
        outcomes, unrun, seconds, finished = unpack(parts)
        batch = member.batch
        assert batch
        chunks = _results.take_first(batch.chunks, outcomes)
        size = size_of(parts)
        if unrun:
            self._backlog.put_back(_results.take_last(batch.chunks, unrun))
        member.worker.tasks_done += (done := sum(map(itemgetter(0), outcomes)))
        if batch.attempt:
            self._referee.on_reply(batch.attempt, len(self.crew.members))
        else:
            self._backlog.learn(done, seconds, batch.size + size)
        self.crew.failed_starts = 0
        if finished:
            member.finish_batch()
            if not member.timed_out:
                self._deadlines.pop(member, None)
                self.crew.rest(member)
        return chunks, outcomes, size

    def _on_end(self, member: Member) -> None:
        while member.stream and not member.blameless and self._forward(member):
            pass
        self.crew.disconnect(member)
        self._deadlines.pop(member, None)
        member.blameless |= member.is_stale
        batch, member.batch = member.batch, None
        if batch:
            self._rescue(batch, member)
        self.crew.remove(member)

    def _rescue(self, batch: Batch, dead: Member) -> None:
        again, failed = _results.rescue(batch.chunks, dead, self._retries)
        if batch.attempt:
            self._referee.on_death(batch.attempt, again)
        elif again and again[0].affinity is not None:
            self._seats.put_back(*again)
        else:
            self._backlog.put_back(again)
        for chunk, error in failed:
            self.courier.carry(_results.fail, chunk, error)

    def _on_unpicklable(self, chunk: Chunk, error: Exception) -> None:
        error.add_note(f"Task {chunk} could not be pickled.")
        self.courier.carry(_results.fail, chunk, error)

    def _end_race(self, call: Call) -> None:
        self.feeding.discard(call)
        for member, seconds in self._referee.end(
            call, self.crew.worker_group.backend.settings.lost_after
        ):
            self._deadlines.set(member, seconds)

    def _wind_down(self) -> bool:
        """Let the workers go once no answer is awaited. Returns whether they have all gone."""
        members = self.crew.members
        if self.crew.connected or not self._dismissed:  # Not again as each of thousands ends.
            if any(member.batch and not member.is_stale for member in members):
                return False
            for member in members:
                if member.is_stale and member.stream:
                    self._deadlines.set(member, SECONDS_TO_OBEY)
            self.crew.dismiss()
            self._dismissed = True
        return not members

    def _shut_down(self) -> None:
        try:
            with self._lock:
                self._seats.break_lines()
                for member in self.crew.members:
                    batch, member.batch = member.batch, None
                    self._backlog.put_back(batch.chunks if batch else ())
                    self.crew.disconnect(member)
            self.crew.stop()
        finally:
            if self.error:
                self.courier.carry(self._turn_away)
                for call in list(self.feeding):
                    self.courier.carry(self._turn_away_call, call)
            self.courier.finish()
            self._selector.close()
            self._mailbox.close()
            self.crew.end_waits()
