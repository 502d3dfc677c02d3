"""A backend for joblib, and so for scikit-learn. Importing this module registers it.

Further keywords of `joblib.parallel_config`, such as `gpu`, go to the pool.

Example:
    import roving.joblib

    with joblib.parallel_config(backend="roving", n_jobs=32):
        search.fit(x, y)
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from roving._core.state.capture import WithCurrentGlobals
from roving._errors import RovingError, UsageError
from roving.pool import AsyncResult, Pool

try:
    from joblib import register_parallel_backend
    from joblib.parallel import AutoBatchingMixin, ParallelBackendBase
except ImportError as error:
    raise RovingError("roving.joblib needs joblib: `pip install joblib`.") from error

__all__: list[str] = []


class _JoblibBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's tasks on a `Pool`, to which the keywords of `parallel_config` are passed."""

    supports_retrieve_callback = True
    supports_timeout = True
    default_n_jobs = -1

    def __init__(self, nesting_level: int | None = None, **pool_options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._pool_options = pool_options
        self._pool: Pool | None = None
        self._is_reused = False

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise UsageError("n_jobs=0 has no meaning. Use -1 for all of the CPUs.")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        if n_jobs > 0:
            return n_jobs
        needs = map(self._pool_options.get, ("cpu", "gpu", "memory"))
        return max(1, Pool._default_size(*needs) + 1 + n_jobs)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **hints: Any) -> int:
        """Set the pool's size. `hints` are about memory maps, for joblib's own pools."""
        self.parallel, self._size = parallel, self.effective_n_jobs(n_jobs)
        return self._size

    def start_call(self) -> None:
        self._is_reused = self._pool is not None

    def submit(self, func: Callable[[], Any], callback: Any = None) -> AsyncResult[Any]:
        self._pool = self._pool or Pool(self._size, **self._pool_options)
        # As with joblib's own backend, each call of a `Parallel` sees the globals of that call.
        return self._pool.apply_async(
            operator.call,
            (WithCurrentGlobals(func) if self._is_reused else func,),
            callback=lambda value: callback((True, value)),
            error_callback=lambda error: callback((False, error)),
        )

    def retrieve_result_callback(self, out: tuple[bool, Any]) -> Any:
        succeeded, value = out
        if not succeeded:
            raise value
        return value

    def terminate(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.terminate()
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Terminate the pool. The next task starts a new one, so the backend is always ready."""
        self.terminate()


register_parallel_backend("roving", _JoblibBackend)
