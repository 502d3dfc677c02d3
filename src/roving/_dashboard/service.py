"""What the page can ask about runs, and do to them. Any of it may wait for an engine.

What has happened to a run: its driver's `events.jsonl`, between its submission and its end.
"""

import contextlib
import functools
import math
import os
import threading
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import msgspec

from roving._dashboard import downloads, form
from roving._dashboard.catalog import Catalog
from roving._dashboard.curves import Curves
from roving._dashboard.guard import signature
from roving._dashboard.poller import LIVE, Sight
from roving._dashboard.storage import Folder, Whereabouts
from roving._errors import RovingError
from roving._messages import chroniclers, notice
from roving._runs.index import Entry
from roving._runs.record import Record
from roving._runs.run import Run
from roving._runs.tracker import Tracker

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


_RUNS_WITH_CURVES = 12
_SECONDS_FOR_FIRST_CURVES, _SECONDS_FOR_LATER_CURVES = 0.2, 1.0


class Service:
    def __init__(self, token: str) -> None:
        self.catalog = Catalog()
        self._token = token
        self._whereabouts = Whereabouts()
        self._curves_of = functools.lru_cache(_RUNS_WITH_CURVES)(lambda key: Curves())
        self._heard = threading.local()
        chroniclers.append(self._hear)

    def close(self) -> None:
        chroniclers.remove(self._hear)
        self._whereabouts.close()

    def folder(self, key: str) -> Folder:
        entry, sight = self.catalog.find(key)
        return self._whereabouts.folder(entry, sight.state)

    def curves(self, key: str, axis: str, known: str) -> dict[str, Any]:
        """Without the points, if the page has this `version` already."""
        folder, curves = self.folder(key), self._curves_of(key)
        if not Tracker(self.catalog.find(key)[0]).owns_metrics(None):
            folder = Folder(os.devnull, "It has not started, and has no metrics yet.")
        with curves.lock:
            curves.advance(
                folder, _SECONDS_FOR_LATER_CURVES if known else _SECONDS_FOR_FIRST_CURVES
            )
            summary = curves.summary()
            axis = axis or summary["axes"][0]
            version = f"{axis} {curves.version}"
            drawn = None if version == known else curves.drawn(axis)
        return summary | {"axis": axis, "version": version, "curves": drawn, "note": folder.note}

    def workers(self, key: str) -> dict[str, Any]:
        entry, sight = self.catalog.find(key)
        if sight.state != "running":
            return {"workers": [], "note": ""}
        if not entry.job:
            return {"workers": [], "note": "It is not in the index, so its driver cannot be asked."}
        try:  # `status` would show a driver that cannot be reached as one with no workers.
            return {"workers": Tracker(entry).ask("status")["workers"], "note": ""}
        except RovingError as error:
            return {"workers": [], "note": str(error)}

    def events(self, key: str) -> dict[str, Any]:
        entry, sight = self.catalog.find(key)
        if sight.state == "unknown" and not entry.has_folder_here:
            return history(entry, sight, "Its driver's own events cannot be read just now.")
        try:
            return history(entry, sight, self.folder(key))
        except RovingError as error:
            return history(entry, sight, str(error))

    def record(self, key: str) -> dict[str, Any]:
        folder = self.folder(key)
        return {"record": folder.record(), "note": folder.note}

    def files(self, key: str, below: str) -> dict[str, Any]:
        folder = self.folder(key)
        files, has_more = folder.files(below)
        listed = [
            {
                "name": file.name,
                "size": file.size,
                "modified": file.modified,
                "kind": downloads.kind_of(file.name),
                "url": self._link(key, file.name),
            }
            for file in files
        ]
        cut = f"The folder has more files than these {len(files):,}." * has_more
        return {"files": listed, "note": folder.note or cut}

    def stop(self, key: str) -> dict[str, Any]:
        Tracker(self.catalog.find(key).entry).stop()
        self.catalog.expire()
        return {}

    def scale(self, key: str, workers: int) -> dict[str, Any]:
        Run._of(Tracker(self.catalog.find(key).entry)).scale(workers)
        return {}

    def submit(self, filled: form.Form) -> dict[str, Any]:
        self._heard.warnings = warnings = list[str]()
        notice.cache_clear()  # Each submission is told what an earlier one was.
        run = form.send(filled, self.catalog.is_going)
        return {
            "name": run.name,
            "key": self.catalog.key_of(run._tracker.entry.id),
            "warnings": warnings,
        }

    def _hear(self, level: str, text: str) -> None:
        """Whoever fills in the form is not watching the terminal. Each call has its own thread."""
        if level == "warning" and hasattr(self._heard, "warnings"):
            self._heard.warnings.append(text)

    def _link(self, key: str, name: str) -> str:
        query = urlencode({"name": name, "signature": signature(self._token, key, name)})
        return f"files/{key}?{query}"
