"""Where a backend keeps a run's files, and how this machine reaches them.

A run has two sets of files: its run folder, and what it changes under its working folder. On a
shared disk both are in place. Any other job works in a copy of the user's folder, and keeps its
changes in a stash beside its run folder, until both are fetched. Nothing above a backend knows
which kind of storage it has.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import json
import os
import posixpath
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from roving._config import Settings, Volume
from roving._errors import RovingError, UsageError
from roving._messages import notice
from roving._runner import disk, exec_helper
from roving.backends import _remote_commands as remote_commands
from roving.backends._base import DriverJobs

_T = TypeVar("_T")
_session: ContextVar[tuple[contextlib.ExitStack, dict[object, Any]] | None]
_session = ContextVar("storage_session", default=None)


@contextlib.contextmanager
def storage_session() -> Iterator[None]:
    """Open a block in which requests for files share what is slow to start, such as a helper pod.

    A block inside another joins that one. See `once_per_session`.
    """
    if _session.get():
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_session.reset, _session.set((stack, {})))
        yield


def once_per_session(key: object, start: Callable[[], contextlib.AbstractContextManager[_T]]) -> _T:
    """Start something once in the current `storage_session`, and return it.

    Args:
        key: Tells it from the other things that the session has started.
        start: Returns a context manager, which is left when the session ends.
    """
    current = _session.get()
    assert current
    stack, started = current
    if key not in started:
        started[key] = stack.enter_context(start())
    return started[key]  # type: ignore[no-any-return]


class Gone(RovingError):
    """The engine no longer has a run's files."""


class Place(NamedTuple):
    """Where one run's files are. Paths are as its driver sees them, but for `here`."""

    folder: str
    volume: str = ""
    """The user's volume that holds the folder, if one does."""
    here: str = ""
    """The same folder on this machine, if it is on a disk of ours."""
    stash: str = ""
    """Where a job that works in a copy keeps the changes to it."""


class Files:
    """The files that one job can see, reached through `DriverJobs.execute`.

    Args:
        drivers: What runs commands in the job.
        job: A job that is running, and has Python.
    """

    unwanted: Sequence[str] = ()
    """Paths in a folder, relative to it, that `download` may leave out to save time."""

    def __init__(self, drivers: DriverJobs, job: str) -> None:
        self.drivers, self.job = drivers, job

    def download(self, path: str, destination: str, exactly: bool = True) -> None:
        """Copy a file or a folder here: as `destination` if `exactly`, or else as `cp -r` would.

        Raises:
            NotThere: The job has no such path.
        """
        _receive(functools.partial(self._send, path), destination, exactly)

    def upload(self, source: str, path: str, exactly: bool = False) -> None:
        """Copy a file or a folder there, as `cp -r` would."""
        for line in remote_commands.upload(self.drivers, self.job, source, path, exactly):
            notice(line)

    def exists(self, path: str) -> bool:
        """Say whether the job has a file or folder at this path."""
        return bool(remote_commands.answer(self.drivers, self.job, "exists", path))

    def delete(self, path: str) -> None:
        """Delete a file or a folder in the job."""
        remote_commands.answer(self.drivers, self.job, "delete", path)

    def _send(self, path: str, stream: int) -> None:
        send = functools.partial(remote_commands.run, self.drivers, self.job, "send", path)
        if not self.unwanted:
            return send(stdout=stream)
        # There may be too many for a command line.
        line = f"{json.dumps(list(self.unwanted))}\n".encode()
        with remote_commands.piped(lambda fd: disk.write_all(fd, line)) as names:
            return send("some", stdin=names.fileno(), stdout=stream)


def _receive(send: Callable[[int], object], destination: str, exactly: bool) -> None:
    with remote_commands.piped(send) as stream:
        try:
            skipped = exec_helper.unpack(stream, destination, exactly)
        except tarfile.TarError as error:
            raise RovingError(f"The copy to {destination} broke off: {error}. Try again.") from None
        except OSError as error:
            raise RovingError(f"Cannot write in {destination}: {error.strerror}.") from None
    for line in skipped:
        notice(line)


class Storage(abc.ABC):
    """One backend's way of keeping runs' files. `job` is what `DriverJobs.submit` returned.

    Use `InPlace` where jobs share this machine's disk, and otherwise subclass `RemoteStorage`.
    """

    is_shared = False
    """Whether jobs see this machine's files, and so work in the user's own folder."""

    opens_volumes = False
    """Whether `open_volume` is implemented, so that `roving cp` has work to do here."""

    @abc.abstractmethod
    def place(self, name: str, run_id: str, wanted: Path, volumes: Sequence[Volume]) -> Place:
        """Choose where a new run's files go. `wanted` is the run folder that the user names."""

    @abc.abstractmethod
    def open(self, job: str, place: Place) -> contextlib.AbstractContextManager[Files]:
        """Reach a run's files, during the run or after it. Raises `Gone` if they are lost."""

    def path_of(self, volume: Volume) -> str:
        """Return the path at which a job finds a volume's files."""
        return volume.destination

    def keeps(self, path: str, volumes: Sequence[Volume]) -> bool:
        """Say whether what a job writes at this path outlasts the job."""
        return True

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Refuse a run whose files could not be kept."""

    def waits_for_fetch(self) -> str:
        """Say where the files of a run that has no volume wait, as in "on its host"."""
        return "in its job"

    def release(self, job: str) -> None:  # noqa: B027
        """Delete what was kept for a job, beyond what goes when the job is removed."""

    def open_volume(self, name: str, path: str, read_only: bool) -> OpenVolume:
        """Reach a path that `roving cp` was given as NAME:PATH."""
        raise UsageError(f"{name} is not a claim here. Copy folders with `cp`.")


OpenVolume = contextlib.AbstractContextManager[tuple[Files, str]]
"""Gives the files of a volume or a host, and the whole path that was meant."""


class InPlace(Storage):
    """The storage of this machine, and of clusters that share its disk.

    Args:
        mounts: Whether jobs are in containers, which mount each volume at its destination.
    """

    is_shared = True

    def __init__(self, mounts: bool = False) -> None:
        self._mounts = mounts

    def place(self, name: str, run_id: str, wanted: Path, volumes: Sequence[Volume]) -> Place:
        """Put the run folder where the user names it, or on the first writable volume."""
        writable = [volume for volume in volumes if not volume.read_only]
        folder = os.path.abspath(os.path.join(writable[0].local_path if writable else "", wanted))
        return Place(folder, here=folder)

    def open(self, job: str, place: Place) -> contextlib.AbstractContextManager[Files]:
        """Raise `Gone`. Files in place are read directly, so these are another machine's."""
        raise Gone(f"{place.folder} is not on this machine.")

    def path_of(self, volume: Volume) -> str:
        """Return the volume's destination if it is mounted, and otherwise its own path."""
        return volume.destination if self._mounts else volume.local_path


class RemoteStorage(Storage):
    """The storage of jobs that work in a copy: on a volume if they have one, or else their own.

    A subclass gives `own_place` and `open`. That can yield `Files(drivers, job)`, which fetches
    through `DriverJobs.execute`.
    """

    @abc.abstractmethod
    def own_place(self, name: str, run_id: str) -> Place:
        """Choose where a job that has no volume keeps its files."""

    def place(self, name: str, run_id: str, wanted: Path, volumes: Sequence[Volume]) -> Place:
        """Put the run folder on a writable volume if there is one, and otherwise in `own_place`."""
        writable = [volume for volume in volumes if not volume.read_only]
        if not writable:
            return self.own_place(name, run_id)
        folder = posixpath.normpath(posixpath.join(writable[0].destination, wanted))
        if not (volume := next((v for v in writable if v.holds(folder)), None)):
            raise UsageError(
                f"out is {folder}, which is on no volume, so it would not survive. "
                f"Give a path under {writable[0].destination}, or a relative one."
            )
        # Only the run folder is sure to be writable there.
        return Place(folder, str(volume), stash=f"{folder}/{exec_helper.STASH_PREFIX}{run_id}")

    def keeps(self, path: str, volumes: Sequence[Volume]) -> bool:
        """Say whether the path is on a writable volume."""
        return any(volume.holds(path) and not volume.read_only for volume in volumes)
