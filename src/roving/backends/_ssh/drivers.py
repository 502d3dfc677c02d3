"""Drivers on a host, each in a session of its own, which outlives the connection.

A job is NAME@HOST. One that must wait for GPUs is NAME.queued@HOST,HOST: it waits on the first of
those hosts, and then starts as NAME on whichever has room.
"""

import contextlib
import functools
import json
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from roving._bundle import credentials
from roving._cpus import cap_threads
from roving._errors import RovingError, Unreachable
from roving._messages import inform, notice
from roving._runner.host_helper import QUEUED, Share
from roving._runner.job_runner import SECONDS_TO_STOP
from roving._variables import HOST
from roving.backends import DriverSpec, JobStatus, Resources, Settings, Streams, WorkersJob
from roving.backends import _hosts as hosts
from roving.backends._gpus import drivers_beside_a_worker, none_free
from roving.backends._hosts import HostDrivers, name_of
from roving.backends._remote_commands import archive_of
from roving.backends._ssh.hosts import HostSet, start, together

_SECONDS_FRESH = 0.5


class SshDrivers(HostDrivers):
    """Drivers on hosts. Roving chooses each one's host, and the host its CPUs and GPUs."""

    installs = True

    def __init__(self, settings: Settings, host_set: HostSet) -> None:
        super().__init__(settings)
        self._hosts = host_set
        self._surveys: dict[str, tuple[float, dict[str, Any]]] = {}
        self._started: dict[str, str] = {}

    def settings_in_job(self, workers: Settings) -> Settings:
        """Drop `ssh_options`, which are for this machine's `ssh` and name its files."""
        return workers._replace(options=workers.options._replace(ssh_options=()))

    def settings_in_controller(self) -> Settings:
        """Use only the host's own keys. A forwarded agent would end with the connection."""
        options = self._options._replace(ssh_options=("-oIdentityAgent=none",))
        return self.settings._replace(options=options)

    def check_controller(self) -> None:
        """On a host, raise unless its `ssh` is let in by the others."""
        if not (own := os.environ.get(HOST)):
            return
        try:
            self.capacity(Resources())
        except RovingError as error:
            raise RovingError(
                f"{own} cannot start runs on the other hosts. {error} Roving copies no key: give "
                f"{own} one of its own, or name a single host."
            ) from None

    def capacity(self, needs: Resources) -> int:
        count = sum(needs.fits_in(host.size) for host in self._hosts.large_enough(needs).values())
        return drivers_beside_a_worker(count, needs, self.settings)

    def check(self) -> None:
        self._hosts.on_all(self._hosts.options.hosts, lambda host: self._hosts.ask(host, "check"))
        first, *others = self._hosts.options.hosts
        from_there = HostSet(self.settings_in_job(self.settings))

        def hop(host: str) -> None:
            try:
                # An agent that is forwarded ends with the connection, which a driver outlives.
                command = ["env", "-uSSH_AUTH_SOCK", *from_there.ssh(host), "true"]
                self._hosts.ask(first, "enter", "", "", command)
            except RovingError as error:
                raise RovingError(
                    f"A driver on {first} could not start workers on {host}. {error} Give {first} "
                    f"a key to it, or use --on local --workers-on {self.settings.target}."
                ) from None

        self._hosts.on_all(others, hop)

    def up(self) -> None:
        wanted = self._hosts.environment
        lent = {"netrc": wanted.logins.as_netrc(), "variables": wanted.indexes}
        given = json.dumps(lent).encode() + b"\n" + wanted.archive()
        version = None if wanted.is_conda else sys.version_info[:2]

        def ready(host: str) -> None:
            if not self._hosts.reachable[host].is_ready:
                inform(f"Installing the project's requirements on {host}.")
                if said := self._hosts.ask(host, "up", version, given=given):
                    notice(f"On {host}: {said}")

        with self._undone_on_error():
            self._hosts.on_all(self._hosts.reachable, ready)
        self._hosts.describe_again()

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Do what `--down` asks if this block fails, since no run will start and see to it."""
        names = list(self._hosts.reachable)
        try:
            yield
        except RovingError:
            if self.settings.down:
                self._release(names)
            raise

    def _release(self, names: Sequence[str]) -> None:
        try:
            self._down(names)
        except RovingError as error:
            notice(f"--down is not complete. {error}")

    def down(self) -> list[str]:
        return self._down(self._options.hosts)

    def _down(self, everyone: Sequence[str]) -> list[str]:
        own = os.environ.get(HOST)  # Its environment is the one that this runs in.
        removed: list[str] = []
        failed: list[RovingError] = []
        for names in ([h for h in everyone if h != own], [h for h in everyone if h == own]):
            done, errors = self._hosts.on_each(names, lambda host: self._hosts.ask(host, "down"))
            failed += errors.values()
            for host, folders in done.items():
                for folder, is_gone in folders.items():
                    if is_gone:
                        removed.append(f"{host}:{folder}")
                    else:
                        notice(f"{host}:{folder} stays, since a job is using it.")
        if failed:
            for folder in removed:
                inform(f"Removed {folder}.")
            raise together(failed)
        return removed

    def render(self, spec: DriverSpec) -> str:
        orders = json.loads(hosts.inbox(spec)["orders.json"])
        sent = {
            "through": shlex.join(self._hosts.ssh(self._hosts.options.hosts[0])),
            "into": f"{self._options.job_folder}/jobs/{spec.job_name}",
            "code": f"{len(spec.bundle):,} bytes",
            **{key: orders[key] for key in ("command", "variables", "folder", "time", "requeue")},
            "secrets": spec.hidden_secrets,
        }
        return credentials.hidden(json.dumps(sent, indent=2, ensure_ascii=False))

    def submit(self, spec: DriverSpec) -> str:
        with self._undone_on_error() if _releases(spec) else contextlib.nullcontext():
            return self._submit(spec, self._hosts_for(spec))

    def _submit(self, spec: DriverSpec, names: list[str]) -> str:
        gpus, cpus = int(spec.resources.gpu or 0), math.ceil(spec.resources.cpu or 1)
        if spec.resources.cpu:
            spec = spec._replace(variables=cap_threads({}, cpus) | spec.variables)
        given = json.dumps(spec.secrets).encode() + b"\n" + archive_of(hosts.inbox(spec))
        shares = {
            host: Share(host=host, gpus=gpus, cpus=cpus, is_pinned=spec.slot is not None)
            for host in names
        }
        try:
            for host, share in shares.items():
                if self._hosts.ask(host, "start", spec.job_name, share, given=given):
                    return f"{spec.job_name}@{host}"
            return self._queue(spec, shares, given)
        finally:
            self._surveys.clear()

    def _hosts_for(self, spec: DriverSpec) -> list[str]:
        """List the hosts that have the run folder, or else all, the least loaded first."""
        describe = functools.partial(self._hosts.describe, run_folder=spec.runner["folder"])
        found, failed = self._hosts.on_each(self._hosts.large_enough(spec.resources), describe)
        if not found:
            raise together(failed.values())
        names = [name for name, host in found.items() if host.has_folder] or found
        return sorted(names, key=lambda name: len(found[name].cpus_given) / len(found[name].cpus))

    def _queue(self, spec: DriverSpec, shares: dict[str, Share], given: bytes) -> str:
        """Leave a job with the first host, which offers it to itself and the others."""
        first, from_there = next(iter(shares)), HostSet(self.settings_in_job(self.settings))
        commands = {}
        for host, share in shares.items():
            code = self._hosts.code("start", spec.job_name, share, True)
            is_own = host == first
            commands[host] = (
                ["python3", "-Ic", code] if is_own else from_there.through_ssh(host, code)
            )
        facts = {"hosts": list(shares), "gpus": shares[first]["gpus"], "releases": _releases(spec)}
        request = {"note": spec.annotation, "commands": commands, "placement": facts}
        name = spec.job_name + QUEUED
        self._hosts.ask(first, "queue", name, given=json.dumps(request).encode() + b"\n" + given)
        if self.settings.detach:
            inform(f"{spec.name} is pending: {none_free(shares[first]['gpus'], list(shares))}")
        return f"{name}@{','.join(shares)}"

    def _locate(self, job: str) -> str:
        """Return a job as NAME@HOST. For one that was queued, that changes when it starts."""
        queued, _, listed = job.partition("@")
        if not queued.endswith(QUEUED) or job in self._started:
            return self._started.get(job, job)
        name, names = queued.removesuffix(QUEUED), listed.split(",")
        waiting = None
        with contextlib.suppress(Unreachable):  # The job may have left that host.
            waiting = self._survey(names[0]).get(queued)
        if not (waiting and waiting["is_alive"]):
            self._surveys.clear()  # They may be from before it started.
            found, failed = self._hosts.on_each(names, self._survey)
            if host := _hosts_of_jobs(found).get(name):
                return self._started.setdefault(job, f"{name}@{host}")
            if failed and not waiting:
                raise next(iter(failed.values()))
        return f"{queued}@{names[0]}"

    def _survey(self, host: str) -> dict[str, Any]:
        """Ask a host about all of its jobs, in one connection."""
        when, jobs = self._surveys.get(host, (-math.inf, {}))
        if time.monotonic() - when > _SECONDS_FRESH:
            jobs = self._hosts.ask(host, "survey")
            self._surveys[host] = time.monotonic(), jobs
        return jobs

    def status(self, job: str) -> JobStatus | None:
        job = self._locate(job)
        if not (facts := self._survey(host := self._host_of(job)).get(name_of(job))):
            return None
        if facts["is_alive"] and name_of(job).endswith(QUEUED):
            placement, lost = facts["placement"], sorted(facts["lost"].split())
            reason = none_free(placement["gpus"], [h for h in placement["hosts"] if h not in lost])
            aside = f", and {host} cannot reach {', '.join(lost)}" if lost else ""
            return JobStatus("pending", reason + aside, queued=True)
        if facts["is_alive"]:
            return JobStatus("running", host=host)
        if not facts["status"]:
            return JobStatus("ended", f"was killed, or {host} was restarted", host=host)
        return JobStatus.exited(int(facts["status"]), host)

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        job = self._locate(job)
        status = self.status(job) if name_of(job).endswith(QUEUED) else None
        if status and status.state == "pending":  # The cursor is for the job that will start.
            return
        host, offset = self._host_of(job), cursor.get("bytes", 0)
        command = self._hosts.command(host, "tail", name_of(job), offset, follow)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with start(command, **pipes) as ssh:
            assert ssh.stdout
            try:
                while data := os.read(ssh.stdout.fileno(), 1 << 16):
                    offset += len(data)
                    cursor["bytes"] = offset
                    yield 1, data
            finally:
                ssh.terminate()
                self._surveys.pop(host, None)

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        return super().execute(self._locate(job), command, streams, worker)

    def _do(self, host: str, streams: Streams, operation: str, *arguments: object) -> int:
        command = self._hosts.command(host, operation, *arguments, terminal=streams.terminal)
        stdin = subprocess.DEVNULL if streams.stdin is None else streams.stdin
        with start(command, stdin=stdin, stdout=streams.stdout, stderr=streams.stderr) as ssh:
            try:
                return ssh.wait()
            finally:
                ssh.terminate()

    def stop(self, job: str) -> None:
        self._tell(found := self._locate(job), "stop", SECONDS_TO_STOP)
        if (started := self._locate(job)) != found:  # It has only just left the queue.
            self._tell(started, "stop", SECONDS_TO_STOP)
        elif name_of(found).endswith(QUEUED):
            facts = self._survey(self._host_of(found)).get(name_of(found))
            if facts and facts["placement"].get("releases"):
                self._release(self._options.hosts)

    def remove(self, job: str) -> None:
        self._tell(self._locate(job), "remove")

    def _tell(self, job: str, operation: str, *arguments: object) -> None:
        self._hosts.ask(host := self._host_of(job), operation, name_of(job), *arguments)
        self._surveys.pop(host, None)

    def annotations(self) -> dict[str, str]:
        found, failed = self._hosts.on_each(self._hosts.options.hosts, self._survey)
        if not found:
            raise together(failed.values())
        notes = {}
        for name, host in _hosts_of_jobs(found).items():
            job = found[host][name]
            notes[f"{name}@{','.join(job['placement'].get('hosts', [host]))}"] = job["note"]
        return notes


def _releases(spec: DriverSpec) -> bool:
    """Whether a run is to take the hosts down. One of a sweep leaves them to the others."""
    return bool(spec.runner["afterwards"])


def _hosts_of_jobs(surveys: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Find each job's host. Hosts that share a folder all report it.

    Any of them can give an ended job's files, which matters if its machine has been renamed.
    """
    seen = [(name, host, job) for host, jobs in surveys.items() for name, job in jobs.items()]
    ended = {name: host for name, host, job in seen if not job["is_alive"]}
    return ended | {name: host for name, host, job in seen if job["is_here"]}
