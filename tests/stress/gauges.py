"""What a process and all its descendants hold, sampled while a test runs."""

import contextlib
import statistics
import threading
from typing import NamedTuple

import psutil


class Reading(NamedTuple):
    megabytes: float
    descriptors: int
    threads: int


def read(process):
    """Pages that several processes map are shared out among them, and so counted once."""
    with process.oneshot():
        return Reading(
            process.memory_full_info().pss / 2**20, process.num_fds(), process.num_threads()
        )


class Gauges:
    def __init__(self, seconds=0.5):
        self.readings, self._seconds, self._ended = [], seconds, threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._ended.set()
        self._thread.join()

    def _sample(self):
        root = psutil.Process()
        while not self._ended.wait(self._seconds):
            each = []
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    each.append(read(process))
            self.readings.append(Reading(*map(sum, zip(*each, strict=True))))

    @property
    def most_megabytes(self):
        return max(reading.megabytes for reading in self.readings)

    def assert_flat(self, megabytes, descriptors=8, threads=4):
        """The last quarter against the second, since the first is for warming up."""
        quarter = len(self.readings) // 4
        early, late = (
            Reading(*map(statistics.median, zip(*part, strict=True)))
            for part in (self.readings[quarter : 2 * quarter], self.readings[-quarter:])
        )
        print(f"\nFrom {early} to {late}; {self.most_megabytes:.0f} MB at most")
        assert late.megabytes - early.megabytes <= megabytes
        assert late.descriptors - early.descriptors <= descriptors
        assert late.threads - early.threads <= threads
