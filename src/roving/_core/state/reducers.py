"""Reducers for the values in a message that plain pickle would get wrong.

Some objects of other libraries are handles on things of one host: descriptors, semaphores and
shared memory. Pickle would silently copy their contents, or a descriptor's number. Here they travel
as `multiprocessing` would send them, and raise an error that names them on another host.

A function or class that is sent by value takes along the globals that it uses.
"""

import functools
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from roving import _stdlib
from roving._core.routing import here
from roving._core.state.resources import HOST_BOUND, LentDescriptor
from roving._core.wire import pickling
from roving._errors import RovingError


def _reducer(is_tied: Callable[[Any], bool] | None, advice: str) -> Callable[[Any], Any]:
    def reduce(value: Any) -> Any:
        if is_tied and not is_tied(value):
            return NotImplemented
        name = f"{type(value).__module__}.{type(value).__name__}"
        problem = f"A {name} belongs to one host, and cannot be used on another. {advice}"
        with _stdlib.spawning(LentDescriptor):
            return _arrive, (here.address, problem, bytes(ForkingPickler.dumps(value)))

    return reduce


def _arrive(origin: str, problem: str, data: bytes) -> Any:
    if not here.shares_host_with(origin):
        raise RovingError(problem)
    return pickle.loads(data)


def _reduce_array(array: Any) -> Any:
    """Copy a read-only array, which protocol 5 would keep read-only in the task that gets it."""
    return NotImplemented if array.flags.writeable else array.copy(order="K").__reduce_ex__(5)


@functools.cache
def register() -> None:
    """Install the reducers. Every module that sends users' values calls this as it is imported."""
    for name, (is_tied, advice) in HOST_BOUND.items():
        pickling.reduce_with(name, _reducer(is_tied, advice))
    pickling.reduce_with("numpy.ndarray", _reduce_array)
    pickling.reduce_with(pickling.DEFINITIONS, _with_globals)


def _with_globals(definition: Any) -> Any:
    from roving._core.state import capture  # Most workers never send a function.

    return capture.reduce_definition(definition)
