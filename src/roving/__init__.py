"""Roving: `multiprocessing` whose processes can run anywhere.

`import roving as mp` gives the whole API of `multiprocessing`, and `init` or `roving.toml` chooses
where its processes run. `submit` starts a whole program as a run, and `roving.rl` trains policies.

Most names are imported on first use, so that importing this package is quick and starts nothing.
"""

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
from roving._errors import RovingError, UsageError, WorkerLost
from roving._version import __version__ as __version__
from roving.context import (
    get_all_start_methods,
    get_context,
    get_start_method,
    set_forkserver_preload,
    set_start_method,
)

if TYPE_CHECKING:
    from multiprocessing import reduction as reduction
    from multiprocessing import resource_tracker as resource_tracker
    from multiprocessing import spawn as spawn
    from multiprocessing import util as util

    from roving import backend as backend
    from roving import backends as backends
    from roving import connection as connection
    from roving import context as context
    from roving import dummy as dummy
    from roving import experimental as experimental
    from roving import futures as futures
    from roving import managers as managers
    from roving import pool as pool
    from roving import process as process
    from roving import queues as queues
    from roving import ring as ring
    from roving import rl as rl
    from roving import runs as runs
    from roving import settings as settings
    from roving import shared_memory as shared_memory
    from roving import sharedctypes as sharedctypes
    from roving import synchronize as synchronize
    from roving._config.resources import meta
    from roving._core.reporting import log, run_dir, should_stop
    from roving._cpus import cpu_count
    from roving._init import config, init, reset
    from roving._runs.run import Run
    from roving._runs.status import RunStatus
    from roving._submit import submit, submit_all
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

__all__ = [
    "Array", "AuthenticationError", "Barrier", "BoundedSemaphore", "BufferTooShort", "Condition",
    "Event", "Executor", "JoinableQueue", "Lock", "Manager", "Pipe", "Pool", "Process",
    "ProcessError", "Queue", "RLock", "RawArray", "RawValue", "Ring", "RovingError", "Run",
    "RunStatus", "Semaphore", "SimpleQueue", "TimeoutError", "UsageError", "Value", "WorkerLost",
    "active_children",
    "allow_connection_pickling", "config", "cpu_count", "current_process", "freeze_support",
    "get_all_start_methods", "get_context", "get_logger", "get_start_method", "init", "log",
    "log_to_stderr", "meta", "parent_process", "reducer", "reset", "run_dir", "set_executable",
    "set_forkserver_preload", "set_start_method", "should_stop", "submit", "submit_all",
]  # fmt: skip

# The standard library's submodules: those that have a twin here, and those used as they are.
_MIRRORED = (
    "connection", "context", "dummy", "managers", "pool", "process", "queues", "shared_memory",
    "sharedctypes", "synchronize",
)  # fmt: skip
_BORROWED = ("reduction", "resource_tracker", "spawn", "util")
_OWN = ("backend", "backends", "experimental", "futures", "ring", "rl", "runs", "settings")

_getattr, __dir__ = _lazy.attributes(
    __name__,
    {
        "roving._cpus": "cpu_count",
        "roving._core.reporting": "log run_dir should_stop",
        "roving._init": "config init reset",
        "roving._config.resources": "meta",
        "roving._runs.run": "Run",
        "roving._runs.status": "RunStatus",
        "roving._submit": "submit submit_all",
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
    {name: f"roving.{name}" for name in (*_MIRRORED, *_OWN)}
    | {name: f"multiprocessing.{name}" for name in _BORROWED},
)
if not TYPE_CHECKING:  # A type checker would take any misspelt name for one that this supplies.
    __getattr__ = _getattr
