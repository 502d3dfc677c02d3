"""The loop that every run goes round: iterate, save now and then, and save however it ends."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from roving._errors import RovingError
from roving._runs.signals import Interrupted
from roving.rl._workers import says_stop

Row = dict[str, Any]
Callback = Callable[[Row], object]


class Loop(ABC):
    """After each iteration the whole run is one immutable snapshot. Whatever interrupts the next
    iteration, the last snapshot is saved, and is exactly where an unbroken run once stood."""

    @abstractmethod
    def _is_done(self) -> bool: ...

    @abstractmethod
    def _advance(self, clock: Callable[[], float]) -> Row:
        """Make an iteration, and record it. `clock` gives the run's seconds so far."""

    @abstractmethod
    def _save(self) -> None: ...

    def _go_round(
        self,
        seconds_so_far: float,
        checkpoint_seconds: float,
        callback: Callback | None,
        check_stop: Callable[[], None],
    ) -> None:
        last_save = time.monotonic()
        origin = last_save - seconds_so_far
        try:
            while not self._is_done():
                check_stop()
                row = self._advance(lambda: round(time.monotonic() - origin, 6))
                if time.monotonic() - last_save >= checkpoint_seconds:
                    self._save()
                    last_save = time.monotonic()
                if callback and says_stop(callback(dict(row))):
                    break
        except Interrupted:
            self._save()
            raise
        except BaseException:
            with suppress(RovingError):  # The first error is the one to report.
                self._save()
            raise
        self._save()
