"""The two kinds of job that an engine runs for Roving, and how each is described.

Workers' jobs end with the driver that submitted them, and are known only to it. A driver's job
outlives its submitter, and must be found again from any machine. Both are opaque to a backend:
it moves bytes and commands, and never unpickles anything.

A driver's job cannot fetch its code from a laptop that may be closed. So the engine holds its
bundle, which also lets an evicted driver start again.
"""

from __future__ import annotations

import abc
import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Final, Literal, NamedTuple

from roving._config import Settings
from roving._config.resources import Resources
from roving._errors import RovingError
from roving._messages import describe_container_exit

if TYPE_CHECKING:
    import socket

    from roving._runner.common import RunnerSpec

EVERY_ADDRESS = "0.0.0.0"
"""As a `listen_address`: jobs try each of the driver's addresses until one answers."""
HIDDEN = "(hidden)"
"""What `DriverJobs.render` shows in place of a secret."""
_SECONDS_AVOIDED = 300.0


class EngineError(RovingError):
    """An engine refused a request, or did not answer it.

    Args:
        message: What failed, in the engine's words, and what the user can do.
        status: The HTTP status of the answer, or 0 if there was none.
    """

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @staticmethod
    @contextlib.contextmanager
    def ignoring(*statuses: int) -> Iterator[None]:
        """Leave this block quietly if the engine answers with one of these HTTP statuses."""
        try:
            yield
        except EngineError as refusal:
            if refusal.status not in statuses:
                raise


class JobStatus(NamedTuple):
    """What an engine says of one job, of either kind."""

    state: Literal["pending", "running", "ended"]
    reason: str = ""
    """Why it is pending; or how it ended, as the rest of a sentence such as "Its job ..."."""
    permanent: bool = False
    """Whether another job like it would end in the same way, so that a retry is pointless."""
    exit_status: int | None = None
    host: str = ""
    restarts: int = 0
    """How many times the engine has started the job again."""
    queued: bool = False
    """Whether it is pending only until others free what it needs. That time counts towards
    `start_timeout` only if the user has set one."""
    out_of_memory: bool = False
    """Whether the engine killed it for its use of memory."""
    granted: Resources | None = None
    """What the engine holds for it and charges for, where that may be more than was asked for."""

    @classmethod
    def exited(cls, code: int, host: str = "", out_of_memory: bool = False) -> JobStatus:
        """Describe a job whose program has exited.

        Args:
            code: Its exit status. A signal is its negative, or 128 more than its number.
            host: Where it ran.
            out_of_memory: Whether the engine killed it for its use of memory.
        """
        status = 128 - code if code < 0 else code
        reason = describe_container_exit(status, out_of_memory)
        return cls("ended", reason, 0 < status < 128, status, host, out_of_memory=out_of_memory)

    @property
    def never_ran(self) -> bool:
        """Whether the engine gave up on the job before its program started."""
        return self.permanent and self.exit_status is None


class JobSpec(NamedTuple):
    """A request for identical workers' jobs.

    Each job must run `program` with Python, and with its own number, counted from 0, in the
    environment variable that `INDEX_VARIABLE` names. The program calls the driver, and fetches all
    else by itself.
    """

    name: str
    """Unique to this request, and safe in a file's name."""
    program: bytes
    """Python source. It holds a key, so it must reach no command line, log or shared file."""
    resources: Resources
    """What each job asks for."""
    workers: int = 1
    """How many workers each job holds."""
    role: str = ""
    """The role of a group that the jobs are replicas of, if any."""
    run: str = ""
    """The name of the driver's run, if it has one, for the engine's listings and accounts."""

    @property
    def needs(self) -> Resources:
        """The `resources`, with one CPU for each worker if no CPUs were asked for."""
        return self.resources._replace(cpu=self.resources.cpu or self.workers)


class WorkerJobs(abc.ABC):
    """Runs the jobs that hold one driver's workers.

    The driver calls these methods from one thread that it keeps for them, so they may block.
    A job ends by itself once it has lost its driver.

    Args:
        settings: The backend's settings.
    """

    poll_seconds = 1.0, 1.0
    """The shortest and longest pause between calls of `status`. It grows while nothing happens."""

    inside_drivers_job = False
    """Whether the jobs use what the driver's own job holds, so that they cost nothing more."""

    def __init__(self, settings: Settings) -> None:
        self.settings: Final = settings
        self._silent_since: dict[str, float] = {}

    @abc.abstractmethod
    def listen_address(self) -> str | None:
        """Return the address at which jobs can call the driver.

        Return None if they cannot call it, and implement `stream` or `relay`.
        """

    @abc.abstractmethod
    def submit(self, spec: JobSpec, count: int) -> list[str]:
        """Hand `count` jobs to the engine, and return their ids in the order of their numbers.

        If the site's limit on jobs leaves room for only some, submit the first of them and return
        their ids. The driver asks for the others again later, in a new `JobSpec`.

        Raises:
            QueueFull: That limit leaves room for none at present.
            RovingError: The engine refused them. Their workers fail with this message.
        """

    @abc.abstractmethod
    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        """Ask about all these jobs in one query. Leave out any whose status is unknown."""

    @abc.abstractmethod
    def logs(self, job_id: str) -> str:
        """Return what an ended job's own program printed, to explain why it ended."""

    @abc.abstractmethod
    def cancel(self, ids: Collection[str]) -> None:
        """End these jobs and forget them. Some may have ended already."""

    def stream(self, job_id: str) -> socket.socket | None:
        """Hand over the stream that a running job was started with, if it has one."""
        return None

    def relay(self, job_id: str, port: int, stream: socket.socket) -> None:
        """Join `stream` to a port on a running job's loopback, until either end closes.

        Each call has a thread of its own.

        Raises:
            OSError: The job is not listening yet. The driver tries again.
            RovingError: The job can never be reached.
        """
        raise RovingError(f"The {self.settings.backend} backend has no way to reach its jobs.")

    def equip(self, resources: Resources) -> tuple[dict[str, str], Callable[[], object]]:
        """Return the variables for a worker that starts now, and what to call when it has ended.

        It is called from any thread, and must not block. An isolated backend is not asked.
        """
        return {}, lambda: None

    def workers_per_job(self, resources: Resources) -> int:
        """Return how many workers that each need this much should share a job.

        It is asked only if the user has not set `workers_per_job`, and may block. An engine that
        gives out whole machines returns the number that fill one.
        """
        return 1

    def room_for(self, resources: Resources) -> int | None:
        """Return how many such workers fit on machines that the driver holds already, or None.

        It is the size of a pool that was given none, and may block.
        """
        return None

    def count_host_kinds(self) -> int:
        """Return how many jobs `roving doctor` must start to see each kind of host."""
        return 1

    def suspect(self, host: str) -> None:
        """Note that a host has fallen silent, which an engine can take minutes to notice."""
        self._silent_since[host] = time.monotonic()

    def hosts_to_avoid(self) -> set[str]:
        """Return the hosts that fell silent lately. `submit` should prefer others."""
        recently = time.monotonic() - _SECONDS_AVOIDED
        return {host for host, since in self._silent_since.items() if since > recently}


class SharedDiskWorkerJobs(WorkerJobs):
    """Workers' jobs that wait in a queue, and then work in the driver's own folder.

    The driver puts a snapshot of its code on the shared disk, so that edits do not reach them.
    """

    @abc.abstractmethod
    def shared_folder(self) -> str:
        """Return a private folder that jobs can see, which is removed when the driver ends."""

    @abc.abstractmethod
    def expose(self, origins: Mapping[str, str], folders: Iterable[str]) -> None:
        """Let jobs that run in an image see a snapshot's origins, and these folders."""


class DriverSpec(NamedTuple):
    """A request for one driver's job. The job runs Roving's job runner, which runs `command`."""

    name: str
    """The run's name."""
    id: str
    """Tells this submission from others of the same name."""
    command: list[str]
    """The user's command. It is empty for an image's own, which runs with no job runner."""
    runner: RunnerSpec
    """The job runner's configuration. A backend adds where it has put the job's files."""
    bundle: bytes
    """The archive of the user's code."""
    files: dict[str, bytes]
    """Files for the job runner's work folder, where there is no bundle to hold them."""
    variables: dict[str, str]
    secrets: dict[str, str]
    """Variables whose values must not be visible to others who can list jobs."""
    resources: Resources
    workers: Settings | None
    """The settings of its workers, if they are jobs on the same engine."""
    annotation: str
    """Text to keep with the job, from which another machine can find the run."""
    slot: int | None = None
    """In a sweep, a number that no other live run has. It stands for a share of the machines."""
    roles: Mapping[str, Settings] = {}
    """In a group, the settings of each role's jobs."""
    after: Sequence[str] = ()
    """The drivers' jobs that must end first. It is given only if `DriverJobs.queues` is true."""
    is_controller: bool = False
    """Whether it is to submit other drivers' jobs and fetch their files, and needs those rights."""

    @property
    def job_name(self) -> str:
        """A name for the job that no other submission has."""
        return f"{self.name}-{self.id}"

    @property
    def hidden_secrets(self) -> dict[str, str]:
        """The `secrets` without their values, for `render`."""
        return dict.fromkeys(self.secrets, HIDDEN)


class WorkersJob(NamedTuple):
    """One of a driver's workers' jobs, for `DriverJobs.execute` to enter."""

    id: str
    """The id that `WorkerJobs.submit` returned."""
    host: str


class Streams(NamedTuple):
    """The standard streams of a command in a job, as descriptors that the caller closes."""

    stdin: int | None
    stdout: int
    stderr: int
    terminal: bool = False
    """Whether the command should be given a terminal."""


class DriverJobs(abc.ABC):
    """Runs drivers' jobs, and finds them again.

    `job` is always the text that `submit` returned. It is stored, and may be passed to another
    instance in another process. A method raises `RovingError` if the engine refuses it.

    `submit` puts the `job_runner_files` in a folder of the job, and runs the job runner there, with
    the spec's `variables` and `secrets` in its environment. The job runner unpacks the code, runs
    the user's command, and keeps its log and its changes to files. `stop` sends it SIGTERM. Unless
    jobs share this machine's disk, the backend also needs a `RemoteStorage`.

    Args:
        settings: The backend's settings.
    """

    refuses: ClassVar[Mapping[str, str]] = {"nodes": "a driver's job is on one machine"}
    """The launch options that cannot be honoured, each with the reason."""

    python = "python3"
    """The command that starts Python in a job."""

    keeps_output = True
    """Whether `output` has all that a job has printed. If not, the run folder is read for it."""

    queues = False
    """Whether `submit_all` is implemented and a spec's `after` is honoured, on a shared disk. Then
    no process need stay to start the runs of a sweep or a chain."""

    has_terminals = True
    """Whether `execute` can give a command a terminal."""

    installs = False
    """Whether `up` installs things that only `down` removes."""

    default_requeue = 0
    """The default `requeue` of a training. Leave it at 0 if the engine never evicts a job."""

    name_rule = "use letters, digits, '.', '_' and '-'"
    """What `valid_name` demands, as advice to the user."""

    def __init__(self, settings: Settings) -> None:
        self.settings: Final = settings

    # The life of a job.

    @abc.abstractmethod
    def render(self, spec: DriverSpec) -> str:
        """Return what `submit` would send, with secrets hidden. `--dry-run` prints it."""

    @abc.abstractmethod
    def submit(self, spec: DriverSpec) -> str:
        """Hand a job to the engine, and return the text by which it can be found again."""

    @abc.abstractmethod
    def status(self, job: str) -> JobStatus | None:
        """Return a job's status, or None once the engine has forgotten it."""

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        """Yield what the engine has kept of a job's output, as a descriptor and its bytes.

        Args:
            job: The job.
            follow: Whether to wait for more. It may end early, as when a connection breaks.
            cursor: Empty until there is output. Note in it how far that has been read.
        """
        return iter(())

    @abc.abstractmethod
    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        """Run a command in the driver's job, or in a `worker`'s, and return its exit status."""

    @abc.abstractmethod
    def stop(self, job: str) -> int | None:
        """Ask a job to save its work and end for good, and wait until it has.

        Returns:
            None, unless the run's own record goes with the job. Then it is the command's exit
            status, or 0 if that stopped as it was asked to.
        """

    @abc.abstractmethod
    def remove(self, job: str) -> None:
        """Free what is held for a job that has ended or will never start, its own disk too."""

    def erase(self, job: str) -> None:
        """Remove a job, and take it out of the engine's history too."""
        self.remove(job)

    def annotations(self) -> dict[str, str]:
        """Map each driver's job that the engine knows to its spec's `annotation`."""
        return {}

    # Many jobs at once, for sweeps and groups.

    def capacity(self, needs: Resources) -> int:
        """Return how many drivers that each need this much should run at once."""
        return 32

    def render_all(self, specs: Sequence[DriverSpec], at_once: int) -> str:
        """Return what a sweep would send for these jobs."""
        return "\n\n".join(map(self.render, specs))

    def submit_all(
        self, specs: Sequence[DriverSpec], at_once: int, going: Sequence[str] = ()
    ) -> list[str]:
        """Queue these jobs, and return their ids. It is called only if `queues` is true.

        If the site's limit on jobs leaves room for only some, queue the first of them.

        Args:
            specs: They differ only in names, commands and variables.
            at_once: How many the engine may run at a time.
            going: Earlier jobs that count towards `at_once`.

        Raises:
            QueueFull: That limit leaves room for none at present.
        """
        raise NotImplementedError

    def submit_recurring(self, name: str, command: list[str]) -> str:
        """Submit a small job that runs a command on the shared disk again and again.

        A detached sweep uses it to submit the runs that a limit on queued jobs has kept back.
        To be run again, the command exits with `os.EX_TEMPFAIL`, and prints a line for each job
        whose end is worth waking for. `status` and `remove` take the text that this returns.

        Returns:
            "" if the engine cannot do this. The sweep then leaves a process on this machine.
        """
        return ""

    def check_controller(self) -> None:
        """Raise the reason if a job here could not submit drivers and fetch their files.

        A detached sweep leaves such a job, its controller. This is called before that is submitted,
        and again inside it. If it raises, a process on this machine takes the controller's place.
        By default, only jobs that share this machine's disk can be controllers.
        """
        if not self.queues:
            raise RovingError(f"A job on {self.settings.target} cannot submit other jobs.")
        self.check()

    def cancel_pending(self, jobs: Sequence[str]) -> None:
        """Stop these jobs, none of which has started."""
        for job in jobs:
            self.stop(job)

    def allocation_options(self, needs: Resources) -> Collection[str]:
        """Name the options that a job inside its driver's allocation cannot choose for itself."""
        return ()

    # Settings and names.

    def valid_name(self, name: str) -> str:
        """Return the nearest name for a run that the engine accepts."""
        return name

    def settings_in_job(self, workers: Settings) -> Settings:
        """Adapt the settings of workers on this engine for a driver in one of its jobs."""
        return workers

    def settings_in_controller(self) -> Settings:
        """Return the settings by which a controller reaches this engine, from one of its jobs."""
        return self.settings

    # The target as a whole.

    def check(self) -> None:
        """Raise the reason if no driver could be submitted. `roving doctor` calls it."""
        self.annotations()

    def up(self) -> None:  # noqa: B027
        """Provision the target, for `roving up`."""

    def down(self) -> list[str]:
        """Undo `up`, and name what was removed."""
        return self.remove_leftovers()

    def remove_leftovers(self) -> list[str]:
        """Remove the workers' jobs that dead drivers have left, and name them."""
        return []
