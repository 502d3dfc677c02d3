"""The Slurm backend, which runs the site's own commands.

`BatchBackend` does most of the work. This module adds Slurm's options and states, requeueing, and
workers as steps of the allocation that their driver is in. Options go as arguments, since
`#SBATCH` lines have no sure quoting.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Collection, Mapping
from typing import ClassVar, Self

from roving._errors import RovingError, UsageError
from roving.backends import (
    BatchBackend,
    BatchDriverJobs,
    BatchRequest,
    BatchWorkerJobs,
    DriverJobs,
    JobStatus,
    Resources,
    Settings,
    WorkerJobs,
)
from roving.backends._options import SlurmOptions, words_of
from roving.backends._slurm.states import (
    COLUMNS,
    ENDINGS,
    TOO_FEW_NODES,
    Row,
    parse_queue,
    read_exit_code,
    status_of,
)
from roving.backends._slurm.steps import Steps, size_flags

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
        words += "--ntasks-per-node=1", *size_flags(request.needs, options.gpu_type)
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
        columns = ",".join(f"{name}:|" for name in COLUMNS.split())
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
        lacks_nodes = self.settings.nodes > 1 and status.reason.startswith(TOO_FEW_NODES)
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
        return status_of(state, "", read_exit_code(exit_code)) if state in ENDINGS else None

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
