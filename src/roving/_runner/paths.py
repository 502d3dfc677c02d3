"""Small questions about paths, and reads of files that may not be there.

It is copied into each snapshot beside `frozen`, and so imports nothing else of Roving.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

PARTIAL = ".roving-partial"
"""The ending of a file that is not yet whole."""


def below(folder: str, path: str) -> str | None:
    """Return `path` relative to `folder`, or None if it is outside that folder."""
    prefix = os.path.join(folder, "")
    return path[len(prefix) :] if f"{path}/".startswith(prefix) else None


def is_within(folder: str, path: str) -> bool:
    """Whether `path` is `folder` or lies in it. Links are not followed."""
    return below(folder, path) is not None


def folders_above(name: str) -> Iterator[str]:
    """Return each folder on the way to a relative path, outermost first."""
    return itertools.accumulate(name.split("/")[:-1], os.path.join)


def is_plain_name(name: str) -> bool:
    """Whether a path is relative, and has no `.` or `..` in it."""
    return {"", ".", ".."}.isdisjoint(name.split("/"))


def is_plain_folder(path: str) -> bool:
    """Whether a path is a folder, and not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def has_any(folder: str, *names: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in names)


def is_run_folder(folder: str) -> bool:
    return has_any(folder, "run.json", "sweep.json") and has_any(folder, "logs", "attempts")


def free_name(folder: str, name: str, will_do: Callable[[str], bool] = lambda path: False) -> str:
    """Return the first of `name`, `name.2` and so on that is free, or whose path `will_do`."""
    for each in itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2))):
        if not os.path.lexists(path := os.path.join(folder, each)) or will_do(path):
            break
    return each


def partial_in(folder: str, label: str = "") -> str:
    """Return a new, hidden path at which to write a file until it is whole."""
    return os.path.join(folder, f"{label and '.'}{label}.{os.urandom(4).hex()}{PARTIAL}")


def size_and_time(path: str) -> list[int]:
    """Return what shows an edit, or [] if there is no file. Nodes may disagree on an inode."""
    try:
        facts = os.stat(path)
    except OSError:
        return []
    return [facts.st_size, facts.st_mtime_ns]


def is_open_as(fd: int, path: str) -> bool:
    """Whether `path` still leads to the file that `fd` has open."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError:
        return False


def discard(path: str) -> None:
    """Delete a file or a link, if that can be done."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def text_of(path: str, size: int = -1) -> str:
    """Return the text of a file, or "" if it cannot be read."""
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read(size)
    return ""


def json_of(path: str, default: Any = None) -> Any:
    """Return the value in a JSON file, or `default` if there is no file."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return json.load(file)
    return default
