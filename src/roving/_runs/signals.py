"""Hold back SIGINT and SIGTERM until a driver has saved its work."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from roving._errors import RovingError


class Interrupted(RovingError):
    """A signal asked the driver to stop."""


class DeferredSignals:
    """A block in which a signal only makes `check` raise, so that it never interrupts a write.

    At the end of the block the signal goes on to the handler that it was meant for. A second Ctrl-C
    raises at once, for a driver that is stuck in the user's code. Python lets only the main thread
    handle signals, so in any other this does nothing.
    """

    def __init__(self) -> None:
        self._received: signal.Signals | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def check(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if self._received:
            raise Interrupted(f"Stopped by {self._received.name}. Run the same command to resume.")

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None stands for a handler written in C, which could not be put back.
                if signal.getsignal(number) is not None:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        # Any other error, such as a checkpoint that could not be written, matters more.
        stopped = error is None or isinstance(error, Interrupted)
        if isinstance(error, KeyboardInterrupt):
            # Python's own handler would only raise it again.
            stopped = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        if self._received and stopped:
            signal.raise_signal(self._received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = signal.Signals(number)
