"""Workers over SSH. A job is one connection, which is its link too, so no port is opened.

That holds even where a host could call the driver. It costs a second encryption, but leaves one
path to test.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import select
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from typing import IO

from roving._runner import gpu_claims
from roving._runner.bootstrap import INDEX_VARIABLE
from roving._runner.host_helper import HELD_GPUS, NO_GPUS_FREE
from roving._variables import HOST
from roving.backends import JobSpec, JobStatus, Resources, Settings, WorkerJobs
from roving.backends._gpus import (
    DEADLOCKED,
    WaitingDriver,
    held_by_driver,
    must_give_way,
    none_free,
)
from roving.backends._processes import text_in
from roving.backends._ssh import hosts

# By default, sshd begins to drop connections when ten have yet to log in.
_STARTING_AT_ONCE = 6
# By default, sshd allows a connection ten sessions. The user's own shells need some.
_JOBS_ON_A_MASTER = 7
_SECONDS_TO_END = 3
_LONGEST_PAUSE_FOR_GPUS = 15.0
_SECONDS_BETWEEN_LOOKS = 10.0
# With no session left, `ssh` tries a login of its own, and hosts ban those who fail too often.
_LONGEST_PAUSE_FOR_SESSIONS = 600.0


@dataclasses.dataclass
class _Job:
    spec: JobSpec
    index: int
    status: JobStatus = JobStatus("pending")  # noqa: RUF009
    tried: set[str] = dataclasses.field(default_factory=set)
    process: subprocess.Popen[bytes] | None = None
    link: socket.socket | None = None
    log: IO[bytes] | None = None

    @property
    def gpus(self) -> int:
        return int(self.spec.resources.gpu or 0)


@dataclasses.dataclass
class _Refusal:
    """A host's lack of room. Jobs that it applies to try that host one at a time, after a pause."""

    gpus: int
    """It applies to jobs that need this many or more. With none, the host lacked a session."""
    pause: float
    since: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def is_recent(self) -> bool:
        return time.monotonic() < self.since + self.pause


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
    """Workers' jobs as `ssh` processes. Roving chooses each one's host, and the host its GPUs."""

    poll_seconds = 0.05, 0.05  # A poll asks only this machine's kernel.

    def __init__(self, settings: Settings, host_set: hosts.HostSet) -> None:
        super().__init__(settings)
        self._hosts = host_set
        self._jobs: dict[str, _Job] = {}
        self._ending: list[subprocess.Popen[bytes]] = []
        self._refusals: dict[str, _Refusal] = {}
        self._mark = contextlib.ExitStack()
        self._marked_for, self._next_look = 0, 0.0

    def count_host_kinds(self) -> int:
        return len(self._hosts.reachable)

    def listen_address(self) -> None:
        return None

    def workers_per_job(self, resources: Resources) -> int:
        """Put several workers in a job where the sessions of one connection must hold them all."""
        sizes = self._hosts.large_enough(resources)
        if resources.gpu or not any(map(self._hosts.has_master, sizes)):
            return 1
        fits = [resources.fits_in(host.size) for host in sizes.values()]
        wanted = max(2, math.ceil(max(fits) / _JOBS_ON_A_MASTER))
        return min(wanted, *fits) if resources.cpu or resources.memory else wanted

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        gpus = int(spec.resources.gpu or 0)
        if all(self._gpus_of(host) < gpus for host in self._hosts.large_enough(spec.resources)):
            raise held_by_driver(gpus)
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
        self._end_hopeless_replicas()
        self._end_deadlock()
        return {job_id: self._jobs[job_id].status for job_id in ids}

    def _poll(self, job: _Job, process: subprocess.Popen[bytes]) -> None:
        host, is_new = job.status.host, job.status.state == "pending"
        if (code := process.poll()) is None:
            if is_new and job.link and _has_spoken(job.link):
                job.status = JobStatus("running", host=host)
                self._try_again_soon(host)
        elif is_new and code == NO_GPUS_FREE:
            self._turn_away(job, job.gpus)
        elif is_new and code == hosts.SSH_FAILED and hosts.NO_MORE_SESSIONS in _read(job.log):
            self._turn_away(job, 0)
        elif code != hosts.SSH_FAILED:
            job.status = JobStatus.exited(code, host)
        elif is_new and self._hosts.large_enough(job.spec.resources).keys() - job.tried:
            self.suspect(host)
            self._close(job)
            job.status = JobStatus("pending")
        else:
            job.status = JobStatus("ended", "lost its SSH connection", is_new, host=host)

    def _turn_away(self, job: _Job, gpus: int) -> None:
        """Put a job back among those that wait, since its host lacked GPUs or else a session."""
        host, last = job.status.host, self._refusals.get(job.status.host)
        job.tried.discard(host)
        self._close(job)
        job.status = job.status._replace(host="")
        if not (last and last.is_recent and last.gpus <= gpus):
            pause = last.pause if last else 0
            if gpus:
                pause = min(2 * pause + 1, _LONGEST_PAUSE_FOR_GPUS)
            else:
                pause = min(10 * pause + 3, _LONGEST_PAUSE_FOR_SESSIONS)
            self._refusals[host] = _Refusal(gpus, pause)

    def _try_again_soon(self, host: str) -> None:
        if refusal := self._refusals.get(host):
            refusal.pause = 0

    def _start_those_waiting(self) -> None:
        with _placements.lock:
            _placements.owners.add(self)
            placed = _placements.jobs()
            for job in self._waiting():
                if not (host := self._choose_host(job, placed)):
                    job.status = JobStatus("pending", self._explain_wait(job), queued=True)
                elif _count_starting(host, placed) >= _STARTING_AT_ONCE:
                    return
                else:
                    self._start(job, host)
                    placed.append(job)

    def _waiting(self) -> list[_Job]:
        return [j for j in self._jobs.values() if not j.process and j.status.state == "pending"]

    def _end_hopeless_replicas(self) -> None:
        """End the replicas whose GPUs their own group holds, since it starts only as a whole."""
        with _placements.lock:
            running = [j for j in _placements.jobs() if j.status.state == "running"]
        for job in self._waiting():
            sizes = self._hosts.large_enough(job.spec.resources)
            if job.spec.role and all(self._gpus_of(host, running) < job.gpus for host in sizes):
                counts = ", ".join(f"{host} has {self._gpus_of(host)}" for host in sizes)
                reason = f"can never start: the replicas need more GPUs than there are ({counts})"
                job.status = JobStatus("ended", reason, permanent=True)

    def _end_deadlock(self) -> None:
        """Tell other drivers whether this one's workers all wait, and end them if it must."""
        if not (held := int(os.environ.get(HELD_GPUS, 0))):
            return
        jobs = [job for job in self._jobs.values() if job.gpus and job.status.state != "ended"]
        has_some = any(job.status.state == "running" for job in jobs)
        wanted = 0 if has_some else min((job.gpus for job in jobs), default=0)
        if wanted != self._marked_for:
            self._mark.close()
            if wanted:
                self._mark.enter_context(gpu_claims.mark_waiting(held, wanted))
            self._marked_for, self._next_look = wanted, time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if not wanted or time.monotonic() < self._next_look:
            return
        found, failed = self._hosts.on_each(self._hosts.reachable, self._hosts.describe)
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        own = WaitingDriver(os.environ[HOST], str(os.getpid()), held, wanted)
        waiting = [
            WaitingDriver(name, str(pid), *counts)
            for name, host in found.items()
            for pid, *counts in host.waiting
        ]
        if not failed and must_give_way(own, waiting, {n: len(h.gpus) for n, h in found.items()}):
            for job in jobs:
                self._close(job)
                job.status = DEADLOCKED

    def _choose_host(self, job: _Job, placed: list[_Job]) -> str | None:
        """Choose the least loaded host that may have room. CPUs may be shared, and GPUs may not."""
        sizes = self._hosts.large_enough(job.spec.resources)
        untried = [host for host in sizes if host not in job.tried]
        wanted = [host for host in untried if host not in self.hosts_to_avoid()] or untried
        load: Counter[str] = Counter()
        for other in placed:
            load[other.status.host] += round(100 * (other.spec.resources.cpu or other.spec.workers))
        roomy = (host for host in wanted if self._may_have_room(host, job, placed))
        return min(roomy, key=lambda host: load[host] / (sizes[host].size.cpu or 1), default=None)

    def _may_have_room(self, host: str, job: _Job, placed: list[_Job]) -> bool:
        refusal = self._refusals.get(host)
        applies = refusal and job.gpus >= refusal.gpus
        if refusal and applies and (refusal.is_recent or _count_starting(host, placed)):
            return False
        return self._gpus_of(host, placed) >= job.gpus

    def _gpus_of(self, host: str, placed: Iterable[_Job] = ()) -> int:
        """Count a host's GPUs, less those that this driver and these jobs hold."""
        taken = sum(job.gpus for job in placed if job.status.host == host)
        if host == os.environ.get(HOST):
            taken += int(os.environ.get(HELD_GPUS, 0))
        return len(self._hosts.reachable[host].gpus) - taken

    def _explain_wait(self, job: _Job) -> str:
        if full := [host for host, refusal in self._refusals.items() if not refusal.gpus]:
            return (
                f"sshd on {', '.join(full)} allows its ControlMaster no more sessions "
                "(MaxSessions). Raise `workers_per_job`, so that workers need fewer"
            )
        return none_free(job.gpus, self._hosts.large_enough(job.spec.resources))

    def _start(self, job: _Job, host: str) -> None:
        variables = {INDEX_VARIABLE: str(job.index), HOST: host}
        command = self._hosts.command(host, "host", len(job.spec.program), variables, job.gpus)
        job.link, far = socket.socketpair()
        job.link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        job.log = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as the job is known)
        with far:
            streams = {"stdin": far, "stdout": far, "stderr": job.log}
            job.process = hosts.start(command, **streams, start_new_session=True)
            job.link.sendall(job.spec.program)
        job.tried.add(host)
        job.status = job.status._replace(host=host)

    def stream(self, job_id: str) -> socket.socket | None:
        if not (job := self._jobs.get(job_id)):
            return None
        link, job.link = job.link, None
        return link

    def logs(self, job_id: str) -> str:
        return _read(self._jobs[job_id].log)

    def cancel(self, ids: Collection[str]) -> None:
        for job in filter(None, (self._jobs.pop(job_id, None) for job_id in ids)):
            self._try_again_soon(job.status.host)
            self._close(job)
        if not self._jobs:  # There will be no later poll.
            self._end_deadlock()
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


def _count_starting(host: str, placed: list[_Job]) -> int:
    return sum(job.status.state == "pending" and job.status.host == host for job in placed)


def _read(log: IO[bytes] | None) -> str:
    """Return a job's log, without the bytes by which its host tests the connection."""
    return text_in(log).replace("\0", "") if log else ""


def _has_spoken(link: socket.socket) -> bool:
    poll = select.poll()
    poll.register(link, select.POLLIN)
    with contextlib.suppress(OSError):
        return bool(poll.poll(0) and link.recv(1, socket.MSG_PEEK))
    return False
