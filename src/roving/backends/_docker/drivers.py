"""Drivers in containers. One that has ended keeps its files until it is removed."""

import io
import json
import tarfile
import time
from collections.abc import Iterator
from typing import Any

from roving._bundle import credentials
from roving._config.resources import Resources
from roving._errors import UsageError
from roving._runner.job_runner import SECONDS_TO_STOP
from roving._runner.sysinfo import visible_gpus
from roving.backends import _containers as containers
from roving.backends._base import DriverSpec, JobStatus, Launcher, Refusal, Streams, WorkersJob
from roving.backends._docker import configs, proxy
from roving.backends._docker.storage import InContainer
from roving.backends._docker.workers import DockerBackend

_SECONDS_TO_START = 60


class DockerLauncher(Launcher):
    name_rule = "use ASCII letters, digits, '.', '_' and '-'"

    def __init__(self, backend: DockerBackend) -> None:
        self._backend = backend
        self.storage = InContainer(backend, self)

    @property
    def _api(self) -> Any:
        return self._backend.engine.api

    def valid_name(self, name: str) -> str:
        return name.encode("ascii", "ignore").decode().lstrip("-.") or "run"

    def places(self, needs: Resources) -> int:
        with self._backend.engine.asking("describe itself"):
            facts = self._api.info()
        gpus = len(visible_gpus()) or None  # Docker does not say, so this machine's must do.
        return max(1, needs.fits_in(Resources(facts["NCPU"], gpus, facts["MemTotal"] >> 20)))

    def up(self) -> None:
        if image := self._backend.settings.image:
            self._backend.engine.ensure_image(image, afresh=True)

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
        variables = {proxy.VARIABLE: proxy.socket_of(_name(spec))} if spec.workers else {}
        return configs.driver(self._backend.settings, spec, variables)

    def launch(self, spec: DriverSpec) -> str:
        engine, name = self._backend.engine, _name(spec)
        engine.create(name, self._config(spec))
        try:
            with engine.asking("take the code"):
                self._api.put_archive(name, "/", self._archive(spec))
            engine.start(name)
        except BaseException:
            engine.remove(name)
            raise
        if spec.workers:
            proxy.start(name, spec.roles or {"": spec.workers})
        return name

    def _archive(self, spec: DriverSpec) -> bytes:
        files: dict[str, bytes | None] = {"": None, **containers.inbox(spec)}
        if spec.secrets:
            files["secrets"] = containers.as_exports(spec.secrets)
        owner = containers.user_and_group(self._backend.settings.options.user)
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(f"{containers.INBOX}/{name}".strip("/"))
                member.uid, member.gid = owner
                member.mode, member.size = 0o700, len(content or b"")
                member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
                archive.addfile(member, io.BytesIO(content or b""))
        return data.getvalue()

    def look(self, job: str) -> JobStatus | None:
        try:
            with self._backend.engine.asking(f"inspect {job}"):
                state = self._api.inspect_container(job)["State"]
        except Refusal as refusal:
            if refusal.status == 404:
                return None
            raise
        if state["Running"]:
            return JobStatus("running")
        if state["Status"] == "created":
            return JobStatus("ended", "was never started", permanent=True)
        return JobStatus.exited(state["ExitCode"], out_of_memory=state["OOMKilled"])

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        for count, frame in enumerate(self._backend.engine.logs(job, follow), 1):
            if count > cursor.get("frames", 0):
                cursor["frames"] = count
                yield frame

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        name = configs.container_of(worker.id) if worker else job
        return self._backend.engine.execute(name, containers.in_project(command), streams)

    def stop(self, job: str) -> None:
        with self._backend.engine.asking(f"stop {job}"):
            self._api.stop(job, timeout=SECONDS_TO_STOP)

    def remove(self, job: str) -> None:
        self._backend.engine.remove(job)

    def notes(self) -> dict[str, str]:
        return {c["Names"][0][1:]: c["Labels"][configs.NOTE] for c in self._list("driver")}

    def remove_leftovers(self) -> list[str]:
        """The others remove themselves."""
        before = time.time() - _SECONDS_TO_START
        never_ran = [c for c in self._list("workers") if c["State"] == "created"]
        names = [c["Names"][0][1:] for c in never_ran if c["Created"] < before]
        for name in names:
            self.remove(name)
        return names

    def _list(self, role: str) -> Any:
        with self._backend.engine.asking("list containers"):
            return self._api.containers(all=True, filters={"label": f"{configs.ROLE}={role}"})


def _name(spec: DriverSpec) -> str:
    return configs.container_of(spec.job_name)
