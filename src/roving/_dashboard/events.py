"""What has happened to a run: its driver's `events.jsonl`, between its submission and its end."""

import contextlib
import math
from datetime import datetime
from typing import Any

import msgspec

from roving._dashboard.folders import Folder
from roving._dashboard.lookout import LIVE, Sight
from roving._errors import RovingError
from roving._runs.index import Entry
from roving._runs.record import Record

_TAIL_BYTES = 256 << 10
_LEVELS = {"failed": "error", "finished": "info", "stopped": "info", "running": "info"}


class Event(msgspec.Struct):
    time: float | None
    """None for how things stand now, and for an end that left no time."""
    level: str
    text: str


def written(folder: Folder) -> tuple[list[Event], str]:
    """The driver's, and a note if some are left out."""
    size, tail = folder.read_or_nothing("events.jsonl", -_TAIL_BYTES, _TAIL_BYTES)
    events = []
    for line in tail.split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            events.append(msgspec.json.decode(line, type=Event))
    note = f"Only the last {len(events):,} of the driver's events are shown."
    return events, note if size > len(tail) else folder.note


def history(entry: Entry, sight: Sight, folder: Folder | str) -> dict[str, Any]:
    """Newest first. `folder` is text if it cannot be reached: the rest is still worth knowing."""
    events: list[Event] = []
    note, record = folder if isinstance(folder, str) else "", None
    if isinstance(folder, Folder):
        try:
            events, note = written(folder)
            record = None if sight.state in LIVE else folder.record()
        except RovingError as error:
            note = str(error)
    began = f"Submitted to {entry.target}." if entry.id else "Its folder was made."
    if events and sight.reason and sight.reason in events[-1].text:
        sight = sight._replace(reason="")
    # A folder that is used again keeps its predecessor's events.
    earlier = sum((event.time or math.inf) < entry.created for event in events) if entry.id else 0
    events.insert(earlier, Event(entry.created or None, "info", began))
    events += _standing(sight, record)
    return {"events": events[::-1], "note": note}


def _standing(sight: Sight, record: Record | None) -> list[Event]:
    if sight.state == "checking":
        return []
    words = {"unknown": "Its state is unknown", "pending": "Pending"}
    text = words.get(sight.state, sight.state.capitalize())
    text += f" on {sight.host}" * bool(sight.host and sight.state == "running")
    text += f" with status {sight.exit_status}" * bool(sight.exit_status)
    text += f": {sight.reason}" if sight.reason and sight.state in LIVE else f". {sight.reason}"
    ended = None
    if record and record.state == sight.state:
        with contextlib.suppress(ValueError):
            ended = datetime.fromisoformat(record.updated).timestamp()
    return [Event(ended, _LEVELS.get(sight.state, "warning"), text.strip())]
