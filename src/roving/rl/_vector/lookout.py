"""Staying awake for a request that is about to come.

Waking a core takes longer than stepping a small simulator. So while requests follow answers
closely, a worker looks for the next one instead of sleeping, and gives way to any other process.
"""

import os
import time

from roving.connection import Connection

_MOST_SECONDS = 0.001
_REST_AFTER_A_MISS = 16


class Lookout:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._misses = self._rests = 0

    def linger(self) -> None:
        if self._rests:
            self._rests -= 1
            return
        deadline = time.perf_counter() + _MOST_SECONDS
        while not self._connection.poll():
            if time.perf_counter() > deadline:
                # A driver that is slow to ask needs the core more. Once may be chance.
                self._rests, self._misses = _REST_AFTER_A_MISS * bool(self._misses), 1
                return
            os.sched_yield()
        self._misses = 0
