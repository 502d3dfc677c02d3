"""Find runs and sweeps in the index and under ./runs, and read what each run came to."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from roving._dashboard import curves
from roving._dashboard.results import Facts, Latest, as_part_of, facts_in, facts_of, latest_in
from roving._dashboard.storage import Folder
from roving._errors import RovingError
from roving._runner import trainings
from roving._runs import index, sweep_record
from roving._runs.files import RUNS
from roving._runs.index import Entry
from roving._runs.record import Record
from roving._runs.tracker import Tracker
from roving.backends import Gone, storage_session

_DEEPEST = 3
_SIGNS_OF_A_RUN = "run.json", curves.FILE
_SECONDS_AFTER_A_FAILURE = 60

_T = TypeVar("_T")


def signature_of(path: str) -> tuple[int, int, int] | None:
    """Return what changes whenever a file does, or None if there is no such file."""
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


class FileCache(Generic[_T]):
    """Caches what `read` makes of each file, while the file is unchanged and still asked about."""

    def __init__(self, read: Callable[[str], _T], seconds: float = 60) -> None:
        self._read, self._seconds = read, seconds
        self._known: dict[str, tuple[object, _T]] = {}
        self._earlier: dict[str, tuple[object, _T]] = {}
        self._aged = time.monotonic()

    def __call__(self, path: str) -> _T | None:
        if not (signature := signature_of(path)):
            return None
        if time.monotonic() > self._aged + self._seconds:
            self._earlier, self._known, self._aged = self._known, {}, time.monotonic()
        known = self._known.get(path) or self._earlier.get(path)
        if not known or known[0] != signature:
            known = signature, self._read(path)
        self._known[path] = known
        return known[1]


class Discovery:
    """Finds runs, and reads again only the files that have changed."""

    def __init__(self) -> None:
        self._runs = os.path.abspath(RUNS)
        self._entry = FileCache(lambda path: index.load(Path(path).stem))
        self._record = FileCache(_record_at)
        self._latest = FileCache(_latest_at)
        self._sweep = FileCache(_sweep_at)
        self._remote: dict[str, RemoteFacts] = {}

    def scan(self) -> tuple[list[Entry], dict[str, str]]:
        """Return every run, oldest first, and each sweep's name by its folder.

        A run whose folder is not in the index has no `id`.
        """
        paths = (item.path for item in _inside(index._folder()) if item.name.endswith(".json"))
        indexed = list(filter(None, map(self._entry, paths)))
        sweeps = {os.path.dirname(entry.local): entry.sweep for entry in indexed if entry.sweep}
        # Without its record a sweep has no table, so its runs are listed by themselves.
        sweeps = {k: name for k, name in sweeps.items() if self._sweep(f"{k}/{sweep_record.FILE}")}
        folders = list(self._run_folders(self._runs, {e.local for e in indexed}, sweeps, _DEEPEST))
        others = (self._entry_for(path, sweeps.get(os.path.dirname(path), "")) for path in folders)
        return sorted([*indexed, *others], key=lambda entry: entry.created), sweeps

    def record(self, folder: str) -> Record | str | None:
        """Return a folder's record, or the reason why it cannot be read."""
        return self._record(f"{folder}/run.json")

    def facts(self, entry: Entry, has_ended: bool) -> Facts:
        """Return a run's facts, as far as they are known without waiting for a cluster."""
        path = os.path.join(os.path.dirname(entry.local), sweep_record.FILE)
        facts, sweep = self._own_facts(entry, has_ended), entry.sweep and self._sweep(path)
        return as_part_of(sweep, entry, facts) if sweep else facts

    def _own_facts(self, entry: Entry, has_ended: bool) -> Facts:
        if not (entry.has_folder_here or entry.is_fetched):
            return self._remote.setdefault(entry.target, RemoteFacts()).of(entry, has_ended)
        if not Tracker(entry).owns_metrics(None):
            return facts_of(None, {}, entry.command)
        folder, record = entry.local, self._readable_record(entry.local)
        command = [] if record and record.algorithm else entry.command
        if len(found := trainings.find(folder, entry.id, entry.home)) == 1:
            record = self._readable_record(folder := next(iter(found)))
        return facts_of(record, self._latest(f"{folder}/{curves.FILE}") or {}, command)

    def _readable_record(self, folder: str) -> Record | None:
        return record if isinstance(record := self.record(folder), Record) else None

    def _run_folders(
        self, parent: str, taken: set[str], sweeps: dict[str, str], depth: int
    ) -> Iterator[str]:
        """Yield the run folders that are not `taken`, and add to `sweeps` on the way."""
        for item in _inside(parent):
            if item.path in taken:
                continue
            if is_run := any(os.path.exists(f"{item.path}/{name}") for name in _SIGNS_OF_A_RUN):
                yield item.path
            if self._sweep(f"{item.path}/{sweep_record.FILE}") and depth > 0:
                sweeps.setdefault(item.path, self._name_of(item.path))
                yield from self._run_folders(item.path, taken, sweeps, 0)
            elif not is_run and depth > 1 and item.is_dir(follow_symlinks=False):
                yield from self._run_folders(item.path, taken, sweeps, depth - 1)

    def _name_of(self, folder: str) -> str:
        return folder[len(self._runs) + 1 :].encode(errors="replace").decode()

    def _entry_for(self, folder: str, sweep: str) -> Entry:
        record, created = self._readable_record(folder), 0.0
        with contextlib.suppress(OSError, ValueError):
            said = record and record.created
            created = datetime.fromisoformat(said).timestamp() if said else os.path.getmtime(folder)
        return Entry(
            name=record.name if sweep and record else self._name_of(folder),
            id="",
            created=created,
            command=record.command if record else [],
            target="",
            local=folder,
            is_local=True,
            sweep=sweep,
        )


class RemoteFacts:
    """Reads the facts of one target's ended runs in the background, and keeps them in the index.

    On Kubernetes a read takes a pod, so each run is read once, and those that wait share one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wanted: dict[str, Entry] = {}
        self._not_before: dict[str, float] = {}

    def of(self, entry: Entry, has_ended: bool) -> Facts:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(entry.facts, Facts)
        is_due = time.monotonic() > self._not_before.get(entry.id, -math.inf)
        if is_due and has_ended and entry.keeps_folder and not entry.is_lost:
            with self._lock:
                if not self._wanted:
                    threading.Thread(
                        target=self._read_all, name="roving-facts", daemon=True
                    ).start()
                self._wanted[entry.id], self._not_before[entry.id] = entry, math.inf
        return facts_of(None, {}, [] if entry.is_training else entry.command)

    def _read_all(self) -> None:
        with contextlib.suppress(Exception), storage_session():
            while True:
                with self._lock:
                    entry = next(iter(self._wanted.values()))
                try:
                    _store_facts(Tracker(entry))
                except Gone:
                    pass
                except Exception:  # Engines' own clients raise what they like.
                    self._not_before[entry.id] = time.monotonic() + _SECONDS_AFTER_A_FAILURE
                with self._lock:
                    del self._wanted[entry.id]
                    if not self._wanted:
                        return


def _store_facts(run: Tracker) -> None:
    with run.reading("run.json") as record, run.reading(curves.FILE) as metrics:
        with contextlib.suppress(FileNotFoundError):
            metrics.rename(record.with_name(curves.FILE))
        run.update(facts=msgspec.to_builtins(facts_in(Folder(str(record.parent)), run.entry)))


def _inside(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as items:
            return [item for item in items if not item.name.startswith(".")]
    except OSError:
        return []


def _record_at(path: str) -> Record | str | None:
    try:
        return Folder(os.path.dirname(path)).record()
    except RovingError as error:
        return str(error)


def _latest_at(path: str) -> Latest:
    try:
        return latest_in(Folder(os.path.dirname(path)))
    except RovingError:
        return {}


def _sweep_at(path: str) -> dict[str, Any]:
    try:
        return sweep_record.read(Path(path).parent)
    except RovingError:
        return {}
