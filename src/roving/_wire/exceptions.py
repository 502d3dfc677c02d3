"""Exceptions that cross between processes with their type and traceback, even awkward ones."""

import contextlib
import traceback
from typing import Any

from roving._errors import RovingError
from roving._wire.frames import Parts
from roving._wire.pickling import pack, unpack

PackedError = tuple[Parts | None, str, str]  # the exception, its summary, its traceback


def summarise(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def pack_error(error: BaseException) -> PackedError:
    """Never raises. What cannot be sent of `error` is left to its summary and traceback."""
    parts = None
    for form in (error, _Bare(error)):
        with contextlib.suppress(Exception):
            # Pickle calls the class with `args`, which many exceptions' `__init__` cannot take.
            copy = unpack(pack(form))
            if type(copy) is type(error) and (form is not error or str(copy) == str(error)):
                parts = pack(form)
                break
    return parts, summarise(error), "".join(traceback.format_exception(error))


def unpack_error(packed: PackedError, where: str) -> BaseException:
    from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

    parts, summary, trace = packed
    error: BaseException
    try:
        error = unpack(parts) if parts else RovingError(f"{summary} (which cannot be pickled)")
    except Exception as failure:
        error = RovingError(f"{summary} (which cannot be unpickled here: {summarise(failure)})")
    error.__cause__ = RemoteTraceback(f'in {where}\n"""\n{trace}"""')
    return error


class _Bare:
    """Stands for an exception rebuilt without `__init__`, from what of it can be pickled."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        state = {name: _or_repr(value) for name, value in vars(error).items()}
        return _rebuild, (type(error), tuple(map(_or_repr, error.args)), state)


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
