"""The trainings that a launched script has started, each of which has a run folder of its own.

A training adds its folder to a list in the launched run's. The list is only a hint: a folder counts
for as long as its own `run.json` names that submission.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from roving._runner import disk
from roving._runner.paths import below, json_of
from roving._variables import BUNDLE, RUN_DIR, RUN_ID

_MOST_LISTED = 200


def list_of(folder: str, submission: str) -> str:
    """Return the path of a submission's list of trainings."""
    return os.path.join(os.path.expanduser(folder), "logs", f".trainings-{submission}")


def add(training: str) -> None:
    """List a training's folder in the launched run that this process belongs to, if any."""
    launched, submission = os.environ.get(RUN_DIR), os.environ.get(RUN_ID)
    if not (launched and submission):
        return
    path = os.path.realpath(training)
    if (inside := below(os.path.realpath(launched), path)) == "":
        return
    # What a job writes in its copy of the user's folder ends up in that folder.
    bundle = os.environ.get(BUNDLE)
    in_copy = bundle and below(os.path.realpath(f"{bundle}/code"), path)
    if bundle and in_copy == "":
        in_copy = os.curdir
    line = json.dumps({"path": inside or path, "in_copy": in_copy or ""}).encode() + b"\n"
    with contextlib.suppress(OSError), open(list_of(launched, submission), "ab") as file:
        disk.append_lines(file.fileno(), bytearray(line))


def find(folder: str, submission: str, home: str = "") -> dict[str, dict[str, Any]]:
    """Return the path and the record of each of a submission's trainings, oldest first.

    `home` is the user's working folder, if the job had a copy of it.
    """
    found, lines = {}, []
    with contextlib.suppress(OSError), open(list_of(folder, submission), "rb") as file:
        lines = list(dict.fromkeys(file))[-_MOST_LISTED:]
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            listed = json.loads(line)
            places = [os.path.join(os.path.expanduser(folder), listed["path"])]
            if home and listed["in_copy"]:
                places.append(os.path.join(home, listed["in_copy"]))
            for place in places:
                if (record := _record_in(place)).get("submission") == submission:
                    found[place] = record
                    break
    return found


def _record_in(folder: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(record := json_of(f"{folder}/run.json"), dict):
            return record
    return {}
