"""The context, whose methods are the package's functions; and the start method `roving`.

`import roving` imports this, so everything that it hands out is imported on first use.
"""

from __future__ import annotations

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

_METHODS = ("roving", "spawn", "fork", "forkserver")


class _FromPackage:
    """A context's attribute, which is the package's of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(sys.modules["roving"], self._name)


class RovingContext(BaseContext):
    """What `get_context` gives, whichever start method is asked for."""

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
        return self

    def set_forkserver_preload(self, module_names: list[str]) -> None:
        """Only a hint in the standard library too. There is no fork server to take it."""

    def __reduce__(self) -> str:
        return "_context"


def _check_method(method: str | None) -> None:
    if method is not None and method not in _METHODS:
        raise unknown("start method", str(method), _METHODS)


def check_context(ctx: object) -> None:
    """For the classes whose standard twins take a context."""
    if ctx is not None and ctx is not _context and ctx is not sys.modules["roving"]:
        raise UsageError(f"Roving's objects take Roving's context, not {ctx!r}. Leave it out.")


_context = RovingContext()
_stdlib.register_start_method(_context)
_chosen_method: str | None = None

get_context = _context.get_context
set_forkserver_preload = _context.set_forkserver_preload


def get_all_start_methods() -> list[str]:
    return list(_METHODS)


def get_start_method(allow_none: bool = False) -> str | None:
    """The name that was last set. Every one of them starts processes through Roving."""
    return _chosen_method or (None if allow_none else _context._name)


def set_start_method(method: str | None, force: bool = False) -> None:
    global _chosen_method
    _check_method(method)
    if _chosen_method and not force:
        raise RuntimeError("context has already been set")
    _chosen_method = method


def __getattr__(name: str) -> Any:
    """The standard library's kinds of process and context are all one here."""
    if name in ("Process", "SpawnProcess", "ForkProcess", "ForkServerProcess"):
        return _context.Process
    if name in ("DefaultContext", "SpawnContext", "ForkContext", "ForkServerContext"):
        return RovingContext
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
