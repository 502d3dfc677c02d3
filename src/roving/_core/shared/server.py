"""The maker's side of shared objects. It all runs on the I/O thread, so each operation is atomic.

A process that uses objects here keeps one stream open as its *session*, whose end means that it has
gone, and makes each call on another. A call that cannot be answered yet waits in the object's
queue, and is tried again, in order of arrival, after every change. A *post* is an operation that
needs no answer, and comes on the session. A call never overtakes its process's posts.
"""

from __future__ import annotations

import marshal
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._core import flush, loop, routing
from roving._core.loans import Loan
from roving._core.routing import here
from roving._core.shared import session
from roving._core.wire import frames
from roving._core.wire.frames import FrameReader, Parts
from roving._messages import notice

if TYPE_CHECKING:
    import asyncio

CALLS = "calls"
TITLE, POST, DROP, CLEAN_EXIT, GIVE_UP = "title", "post", "drop", "clean exit", "give up"

WAIT: Any = object()
"""What an operation returns when it must be tried again."""


class OperationError(Exception):
    """An operation's failure. The caller raises the exception that its first argument names."""


class Holder:
    """A process that holds objects here, and the reading of its session."""

    def __init__(self, stream: socket.socket, address: str) -> None:
        self.address = self.title = address
        self.holds: Counter[str] = Counter()
        self.gone = False
        self.exited_cleanly = False
        self.unused_loans: dict[bytes, Loan] = {}
        self.given_up: set[int] = set()
        """The numbers of calls that were interrupted as they were sent, and may come late."""
        self.session = session.Reader(stream)
        self._behind: list[tuple[int, Callable[[], None]]] = []
        _holders[address], flush.session_readers[address] = self, self._read
        loop.get().add_reader(stream, self._read)

    def after(self, position: int, work: Callable[[], None]) -> None:
        """Call `work` once the session has been read up to `position`, or has ended."""
        if position <= self.session.position or self.gone:
            work()
        else:
            self._behind.append((position, work))

    def _read(self) -> bool:
        changed: set[SharedObject] = set()
        try:
            for kind, *details in self.session.read():
                if kind == POST:
                    changed.add(self._carry_out(*details))
                else:
                    self._note(kind, *details)
        except BlockingIOError:
            return False
        except EOFError:
            self._end()
        for target in changed:
            target.after_posts()
        behind, self._behind = self._behind, []
        for position, work in behind:
            self.after(position, work)
        return not self.gone

    def _carry_out(self, key: str, operation: str, args: list[Any], parts: Parts) -> SharedObject:
        target = _objects[key]
        try:
            getattr(target, f"do_{operation}")(Invocation(self, parts), *args)
        except OperationError as failure:
            notice(f"In {self.title}: {failure.args[1]}")
        return target

    def _note(self, kind: str, value: Any) -> None:
        if kind == TITLE:
            self.title = value
        elif kind == DROP:
            drop(value, self.address)
        elif kind == GIVE_UP:
            self.given_up.add(value)
        else:
            self.exited_cleanly = True

    def _end(self) -> None:
        self.gone = True
        loop.get().remove_reader(self.session.sock)
        self.session.sock.close()
        del _holders[self.address], flush.session_readers[self.address]
        for loan in list(self.unused_loans.values()):
            loan.close()
        for key, count in list(self.holds.items()):
            _objects[key].drop(self, count)


class Invocation:
    """One call of an operation: who made it, and what is to go back with the answer."""

    def __init__(self, holder: Holder, parts: Parts) -> None:
        self.holder = holder
        self.parts = parts
        """What came with the request."""
        self.has_waited = False
        self.may_time_out = True
        """False while the operation waits to learn the answer, and not for it to change."""
        self.reply_parts: Parts = ()
        self.reply_fds: list[int] = []
        self.undo: Callable[[], object] | None = None
        """Reverses the operation, should the caller turn out not to have taken the answer."""


class SharedObject:
    """The maker's state of one object, which lives while any process holds it.

    A method `do_x(call, ...)` is the operation `x`.
    """

    def __init__(self, key: str = "") -> None:
        self.key = key or here.new_name("o")
        self.waiting: dict[_CallStream, Callable[[], Any]] = {}
        self._holders = 0
        _objects[self.key] = self
        here.serve(_serve_session, flush.SESSION)
        here.serve(_serve_receipts, flush.RECEIPTS)
        here.serve(_serve_calls, CALLS)

    def add_holder(self, call: Invocation) -> Any:
        """Return what a new holder is to be told. It may be given descriptors too."""

    def remove_holder(self, holder: Holder) -> None:
        """Deal with a process that has dropped its last reference, or has gone."""

    def close(self) -> None:
        """Free the object's resources, since no process holds it any more."""

    def do_hold(self, call: Invocation) -> Any:
        self._holders += not call.holder.holds[self.key]
        call.holder.holds[self.key] += 1
        return self.add_holder(call)

    def do_count_holders(self, call: Invocation) -> int:
        return self._holders

    def after_posts(self) -> None:
        """Finish with the posts that have come together."""
        self.retry()

    def retry(self) -> None:
        """Try each waiting call again, in order of arrival."""
        for stream, attempt in list(self.waiting.items()):
            if stream in self.waiting:
                stream.attempt(attempt)

    def drop(self, holder: Holder, count: int) -> None:
        holder.holds[self.key] -= count
        if holder.holds[self.key]:
            return
        del holder.holds[self.key]
        self._holders -= 1
        self.remove_holder(holder)
        self.retry()
        if not self._holders:
            del _objects[self.key]
            self.close()


_objects: dict[str, SharedObject] = {}
_holders: dict[str, Holder] = {}
os.register_at_fork(after_in_child=_objects.clear)
os.register_at_fork(after_in_child=_holders.clear)


def all_objects() -> list[SharedObject]:
    """From any thread: the objects that live in this process."""
    return list(_objects.values())


def drop(key: str, address: str) -> None:
    _objects[key].drop(_holders[address], 1)


def _serve_session(stream: socket.socket, origin: str) -> None:
    Holder(stream, origin)


def _serve_receipts(stream: socket.socket, origin: str) -> None:
    if holder := _holders.get(origin):
        Loan(stream, holder.unused_loans)
    else:
        stream.close()


def _serve_calls(stream: socket.socket, origin: str) -> None:
    if holder := _holders.get(origin):
        _CallStream(stream, holder)
    else:
        stream.close()


class _CallStream:
    """A stream from a holder, which carries one call at a time."""

    _call: Invocation
    _number = -1
    _is_overdue = False
    _target: SharedObject | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, stream: socket.socket, holder: Holder) -> None:
        self._stream, self._reader, self._holder = stream, FrameReader(stream), holder
        self._same_host = here.shares_host_with(holder.address)
        stream.setblocking(False)
        loop.get().add_reader(stream, self._on_readable)

    def _on_readable(self) -> None:
        try:
            head, *parts = self._reader.read()
        except BlockingIOError:
            return
        except (EOFError, OSError):
            self._close(undo=False)
            return
        request = marshal.loads(head)
        if request[0] == GIVE_UP:
            self._close(undo=request[1] == self._number)
            return
        self._number, position, *details = request
        self._call, self._is_overdue = Invocation(self._holder, parts), False
        self._holder.after(position, lambda: self._begin(*details))

    def _begin(self, key: str, operation: str, timeout: float | None, args: list[Any]) -> None:
        call, holder = self._call, self._holder
        if not key and self._stream.fileno() >= 0:  # It asks only whether its posts are done.
            self._answer(True)
            return
        target = self._target = _objects.get(key)
        is_unwanted = holder.gone or self._number in holder.given_up or self._stream.fileno() < 0
        if target is None or is_unwanted:
            self._close(undo=False)
            return
        method = getattr(target, f"do_{operation}")
        attempt = target.waiting[self] = lambda: method(call, *args)
        if self.attempt(attempt):
            target.retry()
        elif timeout is not None:
            self._timer = loop.get().call_later(timeout, self._time_out)

    def _time_out(self) -> None:
        self._is_overdue = True
        if self._call.may_time_out:
            self._answer(None)

    def attempt(self, operation: Callable[[], Any]) -> bool:
        if self._holder.gone:
            self._close(undo=False)
            return False
        try:
            value = operation()
        except OperationError as failure:
            self._answer(None, failure.args)
            return True
        if value is WAIT:
            self._call.has_waited = True
            if self._is_overdue:
                self._time_out()
        else:
            self._answer(value)
        return value is not WAIT

    def _stop_waiting(self) -> None:
        if self._target:
            self._target.waiting.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _answer(self, value: Any, failure: tuple[str, ...] = ()) -> None:
        self._stop_waiting()
        call = self._call
        reply = [marshal.dumps((value, failure, bool(call.reply_fds))), *call.reply_parts]
        call.parts = call.reply_parts = ()
        try:
            if not frames.send_if_small(self._stream, reply):
                loop.spawn(self._send_large(reply))
            elif call.reply_fds:
                loop.spawn(self._send_descriptors(call.reply_fds))
        except OSError:
            loop.get().call_soon(self._close, True)

    async def _send_large(self, reply: Parts) -> None:
        try:
            with self._stream.dup() as stream:
                await routing.write(stream, reply, self._same_host)
        except OSError:
            self._close(undo=True)

    async def _send_descriptors(self, fds: list[int]) -> None:
        try:
            await routing.send_descriptors(self._stream, fds)
        except OSError:
            self._close(undo=True)

    def _close(self, undo: bool) -> None:
        self._stop_waiting()
        if self._stream.fileno() >= 0:
            loop.get().remove_reader(self._stream)
            self._stream.close()
        if undo and self._target and (reverse := self._call.undo):
            self._call.undo = None
            reverse()
            self._target.retry()
