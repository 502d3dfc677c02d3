"""The result objects of a pool's calls, and the thread that delivers outcomes to them.

The scheduler gives each reply to the `ResultHandler`, whose thread unpickles it in `deliver` and
runs the callbacks. So neither a large result nor a slow callback holds up the workers.
"""

from __future__ import annotations

import multiprocessing
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from roving._core.wire.frames import size_of
from roving._core.wire.pickling import unpack, unpack_error
from roving._core.worker_handle import WorkerHandle
from roving._errors import RovingError
from roving.pool._tasks import Chunk, MapState, PoolCall
from roving.pool._worker_main import Outcome

_T = TypeVar("_T")
Callback = Callable[[Any], object] | None

# An Event for each result would cost more than the rest of a small task.
_adding_waiter = threading.RLock()


class TaskTimeout(RovingError, multiprocessing.TimeoutError):
    """A task ran for longer than its `timeout`, and its worker was killed."""

    __module__ = "roving.pool"


def refuse_to_wait_in_callback(pool: Any) -> None:
    """Raise `RovingError` on the result handler's thread, where waiting would be a deadlock."""
    if pool and pool._scheduler.result_handler.thread is threading.current_thread():
        raise RovingError(
            "A callback waited for a result of its own pool, which is delivered only once the "
            "callback returns. Give that task a callback of its own instead."
        )


class AsyncResult(PoolCall, Generic[_T]):
    """The result of `Pool.apply_async`, which arrives when the task ends."""

    __slots__ = (
        "__weakref__", "_callback", "_can_be_cancelled", "_error_callback", "_success", "_value",
        "_waiters",
    )  # fmt: skip

    def __init__(
        self,
        pool: Any,
        function: Callable[..., Any],
        style: int,
        timeout: float | None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> None:
        self._pool = pool
        self._function = function
        self._style = style
        self._timeout = timeout
        self._callback = callback
        self._error_callback = error_callback
        self._can_be_cancelled = False  # It is set only in order to cancel.
        self._success: bool | None = None
        self._value: Any = None
        self._waiters: tuple[threading.Lock, ...] = ()

    def ready(self) -> bool:
        """Return whether the task has ended, with a value or with an error."""
        return self._success is not None

    def successful(self) -> bool:
        """Return whether the task ended without an error.

        Raises:
            ValueError: The task has not ended yet.
        """
        if self._success is None:
            raise ValueError(f"{self!r} not ready")
        return self._success

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the task ends or `timeout` seconds have passed. Its error is not raised.

        Raises:
            RovingError: A callback of the same pool waited with no timeout, which could never end.
        """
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
        """Wait for the task, and return its value.

        Args:
            timeout: The most seconds to wait. With None, there is no limit.

        Raises:
            multiprocessing.TimeoutError: No result came in time. The task goes on running.
            TaskTimeout: The task ran past the timeout of its call or its pool.
            WorkerLost: The task's worker died more often than `retries` allows.
            RovingError: The pool was terminated first, or its workers cannot start.
            Exception: Whatever the task raised, with the worker's traceback as its cause.
        """
        if self._success is None:
            self.wait(timeout)
        if self._success:
            return self._value  # type: ignore[no-any-return]
        if self._success is None:
            raise multiprocessing.TimeoutError(f"No result after {timeout:g} s")
        raise self._value

    def _get_or_cancel(self) -> _T:
        """`get` for a caller that keeps no result object, and so could never ask again."""
        try:
            return self.get()
        except KeyboardInterrupt:
            if pool := self._pool:
                self._can_be_cancelled = True
                pool._scheduler.result_handler.submit(self._abandon, KeyboardInterrupt())
            raise

    def _is_cancelled(self) -> bool:
        return self._can_be_cancelled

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
    """The result of `Pool.map_async` or `starmap_async`: a list in the order of the input.

    It is ready once all of its tasks have ended. If any failed, `get` raises the error that arrived
    first.
    """

    _stops_at_error = True

    def _expect(self, count: int, map_state: MapState) -> None:
        self._map_state, self._packed_function = map_state, map_state.function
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
        self._map_state.close()
        super()._abandon(error)

    def _count_off(self, count: int) -> None:
        self._unfinished -= count
        self._map_state.advance(count)
        if self._unfinished:
            return
        self._map_state.close()
        if self._error is None:
            self._finish(True, self._values, self._callback)
        else:
            self._finish(False, self._error, self._error_callback)


class BatchResult(MapResult[_T]):
    """The result of `Pool.map_batches_async`: a list in the order of the input.

    Unlike a `MapResult`, it is ready as soon as one batch fails, and `get` raises that error.
    """

    reissued = 0
    """How many items were given out again, because their worker was slow or was lost."""

    def _expect(self, count: int, map_state: MapState) -> None:
        self._answered = bytearray(count)
        super()._expect(count, map_state)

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
        if pool := self._pool:
            pool._scheduler.end_speculation(self)
        super()._finish(success, value, callback)


ApplyResult = AsyncResult


def deliver(chunks: list[Chunk], outcomes: list[Outcome], worker: WorkerHandle) -> None:
    """Unpickle each outcome and give it to its chunk's call. This runs the user's code."""
    for chunk, (_, failure, parts, values) in zip(chunks, outcomes, strict=True):
        if failure:
            raised = unpack_error(failure, str(worker))
            is_missing = isinstance(raised, (ImportError, FileNotFoundError, KeyError))
            said = raised.__cause__ if isinstance(raised, KeyError) else raised  # Its traceback.
            if is_missing and (advice := worker.advice(str(said))):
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
        if chunk.references:
            chunk.release_references()
        chunk.call._succeed(chunk.start, values, size)


def fail(chunk: Chunk, error: BaseException) -> None:
    """End every task of `chunk` with `error`."""
    chunk.release_references()
    chunk.call._fail(chunk.start, len(chunk.items), error)


_MOST_BYTES = 256 << 20


class ResultHandler:
    """The thread that unpickles results and runs callbacks, in the order of their arrival."""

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
        """Whether callbacks have fallen so far behind that no more tasks should start."""
        return self._accepted - self._delivered > _MOST_BYTES

    def submit(self, function: Callable[..., None], *args: object, size: int = 0) -> None:
        """Call `function(*args)` on the thread. `size` is the bytes of results that it holds."""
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
