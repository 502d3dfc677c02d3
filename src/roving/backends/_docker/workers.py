"""Workers in containers, each of which removes itself when it ends."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from roving._config import Settings
from roving._errors import UsageError
from roving.backends import _remote_commands as remote_commands
from roving.backends._base import (
    Backend,
    JobSpec,
    JobStatus,
    Launcher,
    Refusal,
    Streams,
    local_path,
)
from roving.backends._docker import configs
from roving.backends._docker.client import Connection, Engine
from roving.backends._docker.configs import container_of
from roving.backends._options import DockerOptions

_AT_ONCE = 4


class DockerBackend(Backend):
    Options = DockerOptions
    isolated = True
    seconds_between_looks = 0.1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._owner = os.urandom(6).hex()
        self._statuses: dict[str, JobStatus] = {}
        self._connections: dict[str, Connection] = {}
        self._out_of_memory: set[str] = set()
        self._listening: threading.Thread | None = None

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(self.settings.options.docker_host)

    def prepare(self, extras: Collection[str]) -> None:
        from roving._bundle import images

        volumes = [v._replace(source=local_path(v)) for v in self.settings.volumes]
        for volume in volumes:
            if volume.read_only and not os.path.exists(volume.source):
                raise UsageError(f"Cannot mount {volume.source}: there is no such folder.")
        options = self.settings.options
        if not self.settings.dry_run:  # A missing engine is plainer news than a failed build.
            options = options._replace(docker_host=self.engine.host)
        image = self.settings.image or images.provide(
            self.settings,
            extras,
            volumes=self.host_folders(),
            host=options.docker_host,
            bare=not self.builds_for_project,
        )
        mounts = tuple(map(str, volumes))
        self.settings = self.settings._replace(image=image, volume=mounts, options=options)
        if self.settings.dry_run:
            return
        self.engine.ensure_image(image)
        for folder in self.host_folders():
            try:
                os.makedirs(folder, exist_ok=True)  # Docker would make it as root.
            except FileExistsError:
                pass  # A file can be mounted too.
            except OSError as error:
                raise UsageError(f"Cannot make the folder {folder}: {error.strerror}.") from None

    def host_folders(self) -> list[str]:
        return list(map(local_path, self.settings.volumes))

    def launcher(self) -> Launcher:
        from roving.backends._docker.drivers import DockerLauncher

        return DockerLauncher(self)

    def listen_address(self) -> str | None:
        """The bridge's address, if it is this machine's. On a Mac it is a virtual machine's."""
        options = self.settings.options
        if options.connect == "forward":
            return None
        with self.engine.asking(f"find the network {options.network}"):
            ranges = self.engine.api.inspect_network(options.network)["IPAM"]["Config"] or [{}]
        subnet = ranges[0].get("Subnet", "").partition("/")[0]
        gateway: str = ranges[0].get("Gateway") or subnet.rpartition(".")[0] + ".1"
        if self.engine.api.base_url.startswith("http+docker://localhost"):
            with contextlib.suppress(OSError), socket.create_server((gateway, 0)):
                return gateway
        if options.connect == "dial":
            raise UsageError(
                f"Containers on the network {options.network} cannot call this machine. "
                'Set connect = "forward".'
            )
        return None

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        if not self._listening:
            self._listening = threading.Thread(
                target=self._listen, args=(time.time(),), name="roving-docker", daemon=True
            )
            self._listening.start()
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(functools.partial(self._start, spec), range(count)))

    def _start(self, spec: JobSpec, index: int) -> str:
        job = f"{spec.name}-{index}"
        name = container_of(job)
        self._statuses[job] = JobStatus("pending")
        try:
            self.engine.create(name, configs.worker(self.settings, spec, index, self._owner))
            with self.engine.asking(f"attach to the container {name}"):
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                self._connections[job] = Connection(self.engine.api.attach_socket(name, streams))
            self.engine.start(name)
            with contextlib.suppress(OSError):  # It has ended, and the engine will say how.
                self._connections[job].send(spec.program)
        except Refusal as refusal:
            self._statuses[job] = JobStatus("ended", f"was refused. {refusal}", permanent=True)
            if connection := self._connections.pop(job, None):
                connection.close()
        return job

    def _listen(self, since: float) -> None:
        """One stream of events covers every container."""
        wanted = {"label": f"{configs.OWNER}={self._owner}", "event": ["start", "oom", "die"]}
        since -= 3600  # The engine's clock may not be ours, and the label is new.
        while True:
            with contextlib.suppress(Exception):  # The engine is restarting.
                for event in self.engine.api.events(since=int(since), filters=wanted, decode=True):
                    since = event["time"]
                    self._note(event["Action"], event["Actor"]["Attributes"])
            time.sleep(1)

    def _note(self, action: str, facts: dict[str, Any]) -> None:
        job = facts["name"].removeprefix(container_of(""))
        if self._statuses.get(job, JobStatus("ended")).state == "ended":
            return
        if action == "start":
            self._statuses[job] = JobStatus("running")
        elif action == "oom":
            self._out_of_memory.add(job)
        else:
            code, out_of_memory = int(facts["exitCode"]), job in self._out_of_memory
            self._statuses[job] = JobStatus.exited(code, out_of_memory=out_of_memory)

    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        return {job: self._statuses[job] for job in ids if job in self._statuses}

    def logs(self, job_id: str) -> str:
        connection = self._connections.get(job_id)
        output = connection.output() if connection else ()
        return b"".join(data for _, data in output).decode(errors="replace")

    def stop(self, ids: Collection[str]) -> None:
        for job in ids:
            self._statuses.pop(job, None)
            self._out_of_memory.discard(job)
            if connection := self._connections.pop(job, None):
                connection.close()
            self.engine.remove(container_of(job))

    def stop_all(self) -> None:
        self.stop(list(self._statuses))

    def relay(self, job_id: str, port: int, stream: socket.socket) -> None:
        command = remote_commands.command("python3", "relay", port)
        with open(os.devnull, "wb") as nowhere:
            streams = Streams(stream.fileno(), stream.fileno(), nowhere.fileno())
            try:
                self.engine.execute(container_of(job_id), command, streams)
            except Refusal as refusal:
                raise ConnectionError(str(refusal)) from None
