"""What a process has sent that has not yet arrived, and must before others hear from it.

Items may wait in their writer for room in a queue; they are handed over before it ends. Messages
may be on their way to a pipe on another host; they are *settled* before their thread so much as
releases a lock, since its next holder may write to the same pipe. A bounded semaphore's permits are
handed over too, for another process to release, unless this one has failed.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable

from roving import _stdlib

_AFTER_CHILDREN_ARE_JOINED = -5

pending: set[Callable[[], None]] = set()
os.register_at_fork(after_in_child=pending.clear)

has_failed = False


class _Unsettled(threading.local):
    def __init__(self) -> None:
        self.pipes: set[Callable[[], None]] = set()


unsettled = _Unsettled()
has_bridges = False
"""Whether a pipe on another host was ever reached. A lock reads this, which costs less."""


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

    def finish_process() -> None:
        global has_failed
        error = sys.exception()  # what its function raised
        has_failed |= bool(error.code) if isinstance(error, SystemExit) else error is not None
        finish()

    _stdlib.finalize(None, finish_process, _AFTER_CHILDREN_ARE_JOINED)


def finish() -> None:
    """Called when a process's function returns, and when a pool's task does."""
    settle()
    while pending:
        with contextlib.suppress(KeyError):  # Another thread took the last.
            pending.pop()()
