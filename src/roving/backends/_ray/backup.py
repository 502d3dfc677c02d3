"""An in-job program that copies an ended job's files to the head node, which is never scaled away.

The job runner runs it as the job ends. The job may be killed before that, or the copy may fail, so
an actor keeps the job's node from looking idle, and tries again until a copy has been made.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import io
import logging
import os
import sys
import time
from typing import Any

from roving._runner import exec_helper
from roving.backends._ray import actors

HEAD = "node:__internal_head__"
"""The resource that only the head node has."""

_SAVED = "saved"
_SECONDS_OF_SILENCE = 60
# A job that ends sooner is spared the actor's start.
_SECONDS_UNGUARDED = 5
# A larger argument would go through Ray's object store, which may be full.
_CALL_BYTES = 90_000


def _expect_progress() -> None:
    """End this process if Ray stops answering, since the job holds its resources meanwhile."""
    faulthandler.dump_traceback_later(_SECONDS_OF_SILENCE, exit=True)


class _Sink(io.RawIOBase):
    """A stream into a program on another node."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor

    def write(self, data: Any) -> int:
        for start in range(0, len(data), _CALL_BYTES):
            self._ray.get(self._actor.write.remote(bytes(data[start : start + _CALL_BYTES])))
        _expect_progress()
        return len(data)

    def writable(self) -> bool:
        return True


def main(receiver: str, guarded: str = "") -> None:
    """Send the job's files to the script `receiver`, which is run on the head node.

    Given the job's folder as `guarded`, only start the actor. The job runner must be the parent.
    """
    folder, runner = guarded or os.path.dirname(os.path.abspath(sys.argv[0])), os.getppid()
    if guarded:
        time.sleep(_SECONDS_UNGUARDED)
    _expect_progress()
    # Otherwise the head would first install the job's whole runtime environment.
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    ray = importlib.import_module("ray")
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if HEAD in (own := nodes[ray.get_runtime_context().get_node_id()]):
        return
    try:
        if not guarded:
            _copy(ray, folder, next(node for node in nodes if HEAD in nodes[node]), receiver)
            open(os.path.join(folder, _SAVED), "w").close()
    finally:
        if not os.path.exists(os.path.join(folder, _SAVED)):
            _guard(ray, folder, runner, next(key for key in own if key.startswith("node:")))


def _guard(ray: Any, folder: str, runner: int, resource: str) -> None:
    context = ray.get_runtime_context()
    options = {
        "name": f"guard-{os.path.basename(folder)}",
        "namespace": "roving",
        "lifetime": "detached",
        "get_if_exists": True,
        "label_selector": {"ray.io/node-id": context.get_node_id()},
        # An autoscaler takes a node for idle if none of its resources is in use.
        "resources": {resource: 0.001},
        "num_cpus": 0,
    }
    program = os.path.join(folder, os.path.basename(sys.argv[0]))
    arguments = program, os.path.join(folder, _SAVED), runner, context.gcs_address
    guard = ray.remote(actors.RovingGuard).options(**options).remote(*arguments)
    with contextlib.suppress(ray.exceptions.RayActorError):  # Its work is done already.
        ray.get(guard.has_started.remote())


def _copy(ray: Any, folder: str, head: str, receiver: str) -> None:
    options = {"label_selector": {"ray.io/node-id": head}, "num_cpus": 0, "max_concurrency": 3}
    # In a shipped program `actors` cannot be imported by name, so Ray pickles the class by value.
    actor = ray.remote(actors.RovingCommand).options(**options).remote(receiver)
    open(os.path.join(folder, "complete"), "w").close()
    stream = io.BufferedWriter(_Sink(ray, actor), 1 << 20)
    exec_helper.pack(folder, stream, only=["run", "stash", "complete"])
    actor.write.remote(b"")
    said = b""
    while not isinstance(answer := ray.get(actor.read.remote()), int):
        said += answer[1]
    if answer:
        sys.exit(said.decode(errors="replace"))
