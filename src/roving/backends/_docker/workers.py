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

from roving._errors import UsageError
from roving.backends import EngineError, JobSpec, JobStatus, Settings, Streams, WorkerJobs
from roving.backends import _remote_commands as remote_commands
from roving.backends._docker import configs
from roving.backends._docker.client import Client, Connection
from roving.backends._docker.configs import container_of

_AT_ONCE = 4


class DockerWorkers(WorkerJobs):
    poll_seconds = 0.1, 0.1

    def __init__(self, settings: Settings, client: Client) -> None:
        super().__init__(settings)
        self._client = client
        self._owner = os.urandom(6).hex()
        self._statuses: dict[str, JobStatus] = {}
        self._connections: dict[str, Connection] = {}
        self._out_of_memory: set[str] = set()
        self._listening: threading.Thread | None = None

    def listen_address(self) -> str | None:
        """The bridge's address, if it is this machine's. On a Mac it is a virtual machine's."""
        options = self.settings.options
        if options.connect == "forward":
            return None
        with self._client.asking(f"find the network {options.network}"):
            ranges = self._client.api.inspect_network(options.network)["IPAM"]["Config"] or [{}]
        subnet = ranges[0].get("Subnet", "").partition("/")[0]
        gateway: str = ranges[0].get("Gateway") or subnet.rpartition(".")[0] + ".1"
        if self._client.api.base_url.startswith("http+docker://localhost"):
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
            self._client.create(name, configs.worker(self.settings, spec, index, self._owner))
            with self._client.asking(f"attach to the container {name}"):
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                self._connections[job] = Connection(self._client.api.attach_socket(name, streams))
            self._client.start(name)
            with contextlib.suppress(OSError):  # It has ended, and the engine will say how.
                self._connections[job].send(spec.program)
        except EngineError as refusal:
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
                for event in self._client.api.events(since=int(since), filters=wanted, decode=True):
                    since = event["time"]
                    self._on_event(event["Action"], event["Actor"]["Attributes"])
            time.sleep(1)

    def _on_event(self, action: str, facts: dict[str, Any]) -> None:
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

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        return {job: self._statuses[job] for job in ids if job in self._statuses}

    def logs(self, job_id: str) -> str:
        connection = self._connections.get(job_id)
        output = connection.output() if connection else ()
        return b"".join(data for _, data in output).decode(errors="replace")

    def cancel(self, ids: Collection[str]) -> None:
        for job in ids:
            self._statuses.pop(job, None)
            self._out_of_memory.discard(job)
            if connection := self._connections.pop(job, None):
                connection.close()
            self._client.remove(container_of(job))

    def cancel_all(self) -> None:
        self.cancel(list(self._statuses))

    def relay(self, job_id: str, port: int, stream: socket.socket) -> None:
        command = remote_commands.command("python3", "relay", port)
        with open(os.devnull, "wb") as nowhere:
            streams = Streams(stream.fileno(), stream.fileno(), nowhere.fileno())
            try:
                self._client.execute(container_of(job_id), command, streams)
            except EngineError as refusal:
                raise ConnectionError(str(refusal)) from None
