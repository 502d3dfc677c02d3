"""Roving: `multiprocessing` whose processes can run anywhere."""

from typing import TYPE_CHECKING

from roving import _lazy
from roving._errors import RovingError, WorkerLost

if TYPE_CHECKING:
    from multiprocessing import TimeoutError

    from roving._cpus import cpu_count
    from roving._init import init
    from roving._resources import meta
    from roving.connection import Pipe
    from roving.pool import Pool
    from roving.process import Process, active_children, current_process, parent_process

__version__ = "0.1.0"
__all__ = [
    "Pipe",
    "Pool",
    "Process",
    "RovingError",
    "TimeoutError",
    "WorkerLost",
    "active_children",
    "cpu_count",
    "current_process",
    "init",
    "meta",
    "parent_process",
]

__getattr__, __dir__ = _lazy.attributes(
    __name__,
    {
        "multiprocessing": "TimeoutError active_children current_process parent_process",
        "roving._cpus": "cpu_count",
        "roving._init": "init",
        "roving._resources": "meta",
        "roving.connection": "Pipe",
        "roving.pool": "Pool",
        "roving.process": "Process",
    },
    submodules=("connection", "pool", "process", "rl"),
)
