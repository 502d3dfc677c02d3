"""The driver's side of one job, from its submission to its end. Runs on the I/O thread."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from roving._backends.base import JobStatus
from roving._backends.errands import write_all
from roving._driver import loop, reporting
from roving._driver.children import Ending, Launch
from roving._driver.file_sync import JobFiles
from roving._driver.link import Link, Message
from roving._driver.node import here
from roving._driver.worker import Worker
from roving._variables import RUN_DIR
from roving._wording import describe_exit

if TYPE_CHECKING:
    from roving._driver.engine import Engine
    from roving._driver.team import Team

_PINGS_BEFORE_LOST = 10
# Long enough for a pool to put a new worker in a dead one's place.
_SECONDS_EMPTY = 1.0
_SECONDS_FOR_ENGINES_REASON = 5.0


class Job:
    def __init__(
        self,
        name: str,
        team: Team,
        on_end: Callable[[Job], None] = lambda job: None,
        engine: Engine | None = None,
    ) -> None:
        settings = team.backend.settings
        self.name, self.team, self._places = name, team, team.workers_per_job
        self.workers: dict[str, Worker] = {}
        self.link: Link | None = None
        self._settings, self._on_end, self._engine = settings, on_end, engine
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
        return self._engine.id_of(self.name) if self._engine else ""

    @property
    def is_awaited(self) -> bool:
        return not (self.link or self._ended)

    def place(self, worker: Worker) -> None:
        self.workers[worker.name], worker.job = worker, self
        if self._ended:
            self._lose("had left")
        elif self.link and self._is_ready:
            worker.host = self._host
            self.link.send("start", worker=worker.name, launch=self._launch_of(worker))

    def _launch_of(self, worker: Worker) -> Launch:
        """An empty `RUN_DIR` asks for the job's own. A script's is in the working folder."""
        parcel, launch = self.team.parcel, worker.launch
        if not parcel or parcel.is_in_place or (parcel.root and RUN_DIR not in os.environ):
            return launch
        return launch._replace(environment={RUN_DIR: "", **launch.environment})

    def update_files(self, since: float, then: Callable[[], object]) -> None:
        """Call `then` once the job has the files that the driver had at `since`."""
        if self._files:
            self._files.update(since, then)
        else:
            then()

    def send_signal(self, worker: Worker, number: int) -> None:
        if worker.name not in self.workers:
            return
        if self.link and self._is_ready:
            self.link.send("signal", worker=worker.name, number=number)
        else:
            self._worker_ended(worker.name, Ending(-number, describe_exit(-number)))

    def release(self) -> None:
        self._wanted = False
        self._end_if_empty()

    def connect(self, link: Link, host: str) -> None:
        link.owner, self.link, self._host = self, link, host
        here.edges[f"j{self.name}"] = link
        self._timer.cancel()
        self._ping()
        if self.team.parcel or self.team.role:
            replica = next(iter(self.workers.values()), None) if self.team.role else None
            name = replica.title if replica else self.name
            self._files = JobFiles(self.team, link, name)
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
                self._worker_ended(name, Ending(*ending))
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
        if self._engine:
            self._engine.hurry()
        cause = "closed its connection"
        self._timer = loop.get().call_later(_SECONDS_FOR_ENGINES_REASON, self._lose, cause)

    def on_status(self, status: JobStatus, log: str) -> None:
        self.status = status
        self._host = self._host or status.host
        if status.state == "ended":
            self._lose(status.reason, log, never_scheduled=status.hopeless and not self.link)

    def _ping(self) -> None:
        """Counts pings, not seconds, so that a pause of the driver's own is not held against it."""
        assert self.link
        self._silent_pings = 0 if self.link.heard else self._silent_pings + 1
        self.link.heard = False
        if self._silent_pings >= _PINGS_BEFORE_LOST:
            if self._engine:
                self._engine.suspect(self._host)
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

    def _worker_ended(self, name: str, ending: Ending) -> None:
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
        while self.workers:
            _, worker = self.workers.popitem()
            worker.end(Ending(-signal.SIGKILL, cause, log, True, never_scheduled))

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
