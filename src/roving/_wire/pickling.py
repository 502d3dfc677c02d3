"""Objects to parts and back: protocol 5, large buffers uncopied, code by value where need be."""

import io
import pickle
import types
from typing import Any

import cloudpickle

from roving._wire import by_value, script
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
    dispatch_table = cloudpickle.Pickler.dispatch_table

    def __init__(self) -> None:
        self.output = _Output()
        self.cloud: Any = None
        super().__init__(self.output, 5, buffer_callback=self.output.keep_in_band)

    def reducer_override(self, value: Any) -> Any:
        if not issubclass(type(value), type | types.FunctionType):
            return NotImplemented
        if value.__module__ in script.MAIN_NAMES and script.defines(value):
            return NotImplemented
        if self.cloud is None:
            self.cloud = cloudpickle.Pickler(io.BytesIO(), protocol=5)
        reduced = self.cloud.reducer_override(value)
        if reduced is NotImplemented or isinstance(value, type):
            return reduced
        return by_value.rehome(value, reduced)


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
    if pickler.cloud is not None:
        pickler.cloud.globals_ref.clear()
    _spare.append(pickler)
    return [stream]


def unpack(parts: Parts) -> Any:
    if len(parts) == 1:
        return pickle.loads(parts[0])
    return pickle.loads(parts[0], buffers=parts[1:])
