"""Drivers in containers, and their files. A container that has ended keeps them until removed."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from roving._bundle import credentials
from roving._errors import RovingError, UsageError
from roving._messages import inform
from roving._runner import exec_helper
from roving._runner.disk import write_all
from roving._runner.job_runner import SECONDS_TO_STOP
from roving.backends import (
    DriverJobs,
    DriverSpec,
    EngineError,
    Files,
    Gone,
    JobStatus,
    NotThere,
    Place,
    RemoteStorage,
    Resources,
    Settings,
    Streams,
    Volume,
    WorkersJob,
)
from roving.backends import _containers as containers
from roving.backends._docker import starting
from roving.backends._docker.client import (
    ANNOTATION,
    ROLE,
    RUN,
    Client,
    container_config,
    container_of,
    name_of,
)
from roving.backends._docker.gpus import SECONDS_TO_START, Gpus
from roving.backends._docker.workers import PROXY_VARIABLE, for_proxy, proxy_socket
from roving.backends._gpus import drivers_beside_a_worker, none_free
from roving.backends._remote_commands import archive_of

# In place of the engine's defaults, which may rotate the log or keep none.
_WHOLE_LOG = {
    "Type": "json-file",
    "Config": {"max-size": "1000g", "max-file": "1", "compress": "false"},
}


class DockerDrivers(DriverJobs):
    """Drivers in containers. A job is its container's name."""

    name_rule = "use ASCII letters, digits, '.', '_' and '-'"

    def __init__(self, settings: Settings, client: Client) -> None:
        super().__init__(settings)
        self._client = client
        self._gpus = Gpus(client, settings.image)

    def valid_name(self, name: str) -> str:
        return name.encode("ascii", "ignore").decode().lstrip("-.") or "run"

    def capacity(self, needs: Resources) -> int:
        facts, gpus = self._client.info(), None
        # Counting GPUs may take a container, and so an image.
        if needs.gpu and self._client.has_image(self.settings.image):
            gpus = len(self._gpus.all)
        count = needs.fits_in(Resources(facts["NCPU"], gpus, facts["MemTotal"] >> 20))
        return drivers_beside_a_worker(max(1, count), needs, self.settings)

    def check_controller(self) -> None:
        raise RovingError(
            "A container could start others only with the engine's socket, which gives all rights "
            "on its host."
        )

    def up(self) -> None:
        if image := self.settings.image:
            self._client.ensure_image(image, afresh=True)

    def render(self, spec: DriverSpec) -> str:
        files = {name: f"{len(data):,} bytes" for name, data in containers.inbox(spec).items()}
        sent = {"create": self._config(spec), "name": _name(spec), containers.INBOX: files}
        sent["secrets"] = spec.hidden_secrets
        return credentials.hidden(json.dumps(sent, indent=2, ensure_ascii=False))

    def _config(self, spec: DriverSpec) -> dict[str, Any]:
        if spec.secrets and not spec.command:
            raise UsageError(
                "--secret needs a command on Docker, which would otherwise store the value."
            )
        variables = {PROXY_VARIABLE: proxy_socket(_name(spec))} if spec.workers else {}
        config = container_config(self.settings, spec.resources, spec.variables | variables)
        config["HostConfig"]["AutoRemove"] = containers.may_vanish(self.settings, spec)
        config["HostConfig"]["LogConfig"] = _WHOLE_LOG
        if spec.command:
            config |= {"Entrypoint": containers.entry(spec), "StopSignal": "SIGTERM"}
        return config | {"Labels": {ROLE: "driver", RUN: spec.name, ANNOTATION: spec.annotation}}

    def submit(self, spec: DriverSpec) -> str:
        if gpus := int(spec.resources.gpu or 0):
            self._gpus.refuse_too_many(gpus)
        proxy = for_proxy(spec.roles or {"": spec.workers}) if spec.workers else ""
        driver = starting.Driver(_name(spec), self._config(spec), proxy, self._archive(spec))
        if not starting.start(self._client, self._gpus, driver):
            starting.enqueue(self._client, self._gpus, driver)
            if self.settings.detach:
                inform(f"{spec.name} is pending: {none_free(gpus, ['Docker'])}")
        return driver.name

    def _archive(self, spec: DriverSpec) -> bytes:
        files = containers.inbox(spec)
        if spec.secrets:
            files["secrets"] = containers.as_exports(spec.secrets)
        owner = containers.user_and_group(self.settings.options.user)
        folder = containers.INBOX.lstrip("/")
        placed = {f"{folder}/{name}": content for name, content in {"": b"", **files}.items()}
        return archive_of(placed, owner)

    def status(self, job: str) -> JobStatus | None:
        return starting.status(self._client, job)

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        for count, frame in enumerate(self._client.logs(job, follow), 1):
            if count > cursor.get("frames", 0):
                cursor["frames"] = count
                yield frame

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        name = container_of(worker.id) if worker else job
        return self._client.execute(name, containers.in_project(command), streams)

    def stop(self, job: str) -> None:
        self._client.remove(job + starting.QUEUED)
        # One that was still waiting for GPUs has no container.
        with EngineError.ignoring(404), self._client.asking(f"stop {job}"):
            self._client.api.stop(job, timeout=SECONDS_TO_STOP)

    def remove(self, job: str) -> None:
        self._client.remove(job + starting.QUEUED)
        self._client.remove(job)

    def annotations(self) -> dict[str, str]:
        return {
            name_of(each).removesuffix(starting.QUEUED): each["Labels"][ANNOTATION]
            for each in self._client.labelled(f"{ROLE}=driver")
        }

    def remove_leftovers(self) -> list[str]:
        """Remove workers' containers that never started. The rest have AutoRemove."""
        before = time.time() - SECONDS_TO_START
        never_ran = [c for c in self._client.labelled(f"{ROLE}=workers") if c["State"] == "created"]
        names = [name_of(c) for c in never_ran if c["Created"] < before]
        for name in names:
            self.remove(name)
        return names


def _name(spec: DriverSpec) -> str:
    return container_of(spec.job_name)


class InContainer(RemoteStorage):
    """Docker's storage. A volume is a folder of this machine, so a run folder on one is here."""

    def __init__(self, drivers: DriverJobs, client: Client) -> None:
        self._drivers, self._client = drivers, client

    def own_place(self, name: str, run_id: str) -> Place:
        return Place(f"{containers.WORK}/runs/{name}", stash=f"{containers.WORK}/stash")

    def place(self, name: str, run_id: str, wanted: Path, volumes: Sequence[Volume]) -> Place:
        place = super().place(name, run_id, wanted, volumes)
        if not place.volume:
            return place
        volume = Volume.parse(place.volume)
        return place._replace(here=volume.local_path + place.folder[len(volume.destination) :])

    def waits_for_fetch(self) -> str:
        return "in its container"

    @contextlib.contextmanager
    def open(self, job: str, place: Place) -> Iterator[Files]:
        if place.volume:
            yield _OnVolume(self._drivers, job, place)
        elif self._drivers.status(job):
            yield _OfContainer(self._drivers, job, self._client)
        else:
            raise Gone(f"Its container, {job}, has been removed.")


class _OfContainer(Files):
    """A container's files, read by the engine itself, since an ended container has no `exec`."""

    def __init__(self, drivers: DriverJobs, job: str, client: Client) -> None:
        super().__init__(drivers, job)
        self._client = client

    def _send(self, path: str, stream: int) -> None:
        # Only the exec helper can leave files out, and it needs a live container.
        if self.unwanted:
            with EngineError.ignoring(404, 409):
                super()._send(path, stream)
                return
        chunks = None
        with EngineError.ignoring(404), self._client.asking(f"give {path}"):
            chunks = self._client.api.get_archive(self.job, path)[0]
        if chunks is None:
            raise NotThere(path)
        with contextlib.closing(chunks):
            for chunk in chunks:
                write_all(stream, chunk)


class _OnVolume(Files):
    """The files under a run folder that this machine has at another path."""

    def __init__(self, drivers: DriverJobs, job: str, place: Place) -> None:
        super().__init__(drivers, job)
        self._place = place

    def _here(self, path: str) -> str:
        return self._place.here + path.removeprefix(self._place.folder)

    def _send(self, path: str, stream: int) -> None:
        if not os.path.exists(self._here(path)):
            raise NotThere(path)
        with open(stream, "wb", closefd=False) as file:
            exec_helper.pack(self._here(path), file)

    def delete(self, path: str) -> None:
        shutil.rmtree(self._here(path), ignore_errors=True)  # The job's user may own it.
