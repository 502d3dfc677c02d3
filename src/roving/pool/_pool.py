"""`Pool`, which checks each call and turns it into chunks for the scheduler."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Self, TypeVar

from roving import _stdlib
from roving._config import resources as _resources
from roving._core import control, in_flight
from roving._core.start_method import check_context, inherits
from roving._core.state import spawn_data
from roving._core.wire.frames import size_of
from roving._errors import UsageError
from roving._messages import notice
from roving.pool._backlog import LARGEST_BATCH
from roving.pool._imap import IMapCall, IMapIterator, IMapUnorderedIterator
from roving.pool._results import AsyncResult, BatchResult, Callback, MapResult
from roving.pool._scheduler import Scheduler
from roving.pool._share import Shared
from roving.pool._tasks import Chunk, FunctionCache, MapState, PoolCall, has_state, share_state
from roving.pool._worker_main import KEYWORDS, ONE, PLAIN, STAR, TOGETHER, WorkerSetup, are_plain
from roving.pool._workers import Bounds

if TYPE_CHECKING:
    from roving._core.worker_group import WorkerGroup

_T = TypeVar("_T")
_NO_KEYWORDS: Mapping[str, Any] = {}
_MOST_BYTES_WAITING = 256 << 20
_BEFORE_CHILDREN_ARE_JOINED = 15
_IDLE_SECONDS = 60


class Pool:
    """A `multiprocessing.Pool` whose workers can run anywhere, and are replaced if they are lost.

    The tasks of a lost worker run again, so a task should be safe to run twice. Leaving a `with`
    block terminates the pool, so collect results inside it. If Ctrl-C interrupts a call that waits,
    such as `map`, those of its tasks that have not started are dropped.

    Each worker's BLAS and OpenMP threads are capped to its share of the CPUs, unless you have set
    `OMP_NUM_THREADS` or that library's own variable.

    Small tasks are batched, and sent ahead to hide the network's delay. With `retries=0` or
    `maxtasksperchild`, a worker instead waits a round trip for each chunk.

    Args:
        processes: How many workers to start. The default is `cpu_count()`, divided by `cpu`; or
            as many as fit in the allocation, if the workers are to run in the driver's own.
        initializer: A function that each worker calls before its first task.
        initargs: The arguments of `initializer`.
        maxtasksperchild: How many chunks of tasks a worker runs before it is replaced.
        context: A context from `get_context`, which fixes the workers' start method.
        min_workers: Makes the pool elastic. It keeps at least this many workers, and grows with its
            backlog up to `processes`. Jobs that are still pending five seconds after the backlog
            has gone are cancelled. Workers that share a job go together, so more may stay.
        idle_timeout: How long an elastic pool keeps a worker that has nothing to do, in seconds or
            as a span such as "5m". The default is a minute. On its own, it implies `min_workers=0`.
        retries: How often a task may lose its worker and run again, before it ends in `WorkerLost`.
            With 0, no task runs twice.
        timeout: The seconds that a task may run, before its worker is killed and it ends in
            `TaskTimeout`. It counts from the task's own start, and each call may set its own. Tasks
            whose timeout is under 0.2 s are not batched. One that holds the GIL in a batch can take
            twice its timeout to fail.
        cpu: The CPUs that each worker needs.
        gpu: The GPUs that each worker needs.
        memory: The memory that each worker needs, in MB or as a size such as "4G".
        error_handling: Fiber's argument. False gives a notice and has no effect; see `retries`.

    Raises:
        UsageError: An argument is out of range, or the context is not Roving's.
        TypeError: `initializer` is not callable.
        RovingError: The backend cannot start workers.

    Example:
        >>> with roving.Pool(2) as pool:
        ...     pool.map(abs, [-1, -2, -3])
        [1, 2, 3]
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: object = None,
        *,
        min_workers: int | None = None,
        idle_timeout: float | str | None = None,
        retries: int = 3,
        timeout: float | None = None,
        cpu: float | None = None,
        gpu: float | None = None,
        memory: float | str | None = None,
        error_handling: bool = True,
    ) -> None:
        from roving._core.worker_group import WorkerGroup

        if isinstance(context, bool):  # This is Fiber's fifth argument.
            error_handling = context
            context = None
        if not error_handling:
            notice("error_handling=False has no effect in Roving: lost tasks are always run again.")
        method = check_context(context)
        resources = _resources.parse(cpu, gpu, memory)
        if min_workers is None and idle_timeout is not None:
            min_workers = 0
        self._min_workers = None if min_workers is None else whole("min_workers", min_workers, 0)
        if processes is None:
            processes = max(self._default_size(cpu, gpu, memory), self._min_workers or 0)
        self._size = self._first_size = whole("processes", processes, least=1)
        _check_range(self._min_workers, self._size)
        idle_seconds = _parse_idle_timeout(idle_timeout)
        self._maxtasksperchild = maxtasksperchild
        if maxtasksperchild is not None:
            whole("maxtasksperchild", maxtasksperchild, least=1)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        whole("retries", retries, least=0)
        self._timeout = _parse_timeout(timeout)
        self._worker_group = WorkerGroup(resources, self._size)
        self._worker_group.variables = self._first_variables()
        preparation = initializer, tuple(initargs)
        if inherits(method):
            inheritance = spawn_data.inheritance(preparation, self._worker_group, True)
            setup = WorkerSetup(None, inheritance, maxtasksperchild)
        else:
            setup = WorkerSetup(preparation, None, maxtasksperchild)
        self._scheduler = scheduler = Scheduler(
            self._worker_group, self._bounds(), idle_seconds, setup, retries
        )
        self._terminate = _stdlib.finalize(self, scheduler.terminate, _BEFORE_CHILDREN_ARE_JOINED)
        self._running = True
        self._started = self._has_paused_itself = False
        self._functions = FunctionCache()
        self._last_size = 0
        control.add_pool(self)
        if not self._worker_group.is_remote or any(resources):
            self._start_workers()

    def _first_variables(self) -> Mapping[str, str]:
        """Environment variables that a worker must have before it loads any of the program."""
        return {}

    def apply(
        self,
        func: Callable[..., _T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = _NO_KEYWORDS,
        *,
        timeout: float | None = None,
    ) -> _T:
        """Call `func(*args, **kwds)` in a worker, wait for it, and return its value.

        Args:
            func: The function to call.
            args: Its positional arguments.
            kwds: Its keyword arguments.
            timeout: The seconds that the task may run. The default is the pool's.

        Raises:
            ValueError: The pool has been closed.
            Exception: Whatever the task raised, or another error of `AsyncResult.get`.
        """
        result: AsyncResult[_T] = AsyncResult(self, func, STAR, self._admit(func, timeout))
        self._scheduler.submit_now(self._single_task(result, args, kwds), await_reply=True)
        return result._get_or_cancel()

    def apply_async(
        self,
        func: Callable[..., _T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = _NO_KEYWORDS,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        timeout: float | None = None,
        affinity: int | None = None,
    ) -> AsyncResult[_T]:
        """Submit the task `func(*args, **kwds)`, and return its `AsyncResult` without waiting.

        Args:
            func: The function to call.
            args: Its positional arguments.
            kwds: Its keyword arguments.
            callback: Is called with the task's value. Callbacks share one thread, so keep it short.
            error_callback: Is called with the task's error, if it fails.
            timeout: The seconds that the task may run. The default is the pool's.
            affinity: Tasks with the same number run in order on one worker, and change worker only
                when workers come or go. The numbers from 0 to below the pool's size each get a
                worker of their own, and larger ones wrap round. An elastic pool keeps that worker
                until the number has gone unused for `idle_timeout`.

        Raises:
            ValueError: The pool has been closed.

        Example:
            >>> with roving.Pool(2) as pool:
            ...     result = pool.apply_async(pow, (2, 10))
            ...     result.get()
            1024
        """
        result: AsyncResult[_T]
        result = AsyncResult(self, func, STAR, self._admit(func, timeout), callback, error_callback)
        chunk = self._single_task(result, args, kwds)
        if affinity is None:
            self._scheduler.submit_now(chunk, await_reply=False)
        else:
            chunk.affinity = whole("affinity", affinity, least=0)
            self._scheduler.submit_to_slot(chunk)
        return result

    def map(
        self,
        func: Callable[[Any], _T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        timeout: float | None = None,
        progress: bool = False,
    ) -> list[_T]:
        """Return `[func(item) for item in iterable]`, computed in parallel.

        As in the standard library, do not change the items until their tasks have finished. A
        function that has state, such as a bound method, is copied for each chunk, and so is a list
        or array that the items share. Those chunks are the ones that the standard library would
        cut, or single tasks if there is a `timeout`. Use `share` for what tasks only read.

        Args:
            func: The function to call on each item.
            iterable: The items, which are all read at once.
            chunksize: How many tasks travel together. By default the pool chooses, by their speed.
            timeout: The seconds that each task may run. The default is the pool's.
            progress: Show a progress bar on standard error.

        Raises:
            ValueError: The pool has been closed.
            Exception: The first error to arrive from a task, once all have ended. See
                `AsyncResult.get`.
        """
        result = self.map_async(func, iterable, chunksize, timeout=timeout, progress=progress)
        return result._get_or_cancel()

    def map_async(
        self,
        func: Callable[[Any], _T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        timeout: float | None = None,
        progress: bool = False,
    ) -> MapResult[_T]:
        """Submit a `map`, and return its `MapResult` without waiting.

        It takes the arguments of `map`, and these.

        Args:
            callback: Is called once, with the whole list of results.
            error_callback: Is called once, with the first error, if any task fails.
        """
        result: MapResult[_T]
        result = MapResult(self, func, ONE, self._admit(func, timeout), callback, error_callback)
        return self._submit_map(result, iterable, chunksize, progress)

    def starmap(
        self,
        func: Callable[..., _T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        *,
        timeout: float | None = None,
        progress: bool = False,
    ) -> list[_T]:
        """Return `[func(*item) for item in iterable]`, computed in parallel.

        The arguments and errors are those of `map`.
        """
        result = self.starmap_async(func, iterable, chunksize, timeout=timeout, progress=progress)
        return result._get_or_cancel()

    def starmap_async(
        self,
        func: Callable[..., _T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        timeout: float | None = None,
        progress: bool = False,
    ) -> MapResult[_T]:
        """Submit a `starmap`, and return its `MapResult` without waiting.

        The arguments are those of `map_async`.
        """
        result: MapResult[_T]
        result = MapResult(self, func, STAR, self._admit(func, timeout), callback, error_callback)
        return self._submit_map(result, iterable, chunksize, progress)

    def imap(
        self,
        func: Callable[[Any], _T],
        iterable: Iterable[Any],
        chunksize: int = 1,
        *,
        timeout: float | None = None,
        progress: bool = False,
    ) -> IMapIterator[_T]:
        """Return an iterator over `func(item)` for each item, in the order of the input.

        A task's error is raised when the iteration reaches it. A function that has state, such as a
        bound method, is copied for each chunk.

        Args:
            func: The function to call on each item.
            iterable: The items. They may be endless, since until `join` at most 4,096 or about
                256 MB are read ahead (but at least two chunks a worker). If the iterator is dropped
                part-way, the rest of a generator is not read.
            chunksize: How many tasks are pickled together.
            timeout: The seconds that each task may run. The default is the pool's.
            progress: Show a progress bar on standard error.

        Raises:
            ValueError: The pool has been closed.

        Example:
            >>> import itertools
            >>> with roving.Pool(2) as pool:
            ...     squares = pool.imap(lambda n: n * n, itertools.count())
            ...     list(itertools.islice(squares, 4))
            [0, 1, 4, 9]
        """
        return self._submit_imap(IMapIterator, func, iterable, chunksize, timeout, progress)

    def imap_unordered(
        self,
        func: Callable[[Any], _T],
        iterable: Iterable[Any],
        chunksize: int = 1,
        *,
        timeout: float | None = None,
        progress: bool = False,
    ) -> IMapIterator[_T]:
        """Return an iterator like that of `imap`, whose results come in the order they finish.

        The arguments and errors are those of `imap`.
        """
        return self._submit_imap(
            IMapUnorderedIterator, func, iterable, chunksize, timeout, progress
        )

    def map_batches(
        self,
        func: Callable[[list[Any]], Sequence[_T]],
        iterable: Iterable[Any],
        *,
        batch_size: int | None = None,
        evenly: bool = False,
        timeout: float | None = None,
        progress: bool = False,
    ) -> list[_T]:
        """Return `func(list(iterable))`, computed in batches, without waiting for a slow worker.

        An item that is overdue is given to another worker too, and the first answer counts, so
        `func` must be safe to run twice. An item is with at most three workers at once, or one if
        `retries` is 0. A batch is overdue after 1.5 times the usual time for its size plus three
        standard deviations, and at least 50 ms. The usual time comes from the recent batches of
        the same function, so none is overdue until one has finished.

        A worker that has been overtaken gets smaller batches until it keeps up again, and after
        three times a notice names it. Batches wait for the pool's other tasks. Each is one task to
        `maxtasksperchild`, and a worker may keep its copy of `func` from one to the next.

        A worker that is still stuck after the call is replaced. It first gets the longest of
        `lost_after`, the call's duration and 30 times its batch's allowance, or 2 s after `close`.

        Args:
            func: Takes a list of items, and returns a sequence with one result for each.
            iterable: The items, which are all read at once.
            batch_size: The most items in one batch. Batches shrink towards the end.
            evenly: Begin by giving each worker its whole share, for a `func` that is much slower on
                small batches.
            timeout: The seconds that a batch may run for each of its items. The default is the
                pool's.
            progress: Show a progress bar on standard error.

        Raises:
            ValueError: The pool has been closed.
            UsageError: `func` did not return one result for each item.
            Exception: The first error of any batch, as soon as it arrives. See `AsyncResult.get`.

        Example:
            >>> with roving.Pool(2) as pool:
            ...     pool.map_batches(lambda batch: [2 * n for n in batch], range(5), batch_size=2)
            [0, 2, 4, 6, 8]
        """
        return self.map_batches_async(
            func, iterable, batch_size=batch_size, evenly=evenly, timeout=timeout, progress=progress
        )._get_or_cancel()

    def map_batches_async(
        self,
        func: Callable[[list[Any]], Sequence[_T]],
        iterable: Iterable[Any],
        *,
        batch_size: int | None = None,
        evenly: bool = False,
        callback: Callback = None,
        error_callback: Callback = None,
        timeout: float | None = None,
        progress: bool = False,
    ) -> BatchResult[_T]:
        """Submit a `map_batches`, and return its `BatchResult` without waiting.

        It takes the arguments of `map_batches`, and the callbacks of `map_async`.
        """
        timeout, items = self._admit(func, timeout), list(iterable)
        most = len(items) if batch_size is None else whole("batch_size", batch_size, least=1)
        result: BatchResult[_T]
        result = BatchResult(self, func, TOGETHER, timeout, callback, error_callback)
        map_state = MapState(func, len(items), progress, self._scheduler.drop_share, keep=True)
        result._expect(len(items), map_state)
        if items:
            self._scheduler.start_speculation(result, items, most, evenly)
        return result

    def share(self, value: _T) -> _T:
        """Return a handle that is sent in place of `value`, and arrives as the value itself.

        The value is copied now, sent once to each job and unpickled once by each worker, whose
        tasks should not change it. It is freed when the handle is dropped.

        Example:
            >>> with roving.Pool(2) as pool:
            ...     table = pool.share({"a": 1, "b": 2})
            ...     pool.starmap(dict.get, [(table, "a"), (table, "b")])
            [1, 2]
        """
        parts, references = in_flight.pack(value, reusable=True)
        return Shared(parts, references, self._scheduler.drop_share)  # type: ignore[return-value]

    def resize(self, processes: int, *, min_workers: int | None = None) -> None:
        """Change the number of workers, without waiting.

        A worker that is let go first finishes what it is running.

        Args:
            processes: How many workers to have or, in an elastic pool, to have at most. With 0 the
                pool is paused: its tasks wait until it is resized again, or closed. Machines that
                have joined the run go on working.
            min_workers: A new least number of workers, which makes the pool elastic.

        Raises:
            UsageError: A number is not whole or is below 0, or `min_workers` is above `processes`.
            ValueError: The pool has been closed.
        """
        self._check_running()
        self._scale(processes, min_workers)
        self._has_paused_itself = not processes

    def wait_until_workers_up(self) -> None:
        """Wait until every worker has started and run its initializer.

        An elastic pool waits only for its `min_workers`, and a paused one for none.

        Raises:
            RovingError: Not all of the workers can start.
            ValueError: The pool has been closed.
        """
        self._check_running()
        if not self._started:
            self._start_workers()
        self._scheduler.wait_for_workers()

    def close(self) -> None:
        """Take no more tasks, and let the workers exit once all are done.

        Workers whose jobs have not started by then are withdrawn, and never run the initializer.
        """
        self._running = False
        self._scheduler.close()
        if self._has_paused_itself:  # Nothing could resume it now, and `join` would never return.
            self._scale(self._size)

    def terminate(self) -> None:
        """Stop the workers now. Waiting for an unfinished task then raises."""
        self._running = False
        self._terminate()
        self.join()

    def join(self) -> None:
        """Wait for the workers to exit.

        Raises:
            ValueError: Neither `close` nor `terminate` has been called.
        """
        if self._running:
            raise ValueError("Pool is still running")
        for call in list(self._scheduler.feeding):
            if isinstance(call, IMapCall):
                call.lift_bound()  # No one is going to consume its results until we return.
        self._scheduler.join()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.terminate()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A pool cannot be pickled. A worker that needs one can make its own.")

    def __repr__(self) -> str:
        state = "RUN" if self._running else "TERMINATE" if self._scheduler.error else "CLOSE"
        return f"<roving.pool.{type(self).__name__} state={state} pool_size={self._processes}>"

    @staticmethod
    def _default_size(
        cpu: float | None = None, gpu: float | None = None, memory: float | str | None = None
    ) -> int:
        from roving._core.worker_group import default_size

        return default_size(_resources.parse(cpu, gpu, memory))

    @property
    def _processes(self) -> int:
        """The number of workers at full size. Libraries read it, as the standard library has it."""
        return self._scheduler.worker_set.full_size

    @property
    def _is_live(self) -> bool:
        """Whether it may still run tasks, as one that is closed does until they are done."""
        return self._scheduler.thread.is_alive() and not self._scheduler.error

    def _bounds(self, is_paused: bool = False) -> Bounds:
        least = self._size if self._min_workers is None else min(self._min_workers, self._size)
        return Bounds(least, self._size, is_paused)

    def _scale(self, processes: int, min_workers: int | None = None) -> None:
        """Resize the pool, even if it is closed. A pause that begins here outlasts `close`."""
        processes = whole("processes", processes, least=0)
        if min_workers is not None:
            _check_range(min_workers := whole("min_workers", min_workers, least=0), processes)
        if processes > self._worker_group.most:
            self._worker_group.plan(self._worker_group.resources, processes)
        if processes:
            self._size = processes
            self._min_workers = self._min_workers if min_workers is None else min_workers
        self._has_paused_itself = False
        self._scheduler.resize(self._bounds(is_paused=not processes))

    def _report(self) -> dict[str, object]:
        least, most, is_paused = self._scheduler.worker_set.bounds
        return {"min_workers": least, "max_workers": most, "paused": is_paused}

    def _welcome(self, worker_group: WorkerGroup, count: int) -> None:
        self._scheduler.add_external_group(worker_group, count)

    def _check_running(self) -> None:
        if not self._running:
            raise ValueError("Pool not running")

    def _start_workers(self) -> None:
        self._started = True
        try:
            self._scheduler.start_workers()
        except BaseException:
            self.terminate()
            raise

    def _admit(self, func: Callable[..., Any], timeout: float | None) -> float | None:
        """Check that the pool can run `func`, and return the timeout that applies."""
        self._check_running()
        needs = _resources.of(func)
        if not self._started:
            if needs:
                self._worker_group.plan(needs.or_else(self._worker_group.resources), self._size)
            self._start_workers()
        if needs and needs.exceed(self._worker_group.resources):
            name = getattr(func, "__qualname__", func)
            problem = (
                f"{name} needs {needs}, but the pool's workers have {self._worker_group.resources}."
            )
            if self._worker_group.is_remote:
                raise UsageError(f"{problem} Give it a pool of its own, or use Pool({needs}).")
            if needs.gpu:
                notice(f"{problem} Use Pool(gpu={needs.gpu}) to give each worker its own GPUs.")
        return self._timeout if timeout is None else _parse_timeout(timeout)

    def _single_task(self, call: PoolCall, args: Iterable[Any], kwds: Mapping[str, Any]) -> Chunk:
        """Return the chunk of a call that has one task."""
        call._style = KEYWORDS if kwds else STAR
        chunk = Chunk(call, 0, [(args, kwds) if kwds else args])
        call._packed_function = None
        # Pickling now guards against later changes, while memory allows.
        if len(self._scheduler.waiting) * self._last_size < _MOST_BYTES_WAITING:
            try:
                function = call._packed_function = self._functions.pack(call._function)
                chunk.references, self._last_size = function.references, function.size
                if not kwds and type(args) is tuple and (not args or are_plain(map(type, args))):
                    chunk.packed = PLAIN
                else:
                    self._last_size += size_of(chunk.pack())
            except Exception:
                pass  # The scheduler tries again, and reports it.
        return chunk

    def _submit_map(
        self, result: MapResult[_T], iterable: Iterable[Any], chunksize: int | None, progress: bool
    ) -> MapResult[_T]:
        items, function = list(iterable), result._function
        is_stateful = has_state(function) or (len(items) > 1 and share_state(items[0], items[1]))
        if chunksize is None or not items:
            chunksize = max(1, -(-len(items) // (4 * self._processes)))  # the standard library's
            result._may_split = self._maxtasksperchild is None and not is_stateful
            if not is_stateful:
                chunksize = min(chunksize, LARGEST_BATCH)
        else:
            chunksize = whole("chunksize", chunksize, least=1)
            result._may_split = False
        map_state = MapState(
            function, len(items), progress, self._scheduler.drop_share, is_stateful
        )
        result._expect(len(items), map_state)
        for start in range(0, len(items), chunksize):
            self._scheduler.submit(Chunk(result, start, items[start : start + chunksize]))
        return result

    def _submit_imap(
        self,
        kind: type[IMapIterator[_T]],
        func: Callable[[Any], _T],
        iterable: Iterable[Any],
        chunksize: int,
        timeout: float | None,
        progress: bool,
    ) -> IMapIterator[_T]:
        timeout, chunksize = self._admit(func, timeout), whole("chunksize", chunksize, least=1)
        total = len(iterable) if progress and isinstance(iterable, Sized) else None
        map_state = MapState(func, total, progress, self._scheduler.drop_share, has_state(func))
        feed = IMapCall(self, func, timeout, map_state, chunksize, ordered=kind is IMapIterator)
        feed.start(iterable)
        return kind(feed)


def whole(name: str, value: Any, least: int) -> int:
    """Return an argument as an integer, or raise `UsageError`."""
    if not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise UsageError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def _check_range(min_workers: int | None, processes: int) -> None:
    if min_workers is not None and min_workers > processes:
        raise UsageError(
            f"min_workers must be at most the pool's size, {processes}, not {min_workers}."
        )


def _parse_idle_timeout(span: float | str | None) -> float:
    seconds = _IDLE_SECONDS if span is None else _resources.seconds(span)
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds >= 0):
        raise UsageError(
            f'idle_timeout must be a number of seconds, or a span such as "5m", not {span!r}.'
        )
    return seconds


def _parse_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise UsageError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")
    return timeout
