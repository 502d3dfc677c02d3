"""What workers' jobs have in common, as arrays or as steps: a folder on the shared disk."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping

from roving._config import Settings
from roving._errors import UsageError
from roving._variables import home
from roving.backends._base import (
    EVERY_ADDRESS,
    JobSpec,
    JobStatus,
    SharedDiskWorkerJobs,
)
from roving.backends._slurm import commands, scripts

# It waits for the driver's end, by SIGKILL too. Jobs that are running end by themselves.
_UNDERTAKER = 'trap "" TERM; ids=$(cat); [ -z "$ids" ] || scancel $ids; rm -rf "$1"'


def python_of(settings: Settings) -> str:
    return str(settings.options.python or ("python3" if settings.image else sys.executable))


def folder_of(settings: Settings) -> str:
    folder = os.path.expanduser(settings.options.job_folder) or os.path.join(home(), "slurm")
    return str(os.path.abspath(folder))


def explained(status: JobStatus, folder: str) -> JobStatus:
    if status.exit_status != scripts.CANNOT_SEE:
        return status
    reason = f"could not write in {folder}. Set `job_folder` to one that all nodes share"
    return status._replace(reason=reason)


class SlurmWorkers(SharedDiskWorkerJobs):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.python, self.folder = python_of(settings), folder_of(settings)
        self._logs: dict[str, str] = {}
        self._seen: list[str] = []

    def shared_folder(self) -> str:
        assert self._undertaker
        try:
            os.makedirs(self._own_folder, 0o700, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None
        return self._own_folder

    def expose(self, origins: Mapping[str, str], folders: Iterable[str]) -> None:
        self._seen = [*dict.fromkeys([*self._seen, *scripts.around(origins), *folders])]

    def listen_address(self) -> str:
        return EVERY_ADDRESS

    def logs(self, job_id: str) -> str:
        with contextlib.suppress(OSError), open(self._logs[job_id], errors="replace") as file:
            return file.read()
        return ""

    @functools.cached_property
    def _own_folder(self) -> str:
        return os.path.join(self.folder, f"workers-{os.urandom(4).hex()}")

    @functools.cached_property
    def _undertaker(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["sh", "-c", _UNDERTAKER, "roving", self._own_folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env=commands.environment(),
            start_new_session=True,
        )

    def _deposit(self, spec: JobSpec) -> str:
        """Put the program where the nodes can read it, and say in which folder."""
        try:
            os.mkdir(folder := os.path.join(self.shared_folder(), spec.name), 0o700)
            with open(os.open(f"{folder}/program", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(spec.program)
        except OSError as error:
            raise self._unwritable(error) from None
        return folder

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(f"Cannot write in {self.folder}: {error.strerror}. Set `job_folder`.")

    def _script(self, spec: JobSpec, folder: str, first: int) -> str:
        settings = self.settings._replace(gpu=0, worker_gpu=spec.resources.gpu or 0)
        python, seen = os.path.expanduser(self.python), [*filter(os.path.isdir, self._seen)]
        return scripts.of_workers(settings, folder, first, python, seen)

    def _forget(self, ids: Collection[str]) -> None:
        folders = {os.path.dirname(self._logs.pop(job, "")) for job in ids}
        for folder in folders - set(map(os.path.dirname, self._logs.values())) - {""}:
            shutil.rmtree(folder, ignore_errors=True)
