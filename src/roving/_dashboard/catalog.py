"""The list of runs, each with its status.

`Catalog` gives a key to each run and sweep that `Discovery` finds, and a `StatusPoller` to each
target that has runs which have not ended.
"""

import contextlib
import hashlib
import math
import os
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from roving._dashboard.discovery import Discovery
from roving._dashboard.results import Facts, without_path
from roving._dashboard.storage import Missing
from roving._errors import RovingError, Unreachable
from roving._runs.files import RUNS
from roving._runs.index import Entry
from roving._runs.lease import attempts, live_holder
from roving._runs.status import LIVE, judge
from roving._runs.tracker import Tracker

SECONDS_OF_SILENCE = 5.0
_SECONDS_OF_INTEREST = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0
_PAUSE_HERE = 0.5
_STALE_SECONDS = 45

DISK = "the disk"
"""What stands for a target when a call waits only on this machine's files."""
_SECONDS_FOR_FIRST_ANSWERS = 0.3
_SECONDS_BETWEEN_SCANS = 1.0
COMMAND_IN_A_LIST = 200
_NO_LEASE = (
    "Its run.json says running, but it has no lease, and no job that is known here. "
    "It was killed, or was started from elsewhere."
)


class PolledStatus(NamedTuple):
    state: str
    """A run's; or `checking` before the first answer, and `unknown` while there is none."""
    reason: str = ""
    exit_status: int | None = None
    host: str = ""
    as_of: float | None = None
    """When the engine said so, if that is long enough ago to matter."""
    last_state: str = ""


class _Watched:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.status = PolledStatus("checking")
        self.problem = ""
        self.asked = self.seen = self.changed = self.opened = self.due = 0.0


class StatusPoller:
    """Learns how one target's runs stand, in the background, so that no request waits for it.

    One thread asks about one run at a time, and only while a page is open. It asks less often the
    longer a run has stood as it is, and never again once it has ended.
    """

    def __init__(self, target: str) -> None:
        self._target = target
        self._watched: dict[str, _Watched] = {}
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._wanted = 0.0
        self._asking_since = math.inf
        self._outage = ""

    @property
    def trouble(self) -> str:
        if self._outage:
            return self._outage
        is_silent = time.time() - self._asking_since > SECONDS_OF_SILENCE
        return f"{self._target} is not answering." if is_silent else ""

    def watch(self, entries: Iterable[Entry]) -> None:
        """Watch these runs and no others, and start to ask about those that are due."""
        with self._lock:
            self._watched = {e.id: self._watched.get(e.id) or _Watched(e) for e in entries}
            self._wanted = time.time()
            if self._idle.is_set() and self._next():
                self._idle.clear()
                threading.Thread(target=self._ask_all, name="roving-poller", daemon=True).start()

    def prioritise(self, entry: Entry) -> None:
        """Ask about a run sooner and before the others, since its page is open."""
        if (watched := self._watched.get(entry.id)) and watched.due < math.inf:
            watched.opened = time.time()
            watched.due = min(watched.due, watched.asked + _SHORTEST_PAUSE)

    def wait(self, deadline: float) -> None:
        """Wait for a quick engine's first answers, also after a pause. The rest can come later."""
        long_ago = time.time() - SECONDS_OF_SILENCE
        is_new = any(watched.due < long_ago for watched in self._watched.values())
        if is_new and not self._outage and time.time() - self._asking_since < 1:
            self._idle.wait(max(0, deadline - time.monotonic()))

    def status(self, entry: Entry) -> PolledStatus:
        watched, now = self._watched.get(entry.id) or _Watched(entry), time.time()
        status = watched.status
        # On SSH one host may be down while the rest answer, so a fresh answer still counts.
        is_overdue = now > watched.due + SECONDS_OF_SILENCE
        if problem := watched.problem or (self.trouble if is_overdue else ""):
            last_state = status.state if watched.seen else ""
            return PolledStatus(
                "unknown", problem, as_of=watched.seen or None, last_state=last_state
            )
        is_stale = status.state in LIVE and now - watched.seen > _STALE_SECONDS
        return status._replace(as_of=watched.seen) if is_stale else status

    def _next(self) -> _Watched | None:
        now = time.time()
        due = [watched for watched in self._watched.values() if watched.due <= now]
        if not due or now - self._wanted > _SECONDS_OF_INTEREST:
            return None
        return min(due, key=lambda w: (now - w.opened > _SECONDS_OF_INTEREST, w.due))

    def _ask_all(self) -> None:
        while True:
            with self._lock:
                if not (watched := self._next()):
                    self._idle.set()
                    return
            self._ask(watched)

    def _ask(self, watched: _Watched) -> None:
        is_here = False
        self._asking_since = watched.asked = time.time()
        try:
            is_here = watched.entry.backend_class.is_here
            summary = Tracker(watched.entry).summary()
        except Exception as error:  # Engines' own clients raise what they like.
            is_ours = isinstance(error, RovingError)
            watched.problem = str(error) if is_ours else f"{type(error).__name__}: {error}"
            self._outage = watched.problem if isinstance(error, Unreachable) else ""
            watched.due = time.time() + 2 * _SHORTEST_PAUSE
        else:
            status = PolledStatus(summary.state, summary.reason, summary.exit_status, summary.host)
            watched.seen = time.time()
            if status != watched.status:
                watched.status, watched.changed = status, watched.seen
            watched.problem = self._outage = ""
            pause = min(max((watched.seen - watched.changed) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            watched.due = watched.seen + (_PAUSE_HERE if is_here else pause)
            if status.state not in LIVE:
                watched.due = math.inf
        self._asking_since = math.inf
        if not is_here:  # The whole site shares this engine.
            time.sleep(_SHORTEST_PAUSE if self._outage else min(time.time() - watched.asked, 1))


class FoundRun(NamedTuple):
    """A run's entry in the index, and its latest status."""

    entry: Entry
    status: PolledStatus


class FoundSweep(NamedTuple):
    """A sweep's folder, and those of its points that have a run, by their keys."""

    name: str
    folder: str
    runs: dict[str, FoundRun]


class Catalog:
    """Every run by its key. It is safe to call from any thread."""

    def __init__(self) -> None:
        self._discovery = Discovery()
        self._entries: dict[str, Entry] = {}
        self._sweeps: dict[str, str] = {}
        self._had_folders: set[str] = set()
        self._pollers: dict[str, StatusPoller] = {}
        self._lock = threading.Lock()
        self._next_scan = 0.0

    def listing(self, columns: Sequence[str] = ()) -> dict[str, Any]:
        """Return a row for each run outside a sweep, newest first, and any target's trouble.

        A column is `setting:KEY` or `metric:LABEL`. A row has values only for those asked for.
        """
        with self._lock:
            self._scan()
            entries, pollers = self._entries, self._pollers
        deadline = time.monotonic() + _SECONDS_FOR_FIRST_ANSWERS
        for poller in pollers.values():
            poller.wait(deadline)
        rows, offered = [], dict[str, Any]()
        with self._lock:
            for key, entry in reversed(entries.items()):
                if not self._sweep_of(entry):
                    row, facts = self._row(key, entry)
                    offered |= (values := facts.columns())
                    row["values"] = {name: values[name] for name in columns if name in values}
                    rows.append(row | {"command": row["command"][:COMMAND_IN_A_LIST]})
        troubles = {target: each.trouble for target, each in pollers.items() if each.trouble}
        return {"runs": rows, "columns": list(offered), "troubles": troubles}

    def sweeps(self) -> dict[str, FoundSweep]:
        """Return every sweep by its key."""
        with self._lock:
            if time.monotonic() > self._next_scan:
                self._scan()
            runs: dict[str, dict[str, FoundRun]] = defaultdict(dict)
            for key, entry in self._entries.items():
                if folder := self._sweep_of(entry):
                    runs[folder][key] = FoundRun(entry, self._status(entry))
            return {
                _key_for(folder): FoundSweep(name, folder, runs[folder])
                for folder, name in self._sweeps.items()
            }

    def overview(self, key: str) -> dict[str, Any]:
        """Return one run's row, with the details that its own page shows."""
        entry, status = self.find(key)
        with self._lock:
            row, facts = self._row(key, entry)
            script = self._script_of(entry)
        is_kept = not entry.is_only_in_job
        sweep = self._sweep_of(entry)
        return row | {
            "settings": facts.settings,
            "sweep": {"key": _key_for(sweep), "name": entry.sweep} if sweep else None,
            "whole_command": shlex.join(entry.command),
            "folder": entry.shown_folder if is_kept else "",
            "is_local": entry.has_folder_here,
            "script": script,
            "never_started": _never_started(entry, status.state),
            "has_job": bool(entry.job) or entry.is_waiting,
            "is_stopping": entry.was_asked_to_stop and status.state in LIVE,
        }

    def overviews(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the overview of each of these runs that is still there, by its key."""
        found = {}
        for key in keys:
            with contextlib.suppress(Missing):
                found[key] = self.overview(key)
        return found

    def find(self, key: str) -> FoundRun:
        with self._lock:
            if key not in self._entries or time.monotonic() > self._next_scan:
                self._scan()
            if not (entry := self._entries.get(key)):
                raise Missing(
                    "Its folder has been deleted or moved, or `roving clean --forget` has dropped "
                    "it from the index."
                )
            poller = self._pollers.get(entry.target) if entry.id and not entry.ending else None
        if poller:
            poller.prioritise(entry)
            poller.wait(time.monotonic() + _SECONDS_FOR_FIRST_ANSWERS)
        with self._lock:
            return FoundRun(entry, self._status(entry))

    def target_of_files(self, key: str) -> str:
        """Return the target that reading a run's files would wait for. This never waits itself."""
        entry = self._entries.get(key.partition("~")[0])
        return entry.target if entry and not entry.has_folder_here else DISK

    def target_of_job(self, key: str) -> str:
        entry = self._entries.get(key)
        return entry.target if entry and entry.job else DISK

    def key_of(self, run_id: str) -> str | None:
        with self._lock:
            self._scan()
            return next((key for key, entry in self._entries.items() if entry.id == run_id), None)

    def is_going(self, target: str, name: str) -> bool:
        """Whether this project has a live run of this name. It asks the target, not the poller."""
        wanted = target, os.path.abspath(os.path.join(RUNS, name))
        with self._lock:
            self._scan()
            entries = [e for e in self._entries.values() if (e.target, e.local) == wanted]
        with contextlib.suppress(RovingError):  # Submitting will meet the same trouble, and say so.
            return any(Tracker(entry).is_live() for entry in entries)
        return False

    def expire(self) -> None:
        """Make the next lookup scan for runs again."""
        self._next_scan = 0.0

    def _scan(self) -> None:
        entries: dict[str, Entry] = {}
        unended = defaultdict(list)
        found, self._sweeps = self._discovery.scan()
        for entry in found:
            key = _key_for(entry.local)
            entries[entry.id if key in entries else key] = entry
            if entry.id and not entry.ending:
                unended[entry.target].append(entry)
        self._entries = entries
        self._pollers = {name: self._pollers.get(name) or StatusPoller(name) for name in unended}
        for target, poller in self._pollers.items():
            poller.watch(unended[target])
        self._next_scan = time.monotonic() + _SECONDS_BETWEEN_SCANS

    def _sweep_of(self, entry: Entry) -> str:
        """Return the folder of the listed sweep that a run belongs to, if there is one."""
        folder = os.path.dirname(entry.local) if entry.sweep else ""
        return folder if folder in self._sweeps else ""

    def _status(self, entry: Entry) -> PolledStatus:
        if ending := entry.ending:
            return PolledStatus(ending.state, ending.reason, ending.exit_status)
        if not entry.id:
            return self._status_of_folder(entry)
        if poller := self._pollers.get(entry.target):
            return poller.status(entry)
        latest = next((e for e in self._entries.values() if e.id == entry.id), None)
        return self._status(latest) if latest and latest.ending else PolledStatus("checking")

    def _status_of_folder(self, entry: Entry) -> PolledStatus:
        """Return the status of a run that is not in the index.

        A killed driver leaves `running` in its record, so only its lease is believed.
        """
        record, folder = self._discovery.record(entry.local), Path(entry.local)
        if isinstance(record, str):
            return PolledStatus("unknown", record)
        if not record:
            return PolledStatus(
                "unknown", "It has no readable run.json to say whether it is running."
            )
        if record.state == "running":
            has_had_lease = False
            with contextlib.suppress(RovingError):
                if holder := live_holder(folder):
                    return PolledStatus("running", host=holder.host)
                has_had_lease = bool(attempts(folder))
            if not has_had_lease:
                return PolledStatus("unknown", _NO_LEASE)
        ending = judge(None, record)
        return PolledStatus(ending.state, ending.reason, ending.exit_status)

    def _row(self, key: str, entry: Entry) -> tuple[dict[str, Any], Facts]:
        status = self._status(entry)
        # Until it starts, its folder has what an earlier attempt came to.
        facts = Facts() if status.state == "pending" else self._discovery.facts(entry, status.state)
        row = {
            "key": key,
            "name": entry.name,
            "target": entry.target,
            "created": entry.created,
            "command": shlex.join(without_path(entry.command)),
            "result": facts.result,
            "missing_folder": self._why_no_folder(entry, status.state),
            **status._asdict(),
        }
        return row, facts

    def _script_of(self, entry: Entry) -> dict[str, str] | None:
        """Name the launched script whose training has this folder, if there is one."""
        record = None if entry.id else self._discovery.record(entry.local)
        if submission := getattr(record, "submission", ""):
            for key, other in self._entries.items():
                if other.id == submission and not other.is_training:
                    return {"key": key, "name": other.name}
        return None

    def _why_no_folder(self, entry: Entry, state: str) -> str:
        """Say so if a run's folder should be here, and is not."""
        if not (entry.has_folder_here and entry.folder) or _never_started(entry, state):
            return ""
        # A script that is still running makes the bare folder again.
        if any(os.path.exists(f"{entry.local}/{name}") for name in ("run.json", "logs")):
            self._had_folders.add(entry.id)
            return ""
        if state == "finished" or entry.id in self._had_folders:
            return "Its folder has been deleted or moved."
        if state in ("pending", "checking", "unknown"):
            return ""
        if state == "running":
            is_new = time.time() - entry.created < _STALE_SECONDS
            return "" if is_new else "Its folder has been deleted, or has not been made yet."
        return "Its folder has been deleted, or was never made."


def _never_started(entry: Entry, state: str) -> bool:
    return entry.has_no_files or state == "cancelled"


def _key_for(folder: str) -> str:
    """Make a key from a folder, so that a link outlives resuming and `clean --forget`."""
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]
