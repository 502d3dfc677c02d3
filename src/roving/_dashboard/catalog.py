"""Every run, and how it stands, as the page lists them."""

import contextlib
import hashlib
import os
import shlex
import threading
import time
from collections import defaultdict
from typing import Any, NamedTuple

from roving._dashboard.discovery import Discovery
from roving._dashboard.poller import LIVE, Lookout, Sight
from roving._dashboard.storage import Missing
from roving._errors import RovingError
from roving._runs.files import RUNS
from roving._runs.index import Entry
from roving._runs.tracker import Tracker

DISK = "the disk"
_SECONDS_FOR_FIRST_ANSWERS = 0.3
_SECONDS_BETWEEN_SCANS = 1.0
_COMMAND_IN_A_LIST = 200


class Found(NamedTuple):
    entry: Entry
    sight: Sight


class Catalog:
    def __init__(self) -> None:
        self._discovery = Discovery()
        self._entries: dict[str, Entry] = {}
        self._lookouts: dict[str, Lookout] = {}
        self._lock = threading.Lock()
        self._next_scan = 0.0

    def listing(self) -> dict[str, Any]:
        """Newest first."""
        with self._lock:
            self._scan()
            entries, lookouts = self._entries, self._lookouts
        deadline = time.monotonic() + _SECONDS_FOR_FIRST_ANSWERS
        for lookout in lookouts.values():
            lookout.wait(deadline)
        with self._lock:
            rows = [self._row(key, entry) for key, entry in reversed(entries.items())]
        for row in rows:
            row["command"] = row["command"][:_COMMAND_IN_A_LIST]
        troubles = {target: each.trouble for target, each in lookouts.items() if each.trouble}
        return {"runs": rows, "troubles": troubles}

    def overview(self, key: str) -> dict[str, Any]:
        entry, sight = self.find(key)
        with self._lock:
            row = self._row(key, entry)
        is_kept = not entry.is_only_in_job
        return row | {
            "host": sight.host,
            "whole_command": shlex.join(entry.command),
            "folder": entry.shown_folder if is_kept else "",
            "is_local": entry.has_folder_here,
            "has_job": bool(entry.job),
            "is_stopping": entry.was_asked_to_stop and sight.state in LIVE,
        }

    def find(self, key: str) -> Found:
        with self._lock:
            if key not in self._entries or time.monotonic() > self._next_scan:
                self._scan()
            if not (entry := self._entries.get(key)):
                raise Missing("This run is neither in the index nor under ./runs any more.")
            lookout = self._lookouts.get(entry.target) if entry.id and not entry.ending else None
        if lookout:
            lookout.favour(entry)
            lookout.wait(time.monotonic() + _SECONDS_FOR_FIRST_ANSWERS)
        with self._lock:
            return Found(entry, self._sight(entry))

    def lane_of_files(self, key: str) -> str:
        """What a read would wait for. This itself never waits."""
        entry = self._entries.get(key)
        return entry.target if entry and not entry.has_folder_here else DISK

    def lane_of_job(self, key: str) -> str:
        entry = self._entries.get(key)
        return entry.target if entry and entry.job else DISK

    def key_of(self, run_id: str) -> str | None:
        with self._lock:
            self._scan()
            return next((key for key, entry in self._entries.items() if entry.id == run_id), None)

    def is_going(self, target: str, name: str) -> bool:
        """Whether this project has such a run. It asks the engine, since a sight may be old."""
        wanted = target, os.path.abspath(os.path.join(RUNS, name))
        with self._lock:
            self._scan()
            entries = [e for e in self._entries.values() if (e.target, e.local) == wanted]
        with contextlib.suppress(RovingError):  # Submitting will meet the same trouble, and say so.
            return any(Tracker(entry).is_live() for entry in entries)
        return False

    def expire(self) -> None:
        self._next_scan = 0.0

    def _scan(self) -> None:
        entries: dict[str, Entry] = {}
        unended = defaultdict(list)
        for entry in self._discovery.entries():
            # By its folder, so that a link outlives a resumption, and `clean --forget`.
            key = hashlib.sha256(os.fsencode(entry.local)).hexdigest()[:12]
            entries[entry.id if key in entries else key] = entry
            if entry.id and not entry.ending:
                unended[entry.target].append(entry)
        self._entries = entries
        self._lookouts = {name: self._lookouts.get(name) or Lookout(name) for name in unended}
        for target, lookout in self._lookouts.items():
            lookout.watch(unended[target])
        self._next_scan = time.monotonic() + _SECONDS_BETWEEN_SCANS

    def _sight(self, entry: Entry) -> Sight:
        if ending := entry.ending:
            return Sight(ending.state, ending.reason, ending.exit_status)
        if not entry.id:
            return self._discovery.sight_of_folder(entry)
        if lookout := self._lookouts.get(entry.target):
            return lookout.sight(entry)
        latest = next((e for e in self._entries.values() if e.id == entry.id), None)
        return self._sight(latest) if latest and latest.ending else Sight("checking")

    def _row(self, key: str, entry: Entry) -> dict[str, Any]:
        sight = self._sight(entry)._asdict()
        del sight["host"]
        return {
            "key": key,
            "name": entry.name,
            "target": entry.target,
            "parameters": os.path.basename(entry.local) if entry.sweep else "",
            "created": entry.created,
            "command": _as_typed(entry.command),
            "headline": self._discovery.headline(entry),
            **sight,
        }


def _as_typed(command: list[str]) -> str:
    """The path that a shell found for the program would crowd out its arguments."""
    if command and os.path.isabs(command[0]):
        command = [os.path.basename(command[0]), *command[1:]]
    return shlex.join(command)
