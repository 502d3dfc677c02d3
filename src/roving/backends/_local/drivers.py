"""Drivers on this machine. A job is a job runner's process, in the working folder itself."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import ClassVar

import psutil

from roving._bundle import credentials, freezing
from roving._cpus import cap_threads, cpu_count
from roving._errors import RovingError, UsageError
from roving._interpreter import python_command
from roving._runner import job_runner, sysinfo
from roving._runner.common import RunnerSpec, for_exec
from roving._runner.frozen import WORKSPACE_VARIABLE
from roving.backends import DriverJobs, DriverSpec, JobStatus, Resources, Streams, WorkersJob
from roving.backends._local import machine
from roving.backends._processes import call, reap_later

_IN_PLACE = "a local run uses this machine's own Python and files"


class LocalDrivers(DriverJobs):
    """Drivers as processes. A job is "HOST PID START_TIME"."""

    refuses: ClassVar[Mapping[str, str]] = {
        **DriverJobs.refuses,
        **dict.fromkeys(("up", "down"), "this machine needs no provisioning"),
        **dict.fromkeys(("image", "include", "ship", "registry", "base_image"), _IN_PLACE),
    }
    python = sys.executable
    has_terminals = keeps_output = False

    def capacity(self, needs: Resources) -> int:
        size = Resources(cpu_count(), len(sysinfo.visible_gpus()) or None, sysinfo.memory())
        return max(1, needs.fits_in(size))

    def render(self, spec: DriverSpec) -> str:
        variables = {**spec.variables, **spec.hidden_secrets}
        lines = [f"{key}={shlex.quote(value)}" for key, value in variables.items()]
        return credentials.hidden(" \\\n".join([*lines, shlex.join(spec.command)]))

    def submit(self, spec: DriverSpec) -> str:
        runner, environment = self._ready(spec)
        assert runner["work"]
        with open(path := os.path.join(runner["work"], "orders.json"), "w") as file:
            json.dump(runner, file)
        with machine.drivers_gpus(spec, environment) as claims:
            process = subprocess.Popen(
                [*python_command(sys.executable, [], job_runner.__name__), path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=claims,
                env={key: for_exec(value) for key, value in environment.items()},
                start_new_session=True,
            )
        job = _job_of(process.pid)
        reap_later(process)
        return job

    def this_process(self) -> str:
        """Return the calling process as a job."""
        return _job_of(os.getpid())

    def run_here(self, spec: DriverSpec, on_start: Callable[[str], object]) -> int:
        """Be the job runner, so that the command has this terminal, and return its exit status.

        `on_start` is given the job, once nothing is left to refuse.
        """
        runner, environment = self._ready(spec)
        on_start(self.this_process())
        with machine.drivers_gpus(spec, environment):
            os.environ.update(environment)
            return job_runner.run(runner)

    def _ready(self, spec: DriverSpec) -> tuple[RunnerSpec, dict[str, str]]:
        """Write the job's files, and return its runner's configuration and its environment."""
        if problem := job_runner.problem_with(spec.command[0], spec.variables.get("PATH")):
            raise UsageError(problem)
        work = tempfile.mkdtemp(prefix="roving-")
        for name, content in spec.files.items():
            with open(os.path.join(work, name), "wb") as file:
                file.write(content)
        environment = machine.environment_for(spec.resources)
        if spec.resources.cpu:
            environment = cap_threads(environment, max(1, round(spec.resources.cpu)))
        environment |= {**spec.variables, **spec.secrets}
        runner: RunnerSpec = {**spec.runner, "work": work, "snapshot": _snapshot_for(spec)}
        if spec.slot is not None:
            cpus = math.ceil(spec.resources.cpu or 1)
            runner["cpus"] = sysinfo.share(sysinfo.cpus(), cpus, spec.slot)
        return runner, environment

    def status(self, job: str) -> JobStatus | None:
        return JobStatus("running", host=os.uname().nodename) if _process(job) else None

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        if worker and self.settings.workers_on not in ("", "local"):
            raise RovingError(f"That job is on {worker.host}, as {worker.id}. Enter it there.")
        process = _process(job)
        try:
            return call(command, streams, cwd=_folder_of(process), env=_environment_of(process))
        except OSError as error:
            raise UsageError(f"Cannot run {command[0]!r}: {error.strerror}.") from None

    def stop(self, job: str) -> None:
        if not (process := _process(job)):
            return
        deadline = time.monotonic() + job_runner.SECONDS_TO_STOP
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
            while _process(job):
                time.sleep(0.02)
                if time.monotonic() > deadline:
                    process.kill()

    def remove(self, job: str) -> None:
        """Do nothing, since a process that has ended leaves nothing."""


def _snapshot_for(spec: DriverSpec) -> str | None:
    """Return the frozen code of a run that has waited. The first run with that code lays it out."""
    if not (manifest := spec.runner["manifest"]):
        return None
    digest = hashlib.sha256(spec.bundle + json.dumps(manifest).encode()).hexdigest()
    folder = os.path.join(os.path.dirname(spec.runner["folder"]), f"code-{digest[:8]}")
    if spec.slot is None:
        folder = os.path.join(spec.runner["folder"], f"code-{spec.id}")
    if not os.path.isdir(folder):
        try:
            freezing.lay_out(spec.bundle, manifest, folder)
        except OSError as error:
            raise UsageError(f"Cannot write {folder}: {error.strerror}.") from None
    return folder


def _environment_of(job: psutil.Process | None) -> dict[str, str] | None:
    """Return the command's environment. A job runner that `roving run` became has another."""
    with contextlib.suppress(psutil.Error, IndexError):
        return job.children()[0].environ() if job else None
    return None


def _folder_of(job: psutil.Process | None) -> str | None:
    """Return the command's working folder, unless it has just ended."""
    if os.path.isdir(workspace := (_environment_of(job) or {}).get(WORKSPACE_VARIABLE, "")):
        return workspace
    with contextlib.suppress(psutil.Error):
        return job.cwd() if job else None
    return None


def _job_of(pid: int) -> str:
    """Name a process as a job. Pids are reused, and machines may share a home folder."""
    return f"{os.uname().nodename} {pid} {psutil.Process(pid).create_time():.0f}"


def _process(job: str) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error, ValueError):
        host, pid, began = job.rsplit(" ", 2)
        process = psutil.Process(int(pid))
        is_same = host == os.uname().nodename and abs(process.create_time() - float(began)) < 2
        if is_same and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None
