"""What the page can ask about runs, and do to them. Any of it may wait for an engine."""

import functools
import os
import threading
from typing import Any
from urllib.parse import urlencode

from roving._dashboard import downloads, events, form
from roving._dashboard.catalog import Catalog
from roving._dashboard.curves import Curves
from roving._dashboard.folders import Folder
from roving._dashboard.guard import signature
from roving._dashboard.whereabouts import Whereabouts
from roving._errors import RovingError
from roving._notices import chroniclers, notice
from roving._runs.run import Run
from roving._runs.tracker import Tracker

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
            return events.history(entry, sight, "Its driver's own events cannot be read just now.")
        try:
            return events.history(entry, sight, self.folder(key))
        except RovingError as error:
            return events.history(entry, sight, str(error))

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
