"""Finding runs, in the index and under ./runs, and reading again only what has changed."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from roving._dashboard import curves
from roving._dashboard.columns import as_object
from roving._dashboard.poller import Sight
from roving._dashboard.storage import Folder
from roving._errors import RovingError
from roving._runs import index, tracker
from roving._runs.files import RUNS
from roving._runs.index import Entry
from roving._runs.lease import attempts, live_holder
from roving._runs.record import Record
from roving._runs.tracker import Tracker

_DEEPEST = 3
_TAIL_BYTES = 8192
_SIGNS_OF_A_RUN = "run.json", curves.FILE

_T = TypeVar("_T")


class Headline(NamedTuple):
    """The latest value of the metric that most likely matters."""

    metric: str
    value: float | None


class _Unchanged(Generic[_T]):
    """What was made of a file, for as long as the file is the same and is still asked about."""

    def __init__(self, read: Callable[[str], _T]) -> None:
        self._read = read
        self._known: dict[str, tuple[object, _T]] = {}
        self._earlier: dict[str, tuple[object, _T]] = {}

    def __call__(self, path: str) -> _T | None:
        try:
            facts = os.stat(path)
        except OSError:
            return None
        sign = facts.st_ino, facts.st_size, facts.st_mtime_ns
        known = self._known.get(path) or self._earlier.get(path)
        self._known[path] = known if known and known[0] == sign else (sign, self._read(path))
        return self._known[path][1]

    def age(self) -> None:
        self._earlier, self._known = self._known, {}


class Discovery:
    def __init__(self) -> None:
        self._runs = os.path.abspath(RUNS)
        self._entry = _Unchanged(lambda path: index.load(Path(path).stem))
        self._record = _Unchanged(_record_at)
        self._headline = _Unchanged(_headline_at)

    def entries(self) -> list[Entry]:
        """Oldest first. A folder that is not in the index has no `id`."""
        for cache in (self._entry, self._record, self._headline):
            cache.age()
        paths = (item.path for item in _inside(index._folder()) if item.name.endswith(".json"))
        indexed = list(filter(None, map(self._entry, paths)))
        taken = {entry.local for entry in indexed}
        others = map(self._entry_for, _run_folders(self._runs, taken, _DEEPEST))
        return sorted([*indexed, *others], key=lambda entry: entry.created)

    def headline(self, entry: Entry) -> Headline | None:
        is_its_own = entry.has_folder_here and Tracker(entry).owns_metrics(None)
        return self._headline(f"{entry.local}/{curves.FILE}") if is_its_own else None

    def sight_of_folder(self, entry: Entry) -> Sight:
        """A killed driver leaves `running` in its record, so only its lease is believed."""
        record, folder = self._record(f"{entry.local}/run.json"), Path(entry.local)
        if isinstance(record, str):
            return Sight("unknown", record)
        if not record:
            return Sight("unknown", "It has no readable run.json to say whether it is running.")
        if record.state == "running":
            with contextlib.suppress(RovingError):
                if holder := live_holder(folder):
                    return Sight("running", host=holder.host)
                if attempts(folder):
                    return Sight(*_facts(record))
            doubt = "Its run.json says running, but it has no lease, and no job that is known here."
            return Sight("unknown", f"{doubt} It was killed, or was started from elsewhere.")
        return Sight(*_facts(record))

    def _entry_for(self, folder: str) -> Entry:
        found = self._record(f"{folder}/run.json")
        record, created = found if isinstance(found, Record) else None, 0.0
        with contextlib.suppress(OSError, ValueError):
            said = record and record.created
            created = datetime.fromisoformat(said).timestamp() if said else os.path.getmtime(folder)
        return Entry(
            name=folder[len(self._runs) + 1 :].encode(errors="replace").decode(),
            id="",
            created=created,
            command=record.command if record else [],
            target="",
            local=folder,
            is_local=True,
        )


def _facts(record: Record) -> tuple[str, str, int | None]:
    ending = tracker.judge(None, record)
    return ending.state, ending.reason, ending.exit_status


def _inside(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as items:
            return [item for item in items if not item.name.startswith(".")]
    except OSError:
        return []


def _run_folders(parent: str, taken: set[str], depth: int) -> Iterator[str]:
    for item in _inside(parent):
        if item.path in taken:
            continue
        if any(os.path.exists(f"{item.path}/{name}") for name in _SIGNS_OF_A_RUN):
            yield item.path
        elif depth > 1 and item.is_dir(follow_symlinks=False):
            yield from _run_folders(item.path, taken, depth - 1)


def _record_at(path: str) -> Record | str | None:
    """Text is why it cannot be read."""
    try:
        return Folder(os.path.dirname(path)).record()
    except RovingError as error:
        return str(error)


def _headline_at(path: str) -> Headline | None:
    try:
        tail = Folder(os.path.dirname(path)).read(curves.FILE, -_TAIL_BYTES, _TAIL_BYTES).data
    except RovingError:
        return None
    latest: dict[str, object] = {}
    for line in reversed(tail.split(b"\n")[:-1]):
        latest = (as_object(line) or {}) | latest
        if curves.OF_MOST_INTEREST[0] in latest:
            break
    numbers = {k: v for k, v in latest.items() if v is None or isinstance(v, int | float)}
    for metric in curves.by_interest(numbers.keys() - curves.AXES, list(numbers))[:1]:
        value = numbers[metric]
        return Headline(metric, value if curves.is_drawable(value) else None)
    return None
