"""What a job runner writes in the run folder: its mark, a log for each start, and `run.json`.

A folder belongs to one submission, however often that is started. The next submission moves the
metrics to `earlier/`. Training is the exception: it resumes, and keeps its metrics and `run.json`
itself, so there the job runner adds only how the command ended, and the last count of its hours.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import platform
import re
import shutil
import subprocess
import time
from typing import Any

from roving._runner import disk, usage
from roving._runner.common import RunnerSpec
from roving._runner.paths import json_of, partial_in
from roving._variables import DRIVER_SIZE, parse_size

LOG_NAME = "output-{:06d}.log"
EARLIER = "earlier"
MARK_SECONDS = 10.0
"""How often a job runner touches its mark, to show that it lives."""
TAKEN = "{} was deleted, and now holds another run. This one has stopped."
AFTER_STOP = "after it was asked to stop"
"""What the reason for a failure says, if the command failed as it was saving its work."""

_RECORD, _METRICS = "run.json", "metrics.jsonl"
_KEYS_OF_A_RECORD = {"format", "name", "command", "code_hash", "packages"}


class RunRecord:
    """Claims the run folder for one start of a command, and records that start.

    `start` is its number and `log` the descriptor of its log. Making one raises `OSError` if the
    folder is not this run's to use.
    """

    def __init__(self, spec: RunnerSpec, is_requeued: bool = False) -> None:
        self._folder, self._submission = spec["folder"], spec["record"].get("submission", "")
        self._path = os.path.join(self._folder, _RECORD)
        self._mark, self._touched = mark_of(self._folder, self._submission), time.monotonic()
        if holds_foreign_record(self._folder):
            raise OSError(0, "it holds another program's run.json")
        earlier = record_in(self._folder)
        if earlier and earlier["format"] != spec["record"].get("format"):
            raise OSError(0, "it holds a run of a newer release of Roving")
        # Whoever submitted this run could not look at the folder, and knows only of its own runs.
        known = spec.get("known_submissions")
        if known and earlier.get("submission") not in known and _is_alive(self._folder, earlier):
            raise OSError(0, "a run that was started from elsewhere is still going in it")
        os.makedirs(os.path.join(self._folder, "logs"), exist_ok=True)
        is_same_run = (
            is_requeued
            or os.path.exists(self._mark)
            or earlier.get("submission") == self._submission
        )
        trains = spec.get("is_training") or earlier.get("algorithm") or _has_lease(self._folder)
        if is_same_run or trains:
            self._end_torn_line()
        else:
            if os.path.exists(os.path.join(self._folder, _METRICS)):
                set_aside(self._folder, [_METRICS])
            earlier = {}
        self.start, self.log = open_log(self._folder, self._submission)
        self._began = time.monotonic() - (0 if is_requeued else spec.get("seconds_used", 0))
        self._size = _size_of_job(spec)
        self._account = usage.Account(self._folder, self._submission)
        self._count()
        self._written: dict[str, Any] = {}
        # The command may keep a run.json of its own here.
        if not earlier.get("algorithm") and not is_other_json(self._folder):
            keep_damaged_record(self._folder)
            packages = {**spec["record"]["packages"], "python": platform.python_version()}
            began = {"attempt": self.start, "created": earlier.get("created") or _now()}
            self._write({**spec["record"], **began, "packages": packages})

    def has_successor(self) -> bool:
        """Whether a later start has the folder, because this job was given up as lost."""
        return os.path.exists(_log_path(self._folder, self.start + 1))

    def is_taken(self) -> bool:
        return is_taken(self._folder, self._submission)

    def heartbeat(self) -> None:
        """Now and then, count the job's hours, and show other submissions that it is alive."""
        if time.monotonic() > self._account.due:
            self._count()
        if time.monotonic() - self._touched > MARK_SECONDS:
            self._touched = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._mark)
                self._refresh_hours()

    def end(self, state: str, status: int, reason: str) -> None:
        """Record how the command ended, unless the folder is no longer this start's."""
        self._count(is_held=False)
        if self.has_successor() or self.is_taken():
            return
        with contextlib.suppress(OSError):
            if not (record := record_in(self._folder)):
                return
            if not record.get("algorithm") or record["state"] == "running":
                record.update(state=state, error=reason or None)
            self._write({**record, "exit_status": status})

    def _count(self, is_held: bool = True) -> None:
        seconds, (cpus, gpus) = time.monotonic() - self._began, self._size
        self._account.write(seconds * cpus, seconds * gpus, *(self._size if is_held else (0, 0)))

    def _refresh_hours(self) -> None:
        """Bring the hours in `run.json` up to date, unless another writer may have that file."""

        def is_ours() -> bool:
            return not _has_lease(self._folder) and _json_in(self._folder) == self._written

        if not (self._written and is_ours()):
            return
        # The slow part comes before a second look, so that a newcomer's file is not replaced.
        record = _brought_up_to_date(self._folder, self._written)
        draft = partial_in(self._folder, _RECORD)
        disk.write_whole(draft, _encode(record))
        if is_ours():
            disk.rename(draft, self._path)
            self._written = record
        else:
            os.unlink(draft)

    def _end_torn_line(self) -> None:
        """End a line of metrics that a crash cut short, which would spoil the next."""
        path = os.path.join(self._folder, _METRICS)
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            if not file.read(1).isspace():
                with open(path, "ab") as end:
                    end.write(b"\n")

    def _write(self, record: dict[str, Any]) -> None:
        self._written = _brought_up_to_date(self._folder, record)
        disk.write_whole(self._path, _encode(self._written))


def open_log(folder: str, submission: str) -> tuple[int, int]:
    """Make the next start's log, and list it in the mark. Returns its number and descriptor."""
    flags, start = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0
    with open(mark_of(folder, submission), "a") as mark:
        while True:
            start += 1
            with contextlib.suppress(FileExistsError):
                log = os.open(_log_path(folder, start), flags, 0o666)
                mark.write(f"{start}\n")
                return start, log


def _log_path(folder: str, start: int) -> str:
    return os.path.join(folder, "logs", LOG_NAME.format(start))


def record_killed(folder: str, submission: str, status: int, reason: str) -> bool:
    """Record the end of a run whose job runner was killed with it. False if there is no need."""
    record = record_in(folder)
    if record.get("state") != "running" or record.get("submission") != submission:
        return False
    record.update(state="failed", error=reason, exit_status=status)
    disk.write_whole(os.path.join(folder, _RECORD), _encode(_brought_up_to_date(folder, record)))
    return True


def _brought_up_to_date(folder: str, record: dict[str, Any]) -> dict[str, Any]:
    # A training is one run through all of its submissions.
    whose = "" if record.get("algorithm") else record.get("submission", "")
    return {**record, **usage.hours_in(folder, whose), "updated": _now()}


def _encode(record: dict[str, Any]) -> bytes:
    return (json.dumps(record, indent=2) + "\n").encode()


def _size_of_job(spec: RunnerSpec) -> tuple[float, float]:
    """Return the CPUs and GPUs that this job was given, or else those that it asked for."""
    cpus = gpus = 0.0
    if command := spec.get("granted"):
        with contextlib.suppress(OSError):
            cpus, gpus = parse_size(subprocess.run(command, capture_output=True, text=True).stdout)
    asked = parse_size({**os.environ, **spec.get("variables", {})}.get(DRIVER_SIZE, ""))
    return cpus or asked[0] or 1, gpus or asked[1]


def mark_of(folder: str, submission: str) -> str:
    """Return the path of a submission's mark: a file that lists its starts in this very folder."""
    return os.path.join(folder, "logs", f".submission-{submission}")


def _is_alive(folder: str, record: dict[str, Any]) -> bool:
    """Whether the run's job runner has touched its mark lately. A training has a lease instead."""
    if record.get("state") != "running" or record.get("algorithm"):
        return False
    with contextlib.suppress(OSError):
        silence = time.time() - os.path.getmtime(mark_of(folder, record.get("submission", "")))
        return silence < 3 * MARK_SECONDS
    return False


def is_taken(folder: str, submission: str) -> bool:
    """Whether the folder was deleted and is now another run's. A command may empty its own."""
    if os.path.exists(mark_of(folder, submission)):
        return False
    try:
        record = record_in(folder)
    except OSError:
        return False
    return bool(record) and record.get("submission") != submission


def set_aside(folder: str, names: list[str]) -> None:
    """Move these files of the folder's last run to `earlier/`, beside a copy of its record."""
    record = record_in(folder)
    began = re.sub("[^0-9T]", "", (record.get("created") or _now())[:19])
    parts = began, record.get("submission")
    aside = os.path.join(folder, EARLIER, "-".join(filter(None, parts)))
    if any(os.path.lexists(os.path.join(aside, name)) for name in names):
        aside += f".{os.urandom(4).hex()}"
    os.makedirs(aside, exist_ok=True)
    if record:
        shutil.copyfile(os.path.join(folder, _RECORD), os.path.join(aside, _RECORD))
    for name in names:
        disk.rename(os.path.join(folder, name), os.path.join(aside, name))


def holds_foreign_record(folder: str) -> bool:
    """Whether it has a `run.json` that is not Roving's, and no run has ever started there."""
    if not os.path.lexists(os.path.join(folder, _RECORD)) or record_in(folder):
        return False
    return not (os.path.exists(_log_path(folder, 1)) or _has_lease(folder))


def is_other_json(folder: str) -> bool:
    """Whether `run.json` is whole, and not Roving's."""
    return _json_in(folder) is not None and not record_in(folder)


def keep_damaged_record(folder: str) -> None:
    """Rename an unreadable `run.json`, which might be another program's after all."""
    path = os.path.join(folder, _RECORD)
    if os.path.isfile(path) and _json_in(folder) is None:
        disk.rename(path, f"{path}.{os.urandom(4).hex()}.damaged")


def _json_in(folder: str) -> Any:
    with contextlib.suppress(ValueError):
        return json_of(os.path.join(folder, _RECORD))
    return None


def record_in(folder: str) -> dict[str, Any]:
    """Read a folder's `run.json`, or return {} if it is missing, damaged or not Roving's."""
    content = _json_in(folder)
    is_record = isinstance(content, dict) and content.keys() >= _KEYS_OF_A_RECORD
    return content if is_record and isinstance(content["format"], int) else {}


def _has_lease(folder: str) -> bool:
    return bool(glob.glob(os.path.join(glob.escape(folder), "attempts", "[0-9]" * 6 + ".json")))


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime())
