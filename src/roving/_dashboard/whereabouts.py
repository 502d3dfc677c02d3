"""Where a run's files can be read just now: here, in its job, or in a copy made once it ended."""

import math
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from roving._dashboard.folders import Folder, FolderInJob
from roving._errors import RovingError, Unreachable
from roving._runs import outputs
from roving._runs.index import Entry
from roving._runs.tracker import Tracker
from roving._standalone.journal import LOG_NAME

_MOST_COPIES = 16
# A copy from a claim starts a job, so a failed one is not tried again at each refresh.
_SECONDS_BETWEEN_COPIES = 60
_SECONDS_BETWEEN_OUTPUTS = 3


class Whereabouts:
    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        self._lock = threading.Lock()

    def folder(self, entry: Entry, state: str) -> Folder:
        """It may wait for the engine."""
        if entry.has_folder_here:
            return Folder(entry.local)
        run = Tracker(entry)
        if state in ("checking", "unknown"):
            state = status.state if (status := run.look()) else "ended"
        if state == "running" and entry.folder:
            return FolderInJob(entry.folder, run.launcher, entry.job)
        return self._copy_of(entry).folder(run, state)

    def close(self) -> None:
        with self._lock:
            while self._copies:
                self._copies.popitem()[1].delete()

    def _copy_of(self, entry: Entry) -> "_Copy":
        with self._lock:
            copy = self._copies.pop(entry.id, None) or _Copy()
            self._copies[entry.id] = copy  # The last is the latest used.
            if len(self._copies) > _MOST_COPIES:
                self._copies.pop(next(iter(self._copies))).delete()
            return copy


class _Copy:
    """All of an ended run's folder; failing that, the output that its engine has kept."""

    def __init__(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="roving-dashboard-"))
        self._lock = threading.Lock()
        self._cursor: dict[str, Any] = {}
        self._why_not = ""
        self._is_whole = False
        self._next_copy = self._next_output = -math.inf

    def folder(self, run: Tracker, state: str) -> Folder:
        entry, whole, output = run.entry, self._scratch / "whole", self._scratch / "output"
        if state == "pending":
            return Folder(str(output), "It has no files here while it is pending.")
        with self._lock:
            if not self._is_whole and time.monotonic() > self._next_copy:
                self._download(run, whole)
            if self._is_whole:
                return Folder(str(whole))
            if (earlier := Folder(entry.local)).record():
                earlier.note = f"{self._why_not} This is what was fetched earlier."
                return earlier
            if time.monotonic() > self._next_output:
                self._take_output(run, output / "logs")
        kept = " Only the output that its engine has kept is shown." * bool(self._cursor)
        return Folder(str(output), self._why_not + kept)

    def delete(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _download(self, run: Tracker, destination: Path) -> None:
        try:
            # A single file would be sent even if it were a link out of the folder.
            outputs.download(run.entry, run.launcher.storage, "", str(destination))
            self._is_whole = True
        except Unreachable:
            raise
        except FileNotFoundError:
            self._why_not = f"{run.name} wrote no run folder."
        except RovingError as error:
            self._why_not = str(error)
        self._next_copy = time.monotonic() + _SECONDS_BETWEEN_COPIES

    def _take_output(self, run: Tracker, logs: Path) -> None:
        if run.look():
            logs.mkdir(parents=True, exist_ok=True)
            with (logs / LOG_NAME.format(1)).open("ab") as log:
                for _, data in run.launcher.output(run.entry.job, False, self._cursor):
                    log.write(data)
        self._next_output = time.monotonic() + _SECONDS_BETWEEN_OUTPUTS
