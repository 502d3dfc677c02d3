"""How one target's runs stand, learnt in the background so that no request waits for an engine.

One thread asks about one run at a time, and only while a page is open. It asks less often the
longer a run has stood as it is, and never again once it has ended.
"""

import math
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from roving._errors import RovingError, Unreachable
from roving._runs.index import Entry
from roving._runs.tracker import Tracker

LIVE = "pending", "running"
SECONDS_OF_SILENCE = 5.0
_SECONDS_OF_INTEREST = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0
_PAUSE_HERE = 0.5
_STALE_SECONDS = 45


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
        """These and no others. Starts to ask about those that are due."""
        with self._lock:
            self._watched = {e.id: self._watched.get(e.id) or _Watched(e) for e in entries}
            self._wanted = time.time()
            if self._idle.is_set() and self._next():
                self._idle.clear()
                threading.Thread(target=self._ask_all, name="roving-poller", daemon=True).start()

    def prioritise(self, entry: Entry) -> None:
        """Its page is open."""
        if (watched := self._watched.get(entry.id)) and watched.due < math.inf:
            watched.opened = time.time()
            watched.due = min(watched.due, watched.asked + _SHORTEST_PAUSE)

    def wait(self, deadline: float) -> None:
        """For a quick engine's first answers, also after a pause. The rest can come later."""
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
