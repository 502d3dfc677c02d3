"""A short mark of a value, which changes when the value does."""

import contextlib
import functools
import os
import types
import weakref
from pickle import PickleBuffer
from typing import Any

from roving._wire.handles import Handle

_marks: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def fingerprint(value: object) -> bytes:
    from hashlib import sha1

    if isinstance(value, types.FunctionType) and value.__closure__:
        return os.urandom(8)  # Its cells may have changed.
    if isinstance(value, types.FunctionType | types.ModuleType | type):
        return _identity(value)
    digest = sha1(usedforsecurity=False)
    sink = types.SimpleNamespace(write=lambda data: digest.update(PickleBuffer(data).raw()))
    with contextlib.suppress(Exception):  # The real pickler is about to say why.
        _pickler()(sink, protocol=5).dump(value)
    return digest.digest()


def _identity(value: object) -> bytes:
    """Not `id`, which the next object may have too."""
    return _marks.setdefault(value, os.urandom(8))


@functools.cache
def _pickler() -> Any:
    import cloudpickle

    class Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if issubclass(type(value), Handle):
                return bytes, (_identity(value),)
            return super().reducer_override(value)

    return Fingerprinter
