"""Frames on the I/O thread, for services written as coroutines.

A socket's blocking mode is shared by every copy of its descriptor, the user's included, so these
leave it alone and ask not to wait on each call.
"""

import socket
from collections.abc import Callable
from typing import Any

from roving._driver import loop
from roving._wire.frames import Frame, Parts, Reader
from roving._wire.memory import Piece
from roving._wire.sockets import DONT_WAIT


async def readable(*socks: socket.socket) -> socket.socket:
    """The first of `socks` that has data or is at its end."""
    return await _ready(socks, loop.get().add_reader, loop.get().remove_reader)


async def writable(sock: socket.socket) -> None:
    await _ready((sock,), loop.get().add_writer, loop.get().remove_writer)


async def _ready(
    socks: tuple[socket.socket, ...], add: Callable[..., Any], remove: Callable[..., Any]
) -> socket.socket:
    ready = loop.get().create_future()

    def on_ready(sock: socket.socket) -> None:
        if not ready.done():
            ready.set_result(sock)

    for sock in socks:
        add(sock, on_ready, sock)
    try:
        first: socket.socket = await ready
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
    while True:
        try:
            return frame.write(sock, DONT_WAIT)
        except BlockingIOError:
            await writable(sock)
