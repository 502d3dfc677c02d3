"""What a reply, or a worker's death, means for each task of its batch.

A task runs at least once and is delivered once: at any time its chunk is in exactly one place, the
backlog or one worker's batch, and it leaves the last of them only with its outcome.
"""

import multiprocessing
from collections import deque
from typing import Any

from roving._driver.worker import Worker
from roving._errors import RovingError, WorkerLost
from roving._wire.exceptions import unpack_error
from roving._wire.frames import size_of
from roving._wire.pickling import unpack
from roving.pool._tasks import Chunk

MOST_HOSTS_LOST = 10


class TaskTimeout(RovingError, multiprocessing.TimeoutError):
    """A task ran for longer than its `timeout`, and its worker was killed."""

    __module__ = "roving.pool"


def take_first(chunks: deque[Chunk], count: int) -> Chunk:
    return chunks.popleft() if count == len(chunks[0].items) else chunks[0].take(count)


def take_last(chunks: deque[Chunk], count: int) -> deque[Chunk]:
    taken: deque[Chunk] = deque()
    while count:
        chunk = chunks.pop()
        if len(chunk.items) > count:
            chunks.append(chunk.take(len(chunk.items) - count))
        taken.appendleft(chunk)
        count -= len(chunk.items)
    return taken


def deliver(chunk: Chunk, succeeded: bool, payload: Any, worker: Worker) -> None:
    """Runs user code: unpickling, and callbacks."""
    if not succeeded:
        fail(chunk, unpack_error(payload, str(worker)))
        return
    try:
        values = unpack(payload)
    except Exception as error:
        error.add_note(f"The result of {chunk} could not be unpickled.")
        fail(chunk, error)
        return
    if chunk.loans:
        chunk.end_loans()
    chunk.call._succeed(chunk.start, values, size_of(payload))


def fail(chunk: Chunk, error: BaseException) -> None:
    chunk.end_loans()
    chunk.call._fail(chunk.start, len(chunk.items), error)


def time_out(chunk: Chunk, worker: Worker) -> TaskTimeout:
    seconds = chunk.call._timeout
    return TaskTimeout(
        f"Task {chunk} ran past its timeout of {seconds:g} s, so {worker} was killed."
    )


def charge(chunk: Chunk, worker: Worker, retries: int, only_suspect: bool) -> WorkerLost | None:
    """Record that a task's worker died, and return its error if it may not run again."""
    assert worker.ending
    if worker.ending.host_lost:
        chunk.hosts_lost += 1
        if chunk.hosts_lost <= MOST_HOSTS_LOST:
            return None
        return WorkerLost(
            f"Task {chunk} was on {chunk.hosts_lost} jobs that were lost, and will not be run "
            f"again. The last time, {worker.obituary()}"
        )
    chunk.alone = True  # Next time there will be no doubt.
    chunk.deaths += only_suspect
    if chunk.deaths <= retries:
        return None
    times = "once" if chunk.deaths == 1 else f"{chunk.deaths} times"
    return WorkerLost(
        f"Task {chunk} lost its worker {times}, and will not be run again (retries={retries}). "
        f"The last time, {worker.obituary()}\nCall it without the pool to see why."
    )
