"""Frames on the I/O thread, for services written as coroutines.

A socket's blocking mode is shared by every copy of its descriptor, the user's included, so these
leave it alone and ask not to wait on each call.
"""

import errno
import select
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from roving._driver import loop
from roving._notices import notice
from roving._wire import sockets
from roving._wire.frames import Frame, Parts, Reader
from roving._wire.memory import Piece
from roving._wire.sockets import DONT_WAIT

_F = TypeVar("_F", socket.socket, "select.epoll")


async def readable(*socks: socket.socket) -> socket.socket:
    """The first of `socks` that has data or is at its end."""
    return await _ready(socks, loop.get().add_reader, loop.get().remove_reader)


async def writable(sock: socket.socket) -> None:
    await _ready((sock,), loop.get().add_writer, loop.get().remove_writer)


async def _ready(socks: tuple[_F, ...], add: Callable[..., Any], remove: Callable[..., Any]) -> _F:
    ready = loop.get().create_future()

    def on_ready(sock: _F) -> None:
        if not ready.done():
            ready.set_result(sock)

    for sock in socks:
        add(sock, on_ready, sock)
    try:
        first: _F = await ready
        return first
    finally:
        for sock in socks:
            remove(sock)


async def read(reader: Reader) -> list[Piece]:
    while True:
        try:
            return reader.read(DONT_WAIT)
        except BlockingIOError:
            await readable(reader.sock)


async def read_byte(sock: socket.socket) -> bytes:
    await readable(sock)
    if byte := sock.recv(1):
        return byte
    raise EOFError


async def write(sock: socket.socket, parts: Parts, same_host: bool = False) -> None:
    await send(sock, Frame(parts, same_host))


async def send(sock: socket.socket, frame: Frame) -> None:
    while frame.must_wait_for_reader(sock):
        with sockets.watch_reads(sock) as watch:
            if frame.must_wait_for_reader(sock):  # It may have read before the watch began.
                await _ready((watch,), loop.get().add_reader, loop.get().remove_reader)
    while True:
        try:
            return frame.write(sock, DONT_WAIT)
        except BlockingIOError:
            await writable(sock)


async def send_descriptors(sock: socket.socket, fds: list[int]) -> None:
    """Send one byte with `fds`, waiting a while if the user has too many in flight."""
    import asyncio

    for _ in range(sockets.MOST_RETRIES):
        try:
            sockets.send_with(sock, b"+", fds, DONT_WAIT)
        except OSError as error:
            if not sockets.is_over_limit(error):
                raise
            await asyncio.sleep(sockets.RETRY_SECONDS)
        else:
            return
    notice(sockets.TOO_MANY_IN_FLIGHT)
    raise OSError(errno.ETOOMANYREFS, sockets.TOO_MANY_IN_FLIGHT)
