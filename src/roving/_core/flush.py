"""What a process has sent that has not yet arrived, and must before others hear from it.

Items may wait in their writer for room in a queue; they are handed over before it ends. Messages
may be on their way to a pipe on another host; they are *settled* before their thread so much as
releases a lock, since its next holder may write to the same pipe. A bounded semaphore's permits are
handed over too, for another process to release, unless this one has failed.

*Posts*, such as a queue's items and lines of metrics, may be on their way to another host too. They
are settled before the process says anything by another route. That takes a round trip, except in
the usual case, in which a worker posts to the process at the other end of its link. The link itself
then keeps the order: one end sends posts first, and the other has them carried out first.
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
may_be_unsettled = False
"""Whether this process has reached a pipe on another host, or posted. It is cheap to test."""

posts: set[Callable[[], None]] = set()
"""What settles the posts of all this process's threads, for each place to which some have gone."""
posts_in_order: set[Callable[[], None]] = set()
"""The same, for those that a link keeps ahead of whatever else it carries."""

SESSION, RECEIPTS = "session", "receipts"
"""The services whose streams a link sends first."""
TASKS = "tasks"
"""How the keys of pools' services begin."""
has_new_tasks = False
"""Whether a pool has been given a task since this process last looked for changed files."""
session_readers: dict[str, Callable[[], bool]] = {}
"""By its origin: what reads some of a session here, and says whether there may be more."""

for _state in (posts, posts_in_order, session_readers):
    os.register_at_fork(after_in_child=_state.clear)


def settle() -> None:
    """Wait until this thread's messages are in their pipes, and this process's posts are done."""
    settle_pipes()
    settle_posts(by_link=False)


def settle_pipes() -> None:
    while unsettled.pipes:
        unsettled.pipes.pop()()


def settle_posts(by_link: bool = True, except_for: Callable[[], None] | None = None) -> None:
    """Wait for the posts that a message could overtake. A link keeps it behind some of them."""
    for wait in (*posts, *(() if by_link else posts_in_order)):
        if wait != except_for:
            wait()


def note_post(wait: Callable[[], None], is_in_order: bool = False) -> None:
    """Have `wait` called before the post is overtaken. It removes itself from its set."""
    global may_be_unsettled
    may_be_unsettled = True
    if is_in_order:
        posts_in_order.add(wait)
    else:
        posts.add(wait)
        add(settle_posts)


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
    settle_pipes()
    settle_posts()  # Another thread may have taken it from `pending`, and be waiting still.
    while pending:
        with contextlib.suppress(KeyError):  # Another thread took the last.
            pending.pop()()
