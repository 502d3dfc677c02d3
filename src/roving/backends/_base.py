"""What a driver asks of an engine. A backend moves opaque jobs, and knows no pickle.

What the life of a run asks of an engine: a driver's job to start, look at, enter and end.
"""

from __future__ import annotations

import abc
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from roving._config import Settings
from roving._config.resources import Resources
from roving._errors import RovingError
from roving._messages import describe_container_exit
from roving.backends._options import NoOptions

if TYPE_CHECKING:
    import socket

    from roving._config import Volume
    from roving.backends._storage import Storage

EVERY_ADDRESS = "0.0.0.0"
_SECONDS_AVOIDED = 300.0


class Refusal(RovingError):
    """An engine's answer to a request, with its HTTP status; 0 if there was no answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class JobSpec(NamedTuple):
    """A set of like jobs. Each finds its own number, from 0, in `starter.INDEX_VARIABLE`."""

    name: str
    program: bytes
    """Python source. It holds a key, so it must reach no command line, log or shared file."""
    resources: Resources
    workers: int = 1
    """In each job."""
    role: str = ""
    """In a group."""

    @property
    def needs(self) -> Resources:
        """For an engine that must be told a number of CPUs: one a worker, if none is asked for."""
        return self.resources._replace(cpu=self.resources.cpu or self.workers)


class JobStatus(NamedTuple):
    state: Literal["pending", "running", "ended"]
    reason: str = ""
    """In the engine's own words. For an end, the rest of a sentence that begins with the job."""
    permanent: bool = False
    """Whether another job like it would end in the same way."""
    exit_status: int | None = None
    host: str = ""
    restarts: int = 0

    @classmethod
    def exited(cls, code: int, host: str = "", out_of_memory: bool = False) -> JobStatus:
        """A signal may be given as its negative, or as 128 more than its number."""
        status = 128 - code if code < 0 else code
        reason = describe_container_exit(status, out_of_memory)
        return cls("ended", reason, 0 < status < 128, status, host)

    @property
    def never_ran(self) -> bool:
        return self.permanent and self.exit_status is None


class Backend(abc.ABC):
    """The driver calls these methods from one thread of their own, so they may block."""

    Options: Any = NoOptions

    direct = False
    """Whether workers are the driver's own children, with no job or supervisor between."""

    isolated = False
    """Whether jobs see neither the driver's files nor its environment, so that code is shipped."""

    is_here = False
    """Whether jobs are plain processes of this machine."""

    counts_cpus = False
    """Whether the engine sets a CPU aside even for a job that asks for none."""

    builds_for_project = True
    """Whether an image that `prepare` builds has the project's packages, or only Roving's."""

    start_timeout = 600.0
    """Unless the setting is given."""

    seconds_between_looks = 1.0
    most_seconds_between_looks = 0.0
    """Where a look costs the engine something, the pause grows to this while nothing happens."""

    def __init__(self, settings: Settings) -> None:
        patience = settings.start_timeout or self.start_timeout
        self.settings = settings._replace(start_timeout=patience)
        self._silent_since: dict[str, float] = {}

    def prepare(self, extras: Collection[str]) -> None:  # noqa: B027
        """Check the settings, and settle what they leave open, such as the image.

        Jobs need these extras of Roving's. Afterwards `settings` means the same on any machine.
        """

    def host_folders(self) -> list[str]:
        """The folders of this machine that jobs mount, and so need no copy of."""
        return []

    @abc.abstractmethod
    def listen_address(self) -> str | None:
        """Where jobs can call the driver. If None they cannot, and need `stream` or `relay`."""

    @abc.abstractmethod
    def submit(self, spec: JobSpec, count: int) -> list[str]:
        """Hand `count` jobs to the engine, and return its ids for them, in order."""

    @abc.abstractmethod
    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        """The state of all these jobs, from one query. Leave out those whose state is unknown."""

    @abc.abstractmethod
    def logs(self, job_id: str) -> str:
        """What the job's own program has printed."""

    @abc.abstractmethod
    def stop(self, ids: Collection[str]) -> None:
        """End these jobs and forget them. Some may have ended already."""

    @abc.abstractmethod
    def launcher(self) -> Launcher:
        """What runs drivers on this engine."""

    def stream(self, job_id: str) -> socket.socket | None:
        """Hand over the stream that a running job was started with, if it has one."""
        return None

    def relay(self, job_id: str, port: int, stream: socket.socket) -> None:
        """Join `stream` to a port on a running job's loopback, until either end closes.

        Each call has a thread of its own. After an `OSError` it is tried again.
        """
        raise NotImplementedError

    def equip(self, resources: Resources) -> tuple[dict[str, str], Callable[[], object]]:
        """The variables for a worker that starts now, and what to call when it has ended.

        Called from any thread, and must not block.
        """
        return {}, lambda: None

    def suspect(self, host: str) -> None:
        """It has fallen silent, which an engine can take minutes to notice."""
        self._silent_since[host] = time.monotonic()

    def hosts_to_avoid(self) -> set[str]:
        recently = time.monotonic() - _SECONDS_AVOIDED
        return {host for host, since in self._silent_since.items() if since > recently}

    def remedy_for_packages(self) -> str:
        """How a user changes the packages that jobs have."""
        return "Name it in requirements.txt or pyproject.toml, or add it to the image."

    def unlike_hosts(self) -> int:
        """How many jobs it takes to see each kind of place where one can run."""
        return 1


class SharedDiskBackend(Backend):
    """A backend whose jobs wait in a queue, and then work in the driver's own folder."""

    @abc.abstractmethod
    def shared_folder(self) -> str:
        """A private folder that jobs see, which goes when the driver ends."""

    @abc.abstractmethod
    def expose(self, origins: Mapping[str, str], folders: Iterable[str]) -> None:
        """Let jobs in an image see a snapshot's origins, and these folders."""


def local_path(volume: Volume) -> str:
    """Of a volume that is a folder of this machine."""
    return os.path.abspath(os.path.expanduser(volume.source))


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
    bundle: bytes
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
