"""Workers as the tasks of job arrays, or as steps of the allocation that the driver is in."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Collection
from typing import IO, NamedTuple

from roving._backends.base import EVERY_ADDRESS, Backend, JobSpec, JobStatus
from roving._backends.launcher import Launcher
from roving._backends.options import SlurmOptions
from roving._backends.slurm import commands, scripts, states
from roving._errors import RovingError, Unreachable, UsageError, describe_container_exit
from roving._settings import Settings
from roving._standalone.inventory import FIRST_PLACE
from roving._variables import home

_SECONDS_TO_START = 3.0
# It waits for the driver's end, by SIGKILL too. Jobs that are running end by themselves.
_UNDERTAKER = 'trap "" TERM; ids=$(cat); [ -z "$ids" ] || scancel $ids; rm -rf "$1"'


class SlurmBackend(Backend):
    Options = SlurmOptions
    counts_cpus = True
    start_timeout = 7 * 86400.0

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.isolated = bool(settings.image)
        folder = os.path.expanduser(settings.options.job_folder) or os.path.join(home(), "slurm")
        self.folder = os.path.abspath(folder)
        self._logs: dict[str, str] = {}

    def prepare(self, extras: Collection[str]) -> None:
        settings = self.settings
        scripts.refuse_rovings_own(settings)
        image = settings.image
        if image and "://" not in image:
            image = os.path.abspath(os.path.expanduser(image))
            if not os.path.exists(image):
                raise UsageError(
                    f"There is no image at {image}. Give an Apptainer image's path, or a URL "
                    f"such as docker://{settings.image}."
                )
        volumes = [
            v._replace(source=p) for v, p in zip(settings.volumes, self.host_folders(), strict=True)
        ]
        self.settings = settings._replace(
            image=image,
            volume=tuple(map(str, volumes)),
            options=settings.options._replace(job_folder=self.folder),
        )

    def host_folders(self) -> list[str]:
        return [os.path.abspath(os.path.expanduser(v.source)) for v in self.settings.volumes]

    def launcher(self) -> Launcher:
        from roving._backends.slurm.launcher import SlurmLauncher

        return SlurmLauncher(self)

    def remedy_for_packages(self) -> str:
        if self.isolated:
            return "Add it to the image."
        return "Submit from a venv on the shared disk that has it, or load its module in `setup`."

    def listen_address(self) -> str:
        return EVERY_ADDRESS

    def logs(self, job_id: str) -> str:
        with contextlib.suppress(OSError), open(self._logs[job_id], errors="replace") as file:
            return file.read()
        return ""

    def explained(self, status: JobStatus) -> JobStatus:
        if status.exit_status != scripts.CANNOT_SEE:
            return status
        reason = f"could not write in {self.folder}. Set `job_folder` to one that all nodes share"
        return status._replace(reason=reason)

    @functools.cached_property
    def _own_folder(self) -> str:
        return os.path.join(self.folder, f"workers-{os.urandom(4).hex()}")

    @functools.cached_property
    def _undertaker(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["sh", "-c", _UNDERTAKER, "roving", self._own_folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env=commands.environment(),
            start_new_session=True,
        )

    def _deposit(self, spec: JobSpec) -> str:
        """Put the program where the nodes can read it, and say in which folder."""
        assert self._undertaker
        try:
            os.makedirs(self._own_folder, 0o700, exist_ok=True)
            os.mkdir(folder := os.path.join(self._own_folder, spec.name), 0o700)
            with open(os.open(f"{folder}/program", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(spec.program)
        except OSError as error:
            raise UsageError(
                f"Cannot write in {self.folder}: {error.strerror}. Set `job_folder`."
            ) from None
        return folder

    def _script(self, spec: JobSpec, folder: str, first: int) -> str:
        settings = self.settings._replace(gpu=0, worker_gpu=spec.resources.gpu or 0)
        python = settings.options.python or ("python3" if self.isolated else sys.executable)
        return scripts.of_workers(settings, folder, first, os.path.expanduser(python))

    def _forget(self, ids: Collection[str]) -> None:
        folders = {os.path.dirname(self._logs.pop(job, "")) for job in ids}
        for folder in folders - set(map(os.path.dirname, self._logs.values())) - {""}:
            shutil.rmtree(folder, ignore_errors=True)


class Arrays(SlurmBackend):
    seconds_between_looks = 1.0
    most_seconds_between_looks = 60.0

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        folder, ids = self._deposit(spec), []
        needs = spec.resources._replace(cpu=spec.resources.cpu or spec.workers)
        options = scripts.options_of_workers(self.settings, f"roving-{spec.name}", needs)
        try:
            for part in commands.in_arrays(count):
                tasks = [f"--array=0-{len(part) - 1}"] * (len(part) > 1)
                job = self._submit([*tasks, *options], self._script(spec, folder, part.start))
                ids += [f"{job}_{n}" for n in range(len(part))] if tasks else [job]
        except RovingError:
            commands.cancel(ids)
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._logs |= {job: f"{folder}/{index}.log" for index, job in enumerate(ids)}
        return ids

    def _submit(self, options: list[str], script: str) -> str:
        job = ""
        if avoided := self.hosts_to_avoid():
            with contextlib.suppress(RovingError):  # They may be all the nodes that there are.
                job = commands.submit([f"--exclude={','.join(avoided)}", *options], script)
        job = job or commands.submit(options, script)
        assert self._undertaker.stdin
        with contextlib.suppress(BrokenPipeError):
            self._undertaker.stdin.write(f"{job}\n".encode())
        return job

    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        try:
            rows = states.queue()
        except Unreachable:
            return {}
        gone = JobStatus("ended", "has left Slurm's queue")
        return {job: self.explained(rows[job].status) if job in rows else gone for job in ids}

    def stop(self, ids: Collection[str]) -> None:
        try:
            commands.cancel(ids)
        finally:
            self._forget(ids)


class _Step(NamedTuple):
    srun: subprocess.Popen[bytes]
    said: IO[bytes]
    node: str
    cpus: float
    places: range
    began: float


# Roles whose settings differ have a backend each, with a thread of its own.
_nodes_of_replicas: dict[str, str] = {}
_dealing = threading.Lock()


class Steps(SlurmBackend):
    seconds_between_looks = 0.1  # Each `srun` does the waiting, so a look asks Slurm nothing.

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._steps: dict[str, _Step] = {}
        self._ending: list[subprocess.Popen[bytes]] = []

    @functools.cached_property
    def _cpus_by_node(self) -> dict[str, int]:
        if "SLURM_JOB_ID" not in os.environ:
            raise UsageError('workers_as is "steps", but this driver is in no allocation.')
        nodes = commands.run("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"])
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        cpus = [int(count) for count, times in runs for _ in range(int(times or 1))]
        return dict(zip(nodes.split(), cpus or [1] * len(nodes), strict=False))

    def unlike_hosts(self) -> int:
        return len(self._cpus_by_node)

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        assert self._cpus_by_node
        folder = self._deposit(spec)
        return [self._start(spec, folder, index) for index in range(count)]

    def _start(self, spec: JobSpec, folder: str, index: int) -> str:
        job, options = f"{spec.name}-{index}", self.settings.options
        node = self._deal(job) if spec.role else self._least_loaded()
        needs = spec.resources._replace(cpu=spec.resources.cpu or spec.workers)
        # A driver that `srun` started has a step of its own, which would keep theirs waiting.
        is_exact = any(spec.resources) and "SLURM_STEP_ID" not in os.environ
        if is_exact:
            size = ["--exact", "--mem=0", "--gres=none", *scripts.size(needs, options.gpu_type)]
        else:  # Like local workers, they share what there is, and never wait for each other.
            size = ["--overlap", "--whole", "--mem=0"]
        srun = ["srun", f"--job-name=roving-{job}", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
        srun += "--export=ALL", "--mpi=none", *size, *scripts.words_of(options.srun)
        said = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as the step is known)
        places = self._free_places(node, spec.workers) if needs.gpu and not is_exact else range(0)
        script = f"unset SLURM_ARRAY_TASK_ID; export {FIRST_PLACE}={places.start}\n"
        script += self._script(spec, folder, index)
        try:
            process = subprocess.Popen(
                [*srun, "bash", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                env=commands.environment() | {"SLURM_JOB_ID": os.environ["SLURM_JOB_ID"]},
                start_new_session=True,
            )
        except FileNotFoundError:
            raise commands.missing("srun") from None
        self._steps[job] = _Step(process, said, node, needs.cpu or 1, places, time.monotonic())
        self._logs[job] = f"{folder}/{index}.log"
        return job

    def _free_places(self, node: str, count: int) -> range:
        """Steps that overlap see all of their node's GPUs, and divide them by these numbers."""
        taken = {n for step in self._steps.values() if step.node == node for n in step.places}
        runs = (range(first, first + count) for first in itertools.count())
        return next(places for places in runs if taken.isdisjoint(places))

    def _least_loaded(self) -> str:
        """Slurm would fill one node before it began on the next."""
        cpus, load = self._cpus_by_node, Counter[str]()
        for step in self._steps.values():
            load[step.node] += round(100 * step.cpus)
        return min(self._usable_nodes(), key=lambda node: load[node] / cpus[node])

    def _deal(self, job: str) -> str:
        """A group's allocation is sized for as many replicas on each node, whatever their roles."""
        with _dealing:
            counts = Counter(_nodes_of_replicas.values())
            _nodes_of_replicas[job] = node = min(self._usable_nodes(), key=counts.__getitem__)
        return node

    def _usable_nodes(self) -> list[str]:
        nodes = list(self._cpus_by_node)
        return [node for node in nodes if node not in self.hosts_to_avoid()] or nodes

    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        self._ending = [srun for srun in self._ending if srun.poll() is None]
        return {job: self._status(self._steps[job], self._logs[job]) for job in ids}

    def _status(self, step: _Step, log: str) -> JobStatus:
        code = step.srun.poll()
        said = os.pread(step.said.fileno(), 4096, 0).decode(errors="replace")
        if code is None:
            if os.path.exists(log):
                return JobStatus("running", host=step.node)
            is_late = time.monotonic() - step.began > _SECONDS_TO_START
            return JobStatus("pending", f"the allocation has no room on {step.node}" * is_late)
        reason = describe_container_exit(code, "oom" in said.lower())
        if "Unable to create step" in said:
            reason = f"was refused. srun: {commands.reason_in(said)}"
        return self.explained(JobStatus("ended", reason, 0 < code < 128, code, step.node))

    def stop(self, ids: Collection[str]) -> None:
        for step in filter(None, (self._steps.pop(job, None) for job in ids)):
            step.srun.terminate()
            step.said.close()
            self._ending.append(step.srun)
        with _dealing:
            for job in ids:
                _nodes_of_replicas.pop(job, None)
        self._forget(ids)
