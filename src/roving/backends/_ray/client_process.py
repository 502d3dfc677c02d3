"""The process that is connected to Ray, for one that should not be.

Ray starts threads, takes signals, and ends its process on some errors. And when this one's input
ends, by its parent's SIGKILL too, it leaves, and Ray removes the actors that it owns.
"""

import contextlib
import io
import json
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import ray

from roving._runner.bootstrap import INDEX_VARIABLE
from roving._runner.disk import write_all
from roving.backends import JobStatus
from roving.backends._ray import actors, entry

NAMESPACE = "roving"
_SECONDS_TO_START = 10.0
_SECONDS_TO_END = 4.0


class _Job:
    def __init__(
        self, options: dict[str, Any], needs: dict[str, float], program: str, index: int
    ) -> None:
        self.needs = needs
        self.actor = ray.remote(actors.RovingJob).options(**options, max_concurrency=3).remote()
        self.awaited = self.actor.start.remote(program.encode(), {INDEX_VARIABLE: str(index)})
        self.status, self.log, self.began = JobStatus("pending"), "", time.monotonic()

    def advance(self) -> None:
        host, is_new = self.status.host, self.status.state == "pending"
        try:
            answer = ray.get(self.awaited)
        except ray.exceptions.RayError as error:
            is_permanent = is_new and "node" not in str(error).lower()
            self.status = JobStatus("ended", "was lost by Ray", is_permanent, host=host)
            self.log = str(error)
            return
        if is_new:
            self.status, self.awaited = JobStatus("running", host=answer), self.actor.wait.remote()
        else:
            code, self.log = answer
            self.status = JobStatus.exited(code, host)


class Requests:
    """The requests that this process answers, each by the method of its name."""

    def __init__(self, descriptors: socket.socket) -> None:
        self._descriptors = descriptors
        self._jobs: dict[str, _Job] = {}

    def nodes(self) -> list[dict[str, Any]]:
        return [node for node in ray.nodes() if node["Alive"]]

    def sizes(self) -> dict[str, dict[str, float]]:
        return {node["NodeManagerHostname"]: node["Resources"] for node in self.nodes()}

    def submit(
        self,
        name: str,
        run: str,
        program: str,
        needs: dict[str, float],
        count: int,
        avoid: list[str],
    ) -> list[str]:
        custom = dict(needs)
        options: dict[str, Any] = {"scheduling_strategy": "SPREAD", "num_cpus": custom.pop("CPU")}
        options |= {"num_gpus": custom.pop("GPU", None), "memory": custom.pop("memory", None)}
        options["resources"] = custom
        if ids := [n["NodeID"] for n in self.nodes() if n["NodeManagerHostname"] in avoid]:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(ids)})"}
        names = [f"{name}-{index}" for index in range(count)]
        for index, job in enumerate(names):
            title = "-".join(filter(None, ["roving", run, job]))
            self._jobs[job] = _Job({**options, "name": title}, needs, program, index)
        return names

    def status(self, ids: list[str]) -> dict[str, JobStatus]:
        live = {job.awaited: job for job in self._jobs.values() if job.status.state != "ended"}
        for ready in ray.wait(list(live), num_returns=len(live), timeout=0)[0] if live else ():
            live[ready].advance()
        statuses = {name: self._jobs[name].status for name in ids}
        long_ago = time.monotonic() - _SECONDS_TO_START
        late = [n for n in ids if statuses[n].state == "pending" and self._jobs[n].began < long_ago]
        free = ray.available_resources() if late else {}
        for name in late:
            needs = self._jobs[name].needs
            lacking = [key for key, amount in needs.items() if free.get(key, 0) < amount]
            reason = f"Ray has too little {' and '.join(lacking)} free" if lacking else ""
            statuses[name] = JobStatus("pending", reason)
        return statuses

    def logs(self, job: str) -> str:
        return self._jobs[job].log

    def cancel(self, ids: list[str] | None = None) -> None:
        names = list(self._jobs) if ids is None else self._jobs.keys() & ids
        jobs = [self._jobs.pop(name) for name in names]
        if asked := [job.actor.stop.remote() for job in jobs if job.status.state == "running"]:
            ray.wait(asked, num_returns=len(asked), timeout=_SECONDS_TO_END)
        for job in jobs:
            ray.kill(job.actor)

    def execute(self, host: str, source: str) -> int:
        """Run a program on a node, with three descriptors that come with the request."""
        with contextlib.ExitStack() as lent:
            stdin, stdout, stderr = socket.recv_fds(self._descriptors, 1, 3)[1]
            lent.callback(os.close, stdout)
            lent.callback(os.close, stderr)
            # A thread may be reading it for longer, so it is closed with its last reference.
            return self._execute(host, source, io.FileIO(stdin), {1: stdout, 2: stderr})

    def _execute(self, host: str, source: str, stdin: io.FileIO, outputs: dict[int, int]) -> int:
        keys = "NodeID", "NodeManagerHostname", "NodeManagerAddress", "NodeName"
        found = [n for n in self.nodes() if host in ("", *map(n.get, keys), *n["Resources"])]
        if not found:
            raise LookupError(f"Ray has no live node {host}.")
        options = {"label_selector": {"ray.io/node-id": found[0]["NodeID"]}, "max_concurrency": 3}
        actor = ray.remote(actors.RovingCommand).options(**options, num_cpus=0).remote(source)

        def feed() -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                while data := stdin.read(1 << 20):
                    ray.get(actor.write.remote(data))
                actor.write.remote(b"")

        def end_with_caller() -> None:
            requests = select.poll()
            requests.register(0, 0)
            requests.poll()
            with contextlib.suppress(Exception):  # It has ended, and Ray may be shutting down.
                actor.stop.remote()

        for helper in (feed, end_with_caller):
            threading.Thread(target=helper, daemon=True).start()
        while not isinstance(answer := ray.get(actor.read.remote()), int):
            write_all(outputs[answer[0]], answer[1])
        return answer

    def deposit(self, name: str, secrets: dict[str, str]) -> None:
        options = {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "num_cpus": 0}
        ray.get(ray.remote(actors.RovingSecrets).options(**options).remote(secrets).take.remote())

    def discard(self, name: str, namespace: str = NAMESPACE) -> None:
        with contextlib.suppress(ValueError):
            ray.kill(ray.get_actor(name, namespace))

    def cancel_pending(self, jobs: list[str]) -> None:
        """Kill pending jobs. Ray's own stop waits for a supervisor, which they do not have yet."""
        from ray.dashboard.modules.job import common

        for job in jobs:
            supervisor = common.JOB_ACTOR_NAME_TEMPLATE.format(job_id=job)
            self.discard(supervisor, common.SUPERVISOR_ACTOR_RAY_NAMESPACE)
            self.discard(f"secrets-{job}")


def main(address: str, runtime_env: str, descriptors: str) -> None:
    answers = open(os.dup(1), "w", buffering=1)  # noqa: SIM115
    os.dup2(2, 1)

    def answer(do: Callable[..., object], *arguments: object) -> None:
        try:
            reply = {"value": do(*arguments)}
        except Exception as error:
            reply = {"error": str(error) or repr(error)}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(reply), file=answers)

    def connect() -> None:
        entry.leave_out_the_project()
        ray.cloudpickle.register_pickle_by_value(actors)
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        ray.init(address, runtime_env=json.loads(runtime_env) or None, **quiet)

    handler = Requests(socket.socket(fileno=int(descriptors)))
    answer(connect)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A driver that is stopping still needs it.
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        answer(getattr(handler, verb), *arguments)
    if ray.is_initialized():
        handler.cancel()
        ray.shutdown()
    os._exit(0)
