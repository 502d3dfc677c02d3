"""Other libraries' handles on things of one host: descriptors, semaphores and shared memory.

Plain pickle would copy their contents, or a descriptor's number, and say nothing. Here they travel
as `multiprocessing` would send them, and refuse by name to arrive on another host.
"""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from roving._driver.node import here
from roving._errors import RovingError
from roving._wire import pickling

_SEND_THE_DATA = "Send the data itself, or use `pool.share` or roving.Array."

# The class, which of its instances are tied to their host, and what to use instead.
_KINDS: dict[str, tuple[Callable[[Any], bool] | None, str]] = {
    "multiprocessing.connection._ConnectionBase": (None, "Use roving.Pipe or roving.Queue."),
    "multiprocessing.synchronize.SemLock": (None, "Use roving.Lock and its kin."),
    "multiprocessing.shared_memory.SharedMemory": (None, _SEND_THE_DATA),
    "multiprocessing.shared_memory.ShareableList": (None, _SEND_THE_DATA),
    "multiprocessing.heap.Arena": (None, _SEND_THE_DATA),
    "socket.socket": (None, "Send its address, and connect from there."),
    "_ctypes._CData": (lambda value: hasattr(value, "_wrapper"), "Use roving.Value or Array."),
    "torch.Tensor": (
        lambda tensor: tensor.is_cpu and not tensor.is_sparse and tensor.is_shared(),
        "It is in shared memory: send `tensor.clone()` for a copy.",
    ),
}


def _reducer(is_tied: Callable[[Any], bool] | None, advice: str) -> Callable[[Any], Any]:
    def reduce(value: Any) -> Any:
        if is_tied and not is_tied(value):
            return NotImplemented
        name = f"{type(value).__module__}.{type(value).__name__}"
        problem = f"A {name} belongs to one host, and cannot be used on another. {advice}"
        return _arrive, (here.address, problem, bytes(ForkingPickler.dumps(value)))

    return reduce


def _arrive(origin: str, problem: str, data: bytes) -> Any:
    if not here.shares_host_with(origin):
        raise RovingError(problem)
    return pickle.loads(data)


def register() -> None:
    for name, (is_tied, advice) in _KINDS.items():
        pickling.reduce_with(name, _reducer(is_tied, advice))
