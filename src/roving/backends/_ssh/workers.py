"""Workers over SSH. A job is one connection, which is its link too, so no port is opened."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import select
import socket
import subprocess
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Collection
from importlib import util
from typing import IO, TYPE_CHECKING

from roving._config import Settings
from roving._errors import UsageError
from roving._messages import counted, inform
from roving._runner.bootstrap import INDEX_VARIABLE
from roving._variables import HOST
from roving.backends._base import Backend, JobSpec, JobStatus, Launcher
from roving.backends._hosts import with_plain_volumes
from roving.backends._options import SshOptions
from roving.backends._ssh import hosts

if TYPE_CHECKING:
    from roving._bundle.environment import Environment

# By default, sshd begins to drop connections when ten have yet to log in.
_STARTING_AT_ONCE = 6
_SECONDS_TO_END = 3


@dataclasses.dataclass
class _Job:
    spec: JobSpec
    index: int
    status: JobStatus = JobStatus("pending")  # noqa: RUF009
    gpus: list[str] = dataclasses.field(default_factory=list)
    tried: set[str] = dataclasses.field(default_factory=set)
    process: subprocess.Popen[bytes] | None = None
    link: socket.socket | None = None
    log: IO[bytes] | None = None


class _Placements:
    """The jobs of all this process's backends: those of two roles, say, may name one host."""

    def __init__(self) -> None:
        self.start_afresh()
        os.register_at_fork(after_in_child=self.start_afresh)

    def start_afresh(self) -> None:
        self.lock = threading.Lock()
        self.backends: weakref.WeakSet[SshBackend] = weakref.WeakSet()

    def jobs(self) -> list[_Job]:
        every = (job for backend in self.backends for job in list(backend._jobs.values()))
        return [job for job in every if job.process and job.status.state != "ended"]


_placements = _Placements()


class SshBackend(Backend):
    Options = SshOptions
    isolated = True
    seconds_between_looks = 0.05  # A look asks only this machine's kernel.

    def __init__(self, settings: Settings) -> None:
        super().__init__(with_plain_volumes(settings))
        self._jobs: dict[str, _Job] = {}
        self._ending: list[subprocess.Popen[bytes]] = []

    @functools.cached_property
    def rack(self) -> hosts.Rack:
        options = self.settings.options
        return hosts.Rack(options._replace(environment=options.environment or self._usual_venv()))

    @functools.cached_property
    def environment(self) -> Environment:
        """It is made before any command is known, so it can train if this machine can."""
        from roving._bundle import environment

        can_train = util.find_spec("safetensors") and util.find_spec("gymnasium")
        return environment.for_project(os.getcwd(), self.settings, (), ["rl"] if can_train else [])

    def _usual_venv(self) -> str:
        return self.environment.name_on_hosts(os.getcwd(), self.settings.options.python)

    def prepare(self, extras: Collection[str]) -> None:
        named = self.settings.options.environment
        self.settings = self.settings._replace(options=self.rack.options)
        if self.settings.dry_run or HOST in os.environ:  # Its submitter has looked.
            return
        bare = {
            name: host.python for name, host in self.rack.reachable.items() if not host.is_ready
        }
        # A group's conductor is given settings that were prepared once already.
        if bare and named and named != self._usual_venv():
            raise UsageError(f"There is no environment {named} on {', '.join(bare)}.")
        if bare and not self.settings.options.python:
            inform(
                f"On {', '.join(bare)}, {' or '.join(set(bare.values()))} is used as it is. To "
                f"install the project's requirements, run `roving up {self.settings.target}`."
            )

    def launcher(self) -> Launcher:
        from roving.backends._ssh.drivers import SshLauncher

        return SshLauncher(self)

    def remedy_for_packages(self) -> str:
        return (
            "Name it in requirements.txt or pyproject.toml, and run "
            f"`roving up {self.settings.target}`."
        )

    def unlike_hosts(self) -> int:
        return len(self.rack.reachable)

    def listen_address(self) -> None:
        return None

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        self.rack.large_enough(spec.resources)
        jobs = {f"{spec.name}-{index}": _Job(spec, index) for index in range(count)}
        self._jobs |= jobs
        self._start_those_waiting()
        return list(jobs)

    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        self._ending = [process for process in self._ending if process.poll() is None]
        for job in self._jobs.values():
            if job.process and job.status.state != "ended":
                self._look_at(job, job.process)
        self._start_those_waiting()
        return {job_id: self._jobs[job_id].status for job_id in ids}

    def _look_at(self, job: _Job, process: subprocess.Popen[bytes]) -> None:
        host, is_new = job.status.host, job.status.state == "pending"
        if (code := process.poll()) is None:
            if is_new and job.link and _has_spoken(job.link):
                job.status = JobStatus("running", host=host)
        elif code != hosts.SSH_FAILED:
            job.status = JobStatus.exited(code, host)
        elif is_new and self.rack.large_enough(job.spec.resources).keys() - job.tried:
            self.suspect(host)
            self._close(job)
            job.status = JobStatus("pending")
        else:
            job.status = JobStatus("ended", "lost its SSH connection", is_new, host=host)

    def _start_those_waiting(self) -> None:
        with _placements.lock:
            _placements.backends.add(self)
            self._start_each([job for job in self._jobs.values() if not job.process])

    def _start_each(self, waiting: list[_Job]) -> None:
        for job in waiting:
            placed = _placements.jobs()
            if not (host := self._choose_host(job, placed)):
                gpus = counted(job.spec.resources.gpu or 0, "GPU")
                job.status = JobStatus("pending", f"no host has {gpus} free")
                continue
            starting = sum(j.status == JobStatus("pending", host=host) for j in placed)
            if starting >= _STARTING_AT_ONCE:
                return
            job.gpus = self._free_gpus(host, placed)[: job.spec.resources.gpu or 0]
            self._start(job, host)

    def _choose_host(self, job: _Job, placed: list[_Job]) -> str | None:
        """The least loaded. CPUs may be shared, and GPUs may not."""
        hosts = self.rack.large_enough(job.spec.resources)
        untried = [host for host in hosts if host not in job.tried]
        wanted = [host for host in untried if host not in self.hosts_to_avoid()] or untried
        load: Counter[str] = Counter()
        for other in placed:
            load[other.status.host] += round(100 * (other.spec.resources.cpu or other.spec.workers))
        gpus = job.spec.resources.gpu or 0
        roomy = (host for host in wanted if len(self._free_gpus(host, placed)) >= gpus)
        return min(roomy, key=lambda host: load[host] / (hosts[host].size.cpu or 1), default=None)

    def _free_gpus(self, host: str, placed: list[_Job]) -> list[str]:
        taken = {gpu for job in placed if job.status.host == host for gpu in job.gpus}
        facts = self.rack.reachable[host]
        return [gpu for gpu in facts.gpus if gpu not in {*taken, *facts.claimed("gpus")}]

    def _start(self, job: _Job, host: str) -> None:
        variables = {INDEX_VARIABLE: str(job.index), HOST: host}
        if job.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(job.gpus)
        command = self.rack.command(host, "host", len(job.spec.program), variables)
        job.link, far = socket.socketpair()
        job.link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        job.log = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as the job is known)
        with far:
            streams = {"stdin": far, "stdout": far, "stderr": job.log}
            job.process = hosts.start(command, **streams, start_new_session=True)
            job.link.sendall(job.spec.program)
        job.tried.add(host)
        job.status = JobStatus("pending", host=host)

    def stream(self, job_id: str) -> socket.socket | None:
        if not (job := self._jobs.get(job_id)):
            return None
        link, job.link = job.link, None
        return link

    def logs(self, job_id: str) -> str:
        if not (log := self._jobs[job_id].log):
            return ""
        said = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)
        return said.replace(b"\0", b"").decode(errors="replace")

    def stop(self, ids: Collection[str]) -> None:
        for job in filter(None, (self._jobs.pop(job_id, None) for job_id in ids)):
            self._close(job)
        if not self._jobs:  # No later look will reap them.
            while self._ending:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._ending.pop().wait(_SECONDS_TO_END)

    def _close(self, job: _Job) -> None:
        """The far side ends when its input does."""
        if job.process:
            job.process.terminate()
            self._ending.append(job.process)
        for each in (job.link, job.log):
            if each:
                each.close()
        job.process = job.link = job.log = None


def _has_spoken(link: socket.socket) -> bool:
    poll = select.poll()
    poll.register(link, select.POLLIN)
    with contextlib.suppress(OSError):
        return bool(poll.poll(0) and link.recv(1, socket.MSG_PEEK))
    return False
