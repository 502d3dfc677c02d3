"""What a reply, or a worker's death, means for each task of its batch.

A task is delivered once, however often it runs: at any time its chunk is in exactly one place, the
backlog or one worker's batch, and it leaves the last of them only with its outcome. The
items of `map_batches` are the exception: see `_race`.
"""

import multiprocessing
from collections import deque

from roving._driver.worker import Worker
from roving._errors import RovingError, WorkerLost
from roving._wire.exceptions import unpack_error
from roving._wire.frames import size_of
from roving._wire.pickling import unpack
from roving.pool._member import Member
from roving.pool._tasks import TOGETHER, Chunk
from roving.pool._worker import Outcome

MOST_HOSTS_LOST = 10


class TaskTimeout(RovingError, multiprocessing.TimeoutError):
    """A task ran for longer than its `timeout`, and its worker was killed."""

    __module__ = "roving.pool"


def take_first(chunks: deque[Chunk], outcomes: list[Outcome]) -> list[Chunk]:
    """A chunk for each outcome."""
    return [
        chunks.popleft() if outcome[0] == len(chunks[0].items) else chunks[0].take(outcome[0])
        for outcome in outcomes
    ]


def take_last(chunks: deque[Chunk], count: int) -> deque[Chunk]:
    taken: deque[Chunk] = deque()
    while count:
        chunk = chunks.pop()
        if len(chunk.items) > count:
            chunks.append(chunk.take(len(chunk.items) - count))
        taken.appendleft(chunk)
        count -= len(chunk.items)
    return taken


def deliver(chunks: list[Chunk], outcomes: list[Outcome], worker: Worker) -> None:
    """Runs user code: unpickling, and callbacks."""
    for chunk, (_, failure, parts, values) in zip(chunks, outcomes, strict=True):
        if failure:
            raised = unpack_error(failure, str(worker))
            if isinstance(raised, ImportError) and (advice := worker.advice(str(raised))):
                raised.add_note(advice)
            fail(chunk, raised)
            continue
        size = 0
        if parts:
            try:
                values, size = unpack(parts), size_of(parts)
            except Exception as error:
                error.add_note(f"The result of {chunk} could not be unpickled.")
                fail(chunk, error)
                continue
        if chunk.loans:
            chunk.end_loans()
        chunk.call._succeed(chunk.start, values, size)


def fail(chunk: Chunk, error: BaseException) -> None:
    chunk.end_loans()
    chunk.call._fail(chunk.start, len(chunk.items), error)


def rescue(
    chunks: deque[Chunk], member: Member, retries: int
) -> tuple[list[Chunk], list[tuple[Chunk, RovingError]]]:
    """Sort a dead worker's tasks into those to run again, and those that end here."""
    worker = member.worker
    if member.blameless and (retries or not member.leaving):
        return list(chunks), []
    if not retries and not member.timed_out:
        return [], [(chunk, _not_run_again(chunk, worker)) for chunk in chunks]
    # Tasks that share state get a turn together, and are run apart only if that fails too.
    parts = [
        part
        for chunk in chunks
        for part in ([chunk] if chunk.shares_state and not chunk.alone else chunk.singles())
    ]
    is_one_task = len(parts) == 1 and len(parts[0].items) == 1
    again: list[Chunk] = []
    failed: list[tuple[Chunk, RovingError]] = []
    for chunk in parts:
        error: RovingError | None
        if member.timed_out:
            chunk.alone = True  # Of several, each has another turn, to show which is to blame.
            error = _time_out(chunk, worker) if is_one_task or not retries else None
        else:
            error = _charge(chunk, worker, retries, only_suspect=is_one_task)
        if error:
            failed.append((chunk, error))
        else:
            again.append(chunk)
    return again, failed


def _not_run_again(chunk: Chunk, worker: Worker) -> WorkerLost:
    others = len(chunk.items) - 1
    is_chunk = others and chunk.call._style != TOGETHER
    company = f", with the {others} after it in its chunk," if is_chunk else ""
    return WorkerLost(
        f"Task {chunk}{company} lost its worker once, and will not be run again (retries=0). "
        f"{worker.obituary()}\nCall it without the pool to see why."
    )


def _time_out(chunk: Chunk, worker: Worker) -> TaskTimeout:
    limit = f"{chunk.call._timeout:g} s"
    return TaskTimeout(f"Task {chunk} ran past its timeout of {limit}, so {worker} was killed.")


def _charge(chunk: Chunk, worker: Worker, retries: int, only_suspect: bool) -> WorkerLost | None:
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
    return WorkerLost(
        f"Task {chunk} lost its worker {chunk.deaths} times, and will not be run again "
        f"(retries={retries}). The last time, {worker.obituary()}\n"
        "Call it without the pool to see why."
    )
