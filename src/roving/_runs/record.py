"""Read and write a run's `run.json` and `metrics.jsonl`.

The record says what a run is, what it ran on, and how it stands. The metrics are one JSON object a
line, and within an attempt they are only ever appended to.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from roving._config.fields import as_text
from roving._runner import disk
from roving._runs.files import FORMAT, content_of, refuse_newer_format, write_whole, writing


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `run.json`. A key that is added later needs a default, for older runs."""

    format: int = FORMAT
    name: str
    submission: str = ""
    """The id of the launched run that wrote it."""
    state: str = "running"
    attempt: int = 0
    created: str = ""
    updated: str = ""
    command: list[str]
    algorithm: str | None = None
    environment: str | None = None
    seed: int | None = None
    settings: dict[str, Any] = {}
    budget: dict[str, Any] = {}
    given: list[str] | None = None
    """The settings and limits that the user gave. The others keep their values on a resume."""
    first_steps: int = 0
    """The steps that a training took over from another run, by `resume_from`."""
    structural: list[str] = []
    """The settings that a run which continues this one by `resume_from` cannot change."""
    code_hash: str
    packages: dict[str, str]
    result: dict[str, Any] | None = None
    error: str | None = None
    exit_status: int | None = None
    core_hours: float | None = None
    gpu_hours: float | None = None

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same for an attempt to continue this run, as JSON has it."""
        fixed = {"algorithm": self.algorithm, "environment": self.environment, "seed": self.seed}
        identity = dict(json.loads(json.dumps(fixed | self.settings)))
        for key in ("init_from", "resume_from"):
            if start := identity.get(key):
                # The rest of the path depends on where a run is resumed from.
                identity[key] = Path(start).name
        return identity

    def encode(self) -> bytes:
        """Return the bytes of `run.json`."""
        return json.dumps(msgspec.to_builtins(self), indent=2).encode() + b"\n"


def read_record(folder: Path) -> Record | None:
    """Read a folder's `run.json`, or return None if it is missing, damaged or not Roving's."""
    path = folder / "run.json"
    return as_record(as_object(content_of(path)), path)


def as_object(line: bytes) -> dict[str, Any] | None:
    """Parse one JSON object, or return None if the bytes are anything else."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def as_record(content: object, path: Path) -> Record | None:
    if isinstance(content, dict):
        refuse_newer_format(path, content.get("format"))
    try:
        return msgspec.convert(content, Record)
    except msgspec.ValidationError:
        return None


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describe each value that has changed, except where one side lacks the key.

    A later release may add a setting, and that must not keep a run from resuming.
    """
    return [
        f"{key} was {as_text(before[key])} and is now {as_text(now[key])}"
        for key in now
        if key in before and before[key] != now[key]
    ]


# The metrics.


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Read a `metrics.jsonl` file, and return a dictionary for each whole line.

    A line that a crash has torn is skipped, and a missing file has no lines.
    """
    rows = map(as_object, content_of(path).split(b"\n")[:-1])
    return [row for row in rows if row is not None]


def trim_metrics(path: Path, last_iteration: int) -> None:
    """Drop what was written after a checkpoint, since it is about to happen again.

    The file is replaced, not truncated: a cut-off driver goes on writing to the old one.
    """
    kept = [row for row in read_metrics(path) if row.get("iteration", 0) <= last_iteration]
    write_whole(path, b"".join(map(_line, kept)))


class MetricsWriter:
    """Appends rows to `metrics.jsonl`, with no buffer of its own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = path.open("ab", buffering=0)

    def append(self, row: Mapping[str, Any]) -> None:
        with writing(self._path):
            disk.append_lines(self._file.fileno(), bytearray(_line(row)))

    def sync(self) -> None:
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
