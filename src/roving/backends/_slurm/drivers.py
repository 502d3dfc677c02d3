"""Drivers in batch jobs. A job is "ID FOLDER": Slurm's id, and where its orders and log are."""

import contextlib
import glob
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from roving._config import Settings
from roving._config.resources import Resources
from roving._errors import RovingError
from roving._runner import job_runner
from roving.backends._base import DriverJobs, DriverSpec, JobStatus, Streams, WorkersJob
from roving.backends._slurm import commands, scripts, states
from roving.backends._slurm.batch import Batch
from roving.backends._slurm.workers import explained, folder_of, python_of

_LOG_LINES = 10

_queue = states.Queue()


class SlurmDrivers(DriverJobs):
    refuses: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("up", "down"), "a Slurm cluster needs no readying"),
        **dict.fromkeys(("registry", "base_image"), "no image is built for Slurm"),
    }
    queues = True
    keeps_output = False
    default_requeue = 100

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.python, self._folder = python_of(settings), folder_of(settings)

    def allocation_options(self, needs: Resources) -> list[str]:
        keys = ["partition", "account", "qos", "constraint", "sbatch"]
        return [*keys, "gpu_type"] if needs.gpu else keys

    def settings_in_job(self, workers: Settings) -> Settings:
        """A driver's own allocation is for its workers only if it has several nodes."""
        options = workers.options._replace(worker_time=workers.options.worker_time or workers.time)
        if options.workers_as == "auto":
            options = options._replace(workers_as="steps" if self.settings.nodes > 1 else "array")
        return workers._replace(options=options)

    def capacity(self, needs: Resources) -> int:
        return sys.maxsize

    def check(self) -> None:
        options = scripts.options_of_drivers(self.settings, "roving-doctor", self._folder)
        commands.run("sbatch", "--test-only", *options, script="#!/bin/sh\n")

    def render(self, spec: DriverSpec) -> str:
        return self.render_all([spec], 1)

    def render_all(self, specs: Sequence[DriverSpec], at_once: int) -> str:
        return Batch(self.settings, self.python, specs[0]).render(specs, at_once)

    def submit(self, spec: DriverSpec) -> str:
        return self.submit_all([spec], 1)[0]

    def submit_all(
        self, specs: Sequence[DriverSpec], at_once: int, going: Sequence[str] = ()
    ) -> list[str]:
        """To keep the cap across arrays, each waits for those before it."""
        batch, ids = Batch(self.settings, self.python, specs[0]), list[str]()
        before = {job.partition(" ")[0].partition("_")[0] for job in going}
        is_capped = at_once < len(specs) + len(going)
        try:
            batch.lay_out(specs)
            for part in commands.in_arrays(len(specs)):
                options, script = batch.request(specs[part.start : part.stop], at_once)
                if is_capped and before:
                    options.append(f"--dependency=afterany:{':'.join(before)}")
                job = commands.submit(options, script, specs[0].secrets)
                ids += [f"{job}_{n}" for n in range(len(part))] if len(part) > 1 else [job]
                before = {job}
            self._refuse_if_it_never_starts(ids[0])
            for spec, job in zip(specs, ids, strict=True):
                Path(batch.folder_of(spec), "id").write_text(job)
        except BaseException:
            commands.cancel(ids)
            batch.clear_away(specs)
            raise
        return [f"{job} {batch.folder_of(spec)}" for spec, job in zip(specs, ids, strict=True)]

    def _refuse_if_it_never_starts(self, job_id: str) -> None:
        """Later on, too few nodes would more likely mean that some are down."""
        _queue.expire()
        status = row.status if (row := _queue.rows().get(job_id)) else JobStatus("pending")
        if status.never_ran or (self.settings.nodes > 1 and states.TOO_FEW_NODES in status.reason):
            said = status.reason if status.never_ran else f"is held for {status.reason}"
            raise RovingError(f"Its job {said}. Ask for less, or for another partition.")

    def status(self, job: str) -> JobStatus | None:
        job_id, _, folder = job.partition(" ")
        if not os.path.isdir(folder):
            return None
        _queue.heed(job, [os.path.exists(f"{folder}/{name}") for name in ("log", "status")])
        if row := _queue.rows().get(job_id):
            status = row.status
        elif code := _read(f"{folder}/status"):
            status = JobStatus.exited(int(code))
        else:
            status = states.from_accounts(job_id) or JobStatus("ended", "has left Slurm's queue")
        if status.exit_status and (said := _read(f"{folder}/log").splitlines()[-_LOG_LINES:]):
            status = status._replace(reason="\n".join([f"{status.reason} after this:", "", *said]))
        return explained(status, self._folder)

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        job_id, _, folder = job.partition(" ")
        if worker and worker.id not in _queue.rows():
            _queue.expire()
        rows = _queue.rows()
        # A step's job is the driver's.
        if not (row := rows.get(worker.id if worker and worker.id in rows else job_id)):
            raise RovingError(f"Slurm no longer has the job {job_id}.")
        srun = ["srun", f"--jobid={row.number}", "--overlap", "--whole", "--mem=0", "--quiet"]
        srun += "--nodes=1", "--ntasks=1", "--mpi=none", *["--pty"] * streams.terminal
        srun.append(f"--nodelist={worker.host if worker else row.status.host}")
        return subprocess.call(
            [*srun, "bash", f"{folder}/enter", *command],
            stdin=subprocess.DEVNULL if streams.stdin is None else streams.stdin,
            stdout=streams.stdout,
            stderr=streams.stderr,
            env=commands.environment(),
        )

    def stop(self, job: str) -> None:
        """The keeper is asked first, since `scancel` would give the command only seconds."""
        job_id, _, folder = job.partition(" ")
        if (status := self.status(job)) and status.state == "running":
            with contextlib.suppress(RovingError):
                commands.run("scancel", "--batch", "--signal=TERM", job_id)
            deadline = time.monotonic() + job_runner.SECONDS_TO_STOP
            while time.monotonic() < deadline and not os.path.exists(f"{folder}/status"):
                if not (status := self.status(job)) or status.state != "running":
                    break
                time.sleep(0.1)
        self.cancel_pending([job])

    def cancel_pending(self, jobs: Sequence[str]) -> None:
        commands.cancel(job.partition(" ")[0] for job in jobs)
        _queue.expire()

    def remove(self, job: str) -> None:
        job_id, _, folder = job.partition(" ")
        if (status := self.status(job)) and (status.state != "ended" or status.never_ran):
            commands.cancel([job_id])
        shutil.rmtree(folder, ignore_errors=True)

    def annotations(self) -> dict[str, str]:
        comments = {row.comment for row in _queue.rows().values()}
        places = {c.removeprefix("roving:") for c in comments if c.startswith("roving:")}
        notes = {}
        for place in {*places, self._folder}:
            for folder in map(os.path.dirname, glob.glob(f"{glob.escape(place)}/*/id")):
                notes[f"{_read(f'{folder}/id')} {folder}"] = _read(f"{folder}/note")
        return notes

    def remove_leftovers(self) -> list[str]:
        """A driver whose whole job was killed may leave its workers' folder."""
        removed = []
        for folder in glob.glob(f"{glob.escape(self._folder)}/workers-*"):
            with contextlib.suppress(OSError):
                if time.time() - os.path.getmtime(folder) > self.settings.start_timeout:
                    shutil.rmtree(folder)
                    removed.append(folder)
        return removed


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - (1 << 20)))
        return file.read().decode(errors="replace").strip()
    return ""
