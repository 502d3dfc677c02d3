"""Lines of metrics, on their way from a job to the process that can write them.

A process waits for the answer to its first line, so a file that cannot be written is an error in
that call. It posts the rest. If those cannot be written they are kept for another try, the user is
told, and the process waits again, so that its next line raises unless all have been written.
"""

import weakref
from collections.abc import Callable

from roving._core.shared import client, server
from roving._core.shared.server import Holder, Invocation, OperationError, SharedObject
from roving._errors import RovingError
from roving._messages import notice

_KEY = "metrics"

_may_post: weakref.WeakSet[client.Client] = weakref.WeakSet()


class _MetricsState(SharedObject):
    """The lines that jobs have posted and that have not been written. It lasts for ever."""

    def __init__(self, append: Callable[[bytearray], None]) -> None:
        self._append = append
        self._unwritten = bytearray()
        self._writers: set[Holder] = set()
        super().__init__(_KEY)

    def do_write(self, call: Invocation, line: bytes) -> None:
        try:
            if self._unwritten:
                self._append(self._unwritten)
            self._append(bytearray(line))
        except RovingError as error:
            raise OperationError("RovingError", str(error)) from None

    def do_add(self, call: Invocation, line: bytes) -> None:
        self._unwritten += line
        self._writers.add(call.holder)

    def after_posts(self) -> None:
        writers, self._writers = self._writers, set()
        try:
            self._append(self._unwritten)
        except RovingError as error:
            for holder in writers:
                holder.session.warn()
            notice(
                f"{error} Lines that workers have logged are lost unless a later one is written."
            )


def serve(append: Callable[[bytearray], None]) -> None:
    """Give jobs' lines to `append`, which removes those that it writes."""
    if not any(target.key == _KEY for target in server.all_objects()):
        _MetricsState(append)


def send(address: str, line: bytes) -> None:
    """Have the process at `address` write a line."""
    writer = client.connect(address)
    try:
        if writer in _may_post and not writer.has_ended() and not writer.session.was_warned:
            writer.post(_KEY, "add", line)
            return
        _may_post.discard(writer)
        writer.session.was_warned = False
        writer.call(_KEY, "write", line, timeout=None)
        _may_post.add(writer)
    except (EOFError, ConnectionError):
        raise RovingError("Could not log: the process that started this job has ended.") from None
