"""`run.json`: what a run is, what it ran on, and how it stands."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from roving._runs.files import FORMAT, refuse_newer_format, unreadable


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A reader ignores keys that it does not know, so a key added later needs a default."""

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
    code_hash: str
    packages: dict[str, str]
    result: dict[str, Any] | None = None
    error: str | None = None
    exit_status: int | None = None

    def identity(self) -> dict[str, Any]:
        """What must stay the same for an attempt to continue this run, as JSON would hold it."""
        fixed = {"algorithm": self.algorithm, "environment": self.environment, "seed": self.seed}
        identity = dict(json.loads(json.dumps(fixed | self.settings)))
        if start := identity.get("init_from"):
            # The rest of the path depends on where a run is resumed from.
            identity["init_from"] = Path(start).name
        return identity

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self), indent=2).encode() + b"\n"


def read_record(folder: Path) -> Record | None:
    """None if `run.json` is missing, damaged or another program's."""
    path = folder / "run.json"
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error
    return as_record(content, path)


def as_record(content: object, path: Path) -> Record | None:
    if isinstance(content, dict):
        refuse_newer_format(path, content.get("format"))
    try:
        return msgspec.convert(content, Record)
    except msgspec.ValidationError:
        return None


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Keys that one side lacks do not count: a later release may add a setting."""
    return [
        f"{key} was {_as_typed(before[key])} and is now {_as_typed(now[key])}"
        for key in now
        if key in before and before[key] != now[key]
    ]


def _as_typed(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
