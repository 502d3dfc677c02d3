"""An in-job program that copies an ended job's files to the head node, which is never scaled away.

Its script lies in the job's folder, and runs on Ray's own Python.
"""

from __future__ import annotations

import faulthandler
import importlib
import io
import logging
import os
import sys
from typing import Any

from roving._runner import exec_helper
from roving.backends._ray import actors

HEAD = "node:__internal_head__"
"""The resource that only the head node has."""

_SECONDS_OF_SILENCE = 60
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


def main(receiver: str, *names: str) -> None:
    """Send the named parts of the job's folder to the script `receiver`, run on the head node."""
    _expect_progress()
    # Otherwise the head would first install the job's whole runtime environment.
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    ray = importlib.import_module("ray")
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    own = ray.get_runtime_context().get_node_id()
    heads = [node["NodeID"] for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"]]
    if own in heads:
        return
    options = {"label_selector": {"ray.io/node-id": heads[0]}, "num_cpus": 0, "max_concurrency": 3}
    # In a shipped program `actors` cannot be imported by name, so Ray pickles the class by value.
    actor = ray.remote(actors.RovingCommand).options(**options).remote(receiver)
    folder = os.path.dirname(os.path.abspath(sys.argv[0]))
    open(os.path.join(folder, "complete"), "w").close()
    stream = io.BufferedWriter(_Sink(ray, actor), 1 << 20)
    exec_helper.pack(folder, stream, only=[*names, "complete"])
    actor.write.remote(b"")
    said = b""
    while not isinstance(answer := ray.get(actor.read.remote()), int):
        said += answer[1]
    if answer:
        sys.exit(said.decode(errors="replace"))
