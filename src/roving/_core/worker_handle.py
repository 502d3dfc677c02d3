"""The driver's handle on one worker, wherever it runs."""

from __future__ import annotations

import os
import re
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from roving._core import loop, usage
from roving._core.routing import here
from roving._core.spawn import Child, Launch, WorkerExit
from roving._messages import trace

if TYPE_CHECKING:
    from roving._bundle.bundle import Bundle
    from roving._core.link import Link
    from roving.backends import Backend, JobStatus, Resources


class GroupOfWorker(Protocol):
    """What workers and jobs need of the `WorkerGroup` that started them."""

    backend: Backend
    bundle: Bundle | None
    role: str
    resources: Resources
    workers_per_job: int


class JobOfWorker(Protocol):
    """The job in which a worker is placed, as the worker's handle and its owner use it."""

    name: str
    status: JobStatus
    link: Link | None

    @property
    def id(self) -> str: ...
    def send_signal(self, worker: WorkerHandle, number: int) -> None: ...
    def update_files(self, since: float, then: Callable[[], object]) -> None: ...


class WorkerHandle:
    """A worker as its parent sees it: a child on this host, or a place in a job."""

    def __init__(self, title: str, launch: Launch, worker_group: GroupOfWorker) -> None:
        self.title, self.launch, self.worker_group = title, launch, worker_group
        self.name = here.new_name("w")
        self.pid: int | None = None
        self.host = socket.gethostname()
        self.job: JobOfWorker | None = None
        self._child: Child | None = None
        self.tasks_done = 0
        self.ready_since = self.busy_since = self.busy_seconds = 0.0
        """A pool keeps these times up to date, by `time.perf_counter`."""
        self.ending: WorkerExit | None = None
        self.is_replaced = False
        """Whether its owner starts another if it dies, as a pool does."""
        self.is_draining = False
        self.on_drain: Callable[[], object] = lambda: None
        self.on_news: Callable[[str, dict[str, Any]], object] = lambda kind, fields: None
        self.facts: dict[str, object] = {}
        """Fields that its owner adds to `report`, or overrides in it."""
        self._ended = threading.Event()
        self._callbacks: list[Callable[[], object]] = []
        trace(f"{title} is starting.")

    def __str__(self) -> str:
        return self.title if self.pid is None else f"{self.title} (pid {self.pid} on {self.host})"

    def start_as_child(self) -> None:
        """Start the worker on this host, in place of placing it in a job."""
        self._child = Child(
            self.name, self.launch, self.worker_group.backend.settings.lost_after, self.end
        )
        self.pid = self._child.process.pid
        if not usage.is_counted_as_a_whole():
            cpus, gpus, _ = self.worker_group.resources
            self.when_ended(usage.Holding(cpus or 1, gpus or 0).release)

    def send_signal(self, number: int) -> None:
        if self._child:
            self._child.send_signal(number)
        else:  # It is given its job on the I/O thread, before this runs there.
            loop.call(self._signal_in_job, number)

    def _signal_in_job(self, number: int) -> None:
        if self.job:
            self.job.send_signal(self, number)

    def exit_message(self) -> str:
        """Return a sentence that says how the worker ended, with its last traceback if any."""
        assert self.ending
        if words := self.ending.last_traceback:
            if advice := self.advice(words):
                words = f"{words.rstrip()}\n{advice}"
            return f"{self} {self.ending.cause} after this error:\n\n{words}"
        return f"{self} {self.ending.cause}."

    def advice(self, error: str) -> str:
        """Return what the driver can add to `error`: why the job lacks what the driver has."""
        backend, bundle = self.worker_group.backend, self.worker_group.bundle
        unset = re.findall(r"in __getitem__\n(?: .*\n)*KeyError: '(\w+)'", error)
        if bundle and unset and (name := unset[-1]) in os.environ:
            return (
                f"The driver has the variable {name}, but a job gets only those that you name. "
                f"Give --secret {name}, or set ROVING_SECRET={name}. If it is no secret, use `env`."
            )
        if bundle and (files := re.findall(r"No such file or directory: '([^']+)'$", error, re.M)):
            return _explain_missing_file(files[-1], bundle.root)
        missing = re.findall(r"No module named '([\w.]+)'", error)
        if not (bundle and missing):
            return ""
        from roving._bundle.requirements import explain_missing_module

        remedy = backend.remedy_for_packages()
        return explain_missing_module(
            missing[-1], "The driver", backend.settings.image, bundle.root, remedy
        )

    def drain(self) -> None:
        """Tell its owner to give it no more work, since its job is near its time limit."""
        self.is_draining = True
        self.on_drain()

    def seconds_busy(self, now: float) -> float:
        since = self.busy_since  # Another thread may clear it.
        return self.busy_seconds + (now - since if since else 0)

    def report(self) -> dict[str, object]:
        """Return the worker's row in `roving status`."""
        busy = self.seconds_busy(now := time.perf_counter())
        if self.ready_since:
            state = "busy" if self.busy_since else "idle"
        else:
            state = "running" if self.pid else "pending"
        return {
            "name": self.title,
            "job": self.job.name if self.job else "",
            "job_id": self.job.id if self.job else "",
            "host": self.host if self.pid else "",
            "pid": self.pid,
            "state": state,
            "reason": self.job.status.reason if self.job and not self.pid else "",
            "tasks_done": self.tasks_done if self.ready_since else None,
            "busy_share": round(busy / (now - self.ready_since), 3) if self.ready_since else None,
            **self.facts,
        }

    def wait(self, timeout: float | None = None) -> WorkerExit | None:
        self._ended.wait(timeout)
        return self.ending

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Call `callback` once: on the I/O thread, or now if the worker has ended already."""
        self._callbacks.append(callback)
        if self.ending:
            self._call_back()

    def end(self, ending: WorkerExit) -> None:
        if self.ending is None:
            self.ending = ending
            trace(self.exit_message())
            self._call_back()
            self._ended.set()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop()
            except IndexError:
                return
            callback()


def _explain_missing_file(path: str, root: str | None) -> str:
    """Say why a job lacks a file, if the driver has it. `root` is the folder that was shipped."""
    if root and (in_copy := path.partition("/code/")[2]) and not os.path.exists(path):
        path = os.path.join(root, in_copy)
    if not os.path.exists(path):
        return ""
    return (
        f"The driver has {path}, but a job has only a copy of the working folder. If the file is "
        "ignored, name it in the setting `include`. If it is in the run folder or outside the "
        "working folder, move it or put it on a volume. If a library or another program opens it, "
        "call `os.stat` on it first, since files that are large or many are sent only when Python "
        "asks for them."
    )
