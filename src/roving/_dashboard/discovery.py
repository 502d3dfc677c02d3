"""Find runs and sweeps in the index and under ./runs, and read what each run came to."""

import contextlib
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from roving._dashboard import curves
from roving._dashboard.background import BackgroundReader
from roving._dashboard.results import Facts, Latest, as_part_of, facts_in, facts_of, latest_in
from roving._dashboard.storage import MAY_CHANGE, NO_FOLDER, Folder, FolderInJob
from roving._errors import RovingError
from roving._runner import trainings
from roving._runs import index, sweep_record
from roving._runs.files import RUNS
from roving._runs.index import Entry
from roving._runs.record import Record
from roving._runs.tracker import Tracker
from roving._sweeps.curves import copy_results
from roving._sweeps.results import training_within

_DEEPEST = 3
_SIGNS_OF_A_RUN = "run.json", curves.FILE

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
        self._remote: dict[str, BackgroundReader[Facts]] = defaultdict(BackgroundReader)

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

    def facts(self, entry: Entry, state: str) -> Facts:
        """Return a run's facts, as far as they are known without waiting for a cluster."""
        path = os.path.join(os.path.dirname(entry.local), sweep_record.FILE)
        facts, sweep = self._own_facts(entry, state), entry.sweep and self._sweep(path)
        return as_part_of(sweep, entry, facts) if sweep else facts

    def _own_facts(self, entry: Entry, state: str) -> Facts:
        if not (entry.has_folder_here or entry.is_fetched):
            return self._remote_facts(entry, state)
        if not Tracker(entry).owns_metrics(None):
            return facts_of(None, {}, entry.command)
        folder, record = entry.local, self._readable_record(entry.local)
        command = [] if record and record.algorithm else entry.command
        if len(found := trainings.find(folder, entry.id, entry.home)) == 1:
            record = self._readable_record(folder := next(iter(found)))
        return facts_of(record, self._latest(f"{folder}/{curves.FILE}") or {}, command)

    def _remote_facts(self, entry: Entry, state: str) -> Facts:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(entry.facts, Facts)
        ask, has_ended = None, state not in MAY_CHANGE
        if state == "running" and entry.folder:
            ask = partial(_facts_in_job, entry)
        elif has_ended and entry.keeps_folder and not entry.is_lost:
            ask = partial(_store_facts, entry)
        known = self._remote[entry.target].latest(entry.id, ask, has_ended).value
        return known or facts_in(NO_FOLDER, entry)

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


def _facts_in_job(entry: Entry) -> Facts:
    folder = FolderInJob(entry.folder, Tracker(entry).drivers, entry.job)
    return facts_in(folder.with_metrics(folder.survey(entry)), entry)


def _store_facts(entry: Entry) -> Facts:
    """Read an ended run's facts, and keep them in the index."""
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        copy_results(run := Tracker(entry), Path(scratch))
        facts = facts_in(Folder(str(training_within(Path(scratch)) or scratch)), entry)
    run.update(facts=msgspec.to_builtins(facts))
    return facts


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
