"""A pool of workers, with the standard library's interface.

`_pool` turns calls into `_tasks`. `_scheduler` takes those from the `_backlog`, from `_seats` or
from the `_referee` of races, and sends them to the `_crew`, each of which runs `_worker`. The
`_courier` takes the `_outcomes` back to `_results` and `_imap`.
"""

from typing import TYPE_CHECKING, Any

from roving import _lazy

if TYPE_CHECKING:
    from multiprocessing.pool import ThreadPool

    from roving.pool._imap import IMapIterator, IMapUnorderedIterator
    from roving.pool._pool import Pool
    from roving.pool._results import ApplyResult, AsyncResult, BatchResult, MapResult, TaskTimeout

    MaybeEncodingError: Any
    RemoteTraceback: Any

__all__ = [
    "ApplyResult",
    "AsyncResult",
    "BatchResult",
    "IMapIterator",
    "IMapUnorderedIterator",
    "MapResult",
    "MaybeEncodingError",
    "Pool",
    "RemoteTraceback",
    "TaskTimeout",
    "ThreadPool",
]

# Workers import this package, and need none of these.
__getattr__, __dir__ = _lazy.attributes(
    __name__,
    {
        "multiprocessing.pool": "MaybeEncodingError RemoteTraceback ThreadPool",
        "roving.pool._imap": "IMapIterator IMapUnorderedIterator",
        "roving.pool._pool": "Pool",
        "roving.pool._results": "ApplyResult AsyncResult BatchResult MapResult TaskTimeout",
    },
)
