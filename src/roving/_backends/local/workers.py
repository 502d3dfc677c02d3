"""Workers are the driver's children, unless `supervised` makes jobs of them."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Collection
from typing import IO, TYPE_CHECKING, NamedTuple

from roving._backends.base import Backend, JobSpec, JobStatus
from roving._notices import notice
from roving._resources import Resources
from roving._settings import Settings
from roving._standalone import inventory
from roving._wording import describe_exit

if TYPE_CHECKING:
    from roving._backends.launcher import Launcher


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
        from roving._backends.local.launcher import LocalLauncher

        return LocalLauncher(self)

    def equip(self, resources: Resources) -> tuple[dict[str, str], Callable[[], object]]:
        """A worker gets the least used GPUs. Nothing is refused: a laptop rehearses a cluster."""
        environment = dict(os.environ)
        if resources.memory and resources.memory > inventory.memory():
            notice(f"Workers ask for {resources.memory} MB, more than this machine has.")
        if not resources.gpu:
            return environment, lambda: None
        gpus = sorted(inventory.visible_gpus(), key=self._gpus_in_use.count)[: resources.gpu]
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

        from roving._standalone.starter import INDEX_VARIABLE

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
