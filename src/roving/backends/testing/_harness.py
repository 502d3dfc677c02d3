"""What the contract's tests work through: a view of the engine, and a user at a terminal."""

import abc
import contextlib
import dataclasses
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import pytest

from roving._init import init
from roving._runs import index, provision
from roving._runs.run import Run

_T = TypeVar("_T")
_NOT_ENDED = "pending", "running"


def eventually(condition: Callable[[], _T], what: str = "a condition", seconds: float = 180) -> _T:
    """Call `condition` until its value is true, and return that value.

    Raises:
        AssertionError: It was still false after so many seconds. The message names `what`.
    """
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.3)
    return value


class Engine(abc.ABC):
    """An engine as its own commands show it, so that Roving is not its own witness.

    It needs room for five jobs of one CPU at once, and nothing else should be using it.
    """

    backend: str
    """The name of the backend under test."""

    config = ""
    """The text of a `roving.toml`, if the backend needs settings."""

    variables: Mapping[str, str] = {}
    """Variables for the scripts that drive workers from outside, such as `ROVING_IMAGE`."""

    nodes = 1
    """The fewest nodes that four workers must be spread over."""

    hostnames = 1
    """The fewest host names that four workers must see. A container has one of its own."""

    jobs_left_by_stop = 0
    """How many of a stopped run's jobs may stay in `jobs` until `roving clean`."""

    sweeps_on_volume = False
    """Whether to give the sweep a volume, and so test runs that share one."""

    @abc.abstractmethod
    def jobs(self) -> set[str]:
        """Name all that the engine holds for Roving: jobs, containers and the like."""

    def public_records(self) -> str:
        """Return what the engine shows of its jobs to other users. No secret may be in it."""
        return ""

    def volume(self, folder: Path) -> str:
        """Return a value for `--volume`. By default it is a new folder inside `folder`."""
        (folder / "shared disk").mkdir()
        return str(folder / "shared disk")

    def clear(self) -> None:  # noqa: B027
        """Remove what a failed test has left, so that later tests have room."""

    @contextlib.contextmanager
    def left_clear(self) -> Iterator[None]:
        """Fail the test if this block leaves anything new on the engine."""
        before = self.jobs()
        yield
        try:
            eventually(lambda: self.jobs() <= before, "the engine to be clear", 90)
        except AssertionError:
            left = self.jobs() - before
            self.clear()
            pytest.fail(f"Left behind: {left}")


class User:
    """Someone at a terminal, in a project's folder. Call it to run a `roving` command.

    Args:
        folder: The project's folder.
        volume: A value for `--volume`.
    """

    def __init__(self, folder: Path, volume: str) -> None:
        self.folder, self.volume = folder, volume
        self.started: list[subprocess.Popen[str]] = []

    @classmethod
    @contextlib.contextmanager
    def at(cls, engine: Engine, folder: Path) -> Iterator[Self]:
        """Make a user with a new project and home in `folder`, and end all its runs afterwards."""
        project = folder / """my "project's" 100%j"""
        project.mkdir()
        (folder / "roving.toml").write_text(engine.config)
        user = cls(project, engine.volume(folder))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ROVING_HOME", str(folder / "home"))
            yield user
            for process in user.started:
                with process:
                    process.kill()
            init()
            with contextlib.chdir(user.folder):
                for entry in index.entries():
                    if user.state(entry.id) in _NOT_ENDED:
                        user("stop", entry.id)
                list(provision.clean(on=None, forget=False))

    def write(self, name: str, text: str) -> None:
        """Write a file of the project, without the text's common indentation."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def start(
        self, *words: str, python: Sequence[str] = ("-m", "roving"), **variables: str
    ) -> subprocess.Popen[str]:
        """Start `roving` with these words and variables, or whatever `python` says to run."""
        process = subprocess.Popen(
            [sys.executable, *python, *words],
            cwd=self.folder,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def __call__(
        self, *words: str, status: int = 0, input: str = "", **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run what `start` would, give it `input`, and check that it exits with `status`."""
        process = self.start(*words, **options)
        out, err = process.communicate(input, timeout=800)
        assert process.returncode == status, out + err
        return subprocess.CompletedProcess(words, status, out, err)

    def status(self, run: str) -> dict[str, Any]:
        """Return a run's status. It is asked in this process, to spare a small machine."""
        with contextlib.chdir(self.folder):
            return dataclasses.asdict(Run(run).status())

    def state(self, run: str) -> str:
        """Return a run's state alone, which costs the engine less than its `status`."""
        with contextlib.chdir(self.folder):
            return Run(run)._tracker.summary(thorough=True).state

    def ended(self, run: str) -> str:
        """Wait for a run to end, and return its state."""
        eventually(lambda: self.state(run) not in _NOT_ENDED, f"{run} to end")
        return self.state(run)

    def working(self, run: str, count: int) -> list[dict[str, Any]]:
        """Wait until a run has `count` workers that have each done a task, and return them."""

        def busy_workers() -> list[dict[str, Any]]:
            status = self.status(run)
            assert status["state"] in _NOT_ENDED, self("logs", run).stdout
            workers: list[dict[str, Any]] = status["workers"]
            is_ready = len(workers) == count and all(each["tasks_done"] for each in workers)
            return workers if is_ready else []

        return eventually(busy_workers, f"{count} workers to work")
