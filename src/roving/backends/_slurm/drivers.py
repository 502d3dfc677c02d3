"""Drivers' jobs, which on Slurm can have several nodes, and be signalled and requeued."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import ClassVar

from roving._errors import RovingError
from roving._messages import notice
from roving._runner.job_runner import GRACE_SECONDS
from roving._variables import RUN_ID
from roving.backends import (
    BatchDriverJobs,
    BatchRequest,
    DriverSpec,
    JobStatus,
    Resources,
    RunnerSpec,
    Settings,
)
from roving.backends._slurm.scheduler import SlurmScheduler
from roving.backends._slurm.states import TOO_FEW_NODES

_PRINT_GRANTED = r"""
cpus=$(echo "$SLURM_JOB_CPUS_PER_NODE" | sed 's/(x\([0-9]*\))/*\1/g; s/,/+/g')
echo $(($cpus)) $((${SLURM_GPUS_ON_NODE:-0} * $SLURM_JOB_NUM_NODES))
"""
# An array's last task has the array's own id, which would mean all of its tasks.
_READ_OWN_RECORD = """\
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
restarts=${SLURM_RESTART_COUNT:-0}
record=$(scontrol -o show job "$job")
"""
_IS_CANCELLED = f"""{_READ_OWN_RECORD}\
case "$record" in *" JobState=RUNNING "* | *" PreemptTime="[0-9]*) exit 1 ;; esac
case "$record" in *" Restarts=$restarts "*) ;; *) exit 1 ;; esac
"""
# Requeueing ends the script, which has until Slurm's SIGKILL to say what the job is to wait for.
_RUN_AGAIN = """\
trap '' TERM
after=$(echo "$jobs" | sed -n 's/^\\([0-9_][0-9_]*\\) .*/afterany:\\1/p' | paste -sd '?')
scontrol requeue "$SLURM_JOB_ID" && scontrol update job="$SLURM_JOB_ID" dependency="$after"
"""


class SlurmDrivers(BatchDriverJobs):
    """Drivers' jobs on Slurm."""

    scheduler: SlurmScheduler
    refuses: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("up", "down"), "a Slurm cluster needs no provisioning"),
        **dict.fromkeys(("registry", "base_image"), "no image is built for Slurm"),
    }
    default_requeue = 100

    def __init__(self, scheduler: SlurmScheduler) -> None:
        super().__init__(scheduler)
        self.stop_command = tuple(scheduler.command("scancel", "--batch", "--signal=TERM"))
        self._seconds_to_stop += max(scheduler.users_options.warning[1] - GRACE_SECONDS, 0)

    def requeue_command(self) -> list[str] | None:
        return requeue_command(self.settings.requeue) if self.settings.requeue > 0 else None

    def adapt_runner(self, runner: RunnerSpec) -> None:
        runner["granted"] = ["sh", "-c", _PRINT_GRANTED]
        runner["follows_success"] = True
        runner["is_cancelled"] = ["sh", "-c", _IS_CANCELLED]
        if seconds := self.scheduler.users_options.warning[1]:
            runner["grace"] = seconds

    def submit_all(
        self, specs: Sequence[DriverSpec], at_once: int, going: Sequence[str] = ()
    ) -> list[str]:
        if int(os.environ.get("SLURM_JOB_NUM_NODES") or 1) > 1 and RUN_ID not in os.environ:
            notice(
                f"This run is a new job, and does not use the allocation that you are in. To use "
                f"that, give --on local --workers-on {self.settings.target}."
            )
        return super().submit_all(specs, at_once, going)

    def submit_recurring(self, name: str, command: list[str]) -> str:
        """Submit a job that requeues itself, and so keeps its place under a limit on jobs.

        It is as large as a run, since a site may hold a smaller job for ever, as for lack of a GPU.
        """
        settings = self.settings
        # It has nothing to do at first, and is often cancelled at once.
        sbatch = ["--begin=now+15", *settings.options.sbatch, "--mail-type=NONE"]
        if settings.time > 600:  # A short job finds a gap sooner.
            sbatch.append("--time=10")
        options = settings.options._replace(sbatch=tuple(sbatch))
        scheduler = self.scheduler.replace(requeue=1, options=options)
        request = BatchRequest(name, settings.driver_resources, settings.time, is_driver=True)
        folder = os.path.join(scheduler.folder, f"{name}-{os.urandom(4).hex()}")
        run = f"jobs=$({shlex.join(command)}) && exec rmdir {shlex.quote(folder)}"
        script = scheduler.script(run, f"[ $? = {os.EX_TEMPFAIL} ] || exit", _RUN_AGAIN)
        job = f"{scheduler.submit(scheduler.submit_command(request), script, {})} {folder}"
        os.makedirs(folder, 0o700)
        self._cache.expire()
        return job

    def refuse_if_held(self, status: JobStatus) -> None:
        # Later on, too few nodes would more likely mean that some are down.
        lacks_nodes = self.settings.nodes > 1 and status.reason.startswith(TOO_FEW_NODES)
        if status.never_ran or lacks_nodes:
            reason = status.reason if status.never_ran else f"is held for {status.reason}"
            table = self.scheduler.describe_partitions()
            raise RovingError(f"Its job {reason}. Ask for less, or for another partition.{table}")

    def exec_command(self, job_id: str, host: str, command: list[str], terminal: bool) -> list[str]:
        if not (row := self.scheduler.squeue().get(job_id)):
            raise RovingError(f"Slurm no longer has the job {job_id}.")
        srun = self.scheduler.command("srun", f"--jobid={row.number}", "--overlap", "--whole")
        srun += "--mem=0", "--quiet", "--nodes=1", "--ntasks=1", "--mpi=none", f"--nodelist={host}"
        return [*srun, *(["--pty"] if terminal else []), *command]

    def job_folders(self) -> set[str]:
        comments = {row.comment for row in self.scheduler.on_one_cluster().squeue().values()}
        others = {text.removeprefix("roving:") for text in comments if text.startswith("roving:")}
        return {*others, self.scheduler.folder}

    def allocation_options(self, needs: Resources) -> list[str]:
        keys = ["partition", "queue", "clusters", "account", "qos", "constraint", "sbatch"]
        return [*keys, "gpu_type"] if needs.gpu else keys

    def settings_in_job(self, workers: Settings) -> Settings:
        workers = super().settings_in_job(workers)
        if workers.options.workers_as != "auto":
            return workers
        # A driver's own allocation is for its workers only if it has several nodes.
        is_together = workers.options.clusters in ("", self.settings.options.clusters)
        way = "steps" if self.settings.nodes > 1 and is_together else "array"
        return workers._replace(options=workers.options._replace(workers_as=way))

    def check(self) -> None:
        needs, seconds = self.settings.driver_resources, self.settings.time
        request = BatchRequest("roving-doctor", needs, seconds, is_driver=True)
        self.scheduler.on_one_cluster().trial(request)


def requeue_command(limit: int) -> list[str]:
    """Return the command by which a job requeues itself after its time limit or a preemption.

    A driver that was cut off may find the job restarted already: it is then its successor's.
    """
    script = f"""{_READ_OWN_RECORD}\
[ "$restarts" -lt {limit} ] || exit 1
case "$1 $record" in time* | *" PreemptTime="[0-9]*) ;; *) exit 1 ;; esac
case "$record" in *" Restarts=$restarts "*) ;; *" Restarts="*) exit 0 ;; esac
exec scontrol requeue "$job"
"""
    return ["sh", "-c", script, "roving"]
