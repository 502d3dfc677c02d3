"""The order in which files have changed in the driver's folders, so that jobs can catch up.

With inotify, one system call tells that nothing has changed. Without it, as on macOS, each known
path must be looked at. That is done before each batch of messages, but for tasks that were
submitted before the last look, so a long `map` pays for it once.
"""

from __future__ import annotations

import contextlib
import math
import os
import stat
import time
from collections.abc import Callable

from roving._core import flush
from roving._runner import changes
from roving._runner.paths import PARTIAL

_CLOCK_TICK_NS = 20_000_000


class Journal:
    """Numbers the changes. `is_shipped` says whether to look inside a new folder."""

    def __init__(self, is_shipped: Callable[[str], bool]) -> None:
        self.numbers: dict[str, int] = {}
        """The number of each path's last change, the latest last."""
        self.count = 0
        self._is_shipped, self._is_reading, self._read_at = is_shipped, False, 0
        self._began = -math.inf
        self._seen: dict[str, changes.Signature | None] = {}
        self._inotify: changes.Inotify | None = None
        with contextlib.suppress(OSError):
            self._inotify = changes.Inotify()

    def has_more_than(self, count: int, is_for_tasks: bool) -> bool:
        """Whether there may have been more changes than that. Any thread may ask."""
        # `read` takes each of these away only once it has set the next.
        watcher = self._inotify
        is_unread = watcher.has_events() if watcher else flush.has_new_tasks or not is_for_tasks
        return is_unread or self._is_reading or self.count > count

    def after(self, count: int) -> list[str]:
        """Return the paths that have changed since there were `count` changes."""
        paths = []
        for path, number in reversed(self.numbers.items()):
            if number <= count:
                break
            paths.append(path)
        return paths

    def read(self, until: float = math.inf) -> None:
        """Take note of all that changed until then, by `time.monotonic`. Jobs share a scan."""
        if self._began > until and not self._inotify:
            return
        self._is_reading, self._began = True, time.monotonic()
        try:
            flush.has_new_tasks = False
            for path, is_written in self._suspects().items():
                self._examine(path, is_written)
        finally:
            self._is_reading = False

    def follow(self, path: str) -> None:
        """Notice changes to this path from now on, be it shipped or not."""
        self._watch(os.path.dirname(path))
        if path not in self._seen:
            self._seen[path] = _signature(path)

    def follow_all_in(self, folder: str) -> None:
        """Notice changes in this folder, and in the shipped ones below it."""
        self._watch(folder)
        self._seen[folder] = _signature(folder)
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if (path := os.path.join(folder, name)) not in self._seen:
                    self._examine(path)

    def note(self, path: str) -> None:
        """Record a change."""
        self.numbers.pop(path, None)
        self.count = self.numbers[path] = self.count + 1

    def _suspects(self) -> dict[str, bool]:
        """Return the paths that may have changed, and whether their signatures may hide it."""
        since, self._read_at = self._read_at - _CLOCK_TICK_NS, time.time_ns()
        suspects: dict[str, bool] = {}
        events = self._inotify.read() if self._inotify else [("", changes.OVERFLOWED)]
        for path, mask in events:
            if mask & changes.OVERFLOWED:
                return {p: bool(seen and seen.ctime > since) for p, seen in self._seen.items()}
            suspects[path] = True
            if mask & changes.MOVED_AWAY and mask & changes.OF_FOLDER:
                suspects.update((p, True) for p in self._seen if p.startswith(f"{path}/"))
        return suspects

    def _examine(self, path: str, is_written: bool = False) -> None:
        now = None if path.endswith(PARTIAL) else _signature(path)
        if now != self._seen.get(path) or (now and is_written):
            self.note(path)
            self._seen[path] = now
            if now and stat.S_ISDIR(now.mode) and self._is_shipped(path):
                self.follow_all_in(path)
        if not now:
            self._seen.pop(path, None)

    def _watch(self, folder: str) -> None:
        try:
            if self._inotify:
                self._inotify.watch(folder, folder)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except OSError:  # The user has no watches left.
            self._inotify = None


def _signature(path: str) -> changes.Signature | None:
    try:
        return changes.signature(os.lstat(path))
    except OSError:
        return None
