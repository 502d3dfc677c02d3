"""Workers' jobs on a batch scheduler, as the tasks of job arrays.

A driver has one private folder on the shared disk. In it, each request has a folder with the
program that its jobs run, and a log for each job.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Iterable, Mapping

from roving._errors import RovingError, Unreachable, UsageError
from roving._runner.bootstrap import INDEX_VARIABLE
from roving._runner.common import RUN_STDIN
from roving.backends._base import EVERY_ADDRESS, JobSpec, JobStatus, SharedDiskWorkerJobs
from roving.backends._batch.scheduler import (
    CANNOT_SEE,
    ENVIRONMENT_FILE,
    BatchRequest,
    BatchScheduler,
    folders_around,
    write_private,
)

# It reads ids until the driver ends, by SIGKILL too. Its arguments are the driver's folder and the
# cancel command.
_WATCHDOG = """
trap "" TERM; set -f
folder=$1; shift
ids=$(cat)
[ -z "$ids" ] || "$@" $ids
rm -rf "$folder"
"""


class BatchWorkerJobs(SharedDiskWorkerJobs):
    """The workers' jobs of a `BatchBackend`.

    Args:
        scheduler: The backend, whose commands it runs.
    """

    poll_seconds = 1.0, 60.0

    def __init__(self, scheduler: BatchScheduler) -> None:
        super().__init__(scheduler.settings)
        self.scheduler = scheduler
        self.log_paths: dict[str, str] = {}
        self._own_folder = os.path.join(scheduler.folder, f"workers-{os.urandom(4).hex()}")
        self._exposed: list[str] = []
        self._was_full = False

    def listen_address(self) -> str:
        """Listen on every interface, since only the nodes know which one they can reach."""
        return EVERY_ADDRESS

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        """Submit as many jobs as the site's limit leaves room for, in few arrays."""
        scheduler, folder, ids = self.scheduler, self.write_program(spec), list[str]()

        def submit_part(part: range) -> None:
            job = self._submit(self.request(spec, len(part)), self.script(spec, folder, part))
            ids.extend(scheduler.task_ids(job, len(part)))

        try:
            scheduler.submit_what_fits(submit_part, count, self._was_full)
        except RovingError:
            scheduler.cancel(ids)
            shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            self._was_full = len(ids) < count
        self.log_paths |= {job: f"{folder}/{index}.log" for index, job in enumerate(ids)}
        return ids

    def request(self, spec: JobSpec, tasks: int) -> BatchRequest:
        """Return the request for an array. Its name is the run's, for the site's accounts."""
        name = f"{spec.run}.workers" if spec.run else f"roving-{spec.name}"
        seconds = self.scheduler.option("worker_time") or self.settings.time
        return BatchRequest(re.sub(r"[^\w.-]", "-", name, flags=re.A), spec.needs, seconds, tasks)

    def _submit(self, request: BatchRequest, script: str) -> str:
        scheduler, job = self.scheduler, ""
        if avoid := sorted(self.hosts_to_avoid()):
            with contextlib.suppress(RovingError):  # They may be all the nodes that there are.
                command = scheduler.submit_command(request._replace(avoid=avoid))
                job = scheduler.submit(command, script, {})
        job = job or scheduler.submit(scheduler.submit_command(request), script, {})
        assert self._watchdog.stdin
        with contextlib.suppress(BrokenPipeError):
            self._watchdog.stdin.write(f"{job}\n".encode())
        return job

    def query(self) -> Mapping[str, JobStatus]:
        """Map the user's jobs to their statuses. A subclass may know more of its own jobs."""
        return self.scheduler.query()

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        """Ask the scheduler once. While its controller is away, no status is known."""
        scheduler = self.scheduler
        try:
            listed = self.query()
        except Unreachable:
            return {}
        return {
            job: scheduler.explain(
                listed.get(job) or scheduler.status_of_unlisted(f"{self.log_paths[job]}.status")
            )
            for job in ids
        }

    def logs(self, job_id: str) -> str:
        """Read a job's log from the shared disk."""
        with contextlib.suppress(OSError), open(self.log_paths[job_id], errors="replace") as file:
            return file.read()
        return ""

    def cancel(self, ids: Collection[str]) -> None:
        """Cancel the jobs, and remove their files."""
        try:
            self.scheduler.cancel(ids)
        finally:
            self.forget(ids)

    def forget(self, ids: Collection[str]) -> None:
        """Drop these jobs, and remove the folder of each request that has no job left."""
        folders = {os.path.dirname(self.log_paths.pop(job, "")) for job in ids}
        for folder in folders - set(map(os.path.dirname, self.log_paths.values())) - {""}:
            shutil.rmtree(folder, ignore_errors=True)

    def shared_folder(self) -> str:
        """Make the driver's private folder, once the watchdog that will remove it is running."""
        assert self._watchdog
        try:
            os.makedirs(self._own_folder, 0o700, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None
        return self._own_folder

    def expose(self, origins: Mapping[str, str], folders: Iterable[str]) -> None:
        """Have later jobs mount these folders, if they run in an image."""
        self._exposed = [*dict.fromkeys([*self._exposed, *folders_around(origins), *folders])]

    def write_program(self, spec: JobSpec) -> str:
        """Put a request's program where only the user's jobs can read it, and return its folder."""
        try:
            os.mkdir(folder := os.path.join(self.shared_folder(), spec.name), 0o700)
            write_private(f"{folder}/program", spec.program)
            self.scheduler.save_environment(folder, {})
        except OSError as error:
            raise self._unwritable(error) from None
        return folder

    def script(self, spec: JobSpec, folder: str, numbers: range) -> str:
        """Return the script of the jobs that have these numbers in their request."""
        scheduler = self.scheduler
        mounts = list(filter(os.path.isdir, self._exposed))
        prefix = scheduler.image_prefix(mounts, has_gpu=bool(spec.resources.gpu))
        python = shlex.join([*prefix, os.path.expanduser(scheduler.python), "-c", RUN_STDIN])
        task = scheduler.task_number(len(numbers))
        number = f"export {INDEX_VARIABLE}=$(({numbers.start} + {task}))"
        log = f"$folder/${INDEX_VARIABLE}.log"
        lines = [number, f"folder={shlex.quote(folder)}"]
        lines.append(f'exec >>"{log}" 2>&1 || exit {CANNOT_SEE}')
        if not scheduler.passes_environment:
            # A driver that is itself a worker has a number of its own among its variables.
            lines += f'. "$folder/{ENVIRONMENT_FILE}"', number
        run = f'{python} <"$folder/program"'
        if scheduler.reports_exits:
            return scheduler.script(*lines, *scheduler.setup_lines(), f"exec {run}")
        record = f"""trap 'echo $? >"{log}.status"' EXIT"""
        return scheduler.script(*lines, record, *scheduler.setup_lines(), run)

    @functools.cached_property
    def _watchdog(self) -> subprocess.Popen[bytes]:
        """A shell that cancels the jobs and removes the folder once the driver has ended."""
        return subprocess.Popen(
            ["sh", "-c", _WATCHDOG, "roving", self._own_folder, *self.scheduler.cancel_command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env=self.scheduler.environment(),
            start_new_session=True,
        )

    def _unwritable(self, error: OSError) -> UsageError:
        folder = self.scheduler.folder
        return UsageError(f"Cannot write in {folder}: {error.strerror}. Set `job_folder`.")
