"""The workers together: who has which environment, and one exchange with all of them.

The driver's handle on one worker.

At most one request is outstanding. The state is set before each transfer and again after it, so
wherever Ctrl-C lands, it is known whether an answer is owed or a message may have been cut.
"""

import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import roving
from roving._errors import UsageError
from roving._messages import describe_exit
from roving.connection import wait
from roving.rl._vector import columns
from roving.rl._vector.encoding import Table
from roving.rl._vector.failure import Failure, named
from roving.rl._vector.slot import Env
from roving.rl._vector.worker_main import NO_ENVIRONMENT, Raised, serve

Answer = tuple[Mapping[int, Any], list[Failure]]

# An engine takes some seconds to say why a job went.
_SECONDS_TO_END = 10.0
_DOING = {
    "build": "while being built",
    "rebuild": "while being built again",
    "reset": "in a reset",
    "step": "in a step",
}


class State(Enum):
    IDLE = auto()
    OWING = auto()
    MID_MESSAGE = auto()
    ENDED = auto()


class Worker:
    def __init__(self, number: int, makers: Mapping[int, Callable[[], Env]]) -> None:
        self.indices = list(makers)
        self.state = State.IDLE
        self._name = f"VectorEnvWorker-{number}"
        self._place = ""
        self._operation = "build"
        self._asked: Sequence[int] = self.indices
        self._seconds = self._deadline = math.inf
        self._death: Failure | None = None
        self._running = roving.Value("i", NO_ENVIRONMENT)
        self.connection, far_end = roving.Pipe()
        # A pipe's EOFError says how its holder ended, but only if that is known by then. So this
        # one is left unread until the process has been joined.
        self._witness, far_witness = roving.Pipe(duplex=False)
        arguments = (makers, far_end, far_witness, self._running)
        self._process = roving.Process(target=serve, args=arguments, name=self._name, daemon=True)
        with far_end, far_witness:
            self._process.start()

    @property
    def is_lost(self) -> bool:
        return self.state in (State.MID_MESSAGE, State.ENDED)

    def send(self, operation: str, calls: Mapping[int, tuple[Any, ...]], seconds: float) -> None:
        if self.is_lost:
            return
        self._operation, self._asked, self._seconds = operation, list(calls), seconds
        request = operation, self._asked, columns.pack(list(calls.values()))
        self.state = State.MID_MESSAGE
        try:
            self.connection.send(request)
        except ConnectionError:
            pass  # The wait for the answer finds out why.
        except Exception as error:
            self.state = State.IDLE
            raise UsageError(f"{named(self._asked)} could not be sent a value: {error}") from error
        self.state = State.OWING
        self._start_clock()

    def receive(self) -> Answer | None:
        """Call it when the connection is ready. None means that the answer is still to come."""
        self.state = State.MID_MESSAGE
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            return self._bury()
        except Exception as error:
            self.state = State.IDLE
            raised = Raised.of(error, "gave something that the driver cannot unpickle")
            return {}, [self._failure(NO_ENVIRONMENT, raised)]
        if not self._place:
            self._place, self.state = message, State.OWING
            self._start_clock()
            return None
        self.state = State.IDLE
        indices, usual, results, errors = message
        failures = [self._failure(index, raised) for index, raised in errors.items()]
        if usual:
            return Table(indices, usual), failures
        return dict(zip(indices, columns.unpack(results), strict=True)), failures

    def check(self) -> Answer | None:
        """Gives up on a silent worker that has died or is late.

        A program that an environment started may keep a dead worker's pipe open.
        """
        is_late = time.monotonic() > self._deadline
        if not (is_late or self._process.exitcode is not None) or self.connection.poll():
            return None
        if not is_late:
            return self._bury()
        self.kill()
        return self._bury(
            f"{self} did not answer in {self._seconds:g} s (`timeout`), and was killed."
        )

    def why_lost(self) -> Failure:
        story = f"{named(self.indices)} cannot go on: a message to or from {self} was interrupted."
        return self._death or Failure((), self.indices, story, worker_ended=True)

    def dismiss(self) -> None:
        """It closes its environments and leaves, once it has finished what it is doing."""
        if not self._place:  # Its job may be in a queue, and it has built nothing.
            self._process.kill()
        elif not self.is_lost:
            # End-of-file is not enough, since a fork of the driver would keep the pipe open.
            with suppress(OSError):
                self.connection.send(None)
        self.state = State.ENDED
        self.connection.close()

    def join(self, seconds: float) -> None:
        self._process.join(seconds)

    def kill(self) -> None:
        self.state = State.ENDED
        self._process.kill()
        self._process.join(_SECONDS_TO_END)
        self.connection.close()

    def __str__(self) -> str:
        return f"{self._name} ({self._place})" if self._place else self._name

    def _start_clock(self) -> None:
        """Not while its job is starting, which `start_timeout` bounds."""
        self._deadline = time.monotonic() + self._seconds if self._place else math.inf

    def _doing(self) -> str:
        return _DOING.get(self._operation, "in a call")

    def _failure(self, index: int, raised: Raised) -> Failure:
        suspects = self._asked if index == NO_ENVIRONMENT else [index]
        story = (
            f"{named(suspects)} of {self} {raised.what} {self._doing()}:\n\n{raised.traceback}\n"
        )
        return Failure(suspects, suspects, story, pickled=raised.pickled)

    def _bury(self, cause: str = "") -> Answer:
        self._process.join(_SECONDS_TO_END)
        self.kill()
        running = self._running.get_obj().value
        suspects = self._asked if running == NO_ENVIRONMENT else [running]
        story = f"{named(suspects)} failed {self._doing()}: {cause or self._exit_message()}"
        self._death = Failure(suspects, self.indices, story, worker_ended=True)
        return {}, [self._death]

    def _exit_message(self) -> str:
        with self._witness:
            try:
                if self._witness.poll(_SECONDS_TO_END):
                    self._witness.recv()
            except EOFError as error:
                if error.__cause__:
                    return str(error.__cause__)
        exitcode = self._process.exitcode
        return f"{self} {'closed its pipe' if exitcode is None else describe_exit(exitcode)}."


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
