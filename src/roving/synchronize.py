"""Locks, semaphores, conditions, events and barriers, for any processes of a run.

Each lives in the process that made it, its *maker*, and works from any host. Once the maker has
ended, using one raises `RovingError`, though on its machine a lock works until it must be waited
for. All take `ctx`, as the standard library's do: it must be a context of Roving's or None, and
makes no difference.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import os
import time
import types
import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, TypeVar

from roving._core import flush, loop
from roving._core.shared import locks, memory, primitives
from roving._core.shared.client import Reference
from roving._core.shared.locks import (
    BORROWED,
    BUSY,
    ENDING,
    GIVEN,
    HANDED_OVER,
    ONE_ACCESS,
    OWNER,
    PID,
    QUEUED,
    RELEASED,
    RETURNED,
    SUSPECT,
    TAKEN,
    WAITING,
)
from roving._core.start_method import check_context
from roving._errors import LockAbandoned, RovingError

__all__ = [
    "Barrier",
    "BoundedSemaphore",
    "Condition",
    "Event",
    "Lock",
    "LockAbandoned",
    "RLock",
    "Semaphore",
]

SEM_VALUE_MAX = 2**31 - 1

_T = TypeVar("_T")
_SCRATCH = memory.cells(None, None)


class _SemLock(Reference):
    """A holder's side of a lock or semaphore. `_core/shared/locks.py` explains the shared cells.

    Python runs a signal handler, or another thread, only at a call or a loop's turn. So neither
    comes between taking a permit and recording it: the permit is taken by stepping `_attempts`,
    which is no call. That, and speed, are why the quick paths are written out in each method.
    """

    __slots__ = ("_attempts", "_mapping", "_number", "_own", "_semaphore", "_shared")
    _limit: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        new = super().__new__(cls)
        new._detach()
        return new

    def locked(self) -> bool:
        """Return whether `acquire` would have to wait for another holder just now."""
        return not self._value()

    def __repr__(self) -> str:
        return f"<roving.{type(self).__name__} of {self._maker}>"

    def _detach(self) -> None:
        """Forget the shared memory, so that every quick attempt fails and the maker is called."""
        self._semaphore: Any = None
        self._attempts: Iterator[bool] = itertools.repeat(False)
        self._own = self._shared = _SCRATCH

    def _attach(self, details: Any, fds: list[int]) -> None:
        if not details:
            return
        semaphore_format, location, offset, own_offset, self._number = details
        mapping = self._mapping = memory.map_offered(location, fds)
        if mapping is None or semaphore_format != locks.semaphore_format():
            return
        shared, own = memory.cells(mapping, offset), memory.cells(mapping, own_offset)
        if not fds:
            own[PID] = int(os.readlink("/proc/self"))  # as the maker knows it
        semaphore = locks.semaphore_at(mapping, offset, self._limit)
        attempts = map(semaphore.acquire, itertools.repeat(False))
        self._shared, self._own, self._semaphore, self._attempts = shared, own, semaphore, attempts

    def _wait(self, how: int, timeout: float | None) -> bool:
        """Acquire, after a quick attempt has failed."""
        client = self._client  # A forked child takes its hold here.
        if self._semaphore is None:
            return self._ask_maker(how, timeout)
        left = math.inf if timeout is None else max(0.0, float(timeout))
        deadline = time.monotonic() + left
        if left and loop.is_current():
            loop.refuse_to_wait()
        while True:
            if left and self._shared[QUEUED] == 1:
                taken = self._ask_maker(how, left)
            else:
                attempt = map(self._semaphore.acquire, [left > 0], [min(left, locks.POLL_SECONDS)])
                self._own[WAITING] += 1
                try:
                    taken = self._block(how, attempt)
                finally:
                    self._own[WAITING] -= 1
            if taken or (self._shared[SUSPECT] and self._ask_maker(how, 0)):
                return True
            if client.has_ended():
                raise self._unreachable()
            if (left := deadline - time.monotonic()) <= 0:
                return False

    def _ask_maker(self, how: int, timeout: float | None) -> bool:
        may_wait, is_direct = timeout is None or timeout > 0, self._semaphore is not None
        if not self._call("acquire", how, may_wait, is_direct, timeout=timeout):
            return False
        self._note_grant(how)
        return True

    def _tell_maker(self) -> None:
        """Tell the maker of a release, since it has calls waiting for one."""
        if self._shared[QUEUED] != ENDING:
            self._call("serve_queue")
        elif self._client.has_ended():
            raise self._unreachable()

    def _block(self, how: int, attempt: Iterator[bool]) -> bool:
        """Step `attempt`, which waits for a permit, and record the permit if one comes."""
        raise NotImplementedError

    def _note_grant(self, how: int) -> None:
        """Note that the maker has taken and recorded a permit for this process."""
        raise NotImplementedError

    def _value(self) -> int:
        if self._semaphore is None or self._shared[SUSPECT]:
            return int(self._call("value"))
        return int(self._semaphore._get_value())

    @property
    def _semlock(self) -> Any:
        """What the standard library's queues ask of the semaphores that a context gives them."""
        return types.SimpleNamespace(_get_value=self._value, _is_zero=self.locked)


class Semaphore(_SemLock):
    """A count of permits, which `acquire` takes and `release` gives. It is a context manager.

    Args:
        value: How many permits there are at first.
        ctx: A context of Roving's, or None.

    Raises:
        ValueError: `value` is negative.

    Example:
        >>> downloads = roving.Semaphore(4)
        >>> with downloads:  # At most four processes are in this block.
        ...     fetch(url)
    """

    __slots__ = ("_debt", "_is_bounded", "_is_unlisted")
    _is_bounded: bool
    _is_unlisted: bool

    def __init__(self, value: int = 1, *, ctx: object = None) -> None:
        check_context(ctx)
        if (value := operator.index(value)) < 0:
            raise ValueError("a semaphore's initial value must be 0 or more")
        if value > SEM_VALUE_MAX:
            raise OverflowError(f"a semaphore's initial value must be at most {SEM_VALUE_MAX}")
        bounded = self._is_bounded
        self._limit = value if bounded else SEM_VALUE_MAX
        super().__init__(locks.SemaphoreState(type(self).__name__, value, self._limit, bounded))

    def acquire(
        self, block: bool = True, timeout: float | None = None, blocking: bool = True
    ) -> bool:
        """Take a permit, and return whether that succeeded. The arguments are `Lock.acquire`'s.

        Raises:
            LockAbandoned: The processes that have the permits have all died.
            WorkerLost: None is free, and the processes that could release one have died.
        """
        if self._is_unlisted:
            _to_hand_over.add(self)
            flush.add(_hand_over_permits)
            self._is_unlisted = False
        how = BORROWED if self._is_bounded else TAKEN
        return self._take(how, timeout if block and blocking else 0)

    def release(self) -> None:
        """Add a permit, which wakes one process that waits for it.

        Raises:
            ValueError: It is a `BoundedSemaphore`, and has all of its permits already.
        """
        self._give(self._is_bounded)

    def get_value(self) -> int:
        """Return how many permits are free just now."""
        return self._value()

    def __enter__(self) -> bool:
        return self._take(BORROWED, None)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._give(True)

    def _take(self, how: int, timeout: float | None) -> bool:
        own = self._own
        own[BUSY] = 1
        for taken in self._attempts:
            if taken:
                own[how] += 1
                own[BUSY] = 0
                if how == BORROWED:
                    self._debt += 1
                return True
            break
        own[BUSY] = 0
        if self._is_bounded:
            return self._wait(how, timeout)
        return self._wait_for_signal(how, timeout)

    def _wait_for_signal(self, how: int, timeout: float | None) -> bool:
        return self._wait_for_others(
            lambda seconds: self._wait(how, seconds), timeout, "release this semaphore"
        )

    def _give(self, is_return: bool) -> None:
        if flush.may_be_unsettled:
            flush.settle()
        how = GIVEN
        if is_return and self._debt:
            how = RETURNED
            self._debt -= 1
        if self._semaphore is None:
            self._call("release", how)
            return
        own, shared = self._own, self._shared
        own[BUSY] = shared[RELEASED] = 1
        own[how] += 1
        try:
            self._semaphore.release()
        except ValueError:
            own[TAKEN] += 1  # Nothing was released, and this evens the record.
            raise
        finally:
            own[BUSY] = 0
        if shared[QUEUED]:
            self._tell_maker()

    def _block(self, how: int, attempt: Iterator[bool]) -> bool:
        (taken,) = attempt
        if taken:
            self._own[how] += 1
            self._debt += how == BORROWED
        return taken

    def _note_grant(self, how: int) -> None:
        self._debt += how == BORROWED

    def _detach(self) -> None:
        super()._detach()
        self._debt = 0
        self._is_bounded = self._is_unlisted = isinstance(self, BoundedSemaphore)

    def _hand_over(self) -> None:
        debt, self._debt, self._is_unlisted = self._debt, 0, True
        if self._semaphore is not None:
            self._own[HANDED_OVER] += debt
        elif debt:
            with contextlib.suppress(RovingError):  # Its maker has ended.
                self._call("hand_over", debt)


class BoundedSemaphore(Semaphore):
    """A `Semaphore`, with the same arguments, that cannot be released beyond its first value."""


_to_hand_over: weakref.WeakSet[Semaphore] = weakref.WeakSet()


def _hand_over_permits() -> None:
    """Leave this process's permits for others to release, if its task has ended well."""
    while _to_hand_over and not flush.has_failed:
        _to_hand_over.pop()._hand_over()


class Lock(_SemLock):
    """A lock that one thread of one process holds at a time, and that any may release.

    If its holder dies, those who wait get `LockAbandoned` in place of waiting for ever.

    Args:
        ctx: A context of Roving's, or None.

    Example:
        >>> lock = roving.Lock()
        >>> with roving.Pool(1) as pool, lock:
        ...     pool.apply(lock.acquire, (False,))
        False
    """

    __slots__ = ("_depth", "_is_recursive", "_owner", "_pin")
    _owner: int | None
    _pin: list[Lock | None]
    _limit = 1

    def __init__(self, *, ctx: object = None) -> None:
        check_context(ctx)
        super().__init__(locks.LockState(type(self).__name__))

    def acquire(
        self, block: bool = True, timeout: float | None = None, blocking: bool = True
    ) -> bool:
        """Take the lock, and return whether that succeeded.

        Args:
            block: Whether to wait if it is held.
            timeout: The most seconds to wait. With None, there is no limit.
            blocking: Another spelling of `block`, that of `threading` and of a manager's locks.

        Raises:
            LockAbandoned: The process that holds it has ended. Call `release` to go on regardless.
        """
        thread, own = get_ident(), self._own
        own[BUSY] = 1
        for taken in self._attempts:
            if taken:
                self._shared[OWNER] = self._number
                own[BUSY] = 0
                self._owner, self._depth, self._pin[0] = thread, 1, self
                return True
            break
        own[BUSY] = 0
        if self._is_recursive and self._owner == thread:
            self._depth += 1
            return True
        return self._wait(BORROWED, timeout if block and blocking else 0)

    __enter__ = acquire

    def release(self) -> None:
        """Release the lock. An `RLock` is free once it has been released as often as acquired.

        Raises:
            ValueError: It is a `Lock` that is not held.
            AssertionError: It is an `RLock` that this thread does not hold, and is not abandoned.
        """
        if self._is_recursive:
            if self._owner != get_ident():
                if not self._call("recover"):
                    raise AssertionError("attempt to release recursive lock not owned by thread")
                return
            if self._depth > 1:
                self._depth -= 1
                return
        if flush.may_be_unsettled:
            flush.settle()
        self._owner = self._pin[0] = None
        if self._semaphore is None:
            self._call("release")
            return
        own, shared = self._own, self._shared
        own[BUSY] = shared[RELEASED] = 1
        shared[OWNER] = 0
        try:
            self._semaphore.release()
        finally:
            own[BUSY] = 0
        if shared[QUEUED]:
            self._tell_maker()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.release()

    def _for_one_access(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call `function` under the lock. If this process dies in it, the lock is released."""
        thread = get_ident()
        if self._is_recursive and self._owner == thread:
            return function(*args)
        if flush.may_be_unsettled:
            flush.settle()
        own, shared = self._own, self._shared
        own[BUSY] = 1
        for taken in self._attempts:
            if not taken:
                break
            shared[OWNER] = -self._number
            self._owner, self._depth = thread, 1
            try:
                return function(*args)
            finally:
                self._owner = None
                own[BUSY] = shared[RELEASED] = 1
                shared[OWNER] = 0
                try:
                    self._semaphore.release()
                finally:
                    own[BUSY] = 0
                if shared[QUEUED]:
                    self._tell_maker()
        own[BUSY] = 0
        self._wait(ONE_ACCESS, None)
        try:
            return function(*args)
        finally:
            try:
                self.release()
            except BaseException:
                if self._owner == thread:  # Ctrl-C came as `release` began.
                    self.release()
                raise

    def _block(self, how: int, attempt: Iterator[bool]) -> bool:
        thread = get_ident()
        (taken,) = attempt
        if taken:
            self._shared[OWNER] = -self._number if how == ONE_ACCESS else self._number
            self._owner, self._depth, self._pin[0] = thread, 1, self
        return taken

    def _note_grant(self, how: int) -> None:
        self._owner, self._depth, self._pin[0] = get_ident(), 1, self

    def _is_mine(self) -> bool:
        return self._owner == get_ident()

    def _detach(self) -> None:
        super()._detach()
        self._owner = None
        self._depth = 0
        self._is_recursive = isinstance(self, RLock)
        # A task may acquire a lock for a later one to release, and must find the same reference
        # then. The finalizer keeps this list alive, and the list keeps a lock that is held.
        self._pin = [None]
        weakref.finalize(self, len, self._pin).atexit = False


class RLock(Lock):
    """A `Lock` that the thread that holds it may acquire again, and only that thread releases."""


class Condition(Reference):
    """A lock whose holders can wait until another notifies them. It is a context manager.

    Args:
        lock: The `Lock` or `RLock` to use. The default is a new `RLock`.
        ctx: A context of Roving's, or None.

    Raises:
        TypeError: `lock` is not one of Roving's.

    Example:
        >>> changed, count = roving.Condition(), roving.Value("i", 0)
        >>> with changed:  # Until another process sets `count`, and calls `notify`.
        ...     changed.wait_for(lambda: count.value > 0)
    """

    def __init__(self, lock: Lock | None = None, *, ctx: object = None) -> None:
        check_context(ctx)
        if not isinstance(lock, Lock | None):
            raise TypeError(f"A Condition takes a roving.Lock or roving.RLock, not {lock!r}.")
        self._lock = lock or RLock()
        super().__init__(primitives.ConditionState())

    def acquire(self, *args: Any, **kwargs: Any) -> bool:
        """Take the lock. The arguments and the result are those of `Lock.acquire`."""
        return self._lock.acquire(*args, **kwargs)

    def release(self) -> None:
        """Release the lock."""
        self._lock.release()

    def __enter__(self) -> bool:
        return self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._lock._is_mine() or error is None:  # `wait` may have failed to get it back.
            self._lock.release()

    def wait(self, timeout: float | None = None) -> bool:
        """Release the lock, wait to be notified, and take the lock again.

        Returns False if `timeout` seconds passed first, and otherwise True.

        Raises:
            AssertionError: This thread does not hold the lock.
            WorkerLost: The processes that could notify have died.
        """
        self._check_held("wait")
        ticket, depth = self._call("enlist"), self._lock._depth

        def sleep(seconds: float | None) -> Any:
            return self._call("sleep", ticket, timeout=seconds)

        notified = False
        self._lock._depth = 1
        self._lock.release()
        try:
            notified = self._wait_for_others(sleep, timeout, "notify")
        finally:
            notified = notified or self._call("leave", ticket)
            self._lock.acquire()
            self._lock._depth = depth
        return bool(notified)

    def wait_for(self, predicate: Callable[[], _T], timeout: float | None = None) -> _T:
        """Wait until `predicate()` is true or `timeout` seconds pass, and return its last value.

        The lock must be held, and is held whenever `predicate` is called. The errors are those of
        `wait`.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (result := predicate()):
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                break
            self.wait(left)
        return result

    def notify(self, n: int = 1) -> None:
        """Wake up to `n` waiters, those that have waited longest.

        Raises:
            AssertionError: This thread does not hold the lock.
        """
        self._check_held("notify")
        self._call("notify", max(0, operator.index(n)))

    def notify_all(self) -> None:
        """Wake every waiter.

        Raises:
            AssertionError: This thread does not hold the lock.
        """
        self._check_held("notify_all")
        self._call("notify", None)

    def __repr__(self) -> str:
        return f"<Condition({self._lock!r}, {self._call('count_waiters')})>"

    def _check_held(self, method: str) -> None:
        if not self._lock._is_mine():
            raise AssertionError(f"must acquire() condition before using {method}()")


class Event(Reference):
    """A flag, clear at first, that any process can set and others can wait for.

    Args:
        ctx: A context of Roving's, or None.

    Example:
        >>> done = roving.Event()
        >>> process = roving.Process(target=done.set)
        >>> process.start()
        >>> done.wait()
        True
        >>> process.join()
    """

    _OWN = ("_byte",)

    def __init__(self, *, ctx: object = None) -> None:
        check_context(ctx)
        super().__init__(primitives.EventState())

    def _attach(self, details: Any, fds: list[int]) -> None:
        self._byte = memory.map_offered(details, fds) if fds else None

    def is_set(self) -> bool:
        """Return whether the event is set."""
        return bool((self._byte or self._call("read", 0, 1))[0])

    def set(self) -> None:
        """Set the event, and wake everyone who waits for it."""
        self._call("write", 0, b"\1")

    def clear(self) -> None:
        """Clear the event, so that `wait` waits again."""
        self._call("write", 0, b"\0")

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the event is set. Returns False if `timeout` seconds passed first.

        Raises:
            WorkerLost: The processes that could set it have died.
        """

        def attempt(seconds: float | None) -> bool:
            return bool((self._byte and self._byte[0]) or self._call("wait", timeout=seconds))

        return self._wait_for_others(attempt, timeout, "set this event")

    def __repr__(self) -> str:
        return f"<Event at {id(self):#x} {'set' if self.is_set() else 'unset'}>"


class Barrier(Reference):
    """Makes a number of processes wait until all have arrived. It can be used again and again.

    It breaks if a process that holds it fails, since that party may never arrive.

    Args:
        parties: How many must call `wait` before any goes on.
        action: A function that the last to arrive calls, before the others go on.
        timeout: The default of `wait`'s timeout, in seconds.
        ctx: A context of Roving's, or None.

    Raises:
        ValueError: `parties` is less than 1.

    Example:
        >>> barrier = roving.Barrier(4)
        >>> workers = [roving.Process(target=barrier.wait) for _ in range(3)]
        >>> for worker in workers:
        ...     worker.start()
        >>> arrival = barrier.wait()  # It returns once all three are waiting too.
    """

    def __init__(
        self,
        parties: int,
        action: Callable[[], object] | None = None,
        timeout: float | None = None,
        *,
        ctx: object = None,
    ) -> None:
        check_context(ctx)
        if operator.index(parties) < 1:
            raise ValueError("parties must be at least 1")
        self._parties, self._action, self._timeout = int(parties), action, timeout
        super().__init__(primitives.BarrierState(self._parties))

    @property
    def parties(self) -> int:
        """How many must call `wait` before any goes on."""
        return self._parties

    @property
    def n_waiting(self) -> int:
        """How many are waiting just now."""
        return int(self._call("state")[0])

    @property
    def broken(self) -> bool:
        """Whether the barrier is broken, so that `wait` raises until `reset` is called."""
        return bool(self._call("state")[1])

    def wait(self, timeout: float | None = None) -> int:
        """Wait for all of the parties, and return this one's place in their order, from 0.

        Args:
            timeout: The seconds after which to break the barrier. The default is the barrier's.

        Raises:
            threading.BrokenBarrierError: A party failed or timed out, or the barrier was aborted or
                reset.
        """
        timeout = self._timeout if timeout is None else timeout
        round_, index = self._call("arrive")
        try:
            if index == self._parties - 1:
                if self._action:
                    self._action()
                self._call("open", round_)
            elif not self._call("pass", round_, timeout=timeout):
                self._call("break", f"A party waited for {timeout:g} s and gave up.", round_)
                self._call("pass", round_)  # Raises, unless the last one came just in time.
        except BaseException as error:
            self._call("break", f"A party failed with {type(error).__name__}.", round_)
            raise
        return int(index)

    def reset(self) -> None:
        """Make the barrier as new. Parties that are waiting get `BrokenBarrierError`."""
        self._call("reset")

    def abort(self) -> None:
        """Break the barrier, so that every `wait`, now or later, raises `BrokenBarrierError`."""
        self._call("break", "The barrier was aborted.", None)

    def __reduce__(self) -> tuple[Any, ...]:
        self._call("expect_newcomer")
        return super().__reduce__()
