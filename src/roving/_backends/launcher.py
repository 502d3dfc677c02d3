"""What the life of a run asks of an engine: a driver's job to start, look at, enter and end."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from roving._backends.base import JobStatus
from roving._resources import Resources
from roving._settings import Settings

if TYPE_CHECKING:
    from roving._backends.storage import Storage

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

    storage: Storage
    """Where its runs' files are."""

    has_images = True
    """Whether jobs run in containers, which mount volumes and may have code of their own."""

    keeps_output = True
    """Whether `output` has all that a job has printed. If not, the run folder is read for it."""

    queues = False
    """Whether `launch_all` has the engine hold runs back, so that no one need stay to do it."""

    has_terminals = True

    leaves_things = False
    """Whether `up` leaves things that only `down` removes."""

    restarts_of_training = 0
    """The default `requeue` of a run that resumes."""

    name_rule = "use letters, digits, '.', '_' and '-'"

    def valid_name(self, name: str) -> str:
        """The nearest name for a run that the engine takes."""
        return name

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
        """What the engine has of a job's output, by descriptor, since the cursor's last use.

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
        """Free what is held for a job that has ended, or will never start, its own disk too."""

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
