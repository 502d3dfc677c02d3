"""Other libraries' objects that plain pickle would get wrong.

Some are handles on things of one host: descriptors, semaphores and shared memory. Pickle would copy
their contents, or a descriptor's number, and say nothing. Here they travel as `multiprocessing`
would send them, and refuse by name to arrive on another host.
"""

import contextlib
import functools
import os
import pickle
import socket
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from roving import _stdlib
from roving._core import in_flight, routing
from roving._core.routing import Endpoint, here
from roving._core.wire import pickling, sockets
from roving._core.wire.handles import Handle
from roving._errors import RovingError

_TRACKER = "resource tracker"
_SEND_THE_DATA = "Send the data itself, or use `pool.share` or roving.Array."

# The class, which of its instances are tied to their host, and what to use instead.
_KINDS: dict[str, tuple[Callable[[Any], bool] | None, str]] = {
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
    """What `multiprocessing` pickles in a descriptor's place."""

    def __init__(self, fd: int) -> None:
        copy = os.dup(fd)

        def on_end() -> None:
            here.withdraw(self._source)
            os.close(copy)

        self._source = here.serve(lambda stream, origin: _send_descriptor(stream, os.dup(copy)))
        self._loan = in_flight.InFlightReference(on_end).endpoint

    @property
    def is_here(self) -> bool:
        return here.shares_host_with(self._source.address)

    def detach(self) -> int:
        fd = _fetch_descriptor(self._source)
        self.decline()
        return fd

    def decline(self) -> None:
        """Tell the lender that it need not keep the descriptor."""
        in_flight.claim(self._loan)


def lend_resource_tracker() -> None:
    here.serve(
        lambda stream, _: _send_descriptor(stream, os.dup(_stdlib.resource_tracker_fd())), _TRACKER
    )


def borrow_resource_tracker(parent: str) -> None:
    _stdlib.borrow_resource_tracker(lambda: _fetch_descriptor(Endpoint(parent, _TRACKER)))


async def _send_descriptor(stream: socket.socket, fd: int) -> None:
    """Send `fd`, and close it."""
    with stream, contextlib.suppress(OSError):
        await routing.send_descriptors(stream, [fd])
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
        if name in _KINDS:
            return (is_tied := _KINDS[name][0]) is None or is_tied(value)
    return False


def is_remote_memory(value: Any) -> bool:
    """Whether this stands for a raw value or array that is on another host."""
    return issubclass(type(value), Handle)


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
    """An argument is the task's own to change, but protocol 5 would keep it read-only."""
    return NotImplemented if array.flags.writeable else array.copy(order="K").__reduce_ex__(5)


@functools.cache
def register() -> None:
    """Each module that sends a user's values calls this, since any may be imported alone."""
    for name, (is_tied, advice) in _KINDS.items():
        pickling.reduce_with(name, _reducer(is_tied, advice))
    pickling.reduce_with("numpy.ndarray", _reduce_array)
    pickling.reduce_with(pickling.DEFINITIONS, _with_globals)


def _with_globals(definition: Any) -> Any:
    from roving._core.state import capture  # Most workers send no function, and need not import it.

    return capture.reduce_definition(definition)
