"""A run's files on Ray: on its node, and once it has ended, on the head node too.

An autoscaler removes an idle node with its disk, but never the head.
"""

import contextlib
from collections.abc import Iterator

from roving._errors import RovingError, Unreachable
from roving.backends._base import Launcher
from roving.backends._hosts import OnHost
from roving.backends._ray.backup import HEAD
from roving.backends._remote_commands import NotThere
from roving.backends._storage import Files, Place


def backup_name(job: str) -> str:
    """Its name differs from the job's, since nodes may share a home folder."""
    return f"{job}.backup"


class OnNode(OnHost):
    """Ray's storage."""

    def backup_of(self, job: str) -> str:
        """The folder on the head node that stands for a job's own."""
        return f"{self.job_folder}/jobs/{backup_name(job)}"

    def waits_for_fetch(self) -> str:
        return "on the cluster"

    @contextlib.contextmanager
    def open(self, job: str, place: Place) -> Iterator[Files]:
        with super().open(job, place) as files:
            own = f"{self.job_folder}/jobs/{job}"
            yield (
                files if place.volume else _WithBackup(self.launcher, job, own, self.backup_of(job))
            )


class _WithBackup(Files):
    def __init__(self, launcher: Launcher, job: str, own: str, backup: str) -> None:
        super().__init__(launcher, job)
        self._own, self._backup = own, backup

    def download(self, path: str, destination: str, exactly: bool = True) -> None:
        try:
            super().download(path, destination, exactly)
        except Unreachable:
            raise
        except RovingError as error:
            head = Files(self.launcher, f"@{HEAD}")
            try:
                head.download(path.replace(self._own, self._backup, 1), destination, exactly)
            except NotThere:
                # Only a backup that is whole can say that the job had no such file.
                if not head.exists(f"{self._backup}/complete"):
                    raise error from None
                raise
