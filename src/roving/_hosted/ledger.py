"""A queue's counts, in shared memory.

Each process has a row that only it writes to, or that the queue's maker writes to for it. So no
lock is needed, and there is none for a process to die or be stopped with.
"""

import mmap
import threading

PUT, SENT, HANDED_OVER, FORWARDED, GOT, DONE, WAITING, FILES = range(8)
"""An item that is put is then sent, or is handed over to the maker, who forwards it.

WAITING counts a process's threads that wait for room. FILES is the memory files that it has
sent, less those that it has taken.
"""

_COLUMNS = 8  # a cache line
_MOST_ROWS = 1 << 16
SIZE = (_MOST_ROWS + 1) * _COLUMNS * 8  # The pages that are never touched cost nothing.

_fence = threading.Lock()


class Ledger:
    def __init__(self, shared: mmap.mmap) -> None:
        self._cells = memoryview(shared).cast("q")

    def add_row(self) -> int:
        self._cells[0] += 1
        return self._cells[0]

    def row(self, index: int) -> memoryview:
        return self._cells[index * _COLUMNS : (index + 1) * _COLUMNS]

    def total(self, column: int) -> int:
        return sum(self._cells[_COLUMNS + column : (self._cells[0] + 1) * _COLUMNS : _COLUMNS])

    # What leaves is read before what enters, so a race can only make these too high.

    def size(self) -> int:
        cells = self._cells
        end = (cells[0] + 1) * _COLUMNS
        got = sum(cells[_COLUMNS + GOT : end : _COLUMNS])
        return sum(cells[_COLUMNS + PUT : end : _COLUMNS]) - got

    def unfinished(self) -> int:
        return -self.total(DONE) + self.total(PUT)

    def on_their_way(self) -> int:
        """Items that have been put, but are not yet where a reader can take them."""
        return -self.total(SENT) - self.total(FORWARDED) + self.total(PUT)

    def reserve(self, row: memoryview, limit: int) -> bool:
        """Count one more item, unless that would make more than `limit`."""
        while True:
            with _fence:  # Leaving it publishes the claim before the others' are read.
                row[PUT] += 1
            if self.size() <= limit:
                return True
            row[PUT] -= 1
            if self.size() >= limit:  # Otherwise two claims met, and both were withdrawn.
                return False
