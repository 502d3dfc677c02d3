"""What a process has sent that has not yet arrived, and must before others hear from it.

Items may wait in their writer for room in a queue; they are handed over before it ends. Messages
may be on their way to a pipe on another host; they are *settled* before their thread so much as
releases a lock, since its next holder may write to the same pipe.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

from roving import _stdlib

_AFTER_CHILDREN_ARE_JOINED = -5

pending: set[Callable[[], None]] = set()
os.register_at_fork(after_in_child=pending.clear)


class _Unsettled(threading.local):
    def __init__(self) -> None:
        self.pipes: set[Callable[[], None]] = set()


unsettled = _Unsettled()


def settle() -> None:
    while unsettled.pipes:
        unsettled.pipes.pop()()


def add(work: Callable[[], None]) -> None:
    if not pending:
        _finish_at_exit(os.getpid())
    pending.add(work)


@functools.cache
def _finish_at_exit(pid: int) -> None:
    """For a child of `multiprocessing` itself, which knows nothing of `finish`."""
    _stdlib.finalize(None, finish, _AFTER_CHILDREN_ARE_JOINED)


def finish() -> None:
    """Called when a process's function returns, and when a pool's task does."""
    settle()
    while pending:
        with contextlib.suppress(KeyError):  # Another thread took the last.
            pending.pop()()
