"""What the life of a run asks of an engine: a driver's job to start, look at, enter and end."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from roving._backends.base import JobStatus
from roving._errors import UsageError
from roving._resources import Resources
from roving._settings import Settings, Volume

WORK = "/tmp/roving"
"""In a container, the keeper's folder."""
HIDDEN = "(hidden)"


class DriverSpec(NamedTuple):
    name: str
    id: str
    """Tells this submission from others of the same name."""
    command: list[str]
    """Empty for the image's own, which runs with no keeper."""
    orders: dict[str, Any]
    """For the keeper. The launcher adds where things are, and what its engine needs."""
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
    slot: int | None = None
    """In a sweep, a number that no other live run has. It stands for a share of the machines."""
    roles: Mapping[str, Settings] = {}
    """In a group, those of each role's jobs."""

    @property
    def job_name(self) -> str:
        return f"{self.name}-{self.id}"

    @property
    def hidden_secrets(self) -> dict[str, str]:
        return dict.fromkeys(self.secrets, HIDDEN)


class WorkersJob(NamedTuple):
    id: str
    """As `Backend.submit` gave it."""
    host: str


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

    shares_files = False
    """Whether a driver's job sees this machine's files. If so, only its folder has its output."""

    mounts = True
    """Whether volumes are mounted. If not, a volume is a folder that the hosts have anyway."""

    queues = False
    """Whether `launch_all` has the engine hold runs back, so that no one need stay to do it."""

    has_terminals = True

    leaves_things = False
    """Whether `up` leaves things that only `down` removes."""

    keeps_files = True
    """Whether a job's own files can still be read after it has ended."""

    restarts_of_training = 0
    """The default `requeue` of a run that resumes."""

    name_rule = "use letters, digits, '.', '_' and '-'"

    def valid_name(self, name: str) -> str:
        """The nearest name for a run that the engine takes."""
        return name

    def own_folder(self, name: str, run_id: str) -> str:
        """Unless it `shares_files`: the run folder of a job that has no volume."""
        return f"{WORK}/runs/{name}"

    def for_drivers(self, workers: Settings) -> Settings:
        """The settings of workers on this engine, as a driver that it runs needs them."""
        return workers

    def places(self, needs: Resources) -> int:
        """How many drivers that each need this much should run at once."""
        return 32

    def check(self) -> None:
        """Raise with the reason if it is plain that no driver could be launched."""
        self.notes()

    def up(self) -> None:  # noqa: B027
        """Ready the target."""

    def down(self) -> list[str]:
        """Undo that, and name what was removed."""
        return self.remove_leftovers()

    @abc.abstractmethod
    def render(self, spec: DriverSpec) -> str:
        """What `launch` would send, with secrets hidden."""

    @abc.abstractmethod
    def launch(self, spec: DriverSpec) -> str: ...

    def launch_all(
        self, specs: Sequence[DriverSpec], at_once: int, going: Sequence[str] = ()
    ) -> list[str]:
        """If it `queues`. They differ only in names, commands and variables. All go, or none.

        The jobs that are `going` count towards `at_once`.
        """
        raise NotImplementedError

    def render_all(self, specs: Sequence[DriverSpec], at_once: int) -> str:
        return "\n\n".join(map(self.render, specs))

    @abc.abstractmethod
    def look(self, job: str) -> JobStatus | None:
        """None once the engine has forgotten it."""

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        """Unless it `shares_files`: what it has printed, by descriptor, since the cursor's use.

        Following may end early, as when a connection breaks.
        """
        return iter(())

    @abc.abstractmethod
    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        """Run a command in the driver's job, or in one of its workers', and return its status."""

    @abc.abstractmethod
    def stop(self, job: str) -> None:
        """Ask it to end and not to come back, and wait until it has."""

    @abc.abstractmethod
    def remove(self, job: str) -> None:
        """Free all that is held for a job that has ended, or will never start."""

    def withdraw(self, jobs: Sequence[str]) -> None:
        """Stop these, which are all pending."""
        for job in jobs:
            self.stop(job)

    def erase(self, job: str) -> None:
        """`remove` it, and take it out of the engine's history too."""
        self.remove(job)

    def this_process(self) -> str:
        """If its backend `is_here`: the caller, as a job."""
        raise NotImplementedError

    def run_here(self, spec: DriverSpec, on_start: Callable[[str], object]) -> int:
        """If its backend `is_here`: be the keeper, so that the command has this terminal.

        `on_start` is given the job, once nothing is left to refuse.
        """
        raise NotImplementedError

    def notes(self) -> dict[str, str]:
        """The note of each driver's job that the engine knows."""
        return {}

    def remove_leftovers(self) -> list[str]:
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
