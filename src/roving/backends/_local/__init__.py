"""This machine. Workers are the driver's own children, unless `supervised` makes jobs of them."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Collection
from typing import IO, NamedTuple

from roving._messages import describe_exit
from roving.backends import Backend, DriverJobs, JobSpec, JobStatus, Resources, Settings, WorkerJobs
from roving.backends._local import machine
from roving.backends._processes import text_in


class LocalBackend(Backend):
    """This machine, with its own Python and files."""

    is_here = True
    splits_gpus = True

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        return LocalWorkers(self.settings)

    @functools.cached_property
    def drivers(self) -> DriverJobs:
        from roving.backends._local.drivers import LocalDrivers  # A pool has no use for it.

        return LocalDrivers(self.settings)


class _Job(NamedTuple):
    process: subprocess.Popen[bytes]
    log: IO[bytes]


class LocalWorkers(WorkerJobs):
    """Workers' jobs as child processes, each of which reads its program from a pipe."""

    poll_seconds = 0.1, 0.1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._jobs: dict[str, _Job] = {}

    def listen_address(self) -> str:
        return "127.0.0.1"

    def equip(self, resources: Resources) -> tuple[dict[str, str], Callable[[], object]]:
        """Give a worker its GPUs. Nothing is refused, since a laptop rehearses a cluster."""
        environment = machine.environment_for(resources)
        if not resources.gpu:
            return environment, lambda: None
        gpus = machine.workers_gpus.take(resources.gpu)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return environment, functools.partial(machine.workers_gpus.give_back, gpus, resources.gpu)

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        return [self._start(spec, index) for index in range(count)]

    def _start(self, spec: JobSpec, index: int) -> str:
        import tempfile

        from roving._runner.bootstrap import INDEX_VARIABLE

        log = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as the job is known)
        process = subprocess.Popen(
            [sys.executable, "-P", "-"],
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

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        codes = {job_id: self._jobs[job_id].process.poll() for job_id in ids}
        return {
            job_id: JobStatus("running")
            if code is None
            else JobStatus("ended", describe_exit(code))
            for job_id, code in codes.items()
        }

    def logs(self, job_id: str) -> str:
        return text_in(self._jobs[job_id].log)

    def cancel(self, ids: Collection[str]) -> None:
        for job_id in ids:
            if job := self._jobs.pop(job_id, None):
                job.process.kill()
                job.process.wait()
                job.log.close()
