"""Drivers on a host, each in a session of its own, which outlives the connection."""

import functools
import json
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from roving._bundle import credentials
from roving._cpus import cap_threads
from roving._errors import RovingError
from roving._messages import inform, notice
from roving._runner.job_runner import SECONDS_TO_STOP
from roving._variables import HOST
from roving.backends import DriverSpec, JobStatus, Resources, Settings, Streams
from roving.backends import _hosts as hosts
from roving.backends._hosts import HostDrivers, name_of
from roving.backends._ssh.hosts import Host, HostSet, start, together

_SECONDS_FRESH = 0.5


class SshDrivers(HostDrivers):
    """Drivers on hosts. Roving itself chooses each one's host, CPUs and GPUs."""

    installs = True

    def __init__(self, settings: Settings, host_set: HostSet) -> None:
        super().__init__(settings)
        self._hosts = host_set
        self._surveys: dict[str, tuple[float, dict[str, Any]]] = {}

    def settings_in_job(self, workers: Settings) -> Settings:
        """Drop `ssh_options`, which are for this machine's `ssh` and name its files."""
        return workers._replace(options=workers.options._replace(ssh_options=()))

    def capacity(self, needs: Resources) -> int:
        return sum(needs.fits_in(host.size) for host in self._hosts.large_enough(needs).values())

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
            if not self._hosts.describe(host).is_ready:
                inform(f"Installing the project's requirements on {host}.")
                if said := self._hosts.ask(host, "up", version, given=given):
                    notice(f"On {host}: {said}")

        self._hosts.on_all(self._hosts.options.hosts, ready)
        self._hosts.forget_facts()

    def down(self) -> list[str]:
        own = os.environ.get(HOST)  # Its environment is the one that this runs in.
        everyone = self._hosts.options.hosts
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
        host, claim = self._claim(spec)
        variables = {HOST: host}
        if claim["gpus"]:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(claim["gpus"])
        if spec.resources.cpu:
            variables = cap_threads(variables, len(claim["cpus"]))
        cpus = None if spec.slot is None else claim["cpus"]
        files = hosts.inbox(spec._replace(variables=variables | spec.variables), cpus=cpus)
        files["claim"] = json.dumps(claim).encode()
        name, secrets = spec.job_name, json.dumps(spec.secrets).encode()
        self._hosts.ask(host, "start", name, given=secrets + b"\n" + hosts.archive_of(files))
        self._surveys.pop(host, None)
        return f"{name}@{host}"

    def _claim(self, spec: DriverSpec) -> tuple[str, dict[str, list[Any]]]:
        """Choose a host and a share of it: the one with the run folder, or else the most room."""
        describe = functools.partial(self._hosts.describe, run_folder=spec.runner["folder"])
        found, failed = self._hosts.on_each(self._hosts.large_enough(spec.resources), describe)
        if not found:
            raise together(failed.values())
        counts = {"gpus": int(spec.resources.gpu or 0), "cpus": math.ceil(spec.resources.cpu or 1)}

        def lack_of_gpus(host: Host) -> int:
            return max(0, counts["gpus"] - len({*host.gpus} - {*host.claimed("gpus")}))

        def rank(host: Host) -> tuple[bool, int, float]:
            return (
                not host.has_folder,
                lack_of_gpus(host),
                len(host.claimed("cpus")) / len(host.cpus),
            )

        name, host = min(found.items(), key=lambda item: rank(item[1]))
        if lack_of_gpus(host):
            notice(f"{name} has too few GPUs free, so {spec.name} shares with another run.")
        least_used = {k: sorted(getattr(host, k), key=host.claimed(k).count) for k in counts}
        return name, {kind: least_used[kind][:count] for kind, count in counts.items()}

    def _survey(self, host: str) -> dict[str, Any]:
        """Ask a host about all of its jobs, in one connection."""
        when, jobs = self._surveys.get(host, (-math.inf, {}))
        if time.monotonic() - when > _SECONDS_FRESH:
            jobs = self._hosts.ask(host, "survey")
            self._surveys[host] = time.monotonic(), jobs
        return jobs

    def status(self, job: str) -> JobStatus | None:
        if not (facts := self._survey(host := self._host_of(job)).get(name_of(job))):
            return None
        if facts["is_alive"]:
            return JobStatus("running", host=host)
        if not facts["status"]:
            return JobStatus("ended", f"was killed, or {host} was restarted", host=host)
        return JobStatus.exited(int(facts["status"]), host)

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        host, offset = self._host_of(job), cursor.setdefault("bytes", 0)
        command = self._hosts.command(host, "tail", name_of(job), offset, follow)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with start(command, **pipes) as ssh:
            assert ssh.stdout
            try:
                while data := os.read(ssh.stdout.fileno(), 1 << 16):
                    cursor["bytes"] += len(data)
                    yield 1, data
            finally:
                ssh.terminate()
                self._surveys.pop(host, None)

    def _do(self, host: str, streams: Streams, operation: str, *arguments: object) -> int:
        command = self._hosts.command(host, operation, *arguments, terminal=streams.terminal)
        stdin = subprocess.DEVNULL if streams.stdin is None else streams.stdin
        with start(command, stdin=stdin, stdout=streams.stdout, stderr=streams.stderr) as ssh:
            try:
                return ssh.wait()
            finally:
                ssh.terminate()

    def stop(self, job: str) -> None:
        self._hosts.ask(host := self._host_of(job), "stop", name_of(job), SECONDS_TO_STOP)
        self._surveys.pop(host, None)

    def remove(self, job: str) -> None:
        self._hosts.ask(host := self._host_of(job), "remove", name_of(job))
        self._surveys.pop(host, None)

    def annotations(self) -> dict[str, str]:
        found, failed = self._hosts.on_each(self._hosts.options.hosts, self._survey)
        if not found:
            raise together(failed.values())
        return {
            f"{n}@{host}": job["note"] for host, jobs in found.items() for n, job in jobs.items()
        }
