"""The thread that submits, polls and cancels workers' jobs, so a slow engine stalls no link."""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections.abc import Callable

from roving._core import loop
from roving._core.wire import sockets
from roving._errors import QueueFull, RovingError
from roving._messages import notice, trace
from roving.backends import JobSpec, JobStatus, WorkerJobs

_LOG_LINES = 20
_SHUTDOWN_SECONDS = 30
_LONGEST_BETWEEN_CALLS = 5.0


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

    def submit(self, spec: JobSpec, names: list[str], then: Callable[[list[str]], None]) -> None:
        """Submit jobs. `then` is given, on the I/O thread, those that a site's limit left out."""
        self._requests.put(self._stop_unwanted)  # They may hold the room that these need.
        self._requests.put(lambda: loop.call(then, self._submit(spec, names)))

    def stop(self, name: str) -> None:
        self._requests.put(lambda: self._unwanted.append(name))

    def id_of(self, name: str) -> str:
        return self._ids.get(name, "")

    def hurry(self) -> None:
        """Poll soon, since something has happened that the engine can explain."""
        self._requests.put(self._reset_pause)

    def poll_now(self) -> None:
        self._requests.put(self._poll)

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
            try:
                request()
                if self._requests.empty():  # Jobs often end together.
                    self._stop_unwanted()
            except Exception as error:  # An engine that cannot answer says nothing of its jobs.
                notice(f"The {self._jobs.settings.backend} backend failed: {error}")

    def _next_poll(self) -> float:
        shortest, longest = self._jobs.poll_seconds
        pause = min((self._last_poll - self._last_news) / 2, longest)
        return self._last_poll + max(pause, shortest)

    def _reset_pause(self) -> None:
        self._last_news = time.monotonic()

    def _submit(self, spec: JobSpec, names: list[str]) -> list[str]:
        try:
            ids = self._jobs.submit(spec, len(names))
        except QueueFull as error:
            trace(f"The jobs {spec.name} must wait. {error}")
            return names
        except Exception as error:
            refusal = JobStatus("ended", f"was refused. {error}", permanent=True)
            for name in names:
                loop.call(self._on_status, name, refusal, "")
            return []
        if ids:
            self._ids.update(zip(names, ids, strict=False))
            self._reset_pause()
        return names[len(ids) :]

    def _stop_unwanted(self) -> None:
        names, self._unwanted = self._unwanted, []
        self._stop(names)

    def _stop(self, names: list[str]) -> None:
        for name in names:
            self._statuses.pop(name, None)
        if ids := [self._ids.pop(name) for name in names if name in self._ids]:
            self._jobs.cancel(ids)

    def _poll(self) -> None:
        self._last_poll = time.monotonic()
        statuses = self._jobs.status(list(self._ids.values())) if self._ids else {}
        for name, job_id in self._ids.items():
            status = statuses.get(job_id)
            if status and status != self._statuses.get(name):
                self._statuses[name] = status
                log = self._jobs.logs(job_id) if status.state == "ended" else ""
                loop.call(self._on_status, name, status, "\n".join(log.splitlines()[-_LOG_LINES:]))
