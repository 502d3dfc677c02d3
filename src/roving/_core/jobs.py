"""All of a driver's workers' jobs on one backend.

`Jobs` asks for jobs, places workers in them, and submits them as the site's limit allows. It runs
on the I/O thread, and leaves calls of the engine to the `Poller`.
"""

from __future__ import annotations

import itertools
import math
import os
import re
import secrets
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from roving import _stdlib
from roving._core import driver_files, loop
from roving._core.job import Job
from roving._core.job_notices import LostJobs, PendingJobs
from roving._core.link import Link, Message
from roving._core.listener import JobListener
from roving._core.poller import Poller
from roving._core.routing import here
from roving._core.worker_handle import GroupOfWorker, WorkerHandle
from roving._variables import RUN_NAME
from roving.backends import Backend, JobSpec, JobStatus, Resources

if TYPE_CHECKING:
    import asyncio

_AFTER_CHILDREN_ARE_JOINED = -10
_SECONDS_AFTER_REFUSAL = 10.0
_FIRST_PAUSE_WHEN_FULL = 2.0
_LONGEST_PAUSE_WHEN_FULL = 60.0
_FORWARDED_PORTS = range(20_000, 30_000)
_UNSUBMITTED = "(unsubmitted)"
_AT_THE_LIMIT = JobStatus(
    "pending",
    "the site's limit on submitted jobs is reached, so they are submitted as others end",
    queued=True,
)


def _run_name() -> str:
    """Return the name of the driver's run, or else one made from its script's."""
    if name := os.environ.get(RUN_NAME):
        return name
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "python")
    stem = script.parent.name if script.stem == "__main__" else script.stem
    return re.sub(r"[^A-Za-z0-9]+", "-", stem)[:30].strip("-") or "python"


class _SubmitQueue:
    """The jobs that the engine has yet to take. They go to it in one request at a time.

    Once a site's limit has left some out, one is sent for each of this driver's jobs that ends.
    The user's other jobs make room too, so all are tried again after a pause that grows.
    """

    def __init__(self, send: Callable[[list[Job]], None], on_hold: Callable[[Job], None]) -> None:
        self._send, self._on_hold = send, on_hold
        self._waiting: dict[GroupOfWorker, dict[Job, None]] = {}
        self._taken: dict[GroupOfWorker, set[Job]] = {}
        self._sent: dict[Job, None] | None = None
        self._freed = 0
        self._pause = 0.0
        self._retry: asyncio.TimerHandle | None = None
        """Set for as long as the limit is thought to be reached."""

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.is_awaited:
                self._waiting.setdefault(job.group, {})[job] = None
                if self._retry:
                    self._hold(job)
        self._send_next()

    def remove(self, job: Job) -> None:
        """Forget a job that has ended, and use its room."""
        self._stop_waiting(job)
        if self._sent:
            self._sent.pop(job, None)
        if job in (taken := self._taken.get(job.group, set())):
            taken.remove(job)
            if not taken:
                del self._taken[job.group]
            self._freed += 1
            loop.call(self._send_next)  # Jobs often end together.

    def on_answer(self, is_full: bool) -> None:
        """Take the answer to the last request. Jobs that did not fit have lost their names."""
        sent, self._sent = self._sent or {}, None
        taken = [job for job in sent if job.name != _UNSUBMITTED]
        for job in taken:
            self._stop_waiting(job)
            self._taken.setdefault(job.group, set()).add(job)
            job.on_status(JobStatus("pending"))
        if taken:
            self._pause = 0.0
        if is_full:
            for jobs in self._waiting.values():
                for job in jobs:
                    self._hold(job)
            if self._retry:  # An engine may be slow to count a job as ended.
                self._retry.cancel()
                self._pause = 0.0
            self._pause = min(2 * self._pause or _FIRST_PAUSE_WHEN_FULL, _LONGEST_PAUSE_WHEN_FULL)
            self._retry = loop.get().call_later(self._pause, self._try_all)
        self._send_next()

    def _hold(self, job: Job) -> None:
        if job.status is not _AT_THE_LIMIT:
            job.on_status(_AT_THE_LIMIT)
            self._on_hold(job)

    def _stop_waiting(self, job: Job) -> None:
        if job in (jobs := self._waiting.get(job.group, {})):
            del jobs[job]
            if not jobs:
                del self._waiting[job.group]

    def _try_all(self) -> None:
        self._retry = None
        self._send_next()

    def _send_next(self) -> None:
        if self._sent is not None or not self._waiting or (self._retry and not self._freed):
            return
        # A group that has no job goes first, or a large pool would keep a `Process` out for ever.
        empty_handed = (group for group in self._waiting if group not in self._taken)
        jobs = self._waiting[next(empty_handed, None) or next(iter(self._waiting))]
        first = next(iter(jobs))
        alike = (j for j in jobs if (j.places, j.resources) == (first.places, first.resources))
        self._sent = dict.fromkeys(itertools.islice(alike, self._freed if self._retry else None))
        self._freed = self._freed - len(self._sent) if self._retry else 0
        self._send(list(self._sent))


class Jobs:
    """All of a driver's jobs on one backend. Any thread may make it; the I/O thread uses it."""

    def __init__(self, backend: Backend) -> None:
        self._by_name: dict[str, Job] = {}
        self._by_group: defaultdict[GroupOfWorker, list[Job]] = defaultdict(list)
        self._refused: weakref.WeakSet[GroupOfWorker] = weakref.WeakSet()
        self._granted: dict[tuple[Resources, int], Resources | None] = {}
        """What the last job of each size was given. A short one may end between two polls."""
        self._pending, self._lost = PendingJobs(self._by_group), LostJobs()
        self._queue = _SubmitQueue(self._submit, self._pending.explain_soon)
        host = backend.workers.listen_address()
        self._listener = JobListener(host, backend.settings, self._on_hello)
        self._first_port = 0 if self._listener.addresses else secrets.choice(_FORWARDED_PORTS)
        if backend.isolated:
            driver_files.the_transfers()  # A program that is ending can start no thread.
        self._poller = Poller(backend.workers, self._on_status)
        _stdlib.finalize(None, self._poller.stop_all_and_wait, _AFTER_CHILDREN_ARE_JOINED)
        _stdlib.finalize(None, self._lost.tell, _AFTER_CHILDREN_ARE_JOINED)

    def reserve(self, group: GroupOfWorker, size: int) -> None:
        """See that the group's jobs have places for `size` workers in all."""
        places = sum(len(job.workers) + job.free_places for job in self._by_group.get(group, ()))
        if size > places:
            self._request(group, math.ceil((size - places) / group.workers_per_job))

    def place(self, group: GroupOfWorker, worker: WorkerHandle) -> None:
        """Put a worker in a job that has room, or in a new one."""
        roomy = (job for job in self._by_group.get(group, ()) if job.free_places)
        (next(roomy, None) or self._request(group, 1)[0]).place(worker)

    def release(self, group: GroupOfWorker) -> None:
        for job in list(self._by_group.get(group, ())):
            job.release()

    def _on_hello(self, link: Link, message: Message) -> None:
        """Take a new link's hello. An engine may start a job twice, and only the first counts."""
        job = self._by_name.get(message.get("job", ""))
        if job and not job.link:
            if (size := (job.resources, job.places)) not in self._granted:
                self._poller.poll_now()
            job.granted = job.granted or self._granted.setdefault(size, None)
            job.connect(link, message["host"], message.get("age", 0))
            self._refused.discard(job.group)
            self._pending.on_start(job)
        else:
            link.abort()

    def _request(self, group: GroupOfWorker, count: int) -> list[Job]:
        jobs = [Job(_UNSUBMITTED, group, self._on_end, self._poller) for _ in range(count)]
        self._by_group[group] += jobs
        if group in self._refused:  # A pool replaces its workers at once, and would hammer away.
            loop.get().call_later(_SECONDS_AFTER_REFUSAL, self._queue.add, jobs)
        else:
            self._queue.add(jobs)
        self._pending.explain_if_slow(jobs)
        return jobs

    def _submit(self, jobs: list[Job]) -> None:
        """Make one request of like jobs. They are named now, since each knows only its number."""
        name, first = here.new_name(f"{here.address.replace('/', '-')}-"), jobs[0]
        group = first.group
        for number, job in enumerate(jobs):
            job.name = f"{name}-{number}"
            self._by_name[job.name] = job
        program = self._listener.join_script(group.bundle, name, self._first_port, group.role)
        spec = JobSpec(name, program, first.resources, first.places, group.role, _run_name())
        self._poller.submit(spec, [job.name for job in jobs], self._on_answer)

    def _on_answer(self, left_out: list[str]) -> None:
        for name in left_out:
            if job := self._by_name.pop(name, None):
                job.name = _UNSUBMITTED
        self._queue.on_answer(is_full=bool(left_out))

    def _on_status(self, name: str, status: JobStatus, log: str) -> None:
        if not (job := self._by_name.get(name)):
            return
        if status.permanent and job.workers and not job.link:
            self._refused.add(job.group)
        if status.state == "pending" and status.reason:
            self._pending.explain_soon(job)
        if status.state == "running" and self._first_port and job.status.state != "running":
            port = self._first_port + int(name.rpartition("-")[2])
            self._poller.call(name, port, self._listener.adopt, lambda: job.is_awaited)
        if status.state == "running":
            self._granted[job.resources, job.places] = status.granted
        if status.state == "ended":
            self._lost.add(job, status)
        job.on_status(status, log)

    def _on_end(self, job: Job) -> None:
        self._by_group[job.group].remove(job)
        if not self._by_group[job.group]:
            del self._by_group[job.group]
        if self._by_name.pop(job.name, None):
            self._poller.stop(job.name)
        self._queue.remove(job)
