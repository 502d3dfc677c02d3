"""A Roving backend for Grid Engine, written only against the public `roving.backends`.

Install this folder with pip, and then use it as any other: `roving run --on gridengine ...`.
"""

import getpass
import math
import os
import re
from typing import Annotated, NamedTuple
from xml.etree import ElementTree

from roving.backends import BatchBackend, BatchRequest, JobStatus, PerRole, Resources, Seconds

# Roving stops a run at its time limit. Grid Engine's SIGKILL must leave it time to say so.
SECONDS_OF_GRACE = 30

# What Grid Engine tells a job about itself, which must not reach the jobs that it submits.
JOB_VARIABLES = re.compile(
    r"SGE_(?!ROOT$|CELL$|\w+_PORT$)\w+|JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES)"
    r"|PE|PE_HOSTFILE|QUEUE|REQNAME|REQUEST|RESTARTED|TMP|TMPDIR|CUDA_VISIBLE_DEVICES"
)


class GridEngineOptions(NamedTuple):
    """The settings of the `gridengine` backend. `BatchBackend` itself honours the last four."""

    queue: Annotated[str, PerRole()] = ""
    """The queue, as in `qsub -q`."""
    project: str = ""
    """The project that is charged, as in `qsub -P`."""
    parallel_environment: str = "smp"
    """The parallel environment that gives a job several slots on one node."""
    memory_resource: str = "mem_free"
    """The site's consumable resource for memory. It is counted for each slot."""
    gpu_resource: str = "gpu"
    """The site's consumable resource for GPUs. It is counted for each job."""
    resources: Annotated[tuple[str, ...], PerRole()] = ()
    """Any other requests, each as in `qsub -l`."""
    setup: tuple[str, ...] = ()
    """Bash lines that run first in every job."""
    python: str = ""
    """The jobs' Python. By default it is the one that submits them."""
    job_folder: str = ""
    """A folder that all nodes share, for jobs' own files."""
    worker_time: Seconds = 0
    """The time limit of a workers' job."""


class GridEngine(BatchBackend):
    """Grid Engine, through `qsub`, `qstat` and `qdel`."""

    Options = GridEngineOptions
    name = "Grid Engine"
    index_variable = "SGE_TASK_ID"
    first_index = 1
    cancel_command = ("qdel",)
    unreachable_pattern = "unable to (contact|send message to) qmaster|failed receiving gdi"
    queue_full_pattern = "jobs are allowed per (user|cluster)"

    def submit_command(self, request: BatchRequest) -> list[str]:
        options = self.settings.options
        # A job's name cannot begin with a digit.
        name = request.name if request.name[0].isalpha() else f"run-{request.name}"
        # There is no -V, since `qstat -j` would show the variables to every user.
        words = ["qsub", "-terse", "-N", name, "-S", "/bin/bash", "-cwd", "-r", "n"]
        words += "-j", "y", "-o", "/dev/null"
        words += "-C", ""  # Read no `#$` lines in the script.
        words += "-w", "e"  # Refuse a job that no node could ever run.
        if options.queue:
            words += "-q", options.queue
        if options.project:
            words += "-P", options.project
        if request.tasks > 1:
            words += "-t", f"1-{request.tasks}"
        if request.at_once:
            words += "-tc", str(request.at_once)
        if request.after:
            arrays = {job.partition(".")[0] for job in request.after}
            words += "-hold_jid", ",".join(sorted(arrays))
        if request.avoid:
            words += "-l", f"hostname=!({'|'.join(request.avoid)})"
        if request.seconds:
            words += "-l", f"h_rt={math.ceil(request.seconds) + SECONDS_OF_GRACE}"
        for resource in options.resources:
            words += "-l", resource
        return words + self.size(request.needs)

    def size(self, needs: Resources) -> list[str]:
        """Return the options that ask for a job's CPUs, memory and GPUs."""
        options, words = self.settings.options, list[str]()
        slots = math.ceil(needs.cpu or 1)
        if slots > 1:
            words += "-pe", options.parallel_environment, str(slots)
        if needs.memory:
            words += "-l", f"{options.memory_resource}={math.ceil(needs.memory / slots)}M"
        if needs.gpu:
            words += "-l", f"{options.gpu_resource}={needs.gpu}"
        return words

    def job_id(self, output: str) -> str:
        # An array is printed with its range, as 42.1-8:1.
        found = re.search(r"(?m)^(\d+)(\.[\d:-]+)?$", output)
        return found[1] if found else ""

    def query(self) -> dict[str, JobStatus]:
        # With `-g d`, each task of an array has an entry of its own.
        listing = self.run(["qstat", "-xml", "-g", "d", "-u", getpass.getuser()])
        statuses = {}
        for entry in ElementTree.fromstring(listing).iter("job_list"):
            job = entry.findtext("JB_job_number", "")
            if task := entry.findtext("tasks"):
                job = self.task_id(job, int(task))
            statuses[job] = status_of(job, entry)
        return statuses

    def environment(self) -> dict[str, str]:
        if "SGE_JOB_SPOOL_DIR" not in os.environ:
            return dict(os.environ)
        return {key: value for key, value in os.environ.items() if not JOB_VARIABLES.fullmatch(key)}


def status_of(job: str, entry: ElementTree.Element) -> JobStatus:
    """Translate one entry of `qstat`, whose state is a set of letters such as `hqw`."""
    state = entry.findtext("state", "")
    if "E" in state:
        reason = f"could not be started ({state}). `qacct -j {job.partition('.')[0]}` may say why"
        return JobStatus("ended", reason, permanent=True)
    if "q" in state:
        return JobStatus("pending", "it is on hold" if "h" in state else "it is waiting for slots")
    return JobStatus("running", host=entry.findtext("queue_name", "").partition("@")[2])
