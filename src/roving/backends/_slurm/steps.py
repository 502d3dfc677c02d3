"""Workers' jobs as steps of the allocation that their driver is in.

A step waits here until it has a claim on a node, and only then is its `srun` started.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Collection
from typing import IO, NamedTuple

from roving._errors import RovingError
from roving._variables import STEP_OF
from roving.backends import BatchBackend, BatchWorkerJobs, JobSpec, JobStatus, Resources
from roving.backends._options import words_of
from roving.backends._processes import reap_later, text_in
from roving.backends._slurm.allocation import Allocation, Claim, Request

# Whole phrases, since `srun` also prints the names of nodes and jobs.
_OUT_OF_MEMORY = re.compile(r"Detected \d+ oom[-_]kill event|: tasks? [\d,-]+: Out Of Memory")
_CANCELLED = re.compile(r"\*\*\* STEP \S+ ON \S+ CANCELLED AT \S+ (?:(DUE .*?) )?\*\*\*")
# A step says this through `srun`. NFS can deny for a minute that its new log exists.
_BEGUN = "The step has begun."
_SECONDS_BETWEEN_CLAIMS = 1.0
_SECONDS_TO_END = 5.0


class _Waiting(NamedTuple):
    """A step that has no room yet."""

    spec: JobSpec
    request: Request
    script: str


class _Step(NamedTuple):
    """One running `srun`, and the file that takes what it prints."""

    srun: subprocess.Popen[bytes]
    output: IO[bytes]
    node: str


class Steps(BatchWorkerJobs):
    """Workers' jobs as steps of the allocation that the driver is in."""

    poll_seconds = 0.1, 0.1  # Each `srun` does the waiting, so a poll asks Slurm nothing.
    inside_drivers_job = True

    def __init__(self, scheduler: BatchBackend) -> None:
        super().__init__(scheduler)
        self._waiting: dict[str, _Waiting] = {}
        self._steps: dict[str, _Step] = {}
        self._claim_at = 0.0

    @functools.cached_property
    def _allocation(self) -> Allocation:
        return Allocation(self.scheduler.run, self.scheduler.folder)

    def count_host_kinds(self) -> int:
        return len(self._allocation.nodes)

    def room_for(self, resources: Resources) -> int | None:
        if self._is_nested:
            return None
        needs = resources._replace(cpu=max(resources.cpu or 1, 1))
        return self._allocation.room_for(Request(needs, self.settings.options.gpu_type))

    @property
    def _is_nested(self) -> bool:
        """Whether this driver is itself a worker or a replica in one of the allocation's steps."""
        return os.environ.get(STEP_OF) == self._allocation.id

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        request = self._request_for(spec)
        self._allocation.refuse_if_too_large(request)
        folder, ids = self.write_program(spec), [f"{spec.name}-{n}" for n in range(count)]
        for index, job in enumerate(ids):
            script = self.script(spec, folder, range(index, index + 1))
            self._waiting[job] = _Waiting(spec, request, script)
            self.log_paths[job] = f"{folder}/{index}.log"
        try:
            self._start_those_that_fit()
        except RovingError:
            self.cancel(ids)
            raise
        return ids

    def _request_for(self, spec: JobSpec) -> Request:
        """Claim what was asked for. The rest is shared, as local workers share a laptop."""
        needs = spec.resources
        if self._is_nested:  # They would wait for ever for the CPUs that their parent holds.
            needs = Resources(gpu=needs.gpu)
        gpu_type = self.settings.options.gpu_type if needs.gpu else ""
        return Request(needs, gpu_type, spec.needs.cpu or 1, bool(spec.role))

    def _start_those_that_fit(self) -> None:
        self._claim_at = time.monotonic() + _SECONDS_BETWEEN_CLAIMS
        requests = [(job, waiting.request) for job, waiting in self._waiting.items()]
        try:
            claims = self._allocation.claim(self.shared_folder(), requests, self.hosts_to_avoid())
        except OSError as error:
            raise self._unwritable(error) from None
        for job, claim in claims.items():
            self._steps[job] = self._start(job, self._waiting[job], claim)
            del self._waiting[job]

    def _start(self, job: str, waiting: _Waiting, claim: Claim) -> _Step:
        lines = [f"echo {_BEGUN}", "unset SLURM_ARRAY_TASK_ID"]
        lines.append(f"export {STEP_OF}={self._allocation.id}")
        if any(waiting.spec.resources):
            lines.append(f"export SLURM_CPUS_PER_TASK={math.ceil(claim.weight)}")
        if claim.gpus:  # Only on the node is it known what numbers Slurm has given its GPUs.
            own = ",".join(f"${{roving_gpus[{place}]:-{place}}}" for place in claim.gpus)
            lines.append('IFS=, read -ra roving_gpus <<<"$CUDA_VISIBLE_DEVICES"')
            lines.append(f"export CUDA_VISIBLE_DEVICES={own}")
        script = "\n".join([*lines, waiting.script])
        output = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as the step is known)
        try:
            process = subprocess.Popen(
                [*self._srun(job, waiting.spec, claim), "bash", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.scheduler.environment() | {"SLURM_JOB_ID": self._allocation.id},
                start_new_session=True,
            )
        except FileNotFoundError:
            output.close()
            raise self.scheduler.missing_program("srun") from None
        return _Step(process, output, claim.node)

    def _srun(self, job: str, spec: JobSpec, claim: Claim) -> list[str]:
        name = f"{spec.run}.{spec.role or 'workers'}" if spec.run else f"roving-{job}"
        words = ["srun", f"--job-name={name}", "--export=ALL", "--mpi=none"]
        words += "--nodes=1", "--ntasks=1", f"--nodelist={claim.node}"
        # A site that binds tasks would put every step's one task on the node's first core.
        words += "--overlap", "--whole", "--cpu-bind=none", f"--mem={spec.resources.memory or 0}M"
        # It has all of the node's GPUs or none. The job's own request may be for several nodes.
        if count := len(self._allocation.nodes[claim.node].gpus):
            has_gpus = claim.gpus or not any(spec.resources)
            words.append(f"{self._allocation.gpus_option}{count}" if has_gpus else "--gres=none")
        return [*words, *words_of(self.settings.options.srun)]

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        if self._waiting and time.monotonic() >= self._claim_at:
            self._start_those_that_fit()
        return {job: self._status(job) for job in ids}

    def _status(self, job: str) -> JobStatus:
        if waiting := self._waiting.get(job):
            return JobStatus("pending", f"the allocation has no room for {waiting.request.needs}")
        step = self._steps[job]
        code = step.srun.poll()
        said = text_in(step.output)
        if code is None:
            if _BEGUN in said:
                return JobStatus("running", host=step.node)
            is_held = "step creation" in said  # As an option in the setting `srun` may cause.
            return JobStatus("pending", self.scheduler.reason_in(said) if is_held else "")
        status = JobStatus.exited(code, step.node, bool(_OUT_OF_MEMORY.search(said)))
        if "Unable to create step" in said:
            status = status._replace(reason=f"was refused. srun: {self.scheduler.reason_in(said)}")
        elif not status.out_of_memory and (found := _CANCELLED.search(said)):
            because = f" ({found[1].lower()})" if found[1] else ""
            status = JobStatus("ended", f"was cancelled{because}", host=step.node)
        return self.scheduler.explain(status)

    def cancel(self, ids: Collection[str]) -> None:
        for job in ids:
            self._waiting.pop(job, None)
        steps = [self._steps.pop(job) for job in ids if job in self._steps]
        for step in steps:
            step.srun.terminate()
            step.output.close()
        # A GPU is free only once its step has ended, which on a silent node takes minutes.
        deadline, silent = time.monotonic() + _SECONDS_TO_END, self.hosts_to_avoid()
        for step in (step for step in steps if step.node not in silent):
            with contextlib.suppress(subprocess.TimeoutExpired):
                step.srun.wait(deadline - time.monotonic())
        for srun in (step.srun for step in steps if step.srun.poll() is None):
            reap_later(srun)
        self.forget(ids)
        self._allocation.release(self.shared_folder(), ids)
        self._claim_at = 0
