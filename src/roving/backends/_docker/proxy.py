"""How a driver in a container gets containers for its workers.

Docker's socket is root on its host, so no container is given it. A proxy outside does the
driver's asking, and grants only containers with the run's own images, user and mounts. It lasts as
long as the driver's container, and then removes them.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any

from roving._config.sources import restore
from roving._errors import RovingError
from roving._interpreter import python_command
from roving._runner import exec_helper
from roving.backends import (
    JobSpec,
    JobStatus,
    Resources,
    Settings,
    Streams,
    WorkerJobs,
    option_types,
)
from roving.backends import _remote_commands as remote_commands
from roving.backends._docker.client import Client
from roving.backends._docker.workers import DockerWorkers

VARIABLE = "ROVING_STEWARD"
_SECONDS_TO_APPEAR = 60


def is_in_use() -> bool:
    """Whether this process is in a driver's container, and so has a proxy."""
    return VARIABLE in os.environ


class ProxiedWorkers(WorkerJobs):
    """The workers of a driver that is in a container. Each call is a request to its proxy."""

    poll_seconds = 0.2, 0.2

    def listen_address(self) -> str:
        return socket.gethostbyname(socket.gethostname())

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        request = spec.role, spec.name, spec.program.decode(), spec.resources, count
        return list(_ask("submit", *request))

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        return {job: JobStatus(*status) for job, status in _ask("watch", list(ids)).items()}

    def logs(self, job_id: str) -> str:
        return str(_ask("logs", job_id))

    def cancel(self, ids: Collection[str]) -> None:
        _ask("stop", list(ids))


def _ask(*request: object) -> Any:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while True:
        try:
            reply = json.loads(exec_helper.call(os.environ[VARIABLE], json.dumps(request), None))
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


def socket_of(container: str) -> str:
    return f"roving-steward-{container[-8:]}"


def start(container: str, by_role: Mapping[str, Settings]) -> None:
    """A pool's workers are of the role with no name."""
    wanted = {role: each._replace(env=(), secret=()).changed() for role, each in by_role.items()}
    process = subprocess.Popen(
        [*python_command(sys.executable, [], __name__), container, json.dumps(wanted)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    threading.Thread(target=process.wait, name="roving-reaper", daemon=True).start()


def main(container: str, by_role: str) -> None:
    settings = {role: restore(each, option_types) for role, each in json.loads(by_role).items()}
    clients = {role: Client(each.options.docker_host) for role, each in settings.items()}
    workers = {role: DockerWorkers(settings[role], clients[role]) for role in settings}
    client = next(iter(clients.values()))
    answers, answer = os.pipe()

    def switchboard(fd: int) -> None:
        command = remote_commands.command("python3", "relay_requests", socket_of(container))
        client.execute(container, command, Streams(answers, fd, sys.stderr.fileno()))

    try:
        with remote_commands.piped(switchboard) as requests:
            for line in requests:
                remote_commands.write_all(
                    answer, json.dumps(_serve(workers, line)).encode() + b"\n"
                )
    finally:
        for each in workers.values():
            with contextlib.suppress(RovingError):
                each.cancel_all()


def _serve(workers: Mapping[str, DockerWorkers], line: bytes) -> dict[str, object]:
    everyone = workers.values()
    try:
        match json.loads(line):
            case ["submit", str(role), str(name), str(program), resources, int(count)]:
                spec = JobSpec(name, program.encode(), Resources(*resources))
                return {"value": workers[role].submit(spec, count)}
            case ["watch", ids]:
                return {"value": dict(pair for b in everyone for pair in b.status(ids).items())}
            case ["logs", job]:
                return {"value": "".join(each.logs(job) for each in everyone)}
            case ["stop", ids]:
                for each in everyone:
                    each.cancel(each.status(ids))  # Only its own.
                return {"value": None}
        return {"error": "The Docker proxy does not know that request."}
    except Exception as error:
        return {"error": str(error)}
