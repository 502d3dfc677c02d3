"""Which of a dead worker's tasks run again, and how the one that killed it is found.

A death is charged only to a task that was the sole suspect. The others run again apart: each in a
batch of its own or, if a job that several workers shared ran out of memory, in a job of its own.
Tasks may be waiting for each other, so they are kept apart only while that gets somewhere.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from roving._core.worker_handle import WorkerHandle
from roving._errors import RovingError, WorkerLost
from roving._messages import notice
from roving.pool._results import TaskTimeout
from roving.pool._tasks import Batch, Chunk
from roving.pool._worker_main import TOGETHER
from roving.pool._workers import WorkerSet, WorkerState

MOST_HOSTS_LOST = 10
"""How often a task is run again after losing its whole job, which does not count against `retries`.
"""
_LEAST_PATIENCE_SECONDS = 30.0


def rescue(
    batch: Batch, worker: WorkerState, retries: int, job_is_shared: bool
) -> tuple[list[Chunk], list[tuple[Chunk, RovingError]]]:
    """Sort a dead worker's tasks into those to run again, and those that end here."""
    chunks, handle = batch.chunks, worker.handle
    if worker.blameless and (retries or not worker.leaving):
        return list(chunks), []
    if not retries and not worker.timed_out:
        return [], [(chunk, _not_run_again(chunk, handle)) for chunk in chunks]
    # Tasks that share state get a turn together, and are run apart only if that fails too.
    parts = [
        part
        for chunk in chunks
        for part in ([chunk] if chunk.shares_state and not chunk.alone else chunk.singles())
    ]
    is_one_task = len(parts) == 1 and len(parts[0].items) == 1
    has_filled_job = job_is_shared and handle.ending and handle.ending.out_of_memory
    again: list[Chunk] = []
    failed: list[tuple[Chunk, RovingError]] = []
    for chunk in parts:
        error: RovingError | None
        if worker.timed_out:
            chunk.alone = True  # Of several, each has another turn, to show which is to blame.
            error = _time_out(chunk, handle) if is_one_task or not retries else None
        elif has_filled_job and not (batch.has_job and chunk.jobs_filled):
            error = _suspect(chunk, handle, retries)
        else:
            error = _charge(chunk, handle, retries, only_suspect=is_one_task)
        if error:
            failed.append((chunk, error))
        else:
            again.append(chunk)
    return again, failed


def _not_run_again(chunk: Chunk, handle: WorkerHandle) -> WorkerLost:
    others = len(chunk.items) - 1
    is_chunk = others and chunk.call._style != TOGETHER
    neighbours = f", with the {others} after it in its chunk," if is_chunk else ""
    return WorkerLost(
        f"Task {chunk}{neighbours} lost its worker once, and will not be run again (retries=0). "
        f"{_explain_death(handle)}"
    )


def _explain_death(handle: WorkerHandle) -> str:
    said = handle.exit_message()
    return said if "memory limit" in said else f"{said}\nCall it without the pool to see why."


def _time_out(chunk: Chunk, handle: WorkerHandle) -> TaskTimeout:
    limit = f"{chunk.call._timeout:g} s"
    return TaskTimeout(f"Task {chunk} ran past its timeout of {limit}, so {handle} was killed.")


def _suspect(chunk: Chunk, handle: WorkerHandle, retries: int) -> WorkerLost | None:
    """Record that a task's job ran out of memory, for which another task may be to blame."""
    chunk.alone, chunk.seconds_run = True, time.perf_counter() - handle.busy_since
    chunk.jobs_filled += 1
    if chunk.jobs_filled <= retries + 1:
        return None
    return WorkerLost(
        f"Task {chunk} was one of several on {chunk.jobs_filled} jobs that ran out of memory, and "
        f"will not be run again (retries={retries}). The last time, {handle.exit_message()}\n"
        "Give the workers more memory."
    )


def _charge(
    chunk: Chunk, handle: WorkerHandle, retries: int, only_suspect: bool
) -> WorkerLost | None:
    """Record that a task's worker died, and return its error if it may not run again."""
    assert handle.ending
    if handle.ending.host_lost and not handle.ending.out_of_memory:
        chunk.hosts_lost += 1
        chunk.alone |= chunk.hosts_lost > 1  # It may be no accident.
        if chunk.hosts_lost <= MOST_HOSTS_LOST:
            return None
        return WorkerLost(
            f"Task {chunk} was on {chunk.hosts_lost} jobs that were lost, and will not be run "
            f"again. The last time, {handle.exit_message()}"
        )
    chunk.alone = True  # Next time there will be no doubt.
    chunk.deaths += only_suspect
    if chunk.deaths <= retries:
        return None
    return WorkerLost(
        f"Task {chunk} lost its worker {chunk.deaths} times, and will not be run again "
        f"(retries={retries}). The last time, {_explain_death(handle)}"
    )


class Isolation:
    """Gives a batch the whole of its worker's job, by keeping the job's other workers from work."""

    def __init__(self, worker_set: WorkerSet, send: Callable[[WorkerState, Batch], object]) -> None:
        self.batches: dict[Batch, WorkerState] = {}
        self._worker_set, self._send = worker_set, send
        self._set_aside: list[WorkerState] = []
        self.is_suspended = False
        """Whether it has been given up, until another job runs out of memory."""
        self.longest = 0.0
        """The most seconds that any batch of the pool has run."""
        self._last_progress = 0.0

    @property
    def deadline(self) -> float:
        """When to call `give_up_if_stuck`, by `time.monotonic`, if it has any `batches`."""
        return self._last_progress + max(2 * self.longest, _LEAST_PATIENCE_SECONDS)

    def on_finished(self) -> None:
        """Note that the pool gets on with its tasks, which is no help to a batch that is held."""
        if not any(batch.is_held for batch in self.batches):
            self._last_progress = time.monotonic()

    def give_up_if_stuck(self, has_backlog: bool) -> None:
        """Let tasks share jobs again if some are kept from running, and others may await them."""
        now = time.monotonic()
        if not self.batches or now < self.deadline:
            return
        waited, self._last_progress = now - self._last_progress, now
        if not ((has_backlog and self._set_aside) or any(batch.is_held for batch in self.batches)):
            return
        notice(
            "Tasks were run apart to find which of them used up a job's memory, but they have got "
            f"no further in {waited:.0f} s. They may be waiting for each other, so they share jobs "
            "again."
        )
        batches, self.batches, self.is_suspended = self.batches, {}, True
        self.advance()
        for batch, worker in batches.items():
            batch.has_job = False
            if batch.is_held and worker.stream:
                batch.is_held = False
                self._send(worker, batch)

    def add(self, worker: WorkerState, batch: Batch) -> None:
        """Hold the last of a worker's batches, and send it once nothing else runs in the job."""
        batch.is_held, self.batches[batch] = True, worker
        self._last_progress = time.monotonic()
        self.advance()

    def advance(self) -> None:
        """Catch up with what the workers have done. Call it before any is given work."""
        worker_set = self._worker_set
        self.batches = {batch: by for batch, by in self.batches.items() if batch in by.batches}
        jobs = {worker.handle.job for worker in self.batches.values()}
        were_set_aside, self._set_aside = self._set_aside, []
        for worker in were_set_aside:
            if worker.stream:
                worker_set.on_idle(worker)
        mates = [worker for worker in worker_set.workers if worker.handle.job in jobs]
        for worker in mates:
            worker_set.roomy.pop(worker, None)
            if worker in worker_set.idle:
                worker_set.idle.remove(worker)
                self._set_aside.append(worker)
        for batch, worker in self.batches.items():
            in_job = sum(
                len(mate.batches) for mate in mates if mate.handle.job is worker.handle.job
            )
            if batch.is_held and in_job == 1 and worker.stream:
                batch.is_held, batch.has_job, self._last_progress = False, True, time.monotonic()
                self._send(worker, batch)
