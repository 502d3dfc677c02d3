"""The edge between a process and its child on one host. It passes streams by descriptor."""

import contextlib
import json
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from roving._driver import loop
from roving._errors import RovingError
from roving._notices import notice
from roving._wire import sockets

BUFFER_BYTES = 256 << 10
_LARGEST_MESSAGE = 64 << 10
_LAST_WORDS_CHARACTERS = 4000


class Route(NamedTuple):
    address: str
    key: str
    origin: str


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.last_words = ""
        self.sock = sock
        self._on_stream: Callable[[Route, socket.socket], None] | None = None
        self._backlog: deque[tuple[Route, socket.socket]] = deque()

    def listen(self, on_stream: Callable[[Route, socket.socket], None]) -> None:
        self._on_stream = on_stream
        loop.get().add_reader(self.sock, self._receive)

    def open(self, route: Route, stream: socket.socket) -> None:
        self._backlog.append((route, stream))
        if len(self._backlog) == 1:
            self._flush()

    def open_and_wait(self, route: Route, stream: socket.socket) -> None:
        """`open` for any other thread."""
        refusals = 0
        while error := self._try_to_pass(route, stream, 0):
            refusals += sockets.is_over_limit(error)
            if refusals > sockets.MOST_RETRIES:
                stream.close()
                raise RovingError(sockets.TOO_MANY_IN_FLIGHT)
            time.sleep(sockets.RETRY_SECONDS)

    def say_last_words(self, text: str) -> None:
        """Tell the parent why this process is about to exit."""
        with contextlib.suppress(OSError):
            self.sock.send(json.dumps(text[-_LAST_WORDS_CHARACTERS:]).encode())

    def close(self) -> None:
        """Take in what the other process sent before it ended, and let go of the rest."""
        self._receive()
        loop.get().remove_reader(self.sock)
        self.sock.close()

    def _flush(self, refusals: int = 0) -> None:
        while self._backlog:
            if error := self._try_to_pass(*self._backlog[0], sockets.DONT_WAIT):
                refusals += sockets.is_over_limit(error)
                if refusals <= sockets.MOST_RETRIES:
                    loop.get().call_later(sockets.RETRY_SECONDS, self._flush, refusals)
                    return
                notice(sockets.TOO_MANY_IN_FLIGHT)
                self._backlog[0][1].close()  # Whoever waits on its other end sees end-of-file.
            else:
                refusals = 0
            self._backlog.popleft()

    def _try_to_pass(self, route: Route, stream: socket.socket, flags: int) -> OSError | None:
        """Pass on `stream` and close it, or return an error that may go away."""
        try:
            sockets.send_with(self.sock, json.dumps(route).encode(), [stream.fileno()], flags)
        except OSError as error:
            if sockets.is_congested(error) or sockets.is_over_limit(error):
                return error
        stream.close()
        return None

    def _receive(self) -> None:
        assert self._on_stream
        while True:
            try:
                data, fds = sockets.receive_with(self.sock, _LARGEST_MESSAGE, sockets.DONT_WAIT)
            except OSError:
                return  # If a descriptor was lost, its stream's other end sees end-of-file.
            if not data:
                return
            if fds:
                self._on_stream(Route(*json.loads(data)), sockets.adopt(fds[0]))
            else:
                self.last_words = json.loads(data)
