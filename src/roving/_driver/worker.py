"""The driver's handle on one worker, wherever it runs."""

import socket
import threading
from collections.abc import Callable

from roving._driver.children import Ending, Launch
from roving._driver.node import here
from roving._errors import trace


class Worker:
    def __init__(self, title: str, launch: Launch, team: object) -> None:
        self.title, self.launch, self.team = title, launch, team
        self.name = here.new_name("w")
        self.pid: int | None = None
        self.host = socket.gethostname()
        self.ending: Ending | None = None
        self.send_signal: Callable[[int], None] = lambda number: None
        self._ended = threading.Event()
        self._callbacks: list[Callable[[], object]] = []
        trace(f"{title} is starting.")

    def __str__(self) -> str:
        return self.title if self.pid is None else f"{self.title} (pid {self.pid} on {self.host})"

    def obituary(self) -> str:
        assert self.ending
        if self.ending.last_words:
            return f"{self} {self.ending.cause} after this error:\n\n{self.ending.last_words}"
        return f"{self} {self.ending.cause}."

    def wait(self, timeout: float | None = None) -> Ending | None:
        self._ended.wait(timeout)
        return self.ending

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Call `callback` once: on the I/O thread, or now if the worker has ended already."""
        self._callbacks.append(callback)
        if self.ending:
            self._call_back()

    def end(self, ending: Ending) -> None:
        if self.ending is None:
            self.ending = ending
            trace(self.obituary())
            self._call_back()
            self._ended.set()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop()
            except IndexError:
                return
            callback()
