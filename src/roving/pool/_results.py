"""What `apply_async`, `map_async` and `map_batches_async` return."""

from __future__ import annotations

import multiprocessing
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from roving._errors import RovingError
from roving.pool._tasks import Call

if TYPE_CHECKING:
    from roving.pool._bulk import Bulk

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
