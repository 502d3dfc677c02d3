"""This machine.

Workers are the driver's children, unless `supervised` makes jobs of them.

Drivers on this machine. A job is a keeper's process, which runs in the working folder itself.
"""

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
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import IO, Any, ClassVar, NamedTuple, cast

import psutil

from roving._bundle import credentials, freezing
from roving._config import Settings
from roving._config.resources import Resources
from roving._cpus import cap_threads, cpu_count
from roving._errors import RovingError, UsageError
from roving._interpreter import python_command
from roving._messages import describe_exit, notice
from roving._runner import job_runner, sysinfo
from roving._runner.common import RunnerSpec, for_exec
from roving._runner.frozen import WORKSPACE_VARIABLE
from roving.backends._base import (
    Backend,
    DriverSpec,
    JobSpec,
    JobStatus,
    Launcher,
    Streams,
    WorkersJob,
)
from roving.backends._storage import InPlace


class _Job(NamedTuple):
    process: subprocess.Popen[bytes]
    log: IO[bytes]


class LocalBackend(Backend):
    python = sys.executable
    is_here = True
    seconds_between_looks = 0.1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.direct = not settings.supervised
        self._jobs: dict[str, _Job] = {}
        self._gpus_in_use: list[str] = []

    def listen_address(self) -> str:
        return "127.0.0.1"

    def launcher(self) -> Launcher:

        return LocalLauncher(self)

    def equip(self, resources: Resources) -> tuple[dict[str, str], Callable[[], object]]:
        """A worker gets the least used GPUs. Nothing is refused: a laptop rehearses a cluster."""
        environment = dict(os.environ)
        if resources.memory and resources.memory > sysinfo.memory():
            notice(f"Workers ask for {resources.memory} MB, more than this machine has.")
        if not resources.gpu:
            return environment, lambda: None
        gpus = sorted(sysinfo.visible_gpus(), key=self._gpus_in_use.count)[: resources.gpu]
        if len(gpus) < resources.gpu:
            notice(f"Workers ask for gpu={resources.gpu}, and this machine has {len(gpus)}.")
        self._gpus_in_use += gpus
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)

        def give_back() -> None:
            for gpu in gpus:
                self._gpus_in_use.remove(gpu)

        return environment, give_back

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        return [self._start(spec, index) for index in range(count)]

    def _start(self, spec: JobSpec, index: int) -> str:
        import tempfile

        from roving._runner.bootstrap import INDEX_VARIABLE

        log = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as the job is known)
        process = subprocess.Popen(
            [self.python, "-P", "-"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**os.environ, INDEX_VARIABLE: str(index)},
            start_new_session=True,  # As on a cluster, the terminal's signals do not reach it.
        )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(spec.program)
        job_id = f"{spec.name}-{index}"
        self._jobs[job_id] = _Job(process, log)
        return job_id

    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        codes = {job_id: self._jobs[job_id].process.poll() for job_id in ids}
        return {
            job_id: JobStatus("running")
            if code is None
            else JobStatus("ended", describe_exit(code))
            for job_id, code in codes.items()
        }

    def logs(self, job_id: str) -> str:
        log = self._jobs[job_id].log
        return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")

    def stop(self, ids: Collection[str]) -> None:
        for job_id in ids:
            if job := self._jobs.pop(job_id, None):
                job.process.kill()
                job.process.wait()
                job.log.close()


create = LocalBackend

__all__ = ["LocalBackend", "create"]


_IN_PLACE = "a local run uses this machine's own Python and files"


class LocalLauncher(Launcher):
    refuses: ClassVar[Mapping[str, str]] = {
        **Launcher.refuses,
        **dict.fromkeys(("up", "down"), "this machine needs no readying"),
        **dict.fromkeys(("image", "include", "ship", "registry", "base_image"), _IN_PLACE),
    }
    python = sys.executable
    storage = InPlace()
    has_images = has_terminals = keeps_output = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def places(self, needs: Resources) -> int:
        machine = Resources(cpu_count(), len(sysinfo.visible_gpus()) or None, sysinfo.memory())
        return max(1, needs.fits_in(machine))

    def render(self, spec: DriverSpec) -> str:
        variables = {**spec.variables, **spec.hidden_secrets}
        lines = [f"{key}={shlex.quote(value)}" for key, value in variables.items()]
        return credentials.hidden(" \\\n".join([*lines, shlex.join(spec.command)]))

    def launch(self, spec: DriverSpec) -> str:
        orders, environment = self._ready(spec)
        with open(path := os.path.join(orders["work"], "orders.json"), "w") as file:
            json.dump(orders, file)
        process = subprocess.Popen(
            [*python_command(sys.executable, [], job_runner.__name__), path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={key: for_exec(value) for key, value in environment.items()},
            start_new_session=True,
        )
        job = _job_of(process.pid)
        threading.Thread(target=process.wait, name="roving-reaper", daemon=True).start()
        return job

    def this_process(self) -> str:
        return _job_of(os.getpid())

    def run_here(self, spec: DriverSpec, on_start: Callable[[str], object]) -> int:
        orders, environment = self._ready(spec)
        on_start(self.this_process())
        os.environ.update(environment)
        return job_runner.run(cast(RunnerSpec, orders))

    def _ready(self, spec: DriverSpec) -> tuple[dict[str, Any], dict[str, str]]:
        if problem := job_runner.problem_with(spec.command[0], spec.variables.get("PATH")):
            raise UsageError(problem)
        work = tempfile.mkdtemp(prefix="roving-")
        for name, content in spec.files.items():
            with open(os.path.join(work, name), "wb") as file:
                file.write(content)
        environment = self._backend.equip(spec.resources)[0]
        if spec.resources.cpu:
            environment = cap_threads(environment, max(1, round(spec.resources.cpu)))
        environment |= {**spec.variables, **spec.secrets}
        orders = {**spec.orders, "work": work, "snapshot": _snapshot_for(spec)}
        if spec.slot is not None:
            cpus = math.ceil(spec.resources.cpu or 1)
            orders["cpus"] = sysinfo.share(sysinfo.cpus(), cpus, spec.slot)
            if spec.resources.gpu:
                gpus = sysinfo.share(sysinfo.visible_gpus(), spec.resources.gpu, spec.slot)
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return orders, environment

    def look(self, job: str) -> JobStatus | None:
        return JobStatus("running", host=os.uname().nodename) if _process(job) else None

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        if worker and self._backend.settings.workers_on not in ("", "local"):
            raise RovingError(f"That job is on {worker.host}, as {worker.id}. Enter it there.")
        process = _process(job)
        try:
            return subprocess.call(
                command,
                stdin=subprocess.DEVNULL if streams.stdin is None else streams.stdin,
                stdout=streams.stdout,
                stderr=streams.stderr,
                cwd=_folder_of(process),
                env=_environment_of(process),
            )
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
        """A process leaves nothing."""


def _snapshot_for(spec: DriverSpec) -> str | None:
    """The frozen code of a sweep's run. The first run with that code puts it in the sweep."""
    if not (manifest := spec.orders["manifest"]):
        return None
    digest = hashlib.sha256(spec.bundle + json.dumps(manifest).encode()).hexdigest()
    folder = os.path.join(os.path.dirname(spec.orders["folder"]), f"code-{digest[:8]}")
    if not os.path.isdir(folder):
        try:
            freezing.lay_out(spec.bundle, manifest, folder)
        except OSError as error:
            raise UsageError(f"Cannot write {folder}: {error.strerror}.") from None
    return folder


def _environment_of(job: psutil.Process | None) -> dict[str, str] | None:
    """Its command's, since a keeper that `roving run` became was not started with the run's."""
    with contextlib.suppress(psutil.Error, IndexError):
        return job.children()[0].environ() if job else None
    return None


def _folder_of(job: psutil.Process | None) -> str | None:
    """Its command's working folder, unless it has just ended."""
    if os.path.isdir(workspace := (_environment_of(job) or {}).get(WORKSPACE_VARIABLE, "")):
        return workspace
    with contextlib.suppress(psutil.Error):
        return job.cwd() if job else None
    return None


def _job_of(pid: int) -> str:
    """Pids are reused, and a home folder may be shared between machines."""
    return f"{os.uname().nodename} {pid} {psutil.Process(pid).create_time():.0f}"


def _process(job: str) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error, ValueError):
        host, pid, began = job.rsplit(" ", 2)
        process = psutil.Process(int(pid))
        is_same = host == os.uname().nodename and abs(process.create_time() - float(began)) < 2
        if is_same and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None
