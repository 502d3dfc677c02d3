"""`Process`, which runs a function in a worker on the backend in force."""

from __future__ import annotations

import contextlib
import functools
import signal
import socket
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess, active_children, current_process, parent_process
from typing import TYPE_CHECKING

from roving import _stdlib
from roving._config import resources as _resources
from roving._core import loop, start_method
from roving._core.state import spawn_data

if TYPE_CHECKING:
    from roving._core.state.capture import Inheritance
    from roving._core.worker_group import WorkerGroup
    from roving._core.worker_handle import WorkerHandle

__all__ = ["BaseProcess", "Process", "active_children", "current_process", "parent_process"]

_SECONDS_TO_OBEY_AT_EXIT = 5.0

# The next `start` lets go of these, since on the I/O thread that could run their finalizers.
_ended: list[weakref.ref[Process]] = []


class Process(_stdlib.ProcessBase):
    """A `multiprocessing.Process` that runs on the backend in force, here or on a cluster.

    `start` never waits: until a remote job runs, the process is alive and its `pid` is None. A
    process never outlives its parent, and a daemon may have children. Decorate `target` with `meta`
    to say what it needs.

    Args:
        group: Must be None, as in the standard library.
        target: The function to call in the process. A subclass may override `run` instead.
        name: The name by which messages refer to the process.
        args: The positional arguments of `target`.
        kwargs: The keyword arguments of `target`.
        daemon: Terminate the process when its parent exits, in place of waiting for it.

    Example:
        >>> results = roving.Queue()
        >>> process = roving.Process(target=results.put, args=("hello",))
        >>> process.start()
        >>> results.get()
        'hello'
        >>> process.join()
        >>> process.exitcode
        0
    """

    _method: str | None = None
    """The process's start method, if that is not the default one."""
    _is_replaced = False
    """Whether another takes its place if it dies, so that a wait for what it holds goes on."""

    def start(self) -> None:
        """Start the process, without waiting for it to be scheduled.

        Raises:
            AssertionError: It has been started before.
            RovingError: The backend cannot start it.
        """
        self._start_with(self._Popen)

    def interrupt(self) -> None:
        """Send the process SIGINT, which by default raises `KeyboardInterrupt` in it.

        Raises:
            ValueError: The process has been closed.
        """
        if self.is_alive():
            self._popen.interrupt()

    def _start_in(self, worker_group: WorkerGroup, shared: Inheritance | None = None) -> None:
        self._start_with(lambda process: _WorkerPopen(process, worker_group, shared))

    def _start_with(self, popen: Callable[[BaseProcess], object]) -> None:
        with contextlib.suppress(IndexError):
            while True:
                _stdlib.forget_child(_ended.pop()())
        super()._start_with(popen)
        self._worker.when_ended(functools.partial(_ended.append, weakref.ref(self)))

    @staticmethod
    def _Popen(process: BaseProcess) -> _WorkerPopen:
        """Start `process`. The standard library calls this too, if its start method is `roving`."""
        from roving._core.worker_group import WorkerGroup

        worker_group = WorkerGroup(
            _resources.of(_stdlib.target_of(process)) or _resources.Resources()
        )
        if isinstance(process, Process):
            worker_group.variables = process._first_variables(worker_group)
        try:
            return _WorkerPopen(process, worker_group)
        finally:
            worker_group.close()

    def _first_variables(self, worker_group: WorkerGroup) -> dict[str, str]:
        """Environment variables that the process must have before it loads any of the program."""
        return {}

    @property
    def _worker(self) -> WorkerHandle:
        return self._popen.worker  # type: ignore[no-any-return]


class ForkProcess(Process):
    """A process that inherits the program's state, whatever the default start method is."""

    _method = "fork"


class SpawnProcess(Process):
    """A process that runs the script again, and inherits only its arguments."""

    _method = "spawn"


class ForkServerProcess(Process):
    """A process that behaves as a `SpawnProcess`, since Roving has no fork server."""

    _method = "forkserver"


class _WorkerPopen:
    """A started worker, behind the interface that `BaseProcess` expects of its `Popen`."""

    def __init__(
        self, process: BaseProcess, worker_group: WorkerGroup, shared: Inheritance | None = None
    ) -> None:
        self._sentinel: socket.socket | None = None
        inherits = start_method.inherits(getattr(process, "_method", None))
        data = spawn_data.SpawnData(process, worker_group, inherits, shared)
        try:
            self.worker = worker_group.start(
                process.name, "roving._core.worker_main", list(data.endpoint)
            )
        except BaseException:
            data.withdraw()
            raise
        self.worker.is_replaced = getattr(process, "_is_replaced", False)
        if not self.worker.is_replaced:
            for reference in data.references:
                reference.recipient = self.worker
        self.worker.when_ended(data.withdraw)

    @property
    def pid(self) -> int | None:
        return self.worker.pid

    @property
    def sentinel(self) -> int:
        if self._sentinel is None:
            self._sentinel, other_end = socket.socketpair()
            self.worker.when_ended(loop.private(other_end).close)
        return self._sentinel.fileno()

    def poll(self) -> int | None:
        ending = self.worker.ending
        return None if ending is None else ending.exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        self.worker.wait(timeout)
        return self.poll()

    def interrupt(self) -> None:
        self.worker.send_signal(signal.SIGINT)

    def terminate(self) -> None:
        self.worker.send_signal(signal.SIGTERM)
        if _stdlib.is_exiting():  # The standard library would wait for it for ever.
            loop.call(loop.get().call_later, _SECONDS_TO_OBEY_AT_EXIT, self.kill)

    def kill(self) -> None:
        self.worker.send_signal(signal.SIGKILL)

    def close(self) -> None:
        if self._sentinel:
            self._sentinel.close()

    __del__ = close
