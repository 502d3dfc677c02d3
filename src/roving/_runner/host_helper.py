"""The host helper: it does on a plain host what a cluster's engine would do.

It starts jobs, keeps their output and enters them. It is sent anew with each command, over SSH or
by Ray, and nothing of it stays running.

Under the setting `job_folder` are `environments/NAME`, each a venv, and `jobs/NAME`, each a
driver's job. Locks say what is alive, since the kernel frees them however a process ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import io
import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

from roving._runner import sysinfo
from roving._runner.common import (
    IN_USE_VARIABLE,
    RUN_STDIN,
    RUNNER_FILE,
    SPEC_FILE,
    STREAM_VARIABLE,
    unpack,
)

_READ_BYTES = 1 << 18
_SECONDS_BETWEEN_PROBES = 20.0
_SECONDS_TO_END = 5.0


class HostHelper:
    """One host's job folder. Each public method is a command, which prints its answer."""

    def __init__(self, folder: str, environment: str, pythons: list[str]) -> None:
        """Work in `folder`. If the environment has not been made, try `pythons` in order."""
        self._folder, self._pythons = os.path.expanduser(folder), pythons
        self._environment = environment and f"{self._folder}/environments/{environment}"
        self._project = self._environment.rpartition("-")[0]

    def describe(self, run_folder: str) -> None:
        """Print the host's resources, and what its live jobs have claimed of them."""
        live = (job["claim"] for job in self._jobs().values() if job["is_alive"] and job["claim"])
        facts = {
            "cpus": sysinfo.cpus(),
            "gpus": sysinfo.visible_gpus(),
            "memory": sysinfo.memory(),
            "claims": list(map(json.loads, live)),
            "python": self._python(),
            "is_ready": self._is_ready(),
            "has_folder": os.path.isdir(run_folder),
        }
        print(json.dumps(facts))

    def check(self) -> None:
        """Exit with the reason if a job's folder cannot be made."""
        shutil.rmtree(self._make(f"check-{os.urandom(4).hex()}"))

    def up(self, version: tuple[int, int] | None) -> None:
        """Make the environment. Its logins come first, on a line, and then its archive.

        There is no `version` of Python to check where conda brings its own.
        """
        lent = json.loads(sys.stdin.buffer.readline())
        archive = io.BytesIO(sys.stdin.buffer.read())
        self._make_folder(os.path.dirname(self._environment))
        _lock(f"{self._project}.lock", fcntl.LOCK_EX)  # Hosts may share a home folder.
        if self._is_ready():
            return
        is_other = f"import sys; sys.exit(sys.version_info[:2] != {version})"
        if version and subprocess.run([self._python(), "-c", is_other]).returncode:
            wanted = "Python {}.{}".format(*version)
            sys.exit(f"{self._python()} is not {wanted}, as yours is. Install it, or set `python`.")
        shutil.rmtree(self._environment, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="roving-") as scratch, _netrc(
            lent["netrc"]
        ) as path:
            unpack(archive, scratch)
            done = subprocess.run(
                [self._python(), "-I", f"{scratch}/installer.py", self._environment],
                env={"UV_COMPILE_BYTECODE": "1", **os.environ, **lent["variables"], **path},
                stdout=subprocess.PIPE,
            )
        if done.returncode:
            shutil.rmtree(self._environment, ignore_errors=True)
            sys.exit(1)
        open(f"{self._environment}/ready", "w").close()
        print(json.dumps(done.stdout.decode(errors="replace").strip()))

    def down(self) -> None:
        """Remove all of the project's environments, but for those that a job is using."""
        removed = {}
        if folders := glob.glob(f"{glob.escape(self._project)}-{'[0-9a-f]' * 16}"):
            _lock(f"{self._project}.lock", fcntl.LOCK_EX)
        for folder in folders:
            removed[folder] = _wait_until_free(f"{folder}/ready", _SECONDS_TO_END, fcntl.LOCK_EX)
            if removed[folder]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{folder}/ready")
                shutil.rmtree(folder, ignore_errors=True)
        print(json.dumps(removed))

    def host(self, size: int, variables: dict[str, str]) -> None:
        """Run a workers' job. Its join script comes first on standard input, and then its link."""
        program = b""
        while len(program) < size:
            program += os.read(0, size - len(program)) or sys.exit(1)
        self._lock_environment()
        ours, theirs = socket.socketpair()
        with theirs:
            bootstrap = subprocess.Popen(
                [self._python(), "-c", RUN_STDIN],
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **variables, STREAM_VARIABLE: str(theirs.fileno())},
            )
        for ends in ((0, ours.fileno()), (ours.fileno(), 1)):
            threading.Thread(target=_pump, args=(*ends, ours), daemon=True).start()
        given: bytes | None = program
        while bootstrap.returncode is None:
            try:
                bootstrap.communicate(given, _SECONDS_BETWEEN_PROBES)
            except subprocess.TimeoutExpired:
                given = None
                with contextlib.suppress(OSError):
                    os.write(2, b"\0")  # Only by sending does sshd learn that its client is gone.
        _exit_as(bootstrap)

    def start(self, job: str) -> None:
        """Start a driver's job that outlives the connection. Its secrets come first, on a line."""
        secrets = json.loads(sys.stdin.buffer.readline())
        unpack(io.BytesIO(sys.stdin.buffer.read()), folder := self._make(job))
        alive = _lock(f"{folder}/alive", fcntl.LOCK_EX)
        command, variables = self._job_runner_command(job)
        in_use = variables.get(IN_USE_VARIABLE)
        with open(f"{folder}/output", "ab") as output:
            runner = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[alive, int(in_use)] if in_use else [alive],
                env={**variables, **secrets},
                start_new_session=True,
            )
        os.write(alive, str(runner.pid).encode())

    def become(self, job: str) -> None:
        """Become a driver's job, whose files an engine has brought to the working folder."""
        shutil.copytree(".", self._make(job), dirs_exist_ok=True)
        command, variables = self._job_runner_command(job)
        os.execve(command[0], command, variables)

    def survey(self) -> None:
        """Print the state of each driver's job."""
        print(json.dumps(self._jobs()))

    def _jobs(self) -> dict[str, dict[str, Any]]:
        jobs = {}
        for path in glob.glob(f"{glob.escape(self._folder)}/jobs/*/alive"):
            folder = os.path.dirname(path)
            facts: dict[str, Any] = {"is_alive": not _wait_until_free(path, 0)}
            facts.update((name, _read(f"{folder}/{name}")) for name in ("status", "note", "claim"))
            jobs[os.path.basename(folder)] = facts
        return jobs

    def tail(self, job: str, offset: int, follow: bool) -> None:
        """Print a job's output from `offset`, and if `follow`, go on until the job ends."""
        folder = self._job(job)
        with contextlib.suppress(FileNotFoundError), open(f"{folder}/output", "rb") as output:
            output.seek(offset)
            while True:
                is_last = not follow or _wait_until_free(f"{folder}/alive", 0)
                shutil.copyfileobj(output, sys.stdout.buffer)
                sys.stdout.flush()
                if is_last or select.select([0], [], [], 0.05)[0]:  # Its reader has gone.
                    return

    def stop(self, job: str, seconds: float) -> None:
        """Ask a job to stop, and kill it if it has not after `seconds`."""
        alive = f"{self._job(job)}/alive"
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not _wait_until_free(alive, 0):
                os.kill(int(_read(alive)), number)
                _wait_until_free(alive, seconds)

    def remove(self, job: str) -> None:
        """Delete a job's folder."""
        shutil.rmtree(self._job(job), ignore_errors=True)

    def enter(self, job: str, workers_job: str, command: list[str]) -> None:
        """Run a command where a job's code is, with the Python that it has."""
        pattern = f"{glob.escape(tempfile.gettempdir())}/roving-{workers_job}-*"
        bundles = glob.glob(pattern) if workers_job else [f"{self._job(job)}/work"]
        variables = self._variables(job)
        for bundle in [p for p in bundles if job and os.access(f"{p}/lib", os.R_OK)][:1]:
            variables.update(PYTHONPATH=f"{bundle}/lib", PATH=f"{bundle}/bin:{variables['PATH']}")
            with contextlib.suppress(FileNotFoundError):
                os.chdir(f"{bundle}/code")
        try:
            if os.isatty(1):
                os.execvpe(command[0], command, variables)
            child = subprocess.Popen(command, env=variables, start_new_session=True)
        except OSError as error:
            sys.exit(f"Cannot run {command[0]!r}: {error.strerror}.")
        _wait_while_read(child)

    def _job(self, job: str) -> str:
        return f"{self._folder}/jobs/{job}"

    def _make_folder(self, path: str) -> None:
        try:
            os.makedirs(path, 0o700, exist_ok=True)
        except OSError as error:
            sys.exit(f"Cannot write in {self._folder}: {error.strerror}. Set `job_folder`.")

    def _make(self, job: str) -> str:
        """Make a job's folder, with commands `python` and `python3` for the chosen Python."""
        self._make_folder(self._job(job))
        os.mkdir(shims := f"{self._job(job)}/bin")
        for name in ("python", "python3"):
            with open(os.open(f"{shims}/{name}", os.O_WRONLY | os.O_CREAT, 0o755), "w") as file:
                file.write(f'#!/bin/sh\nexec {shlex.quote(self._python())} "$@"\n')
        return self._job(job)

    def _job_runner_command(self, job: str) -> tuple[list[str], dict[str, str]]:
        """Return the command and the variables that start a job's runner."""
        folder, variables = self._job(job), self._variables(job)
        if (in_use := self._lock_environment()) is not None:
            variables[IN_USE_VARIABLE] = str(in_use)
        return [sys.executable, "-I", f"{folder}/{RUNNER_FILE}", f"{folder}/{SPEC_FILE}"], variables

    def _variables(self, job: str) -> dict[str, str]:
        # Its own Python may have been removed since it ended.
        shims = "" if os.path.exists(f"{self._job(job)}/status") else f"{self._job(job)}/bin"
        folders = shims, os.path.dirname(self._python()), os.environ["PATH"]
        return {**os.environ, "PATH": os.pathsep.join(filter(None, folders))}

    def _is_ready(self) -> bool:
        return bool(self._environment) and os.path.exists(f"{self._environment}/ready")

    def _lock_environment(self) -> int | None:
        """Mark the environment as in use, and return the lock's descriptor."""
        return _lock(f"{self._environment}/ready", fcntl.LOCK_SH) if self._is_ready() else None

    def _python(self) -> str:
        if self._is_ready():
            return f"{self._environment}/bin/python"
        found = (shutil.which(os.path.expanduser(python)) for python in self._pythons)
        return next(filter(None, found), "") if self._pythons else sys.executable


@contextlib.contextmanager
def _netrc(logins: str) -> Iterator[dict[str, str]]:
    """Yield a variable that names a netrc file with these logins and the host's own.

    On Linux the file has no name, so it ends with this process.
    """
    if not logins:
        yield {}
        return
    has_proc = os.path.isdir("/proc/self/fd")
    with (tempfile.TemporaryFile if has_proc else tempfile.NamedTemporaryFile)() as file:
        own = _read(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))
        file.write(f"{own}\n{logins}".encode())
        file.flush()
        yield {"NETRC": f"/proc/{os.getpid()}/fd/{file.fileno()}" if has_proc else file.name}


def _wait_while_read(child: subprocess.Popen[bytes]) -> None:
    """Exit as the command does, or hang it up once nobody reads its output.

    With no terminal, a command would otherwise go on after its caller had gone.
    """
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    output = select.poll()
    output.register(1, 0)
    try:
        while child.poll() is None and not output.poll(10):
            pass
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGHUP)
    _exit_as(child)


def _exit_as(child: subprocess.Popen[bytes]) -> None:
    code = child.wait()
    sys.exit(code if code >= 0 else 128 - code)


def _lock(path: str, kind: int) -> int:
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(fd, kind)
    return fd


def _wait_until_free(path: str, seconds: float, kind: int = fcntl.LOCK_SH) -> bool:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(FileNotFoundError), open(path, "r+") as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)
    return True


def _read(path: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8") as file:
        return file.read()
    return ""


def _pump(source: int, sink: int, link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := memoryview(os.read(source, _READ_BYTES)):
            while data:
                data = data[os.write(sink, data) :]
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def main(place: list[Any], action: str, arguments: list[Any]) -> None:
    """Call the method named `action` of `HostHelper(*place)`."""
    try:
        getattr(HostHelper(*place), action)(*arguments)
    except OSError as error:
        sys.exit(str(error))
