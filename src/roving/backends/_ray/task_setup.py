"""An in-job program that gives the tasks and actors of a user's Ray program the project.

It is the `sitecustomize` of the job's package, and so runs as each of Ray's workers starts. On a
node that sees the driver's copy of the project, they work in that. Any other node unpacks one, and
links it at the same path, since a program's `__file__` travels with its functions. What they write
in that copy goes to the driver by `task_files`.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import glob
import importlib
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from typing import Any

from roving._runner.changes import walk
from roving._runner.common import HOOK, SPEC_FILE, unpack
from roving._runner.transfer import CODE, RUN

JOB_FOLDER = "ROVING_TASKS_JOB"
"""Set in the Ray workers of the user's own program: the folder of its job, on the driver's node."""
RECEIVER = "ROVING_TASKS_RECEIVER"
"""Set there too: the host and port, as JSON, at which that node takes the files that they write."""
SENDERS_SOCKET = "sender"
"""In another node's copy of the code bundle, where a worker waits for its files to be sent."""
TASK_FILES_FILE = "roving-files.py"
"""The script of `task_files`, in the job's package."""

_PATHS = "PYTHONPATH", "PATH"
_MOST_NAMED = 5
_CLOCK_OF_FILES = 5  # Linux's CLOCK_REALTIME_COARSE, which is never ahead of a file's time.


def main(package: str) -> None:
    """Enter the project if this is a worker of the job, and let another `sitecustomize` run."""
    sys.path[:] = (entry for entry in sys.path if entry != package)
    sender = None
    if job := os.environ.pop(JOB_FOLDER, ""):  # Not again in a task's own subprocesses.
        if os.path.islink(job) or not os.path.isdir(job):
            job = _link(copy := _unpack_once(package), job)
            sender = _Sender(package, os.path.join(copy, "work"))
        _enter(package, job, is_copy=bool(sender))
    own = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = own
    if sender:
        sender.hold_messages()


def _enter(package: str, job: str, is_copy: bool) -> None:
    with open(os.path.join(package, SPEC_FILE)) as file:
        spec = json.load(file)
    for key, value in spec["variables"].items():
        if not key.startswith("ROVING_") and key not in _PATHS:
            os.environ.setdefault(key, value)
    if "working_dir_files" not in os.getcwd():  # Or the program has given Ray a working folder.
        for key in _PATHS:
            first = [os.path.join(job, "work", path) for path in spec["search_paths"].get(key, ())]
            first += filter(None, spec["variables"].get(key, "").split(os.pathsep))
            _put_first(key, first)
        with contextlib.suppress(FileNotFoundError):  # No code was shipped.
            os.chdir(os.path.join(job, "work", CODE))
    if is_copy:
        _put_first("PYTHONPATH", [os.path.join(job, "work", HOOK)])


def _put_first(key: str, folders: list[str]) -> None:
    os.environ[key] = os.pathsep.join(filter(None, [*folders, os.environ.get(key)]))
    if key == "PYTHONPATH":
        sys.path[:0] = folders


def _unpack_once(package: str) -> str:
    """Unpack the code bundle inside the package, which Ray deletes in its own time."""
    if not os.path.isdir(copy := os.path.join(package, "copy")):
        partial = tempfile.mkdtemp(dir=package)
        with open(os.path.join(package, "bundle"), "rb") as bundle:
            unpack(bundle, os.path.join(partial, "work"))
        os.symlink(f"work/{RUN}", os.path.join(partial, "run"))  # Where the driver's job has it.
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


class _Sender:
    """A worker's side of the process that sends the changes in `folder`, its node's copy.

    The node's first worker starts that process, and the others wait until it is ready. It is never
    started again, since a second would take the files that were not sent for shipped ones.
    """

    def __init__(self, package: str, folder: str) -> None:
        self._folder, self._log = folder, os.path.join(folder, "sender.log")
        # Not on `folder`, which the sender locks for as long as it runs.
        fcntl.flock(lock := os.open(os.path.dirname(folder), os.O_RDONLY), fcntl.LOCK_EX)
        with contextlib.suppress(FileExistsError), open(self._log, "x") as log:
            if receiver := os.environ.get(RECEIVER):
                subprocess.run(
                    [sys.executable, "-I", f"{package}/{TASK_FILES_FILE}", folder, receiver],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
        os.close(lock)
        # A socket's path must be short.
        self._socket = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}/{SENDERS_SOCKET}"
        self._sent_until = time.clock_gettime_ns(_CLOCK_OF_FILES)
        self._named: set[str] = set()
        self._has_run_ended = False

    def hold_messages(self) -> None:
        """Make all that this worker sends through Ray wait for the files written before it.

        Ray has no hook for a task's end, but each result, error, argument and `put` is serialized.
        """
        context = importlib.import_module("ray._private.serialization").SerializationContext
        serialize = context.serialize

        @functools.wraps(serialize)
        def after_files(this: Any, value: Any) -> Any:
            if not (self._has_run_ended or self._wait()):
                self._refuse_unsent(value)
            return serialize(this, value)

        context.serialize = after_files

    def _wait(self) -> bool:
        """Wait until the driver has this node's files. False if the sender has ended."""
        now = time.clock_gettime_ns(_CLOCK_OF_FILES)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(None)
            sock.connect(self._socket)
            if sock.recv(1):
                self._sent_until = now
                return True
        return False

    def _refuse_unsent(self, value: object) -> None:
        """Fail the task if there are new files, since there is no other way to tell the driver."""
        names = {
            name
            for root in (CODE, RUN)
            for name, facts in walk(os.path.join(self._folder, root))
            if facts.st_ctime_ns >= self._sent_until and stat.S_ISREG(facts.st_mode)
        }
        if not (names := names - self._named):
            return
        if _has_program_ended():  # A detached actor has no driver to send its files to.
            self._has_run_ended = True
            return
        self._named |= names
        with open(self._log, errors="replace") as log:
            why = log.read().strip().rpartition("\n")[2] or "its sender has ended"
        some = ", ".join(sorted(names)[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            some += f" and {len(names) - _MOST_NAMED:,} more"
        message = (
            f"Files cannot be brought from {socket.gethostname()}, since {why}. These are under "
            f"{self._folder} there: {some}. Let Ray's nodes call each other on any port, or set "
            "`job_folder` to a folder that they share."
        )
        print(message, file=sys.stderr)
        if not isinstance(value, BaseException):  # The task has failed already.
            raise OSError(message)


def _has_program_ended() -> bool:
    own = sys.modules["ray"].get_runtime_context().get_job_id()
    jobs = importlib.import_module("ray._private.state").jobs()
    return any(job["JobID"] == own and job["IsDead"] for job in jobs)
