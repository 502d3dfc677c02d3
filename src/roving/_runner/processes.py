"""Tools for running a command: tracking and stopping all that it starts, and copying its output.

A command is talked to through a private *work folder*, where a file's existence is a message. The
command makes `listening` when it calls `should_stop`, and `stop` is made when the answer is yes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import select
import signal
import subprocess
import sys
import termios
import tty
from collections.abc import Iterable, Iterator

from roving._runner.paths import discard

_READ_BYTES = 1 << 16
# Enough to empty a pipe, and no more: a process that the command left behind may write for ever.
_LAST_READS = 32
# A signal would end these, or they would pass it on and the program would have it twice.
_WRAPPERS = {"sh", "bash", "dash", "busybox", "zsh", "tcsh", "fish", "timeout", "uv"}
_FORKED_WITHOUT_EXEC = 0x40


class ProcessTree:
    """A command and its descendants, since a script's real work is often its child's.

    A process group would not do, because a command keeps its terminal only in its parent's group.
    """

    def __init__(self, root: subprocess.Popen[bytes], work: str) -> None:
        self._root, self._work, self._members = root, work, {root.pid}
        self._saving: set[int] = set()
        """The members that were sent a warning of their own."""

    def living(self) -> set[int]:
        """Return the members that are alive. One that was seen stays when its parent ends."""
        parents = dict(_processes())
        self._members &= parents.keys()
        while children := {p for p in parents if parents[p] in self._members} - self._members:
            self._members |= children
        return self._members

    def send_signal(self, number: int) -> None:
        _kill(self.living(), number)

    def ask_to_stop(self, warning: str = "", number: int = signal.SIGTERM) -> None:
        """Tell the command to save its work and end.

        Programs that handle the signal named `warning` are sent that. If there are none, all are
        sent `number`, unless the command calls `should_stop`.
        """
        open(os.path.join(self._work, "stop"), "w").close()
        self.living()
        if warning not in ("", "TERM"):
            self._saving = self._handlers_of(signal.Signals[f"SIG{warning}"])
            _kill(self._saving, signal.Signals[f"SIG{warning}"])
        if not (self._saving or os.path.exists(os.path.join(self._work, "listening"))):
            self.send_signal(number)

    def end_unwarned(self) -> None:
        """Send SIGTERM to what is left, if the command and all that was warned have ended."""
        if self._saving and self._root.poll() is not None and not self._saving & self.living():
            self._saving = set()
            self.send_signal(signal.SIGTERM)

    def adopt(self, variables: dict[str, str]) -> None:
        """Add the processes that have these variables, whose parents may have ended unseen.

        One that has left this session, as a detached run does, is no longer the command's.
        """
        marks = {f"{key}={value}" for key, value in variables.items()}
        for pid, _ in _processes():
            with contextlib.suppress(OSError):
                is_near = os.getsid(pid) == os.getsid(0)
                if is_near and marks <= set(_read(pid, "environ").split("\0")):
                    self._members.add(pid)

    def _handlers_of(self, number: int) -> set[int]:
        """Return the programs that handle this signal. It would end any other.

        A worker or a fork that has only inherited a handler is left out, or it would save over its
        parent's files. So is a shell around a program that has one.
        """
        living, parents = self.living(), dict(_processes())

        def above(pid: int) -> Iterator[int]:
            while (pid := parents.get(pid, 0)) in living:
                yield pid

        handlers = {pid for pid in living if _handles(pid, number)}
        wrappers = {pid for pid in handlers if _program_of(pid) in _WRAPPERS}
        heirs = {pid for pid in handlers if _inherits(pid) and parents.get(pid) in handlers}
        handlers -= {pid for pid in heirs if pid in wrappers or parents[pid] not in wrappers}
        return handlers - wrappers.intersection(outer for pid in handlers for outer in above(pid))


def clear_messages(work: str) -> None:
    """Remove what an earlier start of the command has left in its work folder."""
    for message in ("listening", "stop"):
        discard(os.path.join(work, message))


def _kill(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _handles(pid: int, number: int) -> bool:
    if sys.platform != "linux":  # Only Linux tells, so any program is taken to.
        return True
    mask = re.search(r"SigCgt:\s*(\w+)", _read(pid, "status"))
    return bool(mask and int(mask[1], 16) >> (number - 1) & 1)


def _inherits(pid: int) -> bool:
    """Whether a process began with its parent's handlers, as forks and Roving's workers do."""
    if sys.platform != "linux":
        return True
    flags = _read(pid, "stat").rpartition(") ")[2].split()[6:7]
    is_fork = any(int(flag) & _FORKED_WITHOUT_EXEC for flag in flags)
    return is_fork or "from roving._core." in _read(pid, "cmdline")


def _program_of(pid: int) -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "linux":
            return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        listing = subprocess.check_output(["ps", "-o", "comm=", "-p", str(pid)], text=True)
        return os.path.basename(listing.strip())
    return ""


def _read(pid: int, name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
    return ""


def _processes() -> Iterator[tuple[int, int]]:
    """Return the id of each live process, with its parent's."""
    if sys.platform == "linux":  # An image need not have `ps`.
        pids = filter(str.isdecimal, os.listdir("/proc"))
        rows = [[pid, *_read(int(pid), "stat").rpartition(") ")[2].split()[:2]] for pid in pids]
    else:
        command = ["ps", "-A", "-o", "pid=", "-o", "state=", "-o", "ppid="]
        rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    return ((int(row[0]), int(row[2])) for row in rows if len(row) == 3 and row[1][:1] != "Z")


class Watchdog:
    """A shell that kills a process group once this process has ended, even by SIGKILL.

    On a plain host, nothing else ends what a command leaves behind.
    """

    def __init__(self, group: int) -> None:
        # A file object would be closed as Python shuts down, before the exit status is set.
        reader, self._writer = os.pipe()
        try:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", 'trap "" TERM; read _; kill -KILL -"$1"', "roving", str(group)],
                stdin=reader,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            os.close(self._writer)
            raise
        finally:
            os.close(reader)

    def fire(self) -> None:
        """Kill the group now, and wait until that is done."""
        os.close(self._writer)
        self.process.wait()


def reap_orphans(own: list[subprocess.Popen[bytes]]) -> None:
    """Reap the processes that a container's first process inherits. `own` keep their status."""
    while os.getpid() == 1:
        try:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        if not ended:
            return
        known = [child for child in own if child.pid == ended.si_pid]
        if known:
            known[0].poll()
        else:
            os.waitpid(ended.si_pid, 0)


def stand_in_for(fd: int) -> tuple[int, int]:
    """Return the ends of a pipe, or of a terminal if `fd` is one, so that progress bars work."""
    if not os.isatty(fd):
        return os.pipe()
    reader, writer = os.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer


class Tee:
    """Copies a command's output to this process's own, and to the descriptor `log`.

    `inputs` are the descriptors to give the command as its standard output and error.
    """

    def __init__(self, log: int) -> None:
        self._log = log
        self._outputs: dict[int, int] = {}
        self.inputs = [self._stand_in_for(1), self._stand_in_for(2)]

    def _stand_in_for(self, fd: int) -> int:
        reader, writer = stand_in_for(fd)
        self._outputs[reader] = fd
        return writer

    def relay(self, timeout: float) -> bool:
        """Pass on what comes within `timeout` seconds, and say whether anything did."""
        ready = select.select(list(self._outputs), [], [], timeout)[0]
        for reader in ready:
            data = os.read(reader, _READ_BYTES)
            _write(self._log, data)
            if not _write(self._outputs[reader], data) and not os.isatty(reader):
                # As in `roving run ... | head`: the command learns of it as it would alone.
                del self._outputs[reader]
                os.close(reader)
        return bool(ready)

    def say(self, line: str) -> None:
        """Add a line of Roving's own to the log and to standard error."""
        self._drain()
        for fd in (self._log, sys.stderr.fileno()):
            _write(fd, f"{line}\n".encode(errors="replace"))

    def _drain(self) -> None:
        for _ in range(_LAST_READS):
            if not self.relay(0.005):
                return

    def __enter__(self) -> Tee:
        return self

    def __exit__(self, *details: object) -> None:
        self._drain()
        for fd in (*self.inputs, *self._outputs, self._log):
            os.close(fd)


def _write(fd: int, data: bytes) -> bool:
    """Write `data`, and return False if the reader has gone. A full disk must not end the run."""
    try:
        while data:
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(fd, data) :]
    except OSError as error:
        return not isinstance(error, BrokenPipeError)
    return True
