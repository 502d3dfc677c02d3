"""Values and arrays that processes share.

On the host of their maker they are ctypes objects in shared memory. On any other host they stand
for those: each read and write goes to the maker, unless that is on the same machine after all,
and there is no memory to view.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from multiprocessing.sharedctypes import typecode_to_type  # type: ignore[attr-defined]
from operator import getitem, setitem
from typing import Any, Generic, TypeVar

from roving._core.shared.views import NO_VIEW, Block, Remote, by_own_recipe, view
from roving._core.wire.handles import Handle
from roving._errors import RovingError
from roving.context import check_context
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
    """A ctypes object in shared memory."""
    return _new(typecode_to_type.get(typecode_or_type, typecode_or_type), *args)


def RawArray(typecode_or_type: Any, size_or_initializer: Any) -> Any:
    """A ctypes array in shared memory."""
    element = typecode_to_type.get(typecode_or_type, typecode_or_type)
    if hasattr(size_or_initializer, "__len__"):
        return _new(element * len(size_or_initializer), *size_or_initializer)
    return _new(element * size_or_initializer)


def Value(typecode_or_type: Any, *args: Any, lock: Any = True, ctx: object = None) -> Any:
    """A `RawValue` behind a lock, unless `lock` is False."""
    raw = RawValue(typecode_or_type, *args)
    return raw if lock is False else synchronized(raw, None if lock is True else lock, ctx)


def Array(
    typecode_or_type: Any, size_or_initializer: Any, *, lock: Any = True, ctx: object = None
) -> Any:
    """A `RawArray` behind a lock, unless `lock` is False."""
    raw = RawArray(typecode_or_type, size_or_initializer)
    return raw if lock is False else synchronized(raw, None if lock is True else lock, ctx)


def copy(obj: Any) -> Any:
    """A copy of a ctypes object, in shared memory."""
    shared = _new(type(obj))
    ctypes.memmove(ctypes.addressof(shared), ctypes.addressof(obj), ctypes.sizeof(obj))
    return shared


def synchronized(obj: Any, lock: Any = None, ctx: object = None) -> SynchronizedBase:
    """`obj`, with each access made under a lock."""
    check_context(ctx)
    kind = obj._kind if isinstance(obj, Remote) else type(obj)
    if issubclass(kind, ctypes.Array):
        is_string = kind._type_ is ctypes.c_char
        return (SynchronizedString if is_string else SynchronizedArray)(obj, lock)
    is_plain = kind.__module__ == "ctypes"
    return (Synchronized if is_plain else _SynchronizedStructure)(obj, lock)


def _new(kind: Any, *args: Any) -> Any:
    shared = view(Block(ctypes.sizeof(kind)), kind)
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
        if isinstance(self._obj, Remote):
            raise RovingError(f"`get_obj()` cannot be used here. {NO_VIEW}")
        return self._obj

    def get_lock(self) -> Any:
        return self._lock

    def acquire(self, *args: Any, **kwargs: Any) -> bool:
        return bool(self._lock.acquire(*args, **kwargs))

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> bool:
        return bool(self._lock.__enter__())

    def __exit__(self, *exc_info: object) -> None:
        self._lock.__exit__(*exc_info)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (by_own_recipe(self._obj), self._lock)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} wrapper for {self._obj!r}>"


class Synchronized(SynchronizedBase, Generic[_T]):
    @property
    def value(self) -> _T:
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
    def __len__(self) -> int:
        return len(self._obj)

    def __getitem__(self, index: Any) -> Any:
        return self._under_lock(getitem, self._obj, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._under_lock(setitem, self._obj, index, value)


class SynchronizedString(SynchronizedArray[bytes]):
    value: bytes
    raw: bytes
