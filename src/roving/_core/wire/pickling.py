"""Turn objects into a message's parts and back, and carry exceptions between processes.

Pickles use protocol 5, so large buffers are not copied. Functions and classes go by value where
they must. An exception keeps its type and its traceback, even if plain pickle would fail on it.
"""

import contextlib
import copyreg
import functools
import io
import linecache
import pickle
import re
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from roving import _stdlib
from roving._core.wire import by_value
from roving._core.wire.frames import Parts, flat, lend
from roving._errors import RovingError

DEFINITIONS = "functions and classes"
"""The name under which `reduce_with` takes the reducer for functions and classes sent by value."""

_OUT_OF_BAND = 32 << 10
# Clearing a memo costs as much as the largest pickle that it ever served.
_REUSE_UP_TO = 1 << 10


class _PickleOutput:
    """The file that a pickler writes to, which keeps large buffers apart and uncopied."""

    __slots__ = ("buffers", "stream", "write")

    def __init__(self) -> None:
        self.stream: list[bytes] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.write = self.stream.append

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = flat(buffer)
        if len(raw) < _OUT_OF_BAND:
            return True
        self.buffers.append(lend(raw))
        return False


class Pickler(pickle.Pickler):
    """The pickler for every message.

    It asks cloudpickle only when it must, since importing that adds a sixth to a worker's start.
    """

    def __init__(self) -> None:
        self.output = _PickleOutput()
        self.cloud: Any = None
        super().__init__(self.output, 5, buffer_callback=self.output.keep_in_band)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in copyreg.dispatch_table:
            return NotImplemented
        if kind is types.FunctionType or kind is by_value.CACHED_FUNCTION or issubclass(kind, type):
            return self.reduce_definition(value) if by_value.is_needed(value) else NotImplemented
        if kind is types.MethodType and _is_found_by_name(value):
            return NotImplemented
        special = _special_reducer(kind)  # type: ignore[arg-type]
        if special and (reduced := special(value)) is not None:
            return reduced
        if kind is types.BuiltinFunctionType:
            return NotImplemented
        reduce = _stdlib.REGISTERED_REDUCERS.get(kind)
        if kind.__module__ in sys.stdlib_module_names:  # loggers, type variables and the like
            import cloudpickle

            reduce = cloudpickle.Pickler.dispatch_table.get(kind)
        elif kind.__module__.startswith("torch"):
            reduce = None  # PyTorch's would use shared memory, which other hosts cannot see.
        return reduce(value) if reduce else NotImplemented

    def reduce_definition(self, value: Any) -> Any:
        """Reduce a function or class that cannot be sent by its name."""
        if isinstance(value, type):
            if derived := by_value.reduce_derived_ctype(value):
                return derived
            is_ours = by_value.is_written_in_python(value)
        else:
            is_ours = type(value) is not types.FunctionType or bool(by_value.home_of(value))
            if not is_ours:  # cloudpickle would fail on an annotation that names nothing.
                value.__annotations__ = by_value.annotations_of(value)
        return self.send_by_value(value) if is_ours else self._cloud().reducer_override(value)

    def send_by_value(self, value: Any) -> Any:
        return _reducers[DEFINITIONS](value)

    def parts(self) -> Parts:
        """Return what has been dumped, as a message's parts."""
        stream = b"".join(self.output.stream)
        first = stream if len(stream) < _OUT_OF_BAND else pickle.PickleBuffer(stream)
        return [first, *self.output.buffers]

    def _cloud(self) -> Any:
        if self.cloud is None:
            import cloudpickle

            self.cloud = cloudpickle.Pickler(io.BytesIO(), protocol=5)
        return self.cloud


def _is_found_by_name(method: types.MethodType) -> bool:
    name = getattr(method.__func__, "__name__", "")
    return getattr(getattr(method.__self__, name, None), "__func__", None) is method.__func__


_reducers: dict[str, Callable[[Any], Any]] = dict(by_value.REDUCERS)


def reduce_with(class_name: str, reducer: Callable[[Any], Any]) -> None:
    """Pickle a class and its subclasses with `reducer`. The class is named, not imported."""
    _reducers[class_name] = reducer
    _special_reducer.cache_clear()


@functools.lru_cache(256)
def _special_reducer(kind: type) -> Callable[[Any], Any] | None:
    return next(filter(None, map(_reducers.get, class_names(kind))), None)


@functools.lru_cache(256)
def class_names(kind: Any) -> tuple[str, ...]:
    """The full names of a class and its bases."""
    return tuple(f"{base.__module__}.{base.__name__}" for base in kind.__mro__)


# Making a pickler costs more than pickling a small task.
_spare: list[Pickler] = []


def pack(value: object) -> Parts:
    """Pickle `value` into parts. Its large buffers are views, and are not copied until sent.

    Parts can themselves be packed, still without a copy.
    """
    try:
        pickler = _spare.pop()
    except IndexError:
        pickler = Pickler()
    pickler.dump(value)
    output = pickler.output
    if len(output.stream) > 1 or len(output.stream[0]) > _REUSE_UP_TO or output.buffers:
        return pickler.parts()
    stream = output.stream.pop()
    pickler.clear_memo()
    pickler.cloud = None
    _spare.append(pickler)
    return [stream]


def unpack(parts: Parts) -> Any:
    if len(parts) == 1:
        return pickle.loads(parts[0])
    return pickle.loads(parts[0], buffers=parts[1:])


class CallOnLoad:
    """Unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> by_value.Reduced:
        return self._reduced


PackedError = tuple[Parts | None, str, str]  # the exception, its summary, its traceback

_FRAME_WITHOUT_SOURCE = r'(?m)^  File "(.+)", line (\d+), in .+\n(?!    )'


def summarise(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def pack_error(error: BaseException) -> PackedError:
    """Pack an exception with its summary and traceback, which survive if it cannot be pickled.

    This never raises.
    """
    parts = None
    for is_plain in (True, False):
        with contextlib.suppress(Exception):
            # Pickle calls the class with `args`, which many exceptions' `__init__` cannot take.
            copy = unpack(pack(form := error if is_plain else _without_init(error)))
            if type(copy) is type(error) and (not is_plain or str(copy) == str(error)):
                parts = pack(form)
                break
    return parts, summarise(error), "".join(traceback.format_exception(error))


def unpack_error(packed: PackedError, where: str) -> BaseException:
    """Unpack an exception, with its traceback from the process `where` chained as its cause."""
    from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

    parts, summary, trace = packed
    error: BaseException
    try:
        error = unpack(parts) if parts else RovingError(f"{summary} (which cannot be pickled)")
    except Exception as failure:
        error = RovingError(f"{summary} (which cannot be unpickled here: {summarise(failure)})")
    trace = re.sub(_FRAME_WITHOUT_SOURCE, _with_source, trace)
    error.__cause__ = RemoteTraceback(f'in {where}\n"""\n{trace}"""')
    return error


def _with_source(frame: re.Match[str]) -> str:
    """Add a frame's line of source, if it is in a notebook's cell, which only this process has."""
    line = linecache.getline(frame[1], int(frame[2])).strip() if frame[1] in linecache.cache else ""
    return f"{frame[0]}    {line}\n" if line else frame[0]


def _without_init(error: BaseException) -> CallOnLoad:
    """Stand for an exception that is made without `__init__`, from what can be pickled of it."""
    state = {name: _or_repr(value) for name, value in vars(error).items()}
    return CallOnLoad(_rebuild, type(error), tuple(map(_or_repr, error.args)), state)


def _or_repr(value: object) -> object:
    try:
        unpack(pack(value))
    except Exception:
        return repr(value)
    return value


def _rebuild(
    kind: type[BaseException], args: tuple[object, ...], state: dict[str, object]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


class Handle:
    """An object whose pickle refers to it and does not copy it, such as a lock or a pipe's end.

    Pickling one promises to serve whoever receives it, so it must not be pickled just to test it.
    """

    __slots__ = ()
