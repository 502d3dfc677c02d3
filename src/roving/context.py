"""The context, whose methods are the package's functions; and the start method `roving`.

`import roving` imports this, so everything that it hands out is imported on first use.
"""

# Roving's classes stand where the standard context has methods that return its own.
# mypy: disable-error-code="assignment, override"

from __future__ import annotations

import importlib
import sys
from multiprocessing.context import (
    AuthenticationError,
    BaseContext,
    BufferTooShort,
    ProcessError,
    TimeoutError,
)
from typing import TYPE_CHECKING, Any

from roving import _stdlib
from roving._core import start_method
from roving._core.start_method import get_all_start_methods as get_all_start_methods
from roving._core.start_method import get_start_method as get_start_method
from roving._core.start_method import set_start_method as set_start_method

if TYPE_CHECKING:
    from roving import _cpus, connection, managers, pool, queues, sharedctypes, synchronize
    from roving.process import Process


__all__ = [
    "AuthenticationError",
    "BaseContext",
    "BufferTooShort",
    "Process",
    "ProcessError",
    "TimeoutError",
]


class _FromPackage:
    """A context's attribute that is the package's of the same name, imported on first use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(sys.modules["roving"], self._name)


class RovingContext(start_method.StartMethodContext):
    """The package's classes and functions as attributes of one object, which `get_context` returns.

    Pass it to a library that takes a `multiprocessing` context, and that library's processes run
    on Roving. The processes and pools of this context have the default start method.
    """

    if TYPE_CHECKING:
        cpu_count = staticmethod(_cpus.cpu_count)
        Process = Process
        Pipe = staticmethod(connection.Pipe)
        Pool = pool.Pool
        Manager = staticmethod(managers.Manager)
        Queue = queues.Queue
        JoinableQueue = queues.JoinableQueue
        SimpleQueue = queues.SimpleQueue
        Lock = synchronize.Lock
        RLock = synchronize.RLock
        Condition = synchronize.Condition
        Semaphore = synchronize.Semaphore
        BoundedSemaphore = synchronize.BoundedSemaphore
        Event = synchronize.Event
        Barrier = synchronize.Barrier
        Value = staticmethod(sharedctypes.Value)
        Array = staticmethod(sharedctypes.Array)
        RawValue = staticmethod(sharedctypes.RawValue)
        RawArray = staticmethod(sharedctypes.RawArray)
    else:
        cpu_count = _FromPackage()
        Process = _FromPackage()
        Pipe = _FromPackage()
        Pool = _FromPackage()
        Manager = _FromPackage()
        Queue = _FromPackage()
        JoinableQueue = _FromPackage()
        SimpleQueue = _FromPackage()
        Lock = _FromPackage()
        RLock = _FromPackage()
        Condition = _FromPackage()
        Semaphore = _FromPackage()
        BoundedSemaphore = _FromPackage()
        Event = _FromPackage()
        Barrier = _FromPackage()
        Value = _FromPackage()
        Array = _FromPackage()
        RawValue = _FromPackage()
        RawArray = _FromPackage()

    def get_context(self, method: str | None = None) -> RovingContext:
        start_method.check_method(method)
        return self if method is None else _contexts[method]

    def set_forkserver_preload(self, module_names: list[str]) -> None:
        """Only a hint in the standard library too. There is no fork server to take it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self._name,)


class _NamedContext(RovingContext):
    """A context whose processes and pools have one start method, whatever the default is."""

    _process_class: str

    @property
    def Process(self) -> Any:
        return getattr(importlib.import_module("roving.process"), self._process_class)

    def Pool(self, *args: Any, **options: Any) -> Any:
        return _context.Pool(*args, **options, context=self)  # type: ignore[misc]

    def Manager(self) -> Any:
        manager = importlib.import_module("roving.managers").SyncManager(ctx=self)
        manager.start()
        return manager


class ForkContext(_NamedContext):
    """Its workers inherit the program's state."""

    _name, _process_class = "fork", "ForkProcess"


class SpawnContext(_NamedContext):
    """Its workers run the script again, and inherit only their arguments."""

    _name, _process_class = "spawn", "SpawnProcess"


class ForkServerContext(_NamedContext):
    """The same as `SpawnContext`."""

    _name, _process_class = "forkserver", "ForkServerProcess"


DefaultContext = RovingContext


def _named(method: str) -> RovingContext:
    return _contexts[method]


_context = RovingContext()
_contexts = {
    each._name: each for each in (_context, SpawnContext(), ForkContext(), ForkServerContext())
}
_stdlib.register_start_method(_context)

get_context = _context.get_context
set_forkserver_preload = _context.set_forkserver_preload


def __getattr__(name: str) -> Any:
    if name in ("Process", "SpawnProcess", "ForkProcess", "ForkServerProcess"):
        return getattr(importlib.import_module("roving.process"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
