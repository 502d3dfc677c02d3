"""What SSH and Ray have in common: plain hosts, where the host helper is the engine.

Neither has anything that keeps a job's files or enters it. So the host helper does that. It is sent
with each request, and installed nowhere.
"""

import abc
import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from roving._bundle import programs
from roving._config import Settings, Volume
from roving._config.schema import PERSISTENT
from roving._errors import UsageError
from roving.backends import (
    DriverJobs,
    DriverSpec,
    Files,
    Gone,
    OpenVolume,
    Place,
    RemoteStorage,
    Streams,
    WorkersJob,
    job_runner_files,
)


def program(place: list[Any], action: str, *arguments: object) -> str:
    """Return a script that calls one method of a `HostHelper` that is made from `place`."""
    return programs.script("roving._runner.host_helper", place, action, list(arguments))


def with_plain_volumes(settings: Settings) -> Settings:
    """Check the volumes, and give each its own path, since a host mounts nothing."""
    for volume in settings.volumes:
        if volume.read_only or volume.destination not in (PERSISTENT, volume.source.rstrip("/")):
            raise UsageError(
                f"Nothing can be mounted on {settings.target}. Give -v {volume.source}."
            )
        if not volume.source.startswith("/") or not volume.source.strip("/"):
            raise UsageError(
                f"On {settings.target} a volume is a folder that its hosts have, by its whole "
                f"path, and not {volume.source!r}."
            )
    paths = ["/" + posixpath.normpath(volume.source).lstrip("/") for volume in settings.volumes]
    return settings._replace(volume=tuple(f"{path}:{path}" for path in paths))


class OnHost(RemoteStorage):
    """The storage of plain hosts: a job's own folder there, or a folder that is called a volume."""

    opens_volumes = True

    def __init__(self, drivers: DriverJobs) -> None:
        self.drivers, self.job_folder = drivers, drivers.settings.options.job_folder

    def own_place(self, name: str, run_id: str) -> Place:
        own = f"{self.job_folder}/jobs/{name}-{run_id}"
        return Place(f"{own}/run", stash=f"{own}/stash")

    def path_of(self, volume: Volume) -> str:
        return volume.source

    def keeps(self, path: str, volumes: object) -> bool:
        return True

    def waits_for_fetch(self) -> str:
        return "on its host"

    @contextlib.contextmanager
    def open(self, job: str, place: Place) -> Iterator[Files]:
        if not (place.volume or self.drivers.status(job)):
            raise Gone(f"Its job, {job}, has been removed.")
        yield Files(self.drivers, job)

    def open_volume(self, name: str, path: str, read_only: bool) -> OpenVolume:
        """Open a folder on the host `name`."""
        return contextlib.nullcontext((Files(self.drivers, f"@{name}"), posixpath.normpath(path)))


class HostDrivers(DriverJobs):
    """Drivers on plain hosts. A job is NAME@HOST, and its files stay there until it is removed."""

    refuses: ClassVar[Mapping[str, str]] = {
        **DriverJobs.refuses,
        **dict.fromkeys(
            ("image", "registry", "base_image"), "its jobs run on the hosts themselves"
        ),
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._options = settings.options

    @abc.abstractmethod
    def _do(self, host: str, streams: Streams, action: str, *arguments: object) -> int:
        """Call a method of the host helper on that host, and return its exit status."""

    def _host_of(self, job: str) -> str:
        return job.partition("@")[2]

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        host, inner = (worker.host, worker.id) if worker else (self._host_of(job), "")
        return self._do(host, streams, "enter", name_of(job), inner, command)


def name_of(job: str) -> str:
    """Return a job's name, without its host."""
    return job.partition("@")[0]


def inbox(spec: DriverSpec, **more: object) -> dict[str, bytes]:
    """Return the files of a driver's job. `more` is added to its `RunnerSpec`.

    The variables go in the specification too, where nothing expands them.
    """
    own = {"work": "work", "bundle": ["bundle"], "leaves_status": True, "owns_group": True}
    return {
        **job_runner_files({**spec.runner, **own, "variables": spec.variables, **more}),
        "bundle": spec.bundle,
        "note": spec.annotation.encode(),
    }
