"""`metrics.jsonl`: one JSON object a line, only ever appended to within an attempt."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roving._runs.files import unreadable, write_whole, writing
from roving._standalone import disk


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Every whole line. A crash can tear the last one, or fill it with zeros."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise unreadable(path, error) from error
    rows = []
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict):
            rows.append(row)
    return rows


def trim_metrics(path: Path, last_iteration: int) -> None:
    """Drop what was written after a checkpoint, since it is about to happen again.

    The file is replaced, not truncated: a cut-off driver goes on writing to the old one.
    """
    kept = [row for row in read_metrics(path) if row.get("iteration", 0) <= last_iteration]
    write_whole(path, b"".join(map(_line, kept)))


class MetricsWriter:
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
