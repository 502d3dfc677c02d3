"""Workers as the tasks of job arrays."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Collection

from roving._errors import RovingError, Unreachable
from roving.backends._base import JobSpec, JobStatus
from roving.backends._slurm import commands, scripts, states
from roving.backends._slurm.workers import SlurmWorkers, explained


class Arrays(SlurmWorkers):
    poll_seconds = 1.0, 60.0

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        folder, ids = self._deposit(spec), []
        options = scripts.options_of_workers(self.settings, f"roving-{spec.name}", spec.needs)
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

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        try:
            rows = states.queue()
        except Unreachable:
            return {}
        gone = JobStatus("ended", "has left Slurm's queue")
        return {
            job: explained(rows[job].status, self.folder) if job in rows else gone for job in ids
        }

    def cancel(self, ids: Collection[str]) -> None:
        try:
            commands.cancel(ids)
        finally:
            self._forget(ids)
