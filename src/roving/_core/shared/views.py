"""A block of shared memory seen as a ctypes type: in place on its machine, or by calls to it."""

from __future__ import annotations

import ctypes
import types
from typing import Any, NoReturn

from roving._core.shared import memory, primitives
from roving._core.shared.client import Reference
from roving._core.wire.handles import Handle
from roving._errors import RovingError

NO_VIEW = (
    "This Value or Array is shared memory on another host, so there is no raw view of it. Read and "
    "write it by index, slice or `.value`, or send arrays through a Pipe or Queue. For Gymnasium's "
    "AsyncVectorEnv, pass shared_memory=False."
)


class Block(Reference):
    _OWN = ("mapping",)

    def __init__(self, size: int) -> None:
        super().__init__(primitives.Memory(size))

    def _attach(self, welcome: Any, fds: list[int]) -> None:
        self.mapping = memory.map_offered(welcome, fds)


def view(block: Block, kind: Any, offset: int = 0) -> Any:
    if block.mapping is None:
        return Remote(block, kind, offset)
    shared = kind.from_buffer(block.mapping, offset)
    # On the instance, where every pickler finds it: ctypes' own would make a silent copy.
    vars(shared)["__reduce_ex__"] = lambda protocol: (_rebuild, (block, _describe(kind), offset))
    return shared


class _Recipe:
    def __init__(self, reduce: Any) -> None:
        self.__reduce_ex__ = reduce  # type: ignore[method-assign]


def by_own_recipe(shared: Any) -> Any:
    """`multiprocessing`'s pickler takes every instance of a type that it has shared for its own."""
    reduce = getattr(shared, "__dict__", {}).get("__reduce_ex__")
    return _Recipe(reduce) if reduce else shared


def _describe(kind: Any) -> Any:
    """Array types have no name to be pickled by."""
    return (_describe(kind._type_), kind._length_) if issubclass(kind, ctypes.Array) else kind


def _build(description: Any) -> Any:
    return _build(description[0]) * description[1] if type(description) is tuple else description


def _rebuild(block: Block, description: Any, offset: int) -> Any:
    return view(block, _build(description), offset)


def _is_compound(kind: Any) -> bool:
    return issubclass(kind, ctypes.Array | ctypes.Structure | ctypes.Union)


def _is_text(kind: Any) -> bool:
    return issubclass(kind, ctypes.Array) and kind._type_ in (ctypes.c_char, ctypes.c_wchar)


class Remote(Handle):
    """Writes only the bytes that are assigned to, since others may be writing beside them."""

    _block: Block
    _kind: Any
    _offset: int

    def __init__(self, block: Block, kind: Any, offset: int) -> None:
        vars(self).update(_block=block, _kind=kind, _offset=offset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__} has no attribute {name!r}")
        if isinstance(code := getattr(self._kind, name), types.FunctionType | property):
            return code.__get__(self)  # What it assigns must not go to a copy.
        kind, offset = self._locate(name)
        if name in self._fields() and _is_compound(kind) and not _is_text(kind):
            return Remote(self._block, kind, self._offset + offset)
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
                return Remote(self._block, element, self._offset + chosen * size)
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
        raise RovingError(NO_VIEW)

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
Remote.__name__ = "shared memory on another host (no raw view: read it by index or slice)"
