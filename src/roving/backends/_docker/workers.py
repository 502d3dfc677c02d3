"""Workers in containers, each of which removes itself when it ends; and the Docker proxy.

Docker's socket is root on its host, so no container is given it. A driver in a container sends its
requests to a proxy outside, which grants only containers with the run's own images, user and
mounts. The proxy lasts as long as the driver's container, and then removes them.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from roving._config.sources import restore
from roving._errors import RovingError, UsageError
from roving._runner import exec_helper
from roving._runner.bootstrap import INDEX_VARIABLE
from roving._runner.disk import write_all
from roving.backends import (
    EngineError,
    JobSpec,
    JobStatus,
    Resources,
    Settings,
    Streams,
    WorkerJobs,
    option_types,
)
from roving.backends import _remote_commands as remote_commands
from roving.backends._docker.client import (
    OWNER,
    ROLE,
    RUN,
    Attachment,
    Client,
    container_config,
    container_of,
)
from roving.backends._docker.gpus import Gpus
from roving.backends._gpus import DEADLOCKED, none_free

_AT_ONCE = 4
_SECONDS_BETWEEN_LOOKS = 1.0
_PROCESS = os.urandom(6).hex()
PROXY_VARIABLE = "ROVING_PROXY_SOCKET"
_SECONDS_TO_APPEAR = 60


class DockerWorkers(WorkerJobs):
    """Workers' jobs as containers, for a process that can reach the engine.

    A job that needs GPUs has no container until they are free.
    """

    poll_seconds = 0.1, 0.1

    def __init__(self, settings: Settings, client: Client, driver: str = "") -> None:
        """`driver` names the driver's container, if it has one."""
        super().__init__(settings)
        self._client, self._driver = client, driver
        self._owner = f"{_PROCESS}-{os.urandom(4).hex()}"
        self._gpus = Gpus(client, settings.image)
        self._waiting: dict[str, tuple[JobSpec, int]] = {}
        self._next_look, self._is_marked = 0.0, False
        self._statuses: dict[str, JobStatus] = {}
        self._connections: dict[str, Attachment] = {}
        self._out_of_memory: set[str] = set()
        self._listening: threading.Thread | None = None

    def listen_address(self) -> str | None:
        """Return the bridge's address if it is this machine's. On a Mac it is a VM's."""
        options = self.settings.options
        if options.connect == "forward":
            return None
        with self._client.asking(f"find the network {options.network}"):
            ranges = self._client.api.inspect_network(options.network)["IPAM"]["Config"] or [{}]
        subnet = ranges[0].get("Subnet", "").partition("/")[0]
        gateway: str = ranges[0].get("Gateway") or subnet.rpartition(".")[0] + ".1"
        if self._client.is_by_socket:
            with contextlib.suppress(OSError), socket.create_server((gateway, 0)):
                return gateway
        if options.connect == "dial":
            raise UsageError(
                f"Containers on the network {options.network} cannot call this machine. "
                'Set connect = "forward".'
            )
        return None

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        if gpus := int(spec.resources.gpu or 0):
            self._gpus.refuse_too_many(gpus, self._driver)
        if not self._listening:
            self._listening = threading.Thread(
                target=self._listen, args=(time.time(),), name="roving-docker", daemon=True
            )
            self._listening.start()
        jobs = {f"{spec.name}-{index}": (spec, index) for index in range(count)}
        self._statuses |= dict.fromkeys(jobs, JobStatus("pending"))
        if gpus:
            self._waiting |= jobs
            self._next_look = 0.0
        else:
            with ThreadPoolExecutor(_AT_ONCE) as threads:
                list(threads.map(functools.partial(self._start, spec), range(count)))
        return list(jobs)

    def _start_those_waiting(self) -> None:
        if not self._waiting or time.monotonic() < self._next_look:
            return
        too_many = math.inf
        for job, (spec, index) in list(self._waiting.items()):
            gpus = int(spec.resources.gpu or 0)
            if gpus < too_many and self._start(spec, index):
                del self._waiting[job]
            elif spec.role and self._is_hopeless(gpus):
                del self._waiting[job]
                reason = f"the replicas need more GPUs than Docker's {len(self._gpus.all)}"
                self._statuses[job] = JobStatus("ended", f"can never start: {reason}", True)
            else:
                too_many = min(too_many, gpus)
                self._statuses[job] = JobStatus("pending", none_free(gpus, ["Docker"]), queued=True)
        self._end_deadlock()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def _end_deadlock(self) -> None:
        """Tell other drivers whether this one's workers all wait, and end them if it must."""
        wanted = [
            int(spec.resources.gpu or 0) for spec, _ in self._waiting.values() if not spec.role
        ]
        if not self._driver or not (wanted or self._is_marked):
            return
        has_some = any(claim.owner == self._owner for claim in self._gpus.claims())
        self._is_marked = bool(wanted) and not has_some
        if self._gpus.must_give_way(self._driver, min(wanted) if self._is_marked else 0):
            self._statuses |= dict.fromkeys(self._waiting, DEADLOCKED)
            self._waiting.clear()
            self._end_deadlock()

    def _is_hopeless(self, gpus: int) -> bool:
        """Whether a replica's own group, which starts only as a whole, holds the GPUs it needs."""
        ours = [c for c in self._gpus.claims() if c.owner.startswith(_PROCESS)]
        return len(self._gpus.all) - sum(len(claim.gpus) for claim in ours) < gpus

    def _start(self, spec: JobSpec, index: int) -> bool:
        """Start a job, or note that it was refused. Return False if it must wait for GPUs."""
        job = f"{spec.name}-{index}"
        name = container_of(job)
        try:
            if not self._gpus.create(name, _worker_config(self.settings, spec, index, self._owner)):
                return False
            self._statuses[job] = JobStatus("pending")
            with self._client.asking(f"attach to the container {name}"):
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                self._connections[job] = Attachment(self._client.api.attach_socket(name, streams))
            self._client.start(name)
            with contextlib.suppress(OSError):  # It has ended, and the engine will say how.
                self._connections[job].send(spec.program)
        except EngineError as refusal:
            self._statuses[job] = JobStatus("ended", f"was refused. {refusal}", permanent=True)
            if connection := self._connections.pop(job, None):
                connection.close()
        return True

    def _listen(self, since: float) -> None:
        """Follow the engine's events. One stream covers every container."""
        wanted = {"label": f"{OWNER}={self._owner}", "event": ["start", "oom", "die"]}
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
            code = int(facts["exitCode"])  # A job outlives a worker that is killed alone.
            out_of_memory = code != 0 and job in self._out_of_memory
            self._statuses[job] = JobStatus.exited(code, out_of_memory=out_of_memory)

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        self._start_those_waiting()
        return {job: self._statuses[job] for job in ids if job in self._statuses}

    def logs(self, job_id: str) -> str:
        connection = self._connections.get(job_id)
        output = connection.output() if connection else ()
        return b"".join(data for _, data in output).decode(errors="replace")

    def cancel(self, ids: Collection[str]) -> None:
        for job in ids:
            if self._statuses.pop(job, None) is None or self._waiting.pop(job, None) is not None:
                continue
            self._out_of_memory.discard(job)
            if connection := self._connections.pop(job, None):
                connection.close()
            self._client.remove(container_of(job))
        if not self._waiting:
            self._end_deadlock()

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


def has_proxy() -> bool:
    """Whether this process is in a driver's container, and so has a proxy."""
    return PROXY_VARIABLE in os.environ


class ProxiedWorkers(WorkerJobs):
    """The workers of a driver that is in a container. Each call is a request to its proxy."""

    poll_seconds = 0.2, 0.2

    def listen_address(self) -> str:
        return socket.gethostbyname(socket.gethostname())

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        request = spec.role, spec.name, spec.program.decode(), spec.resources, spec.run, count
        return list(_ask("submit", *request))

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        return {job: JobStatus(*status) for job, status in _ask("status", list(ids)).items()}

    def logs(self, job_id: str) -> str:
        return str(_ask("logs", job_id))

    def cancel(self, ids: Collection[str]) -> None:
        _ask("cancel", list(ids))


def _ask(*request: object) -> Any:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while True:
        try:
            reply = json.loads(
                exec_helper.call(os.environ[PROXY_VARIABLE], json.dumps(request), None)
            )
            break
        except (ConnectionError, ValueError):
            if time.monotonic() > deadline:
                raise RovingError(
                    "The process that starts this run's containers, on the machine that "
                    "submitted it, is gone. Submit the run again."
                ) from None
            time.sleep(0.05)
    if "error" in reply:
        raise RovingError(reply["error"])
    return reply["value"]


def proxy_socket(container: str) -> str:
    return f"roving-proxy-{container[-8:]}"


def for_proxy(by_role: Mapping[str, Settings]) -> str:
    """Return the settings as `main` takes them. A pool's workers are of the role with no name."""
    return json.dumps(
        {r: each._replace(env=(), secret=()).changed() for r, each in by_role.items()}
    )


def main(container: str, by_role: str) -> None:
    """Be the proxy: serve a container's requests until it ends."""
    settings = {role: restore(each, option_types) for role, each in json.loads(by_role).items()}
    clients = {role: Client(each.options.docker_host) for role, each in settings.items()}
    workers = {role: DockerWorkers(settings[role], clients[role], container) for role in settings}
    client = next(iter(clients.values()))
    answers, answer = os.pipe()

    def relay_requests(fd: int) -> None:
        command = remote_commands.command("python3", "relay_requests", proxy_socket(container))
        client.execute(container, command, Streams(answers, fd, sys.stderr.fileno()))

    try:
        with remote_commands.piped(relay_requests) as requests:
            for line in requests:
                write_all(answer, json.dumps(_serve(workers, line)).encode() + b"\n")
    finally:
        for each in workers.values():
            with contextlib.suppress(RovingError):
                each.cancel_all()


def _serve(workers: Mapping[str, DockerWorkers], line: bytes) -> dict[str, object]:
    everyone = workers.values()
    try:
        match json.loads(line):
            case ["submit", str(role), str(name), str(program), resources, str(run), int(count)]:
                spec = JobSpec(name, program.encode(), Resources(*resources), role=role, run=run)
                return {"value": workers[role].submit(spec, count)}
            case ["status", ids]:
                return {"value": dict(pair for b in everyone for pair in b.status(ids).items())}
            case ["logs", job]:
                return {"value": "".join(each.logs(job) for each in everyone)}
            case ["cancel", ids]:
                for each in everyone:
                    each.cancel(ids)  # Each ends only its own.
                return {"value": None}
        return {"error": "The Docker proxy does not know that request."}
    except Exception as error:
        return {"error": str(error)}


def _worker_config(settings: Settings, spec: JobSpec, index: int, owner: str) -> dict[str, Any]:
    """Describe a workers' container. Its program comes on its input, which ends with the driver."""
    config = container_config(settings, spec.resources, {INDEX_VARIABLE: str(index)})
    read = f"import sys; exec(sys.stdin.buffer.read({len(spec.program)}))"
    config["HostConfig"] |= {"AutoRemove": True, "Init": True, "LogConfig": {"Type": "none"}}
    return config | {
        "Entrypoint": ["python3", "-IS", "-c", read],
        "Labels": {ROLE: "workers", OWNER: owner, **({RUN: spec.run} if spec.run else {})},
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "Healthcheck": {"Test": ["NONE"]},
    }
