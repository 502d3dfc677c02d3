"""The thread that talks to a backend, so that a slow engine never stalls the I/O thread."""

import queue
import socket
import threading
import time
from collections.abc import Callable

from roving._backends.base import Backend, JobSpec, JobStatus
from roving._driver import loop
from roving._errors import RovingError
from roving._notices import notice, trace
from roving._wire import sockets

_LOG_LINES = 20
_SHUTDOWN_SECONDS = 30
_LONGEST_BETWEEN_CALLS = 5.0


class Engine:
    """Knows jobs by Roving's names. `on_status(name, status, log)` is called on the I/O thread."""

    def __init__(self, backend: Backend, on_status: Callable[[str, JobStatus, str], None]) -> None:
        self._backend, self._on_status = backend, on_status
        self._ids: dict[str, str] = {}
        self._statuses: dict[str, JobStatus] = {}
        self._unwanted: list[str] = []
        self._last_look = self._last_news = 0.0
        self._requests: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="roving-engine", daemon=True).start()

    def submit(self, spec: JobSpec, names: list[str]) -> None:
        self._requests.put(lambda: self._submit(spec, names))

    def stop(self, name: str) -> None:
        self._requests.put(lambda: self._unwanted.append(name))

    def id_of(self, name: str) -> str:
        return self._ids.get(name, "")

    def hurry(self) -> None:
        """Something has happened that the engine can explain."""
        self._requests.put(self._note_news)

    def suspect(self, host: str) -> None:
        self._requests.put(lambda: self._backend.suspect(host))

    def call(
        self,
        name: str,
        port: int,
        adopt: Callable[[socket.socket], None],
        wanted: Callable[[], bool],
    ) -> None:
        """Open streams to a job that cannot call the driver, for as long as it has no link."""

        def keep_calling() -> None:
            if stream := self._backend.stream(self.id_of(name)):
                return loop.call(adopt, stream)
            pause = 0.05
            while wanted() and (job_id := self._ids.get(name)):
                near, far = sockets.pair()
                loop.call(adopt, near)
                try:
                    with loop.private(far):
                        self._backend.relay(job_id, port, far)
                except OSError as error:
                    trace(f"No stream to the job {name}: {error}")
                except RovingError as error:
                    status = JobStatus("ended", f"cannot be called. {error}", hopeless=True)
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
                wait = max(0.0, self._next_look() - time.monotonic()) if self._ids else None
                request = self._requests.get(timeout=wait)
            except queue.Empty:
                request = self._look
                self._last_look = time.monotonic()
            try:
                request()
                if self._unwanted and self._requests.empty():  # Jobs often end together.
                    names, self._unwanted = self._unwanted, []
                    self._stop(names)
            except Exception as error:  # An engine that cannot answer says nothing of its jobs.
                notice(f"The {self._backend.settings.backend} backend failed: {error}")

    def _next_look(self) -> float:
        pause = min(
            (self._last_look - self._last_news) / 2, self._backend.most_seconds_between_looks
        )
        return self._last_look + max(pause, self._backend.seconds_between_looks)

    def _note_news(self) -> None:
        self._last_news = time.monotonic()

    def _submit(self, spec: JobSpec, names: list[str]) -> None:
        self._note_news()
        try:
            self._ids.update(zip(names, self._backend.submit(spec, len(names)), strict=True))
        except Exception as error:
            refusal = JobStatus("ended", f"was refused. {error}", hopeless=True)
            for name in names:
                loop.call(self._on_status, name, refusal, "")

    def _stop(self, names: list[str]) -> None:
        for name in names:
            self._statuses.pop(name, None)
        if ids := [self._ids.pop(name) for name in names if name in self._ids]:
            self._backend.stop(ids)

    def _look(self) -> None:
        statuses = self._backend.watch(list(self._ids.values()))
        for name, job_id in self._ids.items():
            status = statuses.get(job_id)
            if status and status != self._statuses.get(name):
                self._statuses[name] = status
                log = self._backend.logs(job_id) if status.state == "ended" else ""
                loop.call(self._on_status, name, status, "\n".join(log.splitlines()[-_LOG_LINES:]))
