"""A record of the files that runs have brought to a folder, kept under `ROVING_HOME`.

It lets a second fetch replace what the first one wrote, and nothing else. It also tells which
ignored files are results, which the next job should be given.
"""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from typing import TypedDict

from roving._shipping.merging import Receipts, signature
from roving._standalone import disk
from roving._variables import home


class Delivery(TypedDict):
    """What one sender has put in a folder."""

    files: Receipts
    new: list[str]
    """Those of them that the folder did not have before."""
    deleted: list[str]
    """The shipped files whose deletion has been repeated, so that one that is put back stays."""


@contextlib.contextmanager
def delivering(folder: str, sender: str) -> Iterator[Delivery]:
    """Hold back other deliveries to the folder, and save this one's receipts at the end."""
    path = _path(folder)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Without a home, files must still arrive.
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            fcntl.flock(held.enter_context(open(f"{path}.lock", "a")), fcntl.LOCK_EX)
        deliveries = _read(path)
        own = deliveries.pop(sender, None) or Delivery(files={}, new=[], deleted=[])
        try:
            yield own
        finally:
            kept = {
                key: each
                for key, each in deliveries.items()
                if each.get("deleted") or any(_standing(folder, each))
            }
            with contextlib.suppress(OSError):
                disk.write_whole(path, json.dumps({**kept, sender: own}).encode())


def delivered(folder: str) -> list[str]:
    """The files that runs have brought to a folder and that are unchanged, the latest first."""
    latest_first = reversed(_read(_path(folder)).values())
    return [*dict.fromkeys(name for each in latest_first for name in _standing(folder, each))]


def _standing(folder: str, delivery: Delivery) -> Iterator[str]:
    for name, receipt in delivery["files"].items():
        with contextlib.suppress(OSError):
            if signature(os.path.join(folder, name)) == receipt:
                yield name


def _read(path: str) -> dict[str, Delivery]:
    try:
        with open(path, "rb") as file:
            return dict(json.load(file))
    except (OSError, ValueError):
        return {}


def _path(folder: str) -> str:
    digest = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()
    return os.path.join(home(), "receipts", f"{digest[:32]}.json")
