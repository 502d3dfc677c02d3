"""Workers' jobs as steps of the allocation that their driver is in."""

from __future__ import annotations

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
from collections.abc import Collection
from typing import IO, NamedTuple

from roving._errors import UsageError
from roving._runner.sysinfo import FIRST_PLACE
from roving.backends import (
    BatchBackend,
    BatchWorkerJobs,
    JobSpec,
    JobStatus,
    Resources,
)
from roving.backends._options import words_of

# Whole phrases, since `srun` also prints the names of nodes and jobs.
_OUT_OF_MEMORY = re.compile(r"Detected \d+ oom[-_]kill event|: tasks? [\d,-]+: Out Of Memory")
_SECONDS_TO_START_A_STEP = 3.0


def size_flags(needs: Resources, gpu_type: str) -> list[str]:
    flags = [f"--cpus-per-task={math.ceil(needs.cpu or 1)}"]
    if needs.memory:
        flags.append(f"--mem={needs.memory}M")
    if needs.gpu:
        flags.append("--gres=" + ":".join(filter(None, ["gpu", gpu_type, str(needs.gpu)])))
    return flags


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

    def __init__(self, scheduler: BatchBackend) -> None:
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
            size = ["--exact", "--mem=0", "--gres=none", *size_flags(needs, options.gpu_type)]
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
