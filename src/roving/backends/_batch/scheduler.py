"""One batch scheduler: its commands, and the lines that the scripts of all its jobs share.

The whole site shares the scheduler's controller, so its commands are run sparingly. Scripts open
their own logs, since schedulers read some characters of a path as patterns.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from roving._bundle.images import Entrypoint
from roving._config import Settings
from roving._config.fields import values_of
from roving._config.resources import Resources
from roving._errors import QueueFull, RovingError, Unreachable, UsageError
from roving._variables import HOST, home
from roving.backends._backend import Backend
from roving.backends._base import JobStatus
from roving.backends._options import words_of
from roving.backends._storage import InPlace, Storage

CANNOT_SEE = 97
"""A script's exit status when its node lacks the folder that it is to log in."""
ENVIRONMENT_FILE = "environment"

_SECONDS_TO_ANSWER = 120
_FOLDERS_OF_AN_IMAGE = "/", "/etc", "/opt", "/root", "/run", "/usr", "/var"
_SHELLS_OWN = {"_", "BASHOPTS", "HOSTNAME", "OLDPWD", "PWD", "SHELLOPTS", "SHLVL", "folder"}


class BatchRequest(NamedTuple):
    """What one run of the submit command asks for: a job, or an array of identical tasks."""

    name: str
    """A name to show in the queue. It has letters, digits, '.', '_' and '-'."""
    needs: Resources
    """What each task needs, on one node."""
    seconds: float = 0
    """Each task's time limit, or 0 for the queue's own."""
    tasks: int = 1
    """The number of tasks. If it is 1, ask for a plain job and not for an array."""
    at_once: int = 0
    """The most tasks that may run at a time, or 0 if all may."""
    after: Sequence[str] = ()
    """The ids of jobs or tasks that must end first, however they end."""
    avoid: Sequence[str] = ()
    """Hosts that fell silent lately. If the request is refused, it is made again without them."""
    is_driver: bool = False
    """Whether the tasks are runs. Otherwise they hold workers."""
    after_success: Sequence[str] = ()
    """Those of `after` that must also succeed. A scheduler may cancel the request if one fails. If
    it does not, each task starts, finds that out, and ends at once."""


class BatchScheduler(Backend):
    """The half of `BatchBackend` that its workers' and drivers' jobs call."""

    counts_cpus = True
    registry_scheme = "docker://"
    start_timeout = 7 * 86400.0

    name: ClassVar[str] = "the scheduler"
    """The scheduler's name, for messages."""

    index_variable: ClassVar[str]
    """The variable in which a task of an array finds its index."""

    first_index: ClassVar[int] = 0
    """The index of an array's first task."""

    cancel_command: tuple[str, ...]
    """The command that cancels the jobs, whole arrays and tasks whose ids follow it."""

    host_expression: ClassVar[str] = "$(hostname)"
    """Shell text that gives, in a job, the node's name as `query` reports it."""

    passes_environment: ClassVar[bool] = False
    """Whether a job inherits the submit command's folder and variables, unseen by other users.

    If not, they go through a file that only the user can read.
    """

    reports_exits: ClassVar[bool] = False
    """Whether `query` lists ended jobs, with their exit statuses. If not, scripts record them."""

    unreachable_pattern: ClassVar[str] = ""
    """A regular expression for errors that mean that the controller is away. Workers go on."""

    queue_full_pattern: ClassVar[str] = ""
    """A regular expression for errors that mean that the user may queue no more jobs for now."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.isolated = bool(settings.image)
        self.python: str = self.option("python") or ("python3" if self.isolated else sys.executable)
        folder = os.path.expanduser(self.option("job_folder") or "")
        self.folder: str = os.path.abspath(folder or os.path.join(home(), settings.backend))

    # What every subclass gives.

    @abc.abstractmethod
    def submit_command(self, request: BatchRequest) -> list[str]:
        """Return the command that submits the Bash script on its standard input.

        It should discard the job's output, and forbid the scheduler to run the job again.
        `--dry-run` prints it, so this must not contact the scheduler.
        """

    @abc.abstractmethod
    def job_id(self, output: str) -> str:
        """Find the new job's or array's id in the submit command's output, or return ""."""

    @abc.abstractmethod
    def query(self) -> Mapping[str, JobStatus]:
        """Map each of the user's jobs and tasks to its status, with one call of `run`.

        A job that is left out has ended. Give the `host` of one that is running.
        """

    # What a subclass may change.

    def task_id(self, job: str, index: int) -> str:
        """Return a task's id as `query` and `cancel_command` spell it. By default, JOB.INDEX."""
        return f"{job}.{index}"

    def largest_array(self) -> int:
        """Return the most tasks that the site allows in one array. By default it is 1000."""
        return 1000

    def environment(self) -> dict[str, str]:
        """Return the variables for the scheduler's commands and for new jobs.

        A subclass leaves out those that describe the job that this process may be in.
        """
        return {key: value for key, value in os.environ.items() if key != self.index_variable}

    def status_from_accounts(self, job: str) -> JobStatus | None:
        """Look up how a job ended that has left the queue and has recorded no exit status."""
        return None

    def submit(self, command: list[str], script: str, secrets: Mapping[str, str]) -> str:
        """Run a `submit_command`, and return the new job's or array's id."""
        output = self.run(command, script, secrets if self.passes_environment else {})
        if not (job := self.job_id(output)):
            raise RovingError(f"{command[0]} gave no job's id: {output.strip()}")
        return job

    # Running the scheduler's commands.

    def run(
        self,
        command: Sequence[str],
        stdin: str = "",
        variables: Mapping[str, str] | None = None,
        errors: bool = False,
    ) -> str:
        """Run one of the scheduler's commands, and return what it printed.

        Args:
            command: The program and its arguments.
            stdin: The text for its standard input.
            variables: Variables to add to `environment`.
            errors: Whether to return what it printed on standard error too.

        Raises:
            RovingError: It is not installed, failed, or did not answer in two minutes.
        """
        try:
            done = subprocess.run(
                command,
                input=os.fsencode(stdin),
                capture_output=True,
                env={**self.environment(), **(variables or {})},
                timeout=_SECONDS_TO_ANSWER,
                start_new_session=True,  # Whether Ctrl-C ends it is for its caller to say.
            )
        except FileNotFoundError:
            raise self.missing_program(command[0]) from None
        except subprocess.TimeoutExpired:
            raise Unreachable(
                f"`{command[0]}` had no answer from {self.name} in {_SECONDS_TO_ANSWER} s."
            ) from None
        if not done.returncode:
            return os.fsdecode(done.stdout + done.stderr if errors else done.stdout)
        reason = self.reason_in(done.stderr.decode(errors="replace"))
        reason = reason or f"status {done.returncode}"
        message = f"{command[0]}: {reason}."
        if self.unreachable_pattern and re.search(self.unreachable_pattern, reason):
            raise Unreachable(message)
        if self.queue_full_pattern and re.search(self.queue_full_pattern, reason):
            raise QueueFull(f"The site lets you queue no more jobs for now. {message}")
        raise RovingError(message)

    @staticmethod
    def missing_program(program: str) -> UsageError:
        """Return the error for one of the scheduler's commands that is not installed here."""
        if {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"} & os.environ.keys():
            return UsageError(
                f"This driver is in an image, which has no `{program}`. Use --workers-on local, or "
                "give the image only to the workers' target."
            )
        return UsageError(f"There is no `{program}` here. Run this on a login node of the cluster.")

    @staticmethod
    def reason_in(errors: str) -> str:
        """Join a command's error lines into one, without the program's name before each."""
        lines = (re.sub(r"^\w+: (error: )?", "", line).strip(" .") for line in errors.splitlines())
        return "; ".join(filter(None, lines))

    def cancel(self, ids: Iterable[str]) -> None:
        """Cancel these jobs. Some may have ended already."""
        if ids := list(ids):
            try:
                self.run([*self.cancel_command, *ids])
            except Unreachable:
                raise
            except RovingError:
                pass  # Some had ended.

    def submit_what_fits(
        self, submit: Callable[[range], object], count: int, was_full: bool = False
    ) -> None:
        """Submit as many of `count` jobs as the site takes, in few arrays.

        No scheduler says how much room is left, so an array that is refused is halved.

        Args:
            submit: Submits the jobs that have these numbers, as one array.
            count: The number of jobs.
            was_full: Whether there was no room last time. One refusal then shows if there is now.

        Raises:
            QueueFull: There is room for none.
        """
        done, largest = 0, self.largest_array() if count > 1 else 1
        while done < count:
            size = 1 if was_full and not done else min(largest, count - done)
            try:
                submit(range(done, done + size))
                done += size
            except QueueFull:
                if size == 1 and not done:
                    raise
                if not (largest := size // 2):
                    return

    def task_ids(self, job: str, count: int) -> list[str]:
        """List the ids of what one request of `count` tasks has submitted."""
        if count == 1:
            return [job]
        return [self.task_id(job, self.first_index + number) for number in range(count)]

    def explain(self, status: JobStatus) -> JobStatus:
        """Put into words the exit status of a script that could not open its log."""
        if status.exit_status != CANNOT_SEE:
            return status
        reason = f"could not write in {self.folder}. Set `job_folder` to one that all nodes share"
        return status._replace(reason=reason)

    def status_of_unlisted(self, status_file: str) -> JobStatus:
        """Say how a job ended that `query` no longer lists, by the file that it may have left."""
        with contextlib.suppress(OSError, ValueError), open(status_file) as file:
            return JobStatus.exited(int(file.read()))
        return JobStatus("ended", f"has left {self.name}'s queue")

    # The parts of jobs' scripts.

    def script(self, *lines: str) -> str:
        """Join lines into a job's script."""
        head = (
            "#!/bin/bash",
            "trap '' USR1",  # Until there is a program that knows what it means.
            f"export {HOST}={self.host_expression}",
        )
        return "\n".join([*head, *lines, ""])

    def task_number(self, count: int) -> str:
        """Return shell arithmetic for a task's place, from 0, in a request of `count` tasks."""
        if not self.first_index:
            return f"${{{self.index_variable}:-0}}"
        return f"${self.index_variable} - {self.first_index}" if count > 1 else "0"

    def setup_lines(self) -> list[str]:
        """Return the user's `setup` lines, each of which ends the script if it fails."""
        failed = "|| { echo %s >&2; exit 2; }"
        return [
            f"{{ {line}\n}} </dev/null {failed % shlex.quote(f'This set-up line failed: {line}')}"
            for line in self.option("setup") or ()
            if line.strip() and not line.lstrip().startswith("#")
        ]

    def save_environment(self, folder: str, secrets: Mapping[str, str]) -> None:
        """Write the file that gives a job this process's folder and variables, if it needs one."""
        if self.passes_environment:
            return
        lines = [
            f"export {key}={shlex.quote(value)}"
            for key, value in {**self.environment(), **secrets}.items()
            if key.isascii() and key.isidentifier() and key not in {*_SHELLS_OWN, HOST}
        ]
        lines.append(f"cd {shlex.quote(os.getcwd())} || exit 2\n")
        write_private(os.path.join(folder, ENVIRONMENT_FILE), os.fsencode("\n".join(lines)))

    def image_prefix(self, folders: Sequence[str], has_gpu: bool) -> list[str]:
        """Return the words that run a command in the setting `image`, with these folders mounted.

        The home folder comes along, but not its packages.
        """
        settings = self.settings
        if not settings.image:
            return []
        binds = [*(f"{folder}:{folder}" for folder in dict.fromkeys(folders)), *settings.volume]
        for bind in binds:
            if "," in bind or bind.count(":") > 1 + bind.endswith(":ro"):
                raise UsageError(
                    f"Apptainer cannot mount {bind}, since a path has ',' or ':' in it."
                )
        return [
            *("apptainer", "exec", "--no-eval", "--env=PYTHONNOUSERSITE=1"),
            *(["--nv"] if has_gpu else []),
            *(f"--bind={bind}" for bind in binds),
            *words_of(self.option("apptainer") or ()),
            settings.image,
        ]

    # The rest of `Backend`.

    def option(self, key: str) -> Any:
        """Return the value of an option, or None if `Options` has no such field."""
        return getattr(self.settings.options, key, None)

    @functools.cached_property
    def storage(self) -> Storage:
        """Runs' files stay on the shared disk."""
        return InPlace(mounts=self.isolated)

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        """Make the paths of the image, the volumes and the job folder absolute."""
        settings, image = self.settings, self.settings.image
        if image and "://" not in image:
            image = os.path.abspath(os.path.expanduser(image))
            if not os.path.exists(image):
                raise UsageError(
                    f"There is no image at {image}. Give an Apptainer image's path, or a URL "
                    f"such as docker://{settings.image}."
                )
        volumes = [volume._replace(source=volume.local_path) for volume in settings.volumes]
        options = with_options(settings, job_folder=self.folder).options
        return self.replace(image=image, volume=tuple(map(str, volumes)), options=options)

    def host_folders(self) -> list[str]:
        """List the volumes, which are all folders of the shared disk."""
        return [volume.local_path for volume in self.settings.volumes]

    def entrypoint_of(self, image: str) -> Entrypoint:
        """Return the run script that every Apptainer image has."""
        return Entrypoint(["/.singularity.d/runscript"], [], "")

    def remedy_for_packages(self) -> str:
        """Tell the user how to change the packages that jobs have."""
        if self.isolated:
            return "Add it to the image."
        return "Submit from a venv on the shared disk that has it, or load its module in `setup`."


def with_options(settings: Settings, **changes: object) -> Settings:
    """Change those of these options that the settings' backend has."""
    values = values_of(settings.options)
    changed = {key: changes.get(key, value) for key, value in values.items()}
    return settings._replace(options=type(settings.options)(**changed))


def folders_around(origins: Mapping[str, str]) -> list[str]:
    """List the folders that an image must see: the code's, and the one above the working folder."""
    here = origins.get("code") or os.getcwd()
    above = os.path.dirname(here)
    # Mounting one of these would hide the image's own.
    hides = above in _FOLDERS_OF_AN_IMAGE or above.startswith("/usr/") or {",", ":"} & set(above)
    return sorted({here, *origins.values(), *([] if hides else [above])})


def write_private(path: str, content: bytes) -> None:
    """Write a new file that only its user can read."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(content)
