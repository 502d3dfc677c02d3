"""`sweep.json`: a sweep's command, the folders and parameters of its runs, and how it is ranked.

A run's number is its place among them, so the list only ever grows.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from roving._errors import UsageError
from roving._messages import notice
from roving._runs.files import content_of, write_whole
from roving._runs.record import read_record

FILE = "sweep.json"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def read(folder: Path) -> dict[str, Any]:
    """Read a folder's `sweep.json`, or return {} if it is missing, damaged or not Roving's."""
    content = _json_in(folder)
    is_ours = isinstance(content, dict) and content.keys() >= {"command", "env", "runs"}
    return content if is_ours else {}


def _json_in(folder: Path) -> Any:
    try:
        return json.loads(content_of(folder / FILE))
    except ValueError:
        return None


def refuse_folder_of_sweep(folder: Path) -> None:
    # The first release let a run into a sweep's folder, and such a run must still resume.
    if read(folder) and not read_record(folder):
        raise UsageError(f"{folder} holds a sweep, not a run. Choose another --name or --out.")


def passed_values(env: Iterable[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return a digest of each value that `-e KEY` takes from the shell."""
    return {key: digest(variables[key]) for key in sorted(env) if "=" not in key}


def extended(
    folder: Path,
    command: list[str],
    env: object,
    passed: dict[str, str],
    runs: Mapping[str, Mapping[str, str]],
    search: Mapping[str, object] = {},
) -> dict[str, Any]:
    """Return the folder's record with `runs`, the parameters of each run's folder, added.

    Raises `UsageError` if the folder is another sweep's.
    """
    path, earlier = folder / FILE, read(folder)
    if not earlier and _json_in(folder) is not None:
        raise UsageError(f"{path} is another program's. Choose another --name or --out.")
    identity = {"command": command, "env": digest(env), "passed": passed, "search": search}
    if earlier and (before := earlier.get("search", {})) != search:
        key = next(key for key in (*search, *before) if before.get(key) != search.get(key))
        what = "population" if key == "population" else f"--{key.replace('_', '-')}"
        raise UsageError(
            f"{folder} holds a sweep with another {what}, on which its choice of runs depends. "
            "Give the options that it began with, or choose another --name."
        )
    if differing := [key for key in identity if earlier.get(key, identity[key]) != identity[key]]:
        what = "another command or other -e"
        if differing == ["passed"]:
            changed = [key for key in passed if passed[key] != earlier["passed"].get(key)]
            what = f"another value of {' and '.join(changed)}"
        raise UsageError(
            f"{folder} holds a sweep of {what}, whose results would "
            f"be taken for this one's. Choose another --name, or delete {path} to keep them."
        )
    if earlier and passed and "passed" not in earlier:
        notice(
            f"{path} is of a release that did not record {' and '.join(passed)}, so the present "
            "value is taken for the sweep's. If it had another, choose another --name."
        )
    earlier = {k: v for k, v in earlier.items() if k not in ("state", "reason")}  # It goes on.
    folders = list(dict.fromkeys([*earlier.get("runs", ()), *runs]))
    return {**earlier, **identity, "runs": folders, "points": {**earlier.get("points", {}), **runs}}


def conclude(folder: Path, has_finished: bool) -> None:
    """Record, for the runs that follow a sweep, that it was seen through, and how it ended."""
    write(folder, {**read(folder), "state": "finished" if has_finished else "failed"})


def cancel(folder: Path, reason: str) -> None:
    """Record that a sweep's predecessor did not finish."""
    if record := read(folder):
        write(folder, {**record, "state": "cancelled", "reason": reason})


def write(folder: Path, record: dict[str, Any]) -> None:
    write_whole(folder / FILE, json.dumps(record, indent=2).encode() + b"\n")
