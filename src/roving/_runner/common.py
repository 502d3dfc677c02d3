"""Definitions that the in-job programs share with each other, and with those who start them."""

from __future__ import annotations

import contextlib
import os
from typing import IO, Any, TypedDict

from roving import _variables

RUN_STDIN = "import sys; del sys.path[0]; exec(sys.stdin.buffer.read())"
"""Source for `python -c` that runs the script on standard input.

Unlike `python -`, it keeps the working folder off the path in every version of Python.
"""

RUNNER_FILE, SPEC_FILE = "job_runner.py", "orders.json"
"""Among a driver's job's files: the job runner's script, and its `RunnerSpec`."""

HOOK = "lib/roving/_runner/open_hook"
"""A folder in the code bundle. A Python that has it on its path notes which files it appends to."""

STREAM_VARIABLE = "ROVING_STREAM_FD"
"""A descriptor on which the driver calls a workers' job, on a plain host."""
IN_USE_VARIABLE = "ROVING_TENANCY_FD"
"""A descriptor whose lock tells `roving down` that a job is using the host's environment."""


class _FromSubmission(TypedDict):
    """The keys of a `RunnerSpec` that are the same on every backend."""

    command: list[str]
    """What to run. Its first word is looked up on the job's PATH."""
    users_commands: list[list[str]]
    """The commands that run in the user's folder: `command` itself, or those of a group's roles."""
    folder: str
    """The run folder, as the job sees it. It may begin with `~`."""
    record: dict[str, Any]
    """The first content of `run.json`."""
    is_training: bool
    """Whether the command resumes, and so keeps `run.json` and its metrics itself."""
    search_paths: dict[str, list[str]]
    """Folders to put first in variables such as PATH. Relative ones are in the code bundle."""
    manifest: dict[str, Any]
    """Describes the code that a backend on a shared disk is to freeze. Empty if there is none."""
    is_apart: bool
    """Whether the command works in a private copy of the user's folder, as a sweep's runs do."""
    time: float
    """The time limit of each start, in seconds, or 0 for none."""
    requeue: int
    """How often the job runner itself starts the command again after the time limit."""
    mirror: list[str]
    """A command that copies the run folder to a store. It is run now and then, and at the end."""
    afterwards: list[str]
    """A command that releases the target once the run has ended, for `--down`."""
    stash: str
    """Where to keep the files that the command changes in its copy of the code, if anywhere."""
    known_submissions: list[str]
    """The runs that may hold `folder`, if the submitter could not look. Another is refused."""
    signals: dict[str, str]
    """For each signal's number, how to describe a command that it killed."""


class RunnerSpec(_FromSubmission, total=False):
    """All that the job runner is told, as JSON. It travels in the file `orders.json`.

    A submission writes the required keys, which are those of the base class. A backend adds any
    of the optional ones below.
    """

    variables: dict[str, str]
    """Added to the command's environment, where the engine cannot set them unchanged."""
    work: str | None
    """The job runner's private folder, which may be relative to the file. By default a new one."""
    bundle: list[str]
    """The files that make up the code bundle, in order. They may be relative to the file."""
    snapshot: str | None
    """On a shared disk, the folder of the frozen code. It takes the place of `bundle`."""
    cpus: list[int] | None
    """The CPUs to which the job is pinned."""
    owns_group: bool
    """Kill the job's process group as the job runner ends, where no engine cleans up."""
    leaves_status: bool
    """Write the exit status to `status` beside the file, where the engine may forget it."""
    start_again: list[str] | None
    """A command that asks the engine to requeue the job. It is given `time` or `signal`."""
    signal: str
    """The name, such as USR1, of the signal that warns the command. By default it is TERM."""
    grace: float
    """How long the command then has to save its work, if not the usual time."""
    is_cancelled: list[str]
    """A command that succeeds if the SIGTERM was for a cancellation, and not for a preemption."""
    granted: list[str]
    """A command that prints the job's CPUs and GPUs, where they may be more than it asked for."""
    no_more_restarts: list[str] | None
    """Python's arguments for a program that stops the engine from restarting a failed command."""
    backup: str
    """The name of a script, beside the work folder, that saves the ended job's files."""
    gatherer: str
    """The name of a script there that brings in what the command writes on other machines.

    It is given the run folder, and prints the command's extra variables as a line of JSON. To each
    line of input it answers, once all has come, with `[warnings, why some files could not]`.
    """
    after: list[tuple[str, str, str]]
    """The name, id and folder of each run that the engine was to wait for, on a shared disk."""
    follows_success: bool
    """Whether the engine starts the job only if those have exited with status 0."""
    seconds_used: int
    """How much of the time limit the job's set-up took. The job runner fills it in."""


def for_exec(text: str) -> bytes:
    """Encode an argument or a variable, in UTF-8 if the locale lacks one of its letters."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def exit_status(code: int) -> int:
    """Turn a child's return code into the status that a shell would report."""
    return 128 - code if code < 0 else code


def put_first(variables: dict[str, str], folders: dict[str, list[str]], bundle: str) -> None:
    """Put folders first in variables such as PATH. Relative ones are in the code bundle."""
    for key, first in folders.items():
        paths = [*(os.path.join(bundle, path) for path in first), variables.get(key)]
        variables[key] = os.pathsep.join(filter(None, paths))


def unpack(archive: IO[bytes], folder: str) -> None:
    """Extract an archive into `folder`. Nothing is checked, so it must be the user's own."""
    import tarfile  # A job on a shared disk has nothing to unpack, and should start quickly.

    # Its usual small reads make this a fifth slower.
    with tarfile.open(fileobj=archive, copybufsize=128 << 10) as opened:  # type: ignore[call-overload]
        opened.extraction_filter = lambda member, path: member
        opened.extractall(folder)


def enter_bundle(archive: IO[bytes], folder: str) -> None:
    """Unpack the code bundle in `folder`, and move into its copy of the project, if it has one."""
    unpack(archive, folder)
    os.environ[_variables.BUNDLE] = folder
    with contextlib.suppress(FileNotFoundError):
        os.chdir(os.path.join(folder, "code"))
