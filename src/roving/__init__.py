"""Roving: `multiprocessing` whose processes can run anywhere."""

from multiprocessing import (
    AuthenticationError,
    BufferTooShort,
    ProcessError,
    TimeoutError,
    active_children,
    allow_connection_pickling,
    current_process,
    freeze_support,
    get_logger,
    log_to_stderr,
    parent_process,
    reducer,
    set_executable,
)
from typing import TYPE_CHECKING

from roving import _lazy
from roving._errors import RovingError, WorkerLost
from roving.context import (
    get_all_start_methods,
    get_context,
    get_start_method,
    set_forkserver_preload,
    set_start_method,
)

if TYPE_CHECKING:
    from roving._config.resources import meta
    from roving._core.reporting import log, run_dir, should_stop
    from roving._cpus import cpu_count
    from roving._init import config, init, reset
    from roving._runs.run import Run
    from roving._submit import submit
    from roving.connection import Pipe
    from roving.futures import Executor
    from roving.managers import Manager
    from roving.pool import Pool
    from roving.process import Process
    from roving.queues import JoinableQueue, Queue, SimpleQueue
    from roving.ring import Ring
    from roving.sharedctypes import Array, RawArray, RawValue, Value
    from roving.synchronize import (
        Barrier,
        BoundedSemaphore,
        Condition,
        Event,
        Lock,
        RLock,
        Semaphore,
    )

__version__ = "0.1.0"
__all__ = [
    "Array", "AuthenticationError", "Barrier", "BoundedSemaphore", "BufferTooShort", "Condition",
    "Event", "Executor", "JoinableQueue", "Lock", "Manager", "Pipe", "Pool", "Process",
    "ProcessError", "Queue", "RLock", "RawArray", "RawValue", "Ring", "RovingError", "Run",
    "Semaphore", "SimpleQueue", "TimeoutError", "Value", "WorkerLost", "active_children",
    "allow_connection_pickling", "config", "cpu_count", "current_process", "freeze_support",
    "get_all_start_methods", "get_context", "get_logger", "get_start_method", "init", "log",
    "log_to_stderr", "meta", "parent_process", "reducer", "reset", "run_dir", "set_executable",
    "set_forkserver_preload", "set_start_method", "should_stop", "submit",
]  # fmt: skip

# The standard library's submodules: those that have a twin here, and those used as they are.
_MIRRORED = (
    "connection", "context", "dummy", "managers", "pool", "process", "queues", "shared_memory",
    "sharedctypes", "synchronize",
)  # fmt: skip
_BORROWED = ("reduction", "resource_tracker", "spawn", "util")

__getattr__, __dir__ = _lazy.attributes(
    __name__,
    {
        "roving._cpus": "cpu_count",
        "roving._core.reporting": "log run_dir should_stop",
        "roving._init": "config init reset",
        "roving._config.resources": "meta",
        "roving._runs.run": "Run",
        "roving._submit": "submit",
        "roving.connection": "Pipe",
        "roving.futures": "Executor",
        "roving.managers": "Manager",
        "roving.pool": "Pool",
        "roving.process": "Process",
        "roving.queues": "JoinableQueue Queue SimpleQueue",
        "roving.ring": "Ring",
        "roving.sharedctypes": "Array RawArray RawValue Value",
        "roving.synchronize": "Barrier BoundedSemaphore Condition Event Lock RLock Semaphore",
    },
    {
        name: f"roving.{name}"
        for name in (*_MIRRORED, "backend", "experimental", "futures", "ring", "rl")
    }
    | {name: f"multiprocessing.{name}" for name in _BORROWED},
)
