"""Workers on this host: started, signalled and reaped, by a driver or by a supervisor alike.

A worker dies with its parent, which holds the other end of a pipe and never writes to it.
"""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from roving._core import loop, routing
from roving._core.routing import here
from roving._core.wire import sockets
from roving._cpus import cap_threads
from roving._interpreter import python_command
from roving._messages import describe_exit

KERNEL_CAN_KILL = hasattr(fcntl, "F_SETSIG")


def die_with_parent(fd: int) -> None:
    """Have this process killed once the pipe `fd`, whose other end its parent holds, closes."""
    os.set_inheritable(fd, False)
    if not KERNEL_CAN_KILL:
        threading.Thread(target=_wait, args=(fd,), name="roving-parent-pipe", daemon=True).start()
        return
    # The kernel sends the signal, so it works even in a long call that holds the GIL.
    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(fd)
    if poll.poll(0):
        _die()


def _wait(fd: int) -> None:
    os.read(fd, 1)
    _die()


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


HAS_PIDFD = hasattr(os, "pidfd_open")
_POLL_SECONDS = 0.01
_CHECKS_BEFORE_LOST = 10


class Launch(NamedTuple):
    """How to start a worker. It crosses links as JSON."""

    module: str
    arguments: list[str]
    executable: str | None
    flags: list[str]
    folder: str
    environment: dict[str, str]
    threads: int | None
    search_path: Sequence[str] = ()
    """The worker's `PYTHONPATH` within the code bundle, if its job has one."""
    gpus: int = 0
    """How many of its job's GPUs are its own."""


class WorkerExit(NamedTuple):
    """How a worker ended."""

    exitcode: int
    cause: str
    """The rest of a sentence that begins with the worker's name."""
    last_traceback: str = ""
    host_lost: bool = False
    never_scheduled: bool = False
    out_of_memory: bool = False
    """Whether the engine killed its whole job for its use of memory. `host_lost` is true too."""


def join_parent(address: str, channel_fd: str, parent_pipe_fd: str) -> routing.Channel:
    """In a new worker: take its place in the tree, from the first arguments of its `main`."""
    die_with_parent(int(parent_pipe_fd))
    uplink = routing.Channel(sockets.adopt(int(channel_fd)))
    here.join(address, uplink)
    return uplink


class Child:
    """A worker that this process starts, watches and reaps.

    It can be made and signalled from any thread. `on_end` is called on the I/O thread.
    """

    def __init__(
        self,
        name: str,
        launch: Launch,
        lost_after: float,
        on_end: Callable[[WorkerExit], None],
        output: int | None = None,
    ) -> None:
        self._name, self._lost_after, self._on_end = name, lost_after, on_end
        self._checks_while_stopped = 0
        self._ended = False
        near, far = sockets.datagram_pair(routing.BUFFER_BYTES)
        self._channel = routing.Channel(loop.private(near))
        held, holder = os.pipe()
        self._parent_pipe = loop.private(open(holder, "wb", 0))  # noqa: SIM115
        try:
            self.process = self._start(launch, far.fileno(), held, output)
            here.start_routing()
        except BaseException:
            near.close()
            self._parent_pipe.close()
            raise
        finally:
            far.close()
            os.close(held)
        self._pidfd = None
        if HAS_PIDFD:
            with contextlib.suppress(OSError):  # An old kernel, or a sandbox.
                self._pidfd = os.pidfd_open(self.process.pid)
        loop.call(self._watch)

    def _start(
        self, launch: Launch, channel_fd: int, parent_pipe_fd: int, output: int | None
    ) -> subprocess.Popen[bytes]:
        command = python_command(launch.executable or sys.executable, launch.flags, launch.module)
        command += f"{here.address}/{self._name}", str(channel_fd), str(parent_pipe_fd)
        environment = {**os.environ, **launch.environment}
        # The worker inherits the mask, so Ctrl-C waits until it has chosen what to do with it.
        mask = signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGINT})
        try:
            return subprocess.Popen(
                command + launch.arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(channel_fd, parent_pipe_fd),
                cwd=launch.folder,
                env=cap_threads(environment, launch.threads) if launch.threads else environment,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)  # A stopped process would not act on it.

    def _watch(self) -> None:
        here.edges[self._name] = self._channel
        self._channel.listen(here.route)
        if self._pidfd is None:
            self._poll()
        else:
            loop.get().add_reader(self._pidfd, self._reap)
        self._check_later()

    def _poll(self) -> None:
        if self.process.poll() is None:
            loop.get().call_later(_POLL_SECONDS, self._poll)
        else:
            self._reap()

    def _check_later(self) -> None:
        # Counting checks, not seconds, forgives a stop that the parent shared, as after Ctrl-Z.
        loop.get().call_later(self._lost_after / _CHECKS_BEFORE_LOST, self._check_if_stopped)

    def _check_if_stopped(self) -> None:
        if self._ended:
            return
        stopped = _is_stopped(self.process.pid)
        self._checks_while_stopped = self._checks_while_stopped + 1 if stopped else 0
        if self._checks_while_stopped > _CHECKS_BEFORE_LOST:
            self.process.kill()
        else:
            self._check_later()

    def _reap(self) -> None:
        exitcode = self.process.wait()
        self._ended = True
        if self._pidfd is not None:
            loop.get().remove_reader(self._pidfd)
            os.close(self._pidfd)
        del here.edges[self._name]
        self._channel.close()
        self._parent_pipe.close()
        cause = describe_exit(exitcode)
        if self._checks_while_stopped > _CHECKS_BEFORE_LOST:
            cause = f"was stopped for over {self._lost_after:g} s (`lost_after`), and so was killed"
        self._on_end(WorkerExit(exitcode, cause, self._channel.last_traceback))


def _is_stopped(pid: int) -> bool:
    """Ask the kernel whether a process is stopped. A heartbeat would stop in a long call too."""
    if sys.platform == "linux":  # A job's image need not have psutil.
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].startswith(b"T")
    try:
        import psutil
    except ImportError:
        return False
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
