"""The host helper: it does on a plain host what a cluster's engine would do.

It starts jobs, keeps their output and enters them. It is sent anew with each command, over SSH or
by Ray, and stays running only for a job that waits for GPUs.

Under the setting `job_folder` are `environments/NAME`, each a venv, and `jobs/NAME`, each a
driver's job. Hosts may share that folder, so a job's `placement` names its machine. Locks say what
is alive, since the kernel frees them however a process ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import io
import json
import os
import random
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
from typing import Any, TypedDict

from roving import _variables
from roving._runner import disk, gpu_claims, sysinfo
from roving._runner.common import (
    IN_USE_VARIABLE,
    RUN_STDIN,
    RUNNER_FILE,
    SPEC_FILE,
    STREAM_VARIABLE,
    exit_status,
    unpack,
)
from roving._runner.paths import discard, is_open_as, text_of

QUEUED = ".queued"
"""Ends the name of the job that stands for a driver's job until that has its GPUs."""
NO_GPUS_FREE = 75  # EX_TEMPFAIL
HOST_GPUS = "ROVING_HOST_GPUS"
"""In a driver's job: the host's own CUDA_VISIBLE_DEVICES, if it has one."""
HELD_GPUS = "ROVING_HELD_GPUS"
"""In a driver's job: how many of its host's GPUs it holds."""

_READ_BYTES = 1 << 18
_SECONDS_BETWEEN_PROBES = 20.0
_SECONDS_TO_END = 5.0


class Share(TypedDict):
    """What a driver's job wants of a host."""

    host: str
    """The name by which the host was reached."""
    gpus: int
    cpus: int
    is_pinned: bool


class HostHelper:
    """One host's job folder. Each public method is a command, which prints its answer."""

    def __init__(self, folder: str, environment: str, pythons: list[str]) -> None:
        """Work in `folder`. If the environment has not been made, try `pythons` in order."""
        self._folder, self._pythons = os.path.expanduser(folder), pythons
        self._environment = environment and f"{self._folder}/environments/{environment}"
        self._project = self._environment.rpartition("-")[0]

    def describe(self, run_folder: str) -> None:
        """Print the host's resources, and which CPUs its live jobs were given."""
        facts = {
            "cpus": sysinfo.cpus(),
            "gpus": sysinfo.visible_gpus(),
            "memory": sysinfo.memory(),
            "cpus_given": self._cpus_given(),
            "python": self._python(),
            "is_ready": self._is_ready(),
            "has_folder": os.path.isdir(run_folder),
            "waiting": gpu_claims.waiting(),
        }
        print(json.dumps(facts))

    def _cpus_given(self) -> list[int]:
        live = (job for job in self._jobs().values() if job["is_alive"] and job["is_here"])
        return [cpu for job in live for cpu in job["placement"].get("cpus", ())]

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
        _lock(f"{self._project}.lock")  # Hosts may share a home folder.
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
        if has_any := os.path.isdir(os.path.dirname(self._project)):
            _lock(f"{self._project}.lock")
        for folder in glob.glob(f"{glob.escape(self._project)}-{'[0-9a-f]' * 16}"):
            removed[folder] = _wait_until_free(f"{folder}/ready", _SECONDS_TO_END, fcntl.LOCK_EX)
            if removed[folder]:
                discard(f"{folder}/ready")
                shutil.rmtree(folder, ignore_errors=True)
        if has_any:
            os.unlink(f"{self._project}.lock")
        print(json.dumps(removed))

    def host(self, size: int, variables: dict[str, str], gpus: int) -> None:
        """Run a workers' job. Its join script comes first on standard input, and then its link."""
        if (claims := gpu_claims.claim_all(sysinfo.visible_gpus(), gpus)) is None:
            sys.exit(NO_GPUS_FREE)
        if claims:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(claims)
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
                pass_fds=[each.fileno() for each in (theirs, *claims.values())],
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
        sys.exit(exit_status(bootstrap.returncode))

    def start(self, job: str, share: Share, waits: bool = False) -> None:
        """Start a driver's job that outlives the connection, and print whether it has its GPUs.

        Its secrets come on a line of standard input, and then its files. If it `waits` for GPUs,
        those are to be sent only after that answer, and the input's end calls it off.
        """
        in_use = self._lock_environment()
        while (claims := gpu_claims.claim_all(sysinfo.visible_gpus(), share["gpus"])) is None:
            # At odd times, or two that each claim a part might always meet.
            if not waits or select.select([0], [], [], random.uniform(0.2, 0.4))[0]:
                print("false")
                return
        print("true", flush=True)
        if not (secrets := sys.stdin.buffer.readline()):
            return
        files = io.BytesIO(sys.stdin.buffer.read())
        unpack(files, folder := self._make(job))
        cpus = sorted(sysinfo.cpus(), key=self._cpus_given().count)[: share["cpus"]]
        if share["is_pinned"] and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cpus)
        _write_placement(folder, cpus=cpus)
        variables = self._variables(job)
        variables.update({_variables.HOST: share["host"], HELD_GPUS: str(len(claims))})
        if "CUDA_VISIBLE_DEVICES" in variables:
            variables[HOST_GPUS] = variables["CUDA_VISIBLE_DEVICES"]
        if claims:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(claims)
        held = [alive := _lock(f"{folder}/alive")]
        held += (each.fileno() for each in claims.values())
        if in_use is not None:
            variables[IN_USE_VARIABLE] = str(in_use)
            held.append(in_use)
        with open(f"{folder}/output", "ab") as output:
            runner = subprocess.Popen(
                self._job_runner_command(job),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=held,
                env={**variables, **json.loads(secrets)},
                start_new_session=True,
            )
        os.write(alive, str(runner.pid).encode())

    def queue(self, job: str) -> None:
        """Keep a driver's job, and give it to the first host that has GPUs for it.

        A line of standard input has its annotation, its placement, and each host's command for a
        `start` that waits. The rest is that command's input, which holds secrets, and so stays in
        memory.
        """
        request, given = json.loads(sys.stdin.buffer.readline()), sys.stdin.buffer.read()
        self._make_folder(folder := self._job(job))
        with open(f"{folder}/note", "w", encoding="utf-8") as file:
            file.write(request["note"])
        _write_placement(folder, **request["placement"])
        alive = _lock(f"{folder}/alive")
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if pid := os.fork():
            os.write(alive, str(pid).encode())
            return
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with open(os.devnull) as nothing, open(f"{folder}/output", "ab") as output:
            for fd, stream in enumerate((nothing, output, output)):
                os.dup2(stream.fileno(), fd)
        if _give_to_first(request["commands"], given, f"{folder}/lost"):
            self.remove(job)
        else:
            with open(f"{folder}/status", "w") as file:
                file.write("1")

    def become(self, job: str) -> None:
        """Become a driver's job, whose files an engine has brought to the working folder."""
        shutil.copytree(".", folder := self._make(job), dirs_exist_ok=True)
        # Not `alive`, which marks the jobs that have no engine but this helper.
        os.set_inheritable(lock := _lock(f"{folder}/runner"), True)
        os.write(lock, str(os.getpid()).encode())
        os.execve(sys.executable, self._job_runner_command(job), self._variables(job))

    def survey(self) -> None:
        """Print the state of each driver's job."""
        print(json.dumps(self._jobs()))

    def _jobs(self) -> dict[str, dict[str, Any]]:
        jobs = {}
        for path in glob.glob(f"{glob.escape(self._folder)}/jobs/*/alive"):
            folder = os.path.dirname(path)
            facts: dict[str, Any] = {"is_alive": not _wait_until_free(path, 0)}
            facts.update((name, text_of(f"{folder}/{name}")) for name in ("status", "note", "lost"))
            facts["placement"] = placement = json.loads(text_of(f"{folder}/placement") or "{}")
            facts["is_here"] = placement.get("machine") in (None, socket.gethostname())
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

    def stop(self, job: str, seconds: float, lock: str = "alive") -> None:
        """Ask the holder of a job's `lock` to stop, and kill it if it has not after `seconds`."""
        alive = f"{self._job(job)}/{lock}"
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not _wait_until_free(alive, 0):
                os.kill(int(text_of(alive)), number)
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

    def _job_runner_command(self, job: str) -> list[str]:
        folder = self._job(job)
        return [sys.executable, "-I", f"{folder}/{RUNNER_FILE}", f"{folder}/{SPEC_FILE}"]

    def _variables(self, job: str) -> dict[str, str]:
        # Its own Python may have been removed since it ended.
        shims = "" if os.path.exists(f"{self._job(job)}/status") else f"{self._job(job)}/bin"
        folders = shims, os.path.dirname(self._python()), os.environ["PATH"]
        return {**os.environ, "PATH": os.pathsep.join(filter(None, folders))}

    def _is_ready(self) -> bool:
        return bool(self._environment) and os.path.exists(f"{self._environment}/ready")

    def _lock_environment(self) -> int | None:
        """Mark the environment as in use, and return the lock's descriptor."""
        if not self._is_ready():
            return None
        fd = os.open(f"{self._environment}/ready", os.O_RDWR)
        fcntl.flock(fd, fcntl.LOCK_SH)
        return fd

    def _python(self) -> str:
        if self._is_ready():
            return f"{self._environment}/bin/python"
        found = (shutil.which(os.path.expanduser(python)) for python in self._pythons)
        return next(filter(None, found), "") if self._pythons else sys.executable


def _write_placement(folder: str, **facts: object) -> None:
    with open(f"{folder}/placement", "w") as file:
        json.dump({"machine": socket.gethostname(), **facts}, file)


def _give_to_first(commands: dict[str, list[str]], given: bytes, lost: str) -> bool:
    """Run each host's command, send `given` to the first that answers, and say whether it took it.

    A host whose command ends without an answer is added to the file `lost`.
    """
    waiting = {}
    for host, command in commands.items():
        with contextlib.suppress(FileNotFoundError):  # This host has no `ssh`.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert process.stdout
            waiting[process.stdout] = host, process
    while waiting:
        with open(lost, "w", encoding="utf-8") as file:
            file.write(" ".join(commands.keys() - {host for host, _ in waiting.values()}))
        answer = select.select(list(waiting), [], [])[0][0]
        process = waiting.pop(answer)[1]
        if answer.readline().strip() == b"true":
            # `stop` must find the job either here or there.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for _, other in waiting.values():
                other.terminate()
            process.communicate(given)
            return not process.returncode
        process.terminate()
    return False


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
        own = text_of(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))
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
    sys.exit(exit_status(child.wait()))


def _lock(path: str) -> int:
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        if is_open_as(fd, path):  # Its last holder may have deleted it.
            return fd
        os.close(fd)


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


def _pump(source: int, sink: int, link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(source, _READ_BYTES):
            disk.write_all(sink, data)
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def main(place: list[Any], action: str, arguments: list[Any]) -> None:
    """Call the method named `action` of `HostHelper(*place)`."""
    try:
        getattr(HostHelper(*place), action)(*arguments)
    except OSError as error:
        sys.exit(str(error))
