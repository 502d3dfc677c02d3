"""Contexts, which offer the package's classes and functions with a chosen start method.

Importing this registers the start method `roving` with the standard library. `import roving`
imports it, so everything that it hands out is imported on first use.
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

    def __init__(self, name: str) -> None:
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

    def get_context(self, method: str | None = None) -> RovingContext:
        """Return a context, which has the package's classes and functions as its attributes.

        Args:
            method: The start method of its processes and pools: "fork", "spawn" or "forkserver".
                With None or "roving", they follow `set_start_method`.

        Raises:
            UsageError: There is no such method.

        Example:
            >>> with roving.get_context("spawn").Pool(1) as pool:
            ...     pool.apply(abs, (-1,))
            1
        """
        start_method.check_method(method)
        return self if method is None else _contexts[method]

    def set_forkserver_preload(self, module_names: list[str]) -> None:
        """Accept a hint of which modules to preload. Roving has no fork server to act on it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self._name,)


for _attribute in (
    "Array", "Barrier", "BoundedSemaphore", "Condition", "Event", "JoinableQueue", "Lock",
    "Manager", "Pipe", "Pool", "Process", "Queue", "RLock", "RawArray", "RawValue", "Semaphore",
    "SimpleQueue", "Value", "cpu_count",
):  # fmt: skip
    setattr(RovingContext, _attribute, _FromPackage(_attribute))


class _NamedContext(RovingContext):
    """A context whose processes and pools have one start method, whatever the default is."""

    _process_class: str

    @property
    def Process(self) -> Any:
        """The `Process` class that has this context's start method."""
        return getattr(importlib.import_module("roving.process"), self._process_class)

    def Pool(self, *args: Any, **options: Any) -> Any:
        """Return a `Pool`, with the same arguments, whose workers have this start method."""
        return _context.Pool(*args, **options, context=self)  # type: ignore[misc]

    def Manager(self) -> Any:
        """Return a started `SyncManager` whose server has this start method."""
        manager = importlib.import_module("roving.managers").SyncManager(ctx=self)
        manager.start()
        return manager


class ForkContext(_NamedContext):
    """The context whose workers inherit the program's state."""

    _name, _process_class = "fork", "ForkProcess"


class SpawnContext(_NamedContext):
    """The context whose workers run the script again, and inherit only their arguments."""

    _name, _process_class = "spawn", "SpawnProcess"


class ForkServerContext(_NamedContext):
    """A context that behaves as `SpawnContext`, since Roving has no fork server."""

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
