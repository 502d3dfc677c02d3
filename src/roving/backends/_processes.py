"""Starting the processes that backends need on this machine, and reading what they have said."""

import os
import subprocess
import sys
import threading
from typing import IO, Any

from roving._interpreter import python_command
from roving.backends._base import Streams


def reap_later(process: subprocess.Popen[bytes]) -> None:
    """Collect a process's exit status whenever it ends, so that it leaves no zombie."""
    threading.Thread(target=process.wait, name="roving-reaper", daemon=True).start()


def start_apart(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run a module's `main` in a process that outlives this one and its terminal.

    `options` are those of `subprocess.Popen`. By default the process has no input or output.
    """
    for stream in ("stdin", "stdout", "stderr"):
        options.setdefault(stream, subprocess.DEVNULL)
    command = [*python_command(sys.executable, [], module), *arguments]
    process: subprocess.Popen[bytes] = subprocess.Popen(command, start_new_session=True, **options)
    reap_later(process)
    return process


def call(command: list[str], streams: Streams, **options: Any) -> int:
    """Run a command with these streams, and return its exit status."""
    stdin = subprocess.DEVNULL if streams.stdin is None else streams.stdin
    options |= {"stdin": stdin, "stdout": streams.stdout, "stderr": streams.stderr}
    return subprocess.call(command, **options)


def text_in(log: IO[bytes]) -> str:
    """Return what is in a file so far. A process that writes to it keeps its position."""
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
