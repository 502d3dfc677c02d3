"""`sweep.json`: a sweep's command, and the folders of its runs.

A run's number is its place among them, so the list only ever grows.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from roving._errors import UsageError
from roving._runs.files import write_whole

FILE = "sweep.json"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def extended(folder: Path, command: list[str], env: object, runs: Iterable[str]) -> dict[str, Any]:
    """The folder's record with these runs added, unless it is another sweep's."""
    path, earlier = folder / FILE, {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        earlier = dict(json.loads(path.read_bytes()))
    identity = {"command": command, "env": digest(env)}
    if any(earlier.get(key, value) != value for key, value in identity.items()):
        raise UsageError(
            f"{folder} holds a sweep of another command or other -e, whose results would "
            f"be taken for this one's. Choose another --name, or delete {path} to keep them."
        )
    return {**identity, "runs": list(dict.fromkeys([*earlier.get("runs", ()), *runs]))}


def write(folder: Path, record: dict[str, Any]) -> None:
    write_whole(folder / FILE, json.dumps(record, indent=2).encode() + b"\n")
