"""`roving ls`"""

import os
import shlex
import time
from typing import Any

from roving._cli.launch import On
from roving._cli.output import JsonFlag, show_result, table
from roving._errors import RovingError
from roving._messages import notice

_COMMAND_WIDTH = 48


def ls(on: On = None, as_json: JsonFlag = False) -> None:
    """List the runs that began here. With --on, all that the target knows."""
    from roving._runs import index, lookup
    from roving._runs.tracker import Tracker

    entries = {entry.id: entry for entry in (lookup.on_engine(on) if on else ())}
    entries |= {entry.id: entry for entry in index.entries() if on in (None, entry.target)}
    unreachable: set[str] = set()
    runs = []
    for entry in sorted(entries.values(), key=lambda entry: entry.created):
        state = entry.ending.state if entry.ending else "unknown"
        try:
            if entry.target not in unreachable:
                state = (tracker := Tracker(entry)).summary().state
                entry = tracker.entry
        except RovingError as error:
            unreachable.add(entry.target)
            notice(str(error))
        facts = {key: getattr(entry, key) for key in ("name", "id", "target", "created", "command")}
        has_ended = state not in ("pending", "running", "unknown")
        runs.append({**facts, "state": state, "needs_fetch": has_ended and entry.needs_fetch})
    rows = [
        (run["name"], run["target"], _state(run), _age(run["created"]), _brief(run["command"]))
        for run in runs
    ]
    text = table(("NAME", "TARGET", "STATE", "AGE", "COMMAND"), rows) if rows else "No runs."
    show_result(runs, text, as_json=as_json)


def _state(run: dict[str, Any]) -> str:
    return f"{run['state']}, to fetch" if run["needs_fetch"] else str(run["state"])


def _age(created: float) -> str:
    seconds = max(0, time.time() - created)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def _brief(command: list[str]) -> str:
    words = [*map(os.path.basename, command[:1]), *command[1:]]
    text = " ".join(shlex.join(words).split())
    return text if len(text) <= _COMMAND_WIDTH else text[: _COMMAND_WIDTH - 3] + "..."
