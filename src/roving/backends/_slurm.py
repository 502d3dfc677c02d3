"""The Slurm backend, which runs the site's own commands.

`BatchBackend` does most of the work. This module adds Slurm's options and states, requeueing, and
workers as steps of the allocation that their driver is in. Options go as arguments, since
`#SBATCH` lines have no sure quoting.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import re
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from typing import IO, ClassVar, NamedTuple, Self

from roving._errors import RovingError, UsageError
from roving._runner.sysinfo import FIRST_PLACE
from roving.backends import (
    BatchBackend,
    BatchDriverJobs,
    BatchRequest,
    BatchWorkerJobs,
    DriverJobs,
    JobSpec,
    JobStatus,
    Resources,
    Settings,
    WorkerJobs,
)
from roving.backends._options import SlurmOptions, words_of

_ROVINGS_FLAGS = (
    "-a", "--array", "--wrap", "-W", "--wait", "--test-only", "--export", "-M", "--clusters",
    "--signal", "--requeue", "--no-requeue", "-o", "--output", "-e", "--error",
)  # fmt: skip
_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
_OF_ANOTHER_CALL = ("SLURM_", "SQUEUE_", "SCANCEL_", "SRUN_", "SBATCH_ARRAY", "SBATCH_WAIT")
_OF_AN_ALLOCATION = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR")
_SECONDS_OF_WARNING = 120
# Slurm's signal may come a minute early, which is too much of a short limit.
_SHORTEST_WARNED = 600
_SECONDS_TO_START_A_STEP = 3.0


class SlurmBackend(BatchBackend):
    """Slurm, from a login node or from inside a job."""

    Options = SlurmOptions
    name = "Slurm"
    index_variable = "SLURM_ARRAY_TASK_ID"
    cancel_command = ("scancel",)
    host_expression = "$SLURMD_NODENAME"
    passes_environment = True
    reports_exits = True
    unreachable_pattern = "Unable to contact|Socket timed out|Zero Bytes|backup controller"
    queue_full_pattern = "(Max|Grp)SubmitJob"

    _largest_array: ClassVar[int] = 0

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        wanted = self.settings.options.workers_as
        if wanted == "steps" or (wanted == "auto" and "SLURM_JOB_ID" in os.environ):
            return Steps(self)
        return BatchWorkerJobs(self)

    @functools.cached_property
    def drivers(self) -> DriverJobs:
        return SlurmDrivers(self)

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        for word in words_of(self.settings.options.sbatch):
            flag = word.partition("=")[0] if word.startswith("--") else word[:2]
            # Slurm takes the beginning of a long option for the whole.
            if flag.startswith("-") and any(own.startswith(flag) for own in _ROVINGS_FLAGS):
                raise UsageError(f"The setting `sbatch` cannot have {flag}, which Roving decides.")
        return super().prepare(extras, for_project)

    def submit_command(self, request: BatchRequest) -> list[str]:
        options, words = self.settings.options, ["sbatch"]
        if request.avoid:
            words.append(f"--exclude={','.join(request.avoid)}")
        if request.tasks > 1:
            cap = f"%{request.at_once}" if request.at_once else ""
            words.append(f"--array=0-{request.tasks - 1}{cap}")
        words += f"--job-name={request.name}", "--export=ALL", "--output=/dev/null"
        words += "--ntasks-per-node=1", *_size_flags(request.needs, options.gpu_type)
        named = {k: getattr(options, k) for k in ("partition", "account", "qos", "constraint")}
        named["time"] = math.ceil(request.seconds / 60)
        words += (f"--{key}={value}" for key, value in named.items() if value)
        if request.is_driver:
            words += self._driver_flags(request.seconds)
        else:  # The pool replaces a lost worker, so Slurm is not to.
            warning = math.ceil(min(_SECONDS_OF_WARNING, (request.seconds or math.inf) / 4))
            words += "--nodes=1", "--no-requeue", f"--signal=B:USR1@{warning}"
        words += words_of(options.sbatch)
        if arrays := sorted({job.partition("_")[0] for job in request.after}):
            words.append(f"--dependency=afterany:{':'.join(arrays)}")
        return words

    def _driver_flags(self, seconds: float) -> list[str]:
        flags = [f"--nodes={self.settings.nodes}"]
        if self.settings.nodes > 1:
            flags.append("--no-kill")
        flags.append("--requeue" if self.settings.requeue > 0 else "--no-requeue")
        # The job runner minds a limit that it knows. The signal is for any other, and preemption.
        if not 0 < seconds < _SHORTEST_WARNED:
            flags.append("--signal=B:USR1@60")
        return [*flags, f"--comment=roving:{self.folder}"]

    def submit(self, command: list[str], script: str, secrets: Mapping[str, str]) -> str:
        return super().submit([command[0], "--parsable", *command[1:]], script, secrets)

    def job_id(self, output: str) -> str:
        # A site's wrapper may print more, and a federation adds its cluster.
        found: list[str] = re.findall(r"(?m)^(\d+)(?:;.*)?$", output)
        return found[-1] if found else ""

    def task_id(self, job: str, index: int) -> str:
        return f"{job}_{index}"

    def query(self) -> dict[str, JobStatus]:
        return {job: row.status for job, row in self.squeue().items()}

    def squeue(self) -> dict[str, Row]:
        """List all of the user's jobs and tasks, those that ended lately too."""
        columns = ",".join(f"{name}:|" for name in _COLUMNS.split())
        flags = "--noheader", "--array", "--all", "--states=all", f"--user={os.getuid()}"
        return parse_queue(self.run(["squeue", *flags, f"--Format={columns}"]))

    def largest_array(self) -> int:
        if not self._largest_array:
            config = ""
            with contextlib.suppress(RovingError):  # A site may keep it private.
                config = self.run(["scontrol", "show", "config"])
            limits = re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)(\d+)", config)
            SlurmBackend._largest_array = max(1, min(map(int, limits), default=1001))
        return self._largest_array

    def environment(self) -> dict[str, str]:
        # An enclosing job's array index, binding, GPUs and scratch folder must not reach a new one.
        dropped = _OF_ANOTHER_CALL + (_OF_AN_ALLOCATION if "SLURM_JOB_ID" in os.environ else ())
        return {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(dropped)}


def _size_flags(needs: Resources, gpu_type: str) -> list[str]:
    flags = [f"--cpus-per-task={math.ceil(needs.cpu or 1)}"]
    if needs.memory:
        flags.append(f"--mem={needs.memory}M")
    if needs.gpu:
        flags.append("--gres=" + ":".join(filter(None, ["gpu", gpu_type, str(needs.gpu)])))
    return flags


# What Slurm says of jobs.

_TOO_FEW_NODES = "PartitionNodeLimit"
_COLUMNS = "JobArrayID JobID State Reason BatchHost exit_code RestartCnt Comment"
_PENDING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
_ENDINGS = {
    "COMPLETED": "",
    "FAILED": "",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "reached its deadline",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "was lost with its node",
    "BOOT_FAIL": "had a node that did not boot",
    "OUT_OF_MEMORY": "went past its memory limit. Ask for more `memory`",
}
_MEANINGS = {
    _TOO_FEW_NODES: "its partition has too few nodes, or they are down",
    "PartitionConfig": "it asks for more time or nodes than its partition allows",
    "Resources": "no node has room",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "it may not begin yet",
    "JobArrayTaskLimit": "others of its array are running",
}
# Slurm takes such a job, and leaves it pending for ever.
_NEVER = re.compile(
    r"PartitionTimeLimit|PartitionConfig|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|\w+Max\w+Per(Job|Node)\w*|QOSMin\w+"
)
# Whole phrases, since `srun` also prints the names of nodes and jobs.
_OUT_OF_MEMORY = re.compile(r"Detected \d+ oom[-_]kill event|: tasks? [\d,-]+: Out Of Memory")


class Row(NamedTuple):
    """One job or task in `squeue`'s listing."""

    number: str
    """An array's task has a plain id too, which is the one that `srun` takes."""
    status: JobStatus
    comment: str


def parse_queue(listing: str) -> dict[str, Row]:
    """Read `squeue`'s listing, and pass over any other line, such as a site's banner."""
    rows = {}
    for line in listing.splitlines():
        if len(cells := line.removesuffix("|").split("|", 7)) == 8:
            job, number, state, reason, host, exit_code, restarts, comment = map(str.strip, cells)
            status = _status(state, reason, _exit_code(exit_code), may_give_up=restarts == "0")
            host = "" if host in ("n/a", "(null)") else host
            rows[job] = Row(number, status._replace(host=host, restarts=int(restarts)), comment)
    return rows


def _exit_code(text: str) -> int:
    """Read CODE:SIGNAL, or the wait status of `squeue` before 23.02. A signal is negative."""
    if text.isdecimal():
        return -(int(text) & 0x7F) or int(text) >> 8
    found = re.fullmatch(r"(\d+):(\d+)", text)
    return -int(found[2]) or int(found[1]) if found else 0


def _status(state: str, reason: str, code: int, may_give_up: bool = True) -> JobStatus:
    if state in _PENDING:
        said = f"{reason} ({_MEANINGS[reason]})" if reason in _MEANINGS else reason
        if may_give_up and _NEVER.fullmatch(reason):
            return JobStatus("ended", f"can never start: Slurm holds it for {said}", permanent=True)
        return JobStatus("pending", "" if reason == "None" else said)
    if state not in _ENDINGS:
        return JobStatus("running")
    if _ENDINGS[state]:
        return JobStatus("ended", f"{_ENDINGS[state]} ({state})")
    if state == "FAILED" and not code:
        return JobStatus("ended", f"failed ({reason or state})")
    return JobStatus.exited(code)


# Drivers.


class SlurmDrivers(BatchDriverJobs):
    """Drivers' jobs, which on Slurm can have several nodes, and be signalled and requeued."""

    scheduler: SlurmBackend
    refuses: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("up", "down"), "a Slurm cluster needs no provisioning"),
        **dict.fromkeys(("registry", "base_image"), "no image is built for Slurm"),
    }
    default_requeue = 100
    stop_command = "scancel", "--batch", "--signal=TERM"

    def requeue_command(self) -> list[str] | None:
        return requeue_command(self.settings.requeue) if self.settings.requeue > 0 else None

    def refuse_if_held(self, status: JobStatus) -> None:
        # Later on, too few nodes would more likely mean that some are down.
        lacks_nodes = self.settings.nodes > 1 and status.reason.startswith(_TOO_FEW_NODES)
        if status.never_ran or lacks_nodes:
            reason = status.reason if status.never_ran else f"is held for {status.reason}"
            raise RovingError(f"Its job {reason}. Ask for less, or for another partition.")

    def status_from_accounts(self, job_id: str) -> JobStatus | None:
        sacct = "sacct", "-nXP", f"--jobs={job_id}", "--format=State,ExitCode"
        try:
            found = re.findall(r"(?m)^([A-Z_]+).*\|(\d+:\d+)$", self.scheduler.run(sacct))
        except RovingError:  # Not every site keeps accounts.
            return None
        state, exit_code = found[-1] if found else ("", "")
        return _status(state, "", _exit_code(exit_code)) if state in _ENDINGS else None

    def exec_command(self, job_id: str, host: str, command: list[str], terminal: bool) -> list[str]:
        if not (row := self.scheduler.squeue().get(job_id)):
            raise RovingError(f"Slurm no longer has the job {job_id}.")
        srun = ["srun", f"--jobid={row.number}", "--overlap", "--whole", "--mem=0", "--quiet"]
        srun += "--nodes=1", "--ntasks=1", "--mpi=none", f"--nodelist={host}"
        return [*srun, *(["--pty"] if terminal else []), *command]

    def job_folders(self) -> set[str]:
        comments = {row.comment for row in self.scheduler.squeue().values()}
        others = {text.removeprefix("roving:") for text in comments if text.startswith("roving:")}
        return {*others, self.scheduler.folder}

    def allocation_options(self, needs: Resources) -> list[str]:
        keys = ["partition", "account", "qos", "constraint", "sbatch"]
        return [*keys, "gpu_type"] if needs.gpu else keys

    def settings_in_job(self, workers: Settings) -> Settings:
        workers = super().settings_in_job(workers)
        if workers.options.workers_as != "auto":
            return workers
        # A driver's own allocation is for its workers only if it has several nodes.
        way = "steps" if self.settings.nodes > 1 else "array"
        return workers._replace(options=workers.options._replace(workers_as=way))

    def check(self) -> None:
        needs, seconds = self.settings.driver_resources, self.settings.time
        request = BatchRequest("roving-doctor", needs, seconds, is_driver=True)
        sbatch, *flags = self.scheduler.submit_command(request)
        self.scheduler.run([sbatch, "--test-only", *flags], "#!/bin/sh\n")


def requeue_command(limit: int) -> list[str]:
    """Return the command by which a job requeues itself after its time limit or a preemption.

    An array's last task has the array's own id, by which all of its tasks would be requeued.
    A driver that was cut off may find the job restarted already: it is then its successor's.
    """
    script = f"""\
job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
restarts=${{SLURM_RESTART_COUNT:-0}}
[ "$restarts" -lt {limit} ] || exit 1
record=$(scontrol -o show job "$job")
case "$1 $record" in time* | *" PreemptTime="[0-9]*) ;; *) exit 1 ;; esac
case "$record" in *" Restarts=$restarts "*) ;; *" Restarts="*) exit 0 ;; esac
exec scontrol requeue "$job"
"""
    return ["sh", "-c", script, "roving"]


# Workers inside an allocation.


class _Step(NamedTuple):
    """One running `srun`, and the file that takes what it prints."""

    srun: subprocess.Popen[bytes]
    output: IO[bytes]
    node: str
    cpus: float
    places: range
    began: float


# Roles whose settings differ have a backend each, with a thread of its own.
_nodes_of_replicas: dict[str, str] = {}
_dealing = threading.Lock()


class Steps(BatchWorkerJobs):
    """Workers' jobs as steps of the allocation that the driver is in."""

    poll_seconds = 0.1, 0.1  # Each `srun` does the waiting, so a poll asks Slurm nothing.

    def __init__(self, scheduler: SlurmBackend) -> None:
        super().__init__(scheduler)
        self._steps: dict[str, _Step] = {}
        self._ending: list[subprocess.Popen[bytes]] = []

    @functools.cached_property
    def _cpus_by_node(self) -> dict[str, int]:
        if "SLURM_JOB_ID" not in os.environ:
            raise UsageError('workers_as is "steps", but this driver is in no allocation.')
        node_list = os.environ["SLURM_JOB_NODELIST"]
        nodes = self.scheduler.run(["scontrol", "show", "hostnames", node_list])
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        cpus = [int(count) for count, times in runs for _ in range(int(times or 1))]
        return dict(zip(nodes.split(), cpus or [1] * len(nodes), strict=False))

    def count_host_kinds(self) -> int:
        return len(self._cpus_by_node)

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        assert self._cpus_by_node
        folder = self.write_program(spec)
        return [self._start(spec, folder, index) for index in range(count)]

    def _start(self, spec: JobSpec, folder: str, index: int) -> str:
        job, options = f"{spec.name}-{index}", self.settings.options
        node = self._deal(job) if spec.role else self._least_loaded()
        needs = spec.needs
        # A driver that `srun` started has a step of its own, which would keep theirs waiting.
        is_exact = any(spec.resources) and "SLURM_STEP_ID" not in os.environ
        if is_exact:
            size = ["--exact", "--mem=0", "--gres=none", *_size_flags(needs, options.gpu_type)]
        else:  # Like local workers, they share what there is, and never wait for each other.
            size = ["--overlap", "--whole", "--mem=0"]
        srun = ["srun", f"--job-name=roving-{job}", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
        srun += "--export=ALL", "--mpi=none", *size, *words_of(options.srun)
        output = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as the step is known)
        places = self._free_places(node, spec.workers) if needs.gpu and not is_exact else range(0)
        script = f"unset SLURM_ARRAY_TASK_ID; export {FIRST_PLACE}={places.start}\n"
        script += self.script(spec, folder, range(index, index + 1))
        try:
            process = subprocess.Popen(
                [*srun, "bash", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.scheduler.environment() | {"SLURM_JOB_ID": os.environ["SLURM_JOB_ID"]},
                start_new_session=True,
            )
        except FileNotFoundError:
            raise self.scheduler.missing_program("srun") from None
        self._steps[job] = _Step(process, output, node, needs.cpu or 1, places, time.monotonic())
        self.log_paths[job] = f"{folder}/{index}.log"
        return job

    def _free_places(self, node: str, count: int) -> range:
        """Choose the numbers by which overlapping steps divide their node's GPUs."""
        taken = {n for step in self._steps.values() if step.node == node for n in step.places}
        runs = (range(first, first + count) for first in itertools.count())
        return next(places for places in runs if taken.isdisjoint(places))

    def _least_loaded(self) -> str:
        """Choose the node with the most room. Slurm would fill one before it began the next."""
        cpus, load = self._cpus_by_node, Counter[str]()
        for step in self._steps.values():
            load[step.node] += round(100 * step.cpus)
        return min(self._usable_nodes(), key=lambda node: load[node] / cpus[node])

    def _deal(self, job: str) -> str:
        """Choose the node with the fewest replicas, since a group's nodes are sized alike."""
        with _dealing:
            counts = Counter(_nodes_of_replicas.values())
            _nodes_of_replicas[job] = node = min(self._usable_nodes(), key=counts.__getitem__)
        return node

    def _usable_nodes(self) -> list[str]:
        nodes = list(self._cpus_by_node)
        return [node for node in nodes if node not in self.hosts_to_avoid()] or nodes

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        self._ending = [srun for srun in self._ending if srun.poll() is None]
        return {job: self._status(self._steps[job], self.log_paths[job]) for job in ids}

    def _status(self, step: _Step, log: str) -> JobStatus:
        code = step.srun.poll()
        said = os.pread(step.output.fileno(), 4096, 0).decode(errors="replace")
        if code is None:
            if os.path.exists(log):
                return JobStatus("running", host=step.node)
            is_late = time.monotonic() - step.began > _SECONDS_TO_START_A_STEP
            reason = f"the allocation has no room on {step.node}" if is_late else ""
            return JobStatus("pending", reason)
        status = JobStatus.exited(code, step.node, bool(_OUT_OF_MEMORY.search(said)))
        if "Unable to create step" in said:
            status = status._replace(reason=f"was refused. srun: {self.scheduler.reason_in(said)}")
        return self.scheduler.explain(status)

    def cancel(self, ids: Collection[str]) -> None:
        for step in filter(None, (self._steps.pop(job, None) for job in ids)):
            step.srun.terminate()
            step.output.close()
            self._ending.append(step.srun)
        with _dealing:
            for job in ids:
                _nodes_of_replicas.pop(job, None)
        self.forget(ids)
