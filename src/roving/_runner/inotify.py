"""Linux's reports of what has been written in some folders, by any program or library."""

from __future__ import annotations

import os
import select
import struct
from collections.abc import Iterator

MODIFIED, CLOSED, OVERFLOWED = 0x2, 0x8, 0x4000
REPLACED = 0x40 | 0x80 | 0x100 | 0x200  # moved from, moved to, created or deleted
_ATTRIBUTES, _UNWATCHED, _ONLY_FOLDERS = 0x4, 0x8000, 0x1000000
_WANTED = MODIFIED | CLOSED | REPLACED | _ATTRIBUTES | _ONLY_FOLDERS
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name


class Inotify:
    """Raises `OSError` on other systems, and once the user's limit on watchers is reached."""

    def __init__(self) -> None:
        try:
            import ctypes

            self._libc, self._errno = ctypes.CDLL(None, use_errno=True), ctypes.get_errno
            self._fd = self._checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        except (ImportError, AttributeError) as error:
            raise OSError(str(error)) from None
        self._names: dict[int, str] = {}

    def watch(self, folder: str, name: str, events: int = _WANTED) -> None:
        """Report each entry of `folder` as `name/entry`."""
        watch = self._libc.inotify_add_watch(self._fd, os.fsencode(folder), events)
        self._names[self._checked(watch)] = name

    def close(self) -> None:
        os.close(self._fd)

    def has_events(self) -> bool:
        """Whether `read` would yield anything. Any thread may ask."""
        return bool(select.select([self._fd], [], [], 0)[0])

    def read(self) -> Iterator[tuple[str, int]]:
        """Yield the name and mask of each event so far."""
        try:
            data, start = os.read(self._fd, 4 << 20), 0  # The kernel queues less than that.
        except BlockingIOError:
            return
        while start < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, start)
            start += _EVENT.size + length
            entry = os.fsdecode(data[start - length : start].rstrip(b"\0"))
            if mask & OVERFLOWED:
                yield "", mask
            elif mask & _UNWATCHED:
                self._names.pop(watch, None)
            elif entry and watch in self._names:
                yield f"{self._names[watch]}/{entry}", mask

    def _checked(self, result: int) -> int:
        if result < 0:
            raise OSError(self._errno(), os.strerror(self._errno()))
        return result
