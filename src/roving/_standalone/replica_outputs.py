"""What a replica writes for the run folder.

Metrics always go by the link, since appends from two machines to one file can collide. If the run
folder is on no disk that this job has, files go in one of its own, which `FileSync` sends on.
"""

from __future__ import annotations

import os
import time

from roving._standalone.transfer import PIECE_BYTES, RUN

_SECONDS_BETWEEN_METRICS = 0.5


class Outputs:
    def __init__(self, work: str, folder: str) -> None:
        self._metrics, self._folder = os.path.join(work, "metrics.jsonl"), os.path.join(folder, RUN)
        self._metrics_sent, self._metrics_at = 0, 0.0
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
