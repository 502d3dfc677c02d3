"""Workers over SSH. A job is one connection, which is its link too, so no port is opened."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import socket
import subprocess
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Collection
from typing import IO

from roving._messages import counted
from roving._runner.bootstrap import INDEX_VARIABLE
from roving._variables import HOST
from roving.backends import JobSpec, JobStatus, Settings, WorkerJobs
from roving.backends._ssh import hosts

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
        self.owners: weakref.WeakSet[SshWorkers] = weakref.WeakSet()

    def jobs(self) -> list[_Job]:
        every = (job for owner in self.owners for job in list(owner._jobs.values()))
        return [job for job in every if job.process and job.status.state != "ended"]


_placements = _Placements()


class SshWorkers(WorkerJobs):
    """Workers' jobs as `ssh` processes. Roving itself chooses each one's host and GPUs."""

    poll_seconds = 0.05, 0.05  # A poll asks only this machine's kernel.

    def __init__(self, settings: Settings, host_set: hosts.HostSet) -> None:
        super().__init__(settings)
        self._hosts = host_set
        self._jobs: dict[str, _Job] = {}
        self._ending: list[subprocess.Popen[bytes]] = []

    def count_host_kinds(self) -> int:
        return len(self._hosts.reachable)

    def listen_address(self) -> None:
        return None

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        self._hosts.large_enough(spec.resources)
        jobs = {f"{spec.name}-{index}": _Job(spec, index) for index in range(count)}
        self._jobs |= jobs
        self._start_those_waiting()
        return list(jobs)

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        self._ending = [process for process in self._ending if process.poll() is None]
        for job in self._jobs.values():
            if job.process and job.status.state != "ended":
                self._poll(job, job.process)
        self._start_those_waiting()
        return {job_id: self._jobs[job_id].status for job_id in ids}

    def _poll(self, job: _Job, process: subprocess.Popen[bytes]) -> None:
        host, is_new = job.status.host, job.status.state == "pending"
        if (code := process.poll()) is None:
            if is_new and job.link and _has_spoken(job.link):
                job.status = JobStatus("running", host=host)
        elif code != hosts.SSH_FAILED:
            job.status = JobStatus.exited(code, host)
        elif is_new and self._hosts.large_enough(job.spec.resources).keys() - job.tried:
            self.suspect(host)
            self._close(job)
            job.status = JobStatus("pending")
        else:
            job.status = JobStatus("ended", "lost its SSH connection", is_new, host=host)

    def _start_those_waiting(self) -> None:
        with _placements.lock:
            _placements.owners.add(self)
            self._start_each([job for job in self._jobs.values() if not job.process])

    def _start_each(self, waiting: list[_Job]) -> None:
        for job in waiting:
            placed = _placements.jobs()
            if not (host := self._choose_host(job, placed)):
                gpus = counted(int(job.spec.resources.gpu or 0), "GPU")
                job.status = JobStatus("pending", f"no host has {gpus} free")
                continue
            starting = sum(j.status == JobStatus("pending", host=host) for j in placed)
            if starting >= _STARTING_AT_ONCE:
                return
            job.gpus = self._free_gpus(host, placed)[: int(job.spec.resources.gpu or 0)]
            self._start(job, host)

    def _choose_host(self, job: _Job, placed: list[_Job]) -> str | None:
        """Choose the least loaded host that has room. CPUs may be shared, and GPUs may not."""
        sizes = self._hosts.large_enough(job.spec.resources)
        untried = [host for host in sizes if host not in job.tried]
        wanted = [host for host in untried if host not in self.hosts_to_avoid()] or untried
        load: Counter[str] = Counter()
        for other in placed:
            load[other.status.host] += round(100 * (other.spec.resources.cpu or other.spec.workers))
        gpus = int(job.spec.resources.gpu or 0)
        roomy = (host for host in wanted if len(self._free_gpus(host, placed)) >= gpus)
        return min(roomy, key=lambda host: load[host] / (sizes[host].size.cpu or 1), default=None)

    def _free_gpus(self, host: str, placed: list[_Job]) -> list[str]:
        taken = {gpu for job in placed if job.status.host == host for gpu in job.gpus}
        facts = self._hosts.reachable[host]
        return [gpu for gpu in facts.gpus if gpu not in {*taken, *facts.claimed("gpus")}]

    def _start(self, job: _Job, host: str) -> None:
        variables = {INDEX_VARIABLE: str(job.index), HOST: host}
        if job.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(job.gpus)
        command = self._hosts.command(host, "host", len(job.spec.program), variables)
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

    def cancel(self, ids: Collection[str]) -> None:
        for job in filter(None, (self._jobs.pop(job_id, None) for job_id in ids)):
            self._close(job)
        if not self._jobs:  # No later poll will reap them.
            while self._ending:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._ending.pop().wait(_SECONDS_TO_END)

    def _close(self, job: _Job) -> None:
        """Close a job's connection. The far side ends when its input does."""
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
