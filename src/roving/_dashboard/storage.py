"""Reading a run's folder a piece at a time: here, in its job, or in a copy made once it ended."""

import contextlib
import copy
import errno
import json
import math
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from roving._bundle import programs
from roving._dashboard import reader
from roving._errors import RovingError, Unreachable
from roving._runner.run_record import LOG_NAME
from roving._runs import outputs
from roving._runs.checkpoints import SEGMENTS
from roving._runs.index import Entry
from roving._runs.record import Record, as_object, as_record
from roving._runs.status import LIVE
from roving._runs.tracker import Tracker
from roving.backends import DriverJobs, Streams

MAY_CHANGE = *LIVE, "checking", "unknown"
"""The states of a run that is not known to have ended."""

_NOT_THERE = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG
_LARGEST_RECORD = 1 << 20
_MOST_COPIES = 16
# A copy from a claim starts a job, so a failed one is not tried again at each refresh.
_SECONDS_BETWEEN_COPIES = 60
_SECONDS_BETWEEN_OUTPUTS = 3


class Missing(RovingError):
    """There is no such run, or no such file inside its folder."""


class FilePiece(NamedTuple):
    size: int
    """Of the whole file."""
    data: bytes


class File(msgspec.Struct, array_like=True):
    name: str
    size: int
    modified: float


class Survey(msgspec.Struct):
    """A run's hours so far, and the path and name of each training that it has started."""

    trainings: list[tuple[str, str]] = []
    core_hours: float | None = None
    gpu_hours: float | None = None


class Folder:
    """A run folder on this machine."""

    def __init__(self, root: str, note: str = "") -> None:
        self.root = root
        self.note = note
        """What a reader should know, if this is not the run's own, whole folder."""

    def read(self, name: str, offset: int, length: int) -> FilePiece:
        return self._call("read", name, offset, length)

    def read_or_nothing(self, name: str, offset: int, length: int) -> FilePiece:
        try:
            return self.read(name, offset, length)
        except Missing:
            return FilePiece(0, b"")

    def sample(self, name: str, count: int) -> list[bytes]:
        return self._call("sample", name, count).data.split(b"\n")

    def files(self, below: str = "") -> tuple[list[File], bool]:
        """List the files below a path, and say whether there are more than these."""
        has_more, data = self._call("listing", below)
        return msgspec.json.decode(data, type=list[File]), bool(has_more)

    def record(self) -> Record | None:
        try:
            content = as_object(self.read("run.json", 0, _LARGEST_RECORD).data)
        except Missing:
            return None
        return as_record(content, Path("run.json"))

    def survey(self, entry: Entry) -> Survey:
        submission, is_training = entry.id, entry.is_training
        with contextlib.suppress(RovingError):  # Its metrics may be readable all the same.
            if not submission and (record := self.record()):
                submission, is_training = record.submission, bool(record.algorithm)
        answer = self._call("survey", submission, "" if is_training else submission, entry.home)
        return msgspec.convert(json.loads(answer.data), Survey)

    def beside(self, root: str) -> "Folder":
        """Return another folder on the same disk."""
        other = copy.copy(self)
        other.root = root
        return other

    def with_metrics(self, survey: Survey) -> "Folder":
        """Return the folder that has a run's metrics: its one training's, or else its own."""
        return self.beside(survey.trainings[0][0]) if len(survey.trainings) == 1 else self

    def _call(self, function: str, name: str, *arguments: object) -> FilePiece:
        try:
            return FilePiece(*self._have_reader_do(function, self.root, name, *arguments))
        except OSError as error:
            if error.errno in _NOT_THERE:
                raise Missing(f"The run's folder has no file {name}.") from None
            raise RovingError(f"Cannot read {name} in {self.root}: {error.strerror}.") from None

    def _have_reader_do(self, function: str, *arguments: Any) -> tuple[int, bytes]:
        answer: tuple[int, bytes] = getattr(reader, function)(*arguments)
        return answer


NO_FOLDER = Folder(os.devnull)


class FolderInJob(Folder):
    """A run folder in a live job. Each call is one `exec`, and only the bytes asked for travel."""

    def __init__(self, root: str, drivers: DriverJobs, job: str) -> None:
        super().__init__(root)
        self._drivers, self._job = drivers, job

    def _have_reader_do(self, function: str, *arguments: Any) -> tuple[int, bytes]:
        request = json.dumps([function, *arguments])
        command = programs.command(self._drivers.python, reader.__name__, request)
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as said:
            streams = Streams(None, output.fileno(), said.fileno())
            status = self._drivers.execute(self._job, command, streams)
            output.seek(0)
            said.seek(0)
            if status or not (head := output.readline()):
                evidence = said.read(2000).decode(errors="replace").strip() or f"status {status}"
                raise RovingError(f"Cannot read the run's folder in its job: {evidence}")
            if isinstance(number := json.loads(head), list):
                raise OSError(*number)
            return number, output.read()


class FolderLocator:
    """Finds runs' folders, and keeps the copies that it has made of the latest few."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        self._lock = threading.Lock()

    def folder(self, entry: Entry, state: str) -> Folder:
        """Return a run's folder, wherever it is now. This may wait for the engine."""
        if entry.has_folder_here:
            return Folder(entry.local)
        run = Tracker(entry)
        if state in ("checking", "unknown"):
            state = status.state if (status := run.job_status()) else "ended"
        if state == "running" and entry.folder:
            return FolderInJob(entry.folder, run.drivers, entry.job)
        return self._copy_of(entry).folder(run, state)

    def close(self) -> None:
        with self._lock:
            while self._copies:
                self._copies.popitem()[1].delete()

    def _copy_of(self, entry: Entry) -> "_Copy":
        with self._lock:
            found = self._copies.pop(entry.id, None) or _Copy()
            self._copies[entry.id] = found  # The last is the latest used.
            if len(self._copies) > _MOST_COPIES:
                self._copies.pop(next(iter(self._copies))).delete()
            return found


class _Copy:
    """A copy of an ended run's folder; failing that, of the output that its engine has kept."""

    def __init__(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="roving-dashboard-"))
        self._lock = threading.Lock()
        self._cursor: dict[str, Any] = {}
        self._why_not = ""
        self._is_whole = False
        self._next_copy = self._next_output = -math.inf

    def folder(self, run: Tracker, state: str) -> Folder:
        entry, whole, output = run.entry, self._scratch / "whole", self._scratch / "output"
        if state == "pending" or entry.has_no_files:
            return Folder(str(output))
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
        kept = " Only the output that its engine has kept is shown." if self._cursor else ""
        return Folder(str(output), self._why_not + kept)

    def delete(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _download(self, run: Tracker, destination: Path) -> None:
        try:
            # A single file would be sent even if it were a link out of the folder.
            outputs.download(run.entry, run.backend.storage, "", str(destination), [SEGMENTS])
            self._is_whole = True
        except Unreachable:
            raise
        except FileNotFoundError:
            self._why_not = f"{run.name} wrote no run folder."
        except RovingError as error:
            self._why_not = str(error)
        self._next_copy = time.monotonic() + _SECONDS_BETWEEN_COPIES

    def _take_output(self, run: Tracker, logs: Path) -> None:
        if run.job_status():
            logs.mkdir(parents=True, exist_ok=True)
            with (logs / LOG_NAME.format(1)).open("ab") as log:
                for _, data in run.drivers.output(run.entry.job, False, self._cursor):
                    log.write(data)
        self._next_output = time.monotonic() + _SECONDS_BETWEEN_OUTPUTS
