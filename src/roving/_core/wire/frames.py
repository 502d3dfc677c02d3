"""Messages on a stream socket, and the memory files that carry large ones within a host.

A message is a list of *parts*, such as a pickle and its out-of-band buffers. A *frame* is a header
and a body. With one part the body is that part. With more it is a table of lengths and then the
parts, each aligned so that NumPy can use it in place.

Three rules shape the code:

- A reader never reads past the end of its frame, since several processes may share one socket. So
  that a small message still takes one system call, the header has a fixed size with room for it.
- A user may keep any one part, as an array that views it, so no part may hold the others in memory.
  From a socket, each part is read into a buffer of its own. On one host each big part has a memory
  file of its own, and the small parts that share those files are copied out of them.
- A sender reuses its memory files, since the first write to a page is ten times slower than later
  ones. It learns from the kernel that a file is free: each message opens the file anew and takes a
  `flock`, which lasts while the descriptor is in a socket's buffer, in any process, or behind any
  mapping. So no acknowledgement is needed, and a reader that dies or forks does no harm. The files
  have no name, so nothing is left after SIGKILL.
"""

import contextlib
import fcntl
import mmap
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from pickle import PickleBuffer

from roving._core.wire import sockets

Piece = bytes | bytearray | memoryview

RECYCLES = hasattr(os, "memfd_create")
_KEEP_FILES = 32
_KEEP_BYTES = 1 << 30
_KEEP_SECONDS = 5.0
# A mapping costs a descriptor for as long as the user keeps an array that views it.
_MOST_MAPPINGS = 64

# Not a `WeakSet`, whose callbacks would swallow a Ctrl-C that came while they ran.
_mappings: set[weakref.ref[mmap.mmap]] = set()


def new_file(pieces: Iterable[Piece] = (), name: str = "roving") -> int:
    """Make a file in no folder that holds `pieces`, and return its descriptor."""
    if RECYCLES:  # macOS has no memory files, and nor do some builds of Python for Linux.
        fd = os.memfd_create(name)
    else:
        import tempfile

        fd, path = tempfile.mkstemp(prefix=f"{name}-")
        os.unlink(path)
    try:
        with open(fd, "wb", closefd=False) as file:
            file.writelines(pieces)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_file(fd: int, size: int) -> memoryview:
    """Map a file's first `size` bytes copy-on-write, so that no one else sees writes to them."""
    mapping = mmap.mmap(fd, size, access=mmap.ACCESS_COPY)
    _mappings.difference_update([old for old in _mappings.copy() if old() is None])
    _mappings.add(weakref.ref(mapping))
    return memoryview(mapping)


def has_too_many_views() -> bool:
    """Whether the last view should be copied and dropped, so as to give its descriptor back."""
    return len(_mappings) > _MOST_MAPPINGS


class _MemoryFile:
    """A memory file that this process writes messages into, one at a time."""

    def __init__(self, size: int) -> None:
        self.fd = new_file()
        self.close = weakref.finalize(self, os.close, self.fd)
        self.close.atexit = False
        os.ftruncate(self.fd, size)
        self.pages = mmap.mmap(self.fd, size)
        self.last_used = time.monotonic()

    def claim(self, opened: list[int]) -> bool:
        """Lock the file if it is free, and put in `opened` the descriptor that holds the lock."""
        # Ctrl-C is raised as a call returns, and by then `extend` has stored the descriptor.
        opened.extend(map(os.open, [f"/proc/self/fd/{self.fd}"], [os.O_RDONLY]))
        try:
            fcntl.flock(opened[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sockets.close_all(opened)
            return False
        self.last_used = time.monotonic()
        return True


class _MemoryFileCache:
    """The memory files that this process keeps for reuse.

    Forgetting a file is always safe: the kernel frees it when its last reader is done.
    """

    def __init__(self) -> None:
        self._files: list[_MemoryFile] = []
        self._lock = threading.Lock()
        self._sweeping = False

    def claim(self, size: int, opened: list[int]) -> _MemoryFile:
        with self._lock:
            for file in self._files:
                # A small message that its reader keeps must not pin a much larger file.
                if size <= len(file.pages) <= 2 * size and file.claim(opened):
                    return file
            file = _MemoryFile(size + size // 8)
            file.claim(opened)
            self._keep(file)
            return file

    def _keep(self, file: _MemoryFile) -> None:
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


_cache = _MemoryFileCache()


def store(pieces: Iterable[Piece], size: int) -> int:
    """Copy `pieces` into a file, and return a descriptor to send and then close."""
    if not RECYCLES:
        return new_file(pieces)
    opened: list[int] = []
    try:
        file, offset = _cache.claim(size, opened), 0
        for piece in pieces:
            file.pages[offset : offset + len(piece)] = piece
            offset += len(piece)
    except BaseException:
        sockets.close_all(opened)
        raise
    return opened[0]


def _reset_after_fork() -> None:
    global _cache
    _cache = _MemoryFileCache()


os.register_at_fork(after_in_child=_reset_after_fork)


Parts = Sequence[Piece | PickleBuffer]

_SMALL = 240
# The body's size, the number of parts, where it is, and a small body or the layout of its files.
HEADER = struct.Struct(f"<QIB3x{_SMALL}s")
_IN_SOCKET, _IN_SHARED_FILE, _IN_OWN_FILES = range(3)
_FILE = struct.Struct("<QI")  # A layout has one for each file: its size and number of parts.
LARGE = 128 << 10
_WORTH_A_FILE = 1 << 20
_ALIGNMENT = 64
_PIECES_PER_CALL = 512  # under every system's IOV_MAX


class FrameError(OSError):
    """The bytes on a socket are not a frame."""


def size_of(parts: Parts) -> int:
    first = parts[0]
    if type(first) is bytes and len(parts) == 1:
        return len(first)
    return sum(memoryview(part).nbytes for part in parts)


# Before 3.13, CPython crashes when it collects a cycle in which a memoryview has lent its buffer,
# and any exception's traceback may make a cycle. So `flat` borrows from none, and what `lend`
# borrows from is held here, where the collector takes it for alive.
_lenders: dict[weakref.ref[PickleBuffer], Piece] = {}


def flat(part: Piece | PickleBuffer) -> Piece:
    """Return a part's bytes in one dimension, without copying them."""
    if type(part) is bytes:
        return part
    view = memoryview(part)
    if type(part) is PickleBuffer and type(view.obj) is memoryview:
        view = view.obj
    if not view.nbytes:
        return b""
    return view.cast("B") if view.c_contiguous else PickleBuffer(part).raw()


def lend(view: Piece) -> PickleBuffer:
    """Wrap a view so that pickle can send it out of band."""
    buffer = PickleBuffer(view)
    _lenders[weakref.ref(buffer, _lenders.pop)] = view
    return buffer


def join(parts: Parts) -> tuple[list[Piece], int]:
    """Lay out `parts` as the pieces of a body, without copying them. Returns those and the size."""
    views = [part if type(part) is bytes else flat(part) for part in parts]
    if len(views) == 1:
        return views, len(views[0])
    table = struct.pack(f"<{len(views)}Q", *map(len, views))
    pieces: list[Piece] = [table]
    size = len(table)
    for view in views:
        padding = -size % _ALIGNMENT
        pieces += bytes(padding), view
        size += padding + len(view)
    return pieces, size


def split(body: Piece, count: int) -> list[Piece]:
    """Split a body into its `count` parts, as views of it."""
    if count == 1:
        return [body]
    view = memoryview(body)
    return [view[start:end] for start, end in _spans(body, len(body), count)]


def _spans(table: Piece, size: int, count: int) -> list[tuple[int, int]]:
    """Where each part starts and ends, in a body of `size` bytes that begins with `table`."""
    offset = 8 * count
    if offset > size:
        raise FrameError(f"A frame of {size} bytes cannot hold {count} parts")
    spans = []
    for length in struct.unpack_from(f"<{count}Q", table):
        offset += -offset % _ALIGNMENT
        spans.append((offset, offset + length))
        offset += length
    if offset != size:
        raise FrameError(f"A frame of {size} bytes has parts that need {offset}")
    return spans


def read_file(fd: int, size: int, count: int) -> list[Piece]:
    """Read the parts of a body from a file that will be kept whole, and close the descriptor."""
    try:
        body = map_file(fd, size)
        return split(_copy(body) if has_too_many_views() else body, count)
    finally:
        os.close(fd)


def read_files(layout: bytes, fds: list[int]) -> list[Piece]:
    """Read the parts from a message's memory files.

    A part that fills most of its file stays there as a view. The rest are copied.
    """
    parts: list[Piece] = []
    for index, fd in enumerate(fds):
        size, count = _FILE.unpack_from(layout, index * _FILE.size)
        views = split(map_file(fd, size), count)
        may_stay = not has_too_many_views()
        parts += (view if may_stay and 4 * len(view) > 3 * size else _copy(view) for view in views)
    return parts


def _copy(piece: Piece) -> memoryview:
    return memoryview(bytearray(piece))


def group(parts: Parts) -> list[Parts]:
    """Cut `parts` into consecutive groups, with one big part each while descriptors last."""
    big = [index for index, part in enumerate(parts) if memoryview(part).nbytes >= _WORTH_A_FILE]
    if len(big) < 2:
        return [parts]
    cuts = big[1 : min(sockets.MOST_FDS_A_MESSAGE, sockets.share_in_flight())]
    return [parts[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


class MemoryFiles:
    """Memory files that hold a message on its way out. They are closed if it is dropped."""

    def __init__(self) -> None:
        self.layout = b""
        self.fds: list[int] = []
        # Not `__del__`, which would run after every message, and swallow a Ctrl-C that came then.
        self._finalizer = weakref.finalize(self, sockets.close_all, self.fds)
        self._finalizer.atexit = False

    @classmethod
    def of(cls, groups: list[Parts]) -> "MemoryFiles":
        files = cls()
        for parts in groups:
            pieces, size = join(parts)
            files.fds.append(store(pieces, size))
            files.layout += _FILE.pack(size, len(parts))
        return files

    def close(self) -> None:
        sockets.close_all(self.fds)
        self._finalizer.detach()


def snapshot(parts: Parts) -> Parts:
    """Copy the buffers that `parts` view, so that later changes do not reach the message."""
    if len(parts) == 1:
        return parts
    pieces, size = join(parts[1:])
    copies = None
    if size >= LARGE and RECYCLES:
        with contextlib.suppress(OSError):
            copies = read_file(store(pieces, size), size, len(parts) - 1)
    copies = copies or split(bytearray().join(pieces), len(parts) - 1)
    return [parts[0], *map(lend, copies)]


class Frame:
    """A message on its way out, which remembers how much of it has been sent."""

    __slots__ = ("_files", "_pieces")

    def __init__(self, parts: Parts, same_host: bool) -> None:
        self._files: MemoryFiles | None = None
        pieces, size = join(parts)
        place, small = _IN_SOCKET, b""
        if size <= _SMALL:
            small, pieces = b"".join(pieces), []
        elif same_host and size >= LARGE and RECYCLES:
            # With no descriptor, no /proc or a limit on file size, the socket still works.
            with contextlib.suppress(OSError):
                self._files = MemoryFiles.of(group(parts))
                place, small, pieces = _IN_OWN_FILES, self._files.layout, []
        header = HEADER.pack(size, len(parts), place, small)
        self._pieces: list[Piece] = [header, *filter(len, pieces)]

    @classmethod
    def of_file(cls, fd: int, size: int, count: int) -> "Frame":
        """Make a frame whose body is in a file that its readers share. It takes over `fd`."""
        frame = cls([], False)
        frame._files = MemoryFiles()
        frame._pieces = [HEADER.pack(size, count, _IN_SHARED_FILE, b"")]
        frame._files.fds.append(fd)
        frame._files.layout = _FILE.pack(size, count)
        return frame

    @property
    def size(self) -> int:
        """The bytes that are still to go through the socket."""
        return sum(map(len, self._pieces))

    def must_wait_for_reader(self, sock: socket.socket) -> bool:
        """Whether its files would put more descriptors in flight than the socket's share."""
        return self._files is not None and not sockets.has_room_for(sock, len(self._files.fds))

    def write(self, sock: socket.socket) -> None:
        """Send what is left. After `BlockingIOError`, call it again."""
        pieces = self._pieces
        while pieces:
            if self._files:
                sent = self._send_files(self._files, sock)
            elif len(pieces) == 1:
                sent = sock.send(pieces[0])
            else:
                sent = sock.sendmsg(pieces[:_PIECES_PER_CALL])
            _advance(pieces, sent)

    def _send_files(self, files: MemoryFiles, sock: socket.socket) -> int:
        """Send the header and its files, or else turn this into a frame that needs none."""
        try:
            sent = sockets.send_with(sock, bytes(self._pieces[0]), files.fds)
        except OSError as error:
            if not sockets.is_over_limit(error):
                raise
            self._pieces[:] = Frame(read_files(files.layout, files.fds), False)._pieces
            sent = 0
        self._files = None
        files.close()
        return sent


def _advance(pieces: list[Piece], done: int) -> None:
    """Take the first `done` bytes off `pieces`."""
    whole = 0
    for piece in pieces:
        if done < len(piece):
            break
        done -= len(piece)
        whole += 1
    del pieces[:whole]
    if done:
        pieces[0] = memoryview(pieces[0])[done:]


def send_if_small(sock: socket.socket, parts: Parts) -> bool:
    """Send a message that fits in a header, or return False if it needs a `Frame`."""
    if len(parts) != 1 or type(only := parts[0]) is not bytes or len(only) > _SMALL:
        return False
    try:
        sock.sendall(HEADER.pack(len(only), 1, False, only))  # A Unix socket takes it whole or not.
    except BlockingIOError:
        return False
    return True


def send(sock: socket.socket, parts: Parts, same_host: bool) -> None:
    """Send a message on a blocking socket."""
    if not send_if_small(sock, parts):
        Frame(parts, same_host).write(sock)


class FrameReader:
    """Reads frames from one socket. After `BlockingIOError`, it goes on where it stopped."""

    __slots__ = ("_fds", "_header", "_parts", "_table", "_unfilled", "sock")

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._header = b""
        self._fds: list[int] = []
        self._table = b""
        self._parts: list[Piece] = []
        self._unfilled: list[Piece] = []

    def read(self, flags: int = 0) -> list[Piece]:
        """Read the next message. Raises `EOFError` once the other end is closed."""
        try:
            while len(self._header) < HEADER.size:
                data, fds = sockets.receive_with(self.sock, HEADER.size - len(self._header), flags)
                if not data:
                    raise self._end_of_file()
                self._header += data
                self._fds += fds
            size, count, place, small = HEADER.unpack(self._header)
            if place != _IN_SOCKET:
                parts = self._read_files(size, count, place, small)
            elif size > _SMALL:
                parts = self._read_body(size, count, flags)
            else:
                parts = [small[:size]] if count == 1 else split(small[:size], count)
        except ConnectionResetError:
            raise self._end_of_file() from None
        self._header = b""
        return parts

    def _read_files(self, size: int, count: int, place: int, layout: bytes) -> list[Piece]:
        fds, self._fds, self._header = self._fds, [], b""
        try:
            if not fds:
                raise FrameError("A frame arrived without its memory file")
            if place == _IN_SHARED_FILE:
                return read_file(fds.pop(), size, count)
            return read_files(layout, fds)
        finally:
            sockets.close_all(fds)

    def _read_body(self, size: int, count: int, flags: int) -> list[Piece]:
        if not self._parts:
            if count != 1:
                while (missing := min(8 * count, size) - len(self._table)) > 0:
                    if not (data := self.sock.recv(min(missing, LARGE), flags)):
                        raise self._end_of_file()
                    self._table += data
                self._make_buffers(_spans(self._table, size, count), size, 8 * count)
            else:
                start = self.sock.recv(size, flags) if size < LARGE else b""
                if len(start) == size:
                    return [start]
                self._make_buffers([(0, size)], size, 0)
                memoryview(self._parts[0])[: len(start)] = start
                _advance(self._unfilled, len(start))
        while unfilled := self._unfilled:
            if not (received := self.sock.recvmsg_into(unfilled[:_PIECES_PER_CALL], 0, flags)[0]):
                raise self._end_of_file()
            _advance(unfilled, received)
        parts, self._parts, self._table = self._parts, [], b""
        return parts

    def _make_buffers(self, spans: list[tuple[int, int]], size: int, offset: int) -> None:
        """Make a buffer for each part, and for the padding between them, from `offset` on."""
        try:
            parts: list[Piece] = [memoryview(bytearray(end - start)) for start, end in spans]
        except (MemoryError, OverflowError):
            raise FrameError(f"A frame of {size:,} bytes does not fit in memory") from None
        buffers: list[Piece] = []
        for (start, end), part in zip(spans, parts, strict=True):
            buffers += bytearray(start - offset), part
            offset = end
        self._parts, self._unfilled = parts, list(filter(len, buffers))

    def _end_of_file(self) -> EOFError:
        midway = " in the middle of a message" if self._header else ""
        return EOFError(f"The other end was closed{midway}")
