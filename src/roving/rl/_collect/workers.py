"""A pool for a training loop: it can be stopped while it waits, and it closes politely."""

import logging
import os
import pickle
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self, TypeVar

from threadpoolctl import threadpool_limits

import roving
from roving import UsageError
from roving.pool import Pool
from roving.rl._settings import Count
from roving.settings import SettingError, parse

T = TypeVar("T")

notices = logging.getLogger("roving.rl")

POLL_SECONDS = 0.05
_CLOSING_SECONDS = 10
# A full cluster may never start the last workers.
_STRAGGLER_SECONDS = 120


def jax_variables(*, has_gpus: bool) -> dict[str, str]:
    """The variables by which a worker leaves the learner's GPU alone if it uses JAX.

    Setting them in the worker is too late: importing a simulator may already make an array.
    """
    usual = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if not has_gpus:
        usual["JAX_PLATFORMS"] = "cpu"
    return {name: os.environ.get(name, value) for name, value in usual.items()}


class _Pool(Pool):
    def _first_variables(self) -> dict[str, str]:
        return jax_variables(has_gpus=bool(self._worker_group.resources.gpu))

    def count_up(self) -> tuple[int, bool]:
        """How many workers are ready, and whether more are expected. Starts them if need be."""
        if not self._started:
            self._start_workers()
        workers = self._scheduler.worker_set
        has_given_up = self._scheduler.error or workers.shortfall
        return workers.connected, workers.connected < workers.bounds.clamp(0) and not has_given_up


class Workers:
    """A pool whose workers first run `prepare`, and whose waits call `check_stop`, which may raise.

    In error messages, `subject` names the user's code that the workers run, and `sent` names what
    is pickled to them.
    """

    def __init__(
        self,
        count: int,
        prepare: Callable[[], None],
        check_stop: Callable[[], None],
        *,
        subject: str,
        sent: str,
        min_workers: int | None = None,
    ) -> None:
        self.reissued = 0
        """How many items were given to a second worker because the first was late."""
        self.check_stop = check_stop
        self.subject, self._sent = subject, sent
        with self._sending():
            self._pool = _Pool(count, _start, (prepare,), min_workers=min_workers)

    @property
    def count(self) -> int:
        """The number of workers at full size. `roving scale` and machines that join change it."""
        return self._pool._processes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                # Let workers close their environments, which may own a simulator or a licence.
                self._pool.close()
                leaving = threading.Thread(target=self._pool.join, daemon=True)
                leaving.start()
                leaving.join(_CLOSING_SECONDS)
        finally:
            self._pool.terminate()

    def wait_until_up(self) -> None:
        """Wait for all the workers, but not for long once the first has come."""
        first_came = time.monotonic()
        while True:
            self.check_stop()
            with self._sending():
                ready, expects_more = self._pool.count_up()
            if not expects_more:
                return
            if not ready:
                first_came = time.monotonic()
            elif time.monotonic() - first_came > _STRAGGLER_SECONDS:
                notices.warning(
                    f"Only {ready} of {self.count} workers have started, and the run goes on with "
                    "them. Its batched simulators will move to the others, so it will not repeat."
                )
                return
            time.sleep(POLL_SECONDS)

    def share(self, value: T) -> T:
        with self._sending():
            return self._pool.share(value)

    def map(
        self, function: Callable[[list[Any]], list[T]], items: Sequence[Any], **batching: Any
    ) -> list[T]:
        with self._sending():  # A remote pool starts its workers at its first task.
            pending = self._pool.map_batches_async(function, items, **batching)
        while not pending.ready():
            self.check_stop()
            pending.wait(POLL_SECONDS)
        self.reissued += pending.reissued
        try:
            return pending.get()
        except roving.WorkerLost as error:
            raise self.explained(error) from error

    def submit(self, function: Callable[..., object], *args: object, **options: Any) -> None:
        with self._sending():
            self._pool.apply_async(function, args, **options)

    def explained(self, error: roving.WorkerLost) -> roving.WorkerLost:
        """A copy of `error` that names the user's code as the cause."""
        return roving.WorkerLost(f"{self.subject} keeps killing its worker. {error}")

    def _sending(self) -> AbstractContextManager[None]:
        advice = "Create such objects inside the function, so that each worker has its own."
        return sending(self._sent, advice)


@contextmanager
def sending(what: str, advice: str) -> Iterator[None]:
    """Turn a failure to pickle into an error that names `what` it was."""
    try:
        yield
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"{what} cannot be sent to workers: {error}. {advice}") from error


def split_range(asked: object) -> tuple[int | None, object]:
    """The least and the most workers of "MIN:MAX". Anything else has no least, and is the most."""
    if not isinstance(asked, str) or ":" not in asked:
        return None, asked
    ends = re.fullmatch(r"(\d+):(\d+)", asked.strip())
    if not ends or int(ends[2]) < max(int(ends[1]), 1):
        raise SettingError(
            "workers",
            "workers must be a number, or a range from the least to the most such as 0:64, "
            f"not {asked!r}.",
        )
    return int(ends[1]), int(ends[2])


def default_count() -> int:
    """The number of workers that a pool has if it is given no size."""
    return roving.Pool._default_size()


def worker_count(asked: object, tasks: int, unit: str, setting: str) -> int:
    """The number of workers to start, with a warning if there are more than `tasks`."""
    given: int | None = parse("workers", asked, Count | None)
    if given and given > tasks:
        notices.warning(
            f"An iteration has {tasks} {unit}, so {given - tasks} of {given} workers will "
            f"be idle. Raise {setting} to use them."
        )
    return given or min(default_count(), tasks)


def _start(prepare: Callable[[], None]) -> None:
    # A worker's share of the CPUs depends on how many there are, and sums depend on threads.
    threadpool_limits(1)
    prepare()
