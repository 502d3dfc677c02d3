"""Copies an ended job's files to Ray's head node, which no autoscaler removes.

It runs in the job's folder on Ray's own Python, with `exec_helper.py` and `actors.py` beside it.
"""

from __future__ import annotations

import faulthandler
import importlib
import io
import logging
import os
import sys
from typing import Any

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

    def __init__(self, ray: Any, errand: Any) -> None:
        self._ray, self._errand = ray, errand

    def write(self, data: Any) -> int:
        for start in range(0, len(data), _CALL_BYTES):
            self._ray.get(self._errand.write.remote(bytes(data[start : start + _CALL_BYTES])))
        _expect_progress()
        return len(data)

    def writable(self) -> bool:
        return True


def main(backup: str, *names: str) -> None:
    _expect_progress()
    # Otherwise the head would first install the job's whole runtime environment.
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    ray, agent, actors = map(importlib.import_module, ("ray", "exec_helper", "actors"))
    ray.cloudpickle.register_pickle_by_value(actors)
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    own = ray.get_runtime_context().get_node_id()
    heads = [node["NodeID"] for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"]]
    if own in heads:
        return
    with open(str(agent.__file__), encoding="utf-8") as file:
        source = f"import sys; sys.argv[1:] = 'receive', {backup!r}, 'exactly'\n"
        source += f"exec({file.read()!r})"
    options = {"label_selector": {"ray.io/node-id": heads[0]}, "num_cpus": 0, "max_concurrency": 3}
    errand = ray.remote(actors.RovingErrand).options(**options).remote(source)
    folder = os.path.dirname(os.path.abspath(__file__))
    open(os.path.join(folder, "complete"), "w").close()
    stream = io.BufferedWriter(_Sink(ray, errand), 1 << 20)
    agent.pack(folder, stream, only=[*names, "complete"])
    errand.write.remote(b"")
    said = b""
    while not isinstance(answer := ray.get(errand.read.remote()), int):
        said += answer[1]
    if answer:
        sys.exit(said.decode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
