"""Locks and their kin. Each lives in the process that made it, and works from any host."""

from __future__ import annotations

import contextlib
import operator
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from roving._errors import LockAbandoned
from roving._hosted import primitives
from roving._hosted.reference import Reference
from roving.context import check_context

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


class _Permits(Reference):
    def __init__(self, value: int, limit: int | None, ctx: object) -> None:
        check_context(ctx)
        if operator.index(value) < 0:
            raise ValueError("a semaphore's initial value must be 0 or more")
        self._bounded = limit is not None
        super().__init__(primitives.Permits(type(self).__name__, int(value), limit))

    def acquire(
        self, block: bool = True, timeout: float | None = None, *, blocking: bool = True
    ) -> bool:
        """Raises `LockAbandoned` if the processes that hold it have all ended.

        `blocking` is the spelling of `threading`, and of a manager's locks.
        """
        return self._acquire(timeout if block and blocking else 0, self._bounded)

    def release(self) -> None:
        self._release(self._bounded)

    def locked(self) -> bool:
        return not self._call("value")

    def __enter__(self) -> bool:
        return self._acquire(None, True)

    def __exit__(self, *exc_info: object) -> None:
        self._release(True)

    def __repr__(self) -> str:
        return f"<roving.{type(self).__name__} of {self._maker}>"

    def _acquire(self, timeout: float | None, will_return: bool, once: bool = False) -> bool:
        def attempt(seconds: float | None) -> bool:
            return bool(self._call("acquire", will_return, once, timeout=seconds))

        if not self._bounded:  # It may be waiting for a signal.
            return self._wait_for_others(attempt, timeout, "release this semaphore")
        return attempt(timeout)

    def _release(self, is_return: bool) -> None:
        self._call("release", is_return)

    @property
    def _semlock(self) -> Any:
        """What the standard library's queues ask of the semaphores that a context gives them."""
        return types.SimpleNamespace(_get_value=lambda: self._call("value"), _is_zero=self.locked)


class Semaphore(_Permits):
    def __init__(self, value: int = 1, *, ctx: object = None) -> None:
        super().__init__(value, None, ctx)

    def get_value(self) -> int:
        return int(self._call("value"))


class BoundedSemaphore(Semaphore):
    def __init__(self, value: int = 1, *, ctx: object = None) -> None:
        _Permits.__init__(self, value, value, ctx)


class Lock(_Permits):
    _OWN = ("_owner", "_depth")

    def __init__(self, *, ctx: object = None) -> None:
        super().__init__(1, 1, ctx)

    def _attach(self, welcome: Any, fds: list[int]) -> None:
        self._owner: int | None = None
        self._depth = 0

    @contextlib.contextmanager
    def _for_one_access(self) -> Iterator[None]:
        """Held so, the lock is released if this process dies, and not abandoned."""
        self._acquire(None, True, once=True)
        try:
            yield
        finally:
            self.release()

    def _is_mine(self) -> bool:
        return self._owner == threading.get_ident()

    def _acquire(self, timeout: float | None, will_return: bool, once: bool = False) -> bool:
        if not super()._acquire(timeout, will_return, once):
            return False
        self._owner, self._depth = threading.get_ident(), 1
        _held.add(self)
        return True

    def _release(self, is_return: bool) -> None:
        self._owner, self._depth = None, 0
        _held.discard(self)
        super()._release(is_return)


# A task may acquire a lock for a later one to release, and must find the same reference then.
_held: set[Lock] = set()


class RLock(Lock):
    def _acquire(self, timeout: float | None, will_return: bool, once: bool = False) -> bool:
        if not self._is_mine():
            return super()._acquire(timeout, will_return, once)
        self._depth += 1
        return True

    def _release(self, is_return: bool) -> None:
        if not self._is_mine():
            if not self._call("recover"):
                raise AssertionError("attempt to release recursive lock not owned by thread")
        elif self._depth > 1:
            self._depth -= 1
        else:
            super()._release(is_return)


class Condition(Reference):
    def __init__(self, lock: Lock | None = None, *, ctx: object = None) -> None:
        check_context(ctx)
        if not isinstance(lock, Lock | None):
            raise TypeError(f"A Condition takes a roving.Lock or roving.RLock, not {lock!r}.")
        self._lock = lock or RLock()
        super().__init__(primitives.Sleepers())

    def acquire(self, *args: Any, **kwargs: Any) -> bool:
        return self._lock.acquire(*args, **kwargs)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> bool:
        return self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._lock._is_mine() or error is None:  # `wait` may have failed to get it back.
            self._lock.release()

    def wait(self, timeout: float | None = None) -> bool:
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
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (result := predicate()):
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                break
            self.wait(left)
        return result

    def notify(self, n: int = 1) -> None:
        self._check_held("notify")
        self._call("notify", max(0, operator.index(n)))

    def notify_all(self) -> None:
        self._check_held("notify_all")
        self._call("notify", None)

    def __repr__(self) -> str:
        slept, woken, _ = self._call("counts")
        return f"<Condition({self._lock!r}, {slept - woken})>"

    def _count(self, index: int) -> Any:
        return types.SimpleNamespace(get_value=lambda: self._call("counts")[index])

    # The standard class keeps its counts in these semaphores, and its own tests read them.
    _sleeping_count = property(lambda self: self._count(0))
    _woken_count = property(lambda self: self._count(1))
    _wait_semaphore = property(lambda self: self._count(2))

    def _check_held(self, method: str) -> None:
        if not self._lock._is_mine():
            raise AssertionError(f"must acquire() condition before using {method}()")


class Event(Reference):
    _OWN = ("_byte",)

    def __init__(self, *, ctx: object = None) -> None:
        check_context(ctx)
        super().__init__(primitives.Flag())

    def _attach(self, welcome: Any, fds: list[int]) -> None:
        self._byte = primitives.map_granted(fds)

    def is_set(self) -> bool:
        return bool((self._byte or self._call("read", 0, 1))[0])

    def set(self) -> None:
        self._call("write", 0, b"\1")

    def clear(self) -> None:
        self._call("write", 0, b"\0")

    def wait(self, timeout: float | None = None) -> bool:
        def attempt(seconds: float | None) -> bool:
            return bool((self._byte and self._byte[0]) or self._call("wait", timeout=seconds))

        return self._wait_for_others(attempt, timeout, "set this event")

    def __repr__(self) -> str:
        return f"<Event at {id(self):#x} {'set' if self.is_set() else 'unset'}>"


class Barrier(Reference):
    """It breaks if a process that holds it fails, since that party may never arrive."""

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
        super().__init__(primitives.Rounds(self._parties))

    @property
    def parties(self) -> int:
        return self._parties

    @property
    def n_waiting(self) -> int:
        return int(self._call("state")[0])

    @property
    def broken(self) -> bool:
        return bool(self._call("state")[1])

    def wait(self, timeout: float | None = None) -> int:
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
        self._call("reset")

    def abort(self) -> None:
        self._call("break", "The barrier was aborted.", None)

    def __reduce__(self) -> tuple[Any, ...]:
        self._call("expect_newcomer")
        return super().__reduce__()
