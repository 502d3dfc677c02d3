"""What `imap` and `imap_unordered` return: results as they come, from input read as needed."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, Generic, Self, TypeVar

from roving._core.wire.frames import size_of, snapshot
from roving.pool._results import refuse_to_wait_in_callback
from roving.pool._scheduler import Scheduler
from roving.pool._tasks import Chunk, MapState, PoolCall
from roving.pool._worker_main import ONE, PLAIN, are_plain

MOST_TASKS_AHEAD = 4096
_MOST_BYTES_AHEAD = 256 << 20

_T = TypeVar("_T")
_MISSING = object()


class _TaskError:
    """Holds a task's error among the results, where an exception could also be a return value."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class IMapIterator(Generic[_T]):
    """The results of `Pool.imap`, in the order of the input.

    A task's error is raised in place of its result, and iteration can go on after it.
    """

    def __init__(self, feed: IMapCall) -> None:
        self._feed = feed
        weakref.finalize(self, feed.lose_consumer).atexit = False

    def __iter__(self) -> Self:
        return self

    def next(self, timeout: float | None = None) -> _T:
        """Wait for the next result, and return it.

        Args:
            timeout: The most seconds to wait. With None, there is no limit.

        Raises:
            StopIteration: There are no more results.
            multiprocessing.TimeoutError: No result came in time. The task goes on running.
            Exception: Whatever `AsyncResult.get` would raise for this task.
        """
        return self._feed.next(timeout)  # type: ignore[no-any-return]

    __next__ = next


class IMapUnorderedIterator(IMapIterator[_T]):
    """The results of `Pool.imap_unordered`, in the order in which the tasks finish."""


class IMapCall(PoolCall):
    """One call of `imap`: it submits the input, and stores results until they are consumed.

    A feeder thread reads the input, since that may block, and stays a bounded way ahead of the
    consumer.
    """

    def __init__(
        self,
        pool: Any,
        function: Callable[[Any], Any],
        timeout: float | None,
        map_state: MapState,
        chunksize: int,
        ordered: bool,
    ) -> None:
        self._ordered, self._has_consumer = ordered, True
        self._pool, self._map_state, self._chunksize = pool, map_state, chunksize
        self._scheduler: Scheduler = pool._scheduler
        self._function, self._style, self._timeout = function, ONE, timeout
        self._packed_function, self._may_split = map_state.function, False
        self._lock = threading.Lock()
        self._arrived, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._results: dict[int, Any] = {}
        self._fed = self._finished = self._consumed = 0
        self._resume_at = 0
        """The feeder sleeps until this many results are consumed."""
        self._bytes_in = self._bytes_out = 0
        self._input_ended = self._unbounded = False
        self._abandoned: BaseException | None = None
        self._resize_window()

    def next(self, timeout: float | None) -> Any:
        with self._lock:
            value = self._results.pop(self._consumed, _MISSING)
            if value is _MISSING:
                value = self._wait(timeout)
            self._consumed += 1
            if self._consumed == self._resume_at:
                self._room.notify()
        if type(value) is _TaskError:
            raise value.error
        return value

    def _wait(self, timeout: float | None) -> Any:
        def is_exhausted() -> bool:
            return self._input_ended and self._consumed == self._fed

        if timeout is None and not is_exhausted():
            refuse_to_wait_in_callback(self._pool)
        self._arrived.wait_for(
            lambda: self._consumed in self._results or is_exhausted() or self._abandoned, timeout
        )
        if self._consumed in self._results:
            return self._results.pop(self._consumed)
        if is_exhausted():
            raise StopIteration
        raise self._abandoned or multiprocessing.TimeoutError(f"No result after {timeout:g} s")

    def start(self, iterable: Iterable[Any]) -> None:
        self._may_be_endless = not isinstance(iterable, Sized)
        self._scheduler.feeding.add(self)
        if self._scheduler.error:
            self._abandon(self._scheduler.error)
        threading.Thread(
            target=self._feed, args=(iterable,), name="roving-imap", daemon=True
        ).start()

    def lift_bound(self) -> None:
        """Let the feeder read the rest of the input without waiting for the consumer."""
        with self._lock:
            self._unbounded = True
            self._room.notify()

    def lose_consumer(self) -> None:
        """Note that the iterator was collected. This runs in a finalizer, so takes no lock."""
        self._scheduler.result_handler.submit(self._go_on_alone)

    def _go_on_alone(self) -> None:
        """Go on running tasks with no consumer, except from a generator left by `break`."""
        self._has_consumer = False
        if self._consumed and self._may_be_endless:
            self._abandoned = StopIteration()
        self._store(0, [], wake_feeder=True)

    def _feed(self, iterable: Iterable[Any]) -> None:
        # A generator may fill one buffer again and again.
        must_copy = not isinstance(iterable, Sequence)
        try:
            iterator = iter(iterable)
            while items := list(itertools.islice(iterator, self._chunksize)):
                chunk = Chunk(self, self._fed, items)
                if are_plain(map(type, items)):
                    chunk.packed = PLAIN
                else:
                    self._pack(chunk, must_copy)
                self._fed += len(items)
                self._scheduler.submit(chunk)
                if not self._wait_for_room():
                    return
        except BaseException as error:
            self._fed += 1
            self._fail(self._fed - 1, 1, error)
        finally:
            self._input_ended = not self._abandoned
            self._store(0, [])
            self._scheduler.stop_feeding(self)

    def _pack(self, chunk: Chunk, must_copy: bool) -> None:
        with contextlib.suppress(Exception):  # The scheduler tries again, and reports it.
            parts = chunk.pack()
            self._bytes_in = size_of(parts) // len(chunk.items)
            if self._bytes_in * self._window > _MOST_BYTES_AHEAD:
                self._resize_window()
            chunk.packed = snapshot(parts) if must_copy else parts

    def _wait_for_room(self) -> bool:
        if self._fed - self._consumed >= self._window:
            with self._lock:
                while not (self._unbounded or self._abandoned):
                    self._resume_at = self._fed - self._window * 3 // 4
                    if self._consumed >= self._resume_at:
                        break
                    self._room.wait()
        return not self._abandoned

    def _resize_window(self) -> None:
        """Work out how many tasks the feeder may be ahead, from the sizes of items and results."""
        least = 2 * self._scheduler.worker_set.bounds.most * self._chunksize
        # Until a result has come, nothing is known of their size.
        affordable = self._bytes_out and _MOST_BYTES_AHEAD // (self._bytes_in + self._bytes_out)
        self._window = max(least, min(affordable, MOST_TASKS_AHEAD))

    def _succeed(self, start: int, values: list[Any], size: int) -> None:
        is_first = not self._bytes_out
        self._bytes_out = size // len(values) + 1
        self._resize_window()
        self._store(start, values, wake_feeder=is_first)

    def _fail(self, start: int, count: int, error: BaseException) -> None:
        self._store(start, [_TaskError(error)] * count)

    def _abandon(self, error: BaseException) -> None:
        self._abandoned = error
        self._store(0, [], wake_feeder=True)

    def _store(self, start: int, values: list[Any], wake_feeder: bool = False) -> None:
        self._map_state.advance(len(values))
        with self._lock:
            self._results.update(enumerate(values, start if self._ordered else self._finished))
            self._finished += len(values)
            if not self._has_consumer:
                self._results.clear()
                self._consumed, wake_feeder = self._finished, True
            if self._abandoned or (self._input_ended and self._finished == self._fed):
                self._map_state.close()
                self._pool = None
                self._drop_function()
            self._arrived.notify_all()
            if wake_feeder:
                self._room.notify()
