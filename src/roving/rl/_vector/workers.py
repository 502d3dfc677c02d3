"""The driver's side of a `VectorEnv`'s workers: requests, replies, timeouts and deaths.

Each worker keeps its environments and has at most one request outstanding, which is why this is not
a pool. A worker's state is set before each transfer and again after it. So wherever Ctrl-C lands,
it is known whether a reply is still to come or a message may have been cut in two.
"""

import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import roving
from roving import RovingError, UsageError, WorkerLost
from roving.connection import wait
from roving.rl._vector import encoding
from roving.rl._vector.encoding import Env, StepTable
from roving.rl._vector.worker_main import NO_ENVIRONMENT, RaisedError, WorkerProcess, serve

# A cluster takes some seconds to say why a job went.
_SECONDS_TO_END = 10.0
_BRIEF_SECONDS = 0.01
_CHECK_SECONDS = 0.1
_CLOSING_SECONDS = 10.0
# A timeout that suits a step is far too short for imports and a simulator's start.
_LEAST_SECONDS_TO_BUILD = 600.0
_DOING = {
    "build": "while being built",
    "rebuild": "while being built again",
    "reset": "in a reset",
    "step": "in a step",
}


@dataclass(frozen=True)
class EnvFailure:
    """A failure of some environments, from which an error or a warning is made."""

    suspects: Sequence[int]
    """The environment that failed, or all those that it may have been."""
    affected: Sequence[int]
    """The environments whose episodes cannot go on."""
    message: str
    worker_ended: bool = False
    pickled: bytes | None = None

    def error(self, advice: str = "") -> RovingError:
        kind = WorkerLost if self.worker_ended else RovingError
        return kind(f"{self.message}\n{advice}".rstrip())

    def original_error(self) -> Exception:
        """Return the environment's own exception if possible, since callers test its type."""
        if self.pickled:
            with suppress(Exception):
                if isinstance(original := pickle.loads(self.pickled), Exception):
                    original.add_note(self.message)
                    return original
        return self.error()


def name_environments(indices: Sequence[int]) -> str:
    """Name environments at the start of a sentence. `indices` must be in order."""
    if len(indices) == 1:
        return f"Environment {indices[0]}"
    if len(indices) > 2 and indices[-1] - indices[0] == len(indices) - 1:
        return f"Environments {indices[0]} to {indices[-1]}"
    return f"Environments {', '.join(map(str, indices[:-1]))} and {indices[-1]}"


Calls = Mapping[int, tuple[Any, ...]]
"""The arguments for each environment that is asked, by index."""
EnvResults = tuple[Mapping[int, Any], list[EnvFailure]]
"""The results by index of environment, and the failures."""


class _State(Enum):
    """A worker's state in the exchange of one request and its reply."""

    IDLE = auto()
    AWAITING_REPLY = auto()
    MID_MESSAGE = auto()
    ENDED = auto()


class EnvWorker:
    """The driver's handle on one worker, which holds a range of the environments."""

    def __init__(self, number: int, env_fns: Mapping[int, Callable[[], Env]]) -> None:
        self.indices = list(env_fns)
        self.state = _State.IDLE
        self._name = f"VectorEnvWorker-{number}"
        self._location = ""
        self._operation = "build"
        self._asked: Sequence[int] = self.indices
        self._seconds = self._deadline = math.inf
        self._death: EnvFailure | None = None
        self._running = roving.Value("i", NO_ENVIRONMENT)
        self.connection, far_end = roving.Pipe()
        arguments = env_fns, far_end, self._running
        self._process = WorkerProcess(target=serve, args=arguments, name=self._name, daemon=True)
        with far_end:
            self._process.start()

    @property
    def is_lost(self) -> bool:
        return self.state in (_State.MID_MESSAGE, _State.ENDED)

    def send(self, operation: str, calls: Mapping[int, tuple[Any, ...]], seconds: float) -> None:
        if self.is_lost:
            return
        self._operation, self._asked, self._seconds = operation, list(calls), seconds
        request = operation, self._asked, encoding.pack_column(list(calls.values()))
        self.state = _State.MID_MESSAGE
        try:
            self.connection.send(request)
        except ConnectionError:
            pass  # The wait for the reply finds out why.
        except Exception as error:
            self.state = _State.IDLE
            raise UsageError(
                f"{name_environments(self._asked)} could not be sent a value: {error}"
            ) from error
        self.state = _State.AWAITING_REPLY
        self._start_clock()

    def receive(self) -> EnvResults | None:
        """Read from a connection that is ready. Returns None if the reply is still to come."""
        self.state = _State.MID_MESSAGE
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            return self._on_death()
        except Exception as error:
            self.state = _State.IDLE
            raised = RaisedError.of(error, "gave something that the driver cannot unpickle")
            return {}, [self._failure(NO_ENVIRONMENT, raised)]
        if not self._location:
            self._location, self.state = message, _State.AWAITING_REPLY
            self._start_clock()
            return None
        self.state = _State.IDLE
        indices, table, results, errors = message
        failures = [self._failure(index, raised) for index, raised in errors.items()]
        if table:
            return StepTable(indices, table), failures
        return dict(zip(indices, encoding.unpack_column(results), strict=True)), failures

    def check(self) -> EnvResults | None:
        """Return a failure if this silent worker has died or is late, and otherwise None.

        End-of-file is not enough: a program that an environment started may keep the pipe open.
        """
        is_late = time.monotonic() > self._deadline
        if not (is_late or self._process.exitcode is not None) or self.connection.poll():
            return None
        if not is_late:
            return self._on_death()
        self.kill()
        return self._on_death(
            f"{self} did not answer in {self._seconds:g} s (`timeout`), and was killed."
        )

    def loss(self) -> EnvFailure:
        """Return the failure that says why this worker is lost."""
        subject = name_environments(self.indices)
        message = f"{subject} cannot go on: a message to or from {self} was interrupted."
        return self._death or EnvFailure((), self.indices, message, worker_ended=True)

    def request_exit(self) -> None:
        """Ask the worker to close its environments and exit, once it has finished its request."""
        if not self._location:  # Its job may be in a queue, and it has built nothing.
            self._process.kill()
        elif not self.is_lost:
            # End-of-file is not enough, since a fork of the driver would keep the pipe open.
            with suppress(OSError):
                self.connection.send(None)
        self.state = _State.ENDED
        self.connection.close()

    def join(self, seconds: float) -> None:
        self._process.join(seconds)

    def kill(self) -> None:
        self.state = _State.ENDED
        self._process.kill()
        self._process.join(_SECONDS_TO_END)
        self.connection.close()

    def __str__(self) -> str:
        return f"{self._name} ({self._location})" if self._location else self._name

    def _start_clock(self) -> None:
        """Start the timeout, unless the job is still starting, which `start_timeout` bounds."""
        self._deadline = time.monotonic() + self._seconds if self._location else math.inf

    def _doing(self) -> str:
        return _DOING.get(self._operation, "in a call")

    def _failure(self, index: int, raised: RaisedError) -> EnvFailure:
        suspects = self._asked if index == NO_ENVIRONMENT else [index]
        subject = f"{name_environments(suspects)} of {self}"
        message = f"{subject} {raised.what} {self._doing()}:\n\n{raised.traceback}\n"
        return EnvFailure(suspects, suspects, message, pickled=raised.pickled)

    def _on_death(self, cause: str = "") -> EnvResults:
        self._process.join(_SECONDS_TO_END)
        if not cause:
            is_alive = self._process.exitcode is None
            cause = f"{self} closed its pipe." if is_alive else self._process.exit_message()
        self.kill()
        running = self._running.get_obj().value
        suspects = self._asked if running == NO_ENVIRONMENT else [running]
        message = f"{name_environments(suspects)} failed {self._doing()}: {cause}"
        self._death = EnvFailure(suspects, self.indices, message, worker_ended=True)
        return {}, [self._death]


class EnvWorkers:
    """All the workers of a `VectorEnv`, with the environments divided evenly among them."""

    def __init__(self, env_fns: Sequence[Callable[[], Env]], timeout: float | None) -> None:
        self._env_fns = env_fns
        self._timeout = timeout or math.inf
        self._workers: list[EnvWorker] = []

    def start(self, size: int) -> None:
        bounds = (math.ceil(number * len(self._env_fns) / size) for number in range(size + 1))
        for number, (first, stop) in enumerate(pairwise(bounds)):
            self._workers.append(self._start_worker(number, range(first, stop)))

    def lost(self) -> list[int]:
        """Return the environments whose worker has ended, or whose message was cut in two."""
        return [index for worker in self._workers if worker.is_lost for index in worker.indices]

    def replace_lost(self) -> None:
        for number, worker in enumerate(self._workers):
            if worker.is_lost:
                _stop_workers([worker])
                self._workers[number] = self._start_worker(number, worker.indices)

    def drain(self) -> None:
        """Receive and drop the replies to an exchange that was interrupted."""
        busy = [worker for worker in self._workers if worker.state is _State.AWAITING_REPLY]
        if busy:
            list(_replies(busy))

    def ask(self, operation: str, calls: Calls, *, wait_for_all: bool) -> EnvResults:
        """Run the `EnvRunner` method `operation` on the environments in `calls`.

        Unless `wait_for_all` is set, this returns at the first failure.
        """
        self.drain()
        seconds = self._timeout
        if operation in ("build", "rebuild"):
            seconds = max(seconds, _LEAST_SECONDS_TO_BUILD)
        asked = []
        for worker in self._workers:
            if own := {index: calls[index] for index in worker.indices if index in calls}:
                worker.send(operation, own, seconds)
                asked.append(worker)
        parts: list[Mapping[int, Any]] = []
        failures: list[EnvFailure] = []
        for own_results, own_failures in _replies(asked):
            parts.append(own_results)
            failures += own_failures
            if failures and not wait_for_all:
                break
        results = StepTable.joined(parts) or {i: each for part in parts for i, each in part.items()}
        return results, failures

    def close(self) -> None:
        _stop_workers(self._workers)
        self._workers = []

    def _start_worker(self, number: int, indices: Sequence[int]) -> EnvWorker:
        try:
            return EnvWorker(number, {index: self._env_fns[index] for index in indices})
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"{name_environments(indices)} cannot be sent to a worker: {error}. "
                "Create such objects inside the function, so that each environment has its own."
            ) from error


def _replies(workers: Sequence[EnvWorker]) -> Iterator[EnvResults]:
    """Yield one reply from each worker, as they come."""
    waiting = {worker.connection: worker for worker in workers if not worker.is_lost}
    yield from [({}, [worker.loss()]) for worker in workers if worker.is_lost]
    while waiting:
        # All are needed, and waiting for one is much cheaper than waiting for any.
        first = next(iter(waiting))
        ready = [first] if first.poll(_BRIEF_SECONDS) else wait(waiting, _CHECK_SECONDS)
        for connection in ready or list(waiting):
            worker = waiting[connection]
            if reply := worker.receive() if ready else worker.check():
                del waiting[connection]
                yield reply


def _stop_workers(workers: Sequence[EnvWorker]) -> None:
    """End workers, after time to close environments that may own a simulator or a licence."""
    deadline = time.monotonic() + _CLOSING_SECONDS
    try:
        for worker in workers:
            worker.request_exit()
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.kill()
