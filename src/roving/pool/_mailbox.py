"""Requests from any thread to one that waits in a selector."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable
from typing import Any


class Mailbox:
    """Takes no lock, so it is safe in a finalizer or a signal handler."""

    def __init__(self) -> None:
        self.bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self.requests: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self.rung = self._is_closed = False

    def ask(self, function: Callable[..., object], *args: object) -> None:
        self.requests.append((function, args))
        if self._is_closed:
            self._discard()
        self.ring()

    def ring(self) -> None:
        self.rung = True
        with contextlib.suppress(OSError):  # It is ringing already, or no one is left to hear.
            self._button.send(b"!")

    def answer(self) -> None:
        self.bell.recv(4096)
        self.rung = False
        while self.requests:
            function, args = self.requests.popleft()
            function(*args)

    def close(self) -> None:
        self._is_closed = True
        self._discard()
        self.bell.close()
        self._button.close()

    def _discard(self) -> None:
        """A worker that became ready too late would leave its socket to the garbage collector."""
        with contextlib.suppress(IndexError):
            while True:
                for argument in self.requests.popleft()[1]:
                    if isinstance(argument, socket.socket):
                        argument.close()
