"""Work that a process must pass on before it is safe to end: items not yet in their queue."""

import functools
import os
from collections.abc import Callable

from roving import _stdlib

_AFTER_CHILDREN_ARE_JOINED = -5

pending: set[Callable[[], None]] = set()
os.register_at_fork(after_in_child=pending.clear)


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
    while pending:
        pending.pop()()
