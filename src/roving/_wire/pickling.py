"""Objects to parts and back: protocol 5, large buffers uncopied, code by value where need be."""

import functools
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from roving import _stdlib
from roving._wire import by_value
from roving._wire.frames import Parts

_OUT_OF_BAND = 32 << 10
# Clearing a memo costs as much as the largest pickle that it ever served.
_REUSE_UP_TO = 1 << 10


class _Output:
    __slots__ = ("buffers", "stream", "write")

    def __init__(self) -> None:
        self.stream: list[bytes] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.write = self.stream.append

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) < _OUT_OF_BAND:
            return True
        self.buffers.append(pickle.PickleBuffer(raw))
        return False


class _Pickler(pickle.Pickler):
    """Asks cloudpickle only about what needs it: to import it adds a sixth to a worker's start."""

    def __init__(self) -> None:
        self.output = _Output()
        self.cloud: Any = None
        super().__init__(self.output, 5, buffer_callback=self.output.keep_in_band)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            if not by_value.is_needed(value):
                return NotImplemented
            reduced = self._cloud().reducer_override(value)
            if reduced is NotImplemented:
                return reduced
            if kind is types.FunctionType:
                return by_value.rehome_function(value, reduced)
            return by_value.rehome_class(value, reduced)
        if kind is types.CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is types.MethodType and _is_found_by_name(value):
            return NotImplemented
        if special := _special_reducer(kind):  # type: ignore[arg-type]
            return special(value)
        if kind is types.BuiltinFunctionType:
            return NotImplemented
        if kind.__module__ in sys.stdlib_module_names:  # cells, modules, loggers and the like
            reduce = self._cloud().dispatch_table.get(kind)
        else:
            reduce = _stdlib.REGISTERED_REDUCERS.get(kind)
            # PyTorch's would move tensors to shared memory, which other hosts cannot see.
            reduce = None if reduce and kind.__module__.startswith("torch") else reduce
        return reduce(value) if reduce else NotImplemented

    def _cloud(self) -> Any:
        if self.cloud is None:
            import cloudpickle

            self.cloud = cloudpickle.Pickler(io.BytesIO(), protocol=5)
        return self.cloud


def _is_found_by_name(method: types.MethodType) -> bool:
    name = getattr(method.__func__, "__name__", "")
    return getattr(getattr(method.__self__, name, None), "__func__", None) is method.__func__


_reducers: dict[str, Callable[[Any], Any]] = {}


def reduce_with(class_name: str, reducer: Callable[[Any], Any]) -> None:
    """Pickle a class and its subclasses with `reducer`. By name, so it need not be imported."""
    _reducers[class_name] = reducer
    _special_reducer.cache_clear()


@functools.lru_cache(256)
def _special_reducer(kind: type) -> Callable[[Any], Any] | None:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return next(filter(None, map(_reducers.get, names)), None)


# Making a pickler costs more than pickling a small task.
_spare: list[_Pickler] = []


def pack(value: object) -> Parts:
    """The pickle of `value` and its large buffers, which are views until they are sent.

    Parts can themselves be packed, still without a copy.
    """
    try:
        pickler = _spare.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.dump(value)
    output = pickler.output
    stream = b"".join(output.stream)
    if len(stream) > _REUSE_UP_TO or output.buffers:
        first = stream if len(stream) < _OUT_OF_BAND else pickle.PickleBuffer(stream)
        return [first, *output.buffers]
    output.stream.clear()
    pickler.clear_memo()
    pickler.cloud = None
    _spare.append(pickler)
    return [stream]


def unpack(parts: Parts) -> Any:
    if len(parts) == 1:
        return pickle.loads(parts[0])
    return pickle.loads(parts[0], buffers=parts[1:])
