"""The thread that unpickles results and runs callbacks, so that neither holds up the workers."""

import queue
import threading
from collections.abc import Callable
from typing import Any

_MOST_BYTES = 256 << 20


class Courier:
    def __init__(
        self, on_room: Callable[[], None], on_fault: Callable[[BaseException], None]
    ) -> None:
        self._on_room, self._on_fault = on_room, on_fault
        self._deliveries: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._accepted = self._delivered = 0  # bytes; each has one writer
        self.thread = threading.Thread(target=self._run, name="roving-results", daemon=True)
        self.thread.start()

    @property
    def is_full(self) -> bool:
        """Callbacks are falling behind, and no more tasks should start until they catch up."""
        return self._accepted - self._delivered > _MOST_BYTES

    def carry(self, function: Callable[..., None], *args: object, size: int = 0) -> None:
        if size:
            self._accepted += size
        self._deliveries.put((function, args, size))

    def finish(self) -> None:
        """End the thread, after all that it has been given."""
        self._deliveries.put(None)

    def _run(self) -> None:
        while delivery := self._deliveries.get():
            function, args, size = delivery
            try:
                function(*args)
            except BaseException as error:
                self._on_fault(error)
            del delivery, function, args  # A result must not wait here for the next one.
            self._delivered += size
            if self._accepted - self._delivered + size > _MOST_BYTES:
                self._on_room()
