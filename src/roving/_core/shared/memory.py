"""Memory files that the processes on a machine map, and the arena that holds a maker's locks.

A process on the maker's host is sent a file's descriptor. One in another job may still be on the
maker's machine, and then opens the file through /proc. The file's name is random, so finding it
there proves that it is the maker's.
"""

from __future__ import annotations

import functools
import mmap
import os
import sys
import weakref
from collections import deque

from roving._core.routing import here
from roving._core.shared.server import Invocation
from roving._core.wire.frames import new_file

Location = tuple[str, str]
"""A file's name, and its path under /proc or ""."""

VISIBLE_TO_OTHER_JOBS = sys.platform == "linux"

SLOT_BYTES = 64  # a cache line
_ARENA_BYTES = 64 << 20  # The pages that are never touched cost nothing.
# A `__del__` method may use a lock for a moment after the garbage collector has given it up.
_SLOTS_AT_REST = 256

_mappings: weakref.WeakValueDictionary[str, mmap.mmap] = weakref.WeakValueDictionary()


class SharedFile:
    """A file of zeros that is in no folder, so that nothing is left of it after SIGKILL."""

    def __init__(self, size: int) -> None:
        self._name = f"roving-{os.urandom(16).hex()}"
        self._fd = new_file(name=self._name)
        self.close = weakref.finalize(self, os.close, self._fd)
        self.close.atexit = False
        os.ftruncate(self._fd, max(size, 1))
        self.bytes = _mappings[self._name] = mmap.mmap(self._fd, 0)

    def offer(self, call: Invocation) -> Location:
        """Send the descriptor to a caller on this host, or say where another should look."""
        if here.shares_host_with(call.holder.address):
            call.reply_fds = [self._fd]
        elif VISIBLE_TO_OTHER_JOBS:
            return self._name, f"/proc/{os.getpid()}/fd/{self._fd}"
        return self._name, ""


def map_offered(location: Location, fds: list[int]) -> mmap.mmap | None:
    """The bytes of a file that was offered, or None if they are out of this process's reach."""
    name, path = location
    try:
        if not fds and not path:
            return None
        if (mapping := _mappings.get(name)) is None:
            mapping = _mappings[name] = mmap.mmap(fds[0], 0) if fds else _map_path(name, path)
        return mapping
    except OSError:
        if fds:
            raise
        return None
    finally:
        for fd in fds:
            os.close(fd)


def _map_path(name: str, path: str) -> mmap.mmap:
    # On another machine the path may lead to anything, which must not be opened.
    if name not in os.readlink(path):
        raise FileNotFoundError(path)
    with open(path, "r+b", buffering=0) as file:
        return mmap.mmap(file.fileno(), 0)


class Arena(SharedFile):
    """One file for all of a process's locks, so that a lock costs no descriptor."""

    def __init__(self) -> None:
        super().__init__(_ARENA_BYTES)
        self._unused = iter(range(0, _ARENA_BYTES, SLOT_BYTES))
        self._freed: deque[int] = deque()

    def allocate(self) -> int | None:
        """The offset of a slot of zeros, or None if the arena is full."""
        if len(self._freed) <= _SLOTS_AT_REST:
            return next(self._unused, None)
        offset = self._freed.popleft()
        self.bytes[offset : offset + SLOT_BYTES] = bytes(SLOT_BYTES)
        return offset

    def free(self, offset: int) -> None:
        self._freed.append(offset)


@functools.cache
def arena() -> Arena:
    """This process's arena."""
    return Arena()


os.register_at_fork(after_in_child=arena.cache_clear)


def cells(mapping: mmap.mmap | None, offset: int | None) -> memoryview:
    """A slot as integers. Without a mapping or an offset, it is a new one that no one shares."""
    if mapping is None or offset is None:
        return memoryview(bytearray(SLOT_BYTES)).cast("q")
    return memoryview(mapping)[offset : offset + SLOT_BYTES].cast("q")
