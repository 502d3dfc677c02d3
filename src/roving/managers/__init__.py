"""Managers: a worker that holds Python objects, and proxies that call them from any host."""

import multiprocessing.managers as _standard
from multiprocessing.managers import BaseProxy, RemoteError, SharedMemoryManager, Token
from typing import Any

from roving.managers._async import AsyncManager
from roving.managers._managers import BaseManager, Manager, SyncManager

__all__ = [
    "AsyncManager",
    "BaseManager",
    "BaseProxy",
    "Manager",
    "RemoteError",
    "SharedMemoryManager",
    "SyncManager",
    "Token",
]


def __getattr__(name: str) -> Any:
    """The proxy classes, such as `DictProxy` and `NamespaceProxy`, are the standard library's."""
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_standard, name)
