"""Drivers in containers, and their files. A container that has ended keeps them until removed."""

import contextlib
import io
import json
import os
import shutil
import tarfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from roving._bundle import credentials
from roving._errors import UsageError
from roving._runner import exec_helper
from roving._runner.disk import write_all
from roving._runner.job_runner import SECONDS_TO_STOP
from roving._runner.sysinfo import share, visible_gpus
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
from roving.backends._docker.client import ANNOTATION, ROLE, Client, container_config, container_of
from roving.backends._docker.workers import PROXY_VARIABLE, proxy_socket, start_proxy

_SECONDS_TO_START = 60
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

    def valid_name(self, name: str) -> str:
        return name.encode("ascii", "ignore").decode().lstrip("-.") or "run"

    def capacity(self, needs: Resources) -> int:
        with self._client.asking("describe itself"):
            facts = self._client.api.info()
        gpus = len(visible_gpus()) or None  # Docker does not say, so this machine's must do.
        return max(1, needs.fits_in(Resources(facts["NCPU"], gpus, facts["MemTotal"] >> 20)))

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
        return _driver_config(self.settings, spec, variables)

    def submit(self, spec: DriverSpec) -> str:
        name = _name(spec)
        self._client.create(name, self._config(spec))
        try:
            with self._client.asking("take the code"):
                self._client.api.put_archive(name, "/", self._archive(spec))
            self._client.start(name)
        except BaseException:
            self._client.remove(name)
            raise
        if spec.workers:
            start_proxy(name, spec.roles or {"": spec.workers})
        return name

    def _archive(self, spec: DriverSpec) -> bytes:
        files: dict[str, bytes | None] = {"": None, **containers.inbox(spec)}
        if spec.secrets:
            files["secrets"] = containers.as_exports(spec.secrets)
        owner = containers.user_and_group(self.settings.options.user)
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(f"{containers.INBOX}/{name}".strip("/"))
                member.uid, member.gid = owner
                member.mode, member.size = 0o700, len(content or b"")
                member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
                archive.addfile(member, io.BytesIO(content or b""))
        return data.getvalue()

    def status(self, job: str) -> JobStatus | None:
        try:
            with self._client.asking(f"inspect {job}"):
                state = self._client.api.inspect_container(job)["State"]
        except EngineError as refusal:
            if refusal.status == 404:
                return None
            raise
        if state["Running"]:
            return JobStatus("running")
        if state["Status"] == "created":
            return JobStatus("ended", "was never started", permanent=True)
        return JobStatus.exited(state["ExitCode"], out_of_memory=state["OOMKilled"])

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
        with self._client.asking(f"stop {job}"):
            self._client.api.stop(job, timeout=SECONDS_TO_STOP)

    def remove(self, job: str) -> None:
        self._client.remove(job)

    def annotations(self) -> dict[str, str]:
        return {c["Names"][0][1:]: c["Labels"][ANNOTATION] for c in self._list("driver")}

    def remove_leftovers(self) -> list[str]:
        """Remove workers' containers that never started. The rest have AutoRemove."""
        before = time.time() - _SECONDS_TO_START
        never_ran = [c for c in self._list("workers") if c["State"] == "created"]
        names = [c["Names"][0][1:] for c in never_ran if c["Created"] < before]
        for name in names:
            self.remove(name)
        return names

    def _list(self, role: str) -> Any:
        with self._client.asking("list containers"):
            return self._client.api.containers(all=True, filters={"label": f"{ROLE}={role}"})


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
        try:
            with self._client.asking(f"give {path}"):
                chunks = self._client.api.get_archive(self.job, path)[0]
        except EngineError as refusal:
            if refusal.status == 404:
                raise NotThere(path) from None
            raise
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


def _driver_config(
    settings: Settings, spec: DriverSpec, variables: dict[str, str]
) -> dict[str, Any]:
    """Describe a driver's container."""
    config = container_config(settings, spec.resources, spec.variables | variables)
    config["HostConfig"]["AutoRemove"] = containers.may_vanish(settings, spec)
    config["HostConfig"]["LogConfig"] = _WHOLE_LOG
    if spec.slot is not None and (count := spec.resources.gpu) and (gpus := visible_gpus()):
        # Asked only for a count, Docker gives every container the same ones.
        chosen = {"DeviceIDs": share(gpus, int(count), spec.slot), "Capabilities": [["gpu"]]}
        config["HostConfig"]["DeviceRequests"] = [chosen]
    if spec.command:
        config |= {"Entrypoint": containers.entry(spec), "StopSignal": "SIGTERM"}
    return config | {"Labels": {ROLE: "driver", ANNOTATION: spec.annotation}}
