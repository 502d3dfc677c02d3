"""Read lines of JSON objects as columns, at twice the speed of making a dictionary of each."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import UNSET

MOST_KEYS = 128

Columns = dict[str, Sequence[Any]]
"""For each key, its value in each line, or `UNSET` where the line lacks that key."""


class ColumnReader:
    """Reads batches of lines, with a decoder that is compiled for the keys seen so far."""

    def __init__(self) -> None:
        self.damaged = 0
        """How many lines were not a JSON object."""
        self.has_more_keys = False
        self._keys: list[str] = []
        self._decoder: msgspec.json.Decoder[Any] | None = None

    def read(self, lines: bytes) -> Columns:
        if self._decoder:
            with contextlib.suppress(ValueError, RecursionError):  # A new key, or a damaged line.
                rows = self._decoder.decode_lines(lines)
                if len(rows) == lines.count(b"\n"):
                    columns = zip(*map(msgspec.structs.astuple, rows), strict=True)
                    return dict(zip(self._keys, columns, strict=False))
        rows = list(map(as_object, lines.split(b"\n")[:-1]))
        self.damaged += rows.count(None)
        self._learn([row for row in rows if row])
        return {key: [row.get(key, UNSET) if row else UNSET for row in rows] for key in self._keys}

    def _learn(self, rows: list[dict[str, Any]]) -> None:
        keys = list(dict.fromkeys([*self._keys, *(key for row in rows for key in row)]))
        self.has_more_keys |= len(keys) > MOST_KEYS
        if keys[:MOST_KEYS] == self._keys:
            return
        self._keys, self._decoder = keys[:MOST_KEYS], None
        names = {f"field{index}": key for index, key in enumerate(self._keys)}
        with contextlib.suppress(ValueError):  # msgspec takes no quote or backslash in a name.
            row = msgspec.defstruct(
                "Row",
                [(field, Any, UNSET) for field in names],
                rename=names,
                forbid_unknown_fields=not self.has_more_keys,
                gc=False,
            )
            self._decoder = msgspec.json.Decoder(row)


def as_object(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None
