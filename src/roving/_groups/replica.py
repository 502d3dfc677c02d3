"""The group controller's handle on one replica: its job, its output, and how it ended.

The replica agent's messages arrive on the I/O thread, where each goes to the method `_on_KIND`.
"""

import contextlib
import math
import re
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from roving._core import loop, reporting
from roving._core.worker_group import WorkerGroup
from roving._core.worker_handle import WorkerHandle
from roving._errors import RovingError
from roving._groups.spec import Role
from roving._messages import describe_container_exit, notice
from roving._runner.disk import write_all

_LAST_LINES = 12
_LONGEST_LINE = 64 << 10
_TRACEBACK = b"Traceback (most recent call last)"
# A traceback that is older, or that is followed by ordinary output, was caught and survived.
SECONDS_OF_DYING = 20.0

_unwritten_metrics = bytearray()
_metrics_lock = threading.Lock()


class ReplicaExit(NamedTuple):
    """How a replica's command ended."""

    status: int
    """The exit status, as a shell gives it."""
    cause: str
    """The rest of a sentence that begins with the replica's name."""
    was_killed: bool = False
    was_halted: bool = False
    was_lost: bool = False
    is_permanent: bool = False
    """Whether another attempt would end in the same way."""

    @property
    def is_failure(self) -> bool:
        return bool(self.status) and not self.was_halted


class Replica:
    """One replica of a role. Its job outlives an attempt, and the rest of its state does not."""

    def __init__(
        self, name: str, role: Role, worker_group: WorkerGroup, on_change: Callable[[], object]
    ) -> None:
        self.name, self.role, self.worker_group = name, role, worker_group
        self._on_change = on_change
        self._worker: WorkerHandle | None = None
        self._unfinished = {1: b"", 2: b""}
        self._metrics = b""
        self.has_listened = False
        self.calls: set[tuple[int, int]] = set()
        """The local and remote port of each of its connections."""
        self._forget_attempt()

    def __str__(self) -> str:
        return f"{self.name} on {self.host}" if self.host else self.name

    @property
    def host(self) -> str:
        return self._worker.host if self._worker and self._worker.pid else ""

    @property
    def has_job(self) -> bool:
        return bool(self._worker and not self._worker.ending)

    @property
    def why_pending(self) -> str:
        return str(self._worker and self._worker.report()["reason"])

    @property
    def failed_at(self) -> float:
        """When the replica failed: at its last traceback if that was recent, or else at its exit.

        Its peers fail within moments, and may be quicker to exit.
        """
        is_its_last = self.ended_at - self.traceback_at < SECONDS_OF_DYING
        return self.traceback_at if is_its_last else self.ended_at

    def _forget_attempt(self) -> None:
        self.endpoint: dict[str, Any] | None = None
        self.reached: list[list[str]] | None = None
        self.exit: ReplicaExit | None = None
        self.is_running = False
        self._prepared_since = 0.0
        self.ended_at = 0.0
        self.traceback_at = -math.inf
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)

    def begin_attempt(self) -> None:
        """Start a job, or reuse the last attempt's so that a restart waits in no queue."""
        self._forget_attempt()
        if not self.has_job:
            self._worker = worker = self.worker_group.start(
                self.name, "", self.role.command, self.role.env
            )
            worker.facts["job"], worker.on_news = self.name, self._on_message
            worker.when_ended(self._on_lost)

    def send(self, kind: str, **fields: object) -> None:
        """Send a message to the replica's agent, if it is connected."""

        def send_on_link() -> None:
            if self._worker and self._worker.job and self._worker.job.link:
                self._worker.job.link.send(kind, **fields)

        loop.call(send_on_link)

    def prepare(self, since: float, **fields: object) -> None:
        """Ask the agent to prepare, once its job has the files that the group had at `since`."""
        self._prepared_since = since

        def send_prepare() -> None:
            if self._prepared_since == since:  # Otherwise another attempt has begun.
                self.send("prepare", **fields)

        def update() -> None:
            if self._worker and self._worker.job:
                self._worker.job.update_files(since, send_prepare)

        loop.call(update)

    def run(self, **fields: object) -> None:
        self.is_running = True
        self._set_state("running")
        self.send("run", **fields)

    def release(self) -> None:
        """End the replica's job."""
        if self._worker and self.has_job:
            self._worker.send_signal(signal.SIGKILL)

    def _set_state(self, state: str) -> None:
        assert self._worker
        self._worker.facts["state"] = state

    def _on_message(self, kind: str, fields: dict[str, Any]) -> None:
        getattr(self, f"_on_{kind}")(**fields)
        if kind not in ("printed", "logged"):
            self._on_change()

    def _on_prepared(self, endpoint: dict[str, Any]) -> None:
        self._set_state("waiting")
        self.endpoint = endpoint

    def _on_refused(self, reason: str) -> None:
        self._end(ReplicaExit(2, f"could not start: {reason.rstrip('.')}", is_permanent=True))

    def _on_reached(self, addresses: list[list[str]]) -> None:
        self.reached = addresses

    def _on_listened(self) -> None:
        self.has_listened = True

    def _on_called(self, calls: list[list[int]]) -> None:
        self.calls = self.calls | {(near, far) for near, far in calls}

    def _on_ending(self) -> None:
        self.ended_at = time.monotonic()

    def _on_exited(self, code: int, was_halted: bool, out_of_memory: bool) -> None:
        status = 128 - code if code < 0 else code
        cause = describe_container_exit(status, out_of_memory and status == 128 + signal.SIGKILL)
        if status == 128 + signal.SIGILL and self.endpoint and self.endpoint["cpu"]:
            cause += f". That machine has: {self.endpoint['cpu']}"
        self._set_state("stopped" if was_halted else "failed" if status else "finished")
        self._end(ReplicaExit(status, cause, 128 < status < 160, was_halted))

    def _on_lost(self) -> None:
        ending = self._worker and self._worker.ending
        assert ending
        if not self.exit:
            self.last_lines.extend(ending.last_traceback.splitlines())
            cause = re.sub(r"^was lost: its job \S+( on \S+)?", "was lost: its job", ending.cause)
            self._end(
                ReplicaExit(
                    1, cause, was_killed=True, was_lost=True, is_permanent=ending.never_scheduled
                )
            )
        self._on_change()

    def _end(self, ending: ReplicaExit) -> None:
        traceback_at = self.traceback_at
        for fd, rest in self._unfinished.items():
            self._print(fd, b"\n" if rest else b"")
        self.traceback_at = traceback_at  # What is printed now was written earlier.
        self.ended_at = self.ended_at or time.monotonic()
        self.exit, self.is_running = ending, False

    def _on_printed(self, fd: int, text: str) -> None:
        reporting.keep_output(self.name, data := text.encode("latin-1"))
        self._print(fd, data)

    def _print(self, fd: int, data: bytes) -> None:
        """Print output in whole lines, so that replicas do not break into each other's."""
        lines = (self._unfinished[fd] + data).splitlines(keepends=True)
        self._unfinished[fd] = b""
        if lines and not lines[-1].endswith((b"\n", b"\r")):
            if len(lines[-1]) < _LONGEST_LINE:
                self._unfinished[fd] = lines.pop()
            else:
                lines[-1] += b"\n"
        if any(_TRACEBACK in line for line in lines):
            self.traceback_at = time.monotonic()
        elif lines and fd == 1:
            self.traceback_at = -math.inf
        recent = (line.decode(errors="replace").rstrip()[:300] for line in lines[-_LAST_LINES:])
        self.last_lines.extend(filter(None, recent))
        prefix = f"[{self.name}] ".encode()
        with contextlib.suppress(OSError):
            write_all(fd, b"".join(prefix + line for line in lines))

    def _on_logged(self, text: str) -> None:
        lines, end, self._metrics = (self._metrics + text.encode("latin-1")).rpartition(b"\n")
        write_metrics(lines + end)


def write_metrics(lines: bytes = b"") -> None:
    """Append replicas' lines to the run's metrics.

    Lines that the disk refuses wait for the next call, since `roving.log` has already returned.
    """
    try:
        with _metrics_lock:
            _unwritten_metrics.extend(lines)
            if _unwritten_metrics:
                reporting.append_metrics(_unwritten_metrics)
    except RovingError as error:
        notice(str(error))
