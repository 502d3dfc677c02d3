"""How a driver in a container gets containers for its workers.

Docker's socket is root on its host, so no container is given it. A *steward* outside does the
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

from roving._config import Settings
from roving._config.resources import Resources
from roving._config.sources import restore
from roving._errors import RovingError, UsageError
from roving._interpreter import python_command
from roving._runner import exec_helper
from roving.backends import _remote_commands as remote_commands
from roving.backends import option_types
from roving.backends._base import Backend, JobSpec, JobStatus, Launcher, Streams
from roving.backends._docker.workers import DockerBackend

VARIABLE = "ROVING_STEWARD"
_SECONDS_TO_APPEAR = 60


class StewardedBackend(Backend):
    isolated = True
    seconds_between_looks = 0.2

    def listen_address(self) -> str:
        return socket.gethostbyname(socket.gethostname())

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        request = spec.role, spec.name, spec.program.decode(), spec.resources, count
        return list(_ask("submit", *request))

    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        return {job: JobStatus(*status) for job, status in _ask("watch", list(ids)).items()}

    def logs(self, job_id: str) -> str:
        return str(_ask("logs", job_id))

    def stop(self, ids: Collection[str]) -> None:
        _ask("stop", list(ids))

    def launcher(self) -> Launcher:
        raise UsageError("A run in a container cannot submit others to Docker.")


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
    backends = {
        role: DockerBackend(restore(settings, option_types))
        for role, settings in json.loads(by_role).items()
    }
    engine = next(iter(backends.values())).engine
    answers, answer = os.pipe()

    def switchboard(fd: int) -> None:
        command = remote_commands.command("python3", "relay_requests", socket_of(container))
        engine.execute(container, command, Streams(answers, fd, sys.stderr.fileno()))

    try:
        with remote_commands.piped(switchboard) as requests:
            for line in requests:
                remote_commands.write_all(
                    answer, json.dumps(_serve(backends, line)).encode() + b"\n"
                )
    finally:
        for backend in backends.values():
            with contextlib.suppress(RovingError):
                backend.stop_all()


def _serve(backends: Mapping[str, DockerBackend], line: bytes) -> dict[str, object]:
    everyone = backends.values()
    try:
        match json.loads(line):
            case ["submit", str(role), str(name), str(program), resources, int(count)]:
                spec = JobSpec(name, program.encode(), Resources(*resources))
                return {"value": backends[role].submit(spec, count)}
            case ["watch", ids]:
                return {"value": dict(pair for b in everyone for pair in b.watch(ids).items())}
            case ["logs", job]:
                return {"value": "".join(backend.logs(job) for backend in everyone)}
            case ["stop", ids]:
                for backend in everyone:
                    backend.stop(backend.watch(ids))  # Only its own.
                return {"value": None}
        return {"error": "The steward does not know that request."}
    except Exception as error:
        return {"error": str(error)}
