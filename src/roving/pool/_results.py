"""What `apply_async`, `map_async` and `map_batches_async` return.

What a reply, or a worker's death, means for each task of its batch.

A task is delivered once, however often it runs: at any time its chunk is in exactly one place, the
backlog or one worker's batch, and it leaves the last of them only with its outcome. The
items of `map_batches` are the exception: see `_race`.

The thread that unpickles results and runs callbacks, so that neither holds up the workers.
"""

from __future__ import annotations

import multiprocessing
import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from roving._core.wire.frames import size_of
from roving._core.wire.pickling import unpack, unpack_error
from roving._core.worker_handle import Worker
from roving._errors import RovingError, WorkerLost
from roving.pool._tasks import TOGETHER, Call, Chunk
from roving.pool._worker_main import Outcome
from roving.pool._workers import Member

if TYPE_CHECKING:
    from roving.pool._tasks import Bulk

_T = TypeVar("_T")
Callback = Callable[[Any], object] | None

# An Event for each result would cost more than the rest of a small task.
_adding_waiter = threading.RLock()


def refuse_to_wait_in_callback(pool: Any) -> None:
    if pool and pool._scheduler.courier.thread is threading.current_thread():
        raise RovingError(
            "A callback waited for a result of its own pool, which is delivered only once the "
            "callback returns. Give that task a callback of its own instead."
        )


class AsyncResult(Call, Generic[_T]):
    """The result of a task, once it has one."""

    __slots__ = ("__weakref__", "_callback", "_error_callback", "_success", "_value", "_waiters")

    def __init__(
        self,
        pool: object,
        function: Callable[..., Any],
        style: int,
        timeout: float | None,
        callback: Callback,
        error_callback: Callback,
    ) -> None:
        self._pool = pool
        self._function = function
        self._style = style
        self._timeout = timeout
        self._callback = callback
        self._error_callback = error_callback
        self._success: bool | None = None
        self._value: Any = None
        self._waiters: tuple[threading.Lock, ...] = ()

    def ready(self) -> bool:
        return self._success is not None

    def successful(self) -> bool:
        if self._success is None:
            raise ValueError(f"{self!r} not ready")
        return self._success

    def wait(self, timeout: float | None = None) -> None:
        if self._success is not None:
            return
        if timeout is None:
            refuse_to_wait_in_callback(self._pool)
        waiter = threading.Lock()
        waiter.acquire()
        with _adding_waiter:
            self._waiters += (waiter,)
        seconds = -1 if timeout is None else min(max(0, timeout), threading.TIMEOUT_MAX)
        if not self.ready() and not waiter.acquire(True, seconds):
            with _adding_waiter:
                self._waiters = tuple(other for other in self._waiters if other is not waiter)

    def get(self, timeout: float | None = None) -> _T:
        if self._success is None:
            self.wait(timeout)
        if self._success:
            return self._value  # type: ignore[no-any-return]
        if self._success is None:
            raise multiprocessing.TimeoutError(f"No result after {timeout:g} s")
        raise self._value

    def _succeed(self, start: int, values: list[Any], size: int) -> None:
        self._finish(True, values[0], self._callback)

    def _fail(self, start: int, count: int, error: BaseException) -> None:
        self._finish(False, error, self._error_callback)

    def _abandon(self, error: BaseException) -> None:
        self._finish(False, error, None)

    def _finish(self, success: bool, value: Any, callback: Callback) -> None:
        if self._success is not None:
            return
        if callback:
            try:
                callback(value)
            except BaseException:  # It must not take the pool's other results with it.
                traceback.print_exc()
        self._value = value
        self._success = success
        self._pool = self._callback = self._error_callback = None
        self._drop_function()
        for waiter in self._waiters:
            waiter.release()


class MapResult(AsyncResult[list[_T]]):
    """The results of a map in order, or its first error, once all of its tasks have ended."""

    _stops_at_error = True

    def _expect(self, count: int, bulk: Bulk) -> None:
        self._bulk, self._packed_function = bulk, bulk.function
        self._values: list[Any] = [None] * count
        self._unfinished = count
        self._error: BaseException | None = None
        self._count_off(0)

    def _succeed(self, start: int, values: list[Any], size: int) -> None:
        self._values[start : start + len(values)] = values
        self._count_off(len(values))

    def _fail(self, start: int, count: int, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        self._count_off(count)

    def _abandon(self, error: BaseException) -> None:
        self._bulk.close()
        super()._abandon(error)

    def _count_off(self, count: int) -> None:
        self._unfinished -= count
        self._bulk.advance(count)
        if self._unfinished:
            return
        self._bulk.close()
        if self._error is None:
            self._finish(True, self._values, self._callback)
        else:
            self._finish(False, self._error, self._error_callback)


class BatchResult(MapResult[_T]):
    """The results of `map_batches` in order, or its first error as soon as there is one."""

    reissued = 0
    """How many items were given out again, because their worker was slow or was lost."""

    def _expect(self, count: int, bulk: Bulk) -> None:
        self._answered = bytearray(count)
        super()._expect(count, bulk)

    def _succeed(self, start: int, values: list[Any], size: int) -> None:
        if self.ready():
            return
        firsts = 0
        for index, value in enumerate(values, start):
            if not self._answered[index]:
                self._answered[index], self._values[index] = True, value
                firsts += 1
        self._count_off(firsts)

    def _fail(self, start: int, count: int, error: BaseException) -> None:
        if not self.ready() and 0 in self._answered[start : start + count]:
            super()._fail(start, self._unfinished, error)

    def _finish(self, success: bool, value: Any, callback: Callback) -> None:
        pool: Any = self._pool
        if pool:
            pool._scheduler.end_race(self)
        super()._finish(success, value, callback)


ApplyResult = AsyncResult


MOST_HOSTS_LOST = 10


class TaskTimeout(RovingError, multiprocessing.TimeoutError):
    """A task ran for longer than its `timeout`, and its worker was killed."""

    __module__ = "roving.pool"


def take_first(chunks: deque[Chunk], outcomes: list[Outcome]) -> list[Chunk]:
    """A chunk for each outcome."""
    return [
        chunks.popleft() if outcome[0] == len(chunks[0].items) else chunks[0].take(outcome[0])
        for outcome in outcomes
    ]


def take_last(chunks: deque[Chunk], count: int) -> deque[Chunk]:
    taken: deque[Chunk] = deque()
    while count:
        chunk = chunks.pop()
        if len(chunk.items) > count:
            chunks.append(chunk.take(len(chunk.items) - count))
        taken.appendleft(chunk)
        count -= len(chunk.items)
    return taken


def deliver(chunks: list[Chunk], outcomes: list[Outcome], worker: Worker) -> None:
    """Runs user code: unpickling, and callbacks."""
    for chunk, (_, failure, parts, values) in zip(chunks, outcomes, strict=True):
        if failure:
            raised = unpack_error(failure, str(worker))
            if isinstance(raised, ImportError) and (advice := worker.advice(str(raised))):
                raised.add_note(advice)
            fail(chunk, raised)
            continue
        size = 0
        if parts:
            try:
                values, size = unpack(parts), size_of(parts)
            except Exception as error:
                error.add_note(f"The result of {chunk} could not be unpickled.")
                fail(chunk, error)
                continue
        if chunk.loans:
            chunk.end_loans()
        chunk.call._succeed(chunk.start, values, size)


def fail(chunk: Chunk, error: BaseException) -> None:
    chunk.end_loans()
    chunk.call._fail(chunk.start, len(chunk.items), error)


def rescue(
    chunks: deque[Chunk], member: Member, retries: int
) -> tuple[list[Chunk], list[tuple[Chunk, RovingError]]]:
    """Sort a dead worker's tasks into those to run again, and those that end here."""
    worker = member.worker
    if member.blameless and (retries or not member.leaving):
        return list(chunks), []
    if not retries and not member.timed_out:
        return [], [(chunk, _not_run_again(chunk, worker)) for chunk in chunks]
    # Tasks that share state get a turn together, and are run apart only if that fails too.
    parts = [
        part
        for chunk in chunks
        for part in ([chunk] if chunk.shares_state and not chunk.alone else chunk.singles())
    ]
    is_one_task = len(parts) == 1 and len(parts[0].items) == 1
    again: list[Chunk] = []
    failed: list[tuple[Chunk, RovingError]] = []
    for chunk in parts:
        error: RovingError | None
        if member.timed_out:
            chunk.alone = True  # Of several, each has another turn, to show which is to blame.
            error = _time_out(chunk, worker) if is_one_task or not retries else None
        else:
            error = _charge(chunk, worker, retries, only_suspect=is_one_task)
        if error:
            failed.append((chunk, error))
        else:
            again.append(chunk)
    return again, failed


def _not_run_again(chunk: Chunk, worker: Worker) -> WorkerLost:
    others = len(chunk.items) - 1
    is_chunk = others and chunk.call._style != TOGETHER
    company = f", with the {others} after it in its chunk," if is_chunk else ""
    return WorkerLost(
        f"Task {chunk}{company} lost its worker once, and will not be run again (retries=0). "
        f"{worker.exit_message()}\nCall it without the pool to see why."
    )


def _time_out(chunk: Chunk, worker: Worker) -> TaskTimeout:
    limit = f"{chunk.call._timeout:g} s"
    return TaskTimeout(f"Task {chunk} ran past its timeout of {limit}, so {worker} was killed.")


def _charge(chunk: Chunk, worker: Worker, retries: int, only_suspect: bool) -> WorkerLost | None:
    """Record that a task's worker died, and return its error if it may not run again."""
    assert worker.ending
    if worker.ending.host_lost:
        chunk.hosts_lost += 1
        if chunk.hosts_lost <= MOST_HOSTS_LOST:
            return None
        return WorkerLost(
            f"Task {chunk} was on {chunk.hosts_lost} jobs that were lost, and will not be run "
            f"again. The last time, {worker.exit_message()}"
        )
    chunk.alone = True  # Next time there will be no doubt.
    chunk.deaths += only_suspect
    if chunk.deaths <= retries:
        return None
    return WorkerLost(
        f"Task {chunk} lost its worker {chunk.deaths} times, and will not be run again "
        f"(retries={retries}). The last time, {worker.exit_message()}\n"
        "Call it without the pool to see why."
    )


_MOST_BYTES = 256 << 20


class Courier:
    def __init__(
        self, on_room: Callable[[], None], on_fault: Callable[[BaseException], None]
    ) -> None:
        self._on_room, self._on_fault = on_room, on_fault
        self._deliveries: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._accepted = self._delivered = 0  # bytes; each has one writer
        self.thread = threading.Thread(target=self._run, name="roving-results", daemon=True)
        self.thread.start()

    @property
    def is_full(self) -> bool:
        """Callbacks are falling behind, and no more tasks should start until they catch up."""
        return self._accepted - self._delivered > _MOST_BYTES

    def carry(self, function: Callable[..., None], *args: object, size: int = 0) -> None:
        if size:
            self._accepted += size
        self._deliveries.put((function, args, size))

    def finish(self) -> None:
        """End the thread, after all that it has been given."""
        self._deliveries.put(None)

    def _run(self) -> None:
        while delivery := self._deliveries.get():
            function, args, size = delivery
            try:
                function(*args)
            except BaseException as error:
                self._on_fault(error)
            del delivery, function, args  # A result must not wait here for the next one.
            self._delivered += size
            if self._accepted - self._delivered + size > _MOST_BYTES:
                self._on_room()
