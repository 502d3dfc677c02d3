"""What the page can ask about runs, and do to them. Any of it may wait for a cluster.

A script's training has a folder of its own. Where a route reads files, `KEY~N` is the Nth training
that the run `KEY` has started, and `KEY~0` is strictly that run's own folder.
"""

import contextlib
import functools
import math
import os
import threading
import time
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import msgspec

from roving._dashboard import form
from roving._dashboard.catalog import Catalog, PolledStatus
from roving._dashboard.curves import AXES, FILE, Curves, is_drawable
from roving._dashboard.files import kind_of
from roving._dashboard.guard import signature
from roving._dashboard.results import Latest, facts_of, latest_in
from roving._dashboard.storage import NO_FOLDER, Folder, FolderInJob, FolderLocator, Missing, Survey
from roving._errors import RovingError, unknown
from roving._messages import describe_hours, event_listeners, notice
from roving._runs.index import Entry
from roving._runs.record import Record
from roving._runs.run import Run
from roving._runs.status import LIVE
from roving._runs.tracker import Tracker

_TAIL_BYTES = 256 << 10
_LEVELS = {"failed": "error", "finished": "info", "stopped": "info", "running": "info"}
_SECONDS_BETWEEN_SURVEYS = 5.0
_RUNS_WITH_CURVES = 12
_SECONDS_FOR_FIRST_CURVES, _SECONDS_FOR_LATER_CURVES = 0.2, 1.0


class DashboardService:
    """The operations behind the routes. Each runs in a thread of its own, and returns JSON data."""

    def __init__(self, token: str) -> None:
        self.catalog = Catalog()
        self._token = token
        self._folders = FolderLocator()
        self._curves_of = functools.lru_cache(_RUNS_WITH_CURVES)(lambda key: Curves())
        self._surveys: dict[str, tuple[float, Survey]] = {}
        self._submission = threading.local()
        event_listeners.append(self._collect_warning)

    def close(self) -> None:
        event_listeners.remove(self._collect_warning)
        self._folders.close()

    def folder(self, key: str) -> Folder:
        """Return a run's folder, or that of one of its trainings."""
        run, _, number = key.partition("~")
        entry, status = self.catalog.find(run)
        folder = self._folders.folder(entry, status.state)
        if number in ("", "0"):
            return folder
        for index, (path, _) in enumerate(self._survey(entry, folder).trainings, 1):
            if number == str(index):
                return folder.beside(path)
        raise Missing("That training's folder has been deleted, or a later run has taken it over.")

    def _with_metrics(self, key: str) -> Folder:
        folder, entry = self.folder(key), self.catalog.find(key.partition("~")[0]).entry
        if not Tracker(entry).owns_metrics(None):
            return NO_FOLDER
        return folder if "~" in key else folder.with_metrics(self._survey(entry, folder))

    def _survey(self, entry: Entry, folder: Folder) -> Survey:
        """Survey a run's folder. In a job that takes an `exec`, so its answer is kept a while."""
        if not isinstance(folder, FolderInJob):
            self._surveys.pop(entry.id, None)
            return folder.survey(entry)
        if time.monotonic() > self._surveys.get(entry.id, (-math.inf,))[0]:
            survey = folder.survey(entry)
            self._surveys[entry.id] = time.monotonic() + _SECONDS_BETWEEN_SURVEYS, survey
        return self._surveys[entry.id][1]

    def summary(self, key: str, training: int | None) -> dict[str, Any]:
        """Return a run's hours and trainings, and the result of one: by default, the latest."""
        entry, status = self.catalog.find(key)
        own = self._folders.folder(entry, status.state)
        survey = self._survey(entry, own)
        if training is None or training > len(survey.trainings):
            training = len(survey.trainings)
        folder = own.beside(survey.trainings[training - 1][0]) if training else own
        if status.state == "pending" or not Tracker(entry).owns_metrics(None):
            folder = NO_FOLDER  # It has only what an earlier attempt came to.
        record, latest = folder.record(), latest_in(folder)
        return {
            "result": facts_of(record, latest).result,
            "figures": _figures(record, latest),
            "hours": _hours(survey),
            "training": training,
            "trainings": [
                {"name": name, "is_inside": path.startswith(os.path.join(own.root, ""))}
                for path, name in survey.trainings
            ],
            "has_own_metrics": bool(survey.trainings and own.read_or_nothing(FILE, 0, 0).size),
        }

    def curves(self, key: str, axis: str = "", known: str = "") -> dict[str, Any]:
        """Return a run's curves, without their points if `known` is their present version."""
        if axis and axis not in AXES:
            raise unknown("axis", axis, AXES)
        folder, curves = self._with_metrics(key), self._curves_of(key)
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
        entry, status = self.catalog.find(key)
        if status.state != "running":
            return {"workers": [], "note": ""}
        if not entry.job:
            return {"workers": [], "note": "It is not in the index, so its driver cannot be asked."}
        try:  # `status` would show a driver that cannot be reached as one with no workers.
            return Tracker(entry).ask("status") | {"note": ""}
        except RovingError as error:
            return {"workers": [], "note": str(error)}

    def events(self, key: str) -> dict[str, Any]:
        entry, status = self.catalog.find(key)
        if status.state == "unknown" and not entry.has_folder_here:
            return _history(entry, status, "Its driver's own events cannot be read just now.")
        try:
            return _history(entry, status, self.folder(key))
        except RovingError as error:
            return _history(entry, status, str(error))

    def record(self, key: str) -> dict[str, Any]:
        folder = self.folder(key)
        return {"record": folder.record(), "note": folder.note}

    def files(self, key: str, below: str = "") -> dict[str, Any]:
        folder = self.folder(key)
        files, has_more = folder.files(below)
        listed = [
            msgspec.structs.asdict(f) | {"kind": kind_of(f.name), "url": self._link(key, f.name)}
            for f in files
        ]
        cut = f"The folder has more files than these {len(files):,}." if has_more else ""
        return {"files": listed, "note": folder.note or cut}

    def stop(self, key: str) -> dict[str, Any]:
        Tracker(self.catalog.find(key).entry).stop()
        self.catalog.expire()
        return {}

    def scale(self, key: str, workers: int) -> dict[str, Any]:
        Run._of(Tracker(self.catalog.find(key).entry)).scale(workers)
        return {}

    def submit(self, filled: form.Form) -> dict[str, Any]:
        self._submission.warnings = warnings = list[str]()
        notice.cache_clear()  # Otherwise only the first submission would get a warning.
        run = form.send(filled, self.catalog.is_going)
        return {
            "name": run.name,
            "key": self.catalog.key_of(run._tracker.entry.id),
            "warnings": warnings,
        }

    def _collect_warning(self, level: str, text: str) -> None:
        """Keep a submission's warnings for the page, whose user is not watching the terminal."""
        if level == "warning" and hasattr(self._submission, "warnings"):
            self._submission.warnings.append(text)

    def _link(self, key: str, name: str) -> str:
        query = urlencode({"name": name, "signature": signature(self._token, key, name)})
        return f"files/{key}?{query}"


def _figures(record: Record | None, latest: Latest) -> list[tuple[str, str]]:
    """Return the label and the text of each figure that stands beside a run's result."""
    figures = []
    if record and record.algorithm:
        won = (record.result or latest).get("win_rate")
        if is_drawable(won):
            figures.append(("Won against random play", f"{won:.1%}"))
        if steps := latest.get("steps"):
            figures.append(("Steps", f"{steps:,.0f}"))
    return figures


def _hours(survey: Survey) -> str:
    return "" if survey.core_hours is None else describe_hours(survey.core_hours, survey.gpu_hours)


# A run's events.


class RunEvent(msgspec.Struct):
    """A line of a run's Events tab."""

    time: float | None
    """The Unix time, or None for the present state and for an end that recorded no time."""
    level: str
    text: str


def _driver_events(folder: Folder) -> tuple[list[RunEvent], str]:
    """Read the driver's `events.jsonl`. Returns its events, and a note if some are left out."""
    size, tail = folder.read_or_nothing("events.jsonl", -_TAIL_BYTES, _TAIL_BYTES)
    events = []
    for line in tail.split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            events.append(msgspec.json.decode(line, type=RunEvent))
    note = f"Only the last {len(events):,} of the driver's events are shown."
    return events, note if size > len(tail) else folder.note


def _history(entry: Entry, status: PolledStatus, folder: Folder | str) -> dict[str, Any]:
    """Return a run's submission, its driver's events and its present state, newest first.

    If the folder cannot be reached, `folder` is the reason, and the rest is still returned.
    """
    events: list[RunEvent] = []
    note, record = folder if isinstance(folder, str) else "", None
    if isinstance(folder, Folder):
        try:
            events, note = _driver_events(folder)
            record = None if status.state in LIVE else folder.record()
        except RovingError as error:
            note = str(error)
    began = f"Submitted to {entry.target}." if entry.id else "Its folder was made."
    if events and status.reason and status.reason in events[-1].text:
        status = status._replace(reason="")
    # A folder that is used again keeps its predecessor's events.
    earlier = sum((event.time or math.inf) < entry.created for event in events) if entry.id else 0
    events.insert(earlier, RunEvent(entry.created or None, "info", began))
    events += _status_events(status, record)
    return {"events": events[::-1], "note": note}


def _status_events(status: PolledStatus, record: Record | None) -> list[RunEvent]:
    if status.state == "checking":
        return []
    words = {"unknown": "Its state is unknown", "pending": "Pending"}
    text = words.get(status.state, status.state.capitalize())
    if status.host and status.state == "running":
        text += f" on {status.host}"
    if status.exit_status:
        text += f" with status {status.exit_status}"
    text += f": {status.reason}" if status.reason and status.state in LIVE else f". {status.reason}"
    ended = None
    if record and record.state == status.state:
        with contextlib.suppress(ValueError):
            ended = datetime.fromisoformat(record.updated).timestamp()
    return [RunEvent(ended, _LEVELS.get(status.state, "warning"), text.strip())]
