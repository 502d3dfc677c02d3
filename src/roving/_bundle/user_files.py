"""Opening the user's files in the user's own process, which may hold locks on them.

To close any descriptor of a file releases all of a process's POSIX locks on it, such as those of
`lockf` and SQLite. So a locked file's descriptor is kept, and used again, until the locks are gone.
Only a lock that another thread takes between the last look and the closing can still be lost.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from typing import IO

from roving._runner import changes
from roving._runner.paths import is_open_as

# Unlike `F_GETLK`, `F_OFD_GETLK` reports the caller's own locks. Not every Python names it.
_F_OFD_GETLK, _FLOCK = (92, "20xh2x") if sys.platform == "darwin" else (36, "h30x")
_PIECE_BYTES = 1 << 20

_kept: dict[int, int] = {}
"""The flags of each descriptor that waits to be closed."""
os.register_at_fork(after_in_child=_kept.clear)


@contextlib.contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[IO[bytes]]:
    """Open a file to read, or with `O_APPEND` to append, and leave its locks as they are."""
    if (fd := _reuse(path, flags)) is None:
        fd = os.open(path, flags, 0o666)
    try:
        mode, buffering = ("ab", 0) if flags & os.O_APPEND else ("rb", -1)
        with open(fd, mode, buffering, closefd=False) as file:
            yield file
    finally:
        _kept[fd] = flags
        for each, its_flags in _take_kept():
            if _is_locked(each):
                _kept[each] = its_flags
            else:
                os.close(each)


def _reuse(path: str, flags: int) -> int | None:
    for fd, its_flags in _take_kept():
        if its_flags == flags and is_open_as(fd, path):
            os.lseek(fd, 0, os.SEEK_SET)
            return fd
        _kept[fd] = its_flags
    return None


def _take_kept() -> Iterator[tuple[int, int]]:
    """Take each kept descriptor in turn, so that no other thread uses or closes it meanwhile."""
    for fd in list(_kept):
        if (flags := _kept.pop(fd, None)) is not None:
            yield fd, flags


def _is_locked(fd: int) -> bool:
    try:
        answer = fcntl.fcntl(fd, _F_OFD_GETLK, struct.pack(_FLOCK, fcntl.F_WRLCK))
    except OSError:  # The disk has no locks.
        return False
    return bool(struct.unpack(_FLOCK, answer)[0] != fcntl.F_UNLCK)


def digest(path: str) -> str:
    """Return what `changes.digest` would."""
    if os.path.islink(path):
        return changes.digest(path)
    with opened(path) as file:
        return changes.digest_of_content(file)


def has_writer(path: str, otherwise: bool) -> bool:
    """Whether any program has a file open to write, or `otherwise` if there is no telling."""
    with contextlib.suppress(OSError), opened(path) as file:
        return changes.has_writer(file, otherwise)
    return otherwise


def are_equal(first: str, second: str) -> bool:
    """Whether two paths are regular files that have the same content."""
    if not (os.path.isfile(first) and os.path.isfile(second)):
        return False
    if os.path.getsize(first) != os.path.getsize(second):
        return False
    with opened(first) as one, opened(second) as other:
        while (data := one.read(_PIECE_BYTES)) == other.read(_PIECE_BYTES):
            if not data:
                return True
    return False
