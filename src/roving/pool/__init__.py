"""A pool of workers, with the standard library's interface."""

# A task passes through these modules in turn:
#
# - `_pool` checks a call, and cuts it into the chunks that `_tasks` defines.
# - `_scheduler` has the pool's thread. Its `_dispatcher` takes chunks from `_backlog`, or from
#   `_speculation` for `map_batches`, and sends them in batches to the `_workers`, whose
#   number `_scaling` may change.
# - `_worker_main` runs each batch. A worker imports only this and `_share`.
# - `_results` delivers the replies to the result objects, and `_imap` to the iterators.
# - `_rescue` decides what becomes of a dead worker's tasks.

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

if not TYPE_CHECKING:  # Workers import this package, and need none of these.
    __getattr__, __dir__ = _lazy.attributes(
        __name__,
        {
            "multiprocessing.pool": "MaybeEncodingError RemoteTraceback ThreadPool",
            "roving.pool._imap": "IMapIterator IMapUnorderedIterator",
            "roving.pool._pool": "Pool",
            "roving.pool._results": "ApplyResult AsyncResult BatchResult MapResult TaskTimeout",
        },
    )
