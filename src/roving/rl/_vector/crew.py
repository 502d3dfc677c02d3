"""The workers together: who has which environment, and one exchange with all of them."""

import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from roving._errors import UsageError
from roving.connection import wait
from roving.rl._vector.failure import Failure, named
from roving.rl._vector.slot import Env
from roving.rl._vector.table import Table
from roving.rl._vector.worker import Answer, State, Worker

Calls = Mapping[int, tuple[Any, ...]]
"""The arguments for each environment that is asked, by index."""

_BRIEF_SECONDS = 0.01
_CHECK_SECONDS = 0.1
_CLOSING_SECONDS = 10.0
# A timeout that suits a step is far too short for imports and a simulator's start.
_LEAST_SECONDS_TO_BUILD = 600.0


class Crew:
    def __init__(self, makers: Sequence[Callable[[], Env]], timeout: float | None) -> None:
        self._makers = makers
        self._timeout = timeout or math.inf
        self._workers: list[Worker] = []

    def start(self, size: int) -> None:
        bounds = (math.ceil(number * len(self._makers) / size) for number in range(size + 1))
        for number, (first, stop) in enumerate(pairwise(bounds)):
            self._workers.append(self._hire(number, range(first, stop)))

    def lost(self) -> list[int]:
        """The environments whose worker has ended, or can no longer be understood."""
        return [index for worker in self._workers if worker.is_lost for index in worker.indices]

    def replace_lost(self) -> None:
        for number, worker in enumerate(self._workers):
            if worker.is_lost:
                _let_go([worker])
                self._workers[number] = self._hire(number, worker.indices)

    def settle(self) -> None:
        """Drops the answers to an exchange that was cut short."""
        if owing := [worker for worker in self._workers if worker.state is State.OWING]:
            list(_answers(owing))

    def ask(self, operation: str, calls: Calls, *, hear_all: bool) -> Answer:
        """Runs a method of `Slot`. Unless `hear_all`, it returns at the first failure."""
        self.settle()
        seconds = self._timeout
        if operation in ("build", "rebuild"):
            seconds = max(seconds, _LEAST_SECONDS_TO_BUILD)
        asked = []
        for worker in self._workers:
            if own := {index: calls[index] for index in worker.indices if index in calls}:
                worker.send(operation, own, seconds)
                asked.append(worker)
        parts: list[Mapping[int, Any]] = []
        failures: list[Failure] = []
        for own_results, own_failures in _answers(asked):
            parts.append(own_results)
            failures += own_failures
            if failures and not hear_all:
                break
        results = Table.joined(parts) or {i: each for part in parts for i, each in part.items()}
        return results, failures

    def close(self) -> None:
        _let_go(self._workers)
        self._workers = []

    def _hire(self, number: int, indices: Sequence[int]) -> Worker:
        try:
            return Worker(number, {index: self._makers[index] for index in indices})
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"{named(indices)} cannot be sent to a worker: {error}. Create such objects inside "
                "the function, so that each environment has its own."
            ) from error


def _answers(workers: Sequence[Worker]) -> Iterator[Answer]:
    """One from each, as they come."""
    waiting = {worker.connection: worker for worker in workers if not worker.is_lost}
    yield from [({}, [worker.why_lost()]) for worker in workers if worker.is_lost]
    while waiting:
        # All are needed, and waiting for one is much cheaper than waiting for any.
        first = next(iter(waiting))
        ready = [first] if first.poll(_BRIEF_SECONDS) else wait(waiting, _CHECK_SECONDS)
        for connection in ready or list(waiting):
            worker = waiting[connection]
            if answer := worker.receive() if ready else worker.check():
                del waiting[connection]
                yield answer


def _let_go(workers: Sequence[Worker]) -> None:
    """Environments get time to close, since they may own a simulator or a licence."""
    deadline = time.monotonic() + _CLOSING_SECONDS
    try:
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.kill()
