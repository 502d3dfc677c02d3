"""The driver's side of its workers' jobs.

`Jobs` submits jobs to one backend and places workers in them. Each `Job` lasts from its submission
to its end. Both run on the I/O thread, and leave submitting and polling to the `Poller`'s
thread, so that a slow engine stalls no link. `ExternalJobs` accepts jobs that no backend started.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import secrets
import signal
import socket
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from roving import _stdlib
from roving._core import file_sync, join_script, loop, reporting, versions
from roving._core.file_sync import JobFiles
from roving._core.link import Link, Message
from roving._core.listener import JobListener
from roving._core.routing import here
from roving._core.spawn import Launch, WorkerExit
from roving._core.wire import sockets, tls
from roving._core.worker_handle import GroupOfWorker, WorkerHandle
from roving._errors import RovingError
from roving._messages import describe_exit, inform, notice, trace
from roving._runner.disk import write_all
from roving._variables import RUN_DIR
from roving.backends import EVERY_ADDRESS, Backend, JobSpec, JobStatus, Resources, WorkerJobs

if TYPE_CHECKING:
    from roving._bundle.bundle import Bundle

_PINGS_BEFORE_LOST = 10
# Long enough for a pool to put a new worker in a dead one's place.
_SECONDS_EMPTY = 1.0
_SECONDS_FOR_ENGINES_REASON = 5.0
_LOG_LINES = 20
_SHUTDOWN_SECONDS = 30
_LONGEST_BETWEEN_CALLS = 5.0
_AFTER_CHILDREN_ARE_JOINED = -10
_SECONDS_AFTER_REFUSAL = 10.0
_SECONDS_TO_SETTLE = 2.0
_SECONDS_UNEXPLAINED = 30.0
_FORWARDED_PORTS = range(20_000, 30_000)


class GroupOfJob(GroupOfWorker, Protocol):
    """What jobs need to know of the `WorkerGroup` whose workers they hold."""

    @property
    def resources(self) -> Resources: ...
    @property
    def workers_per_job(self) -> int: ...


class Job:
    """One job: its places for workers, and its link once its supervisor has called."""

    def __init__(
        self,
        name: str,
        group: GroupOfJob,
        on_end: Callable[[Job], None] = lambda job: None,
        poller: Poller | None = None,
    ) -> None:
        settings = group.backend.settings
        self.name, self.group, self._places = name, group, group.workers_per_job
        self.workers: dict[str, WorkerHandle] = {}
        self.link: Link | None = None
        self._settings, self._on_end, self._poller = settings, on_end, poller
        self._host = ""
        self._files: JobFiles | None = None
        self._submitted = time.time()
        self._is_ready = False
        self.status = JobStatus("pending")
        self._silent_pings = 0
        self._wanted = True
        self._closed = self._ended = False
        self._timer = loop.get().call_later(settings.start_timeout, self._give_up)
        self._end_if_empty_later()

    @property
    def free_places(self) -> int:
        return 0 if self._closed else self._places - len(self.workers)

    @property
    def id(self) -> str:
        return self._poller.id_of(self.name) if self._poller else ""

    @property
    def is_awaited(self) -> bool:
        return not (self.link or self._ended)

    def place(self, worker: WorkerHandle) -> None:
        self.workers[worker.name], worker.job = worker, self
        if self._ended:
            self._lose("had left")
        elif self.link and self._is_ready:
            worker.host = self._host
            self.link.send("start", worker=worker.name, launch=self._launch_of(worker)._asdict())

    def _launch_of(self, worker: WorkerHandle) -> Launch:
        """Adapt a worker's launch. An empty `RUN_DIR` asks for a run folder of the job's own."""
        bundle, launch = self.group.bundle, worker.launch
        if not bundle or bundle.is_in_place or (bundle.root and RUN_DIR not in os.environ):
            return launch
        return launch._replace(environment={RUN_DIR: "", **launch.environment})

    def update_files(self, since: float, then: Callable[[], object]) -> None:
        """Call `then` once the job has the files that the driver had at `since`."""
        if self._files:
            self._files.update(since, then)
        else:
            then()

    def send_signal(self, worker: WorkerHandle, number: int) -> None:
        if worker.name not in self.workers:
            return
        if self.link and self._is_ready:
            self.link.send("signal", worker=worker.name, number=number)
        else:
            self._worker_ended(worker.name, WorkerExit(-number, describe_exit(-number)))

    def release(self) -> None:
        """Let the job end as soon as it is empty."""
        self._wanted = False
        self._end_if_empty()

    def connect(self, link: Link, host: str) -> None:
        """Adopt the link from the job's supervisor, send it files, and start its workers."""
        link.owner, self.link, self._host = self, link, host
        here.edges[f"j{self.name}"] = link
        self._timer.cancel()
        self._ping()
        if self.group.bundle or self.group.role:
            replica = next(iter(self.workers.values()), None) if self.group.role else None
            name = replica.title if replica else self.name
            self._files = JobFiles(self.group, link, name)
            link.on_files = self._files.take
        self.update_files(self._submitted, self._start_workers)

    def _start_workers(self) -> None:
        self._is_ready = True
        for worker in list(self.workers.values()):
            self.place(worker)

    def on_message(self, link: Link, message: Message) -> None:
        match message:
            case {"kind": "started", "worker": name, "pid": pid} if name in self.workers:
                self.workers[name].pid = pid
            case {"kind": "ended", "worker": name, "ending": ending} if name in self.workers:
                self._worker_ended(name, WorkerExit(*ending))
            case {"kind": "news", "worker": name, "news": news} if name in self.workers:
                self.workers[name].on_news(news, message["fields"])
            case {"kind": "output", "fd": fd, "text": text}:
                _print(fd, data := text.encode("latin-1"))
                reporting.keep_output(self.name, data)
            case {"kind": "draining"}:
                self._closed = True
                for worker in list(self.workers.values()):
                    worker.drain()
                self.release()

    def on_link_closed(self, link: Link) -> None:
        self._closed = True
        self._timer.cancel()
        if self._poller:
            self._poller.hurry()
        cause = "closed its connection"
        self._timer = loop.get().call_later(_SECONDS_FOR_ENGINES_REASON, self._lose, cause)

    def on_status(self, status: JobStatus, log: str) -> None:
        self.status = status
        self._host = self._host or status.host
        if status.state == "ended":
            self._lose(status.reason, log, status.permanent and not self.link)

    def _ping(self) -> None:
        """Ping the job. Silence is counted in pings, so a pause of the driver's is not held against
        it.
        """
        assert self.link
        self._silent_pings = 0 if self.link.heard else self._silent_pings + 1
        self.link.heard = False
        if self._silent_pings >= _PINGS_BEFORE_LOST:
            if self._poller:
                self._poller.suspect(self._host)
            self._lose(f"did not answer for {self._settings.lost_after:g} s (`lost_after`)")
            return
        self.link.send("ping")
        seconds = self._settings.lost_after / _PINGS_BEFORE_LOST
        self._timer = loop.get().call_later(seconds, self._ping)

    def _give_up(self) -> None:
        state = ": ".join(filter(None, (self.status.state, self.status.reason)))
        seconds = self._settings.start_timeout
        reason = f"did not call the driver in {seconds:g} s (`start_timeout`), and was {state}"
        self._lose(reason, never_scheduled=True)

    def _worker_ended(self, name: str, ending: WorkerExit) -> None:
        worker = self.workers.pop(name)
        if self._wanted:
            self._end_if_empty_later()
        else:
            self._end_if_empty()
        worker.end(ending)

    def _end_if_empty_later(self) -> None:
        loop.get().call_later(_SECONDS_EMPTY, self._end_if_empty)

    def _end_if_empty(self) -> None:
        if not self.workers:
            self._end()

    def _lose(self, reason: str, log: str = "", never_scheduled: bool = False) -> None:
        self._end()
        where = f" on {self._host}" if self._host else ""
        cause = f"was lost: its job {self.name}{where} {reason.rstrip('.')}"
        out_of_memory = self.status.out_of_memory
        while self.workers:
            _, worker = self.workers.popitem()
            worker.end(
                WorkerExit(-signal.SIGKILL, cause, log, True, never_scheduled, out_of_memory)
            )

    def _end(self) -> None:
        if self._ended:
            return
        self._closed = self._ended = True
        self._timer.cancel()
        if self.link:
            del here.edges[f"j{self.name}"]
            self.link.abort()
        if self._files:
            self._files.close()
        self._on_end(self)


def _print(fd: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        write_all(fd, data)


class Poller:
    """The thread that calls a backend's `WorkerJobs`. It knows jobs by Roving's names.

    `on_status(name, status, log)` is called on the I/O thread.
    """

    def __init__(self, jobs: WorkerJobs, on_status: Callable[[str, JobStatus, str], None]) -> None:
        self._jobs, self._on_status = jobs, on_status
        self._ids: dict[str, str] = {}
        self._statuses: dict[str, JobStatus] = {}
        self._unwanted: list[str] = []
        self._last_poll = self._last_news = 0.0
        self._requests: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="roving-poller", daemon=True).start()

    def submit(self, spec: JobSpec, names: list[str]) -> None:
        self._requests.put(lambda: self._submit(spec, names))

    def stop(self, name: str) -> None:
        self._requests.put(lambda: self._unwanted.append(name))

    def id_of(self, name: str) -> str:
        return self._ids.get(name, "")

    def hurry(self) -> None:
        """Poll soon, since something has happened that the engine can explain."""
        self._requests.put(self._reset_pause)

    def suspect(self, host: str) -> None:
        self._requests.put(lambda: self._jobs.suspect(host))

    def call(
        self,
        name: str,
        port: int,
        adopt: Callable[[socket.socket], None],
        wanted: Callable[[], bool],
    ) -> None:
        """Open streams to a job that cannot call the driver, for as long as it has no link."""

        def keep_calling() -> None:
            if stream := self._jobs.stream(self.id_of(name)):
                return loop.call(adopt, stream)
            pause = 0.05
            while wanted() and (job_id := self._ids.get(name)):
                near, far = sockets.pair()
                loop.call(adopt, near)
                try:
                    with loop.private(far):
                        self._jobs.relay(job_id, port, far)
                except OSError as error:
                    trace(f"No stream to the job {name}: {error}")
                except RovingError as error:
                    status = JobStatus("ended", f"cannot be called. {error}", permanent=True)
                    return loop.call(self._on_status, name, status, "")
                time.sleep(pause := min(2 * pause, _LONGEST_BETWEEN_CALLS))
            return None

        threading.Thread(target=keep_calling, name="roving-relay", daemon=True).start()

    def stop_all_and_wait(self) -> None:
        done = threading.Event()
        self._requests.put(lambda: self._stop(list(self._ids)))
        self._requests.put(done.set)
        done.wait(_SHUTDOWN_SECONDS)

    def _run(self) -> None:
        while True:
            try:
                wait = max(0.0, self._next_poll() - time.monotonic()) if self._ids else None
                request = self._requests.get(timeout=wait)
            except queue.Empty:
                request = self._poll
                self._last_poll = time.monotonic()
            try:
                request()
                if self._unwanted and self._requests.empty():  # Jobs often end together.
                    names, self._unwanted = self._unwanted, []
                    self._stop(names)
            except Exception as error:  # An engine that cannot answer says nothing of its jobs.
                notice(f"The {self._jobs.settings.backend} backend failed: {error}")

    def _next_poll(self) -> float:
        shortest, longest = self._jobs.poll_seconds
        pause = min((self._last_poll - self._last_news) / 2, longest)
        return self._last_poll + max(pause, shortest)

    def _reset_pause(self) -> None:
        self._last_news = time.monotonic()

    def _submit(self, spec: JobSpec, names: list[str]) -> None:
        self._reset_pause()
        try:
            self._ids.update(zip(names, self._jobs.submit(spec, len(names)), strict=True))
        except Exception as error:
            refusal = JobStatus("ended", f"was refused. {error}", permanent=True)
            for name in names:
                loop.call(self._on_status, name, refusal, "")

    def _stop(self, names: list[str]) -> None:
        for name in names:
            self._statuses.pop(name, None)
        if ids := [self._ids.pop(name) for name in names if name in self._ids]:
            self._jobs.cancel(ids)

    def _poll(self) -> None:
        statuses = self._jobs.status(list(self._ids.values()))
        for name, job_id in self._ids.items():
            status = statuses.get(job_id)
            if status and status != self._statuses.get(name):
                self._statuses[name] = status
                log = self._jobs.logs(job_id) if status.state == "ended" else ""
                loop.call(self._on_status, name, status, "\n".join(log.splitlines()[-_LOG_LINES:]))


class Jobs:
    """All of a driver's jobs on one backend. Any thread may make it; the I/O thread uses it."""

    def __init__(self, backend: Backend) -> None:
        self._settings = backend.settings
        self._by_name: dict[str, Job] = {}
        self._by_group: defaultdict[GroupOfJob, list[Job]] = defaultdict(list)
        self._refused: weakref.WeakSet[GroupOfJob] = weakref.WeakSet()
        self._explained: weakref.WeakKeyDictionary[GroupOfJob, str] = weakref.WeakKeyDictionary()
        own, self._job_credentials = tls.issue()
        self._listener = JobListener(backend.workers.listen_address(), own, self, backend.settings)
        self._first_port = 0 if self._listener.addresses else secrets.choice(_FORWARDED_PORTS)
        if backend.isolated:
            file_sync.start()
        self._poller = Poller(backend.workers, self._on_status)
        _stdlib.finalize(None, self._poller.stop_all_and_wait, _AFTER_CHILDREN_ARE_JOINED)

    def reserve(self, group: GroupOfJob, size: int) -> None:
        """See that the group's jobs have places for `size` workers in all."""
        places = sum(len(job.workers) + job.free_places for job in self._by_group.get(group, ()))
        if size > places:
            self._submit(group, math.ceil((size - places) / group.workers_per_job))

    def place(self, group: GroupOfJob, worker: WorkerHandle) -> None:
        """Put a worker in a job that has room, or in a new one."""
        roomy = (job for job in self._by_group.get(group, ()) if job.free_places)
        (next(roomy, None) or self._submit(group, 1)[0]).place(worker)

    def release(self, group: GroupOfJob) -> None:
        for job in list(self._by_group.get(group, ())):
            job.release()

    def on_message(self, link: Link, message: Message) -> None:
        """Take a new link's hello. An engine may start a job twice, and only the first counts."""
        job = self._by_name.get(message.get("job", ""))
        if job and not job.link:
            job.connect(link, message["host"])
            if job.group in self._explained:
                self._explain_soon(job.group)
        else:
            link.abort()

    def on_link_closed(self, link: Link) -> None:
        """The link never said which job it was, so there is nothing to undo."""

    def _submit(self, group: GroupOfJob, count: int) -> list[Job]:
        name = here.new_name(f"{here.address.replace('/', '-')}-")
        jobs = [Job(f"{name}-{n}", group, self._on_end, self._poller) for n in range(count)]
        self._by_name.update((job.name, job) for job in jobs)
        self._by_group[group] += jobs
        if group.bundle:
            self._listener.bundles[group.bundle.digest] = group.bundle
        program = join_script.program(
            self._job_credentials,
            self._settings.lost_after,
            group.bundle,
            self._listener.addresses,
            name,
            self._first_port,
            bool(group.role),
        )
        places = group.workers_per_job
        spec = JobSpec(name, program, group.resources.times(places), places, group.role)
        if group in self._refused:  # A pool replaces its workers at once, and would hammer away.
            loop.get().call_later(_SECONDS_AFTER_REFUSAL, self._hand_over, spec, jobs)
        else:
            self._hand_over(spec, jobs)
        loop.get().call_later(_SECONDS_UNEXPLAINED, self._explain, group, "still starting")
        return jobs

    def _hand_over(self, spec: JobSpec, jobs: list[Job]) -> None:
        if any(job.name in self._by_name for job in jobs):
            self._poller.submit(spec, [job.name for job in jobs])
            for job in jobs:
                if job.name not in self._by_name:
                    self._poller.stop(job.name)

    def _on_status(self, name: str, status: JobStatus, log: str) -> None:
        if not (job := self._by_name.get(name)):
            return
        if status.permanent and job.workers and not job.link:
            self._refused.add(job.group)
        if status.state == "pending" and status.reason:
            self._explain_soon(job.group)
        if status.state == "running" and self._first_port and job.status.state != "running":
            port = self._first_port + int(name.rpartition("-")[2])
            self._poller.call(name, port, self._listener.adopt, lambda: job.is_awaited)
        job.on_status(status, log)

    def _explain_soon(self, group: GroupOfJob) -> None:
        loop.get().call_later(_SECONDS_TO_SETTLE, self._explain, group)

    def _explain(self, group: GroupOfJob, otherwise: str = "") -> None:
        """Tell the user why a group's workers are pending, unless that has been said."""
        waiting = [job for job in self._by_group.get(group, ()) if not job.link and job.workers]
        reasons = Counter(filter(None, (job.status.reason for job in waiting)))
        if not waiting or not (reasons or otherwise):
            return
        total = sum(len(job.workers) for job in self._by_group[group])
        pending = sum(len(job.workers) for job in waiting)
        reason = reasons.most_common(1)[0][0] if reasons else otherwise
        kind = f"replicas of {group.role}" if group.role else "workers"
        text = f"{total - pending} of {total} {kind} running, {pending} pending: {reason}"
        if self._explained.get(group) != text:
            self._explained[group] = text
            inform(text)

    def _on_end(self, job: Job) -> None:
        del self._by_name[job.name]
        self._by_group[job.group].remove(job)
        if not self._by_group[job.group]:
            del self._by_group[job.group]
        self._poller.stop(job.name)


class ExternalJobs:
    """Accepts jobs that no backend started: machines that run a join script.

    They have a port and credentials of their own. `on_join(link, hello)` runs on the I/O thread.
    """

    def __init__(
        self, backend: Backend, bundle: Bundle, on_join: Callable[[Link, Message], None]
    ) -> None:
        self._on_join = on_join
        own, theirs = tls.issue()
        listener = JobListener(EVERY_ADDRESS, own, self, backend.settings)
        listener.bundles[bundle.digest] = bundle
        lost_after = backend.settings.lost_after
        self.join_script = join_script.program(theirs, lost_after, bundle, listener.addresses)
        reporting.serve()
        versions.serve()

    def on_message(self, link: Link, hello: Message) -> None:
        if f"j{hello['job']}" in here.edges:
            link.abort()
        else:
            self._on_join(link, hello)

    def on_link_closed(self, link: Link) -> None:
        """The link never said which job it was, so there is nothing to undo."""
