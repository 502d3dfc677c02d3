"""What the life of a run asks of an engine: a driver's job to start, look at, enter and end."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from roving._backends.base import JobStatus
from roving._errors import UsageError
from roving._resources import Resources
from roving._settings import Settings, Volume


class DriverSpec(NamedTuple):
    name: str
    id: str
    """Tells this submission from others of the same name."""
    command: list[str]
    """Empty for the image's own, which runs with no keeper."""
    orders: dict[str, Any]
    """For the keeper. The launcher adds where things are: `work` and `parcel`."""
    parcel: bytes
    files: dict[str, bytes]
    """For the keeper's work folder, where there is no parcel to hold them."""
    variables: dict[str, str]
    secrets: dict[str, str]
    resources: Resources
    workers: Settings | None
    """Those of its workers, if they are jobs on the same engine."""
    note: str
    """Kept with the job, so that the run can be found from another machine."""


class Streams(NamedTuple):
    """Descriptors, which stay the caller's to close."""

    stdin: int | None
    stdout: int
    stderr: int
    terminal: bool = False


class Launcher(abc.ABC):
    """`job` is what `launch` returned."""

    refuses: ClassVar[Mapping[str, str]] = {"nodes": "a driver's job is on one machine"}
    """The launch options that it cannot honour, and why."""

    python = "python3"

    keeps_files = True
    """Whether a job's own files can still be read after it has ended."""

    keeps_output = True
    """Whether the engine has a job's output. If not, only the run folder has."""

    restarts_of_training = 0
    """The default `requeue` of a run that resumes."""

    name_rule = "use letters, digits, '.', '_' and '-'"

    def valid_name(self, name: str) -> str:
        """The nearest name for a run that the engine takes."""
        return name

    def up(self) -> None:  # noqa: B027
        """Ready the target."""

    @abc.abstractmethod
    def render(self, spec: DriverSpec) -> str:
        """What `launch` would send, with secrets hidden."""

    @abc.abstractmethod
    def launch(self, spec: DriverSpec) -> str: ...

    @abc.abstractmethod
    def look(self, job: str) -> JobStatus | None:
        """None once the engine has forgotten it."""

    @abc.abstractmethod
    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        """What it has printed, by descriptor, since the last call with this cursor.

        Following may end early, as when a connection breaks.
        """

    @abc.abstractmethod
    def execute(self, job: str, command: list[str], streams: Streams, worker_job: str = "") -> int:
        """Run a command in the driver's job, or in one of its workers', and return its status."""

    @abc.abstractmethod
    def stop(self, job: str) -> None:
        """Ask it to end and not to come back, and wait until it has."""

    @abc.abstractmethod
    def remove(self, job: str) -> None:
        """Make the engine forget a job that has ended, or will never start."""

    def this_process(self) -> str:
        """If its backend is not isolated: the caller, as a job."""
        raise NotImplementedError

    def run_here(self, spec: DriverSpec) -> int:
        """If its backend is not isolated: be the keeper, so that the command has this terminal."""
        raise NotImplementedError

    def notes(self) -> dict[str, str]:
        """The note of each driver's job that the engine knows."""
        return {}

    def sweep(self) -> list[str]:
        """Remove the workers' jobs that dead drivers have left, and name them."""
        return []

    def host_path(self, volume: Volume) -> str | None:
        """Where a volume's files are on this machine, if they are."""
        return None

    def download(self, job: str, path: str, stream: int) -> None:
        """If it `keeps_files`: write one of a job's paths as `agent.pack` would."""
        raise NotImplementedError

    def mounted(self, volume: Volume) -> contextlib.AbstractContextManager[str]:
        """A job that has the volume, for `execute`."""
        raise UsageError(f"{volume.source} is not a claim here. Copy folders with `cp`.")
