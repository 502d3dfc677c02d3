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
"""Whether a pipe on another host was ever reached. Locks test this, since it is cheap."""


def settle() -> None:
    """Wait until what this thread has written to pipes on other hosts is in those pipes."""
    while unsettled.pipes:
        unsettled.pipes.pop()()


def add(work: Callable[[], None]) -> None:
    """Have `work` called by the next `finish`, or when this process exits."""
    if not pending:
        _finish_at_exit(os.getpid())
    pending.add(work)


@functools.cache
def _finish_at_exit(pid: int) -> None:
    """Call `finish` at exit, for a child of `multiprocessing` itself, which would not."""

    def finish_process() -> None:
        global has_failed
        error = sys.exception()  # what its function raised
        has_failed |= bool(error.code) if isinstance(error, SystemExit) else error is not None
        finish()

    _stdlib.finalize(None, finish_process, _AFTER_CHILDREN_ARE_JOINED)


def finish() -> None:
    """Do all that is pending. This is called when a process's function or a task returns."""
    settle()
    while pending:
        with contextlib.suppress(KeyError):  # Another thread took the last.
            pending.pop()()
