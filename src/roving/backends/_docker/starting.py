"""Starting a driver's container: at once, or when the engine has GPUs free for it.

A container's GPUs are fixed when it is created, so a driver that must wait has none yet. A process
on the submitting machine keeps what it will be made from. Meanwhile a placeholder, which is a
container that is never started, shows the run on the engine. To remove that is to call it off.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple

import psutil

from roving.backends import EngineError, JobStatus
from roving.backends._docker import workers
from roving.backends._docker.client import Client
from roving.backends._docker.gpus import Gpus, count_in
from roving.backends._gpus import none_free
from roving.backends._processes import start_apart

QUEUED = ".queued"
"""Ends the name of a placeholder."""
_WAITER, _REASON, _REFUSAL = "roving.waiter", "roving.reason", "roving.refusal"
_SECONDS_BETWEEN_LOOKS = 1.0


class Driver(NamedTuple):
    """All that a driver's container is made from."""

    name: str
    config: dict[str, Any]
    proxy: str
    """The settings for its proxy, if it needs one."""
    archive: bytes
    """Its files. They hold its secrets."""


def start(client: Client, gpus: Gpus, driver: Driver) -> bool:
    """Start a driver and its proxy, or return False if too few GPUs are free."""

    def send_files() -> None:
        with client.asking("take the code"):
            client.api.put_archive(driver.name, "/", driver.archive)

    try:
        if not gpus.create(driver.name, driver.config, send_files):
            return False
        client.start(driver.name)
    except BaseException:
        client.remove(driver.name)
        raise
    if driver.proxy:
        start_apart(workers.__name__, driver.name, driver.proxy, cwd="/")
    return True


def enqueue(client: Client, gpus: Gpus, driver: Driver) -> None:
    """Leave a driver with a process that will start it when it can."""
    heading = json.dumps([client.host, gpus.all, driver.name, driver.config, driver.proxy])
    process = start_apart(__name__, stdin=subprocess.PIPE, cwd="/")
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:
        reason = none_free(count_in(driver.config), ["Docker"])
        labels = {_WAITER: _name_of(process.pid), _REASON: reason}
        client.create(driver.name + QUEUED, _placeholder(driver, labels))
        process.stdin.write(heading.encode() + b"\n" + driver.archive)


def _placeholder(driver: Driver, labels: dict[str, str]) -> dict[str, Any]:
    labels = driver.config["Labels"] | labels
    return {"Image": driver.config["Image"], "Labels": labels, "Entrypoint": ["true"]}


def status(client: Client, job: str) -> JobStatus | None:
    """Return the status of a driver's job, whether or not it has its container yet."""
    # In this order, since a placeholder goes, and its process ends, only once there is one.
    placeholder = client.inspect(job + QUEUED)
    waiting = _status_of_wait(placeholder["Config"]["Labels"]) if placeholder else None
    if not (container := client.inspect(job)):
        return waiting
    state, code = container["State"], container["State"]["ExitCode"]
    if state["Running"]:
        return JobStatus("running")
    if state["Status"] != "created":
        return JobStatus.exited(code, out_of_memory=code != 0 and state["OOMKilled"])
    if refusal := container["Config"]["Labels"].get(_REFUSAL):
        return JobStatus("ended", f"was refused. {refusal}", permanent=True)
    return waiting or JobStatus("ended", "was never started", permanent=True)


def _status_of_wait(labels: dict[str, str]) -> JobStatus:
    machine, pid, _ = labels[_WAITER].rsplit(" ", 2)
    if machine == os.uname().nodename and _name_of(int(pid)) != labels[_WAITER]:
        reason = "was never started: the process that waited for its GPUs was killed"
        return JobStatus("ended", reason, permanent=True)
    return JobStatus("pending", labels[_REASON], queued=True)


def _name_of(pid: int) -> str:
    """Name a live process so that no later one with its id is taken for it."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            age_of_machine = process.create_time() - psutil.boot_time()  # The clock may be reset.
            return f"{os.uname().nodename} {pid} {age_of_machine:.2f}"
    return ""


def main() -> None:
    """Wait for GPUs on behalf of the driver that standard input describes, and start it."""
    host, known, name, config, proxy = json.loads(sys.stdin.buffer.readline())
    driver, client = Driver(name, config, proxy, sys.stdin.buffer.read()), Client(host)
    gpus = Gpus(client, config["Image"], known)
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        try:
            if not client.inspect(name + QUEUED):
                return
            if start(client, gpus, driver):
                break
        except EngineError as error:
            if error.status:  # With none, the engine did not answer, and may be restarting.
                client.create(name, _placeholder(driver, {_REFUSAL: str(error)}))
                break
    client.remove(name + QUEUED if client.inspect(name + QUEUED) else name)
