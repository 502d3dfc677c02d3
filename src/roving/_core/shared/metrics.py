"""Lines of metrics, on their way from a job to the process that can write them.

A process waits for the answer to its first line, so a file that cannot be written is an error in
that call. It posts the rest. If those cannot be written they are kept for another try, the user is
told, and the process waits again, so that its next line raises unless all have been written. If
some are still unwritten when the program ends, it fails, as it does for its own buffered output.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from roving import _stdlib
from roving._core import loop
from roving._core.shared import client, server
from roving._core.shared.server import Holder, Invocation, OperationError, SharedObject
from roving._errors import RovingError
from roving._messages import counted, notice, say

_KEY = "metrics"
_AFTER_JOBS_ARE_STOPPED = -20
_SECONDS_TO_WRITE = 60

_may_post: weakref.WeakSet[client.Client] = weakref.WeakSet()


class _MetricsState(SharedObject):
    """The lines that jobs have posted and that have not been written. It lasts for ever."""

    def __init__(self, append: Callable[[bytearray], None]) -> None:
        self._append = append
        self._unwritten = bytearray()
        self._writers: set[Holder] = set()
        super().__init__(_KEY)
        _stdlib.finalize(None, self._write_or_fail, _AFTER_JOBS_ARE_STOPPED)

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
            notice(f"{error} Lines that workers have logged are kept for another try.")

    def _write_or_fail(self) -> None:
        """At exit, write the lines that were kept, or fail the program."""
        if not self._unwritten:
            return
        is_tried, problem = threading.Event(), "The metrics could not be written in time."

        def write() -> None:
            nonlocal problem
            try:
                self._append(self._unwritten)
            except RovingError as error:
                problem = str(error)
            is_tried.set()

        loop.call(write)
        is_tried.wait(_SECONDS_TO_WRITE)
        if count := self._unwritten.count(b"\n"):
            say(f"{problem} It lacks {counted(count, 'line')} that workers logged.")
            sys.stderr = _FailsAtExit(sys.stderr)


class _FailsAtExit:
    """A stream whose last flush fails, which makes Python's exit status 120.

    An exit handler has no other way to set the status and let the remaining handlers run.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("Logged lines were lost.")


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
