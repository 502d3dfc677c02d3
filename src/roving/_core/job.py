"""One workers' job as its driver sees it, from the request for it to its end.

A `Job` is used only on the I/O thread.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from roving._core import loop, reporting, usage
from roving._core.file_sync import JobFiles
from roving._core.link import Link, Message
from roving._core.poller import Poller
from roving._core.routing import here
from roving._core.spawn import Launch, WorkerExit
from roving._core.worker_handle import GroupOfWorker, WorkerHandle
from roving._messages import describe_exit
from roving._runner.disk import write_all
from roving._variables import RUN_DIR
from roving.backends import JobStatus, Resources

_PINGS_BEFORE_LOST = 10
# Long enough for a pool to put a new worker in a dead one's place.
_SECONDS_EMPTY = 1.0
_LEAST_SECONDS_FOR_ENGINES_REASON = 5.0
_SECONDS_QUEUED = 7 * 86400.0


class Job:
    """One job: its places for workers, and its link once its supervisor has called."""

    def __init__(
        self,
        name: str,
        group: GroupOfWorker,
        on_end: Callable[[Job], None] = lambda job: None,
        poller: Poller | None = None,
    ) -> None:
        settings = group.backend.settings
        self.name, self.group, self.places = name, group, group.workers_per_job
        self.resources = group.resources.times(self.places)
        self.granted: Resources | None = None
        """What the engine charges for it, if that is known and may differ from `resources`."""
        self.workers: dict[str, WorkerHandle] = {}
        self.link: Link | None = None
        self._settings, self._on_end, self._poller = settings, on_end, poller
        self.host = ""
        self._last_worker: WorkerHandle | None = None
        self._files: JobFiles | None = None
        self._requested = self._left_queue_at = time.time()
        self._holding: usage.Holding | None = None
        self._is_ready = False
        self.status = JobStatus("pending")
        self._silent_pings = 0
        self._wanted = True
        self._closed = self._has_hung_up = self._ended = False
        self._timer = loop.get().call_later(settings.start_timeout, self._give_up)
        self._end_if_empty_later()

    @property
    def free_places(self) -> int:
        return 0 if self._closed else self.places - len(self.workers)

    @property
    def id(self) -> str:
        return self._poller.id_of(self.name) if self._poller else ""

    @property
    def is_awaited(self) -> bool:
        return not (self.link or self._ended)

    @property
    def is_of_pool(self) -> bool:
        return bool(self._last_worker and self._last_worker.is_replaced)

    def place(self, worker: WorkerHandle) -> None:
        self.workers[worker.name], worker.job = worker, self
        self._last_worker = worker
        if self._ended:
            self._lose("had left")
        elif self.link and self._is_ready:
            worker.host = self.host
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

    def connect(self, link: Link, host: str, age: float = 0) -> None:
        """Adopt the link from a job that began `age` seconds ago, and start its workers."""
        self._count(min(age, time.time() - self._requested))
        link.owner, self.link, self.host = self, link, host
        here.edges[f"j{self.name}"] = link
        self._timer.cancel()
        self._ping()
        if self.group.bundle or self.group.role:
            replica = next(iter(self.workers.values()), None) if self.group.role else None
            name = replica.title if replica else self.name
            self._files = JobFiles(self.group, link, name)
            link.on_files = self._files.take
        self.update_files(self._requested, self._start_workers)

    def _count(self, age: float = 0) -> None:
        """Count what a running job holds towards the run's core-hours."""
        backend = self.group.backend
        is_inside = self._poller and (backend.is_here or backend.workers.inside_drivers_job)
        if is_inside and usage.is_counted_as_a_whole():
            return
        asked = self.resources._replace(cpu=self.resources.cpu or self.places)
        cpus, gpus, _ = self.granted.or_else(asked) if self.granted else asked
        self._holding = self._holding or usage.Holding(cpus or 0, gpus or 0)
        self._holding.correct(cpus or 0, gpus or 0, time.monotonic() - age)

    def _start_workers(self) -> None:
        self._is_ready, bundle = True, self.group.bundle
        if self.link and bundle and not (bundle.is_in_place or self.group.role):
            self.link.files = self._files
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
        """Wait for the engine to say why, since that decides whether a task is to blame."""
        if self._ended:
            return
        self._closed = self._has_hung_up = True
        self._timer.cancel()
        seconds = _LEAST_SECONDS_FOR_ENGINES_REASON
        if self._poller:
            self._poller.hurry()
            seconds = max(seconds, self._settings.lost_after)
        self._timer = loop.get().call_later(seconds, self._lose, "closed its connection")

    def on_status(self, status: JobStatus, log: str = "") -> None:
        if self.status.queued:
            self._left_queue_at = time.time()
        self.status = status
        self.host = self.host or status.host
        self.granted = status.granted or self.granted
        if status.state == "running" or self._holding:
            self._count()
        if status.state == "ended":
            self._lose(status.reason, log, status.permanent and not self.link)

    def _ping(self) -> None:
        """Ping the job. Silence is counted in pings, which forgives a pause of the driver's."""
        assert self.link
        self._silent_pings = 0 if self.link.heard else self._silent_pings + 1
        self.link.heard = False
        if self._silent_pings >= _PINGS_BEFORE_LOST:
            if self._poller:
                self._poller.suspect(self.host)
            self._lose(f"did not answer for {self._settings.lost_after:g} s (`lost_after`)")
            return
        self.link.send("ping")
        if self._files and self.link.files:
            self._files.refresh()
        seconds = self._settings.lost_after / _PINGS_BEFORE_LOST
        self._timer = loop.get().call_later(seconds, self._ping)

    def _give_up(self) -> None:
        """End a job that has not called. Only a timeout that the user set covers its queueing."""
        seconds = self._settings.start_timeout
        if seconds == self.group.backend.start_timeout:
            since = self._left_queue_at
            if self.status.queued:
                since, seconds = self._requested, max(seconds, _SECONDS_QUEUED)
            if (left := since + seconds - time.time()) > 0:
                pause = min(left, self._settings.start_timeout)
                self._timer = loop.get().call_later(pause, self._give_up)
                return
        state = ": ".join(filter(None, (self.status.state, self.status.reason)))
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
        # A job that is cancelled may report its workers' ends first. The user is still told why.
        if not (self.workers or (self._wanted and self._has_hung_up)):
            self._end()

    def _lose(self, reason: str, log: str = "", never_scheduled: bool = False) -> None:
        self._end()
        where = f" on {self.host}" if self.host else ""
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
        if self._holding:
            self._holding.release()
        self._on_end(self)
        self._last_worker = None  # Break the reference cycle.


def _print(fd: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        write_all(fd, data)
