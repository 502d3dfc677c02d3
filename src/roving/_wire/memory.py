"""Large messages on one host travel in memory files, passed by descriptor.

Writing to a file's pages for the first time is ten times slower than writing to them again, so a
sender keeps its files and reuses them. It learns that a file is free from the kernel: each message
opens the file anew and takes a `flock` on that opening, which lasts while the descriptor is in a
socket's buffer, in any process, or behind any mapping. No acknowledgement is needed, and a reader
that dies or forks cannot confuse it. The files have no name, so nothing is left after SIGKILL.
"""

import contextlib
import fcntl
import mmap
import os
import threading
import time
import weakref
from collections.abc import Iterable

from roving._wire import sockets

Piece = bytes | bytearray | memoryview

RECYCLES = hasattr(os, "memfd_create")
_KEEP_FILES = 32
_KEEP_BYTES = 1 << 30
_KEEP_SECONDS = 5.0
# A mapping costs a descriptor for as long as the user keeps an array that views it.
_MOST_MAPPINGS = 64

# Not a `WeakSet`, whose callbacks would swallow a Ctrl-C that came while they ran.
_mappings: set[weakref.ref[mmap.mmap]] = set()


def new_file(pieces: Iterable[Piece] = ()) -> int:
    """The descriptor of a nameless file that holds `pieces`."""
    if RECYCLES:
        fd = os.memfd_create("roving")
    else:
        import tempfile

        fd, path = tempfile.mkstemp(prefix="roving-")
        os.unlink(path)
    try:
        with open(fd, "wb", closefd=False) as file:
            file.writelines(pieces)
    except BaseException:
        os.close(fd)
        raise
    return fd


def view(fd: int, size: int) -> memoryview:
    """The file's first `size` bytes. They may be written to, and no one else will see that."""
    mapping = mmap.mmap(fd, size, access=mmap.ACCESS_COPY)
    _mappings.difference_update([old for old in _mappings.copy() if old() is None])
    _mappings.add(weakref.ref(mapping))
    return memoryview(mapping)


def has_too_many_views() -> bool:
    """Whether the last view should be copied and dropped, so as to give its descriptor back."""
    return len(_mappings) > _MOST_MAPPINGS


class _File:
    def __init__(self, size: int) -> None:
        self.fd = new_file()
        self.close = weakref.finalize(self, os.close, self.fd)
        self.close.atexit = False
        os.ftruncate(self.fd, size)
        self.pages = mmap.mmap(self.fd, size)
        self.last_used = time.monotonic()

    def claim(self, opened: list[int]) -> bool:
        """Put in `opened` an opening that keeps the file busy until it is closed, if it is free."""
        # Ctrl-C is raised as a call returns, and by then `extend` has stored the descriptor.
        opened.extend(map(os.open, [f"/proc/self/fd/{self.fd}"], [os.O_RDONLY]))
        try:
            fcntl.flock(opened[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sockets.close_all(opened)
            return False
        self.last_used = time.monotonic()
        return True


class _Recycler:
    """Forgetting a file is always safe: the kernel frees it when its last reader is done."""

    def __init__(self) -> None:
        self._files: list[_File] = []
        self._lock = threading.Lock()
        self._sweeping = False

    def claim(self, size: int, opened: list[int]) -> _File:
        with self._lock:
            for file in self._files:
                # A small message that its reader keeps must not pin a much larger file.
                if size <= len(file.pages) <= 2 * size and file.claim(opened):
                    return file
            file = _File(size + size // 8)
            file.claim(opened)
            self._keep(file)
            return file

    def _keep(self, file: _File) -> None:
        files = self._files
        files.append(file)
        while len(files) > _KEEP_FILES or sum(len(kept.pages) for kept in files) > _KEEP_BYTES:
            files.remove(oldest := min(files, key=lambda kept: kept.last_used))
            oldest.close()
        if not self._sweeping:
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                threading.Thread(target=self._sweep, name="roving-memory", daemon=True).start()
                self._sweeping = True

    def _sweep(self) -> None:
        while True:
            time.sleep(_KEEP_SECONDS)
            with self._lock:
                oldest = time.monotonic() - _KEEP_SECONDS
                self._files = [file for file in self._files if file.last_used > oldest]
                if not self._files:
                    self._sweeping = False
                    return


_recycler = _Recycler()


def store(pieces: Iterable[Piece], size: int) -> int:
    """Copy `pieces` into a file, and return a descriptor to send and then close."""
    if not RECYCLES:
        return new_file(pieces)
    opened: list[int] = []
    try:
        file, offset = _recycler.claim(size, opened), 0
        for piece in pieces:
            file.pages[offset : offset + len(piece)] = piece
            offset += len(piece)
    except BaseException:
        sockets.close_all(opened)
        raise
    return opened[0]


def _start_afresh() -> None:
    global _recycler
    _recycler = _Recycler()


os.register_at_fork(after_in_child=_start_afresh)
