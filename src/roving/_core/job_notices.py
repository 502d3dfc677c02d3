"""What the user is told of workers' jobs that wait, or that are ended from outside.

Jobs come in hundreds, so each notice waits a little and then speaks for all of them.
"""

from __future__ import annotations

import os
import shlex
import socket
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from roving._core import loop
from roving._core.job import Job
from roving._core.worker_handle import GroupOfWorker
from roving._messages import counted, inform, notice
from roving._variables import RUN_NAME, WORK_DIR
from roving.backends import JobStatus

_SECONDS_TO_SETTLE = 2.0
_SECONDS_UNEXPLAINED = 30.0
_SECONDS_BETWEEN_LOSSES = 30.0


class PendingJobs:
    """Says why workers are pending: once, and again if the reason changes or more of them run."""

    def __init__(self, jobs: Mapping[GroupOfWorker, Sequence[Job]]) -> None:
        self._jobs = jobs
        self._due: set[str] = set()
        self._told: dict[str, dict[str, tuple[int, int]]] = {}
        """By role and reason, the most workers that have been said to run, and to be asked for."""

    def explain_soon(self, job: Job, otherwise: str = "") -> None:
        if (role := job.group.role) not in self._due:
            self._due.add(role)
            loop.get().call_later(_SECONDS_TO_SETTLE, self._explain, role, otherwise)

    def explain_if_slow(self, jobs: Sequence[Job]) -> None:
        """Speak of these new jobs if they take long to start, even if the engine does not."""

        def check() -> None:
            if job := next((job for job in jobs if job.is_awaited), None):
                self.explain_soon(job, "still starting")

        loop.get().call_later(_SECONDS_UNEXPLAINED, check)

    def on_start(self, job: Job) -> None:
        if job.group.role in self._told:
            self.explain_soon(job)

    def _explain(self, role: str, otherwise: str) -> None:
        self._due.remove(role)
        jobs = [job for group, own in self._jobs.items() if group.role == role for job in own]
        if not (waiting := [job for job in jobs if job.workers and not job.link]):
            self._told.pop(role, None)
            return
        reasons = Counter(filter(None, (job.status.reason for job in waiting)))
        if not (reason := reasons.most_common(1)[0][0] if reasons else otherwise):
            return
        total = sum(len(job.workers) for job in jobs)
        running = total - sum(len(job.workers) for job in waiting)
        told = self._told.setdefault(role, {})
        most_running, most_asked = told.get(reason, (0, 0))
        if running > most_running or total > most_asked:
            told[reason] = max(running, most_running), max(total, most_asked)
            kind = f"replicas of {role}" if role else "workers"
            inform(f"{running} of {total} {kind} running, {total - running} pending: {reason}")


class LostJobs:
    """Says that jobs were cancelled, preempted or evicted, and what becomes of their workers."""

    def __init__(self) -> None:
        self._untold: list[tuple[str, bool]] = []
        self._quiet_until = 0.0

    def add(self, job: Job, status: JobStatus) -> None:
        """Note a job that ended unasked. Its own failure, or a replica's, is told by its owner."""
        if status.permanent or status.out_of_memory or status.exit_status == 0 or job.group.role:
            return
        if not self._untold:
            pause = max(_SECONDS_TO_SETTLE, self._quiet_until - time.monotonic())
            loop.get().call_later(pause, self.tell)
        where = f" on {host}" if (host := job.host or status.host) else ""
        self._untold.append((f"{job.id}{where} {status.reason.rstrip('.')}", job.is_of_pool))

    def tell(self) -> None:
        lost, self._untold = self._untold, []
        work = os.environ.get(WORK_DIR)
        if not lost or (work and os.path.exists(f"{work}/stop")):  # The whole run is ending.
            return
        self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_LOSSES
        others = f", and {counted(len(lost) - 1, 'other')} ended too" if lost[1:] else ""
        if any(is_of_pool for _, is_of_pool in lost):
            outcome = f"The pool replaces {'them' if others else 'it'}. {_how_to_stop()}"
        else:
            outcome = "Their processes have ended." if others else "Its process has ended."
        notice(f"The workers' job {lost[0][0]}{others}. {outcome}")


def _how_to_stop() -> str:
    if name := os.environ.get(RUN_NAME):
        run = shlex.quote(name)
        return f"To stop or shrink the run, use `roving stop {run}` or `roving scale {run} N`."
    driver = f"process {os.getpid()} on {socket.gethostname()}"
    return f"To stop the program, end {driver}. To shrink the pool, call its `resize`."
