"""One Slurm cluster, through the site's own commands.

A backend stands for one cluster, since a job's id means nothing without one. `prepare` chooses it,
and it is stored with a run's settings.
"""

import contextlib
import os
import pwd
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Self

from roving._errors import QueueFull, RovingError
from roving.backends import BatchBackend, BatchRequest, JobStatus, Resources, Settings
from roving.backends._options import SlurmOptions
from roving.backends._slurm.sbatch import UsersOptions, options_for
from roving.backends._slurm.states import (
    COLUMNS,
    ENDINGS,
    Row,
    cancelled_by,
    parse_queue,
    read_exit_code,
    status_of,
)

_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
_OF_ANOTHER_CALL = (
    "SLURM_", "SQUEUE_", "SCANCEL_", "SRUN_", "SBATCH_ARRAY", "SBATCH_WAIT", "SBATCH_CLUSTERS",
)  # fmt: skip
_OF_AN_ALLOCATION = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR")
_FITS_NO_PARTITION = "Invalid partition|node configuration|time limit|More processors|Node count"

# By cluster, since each run has a backend of its own.
_largest_arrays: dict[str, int] = {}
_cancellers: defaultdict[str, dict[str, str]] = defaultdict(dict)


class Trial(NamedTuple):
    """What Slurm would do with a job if it were submitted now."""

    start: str
    """When it would start. Such texts sort by time."""
    cpus: int
    """The CPUs that it would be given, which are whole cores or even whole nodes."""
    node: str


class Machine(NamedTuple):
    """What a whole node has for jobs."""

    size: Resources
    threads_per_core: int


class SlurmScheduler(BatchBackend):
    """The half of the Slurm backend that its workers' and drivers' jobs call."""

    Options = SlurmOptions
    name = "Slurm"
    cluster_options = ("clusters",)
    index_variable = "SLURM_ARRAY_TASK_ID"
    host_expression = "$SLURMD_NODENAME"
    passes_environment = True
    reports_exits = True
    unreachable_pattern = (
        "Unable to contact|Socket timed out|Zero Bytes|backup controller"
        "|Problem talking to (the )?database|failed to open persistent connection"
    )
    queue_full_pattern = "(Max|Grp)SubmitJob"

    def __init__(self, settings: Settings) -> None:
        """Take over the `sbatch` options that more than `sbatch` must know of."""
        users = self.users_options = UsersOptions(settings.options.sbatch)
        if users.seconds is not None:
            settings = settings._replace(time=users.seconds)
        settings = settings._replace(signal=users.warning[0] or settings.signal)
        if clusters := users.values.get("clusters"):
            settings = settings._replace(options=settings.options._replace(clusters=clusters))
        super().__init__(settings)
        self.cancel_command = tuple(self.command("scancel"))

    # Which cluster is meant.

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        self.users_options.refuse_rovings()
        return BatchBackend.prepare(self.on_one_cluster(), extras, for_project)

    def on_one_cluster(self) -> Self:
        """Return the backend of the cluster that is wanted; of several, the one with room first."""
        of_shell = os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS", "")
        wanted = self.settings.options.clusters or of_shell
        if self.settings.dry_run or not ("," in wanted or wanted == "all"):
            return self._on(wanted)
        own = os.environ.get("SLURM_CLUSTER_NAME")
        if own and (wanted == "all" or own in wanted.split(",")):  # Workers stay near their driver.
            return self._on(own)
        if wanted == "all":
            wanted = ",".join(
                self.run(["sacctmgr", "-nP", "list", "clusters", "format=cluster"]).split()
            )
        needs = self.settings.driver_resources.or_else(self.settings.worker_resources)
        request = BatchRequest("roving", needs, self.settings.time, is_driver=True)
        starts, refusals = {}, []
        for cluster in wanted.split(","):
            try:
                starts[cluster] = self._on(cluster).trial(request).start
            except RovingError as error:
                refusals.append(f"{cluster}: {error}")
        if not starts:
            raise RovingError(f"None of the clusters would take the job. {' '.join(refusals)}")
        return self._on(min(starts, key=starts.__getitem__))

    def _on(self, cluster: str) -> Self:
        options = self.settings.options._replace(clusters=cluster)
        if self.users_options.values.get("clusters", cluster) != cluster:
            options = options._replace(sbatch=(*options.sbatch, f"--clusters={cluster}"))
        return self.replace(options=options)

    @property
    def enclosing_job(self) -> str:
        """The plain id of the job that this process is in, if that is one of this cluster's."""
        is_here = self.settings.options.clusters in ("", os.environ.get("SLURM_CLUSTER_NAME"))
        return os.environ.get("SLURM_JOB_ID", "") if is_here else ""

    def command(self, program: str, *arguments: str) -> list[str]:
        """Return one of Slurm's commands, addressed to this cluster."""
        cluster = self.settings.options.clusters
        # Slurm looks a name up in its database, which nodes often cannot reach.
        is_named = cluster and not self.enclosing_job
        return [program, *([f"--clusters={cluster}"] if is_named else []), *arguments]

    def environment(self) -> dict[str, str]:
        # An enclosing job's array index, binding, GPUs and scratch folder must not reach a new one.
        dropped = _OF_ANOTHER_CALL + (_OF_AN_ALLOCATION if "SLURM_JOB_ID" in os.environ else ())
        return {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(dropped)}

    # Submitting.

    def chosen(self, option: str) -> str:
        """Return the partition, account or QOS that the settings choose, or "" for the site's."""
        options = self.settings.options
        own = (option == "partition" and options.queue) or getattr(options, option)
        return self.users_options.values.get(option) or str(own)

    def submit_command(self, request: BatchRequest) -> list[str]:
        return self.command("sbatch", *options_for(request, self.settings, self.folder))

    def submit(self, command: list[str], script: str, secrets: Mapping[str, str]) -> str:
        try:
            return super().submit([command[0], "--parsable", *command[1:]], script, secrets)
        except RovingError as error:
            # Slurm's words for a full queue mention time limits too, and callers wait for room.
            if isinstance(error, QueueFull) or not re.search(_FITS_NO_PARTITION, str(error)):
                raise
            raise RovingError(f"{error}{self.describe_partitions()}") from None

    def job_id(self, output: str) -> str:
        # A site's wrapper may print more, and `--clusters` adds the cluster.
        found: list[str] = re.findall(r"(?m)^(\d+)(?:;.*)?$", output)
        return found[-1] if found else ""

    def task_id(self, job: str, index: int) -> str:
        return f"{job}_{index}"

    def trial(self, request: BatchRequest) -> Trial:
        """Ask what would become of a request. It raises if the request would be refused."""
        sbatch, *options = self.submit_command(request)
        variables = {"SLURM_TIME_FORMAT": "standard"}
        said = self.run([sbatch, "--test-only", *options], "#!/bin/sh\n", variables, errors=True)
        found = re.search(r"to start at (\S+).* using (\d+) processors on nodes (\S+)", said)
        return Trial(found[1], int(found[2]), found[3]) if found else Trial("unknown", 0, "")

    # What the cluster says of itself.

    def show(self, *what: str) -> str:
        """Return what `scontrol` shows, with a record a line; or "", since a site may hide it."""
        try:
            return self.run(self.command("scontrol", "--oneliner", "show", *what))
        except RovingError:
            return ""

    def describe_partitions(self) -> str:
        """Return lines to add to a refusal, with what each partition offers; or "" if unknown."""
        try:
            table = self.run(self.command("sinfo", "--exact", "--format=%24P %11l %6D %5c %8m %G"))
        except RovingError:
            return ""
        return f"\nThe partitions have these nodes, with their memory in MB:\n{table.rstrip()}"

    def largest_array(self) -> int:
        if (cluster := self.settings.options.clusters) not in _largest_arrays:
            limits = re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)(\d+)", self.show("config"))
            _largest_arrays[cluster] = max(1, min(map(int, limits), default=1001))
        return _largest_arrays[cluster]

    def node(self, name: str) -> Machine | None:
        """Look up what a node has. Only GPUs of the setting `gpu_type` count, if that is set."""
        facts = dict(re.findall(r"(\w+)=(\S*)", self.show("node", name) if name else ""))
        if "CPUTot" not in facts:
            return None
        wanted = self.settings.options.gpu_type
        kinds = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)", facts.get("Gres", ""))
        gpus = sum(int(count) for kind, count in kinds if wanted in ("", kind))
        memory = int(facts["RealMemory"]) - int(facts.get("MemSpecLimit", 0))
        size = Resources(int(facts.get("CPUEfctv") or facts["CPUTot"]), gpus, memory)
        return Machine(size, int(facts.get("ThreadsPerCore", 1)))

    # What it says of jobs.

    def query(self) -> dict[str, JobStatus]:
        return self.statuses_of(self.squeue())

    def squeue(self) -> dict[str, Row]:
        """List all of the user's jobs and tasks, those that ended lately too."""
        columns = ",".join(f"{name}:|" for name in COLUMNS)
        flags = ["--noheader", "--array", "--all", "--states=all", f"--user={os.getuid()}"]
        if not self.settings.options.clusters:  # Any cluster of a federation may start the job.
            flags.append("--federation")
        return parse_queue(self.run(self.command("squeue", *flags, f"--Format={columns}")))

    def statuses_of(self, rows: Mapping[str, Row]) -> dict[str, JobStatus]:
        """Return the rows' statuses. The accounts are asked, once, who cancelled a job."""
        users = _cancellers[self.settings.options.clusters]
        new = [job for job, row in rows.items() if row.state == "CANCELLED" and job not in users]
        if new:
            accounts = self._accounts({job.partition("_")[0] for job in new})
            users |= {job: _canceller(accounts.get(job, ("", ""))[0]) for job in new}
        return {
            job: cancelled_by(row.status, users[job]) if row.state == "CANCELLED" else row.status
            for job, row in rows.items()
        }

    def status_from_accounts(self, job: str) -> JobStatus | None:
        """Look up how a job ended that the queue has forgotten."""
        said, exit_code = self._accounts([job]).get(job, ("", ""))
        if (state := said.partition(" ")[0]) not in ENDINGS:
            return None
        return cancelled_by(status_of(state, "", read_exit_code(exit_code)), _canceller(said))

    def _accounts(self, jobs: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Map jobs to their last state and exit code, as `sacct` words them."""
        sacct = "-nXP", f"--jobs={','.join(jobs)}", "--format=JobID,State,ExitCode"
        try:
            listing = self.run(self.command("sacct", *sacct))
        except RovingError:  # Not every site keeps accounts.
            return {}
        found = re.findall(r"(?m)^([\d_]+)\|(.*)\|(\d+:\d+)$", listing)
        return {job: (state, exit_code) for job, state, exit_code in found}

    def cancel(self, ids: Iterable[str]) -> None:
        # There is no need to ask who cancelled these.
        _cancellers[self.settings.options.clusters] |= (own := dict.fromkeys(ids, ""))
        super().cancel(own)


def _canceller(state: str) -> str:
    if not (uid := state.removeprefix("CANCELLED by ")).isdecimal():
        return ""
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(int(uid)).pw_name
    return f"user {uid}"
