"""Values and arrays that processes share.

On the machine of the process that made them, they are ctypes objects in shared memory. On any
other, each read and write is a call to that process, and there is no memory to view.
"""

from __future__ import annotations

import ctypes
import functools
import types
from collections.abc import Callable
from multiprocessing.sharedctypes import typecode_to_type  # type: ignore[attr-defined]
from operator import getitem, setitem
from typing import Any, Generic, NoReturn, TypeVar

from roving._core.shared import memory, primitives
from roving._core.shared.client import Reference
from roving._core.start_method import check_context
from roving._core.wire.pickling import CallOnLoad, Handle
from roving._errors import RovingError
from roving.synchronize import Lock, RLock

__all__ = [
    "Array",
    "RawArray",
    "RawValue",
    "Synchronized",
    "SynchronizedArray",
    "SynchronizedBase",
    "SynchronizedString",
    "Value",
    "copy",
    "synchronized",
]

_T = TypeVar("_T")


def RawValue(typecode_or_type: Any, *args: Any) -> Any:
    """Return a ctypes object in shared memory, with no lock.

    Args:
        typecode_or_type: A ctypes type, or a typecode of the `array` module such as "i" or "d".
        *args: The arguments of the type's constructor, such as the first value.
    """
    return _new(typecode_to_type.get(typecode_or_type, typecode_or_type), *args)


def RawArray(typecode_or_type: Any, size_or_initializer: Any) -> Any:
    """Return a ctypes array in shared memory, with no lock.

    Args:
        typecode_or_type: The items' ctypes type, or a typecode of the `array` module.
        size_or_initializer: The length of an array of zeros, or a sequence of the first values.
    """
    element = typecode_to_type.get(typecode_or_type, typecode_or_type)
    if hasattr(size_or_initializer, "__len__"):
        return _new(element * len(size_or_initializer), *size_or_initializer)
    return _new(element * size_or_initializer)


def Value(typecode_or_type: Any, *args: Any, lock: Any = True, ctx: object = None) -> Any:
    """Return a shared value, whose `value` any process of the run can read and write.

    Each read or write takes the lock, so `+=` is two steps: hold `get_lock()` around it.

    Args:
        typecode_or_type: A ctypes type, or a typecode of the `array` module such as "i" or "d".
        *args: The arguments of the type's constructor, such as the first value.
        lock: The lock to use. With True it is a new `RLock`; with False this is `RawValue`.
        ctx: A context of Roving's, or None. It makes no difference.

    Example:
        >>> def count(counter):
        ...     with counter.get_lock():
        ...         counter.value += 1
        >>> counter = roving.Value("i", 0)
        >>> with roving.Pool(2) as pool:
        ...     _ = pool.map(count, [counter] * 10)
        >>> counter.value
        10
    """
    raw = RawValue(typecode_or_type, *args)
    return raw if lock is False else synchronized(raw, None if lock is True else lock, ctx)


def Array(
    typecode_or_type: Any, size_or_initializer: Any, *, lock: Any = True, ctx: object = None
) -> Any:
    """Return a shared array, which any process of the run can read and write by index or slice.

    Args:
        typecode_or_type: The items' ctypes type, or a typecode of the `array` module.
        size_or_initializer: The length of an array of zeros, or a sequence of the first values.
        lock: The lock to use. With True it is a new `RLock`; with False this is `RawArray`.
        ctx: A context of Roving's, or None. It makes no difference.

    Example:
        >>> counts = roving.Array("i", 3)
        >>> with counts.get_lock():
        ...     counts[0] += 1
        >>> counts[:]
        [1, 0, 0]
    """
    raw = RawArray(typecode_or_type, size_or_initializer)
    return raw if lock is False else synchronized(raw, None if lock is True else lock, ctx)


def copy(obj: Any) -> Any:
    """Return a copy of the ctypes object `obj` in shared memory, with no lock."""
    shared = _new(type(obj))
    ctypes.memmove(ctypes.addressof(shared), ctypes.addressof(obj), ctypes.sizeof(obj))
    return shared


def synchronized(obj: Any, lock: Any = None, ctx: object = None) -> SynchronizedBase:
    """Return a wrapper that makes each access to a shared ctypes object under a lock.

    Args:
        obj: An object from `RawValue`, `RawArray` or `copy`.
        lock: The lock to use. The default is a new `RLock`.
        ctx: A context of Roving's, or None. It makes no difference.
    """
    check_context(ctx)
    kind = obj._kind if isinstance(obj, _RemoteView) else type(obj)
    if issubclass(kind, ctypes.Array):
        is_string = kind._type_ is ctypes.c_char
        return (SynchronizedString if is_string else SynchronizedArray)(obj, lock)
    is_plain = kind.__module__ == "ctypes"
    return (Synchronized if is_plain else _SynchronizedStructure)(obj, lock)


def _new(kind: Any, *args: Any) -> Any:
    shared = _view(_Block(ctypes.sizeof(kind)), kind)
    shared.__init__(*args)
    return shared


def _call_under(lock: Any, function: Callable[..., _T], *args: Any) -> _T:
    with lock:
        return function(*args)


class SynchronizedBase(Handle):
    """A shared ctypes object, and the lock under which it is read and written."""

    __slots__ = ("_lock", "_obj", "_under_lock")

    def __init__(self, obj: Any, lock: Any = None) -> None:
        if lock is not None and not hasattr(lock, "acquire"):
            raise AttributeError(f"{lock!r} has no method 'acquire'")
        lock = RLock() if lock is None else lock
        self._obj, self._lock = obj, lock
        self._under_lock: Callable[..., Any] = (
            lock._for_one_access if isinstance(lock, Lock) else functools.partial(_call_under, lock)
        )

    def get_obj(self) -> Any:
        """Return the ctypes object itself, which takes no lock.

        Raises:
            RovingError: Its memory is on another machine.
        """
        if isinstance(self._obj, _RemoteView):
            raise RovingError(f"`get_obj()` cannot be used here. {_NO_VIEW}")
        return self._obj

    def get_lock(self) -> Any:
        """Return the lock, which can be held around several accesses."""
        return self._lock

    def acquire(self, *args: Any, **kwargs: Any) -> bool:
        """Take the lock. The arguments and the result are those of `Lock.acquire`."""
        return bool(self._lock.acquire(*args, **kwargs))

    def release(self) -> None:
        """Release the lock."""
        self._lock.release()

    def __enter__(self) -> bool:
        return bool(self._lock.__enter__())

    def __exit__(self, *exc_info: object) -> None:
        self._lock.__exit__(*exc_info)

    def __reduce__(self) -> tuple[Any, ...]:
        shared = self._obj
        if reduce := getattr(shared, "__dict__", {}).get("__reduce_ex__"):
            rebuild, arguments = reduce(None)
            # `multiprocessing`'s pickler would take it for one of its own shared objects.
            shared = CallOnLoad(rebuild, *arguments)
        return type(self), (shared, self._lock)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} wrapper for {self._obj!r}>"


class Synchronized(SynchronizedBase, Generic[_T]):
    """A shared value with a lock, as `Value` returns."""

    @property
    def value(self) -> _T:
        """The value, which is read and assigned under the lock."""
        return self._under_lock(getattr, self._obj, "value")  # type: ignore[no-any-return]

    @value.setter
    def value(self, value: _T) -> None:
        self._under_lock(setattr, self._obj, "value", value)


class _Forwarding(SynchronizedBase):
    """Forwards `raw`, a structure's fields and any other public attribute, under the lock."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._under_lock(getattr, self._obj, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SynchronizedBase.__slots__:
            super().__setattr__(name, value)
        else:
            self._under_lock(setattr, self._obj, name, value)


class _SynchronizedStructure(_Forwarding, Synchronized[Any]):
    pass


class SynchronizedArray(_Forwarding, Generic[_T]):
    """A shared array with a lock, as `Array` returns. Each index or slice takes the lock."""

    def __len__(self) -> int:
        return len(self._obj)

    def __getitem__(self, index: Any) -> Any:
        return self._under_lock(getitem, self._obj, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._under_lock(setitem, self._obj, index, value)


class SynchronizedString(SynchronizedArray[bytes]):
    """A shared array of characters, whose `value` and `raw` are its contents as bytes."""

    value: bytes
    raw: bytes


_NO_VIEW = (
    "This Value or Array is shared memory on another host, so there is no raw view of it. Read and "
    "write it by index, slice or `.value`, or send arrays through a Pipe or Queue. For Gymnasium's "
    "AsyncVectorEnv, pass shared_memory=False."
)


class _Block(Reference):
    """A hold on shared bytes. Its `mapping` is None if they are on another machine."""

    _OWN = ("mapping",)

    def __init__(self, size: int) -> None:
        super().__init__(primitives.SharedBytes(size))

    def _attach(self, details: Any, fds: list[int]) -> None:
        self.mapping = memory.map_offered(details, fds)


def _view(block: _Block, kind: Any, offset: int = 0) -> Any:
    """Return part of a block as a ctypes object of `kind`, or as a stand-in for one."""
    if block.mapping is None:
        return _RemoteView(block, kind, offset)
    shared = kind.from_buffer(block.mapping, offset)
    # On the instance, where every pickler finds it: ctypes' own would make a silent copy.
    vars(shared)["__reduce_ex__"] = lambda protocol: (_rebuild, (block, _describe(kind), offset))
    return shared


def _describe(kind: Any) -> Any:
    """Describe a ctypes type in a form that can be pickled, as array types cannot be."""
    return (_describe(kind._type_), kind._length_) if issubclass(kind, ctypes.Array) else kind


def _build(description: Any) -> Any:
    return _build(description[0]) * description[1] if type(description) is tuple else description


def _rebuild(block: _Block, description: Any, offset: int) -> Any:
    return _view(block, _build(description), offset)


def _is_compound(kind: Any) -> bool:
    return issubclass(kind, ctypes.Array | ctypes.Structure | ctypes.Union)


def _is_text(kind: Any) -> bool:
    return issubclass(kind, ctypes.Array) and kind._type_ in (ctypes.c_char, ctypes.c_wchar)


class _RemoteView(Handle):
    """Stands for a ctypes object on another machine, and reads and writes it by calls.

    It writes only the bytes that are assigned to, since others may be writing beside them.
    """

    _block: _Block
    _kind: Any
    _offset: int

    def __init__(self, block: _Block, kind: Any, offset: int) -> None:
        vars(self).update(_block=block, _kind=kind, _offset=offset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__} has no attribute {name!r}")
        if isinstance(code := getattr(self._kind, name), types.FunctionType | property):
            return code.__get__(self)  # What it assigns must not go to a copy.
        kind, offset = self._locate(name)
        if name in self._fields() and _is_compound(kind) and not _is_text(kind):
            return _RemoteView(self._block, kind, self._offset + offset)
        return getattr(self._read(self._kind, 0), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__} has no attribute {name!r}")
        if isinstance(code := getattr(self._kind, name), property):
            code.__set__(self, value)
            return
        copy = self._read(self._kind, 0)
        setattr(copy, name, value)
        kind, offset = self._locate(name)
        self._write(bytes(copy)[offset : offset + ctypes.sizeof(kind)], offset)

    def __len__(self) -> int:
        if not issubclass(self._kind, ctypes.Array):
            raise TypeError(f"{self._kind.__name__} has no len()")
        return int(self._kind._length_)

    def __bool__(self) -> bool:
        return True if _is_compound(self._kind) else bool(self._read(self._kind, 0))

    def __getitem__(self, index: Any) -> Any:
        element, chosen = self._kind._type_, range(len(self))[index]
        size = ctypes.sizeof(element)
        if isinstance(chosen, int):
            if _is_compound(element):
                return _RemoteView(self._block, element, self._offset + chosen * size)
            return self._read(element * 1, chosen * size)[0]
        if _is_compound(element):
            return [self[position] for position in chosen]
        low, high = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
        return self._read(element * (high - low + 1), low * size)[:: chosen.step]

    def __setitem__(self, index: Any, value: Any) -> None:
        element, chosen = self._kind._type_, range(len(self))[index]
        if isinstance(chosen, int):
            chosen, value = range(chosen, chosen + 1), [value]
        items = (element * len(chosen))()
        items[:] = value
        data, size = bytes(items), ctypes.sizeof(element)
        if chosen.step == 1:
            self._write(data, chosen.start * size)
        else:
            for number, position in enumerate(chosen):
                self._write(data[number * size : (number + 1) * size], position * size)

    def __iter__(self) -> Any:
        return iter(self[index] for index in range(len(self)))

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RovingError(_NO_VIEW)

    __buffer__ = __array__

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._block, _describe(self._kind), self._offset)

    def __repr__(self) -> str:
        return f"<{self._kind.__name__} in {self._block._maker}>"

    def _fields(self) -> dict[str, Any]:
        bases = self._kind.__mro__
        return {field[0]: field[1] for base in bases for field in vars(base).get("_fields_", ())}

    def _locate(self, name: str) -> tuple[Any, int]:
        field = self._fields().get(name)
        return (field, getattr(self._kind, name).offset) if field else (self._kind, 0)

    def _read(self, kind: Any, offset: int) -> Any:
        data = self._block._call("read", self._offset + offset, ctypes.sizeof(kind))
        return kind.from_buffer_copy(data)

    def _write(self, data: bytes, offset: int) -> None:
        self._block._call("write", self._offset + offset, data)


# Python 3.11 does not call `__buffer__`. All that it shows of a failed view is the type's name.
_RemoteView.__name__ = "shared memory on another host (no raw view: read it by index or slice)"
