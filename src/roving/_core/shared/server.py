"""The serving side. Everything here runs on the I/O thread, so each operation is atomic.

A process that uses objects here keeps one stream open as its *anchor*, whose end means that it has
gone, and makes each call on a *line*. A call that cannot be answered yet waits in the object's
queue, and is tried again, in order of arrival, after every change.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._core import loop, routing
from roving._core.routing import here
from roving._core.wire import frames
from roving._core.wire.frames import Parts, Reader

if TYPE_CHECKING:
    import asyncio

ANCHOR, LINE = "anchor", "line"
GOODBYE, GIVE_UP = "goodbye", "give up"

WAIT: Any = object()
"""What an operation returns when it must be tried again."""


class Refusal(Exception):
    """Raised in the caller, as the exception that its first argument names."""


class Holder:
    """A process that holds objects here."""

    def __init__(self, address: str, title: str) -> None:
        self.address, self.title = address, title
        self.holds: Counter[str] = Counter()
        self.gone = False
        self.said_goodbye = False


class Call:
    def __init__(self, holder: Holder, parts: Parts) -> None:
        self.holder = holder
        self.parts = parts
        """What came with the request."""
        self.has_waited = False
        self.reply_parts: Parts = ()
        self.reply_fds: list[int] = []
        self.undo: Callable[[], object] | None = None
        """Reverses the operation, should the caller turn out not to have taken the answer."""


class Hosted:
    """Lives while any process holds it. A method `do_x(call, ...)` is the operation `x`."""

    def __init__(self) -> None:
        self.key = here.new_name("o")
        self.waiting: dict[_Line, Callable[[], Any]] = {}
        self._holders = 0
        _objects[self.key] = self
        here.serve(_serve_anchor, ANCHOR)
        here.serve(_serve_line, LINE)

    def welcome(self, call: Call) -> Any:
        """What a new holder is told; it may be given descriptors too."""

    def part_with(self, holder: Holder) -> None:
        """A process has dropped its last reference, or has gone."""

    def close(self) -> None:
        """No process holds this any more."""

    def do_hold(self, call: Call) -> Any:
        self._holders += not call.holder.holds[self.key]
        call.holder.holds[self.key] += 1
        return self.welcome(call)

    def do_count_holders(self, call: Call) -> int:
        return self._holders

    def retry(self) -> None:
        for line, attempt in list(self.waiting.items()):
            if line in self.waiting:
                line.attempt(attempt)

    def drop(self, holder: Holder, count: int) -> None:
        holder.holds[self.key] -= count
        if holder.holds[self.key]:
            return
        del holder.holds[self.key]
        self._holders -= 1
        self.part_with(holder)
        self.retry()
        if not self._holders:
            del _objects[self.key]
            self.close()


_objects: dict[str, Hosted] = {}
_holders: dict[str, Holder] = {}
os.register_at_fork(after_in_child=_objects.clear)
os.register_at_fork(after_in_child=_holders.clear)


def all_hosted() -> list[Hosted]:
    """From any thread: the objects that live in this process."""
    return list(_objects.values())


def drop(key: str, address: str) -> None:
    _objects[key].drop(_holders[address], 1)


async def _serve_anchor(stream: socket.socket, origin: str) -> None:
    reader = Reader(stream)

    async def hear() -> Any:
        return marshal.loads((await routing.read(reader))[0])

    holder = None
    with stream, contextlib.suppress(EOFError, OSError):
        holder = _holders[origin] = Holder(origin, await hear())
        await routing.write(stream, [])
        while True:
            if (key := await hear()) == GOODBYE:
                holder.said_goodbye = True
            else:
                drop(key, origin)
    if holder:
        holder.gone = True
        del _holders[origin]
        for key, count in list(holder.holds.items()):
            _objects[key].drop(holder, count)


def _serve_line(stream: socket.socket, origin: str) -> None:
    if holder := _holders.get(origin):
        _Line(stream, holder)
    else:
        stream.close()


class _Line:
    """Carries one call at a time."""

    _call: Call
    _number = -1
    _hosted: Hosted | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, stream: socket.socket, holder: Holder) -> None:
        self._stream, self._reader, self._holder = stream, Reader(stream), holder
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
        self._number, key, operation, timeout, args = request
        call = self._call = Call(self._holder, parts)
        hosted = self._hosted = _objects.get(key)
        if hosted is None or self._holder.gone:
            self._close(undo=False)
            return
        method = getattr(hosted, f"do_{operation}")
        attempt = hosted.waiting[self] = lambda: method(call, *args)
        if self.attempt(attempt):
            hosted.retry()
        elif timeout is not None:
            self._timer = loop.get().call_later(timeout, self._answer, None)

    def attempt(self, operation: Callable[[], Any]) -> bool:
        if self._holder.gone:
            self._close(undo=False)
            return False
        try:
            value = operation()
        except Refusal as refusal:
            self._answer(None, refusal.args)
            return True
        if value is WAIT:
            self._call.has_waited = True
        else:
            self._answer(value)
        return value is not WAIT

    def _stop_waiting(self) -> None:
        if self._hosted:
            self._hosted.waiting.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _answer(self, value: Any, refusal: tuple[str, ...] = ()) -> None:
        self._stop_waiting()
        call = self._call
        reply = [marshal.dumps((value, refusal, bool(call.reply_fds))), *call.reply_parts]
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
        if undo and self._hosted and (reverse := self._call.undo):
            self._call.undo = None
            reverse()
            self._hosted.retry()
