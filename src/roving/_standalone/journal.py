"""What a keeper writes in the run folder: a log for each start, and `run.json`.

Training keeps `run.json` itself, so there the keeper adds only how the command ended.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import platform
import time
from typing import Any

LOG_NAME = "output-{:06d}.log"


class Journal:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._folder = orders["folder"]
        self._path = os.path.join(self._folder, "run.json")
        earlier = self._read()
        is_foreign = os.path.exists(self._path) and "format" not in earlier
        if is_foreign and not os.path.isdir(os.path.join(self._folder, "logs")):
            raise OSError(0, "it holds another program's run.json")
        os.makedirs(os.path.join(self._folder, "logs"), exist_ok=True)
        for self.start in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                self.log = os.open(self._log_path(self.start), flags, 0o666)
                break
        if not earlier.get("algorithm"):
            packages = {**orders["record"]["packages"], "python": platform.python_version()}
            began = {"attempt": self.start, "created": earlier.get("created") or _now()}
            self._write({**orders["record"], **began, "packages": packages})

    def has_successor(self) -> bool:
        """Another has the folder: this job was cut off, and given up."""
        return os.path.exists(self._log_path(self.start + 1))

    def end(self, state: str, status: int, reason: str) -> None:
        if self.has_successor():
            return
        with contextlib.suppress(OSError):
            if not (record := self._read()):
                return
            if not record.get("algorithm") or record["state"] == "running":
                record.update(state=state, error=reason or None)
            self._write({**record, "exit_status": status})

    def _log_path(self, start: int) -> str:
        return os.path.join(self._folder, "logs", LOG_NAME.format(start))

    def _read(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError), open(self._path) as file:
            record = json.load(file)
            return record if isinstance(record, dict) else {}
        return {}

    def _write(self, record: dict[str, Any]) -> None:
        partial = os.path.join(self._folder, f".run.json.{os.urandom(4).hex()}.roving-partial")
        with open(partial, "w") as file:
            file.write(json.dumps({**record, "updated": _now()}, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, self._path)


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime())
