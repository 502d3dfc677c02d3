"""What the driver asks of an engine. A backend moves opaque jobs, and knows no pickle."""

from __future__ import annotations

import abc
import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from roving._resources import Resources
    from roving._settings import Settings

INDEX_VARIABLE = "ROVING_JOB_INDEX"


class JobSpec(NamedTuple):
    """A set of like jobs. Each finds its own number, from 0, in `INDEX_VARIABLE`."""

    name: str
    command: list[str]
    secret: bytes
    """For the command's standard input. It must reach no command line, log or readable file."""


class JobStatus(NamedTuple):
    state: Literal["pending", "running", "ended"]
    reason: str = ""
    """In the engine's own words."""


class Backend(abc.ABC):
    """The driver calls these methods from one thread of their own, so they may block."""

    python = sys.executable
    """The interpreter, as a job finds it."""

    direct = False
    """Whether workers are the driver's own children, with no job or supervisor between."""

    seconds_between_looks = 1.0

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abc.abstractmethod
    def listen_address(self) -> str:
        """Where jobs can call the driver."""

    @abc.abstractmethod
    def submit(self, spec: JobSpec, count: int) -> list[str]:
        """Hand `count` jobs to the engine, and return its ids for them, in order."""

    @abc.abstractmethod
    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        """The state of all these jobs, from one query. Leave out those whose state is unknown."""

    @abc.abstractmethod
    def logs(self, job_id: str) -> str:
        """What the job's own command has printed."""

    @abc.abstractmethod
    def stop(self, ids: Collection[str]) -> None:
        """End these jobs and forget them. Some may have ended already."""

    def equip(self, resources: Resources) -> tuple[dict[str, str], Callable[[], object]]:
        """The variables for a worker that starts now, and what to call when it has ended.

        Called from any thread, and must not block.
        """
        return {}, lambda: None
