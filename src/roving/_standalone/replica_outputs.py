"""What a replica writes for the run folder.

Metrics always go by the link, since appends from two machines to one file can collide. Files do
too, if the run folder is on no disk that this job has.
"""

from __future__ import annotations

import contextlib
import os
import time

PIECE_BYTES = 256 << 10
_SECONDS_BETWEEN_METRICS = 0.5


class Outputs:
    def __init__(self, work: str) -> None:
        self._metrics, self._folder = os.path.join(work, "metrics.jsonl"), os.path.join(work, "run")
        self._metrics_sent, self._metrics_at = 0, 0.0
        self._sent: dict[str, tuple[int, int]] = {}
        open(self._metrics, "w").close()
        os.mkdir(self._folder)
        os.symlink(self._metrics, os.path.join(self._folder, "metrics.jsonl"))

    def choose_folder(self, marker: str) -> str:
        shared = os.path.dirname(marker)
        return shared if os.path.exists(marker) and os.access(shared, os.W_OK) else self._folder

    def new_metrics(self, now: bool) -> bytes:
        if not now and time.monotonic() < self._metrics_at:
            return b""
        with open(self._metrics, "rb") as file:
            file.seek(self._metrics_sent)
            data = file.read(PIECE_BYTES)
        self._metrics_sent += len(data)
        self._metrics_at = time.monotonic() + _SECONDS_BETWEEN_METRICS * (len(data) < PIECE_BYTES)
        return data

    def new_files(self) -> list[tuple[str, str]]:
        found = []
        for folder, _, names in os.walk(self._folder):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(OSError):  # It has gone since.
                    status = os.stat(path)
                    version = status.st_mtime_ns, status.st_size
                    is_own = os.path.isfile(path) and not os.path.samefile(path, self._metrics)
                    if is_own and self._sent.get(path) != version:
                        self._sent[path] = version
                        found.append((os.path.relpath(path, self._folder), path))
        return found
