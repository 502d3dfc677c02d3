"""`Executor`: a pool behind the interface of `concurrent.futures`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import signal
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from concurrent.futures._base import PENDING, RUNNING
from typing import Any, TypeVar

from roving import _stdlib
from roving.pool._pool import Pool, whole
from roving.pool._tasks import PoolCall

__all__ = ["Executor"]

_T = TypeVar("_T")
_BEFORE_POOLS_ARE_TERMINATED = 20

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` on a `Pool`. A lost worker is replaced, and breaks nothing.

    Args:
        max_workers: How many workers to start. The default is that of `Pool`.
        mp_context: A context from `get_context`, which fixes the workers' start method.
        initializer: A function that each worker calls before its first task.
        initargs: The arguments of `initializer`.
        max_tasks_per_child: How many tasks a worker runs before it is replaced.
        **pool_options: `min_workers`, `idle_timeout`, `retries`, `timeout`, `cpu`, `gpu` and
            `memory`, as for `Pool`.

    Raises:
        UsageError: An argument is out of range, or the context is not Roving's.

    Example:
        >>> with roving.Executor(2) as executor:
        ...     executor.submit(pow, 2, 10).result()
        1024
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        **pool_options: Any,
    ) -> None:
        self._pool = Pool(
            max_workers, initializer, initargs, max_tasks_per_child, mp_context, **pool_options
        )
        self._max_workers = self._pool._processes  # Libraries read it.
        self._unfinished: weakref.WeakSet[_FutureCall] = weakref.WeakSet()
        _pools.add(self._pool)

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Submit the task `fn(*args, **kwargs)`, and return its future.

        The future counts as running once its task has been sent to a worker. If the worker hands
        the task back, it can be cancelled again.

        Raises:
            RuntimeError: The executor has been shut down.
        """
        future: Future[_T] = Future()
        call = _FutureCall(future, self._pool, fn, self._admit(fn))
        self._unfinished.add(call)
        chunk = self._pool._single_task(call, args, kwargs)
        self._pool._scheduler.submit_now(chunk, await_reply=False)
        return future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Submit a task for each item, and return an iterator over the results in order.

        Args:
            fn: The function to call, with one argument from each iterable.
            *iterables: The items, up to the end of the shortest.
            timeout: The seconds from now after which the iterator raises `TimeoutError` in place of
                waiting.
            chunksize: How many items make one task.
            buffersize: The most tasks to submit ahead of the results that have been taken. With
                None, all of the items are read and submitted at once.

        Raises:
            UsageError: `chunksize` or `buffersize` is less than 1.
            RuntimeError: The executor has been shut down.
        """
        whole("chunksize", chunksize, least=1)
        if buffersize is not None:
            whole("buffersize", buffersize, least=1)
        if chunksize == 1 and buffersize is None:
            return super().map(fn, *iterables, timeout=timeout)
        self._admit(fn)
        items = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(items, chunksize)), [])
        run_chunk = functools.partial(_run_chunk, fn)
        deadline = None if timeout is None else time.monotonic() + timeout
        unsubmitted = (self.submit(run_chunk, chunk) for chunk in chunks)
        submitted = deque(itertools.islice(unsubmitted, buffersize))
        return _buffered_results(submitted, unsubmitted, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and let the workers exit once all are done.

        Args:
            wait: Return only when the workers have exited.
            cancel_futures: Cancel the tasks that have not started.
        """
        self._pool.close()
        if cancel_futures:
            for call in list(self._unfinished):
                call.cancel()
            self._pool.close()  # Have it look again, in case it has no worker to wake it.
        if wait:
            self._pool.join()

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        """Wait for the tasks, unless Ctrl-C ended the block. Workers do not get that signal."""
        if kind and issubclass(kind, KeyboardInterrupt):
            self.terminate_workers()
        self.shutdown()

    def terminate_workers(self) -> None:
        """Shut down now, and send every worker SIGTERM, without waiting for them to exit.

        Tasks that have not started are cancelled, and those that have end in `RovingError`.
        """
        self._stop_workers(signal.SIGTERM)

    def kill_workers(self) -> None:
        """Do as `terminate_workers` does, but with SIGKILL."""
        self._stop_workers(signal.SIGKILL)

    def _stop_workers(self, number: int) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        self._pool._scheduler.terminate(number)

    def _admit(self, function: Callable[..., Any]) -> float | None:
        if not self._pool._running:
            raise RuntimeError("cannot schedule new futures after shutdown")
        return self._pool._admit(function, None)


def _run_chunk(function: Callable[..., _T], chunk: list[tuple[Any, ...]]) -> list[_T]:
    return list(itertools.starmap(function, chunk))


def _buffered_results(
    submitted: deque[Future[list[_T]]],
    unsubmitted: Iterator[Future[list[_T]]],
    deadline: float | None,
) -> Iterator[_T]:
    """Yield each chunk's results, and submit another chunk for each one that is taken."""
    try:
        while submitted:
            results = submitted[0].result(None if deadline is None else deadline - time.monotonic())
            submitted.popleft()
            submitted.extend(itertools.islice(unsubmitted, 1))
            yield from results
    finally:
        for future in submitted:
            future.cancel()


class _FutureCall(PoolCall):
    """A call of one task, whose outcome goes to a future."""

    _can_be_cancelled = True
    _unwanted = False

    def __init__(
        self, future: Future[Any], pool: Pool, function: Callable[..., Any], timeout: float | None
    ) -> None:
        self._future, self._pool, self._function, self._timeout = future, pool, function, timeout

    def cancel(self) -> None:
        self._unwanted = True
        self._future.cancel()

    def _begin(self) -> bool:
        if self._unwanted:  # Its worker may have died, which leaves it running.
            self._put_off()
        return self._future.running() or self._future.set_running_or_notify_cancel()

    def _is_cancelled(self) -> bool:
        return self._future.cancelled() or self._unwanted

    def _put_off(self) -> None:
        with self._future._condition:  # A future has no public way back to where `cancel` works.
            if self._future._state == RUNNING:
                self._future._state = PENDING
        if self._unwanted:
            self._future.cancel()

    def _succeed(self, start: int, values: list[Any], size: int) -> None:
        self._future.set_result(values[0])

    def _fail(self, start: int, count: int, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):  # It was cancelled.
            self._future.set_exception(error)

    def _abandon(self, error: BaseException) -> None:
        self._fail(0, 1, error)


def _finish_at_exit() -> None:
    """Wait for pending futures before the program ends, as the standard executors do."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return  # Ctrl-C has ended it, and its workers may be waiting for a cluster.
    for pool in list(_pools):
        pool.close()
        pool.join()


_stdlib.finalize(None, _finish_at_exit, _BEFORE_POOLS_ARE_TERMINATED)
