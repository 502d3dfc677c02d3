"""Values that are more than their bytes: descriptors, files, locks and views of memory.

A forked child would inherit them, whereas plain pickle either refuses them or silently makes a
copy. Each section below reduces one family of them. `Unavailable` stands for a value that could not
be brought to this process at all.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import marshal
import os
import socket
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from roving import _stdlib
from roving._core import in_flight, routing
from roving._core.routing import Endpoint, here
from roving._core.state import project
from roving._core.wire import frames, pickling, sockets
from roving._core.wire.by_value import Reduced
from roving._core.wire.frames import FrameReader
from roving._core.wire.pickling import Handle
from roving._errors import RovingError

_STANDARD_STREAMS = "stdin", "stdout", "stderr"
_FILES = io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO

_viewed: list[object] = []
"""The `SharedMemory` objects that arrays view. Collecting one would unmap the arrays' memory."""


class Unavailable:
    """Stands for a value that could not come to this process. Any use of it raises."""

    __slots__ = ("problem",)

    def __init__(self, problem: str) -> None:
        object.__setattr__(self, "problem", problem)

    def __repr__(self) -> str:
        return f"<unavailable: {problem_of(self)}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse(self)


def problem_of(value: Unavailable) -> str:
    return str(object.__getattribute__(value, "problem"))


def _refuse(value: Unavailable, *args: object, **keywords: object) -> NoReturn:
    raise RovingError(problem_of(value))


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_PROTOCOLS = """getattribute setattr call str format bool len iter next contains getitem setitem
enter exit eq ne lt le gt ge hash int float index neg abs fspath"""
for _name in (*_PROTOCOLS.split(), *(r + each for each in _OPERATORS.split() for r in ("", "r"))):
    setattr(Unavailable, f"__{_name}__", _refuse)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which making millions of objects would start again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# Objects that belong to one host.

_TRACKER = "resource tracker"
_SEND_THE_DATA = "Send the data itself, or use `pool.share` or roving.Array."

# The class, which of its instances are tied to their host, and what to use instead.
HOST_BOUND: dict[str, tuple[Callable[[Any], bool] | None, str]] = {
    _stdlib.CONNECTION: (None, "Use roving.Pipe or roving.Queue."),
    "multiprocessing.synchronize.SemLock": (None, "Use roving.Lock and its kin."),
    "multiprocessing.shared_memory.SharedMemory": (None, _SEND_THE_DATA),
    "multiprocessing.shared_memory.ShareableList": (None, _SEND_THE_DATA),
    "multiprocessing.heap.Arena": (None, _SEND_THE_DATA),
    "socket.socket": (None, "Send its address, and connect from there."),
    _stdlib.CTYPES_OBJECT: (_stdlib.is_shared_ctypes, "Use roving.Value or Array."),
    "torch.Tensor": (
        lambda tensor: tensor.is_cpu and not tensor.is_sparse and tensor.is_shared(),
        "It is in shared memory: send `tensor.clone()` for a copy.",
    ),
}


class LentDescriptor:
    """A descriptor in a pickle. This process keeps a copy open until the receiver fetches it."""

    def __init__(self, fd: int) -> None:
        copy = os.dup(fd)

        def on_end() -> None:
            here.withdraw(self._source)
            here.withdraw(self.relay)
            os.close(copy)

        self._source = here.serve(lambda stream, origin: _send_descriptor(stream, os.dup(copy)))
        self.relay = here.serve(lambda stream, origin: _relay_file(stream, os.dup(copy)))
        """Reads and writes it for a `_RelayedFile`."""
        self._reference = in_flight.InFlightReference(on_end).endpoint

    @property
    def is_here(self) -> bool:
        return here.shares_host_with(self._source.address)

    def detach(self) -> int:
        fd = _fetch_descriptor(self._source)
        self.decline()
        return fd

    def decline(self) -> None:
        """Tell the sender that it need not keep the descriptor."""
        in_flight.claim(self._reference)


def lend_resource_tracker() -> None:
    """Serve this process's connection to `multiprocessing`'s resource tracker, for its workers."""
    here.serve_workers(
        lambda stream, _: _send_descriptor(stream, os.dup(_stdlib.resource_tracker_fd())), _TRACKER
    )


def borrow_resource_tracker(parent: str) -> None:
    """Use the parent's resource tracker, as a child of the standard library would."""
    _stdlib.borrow_resource_tracker(lambda: _fetch_descriptor(Endpoint(parent, _TRACKER)))


async def _send_descriptor(stream: socket.socket, fd: int) -> None:
    """Send `fd`, and close it."""
    with stream, contextlib.suppress(OSError):
        await routing.lend_descriptors(stream, [fd])
    os.close(fd)


def _fetch_descriptor(source: Endpoint) -> int:
    with source.connect() as stream:
        _, fds = sockets.receive_with(stream, 1)
    if not fds:
        raise RovingError("A descriptor cannot be received: the process that sent it has ended.")
    return fds[0]


def is_shared(value: Any) -> bool:
    """Whether every process that is sent `value` has the same thing, and not a copy."""
    if issubclass(type(value), Handle):
        return True
    for name in pickling.class_names(type(value)):  # type: ignore[arg-type]
        if name == "multiprocessing.managers.BaseProxy":
            return True
        if name == _stdlib.CTYPES_OBJECT and "__reduce_ex__" in getattr(value, "__dict__", ()):
            return True  # one of Roving's raw values
        if name in HOST_BOUND:
            return (is_tied := HOST_BOUND[name][0]) is None or is_tied(value)
    return False


# Files.


def is_file(value: Any) -> bool:
    """Whether `value` is a file that `open` made and that is still open."""
    return type(value) in _FILES and not value.closed and type(_raw(value)) is io.FileIO


def _raw(file: Any) -> Any:
    return getattr(buffer := getattr(file, "buffer", file), "raw", buffer)


def reduce_standard_stream(value: Any) -> Reduced | None:
    for name in _STANDARD_STREAMS:
        if value is getattr(sys, f"__{name}__"):
            return getattr, (sys, f"__{name}__")
        if value is getattr(sys, name) and not is_redirection(value):
            return getattr, (sys, name)
    return None


def is_redirection(stream: Any) -> bool:
    """Whether the program has put this file, or this object of its own, in a stream's place."""
    return project.is_users(type(stream)) or (is_file(stream) and stream.fileno() > 2)


def _reduce_temporary_file(wrapper: Any) -> Reduced:
    """Reduce a temporary file so that only the parent deletes it."""
    return type(wrapper), (wrapper.file, wrapper.name, False)


class LentFile:
    """Pickles as an open file. On another host, reads and writes are relayed through this process.

    Writers share one position, as after a fork. Each reader has its own.
    """

    def __init__(self, file: Any) -> None:
        self._file = file

    def __reduce__(self) -> Reduced:
        file = self._file
        file.flush()  # What it holds comes before anything that a worker writes.
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        raw, position = _raw(file), file.tell() if is_regular and not file.writable() else None
        text = (file.encoding, file.errors) if type(file) is io.TextIOWrapper else None
        details = is_regular, raw.name, raw.mode, position, raw is not file, text
        return _open_file, (LentDescriptor(file.fileno()), *details)


async def _relay_file(stream: socket.socket, fd: int) -> None:
    """Carry out a `_RelayedFile`'s requests on `fd`, and then close it."""
    reader = FrameReader(stream)
    with stream, contextlib.suppress(EOFError, OSError):
        while True:
            await routing.write(stream, [_operate(fd, *await routing.read(reader))])
    os.close(fd)


def _operate(fd: int, request: Any) -> bytes:
    name, *arguments = marshal.loads(request)
    try:
        if name == "size":
            return marshal.dumps((os.fstat(fd).st_size, None))
        return marshal.dumps((getattr(os, name)(fd, *arguments), None))
    except OSError as error:
        return marshal.dumps((None, error.args))


class _RelayedFile(io.RawIOBase):
    """A file that is open in a process on another host."""

    def __init__(self, endpoint: Endpoint, name: str, mode: str) -> None:
        self.name, self.mode = name, mode
        self._reader, self._lock = FrameReader(endpoint.connect()), threading.Lock()
        self._position = 0
        self._call("size")  # The sender holds the file for this process from now on.

    def readable(self) -> bool:
        return "r" in self.mode or "+" in self.mode

    def writable(self) -> bool:
        return self.mode != "rb"

    def seekable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return int(self._call("write", bytes(data)))

    def readinto(self, buffer: Any) -> int:
        request = ("read", len(buffer))
        data = self._call(*request if self.writable() else ("pread", len(buffer), self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self.writable():
            return int(self._call("lseek", offset, whence))
        start = self._call("size") if whence == os.SEEK_END else self._position if whence else 0
        self._position = start + offset
        return self._position

    def close(self) -> None:
        super().close()
        self._reader.sock.close()

    def _call(self, *request: Any) -> Any:
        with self._lock:
            frames.send(self._reader.sock, [marshal.dumps(request)], False)
            value, failure = marshal.loads(self._reader.read()[0])
        if failure:
            raise OSError(*failure)
        return value


def _open_file(
    descriptor: LentDescriptor,
    is_regular: bool,
    name: str,
    mode: str,
    position: int | None,
    is_buffered: bool,
    text: tuple[str, str] | None,
) -> Any:
    file: Any
    if descriptor.is_here and position is None:
        file = io.FileIO(descriptor.detach(), mode)
        file.name = name
    elif descriptor.is_here and sys.platform == "linux":
        with io.FileIO(descriptor.detach()) as shared:
            file = io.FileIO(f"/proc/self/fd/{shared.fileno()}")  # with a position of its own
        file.name = name
    elif is_regular:
        file = _RelayedFile(descriptor.relay, name, mode)
        descriptor.decline()
    else:
        raise RovingError(f"{name!r} is a pipe or a device, and so belongs to one host.")
    if is_buffered:
        writer = io.BufferedRandom if file.readable() else io.BufferedWriter
        file = (writer if file.writable() else io.BufferedReader)(file)
    if text:
        # Whole lines, so that workers neither tear each other's nor lose any when they are ended.
        file = io.TextIOWrapper(file, *text, line_buffering=True)
        file.mode = mode.replace("b", "")
    if position:
        file.seek(position)
    return file


def _reduce_csv_writer(writer: Any) -> Reduced:
    write = next(each for each in gc.get_referents(writer) if hasattr(each, "__self__"))
    fields = "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace"
    options = {name: getattr(writer.dialect, name) for name in fields.split()}
    return functools.partial(sys.modules["csv"].writer, **options), (write.__self__,)


# Threads' own things.


def _reduce_thread_local(local: Any) -> Reduced:
    """Reduce a `threading.local` to this thread's values, which is what a forked child has."""
    return _new_thread_local, (type(local),), dict(vars(local))


def _new_thread_local(kind: Any) -> Any:
    return kind.__new__(kind)


def _reduce_condition(condition: Any) -> Reduced:
    """Reduce a condition without its waiters, which are threads of this process."""
    return type(condition), (condition._lock,)


def _reduce_generator(generator: Any) -> None:
    """Refuse a generator that has begun, which can be neither pickled nor made again."""
    if generator.gi_suspended or generator.gi_running or generator.gi_frame is None:
        raise CannotBeRebuilt("it is a generator that has begun")


def _reduce_mapping(mapping: Any) -> NoReturn:
    raise CannotBeRebuilt("it is a memory map. Use roving.Array, or `numpy.memmap`")


class CannotBeRebuilt(TypeError):
    """A value cannot be pickled, and running its statement again would give another value."""


def _reduce_database(connection: Any) -> Reduced | None:
    """Reduce an SQLite database in memory to its contents, since a new one would be empty."""
    if connection.execute("pragma database_list").fetchone()[2]:
        return None
    is_empty = not connection.execute("pragma page_count").fetchone()[0]
    data = b"" if is_empty else connection.serialize()
    return _open_database, (data, connection.row_factory, connection.isolation_level)


def _open_database(data: bytes, row_factory: Any, isolation_level: Any) -> Any:
    import sqlite3

    connection = sqlite3.connect(":memory:", isolation_level=isolation_level)
    if data:
        connection.deserialize(data)
    connection.row_factory = row_factory
    return connection


REDUCERS: dict[str, Callable[[Any], Reduced | None]] = {
    "_thread.lock": lambda lock: (threading.Lock, ()),
    "_thread.RLock": lambda lock: (threading.RLock, ()),
    "_thread._local": _reduce_thread_local,
    "threading.Condition": _reduce_condition,
    "tempfile._TemporaryFileWrapper": _reduce_temporary_file,
    "_csv.writer": _reduce_csv_writer,
    "sqlite3.Connection": _reduce_database,
    "builtins.generator": _reduce_generator,
    "mmap.mmap": _reduce_mapping,
    # A path goes as one string, so that a job with a copy of the project can relocate it.
    "pathlib.PurePath": lambda path: (type(path), (str(path),)),
    "pathlib._local.PurePath": lambda path: (type(path), (str(path),)),
}
"""Reducers by the name of a class, for its subclasses too. One that returns None declines."""


# Views of memory.


def owner_of_memory(view: Any) -> Any:
    """Return the owner of the memory of an array, a memoryview or part of a ctypes object."""
    numpy = sys.modules.get("numpy")
    below: Any
    while True:
        if type(view) is memoryview:
            below = view.obj
        elif numpy and isinstance(view, numpy.ndarray):
            is_mapped_file = isinstance(view, numpy.memmap) and type(view.base).__name__ == "mmap"
            below = None if is_mapped_file else view.base
        else:
            below = getattr(view, "_b_base_", None)
        if below is None:
            return view
        view = below


def reduce_view(array: Any, owner: Any) -> Reduced:
    """Reduce a NumPy array to a view of `owner`, so that a write to either shows in both."""
    start = _as_bytes(owner).__array_interface__["data"][0]
    offset = array.__array_interface__["data"][0] - start
    return _view, (owner, array.shape, array.dtype, offset, array.strides, array.flags.writeable)


def _as_bytes(owner: Any) -> Any:
    import numpy

    if isinstance(owner, numpy.ndarray):
        return owner.ravel("K").view("u1")
    buffer = _buffer_of(owner)
    return numpy.ndarray(memoryview(buffer).nbytes, "u1", buffer)


def _buffer_of(owner: Any) -> Any:
    if issubclass(type(owner), Handle):  # It stands for memory on another host.
        owner.__buffer__()  # It raises, and says why.
    return owner.buf if type(owner).__name__ == "SharedMemory" else owner


def reduce_part(part: Any, owner: Any) -> Reduced:
    """Reduce a memoryview of a shared value, or a row or a field of one, to a view of `owner`."""
    import ctypes

    view = memoryview(part)
    offset = ctypes.addressof(ctypes.c_char.from_buffer(view)) - ctypes.addressof(owner)
    if type(part) is memoryview:
        return _memoryview, (owner, offset, view.nbytes, view.format.lstrip("<>=@"), view.shape)
    return _ctypes_part, (owner, offset, type(part))


def _memoryview(owner: Any, offset: int, size: int, code: Any, shape: Any) -> Any:
    return memoryview(_buffer_of(owner)).cast("B")[offset : offset + size].cast(code, shape)


def _ctypes_part(owner: Any, offset: int, kind: Any) -> Any:
    return kind.from_buffer(_buffer_of(owner), offset)


def _view(owner: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    import numpy

    if type(owner) is Unavailable:
        return owner
    try:
        memory = _as_bytes(owner)
    except RovingError as error:
        return Unavailable(str(error))
    if type(owner).__name__ == "SharedMemory":
        _viewed.append(owner)
    array = numpy.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writeable and array.flags.writeable
    return array


def reduce_mapped_file(array: Any) -> Reduced:
    """Reduce a whole `numpy.memmap` so that the file is mapped again, and not copied."""
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    mode = "r" if array.mode == "r" else "r+"
    arguments = os.fspath(array.filename), array.dtype, mode, array.offset, array.shape, order
    return _map_file, (here.address, os.stat(array.filename).st_ino, *arguments)


def _map_file(origin: str, inode: int, path: str, dtype: Any, mode: Any, *layout: Any) -> Any:
    import numpy

    if mode != "r" and not here.shares_host_with(origin) and os.stat(path).st_ino != inode:
        raise RovingError(f"This job has only a copy of {path}, so writes to it would be lost.")
    return numpy.memmap(path, dtype, mode, *layout)
