"""Reading a run's folder, wherever it is: here, in its driver's job, or on a volume."""

import contextlib
import functools
import os
import posixpath
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from roving._backends import errands
from roving._backends.launcher import WORK, Launcher
from roving._errors import RovingError
from roving._notices import notice
from roving._runs.index import Entry
from roving._settings import Volume
from roving._standalone import agent

OUTPUT = "output-*.log"
_SECONDS_BETWEEN_BEATS = 5


@contextlib.contextmanager
def reading(entry: Entry, launcher: Launcher, name: str) -> Iterator[Path]:
    """A path here for one file or folder of the run. If the run has none, it does not exist."""
    if entry.is_local:
        yield Path(entry.local, name)
        return
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        with contextlib.suppress(FileNotFoundError):
            download(entry, launcher, name, f"{scratch}/{name}")
        yield Path(scratch, name)


def download(entry: Entry, launcher: Launcher, name: str, destination: str) -> None:
    if not entry.folder:
        raise RovingError(f"{entry.name} ran its image's own command, and has no run folder.")
    path = posixpath.join(entry.folder, name).rstrip("/")
    status = launcher.look(entry.job)
    if launcher.keeps_files and (status or (entry.volume and not launcher.mounts)):
        return receive(functools.partial(launcher.download, entry.job, path), destination)
    if status and status.state == "running":
        try:
            return receive(sender(launcher, entry.job, "send", path), destination)
        except RovingError:
            if not entry.volume:  # Otherwise it has just ended, and the volume has it all.
                raise
    if entry.volume:
        with launcher.mounted(Volume.parse(entry.volume)) as helper:
            return receive(sender(launcher, helper, "send", path), destination)
    if status and status.state == "pending":
        raise FileNotFoundError(path)
    raise RovingError(
        f"The files of {entry.name} ended with its job, since it had no volume. "
        "Next time, add -v or stay attached."
    )


def collect(entry: Entry, launcher: Launcher) -> None:
    """Wait for the command's end, and fetch the folder before its job goes."""
    done, errand = threading.Event(), ("collect", entry.folder, WORK)

    def beat(fd: int) -> None:
        """An engine does not tell a job that its caller has gone."""
        while not done.wait(_SECONDS_BETWEEN_BEATS):
            os.write(fd, b".")

    with errands.piped(beat) as beats:
        try:
            receive(sender(launcher, entry.job, *errand, stdin=beats.fileno()), entry.local)
        finally:
            done.set()
    with contextlib.suppress(RovingError):  # The job ends at once, often before it can answer.
        errands.answer(launcher, entry.job, "release", WORK)


def sender(
    launcher: Launcher, job: str, *errand: str, stdin: int | None = None
) -> Callable[[int], None]:
    return lambda stream: errands.run(launcher, job, *errand, stdin=stdin, stdout=stream)


def receive(send: Callable[[int], object], destination: str, exactly: bool = True) -> None:
    with errands.piped(send) as stream:
        try:
            skipped = agent.unpack(stream, destination, exactly)
        except tarfile.TarError as error:
            raise RovingError(f"The copy to {destination} broke off: {error}. Try again.") from None
        except OSError as error:
            raise RovingError(f"Cannot write in {destination}: {error.strerror}.") from None
    for line in skipped:
        notice(line)


def count_logs(folder: str) -> int:
    return len(list(Path(folder, "logs").glob(OUTPUT)))
