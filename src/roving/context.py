"""The context, whose methods are the package's functions; and the start method `roving`.

`import roving` imports this, so everything that it hands out is imported on first use.
"""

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
from roving._errors import UsageError, unknown

if TYPE_CHECKING:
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
    """A context's attribute, which is the package's of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(sys.modules["roving"], self._name)


class RovingContext(BaseContext):
    """What `get_context` gives. Its processes and pools have the default start method."""

    _name = "roving"

    cpu_count: Any = _FromPackage()
    Process: Any = _FromPackage()
    Pipe: Any = _FromPackage()
    Pool: Any = _FromPackage()
    Manager: Any = _FromPackage()
    Queue: Any = _FromPackage()
    JoinableQueue: Any = _FromPackage()
    SimpleQueue: Any = _FromPackage()
    Lock: Any = _FromPackage()
    RLock: Any = _FromPackage()
    Condition: Any = _FromPackage()
    Semaphore: Any = _FromPackage()
    BoundedSemaphore: Any = _FromPackage()
    Event: Any = _FromPackage()
    Barrier: Any = _FromPackage()
    Value: Any = _FromPackage()
    Array: Any = _FromPackage()
    RawValue: Any = _FromPackage()
    RawArray: Any = _FromPackage()

    def get_context(self, method: str | None = None) -> Any:
        _check_method(method)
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
        return _context.Pool(*args, **options, context=self)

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


def _check_method(method: str | None) -> None:
    if method is not None and method not in _contexts:
        raise unknown("start method", str(method), _contexts)


def check_context(ctx: object) -> str | None:
    """For the classes whose standard twins take a context. Returns the start method it names."""
    if not (ctx is None or isinstance(ctx, RovingContext) or ctx is sys.modules["roving"]):
        raise UsageError(f"Roving's objects take Roving's context, not {ctx!r}. Leave it out.")
    return ctx._name if isinstance(ctx, _NamedContext) else None


def inherits(method: str | None) -> bool:
    """Whether workers with this start method, or the default one, inherit the program's state."""
    return (method or _chosen_method) not in ("spawn", "forkserver")


_context = RovingContext()
_contexts = {
    each._name: each for each in (_context, SpawnContext(), ForkContext(), ForkServerContext())
}
_stdlib.register_start_method(_context)
_chosen_method: str | None = None

get_context = _context.get_context
set_forkserver_preload = _context.set_forkserver_preload


def get_all_start_methods() -> list[str]:
    return list(_contexts)


def get_start_method(allow_none: bool = False) -> str | None:
    """The name that was last set. "roving", the default, means the same as "fork"."""
    return _chosen_method or (None if allow_none else _context._name)


def set_start_method(method: str | None, force: bool = False) -> None:
    """Choose whether workers inherit the program's state ("fork"), or run its script ("spawn")."""
    global _chosen_method
    _check_method(method)
    if _chosen_method and not force:
        raise RuntimeError("context has already been set")
    _chosen_method = method


def __getattr__(name: str) -> Any:
    if name in ("Process", "SpawnProcess", "ForkProcess", "ForkServerProcess"):
        return getattr(importlib.import_module("roving.process"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
