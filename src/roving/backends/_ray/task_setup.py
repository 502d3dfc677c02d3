"""An in-job program that gives the tasks and actors of a user's Ray program the project.

It is the `sitecustomize` of the job's package, and so runs as each of Ray's workers starts. On a
node that sees the driver's copy of the project, they work in that. Any other node unpacks one, and
links it at the same path, since a program's `__file__` travels with its functions.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import importlib
import json
import os
import shutil
import socket
import stat
import sys
import tempfile
import threading
import time
from typing import Any

from roving._runner.changes import walk
from roving._runner.common import SPEC_FILE, unpack

_PATHS = "PYTHONPATH", "PATH"
_LEAST_PAUSE = 1.0


def main(package: str, variable: str) -> None:
    """Enter the project if `variable` names a job's folder, and let another `sitecustomize` run."""
    sys.path[:] = (entry for entry in sys.path if entry != package)
    if job := os.environ.pop(variable, ""):  # Not again in a task's own subprocesses.
        _enter(package, job)
    own = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = own


def _enter(package: str, job: str) -> None:
    with open(os.path.join(package, SPEC_FILE)) as file:
        spec = json.load(file)
    if is_copy := os.path.islink(job) or not os.path.isdir(job):
        job = _link(_unpack_once(package), job)
    for key, value in spec["variables"].items():
        if not key.startswith("ROVING_") and key not in _PATHS:
            os.environ.setdefault(key, value)
    if "working_dir_files" in os.getcwd():  # The program has given Ray a working folder.
        return
    for key in _PATHS:
        first = [os.path.join(job, "work", path) for path in spec["search_paths"].get(key, ())]
        first += filter(None, spec["variables"].get(key, "").split(os.pathsep))
        os.environ[key] = os.pathsep.join(filter(None, [*first, os.environ.get(key)]))
        if key == "PYTHONPATH":
            sys.path[:0] = first
    with contextlib.suppress(FileNotFoundError):  # No code was shipped.
        os.chdir(os.path.join(job, "work", "code"))
        if is_copy:
            _warn_of_writing(os.getcwd(), os.path.realpath(job))


def _unpack_once(package: str) -> str:
    """Unpack the code bundle inside the package, which Ray deletes in its own time."""
    if not os.path.isdir(copy := os.path.join(package, "copy")):
        partial = tempfile.mkdtemp(dir=package)
        with open(os.path.join(package, "bundle"), "rb") as bundle:
            unpack(bundle, os.path.join(partial, "work"))
        os.utime(partial)  # Any file that is newer was written by a task.
        try:
            os.rename(partial, copy)
        except OSError:  # Another worker was first.
            shutil.rmtree(partial)
    return copy


def _link(copy: str, job: str) -> str:
    """Make `job` lead to `copy` if this node allows, and return the path to use."""
    with contextlib.suppress(OSError):
        os.makedirs(jobs := os.path.dirname(job), 0o700, exist_ok=True)
        for path in glob.glob(f"{glob.escape(jobs)}/*"):
            if not os.path.exists(path):  # A link to a package that has been deleted.
                os.unlink(path)
        os.symlink(copy, job)
    return job if os.path.isdir(job) else copy


def _warn_of_writing(folder: str, copy: str) -> None:
    """Say so, once, if a task writes a file that will not come home.

    Python's own writes are seen at once. For those of compiled code, such as `torch.save`, and of
    subprocesses, one worker on each node keeps looking through the folder.
    """
    has_said = threading.Event()

    def say(name: str) -> None:
        has_said.set()
        print(
            f"Warning: {name} is written on {socket.gethostname()}, which is not the driver's "
            "node, and will not be kept. Return its content, or write it on a disk that the nodes "
            "share.",
            file=sys.stderr,
        )

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or has_said.is_set() or isinstance(arguments[0], int):
            return
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = os.path.realpath(os.fsdecode(arguments[0]))
            if path.startswith(folder + os.sep) and "__pycache__" not in path:
                say(os.path.relpath(path, folder))

    def keep_looking() -> None:
        with contextlib.suppress(OSError):  # Ray has deleted the package, or the disk has no locks.
            fcntl.flock(fd := os.open(copy, os.O_RDONLY), fcntl.LOCK_EX)
            unpacked, pause = os.fstat(fd).st_mtime_ns, 0.0
            while not has_said.wait(pause):
                began = time.monotonic()
                for name, facts in walk(folder):
                    if facts.st_ctime_ns > unpacked and stat.S_ISREG(facts.st_mode):
                        return say(name)
                pause = max(_LEAST_PAUSE, 100 * (time.monotonic() - began))
        return None

    sys.addaudithook(on_event)
    threading.Thread(target=keep_looking, name="roving-files", daemon=True).start()
