"""Files that come in pieces from a replica which cannot see the run folder."""

import contextlib
import os
from pathlib import Path

from roving._driver.reporting import run_dir
from roving._notices import notice

_THE_RUNS_OWN = "run.json", "events.jsonl"


class Arrivals:
    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._partial = run_dir() / f".{replica}.{os.urandom(4).hex()}.roving-partial"
        self._is_spoilt = False

    def take(self, name: str, piece: bytes) -> None:
        """An empty piece is a file's last. Only then does it get its name."""
        try:
            if not self._is_spoilt:
                with self._partial.open("ab") as file:
                    file.write(piece)
                if not piece:
                    self._partial.replace(self._place(name))
        except OSError as error:
            notice(f"Could not keep {name}, which {self._replica} wrote: {error.strerror}.")
            self._is_spoilt = True
        if not piece:
            self.abandon()

    def abandon(self) -> None:
        self._is_spoilt = False
        with contextlib.suppress(OSError):
            self._partial.unlink()

    def _place(self, name: str) -> Path:
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise OSError(0, "it is outside the run folder")
        path = run_dir() / (f"{self._replica}-{name}" if name in _THE_RUNS_OWN else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
